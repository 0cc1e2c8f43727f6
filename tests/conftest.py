import os
import sys

import hypothesis
import pytest
import torch
from cases import ARCH
from emulator import Emulator

from fp8gemm._core.dispatch import choice, layers
from fp8gemm._core.runtime.op import Op
from fp8gemm._support import settings

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("quick")


if "PYTEST_XDIST_WORKER" in os.environ:  # More threads than cores would mostly wait for each other.
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--all-kernels", action="store_true", help="inspect every table entry, not one per family"
    )


def pytest_collection_modifyitems(items):
    has_gpu = torch.cuda.is_available()
    for item in items:
        on_gpu = item.get_closest_marker("gpu")
        if on_gpu and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif on_gpu and item.get_closest_marker("sm90") and ARCH.name != "sm90":
            item.add_marker(pytest.mark.skip(reason="tests what only the sm90 kernels do"))
        elif on_gpu and item.get_closest_marker("microscaled") and ARCH.name == "sm89":
            item.add_marker(pytest.mark.skip(reason="Ada has no microscaled kernels"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=["cpu", "emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def anywhere(request):
    """A device. On the CPU, calls take their reference, or the emulator runs their programs."""
    if request.param == "emulated":
        request.getfixturevalue("emulator")
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    yield
    if layers._loaded or choice._set_aside:
        layers._loaded.clear()
        choice._set_aside.clear()
        settings.count("table_version", 1)


@pytest.fixture
def table_file(tmp_path):
    def write(body, name="table.toml", header='format = 1\narch = "sm90"\n'):
        path = tmp_path / name
        path.write_text(header + body, encoding="utf-8")
        return path

    return write


@pytest.fixture
def usable_sms():
    def leave(count):
        total = torch.cuda.get_device_properties(0).multi_processor_count
        torch._C._set_sm_carveout_experimental(total - count)

    yield leave
    torch._C._set_sm_carveout_experimental(None)


@pytest.fixture
def emulator(monkeypatch):
    def forget_plans():
        modules = [m for name, m in sys.modules.items() if name.startswith("fp8gemm._ops.")]
        for op in (op for m in modules for op in vars(m).values() if isinstance(op, Op)):
            for each in (op, *op.narrowed.values()):
                each.plans.entries.clear()
                each.templates._programs.clear()

    forget_plans()
    yield Emulator(monkeypatch)
    forget_plans()
