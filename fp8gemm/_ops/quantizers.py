"""Quantisation to FP8 and the microscaled formats, and back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._problem.operand import check_quantized, is_microscaled
from .._problem.product import FP8_DTYPES, WIDE_DTYPES, check_scale, check_tensor
from .._problem.quantization import Request, check_request
from .._runtime import quantizer as launch
from .._verify import quantizer_reference as reference
from .._verify.reference import dequantized
from . import registry as _ops


def quantize(
    x: Tensor,
    granularity: str,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale: Tensor | None = None,
    amax_cap: float | None = None,
    global_scale: Tensor | None = None,
    scale_rounding: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `(data, scale)` such that `data * scale` is close to the matrix `x`.

    `data` always runs along its second axis, so passing `x.t()` also transposes, at no cost.

    Args:
        x: (R, K) in bf16, fp16 or fp32. For (N, K) weights, multiply by `data.t()` and `scale.t()`.
        granularity: What shares a scale: "tensorwise", "rowwise", "1x128" or "128x128". Or a
            microscaled format, whose scales are flat and swizzled: "mxfp8", "mxfp4" or "nvfp4".
        dtype: e4m3 or e5m2. The FP4 formats have their own, with two values in a byte.
        scale: A tensorwise or rowwise scale to use, in place of one from the largest magnitudes.
        amax_cap: Magnitudes above this do not count for the scale, and saturate.
        global_scale: For "nvfp4", one element by which all scales will be multiplied.
        scale_rounding: For MX, how a scale becomes a power of two: "floor" (the default), "ceil",
            "even" or "rceil". docs/microscaling.md has the rules.
    """
    request = check_request(x, dtype, granularity, scale, amax_cap, global_scale, scale_rounding)
    if not _ops.need_dispatcher((x, scale, global_scale), has_gradient=False):
        return _evaluate(x, global_scale if scale is None else scale, request)
    axes = {"tensorwise": (0, 1), "rowwise": (1,)}.get(request.granularity, ())
    if scale is None and any(p.is_shard(i) for p in getattr(x, "placements", ()) for i in axes):
        # The ranks of a DTensor agree on the scale, which moves far less than gathering x would.
        scale, amax_cap = request.scale_for(x.detach().abs().amax(axes, keepdim=True)), None
    data, found = torch.ops.fp8gemm.quantize.default(
        *(x.detach(), dtype, request.granularity, _detached(scale), amax_cap),
        *(_detached(global_scale), scale_rounding),
    )
    return data, found


def dequantize(data: Tensor, scale: Tensor, *, global_scale: Tensor | None = None) -> Tensor:
    """`data * scale` in FP32, for a matrix and a scale of any shape that `quantize` returns."""
    check_tensor("data", data)
    if data.dim() != 2:
        raise ValueError(f"data has shape {tuple(data.shape)}; it must be a matrix")
    if is_microscaled(data, scale):
        return dequantized(
            data[None], check_quantized(("data", "scale"), data, scale, global_scale)
        )[0]
    check_tensor("data", data, FP8_DTYPES)
    check_tensor("scale", scale, WIDE_DTYPES, beside=data)
    if global_scale is not None:
        raise ValueError("global_scale takes effect only with microscales")
    return dequantized(data[None], check_scale("scale", scale, *data.shape))[0]


def _detached(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.detach()


def _evaluate(x: Tensor, scale: Tensor | None, request: Request) -> tuple[Tensor, Tensor]:
    if x.is_cuda and x.numel():
        return launch.quantize(x, scale, request)
    return reference.quantize(x, scale, request)


def _run(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    given = next((argument for argument in arguments if isinstance(argument, Tensor)), None)
    return _evaluate(x, given, check_request(x, *arguments))


def _fake(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    return check_request(x, *arguments).outputs(x)


# DTensor tells calls apart only by the arguments from the first dtype or integer on.
_ops.define(
    "quantize(Tensor x, ScalarType dtype, str granularity, Tensor? scale=None, "
    "float? amax_cap=None, Tensor? global_scale=None, str? scale_rounding=None)"
    " -> (Tensor, Tensor)",
    _run,
    _fake,
)
