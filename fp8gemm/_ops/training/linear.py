"""Products whose weights stay wide, so that they can be trained. All three run in FP8.

The forward pass saves its input in FP8, transposed, which is how the weights' gradient reads it.
Gradients have block scales in every recipe, since those take one pass in either layout.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.runtime.gradients import refuse_second_order, wants_gradient
from ..._formats.elements import WIDE_DTYPES
from ..._formats.gathered import Gathered
from ..._formats.granularities import BLOCK, Format
from ..._formats.quantized import Quantized
from ..._formats.recipe import Recipe, token_rule
from ..._support.checks import check_tensor
from ..._support.torch_internals import running_gradient
from ..dense.check import check_depths
from ..matmul.calls import multiply
from ..quantize.calls import quantize, quantize_tokens
from ..sharing import shared
from ..tokens import as_rows, autocast, like
from . import backward, micro_batches
from .parallel import on_shards
from .quantizers import quantize_both_ways, quantize_gradient, quantized

Columns = tuple[Tensor | None, Tensor | None]  # Data and scale, in the form that autograd saves.
BLOCKWISE = Recipe("blockwise")
_Layouts = TypeVar("_Layouts")
SQUARES = Format.named("128x128")
# With a call just like the forward pass's, the compiler would keep that one's codes of every layer.
_NO_CAP = 1e38


def trainable_linear(x: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe) -> Tensor:
    check_tensor("x", x, WIDE_DTYPES)
    check_depths(x, weight)
    if hasattr(weight, "placements") or hasattr(x, "placements"):
        return on_shards(functools.partial(trainable_linear, recipe=recipe), x, weight, bias)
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


class Kept(NamedTuple):
    """What a forward pass leaves for the input's gradient."""

    data: Tensor | None = None  # The transposed weights, if the backward pass should not make them.
    scale: Tensor | None = None
    channel_weights: Tensor | None = None


class Products(NamedTuple):
    """The three of one weight: a matrix, or with `ends` one for each group of rows."""

    weight: Tensor
    ends: Tensor | None
    use: Use

    def forward(
        self, rows: Quantized, bias: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Kept]:
        # Experts have few rows to a weight, so reading the weights twice would cost the most.
        if self.ends is not None and self.use.passes_gradient and not self._is_gathered:
            weights, transposed = self._both_layouts()
            kept = Kept(transposed.data, transposed.scale)
        else:
            weights = self._codes()
            kept = Kept(None, None, backward.channel_weights(weights))
        if self.ends is not None:
            weights = weights.map(lambda part: part.unflatten(0, (len(self.weight), -1)))
        fast = self.use.recipe.accumulation == "fast"
        return multiply(rows, weights, bias, dtype, fast=fast, ends=self.ends), kept

    def input_gradient(
        self, rows: Quantized, kept: Kept, dtype: torch.dtype, onto: Tensor | None = None
    ) -> Tensor:
        """`rows` have been multiplied by the channels' weights."""
        weights = self._transposed() if kept.data is None else Quantized(*kept[:2], SQUARES)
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

    @property
    def _is_gathered(self) -> bool:
        return isinstance(self.weight, Gathered) and self.weight.format == self.use.recipe.format

    def _both_layouts(self) -> tuple[Quantized, Quantized]:
        return self._kept(
            "both", lambda: quantize_both_ways(self.weight.flatten(0, -2), "weights")[:2]
        )

    def _codes(self, amax_cap: float | None = None) -> Quantized:
        granularity = self.use.recipe.format.granularity
        if self._is_gathered:
            return self.weight.quantized  # type: ignore[attr-defined, no-any-return]
        if granularity == "128x128" and micro_batches.covers(self.weight):
            return self._both_layouts()[0]
        return self._kept(
            granularity, lambda: quantized(self.weight.flatten(0, -2), granularity, amax_cap)
        )

    def _transposed(self) -> Quantized:
        """The forward pass's codes. Square blocks come out the same in either layout."""
        if self._is_gathered or not self.use.recipe.format.has_blocks:
            layout = f"{self.use.recipe.weights}, transposed"
            return self._kept(layout, lambda: backward.transposed(self._codes(_NO_CAP)))
        if micro_batches.covers(self.weight):
            return self._both_layouts()[1]
        return quantized(self.weight.flatten(0, -2).t(), "128x128")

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
) -> tuple[Quantized, Columns]:
    """For the forward pass, and if weights learn from it, for their gradient."""
    rule = token_rule(recipe.format)
    if rule.granularity == "1x128" and (learns or sources is not None):
        rows, columns, _ = quantize_both_ways(x, "activation", False, sources, end)
        return rows, (columns.data, columns.scale) if learns else (None, None)
    # A whole row's scale is not known within a tile.
    kept: Columns = quantize(x.t(), "128x128") if learns else (None, None)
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
        rule = use.recipe.weights, use.learns
        rows, columns = shared(x, rule, lambda: quantize_input(x, use.recipe, use.learns))
        result, kept = Products(weight, ends, use).forward(rows, bias, x.dtype)
        ctx.use, ctx.dtype, ctx.leaf = use, x.dtype, leaf_of(weight)
        ctx.save_for_backward(weight, ends, *columns, *kept)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("a layer with training=True")
        weight, ends, data, scale, *rest = ctx.saved_tensors
        products, kept = Products(weight, ends, ctx.use), Kept(*rest)
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad_x = grad_weight = None
        if for_weight and data is not None:
            rows, columns, sums = quantize_both_ways(
                grad, "gradient", for_bias, weights=kept.channel_weights
            )
            inputs = Quantized(data, scale, SQUARES)
            grad_weight = products.weight_gradient(columns, inputs, ctx.leaf)
        else:
            rows, sums = quantize_gradient(grad, kept.channel_weights), grad
        if for_x:
            grad_x = products.input_gradient(rows, kept, ctx.dtype)
        return grad_x, grad_weight, sums.sum(0) if for_bias else None, None, None
