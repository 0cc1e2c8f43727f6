"""Checks training's quantisers against the reference."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core.kernels.instance import TrainingQuantizers
from ..._core.kernels.target import Target
from ..._core.problem import BLOCK
from ..._core.runtime import first_use, gpu
from ..._core.runtime.plan import layouts_of
from ..._core.runtime.program import Program
from ..._formats.elements import WIDE_DTYPES
from ..._formats.quantized import operand_of
from ..matmul import reference, self_check
from . import lowering as training
from . import reference as training_reference
from .check import FORMS, BothWays, Gate, GateGradient

_ROWS = 203


def guard(program: Program) -> None:
    self_check.guard_unit(program, TrainingQuantizers, check)


def check(target: Target, device: int) -> None:
    """Raises unless every value is the reference's, or near it after a gate. It synchronises."""
    counts = [*_check_both_ways(device), *_check_gate(device)]
    subject = first_use.Subject(TrainingQuantizers(target.arch), target)
    first_use.record(subject, *map(sum, zip(*counts, strict=True)))


def _check_both_ways(device: int) -> Iterator[tuple[int, int]]:
    """How many values are wrong, and how many there are."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(-99, 100, (_ROWS, 328), generator=generator, device="cpu")
    for dtype, form in zip(WIDE_DTYPES, FORMS, strict=True):
        sources = values[:, 0].contiguous() if form == "activation" else None
        job = BothWays(values.to(dtype), form == "gradient", form, sources)
        found = _run(training.append_both_ways, job, device)
        for ours, theirs in zip(found, training_reference.both_ways(job), strict=True):
            yield int((ours.float() != theirs.float()).sum()), theirs.numel()


def _check_gate(device: int) -> Iterator[tuple[int, int]]:
    generator = torch.Generator().manual_seed(0)
    normal = functools.partial(torch.randn, generator=generator, device="cpu", dtype=torch.float32)
    (gate, up, given), factors = normal(3, _ROWS, 2 * BLOCK).bfloat16(), normal(_ROWS)
    forward = Gate(gate, up, "silu", factors)
    expected = training_reference.gate(forward)
    copies: Any = expected[4:]
    backward = GateGradient(given, *copies, activation="silu", with_sums=True, factors=factors)  # type: ignore[misc]
    for found, wanted, matrices in (
        (_run(training.append_gate, forward, device), expected, 4),
        (
            _run(training.append_gate_gradient, backward, device),
            training_reference.gate_gradient(backward),
            2,
        ),
    ):
        for ours, theirs in zip(_values(found, matrices), _values(wanted, matrices), strict=True):
            yield self_check.count_far(ours, theirs, roundings=2), theirs.numel()


def _values(results: tuple[Tensor, ...], matrices: int) -> Iterator[Tensor]:
    for index in range(0, 2 * matrices, 2):
        yield reference.dequantized(operand_of(("data", "scale"), *results[index : index + 2]))[0]
    yield from results[2 * matrices :]


def _run(append: Callable[[Program, Any], None], job: Any, device: int) -> tuple[Tensor, ...]:
    named = {name: t.to(device) for name, t in job._asdict().items() if isinstance(t, Tensor)}
    tensors = tuple(named.values())
    placed = job._replace(**dict(zip(named, layouts_of(tensors), strict=True)))
    with gpu.current(device):
        program = Program(device, placed.results, (), len(tensors))
        append(program, placed)
    return tuple(result.cpu() for result in self_check.run(program, tensors))
