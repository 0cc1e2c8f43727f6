"""Dense layers of several products: the gated MLP, and attention's three projections."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core.runtime import copies
from ..._core.runtime.declaration import Input, Option
from ..._core.runtime.gradients import wants_gradient
from ..._core.runtime.registry import RegisteredOp
from ..._formats.elements import ANY_SCALE_DTYPES, FP8_DTYPES, PACKED_DTYPES, WIDE_DTYPES
from ..pairs import Pair, by_name, paired_inputs
from ..quantize.calls import quantize_tokens
from ..tokens import as_rows, autocast, like
from .apart import step_by_step
from .check import DenseLayer
from .linear import NORM, RESIDUAL
from .op import DenseOp


def gated_mlp(
    x: Tensor,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    *,
    activation: str = "silu",
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    residual: Tensor | None = None,
    use_fast_accum: bool = False,
    biases: Pair | None = None,
    global_scales: Pair | None = None,
    input_scales: Pair | None = None,
    amax_cap: float | None = None,
    scale_rounding: str | None = None,
) -> Tensor:
    """A whole gated MLP, from wide tokens to wide tokens. All its wide tensors have gradients.

        out = down @ (activation(gate) * up) + residual,
        where gate and up are the halves of gate_up @ rms_norm(x)

    Args:
        x: (..., H) in bf16, fp16 or fp32, which is also the result's type; bf16 with microscales.
        gate_up: (2 I, H), with the gate's rows first. FP8, or microscaled.
        down: (N, I). Both scales are as `quantize` returns them.
        activation: "silu", "gelu", "gelu_tanh", or "swiglu_oai", which is gpt-oss's clamped gate.
        norm_weight: (H,). With it, `x` goes through RMSNorm first.
        residual: Of the result's shape and type. It is not changed.
        use_fast_accum: Permits faster, less precise sums. It has no effect with block scales.
        biases, global_scales, input_scales: Pairs of what `linear` takes, for the two products.
        amax_cap: Magnitudes in their inputs above this do not count for their scales.
        scale_rounding: "rceil" rounds the scales of their inputs up to powers of two.
    """
    extras = by_name(biases, global_scales, input_scales)
    if residual is not None:
        residual = autocast(residual)
    tensors = GATED_MLP.Inputs(
        autocast(x),
        gate_up,
        gate_up_scale,
        down,
        down_scale,
        norm_weight=norm_weight,
        residual=residual,
        **extras,
    )
    options = activation, norm_eps, use_fast_accum, amax_cap, scale_rounding, None
    result: Tensor = GATED_MLP(tensors, options)
    return result


class _FusedOp(DenseOp, RegisteredOp[DenseLayer]):
    """Its operator also takes tokens that are quantised already, as `x` with `x_scale`."""

    def __init__(self, name: str, first_names: tuple[str, ...], *parameters: Any) -> None:
        self.first_names = first_names
        super().__init__(
            name,
            Input("x", (*WIDE_DTYPES, *FP8_DTYPES), by_token=True),
            *parameters,
            Option("amax_cap", "float?", keyword_only=True),
            Option("scale_rounding", "str?", keyword_only=True),
            Option("out_dtype", "ScalarType?", keyword_only=True),
        )

    def differentiate(self, arguments: dict[str, Any], *_: object) -> Tensor:
        return step_by_step(self.check(arguments))

    def dispatch(self, arguments: dict[str, Any]) -> Any:
        layer, values = self.check(arguments), list(arguments.values())
        if wants_gradient(*values) or any(hasattr(value, "placements") for value in values):
            return step_by_step(layer)
        rule, down = layer.first[0].tokens, layer.down
        all_fp8 = rule.granularity is not None and (down is None or down.tokens.granularity)
        if not all_fp8 or layer.norm is not None or layer.x_scale is not None:
            return super().dispatch(arguments)
        # As a call of its own, the quantiser can be fused with whatever makes its input.
        tokens = quantize_tokens(as_rows(layer.x), rule)
        changes = {"x": tokens.data, "x_scale": tokens.scale, "out_dtype": layer.dtype}
        if layer.residual is not None:
            changes["residual"] = as_rows(layer.residual)
        return like(layer.x, super().dispatch({**arguments, **changes}))


def _matrix(name: str, after: str | None = None, optional: bool = False) -> Iterator[Input]:
    yield Input(name, PACKED_DTYPES, copies.K_LAST, optional, after=after)
    scales = after and f"{after}_scale"
    yield Input(f"{name}_scale", ANY_SCALE_DTYPES, copies.SCALES, optional, after=scales)


def _extras(name: str, after: str | None = None) -> Iterator[Input]:
    yield Input(f"{name}_bias", WIDE_DTYPES, optional=True, after=after and f"{after}_bias")
    yield Input(f"{name}_global_scale", WIDE_DTYPES, copies.CONTIGUOUS_FP32, optional=True)


_X_SCALE = Input("x_scale", (torch.float32,), optional=True, by_token=True)

# With `up`, which is how models hold their weights, `gate_up` is the gate alone.
GATED_MLP = _FusedOp(
    "gated_mlp",
    ("gate_up", "up"),
    *(*_matrix("gate_up"), *_matrix("down"), *paired_inputs(copies.CONTIGUOUS_FP32)),
    *(NORM, RESIDUAL, *_matrix("up", "gate_up", optional=True), *_extras("up", "gate_up")),
    _X_SCALE,
    Option("activation", "str", "silu", keyword_only=True),
    Option("norm_eps", "float", 1e-6, keyword_only=True),
    Option("use_fast_accum", "bool", False, keyword_only=True),
)
# The three results lie side by side.
QKV_LINEAR = _FusedOp(
    "qkv_linear",
    ("q", "k", "v"),
    *(*_matrix("q"), *_matrix("k", "q"), *_matrix("v", "k")),
    *(*_extras("q"), *_extras("k", "q"), *_extras("v", "k")),
    _X_SCALE,
    Option("use_fast_accum", "bool", False, keyword_only=True),
)
