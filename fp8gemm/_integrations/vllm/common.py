"""What the parts of the plugin share."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from ..._ops.dense.calls import gated_mlp, linear, mlp
from ..engines import Admission, batches, outline

admission = Admission("vLLM")


def check_overrides(ours: type, *names: str) -> None:
    """Raises if vLLM would call these methods with arguments that they do not heed."""
    if inspect.isabstract(ours):
        raise TypeError(f"{ours.__name__} lacks {sorted(vars(ours)['__abstractmethods__'])}")
    for name in names:
        own, theirs = (_parameters(getattr(kind, name)) for kind in (ours, ours.__bases__[-1]))
        if own != theirs:
            raise TypeError(f"{name} takes {theirs}")


def wrap(module: ModuleType, name: str, wrapper: Callable[..., Any]) -> None:
    """Has `wrapper(theirs, **arguments)` called in place of a function of vLLM's. It has no lists
    to join for these, and its modules import them by name."""
    theirs = getattr(module, name)
    signature = inspect.signature(theirs)

    @functools.wraps(theirs)
    def wrapped(*given: Any, **named: Any) -> Any:
        return wrapper(theirs, **signature.bind(*given, **named).arguments)

    for each in [m for key, m in sys.modules.items() if key.startswith("vllm.")]:
        if vars(each).get(name) is theirs:
            setattr(each, name, wrapped)


def rehearse_fused(granularity: str, n: int, k: int, dtype: torch.dtype, **options: Any) -> None:
    """A linear layer, also as either MLP's first. What is fused shows only as a model compiles."""
    first = outline(granularity, n, k)
    for x in batches(k, dtype):
        linear(x, *first, **options)
        mlp(x, *first, *outline(granularity, k, n), norm_weight=x[0], **options)
        if n % 2 == 0:
            gated_mlp(x, *first, *outline(granularity, k, n // 2), norm_weight=x[0], **options)


def _parameters(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters)
