"""The experts of a mixture-of-experts layer, which can stand in for those of transformers."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._formats.activations import activated, check_activation
from .._formats.arrangement import Arrangement
from .._formats.elements import WIDE_DTYPES
from .._formats.frozen import FrozenWeight, unpacked, values_in
from .._formats.granularities import MICRO_BLOCKS
from .._formats.inference import read_quantized
from .._formats.quantized import Quantized
from .._formats.recipe import Recipe
from .._fusion.experts import (
    GATED,
    UNGATED,
    arrangements_of,
    gate_function,
    gate_of_experts,
    is_llama_4s,
)
from .._fusion.facts import Finding
from .._integrations import accelerate
from .._migrations import WideForm as WideForm
from .._ops.experts.apart import run_frozen, run_wide
from .._ops.experts.calls import MOE
from .._ops.experts.check import check_experts, check_routing
from .._ops.matmul.check import check_bias
from .._ops.pairs import Pair, by_name
from .._ops.tokens import autocast
from .._ops.training.experts import run_trainable
from .._support.checks import check_rank, check_tensor
from .._support.words import parse_flag
from ._layer import Layer, check_recipe


class Experts(Layer):
    """`fp8gemm.moe` as a module. It takes that function's weights and keywords, and holds the
    tensors as gate_up_proj, or up_proj without a gate, down_proj_bias and so on."""

    arrangements = dict.fromkeys(GATED, Arrangement())
    weighs_inputs = False
    gate_up_proj: Tensor
    down_proj: Tensor
    _activation: str | None
    _finding: Finding | None = None  # What the gate of `wide_class` was last seen to be.

    def __init__(
        self,
        gate_up: Tensor,
        gate_up_scale: Tensor,
        down: Tensor,
        down_scale: Tensor,
        *,
        activation: str = "silu",
        biases: Pair | None = None,
        global_scales: Pair | None = None,
        input_scales: Pair | None = None,
        amax_cap: float | None = None,
        scale_rounding: str | None = None,
        activations: str | None = None,
        gated: bool = True,
        weigh_inputs: bool = False,
    ) -> None:
        self._begin(gate_up, down, activation, gated, weigh_inputs)
        extras = by_name(biases, global_scales, input_scales)
        for name, data, scale in (("gate_up", gate_up, gate_up_scale), ("down", down, down_scale)):
            factor = extras.get(f"{name}_global_scale")
            weights = read_quantized((name, f"{name}_scale"), unpacked(data), scale, factor)
            self.take(self._own_name(name), weights, torch.bfloat16)
        self._set_options(self._recipe, biases, input_scales, amax_cap, scale_rounding, activations)

    @classmethod
    def quantized(
        cls,
        gate_up: Tensor,
        down: Tensor,
        recipe: Recipe | str,
        *,
        training: bool = False,
        activation: str = "silu",
        biases: Pair | None = None,
        gated: bool = True,
        weigh_inputs: bool = False,
        **options: Any,
    ) -> Experts:
        """From wide (E, 2 I, H) and (E, H, I) weights. `options` are the constructor's other
        keywords. With `training` there are none, and the weights and biases are wide parameters."""
        recipe, self = check_recipe(recipe, training), cls.__new__(cls)
        self._begin(gate_up, down, activation, gated, weigh_inputs)
        for name, stack in zip(self.weight_names, (gate_up, down), strict=True):
            check_tensor(name.removesuffix("_proj"), stack, WIDE_DTYPES)
            self.register_parameter(name, torch.nn.Parameter(stack.detach()))
        experts, hidden, width = down.shape
        if gate_up.shape != (wanted := (experts, (1 + gated) * width, hidden)):
            raise ValueError(f"gate_up has shape {tuple(gate_up.shape)}; use {wanted}")
        if not training:
            self.quantize(recipe)
            self._set_options(recipe, biases, **options)
            return self
        if options:
            raise TypeError(f"{min(options)} takes effect only without training")
        self.make_trainable(recipe)
        for name, bias in by_name(biases, None, None).items():
            if bias is not None:
                self.register_parameter(self._own_name(name), torch.nn.Parameter(bias.detach()))
        return self

    def _begin(
        self, gate_up: Tensor, down: Tensor, activation: str, gated: bool, weighs: bool
    ) -> None:
        Layer.__init__(self)
        self.arrangements = dict.fromkeys(
            GATED if parse_flag("gated", gated) else UNGATED, Arrangement()
        )
        self.weighs_inputs = parse_flag("weigh_inputs", weighs)
        for name, stack in (("gate_up", gate_up), ("down", down)):
            check_tensor(name, stack)
            check_rank(name, stack, (3,), "a stack of matrices, one for each expert")
        self.activation, self.num_experts = activation, len(down)

    def _set_options(
        self,
        recipe: Recipe,
        biases: Pair | None,
        input_scales: Pair | None = None,
        amax_cap: float | None = None,
        scale_rounding: str | None = None,
        activations: str | None = None,
    ) -> None:
        given: Any = {"amax_cap": amax_cap, "scale_rounding": scale_rounding, "tokens": activations}
        self.recipe = replace(recipe, **{k: v for k, v in given.items() if v is not None})
        for name, tensor in by_name(biases, None, input_scales).items():
            self.hold(self._own_name(name), tensor)

    def _own_name(self, argument: str) -> str:
        return argument.replace("gate_up", self._first).replace("down", "down_proj")

    @property
    def _first(self) -> str:
        return GATED[0] if self.is_gated else UNGATED[0]

    @property
    def is_gated(self) -> bool:
        return GATED[0] in self.arrangements

    @staticmethod
    def adopt(module: Any) -> Experts:
        """Makes transformers' experts these, with their weights still wide. They stay the same
        object, so their hooks and all references hold."""
        if not isinstance(module, Experts):
            module.arrangements, module.wide_class = arrangements_of(module), type(module)
            module.num_experts, module.is_trainable = len(module.down_proj), True
            module.weighs_inputs = is_llama_4s(type(module))
            accelerate.set_class(module, Experts)
            module.after_adoption()
            module._recognise_gate()
        assert isinstance(module, Experts)
        return module

    @property
    def activation(self) -> str | None:
        """None if the gate is none that kernels have, and the model's own code computes it."""
        finding = self._finding
        if finding is None:
            return self._activation
        if not finding.facts.hold_for(self):
            if torch.compiler.is_compiling():
                return None
            finding = self._recognise_gate()
        fits = finding.is_interleaved == self.arrangements[self._first].interleaved
        return finding.activation if fits else None

    @activation.setter
    def activation(self, name: str) -> None:
        self._activation, self._finding = check_activation(name, self.is_gated), None

    def take(self, name: str, weights: Quantized, dtype: torch.dtype | None = None) -> None:
        """Biases, too, are in the kernels' order once the weights are."""
        if self.is_trainable and (bias := getattr(self, f"{self._first}_bias", None)) is not None:
            self.hold(
                f"{self._first}_bias",
                self.arrangements[self._first].to_kernels(bias.detach()).clone(),
            )
        super().take(name, weights, dtype)

    def forward(
        self, hidden_states: Tensor, top_k_index: Any = None, top_k_weights: Any = None
    ) -> Tensor:
        if top_k_index is None and is_llama_4s(self.wide_class):
            top_k_index, top_k_weights = _in_equal_parts(hidden_states, self.num_experts)
        parameters, buffers, x = self._parameters, self._buffers, autocast(hidden_states)
        name = self._first
        first, second = parameters.get(name), parameters.get("down_proj")
        activation = self.activation
        if not (isinstance(first, FrozenWeight) and isinstance(second, FrozenWeight)):
            return self._run_wide(x, top_k_index, top_k_weights, activation).to(hidden_states.dtype)
        if (first.requires_grad or second.requires_grad) and torch.is_grad_enabled():
            self._refuse_gradient()
        tensors = MOE.Inputs(
            x=x,
            gate_up=unpacked(first.codes),
            gate_up_scale=first.scale,
            down=unpacked(second.codes),
            down_scale=second.scale,
            expert_ids=top_k_index,
            expert_weights=top_k_weights,
            gate_up_bias=self._bias(f"{name}_bias"),
            down_bias=self._bias("down_proj_bias"),
            gate_up_global_scale=first.global_scale,
            down_global_scale=second.global_scale,
            gate_up_input_scale=buffers.get(f"{name}_input_scale"),
            down_input_scale=buffers.get("down_proj_input_scale"),
        )
        options = (activation or "silu", *self._options, self.is_gated, self.weighs_inputs)
        if activation is not None:
            result: Tensor = MOE(tensors, options)
        else:
            MOE.check_inputs(tensors)
            layer = check_experts(MOE.arguments(tensors, options), any_gate=True)
            result = run_frozen(layer, lambda both: self._run_gate(both.to(x.dtype), None))
        return result if x is hidden_states else result.to(hidden_states.dtype)

    def _bias(self, name: str) -> Tensor | None:
        held = self._parameters.get(name)
        if held is None and "parametrizations" in self._modules:
            return getattr(self, name, None)
        return self._buffers.get(name) if held is None else held

    def _run_wide(self, x: Tensor, ids: Tensor, shares: Tensor, activation: str | None) -> Tensor:
        check_tensor("x", x, WIDE_DTYPES)
        check_tensor("expert_ids", ids, (torch.int32, torch.int64), ("x", x))
        check_tensor("expert_weights", shares, WIDE_DTYPES, ("x", x))
        weights = []
        for name, arrangement in self.arrangements.items():
            stack, bias = getattr(self, name), self._bias(f"{name}_bias")
            check_tensor(name, stack, WIDE_DTYPES, ("x", x))
            stack = arrangement.to_kernels(stack if self.is_trainable else values_in(stack))
            check_bias(f"{name}_bias", bias, stack.shape[1], len(stack))
            if bias is not None:
                bias = arrangement.to_kernels(bias) if self.is_trainable else bias
                bias = bias.reshape(-1, stack.shape[1])
            weights.append((stack, bias))
        check_routing(x, ids, shares, weights[0][0].shape[2])
        gate = functools.partial(self._run_gate, activation=activation)
        if self.is_trainable:
            is_usual = self.is_gated and not self.weighs_inputs
            fusable = activation if is_usual else None
            return run_trainable(x, ids, shares, weights, gate, fusable, self.weighs_inputs)
        return run_wide(x, ids, shares, weights, gate, self.weighs_inputs)

    def _run_gate(self, both: Tensor, activation: str | None) -> Tensor:
        if activation is not None:
            return activated(both, activation, self.is_gated)
        kind: Any = self.wide_class
        gate: Any = (
            self._gate if kind is None else functools.partial(gate_function(self, kind), self)
        )
        inner: Tensor = gate(self.arrangements[self._first].to_model(both))
        return inner

    def _recognise_gate(self) -> Finding:
        self._finding = gate_of_experts(self, self.wide_class)
        return self._finding

    def extra_repr(self) -> str:
        words = f"num_experts={self.num_experts}, activation={self.activation}"
        return f"{words}, recipe={self.recipe}, training={self.is_trainable}"

    def wide_tensors(
        self, state: Mapping[str, Any], prefix: str, names: Sequence[str]
    ) -> dict[str, Tensor]:
        tensors, bias = (
            super().wide_tensors(state, prefix, names),
            state.get(prefix + f"{self._first}_bias"),
        )
        if bias is not None:
            tensors[f"{self._first}_bias"] = self.arrangements[self._first].to_model(bias.detach())
        return tensors

    def _as_served(self, recipe: Recipe) -> Recipe:
        """Training gives experts block scales, and `moe` has no microscaled tokens."""
        if self.is_trainable:
            return Recipe("blockwise")
        if recipe.tokens in MICRO_BLOCKS:
            return replace(recipe, tokens="wide", static=False, scale_rounding=None)
        return recipe

    def _derive_options(self) -> None:
        """Those between the activation and the last two."""
        self._options = tuple(MOE.Options(**self._recipe.options))[1:-2]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_finding": None}  # type: ignore[no-untyped-call, no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_activation" not in vars(self):
            self._recognise_gate()


def _in_equal_parts(rows: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The routing of rows that come expert by expert."""
    ids = torch.arange(experts, device=rows.device).repeat_interleave(len(rows) // experts)[:, None]
    return ids, torch.ones_like(ids, dtype=rows.dtype)
