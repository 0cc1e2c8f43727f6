"""Quantisation to FP8 and the microscaled formats, and back."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.runtime import copies
from ..._core.runtime.declaration import Input, Option
from ..._core.runtime.program import Evaluate, Program
from ..._core.runtime.registry import REQUIRED, RegisteredOp
from ..._formats.elements import DTYPES, FP6_TYPES, WIDE_DTYPES, as_bytes
from ..._formats.granularities import Format, nvfp4_global_scale
from ..._formats.inference import read_quantized
from ..._formats.joining import stacked
from ..._formats.quantized import Quantized
from ..._formats.recipe import Recipe, TokenRule
from ..._support.checks import check_rank, check_tensor
from ..._support.words import parse_word
from .check import Quantization, check_quantization
from .lowering import append_quantizer


class _QuantizeOp(RegisteredOp[Quantization]):
    result_count = 2

    def check(self, arguments: dict[str, Any]) -> Quantization:
        return check_quantization(**arguments)

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Any:
        x, given, request = self.check(arguments)
        return request.evaluate(x, given)

    def lower(self, checked: Quantization, arguments: dict[str, Any], program: Program) -> None:
        if checked.x.numel() == 0:
            raise Evaluate  # The scales may still have elements.
        append_quantizer(program, checked, *program.results)

    def dispatch(self, arguments: dict[str, Any]) -> Any:
        x, given, request = self.check(arguments)
        plain = arguments | {"granularity": request.granularity}
        axes = {"tensorwise": (0, 1), "rowwise": (1,)}.get(request.granularity, ())
        if given is None and any(p.is_shard(i) for p in getattr(x, "placements", ()) for i in axes):
            # The ranks of a DTensor agree on the scale, which moves far less than gathering x.
            amax = x.detach().abs().amax(axes, keepdim=True)
            plain |= {"scale": request.scale_for(amax)[0], "amax_cap": None, "scale_rounding": None}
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
        global_scale: Needed for "nvfp4": one element by which all scales will be multiplied.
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
    return read_quantized(("data", "scale"), data, scale, global_scale, dtype).values()


def quantize_tokens(x: Tensor, rule: TokenRule) -> Quantized:
    granularity, given, amax_cap, rounding, _ = rule
    if granularity is None:
        return Quantized(x.bfloat16(), None, rule.wide_format)
    factor = None
    if granularity == "nvfp4":
        given, factor = None, nvfp4_global_scale(x) if given is None else given
    options: Any = {"amax_cap": amax_cap, "scale_rounding": rounding, "global_scale": factor}
    data, scale = quantize(x, granularity, scale=given, **options)
    return Quantized(data, scale, Format.named(granularity), factor)


@torch.no_grad()
def quantize_weights(weights: Tensor, recipe: Recipe, factor: Tensor | None = None) -> Quantized:
    """A matrix, or a stack matrix by matrix. `factor` is NVFP4's global scale, if it is shared."""
    if weights.dim() == 3:
        return stacked([quantize_weights(matrix, recipe) for matrix in weights])
    form = recipe.format
    if form.granularity == "nvfp4":
        factor = (
            nvfp4_global_scale(weights) if factor is None else factor.to(weights.device, copy=True)
        )
    rounding = recipe.weight_rounding
    data, scale = quantize(weights, form.granularity, global_scale=factor, scale_rounding=rounding)
    return Quantized(as_bytes(Tensor.contiguous, data), scale.contiguous(), form, factor)
