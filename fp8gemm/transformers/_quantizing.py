"""Quantises a wide model while it loads, one weight at a time."""

from __future__ import annotations

import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._checkpoints.files import Files
from .._checkpoints.plan import Contents
from .._checkpoints.stored import find_stored
from .._formats.granularities import nvfp4_global_scale
from .._formats.recipe import Recipe
from .._fusion.roles import joined_groups
from .._ops.quantize.calls import quantize_weights
from ..nn._convert import Filter, adopt, choose
from ..nn._experts import Experts
from ._base import Quantizer, as_parts

_METHOD = "fp8gemm"


@register_quantization_config(_METHOD)
class Config(QuantizationConfigMixin):
    """A `quantization_config` for `from_pretrained`.

    Args:
        recipe, filter: As `nn.convert` takes them.
    """

    def __init__(self, recipe: Recipe | str, *, filter: Filter | None = None) -> None:
        self.quant_method, self.recipe = _METHOD, Recipe.of(recipe)  # type: ignore[assignment]
        self.filter = filter

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *_: Any, **__: Any) -> Config:
        recipe = config_dict["recipe"]
        return cls(recipe if isinstance(recipe, str) else Recipe(**recipe))

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "recipe": asdict(Recipe.of(self.recipe))}


@register_quantizer(_METHOD)
class _Quantizing(Quantizer):
    quantization_config: Config

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        paths = [Path(p) for p in keywords.get("checkpoint_files") or () if p.endswith("tensors")]
        if paths and (found := find_stored(Files(paths[0].parent, paths))):
            raise ValueError(
                f"{paths[0].parent}: {next(iter(found))} is quantised already; load it with "
                "fp8gemm.transformers.install() or fp8gemm.nn.load_checkpoint"
            )
        recipe = self.quantization_config.recipe
        choice = choose(model, recipe, False, self.quantization_config.filter)
        choice.report(model, recipe)
        self._awaited: dict[str, torch.Size] = {}  # With the shapes that they have when wide.
        for path, layer in choice.layers.items():
            own = dict(layer.named_parameters(recurse=False))
            self._awaited |= {f"{path}.{n}": p.shape for n, p in own.items()}
            vars(layer)["_is_hf_initialized"] = True  # What is missing is an error, further on.
            adopt(layer).quantize(recipe)
        choice.watch_the_others(model)
        self._groups = joined_groups(choice.layers)
        self._waiting: dict[str, Tensor] = {}
        self._open(model)
        # Some versions of the loader cast a weight to its parameter's type, FP8, unless told here.
        exact = [f"^{re.escape(key)}$" for key in self._awaited]
        model._get_dtype_plan = lambda dtype: (
            type(model)._get_dtype_plan(model, dtype) | dict.fromkeys(exact, dtype)
        )

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._awaited

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        del model._get_dtype_plan
        if self._awaited:
            raise ValueError(f"the checkpoint lacks {min(self._awaited)}, or it has another shape")
        for layer, _weights in self._opened:
            for name in layer.input_scale_names:  # No file has these.
                if (scale := layer._buffers[name]) is not None:
                    layer._buffers[name] = torch.ones_like(scale)
        return super()._process_model_after_weight_loading(model)


class _Quantize(ConversionOps):
    def __init__(self, quantizer: _Quantizing) -> None:
        self._recipe, self._awaited = quantizer.quantization_config.recipe, quantizer._awaited
        self._dtypes = {layer: next(iter(own.values())).dtype for layer, own in quantizer._opened}
        self._groups = {path: group for group in quantizer._groups for path in group}
        self._waiting = quantizer._waiting

    def convert(self, input_dict: dict[str, Any], *_: Any, **keywords: Any) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for key, value in input_dict.items():
            tensor = value[0] if isinstance(value, list) else value
            if key not in self._awaited:
                results[key] = tensor
                continue
            if tensor.itemsize == 1:
                raise TypeError(f"{key} arrives as {tensor.dtype}, before it could be scaled")
            path, name = key.rsplit(".", 1)
            layer, wanted = keywords["model"].get_submodule(path), self._awaited.pop(key)
            # transformers transposes some experts unless they have the layer's present shape.
            tensor = tensor.mT if tensor.dim() == 3 and tensor.shape != wanted else tensor
            if tensor.shape != wanted:
                raise ValueError(f"{key} has shape {tuple(tensor.shape)}; use {tuple(wanted)}")
            results |= as_parts(self._quantized(layer, path, name, tensor.to(self._dtypes[layer])))
        return results

    def _quantized(self, layer: Any, path: str, name: str, wide: Tensor) -> Contents:
        if isinstance(layer, Experts):
            wide = layer.arrangements[name.removesuffix("_bias")].to_kernels(wide)
        elif name == "weight" and not issubclass(layer.wide_class, torch.nn.Linear):
            wide = wide.t()
        if name.endswith("bias"):
            return {f"{path}.{name}": wide}
        if self._recipe.weights != "nvfp4" or name != "weight":
            return {f"{path}.{name}": quantize_weights(wide, self._recipe)}
        # Layers that engines join share a global scale, so they wait for each other.
        self._waiting[path], group = wide, self._groups[path]
        if not self._waiting.keys() >= {*group}:
            return {}
        shared = nvfp4_global_scale(*(self._waiting[each] for each in group))
        return {
            f"{each}.weight": quantize_weights(self._waiting.pop(each), self._recipe, shared)
            for each in group
        }
