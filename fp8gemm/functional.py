"""`torch.nn.functional`'s scaled products, with its signatures, enums and scale layouts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from ._ops.matmul import calls as products
from ._ops.matmul.scale_layouts import (
    MICRO_RECIPES,
    Level,
    dense_scale,
    grouped_scale,
    microscales,
    packed_along_k,
)

__all__ = ["ScalingType", "SwizzleType", "scaled_grouped_mm", "scaled_mm"]


def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | list[Tensor] | None,
    scale_recipe_a: ScalingType | list[ScalingType] | None,
    scale_b: Tensor | list[Tensor] | None,
    scale_recipe_b: ScalingType | list[ScalingType] | None,
    swizzle_a: SwizzleType | list[SwizzleType] | None = None,
    swizzle_b: SwizzleType | list[SwizzleType] | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
    *,
    packed_a: str = "k",
    packed_b: str = "k",
) -> Tensor:
    """`torch.nn.functional.scaled_mm`, for any pairing of these recipes and any strides.

    With R an operand's M or N, and L = ceil(K / 128):

        TensorWise         one element
        RowWise            (M, 1) for mat_a, (1, N) for mat_b
        BlockWise1x128     (R, L)
        BlockWise128x128   (L, ceil(R / 128)), where L may be padded to a multiple of 4

    Microscales, BlockWise1x32 and BlockWise1x16, are swizzled or else (R, ceil(K / block)), and a
    TensorWise level may follow. The other side may have only that level, or None for its scale and
    recipe. `packed_a="m"` and `packed_b="n"` say that a byte of FP4 holds two rows or two columns.
    """
    _check_operands(mat_a, mat_b, (2,), contraction_dim)
    mat_a = packed_along_k("a", mat_a, packed_a)
    mat_b = packed_along_k("b", mat_b.t(), packed_b).t()
    levels_a = _levels("a", scale_a, scale_recipe_a, swizzle_a)
    levels_b = _levels("b", scale_b, scale_recipe_b, swizzle_b)
    if micro := [level.recipe for level in (*levels_b, *levels_a) if level.recipe in MICRO_RECIPES]:
        scales_a = microscales("a", levels_a, mat_a, micro[0])
        scales_b = microscales("b", levels_b, mat_b.t(), micro[0])
        return products.microscaled_mm(mat_a, mat_b, scales_a, scales_b, bias, output_dtype)
    dense_a = dense_scale("a", *_only("a", levels_a), mat_a)
    dense_b = dense_scale("b", *_only("b", levels_b), mat_b)
    return products.scaled_mm(
        mat_a, mat_b, dense_a, dense_b, bias, None, output_dtype, use_fast_accum
    )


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
        grouped_scale("a", *_only("a", _levels("a", scale_a, scale_recipe_a, swizzle_a)), mat_a),
        grouped_scale("b", *_only("b", _levels("b", scale_b, scale_recipe_b, swizzle_b)), mat_b),
    )
    return products.scaled_grouped_mm(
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


def _levels(side: str, scales: Any, recipes: Any, swizzles: Any) -> list[Level]:
    scales, recipes, swizzles = (
        [] if given is None else given if isinstance(given, list) else [given]
        for given in (scales, recipes, swizzles)
    )
    if len(scales) != len(recipes) or len(swizzles) > max(len(scales), 1):
        raise ValueError(
            f"scale_{side} has {len(scales)} entries, scale_recipe_{side} {len(recipes)} and "
            f"swizzle_{side} {len(swizzles)}; give a recipe and at most a swizzle for each scale"
        )
    names = [*map(_name, swizzles), *["NO_SWIZZLE"] * len(scales)]
    levels = [Level(scales[i], _name(recipes[i]), names[i]) for i in range(len(scales))]
    for level in levels:
        takes = ("NO_SWIZZLE", "SWIZZLE_32_4_4")[: 2 if level.recipe in MICRO_RECIPES else 1]
        if level.swizzle not in takes:
            raise ValueError(
                f"swizzle_{side} is {level.swizzle}; {level.recipe} takes {' or '.join(takes)}"
            )
    return levels


def _name(member: Any) -> str:
    """Dynamo can trace a comparison of these enums' names, but not of the enums."""
    return member.name if isinstance(member, ScalingType | SwizzleType) else repr(member)


def _only(side: str, levels: list[Level]) -> tuple[Tensor, str]:
    """An operand's one scale, and the name of its recipe."""
    if len(levels) != 1:
        raise ValueError(
            f"scale_{side} has {len(levels)} entries; without microscales it takes one"
        )
    return levels[0].scale, levels[0].recipe
