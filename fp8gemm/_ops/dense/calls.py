"""The dense layers as functions, from wide tokens to wide tokens."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from ..norm.check import Norm, norm_arguments
from ..pairs import Pair, by_name
from ..tokens import autocast
from .op import BARE_LINEAR, GATED_MLP, LINEAR, MLP

_WITH_RMS_NORM = LINEAR.taking(*BARE_LINEAR.defaults, "norm_weight", "residual", "norm_eps")


class Residual(NamedTuple):
    """`values + gate * result`. The gate has a row for each sample, such as (B, 1, N), or for each
    token, or for all."""

    values: Tensor
    gate: Tensor | None = None


def linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    input_scale: Tensor | None = None,
    amax_cap: float | None = None,
    global_scale: Tensor | None = None,
    norm: Norm | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    residual: Tensor | Residual | None = None,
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
        norm: What `x` goes through first. `norm_weight` and `norm_eps` are short for an RMSNorm.
        residual: Of the result's shape and type, or a `Residual`. It is added, and is not changed.
        use_fast_accum: Permits faster, less precise sums. It has no effect with block scales.
        scale_rounding: "rceil" rounds the scales of `x` up to powers of two.
        activations: What `x` is quantised to. "wide" leaves it in bf16, whatever the weights are.
            Beside microscaled weights, "mxfp8", "mxfp4" and "nvfp4" hold for more than 32 tokens,
            and "fp8" wherever it is faster.
        weight_dtype: "e2m3" or "e3m2", if `weight` holds the bytes of MXFP6.
    """
    tensors = autocast(x), weight, weight_scale, bias, input_scale, global_scale
    options = amax_cap, scale_rounding, use_fast_accum, activations, weight_dtype
    if norm is not None or isinstance(residual, Residual):
        around = _around(norm, norm_weight, norm_eps, residual)
        result: Tensor = LINEAR.by_name(BARE_LINEAR.arguments(tensors, options) | around)
    elif norm_weight is None and residual is None:
        result = BARE_LINEAR(tensors, options)
    else:
        result = _WITH_RMS_NORM((*tensors, norm_weight, autocast(residual)), (*options, norm_eps))
    return result


def mlp(
    x: Tensor,
    up: Tensor,
    up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    *,
    activation: str = "gelu",
    norm: Norm | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    residual: Tensor | Residual | None = None,
    use_fast_accum: bool = False,
    biases: Pair | None = None,
    global_scales: Pair | None = None,
    input_scales: Pair | None = None,
    amax_cap: float | None = None,
    scale_rounding: str | None = None,
) -> Tensor:
    """A whole MLP without a gate. All its wide tensors have gradients.

        out = down @ activation(up @ norm(x)) + residual

    Args:
        up, down: (I, H) and (N, I), with their scales as `quantize` returns them.
        activation: "gelu", "gelu_tanh", "quick_gelu", "silu", "relu", or its square, "relu2".

    The other arguments are those of `gated_mlp`.
    """
    result: Tensor = MLP.by_name(
        {
            "x": autocast(x),
            "up": up,
            "up_scale": up_scale,
            "down": down,
            "down_scale": down_scale,
            "activation": activation,
            "use_fast_accum": use_fast_accum,
            "amax_cap": amax_cap,
            "scale_rounding": scale_rounding,
            **by_name(biases, global_scales, input_scales, "up"),
            **_around(norm, norm_weight, norm_eps, residual),
        }
    )
    return result


def gated_mlp(
    x: Tensor,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    *,
    activation: str = "silu",
    norm: Norm | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    residual: Tensor | Residual | None = None,
    use_fast_accum: bool = False,
    biases: Pair | None = None,
    global_scales: Pair | None = None,
    input_scales: Pair | None = None,
    amax_cap: float | None = None,
    scale_rounding: str | None = None,
) -> Tensor:
    """A whole gated MLP, from wide tokens to wide tokens. All its wide tensors have gradients.

        out = down @ (activation(gate) * up) + residual,
        where gate and up are the halves of gate_up @ norm(x)

    Args:
        x: (..., H) in bf16, fp16 or fp32, which is also the result's type; bf16 with microscales.
        gate_up: (2 I, H), with the gate's rows first. FP8, or microscaled.
        down: (N, I). Both scales are as `quantize` returns them.
        activation: One of `mlp`'s, or a gate with limits: "clamped(limit, rate, offset)",
            "swiglu_oai", "capped_silu(limit)" or "situ(limit, up_limit)". docs/experts.md has them.
        norm, norm_weight, norm_eps, residual: As in `linear`.
        use_fast_accum: Permits faster, less precise sums. It has no effect with block scales.
        biases, global_scales, input_scales: Pairs of what `linear` takes, for the two products.
        amax_cap: Magnitudes in their inputs above this do not count for their scales.
        scale_rounding: "rceil" rounds the scales of their inputs up to powers of two.
    """
    result: Tensor = GATED_MLP.by_name(
        {
            "x": autocast(x),
            "gate_up": gate_up,
            "gate_up_scale": gate_up_scale,
            "down": down,
            "down_scale": down_scale,
            "activation": activation,
            "use_fast_accum": use_fast_accum,
            "amax_cap": amax_cap,
            "scale_rounding": scale_rounding,
            **by_name(biases, global_scales, input_scales),
            **_around(norm, norm_weight, norm_eps, residual),
        }
    )
    return result


def _around(norm: Norm | None, weight: Tensor | None, eps: float, residual: Any) -> dict[str, Any]:
    if norm is not None and (weight is not None or eps != 1e-6):
        raise ValueError("norm_weight and norm_eps take effect only without norm")
    found = {"norm_weight": weight, "norm_eps": eps} if norm is None else norm_arguments(norm)
    if isinstance(residual, Residual):
        residual, found["residual_gate"] = residual
    found["residual"] = autocast(residual)
    return found
