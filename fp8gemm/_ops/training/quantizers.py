"""Training's quantisers, which write every activation, gradient and weight in both layouts."""

from __future__ import annotations

import torch
from torch import Tensor

from ..._core.runtime import copies
from ..._core.runtime.declaration import Input, Need, Option
from ..._formats.elements import WIDE_DTYPES
from ..._formats.granularities import Format
from ..._formats.quantized import Quantized
from ..._support.layout import ALIGNMENT, Result
from ..quantize.calls import quantize
from ..simple import SimpleOp
from . import reference
from .check import FORMS, SEGMENTS, VECTOR, BothWays, Gate, GateGradient, Weighed
from .lowering import append_both_ways, append_gate, append_gate_gradient, append_weighed


def quantized(x: Tensor, granularity: str, amax_cap: float | None = None) -> Quantized:
    return Quantized(*quantize(x, granularity, amax_cap=amax_cap), Format.named(granularity))


def quantize_gradient(x: Tensor, weights: Tensor | None, owners: Tensor | None = None) -> Quantized:
    """For the input's gradient alone. The arguments are the fields of Weighed."""
    if weights is None:
        return quantized(x, "1x128")
    data, scale = WEIGHED((x.detach(), weights, owners), ())
    return Quantized(data, scale, SEGMENTS.format)


def quantize_both_ways(
    x: Tensor,
    form: str,
    with_sums: bool = False,
    sources: Tensor | None = None,
    end: Tensor | None = None,
    weights: Tensor | None = None,
) -> tuple[Quantized, Quantized, Tensor]:
    """The matrix, its transpose, and perhaps the sums of its columns in parts. The arguments are
    the fields of BothWays."""
    own, transposed = FORMS[form]
    if x.shape[1] % VECTOR:
        sums = x.sum(0, keepdim=True, dtype=torch.float32) if with_sums else x[:0]
        rows = quantized(x, own.granularity) if weights is None else quantize_gradient(x, weights)
        return rows, quantized(x.t(), transposed.granularity), sums
    found = BOTH_WAYS((x.detach(), sources, end, weights), (with_sums, form))
    rows, columns = (
        Quantized(found[0], found[1], own.format),
        Quantized(found[2], found[3], transposed.format),
    )
    return rows, columns, found[4]


def _by_columns(scale: Tensor) -> Tensor:
    return Result(scale.shape, (1, len(scale)), scale.dtype).like(scale).copy_(scale)


def _stored(name: str, optional: bool = False) -> tuple[Input, Input]:
    need = Need(lambda scale: scale.stride()[0] == 1, _by_columns)
    data = Input(name, (torch.float8_e4m3fn,), copies.K_LAST, optional)
    return data, Input(f"{name}_scale", (torch.float32,), need, optional)


_X = Input("x", WIDE_DTYPES, copies.K_LAST)
_WIDE = (torch.bfloat16,), copies.K_LAST
_VECTORS = Need(lambda a: a.is_contiguous() and a.data_ptr() % ALIGNMENT == 0, copies.materialised)
_ACTIVATION, _WITH_SUMS = Option("activation", "str", "silu"), Option("with_sums", "bool", False)
_FACTORS = Input("factors", (torch.float32,), copies.CONTIGUOUS, optional=True)
_END = Input("end", (torch.int32,), optional=True)
_WEIGHTS = Input("weights", (torch.float32,), _VECTORS, optional=True)

BOTH_WAYS = SimpleOp(
    *("quantize_both_ways", 5, BothWays, reference.both_ways, append_both_ways),
    *(_X, _WITH_SUMS, Option("form", "str", "gradient")),
    *(Input("sources", (torch.int64,), copies.CONTIGUOUS, optional=True), _END, _WEIGHTS),
)
WEIGHED = SimpleOp(
    *("quantize_weighed", 2, Weighed, reference.weighed, append_weighed),
    *(_X, Input("weights", (torch.float32,), _VECTORS)),
    Input("owners", (torch.int64,), copies.CONTIGUOUS, optional=True),
)
GATE = SimpleOp(
    *("quantize_gate", 8, Gate, reference.gate, append_gate),
    *(Input("gate", *_WIDE), Input("up", *_WIDE, optional=True), _ACTIVATION, _FACTORS, _END),
)
GATE_GRADIENT = SimpleOp(
    *("quantize_gate_gradient", 6, GateGradient, reference.gate_gradient, append_gate_gradient),
    *(Input("gradient", *_WIDE), *_stored("gate"), *_stored("up", optional=True)),
    *(_ACTIVATION, _WITH_SUMS, _FACTORS, _END, _WEIGHTS),
)
