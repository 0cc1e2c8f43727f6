"""The words in which an op declares its parameters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._support.layout import Array


class Need(NamedTuple):
    """What kernels need of an input, and the copy that provides it."""

    is_met: Callable[[Array], bool]
    copy: Callable[[Tensor], Tensor]


class Input(NamedTuple):
    """A tensor. One that is `written` is optional, and receives the op's first result. One that is
    `by_token` may have a row for each token. If it begins in memory where the input named `after`
    ends, plans know that."""

    name: str
    dtypes: tuple[torch.dtype, ...]
    need: Need | None = None
    optional: bool = False
    written: bool = False
    by_token: bool = False
    after: str | None = None


class Option(NamedTuple):
    """A hashable value that plans depend on. `kind` is its type in an operator's schema."""

    name: str
    kind: str
    default: Any = None
    keyword_only: bool = False


class Scalar(NamedTuple):
    """A float that may change from call to call without a new plan."""

    name: str
    default: float
    only_with_out: bool = False


Parameter = Input | Option | Scalar
