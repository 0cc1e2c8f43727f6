"""The scope in which a user promises that trained weights do not change."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._support.torch_internals import is_intercepted, version_of

_Kept = TypeVar("_Kept")
# Not local to a thread, since backward passes run in threads of their own.
_scopes: list[Any] = []


@contextmanager
def micro_batches() -> Iterator[None]:
    """For the forward and backward passes between two steps of the optimiser.

    Inside the block, each trained weight is quantised once, and its gradient is added to `.grad` by
    the product that finds it. The weights must not change before the block ends. It holds in all
    threads, and has no effect on compiled code.
    """
    _scopes.append(kept := WeakIdKeyDictionary())
    try:
        yield
    finally:
        _scopes[:] = [other for other in _scopes if other is not kept]


def covers(weight: Tensor) -> bool:
    """A mode, such as selective checkpointing's, has to see the same calls on every pass. A graph
    outlives the scope, and another stream would not wait for what is kept."""
    if torch.compiler.is_compiling() or not _scopes:
        return False
    if type(weight) is not torch.nn.Parameter or is_intercepted():
        return False
    device = weight.device
    return not weight.is_cuda or torch.cuda.current_stream(device) == torch.cuda.default_stream(
        device
    )


def kept(weight: Tensor, layout: Hashable, make: Callable[[], _Kept]) -> _Kept:
    """A write that torch does see, such as an optimiser's, is heeded all the same."""
    stamp = weight.data_ptr(), weight.dtype, version_of(weight)
    if _scopes[0].get(weight, (None,))[0] != stamp:
        _scopes[0][weight] = stamp, {}
    layouts: dict[Hashable, _Kept] = _scopes[0][weight][1]
    if layout not in layouts:
        layouts[layout] = make()
    return layouts[layout]
