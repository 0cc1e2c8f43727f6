"""Quantisation to MX and NVFP4 in plain PyTorch. CPU tensors take this path."""

from __future__ import annotations

import itertools
import math

import torch
from torch import Tensor

from .._core.problem import MICRO_BLOCKS, ceil_div
from .._ops.matmul.reference import saturating_cast
from .._ops.quantize.check import Request
from .elements import DTYPES, FP4, MAGNITUDES, pack, swizzle_scales

_ONE = 1 << 23  # A step of the exponent, in the bits of an FP32 number.
_BIAS, _NAN = 127, 255
# Between two powers of two.
_STEPS = {DTYPES[name]: 2 ** int(name[-1]) for name in ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1")}


@torch.no_grad()
def quantize(x: Tensor, global_scale: Tensor | None, request: Request) -> tuple[Tensor, Tensor]:
    (rows, k), block = x.shape, MICRO_BLOCKS[request.granularity]
    padded = torch.nn.functional.pad(x.float(), (0, -k % block))
    blocks = padded.reshape(rows, ceil_div(k, block), block)
    amax = blocks.abs().amax(dim=2)
    amax = amax.where(amax.isfinite(), torch.nan)
    if request.granularity == "nvfp4":
        scale, inverse = _nvfp4_scale(amax, global_scale)
    else:
        scale, inverse = _mx_scale(amax, request)
    scaled = (blocks * inverse[..., None]).flatten(1)[:, :k]
    cast = (to_narrow if request.dtype in MAGNITUDES else saturating_cast)(scaled, request.dtype)
    data = request.results(rows, k)[0].like(x)
    data.view(torch.uint8).copy_(cast.view(torch.uint8))
    return data, swizzle_scales(scale)


def _mx_scale(amax: Tensor, request: Request) -> tuple[Tensor, Tensor]:
    if request.rounding == "rceil":
        ratio = (amax / request.largest_value).view(torch.int32)
        exponent = ((ratio - 1) // _ONE + 1).where(ratio > _ONE // 2, 0)
    else:
        carry = {"floor": 0, "ceil": _ONE - 1, "even": _ONE // 2 // _STEPS[request.dtype]}
        power = (amax.view(torch.int32) + carry[request.rounding]) // _ONE
        exponent = (power - int(math.log2(request.largest_value))).clamp(min=0)
    inverse = ((2 * _BIAS - exponent) * _ONE).view(torch.float32)
    bits = exponent.masked_fill(amax.isnan(), _NAN).to(torch.uint8)
    return bits.view(torch.float8_e8m0fnu), inverse.masked_fill(amax.isnan(), torch.nan)


def _nvfp4_scale(amax: Tensor, global_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    factor = amax.new_ones(()) if global_scale is None else global_scale.float().reshape(())
    e4m3 = torch.finfo(torch.float8_e4m3fn)
    scale = (amax / MAGNITUDES[FP4][-1] / factor).clamp(e4m3.tiny, e4m3.max).to(torch.float8_e4m3fn)
    return scale, factor.reciprocal() / scale.float()


def to_narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A value halfway between two codes takes the even one. NaN is left to the scale."""
    known = MAGNITUDES[dtype]
    values = values.nan_to_num(known[-1])
    magnitudes, codes = values.abs(), len(known) * values.signbit().to(torch.uint8)
    for code, neighbours in enumerate(itertools.pairwise(known)):
        middle = sum(neighbours) / 2
        codes += magnitudes >= middle if code % 2 else magnitudes > middle
    return pack(codes, dtype)
