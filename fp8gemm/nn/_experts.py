"""The experts of a mixture-of-experts layer, in place of those of transformers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops.linear import activation_granularity, autocast
from .._ops.products import scaled_grouped_mm
from .._ops.quantizers import quantize
from .._problem.operand import quantized_operand
from ._layer import Layer

PROJECTIONS = ("gate_up_proj", "down_proj")


class Experts(Layer):
    """Sorts the tokens by expert, and runs each projection as one grouped product."""

    def __init__(
        self,
        weights: dict[str, tuple[Tensor, Tensor]],
        gate: Callable[[Tensor], Tensor],
        amax_cap: float | None,
    ) -> None:
        """Takes (experts, N, K) weights and their scales for each of PROJECTIONS."""
        super().__init__()
        for name, (weight, scale) in weights.items():
            self.register_buffer(name, weight)
            self.register_buffer(f"{name}_scale", scale)
        self.num_experts = len(weights["down_proj"][0])
        self.amax_cap = amax_cap
        self._gate = gate

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, order = top_k_index.flatten().sort(stable=True)
        numbers = torch.arange(self.num_experts, device=experts.device, dtype=experts.dtype)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        rows = autocast(hidden_states)[order // top_k_index.shape[1]]
        results = self._project(
            "down_proj", self._gate(self._project("gate_up_proj", rows, ends)), ends
        )
        if rows.requires_grad:
            results = _NoGradient.apply(results, rows)
        # An index past the last expert drops its row, which no product has written.
        results = results.where(experts[:, None] < self.num_experts, 0)
        by_token = torch.empty_like(results).index_copy(0, order, results)
        weighted: Tensor = by_token.unflatten(0, top_k_index.shape) * top_k_weights[..., None]
        return weighted.sum(1).to(hidden_states.dtype)

    def _project(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        weight, weight_scale = getattr(self, name), getattr(self, f"{name}_scale")
        form = quantized_operand((name, f"{name}_scale"), weight, weight_scale, None).format
        data, scale = quantize(rows, activation_granularity(form), amax_cap=self.amax_cap)
        return scaled_grouped_mm(
            data, weight.mT, scale, weight_scale.mT, ends, out_dtype=rows.dtype
        )


class _NoGradient(torch.autograd.Function):
    """A gradient that left out the experts would be silently wrong."""

    @staticmethod
    def forward(ctx: Any, results: Tensor, rows: Tensor) -> Tensor:
        return results.view_as(results)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> None:
        raise NotImplementedError("FP8 experts have no gradient")
