"""PyTorch's operators, each with a function that has its schema's arguments and defaults."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ScalingType

from ..._ops.matmul.scale_layouts import MICRO_RECIPES

_RECIPES = {int(member.value): name for name, member in ScalingType.__members__.items()}
# The recipes and swizzles of the microscaled forms, which are the same for both operands.
_MICROSCALED = (
    (["BlockWise1x32"], [1]),
    (["BlockWise1x16"], [1]),
    (["BlockWise1x16", "TensorWise"], [1, 0]),
    (["BlockWise1x16", "TensorWise"], [1]),
)


class TorchOptions(NamedTuple):
    grouped: bool
    recipes: tuple[str, str] | None  # None where the operator infers them.
    out_dtype: torch.dtype | None
    use_fast_accum: bool


class TorchTensors(NamedTuple):
    """All that one of PyTorch's products can be given, under fp8gemm's names."""

    input: Tensor
    mat2: Tensor
    scale_a: Tensor
    scale_b: Tensor
    bias: Tensor | None = None
    scale_result: Tensor | None = None
    out: Tensor | None = None
    offs: Tensor | None = None
    global_a: Tensor | None = None
    global_b: Tensor | None = None


Call = tuple[TorchTensors, TorchOptions] | None  # None for a form that fp8gemm does not have.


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
    tensors = TorchTensors(a, b, scale_a, scale_b, bias, scale_result, out)
    return tensors, TorchOptions(False, None, out_dtype, fast)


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
    tensors = TorchTensors(a, b, scale_a, scale_b, bias, scale_result, offs=offs)
    return tensors, TorchOptions(True, None, out_dtype, fast)


def _scaled_mm_v2(*arguments: Any, out: Tensor | None = None) -> Call:
    return _spelt_out(False, out, arguments[:8], None, *arguments[8:])


def _scaled_grouped_mm_v2(*arguments: Any, out: Tensor | None = None) -> Call:
    return _spelt_out(True, out, arguments[:8], *arguments[8:])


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
    names_a, names_b = [*map(_RECIPES.get, recipe_a)], [*map(_RECIPES.get, recipe_b)]
    levels = len(scale_a)
    if names_a and names_a[0] in MICRO_RECIPES:
        known = (names_a, swizzle_a) == (names_b, swizzle_b) in _MICROSCALED and not grouped
    else:
        unswizzled = swizzle_a in ([], [0]) and swizzle_b in ([], [0])
        known = levels == 1 and unswizzled
    if not known or not levels == len(scale_b) == len(names_a) == len(names_b):
        return None
    if contraction_dim not in ((), [], [1, 0]):
        return None
    global_scales = (scale_a[1], scale_b[1]) if levels == 2 else (None, None)
    tensors = TorchTensors(a, b, scale_a[0], scale_b[0], bias, None, out, offs, *global_scales)
    return tensors, TorchOptions(grouped, (str(names_a[0]), str(names_b[0])), out_dtype, fast)


# Not every version of torch has them all.
OVERLOADS: dict[str, Callable[..., Call]] = {
    "_scaled_mm": _scaled_mm,
    "_scaled_mm.out": _scaled_mm,
    "_scaled_mm_v2": _scaled_mm_v2,
    "_scaled_mm_v2.out": _scaled_mm_v2,
    "_scaled_grouped_mm": _scaled_grouped_mm,
    "_scaled_grouped_mm_v2": _scaled_grouped_mm_v2,
    "_scaled_grouped_mm_v2.out": _scaled_grouped_mm_v2,
}
