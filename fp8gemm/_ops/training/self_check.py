"""Checks training's quantisers on a GPU."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from ..._core.runtime import first_use
from ..._formats.elements import WIDE_DTYPES
from ..._formats.granularities import BLOCK
from ..quantize.calls import dequantize
from .check import FORMS
from .quantizers import BOTH_WAYS, GATE, GATE_GRADIENT, WEIGHED

_ROWS = 203


def check_training_quantizers(_: first_use.Subject, device: int) -> first_use.Counts:
    """Every value has to be the reference's, or near it after a gate."""
    values = (40 * first_use.normal(_ROWS, 328)).round().clamp(-99, 99)
    weights = first_use.normal(3, 328, seed=1).round().exp2()
    for dtype, form in zip(WIDE_DTYPES, FORMS, strict=True):
        tensors = WEIGHED.Inputs(values.to(dtype), weights, (values[:, 0] // 20).long())
        yield from map(
            first_use.count_unequal, *first_use.both_results(WEIGHED, tensors, (), device)
        )
        sources = values[:, 0].long() if form == "activation" else None
        tensors = BOTH_WAYS.Inputs(
            x=values.to(dtype), sources=sources, weights=weights[:1] if form == "gradient" else None
        )
        options = BOTH_WAYS.Options(with_sums=form == "gradient", form=form)
        for found, expected in zip(
            *first_use.both_results(BOTH_WAYS, tensors, options, device), strict=True
        ):
            yield first_use.count_unequal(found.float(), expected.float())

    gate, up, given = first_use.normal(3, _ROWS, 2 * BLOCK).bfloat16()
    factors = first_use.normal(_ROWS, seed=1)
    forward = first_use.both_results(GATE, GATE.Inputs(gate, up, factors), GATE.Options(), device)
    tensors, options = (
        GATE_GRADIENT.Inputs(given, *forward[1][4:], factors),
        GATE_GRADIENT.Options(with_sums=True),
    )
    backward = first_use.both_results(GATE_GRADIENT, tensors, options, device)
    for results, matrices in ((forward, 4), (backward, 2)):
        for found, expected in zip(*(_values(each, matrices) for each in results), strict=True):
            yield first_use.count_far(found, expected, roundings=2)


def _values(results: tuple[Tensor, ...], matrices: int) -> Iterator[Tensor]:
    yield from (dequantize(*results[2 * index : 2 * index + 2]) for index in range(matrices))
    yield from results[2 * matrices :]
