"""A request to quantise a matrix: the layouts of its results, and those in plain PyTorch."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._support.layout import Result, ceil_div
from .elements import DTYPE_NAMES, FP6_TYPES, OPERAND_BITS, as_bytes, saturating_cast
from .granularities import BY_NAME, Format, ScaleRule
from .quantized import spread
from .swizzle import swizzle_scales, swizzled_size


class Request(NamedTuple):
    granularity: str
    dtype: torch.dtype = torch.float8_e4m3fn
    largest_amax: float = math.inf
    rounding: str = "floor"

    @property
    def format(self) -> Format:
        return Format.named(self.granularity, DTYPE_NAMES[self.dtype])

    def scale_for(self, amax: Tensor, global_scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Scales for blocks with these largest magnitudes, and their values' multipliers."""
        rule = ScaleRule(self.dtype, self.largest_amax, self.rounding, global_scale)
        return BY_NAME[self.granularity].scale_of(amax.float(), rule)

    def results(self, rows: int, k: int) -> tuple[Result, Result]:
        """Data and scale, in the strides that products read best. Kernels write whole vectors."""
        (element, height, depth), each = self.format, BY_NAME[self.granularity]
        dtype = torch.uint8 if element in FP6_TYPES else self.dtype
        data = Result.aligned((rows, k * OPERAND_BITS[element] // 8), dtype)
        shape = (ceil_div(rows, height) if height else 1, ceil_div(k, depth) if depth else 1)
        if each.is_microscaled:
            return data, Result.contiguous((swizzled_size(*shape),), each.scale_dtype)
        if height == 1 and depth:
            return data, Result(shape, (1, rows), each.scale_dtype)
        return data, Result.contiguous(shape, each.scale_dtype)

    @torch.no_grad()
    def evaluate(self, x: Tensor, given: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """`given` is a fixed scale, or NVFP4's global one."""
        (rows, k), form = x.shape, self.format
        data, scale = (result.like(x) for result in self.results(rows, k))
        if given is not None and not form.is_microscaled:
            found = given.float().reshape(scale.shape)
            inverse = found.reciprocal()
        else:
            found, inverse = self.scale_for(_largest_magnitudes(x, form), given)
        codes = saturating_cast(x.float() * spread(inverse, form, rows, k), self.dtype)
        as_bytes(Tensor.copy_, data, codes)
        return data, swizzle_scales(found) if form.is_microscaled else scale.copy_(found)


def _largest_magnitudes(x: Tensor, form: Format) -> Tensor:
    magnitudes = x.float().abs()
    for size in (form.block_depth, form.block_rows):
        length = magnitudes.shape[1]
        count, size = (ceil_div(length, size), size) if size else (1, max(length, 1))
        padded = pad(magnitudes, (0, count * size - length))
        magnitudes = padded.unflatten(1, (count, size)).amax(dim=2).t()
    return magnitudes.contiguous()
