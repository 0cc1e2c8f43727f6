"""The experts of a mixture-of-experts layer, which can stand in for those of transformers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats.elements import WIDE_DTYPES
from .._formats.quantized import Operand
from .._fusion.gates import activation_of, in_halves, interleaved
from .._integrations import accelerate
from .._ops.dense.apart import autocast
from .._ops.experts.apart import run_frozen, run_trainable
from .._ops.experts.calls import MOE, Pair, extras_of
from .._ops.experts.check import ACTIVATIONS, check_experts, stacked_weights
from .._ops.experts.reference import gated
from .._ops.matmul.reference import dequantized
from .._support.checks import check_rank, check_tensor
from .._support.words import parse_word
from ._layer import Layer, unpacked
from ._recipes import parse_recipe, quantize_stack

PROJECTIONS = ("gate_up_proj", "down_proj")
# In the order of the operator's inputs.
_EXTRAS = tuple(f"{p}_{s}" for s in ("bias", "global_scale", "input_scale") for p in PROJECTIONS)


class WideForm(NamedTuple):
    """How one of transformers' expert classes holds its weights."""

    transposed: bool = False  # As (experts, K, N).
    interleaved: bool = False  # The gate's rows and the up projection's take turns.
    activation: str | None = None

    @classmethod
    def of(cls, module: Any) -> WideForm | None:
        """None unless it has gated experts, and nothing else."""
        if isinstance(module, Experts):
            return module._wide_form
        if (
            not hasattr(module, "_apply_gate")
            or not all(isinstance(getattr(module, p, None), Tensor) for p in PROJECTIONS)
            or getattr(module, "has_post_expert_norm", False)
        ):
            return None
        transposed = getattr(module, "is_transposed", False)
        if name := activation_of(lambda both: module._apply_gate(interleaved(both, 1))):
            return cls(transposed, True, name)
        return cls(transposed, False, activation_of(module._apply_gate))

    def to_ours(self, name: str, tensor: Tensor) -> Tensor:
        """For a projection or its bias."""
        tensor = tensor.mT if self.transposed and tensor.dim() == 3 else tensor
        return in_halves(tensor, 1) if self.interleaved and name.startswith("gate") else tensor

    def to_theirs(self, name: str, tensor: Tensor) -> Tensor:
        tensor = interleaved(tensor, 1) if self.interleaved and name.startswith("gate") else tensor
        return tensor.mT if self.transposed and tensor.dim() == 3 else tensor


class Experts(Layer):
    """`fp8gemm.moe` as a module. It takes that function's weights and keywords, and holds the
    tensors as gate_up_proj, gate_up_proj_scale, down_proj_bias and so on."""

    weight_names = PROJECTIONS
    gate_up_proj: Tensor
    down_proj: Tensor
    # None if the gate is none that kernels have, and `_gate` computes it between two products.
    activation: str | None = None
    _gate: Callable[[Tensor], Tensor]
    _wide_form = WideForm()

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
    ) -> None:
        super().__init__()
        self.activation = parse_word("activation", activation, ACTIVATIONS)
        self.amax_cap, self.scale_rounding = amax_cap, scale_rounding
        check_rank("down", down, (3,), "a stack of matrices, one for each expert")
        self.num_experts = len(down)
        self.take("gate_up_proj", gate_up, gate_up_scale)
        self.take("down_proj", down, down_scale)
        self.hold(dict(zip(_EXTRAS, extras_of(biases, global_scales, input_scales), strict=True)))

    @classmethod
    def quantized(
        cls, gate_up: Tensor, down: Tensor, recipe: str, *, training: bool = False, **options: Any
    ) -> Experts:
        """From wide (E, 2 I, H) and (E, H, I) weights. `recipe` is one of `nn.convert`'s, and
        `options` are the constructor's keywords. With `training` the weights and any biases are
        wide parameters, and the only other option is `activation`."""
        recipe = parse_recipe(recipe, training)
        for name, stack in (("gate_up", gate_up), ("down", down)):
            check_tensor(name, stack, WIDE_DTYPES)
            check_rank(name, stack, (3,), "a stack of matrices, one for each expert")
        if training:
            return cls._trainable(gate_up, down, **options)
        first, second = quantize_stack(gate_up, recipe), quantize_stack(down, recipe)
        if recipe == "nvfp4":
            options["global_scales"] = first[2], second[2]
        return cls(*first[:2], *second[:2], **options)

    @classmethod
    def _trainable(
        cls, gate_up: Tensor, down: Tensor, activation: str = "silu", biases: Pair | None = None
    ) -> Experts:
        experts, hidden, width = down.shape
        if gate_up.shape != (experts, 2 * width, hidden):
            raise ValueError(
                f"gate_up has shape {tuple(gate_up.shape)}; use {(experts, 2 * width, hidden)}"
            )
        self = cls.__new__(cls)
        Layer.__init__(self)
        self.activation = parse_word("activation", activation, ACTIVATIONS)
        self.num_experts = experts
        tensors = (gate_up, down, *extras_of(biases, None, None)[:2])
        for name, tensor in zip((*PROJECTIONS, *_EXTRAS), tensors, strict=False):
            if tensor is not None:
                self.register_parameter(name, torch.nn.Parameter(tensor.detach()))
        return self

    @staticmethod
    def adopt(module: Any) -> Experts:
        """Makes transformers' experts these, with their weights still wide. They stay the same
        object, so their hooks and all references hold."""
        if not isinstance(module, Experts):
            form, kind = WideForm.of(module), type(module)
            assert form is not None
            module._wide_class, module._wide_dtype = kind, module.down_proj.dtype
            module._wide_form, module.activation = form, form.activation
            module.num_experts = len(module.down_proj)
            if form.activation is None:
                module._gate = functools.partial(kind._apply_gate, module)
            accelerate.set_class(module, Experts)
        assert isinstance(module, Experts)
        return module

    def quantize(self, recipe: str, training: bool = False) -> None:
        """For training they stay as they are, and always get block scales."""
        for name in () if training else PROJECTIONS:
            weights, bias = self._wide_projection(name)
            self.take(name, *quantize_stack(weights, recipe))
            self.hold({f"{name}_bias": None if bias is None else bias.detach().clone()})

    def take(
        self, name: str, data: Tensor, scale: Tensor, global_scale: Tensor | None = None
    ) -> None:
        self.hold({name: data, f"{name}_scale": scale, f"{name}_global_scale": global_scale})

    def weights(self, name: str) -> Operand:
        factor = self._buffers.get(f"{name}_global_scale")
        return stacked_weights(
            name, unpacked(getattr(self, name)), getattr(self, f"{name}_scale"), factor
        )

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        buffers, x = self._buffers, autocast(hidden_states)
        if not self.is_frozen:
            weights = [self._wide_projection(name) for name in PROJECTIONS]
            gate = self._apply_own_gate, self.activation
            sums = run_trainable(x, top_k_index, top_k_weights, weights, *gate)
            return sums.to(hidden_states.dtype)
        tensors = (
            *(x, unpacked(self.gate_up_proj), buffers["gate_up_proj_scale"]),
            *(unpacked(self.down_proj), buffers["down_proj_scale"], top_k_index, top_k_weights),
            *[self._parameters.get(name, buffers.get(name)) for name in _EXTRAS],
        )
        options = (self.activation or "silu", False, self.amax_cap, self.scale_rounding, None)
        if self.activation is not None:
            result: Tensor = MOE(tensors, options)
        else:
            layer = check_experts(**MOE.arguments(tensors, options), any_gate=True)
            result = run_frozen(layer, lambda both: self._gate(both.to(x.dtype)))
        return result.to(hidden_states.dtype)

    def _wide_projection(self, name: str) -> tuple[Tensor, Tensor | None]:
        form, bias = self._wide_form, getattr(self, f"{name}_bias", None)
        weights = form.to_ours(name, getattr(self, name))
        return weights, None if bias is None else form.to_ours(name, bias)

    def _apply_own_gate(self, both: Tensor) -> Tensor:
        return self._gate(both) if self.activation is None else gated(both, self.activation)

    def extra_repr(self) -> str:
        words = f"num_experts={self.num_experts}, activation={self.activation}"
        return f"{words}, training={not self.is_frozen}"

    def wide_tensors(self) -> dict[str, Tensor]:
        """As the class that it was made from holds them."""
        found = {name: getattr(self, name, None) for name in _EXTRAS[:2]}
        for name in PROJECTIONS:
            weights = self.weights(name)
            each = (dequantized(weights.of_batch(e)) for e in range(self.num_experts))
            found[name] = torch.cat([matrix.to(self._wide_dtype) for matrix in each])
        return {
            name: self._wide_form.to_theirs(name, tensor.detach().to(self._wide_dtype)).contiguous()
            for name, tensor in found.items()
            if tensor is not None
        }

    def widen(self) -> None:
        assert self._wide_class is not None
        self._become_wide(self._wide_class, self.wide_tensors() if self.is_frozen else {})
        for name in ("activation", "_gate", "_wide_form"):
            vars(self).pop(name, None)
