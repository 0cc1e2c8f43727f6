"""Checks the call of a mixture-of-experts layer."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from ..._core.problem import MAX_DIMENSION
from ..._formats.activations import check_activation
from ..._formats.elements import WIDE_DTYPES, depth
from ..._formats.granularities import BLOCK
from ..._formats.inference import scale_blocks
from ..._support.checks import check_rank
from ..._support.layout import Array, Result
from ..._support.words import parse_flag, parse_integer, parse_word
from ..matmul.check import Projection

MAX_EXPERTS = 1024
MAX_TOP_K = 1024


class ExpertLayer(NamedTuple):
    """A checked call. Its tokens come with their ids and shares, or else in counted batches."""

    x: Array
    ids: Array
    shares: Array
    gate_up: Projection
    down: Projection
    activation: str
    is_gated: bool
    weighs_inputs: bool
    out_dtype: torch.dtype
    x_scale: Array = None  # Of FP8 tokens: (batches, rows, K blocks), where a size of 1 broadcasts.
    counts: Array = None
    expected_rows: int = 0  # Of a batch.
    may_sum_fast: bool = False

    @property
    def results(self) -> tuple[Result]:
        return (Result.contiguous(tuple(self.x.shape), self.out_dtype),)

    @property
    def top_k(self) -> int:
        return int(self.ids.shape[-1])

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
    x, get = arguments["x"], arguments.get
    is_gated = parse_flag("gated", arguments["gated"])
    layer = ExpertLayer(
        *(x, get("expert_ids"), get("expert_weights"), gate_up, down),
        activation=check_activation(arguments["activation"], is_gated),
        is_gated=is_gated,
        weighs_inputs=parse_flag("weigh_inputs", get("weigh_inputs", False)),
        out_dtype=_result_dtype(x, get("out")),
        counts=get("counts"),
        may_sum_fast=parse_flag("use_fast_accum", get("use_fast_accum", False)),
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
    if layer.counts is None:
        check_routing(x, layer.ids, layer.shares, hidden)
    else:
        _check_batches(x, layer.counts, experts, hidden)
    if (hint := get("expected_m")) is not None:
        layer = layer._replace(expected_rows=parse_integer("expected_m", hint, 1, MAX_DIMENSION))
    return layer._replace(x_scale=_check_scale(layer, get("x_scale")))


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


def _check_batches(x: Array, counts: Array, experts: int, hidden: int) -> None:
    if x.dim() != 3 or (x.shape[0], x.shape[2]) != (experts, hidden):
        raise ValueError(f"x has shape {tuple(x.shape)}; use ({experts}, most tokens, {hidden})")
    if tuple(counts.shape) != (experts,):
        raise ValueError(f"counts has shape {tuple(counts.shape)}; use ({experts},)")


def _result_dtype(x: Array, out: Array) -> torch.dtype:
    if x.dtype not in WIDE_DTYPES:
        return torch.bfloat16 if out is None else out.dtype
    if out is not None and out.dtype != x.dtype:
        raise TypeError(f"out has dtype {out.dtype}, and x has {x.dtype}")
    dtype: torch.dtype = x.dtype
    return dtype


def _check_scale(layer: ExpertLayer, scale: Array) -> Array:
    x, is_batched = layer.x, layer.counts is not None
    if (scale is None) != (x.dtype in WIDE_DTYPES):
        raise TypeError(
            f"x has dtype {x.dtype}; FP8 tokens need an x_scale, and wide ones take none"
        )
    if scale is None:
        return None
    if not is_batched:
        check_rank("x", x, (2,), "a matrix, as x_scale is")
    if layer.gate_up.tokens.given is not None:
        raise ValueError(
            "x is quantised already, so the first of input_scales would have no effect"
        )
    batches = x.shape[0] if is_batched else None
    values, block_rows = scale_blocks("x_scale", scale, x.shape[-2], x.shape[-1], batches)
    if block_rows == BLOCK:
        raise ValueError("x_scale has 128x128 blocks; tokens take 1x128 blocks, or whole rows")
    return values
