"""An expert layer as separate calls, which have gradients and take any gate.

Nothing here synchronises, and nothing is added atomically, so every run gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._core.problem import BLOCK
from ..._formats.quantized import Operand
from ..dense.apart import as_rows
from ..dense.check import activation_granularity
from ..matmul.calls import scaled_grouped_mm
from ..matmul.reference import dequantized
from ..quantize.calls import quantize
from ..training.linear import trainable_groups
from ..training.mlp import trainable_mlp
from .check import ExpertLayer, Projection, check_routing
from .routing import Routing, Take

# Takes sorted rows and their routing, and multiplies each by its expert's weights.
Project = Callable[[Tensor, Routing], Tensor]


def _run(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    experts: int,
    alignment: int,
    projections: tuple[Project, Project],
    gate: Callable[[Tensor], Tensor],
) -> Tensor:
    if x.numel() == 0:
        return x * shares.sum().to(x.dtype)
    routing = Routing.of(ids, experts, alignment)
    places = routing.places
    rows = Take.apply(as_rows(x), routing.tokens, places)
    results = projections[1](gate(projections[0](rows, routing)), routing)
    by_pair = Take.apply(results, places.flatten(), routing.pairs[:, None])
    weights = shares.reshape(places.shape).where(places >= 0, 0).float()
    sums: Tensor = (by_pair.unflatten(0, places.shape) * weights[..., None]).sum(1)
    return sums.to(x.dtype).view(x.shape)


def run_frozen(layer: ExpertLayer, gate: Callable[[Tensor], Tensor]) -> Tensor:
    def project(projection: Projection) -> Project:
        def run(rows: Tensor, routing: Routing) -> Tensor:
            result = _Frozen.apply(rows, routing, projection, layer.options)
            return _with_bias(result, projection.bias, routing)

        return run

    projections = project(layer.gate_up), project(layer.down)
    return _run(layer.x, layer.ids, layer.shares, layer.sizes[0], 1, projections, gate)


def run_trainable(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    weights: Sequence[tuple[Tensor, Tensor | None]],
    gate: Callable[[Tensor], Tensor],
    activation: str | None,
) -> Tensor:
    """`weights` are both projections' wide (experts, N, K) matrices, each with its bias.
    `activation` is the gate's name, if kernels have it."""
    check_routing(x, ids, shares, weights[0][0].shape[2])
    _, hidden, width = weights[1][0].shape
    if activation is not None and x.numel() != 0 and hidden % BLOCK == width % BLOCK == 0:
        return _run_fused(x, ids, shares, weights, activation)

    def project(matrices: Tensor, bias: Tensor | None) -> Project:
        return lambda rows, routing: _with_bias(
            trainable_groups(rows, matrices, routing.ends), bias, routing
        )

    projections = project(*weights[0]), project(*weights[1])
    return _run(x, ids, shares, len(weights[0][0]), BLOCK, projections, gate)


def _run_fused(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    weights: Sequence[tuple[Tensor, Tensor | None]],
    activation: str,
) -> Tensor:
    """A share scales its row before the second product, whose results then need not be saved."""
    (gate_up, bias), (down, down_bias) = weights
    routing, count = Routing.of(ids, len(down), BLOCK), len(down)
    factors = Take.apply(shares.reshape(-1, 1).float(), routing.pairs, routing.places.view(-1, 1))
    projections = (gate_up, None if bias is None else _by_expert(bias, count)), (down, None)
    sums = trainable_mlp(as_rows(x), projections, "blockwise", activation, routing, factors[:, 0])
    if down_bias is not None:
        chosen = as_rows(ids)[..., None] == torch.arange(count, device=x.device)
        by_expert = as_rows(shares)[..., None].where(chosen, 0).sum(1)
        sums = sums + by_expert.to(down_bias.dtype) @ _by_expert(down_bias, count)
    return sums.to(x.dtype).view(x.shape)


def _by_expert(bias: Tensor, count: int) -> Tensor:
    return bias.flatten(1).expand(count, -1)


def _with_bias(rows: Tensor, bias: Tensor | None, routing: Routing) -> Tensor:
    """As a product, whose gradient needs no atomic sums."""
    if bias is None:
        return rows
    count = len(routing.ends)
    chosen = routing.experts[:, None] == torch.arange(count, device=rows.device)
    added = rows + chosen.to(bias.dtype) @ _by_expert(bias, count)
    return added.where(routing.pairs[:, None] >= 0, 0).to(rows.dtype)


class _Frozen(torch.autograd.Function):
    """The gradient is an FP8 product too."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, routing: Routing, projection: Projection, options: dict[str, Any]
    ) -> Tensor:
        weights, _, input_scale = projection
        ctx.routing, ctx.weights = routing, weights
        assert weights.scale is not None
        if granularity := activation_granularity(weights.format, input_scale is not None):
            data, scale = quantize(rows, granularity, scale=input_scale, **options)
            return scaled_grouped_mm(data, weights.data.mT, scale, weights.scale.mT, routing.ends)
        wide = rows.bfloat16()
        result = scaled_grouped_mm(
            wide, weights.data.mT, wide.new_empty(0), weights.scale, routing.ends
        )
        if weights.global_scale is None:
            return result
        return (result * _by_row(weights.global_scale, routing)).bfloat16()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        routing, weights = ctx.routing, ctx.weights
        if weights.format.block_depth == 0:  # A channel's scale goes to its gradient.
            grad = grad * _by_row(weights.scale, routing)
            data, scale = weights.data, grad.new_ones(1, 1, 1, dtype=torch.float32)
        elif weights.format.block_rows == BLOCK:
            data, scale = weights.data, weights.scale
        else:
            data, scale = _in_square_blocks(weights)
        rows, row_scale = quantize(grad, "1x128")
        return scaled_grouped_mm(rows, data, row_scale, scale, routing.ends), None, None, None


def _by_row(scale: Tensor, routing: Routing) -> Tensor:
    """From a scale for each expert, or for each of its channels."""
    return scale[..., 0].expand(len(routing.ends), -1)[routing.experts]


def _in_square_blocks(weights: Operand) -> tuple[Tensor, Tensor]:
    """Scales that run along K cannot serve the transposed product, so these are rounded again."""
    each = (
        quantize(dequantized(weights.of_batch(expert))[0].t(), "128x128")
        for expert in range(len(weights.data))
    )
    data, scales = zip(*each, strict=True)
    return torch.stack(data).mT, torch.stack(scales).mT
