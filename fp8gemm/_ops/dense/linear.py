"""The linear layer as a function: quantise the activations, and multiply."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.runtime import copies
from ..._core.runtime.declaration import Input, Option
from ..._formats.elements import ANY_SCALE_DTYPES, PACKED_DTYPES, WIDE_DTYPES
from ..tokens import autocast
from .apart import step_by_step
from .op import DenseOp


def linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    input_scale: Tensor | None = None,
    amax_cap: float | None = None,
    global_scale: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    residual: Tensor | None = None,
    use_fast_accum: bool = False,
    scale_rounding: str | None = None,
    activations: str | None = None,
    weight_dtype: str | None = None,
) -> Tensor:
    """`torch.nn.functional.linear` for quantised weights. All its wide tensors have gradients.

    Args:
        x: (..., K) in bf16, fp16 or fp32, which is also the result's type. It is quantised to
            e4m3: in 1x128 blocks if the weights have blocks, and otherwise row by row. With MX or
            NVFP4 weights it must be bf16, and is quantised only as `activations` says.
        weight: (N, K), with `weight_scale` as `quantize` returns them.
        input_scale: One element: a fixed scale for all of `x`, or its global scale in NVFP4, which
            is otherwise found.
        amax_cap: Magnitudes in `x` above this do not count for its scales, and saturate.
        global_scale: The one that microscaled weights were quantised with.
        norm_weight: (K,). With it, `x` goes through RMSNorm first.
        residual: Of the result's shape and type. It is added, and is not changed.
        use_fast_accum: Permits faster, less precise sums. It has no effect with block scales.
        scale_rounding: "rceil" rounds the scales of `x` up to powers of two.
        activations: For microscaled weights, what `x` is quantised to. "mxfp8", "mxfp4" and
            "nvfp4" hold for more than 32 tokens. "fp8" holds wherever it is faster.
        weight_dtype: "e2m3" or "e3m2", if `weight` holds the bytes of MXFP6.
    """
    if residual is not None:
        residual = autocast(residual)
    result: Tensor = LINEAR(
        (autocast(x), weight, weight_scale, bias, input_scale, global_scale, norm_weight, residual),
        (amax_cap, norm_eps, use_fast_accum, scale_rounding, activations, weight_dtype),
    )
    return result


class _LinearOp(DenseOp):
    """It has no operator: torch sees the quantiser and the product."""

    first_names = ("weight",)

    def dispatch(self, arguments: dict[str, Any]) -> Tensor:
        return step_by_step(self.check(arguments))


NORM = Input("norm_weight", WIDE_DTYPES, copies.CONTIGUOUS, optional=True)
RESIDUAL = Input("residual", WIDE_DTYPES, optional=True, by_token=True)
LINEAR = _LinearOp(
    "linear",
    Input("x", WIDE_DTYPES, by_token=True),
    Input("weight", (*PACKED_DTYPES, torch.uint8), copies.K_LAST),
    Input("weight_scale", ANY_SCALE_DTYPES, copies.SCALES),
    Input("bias", WIDE_DTYPES, optional=True),
    Input("input_scale", WIDE_DTYPES, copies.CONTIGUOUS_FP32, optional=True),
    Input("global_scale", WIDE_DTYPES, copies.CONTIGUOUS_FP32, optional=True),
    NORM,
    RESIDUAL,
    Option("amax_cap", "float?"),
    Option("norm_eps", "float", 1e-6),
    Option("use_fast_accum", "bool", False),
    Option("scale_rounding", "str?"),
    Option("activations", "str?"),
    Option("weight_dtype", "str?"),
)
