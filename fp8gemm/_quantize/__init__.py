"""Quantisation to FP8 and back."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _ops
from .._arguments import FP8_DTYPES, WIDE_DTYPES, check_scale, check_tensor
from .._reference import dequantized
from . import launch, reference
from .request import Request, check_request


def quantize(
    x: Tensor,
    granularity: str,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale: Tensor | None = None,
    amax_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `(data, scale)` such that `data * scale` is close to the matrix `x`.

    `data` always runs along its second axis, so passing `x.t()` also transposes, at no cost.

    Args:
        x: (R, K) in bf16, fp16 or fp32. For (N, K) weights, multiply by `data.t()` and `scale.t()`.
        granularity: What shares a scale: "tensorwise", "rowwise", "1x128" or "128x128".
        dtype: e4m3 or e5m2.
        scale: A tensorwise or rowwise scale to use, in place of one from the largest magnitudes.
        amax_cap: Magnitudes above this do not count for the scale, and saturate.
    """
    request = check_request(x, granularity, dtype, scale, amax_cap)
    if not _ops.need_dispatcher((x, scale), has_gradient=False):
        return _evaluate(x, scale, request)
    axes = {"tensorwise": (0, 1), "rowwise": (1,)}.get(request.granularity, ())
    if scale is None and any(p.is_shard(i) for p in getattr(x, "placements", ()) for i in axes):
        # The ranks of a DTensor agree on the scale, which moves far less than gathering x would.
        scale, amax_cap = request.scale_for(x.detach().abs().amax(axes, keepdim=True)), None
    data, found = torch.ops.fp8gemm.quantize.default(
        x.detach(), dtype, request.granularity, None if scale is None else scale.detach(), amax_cap
    )
    return data, found


def dequantize(data: Tensor, scale: Tensor) -> Tensor:
    """`data * scale` in FP32, for a matrix and a scale of any shape that `quantize` returns."""
    check_tensor("data", data, FP8_DTYPES)
    check_tensor("scale", scale, WIDE_DTYPES, beside=data)
    if data.dim() != 2:
        raise ValueError(f"data has shape {tuple(data.shape)}; it must be a matrix")
    return dequantized(data[None], check_scale("scale", scale, *data.shape))[0]


def _evaluate(x: Tensor, scale: Tensor | None, request: Request) -> tuple[Tensor, Tensor]:
    if x.is_cuda and x.numel():
        return launch.quantize(x, scale, request)
    return reference.quantize(x, scale, request)


def _run(
    x: Tensor,
    dtype: torch.dtype,
    granularity: str,
    scale: Tensor | None = None,
    amax_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    request = check_request(x, granularity, dtype, scale, amax_cap)
    return _evaluate(x, scale, request)


def _fake(
    x: Tensor,
    dtype: torch.dtype,
    granularity: str,
    scale: Tensor | None = None,
    amax_cap: float | None = None,
) -> tuple[Tensor, Tensor]:
    return check_request(x, granularity, dtype, scale, amax_cap).outputs(x)


# DTensor tells calls apart only by the arguments from the first dtype or integer on.
_ops.define(
    "quantize(Tensor x, ScalarType dtype, str granularity, Tensor? scale=None, "
    "float? amax_cap=None) -> (Tensor, Tensor)",
    _run,
    _fake,
)
