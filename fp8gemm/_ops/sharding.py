"""DTensor's rules for the operators. Importing this module registers them."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from .._formats.elements import FP8_DTYPES
from .._formats.granularities import BLOCK, BLOCKS

# For one mesh axis: the placements of the results, and of the arguments that give them.
_Rule = tuple[list[Any], list[Any]]
_M, _N, _K = "mnk"


def _scaled_mm(
    a: Any,
    b: Any,
    scale_a: Any,
    scale_b: Any,
    bias: Any = None,
    scale_result: Any = None,
    out_dtype: torch.dtype | None = None,
    *_: Any,
    **__: Any,
) -> list[_Rule]:
    sizes = {_M: a.shape[0], _N: b.shape[1], _K: a.shape[1]}

    def rule(axis: str, result: Placement) -> _Rule:
        placements: list[Any] = [
            Shard(axes.index(axis)) if axis in axes else Replicate() for axes in ("mk", "kn")
        ]
        for scale, axes in ((scale_a, "mk"), (scale_b, "kn")):
            own_axes = axes if scale.ndim == 2 else axes.replace(_K, "")
            placements.append(_along(scale, own_axes, axis, sizes))
        if bias is not None:  # Each rank adds its share of the bias to its share of a sum.
            channels = bias.shape.index(sizes[_N]) if bias.ndim else 0
            placements.append({_N: Shard(channels), _K: Partial()}.get(axis, Replicate()))
        return [result], [*placements, *[Replicate()] * (scale_result is not None)]

    if scale_b.tensor_meta.dtype in BLOCKS:  # Swizzled scales have no axes to divide.
        return [rule("-", Replicate())]
    rules = [rule("-", Replicate()), rule(_M, Shard(0)), rule(_N, Shard(1))]
    if (out_dtype or a.tensor_meta.dtype) not in FP8_DTYPES:
        rules.append(rule(_K, Partial()))
    return [(results, arguments) for results, arguments in rules if None not in arguments]


def _quantize(
    x: Any, dtype: torch.dtype, granularity: str, scale: Any = None, *rest: Any
) -> list[_Rule]:
    if scale is not None:
        by_rows = Shard(0) if granularity == "rowwise" else Replicate()
        pairs = ((Replicate(), Replicate()), (Shard(0), by_rows), (Shard(1), Replicate()))
        return [([*pair], [*pair]) for pair in pairs]
    # A rank has to see all of the values that share a scale.
    blocks = {"rowwise": (1,), "1x128": (1, BLOCK), "128x128": (BLOCK, BLOCK)}.get(granularity, ())
    whole = [Shard(i) for i, block in enumerate(blocks) if _splits(x.shape[i], block, x.mesh)]
    others = [Replicate() for argument in rest if hasattr(argument, "mesh")]  # A global scale.
    return [([place, place], [place, *others]) for place in (Replicate(), *whole)]


def _along(scale: Any, axes: str, axis: str, sizes: dict[str, int]) -> Any:
    """Where a scale lies if its product is divided along `axis`, or None if that cuts a block."""
    if axis not in axes or scale.ndim == 0 or (size := scale.shape[axes.index(axis)]) == 1:
        return Replicate()
    block = 1 if size == sizes[axis] else BLOCK
    return Shard(axes.index(axis)) if _splits(sizes[axis], block, scale.mesh) else None


def _splits(size: int, block: int, mesh: Any) -> bool:
    return block == 1 or size % (block * mesh.size()) == 0


register_sharding(torch.ops.fp8gemm.scaled_mm.default)(_scaled_mm)
register_sharding(torch.ops.fp8gemm.quantize.default)(_quantize)
