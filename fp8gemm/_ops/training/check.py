"""Checks the calls of training's quantisers, which write a matrix and its transpose."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..._formats.activations import check_activation
from ..._formats.granularities import BLOCK
from ..._formats.request import Request
from ..._support.checks import check_rank, check_single
from ..._support.layout import Array, Result, ceil_div
from ..._support.words import parse_word

# The granularities of a matrix and of its transpose. A weight's gradient is then the usual
# product of segments and blocks, which is much faster than one of segments on both sides.
FORMS = {
    "gradient": (Request("1x128"), Request("1x128")),
    "activation": (Request("1x128"), Request("128x128")),
    "weights": (Request("128x128"), Request("128x128")),
}
SEGMENTS = Request("1x128")
VECTOR = 8  # The kernels load this many values of a row at a time.


def _both_ways(form: str, rows: int, columns: int) -> tuple[Result, ...]:
    own, transposed = FORMS[form]
    return (*own.results(rows, columns), *transposed.results(columns, rows))


def _partial_sums(wanted: bool, length: int, count: int) -> Result:
    """`count` sums, each in a part for every 128 of its terms."""
    return Result.contiguous((ceil_div(length, BLOCK) if wanted else 0, count), torch.float32)


class BothWays(NamedTuple):
    x: Array
    with_sums: bool  # Of its columns.
    form: str = "gradient"
    sources: Array | None = None  # The row of x that each row is. Any other number gives zeros.
    end: Array | None = None  # Blocks of rows from this one on may be left unwritten.

    @property
    def shape(self) -> tuple[int, int]:
        return (self.x if self.sources is None else self.sources).shape[0], self.x.shape[1]

    @property
    def results(self) -> tuple[Result, ...]:
        return (*_both_ways(self.form, *self.shape), _partial_sums(self.with_sums, *self.shape))


class Gate(NamedTuple):
    """Its results are the gated values both ways, and then its two inputs in FP8."""

    gate: Array
    up: Array
    activation: str
    factors: Array | None = None  # One for each row of the gated values.
    end: Array | None = None

    @property
    def results(self) -> tuple[Result, ...]:
        shape = self.gate.shape
        return (*_both_ways("activation", *shape), *SEGMENTS.results(*shape) * 2)


class GateGradient(NamedTuple):
    """Its results are the gradients of a Gate's inputs, side by side and both ways; the sums of
    their columns; and the gradient of the factors."""

    gradient: Array
    gate: Array
    gate_scale: Array
    up: Array
    up_scale: Array
    activation: str
    with_sums: bool
    factors: Array | None = None
    end: Array | None = None

    @property
    def results(self) -> tuple[Result, ...]:
        rows, width = self.gradient.shape
        return (
            *_both_ways("gradient", rows, 2 * width),
            _partial_sums(self.with_sums, rows, 2 * width),
            _partial_sums(self.factors is not None, width, rows),
        )


def check_both_ways(job: BothWays) -> BothWays:
    _check_matrix("x", job.x, VECTOR)
    check_single("end", job.end)
    if parse_word("form", job.form, tuple(FORMS)) != "gradient" and job.with_sums:
        raise ValueError("with_sums takes effect only for the form 'gradient'")
    if job.sources is not None:
        check_rank("sources", job.sources, (1,), "a vector")
    return job


def check_gate(job: Gate) -> Gate:
    _check_inputs(job, "gate", job.gate, {})
    return job


def check_gate_gradient(job: GateGradient) -> GateGradient:
    _check_inputs(
        job, "gradient", job.gradient, {"gate_scale": job.gate_scale, "up_scale": job.up_scale}
    )
    return job


def _check_matrix(name: str, matrix: Array, step: int) -> None:
    check_rank(name, matrix, (2,), "a matrix")
    if matrix.shape[1] % step:
        raise ValueError(f"{name} has {matrix.shape[1]} columns; use a multiple of {step}")


def _check_inputs(
    job: Gate | GateGradient, name: str, first: Array, scales: dict[str, Array]
) -> None:
    check_activation(job.activation)
    check_single("end", job.end)
    _check_matrix(name, first, BLOCK)
    rows, width = first.shape
    expected = [
        *(("gate", job.gate, (rows, width)), ("up", job.up, (rows, width))),
        ("factors", job.factors, (rows,)),
        *((key, scale, (rows, width // BLOCK)) for key, scale in scales.items()),
    ]
    for key, array, shape in expected:
        if array is not None and tuple(array.shape) != shape:
            raise ValueError(f"{key} has shape {tuple(array.shape)}; use {shape}")
