"""Checks a quantiser's arguments, and lays out its results."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.problem import BLOCK, MICRO_BLOCKS, OPERAND_BITS, ceil_div
from ..._formats.elements import (
    DTYPE_NAMES,
    FP4,
    FP6_DTYPES,
    FP8_DTYPES,
    MAGNITUDES,
    SCALE_DTYPES,
    swizzled_size,
)
from ..._formats.quantized import Format, quantized_operand
from ..._support.checks import check_dtype, check_rank, check_single
from ..._support.layout import Array, Result
from ..._support.words import parse_word

FP8_GRANULARITIES = ("tensorwise", "rowwise", "1x128", "128x128")
GRANULARITIES = (*FP8_GRANULARITIES, *MICRO_BLOCKS)
ROUNDINGS = ("floor", "ceil", "even", "rceil")
SMALLEST_AMAX = 1e-12  # Keeps the scale of an all-zero block, and its inverse, finite.
# Between them, these show every format of tokens: one row's scale may be read as another recipe's.
TELLING_ROWS = (1, 2 * BLOCK)
_MANTISSA = (1 << 23) - 1


class Request(NamedTuple):
    granularity: str
    dtype: torch.dtype = torch.float8_e4m3fn
    largest_amax: float = math.inf
    rounding: str = "floor"

    @property
    def largest_value(self) -> float:
        return (
            MAGNITUDES[self.dtype][-1] if self.dtype in MAGNITUDES else torch.finfo(self.dtype).max
        )

    def block(self, rows: int, k: int) -> tuple[int, int]:
        """The height and width of what shares a scale."""
        sizes = {"tensorwise": (rows, k), "rowwise": (1, k), "1x128": (1, BLOCK)}
        return sizes.get(self.granularity, (BLOCK, BLOCK))

    def scale_for(self, amax: Tensor) -> Tensor:
        scale = amax.float().clamp(SMALLEST_AMAX, self.largest_amax) * (1 / self.largest_value)
        if self.rounding != "rceil":
            return scale
        power = ((scale.view(torch.int32) + _MANTISSA) & ~_MANTISSA).view(torch.float32)
        return power.where(~scale.isnan(), scale)

    def results(self, rows: int, k: int) -> tuple[Result, Result]:
        """Data and scale, in the strides that products read best. Kernels write whole vectors."""
        dtype = torch.uint8 if self.dtype in FP6_DTYPES else self.dtype
        data = Result.aligned((rows, k * OPERAND_BITS[DTYPE_NAMES[self.dtype]] // 8), dtype)
        if block := MICRO_BLOCKS.get(self.granularity):
            size = swizzled_size(rows, ceil_div(k, block))
            return data, Result.contiguous((size,), SCALE_DTYPES[block])
        if self.granularity == "1x128":
            return data, Result((rows, ceil_div(k, BLOCK)), (1, rows), torch.float32)
        shape = (rows if self.granularity == "rowwise" else 1, 1)
        if self.granularity == "128x128":
            shape = (ceil_div(rows, BLOCK), ceil_div(k, BLOCK))
        return data, Result.contiguous(shape, torch.float32)


def format_of(rows: int, k: int, granularity: str) -> Format:
    """What a matrix of that size is taken for, once it is quantised."""
    meta = torch.empty(0, device="meta")
    data, scale = (result.like(meta) for result in Request(granularity).results(rows, k))
    return quantized_operand(("data", "scale"), data, scale, None).format


class Quantization(NamedTuple):
    """A checked call."""

    x: Array
    given: Array | None  # A fixed scale, or NVFP4's global one.
    request: Request

    @property
    def results(self) -> tuple[Result, Result]:
        return self.request.results(*self.x.shape)


def check_quantization(
    x: Array,
    dtype: torch.dtype,
    granularity: str,
    scale: Array | None = None,
    amax_cap: float | None = None,
    global_scale: Array | None = None,
    scale_rounding: str | None = None,
) -> Quantization:
    granularity = parse_word("granularity", granularity, GRANULARITIES)
    check_rank("x", x, (2,), "a matrix")
    if granularity in ("mxfp4", "nvfp4"):
        check_dtype("dtype", dtype, (FP4, torch.float8_e4m3fn))  # The latter is the default.
        dtype = FP4
        if x.shape[1] % 2:
            raise ValueError(f"x has {x.shape[1]} columns; FP4 comes in pairs, so pad it to even")
    elif granularity == "mxfp6":
        dtype = FP6_DTYPES[0] if dtype == torch.float8_e4m3fn else dtype
        if dtype not in FP6_DTYPES:
            raise TypeError(f"dtype is {dtype}; mxfp6 takes 'e2m3' or 'e3m2'")
        if x.shape[1] % 4:
            raise ValueError(f"x has {x.shape[1]} columns; FP6 comes in fours, so pad it to those")
    else:
        check_dtype("dtype", dtype, FP8_DTYPES)
    for name, value, takers in (
        ("amax_cap", amax_cap, FP8_GRANULARITIES),
        ("global_scale", global_scale, ("nvfp4",)),
        ("scale_rounding", scale_rounding, GRANULARITIES[:-1]),
    ):
        if value is not None and granularity not in takers:
            raise ValueError(f"{name} takes effect only for {', '.join(takers)}")
    check_single("the global scale of x", global_scale)
    if granularity in FP8_GRANULARITIES:
        check_rounding(scale_rounding, scale is not None)
    rounding = "floor" if scale_rounding is None else scale_rounding
    request = Request(
        granularity, dtype, check_cap(amax_cap), parse_word("scale_rounding", rounding, ROUNDINGS)
    )
    if scale is not None:
        if granularity not in ("tensorwise", "rowwise") or amax_cap is not None:
            raise ValueError("scale takes effect only for tensorwise and rowwise, without amax_cap")
        if scale.numel() != 1 if granularity == "tensorwise" else scale.shape != (x.shape[0], 1):
            wanted = "one element" if granularity == "tensorwise" else (x.shape[0], 1)
            raise ValueError(f"scale has shape {tuple(scale.shape)}; {granularity} takes {wanted}")
    return Quantization(x, global_scale if scale is None else scale, request)


def check_rounding(scale_rounding: str | None, is_given: bool) -> None:
    """For FP32 scales."""
    if scale_rounding not in (None, "rceil"):
        raise ValueError(
            f"scale_rounding is {scale_rounding!r}, which takes effect only for the MX formats; "
            "FP32 scales take 'rceil'"
        )
    if scale_rounding is not None and is_given:
        raise ValueError("scale_rounding takes effect only where scales are found, not given")


def check_activations(word: str | None, weights: Format) -> str | None:
    """What tokens may be quantised to beside such weights."""
    if word is None:
        return None
    micro = {16: ("nvfp4",), 32: ("mxfp8", "mxfp4")}.get(weights.block_depth, ())
    return parse_word(f"activations, with {weights.recipe} weights,", word, ("fp8", *micro))


def check_cap(amax_cap: float | None) -> float:
    if isinstance(amax_cap, Tensor) or not (amax_cap is None or SMALLEST_AMAX <= amax_cap <= 1e38):
        raise ValueError(f"amax_cap is {amax_cap!r}; use a number from {SMALLEST_AMAX} to 1e38")
    return float("inf") if amax_cap is None else amax_cap
