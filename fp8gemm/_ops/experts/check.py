"""Checks the call of a mixture-of-experts layer."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from ..._formats.activations import check_activation
from ..._formats.elements import depth
from ..._support.checks import check_rank
from ..._support.layout import Array, Result
from ..._support.words import parse_flag, parse_word
from ..matmul.check import Projection

MAX_EXPERTS = 1024
MAX_TOP_K = 1024


class ExpertLayer(NamedTuple):
    """A checked call."""

    x: Array
    ids: Array
    shares: Array
    gate_up: Projection
    down: Projection
    activation: str
    is_gated: bool
    weighs_inputs: bool

    @property
    def results(self) -> tuple[Result]:
        return (Result.contiguous(tuple(self.x.shape), self.x.dtype),)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The number of experts, the hidden size and the experts' width."""
        experts, hidden, _ = self.down.weights.data.shape
        return experts, hidden, depth(self.down.weights.data)


def check_experts(arguments: dict[str, Any], any_gate: bool = False) -> ExpertLayer:
    """With `any_gate`, the first product may have any number of rows."""
    if arguments["activations"] is not None:
        parse_word("activations", arguments["activations"], ("fp8", "wide"))
    for name in ("gate_up", "down"):
        check_rank(name, arguments[name], (3,), "a stack of matrices, one for each expert")
    # Both products' tokens are quantised tile by tile, whatever the weights have.
    gate_up, down = (Projection.checked(name, arguments, True) for name in ("gate_up", "down"))
    x, expert_ids, expert_weights = (arguments[n] for n in ("x", "expert_ids", "expert_weights"))
    is_gated, weighs_inputs = (parse_flag(n, arguments[n]) for n in ("gated", "weigh_inputs"))
    activation = check_activation(arguments["activation"], is_gated)
    layer = ExpertLayer(
        x, expert_ids, expert_weights, gate_up, down, activation, is_gated, weighs_inputs
    )
    experts, hidden, width = layer.sizes
    first = gate_up.weights.data
    rows = first.shape[1] if any_gate else (1 + is_gated) * width
    if (*first.shape[:2], depth(first)) != (experts, rows, hidden) or 0 in layer.sizes:
        raise ValueError(
            f"gate_up is {tuple(first.shape)} and down {tuple(down.weights.data.shape)}; "
            f"use (experts, {'2 ' * is_gated}I, H) and (experts, H, I), none of them 0"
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
