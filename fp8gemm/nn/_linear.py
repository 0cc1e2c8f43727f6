"""The FP8 linear layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._formats.quantized import quantized_operand
from .._integrations import accelerate
from .._integrations import patches as companions
from .._ops.dense.linear import RECIPES, linear
from .._ops.quantize.calls import dequantize
from .._ops.training.linear import trainable_linear
from ._layer import Layer, unpacked
from ._recipes import parse_recipe, quantize_weights


class Linear(Layer, torch.nn.Linear):
    """`torch.nn.Linear` with one of `nn.convert`'s recipes.

    It holds its weights quantised, beside `weight_scale`. With `training`, they stay wide, and the
    forward pass and both gradients are quantised on every call.
    """

    weight_names = ("weight",)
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
        self._wide_dtype = self.weight.dtype
        self.quantize(parse_recipe(recipe, training), training)

    @staticmethod
    def adopt(layer: Any) -> Linear:
        """Makes a linear layer or a Conv1D one of these, with its weights still wide. It stays the
        same object, so its hooks and all references hold."""
        if not isinstance(layer, Linear):
            if not isinstance(layer, torch.nn.Linear):
                layer.in_features, layer.out_features = layer.weight.shape
                layer.weight = torch.nn.Parameter(layer.weight.t(), layer.weight.requires_grad)
            layer._wide_class, layer._wide_dtype = type(layer), layer.weight.dtype
            accelerate.set_class(layer, Linear)
        assert isinstance(layer, Linear)
        return layer

    def quantize(self, recipe: str, training: bool = False) -> None:
        if training:
            self.recipe = recipe
            self.hold({"weight_scale": None, "input_scale": None})
        else:
            self.take(*quantize_weights(self.weight, recipe))

    def take(
        self,
        data: Tensor,
        scale: Tensor,
        global_scale: Tensor | None = None,
        input_scale: Tensor | None = None,
    ) -> None:
        form = quantized_operand(("weight", "its scale"), data, scale, global_scale).format
        self.recipe = form.recipe
        scales = {"weight_scale": scale, "input_scale": input_scale, "global_scale": global_scale}
        self.hold({"weight": data, **scales})

    def forward(self, input: Tensor) -> Tensor:
        # An attention block may have run its projections together.
        if (ready := getattr(input, "_fp8gemm_results", None)) is not None and self in ready:
            result: Tensor = ready[self]
            return result
        buffers = self._buffers
        if (scale := buffers["weight_scale"]) is None:
            return trainable_linear(input, self.weight, self.bias, self.recipe)
        if self.recipe not in RECIPES and input.dtype in (torch.float16, torch.float32):
            return self.forward(input.bfloat16()).to(input.dtype)
        return linear(
            input,
            unpacked(self.weight),
            scale,
            self.bias,
            input_scale=buffers["input_scale"],
            amax_cap=self.amax_cap,
            global_scale=buffers.get("global_scale"),
            scale_rounding=self.scale_rounding,
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe}, training={not self.is_frozen}"

    def dequantize(self) -> Tensor:
        """The (N, K) weights, wide."""
        if self.weight_scale is None:
            return self.weight
        factor = self._buffers.get("global_scale")
        return dequantize(unpacked(self.weight), self.weight_scale, global_scale=factor).to(
            self._wide_dtype
        )

    def widen(self) -> None:
        kind, weights = self._wide_class or torch.nn.Linear, {}
        if self.is_frozen:
            wide = self.dequantize()
            weights["weight"] = wide if issubclass(kind, torch.nn.Linear) else wide.t()
        self._become_wide(kind, weights)

    # peft makes adapters of this type, and calls `dequantize` on a layer that has a W_q.
    @property
    def compute_dtype(self) -> torch.dtype:
        companions.meet()
        return self._wide_dtype if self.is_frozen else self.weight.dtype

    @property
    def W_q(self) -> Tensor:
        return self.weight

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Whether activations have a static scale comes with the weights. The scales may be named
        and shaped as `save_pretrained` writes them."""
        if self.weight_scale is not None:
            if f"{prefix}weight_scale_inv" in state:
                state[f"{prefix}weight_scale"] = state.pop(f"{prefix}weight_scale_inv")
            if f"{prefix}weight_scale" in state:
                static = f"{prefix}input_scale" in state
                if static != (self.input_scale is not None):
                    self.input_scale = self.weight_scale.new_ones(1, 1) if static else None
            for key in (f"{prefix}weight_scale", f"{prefix}input_scale"):
                if key in state and state[key].numel() == 1:
                    state[key] = state[key].reshape(1, 1)
        super()._load_from_state_dict(state, prefix, *rest)
