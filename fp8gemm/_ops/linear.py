"""Linear layers as functions: quantise the activations, multiply, and give gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._problem.formats import depth
from .._problem.operand import check_quantized, is_microscaled
from .._problem.product import FP8_DTYPES, WIDE_DTYPES, check_scale, check_tensor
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
    check_tensor("weight", weight)
    rows = _rows(x, weight)
    if is_microscaled(weight, weight_scale):
        check_tensor("x", rows, (torch.bfloat16,))
        check_quantized(("weight", "weight_scale"), weight, weight_scale, global_scale)
        if input_scale is not None or amax_cap is not None:
            raise ValueError("input_scale and amax_cap take effect only without microscales")
    else:
        check_tensor("weight", weight, FP8_DTYPES)
        check_tensor("weight_scale", weight_scale, WIDE_DTYPES)
        check_scale("weight_scale", weight_scale, *weight.shape)
        if global_scale is not None:
            raise ValueError("global_scale takes effect only with microscales")
    arguments = (rows, bias, weight, weight_scale, global_scale, input_scale, amax_cap)
    if torch.is_grad_enabled() and (
        rows.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _like(x, _Frozen.apply(*arguments))
    return _like(x, _Frozen.forward(*arguments))


def trainable_linear(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str) -> Tensor:
    """For high-precision weights. All three products run in FP8."""
    rows = _rows(x, weight)
    return _like(x, _Trainable.apply(rows, bias, weight, recipe))


def activation_granularity(weight_scale: Tensor) -> str:
    return "1x128" if weight_scale.dim() > 1 and weight_scale.shape[-1] > 1 else "rowwise"


def autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    enabled = kind != "meta" and torch.is_autocast_enabled(kind)
    return x.to(torch.get_autocast_dtype(kind)) if enabled else x


def _rows(x: Tensor, weight: Tensor) -> Tensor:
    check_tensor("x", x, WIDE_DTYPES)
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != depth(weight):
        raise ValueError(
            f"x is {tuple(x.shape)} and weight {tuple(weight.shape)}; use (..., K) and (N, K)"
        )
    return autocast(x.flatten(0, -2) if x.dim() > 1 else x[None])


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
    ) -> Tensor:
        if is_microscaled(weight, weight_scale):
            scales = (x.new_empty(0), None), (weight_scale, global_scale)
            return microscaled_mm(x, weight.t(), *scales, bias, x.dtype)
        granularity = activation_granularity(weight_scale) if input_scale is None else "tensorwise"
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
        return grad_x, grad.sum(0) if for_bias else None, None, None, None, None, None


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
