"""Remembers what was worked out for a kind of call. Every call pays for one look-up here."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .._support import settings as _settings

_Made = TypeVar("_Made")

_MAX_KEYS = 8192
_MAX_LAYOUTS = 32  # Shapes, types and strides that share a key.
_sm_carve_out = torch._C._get_sm_carveout_experimental
_Guards: Any = torch._C._dynamo.guards.TensorGuards


class CallCache(Generic[_Made]):
    def __init__(self, make: Callable[..., _Made]) -> None:
        self._make = make
        self.entries: dict[Hashable, tuple[tuple[Any, Any, _Made], ...]] = {}

    def find(self, tensors: tuple[Any, ...], options: tuple[Any, ...]) -> _Made:
        """`make(tensors, *options)`, for the fields of Tensors. It is spelt out for speed."""
        a, b, scale_a, scale_b, bias, scale_result, out, groups, global_a, global_b = tensors
        # fmt: off
        key = (
            a.numel(), b.numel(), a.get_device(), options, _settings.current, _sm_carve_out(),
            a.data_ptr() % 32, b.data_ptr() % 32, scale_a.data_ptr() % 16, scale_b.data_ptr() % 16,
            None if bias is None else _form(bias),
            None if scale_result is None else _form(scale_result),
            None if out is None else (_form(out), out.data_ptr() % 16),
            None if groups is None else _form(groups),
            None if global_a is None else _form(global_a),
            None if global_b is None else _form(global_b),
        )
        # fmt: on
        known = self.entries.get(key, ())
        for fits_a, fits_b, made in known:
            if fits_a(a, scale_a) and fits_b(b, scale_b):
                return made
        made = self._make(tensors, *options)
        if len(self.entries) >= _MAX_KEYS:
            self.entries.clear()
        entry = (_guard(a, scale_a), _guard(b, scale_b), made)
        self.entries[key] = (entry, *known[: _MAX_LAYOUTS - 1])
        return made


def _form(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _guard(operand: Tensor, scale: Tensor) -> Any:
    """Compares types, devices, shapes and strides in C++, several times faster than a key would.

    It rejects a tensor that is passed twice, so the two operands get one each.
    """
    return _Guards(operand, scale, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
