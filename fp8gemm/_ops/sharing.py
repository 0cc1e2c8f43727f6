"""Lets layers with gradients that read the same tokens, one after another, quantise them once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._core.runtime import gpu
from .._support.torch_internals import is_intercepted, version_of

_Made = TypeVar("_Made")
_last: ContextVar[list[Any] | None] = ContextVar("tokens", default=None)


@contextmanager
def sharing_tokens() -> Iterator[None]:
    """For one call of a block. Autograd saves the same as without it, so a checkpoint may run any
    part of the block again."""
    token = _last.set([None] * 3)
    try:
        yield
    finally:
        _last.reset(token)


def is_sharing() -> bool:
    return _last.get() is not None


def shared(x: Tensor, rule: Hashable, make: Callable[[], _Made]) -> _Made:
    """What `make` gives, which depends only on the values of `x` and on the rule."""
    if torch.compiler.is_compiling() or (last := _last.get()) is None:
        return make()
    if type(x) is not Tensor or x.is_inference() or is_intercepted():
        return make()
    stream = x.is_cuda and gpu.current_stream(x.device.index)
    key = rule, x.data_ptr(), x.shape, x.stride(), x.dtype, version_of(x), stream
    if last[0] != key:
        last[:] = [None] * 3
        last[:] = key, make(), x  # Holding x keeps its address from other tensors.
    made: _Made = last[1]
    return made
