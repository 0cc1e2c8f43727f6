"""What the parts of the plugin share."""

from __future__ import annotations

import inspect
from typing import Any

from ..engines import Admission

admission = Admission("vLLM")


def check_overrides(ours: type, *names: str) -> None:
    """Raises if vLLM would call these methods with arguments that they do not heed."""
    if inspect.isabstract(ours):
        raise TypeError(f"{ours.__name__} lacks {sorted(vars(ours)['__abstractmethods__'])}")
    for name in names:
        own, theirs = (_parameters(getattr(kind, name)) for kind in (ours, ours.__bases__[-1]))
        if own != theirs:
            raise TypeError(f"{name} takes {theirs}")


def _parameters(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters)
