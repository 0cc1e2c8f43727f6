"""Each way of giving values their scales, declared once with its reference arithmetic.

The kernels give the same bits. A new format is an entry in `BY_NAME`, and a template that reads it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .elements import DTYPE_NAMES, FP4, FP6_TYPES, FP8_TYPES, largest_value

BLOCK = 128
ROUNDINGS = ("floor", "ceil", "even", "rceil")
SMALLEST_AMAX = 1e-12  # Keeps the scale of an all-zero block, and its inverse, finite.
NVFP4_RANGE = 6 * 448  # Of a value times its block's scale.

_ONE = 1 << 23  # A step of the exponent, in the bits of an FP32 number.
_BIAS, _NAN = 127, 255


class ScaleRule(NamedTuple):
    """What a block's scale depends on, besides its largest magnitude."""

    dtype: torch.dtype  # Of the values.
    largest_amax: float
    rounding: str
    global_scale: Tensor | None = None


def _float_scale(amax: Tensor, rule: ScaleRule) -> tuple[Tensor, Tensor]:
    scale = amax.clamp(SMALLEST_AMAX, rule.largest_amax) * (1 / largest_value(rule.dtype))
    if rule.rounding == "rceil":
        power = ((scale.view(torch.int32) + (_ONE - 1)) & -_ONE).view(torch.float32)
        scale = power.where(~scale.isnan(), scale)
    return scale, scale.reciprocal()


def _mx_scale(amax: Tensor, rule: ScaleRule) -> tuple[Tensor, Tensor]:
    largest, is_bad = largest_value(rule.dtype), ~amax.isfinite()
    if rule.rounding == "rceil":
        ratio = (amax / largest).view(torch.int32)
        exponent = ((ratio - 1) // _ONE + 1).where(ratio > _ONE // 2, 0)
    else:
        steps = 2 ** int(DTYPE_NAMES[rule.dtype][-1])  # Between two powers of two.
        carry = {"floor": 0, "ceil": _ONE - 1, "even": _ONE // 2 // steps}[rule.rounding]
        power = (amax.view(torch.int32) + carry) // _ONE
        exponent = (power - int(math.log2(largest))).clamp(min=0)
    inverse = ((2 * _BIAS - exponent) * _ONE).view(torch.float32)
    bits = exponent.masked_fill(is_bad, _NAN).to(torch.uint8)
    return bits.view(torch.float8_e8m0fnu), inverse.masked_fill(is_bad, torch.nan)


def _nvfp4_scale(amax: Tensor, rule: ScaleRule) -> tuple[Tensor, Tensor]:
    assert rule.global_scale is not None
    factor, e4m3 = rule.global_scale.float().reshape(()), torch.finfo(torch.float8_e4m3fn)
    ratio = amax.where(amax.isfinite(), torch.nan) / largest_value(FP4) / factor
    scale = ratio.clamp(e4m3.tiny, e4m3.max).to(torch.float8_e4m3fn)
    return scale, factor.reciprocal() / scale.float()


def nvfp4_global_scale(*tensors: Tensor) -> Tensor:
    """The one that lets their block scales use all of e4m3's range."""
    ends = (torch.stack(t.detach().aminmax()).float().abs().amax() for t in tensors if t.numel())
    least = tensors[0].new_full((1,), SMALLEST_AMAX, dtype=torch.float32)
    return (
        functools.reduce(torch.maximum, (end.to(least.device) for end in ends), least) / NVFP4_RANGE
    )


class Granularity(NamedTuple):
    """What `quantize` takes by name."""

    recipe: str  # That of a layer, or a product, with such weights.
    cpp_name: str
    block_rows: int  # How many rows share a scale; zero for all.
    block_depth: int  # The same along K.
    elements: tuple[str, ...] = FP8_TYPES  # The first is the default.
    token_elements: tuple[str, ...] = FP8_TYPES  # What such weights can be multiplied by.
    scale_dtype: torch.dtype = torch.float32
    # From blocks' largest magnitudes to their scales, and to what their values are multiplied by.
    scale_of: Callable[[Tensor, ScaleRule], tuple[Tensor, Tensor]] = _float_scale
    keywords: tuple[str, ...] = ("amax_cap", "scale_rounding")  # Those of `quantize` that count.
    weight_rounding: str | None = None  # The rule that costs a model least.

    @property
    def is_microscaled(self) -> bool:
        return self.scale_dtype != torch.float32


def _mx(recipe: str, elements: tuple[str, ...], tokens: tuple[str, ...], best: str) -> Granularity:
    scales = torch.float8_e8m0fnu, _mx_scale, ("scale_rounding",)
    return Granularity(recipe, "kMx", 1, 32, elements, (*tokens, "bf16"), *scales, best)


_FIXABLE = ("scale", "amax_cap", "scale_rounding")
BY_NAME = {
    "tensorwise": Granularity("tensorwise", "kTensor", 0, 0, keywords=_FIXABLE),
    "rowwise": Granularity("rowwise", "kRow", 1, 0, keywords=_FIXABLE),
    "1x128": Granularity("blockwise", "kSegment", 1, BLOCK),
    "128x128": Granularity("blockwise", "kBlock", BLOCK, BLOCK),
    "mxfp8": _mx("mxfp8", FP8_TYPES, (*FP8_TYPES, "e2m1"), "rceil"),
    "mxfp6": _mx("mxfp6", FP6_TYPES, (*FP8_TYPES, "e2m1"), "even"),
    "mxfp4": _mx("mxfp4", ("e2m1",), ("e2m1", *FP8_TYPES), "even"),
    "nvfp4": Granularity(
        *("nvfp4", "kNvfp4", 1, 16, ("e2m1",), ("e2m1", "bf16")),
        *(torch.float8_e4m3fn, _nvfp4_scale, ("global_scale",)),
    ),
}
BY_RECIPE = {each.recipe: each for each in BY_NAME.values()}  # As a layer's weights have it.
MICRO_BLOCKS = {name: each.block_depth for name, each in BY_NAME.items() if each.is_microscaled}
SCALE_DTYPES = {block: BY_NAME[name].scale_dtype for name, block in MICRO_BLOCKS.items()}
BLOCKS = {dtype: block for block, dtype in SCALE_DTYPES.items()}


class Format(NamedTuple):
    """How a matrix is stored: its values' type, and what shares a scale."""

    element: str
    block_rows: int = 0
    block_depth: int = 0

    @classmethod
    def named(cls, granularity: str, element: str | None = None) -> Format:
        each = BY_NAME[granularity]
        return cls(element or each.elements[0], each.block_rows, each.block_depth)

    @property
    def has_blocks(self) -> bool:
        """Of 128 values, with FP32 scales."""
        return self.block_depth == BLOCK

    @property
    def is_microscaled(self) -> bool:
        return 0 < self.block_depth < BLOCK

    @property
    def fp6(self) -> str | None:
        """The word that calls need beside such bytes."""
        return self.element if self.element in FP6_TYPES else None

    @property
    def granularity(self) -> str:
        rows = self.block_rows or self.block_depth  # Blocks that all rows share are square ones.
        return _NAMES[self.element, rows, self.block_depth]

    @property
    def recipe(self) -> str:
        return BY_NAME[self.granularity].recipe


_NAMES = {
    (element, each.block_rows, each.block_depth): name
    for name, each in BY_NAME.items()
    for element in each.elements
}
# Tokens in bf16; and the same where a kernel may round them to e4m3, with a scale for each row.
WIDE, ROUNDABLE = Format("bf16"), Format("bf16", 1)
