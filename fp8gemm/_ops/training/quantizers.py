"""Training's quantisers, which write every activation, gradient and weight in both layouts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.runtime import copies
from ..._core.runtime.declaration import Input, Need, Option, Parameter
from ..._core.runtime.program import Evaluate, Program
from ..._core.runtime.registry import RegisteredOp
from ..._formats.elements import WIDE_DTYPES
from ..._formats.granularities import Format
from ..._formats.quantized import Quantized
from ..._support.layout import Result
from ..quantize.calls import quantize
from . import reference
from .check import (
    FORMS,
    VECTOR,
    BothWays,
    Gate,
    GateGradient,
    check_both_ways,
    check_gate,
    check_gate_gradient,
)
from .lowering import append_both_ways, append_gate, append_gate_gradient


def quantized(x: Tensor, granularity: str) -> Quantized:
    return Quantized(*quantize(x, granularity), Format.named(granularity))


def quantize_both_ways(
    x: Tensor,
    form: str,
    with_sums: bool = False,
    sources: Tensor | None = None,
    end: Tensor | None = None,
) -> tuple[Quantized, Quantized, Tensor]:
    """The matrix, its transpose, and perhaps the sums of its columns in parts. The arguments are
    the fields of BothWays."""
    own, transposed = FORMS[form]
    if hasattr(x, "placements") or x.shape[1] % VECTOR:
        sums = x.sum(0, keepdim=True, dtype=torch.float32) if with_sums else x[:0]
        return quantized(x, own.granularity), quantized(x.t(), transposed.granularity), sums
    found = BOTH_WAYS((x.detach(), sources, end), (with_sums, form))
    rows, columns = (
        Quantized(found[0], found[1], own.format),
        Quantized(found[2], found[3], transposed.format),
    )
    return rows, columns, found[4]


class _TrainingOp(RegisteredOp[Any]):
    def __init__(
        self,
        name: str,
        result_count: int,
        check: Callable[[dict[str, Any]], Any],
        reference: Callable[[Any], Any],
        append: Callable[[Program, Any], None],
        *parameters: Parameter,
    ) -> None:
        self.result_count = result_count
        self._check, self._reference, self._append = check, reference, append
        super().__init__(name, *parameters)

    def check(self, arguments: dict[str, Any]) -> Any:
        return self._check(arguments)

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Any:
        with torch.no_grad():
            return self._reference(self.check(arguments))

    def lower(self, checked: Any, arguments: dict[str, Any], program: Program) -> None:
        if 0 in program.results[0].shape:
            raise Evaluate
        self._append(program, checked)


def _by_columns(scale: Tensor) -> Tensor:
    return Result(scale.shape, (1, len(scale)), scale.dtype).like(scale).copy_(scale)


def _stored(name: str) -> tuple[Input, Input]:
    need = Need(lambda scale: scale.stride()[0] == 1, _by_columns)
    data = Input(name, (torch.float8_e4m3fn,), copies.K_LAST)
    return data, Input(f"{name}_scale", (torch.float32,), need)


_WIDE = (torch.bfloat16,), copies.K_LAST
_ACTIVATION, _WITH_SUMS = Option("activation", "str", "silu"), Option("with_sums", "bool", False)
_FACTORS = Input("factors", (torch.float32,), copies.CONTIGUOUS, optional=True)
_END = Input("end", (torch.int32,), optional=True)

BOTH_WAYS = _TrainingOp(
    "quantize_both_ways",
    5,
    lambda arguments: check_both_ways(BothWays(**arguments)),
    reference.both_ways,
    append_both_ways,
    *(Input("x", WIDE_DTYPES, copies.K_LAST), _WITH_SUMS, Option("form", "str", "gradient")),
    *(Input("sources", (torch.int64,), copies.CONTIGUOUS, optional=True), _END),
)
GATE = _TrainingOp(
    "quantize_gate",
    8,
    lambda arguments: check_gate(Gate(**arguments)),
    reference.gate,
    append_gate,
    *(Input("gate", *_WIDE), Input("up", *_WIDE), _ACTIVATION, _FACTORS, _END),
)
GATE_GRADIENT = _TrainingOp(
    "quantize_gate_gradient",
    6,
    lambda arguments: check_gate_gradient(GateGradient(**arguments)),
    reference.gate_gradient,
    append_gate_gradient,
    *(Input("gradient", *_WIDE), *_stored("gate"), *_stored("up")),
    *(_ACTIVATION, _WITH_SUMS, _FACTORS, _END),
)
