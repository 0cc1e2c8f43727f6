"""Finds which kernels some code would launch, by running it on meta tensors. It needs no GPU."""

from __future__ import annotations

from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass, field

from ..._support.torch_internals import without_function_modes
from ..kernels.instance import Unit
from ..kernels.target import Target
from ..problem import Problem, Variant

# Between them, these numbers of tokens meet every choice that a layer makes.
TOKEN_COUNTS = tuple(2**power for power in range(16))

_current: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)
current = _current.get


@dataclass
class Rehearsal:
    """Inside its `with` block, ops on meta tensors are lowered as for `target`. Nothing is built or
    launched, and what would have been is noted here, in order."""

    target: Target
    problems: dict[Problem, None] = field(default_factory=dict)
    units: dict[Unit, None] = field(default_factory=dict)  # The libraries of all other kernels.
    rivals: set[Variant] = field(default_factory=set)  # Another number of tokens may choose them.

    def __enter__(self) -> Rehearsal:
        self._stack = ExitStack()
        # Under a mode, such as `with torch.device(...)`, ops would only give their results' shapes.
        self._stack.enter_context(without_function_modes())
        self._stack.callback(_current.reset, _current.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def variants(self) -> list[Variant]:
        return sorted({problem.variant for problem in self.problems} | self.rivals)
