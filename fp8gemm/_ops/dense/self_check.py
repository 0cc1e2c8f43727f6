"""Checks the quantiser with a norm on a GPU."""

from __future__ import annotations

import functools
import itertools

import torch

from ..._core.runtime import first_use
from ..._core.runtime.program import Program
from ..._formats.elements import WIDE_DTYPES
from ..._formats.request import Request
from ..._support.layout import Layout, Result
from ..quantize.calls import dequantize
from ..quantize.check import Quantization
from .check import Norm
from .lowering import append_norm

_ROWS, _COLUMNS, _EPSILON = 5, 1303, 0.25


def check_norm(_: first_use.Subject, device: int) -> first_use.Counts:
    values, forms = first_use.normal(_ROWS + 1, _COLUMNS), ("tensorwise", "rowwise", "1x128", None)
    for dtype, wide_weight, granularity in itertools.product(WIDE_DTYPES, (False, True), forms):
        x, weight = values[1:].to(dtype), values[0].to(torch.float32 if wide_weight else dtype)
        lower = functools.partial(_lower, device, granularity)
        found = first_use.run_once(device, (x, weight, values.new_full((1,), 0.05)), lower)
        expected = torch.rms_norm(x.float(), (_COLUMNS,), weight.float(), _EPSILON)
        yield first_use.count_far(dequantize(*found) if granularity else found.float(), expected)


def _lower(
    device: int, granularity: str | None, x: Layout, weight: Layout, given: Layout
) -> Program:
    job = Quantization(
        x, given if granularity == "tensorwise" else None, Request(granularity or "rowwise")
    )
    results = job.results if granularity else (Result.aligned(x.shape, torch.bfloat16),)
    program = Program(device, results, (), 3)
    scale = program.results[1] if granularity else None
    append_norm(program, Norm(weight, _EPSILON), job, program.results[0], scale)
    return program
