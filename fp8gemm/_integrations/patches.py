"""Teaches transformers and peft about FP8 layers, as far as a program has imported them.

They would otherwise save weights without saying that they have scales, or add to them as if they
had none. Models without our layers are treated as before.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch


def meet() -> None:
    if (module := sys.modules.get("transformers.modeling_utils")) is not None:
        _wrap(module.PreTrainedModel, "save_pretrained", _save_pretrained)
        _wrap(module.PreTrainedModel, "resize_token_embeddings", _resize_token_embeddings)
    if (module := sys.modules.get("peft.tuners.lora.layer")) is not None:
        _wrap(module.Linear, "merge", _merge)


@functools.cache
def _wrap(owner: type, name: str, around: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(self: Any, *arguments: Any, **keywords: Any) -> Any:
        return around(original, self, *arguments, **keywords)

    setattr(owner, name, method)


def _save_pretrained(original: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
    from .._checkpoints.saving import save_pretrained

    return save_pretrained(original, model, *arguments, **keywords)


def _resize_token_embeddings(original: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
    asks_only = all(value is None for value in (*arguments[:2], *keywords.values()))
    if not asks_only and _is_frozen(model.get_output_embeddings()):
        raise ValueError(
            "the output head is quantised, so it cannot be resized; "
            "call fp8gemm.nn.restore(model.get_output_embeddings()) first"
        )
    return original(model, *arguments, **keywords)


def _merge(original: Any, adapter: Any, *arguments: Any, **keywords: Any) -> Any:
    """The layer stays wide, since rounding to FP8 again would lose most of a small update."""
    from ..nn import restore

    if _is_frozen(base := adapter.get_base_layer()):
        restore(base).requires_grad_(False)
        for part in adapter.modules():  # A Conv1D's weights are transposed again.
            if hasattr(part, "fan_in_fan_out"):
                part.fan_in_fan_out = not isinstance(base, torch.nn.Linear)
    return original(adapter, *arguments, **keywords)


def _is_frozen(module: object) -> bool:
    from ..nn._layer import Layer

    return isinstance(module, Layer) and module.is_frozen
