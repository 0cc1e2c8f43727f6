"""From a checked norm to its kernel."""

from __future__ import annotations

from typing import Any

import torch

from ..._core.kernels import abi
from ..._core.kernels.instance import NormKernel
from ..._core.problem import MAX_DIMENSION
from ..._core.runtime import copies, steps
from ..._core.runtime.program import Program
from ..._support.layout import Layout
from ..quantize.check import Quantization
from ..quantize.lowering import describe_job
from .check import Norm

LONGEST_ROW = 16384


def as_heads(x: Layout) -> tuple[Layout, int] | None:
    """Its rows, with the stride from one token to the next, and how many of them a token has.
    Queries are such a slice of q, k and v."""
    if (rows := x.as_rows()) is not None:
        return rows, 1
    *outer, heads, width = x.shape
    tokens = x.as_strided((*outer, heads * width), (*x.strides[:-2], 1)).as_rows()
    if tokens is None or x.strides[-2:] != (width, 1):
        return None
    return tokens.as_strided((tokens.shape[0] * heads, width), tokens.strides), heads


def copies_for(x: Layout, norm: Norm | None, is_readable: bool) -> copies.Copies:
    needed: copies.Copies = {} if is_readable else {"x": copies.aligned_copy}
    if norm and norm.weight and norm.weight.dtype not in (x.dtype, torch.float32):
        needed["norm_weight"] = torch.Tensor.float
    return needed


def append_norm(
    program: Program,
    norm: Norm,
    job: Quantization,
    data: Layout,
    scale: Layout | None,
    summed: tuple[Layout, Layout] | None = None,
    heads: int = 1,
) -> None:
    """Without `scale`, rows stay wide. `summed` is what is added first, and where the sum goes."""

    def spread(rows: Any, offset: float = 0.0) -> abi.Struct:
        if rows is None:
            return abi.Spread()
        (count, _), (pitch, _) = rows.as_rows().shape, rows.as_rows().strides
        repeats = job.x.shape[0] // count if count > 1 else MAX_DIMENSION
        return abi.Spread(rows.word, abi.DATA_TYPES[rows.dtype], pitch, repeats, abi.real(offset))

    arguments = abi.NormJob(
        describe_job(job, data, scale),
        *(abi.real(norm.eps), spread(norm.weight, norm.weight_offset)),
        *(abi.DATA_TYPES.get(data.dtype, 0), norm.kind == "layer"),
        *map(spread, summed or (None, None)),
        *(spread(norm.bias), spread(norm.scale, norm.scale_offset), spread(norm.shift)),
        heads,
    )
    steps.append_simple(program, NormKernel(program.target.arch), "norm", arguments, _set_rows)


def _set_rows(norm: Any, rows: int) -> None:
    norm.job.rows = rows
