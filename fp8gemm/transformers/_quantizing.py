"""Quantises a wide model while it loads, one weight at a time."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._checkpoints.files import Files
from .._checkpoints.stored import find_stored
from ..nn._convert import Filter, adopt, choose
from ..nn._experts import Experts
from ..nn._layer import packed
from ..nn._linear import Linear
from ..nn._recipes import parse_recipe, quantize_stack, quantize_weights
from ._base import Quantizer

_METHOD = "fp8gemm"
_SMALLEST_SIZE = 32  # A narrower layer gains nothing, and is often a sensitive one.
_ROUTER = re.compile(r"(^|\.)(gate|\w*router\w*|\w*expert_gate)(\.|$)")


@register_quantization_config(_METHOD)
class Config(QuantizationConfigMixin):
    """A `quantization_config` for `from_pretrained`.

    Args:
        recipe: One of `nn.convert`'s.
        filter: As `nn.convert` takes it. Without one, output heads, routers, layers with fewer
            than 32 inputs or outputs, and those that the model keeps in FP32 stay wide.
    """

    def __init__(self, recipe: str, *, filter: Filter | None = None) -> None:
        self.quant_method, self.recipe = _METHOD, parse_recipe(recipe)  # type: ignore[assignment]
        self.filter = filter

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *_: Any, **__: Any) -> Config:
        return cls(config_dict["recipe"])

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": _METHOD, "recipe": self.recipe}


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
        choice = choose(model, recipe, False, self.quantization_config.filter or _usual(model))
        choice.report(model, recipe)
        self._awaited: dict[str, torch.Size] = {}  # With the shapes that they have when wide.
        for path, layer in choice.layers.items():
            own = dict(layer.named_parameters(recurse=False))
            self._awaited |= {f"{path}.{n}": p.shape for n, p in own.items()}
            vars(layer)["_is_hf_initialized"] = True  # What is missing is an error, further on.
            adopt(layer).quantize(recipe)
        # Some versions of the loader cast a weight to its parameter's type, FP8, unless told here.
        exact = [f"^{re.escape(key)}$" for key in self._awaited]
        model._get_dtype_plan = lambda dtype: (
            type(model)._get_dtype_plan(model, dtype) | dict.fromkeys(exact, dtype)
        )

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self._awaited

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self.quantization_config.recipe, self._awaited)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        del model._get_dtype_plan
        if self._awaited:
            raise ValueError(f"the checkpoint lacks {min(self._awaited)}, or it has another shape")
        return super()._process_model_after_weight_loading(model)


class _Quantize(ConversionOps):
    def __init__(self, recipe: str, awaited: dict[str, torch.Size]) -> None:
        self._recipe, self._awaited = recipe, awaited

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
            found = self._quantized(layer, name, tensor.to(layer._wide_dtype))
            results |= {f"{path}.{own}": packed(t) for own, t in found.items() if t is not None}
        return results

    def _quantized(self, layer: Any, name: str, wide: Tensor) -> dict[str, Tensor | None]:
        if name == "bias":
            return {name: wide}
        if isinstance(layer, Experts):
            wide = layer._wide_form.to_ours(name, wide)
            if wide.dim() == 2:
                return {name: wide.contiguous()}
            stack = (name, f"{name}_scale", f"{name}_global_scale")
            return dict(zip(stack, quantize_stack(wide, self._recipe), strict=True))
        wide = wide if issubclass(layer._wide_class or Linear, torch.nn.Linear) else wide.t()
        names = ("weight", "weight_scale", "global_scale")
        return dict(zip(names, quantize_weights(wide, self._recipe), strict=True))


def _usual(model: Any) -> Filter:
    head, body = model.get_output_embeddings(), model.base_model
    heads = [child for child in model.children() if body is not model and child is not body]
    in_fp32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]

    def is_worth_it(layer: Any, name: str) -> bool:
        return not (
            layer is head
            or any(layer is other for other in heads)
            or _ROUTER.search(name)
            or min(layer.in_features, layer.out_features) < _SMALLEST_SIZE
            or any(f".{kept}." in f".{name}." for kept in in_fp32)
        )

    return is_worth_it
