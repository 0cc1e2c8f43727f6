"""Checks a quantiser's arguments, and lays out its results."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .. import _abi
from .._arguments import FP8_DTYPES, WIDE_DTYPES, check_dtype, check_tensor
from .._config import parse_word
from .._memory import ALIGNMENT
from .._problem import BLOCK, ceil_div, round_up

GRANULARITIES = tuple(_abi.GRANULARITIES)
SMALLEST_AMAX = 1e-12  # Keeps the scale of an all-zero block, and its inverse, finite.


class Request(NamedTuple):
    granularity: str
    dtype: torch.dtype = torch.float8_e4m3fn
    largest_amax: float = float("inf")

    def block(self, rows: int, k: int) -> tuple[int, int]:
        """The height and width of what shares a scale."""
        sizes = {"tensorwise": (rows, k), "rowwise": (1, k), "1x128": (1, BLOCK)}
        return sizes.get(self.granularity, (BLOCK, BLOCK))

    def scale_for(self, amax: Tensor) -> Tensor:
        counted = amax.float().clamp(SMALLEST_AMAX, self.largest_amax)
        return counted * (1 / torch.finfo(self.dtype).max)

    def outputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Uninitialised data and scale, in the strides that products read best."""
        rows, k = x.shape
        data = x.new_empty((rows, round_up(k, ALIGNMENT)), dtype=self.dtype)[:, :k]
        if self.granularity == "1x128":
            return data, x.new_empty_strided(
                (rows, ceil_div(k, BLOCK)), (1, rows), dtype=torch.float32
            )
        shape = (rows if self.granularity == "rowwise" else 1, 1)
        if self.granularity == "128x128":
            shape = (ceil_div(rows, BLOCK), ceil_div(k, BLOCK))
        return data, x.new_empty(shape, dtype=torch.float32)


def check_request(
    x: Tensor, granularity: str, dtype: torch.dtype, scale: Tensor | None, amax_cap: float | None
) -> Request:
    granularity = parse_word("granularity", granularity, GRANULARITIES)
    check_tensor("x", x, WIDE_DTYPES)
    if x.dim() != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must be a matrix")
    check_dtype("dtype", dtype, FP8_DTYPES)
    if isinstance(amax_cap, Tensor) or not (amax_cap is None or SMALLEST_AMAX <= amax_cap <= 1e38):
        raise ValueError(f"amax_cap is {amax_cap!r}; use a number from {SMALLEST_AMAX} to 1e38")
    if scale is not None:
        check_tensor("scale", scale, WIDE_DTYPES, beside=x)
        if granularity not in ("tensorwise", "rowwise") or amax_cap is not None:
            raise ValueError("scale takes effect only for tensorwise and rowwise, without amax_cap")
        if scale.numel() != 1 if granularity == "tensorwise" else scale.shape != (x.shape[0], 1):
            wanted = "one element" if granularity == "tensorwise" else (x.shape[0], 1)
            raise ValueError(f"scale has shape {tuple(scale.shape)}; {granularity} takes {wanted}")
    return Request(granularity, dtype, float("inf") if amax_cap is None else amax_cap)
