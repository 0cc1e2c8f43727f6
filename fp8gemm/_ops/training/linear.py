"""Products whose weights stay wide, so that they can be trained. All three run in FP8.

The forward pass saves its input in FP8, transposed, which is how the weights' gradient reads it.
The backward pass has block scales in every recipe, since those take one pass in either layout.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._core.problem import BLOCK
from ..._formats.elements import WIDE_DTYPES
from ..._support.checks import check_tensor
from ..._support.torch_internals import running_gradient
from ..dense.apart import as_rows, autocast, like, wants_gradient
from ..dense.check import check_depths
from ..dense.linear import RECIPES
from ..matmul.calls import scaled_grouped_mm, scaled_mm
from ..quantize.calls import quantize
from . import micro_batches as weight_cache
from .quantizers import Quantized, quantize_both_ways

Kept = tuple[Tensor | None, Tensor | None]  # Transposed weights, for the backward pass.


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
    result: Tensor = _Trainable.apply(x, weight, bias, ends, Use.of(weight, recipe, x))
    return result


class Use(NamedTuple):
    """What a forward pass has to know of one product."""

    recipe: str
    learns: bool
    passes_gradient: bool  # To its input.
    is_cached: bool

    @classmethod
    def of(cls, weight: Tensor, recipe: str, *inputs: Tensor | None) -> Use:
        is_cached = weight_cache.count_use(weight)
        return cls(recipe, wants_gradient(weight), wants_gradient(*inputs), is_cached)


class Products(NamedTuple):
    """The three of one weight: a matrix, or with `ends` one for each group of rows."""

    weight: Tensor
    ends: Tensor | None
    use: Use

    def forward(
        self, rows: Quantized, bias: Tensor | None, dtype: torch.dtype
    ) -> tuple[Tensor, Kept]:
        kept: Kept = (None, None)
        # Experts have few rows to a weight, so reading the weights twice would cost the most.
        if self.ends is not None and self.use.passes_gradient and not self.use.is_cached:
            weights, transposed = self._both_layouts()
            kept = transposed.data, transposed.scale
        else:
            weights = self._one_layout(transposed=False)
        if self.ends is not None:
            weights = Quantized(*(t.unflatten(0, (len(self.weight), -1)) for t in weights))
        return self._multiply(rows, Quantized(weights.data.mT, weights.scale.mT), dtype, bias), kept

    def input_gradient(
        self, rows: Quantized, kept: Kept, dtype: torch.dtype, onto: Tensor | None = None
    ) -> Tensor:
        data, scale = kept
        weights = (
            self._one_layout(transposed=True)
            if data is None or scale is None
            else Quantized(data, scale)
        ).t()
        if self.ends is not None:
            weights = Quantized(*(t.unflatten(0, (len(self.weight), -1)) for t in weights))
        return self._multiply(rows, weights, dtype, onto=onto)

    def weight_gradient(
        self, columns: Quantized, inputs: Quantized, leaf: Tensor | None
    ) -> Tensor | None:
        """None if the product could add it to the gradient that `leaf` has so far."""
        onto = running_gradient(leaf) if leaf is not None and self.ends is None else None
        result = self._multiply(columns, inputs.t(), self.weight.dtype, onto=onto)
        return result if onto is None else None

    def _multiply(
        self,
        a: Quantized,
        b: Quantized,
        dtype: torch.dtype,
        bias: Tensor | None = None,
        onto: Tensor | None = None,
    ) -> Tensor:
        operands = a.data, b.data, a.scale, b.scale
        if self.ends is not None:
            return scaled_grouped_mm(*operands, self.ends, bias, None, dtype)
        return scaled_mm(*operands, bias, None, dtype, out=onto, beta=float(onto is not None))

    def _both_layouts(self) -> tuple[Quantized, Quantized]:
        return quantize_both_ways(self.weight.flatten(0, -2), "weights")[:2]

    def _one_layout(self, transposed: bool) -> Quantized:
        weight, (recipe, _, _, is_cached) = self.weight, self.use
        if is_cached and recipe == "blockwise":
            return weight_cache.quantized(weight, "both", self._both_layouts)[transposed]

        def make() -> Quantized:
            matrix = weight.flatten(0, -2)
            if transposed:
                return Quantized(*quantize(matrix.t(), "128x128"))
            return Quantized(*quantize(matrix, RECIPES[recipe].weights))

        return weight_cache.quantized(weight, (recipe, transposed), make) if is_cached else make()


def quantize_input(
    x: Tensor, recipe: str, learns: bool, sources: Tensor | None = None, end: Tensor | None = None
) -> tuple[Quantized, Kept]:
    """For the forward pass, and if weights learn from it, for their gradient."""
    granularity = RECIPES[recipe].activations
    if granularity == "1x128" and (learns or sources is not None):
        rows, columns, _ = quantize_both_ways(x, "activation", False, sources, end)
        return rows, (columns.data, columns.scale) if learns else (None, None)
    # A whole row's scale is not known within a tile.
    kept: Kept = quantize(x.t(), "128x128") if learns else (None, None)
    return Quantized(*quantize(x, granularity)), kept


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
        weight, ends, data, scale, *kept = ctx.saved_tensors
        products, (for_x, for_weight, for_bias) = (
            Products(weight, ends, ctx.use),
            ctx.needs_input_grad[:3],
        )
        grad_x = grad_weight = None
        if for_weight and data is not None:
            rows, columns, sums = quantize_both_ways(grad, "gradient", for_bias)
            grad_weight = products.weight_gradient(columns, Quantized(data, scale), ctx.leaf)
        else:
            rows, sums = Quantized(*quantize(grad, "1x128")), grad
        if for_x:
            grad_x = products.input_gradient(rows, (kept[0], kept[1]), ctx.dtype)
        return grad_x, grad_weight, sums.sum(0) if for_bias else None, None, None
