"""Checks the call of a mixture-of-experts layer."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..._formats.elements import BLOCKS, depth
from ..._formats.quantized import ROUNDABLE, WIDE, Format, Operand, quantized_operand
from ..._support.checks import check_rank, check_single
from ..._support.layout import Array, Result
from ..._support.words import parse_word
from ..matmul.check import check_bias
from ..quantize.check import check_cap, check_rounding

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "swiglu_oai")
MAX_EXPERTS = 1024
MAX_TOP_K = 1024


class Projection(NamedTuple):
    weights: Operand
    bias: Array | None  # (experts, 1, N)
    input_scale: Array | None


class ExpertLayer(NamedTuple):
    """A checked call."""

    x: Array
    ids: Array
    shares: Array
    gate_up: Projection
    down: Projection
    activation: str
    largest_amax: float
    scale_rounding: str | None = None
    wide_tokens: Format = WIDE  # What microscaled weights are multiplied by.

    @property
    def results(self) -> tuple[Result]:
        return (Result.contiguous(tuple(self.x.shape), self.x.dtype),)

    @property
    def options(self) -> dict[str, Any]:
        """The keywords with which `quantize` rounds its products' inputs."""
        cap = None if self.largest_amax == math.inf else self.largest_amax
        return {"amax_cap": cap, "scale_rounding": self.scale_rounding}

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of experts, the hidden size and the experts' width."""
        experts, hidden, _ = self.down.weights.data.shape
        return experts, hidden, depth(self.down.weights.data)


def check_experts(
    x: Array,
    expert_ids: Array,
    expert_weights: Array,
    activation: str,
    amax_cap: float | None,
    scale_rounding: str | None,
    use_fast_accum: bool,  # A permission, which products with block scales do not use.
    activations: str | None,
    any_gate: bool = False,  # It may take any number of rows for a value.
    **arrays: Array,
) -> ExpertLayer:
    gate_up, down = (_projection(name, arrays, amax_cap) for name in ("gate_up", "down"))
    activation = parse_word("activation", activation, ACTIVATIONS)
    layer = ExpertLayer(
        x,
        expert_ids,
        expert_weights,
        gate_up,
        down,
        activation,
        check_cap(amax_cap),
        scale_rounding,
        ROUNDABLE if activations and parse_word("activations", activations, ("fp8",)) else WIDE,
    )
    for weights, _, input_scale in (gate_up, down):
        check_rounding(scale_rounding, input_scale is not None or weights.format.is_microscaled)
    experts, hidden, width = layer.sizes
    first = gate_up.weights.data
    rows = first.shape[1] if any_gate else 2 * width
    if (*first.shape[:2], depth(first)) != (experts, rows, hidden) or 0 in layer.sizes:
        raise ValueError(
            f"gate_up is {tuple(first.shape)} and down {tuple(down.weights.data.shape)}; "
            "use (experts, 2 I, H) and (experts, H, I), none of them 0"
        )
    if experts > MAX_EXPERTS:
        raise ValueError(f"gate_up has {experts} experts; the limit is {MAX_EXPERTS}")
    check_routing(x, expert_ids, expert_weights, hidden)
    return layer


def check_routing(x: Array, expert_ids: Array, expert_weights: Array, hidden: int) -> None:
    if x.dim() == 0 or x.shape[-1] != hidden:
        raise ValueError(f"x has shape {tuple(x.shape)}; use (..., {hidden})")
    leading, shape = tuple(x.shape[:-1]), tuple(expert_ids.shape)
    if (
        not shape
        or shape[:-1] not in (leading, (math.prod(leading),))
        or not 0 < shape[-1] <= MAX_TOP_K
    ):
        raise ValueError(
            f"expert_ids has shape {shape}; use a row of 1 to {MAX_TOP_K} for each of x's "
            f"{math.prod(leading)} tokens"
        )
    if tuple(expert_weights.shape) != shape:
        raise ValueError(f"expert_weights has shape {tuple(expert_weights.shape)}; use {shape}")


def stacked_weights(name: str, data: Array, scale: Array, global_scale: Array | None) -> Operand:
    check_rank(name, data, (3,), "a stack of matrices, one for each expert")
    if scale.dtype not in BLOCKS:
        scale = _by_expert(scale)
    return quantized_operand((name, f"{name}_scale"), data, scale, _by_expert(global_scale))


def _projection(name: str, arrays: dict[str, Array], amax_cap: float | None) -> Projection:
    data, scale, bias, global_scale, input_scale = (
        arrays[name + suffix] for suffix in ("", "_scale", "_bias", "_global_scale", "_input_scale")
    )
    weights = stacked_weights(name, data, scale, global_scale)
    check_single(f"{name}_input_scale", input_scale)
    if weights.format.is_microscaled and (input_scale is not None or amax_cap is not None):
        raise ValueError("input_scales and amax_cap take effect only without microscales")
    if input_scale is not None and amax_cap is not None:
        raise ValueError("amax_cap takes effect only without input_scales")
    return Projection(weights, check_bias(f"{name}_bias", bias, *data.shape[1::-1]), input_scale)


def _by_expert(scale: Array | None) -> Array | None:
    """A scale's first axis is the experts', however many follow."""
    while scale is not None and scale.dim() < 3:
        scale = scale.unsqueeze(-1)
    return scale
