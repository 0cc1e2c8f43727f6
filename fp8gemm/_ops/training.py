"""Products whose weights stay wide, so that they can be trained. All three run in FP8.

The forward pass saves its input in FP8, transposed, which is how the weights' gradient reads it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._problem.checks import check_tensor
from .._problem.dense import check_depths
from .._problem.formats import WIDE_DTYPES
from .._problem.problem import BLOCK
from . import weight_cache
from .both_ways import Quantized, quantize_both_ways
from .dense import as_rows, autocast, like, wants_gradient
from .linear import RECIPES
from .products import scaled_grouped_mm, scaled_mm
from .quantizers import quantize


def trainable_linear(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str) -> Tensor:
    check_tensor("x", x, WIDE_DTYPES)
    check_depths(x, weight)
    return like(x, _apply(as_rows(autocast(x)), weight, bias, None, recipe))


def trainable_groups(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """For (experts, N, K) weights, always with block scales. `ends` are multiples of 128, and rows
    that fill a group up are zero."""
    channels = weights.shape[1]
    if channels % BLOCK == 0:
        return _apply(rows, weights, None, ends, "blockwise")
    # No block of scales may hold rows of two experts.
    padded = pad(weights, (0, 0, 0, -channels % BLOCK))
    return _apply(rows, padded, None, ends, "blockwise")[:, :channels]


def _apply(
    x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None, recipe: str
) -> Tensor:
    options = (recipe, wants_gradient(weight), weight_cache.count_use(weight))
    result: Tensor = _Trainable.apply(x, weight, bias, ends, *options)
    return result


def _quantize_weights(weight: Tensor, recipe: str, transposed: bool, is_kept: bool) -> Quantized:
    """As a product's second operand: (K, N) for the forward pass, or else (N, K)."""
    matrix = weight.flatten(0, -2)
    data, scale = weight_cache.quantized(
        weight,
        (recipe, transposed),
        lambda: quantize(matrix.t() if transposed else matrix, RECIPES[recipe].weights),
        is_kept,
    )
    if weight.dim() == 2:
        return Quantized(data.t(), scale.t())
    by_expert = (len(weight), -1)
    if transposed:
        return Quantized(data.t().unflatten(0, by_expert), scale.t().unflatten(0, by_expert))
    return Quantized(data.unflatten(0, by_expert).mT, scale.unflatten(0, by_expert).mT)


def _multiply(
    a: Quantized, b: Quantized, ends: Tensor | None, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    if ends is None:
        return scaled_mm(a.data, b.data, a.scale, b.scale, bias, None, dtype)
    return scaled_grouped_mm(a.data, b.data, a.scale, b.scale, ends, out_dtype=dtype)


class _Trainable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ends: Tensor | None,
        recipe: str,
        learns: bool,
        is_kept: bool,
    ) -> Tensor:
        ctx.recipe, ctx.is_kept, ctx.dtype = recipe, is_kept, x.dtype
        if learns:
            rows, columns, _ = quantize_both_ways(x, RECIPES[recipe].activations)
            ctx.save_for_backward(weight, ends, *columns)
        else:
            rows = Quantized(*quantize(x, RECIPES[recipe].activations))
            ctx.save_for_backward(weight, ends)
        weights = _quantize_weights(weight, recipe, False, is_kept)
        return _multiply(rows, weights, ends, x.dtype, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, ends, *saved), granularity = ctx.saved_tensors, RECIPES[ctx.recipe].activations
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad_x = grad_weight = None
        if for_weight and saved:
            rows, columns, grad_bias = quantize_both_ways(grad, granularity, for_bias)
            grad_weight = _multiply(
                columns, Quantized(saved[0].t(), saved[1].t()), ends, weight.dtype
            )
        else:
            rows = Quantized(*quantize(grad, granularity))
            grad_bias = grad.sum(0) if for_bias else None
        if for_x:
            weights = _quantize_weights(weight, ctx.recipe, True, ctx.is_kept)
            grad_x = _multiply(rows, weights, ends, ctx.dtype)
        return grad_x, grad_weight, grad_bias, None, None, None, None
