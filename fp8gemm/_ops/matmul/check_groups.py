"""Checks grouped calls, and brings them into the form of a batched one."""

from __future__ import annotations

from typing import Any

import torch

from ..._core.problem import MAX_DIMENSION
from ..._formats.elements import FP8_DTYPES
from ..._formats.granularities import BLOCK
from ..._formats.inference import is_microscaled
from ..._support.checks import check_elements, check_rank
from ..._support.layout import Array
from ..._support.words import parse_integer
from .check import Product, check_product

MAX_GROUPS = 4096  # Each block lists the groups in its shared memory.
_GROUPINGS = {(2, 3): "m", (3, 2): "n", (2, 2): "k", (3, 3): "none"}  # By the operands' ranks.


def check_grouped(input: Array, mat2: Array, offs: Array | None = None, **rest: Any) -> Product:
    ranks = (input.dim(), mat2.dim())
    if ranks not in _GROUPINGS:
        raise ValueError(f"input and mat2 have {ranks[0]} and {ranks[1]} axes; each takes 2 or 3")
    if ranks == (3, 3) and offs is not None:
        raise ValueError("offs has no axis to divide when input and mat2 both have 3; pass None")
    return _check(_GROUPINGS[ranks], "offs", offs, input, mat2, **rest)


def check_masked(
    input: Array, mat2: Array, counts: Array, expected_m: int | None = None, **rest: Any
) -> Product:
    hint = 0 if expected_m is None else parse_integer("expected_m", expected_m, 1, MAX_DIMENSION)
    check_rank("input", input, (3,), "a batch of matrices, with 3 axes")
    check_rank("mat2", mat2, (3,), "a batch of matrices, with 3 axes")
    return _check("masked", "counts", counts, input, mat2, **rest)._replace(expected_rows=hint)


def _check(
    grouping: str,
    name: str,
    groups: Array | None,
    a: Array,
    b: Array,
    scale_a: Array,
    scale_b: Array,
    out_dtype: torch.dtype | None = None,
    **rest: Any,
) -> Product:
    count = a.shape[0] if grouping == "none" else _count_groups(name, groups)
    for operand_name, operand in (("input", a), ("mat2", b)):
        if operand.dim() == 3 and operand.shape[0] != count:
            raise ValueError(
                f"{operand_name} has {operand.shape[0]} groups, and {count} are needed"
            )
    if grouping == "k" and a.shape[1] % 16:
        raise ValueError(f"input has K = {a.shape[1]}; groups along K need a multiple of 16")
    if not is_microscaled(b, scale_b):
        check_elements("input", a, FP8_DTYPES)
        scale_a = _batched_scale("scale_a", scale_a, a, count, grouping)
        scale_b = _batched_scale("scale_b", scale_b, b, count, grouping)
    elif grouping != "m":
        raise TypeError("a microscaled mat2 takes only an input whose rows the groups divide")
    if out_dtype is None and rest.get("out") is None:
        out_dtype = torch.bfloat16
    product = check_product(a, b, scale_a, scale_b, out_dtype=out_dtype, **rest, batches=count)
    if grouping in ("m", "n"):
        # Groups start anywhere, so they would cut blocks of rows apart.
        scale_name, operand = ("scale_a", product.a) if grouping == "m" else ("scale_b", product.b)
        if operand.format.block_rows == BLOCK:
            raise ValueError(f"{scale_name} has 128x128 blocks; a grouped axis takes 1x128 blocks")
        product = product._replace(out_shape=product.out_shape[1:])
    return product._replace(grouping=grouping, groups=groups)


def _count_groups(name: str, groups: Array | None) -> int:
    if groups is None:
        raise TypeError(f"{name} is a NoneType; it must be a tensor")
    if groups.dim() != 1 or not 1 <= groups.shape[0] <= MAX_GROUPS:
        raise ValueError(f"{name} has shape {tuple(groups.shape)}; use 1 to {MAX_GROUPS} numbers")
    count: int = groups.shape[0]
    return count


def _batched_scale(name: str, scale: Array, operand: Array, groups: int, grouping: str) -> Array:
    """torch's rowwise scales lack the operand's K axis. One that has it follows the dense rules."""
    if scale.dim() != operand.dim() - 1 or (scale.dim() == 1 and scale.shape[0] == 1):
        return scale
    k_axis = -1 if name == "scale_a" else -2
    if grouping == "k":
        rows = operand.shape[0 if name == "scale_a" else 1]
        if scale.shape[0] != groups * rows:
            raise ValueError(f"{name} has {scale.shape[0]} elements; use {groups} x {rows}")
        scale = scale.unflatten(0, (groups, rows))
    return scale.unsqueeze(k_axis)
