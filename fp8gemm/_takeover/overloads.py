"""PyTorch's operators, each with a function that has its schema's arguments and defaults."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ScalingType

_RECIPES = {int(member.value): name for name, member in ScalingType.__members__.items()}


class Options(NamedTuple):
    grouped: bool
    recipes: tuple[str, str] | None  # None where the operator infers them.
    out_dtype: torch.dtype | None
    use_fast_accum: bool


# The fields of Tensors and of Options, or None for a form that fp8gemm does not have.
Call = tuple[tuple[Any, ...], tuple[Any, ...]] | None


def _scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast: bool = False,
    *,
    out: Tensor | None = None,
) -> Call:
    return (a, b, scale_a, scale_b, bias, scale_result, out, None), (False, None, out_dtype, fast)


def _scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast: bool = False,
) -> Call:
    return (a, b, scale_a, scale_b, bias, scale_result, None, offs), (True, None, out_dtype, fast)


def _scaled_mm_v2(*arguments: Any, out: Tensor | None = None) -> Call:
    return _spelt_out(False, out, arguments[:8], None, *arguments[8:])


def _scaled_grouped_mm_v2(*arguments: Any) -> Call:
    return _spelt_out(True, None, arguments[:8], *arguments[8:])


def _spelt_out(
    grouped: bool,
    out: Tensor | None,
    operands: tuple[Any, ...],
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    contraction_dim: Sequence[int] = (),
    fast: bool = False,
) -> Call:
    a, b, scale_a, recipe_a, swizzle_a, scale_b, recipe_b, swizzle_b = operands
    one_level = len(scale_a) == len(scale_b) == len(recipe_a) == len(recipe_b) == 1
    unswizzled = swizzle_a in ([], [0]) and swizzle_b in ([], [0])
    if not one_level or not unswizzled or contraction_dim not in ((), [], [1, 0]):
        return None
    recipes = (_RECIPES.get(recipe_a[0]), _RECIPES.get(recipe_b[0]))
    tensors = (a, b, scale_a[0], scale_b[0], bias, None, out, offs)
    return tensors, (grouped, recipes, out_dtype, fast)


OVERLOADS: dict[str, Callable[..., Call]] = {
    "_scaled_mm": _scaled_mm,
    "_scaled_mm.out": _scaled_mm,
    "_scaled_mm_v2": _scaled_mm_v2,
    "_scaled_mm_v2.out": _scaled_mm_v2,
    "_scaled_grouped_mm": _scaled_grouped_mm,
    "_scaled_grouped_mm_v2": _scaled_grouped_mm_v2,
}
