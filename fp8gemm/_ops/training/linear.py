"""Products whose weights stay wide, so that they can be trained. All three run in FP8.

The forward pass saves its input in FP8, transposed, which is how the weights' gradient reads it.
The backward pass has block scales in every recipe, since those take one pass in either layout.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.runtime.gradients import refuse_second_order, wants_gradient
from ..._formats.elements import WIDE_DTYPES
from ..._formats.granularities import BLOCK, Format
from ..._formats.quantized import Quantized
from ..._formats.recipe import Recipe, token_rule
from ..._support.checks import check_tensor
from ..._support.torch_internals import running_gradient
from ..dense.check import check_depths
from ..matmul.calls import multiply
from ..quantize.calls import quantize, quantize_tokens
from ..tokens import as_rows, autocast, like
from . import micro_batches
from .quantizers import quantize_both_ways, quantized

Kept = tuple[Tensor | None, Tensor | None]  # Data and scale, in the form that autograd saves.
BLOCKWISE = Recipe("blockwise")
_Layouts = TypeVar("_Layouts")
SQUARES = Format.named("128x128")


def trainable_linear(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe) -> Tensor:
    check_tensor("x", x, WIDE_DTYPES)
    check_depths(x, weight)
    return like(x, _apply(as_rows(autocast(x)), weight, bias, None, recipe))


def trainable_groups(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """For (experts, N, K) weights, always with block scales. `ends` are multiples of 128, and rows
    that fill a group up are zero."""
    channels = weights.shape[1]
    if channels % BLOCK == 0:
        return _apply(rows, weights, None, ends, BLOCKWISE)
    # No block of scales may hold rows of two experts.
    padded = pad(weights, (0, 0, 0, -channels % BLOCK))
    return _apply(rows, padded, None, ends, BLOCKWISE)[:, :channels]


def _apply(
    x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None, recipe: Recipe
) -> Tensor:
    result: Tensor = _Trainable.apply(x, weight, bias, ends, Use.of(weight, recipe, x))
    return result


class Use(NamedTuple):
    """What a forward pass has to know of one product."""

    recipe: Recipe
    learns: bool
    passes_gradient: bool  # To its input.

    @classmethod
    def of(cls, weight: Tensor, recipe: Recipe, *inputs: Tensor | None) -> Use:
        return cls(recipe, wants_gradient(weight), wants_gradient(*inputs))


class Products(NamedTuple):
    """The three of one weight: a matrix, or with `ends` one for each group of rows."""

    weight: Tensor
    ends: Tensor | None
    use: Use

    def forward(
        self, rows: Quantized, bias: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Kept]:
        """Also returns the transposed weights, if the backward pass should not make them."""
        kept: Kept = (None, None)
        # Experts have few rows to a weight, so reading the weights twice would cost the most.
        if self.ends is not None and self.use.passes_gradient:
            weights, transposed = self._both_layouts()
            kept = transposed.data, transposed.scale
        else:
            weights = self._one_layout(transposed=False)
        if self.ends is not None:
            weights = weights.map(lambda part: part.unflatten(0, (len(self.weight), -1)))
        fast = self.use.recipe.accumulation == "fast"
        return multiply(rows, weights, bias, dtype, fast=fast, ends=self.ends), kept

    def input_gradient(
        self, rows: Quantized, kept: Kept, dtype: torch.dtype, onto: Tensor | None = None
    ) -> Tensor:
        weights = (
            self._one_layout(transposed=True) if kept[0] is None else Quantized(*kept, SQUARES)
        )
        if self.ends is not None:
            count = len(self.weight)
            weights = weights.map(lambda part: part.unflatten(1, (count, -1)).transpose(0, 1))
        return multiply(rows, weights, None, dtype, ends=self.ends, onto=onto)

    def weight_gradient(
        self, columns: Quantized, inputs: Quantized, leaf: Tensor | None
    ) -> Tensor | None:
        """None if the product could add it to the gradient that `leaf` has so far."""
        may_add = leaf is not None and self.ends is None and micro_batches.covers(leaf)
        onto = running_gradient(leaf) if may_add and leaf is not None else None
        result = multiply(columns, inputs, None, self.weight.dtype, ends=self.ends, onto=onto)
        return result if onto is None else None

    def _both_layouts(self) -> tuple[Quantized, Quantized]:
        return self._kept(
            "both", lambda: quantize_both_ways(self.weight.flatten(0, -2), "weights")[:2]
        )

    def _one_layout(self, transposed: bool) -> Quantized:
        matrix, granularity = self.weight.flatten(0, -2), self.use.recipe.format.granularity
        if granularity == "128x128" and micro_batches.covers(self.weight):
            return self._both_layouts()[transposed]
        if transposed:
            return self._kept("transposed", lambda: quantized(matrix.t(), "128x128"))
        return self._kept(granularity, lambda: quantized(matrix, granularity))

    def _kept(self, layout: str, make: Callable[[], _Layouts]) -> _Layouts:
        if micro_batches.covers(self.weight):
            return micro_batches.kept(self.weight, layout, make)
        return make()


def quantize_input(
    x: Tensor,
    recipe: Recipe,
    learns: bool,
    sources: Tensor | None = None,
    end: Tensor | None = None,
) -> tuple[Quantized, Kept]:
    """For the forward pass, and if weights learn from it, for their gradient."""
    rule = token_rule(recipe.format)
    if rule.granularity == "1x128" and (learns or sources is not None):
        rows, columns, _ = quantize_both_ways(x, "activation", False, sources, end)
        return rows, (columns.data, columns.scale) if learns else (None, None)
    # A whole row's scale is not known within a tile.
    kept: Kept = quantize(x.t(), "128x128") if learns else (None, None)
    return quantize_tokens(x, rule), kept


def leaf_of(weight: Tensor) -> Tensor | None:
    """A parameter itself. What autograd saves of it may be a copy."""
    is_plain = not torch.compiler.is_compiling() and type(weight) is torch.nn.Parameter
    return weight if is_plain else None


class _Trainable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, ends: Tensor | None, use: Use
    ) -> Tensor:
        rows, columns = quantize_input(x, use.recipe, use.learns)
        result, kept = Products(weight, ends, use).forward(rows, bias, x.dtype)
        ctx.use, ctx.dtype, ctx.leaf = use, x.dtype, leaf_of(weight)
        ctx.save_for_backward(weight, ends, *columns, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("a layer with training=True")
        weight, ends, data, scale, *kept = ctx.saved_tensors
        products, (for_x, for_weight, for_bias) = (
            Products(weight, ends, ctx.use),
            ctx.needs_input_grad[:3],
        )
        grad_x = grad_weight = None
        if for_weight and data is not None:
            rows, columns, sums = quantize_both_ways(grad, "gradient", for_bias)
            grad_weight = products.weight_gradient(
                columns, Quantized(data, scale, SQUARES), ctx.leaf
            )
        else:
            rows, sums = quantized(grad, "1x128"), grad
        if for_x:
            grad_x = products.input_gradient(rows, (kept[0], kept[1]), ctx.dtype)
        return grad_x, grad_weight, sums.sum(0) if for_bias else None, None, None
