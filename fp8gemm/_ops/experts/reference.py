"""A mixture-of-experts layer in plain PyTorch. CPU tensors take this path."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._formats.activations import activated
from ..._formats.granularities import BLOCK, Format
from ..._formats.quantized import Quantized
from ..matmul.check import Projection
from ..quantize.calls import quantize_tokens
from .check import ExpertLayer


def as_routed(layer: ExpertLayer) -> ExpertLayer:
    """The same layer with wide tokens that come with their ids. It keeps its `x_scale`, which says
    that they have been quantised."""
    x, experts = layer.x, layer.sizes[0]
    if layer.x_scale is not None:
        x = Quantized(x, layer.x_scale, Format("e4m3", 1, BLOCK)).values().view(x.shape)
    if layer.counts is None:
        return layer._replace(x=x)
    owners = torch.arange(experts, device=x.device)[:, None, None]
    ids = owners.where(counted_rows(layer), -1)
    return layer._replace(x=x, ids=ids, shares=torch.ones_like(ids, dtype=torch.float32))


def counted_rows(layer: ExpertLayer) -> Tensor:
    """(experts, most tokens, 1)"""
    counts: Tensor = layer.counts[:, None, None]
    return torch.arange(layer.x.shape[1], device=counts.device)[:, None] < counts


@torch.no_grad()
def evaluate(layer: ExpertLayer) -> Tensor:
    experts, hidden, _ = layer.sizes
    x, top_k = layer.x.reshape(-1, hidden), layer.ids.shape[-1]
    ids, shares = layer.ids.flatten(), layer.shares.flatten().float()
    rows = x.new_zeros((len(ids), hidden), dtype=torch.float32)
    gate_up = layer.gate_up
    is_rounded = layer.x_scale is not None and gate_up.tokens.granularity is not None
    for expert in ids[(ids >= 0) & (ids < experts)].unique().tolist():
        pairs = (ids == expert).nonzero()[:, 0]
        before, after = (shares[pairs, None], 1)[:: 1 if layer.weighs_inputs else -1]
        both = _project(x[pairs // top_k], gate_up, expert, before, is_rounded)
        inner = activated(both, layer.activation, layer.is_gated)
        rows[pairs] = _project(inner, layer.down, expert) * after
    sums: Tensor = rows.unflatten(0, (-1, top_k)).sum(1)
    return sums.view(layer.x.shape)


def _project(
    rows: Tensor, projection: Projection, expert: int, factors: Any = 1, is_rounded: bool = False
) -> Tensor:
    values: Tensor = (
        rows if is_rounded else quantize_tokens(rows, projection.tokens).values()
    ) * factors
    with torch.autocast("cpu", enabled=False):
        result = values @ projection.weights.matrix(expert).values().T
    if (biases := projection.biases) is not None:
        result += biases[expert if len(biases) > 1 else 0]
    return result.bfloat16().float()
