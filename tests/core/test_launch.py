"""The real plan and launch code, in Python and in C++, with no GPU.

CPU tensors pass for CUDA ones, and fake_cuda.cpp records the launches. It has to be loaded before
the real runtime, so these tests run in a process of their own.
"""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cases import ACCURATE, BLOCKWISE, FAST, exact_case
from dense_cases import dense_layer
from microscaled_cases import WEIGHT_ONLY, micro_case

import fp8gemm
from fp8gemm._core.build import BuildError, obtain
from fp8gemm._core.build.toolchain import find_compiler
from fp8gemm._core.kernels import ARCHITECTURES, abi
from fp8gemm._core.kernels.instance import Quantizers
from fp8gemm._core.kernels.target import Target
from fp8gemm._core.problem import Variant
from fp8gemm._core.runtime import first_use, gpu
from fp8gemm._ops.dense.op import BARE_LINEAR
from fp8gemm._ops.matmul.calls import SCALED_MM

SM90 = ARCHITECTURES["sm90"]
STREAM = 0x5EED
TILE = "tile = [64, 24], transposed = true"
inside = pytest.mark.skipif("FAKE_CUDA" not in os.environ, reason="runs in a process of its own")


class Launch(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        *((name, ctypes.c_int64) for name in ("stream", "blocks", "cluster", "overlaps")),
        ("words", ctypes.c_int64 * 256),
    )

    def has_map(self, address, columns, rows):
        words = list(self.words)
        return any(words[i : i + 4] == [address, -1, columns, rows] for i in range(0, 128, 16))

    def may_touch_128_kib(self, address):
        """The bit of a tensor's descriptor that Blackwell's drivers set too readily."""
        flags = {self.words[i + 1] for i in range(0, 256, 8) if self.words[i] == address}
        return -1 in flags or -1 - 2**21 not in flags


class FakeGpu:
    def __init__(self, monkeypatch):
        self.library, self.sm_count = ctypes.CDLL(os.environ["FAKE_CUDA"]), 132
        self.variable("context_id").value += 1
        self.variable("largest_cluster").value = 8
        for name, stand_in in {
            "device_of": lambda tensor: 0,
            "current_device": lambda: 0,
            "current_stream": lambda device: STREAM,
            "empty": lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype),
            "context": lambda device: (self.variable("context_id").value, self.target),
        }.items():
            monkeypatch.setattr(gpu, name, stand_in)

    @property
    def target(self):
        return Target(SM90, "a card", self.sm_count)

    def variable(self, name):
        return ctypes.c_int64.in_dll(self.library, name)

    def run(self, call):
        """The result, and the launches."""
        self.variable("launch_count").value = 0
        result = call()
        launches = (Launch * 64).in_dll(self.library, "launches")
        return result, launches[: self.variable("launch_count").value]


@pytest.fixture
def fake(monkeypatch, table_file):
    fp8gemm.load_table(table_file(f"[[rule]]\nconfig = {{ {TILE} }}"))
    return FakeGpu(monkeypatch)


@pytest.mark.skipif("FAKE_CUDA" in os.environ, reason="this is that process")
def test_with_the_fake_runtime(tmp_path):
    library, source = tmp_path / "fake_cuda.so", Path(__file__).with_name("fake_cuda.cpp")
    nvcc = find_compiler(SM90.oldest_nvcc).path
    flags = ["--shared", "--cudart=none", "-Xcompiler=-fPIC"]
    subprocess.run([nvcc, *flags, source, "-o", library], check=True)
    variables = {"FAKE_CUDA": str(library), "LD_PRELOAD": str(library), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0 and " passed, 2 skipped" in done.stdout, done.stdout


@pytest.mark.skipif("FAKE_CUDA" in os.environ, reason="it needs no runtime")
def test_a_struct_that_differs_from_pythons_does_not_compile(monkeypatch):
    fields = list(abi.QuantizerJob.cpp_types.items())
    fields[2], fields[3] = fields[3], fields[2]
    monkeypatch.setattr(abi, "QuantizerJob", abi._struct("quantize::Job", **dict(fields)))
    with pytest.raises(BuildError, match=r"abi\.py differs"):
        obtain(Quantizers(SM90))


@inside
def test_a_plan_takes_each_calls_own_addresses(fake):
    for case in [exact_case(20, 136, 272) for _ in range(2)]:
        out, (launch,) = fake.run(case.run)
        assert b"accurate_e4m3_e4m3_bf16_64x24x128" in launch.name
        assert (launch.stream, launch.blocks, launch.overlaps) == (STREAM, 3, True)
        assert launch.has_map(case.b.data_ptr(), 272, 136)
        assert launch.has_map(case.a.data_ptr(), 272, 20)
        assert launch.has_map(out.data_ptr(), 136, 20)
        assert case.scale_b.data_ptr() in launch.words
    assert fake.variable("device_selections").value == 0


@inside
def test_fast_accumulation_reaches_its_kernel(fake):
    for variant in (FAST, ACCURATE):
        _, (launch,) = fake.run(exact_case(20, 136, 272, variant).run)
        assert f"_{variant.accumulation}_".encode() in launch.name


@inside
def test_a_layer_is_two_kernels_from_one_c_call(fake):
    x, weight = torch.randn(2, 3, 256).bfloat16(), exact_case(1, 136, 256)
    arguments = (x, weight.b.t(), weight.scale_b.t())
    calls = []
    fp8gemm.linear(*arguments)
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        out, (quantizer, product) = fake.run(lambda: fp8gemm.linear(*arguments))
    finally:
        sys.setprofile(None)
    job = abi.QuantizerJob.from_buffer_copy(quantizer.words)
    assert b"quantize_rows" in quantizer.name and (job.x, job.rows % 2**32) == (x.data_ptr(), 6)
    assert product.has_map(job.data, 256, 6) and product.has_map(out.data_ptr(), 136, 6)
    assert job.scaling.scale >= job.data + 6 * 256
    assert out.shape == (2, 3, 136) and calls.count("_run") == 1 and "make_plan" not in calls


@inside
@pytest.mark.parametrize(("tokens", "second"), [(20, b"64x24x128"), (9000, b"_gated_")])
def test_a_gated_mlp_reaches_its_kernels(fake, tokens, second):
    layer = dense_layer((tokens,), "blockwise", "cpu")
    out, (norm, first, *_, down) = fake.run(layer.run)
    job = abi.NormJob.from_buffer_copy(norm.words)
    assert (job.job.rows, job.weight.data) == (tokens, layer.options["norm_weight"].data_ptr())
    assert second in first.name and first.has_map(job.job.data, 272, tokens)
    assert down.has_map(out.data_ptr(), 272, tokens)
    assert layer.options["residual"].data_ptr() in down.words


@inside
def test_what_kernels_cannot_read_is_copied_first(fake):
    case = exact_case(20, 136, 272)
    negated = torch.complex(case.scale_b, case.scale_b).conj().imag
    for scale, is_copied in ((negated._neg_view(), False), (negated, True)):
        _, (launch,) = fake.run(case.but(scale_b=scale).run)
        assert (scale.data_ptr() not in launch.words) == is_copied
    columns = case.a.t().contiguous().t()
    _, (launch,) = fake.run(case.but(a=columns).run)
    assert columns.data_ptr() not in launch.words


@inside
def test_nothing_is_launched_after_a_failed_check(fake):
    case = exact_case(20, 136, 272)
    with pytest.raises(ValueError, match="bias has shape"):
        fake.run(
            lambda: fp8gemm.linear(case.a.bfloat16(), case.b.t(), case.scale_b.t(), case.bias[1:])
        )
    assert fake.variable("launch_count").value == 0


@inside
def test_each_context_gets_a_grid_of_its_own(fake):
    case, context = exact_case(24, 64 * 132, 128), fake.variable("context_id")
    for step, fake.sm_count in ((0, 132), (1, 12), (-1, 132), (1, 12)):
        context.value += step
        assert fake.run(case.run)[1][0].blocks == fake.sm_count


@inside
def test_a_cluster_that_the_context_cannot_hold_is_passed_over(fake, table_file):
    fp8gemm.load_table(table_file(f"[[rule]]\nconfig = {{ {TILE}, split_k = 4 }}", "split.toml"))
    case = exact_case(20, 136, 1024)
    assert fake.run(case.run)[1][0].cluster == 4
    fake.variable("context_id").value += 1
    fake.variable("largest_cluster").value = 2
    assert fake.run(case.run)[1][0].cluster == 1


@inside
def test_loading_a_table_outdates_plans(fake, table_file):
    case = exact_case(20, 136, 1024)
    assert fake.run(case.run)[1][0].cluster == 1
    fp8gemm.load_table(table_file(f"[[rule]]\nconfig = {{ {TILE}, split_k = 2 }}", "split.toml"))
    assert fake.run(case.run)[1][0].cluster == 2


@inside
@pytest.mark.parametrize(("n", "k", "is_small"), [(136, 272, True), (4096, 512, False)])
@pytest.mark.parametrize("family", ["collective", "dequantizing"])
def test_blackwell_keeps_tma_inside_small_tensors(fake, monkeypatch, n, k, is_small, family):
    monkeypatch.setattr(FakeGpu, "target", Target(ARCHITECTURES["sm120"], "a card", 170))
    monkeypatch.setattr(first_use, "_has_passed", lambda subject: True)
    if family == "collective":
        case, tile = exact_case(20, n, k, BLOCKWISE), (128, 32)
    else:
        case, tile = micro_case(20, n, k + 16, WEIGHT_ONLY[0]), (128, 16, 256)
    out, (launch,) = fake.run(
        lambda: case.run(config={"family": family, "tile": tile, "transposed": True})
    )
    assert not launch.may_touch_128_kib(case.a.data_ptr())
    for tensor in (case.b, out):
        assert launch.may_touch_128_kib(tensor.data_ptr()) != is_small


def arguments_of(launch):
    """Without addresses, which differ from call to call, and without what follows the struct."""
    words = launch.words[: 15 if b"quantize" in launch.name else 180]
    return launch.name, launch.blocks, [word % 2**32 for word in words if 0 <= word < 2**20]


@inside
@pytest.mark.parametrize("variant", [ACCURATE, BLOCKWISE, Variant.of(recipe="tensorwise")])
@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, lambda s: s.t().contiguous().t()])
def test_a_template_launches_what_a_new_plan_would(fake, monkeypatch, variant, layout):
    whole, checked = exact_case(64, 136, 384, variant), []
    for op in (SCALED_MM, BARE_LINEAR):
        monkeypatch.setattr(op, "check", lambda *a, f=op.check: checked.append(0) or f(*a))

    def calls(m):
        case = whole.but(a=whole.a[:m], scale_a=layout(whole.scale_a[:m]))
        x = torch.zeros(1, m, 384).bfloat16()
        outs, launches = fake.run(
            lambda: (case.run(), fp8gemm.linear(x, case.b.t(), case.scale_b.t()))
        )
        return [out.shape for out in outs], list(map(arguments_of, launches))

    for first, later in ((48, 41), (49, 56), (60, 57)):
        calls(first)
        checked.clear()
        copied = calls(later)
        assert not checked
        fake.variable("context_id").value += 1
        assert copied == calls(later) and len(checked) == 2
