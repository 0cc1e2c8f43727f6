"""The check that a kernel gets on hardware where it has never been verified."""

import subprocess
import sys
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
from cases import ARCH, BLOCKWISE, FAST, exact_case, name_of
from emulator import real
from microscaled_cases import MICRO_VARIANTS

from fp8gemm._core import build as _build
from fp8gemm._core.config import Config
from fp8gemm._core.dispatch import choose
from fp8gemm._core.kernels import ARCHITECTURES, Evidence
from fp8gemm._core.kernels.instance import ExpertKernels, Kernel, NormKernel
from fp8gemm._core.kernels.target import device_target, named_target
from fp8gemm._core.problem import Problem
from fp8gemm._core.runtime import first_use, gpu
from fp8gemm._ops.matmul import self_check
from fp8gemm._ops.matmul.calls import SCALED_MM


def test_only_some_architectures_can_be_tested_on_hopper():
    assert ARCHITECTURES["sm120"].on_hopper().nvcc_target == "90a"
    with pytest.raises(RuntimeError, match="sm100 kernels cannot run on Hopper"):
        ARCHITECTURES["sm100"].on_hopper()


@pytest.fixture
def checks(monkeypatch, tmp_path):
    """Treats this GPU as unverified, and lists the launches that checks make."""
    unverified, launches = replace(ARCH, evidence=Evidence.COMPILED), []
    context, run = gpu.context, first_use.run_once

    def unverified_context(device):
        number, target = context(device)
        return number, replace(target, arch=unverified)

    def counted(*arguments):
        launches.append(run(*arguments))
        return launches[-1]

    monkeypatch.setattr(gpu, "context", unverified_context)
    monkeypatch.setattr(SCALED_MM.plans, "entries", OrderedDict())
    monkeypatch.setattr(SCALED_MM.templates, "_programs", type(SCALED_MM.templates._programs)())
    monkeypatch.setattr(first_use, "_passed", set())
    monkeypatch.setattr(first_use, "run_once", counted)
    monkeypatch.setattr(_build, "cache_folder", lambda: tmp_path)
    return launches


@pytest.mark.gpu
def test_a_kernel_is_checked_once_and_remembered(checks):
    for _ in range(2):
        exact_case(16, 256, 256, device="cuda").check()
        SCALED_MM.plans.entries.clear()
        SCALED_MM.templates._programs.clear()
        first_use._passed.clear()
    assert len(checks) == 1


@pytest.mark.gpu
def test_without_a_writable_cache_it_is_remembered_in_memory(checks, monkeypatch, tmp_path):
    monkeypatch.setattr(_build, "cache_folder", lambda: tmp_path / "absent")
    for _ in range(2):
        exact_case(16, 256, 256, device="cuda").check()
        SCALED_MM.plans.entries.clear()
    assert len(checks) == 1


@pytest.mark.gpu
def test_nothing_is_captured_unchecked(checks):
    case = exact_case(16, 256, 256, device="cuda")
    with pytest.raises(RuntimeError, match="warm_up"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        case.run()
    case.check()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        case.run()
    assert len(checks) == 1


@pytest.mark.gpu
def test_it_raises_if_no_kernel_passes(checks, monkeypatch):
    honest = first_use.run_once
    monkeypatch.setattr(first_use, "run_once", lambda *arguments: honest(*arguments).roll(1, -1))
    with pytest.warns(UserWarning, match="values wrong in a check"):
        for _ in range(2):
            with pytest.raises(RuntimeError, match="gave wrong results in a check"):
                exact_case(16, 256, 256, device="cuda").run()


def test_a_kernel_that_fails_is_set_aside_for_the_next(emulator, monkeypatch, tmp_path):
    def check(subject, device):
        checked.append(subject.product[1])
        return [(len(checked) <= failures, 9)]

    checked, failures, case = [], 2, exact_case(16, 256, 256)
    monkeypatch.setattr(gpu, "context", lambda device: (1, named_target("sm120")))
    monkeypatch.setattr(first_use, "_has_passed", lambda subject: False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setitem(first_use.CHECKS, Kernel, check)
    monkeypatch.setattr(first_use, "_passed", set())
    monkeypatch.setattr(_build, "cache_folder", lambda: tmp_path)
    with pytest.warns(UserWarning, match="1 of 9 values wrong.*set aside") as warned:
        for _ in range(3):
            case.check()
    assert (len(warned), len(set(checked)), emulator.launched) == (2, 3, ["gemm"] * 3)
    with pytest.raises(ValueError, match="gave wrong results in a check"):
        case.run(config=checked[0])
    failures = 9
    first_use._passed.clear()
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="gave wrong results"):
        exact_case(700, 256, 256).run()


def test_hoppers_kernels_need_no_check(emulator, monkeypatch):
    checked, case = [], exact_case(16, 256, 256)
    monkeypatch.setattr(first_use, "_has_passed", lambda subject: False)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setitem(first_use.CHECKS, Kernel, lambda subject, _: checked.append(subject))
    case.run()
    case.run(config={"family": "collective", "tile": (128, 128)})
    assert emulator.launched == ["gemm"] * 2 and not checked


@pytest.mark.parametrize("variant", [BLOCKWISE, *MICRO_VARIANTS], ids=name_of)
@pytest.mark.parametrize("grouping", ["none", "m"])
def test_a_check_poses_a_product_of_its_kernels_variant(variant, grouping):
    variant = replace(variant, grouping=grouping)
    case, expected = self_check._exact_case(variant)
    assert self_check._product(case, variant).problem().variant == variant
    assert expected.isfinite().all() and len(expected.unique()) > 100


@pytest.mark.gpu
def test_the_self_test():
    command = [sys.executable, "-m", "fp8gemm", "doctor", "--self-test"]
    assert "gave exact results" in subprocess.check_output(command, text=True)


@pytest.mark.parametrize("grouping", ["m", "n", "k", "masked"])
@pytest.mark.parametrize("variant", [FAST, BLOCKWISE], ids=name_of)
def test_the_reference_takes_each_grouped_case(variant, grouping):
    assert self_check._exact_case(replace(variant, grouping=grouping))[1].isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("grouping", ["m", "n", "k", "masked"])
def test_grouped_kernels_can_be_checked(grouping):
    variant, target = replace(BLOCKWISE, grouping=grouping), device_target(0)
    config = choose(Problem(9, 1296, 272, variant), target).config
    first_use.check(subject := first_use.Subject.of(target, variant, config), 0)
    assert subject.name in first_use._passed


@pytest.mark.parametrize("kind", ["fast", "blockwise", "groups", NormKernel, ExpertKernels])
def test_the_checks_tell_right_from_wrong(emulator, monkeypatch, tmp_path, kind):
    target, move = gpu.context(0)[1], torch.Tensor.to
    if isinstance(kind, str):
        variant = {"fast": FAST, "groups": replace(BLOCKWISE, grouping="m")}.get(kind, BLOCKWISE)
        gated = replace(variant, epilogue="gated", out_dtype="e4m3")
        subject = first_use.Subject.of(target, gated, Config((128, 128, 128)))
    else:
        subject = first_use.Subject(kind(target.arch), target)
    monkeypatch.setattr(torch.Tensor, "to", lambda t, *a, **k: t if a == (0,) else move(t, *a, **k))
    monkeypatch.setattr(first_use, "_passed", set())
    monkeypatch.setattr(_build, "cache_folder", lambda: tmp_path)
    first_use.check(subject, 0)
    monkeypatch.setattr("emulator.real", lambda word, right=real: right(word) * 2)
    with pytest.raises(first_use.WrongResult):
        first_use.check(subject, 0)


def test_capture_refuses_a_kernel_that_has_not_been_checked(emulator, monkeypatch):
    monkeypatch.setattr(gpu, "context", lambda device: (1, named_target("sm120")))
    monkeypatch.setattr(first_use, "_has_passed", lambda subject: False)
    monkeypatch.setattr(first_use, "_passed", set())
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="warm_up"):
        exact_case(16, 256, 256).run()
    assert not emulator.launched
