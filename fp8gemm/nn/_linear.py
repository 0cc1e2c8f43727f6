"""The FP8 linear layer, and the conversion of a model's own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._ops.linear import RECIPES, linear, trainable_linear
from .._ops.quantizers import quantize
from .._problem.checks import check_tensor
from .._problem.formats import WIDE_DTYPES
from .._support.words import parse_word
from ._layer import Layer

_Model = TypeVar("_Model", bound=torch.nn.Module)


class Linear(Layer, torch.nn.Linear):
    """`torch.nn.Linear` in FP8, with a "tensorwise", "rowwise" or "blockwise" recipe.

    It holds its weights in FP8, beside `weight_scale`. With `training`, they stay a parameter in
    high precision, and the forward pass and both gradients are quantised on every call.
    """

    recipe: str
    weight_scale: Tensor | None  # None with `training`.
    input_scale: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "rowwise",
        training: bool = False,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        _convert_layer(self, parse_word("recipe", recipe, tuple(RECIPES)), training)

    def forward(self, input: Tensor) -> Tensor:
        if self.weight_scale is None:
            return trainable_linear(input, self.weight, self.bias, self.recipe)
        return linear(
            input,
            self.weight,
            self.weight_scale,
            self.bias,
            input_scale=self.input_scale,
            amax_cap=self.amax_cap,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}, training={self.weight_scale is None}"

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Whether activations have a static scale comes with the weights."""
        if self.weight_scale is not None and f"{prefix}weight_scale" in state:
            static = f"{prefix}input_scale" in state
            if static != (self.input_scale is not None):
                self.input_scale = self.weight_scale.new_ones(1, 1) if static else None
        super()._load_from_state_dict(state, prefix, *rest)


def convert(
    model: _Model,
    recipe: str,
    *,
    training: bool = False,
    filter: Callable[[torch.nn.Module, str], bool] | None = None,
) -> _Model:
    """Turns the model's `torch.nn.Linear` layers into FP8 ones, in place, and returns it.

    Args:
        recipe: "tensorwise", "rowwise" or "blockwise".
        training: Keeps the weights as parameters in high precision.
        filter: Takes a layer and its name, and says whether to convert it.

    Subclasses of `torch.nn.Linear` are left alone. So, without `training`, is a layer whose
    weights are tied to another module's, since it would need a second copy.
    """
    recipe = parse_word("recipe", recipe, tuple(RECIPES))
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    chosen = {
        name: module
        for name, module in model.named_modules()
        if type(module) is torch.nn.Linear
        and (training or owners[id(module.weight)] == 1)
        and (filter is None or filter(module, name))
    }
    for name, layer in chosen.items():
        check_tensor(f"{name}.weight".lstrip("."), layer.weight, WIDE_DTYPES)
    for layer in chosen.values():
        _convert_layer(layer, recipe, training)
    return model


def adopt(
    layer: torch.nn.Linear,
    recipe: str,
    quantized: tuple[Tensor, Tensor] | None,
    input_scale: Tensor | None = None,
    amax_cap: float | None = None,
) -> None:
    """Makes `layer` a `Linear`. It stays the same object, so its hooks and all references hold."""
    layer.__class__ = Linear
    assert isinstance(layer, Linear)
    layer.recipe, layer.amax_cap = recipe, amax_cap
    if quantized is not None:
        del layer.weight
        layer.register_buffer("weight", quantized[0].contiguous())
    layer.register_buffer("weight_scale", quantized and quantized[1].contiguous())
    layer.register_buffer("input_scale", input_scale)


def _convert_layer(layer: torch.nn.Linear, recipe: str, training: bool) -> None:
    adopt(layer, recipe, None if training else quantize(layer.weight, RECIPES[recipe].weights))
