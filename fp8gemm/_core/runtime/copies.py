"""How to replace the inputs that kernels cannot read as they are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._formats.elements import ATOM_ROWS, FP4, depth, is_fp6, swizzle_scales, unswizzle_scales
from ..._ops.matmul.check import Product
from ..._support.layout import ALIGNMENT, Array, Result, batch_stride, is_aligned, pitch
from ..problem import ceil_div, round_up
from .declaration import Need

Copies = dict[str, Callable[[Tensor], Any]]  # By the name of an input.


def aligned_copy(matrices: Tensor) -> Tensor:
    return _copy_to(Result.aligned(matrices.shape, matrices.dtype), matrices)


def materialised(tensor: Tensor) -> Tensor:
    """A contiguous copy, whose memory is its value."""
    return _copy_to(Result.contiguous(tensor.shape, tensor.dtype), tensor)


def _copy_to(layout: Result, tensor: Tensor) -> Tensor:
    """Through bytes for FP4, which not every torch can copy."""
    dtype = torch.uint8 if tensor.dtype == FP4 else tensor.dtype
    target = layout._replace(dtype=dtype).like(torch.empty(0, device=tensor.device))
    return target.copy_(tensor if dtype == tensor.dtype else tensor.view(dtype)).view(tensor.dtype)


def _is_plain_scale(scale: Array) -> bool:
    """FP32 scales may have any strides, and microscales are read in aligned runs."""
    if scale.itemsize != 1:
        return True
    return bool(scale.is_contiguous() and scale.data_ptr() % ALIGNMENT == 0)


K_LAST = Need(is_aligned, aligned_copy)
K_BEFORE_LAST = Need(lambda b: is_aligned(b.mT), lambda b: aligned_copy(b.mT).mT)
SCALES = Need(_is_plain_scale, materialised)
CONTIGUOUS = Need(lambda array: array.is_contiguous(), materialised)
CONTIGUOUS_FP32 = Need(
    lambda array: array.dtype == torch.float32 and array.is_contiguous(),
    lambda tensor: tensor.float().contiguous(),
)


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
    if padded_k == k and runs_align and not (is_fp6(b) and pitch(b) % 3):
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
