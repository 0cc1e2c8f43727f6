"""The commands for a first look: demo and doctor."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Annotated

import torch
import typer

import fp8gemm

from ..._core.build import cache_folder, toolchain
from ..._core.dispatch.layers import tables_for
from ..._core.kernels import ARCHITECTURES
from ..._core.kernels.instance import SMALL_UNITS
from ..._core.kernels.target import current_target, device_target, named_target
from ..._core.problem import RECIPES, Problem, Variant
from ..._core.runtime import first_use
from ..._support import paths
from ..._support.words import printable
from ..bench import peers
from ..bench.timing import Timer
from ..bench.workload import Workload


def demo() -> None:
    """Quantise two matrices, multiply them, and show the error, the kernel and its speed."""
    has_gpu = torch.cuda.is_available()
    device = "cuda" if has_gpu else "cpu"
    m, n, k = 16, 4096, 4096
    print(
        f"Running on {named_target()}."
        if has_gpu
        else "There is no GPU, so this runs the reference path."
    )
    torch.manual_seed(0)
    x, weight = (torch.randn(rows, k, device=device, dtype=torch.bfloat16) for rows in (m, n))
    exact = x.float() @ weight.float().T
    for recipe, granularities in (
        ("rowwise", ("rowwise",) * 2),
        ("blockwise", ("1x128", "128x128")),
    ):
        (a, scale_a), (b, scale_b) = map(fp8gemm.quantize, (x, weight), granularities)
        result = fp8gemm.scaled_mm(a, b.t(), scale_a, scale_b.t(), out_dtype=torch.bfloat16).float()
        quantised = fp8gemm.dequantize(a, scale_a) @ fp8gemm.dequantize(b, scale_b).T
        print(f"\n{recipe}, {m}x{n}x{k}")
        print(f"  error against the quantised operands: {_error(result, quantised):.2%}")
        print(f"  error against the original operands:  {_error(result, exact):.2%}")
        for arch in [named_target().arch.name] if has_gpu else ARCHITECTURES:
            print(f"  kernel on {arch}: {fp8gemm.explain(m, n, k, recipe, arch).config}")
        if has_gpu:
            print(f"  speed: {_speed(Problem(m, n, k, Variant.of(recipe=recipe)))}")


def _error(result: torch.Tensor, expected: torch.Tensor) -> float:
    return float((result - expected).norm() / expected.norm())


def _speed(problem: Problem) -> str:
    work = Workload(problem)
    offered = {"fp8gemm": work.ours(), "torch": peers.checked_call("torch", work)}
    calls = {name: call for name, call in offered.items() if callable(call)}
    times = Timer().microseconds(list(calls.values()), work.calls_per_graph)
    return ", ".join(f"{name} {time:.1f} us" for name, time in zip(calls, times, strict=True))


def doctor(
    self_test: Annotated[
        bool, typer.Option(help="Also check the kernels, and time some beside torch.")
    ] = False,
) -> None:
    """Report on the GPU, compiler, CUTLASS, cache and tables, and how to fix what is missing."""
    checks: dict[str, Callable[[], Iterator[str]]] = {
        "GPU": _gpus,
        "compiler": _compiler,
        "CUTLASS": _cutlass,
        "cache": _cache,
        "tables": _tables,
    }
    if self_test:
        checks["kernels"] = _kernels
    print(f"fp8gemm {fp8gemm.__version__}, torch {torch.__version__}")
    healthy = True
    for label, check in checks.items():
        try:
            for line in check():
                print(f"{label + ':':10}{line}")
        except (RuntimeError, ValueError) as error:
            print(f"{label + ':':10}PROBLEM: {error}")
            healthy = False
    if not healthy:
        raise typer.Exit(1)


def _gpus() -> Iterator[str]:
    if not torch.cuda.is_available():
        remedy = (
            "check the driver with nvidia-smi"
            if torch.version.cuda
            else "install a CUDA build of torch"
        )
        yield f"none. CPU tensors, `build` and `explain` work without one; to use one, {remedy}"
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        target = device_target(index)
        yield f"{index}: {target}; {target.arch.name} kernels: {target.arch.evidence.value}"
    yield "tested so far: " + "; ".join(
        f"{a.name} {a.evidence.value}" for a in ARCHITECTURES.values()
    )
    yield "on sm120, microscales and fused layers are in part compiled only"


def _compiler() -> Iterator[str]:
    compiler = toolchain.find_compiler(named_target().arch.oldest_nvcc)
    yield f"nvcc {compiler.label} at {compiler.path}"


def _cutlass() -> Iterator[str]:
    yield f"{toolchain.cutlass_version()} at {toolchain.cutlass_include()}"


def _cache() -> Iterator[str]:
    folder = cache_folder()
    cached, prebuilt = (len(list(place.glob("*.so"))) for place in (folder, paths.PREBUILT))
    yield f"{cached} kernels in {folder}, and {prebuilt} prebuilt"
    if not os.access(next(filter(os.path.exists, (folder, *folder.parents))), os.W_OK):
        raise RuntimeError("no kernel can be added there; set FP8GEMM_CACHE_DIR to another folder")


def _tables() -> Iterator[str]:
    for table in tables_for(named_target()):
        yield printable(f"{table.name} ({table.basis})")


def _kernels() -> Iterator[str]:
    target = current_target("the self-test")
    variants = [Variant.of(accumulation="fast"), *(Variant.of(recipe=r) for r in RECIPES[1:])]
    variants += [Variant.of(recipe=recipe, a_dtype="bf16") for recipe in ("mxfp4", "nvfp4")]
    device = torch.cuda.current_device()
    for m, recipe in itertools.product((16, 512, 4096), ("rowwise", "blockwise")):
        problem = Problem(m, 4096, 4096, Variant.of(recipe=recipe))
        yield f"{problem.shape} {recipe}: {_speed(problem)}"
    with warnings.catch_warnings(action="ignore"):  # The report names each failure.
        passed = first_use.make_ready(
            target, variants, [u(target.arch) for u in SMALL_UNITS], device
        )
    yield from (f"{subject.unit.name} FAILED" for subject in passed if not passed[subject])
    if not all(passed.values()):
        raise RuntimeError("calls go round the kernels that failed; please report all these lines")
    count = len(passed) - len(SMALL_UNITS)
    yield f"all {count} products in the tables gave exact results, and the layers passed"
