"""Quantises a wide model while a library loads it, one weight at a time."""

from __future__ import annotations

from dataclasses import asdict
from enum import StrEnum
from typing import Any, Self

import torch
from torch import Tensor

from .._checkpoints.plan import Contents
from .._formats.granularities import nvfp4_global_scale
from .._formats.recipe import Recipe
from .._fusion.linears import is_conv1d
from .._fusion.roles import joined_groups
from .._ops.quantize.calls import quantize_weights
from ._convert import Filter, choose
from ._experts import Experts
from ._layer import check_recipe


class Method(StrEnum):
    """diffusers asks a `quant_method` for its value."""

    FP8GEMM = "fp8gemm"


class Settings:
    """What the `Config` of each library holds."""

    def __init__(
        self, recipe: Recipe | str, *, training: bool = False, filter: Filter | None = None
    ) -> None:
        self.quant_method: Any = Method.FP8GEMM
        self.recipe, self.training, self.filter = check_recipe(recipe, training), training, filter

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *_: Any, **__: Any) -> Self:
        recipe = config_dict["recipe"]
        return cls(recipe if isinstance(recipe, str) else Recipe(**recipe))

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": Method.FP8GEMM.value, "recipe": asdict(Recipe.of(self.recipe))}


class Arrivals:
    """The layers that `convert` would take, and their weights as those arrive."""

    def __init__(self, model: torch.nn.Module, settings: Settings) -> None:
        self.recipe = Recipe.of(settings.recipe)
        choice = choose(model, self.recipe, False, settings.filter)
        choice.report(model, self.recipe)
        choice.watch_the_others(model)
        self.layers = choice.layers
        self._transposed = {path for path, layer in self.layers.items() if is_conv1d(layer)}
        self._groups = {path: group for group in joined_groups(self.layers) for path in group}
        self._waiting: dict[str, Tensor] = {}

    def quantized(self, key: str, wide: Tensor) -> Contents:
        """NVFP4 layers that engines join share a global scale, so they wait for each other."""
        path, _, name = key.rpartition(".")
        if isinstance(layer := self.layers[path], Experts):
            wide = layer.arrangements[name.removesuffix("_bias")].to_kernels(wide)
        elif name == "weight" and path in self._transposed:
            wide = wide.t()
        if name.endswith("bias"):
            return {key: wide}
        if self.recipe.weights != "nvfp4" or name != "weight":
            return {key: quantize_weights(wide, self.recipe)}
        self._waiting[path], group = wide, self._groups[path]
        if not self._waiting.keys() >= {*group}:
            return {}
        shared = nvfp4_global_scale(*(self._waiting[each] for each in group))
        return {
            f"{each}.weight": quantize_weights(self._waiting.pop(each), self.recipe, shared)
            for each in group
        }
