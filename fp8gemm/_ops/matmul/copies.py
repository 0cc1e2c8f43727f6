"""The copies that only some products need."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from ..._core.runtime.copies import Copies
from ..._formats.elements import depth, holds_fp6
from ..._formats.swizzle import ATOM_ROWS, swizzle_scales, unswizzle_scales
from ..._support.layout import ALIGNMENT, Array, batch_stride, ceil_div, pitch, round_up
from .check import Product


def for_block_scales(product: Product) -> Copies:
    """Mainloops read only FP32."""
    scales = (("scale_a", product.a.scale), ("scale_b", product.b.scale))
    return {n: Tensor.float for n, s in scales if s is not None and s.dtype != torch.float32}


def for_whole_atoms(product: Product) -> Copies:
    """For tensor cores that take microscales. They multiply by the scales' padding, which may be
    NaN, and beside another type they load FP4 and FP6 in aligned runs of 128."""
    a, b = product.a.data, product.b.data
    block, k = product.b.format.block_depth, depth(a)
    padded_k = round_up(k, 4 * block)
    steps = (step for x in (a, b) for step in (x.data_ptr(), pitch(x), batch_stride(x)))
    runs_align = a.shape[2] == b.shape[2] or not any(step % 32 for step in steps)
    if padded_k == k and runs_align and not (holds_fp6(b) and pitch(b) % 3):
        return {}

    def padded(operand: Tensor) -> Tensor:
        *leading, width = operand.shape
        zeros = operand.new_zeros((*leading, width * padded_k // k), dtype=torch.uint8)
        zeros[..., :width] = operand.view(torch.uint8)
        return zeros.view(operand.dtype)

    def zero_padding(operand: Array, scale: Tensor) -> Tensor:
        (count, rows, _), columns = operand.shape, ceil_div(k, block)
        tall = unswizzle_scales(scale.flatten(), count * round_up(rows, ATOM_ROWS), columns)
        return swizzle_scales(tall).view(scale.shape)

    return {
        "input": padded,
        "mat2": lambda b: padded(b.mT).mT,
        "scale_a": functools.partial(zero_padding, a),
        "scale_b": functools.partial(zero_padding, b),
    }


def for_empty_sums() -> Copies:
    """What stands in for an empty K, whatever the formats are and the scales hold."""

    def zeros(operand: Tensor) -> Tensor:
        dtype = operand.dtype if operand.dtype == torch.float8_e5m2 else torch.float8_e4m3fn
        return operand.new_zeros((*operand.shape[:-1], ALIGNMENT), dtype=dtype)

    return {
        "input": zeros,
        "mat2": lambda b: zeros(b.mT).mT,
        **dict.fromkeys(("scale_a", "scale_b"), lambda s: s.new_ones((), dtype=torch.float32)),
        **dict.fromkeys(("global_a", "global_b"), lambda _: None),
    }
