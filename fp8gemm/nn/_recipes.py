"""Quantises a layer's weights by recipe."""

from __future__ import annotations

import torch
from torch import Tensor

from .._ops.dense.linear import RECIPES
from .._ops.quantize.calls import quantize
from .._support.words import parse_word

_NVFP4_RANGE = 6 * 448  # Of a value times its block's scale.


def parse_recipe(recipe: str, training: bool = False) -> str:
    recipe = parse_word("recipe", recipe, (*RECIPES, "mxfp8", "mxfp4", "nvfp4"))
    if training and recipe not in RECIPES:
        raise ValueError(f"recipe is {recipe!r}; training takes {', '.join(RECIPES)}")
    return recipe


def quantize_weights(matrix: Tensor, recipe: str) -> tuple[Tensor, Tensor, Tensor | None]:
    """Data, scale and global scale."""
    factor = None
    if recipe == "nvfp4":
        factor = matrix.detach().abs().amax().float().clamp(min=1e-12).reshape(1) / _NVFP4_RANGE
    # Rounding a scale down would clip a block's largest values, which only FP4 gains from.
    data, scale = quantize(
        matrix,
        RECIPES[recipe].weights if recipe in RECIPES else recipe,
        global_scale=factor,
        scale_rounding="rceil" if recipe == "mxfp8" else None,
    )
    return data.contiguous(), scale.contiguous(), factor


def quantize_stack(stack: Tensor, recipe: str) -> tuple[Tensor, Tensor, Tensor | None]:
    """The same, expert by expert."""
    data, scales, factors = zip(*(quantize_weights(m, recipe) for m in stack), strict=True)
    return torch.stack(data), torch.stack(scales), torch.cat(factors) if recipe == "nvfp4" else None
