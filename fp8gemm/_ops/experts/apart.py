"""An expert layer as separate calls, which have gradients and take any gate.

Nothing here synchronises, and nothing is added atomically, so every run gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from ..._core.runtime.gradients import as_constants, refuse_second_order
from ..matmul.calls import multiply
from ..matmul.check import Projection
from ..quantize.calls import quantize_tokens
from ..tokens import as_rows
from ..training import backward
from ..training.quantizers import quantize_gradient
from ..unpack.calls import decoded
from .check import ExpertLayer
from .routing import Routing, Take

# Takes sorted rows and their routing, and multiplies each by its expert's weights.
Project = Callable[[Tensor, Routing], Tensor]
Gate = Callable[[Tensor], Tensor]
WideProjection = tuple[Tensor, Tensor | None]  # Weights, and their bias.


def run_routed(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    experts: int,
    alignment: int,
    projections: tuple[Project, Project],
    gate: Gate,
    weighs_inputs: bool = False,
) -> Tensor:
    if x.numel() == 0:
        return x * shares.sum().to(x.dtype)
    routing = Routing.of(ids, experts, alignment)
    places = routing.places
    rows = Take.apply(as_rows(x), routing.tokens, places)
    if weighs_inputs:
        factors = Take.apply(shares.reshape(-1, 1), routing.pairs, places.reshape(-1, 1))
        rows, shares = (rows * factors).to(rows.dtype), torch.ones_like(shares)
    results = projections[1](gate(projections[0](rows, routing)), routing)
    by_pair = Take.apply(results, places.flatten(), routing.pairs[:, None])
    weights = shares.reshape(places.shape).where(places >= 0, 0).float()
    sums: Tensor = (by_pair.unflatten(0, places.shape) * weights[..., None]).sum(1)
    return sums.to(x.dtype).view(x.shape)


def run_frozen(layer: ExpertLayer, gate: Gate) -> Tensor:
    """For wide tokens that come with their ids."""

    def project(projection: Projection) -> Project:
        def run(rows: Tensor, routing: Routing) -> Tensor:
            result = _Frozen.apply(rows, routing, projection)
            return with_bias(result, projection.bias, routing)

        return run

    projections = project(layer.gate_up), project(layer.down)
    x = as_constants(layer.x, *layer.gate_up.weights[:2], *layer.down.weights[:2])
    return run_routed(
        x, layer.ids, layer.shares, layer.sizes[0], 1, projections, gate, layer.weighs_inputs
    )


def run_wide(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    weights: Sequence[WideProjection],
    gate: Gate,
    weighs_inputs: bool,
) -> Tensor:
    """With nothing quantised, for weights that an adapter has changed."""

    def project(matrices: Tensor, bias: Tensor | None) -> Project:
        def run(rows: Tensor, routing: Routing) -> Tensor:
            return with_bias(_multiply_wide(rows, matrices, routing), bias, routing)

        return run

    projections = project(*weights[0]), project(*weights[1])
    return run_routed(x, ids, shares, len(weights[0][0]), 1, projections, gate, weighs_inputs)


def _multiply_wide(rows: Tensor, matrices: Tensor, routing: Routing) -> Tensor:
    """torch's kernel takes whole vectors."""
    _, n, k = matrices.shape
    padded = pad(matrices, (0, -k % 8, 0, -n % 8)) if (n | k) % 8 else matrices
    rows = pad(rows, (0, -k % 8)).to(padded.dtype)
    return grouped_mm(rows, padded.mT, offs=routing.ends_of_all)[:, :n]


def by_expert(bias: Tensor, count: int) -> Tensor:
    return bias.flatten(1).expand(count, -1)


def with_bias(rows: Tensor, bias: Tensor | None, routing: Routing) -> Tensor:
    """As a product, whose gradient needs no atomic sums."""
    if bias is None:
        return rows
    count = len(routing.ends)
    chosen = routing.experts[:, None] == torch.arange(count, device=rows.device)
    added = rows + chosen.to(bias.dtype) @ by_expert(bias, count)
    return added.where(routing.pairs[:, None] >= 0, 0).to(rows.dtype)


class _Frozen(torch.autograd.Function):
    """The gradient is FP8 where the tokens are. It reads only the experts that have rows."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, routing: Routing, projection: Projection) -> Tensor:
        weights, _, rule = projection
        ctx.routing, ctx.weights, ctx.is_wide = routing, weights, rule.granularity is None
        if rule.granularity is None and not weights.format.is_microscaled:
            return _multiply_wide(rows, decoded(weights, routing.ends_of_all), routing)
        result = multiply(quantize_tokens(rows, rule), weights, ends=routing.ends)
        if weights.global_scale is None:
            return result
        return (result * _by_row(weights.global_scale, routing)).bfloat16()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("a layer of experts")
        routing, weights = ctx.routing, ctx.weights
        if ctx.is_wide or not backward.can_transpose(weights):
            return (
                _multiply_wide(grad, decoded(weights, routing.ends_of_all).mT, routing),
                None,
                None,
            )
        factors = backward.channel_weights(weights)
        rows = quantize_gradient(grad, factors, None if factors is None else routing.experts)
        result = multiply(rows, backward.transposed(weights, routing.ends), ends=routing.ends)
        return result, None, None


def _by_row(scale: Tensor, routing: Routing) -> Tensor:
    """From a scale for each expert, or for each of its channels."""
    return scale[..., 0].expand(len(routing.ends), -1)[routing.experts]
