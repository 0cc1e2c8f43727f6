"""The meaning of a call in plain PyTorch. CPU tensors take this path."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from .._problem.formats import unswizzle_scales, values_of
from .._problem.problem import BLOCK, ceil_div
from .._problem.product import FP8_DTYPES, Microscale, Product, Scale, Tensors


def dequantized(operand: Tensor, scale: Scale | Microscale) -> Tensor:
    if isinstance(scale, Microscale):
        return _microscaled(values_of(operand), scale)
    _, rows, k = operand.shape
    factors = scale.values.float()
    if scale.block_rows == BLOCK:
        factors = factors.repeat_interleave(BLOCK, dim=1)[:, :rows]
    if scale.varies_along_k:
        factors = factors.repeat_interleave(BLOCK, dim=2)[:, :, :k]
    return operand.float() * factors


def _microscaled(values: Tensor, scale: Microscale) -> Tensor:
    _, rows, k = values.shape
    if scale.values is not None:
        plain = unswizzle_scales(scale.values, rows, ceil_div(k, scale.block))
        values = values * plain.float().repeat_interleave(scale.block, dim=1)[:, :k]
    return values if scale.global_scale is None else values * scale.global_scale.reshape(())


def saturating_cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype in FP8_DTYPES:
        values = values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return values.to(dtype)


@torch.no_grad()
def evaluate(product: Product, tensors: Tensors, alpha: float, beta: float) -> Tensor:
    a, b = (
        dequantized(operand, scale).expand(product.batches, -1, -1)
        for operand, scale in ((product.a, product.scale_a), (product.b, product.scale_b))
    )
    out = tensors.out
    if out is None:
        out = a.new_zeros(product.out_shape, dtype=product.out_dtype)
    for batch, (m, n, k) in enumerate(_parts(product, tensors.groups)):
        target = (out[batch] if out.dim() == 3 else out)[m, n]
        with torch.autocast("cpu", enabled=False):
            result = a[batch, m, k] @ b[batch, n, k].T
        if a.shape[2] != 0:
            result *= alpha
        if product.bias is not None:
            result += product.bias.expand(product.batches, -1, -1)[batch, :, n]
        if beta != 0:
            result += beta * target.float()
        if tensors.scale_result is not None and product.out_dtype in FP8_DTYPES:
            result *= tensors.scale_result.reshape(())
        target.copy_(saturating_cast(result, product.out_dtype))
    return out


def _parts(product: Product, groups: Tensor | None) -> Iterator[tuple[slice, ...]]:
    """Each batch's range of M, N and K. Bad offsets mean what they mean to the kernels."""
    everything = slice(None)
    if groups is None or groups.is_meta:
        yield from [(everything,) * 3] * product.batches
        return
    k, unit = product.a.shape[2], 1
    if product.grouping == "k":
        unit = BLOCK if product.is_block_scaled else 16
    begin = 0
    for number in groups.tolist():
        end = max(number if number >= k else number // unit * unit, begin)
        axis = "m" if product.grouping == "masked" else product.grouping
        yield tuple(slice(begin, end) if name == axis else everything for name in "mnk")
        begin = 0 if product.grouping == "masked" else end
