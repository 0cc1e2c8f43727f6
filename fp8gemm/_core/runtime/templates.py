"""Programs that also serve other numbers of rows. A server sees new ones all day, and a copy of a
program with another M costs a fraction of a new plan."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from ..._support import settings
from ..._support.torch_internals import holds_its_values
from ..dispatch.choice import coarse_m
from . import gpu
from .call_cache import SKEW, Plan, Tensors
from .declaration import Input
from .program import Program

_MAX_TEMPLATES = 4096
_ROWS = -1  # Stands for a size or stride that equals the number of rows.


class Templates:
    """For one op, whose first input holds the tokens and gives the result its leading axes."""

    def __init__(self, inputs: tuple[Input, ...]) -> None:
        self._by_token = [declared.by_token for declared in inputs]
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()

    def key_of(self, tensors: Tensors, options: Hashable) -> Hashable | None:
        """All that a plan depends on but the exact number of rows, or None for a call that has no
        template. A single row is read in ways of its own."""
        first = tensors[0]
        if not self._by_token[0] or first is None or (device := gpu.device_of(first)) is None:
            return None
        if (rows := math.prod(first.shape[:-1])) < 2 or gpu.current_device() != device:
            return None
        parts = [options, settings.current, gpu.context(device), coarse_m(rows)]
        for by_token, tensor in zip(self._by_token, tensors, strict=True):
            if tensor is None:
                parts.append(None)
            elif not holds_its_values(tensor):
                return None
            else:
                form = (
                    _masked(tensor, rows, tensor is not first)
                    if by_token
                    else (tensor.shape, tensor.stride())
                )
                parts.append(by_token and tensor.shape[:-1] == first.shape[:-1])
                parts.append((form, tensor.dtype, tensor.device, tensor.data_ptr() % SKEW))
        return tuple(parts)

    def find(self, key: Hashable | None, tensors: Tensors) -> Plan | None:
        program = self._programs.get(key)
        return None if program is None else program.for_rows(tuple(tensors[0].shape[:-1]))

    def add(self, key: Hashable | None, program: Program) -> None:
        if key is not None and program.rows_served:
            if len(self._programs) >= _MAX_TEMPLATES:
                self._programs.popitem(last=False)
            self._programs[key] = program


def _masked(tensor: Any, rows: int, is_scale: bool) -> Hashable:
    shape, strides = tensor.shape, tensor.stride()
    if len(shape) > 2 and math.prod(shape[:-1]) == rows and tensor.is_contiguous():
        return len(shape), shape[-1]
    if len(shape) not in (1, 2) or shape[0] != rows:
        return shape, strides
    # Column-major scales are as many apart as there are rows.
    across = _ROWS if is_scale and strides == (1, rows) else strides[-1]
    return _ROWS, len(shape), shape[-1] * (len(shape) - 1), strides[0], across
