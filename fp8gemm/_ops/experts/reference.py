"""A mixture-of-experts layer in plain PyTorch. CPU tensors take this path."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._formats.activations import activated
from ..matmul.check import Projection
from ..quantize.calls import quantize_tokens
from .check import ExpertLayer


@torch.no_grad()
def evaluate(layer: ExpertLayer) -> Tensor:
    experts, hidden, _ = layer.sizes
    if layer.x.is_meta:
        return layer.results[0].like(layer.x)
    x, top_k = layer.x.reshape(-1, hidden), layer.ids.shape[-1]
    ids, shares = layer.ids.flatten(), layer.shares.flatten().float()
    rows = x.new_zeros((len(ids), hidden), dtype=torch.float32)
    for expert in ids[(ids >= 0) & (ids < experts)].unique().tolist():
        pairs = (ids == expert).nonzero()[:, 0]
        before, after = (shares[pairs, None], 1)[:: 1 if layer.weighs_inputs else -1]
        both = _project(x[pairs // top_k], layer.gate_up, expert, before)
        inner = activated(both, layer.activation, layer.is_gated)
        rows[pairs] = _project(inner, layer.down, expert) * after
    sums: Tensor = rows.unflatten(0, (-1, top_k)).sum(1)
    return sums.to(x.dtype).view(layer.x.shape)


def _project(rows: Tensor, projection: Projection, expert: int, factors: Any = 1) -> Tensor:
    values: Tensor = quantize_tokens(rows, projection.tokens).values() * factors
    with torch.autocast("cpu", enabled=False):
        result = values @ projection.weights.matrix(expert).values().T
    if (biases := projection.biases) is not None:
        result += biases[expert if len(biases) > 1 else 0]
    return result.bfloat16().float()
