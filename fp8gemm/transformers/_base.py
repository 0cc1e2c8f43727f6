"""What transformers asks of any quantiser."""

from __future__ import annotations

from typing import Any

from transformers.quantizers.base import HfQuantizer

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
            if isinstance(layer, Layer):
                layer._wide_dtype = dtype or layer._wide_dtype
        return restore(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        for layer in model.modules():
            if isinstance(layer, Layer):
                for name in layer.weight_names:
                    getattr(layer, name).requires_grad_(False)
        fuse(model)
        return model
