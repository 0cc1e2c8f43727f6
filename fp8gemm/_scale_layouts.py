"""The scale layouts of `torch.nn.functional`, where a recipe is spelt out and never inferred."""

from __future__ import annotations

from torch import Tensor

from ._arguments import WIDE_DTYPES, check_tensor
from ._problem import BLOCK, ceil_div, round_up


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
