"""Linear layers as functions: quantise the activations, multiply, and give gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._problem.checks import check_elements, check_tensor
from .._problem.formats import ANY_SCALE_DTYPES, PACKED_DTYPES, WIDE_DTYPES, depth
from .._problem.layout import Array, Result
from .._problem.operand import Format, Operand, quantized_operand
from .._problem.product import check_product
from .._problem.quantization import check_quantization
from .._runtime import copies
from .._runtime.declaration import Input, Option
from .._runtime.lowering import lower_product, lower_quantization, scratch_for
from .._runtime.op import Op
from .._runtime.program import Evaluate, Program, Replace
from .products import microscaled_mm, scaled_mm
from .quantizers import dequantize, quantize


class Recipe(NamedTuple):
    activations: str
    weights: str


# A scale per token takes one pass over the activations, where one for them all would take two.
RECIPES = {
    "tensorwise": Recipe("rowwise", "tensorwise"),
    "rowwise": Recipe("rowwise", "rowwise"),
    "blockwise": Recipe("1x128", "128x128"),
}


def linear(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    *,
    input_scale: Tensor | None = None,
    amax_cap: float | None = None,
    global_scale: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.linear` for quantised weights. `x` and `bias` have gradients.

    Args:
        x: (..., K) in bf16, fp16 or fp32, which is also the result's type. It is quantised to
            e4m3: in 1x128 blocks if the weights have blocks, and otherwise row by row. With MX or
            NVFP4 weights it must be bf16, and is not quantised.
        weight: (N, K), with `weight_scale` as `quantize` returns them.
        input_scale: One element: a fixed scale for all of `x`.
        amax_cap: Magnitudes in `x` above this do not count for its scales, and saturate.
        global_scale: The one that microscaled weights were quantised with.
    """
    result: Tensor = LINEAR(
        (autocast(x), weight, weight_scale, bias, input_scale, global_scale), (amax_cap,)
    )
    return result


def trainable_linear(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str) -> Tensor:
    """For high-precision weights. All three products run in FP8."""
    check_tensor("x", x, WIDE_DTYPES)
    _check_depths(x, weight)
    return _like(x, _Trainable.apply(_rows(autocast(x)), bias, weight, recipe))


def activation_granularity(weights: Format, static: bool = False) -> str:
    return "tensorwise" if static else "1x128" if weights.has_blocks else "rowwise"


def autocast(x: Tensor) -> Tensor:
    """What is no floating-point tensor is left for the checks to name."""
    if not isinstance(x, Tensor):
        return x
    kind = "cuda" if x.is_cuda else x.device.type
    enabled = kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype in WIDE_DTYPES
    return x.to(torch.get_autocast_dtype(kind)) if enabled else x


class _Layer(NamedTuple):
    """A checked call."""

    x: Array
    weights: Operand
    granularity: str | None  # Of the activations, if they are quantised.

    @property
    def results(self) -> tuple[Result]:
        return (Result.contiguous((*self.x.shape[:-1], self.weights.data.shape[1]), self.x.dtype),)


class _LinearOp(Op[_Layer]):
    """The quantiser and the product as one call. For torch, and wherever a copy is needed, it is
    those two ops."""

    def check(self, arguments: dict[str, Any]) -> _Layer:
        x, weight, scale, _, input_scale, global_scale, amax_cap = arguments.values()
        _check_depths(x, weight)
        weights = quantized_operand(("weight", "weight_scale"), weight, scale, global_scale)
        if not weights.format.is_microscaled:
            return _Layer(
                x, weights, activation_granularity(weights.format, input_scale is not None)
            )
        check_elements("x", x, (torch.bfloat16,))
        if input_scale is not None or amax_cap is not None:
            raise ValueError("input_scale and amax_cap take effect only without microscales")
        return _Layer(x, weights, None)

    def lower(self, checked: _Layer, arguments: dict[str, Any], program: Program) -> None:
        x, weight, scale, bias, input_scale, global_scale, amax_cap = arguments.values()
        rows = x.as_rows()
        if rows is None or 0 in rows.shape:
            raise Evaluate
        if checked.granularity is not None:
            job = check_quantization(rows, _E4M3, checked.granularity, input_scale, amax_cap)
            rows, row_scale = scratch_for(program, job)
            lower_quantization(program, job, rows, row_scale)
            scale = scale.t()
        elif copies.K_LAST.is_met(rows):
            row_scale = rows.as_strided((0,), (1,))
        else:
            raise Evaluate
        product = check_product(
            rows, weight.t(), row_scale, scale, bias, None, x.dtype, global_b=global_scale
        )
        try:
            lower_product(program, product)
        except Replace:
            raise Evaluate from None

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Tensor:
        return self.dispatch(arguments)

    def dispatch(self, arguments: dict[str, Any]) -> Tensor:
        granularity = self.check(arguments).granularity
        x, weight, scale, bias, input_scale, global_scale, amax_cap = arguments.values()
        parts = (_rows(x), bias, weight, scale, global_scale, input_scale, amax_cap, granularity)
        wants_gradient = x.requires_grad or (bias is not None and bias.requires_grad)
        if wants_gradient and torch.is_grad_enabled():
            return _like(x, _Frozen.apply(*parts))
        return _like(x, _Frozen.forward(*parts))


_E4M3 = torch.float8_e4m3fn
LINEAR = _LinearOp(
    "linear",
    Input("x", WIDE_DTYPES, by_token=True),
    Input("weight", PACKED_DTYPES, copies.K_LAST),
    Input("weight_scale", ANY_SCALE_DTYPES, copies.SCALES),
    Input("bias", WIDE_DTYPES, optional=True),
    Input("input_scale", WIDE_DTYPES, copies.CONTIGUOUS_FP32, optional=True),
    Input("global_scale", WIDE_DTYPES, copies.CONTIGUOUS_FP32, optional=True),
    Option("amax_cap", "float?"),
)


def _check_depths(x: Array, weight: Array) -> None:
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != depth(weight):
        raise ValueError(
            f"x is {tuple(x.shape)} and weight {tuple(weight.shape)}; use (..., K) and (N, K)"
        )


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def _like(x: Tensor, rows: Tensor) -> Tensor:
    return rows if x.dim() == 2 else rows.view(*x.shape[:-1], rows.shape[1])


def _product(
    a: Tensor,
    b: Tensor,
    granularities: tuple[str, str],
    dtype: torch.dtype,
    bias: Tensor | None = None,
) -> Tensor:
    """a @ b.T + bias, through FP8."""
    (a, scale_a), (b, scale_b) = quantize(a, granularities[0]), quantize(b, granularities[1])
    return scaled_mm(a, b.t(), scale_a, scale_b.t(), bias, None, dtype)


class _Frozen(torch.autograd.Function):
    """Gradients pass straight through the rounding of `x`, and use the dequantised weights."""

    @staticmethod
    def forward(
        x: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        weight_scale: Tensor,
        global_scale: Tensor | None,
        input_scale: Tensor | None,
        amax_cap: float | None,
        granularity: str | None,
    ) -> Tensor:
        if granularity is None:
            scales = (x.new_empty(0), None), (weight_scale, global_scale)
            return microscaled_mm(x, weight.t(), *scales, bias, x.dtype)
        data, scale = quantize(x, granularity, scale=input_scale, amax_cap=amax_cap)
        return scaled_mm(data, weight.t(), scale, weight_scale.t(), bias, None, x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[2:5])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_bias = ctx.needs_input_grad[:2]
        *weights, global_scale = ctx.saved_tensors
        wide = dequantize(*weights, global_scale=global_scale) if for_x else None
        grad_x = None if wide is None else grad @ wide.to(grad.dtype)
        return grad_x, grad.sum(0) if for_bias else None, *[None] * 6


class _Trainable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: Tensor, recipe: str) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.recipe = recipe
        return _product(x, weight, RECIPES[recipe], x.dtype, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), recipe = ctx.saved_tensors, RECIPES[ctx.recipe]
        for_x, for_bias, for_weight = ctx.needs_input_grad[:3]
        both = (recipe.activations, recipe.activations)
        return (
            _product(grad, weight.t(), recipe, x.dtype) if for_x else None,
            grad.sum(0) if for_bias else None,
            _product(grad.t(), x.t(), both, weight.dtype) if for_weight else None,
            None,
        )
