"""The scale layouts of `torch.nn.functional`, where a recipe is spelt out and never inferred."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._formats.elements import FP4, WIDE_DTYPES, depth, pack, unpack
from ..._formats.granularities import BLOCK, SCALE_DTYPES
from ..._formats.swizzle import swizzle_scales, swizzled_size
from ..._support.checks import check_tensor
from ..._support.layout import ceil_div, round_up
from ..._support.words import parse_word

MICRO_RECIPES = {"BlockWise1x32": 32, "BlockWise1x16": 16}


class Level(NamedTuple):
    """One of an operand's scales, with the names of its enums."""

    scale: Tensor
    recipe: str
    swizzle: str


def dense_scale(side: str, scale: Tensor, recipe: object, operand: Tensor) -> Tensor:
    """A view of operand "a"'s or "b"'s scale in the layout that `scaled_mm` takes."""
    check_tensor(f"scale_{side}", scale, WIDE_DTYPES)
    if side == "a":
        return _by_row(side, scale, recipe, operand.shape)
    return _by_row(side, scale, recipe, (*operand.shape[:-2], *operand.shape[:-3:-1])).mT


def grouped_scale(side: str, scale: Tensor, recipe: object, operand: Tensor) -> Tensor:
    """The same for `scaled_grouped_mm`, whose rowwise scales are already torch's."""
    check_tensor(f"scale_{side}", scale, WIDE_DTYPES)
    if recipe != "RowWise":
        return dense_scale(side, scale, recipe, operand)
    if scale.dim() != operand.dim() - 1:
        raise ValueError(
            f"scale_{side} has {scale.dim()} axes; RowWise takes one fewer than mat_{side} has"
        )
    return scale


def microscales(
    side: str, levels: list[Level], operand: Tensor, recipe: str
) -> tuple[Tensor, Tensor | None]:
    """The swizzled scales and the global one of a (rows, K) operand, in a `recipe` product."""
    names, block = [level.recipe for level in levels], MICRO_RECIPES[recipe]
    if names not in ([recipe], [recipe, "TensorWise"], ["TensorWise"], []):
        raise ValueError(
            f"scale_recipe_{side} is {', '.join(names)}; beside {recipe}, use the same, "
            "TensorWise, both in that order, or None"
        )
    global_scale = levels[-1].scale if "TensorWise" in names else None
    if recipe not in names:
        wide = operand.dtype == torch.bfloat16
        return operand.new_empty(0) if wide else _unit_scales(operand, block), global_scale
    scale, _, swizzle = levels[0]
    check_tensor(f"scale_{side}", scale, (SCALE_DTYPES[block],))
    if swizzle != "NO_SWIZZLE":
        return scale, global_scale
    expected = (operand.shape[0], ceil_div(depth(operand), block))
    if scale.shape != expected:
        raise ValueError(
            f"scale_{side} has shape {tuple(scale.shape)}; {recipe} takes {expected}, "
            f"unless swizzle_{side} is SWIZZLE_32_4_4"
        )
    return swizzle_scales(scale), global_scale


def packed_along_k(side: str, operand: Tensor, packed: str) -> Tensor:
    """A (rows, K) operand with FP4's pairs along K, given the axis that they lie along now."""
    if parse_word(f"packed_{side}", packed, ("k", "m" if side == "a" else "n")) == "k":
        return operand
    if operand.dtype != FP4 or operand.shape[1] % 2:
        raise ValueError(f"packed_{side} is {packed!r}, which needs FP4 and an even K")
    return pack(unpack(operand.t()).t().contiguous())


def _by_row(side: str, scale: Tensor, recipe: object, shape: tuple[int, ...]) -> Tensor:
    """A view as (..., row blocks, K blocks), for an operand seen as (..., rows, K)."""
    *batch, rows, k = shape
    k_blocks = ceil_div(k, BLOCK)
    expected: tuple[int, ...]
    if recipe == "TensorWise":
        expected = (1, 1)
        if scale.numel() == 1:
            return scale.reshape(1, 1)
    elif recipe == "RowWise":
        expected = (rows, 1) if side == "a" else (1, rows)
        if scale.shape in ((rows, 1), (1, rows), (rows,)):
            return scale.reshape(rows, 1)
    elif recipe == "BlockWise1x128":
        expected = (*batch, rows, k_blocks)
        if scale.shape == expected:
            return scale
    elif recipe == "BlockWise128x128":
        expected = (*batch, round_up(k_blocks, 4), ceil_div(rows, BLOCK))
        if scale.shape in (expected, (*batch, k_blocks, expected[-1])):
            return scale[..., :k_blocks, :].mT
    else:
        raise ValueError(
            f"scale_recipe_{side} is {recipe}; "
            "use TensorWise, RowWise, BlockWise1x128 or BlockWise128x128"
        )
    raise ValueError(f"scale_{side} has shape {tuple(scale.shape)}; {recipe} takes {expected}")


def _unit_scales(operand: Tensor, block: int) -> Tensor:
    """Swizzled scales that leave a (rows, K) operand as it is."""
    size = swizzled_size(operand.shape[0], ceil_div(depth(operand), block))
    ones = torch.full((size,), {32: 127, 16: 0x38}[block], dtype=torch.uint8, device=operand.device)
    return ones.view(SCALE_DTYPES[block])
