"""A model converter for torchtitan 0.4, which trains its linear layers in FP8."""

from __future__ import annotations

import functools
import logging
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torchtitan.config.transform import QuantizationConverter, convert_config_type
from torchtitan.models.common.linear import ColumnParallelLinear, Linear, RowParallelLinear

from ._formats.granularities import Format
from ._formats.recipe import Recipe
from ._integrations.fsdp import GathersInFp8
from ._ops.training.linear import trainable_linear
from .nn._layer import check_recipe

__all__ = ["Converter"]

_log = logging.getLogger("fp8gemm")
# All their arithmetic is in `_linear`, around which they communicate.
_KINDS = (Linear, ColumnParallelLinear, RowParallelLinear)
_SENSITIVE = ("lm_head", "router")


class Converter(QuantizationConverter):
    """Goes into `converters=[...]` as `Converter.Config(recipe="rowwise")`."""

    @dataclass(kw_only=True, slots=True)
    class Config(QuantizationConverter.Config):
        """`fqns` choose the layers whose names contain one. Without any, all are converted but the
        head and routers."""

        recipe: Recipe | str = "rowwise"
        fqns: list[str] = field(default_factory=list)

    def __init__(self, config: Config) -> None:
        self._recipe, self._fqns = check_recipe(config.recipe, training=True), config.fqns

    def convert(self, model_config: Any) -> Any:
        found = [*model_config.traverse(Linear.Config)]
        chosen = [each for each in found if self._takes(each[0], each[1]._owner)]
        if not chosen:
            raise ValueError(f"the model has no linear layer to convert; fqns is {self._fqns}")
        for _, config, parent, place in chosen:
            own = convert_config_type(config, _in_fp8(config._owner))
            own = replace(own, recipe=self._recipe, inplace_wgrad_accum=False)
            if parent is None:
                model_config = own
            elif isinstance(parent, list):
                parent[place] = own
            else:
                setattr(parent, place, own)
        _log.info("converted %d of %d linear layers to %s", len(chosen), len(found), self._recipe)
        return model_config

    def _takes(self, name: str, kind: type) -> bool:
        is_named = any(word in name for word in self._fqns or _SENSITIVE)
        return kind in _KINDS and is_named == bool(self._fqns)


@functools.cache
def _in_fp8(kind: Any) -> type:
    class Fp8Linear(GathersInFp8, kind):
        @dataclass(kw_only=True, slots=True)
        class Config(kind.Config):
            recipe: Recipe = field(default_factory=Recipe)

        def __init__(self, config: Config) -> None:
            super().__init__(config)
            self.recipe = config.recipe

        def gathered_format(self, name: str) -> Format | None:
            return self.recipe.format if name == "weight" else None

        def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
            weight, bias = kind._flatten_weight_and_bias(weight, bias)
            return trainable_linear(input, weight, bias, self.recipe)

    return Fp8Linear
