"""How to replace the inputs that kernels cannot read as they are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._problem import layout as _memory
from .._problem.formats import depth, swizzle_scales, unswizzle_scales
from .._problem.problem import ceil_div, round_up
from .._problem.product import Microscale, Product, Tensors

# By field of Tensors.
Copies = dict[str, Callable[[Tensor], Any]]
_TOUCHED_BYTES = 128 << 10


def for_any_kernel(tensors: Tensors, product: Product) -> Copies:
    if product.a.shape[2] == 0:
        return _sum_of_zeros()
    copies: Copies = {}
    if not _memory.is_aligned(product.a):
        copies["input"] = _memory.aligned_copy
    if not _memory.is_aligned(product.b):
        copies["mat2"] = lambda b: _memory.aligned_copy(b.mT).mT
    for name, checked in (("scale_a", product.scale_a), ("scale_b", product.scale_b)):
        scale = getattr(tensors, name)
        if isinstance(checked, Microscale):
            if not scale.is_contiguous() or scale.data_ptr() % _memory.ALIGNMENT:
                copies[name] = functools.partial(
                    Tensor.clone, memory_format=torch.contiguous_format
                )
        elif product.is_block_scaled and scale.dtype != torch.float32:
            copies[name] = Tensor.float
    for name in ("global_a", "global_b"):
        if (scale := getattr(tensors, name)) is not None and scale.dtype != torch.float32:
            copies[name] = Tensor.float
    if tensors.groups is not None and not tensors.groups.is_contiguous():
        copies["groups"] = Tensor.contiguous
    return copies


def for_whole_atoms(product: Product) -> Copies:
    """For tensor cores that take microscales. They multiply by the scales' padding, which may be
    NaN, and beside FP8 they load FP4 in aligned runs of 128."""
    assert isinstance(product.scale_b, Microscale)
    block, k = product.scale_b.block, depth(product.a)
    padded_k = round_up(k, 4 * block)
    mixed = depth(product.a) * product.b.shape[2] != depth(product.b) * product.a.shape[2]
    steps = (step for x in (product.a, product.b) for step in (x.data_ptr(), _memory.pitch(x)))
    if padded_k == k and not (mixed and any(step % 32 for step in steps)):
        return {}

    def padded(operand: Tensor) -> Tensor:
        rows, width = operand.shape
        zeros = operand.new_zeros((rows, width * padded_k // k), dtype=torch.uint8)
        zeros[:, :width] = operand.view(torch.uint8)
        return zeros.view(operand.dtype)

    def zero_padding(rows: int) -> Callable[[Tensor], Tensor]:
        return lambda scale: swizzle_scales(unswizzle_scales(scale, rows, ceil_div(k, block)))

    return {
        "input": padded,
        "mat2": lambda b: padded(b.t()).t(),
        "scale_a": zero_padding(product.a.shape[1]),
        "scale_b": zero_padding(product.b.shape[1]),
    }


def for_separate_batches(product: Product) -> Copies:
    """For Blackwell's TMA. Drivers before CUDA 13.2 take a tensor to be as large as the product of
    its sizes, and let TMA touch its first 128 KiB if that is more."""

    def separated(operand: Tensor) -> Tensor:
        return _memory.aligned_copy(operand.expand(product.batches, -1, -1))

    def is_at_risk(operand: Tensor) -> bool:
        whole = operand.expand(product.batches, -1, -1)
        return _memory.extent(whole) < _TOUCHED_BYTES <= whole.numel()

    copies: Copies = {}
    if is_at_risk(product.a):
        copies["input"] = separated
    if is_at_risk(product.b):
        copies["mat2"] = lambda b: separated(b.mT).mT
    return copies


def _sum_of_zeros() -> Copies:
    """What stands in for an empty K, whatever the formats are and the scales hold."""

    def zeros(operand: Tensor) -> Tensor:
        dtype = operand.dtype if operand.dtype == torch.float8_e5m2 else torch.float8_e4m3fn
        return operand.new_zeros((*operand.shape[:-1], _memory.ALIGNMENT), dtype=dtype)

    return {
        "input": zeros,
        "mat2": lambda b: zeros(b.mT).mT,
        **dict.fromkeys(("scale_a", "scale_b"), lambda s: s.new_ones((), dtype=torch.float32)),
        **dict.fromkeys(("global_a", "global_b"), lambda _: None),
    }
