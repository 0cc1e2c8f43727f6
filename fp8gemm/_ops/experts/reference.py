"""A mixture-of-experts layer in plain PyTorch. CPU tensors take this path."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from ..._formats import request as quantizer_reference
from ..._formats.quantized import operand_of
from ..matmul.reference import dequantized
from ..quantize.check import Request
from .check import ExpertLayer, Projection

_OAI_LIMIT, _OAI_SLOPE = 7.0, 1.702


def gated(both: Tensor, activation: str) -> Tensor:
    gate, up = both.chunk(2, dim=-1)
    if activation == "swiglu_oai":
        gate = gate.clamp(max=_OAI_LIMIT)
        return gate * (_OAI_SLOPE * gate).sigmoid() * (up.clamp(-_OAI_LIMIT, _OAI_LIMIT) + 1)
    if activation == "silu":
        return silu(gate) * up
    return gelu(gate, approximate="tanh" if activation == "gelu_tanh" else "none") * up


def slopes(both: Tensor, activation: str) -> Tensor:
    """The derivatives of `gated`, in the places of its inputs."""
    (gate, up), aten = both.chunk(2, dim=-1), torch.ops.aten
    if activation == "swiglu_oai":
        scaled = _OAI_SLOPE * gate.clamp(max=_OAI_LIMIT)
        by_gate = aten.silu_backward(up.clamp(-_OAI_LIMIT, _OAI_LIMIT) + 1, scaled)
        by_up = silu(scaled) / _OAI_SLOPE
        return torch.cat([by_gate * (gate <= _OAI_LIMIT), by_up * (up.abs() <= _OAI_LIMIT)], -1)
    if activation == "silu":
        return torch.cat([aten.silu_backward(up, gate), silu(gate)], -1)
    kind = "tanh" if activation == "gelu_tanh" else "none"
    return torch.cat(
        [aten.gelu_backward(up, gate, approximate=kind), gelu(gate, approximate=kind)], -1
    )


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
        both = _project(x[pairs // top_k], layer.gate_up, expert, layer)
        inner = gated(both, layer.activation)
        rows[pairs] = _project(inner, layer.down, expert, layer) * shares[pairs, None]
    sums: Tensor = rows.unflatten(0, (-1, top_k)).sum(1)
    return sums.to(x.dtype).view(layer.x.shape)


def _project(rows: Tensor, projection: Projection, expert: int, layer: ExpertLayer) -> Tensor:
    weights, bias, input_scale = projection

    if weights.format.is_microscaled:
        rows = rows.bfloat16().float()
    else:
        granularity = "1x128" if input_scale is None else "tensorwise"
        request = Request(
            granularity, largest_amax=layer.largest_amax, rounding=layer.scale_rounding or "floor"
        )
        data, scale = quantizer_reference.quantize(rows, input_scale, request)
        rows = dequantized(operand_of(("x", "its scale"), data, scale))[0]
    with torch.autocast("cpu", enabled=False):
        result = rows @ dequantized(weights.of_batch(expert))[0].T
    if bias is not None:
        result += bias[expert if len(bias) > 1 else 0]
    return result.bfloat16().float()
