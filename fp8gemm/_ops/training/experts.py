"""A layer of experts whose weights are trained."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._formats.granularities import BLOCK
from ..experts.apart import Gate, Project, WideProjection, by_expert, run_routed, with_bias
from ..experts.routing import Routing, Take
from ..tokens import as_rows
from .linear import BLOCKWISE, trainable_groups
from .mlp import trainable_mlp
from .parallel import on_own_experts


def run_trainable(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    weights: Sequence[WideProjection],
    gate: Gate,
    activation: str | None,
    weighs_inputs: bool,
) -> Tensor:
    """`weights` are both projections' wide (experts, N, K) matrices, each with its bias.
    `activation` is the gate's name, if kernels have it."""
    if hasattr(weights[0][0], "placements"):

        def run(x: Tensor, ids: Tensor, shares: Tensor, *own: Any) -> Tensor:
            parts: Any = own[:2], own[2:]
            return run_trainable(x, ids, shares, parts, gate, activation, weighs_inputs)

        return on_own_experts(run, (x, ids, shares), (*weights[0], *weights[1]))
    _, hidden, width = weights[1][0].shape
    if activation is not None and x.numel() != 0 and hidden % BLOCK == width % BLOCK == 0:
        return _run_fused(x, ids, shares, weights, activation)

    def project(matrices: Tensor, bias: Tensor | None) -> Project:
        return lambda rows, routing: with_bias(
            trainable_groups(rows, matrices, routing.ends), bias, routing
        )

    projections = project(*weights[0]), project(*weights[1])
    return run_routed(x, ids, shares, len(weights[0][0]), BLOCK, projections, gate, weighs_inputs)


def _run_fused(
    x: Tensor,
    ids: Tensor,
    shares: Tensor,
    weights: Sequence[WideProjection],
    activation: str,
) -> Tensor:
    """A share scales its row before the second product, whose results then need not be saved."""
    (gate_up, bias), (down, down_bias) = weights
    routing, count = Routing.of(ids, len(down), BLOCK), len(down)
    factors = Take.apply(shares.reshape(-1, 1).float(), routing.pairs, routing.places.view(-1, 1))
    projections = (gate_up, None if bias is None else by_expert(bias, count)), (down, None)
    sums = trainable_mlp(
        as_rows(x), projections, BLOCKWISE, activation, True, routing, factors[:, 0]
    )
    if down_bias is not None:
        chosen = as_rows(ids)[..., None] == torch.arange(count, device=x.device)
        totals = as_rows(shares)[..., None].where(chosen, 0).sum(1)
        sums = sums + totals.to(down_bias.dtype) @ by_expert(down_bias, count)
    return sums.to(x.dtype).view(x.shape)
