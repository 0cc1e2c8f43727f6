"""Checks product kernels against the reference, on data whose sums are exact."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch
from torch import Tensor

from .. import _build as _store
from .._dispatch.layers import configs_in_tables
from .._dispatch.tile_order import with_tile_order
from .._kernels.target import Target
from .._problem.config import Config
from .._problem.formats import FP4, SCALE_DTYPES, pack, swizzle_scales
from .._problem.grouped import check_grouped, check_masked
from .._problem.operand import check_microscaled
from .._problem.problem import BLOCK, MICRO_BLOCKS, Variant, ceil_div
from .._problem.product import DTYPES, Product, Tensors, check_bmm
from .._runtime.program import Launch
from . import first_use as _first_use
from . import reference as _reference

# Ragged on every axis, with several tiles and several stages.
_BATCHES, _M, _N, _K = 2, 333, 560, 1168
_MICRO_K = 1152  # Whole atoms of microscales, which every family takes.
_ALPHA, _BETA = 0.5, 2.0


def subject(target: Target, variant: Variant, config: Config) -> _first_use.Subject:
    kernel = _store.Kernel.serving(target.arch, variant, config)
    return _first_use.Subject(kernel, target, "stream-K" if config.stream_k else "")


def check(target: Target, variant: Variant, config: Config, device: torch.device) -> None:
    """Raises unless the kernel's result is exactly right. It synchronises."""
    tensors, expected = _exact_case(variant)
    on_device = Tensors._make(None if t is None else t.to(device) for t in tensors)
    product = _product(on_device, variant)
    problem = product.problem(variant.fast_accum)
    ordered = with_tile_order(config, problem, target.sm_count)
    launch = Launch(product, on_device.out, problem, target, ordered)
    result = launch.run(on_device, _ALPHA, _BETA).cpu().float()
    wrong = int((result != expected).sum())
    _first_use.record(subject(target, variant, config), wrong, result.numel())


def check_tables(target: Target, variants: Iterable[Variant], device: torch.device) -> int:
    """Builds and checks all that the tables can choose, and returns how many there were."""
    from .._build.prebuild import build_all

    entries = [(v, config) for v in variants for config in configs_in_tables(target, v)]
    build_all(_store.Kernel.serving(target.arch, *entry) for entry in entries)
    for variant, config in entries:
        check(target, variant, config, device)
    return len(entries)


def _product(tensors: Tensors, variant: Variant) -> Product:
    dense = check_microscaled if variant.microscaled else check_bmm
    check = {"none": dense, "masked": check_masked(None)}.get(variant.grouping, check_grouped)
    return check(tensors, None)


@functools.lru_cache(maxsize=1)
def _exact_case(variant: Variant) -> tuple[Tensors, Tensor]:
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
        codes = (values.abs() + 8 * (values < 0)).to(torch.uint8)
        powers = (2 ** integers(-1, 1, rows, _MICRO_K // block)[0]).to(SCALE_DTYPES[block])
        scale = values.new_empty(0) if dtype == torch.bfloat16 else swizzle_scales(powers)
        return pack(codes) if dtype == FP4 else values.to(dtype), scale

    a_dtype, b_dtype = DTYPES[variant.a_dtype], DTYPES[variant.b_dtype]
    bias, old = (
        integers(-8, 8, _N).bfloat16(),
        integers(-4, 4, _M, _N).to(DTYPES[variant.out_dtype]),
    )
    if variant.microscaled:
        (a, scale_a), (b, scale_b) = microscaled(_M, a_dtype), microscaled(_N, b_dtype)
        tensors = Tensors(a, b.t(), scale_a, scale_b, bias[0], out=old[0], global_b=scale(1, 0)[0])
    else:
        a, b = integers(-2, 2, _M, _K).to(a_dtype), integers(-2, 2, _N, _K).to(b_dtype)
        scale_a, scale_b = scale(_M, variant.block_rows[0]), scale(_N, variant.block_rows[1])
        tensors = Tensors(a, b.mT, scale_a, scale_b.mT, bias, out=old)
    if variant.grouping != "none":
        tensors = _grouped(tensors, variant)
    out = tensors.out.clone() if tensors.out is not None else None
    expected = _reference.evaluate(_product(tensors, variant), tensors, _ALPHA, _BETA)
    return tensors._replace(out=out), expected.float()


def _grouped(tensors: Tensors, variant: Variant) -> Tensors:
    """Takes the batch axis from the tensors that groups divide."""
    divided, end = {
        "m": (("input", "scale_a", "out"), _M),
        "n": (("mat2", "scale_b", "out"), _N),
        "k": (("input", "mat2"), _K),
        "masked": ((), _M),
    }[variant.grouping]
    changes = {name: getattr(tensors, name)[0] for name in divided}
    # On a grouped axis, the kernels for blocks of rows serve only a scale that all rows share.
    if "scale_a" in changes and variant.block_rows[0] == BLOCK:
        changes["scale_a"] = changes["scale_a"][:1]
    if "scale_b" in changes and variant.block_rows[1] == BLOCK:
        changes["scale_b"] = changes["scale_b"][:, :1]
    ends = torch.tensor([end // 3, end], dtype=torch.int32, device="cpu")
    return tensors._replace(**changes, groups=ends)
