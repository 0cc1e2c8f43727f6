"""The ops that sort pairs of token and expert, and add up each token's rows."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from ..._core.kernels import abi
from ..._core.kernels.instance import ExpertKernels
from ..._core.runtime import copies, steps
from ..._core.runtime.declaration import Input, Option
from ..._core.runtime.program import Evaluate, Program
from ..._formats.elements import WIDE_DTYPES
from ..._support.checks import check_rank
from ..._support.layout import Array, Result
from ..simple import SimpleOp
from .check import MAX_EXPERTS

_MOST_PAIRS = 1 << 19  # Every block of the kernel counts them all.
_VECTOR = 8


class _Sort(NamedTuple):
    """Its results are the first fields of a Routing."""

    ids: Array
    experts: int
    alignment: int

    @property
    def rows(self) -> int:
        """At least two blocks, since a single one's scales would read as rowwise ones."""
        count, step = self.ids.numel() + (self.alignment - 1) * (self.experts + 2), self.alignment
        return count // step * step  # type: ignore[no-any-return]

    @property
    def results(self) -> tuple[Result, ...]:
        shapes = tuple(self.ids.shape), (self.rows,), (self.experts,)
        return tuple(Result.contiguous(shape, torch.int32) for shape in shapes)

    def checked(self) -> _Sort:
        check_rank("ids", self.ids, (2,), "a matrix")
        if self.experts < 1 or self.alignment < 1 or self.alignment.bit_count() != 1:
            raise ValueError("experts must be positive, and alignment a power of two")
        return self

    def evaluate(self) -> tuple[Tensor, ...]:
        ids, experts, alignment = self
        flat, count = ids.flatten().long(), ids.numel()
        keys, order = flat.where((flat >= 0) & (flat < experts), experts).sort(stable=True)
        bounds = torch.searchsorted(keys, torch.arange(experts + 1, device=ids.device))
        padded = (bounds.diff() + alignment - 1) // alignment * alignment
        ends = padded.cumsum(0)
        shifts = ends - padded - bounds[:-1]
        numbers = torch.arange(count, device=ids.device)
        rows = (numbers + shifts[keys.clamp(max=experts - 1)]).where(keys < experts, -1)
        places = torch.empty_like(flat).scatter(0, order, rows)
        pairs = flat.new_full((self.rows + 1,), -1).index_put_((rows,), order)[:-1]
        return places.view(ids.shape).int(), pairs.int(), ends.int()


def _append_sort(program: Program, job: _Sort) -> None:
    (tokens, top_k), (places, pairs, ends) = job.ids.shape, program.results
    if job.experts > MAX_EXPERTS or tokens * top_k > _MOST_PAIRS:
        raise Evaluate
    is_wide = job.ids.dtype == torch.int64
    routing = abi.Routing(job.ids.word, is_wide, top_k=top_k, experts=job.experts)
    x = abi.Input(abi.Tokens(rows=tokens))
    scatter = abi.Scatter(x, routing, job.alignment, abi.Rows(), ends.word, places.word)
    kernels = ExpertKernels(program.target.arch)
    steps.append_simple(program, kernels, "route", abi.Route(scatter, pairs.word, 1, job.rows))


class _Sum(NamedTuple):
    """For each row of `places`, the sum of the rows that it names. Any other number is none."""

    rows: Array
    places: Array

    @property
    def results(self) -> tuple[Result]:
        return (Result.contiguous((self.places.shape[0], self.rows.shape[1]), self.rows.dtype),)

    def checked(self) -> _Sum:
        for name, matrix in self._asdict().items():
            check_rank(name, matrix, (2,), "a matrix")
        return self

    def evaluate(self) -> Tensor:
        rows, places = self
        total: Tensor = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
        for column in places.unbind(1) if len(rows) else ():
            total += taken(rows, column.where(column < len(rows), -1))
        return total.to(rows.dtype)


def _append_sum(program: Program, job: _Sum) -> None:
    if job.rows.dtype != torch.bfloat16 or job.rows.shape[1] % _VECTOR:
        raise Evaluate
    rows, out = map(steps.describe_tokens, (job.rows, program.results[0]))
    arguments = abi.Combine(rows, abi.Routing(top_k=job.places.shape[1]), job.places.word, out)
    steps.append_simple(program, ExpertKernels(program.target.arch), "combine", arguments)


def taken(x: Tensor, index: Tensor) -> Tensor:
    """Rows by index, or zeros for -1."""
    return x[index.clamp(min=0)].where(index[..., None] >= 0, 0)


SORT = SimpleOp(
    *("sort_pairs", 3, _Sort, _Sort.evaluate, _append_sort),
    Input("ids", (torch.int32, torch.int64), copies.CONTIGUOUS),
    *(Option("experts", "int", 1), Option("alignment", "int", 1)),
)
SUM = SimpleOp(
    *("sum_rows", 1, _Sum, _Sum.evaluate, _append_sum),
    *(
        Input("rows", WIDE_DTYPES, copies.K_LAST),
        Input("places", (torch.int32,), copies.CONTIGUOUS),
    ),
)
