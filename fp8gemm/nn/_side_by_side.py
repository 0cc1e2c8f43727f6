"""Lays layers' matrices side by side in memory, where they take one launch."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.runtime import gpu
from .._formats.frozen import FrozenWeight
from .._support.layout import ALIGNMENT
from .._support.torch_internals import with_own_storage
from ._linear import Linear


def lay_side_by_side(layers: Sequence[Any]) -> None:
    """In their order, those of them that are frozen and could read the same tokens."""
    groups: dict[Any, list[Any]] = {}
    for place, layer in enumerate(layers):
        if (
            type(layer) is Linear
            and type(weight := layer._parameters.get("weight")) is FrozenWeight
        ):
            layer.place, parts = place, (weight.codes, weight.scale, layer._parameters.get("bias"))
            groups.setdefault((layer.in_features, weight.format, weight.device), []).append(parts)
    for group in groups.values():
        for tensors in zip(*group, strict=True):
            _move([tensor for tensor in tensors if tensor is not None])


def _may_follow(first: Tensor, second: Tensor) -> bool:
    aligned = first.itemsize > 1 or first.nbytes % ALIGNMENT == 0
    return aligned and (first.device, first.dtype) == (second.device, second.dtype)


def _move(tensors: Sequence[Any]) -> None:
    """Each keeps a storage of its own, so nothing that saves or copies tensors takes them to be
    shared."""
    plain = (Tensor, torch.nn.Parameter)
    if not all(type(t) in plain and (t.is_meta or gpu.device_of(t) is not None) for t in tensors):
        return
    pairs = list(itertools.pairwise(tensors))
    if any(not _may_follow(a, b) for a, b in pairs) or all(
        b.data_ptr() == a.data_ptr() + a.nbytes for a, b in pairs
    ):
        return
    sizes = [tensor.nbytes for tensor in tensors]
    whole = torch.empty(sum(sizes), dtype=torch.uint8, device=tensors[0].device)
    for tensor, part in zip(tensors, whole.split(sizes), strict=True):
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            own = part if part.is_meta else with_own_storage(part)
            tensor.data = own.view(tensor.dtype).view(tensor.shape).copy_(tensor)
