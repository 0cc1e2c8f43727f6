"""The meaning of a call in plain PyTorch. CPU tensors take this path."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..._formats.elements import FP8_DTYPES, saturating_cast
from ..._formats.granularities import BLOCK
from ..._formats.quantized import Quantized
from .check import Product


@torch.no_grad()
def evaluate(product: Product, alpha: float = 1.0, beta: float = 0.0) -> Tensor:
    a, b, given = product.a, product.b, product.out
    out: Tensor = (
        a.data.new_zeros(product.out_shape, dtype=product.out_dtype) if given is None else given
    )
    values_of_a, values_of_b = map(_values_by_batch, (a, b))
    for batch, (m, n, k) in enumerate(_parts(product, product.groups)):
        target = (out[batch] if out.dim() == 3 else out)[m, n]
        if target.numel() == 0:
            continue
        with torch.autocast("cpu", enabled=False):
            result = values_of_a(batch)[m, k] @ values_of_b(batch)[n, k].T
        if a.data.shape[2] != 0:
            result *= alpha
        if product.bias is not None:
            result += product.bias.expand(product.batches, -1, -1)[batch, :, n]
        if beta != 0:
            result += beta * target.float()
        if product.scale_result is not None and product.out_dtype in FP8_DTYPES:
            result *= product.scale_result.reshape(())
        target.copy_(saturating_cast(result, product.out_dtype))
    return out


def _values_by_batch(operand: Quantized) -> Callable[[int], Tensor]:
    """A stack is decoded one matrix at a time, and a matrix that all batches share only once."""
    is_shared = all(part is None or len(part) == 1 for part in operand[:2])
    decode = functools.lru_cache(maxsize=1)(lambda batch: operand.matrix(batch).values())
    return lambda batch: decode(0 if is_shared else batch)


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
        if 0 < number < k and number % unit:
            raise ValueError(f"offs has {number}; groups along K end on multiples of {unit}")
        end = max(number, begin)
        axis = "m" if product.grouping == "masked" else product.grouping
        yield tuple(slice(begin, end) if name == axis else everything for name in "mnk")
        begin = 0 if product.grouping == "masked" else end
