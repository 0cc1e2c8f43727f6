"""What transformers asks of any quantiser."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.quantizers.base import HfQuantizer

from .._checkpoints.plan import Contents
from .._formats.arrangement import Arrangement
from .._formats.frozen import FrozenWeight, part_names
from .._formats.quantized import Quantized
from ..nn import restore
from ..nn._fusion import fuse
from ..nn._layer import Layer


class Quantizer(HfQuantizer):
    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """With adapters."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        for layer in model.modules():
            for weight in layer.frozen_weights().values() if isinstance(layer, Layer) else ():
                weight.data = weight.map(lambda part: part, dtype)
        return restore(model)

    def _open(self, model: Any) -> None:
        """The loader fills plain parameters and buffers, so for now layers hold their weights'
        parts as those. It can then count their bytes, and offload them."""
        self._opened = [(m, m.frozen_weights()) for m in model.modules() if isinstance(m, Layer)]
        for layer, weights in self._opened:
            for name, weight in weights.items():
                layer._parameters[name] = torch.nn.Parameter(weight.codes, requires_grad=False)
                layer._buffers.update(zip(part_names(name)[1:], weight.parts[1:], strict=True))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for layer, weights in vars(self).pop("_opened", ()):
            for name, outline in weights.items():
                codes, keys = layer._parameters[name].detach(), part_names(name)[1:]
                scale, factor = scales = [layer._buffers.pop(key) for key in keys]
                found = Quantized(codes, scale, outline.format, factor)
                layer._parameters[name] = FrozenWeight.of(found, outline.dtype, outline.arrangement)
                if codes.is_meta and not scale.is_meta:  # Only the codes are offloaded.
                    vars(layer).setdefault("resident_scales", {}).update(
                        zip(keys, scales, strict=True)
                    )
        fuse(model)
        return model


def as_parts(contents: Contents) -> dict[str, Tensor]:
    """As the parameters and buffers of layers that are open."""
    found: dict[str, Any] = {}
    for key, value in contents.items():
        path, _, name = key.rpartition(".")
        if isinstance(value, Quantized):
            parts = FrozenWeight.of(value, torch.bfloat16, Arrangement()).parts
            found |= {f"{path}.{own}": t for own, t in zip(part_names(name), parts, strict=True)}
        else:
            found[key] = value
    return {key: tensor.contiguous() for key, tensor in found.items() if tensor is not None}
