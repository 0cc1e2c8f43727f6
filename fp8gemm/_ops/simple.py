"""An op that is one small kernel, with no gradient."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from .._core.runtime.declaration import Parameter
from .._core.runtime.program import Evaluate, Program
from .._core.runtime.registry import RegisteredOp


class SimpleOp(RegisteredOp[Any]):
    """`job` takes the arguments by name. It has `checked` and `results`."""

    def __init__(
        self,
        name: str,
        result_count: int,
        job: Callable[..., Any],
        reference: Callable[[Any], Any],
        append: Callable[[Program, Any], None],
        *parameters: Parameter,
    ) -> None:
        self.result_count = result_count
        self._job, self._reference, self._append = job, reference, append
        super().__init__(name, *parameters)

    def check(self, arguments: dict[str, Any]) -> Any:
        return self._job(**arguments).checked()

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Any:
        with torch.no_grad():
            return self._reference(self.check(arguments))

    def lower(self, checked: Any, arguments: dict[str, Any], program: Program) -> None:
        if 0 in program.results[0].shape:
            raise Evaluate
        self._append(program, checked)
