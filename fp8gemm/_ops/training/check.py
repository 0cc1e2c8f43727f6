"""Checks the calls of training's quantisers, which write a matrix and its transpose."""

from __future__ import annotations

import itertools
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
    weights: Array | None = None  # As in Weighed, for the matrix but not for its transpose.

    @property
    def shape(self) -> tuple[int, int]:
        return (self.x if self.sources is None else self.sources).shape[0], self.x.shape[1]

    @property
    def results(self) -> tuple[Result, ...]:
        return (*_both_ways(self.form, *self.shape), _partial_sums(self.with_sums, *self.shape))

    def checked(self) -> BothWays:
        _check_matrix("x", self.x, VECTOR)
        check_single("end", self.end)
        _check_shapes(weights=(self.weights, (1, self.x.shape[1])))
        is_gradient = parse_word("form", self.form, tuple(FORMS)) == "gradient"
        if not is_gradient and (self.with_sums or self.weights is not None):
            raise ValueError("with_sums and weights take effect only for the form 'gradient'")
        if self.sources is not None:
            check_rank("sources", self.sources, (1,), "a vector")
        return self


class Weighed(NamedTuple):
    """Segments of a matrix whose columns are first multiplied by `weights`."""

    x: Array
    weights: Array  # A row of them for each owner.
    owners: Array | None = None  # Of each row. Any other number means the first.

    @property
    def results(self) -> tuple[Result, ...]:
        return SEGMENTS.results(*self.x.shape)

    def checked(self) -> Weighed:
        _check_matrix("x", self.x, 1)
        (rows, columns), count = self.x.shape, max((*self.weights.shape[:1], 1))
        _check_shapes(weights=(self.weights, (count, columns)), owners=(self.owners, (rows,)))
        return self


class Gate(NamedTuple):
    """Its results are the activation's values both ways, and then its two inputs in FP8. Without
    `up`, that copy is empty."""

    gate: Array
    up: Array | None
    activation: str
    factors: Array | None = None  # One for each row of the activation's values.
    end: Array | None = None

    @property
    def results(self) -> tuple[Result, ...]:
        rows, width = self.gate.shape
        copies = (SEGMENTS.results(count, width) for count in (rows, rows * (self.up is not None)))
        return (*_both_ways("activation", rows, width), *itertools.chain(*copies))

    def checked(self) -> Gate:
        _check_inputs(self, "gate", self.gate)
        return self


class GateGradient(NamedTuple):
    """Its results are the gradients of a Gate's inputs, side by side and both ways; the sums of
    their columns; and the gradient of the factors."""

    gradient: Array
    gate: Array
    gate_scale: Array
    up: Array | None
    up_scale: Array | None
    activation: str
    with_sums: bool
    factors: Array | None = None
    end: Array | None = None
    weights: Array | None = None  # As in BothWays.

    @property
    def columns(self) -> int:
        return self.gradient.shape[1] * (1 + (self.up is not None))  # type: ignore[no-any-return]

    @property
    def results(self) -> tuple[Result, ...]:
        rows, width = self.gradient.shape
        return (
            *_both_ways("gradient", rows, self.columns),
            _partial_sums(self.with_sums, rows, self.columns),
            _partial_sums(self.factors is not None, width, rows),
        )

    def checked(self) -> GateGradient:
        _check_inputs(self, "gradient", self.gradient)
        if (self.up is None) != (self.up_scale is None):
            raise ValueError("up and up_scale go together")
        scales = self.gradient.shape[0], self.gradient.shape[1] // BLOCK
        _check_shapes(gate_scale=(self.gate_scale, scales), up_scale=(self.up_scale, scales))
        _check_shapes(weights=(self.weights, (1, self.columns)))
        return self


def _check_matrix(name: str, matrix: Array, step: int) -> None:
    check_rank(name, matrix, (2,), "a matrix")
    if matrix.shape[1] % step:
        raise ValueError(f"{name} has {matrix.shape[1]} columns; use a multiple of {step}")


def _check_inputs(job: Gate | GateGradient, name: str, first: Array) -> None:
    check_activation(job.activation, job.up is not None)
    check_single("end", job.end)
    _check_matrix(name, first, BLOCK)
    shape = tuple(first.shape)
    _check_shapes(gate=(job.gate, shape), up=(job.up, shape), factors=(job.factors, shape[:1]))


def _check_shapes(**expected: tuple[Array | None, tuple[int, ...]]) -> None:
    for name, (array, shape) in expected.items():
        if array is not None and tuple(array.shape) != shape:
            raise ValueError(f"{name} has shape {tuple(array.shape)}; use {shape}")
