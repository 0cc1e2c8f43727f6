"""The quantised linear layer."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._formats.arrangement import Arrangement
from .._formats.elements import WIDE_DTYPES
from .._formats.frozen import FrozenWeight, unpacked
from .._formats.recipe import Recipe
from .._integrations import accelerate
from .._ops.dense.linear import LINEAR
from .._ops.tokens import autocast
from .._ops.training.linear import trainable_linear
from .._support.checks import check_tensor
from ._layer import Layer, check_recipe


class Linear(Layer, torch.nn.Linear):
    """`torch.nn.Linear` with a recipe. Its weights are frozen; or with `training` they stay wide,
    and the forward pass and both gradients are quantised on every call."""

    weight_names, input_scale_names = ("weight",), ("input_scale",)
    arrangements = {"weight": Arrangement()}  # noqa: RUF012
    wide_class = torch.nn.Linear
    input_scale: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: Recipe | str = "rowwise",
        training: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        (self.make_trainable if training else self.quantize)(check_recipe(recipe, training))

    @staticmethod
    def adopt(layer: Any) -> Linear:
        """Makes a linear layer or a Conv1D one of these, with its weights still wide. It stays the
        same object, so its hooks and all references hold."""
        if not isinstance(layer, Linear):
            if not isinstance(layer, torch.nn.Linear):
                layer.in_features, layer.out_features = layer.weight.shape
                layer.weight = torch.nn.Parameter(layer.weight.t(), layer.weight.requires_grad)
            layer.wide_class = type(layer)
            accelerate.set_class(layer, Linear)
            layer.after_adoption()
        assert isinstance(layer, Linear)
        return layer

    def forward(self, input: Tensor) -> Tensor:
        # An attention block may have run its projections together.
        if (ready := getattr(input, "_fp8gemm_results", None)) is not None and self in ready:
            return ready[self]  # type: ignore[no-any-return]
        parameters = self._parameters
        weight = parameters.get("weight")
        if not isinstance(weight, FrozenWeight):
            if self.is_trainable:
                return trainable_linear(input, self.weight, self.bias, self._recipe)
            check_tensor("weight", self.weight, WIDE_DTYPES)
            return torch.nn.functional.linear(input, self.weight, self.bias)
        if weight.requires_grad and torch.is_grad_enabled():
            self._refuse_gradient()
        x = given = autocast(input)
        if self._needs_bf16 and getattr(x, "dtype", None) in (torch.float16, torch.float32):
            x = x.bfloat16()
        tensors = LINEAR.Inputs(
            x=x,
            weight=unpacked(weight.codes),
            weight_scale=weight.scale,
            bias=parameters["bias"] if "bias" in parameters else self.bias,  # noqa: SIM401
            input_scale=self._buffers["input_scale"],
            global_scale=weight.global_scale,
        )
        result: Tensor = LINEAR(tensors, self._options)
        return result if x is given else result.to(given.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}, training={self.is_trainable}"

    def wide_tensors(
        self, state: Mapping[str, Any], prefix: str, names: Sequence[str]
    ) -> dict[str, Tensor]:
        tensors = super().wide_tensors(state, prefix, names)
        return (
            tensors
            if issubclass(self.wide_class, torch.nn.Linear)
            else {n: t.t() for n, t in tensors.items()}
        )

    def _derive_options(self) -> None:
        recipe = self._recipe
        self._needs_bf16 = recipe.format.is_microscaled
        self._options = tuple(LINEAR.Options(**recipe.options, activations=recipe.activations))
        # Layers with equal ones can run in one call. Those calls quantise tokens only to FP8.
        is_usual = not self._needs_bf16 or recipe.tokens == "wide"
        self.fused_form = (recipe.weights, *recipe.options.values()) if is_usual else None
