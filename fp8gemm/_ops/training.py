"""A linear layer whose weights stay wide, so that they can be trained."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._problem.checks import check_tensor
from .._problem.dense import check_depths
from .._problem.formats import WIDE_DTYPES
from .dense import as_rows, autocast, like
from .linear import RECIPES
from .products import scaled_mm
from .quantizers import quantize


def trainable_linear(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: str) -> Tensor:
    """All three products run in FP8."""
    check_tensor("x", x, WIDE_DTYPES)
    check_depths(x, weight)
    return like(x, _Trainable.apply(as_rows(autocast(x)), bias, weight, recipe))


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
