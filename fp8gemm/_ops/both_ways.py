"""The quantiser for training, which multiplies every activation and gradient both ways."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._problem.formats import WIDE_DTYPES
from .._problem.quantization import BothWays, check_both_ways
from .._runtime import steps
from .._runtime.declaration import Input, Option
from .._runtime.program import Evaluate, Program
from .._verify import fused_check, quantizer_reference
from .quantizers import quantize
from .registry import RegisteredOp


class Quantized(NamedTuple):
    data: Tensor
    scale: Tensor


def quantize_both_ways(
    x: Tensor, granularity: str, with_sums: bool = False
) -> tuple[Quantized, Quantized, Tensor | None]:
    """The matrix; its transpose, with 1x128 scales; and perhaps the sum of its rows."""
    if granularity != "1x128" or hasattr(x, "placements"):
        sums = x.sum(0) if with_sums else None
        return Quantized(*quantize(x, granularity)), Quantized(*quantize(x.t(), "1x128")), sums
    *both, by_tile = BOTH_WAYS((x.detach(),), (with_sums,))
    return Quantized(*both[:2]), Quantized(*both[2:]), by_tile.sum(0) if with_sums else None


class _BothWaysOp(RegisteredOp[BothWays]):
    has_gradient = False
    result_count = 5

    def check(self, arguments: dict[str, Any]) -> BothWays:
        return check_both_ways(**arguments)

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Any:
        with torch.no_grad():
            return quantizer_reference.quantize_both_ways(self.check(arguments))

    def lower(self, checked: BothWays, arguments: dict[str, Any], program: Program) -> None:
        if checked.x.numel() == 0:
            raise Evaluate
        steps.append_both_ways(program, checked)
        fused_check.guard(program)


BOTH_WAYS = _BothWaysOp(
    "quantize_both_ways", Input("x", WIDE_DTYPES), Option("with_sums", "bool", False)
)
