"""Checks a quantiser's arguments."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from ..._formats.elements import DTYPE_NAMES, DTYPES, OPERAND_BITS
from ..._formats.granularities import BY_NAME, ROUNDINGS
from ..._formats.recipe import check_cap, check_rounding
from ..._formats.request import Request
from ..._support.checks import check_rank, check_single
from ..._support.layout import Array, Result
from ..._support.words import parse_word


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
    granularity = parse_word("granularity", granularity, tuple(BY_NAME))
    check_rank("x", x, (2,), "a matrix")
    declared = BY_NAME[granularity]
    if dtype == torch.float8_e4m3fn:  # It is the default, whatever the format.
        dtype = DTYPES[declared.elements[0]]
    if DTYPE_NAMES.get(dtype) not in declared.elements:
        raise TypeError(f"dtype is {dtype}; {granularity} takes {' or '.join(declared.elements)}")
    if x.shape[1] % (together := 8 // math.gcd(8, OPERAND_BITS[DTYPE_NAMES[dtype]])):
        raise ValueError(
            f"x has {x.shape[1]} columns; {granularity} packs {together} values together, so pad "
            "it to a multiple"
        )
    for name, value in (("scale", scale), ("amax_cap", amax_cap), ("global_scale", global_scale)):
        if value is not None and name not in declared.keywords:
            takers = (word for word, each in BY_NAME.items() if name in each.keywords)
            raise ValueError(f"{name} takes effect only for {', '.join(takers)}")
    if global_scale is None and "global_scale" in declared.keywords:
        raise ValueError(
            f"{granularity} needs a global_scale, without which small values become zeros; "
            "use x.abs().max() / (6 * 448)"
        )
    check_single("the global scale of x", global_scale)
    check_rounding("scale_rounding", scale_rounding, granularity)
    if scale is not None:
        if amax_cap is not None or scale_rounding is not None:
            name = "amax_cap" if scale_rounding is None else "scale_rounding"
            raise ValueError(f"{name} takes effect only where scales are found, not given")
        if scale.numel() != 1 if granularity == "tensorwise" else scale.shape != (x.shape[0], 1):
            wanted = "one element" if granularity == "tensorwise" else (x.shape[0], 1)
            raise ValueError(f"scale has shape {tuple(scale.shape)}; {granularity} takes {wanted}")
    rounding = parse_word("scale_rounding", scale_rounding or "floor", ROUNDINGS)
    request = Request(granularity, dtype, check_cap(amax_cap), rounding)
    return Quantization(x, global_scale if scale is None else scale, request)
