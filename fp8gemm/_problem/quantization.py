"""Checks a quantiser's arguments, and lays out its results."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._kernels import abi as _abi
from .config import parse_word
from .formats import FP4, FP4_MAGNITUDES, SCALE_DTYPES, swizzled_size
from .layout import ALIGNMENT
from .operand import check_global
from .problem import BLOCK, MICRO_BLOCKS, ceil_div, round_up
from .product import FP8_DTYPES, WIDE_DTYPES, check_dtype, check_tensor

GRANULARITIES = tuple(_abi.GRANULARITIES)
FP8_GRANULARITIES = tuple(name for name in GRANULARITIES if name not in MICRO_BLOCKS)
SMALLEST_AMAX = 1e-12  # Keeps the scale of an all-zero block, and its inverse, finite.


class Request(NamedTuple):
    granularity: str
    dtype: torch.dtype = torch.float8_e4m3fn
    largest_amax: float = float("inf")
    rounding: str = "floor"

    @property
    def largest_value(self) -> float:
        return FP4_MAGNITUDES[-1] if self.dtype == FP4 else torch.finfo(self.dtype).max

    def block(self, rows: int, k: int) -> tuple[int, int]:
        """The height and width of what shares a scale."""
        sizes = {"tensorwise": (rows, k), "rowwise": (1, k), "1x128": (1, BLOCK)}
        return sizes.get(self.granularity, (BLOCK, BLOCK))

    def scale_for(self, amax: Tensor) -> Tensor:
        counted = amax.float().clamp(SMALLEST_AMAX, self.largest_amax)
        return counted * (1 / self.largest_value)

    def outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Uninitialised data and scale, in the strides that products read best."""
        rows, k = x.shape
        width = k // 2 if self.dtype == FP4 else k
        data = x.new_empty((rows, round_up(width, ALIGNMENT)), dtype=self.dtype)[:, :width]
        if block := MICRO_BLOCKS.get(self.granularity):
            size = swizzled_size(rows, ceil_div(k, block))
            return data, x.new_empty((size,), dtype=SCALE_DTYPES[block])
        if self.granularity == "1x128":
            return data, x.new_empty_strided(
                (rows, ceil_div(k, BLOCK)), (1, rows), dtype=torch.float32
            )
        shape = (rows if self.granularity == "rowwise" else 1, 1)
        if self.granularity == "128x128":
            shape = (ceil_div(rows, BLOCK), ceil_div(k, BLOCK))
        return data, x.new_empty(shape, dtype=torch.float32)


def check_request(
    x: Tensor,
    dtype: torch.dtype,
    granularity: str,
    scale: Tensor | None = None,
    amax_cap: float | None = None,
    global_scale: Tensor | None = None,
    scale_rounding: str | None = None,
) -> Request:
    """Takes the arguments of the operator."""
    granularity = parse_word("granularity", granularity, GRANULARITIES)
    check_tensor("x", x, WIDE_DTYPES)
    if x.dim() != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be a matrix")
    if granularity in ("mxfp4", "nvfp4"):
        check_dtype("dtype", dtype, (FP4, torch.float8_e4m3fn))  # The latter is the default.
        dtype = FP4
        if x.shape[1] % 2:
            raise ValueError(f"x has {x.shape[1]} columns; FP4 comes in pairs, so pad it to even")
    else:
        check_dtype("dtype", dtype, FP8_DTYPES)
    for name, value, takers in (
        ("amax_cap", amax_cap, FP8_GRANULARITIES),
        ("global_scale", global_scale, ("nvfp4",)),
        ("scale_rounding", scale_rounding, ("mxfp8", "mxfp4")),
    ):
        if value is not None and granularity not in takers:
            raise ValueError(f"{name} takes effect only for {', '.join(takers)}")
    check_global("x", global_scale, x)
    rounding = "floor" if scale_rounding is None else scale_rounding
    rounding = parse_word("scale_rounding", rounding, tuple(_abi.ROUNDINGS))
    if isinstance(amax_cap, Tensor) or not (amax_cap is None or SMALLEST_AMAX <= amax_cap <= 1e38):
        raise ValueError(f"amax_cap is {amax_cap!r}; use a number from {SMALLEST_AMAX} to 1e38")
    if scale is not None:
        check_tensor("scale", scale, WIDE_DTYPES, beside=x)
        if granularity not in ("tensorwise", "rowwise") or amax_cap is not None:
            raise ValueError("scale takes effect only for tensorwise and rowwise, without amax_cap")
        if scale.numel() != 1 if granularity == "tensorwise" else scale.shape != (x.shape[0], 1):
            wanted = "one element" if granularity == "tensorwise" else (x.shape[0], 1)
            raise ValueError(f"scale has shape {tuple(scale.shape)}; {granularity} takes {wanted}")
    return Request(granularity, dtype, float("inf") if amax_cap is None else amax_cap, rounding)
