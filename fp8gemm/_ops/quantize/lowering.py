"""From a checked quantisation to its kernel."""

from __future__ import annotations

from typing import Any

import torch

from ..._core.dispatch.choice import coarse_m
from ..._core.kernels import abi
from ..._core.kernels.instance import Quantizers
from ..._core.problem import MAX_DIMENSION
from ..._core.runtime import steps
from ..._core.runtime.program import Program
from ..._formats.elements import largest_value
from ..._formats.quantized import Quantized
from ..._formats.request import Request
from ..._support.layout import Layout, Result
from .check import Quantization

_LONGEST_ROW = 32768  # What one block of the rowwise quantiser can hold in its registers.


def append_quantizer(
    program: Program, job: Quantization, data: Layout, scale: Layout, *, open_rows: int = 0
) -> None:
    x, given, request = job
    rows, k = x.shape
    whole_rows = request.granularity == "rowwise" or rows == 1
    one_pass = request.granularity not in ("tensorwise", "rowwise") or (
        whole_rows and k <= _LONGEST_ROW and (rows == 1 or x.strides[0] != 1)
    )
    arguments = describe_job(job, data, scale)
    arguments.rows = open_rows or rows
    if not one_pass and given is None:
        magnitudes = Result.contiguous((coarse_m(scale.numel()),), torch.int32)
        arguments.magnitudes = program.scratch(magnitudes).word
    steps.append_simple(program, Quantizers(program.target.arch), "quantize", arguments, _set_rows)


def describe_job(job: Quantization, data: Layout, scale: Layout | None) -> abi.Struct:
    x, given, request = job
    rows, k = x.shape
    if max(rows, k) > MAX_DIMENSION:
        raise ValueError(f"x has shape {(rows, k)}; sizes go up to {MAX_DIMENSION}")
    return abi.QuantizerJob(
        *(x.word, abi.DATA_TYPES[x.dtype], 0 if rows == 1 else x.strides[0], x.strides[1], rows, k),
        *(data.word, data.strides[0], abi.FORMATS[request.dtype]),
        abi.GRANULARITIES[request.granularity],
        abi.Scaling()
        if scale is None
        else steps.describe_scaling(scale, given, request.largest_amax),
        *(abi.ROUNDINGS[request.rounding], abi.real(largest_value(request.dtype))),
    )


def scratch_for(program: Program, request: Request, rows: int, k: int) -> Quantized:
    """Temporary data and scales, with room for the most rows that share a plan."""
    if request.format.is_microscaled:  # Their size does not follow the rows, so no plan is shared.
        data, scale = map(program.scratch, request.results(rows, k))
        return Quantized(data, scale, request.format)
    data, scale = map(program.scratch, request.results(coarse_m(rows), k))
    scale = scale.narrow(0, 0, min(rows, scale.shape[0]))
    return Quantized(data.narrow(0, 0, rows), scale, request.format)


def _set_rows(job: Any, rows: int) -> None:
    job.rows = rows
