"""Checks products against the reference, on data for which both have to give the same bits."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.config import Config
from ..._core.dispatch.tile_order import with_tile_order
from ..._core.problem import Variant
from ..._core.runtime import first_use, steps
from ..._core.runtime.declaration import Scalar
from ..._core.runtime.program import Program
from ..._formats.elements import DTYPES, MAGNITUDES, as_bytes, saturating_cast
from ..._formats.granularities import BLOCK, MICRO_BLOCKS, SCALE_DTYPES, Format
from ..._formats.request import Request
from ..._formats.swizzle import swizzle_scales
from ..._support.layout import Layout, ceil_div
from ..quantize.calls import dequantize
from . import reference
from .check import Product, check_batched, check_product
from .check_groups import check_grouped, check_masked
from .inner import INNER
from .lowering import describe_product

# Ragged on every axis, with several tiles and several stages.
_BATCHES, _M, _N, _K = 2, 333, 560, 1168
_MICRO_K = 1152  # Whole atoms of microscales, which every family takes.
_ALPHA, _BETA = 0.5, 2.0


_Case = dict[str, Tensor]  # A product's tensors by name.


def check_product_kernel(subject: first_use.Subject, device: int) -> first_use.Counts:
    assert subject.product is not None
    variant, config = subject.product
    if variant.epilogue != "plain":
        return [_check_inner(variant, config, device)]
    case, expected = _exact_case(variant)

    def lower(*layouts: Layout) -> Program:
        product = _product(dict(zip(case, layouts, strict=True)), variant)
        scalars = (Scalar("alpha", _ALPHA), Scalar("beta", _BETA))
        program = Program(device, product.results, scalars, len(layouts))
        program.write_to(list(case).index("out"), list(layouts), reachable=True)
        gemm, problem = describe_product(program, product, program.results[0]), product.problem()
        steps.append_product(
            program, gemm, problem, with_tile_order(config, problem, subject.target.sm_count)
        )
        return program

    found = first_use.run_once(device, list(case.values()), lower, _ALPHA, _BETA)
    return [first_use.count_unequal(found.float(), expected)]


def _check_inner(variant: Variant, config: Config, device: int) -> tuple[int, int]:
    """Its activation is approximate, so a value may be a step of FP8 away."""
    rows, kinds = _BATCHES * _M, ("1x128", "128x128") if variant.block_scaled else ("rowwise",) * 2
    a, weights = first_use.normal(rows, _K) / 4, first_use.normal(6 * BLOCK, _K, seed=1) / 4
    if variant.microscaled:
        a, scale_a = a.bfloat16(), a.new_empty(0)
        b, scale_b = Request(variant.recipe, DTYPES[variant.b_dtype]).evaluate(
            weights, a.new_ones(1).float()
        )
    else:
        a, scale_a = Request(kinds[0], DTYPES[variant.a_dtype]).evaluate(a)
        b, scale_b = Request(kinds[1], DTYPES[variant.b_dtype]).evaluate(weights)
    tensors = INNER.Inputs(input=a, mat2=b.t(), scale_a=scale_a, scale_b=scale_b.t())
    if variant.grouping != "none":
        tensors = tensors._replace(
            mat2=b.t()[None], scale_b=scale_b.t()[None], offs=_ends(rows)[1:]
        )
    options = INNER.Options(
        use_fast_accum=variant.fast_accum, epilogue=variant.epilogue, config=config
    )
    found, expected = (
        each if variant.microscaled else dequantize(*each)
        for each in first_use.both_results(INNER, tensors, options, device)
    )
    return first_use.count_far(found, expected, roundings=2)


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
        return saturating_cast(values / 2, dtype) if dtype in MAGNITUDES else values.to(
            dtype
        ), scale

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
                as_bytes(lambda *both: torch.stack(both), *pair)
                for pair in zip((b, scale_b), microscaled(_N, b_dtype), strict=True)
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


def _ends(length: int, unit: int = 1) -> Tensor:
    return torch.tensor([length // 3 // unit * unit, length], dtype=torch.int32, device="cpu")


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
    ends = _ends(length, BLOCK if variant.grouping == "k" else 1)
    return case | changes | {"counts" if variant.grouping == "masked" else "offs": ends}
