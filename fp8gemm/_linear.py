"""Linear layers as functions: quantise the activations, multiply, and give gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._api import scaled_mm
from ._arguments import FP8_DTYPES, WIDE_DTYPES, check_scale, check_tensor
from ._quantize import dequantize, quantize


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
) -> Tensor:
    """`torch.nn.functional.linear` for FP8 weights. `x` and `bias` have gradients.

    Args:
        x: (..., K) in bf16, fp16 or fp32, which is also the result's type. It is quantised to
            e4m3: in 1x128 blocks if the weights have blocks, and otherwise row by row.
        weight: (N, K), with `weight_scale` as `quantize` returns them.
        input_scale: One element: a fixed scale for all of `x`.
        amax_cap: Magnitudes in `x` above this do not count for its scales, and saturate.
    """
    check_tensor("weight", weight, FP8_DTYPES)
    check_tensor("weight_scale", weight_scale, WIDE_DTYPES)
    rows = _rows(x, weight)
    check_scale("weight_scale", weight_scale, *weight.shape)
    arguments = (rows, bias, weight, weight_scale, input_scale, amax_cap)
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
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != weight.shape[1]:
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
        input_scale: Tensor | None,
        amax_cap: float | None,
    ) -> Tensor:
        granularity = activation_granularity(weight_scale) if input_scale is None else "tensorwise"
        data, scale = quantize(x, granularity, scale=input_scale, amax_cap=amax_cap)
        return scaled_mm(data, weight.t(), scale, weight_scale.t(), bias, None, x.dtype)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[2:4])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_bias = ctx.needs_input_grad[:2]
        grad_x = grad @ dequantize(*ctx.saved_tensors).to(grad.dtype) if for_x else None
        return grad_x, grad.sum(0) if for_bias else None, None, None, None, None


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
