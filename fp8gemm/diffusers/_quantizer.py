"""Puts weights into our layers as diffusers loads them: a file's own codes, or else new ones."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import torch
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from diffusers.quantizers.quantization_config import QuantizationConfigMixin
from torch import Tensor

from .._checkpoints.diffusion import Matrix, Published
from .._checkpoints.files import Files
from .._checkpoints.plan import copied
from .._formats.elements import FP8_DTYPES
from .._formats.joining import cropped
from .._integrations import accelerate
from ..nn._convert import restore
from ..nn._fusion import fuse
from ..nn._linear import Linear
from ..nn._while_loading import Arrivals, Method, Settings
from ._rows import Numbering, Rows

_MOST_PADDING = 32  # ComfyUI pads microscaled weights to a multiple of up to this.


class Config(Settings, QuantizationConfigMixin):
    """A `quantization_config` for a model's `from_pretrained` and `from_single_file`, and for a
    `PipelineQuantizationConfig`. A file that is quantised already keeps its bits.

    Args:
        recipe, filter: As `nn.convert` takes them.
    """

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], *_: Any, **__: Any) -> Any:
        return AsStored(config_dict)

    def to_diff_dict(self) -> dict[str, Any]:
        return self.to_dict()


class AsStored(QuantizationConfigMixin):
    """For files that say themselves what is quantised. `dtype` holds if the caller names none."""

    def __init__(self, settings: dict[str, Any], dtype: torch.dtype = torch.bfloat16) -> None:
        self.quant_method: Any = Method.FP8GEMM
        self.settings, self.dtype = settings, dtype

    def to_dict(self) -> dict[str, Any]:
        return dict(self.settings)

    to_diff_dict = to_dict


class _Quantizer(DiffusersQuantizer):
    use_keep_in_fp32_modules = is_serializable = is_trainable = is_compileable = True
    supports_parallel_loading = False
    _published: Published | None = None
    _is_read = False  # Whether that has all of the checkpoint, and not only the present shard.
    _arrivals: Arrivals | None = None

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if getattr(self.quantization_config, "training", False):
            raise ValueError(
                "diffusers would save a model that is loaded so as a quantised one; load it wide, "
                "and then call fp8gemm.nn.convert(model, recipe, training=True)"
            )
        if self._published and "disk" in dict(device_map or {}).values():
            raise ValueError("quantised weights cannot be offloaded to disk while they load")

    def update_torch_dtype(self, torch_dtype: torch.dtype | None) -> torch.dtype:
        self._dtype = torch_dtype or getattr(self.quantization_config, "dtype", torch.bfloat16)
        return self._dtype

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: Any) -> list[str]:
        """A folder's shards are read together, since weights and their scale may lie apart."""
        paths = [Path(path) for path in checkpoint_files]
        if any(path.suffix != ".safetensors" for path in paths):
            return loaded_keys
        files = Files(paths[0].parent, paths)
        published = self._read(files.tensors, paths[0].parent, files.header)
        self._is_read = True
        return [key for key in loaded_keys if not published.is_companion(key)]

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        published = self._published
        if published is None or not self._is_read:
            published = self._read(
                state_dict, "the checkpoint", getattr(state_dict, "metadata", {})
            )
        return {
            key: self._numbering.stand_in(key, self._dtype)
            if key in published
            else tensor.to(self._dtype)
            if tensor.dtype in FP8_DTYPES
            else tensor
            for key, tensor in state_dict.items()
            if not published.is_companion(key)
        }

    def _read(self, tensors: Any, source: object, header: Any) -> Published:
        settings = getattr(self.quantization_config, "settings", None)
        self._published = published = Published(tensors, source, header, settings)
        self._numbering, self.pre_quantized = Numbering(published), bool(published)
        return published

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        self._in_fp32 = set(keywords.get("keep_in_fp32_modules") or ())
        if isinstance(config := self.quantization_config, Settings):
            if self._published:
                warnings.warn(
                    f"the file is quantised already, so {config.recipe} is not applied",
                    stacklevel=4,
                )
            if not self._published or not self._published.has_scales:
                self._arrivals = Arrivals(model, config)

    def check_if_quantized_param(
        self, model: Any, param_value: Tensor, param_name: str, *_: Any, **__: Any
    ) -> bool:
        path, name = param_name.rpartition(".")[::2]
        is_chosen = self._arrivals is not None and path in self._arrivals.layers
        return isinstance(param_value, Rows) or (is_chosen and name == "weight")

    def create_quantized_param(  # type: ignore[override]
        self, model: Any, value: Tensor, key: str, device: Any, *_: Any, **__: Any
    ) -> None:
        if not isinstance(value, Rows):
            self._quantize(key, value.to(device))
            return
        path, name = key.rpartition(".")[::2]
        shape = getattr(layer := model.get_submodule(path), name).shape
        padding = [given - own for given, own in zip(value.shape, shape, strict=False)]
        matrix = value.as_matrix()
        most = _MOST_PADDING if matrix and matrix.weights.format.is_microscaled else 1
        if value.dim() != len(shape) or not all(0 <= each < most for each in padding):
            raise ValueError(f"{key} has shape {tuple(value.shape)}; the model has {tuple(shape)}")
        is_chosen = self._arrivals is None or path in self._arrivals.layers
        is_served = type(layer) is torch.nn.Linear and self._in_fp32.isdisjoint(key.split("."))
        if matrix is not None and is_chosen and is_served:
            matrix = matrix._replace(weights=cropped(matrix.weights, *shape))
            _place(layer, matrix, value.dtype, device)
        else:
            values = value.dequantize()[*map(slice, shape)].contiguous().to(device)
            setattr(layer, name, torch.nn.Parameter(values))

    def _quantize(self, key: str, wide: Tensor) -> None:
        assert self._arrivals is not None
        for name, weights in self._arrivals.quantized(key, wide).items():
            layer = Linear.adopt(self._arrivals.layers[name.removesuffix(".weight")])
            layer.take("weight", weights, wide.dtype)
            layer.recipe = self._arrivals.recipe

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        arrivals, self._arrivals, self._published = self._arrivals, None, None
        vars(self).pop("_numbering", None)  # It holds the files open.
        for name, module in model.named_modules():
            empty = [
                key for key, tensor in module.named_parameters(recurse=False) if tensor.is_meta
            ]
            if empty and not accelerate.is_offloaded(model, name):
                raise ValueError(f"the checkpoint lacks {name}.{empty[0]}")
        for layer in arrivals.layers.values() if arrivals else ():
            if not isinstance(layer, Linear):  # The loader has offloaded it without asking.
                with accelerate.onloaded(layer):
                    Linear.adopt(layer).quantize(arrivals.recipe)  # type: ignore[union-attr]
        model.is_quantized = False  # diffusers would refuse casts, which these layers take.
        fuse(model)
        return model

    def _dequantize(self, model: Any) -> Any:
        restore(model).hf_quantizer = self  # The caller deletes it.
        return model


def _place(layer: Any, matrix: Matrix, dtype: torch.dtype, device: Any) -> None:
    layer = Linear.adopt(layer)
    layer.take("weight", copied({"": matrix.weights}, device)[""], dtype)
    if matrix.recipe.static and matrix.input_scale is not None:
        layer.hold("input_scale", matrix.input_scale.to(device, copy=True))
    layer.recipe = matrix.recipe.with_weights(matrix.weights.format)


AUTO_QUANTIZER_MAPPING[Method.FP8GEMM.value] = _Quantizer
AUTO_QUANTIZATION_CONFIG_MAPPING[Method.FP8GEMM.value] = Config
