"""The meaning of a call in plain PyTorch. CPU tensors take this path."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from ..._core.problem import BLOCK, ceil_div
from ..._formats.elements import FP8_DTYPES, unswizzle_scales, values_of
from ..._formats.quantized import Operand
from .check import Product


def dequantized(operand: Operand) -> Tensor:
    """(batches, rows, K) in FP32."""
    data, scale, (element, block_rows, block_depth), global_scale = operand
    values = values_of(data, element)
    _, rows, k = values.shape
    if scale is not None:
        if operand.format.is_microscaled:
            columns = ceil_div(k, block_depth)
            scale = torch.stack([unswizzle_scales(each, rows, columns).float() for each in scale])
        values = values * spread(scale.float(), block_rows, block_depth, rows, k)
    if global_scale is None:
        return values
    return torch.mul(values, global_scale if global_scale.dim() == 3 else global_scale.reshape(()))


def spread(scale: Tensor, block_rows: int, block_depth: int, rows: int, k: int) -> Tensor:
    """Repeats block scales, so that they broadcast to their data."""
    if block_rows > 1 and scale.shape[-2] != 1:
        scale = scale.repeat_interleave(block_rows, dim=-2)[..., :rows, :]
    if block_depth and scale.shape[-1] != 1:
        scale = scale.repeat_interleave(block_depth, dim=-1)[..., :k]
    return scale


def saturating_cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype in FP8_DTYPES:
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return values.to(dtype)


@torch.no_grad()
def evaluate(product: Product, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    a, b = (dequantized(x).expand(product.batches, -1, -1) for x in (product.a, product.b))
    out = product.out
    if out is None:
        out = a.new_zeros(product.out_shape, dtype=product.out_dtype)
    for batch, (m, n, k) in enumerate(_parts(product, product.groups)):
        target = (out[batch] if out.dim() == 3 else out)[m, n]
        with torch.autocast("cpu", enabled=False):
            result = a[batch, m, k] @ b[batch, n, k].T
        if a.shape[2] != 0:
            result *= alpha
        if product.bias is not None:
            result += product.bias.expand(product.batches, -1, -1)[batch, :, n]
        if beta != 0:
            result += beta * target.float()
        if product.scale_result is not None and product.out_dtype in FP8_DTYPES:
            result *= product.scale_result.reshape(())
        target.copy_(saturating_cast(result, product.out_dtype))
    return out


def _parts(product: Product, groups: Tensor | None) -> Iterator[tuple[slice, ...]]:
    """Each batch's range of M, N and K. Bad offsets mean what they mean to the kernels."""
    everything = slice(None)
    if groups is None or groups.is_meta:
        yield from [(everything,) * 3] * product.batches
        return
    k, unit = product.a.data.shape[2], 1
    if product.grouping == "k":
        unit = BLOCK if product.is_block_scaled else 16
    begin = 0
    for number in groups.tolist():
        end = max(number if number >= k else number // unit * unit, begin)
        axis = "m" if product.grouping == "masked" else product.grouping
        yield tuple(slice(begin, end) if name == axis else everything for name in "mnk")
        begin = 0 if product.grouping == "masked" else end
