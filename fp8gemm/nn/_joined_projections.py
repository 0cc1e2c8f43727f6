"""diffusers' `fuse_qkv_projections` joins layers into wide ones. Here those get the codes."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from .._formats.joining import Mismatch, as_one_layer
from ._linear import Linear

_PARTS = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def freeze_joined(attention: Any) -> None:
    """One whose parts differ in recipe or in a global scale stays wide."""
    for name, names in _PARTS.items():
        joined, *parts = map(attention._modules.get, (name, *names))
        if type(joined) is torch.nn.Linear and all(
            type(p) is Linear and p.is_frozen for p in parts
        ):
            if len({part.recipe for part in parts}) == 1:
                with contextlib.suppress(Mismatch):
                    _take_codes(joined, parts)


def _take_codes(joined: Any, parts: list[Linear]) -> None:
    weights = as_one_layer([part.frozen_weights()["weight"].quantized for part in parts])
    layer = Linear.adopt(joined)
    layer.take("weight", weights)
    if scales := [part.input_scale for part in parts if part.input_scale is not None]:
        layer.hold("input_scale", torch.stack(scales).amax(0))
    layer.recipe = parts[0].recipe.with_weights(weights.format)
