"""Weights in the forms that no product reads them in as they are stored. For a stack, `ends` are
those of its groups of rows, and the matrices of empty groups are neither read nor written."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core.kernels import abi
from ..._core.kernels.instance import Unpackers
from ..._core.runtime import copies, steps
from ..._core.runtime.declaration import Input, Option
from ..._core.runtime.program import Evaluate, Program
from ..._formats.elements import ANY_SCALE_DTYPES, DTYPES, FP8_DTYPES, PACKED_DTYPES, WIDE_DTYPES
from ..._formats.granularities import WIDE
from ..._formats.quantized import Quantized, with_batch
from ..simple import SimpleOp
from .check import Decoding, Transposition

_PATCH, _RUN = 8, 32  # What a thread of each kernel takes.


def transposed_codes(codes: Tensor, ends: Tensor | None = None) -> Tensor:
    """`codes.mT` with contiguous rows, for FP8."""
    result: Tensor = TRANSPOSE((with_batch(codes), ends), ())
    return result if codes.dim() == 3 else result[0]


def decoded(weights: Quantized, ends: Tensor | None = None) -> Tensor:
    """Their values in bf16, with no other temporary memory."""
    if hasattr(weights.data, "placements") or 0 in weights.shape:
        return weights.values_as(torch.bfloat16)
    data, scale, form, factor = weights.batched()
    if factor is not None:
        factor = factor.reshape(1, 1, 1) if factor.numel() == 1 else with_batch(factor)
    result: Tensor = DECODE((data, scale, factor, ends), (form.granularity, form.element))
    return result if weights.data.dim() == 3 else result[0]


def _append_transposition(program: Program, job: Transposition) -> None:
    _, rows, columns = job.codes.shape
    if rows % _PATCH or columns % _PATCH:
        raise Evaluate
    _append(program, "transpose", Quantized(job.codes, None, WIDE), job)


def _append_decoding(program: Program, job: Decoding) -> None:
    weights, form = job.weights, job.weights.format
    if weights.shape[2] % _RUN:
        raise Evaluate
    row_shift = max(form.block_rows.bit_length() - 1, 0)
    rest = abi.FORMATS[DTYPES[form.element]], form.block_depth * form.is_microscaled, row_shift
    _append(program, "decode", weights, job, *rest)


def _append(
    program: Program, step: str, weights: Quantized, job: Transposition | Decoding, *rest: int
) -> None:
    (count, _, columns), out = weights.shape, steps.describe_output(program.results[0])
    stack = steps.describe_operand(weights, scaled_in_mainloop=False)
    arguments = abi.Unpack(stack, columns, count, steps.word_of(job.ends), out, *rest)
    steps.append_simple(program, Unpackers(program.target.arch), step, arguments)


_ENDS = Input("ends", (torch.int32,), copies.CONTIGUOUS, optional=True)
TRANSPOSE = SimpleOp(
    "transpose_codes",
    1,
    Transposition,
    lambda job: copies.aligned_copy(job.codes.mT),
    _append_transposition,
    *(Input("codes", FP8_DTYPES, copies.K_LAST), _ENDS),
)
DECODE = SimpleOp(
    "decode_weights",
    1,
    Decoding,
    lambda job: job.weights.values_as(torch.bfloat16),
    _append_decoding,
    Input("codes", (*PACKED_DTYPES, torch.uint8), copies.K_LAST),
    Input("scale", ANY_SCALE_DTYPES, copies.SCALES),
    *(Input("global_scale", WIDE_DTYPES, optional=True), _ENDS),
    *(Option("granularity", "str", "rowwise"), Option("element", "str", "e4m3")),
)
