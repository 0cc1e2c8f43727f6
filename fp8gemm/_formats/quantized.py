"""The quantised tensor: codes, scales and their stated format, which travel together."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._support.layout import Array, ceil_div, round_up
from .elements import depth, values_of
from .granularities import Format
from .swizzle import ATOM_ROWS, swizzle_scales, unswizzle_scales


class Quantized(NamedTuple):
    """A matrix or a stack of them, as tensors or as their layouts. In a stack's scales, a size of 1
    broadcasts. Tokens that stay in bf16 have no scale."""

    data: Array  # (..., rows, K), or narrower where several values share a byte.
    scale: Array  # (..., row blocks, K blocks), or (..., swizzled microscales).
    format: Format
    global_scale: Array = None  # Beside microscales: one element, or (..., rows or 1, 1).

    @classmethod
    def from_plain(
        cls, data: Tensor, scale: Tensor, form: Format, global_scale: Tensor | None = None
    ) -> Quantized:
        """For a matrix whose microscales are not swizzled."""
        return cls(
            data, swizzle_scales(scale) if form.is_microscaled else scale, form, global_scale
        )

    @property
    def shape(self) -> tuple[int, ...]:
        """Counted in values."""
        return (*self.data.shape[:-1], depth(self.data))

    @property
    def plain_scale(self) -> Tensor:
        """The scales as (..., row blocks, K blocks), whatever their format."""
        if not self.format.is_microscaled:
            scale: Tensor = self.scale
            return scale
        *stack, rows, k = self.shape
        tall, columns = round_up(rows, ATOM_ROWS), ceil_div(k, self.format.block_depth)
        scale = unswizzle_scales(self.scale.flatten(), math.prod(stack) * tall, columns)
        return scale.view(*stack, tall, columns)[..., :rows, :]

    def values(self) -> Tensor:
        """In FP32."""
        return self.scaled(values_of(self.data, self.format.element))

    def values_as(self, dtype: torch.dtype) -> Tensor:
        if len(self.data.shape) == 2:
            return self.values().to(dtype)
        values: Tensor = self.scale.new_empty(self.shape, dtype=dtype)
        for index in range(len(values)):  # A whole stack in FP32 might not fit.
            values[index] = self.matrix(index).values()
        return values

    def scaled(self, values: Tensor) -> Tensor:
        """Some numbers in place of its codes', times its scales."""
        factor = self.global_scale
        if self.scale is not None:
            values = values * spread(self.plain_scale.float(), self.format, *values.shape[-2:])
        if factor is None:
            return values
        return torch.mul(values, factor.reshape(()) if factor.numel() == 1 else factor)

    def map(self, function: Callable[[Array], Array]) -> Quantized:
        data, scale, form, factor = self
        scale, factor = (None if part is None else function(part) for part in (scale, factor))
        return Quantized(function(data), scale, form, factor)

    def batched(self) -> Quantized:
        """A matrix as a stack of one."""
        data, scale, form, factor = self
        if len(data.shape) == 3:
            return self
        return Quantized(
            data.unsqueeze(0), None if scale is None else scale.unsqueeze(0), form, factor
        )

    def beside_wide_tokens(self) -> Quantized:
        """As kernels for bf16 tokens read it. FP8 with a scale for each row, or one for all, is
        MXFP8 that has only a global scale."""
        data, scale, form, _ = self
        if form.is_microscaled:
            return self
        assert not form.has_blocks
        return Quantized(data, None, Format.named("mxfp8", form.element), with_batch(scale))

    def matrix(self, index: int) -> Quantized:
        """One of a stack's."""
        factor = self.global_scale
        if factor is not None and factor.numel() == 1:
            return self._replace(global_scale=None).matrix(index)._replace(global_scale=factor)
        return self.map(lambda stack: stack[index if len(stack) > 1 else 0])


def spread(scale: Tensor, form: Format, rows: int, k: int) -> Tensor:
    """Repeats block scales, so that they broadcast to their data."""
    if form.block_rows > 1 and scale.shape[-2] != 1:
        scale = scale.repeat_interleave(form.block_rows, dim=-2)[..., :rows, :]
    if form.block_depth and scale.shape[-1] != 1:
        scale = scale.repeat_interleave(form.block_depth, dim=-1)[..., :k]
    return scale


def with_batch(array: Array) -> Array:
    return array if len(array.shape) == 3 else array.unsqueeze(0)
