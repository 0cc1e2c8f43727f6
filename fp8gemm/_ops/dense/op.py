"""What the dense layers' ops have in common."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..._core.runtime.op import Op
from ..._core.runtime.program import Program
from .apart import step_by_step
from .check import DenseLayer, check_dense
from .lowering import lower_dense


class DenseOp(Op[DenseLayer]):
    first_names: tuple[str, ...]  # Of the weights that read the tokens.

    def check(self, arguments: dict[str, Any]) -> DenseLayer:
        return check_dense(self.first_names, arguments)

    def lower(self, checked: DenseLayer, arguments: dict[str, Any], program: Program) -> None:
        lower_dense(program, checked)

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Tensor:
        return step_by_step(self.check(arguments))
