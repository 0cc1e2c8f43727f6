"""Quantisation to FP8 and the microscaled formats, and back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.problem import FP6_TYPES
from ..._core.runtime import copies
from ..._core.runtime.declaration import Input, Option
from ..._core.runtime.program import Evaluate, Program
from ..._core.runtime.registry import REQUIRED, RegisteredOp, meet_inductor
from ..._formats import request as quantizer_reference
from ..._formats.elements import DTYPES, WIDE_DTYPES
from ..._formats.quantized import quantized_operand
from ..._support.checks import check_rank, check_tensor
from ..._support.words import parse_word
from ..matmul.lowering import lower_quantization
from ..matmul.reference import dequantized
from .check import Quantization, check_quantization


class _QuantizeOp(RegisteredOp[Quantization]):
    has_gradient = False
    result_count = 2

    def check(self, arguments: dict[str, Any]) -> Quantization:
        return check_quantization(**arguments)

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Any:
        return quantizer_reference.quantize(*self.check(arguments))

    def lower(self, checked: Quantization, arguments: dict[str, Any], program: Program) -> None:
        if checked.x.numel() == 0:
            raise Evaluate  # The scales may still have elements.
        lower_quantization(program, checked, *program.results)

    def dispatch(self, arguments: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            meet_inductor()
        x, given, request = self.check(arguments)
        plain = {n: v.detach() if isinstance(v, Tensor) else v for n, v in arguments.items()}
        plain["granularity"] = request.granularity
        axes = {"tensorwise": (0, 1), "rowwise": (1,)}.get(request.granularity, ())
        if given is None and any(p.is_shard(i) for p in getattr(x, "placements", ()) for i in axes):
            # The ranks of a DTensor agree on the scale, which moves far less than gathering x.
            amax = x.detach().abs().amax(axes, keepdim=True)
            plain |= {"scale": request.scale_for(amax), "amax_cap": None, "scale_rounding": None}
        return super().dispatch(plain)


# DTensor tells calls apart only by the arguments from the first dtype or integer on.
QUANTIZE = _QuantizeOp(
    "quantize",
    Input("x", WIDE_DTYPES),
    Option("dtype", "ScalarType", REQUIRED),
    Option("granularity", "str", REQUIRED),
    Input("scale", WIDE_DTYPES, copies.CONTIGUOUS_FP32, optional=True),
    Option("amax_cap", "float?"),
    Input("global_scale", WIDE_DTYPES, copies.CONTIGUOUS_FP32, optional=True),
    Option("scale_rounding", "str?"),
)


def quantize(
    x: Tensor,
    granularity: str,
    *,
    dtype: torch.dtype | str = torch.float8_e4m3fn,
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
            microscaled format, whose scales are flat and swizzled: "mxfp8", "mxfp6", "mxfp4" or
            "nvfp4".
        dtype: e4m3 or e5m2. The FP4 formats have their own, with two values in a byte. "mxfp6"
            takes "e2m3", its default, or "e3m2", and returns four values in three uint8.
        scale: A tensorwise or rowwise scale to use, in place of one from the largest magnitudes.
        amax_cap: Magnitudes above this do not count for the scale, and saturate.
        global_scale: For "nvfp4", one element by which all scales will be multiplied.
        scale_rounding: For MX, how a scale becomes a power of two: "floor" (the default), "ceil",
            "even" or "rceil". docs/microscaling.md has the rules. With "rceil", FP32 scales are
            rounded up to powers of two too.
    """
    if isinstance(dtype, str) and granularity == "mxfp6":
        dtype = DTYPES[parse_word("dtype", dtype, FP6_TYPES)]
    data, found = QUANTIZE((x, scale, global_scale), (dtype, granularity, amax_cap, scale_rounding))
    return data, found


def dequantize(
    data: Tensor, scale: Tensor, *, global_scale: Tensor | None = None, dtype: str | None = None
) -> Tensor:
    """`data * scale` in FP32, for a matrix and a scale of any shape that `quantize` returns.
    `dtype` names the format of FP6, "e2m3" or "e3m2"."""
    check_tensor("data", data)
    check_rank("data", data, (2,), "a matrix")
    check_tensor("scale", scale, beside=("data", data))
    if global_scale is not None:
        check_tensor("global_scale", global_scale, WIDE_DTYPES, ("data", data))
    return dequantized(quantized_operand(("data", "scale"), data, scale, global_scale, dtype))[0]
