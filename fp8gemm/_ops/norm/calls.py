"""A norm on its own: for tokens that several layers read, and after a sum that has to be kept."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.runtime import copies
from ..._core.runtime.declaration import Input, Option
from ..._core.runtime.gradients import wants_gradient
from ..._core.runtime.op import Op
from ..._core.runtime.program import Evaluate, Program, Replace
from ..._core.runtime.registry import RegisteredOp
from ..._formats.elements import WIDE_DTYPES
from ..._formats.recipe import check_cap, check_rounding
from ..._formats.request import Request
from ..._support.checks import check_dtype, check_elements
from ..._support.layout import Array, Result
from ..._support.words import parse_word
from ..quantize.calls import quantize
from ..quantize.check import Quantization
from ..tokens import as_rows
from .check import NORM_OPTIONS, NORM_WEIGHT, OTHER_NORM_INPUTS, Norm, check_norm, norm_arguments
from .lowering import LONGEST_ROW, append_norm, as_heads, copies_for


def normalize(
    x: Tensor, norm: Norm, granularity: str | None = None, *, residual: Tensor | None = None
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Adds `residual`, normalises and quantises at once. Returns `(data, scale, x + residual)`.

    Args:
        x: (..., K) in bf16, fp16 or fp32.
        granularity: "rowwise" or "1x128", and then `data` is a matrix as `quantize` returns it.
            Without one, `data` has the shape and type of `x`, has gradients, and `scale` is None.
        residual: Of the shape and type of `x`. It is not changed.
    """
    arguments = {"x": x, "addend": residual, "granularity": granularity, **norm_arguments(norm)}
    data, scale, total = NORMALIZE.by_name(arguments)
    return data, None if granularity is None else scale, x if residual is None else total


class Normalization(NamedTuple):
    """A checked call. A result that was not asked for is empty."""

    x: Array
    addend: Array | None
    norm: Norm
    request: Request | None
    dtype: torch.dtype  # Without a request.

    @property
    def results(self) -> tuple[Result, ...]:
        x, nothing = self.x, Result.contiguous((0,), torch.float32)
        total = nothing if self.addend is None else Result.aligned(x.shape, x.dtype)
        if self.request is None:
            return Result.aligned(x.shape, self.dtype), nothing, total
        return *self.request.results(math.prod(x.shape[:-1]), x.shape[-1]), total


class _NormalizeOp(RegisteredOp[Normalization]):
    result_count = 3

    def check(self, arguments: dict[str, Any]) -> Normalization:
        x, addend, request = arguments["x"], arguments["addend"], None
        if x.dim() == 0:
            raise ValueError("x has no axis to normalise along; use (..., K)")
        if addend is not None:
            check_elements("residual", addend, (x.dtype,))
            if tuple(addend.shape) != tuple(x.shape):
                raise ValueError(
                    f"residual has shape {tuple(addend.shape)}; x has {tuple(x.shape)}"
                )
        cap, rounding = arguments["amax_cap"], arguments["scale_rounding"]
        if (word := arguments["granularity"]) is not None:
            word = parse_word("granularity", word, ("rowwise", "1x128"))
            check_rounding("scale_rounding", rounding, word)
            request = Request(word, largest_amax=check_cap(cap), rounding=rounding or "floor")
        elif cap is not None or rounding is not None:
            raise ValueError("amax_cap and scale_rounding take effect only with a granularity")
        check_dtype("out_dtype", dtype := arguments["out_dtype"] or x.dtype, WIDE_DTYPES)
        return Normalization(x, addend, check_norm(x, arguments) or Norm(), request, dtype)

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Any:
        pairs = zip(self._apart(arguments), self.check(arguments).results, strict=True)
        return tuple(result.like(found).copy_(found) for found, result in pairs)

    def lower(self, checked: Normalization, arguments: dict[str, Any], program: Program) -> None:
        (x, addend, norm, request, _), (data, *others) = checked, program.results
        if 0 in x.shape or x.shape[-1] > LONGEST_ROW:
            raise Evaluate
        found: Any = as_heads(x)
        if needed := copies_for(x, norm, is_readable=found is not None):
            raise Replace(needed)
        job = Quantization(found[0], None, request or Request("rowwise"))
        rows: Any = data.as_rows()
        summed = addend and (addend, others[1])
        append_norm(program, norm, job, rows, request and others[0], summed, heads=found[1])

    def differentiate(self, arguments: dict[str, Any], *_: object) -> Any:
        return self._apart(arguments)

    def dispatch(self, arguments: dict[str, Any]) -> Any:
        is_learning = wants_gradient(*arguments.values())
        return self._apart(arguments) if is_learning else super().dispatch(arguments)

    def _apart(self, arguments: dict[str, Any]) -> tuple[Tensor, ...]:
        x, addend, norm, request, dtype = self.check(arguments)
        x = x if addend is None else x + addend
        nothing = [x.new_empty(0, dtype=torch.float32) for _ in range(2)]
        total = nothing[0] if addend is None else x
        if request is None:
            return norm.applied_to(x).to(dtype), nothing[1], total
        options = {name: arguments[name] for name in ("amax_cap", "scale_rounding")}
        return *quantize(as_rows(norm.applied_to(x)), request.granularity, **options), total


NORMALIZE = _NormalizeOp(
    "normalize",
    Input("x", WIDE_DTYPES),
    Input("addend", WIDE_DTYPES, copies.ROWS, optional=True),
    NORM_WEIGHT,
    *OTHER_NORM_INPUTS,
    *NORM_OPTIONS,
    Option("granularity", "str?", keyword_only=True),
    Option("amax_cap", "float?", keyword_only=True),
    Option("scale_rounding", "str?", keyword_only=True),
    Option("out_dtype", "ScalarType?", keyword_only=True),
)


class _WideOnly(Normalization):
    @property
    def results(self) -> tuple[Result, ...]:
        return super().results[:1]


class _WideOp(Op[Normalization]):
    """NORMALIZE with only the wide result, which spares the host two allocations."""

    def check(self, arguments: dict[str, Any]) -> Normalization:
        return _WideOnly(*NORMALIZE.check(NORMALIZE.defaults | arguments))

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Any:
        return NORMALIZE.evaluate(NORMALIZE.defaults | arguments, scalars)[0]

    def lower(self, checked: Normalization, arguments: dict[str, Any], program: Program) -> None:
        NORMALIZE.lower(checked, arguments, program)

    def dispatch(self, arguments: dict[str, Any]) -> Any:
        return NORMALIZE.dispatch(NORMALIZE.defaults | arguments)[0]


WIDE_NORM = _WideOp("normalize", *NORMALIZE.parameters)
