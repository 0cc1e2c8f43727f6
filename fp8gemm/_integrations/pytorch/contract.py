"""Which calls PyTorch's own scaled products accept. They are far stricter than fp8gemm's.

Only what fp8gemm's checks would let through is tested here. To refuse too much is safe, since
PyTorch then runs the call.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..._formats.elements import FP4, FP8_DTYPES, depth
from ..._formats.granularities import BLOCK, BLOCKS
from ..._ops.matmul.scale_layouts import MICRO_RECIPES
from ..._support.layout import ceil_div, is_aligned, round_up
from .overloads import TorchTensors

E4M3, E5M2 = FP8_DTYPES
_HALVES = (torch.bfloat16, torch.float16)
_FINE, _COARSE = "BlockWise1x128", "BlockWise128x128"

Recipes = tuple[str, str]


def accepts_inferred(tensors: TorchTensors, out_dtype: torch.dtype, fast: bool) -> bool:
    """For `_scaled_mm`, which takes the first recipe that the scales' shapes and strides fit."""
    (m, k), n = tensors.input.shape, tensors.mat2.shape[1]
    a, b, blocks = tensors.scale_a, tensors.scale_b, ceil_div(k, BLOCK)
    if a.numel() == b.numel() == 1 and max(a.dim(), b.dim()) <= 2:
        return _accepts_dense(tensors, out_dtype, tensorwise=True)
    rowwise = _lies(a, (m, 1), (1, 1)) and _lies(b, (1, n), (1, 1))
    fine_a, fine_b = _lies(a, (m, blocks), (1, m)), _lies(b, (blocks, n), (n, 1))
    coarse_a = _lies(a, (ceil_div(m, BLOCK), blocks), (blocks, 1))
    coarse_b = _lies(b, (blocks, ceil_div(n, BLOCK)), (1, blocks))
    blockwise = (fine_a and (fine_b or coarse_b)) or (coarse_a and fine_b)
    return (rowwise or (blockwise and not fast)) and _accepts_dense(tensors, out_dtype)


def accepts_spelt_out(
    tensors: TorchTensors, recipes: Recipes, out_dtype: torch.dtype, fast: bool
) -> bool:
    """For `_scaled_mm_v2`."""
    (m, k), n = tensors.input.shape, tensors.mat2.shape[1]
    a, b, blocks = tensors.scale_a, tensors.scale_b, ceil_div(k, BLOCK)
    if recipes == ("TensorWise", "TensorWise"):
        return _accepts_dense(tensors, out_dtype, tensorwise=True)
    if recipes == ("RowWise", "RowWise"):
        fits = _lies(a, (m, 1), (1, 1)) and b.shape == (1, n) and b.stride(1) == 1
        return fits and _accepts_dense(tensors, out_dtype)

    def has_blocks(scale: Tensor, recipe: str, rows: int) -> bool:
        shape = (rows, blocks) if recipe == _FINE else (round_up(blocks, 4), ceil_div(rows, BLOCK))
        pitches = (shape[0], 1) if shape[1] == 1 else (shape[0],)
        return scale.shape == shape and scale.stride(0) == 1 and scale.stride(1) in pitches

    return (
        recipes in ((_FINE, _COARSE), (_FINE, _FINE), (_COARSE, _FINE))
        and has_blocks(a, recipes[0], m)
        and has_blocks(b, recipes[1], n)
        and tensors.input.dtype == tensors.mat2.dtype == E4M3
        and not fast
        and _accepts_dense(tensors, out_dtype)
    )


def accepts_grouped(tensors: TorchTensors, recipes: Recipes | None, out_dtype: torch.dtype) -> bool:
    """For both grouped operators."""
    pairs = ((tensors.input, tensors.scale_a, -2), (tensors.mat2, tensors.scale_b, -1))
    return (
        recipes in (None, ("RowWise", "RowWise"))
        and _accepts_operands(tensors)
        and all(
            operand.dtype == E4M3
            and scale.dim() == operand.dim() - 1
            and scale.stride(-1) == 1
            and scale.shape[:-1] == operand.shape[:-2]
            and scale.shape[-1] >= operand.shape[rows]
            for operand, scale, rows in pairs
        )
        and (tensors.offs is None or tensors.offs.is_contiguous())
        and tensors.bias is None
        and tensors.scale_result is None
        and out_dtype == torch.bfloat16
    )


def accepts_microscaled(
    tensors: TorchTensors, recipes: Recipes | None, out_dtype: torch.dtype, fast: bool
) -> bool:
    """For both dense operators, as they are on Blackwell."""
    a, b, block = tensors.input, tensors.mat2, BLOCKS[tensors.scale_b.dtype]
    formats = {a.dtype, b.dtype}
    if recipes is None:
        known = formats in ({E4M3}, {E4M3, E5M2}) or (formats == {FP4} and block == 16)
    else:
        known = MICRO_RECIPES.get(recipes[0]) == block and formats in ({E4M3}, {FP4})
    global_scales = (tensors.global_a, tensors.global_b)
    return (
        known
        and not (fast and FP4 in formats)
        and (a.shape[1] if recipes is None else depth(a)) % 16 == b.shape[1] % 16 == 0
        and _accepts_layouts(tensors)
        and tensors.scale_a.is_contiguous()
        and tensors.scale_b.is_contiguous()
        and all(scale is None or scale.dtype == torch.float32 for scale in global_scales)
        and out_dtype not in FP8_DTYPES
        and _accepts_bias(tensors.bias, out_dtype)
    )


def _accepts_dense(tensors: TorchTensors, out_dtype: torch.dtype, tensorwise: bool = False) -> bool:
    formats = (tensors.input.dtype, tensors.mat2.dtype)
    return (
        _accepts_operands(tensors)
        and formats != (E5M2, E5M2)
        and (out_dtype not in FP8_DTYPES or (tensorwise and out_dtype in formats))
        and _accepts_bias(tensors.bias, out_dtype)
    )


def _accepts_bias(bias: Tensor | None, out_dtype: torch.dtype) -> bool:
    dtypes = _HALVES if out_dtype in FP8_DTYPES else {out_dtype} & {*_HALVES}
    return bias is None or (bias.dtype in dtypes and bias.stride() == (1,))


def _accepts_operands(tensors: TorchTensors) -> bool:
    return (
        tensors.input.shape[-1] % 16 == tensors.mat2.shape[-1] % 16 == 0
        and _accepts_layouts(tensors)
        and tensors.scale_a.dtype == tensors.scale_b.dtype == torch.float32
    )


def _accepts_layouts(tensors: TorchTensors) -> bool:
    a, b = tensors.input, tensors.mat2
    return a.stride(-1) == b.stride(-2) == 1 and is_aligned(a) and is_aligned(b.mT)


def _lies(scale: Tensor, shape: tuple[int, int], strides: tuple[int, int]) -> bool:
    """The stride of an axis of size 1 does not count."""
    return scale.shape == shape and all(
        size == 1 or scale.stride(axis) == strides[axis] for axis, size in enumerate(shape)
    )
