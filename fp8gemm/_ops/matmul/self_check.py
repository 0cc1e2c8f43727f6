"""Checks kernels against the reference, on data for which both have to give the same bits."""

from __future__ import annotations

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..._core.config import Config
from ..._core.dispatch.choice import is_set_aside, set_aside
from ..._core.dispatch.layers import configs_in_tables
from ..._core.dispatch.tile_order import with_tile_order
from ..._core.kernels import Evidence
from ..._core.kernels.instance import Kernel, Quantizers, Unit
from ..._core.kernels.target import Target
from ..._core.problem import BLOCK, MICRO_BLOCKS, Problem, Variant, ceil_div
from ..._core.runtime import first_use, gpu, steps
from ..._core.runtime.declaration import Scalar
from ..._core.runtime.plan import layouts_of
from ..._core.runtime.program import Program
from ..._formats import request as quantizer_reference
from ..._formats.elements import (
    DTYPES,
    FP4,
    FP6_DTYPES,
    FP8_DTYPES,
    MAGNITUDES,
    SCALE_DTYPES,
    WIDE_DTYPES,
    swizzle_scales,
)
from ..._formats.granularities import to_narrow
from ..._formats.quantized import Format
from ..experts import reference as experts_reference
from ..experts.check import Projection
from ..quantize.check import GRANULARITIES, Quantization, Request
from . import reference
from .check import Product, check_batched, check_product
from .check_groups import check_grouped, check_masked

# Ragged on every axis, with several tiles and several stages.
_BATCHES, _M, _N, _K = 2, 333, 560, 1168
_MICRO_K = 1152  # Whole atoms of microscales, which every family takes.
_ALPHA, _BETA = 0.5, 2.0


_Case = dict[str, Tensor]  # A product's tensors by name.


def guard_product(program: Program, variant: Variant, config: Config) -> None:
    """Has the kernel checked before the program first runs, unless it is proven on such a GPU."""
    target, device = program.target, program.device
    if target.arch.evidence is not Evidence.HARDWARE:
        checking = functools.partial(passes, target, variant, config, device)
        guard(program, subject(target, variant, config), checking)


def guard_unit(program: Program, kind: type[Unit], check: Callable[[Target, int], None]) -> None:
    """The same for a library that is no product's."""
    target = program.target
    if target.arch.evidence is not Evidence.HARDWARE:
        checking = functools.partial(check, target, program.device)
        guard(program, first_use.Subject(kind(target.arch), target), checking)


def guard_quantizers(program: Program) -> None:
    guard_unit(program, Quantizers, check_quantizers)


def guard(
    program: Program, checked: first_use.Subject, checking: Callable[[], bool | None]
) -> None:
    program.guards.append(functools.partial(first_use.guarded, subject=checked, check=checking))


def subject(target: Target, variant: Variant, config: Config) -> first_use.Subject:
    kernel = Kernel.serving(target.arch, variant, config)
    return first_use.Subject(kernel, target, "stream-K" if config.stream_k else "")


def passes(target: Target, variant: Variant, config: Config, device: int) -> bool:
    """A kernel that fails its check is set aside, so that the tables choose another."""
    if is_set_aside(target, variant, config):
        return False
    try:
        check(target, variant, config, device)
    except first_use.WrongResult as error:
        set_aside(target, variant, config)
        warnings.warn(f"{error}. That kernel is set aside", stacklevel=2)
        return False
    return True


def check(target: Target, variant: Variant, config: Config, device: int) -> None:
    """Raises unless the kernel's result is exactly right. It synchronises."""
    if variant.gated:
        _check_gated(target, variant, config, device)
        return
    case, expected = _exact_case(variant)
    tensors = tuple(tensor.to(device) for tensor in case.values())
    layouts = layouts_of(tensors)
    product = _product(dict(zip(case, layouts, strict=True)), variant)
    problem = product.problem()
    with gpu.current(device):
        scalars = (Scalar("alpha", _ALPHA), Scalar("beta", _BETA))
        program = Program(device, product.results, scalars, len(tensors))
        program.write_to(list(case).index("out"), layouts, reachable=True)
        gemm = steps.describe_product(program, product, program.results[0])
        ordered = with_tile_order(config, problem, target.sm_count)
        steps.append_product(program, gemm, problem, ordered)
    result = run(program, tensors, _ALPHA, _BETA).cpu().float()
    wrong = int((result != expected).sum())
    first_use.record(subject(target, variant, config), wrong, result.numel())


def check_tables(target: Target, variants: Iterable[Variant], device: int) -> dict[Kernel, bool]:
    """Builds and checks all that the tables can choose, and says which passed. It raises if that
    leaves a product with nothing."""
    from ..._core.build.prebuild import build_all

    entries = {variant: configs_in_tables(target, variant) for variant in variants}
    build_all(Kernel.serving(target.arch, v, c) for v, configs in entries.items() for c in configs)
    verdicts: dict[Kernel, bool] = {}
    for variant, configs in entries.items():
        passed = [passes(target, variant, config, device) for config in configs]
        if passed and not any(passed) and not variant.gated:
            raise first_use.WrongResult(f"no kernel for {variant} passed its check on {target}")
        for config, is_right in zip(configs, passed, strict=True):
            kernel = Kernel.serving(target.arch, variant, config)
            verdicts[kernel] = verdicts.get(kernel, True) and is_right
    return verdicts


def check_quantizers(target: Target, device: int) -> None:
    """Raises unless every kernel gives exactly the reference's bits. It synchronises."""
    values = torch.randn(200, 328, generator=torch.Generator().manual_seed(0), device="cpu")
    wrong = total = 0
    cases = itertools.product(WIDE_DTYPES, FP8_DTYPES, GRANULARITIES, (False, True))
    for dtype, fp8, granularity, transposed in cases:
        x = values.to(dtype).t() if transposed else values.to(dtype)
        narrow = {"fp4": FP4, "fp6": FP6_DTYPES[FP8_DTYPES.index(fp8)]}
        request = Request(granularity, narrow.get(granularity[2:], fp8))
        tensors = (x.to(device),)
        job = Quantization(layouts_of(tensors)[0], None, request)
        with gpu.current(device):
            program = Program(device, job.results, (), len(tensors))
            steps.append_quantizer(program, job, *program.results)
        expected = quantizer_reference.quantize(x, None, request)
        for ours, theirs in zip(run(program, tensors), expected, strict=True):
            wrong += int((_bits(ours.cpu()) != _bits(theirs)).sum())
            total += theirs.numel()
    first_use.record(first_use.Subject(Quantizers(target.arch), target), wrong, total)


def run(program: Program, tensors: tuple[Tensor, ...], *scalars: float) -> Any:
    return program.finish()(tensors, [tensor.data_ptr() for tensor in tensors], scalars)


def _check_gated(target: Target, variant: Variant, config: Config, device: int) -> None:
    """Its activation is approximate, so a value may be a step of FP8 away."""
    rows, width, grouped = _BATCHES * _M, 3 * BLOCK, variant.grouping != "none"
    generator = torch.Generator().manual_seed(0)
    kinds = ("1x128", "128x128") if variant.block_scaled else ("rowwise", "rowwise")
    (a, scale_a), (b, scale_b) = (
        quantizer_reference.quantize(
            torch.randn(size, _K, generator=generator, device="cpu", dtype=torch.float32) / 4,
            None,
            Request(kind, DTYPES[element]),
        )
        for size, kind, element in zip(
            (rows, 2 * width), kinds, (variant.a_dtype, variant.b_dtype), strict=True
        )
    )
    both = reference.evaluate(
        check_product(a, b.t(), scale_a, scale_b.t(), None, None, torch.float32)
    )
    expected = experts_reference.gated(both, "silu")
    ends = torch.tensor([rows], dtype=torch.int32, device="cpu")
    tensors = tuple(t.to(device) for t in (a, b.t(), scale_a, scale_b.t(), ends))
    layouts: list[Any] = layouts_of(tensors)
    product = check_product(*layouts[:4])
    problem = Problem(rows, width, _K, variant)
    with gpu.current(device):
        program = Program(device, Request("1x128").results(rows, width), (), len(tensors))
        projection = Projection(product.b, None, None)
        gemm = steps.describe_gated(product.a, projection, layouts[4] if grouped else None)
        gemm.out = steps.describe_output(program.results[0])
        gemm.scaling = steps.describe_scaling(program.results[1], None, math.inf)
        steps.append_product(
            program, gemm, problem, with_tile_order(config, problem, target.sm_count)
        )
    data, scale = (tensor.cpu() for tensor in run(program, tensors))
    wrong = count_far(data.float() * scale.repeat_interleave(BLOCK, dim=1), expected)
    first_use.record(subject(target, variant, config), wrong, expected.numel())


def count_far(found: Tensor, expected: Tensor, roundings: int = 1) -> int:
    """How many values are further off than fast accumulation and so many roundings to e4m3
    explain."""
    allowed = roundings * 0.07 * expected.abs() + 0.01 * expected.abs().amax(dim=1, keepdim=True)
    return int((~((found - expected).abs() <= allowed)).sum())


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int32)


def _product(case: dict[str, Any], variant: Variant) -> Product:
    checks: dict[str, Callable[..., Product]] = {
        "none": check_product if variant.microscaled else check_batched,
        "masked": check_masked,
    }
    checks.setdefault(variant.grouping, check_grouped)
    return checks[variant.grouping](
        **case,
        use_fast_accum=variant.fast_accum,
        rounds_tokens=variant.rounds_tokens,
        mat2_dtype=Format(variant.b_dtype).fp6,
    )


@functools.lru_cache(maxsize=1)
def _exact_case(variant: Variant) -> tuple[_Case, Tensor]:
    """Small integers and scales in quarters, whose sums come out the same in any order."""
    generator = torch.Generator().manual_seed(0)

    def integers(low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(
            low, high + 1, (_BATCHES, *shape), generator=generator, device="cpu"
        ).float()

    def scale(rows: int, block_rows: int) -> Tensor:
        blocks = (ceil_div(rows, block_rows), ceil_div(_K, BLOCK)) if block_rows else (rows, 1)
        return integers(1, 7, *blocks) / 4

    def microscaled(rows: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        block, values = MICRO_BLOCKS[variant.recipe], integers(-4, 4, rows, _MICRO_K)[0]
        powers = (2 ** integers(-1, 1, rows, _MICRO_K // block)[0]).to(SCALE_DTYPES[block])
        scale = values.new_empty(0) if dtype == torch.bfloat16 else swizzle_scales(powers)
        return to_narrow(values / 2, dtype) if dtype in MAGNITUDES else values.to(dtype), scale

    a_dtype, b_dtype = DTYPES[variant.a_dtype], DTYPES[variant.b_dtype]
    bias, old = (
        integers(-8, 8, _N).bfloat16(),
        integers(-4, 4, _M, _N).to(DTYPES[variant.out_dtype]),
    )
    if variant.microscaled:
        (a, scale_a), (b, scale_b) = microscaled(_M, a_dtype), microscaled(_N, b_dtype)
        case = {"input": a, "mat2": b.t(), "scale_a": scale_a, "scale_b": scale_b}
        case |= {"bias": bias[0], "out": old[0], "global_b": scale(1, 0)[0]}
        if variant.grouping != "none":
            stacked = (
                _stacked(*pair) for pair in zip((b, scale_b), microscaled(_N, b_dtype), strict=True)
            )
            case |= {"mat2": next(stacked).mT, "scale_b": next(stacked), "offs": _ends(_M)}
    else:
        a, b = integers(-2, 2, _M, _K).to(a_dtype), integers(-2, 2, _N, _K).to(b_dtype)
        scale_a, scale_b = scale(_M, variant.block_rows[0]), scale(_N, variant.block_rows[1])
        case = {"input": a, "mat2": b.mT, "scale_a": scale_a, "scale_b": scale_b.mT}
        case |= {"bias": bias, "out": old}
        if variant.grouping != "none":
            case = _grouped(case, variant)
    written = _product(case | {"out": case["out"].clone()}, variant)
    return case, reference.evaluate(written, _ALPHA, _BETA).float()


def _stacked(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first.view(torch.uint8), second.view(torch.uint8)]).view(first.dtype)


def _ends(length: int) -> Tensor:
    return torch.tensor([length // 3, length], dtype=torch.int32, device="cpu")


def _grouped(case: _Case, variant: Variant) -> _Case:
    """Takes the batch axis from the tensors that groups divide."""
    divided, length = {
        "m": (("input", "scale_a", "out"), _M),
        "n": (("mat2", "scale_b", "out"), _N),
        "k": (("input", "mat2"), _K),
        "masked": ((), _M),
    }[variant.grouping]
    changes = {name: case[name][0] for name in divided}
    # On a grouped axis, the kernels for blocks of rows serve only a scale that all rows share.
    if "scale_a" in changes and variant.block_rows[0] == BLOCK:
        changes["scale_a"] = changes["scale_a"][:1]
    if "scale_b" in changes and variant.block_rows[1] == BLOCK:
        changes["scale_b"] = changes["scale_b"][:, :1]
    return case | changes | {"counts" if variant.grouping == "masked" else "offs": _ends(length)}
