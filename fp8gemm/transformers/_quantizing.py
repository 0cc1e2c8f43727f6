"""Quantises a wide model while it loads, one weight at a time."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._checkpoints.files import Files
from .._checkpoints.stored import find_stored
from ..nn._convert import adopt, convert, forget_quantizer
from ..nn._while_loading import Arrivals, Method, Settings
from ._base import Quantizer, as_parts


@register_quantization_config(Method.FP8GEMM.value)
class Config(Settings, QuantizationConfigMixin):
    """A `quantization_config` for `from_pretrained`.

    Args:
        recipe, training, filter: As `nn.convert` takes them.
    """


@register_quantizer(Method.FP8GEMM.value)
class _Quantizing(Quantizer):
    quantization_config: Config

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        paths = [Path(p) for p in keywords.get("checkpoint_files") or () if p.endswith("tensors")]
        if paths and (found := find_stored(Files(paths[0].parent, paths))):
            raise ValueError(
                f"{paths[0].parent}: {next(iter(found))} is quantised already; load it with "
                "fp8gemm.transformers.install() or fp8gemm.nn.load_checkpoint"
            )
        self._awaited: dict[str, torch.Size] = {}  # With the shapes that they have when wide.
        if self.quantization_config.training:
            return
        self._arrivals = arrivals = Arrivals(model, self.quantization_config)
        for path, layer in arrivals.layers.items():
            own = dict(layer.named_parameters(recurse=False))
            self._awaited |= {f"{path}.{n}": p.shape for n, p in own.items()}
            vars(layer)["_is_hf_initialized"] = True  # What is missing is an error, further on.
            adopt(layer).quantize(arrivals.recipe)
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
        if (config := self.quantization_config).training:
            # Its weights are wide, so to transformers it is an ordinary model.
            forget_quantizer(convert(model, config.recipe, training=True, filter=config.filter))
            return model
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
        self._arrivals, self._awaited = quantizer._arrivals, quantizer._awaited
        self._dtypes: dict[Any, Any] = {
            layer: next(iter(own.values())).dtype for layer, own in quantizer._opened
        }

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        results: dict[str, Any] = {}
        for key, value in input_dict.items():
            tensor = value[0] if isinstance(value, list) else value
            if key not in self._awaited:
                results[key] = tensor
                continue
            if tensor.itemsize == 1:
                raise TypeError(f"{key} arrives as {tensor.dtype}, before it could be scaled")
            layer, wanted = self._arrivals.layers[key.rpartition(".")[0]], self._awaited.pop(key)
            # transformers transposes some experts unless they have the layer's present shape.
            tensor = tensor.mT if tensor.dim() == 3 and tensor.shape != wanted else tensor
            if tensor.shape != wanted:
                raise ValueError(f"{key} has shape {tuple(tensor.shape)}; use {tuple(wanted)}")
            results |= as_parts(self._arrivals.quantized(key, tensor.to(self._dtypes[layer])))
        return results
