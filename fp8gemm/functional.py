"""`torch.nn.functional`'s scaled products, with its signatures, enums and scale layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from . import _api
from ._scale_layouts import dense_scale, grouped_scale

__all__ = ["ScalingType", "SwizzleType", "scaled_grouped_mm", "scaled_mm"]


def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | list[Tensor],
    scale_recipe_a: ScalingType | list[ScalingType],
    scale_b: Tensor | list[Tensor],
    scale_recipe_b: ScalingType | list[ScalingType],
    swizzle_a: SwizzleType | list[SwizzleType] | None = None,
    swizzle_b: SwizzleType | list[SwizzleType] | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_mm`, for any pairing of these recipes and any strides.

    With R an operand's M or N, and L = ceil(K / 128):

        TensorWise         one element
        RowWise            (M, 1) for mat_a, (1, N) for mat_b
        BlockWise1x128     (R, L)
        BlockWise128x128   (L, ceil(R / 128)), where L may be padded to a multiple of 4
    """
    _check_operands(mat_a, mat_b, (2,), contraction_dim)
    dense_a = dense_scale("a", *_described("a", scale_a, scale_recipe_a, swizzle_a), mat_a)
    dense_b = dense_scale("b", *_described("b", scale_b, scale_recipe_b, swizzle_b), mat_b)
    return _api.scaled_mm(mat_a, mat_b, dense_a, dense_b, bias, None, output_dtype, use_fast_accum)


def scaled_grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | list[Tensor],
    scale_recipe_a: ScalingType | list[ScalingType],
    scale_b: Tensor | list[Tensor],
    scale_recipe_b: ScalingType | list[ScalingType],
    swizzle_a: SwizzleType | list[SwizzleType] | None = None,
    swizzle_b: SwizzleType | list[SwizzleType] | None = None,
    bias: Tensor | None = None,
    offs: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_grouped_mm`, in the four forms of `fp8gemm.scaled_grouped_mm`.

    RowWise scales are the same as there. The other recipes have `scaled_mm`'s layouts, with a
    leading group axis where their operand has one.
    """
    _check_operands(mat_a, mat_b, (2, 3), contraction_dim)
    scales = (
        grouped_scale("a", *_described("a", scale_a, scale_recipe_a, swizzle_a), mat_a),
        grouped_scale("b", *_described("b", scale_b, scale_recipe_b, swizzle_b), mat_b),
    )
    return _api.scaled_grouped_mm(
        mat_a, mat_b, *scales, offs, bias, None, output_dtype, use_fast_accum
    )


def _check_operands(a: Tensor, b: Tensor, ranks: tuple[int, ...], axes: Sequence[int]) -> None:
    for name, operand in (("mat_a", a), ("mat_b", b)):
        if not isinstance(operand, Tensor) or operand.dim() not in ranks:
            raise ValueError(f"{name} must be a tensor with {' or '.join(map(str, ranks))} axes")
    if axes and (
        len(axes) != 2 or axes[0] not in (-1, a.dim() - 1) or axes[1] not in (-2, b.dim() - 2)
    ):
        raise ValueError(f"contraction_dim is {axes}; only mat_a's columns with mat_b's rows")


def _only(name: str, value: Any) -> Any:
    if not isinstance(value, list):
        return value
    if len(value) != 1:
        raise ValueError(f"{name} has {len(value)} entries; two-level scales are not supported")
    return value[0]


def _name(name: str, members: Any) -> object:
    """Dynamo can trace a comparison of these enums' names, but not of the enums."""
    member = _only(name, members)
    return member.name if isinstance(member, ScalingType | SwizzleType) else member


def _described(side: str, scales: Any, recipes: Any, swizzles: Any) -> tuple[Tensor, object]:
    """An operand's one scale, and the name of its recipe."""
    swizzled = swizzles is not None and (not isinstance(swizzles, list) or len(swizzles) != 0)
    if swizzled and _name(f"swizzle_{side}", swizzles) != "NO_SWIZZLE":
        raise ValueError(f"swizzle_{side} is {swizzles}; these recipes take NO_SWIZZLE")
    return _only(f"scale_{side}", scales), _name(f"scale_recipe_{side}", recipes)
