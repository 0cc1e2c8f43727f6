"""The experts of a mixture-of-experts layer, which can stand in for those of transformers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops.linear import RECIPES, activation_granularity, autocast
from .._ops.moe import NoGradient, moe
from .._ops.products import scaled_grouped_mm
from .._ops.quantizers import quantize
from .._problem.checks import check_rank, check_tensor
from .._problem.experts import ACTIVATIONS
from .._problem.formats import WIDE_DTYPES
from .._problem.operand import quantized_operand
from .._problem.problem import MICRO_BLOCKS
from .._support.words import parse_word
from .._verify.experts_reference import gated
from ._layer import Layer

PROJECTIONS = ("gate_up_proj", "down_proj")
_EXTRAS = {"biases": "bias", "global_scales": "global_scale", "input_scales": "input_scale"}
_NVFP4_RANGE = 6 * 448  # Of a value times its block's scale.

_Pair = tuple[Tensor | None, Tensor | None]


class Experts(Layer):
    """`fp8gemm.moe` as a module. It takes that function's weights and keywords, and holds the
    tensors as buffers named gate_up_proj, gate_up_proj_scale, down_proj_bias and so on."""

    # None if the gate is none that kernels have, and `_gate` computes it between two products.
    activation: str | None = None
    _gate: Callable[[Tensor], Tensor]

    def __init__(
        self,
        gate_up: Tensor,
        gate_up_scale: Tensor,
        down: Tensor,
        down_scale: Tensor,
        *,
        activation: str = "silu",
        biases: _Pair | None = None,
        global_scales: _Pair | None = None,
        input_scales: _Pair | None = None,
        amax_cap: float | None = None,
    ) -> None:
        super().__init__()
        self.activation = parse_word("activation", activation, ACTIVATIONS)
        self.amax_cap = amax_cap
        pairs = {"": (gate_up, down), "_scale": (gate_up_scale, down_scale)}
        extras = zip(_EXTRAS.values(), (biases, global_scales, input_scales), strict=True)
        for suffix, pair in (*pairs.items(), *((f"_{name}", p) for name, p in extras if p)):
            for projection, tensor in zip(PROJECTIONS, pair, strict=True):
                self.register_buffer(
                    projection + suffix, None if tensor is None else tensor.detach()
                )
        check_rank("down", down, (3,), "a stack of matrices, one for each expert")
        self.num_experts = len(down)

    @classmethod
    def quantized(cls, gate_up: Tensor, down: Tensor, recipe: str, **options: Any) -> Experts:
        """From wide (E, 2 I, H) and (E, H, I) weights. `recipe` is one of `nn.convert`'s, or
        "mxfp8", "mxfp4" or "nvfp4"; `options` are the constructor's keywords."""
        recipe = parse_word("recipe", recipe, (*RECIPES, *MICRO_BLOCKS))
        first, second = _quantize("gate_up", gate_up, recipe), _quantize("down", down, recipe)
        if recipe == "nvfp4":
            options["global_scales"] = first[2], second[2]
        return cls(*first[:2], *second[:2], **options)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self.activation is None:
            return self._with_any_gate(hidden_states, top_k_index, top_k_weights)
        weights = (
            getattr(self, name + suffix) for name in PROJECTIONS for suffix in ("", "_scale")
        )
        extras: dict[str, Any] = {
            keyword: tuple(self._buffers.get(f"{name}_{suffix}") for name in PROJECTIONS)
            for keyword, suffix in _EXTRAS.items()
        }
        arguments: tuple[Any, ...] = (hidden_states, *weights, top_k_index, top_k_weights)
        result = moe(*arguments, activation=self.activation, amax_cap=self.amax_cap, **extras)
        return result.to(hidden_states.dtype)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, activation={self.activation}"

    def take_gate(self, gate: Callable[[Tensor], Tensor]) -> None:
        """Takes the name of the activation that computes the same as `gate`, or else `gate`."""
        values = torch.linspace(-12, 12, 64, device="cpu", dtype=torch.float64).sinh() / 8
        probe = torch.cat([values, values.roll(21)])[None]  # Up to 10,000, to meet any clamp.
        try:
            found = gate(probe)
            matches = (a for a in ACTIVATIONS if torch.allclose(gated(probe, a), found, 1e-6, 1e-6))
            self.activation = next(matches, None)
        except RuntimeError:  # It depends on the model's width, type or device.
            self.activation = None
        if self.activation is None:
            self._gate = gate

    def _with_any_gate(self, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
        """Sorts the tokens by expert, and runs each projection as one grouped product."""
        experts, order = ids.where(ids >= 0, self.num_experts).flatten().sort(stable=True)
        numbers = torch.arange(self.num_experts, device=experts.device, dtype=experts.dtype)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        rows = autocast(x)[order // ids.shape[1]]
        inner = self._gate(self._project("gate_up_proj", rows, ends))
        results = self._project("down_proj", inner, ends)
        if rows.requires_grad:
            results = NoGradient.apply(results, rows)
        # An index past the last expert drops its row, which no product has written.
        results = results.where(experts[:, None] < self.num_experts, 0)
        by_token = torch.empty_like(results).index_copy(0, order, results)
        weighted: Tensor = by_token.unflatten(0, ids.shape) * shares[..., None]
        return weighted.sum(1).to(x.dtype)

    def _project(self, name: str, rows: Tensor, ends: Tensor) -> Tensor:
        weight, weight_scale = getattr(self, name), getattr(self, f"{name}_scale")
        form = quantized_operand((name, f"{name}_scale"), weight, weight_scale, None).format
        data, scale = quantize(rows, activation_granularity(form), amax_cap=self.amax_cap)
        return scaled_grouped_mm(
            data, weight.mT, scale, weight_scale.mT, ends, out_dtype=rows.dtype
        )


def _quantize(name: str, stack: Tensor, recipe: str) -> tuple[Tensor, Tensor, Tensor | None]:
    """Data, scales and global scales, expert by expert."""
    check_tensor(name, stack, WIDE_DTYPES)
    check_rank(name, stack, (3,), "a stack of matrices, one for each expert")
    granularity = RECIPES[recipe].weights if recipe in RECIPES else recipe
    factors = None
    if recipe == "nvfp4":
        factors = stack.detach().abs().amax((1, 2)).float().clamp(min=1e-12) / _NVFP4_RANGE
    each = [
        quantize(matrix, granularity, global_scale=None if factors is None else factors[index])
        for index, matrix in enumerate(stack)
    ]
    data, scale = (
        torch.stack([t.view(torch.uint8) if t.itemsize == 1 else t for t in parts]).view(
            parts[0].dtype
        )
        for parts in zip(*each, strict=True)
    )
    return data, scale, factors
