"""Keeps a trained weight quantised between the steps of its optimiser, where that pays.

A write through `.data` leaves no trace on a tensor. So only a weight that one of torch's optimisers
steps is kept, and only if the step before used it more than once: with micro-batches, or with
recomputation. Any step forgets it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..._support.torch_internals import version_of

_Quantized = TypeVar("_Quantized")


@dataclass
class _Entry:
    forward_passes: int = 0
    is_kept: bool = False
    stamp: Hashable = None
    layouts: dict[Hashable, Any] = field(default_factory=dict)


_entries: Any = WeakIdKeyDictionary()


def count_use(weight: Tensor) -> bool:
    """Called for each forward pass. Says whether that pass may ask for kept weights."""
    if (
        torch.compiler.is_compiling()
        or type(weight) is not torch.nn.Parameter
        or not torch.is_grad_enabled()
        or (weight.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return False
    _watch_optimisers()
    entry = _entries.setdefault(weight, _Entry())
    entry.forward_passes += 1
    return bool(entry.is_kept)


def quantized(weight: Tensor, layout: Hashable, make: Callable[[], _Quantized]) -> _Quantized:
    entry: _Entry | None = _entries.get(weight)
    if entry is None:
        return make()
    if entry.stamp != (stamp := (weight.data_ptr(), weight.dtype, version_of(weight))):
        entry.stamp, entry.layouts = stamp, {}
    if layout not in entry.layouts:
        entry.layouts[layout] = make()
    found: _Quantized = entry.layouts[layout]
    return found


@functools.cache
def _watch_optimisers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimiser: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():  # Its writes show in the weights' versions.
        return
    for group in optimiser.param_groups:
        for weight in group["params"]:
            if (entry := _entries.get(weight)) is not None:
                _entries[weight] = _Entry(is_kept=entry.forward_passes > 1)
