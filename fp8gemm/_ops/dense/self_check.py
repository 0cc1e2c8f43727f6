"""Checks the quantiser with a norm against the reference."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import torch

from ..._core.kernels.instance import NormKernel
from ..._core.kernels.target import Target
from ..._core.runtime import first_use, gpu, steps
from ..._core.runtime.plan import layouts_of
from ..._core.runtime.program import Program
from ..._formats.elements import WIDE_DTYPES
from ..._formats.quantized import operand_of
from ..._support.layout import Result
from ..matmul import reference, self_check
from ..quantize.check import Quantization, Request
from .check import Norm

_ROWS, _COLUMNS, _EPSILON = 5, 1303, 0.25


def guard(program: Program) -> None:
    self_check.guard_unit(program, NormKernel, check)


def check(target: Target, device: int) -> None:
    """Raises unless every value is near the reference's. It synchronises."""
    counts = map(sum, zip(*_check_norm(device), strict=True))
    first_use.record(first_use.Subject(NormKernel(target.arch), target), *counts)


def _check_norm(device: int) -> Iterator[tuple[int, int]]:
    """How many values are wrong, and how many there are."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(
        _ROWS + 1, _COLUMNS, generator=generator, device="cpu", dtype=torch.float32
    )
    forms = ("tensorwise", "rowwise", "1x128", None)
    for dtype, wide_weight, granularity in itertools.product(WIDE_DTYPES, (False, True), forms):
        x, weight = values[1:].to(dtype), values[0].to(torch.float32 if wide_weight else dtype)
        tensors = tuple(t.to(device) for t in (x, weight, values.new_full((1,), 0.05)))
        rows, weights, given = layouts_of(tensors)
        request = Request(granularity or "rowwise")
        results: tuple[Result, ...] = request.results(*x.shape)
        with gpu.current(device):
            wide = (Result.aligned(x.shape, torch.bfloat16),)
            program = Program(device, results if granularity else wide, (), len(tensors))
            job = Quantization(rows, given if granularity == "tensorwise" else None, request)
            scale = program.results[1] if granularity else None
            steps.append_norm(program, Norm(weights, _EPSILON), job, program.results[0], scale)
        found = self_check.run(program, tensors)
        if granularity:
            found = reference.dequantized(operand_of(("data", "scale"), *found))[0]
        expected = torch.rms_norm(x.float(), (_COLUMNS,), weight.float(), _EPSILON)
        yield self_check.count_far(found.cpu().float(), expected), expected.numel()
