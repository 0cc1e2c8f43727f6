"""Checks grouped calls, and brings them into the form of a batched one."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from .config import parse_integer
from .problem import BLOCK, MAX_DIMENSION
from .product import Check, Product, Tensors, check_kinds, check_out, check_product, check_tensor

MAX_GROUPS = 4096  # Each block lists the groups in its shared memory.
_GROUPINGS = {(2, 3): "m", (3, 2): "n", (2, 2): "k", (3, 3): "none"}  # By the operands' ranks.


def check_grouped(tensors: Tensors, out_dtype: torch.dtype | None) -> Product:
    check_kinds(tensors)
    ranks = (tensors.input.dim(), tensors.mat2.dim())
    if ranks not in _GROUPINGS:
        raise ValueError(f"input and mat2 have {ranks[0]} and {ranks[1]} axes; each takes 2 or 3")
    if ranks == (3, 3) and tensors.groups is not None:
        raise ValueError("offs has no axis to divide when input and mat2 both have 3; pass None")
    return _check(tensors, out_dtype, _GROUPINGS[ranks], "offs")


@functools.lru_cache(maxsize=1024)
def check_masked(expected_m: int | None) -> Check:
    """The same function for the same hint, since plans are found by it."""
    hint = 0 if expected_m is None else parse_integer("expected_m", expected_m, 1, MAX_DIMENSION)

    def check(tensors: Tensors, out_dtype: torch.dtype | None) -> Product:
        check_kinds(tensors)
        for name, operand in (("input", tensors.input), ("mat2", tensors.mat2)):
            if operand.dim() != 3:
                raise ValueError(f"{name} has shape {tuple(operand.shape)}; it must have 3 axes")
        return _check(tensors, out_dtype, "masked", "counts")._replace(expected_rows=hint)

    return check


def _check(tensors: Tensors, out_dtype: torch.dtype | None, grouping: str, name: str) -> Product:
    a, b = tensors.input, tensors.mat2
    groups = a.shape[0] if grouping == "none" else _count_groups(name, tensors)
    for operand_name, operand in (("input", a), ("mat2", b)):
        if operand.dim() == 3 and operand.shape[0] != groups:
            raise ValueError(
                f"{operand_name} has {operand.shape[0]} groups, and {groups} are needed"
            )
    if grouping == "k" and a.shape[1] % 16:
        raise ValueError(f"input has K = {a.shape[1]}; groups along K need a multiple of 16")

    batched = tensors._replace(
        scale_a=_batched_scale("scale_a", tensors.scale_a, a, groups, grouping),
        scale_b=_batched_scale("scale_b", tensors.scale_b, b, groups, grouping),
    )
    if out_dtype is None and tensors.out is None:
        out_dtype = torch.bfloat16
    product = check_product(batched, out_dtype, batched=True, groups=groups)
    if grouping in ("m", "n"):
        # Groups start anywhere, so they would cut blocks of rows apart.
        scale_name, scale = (
            ("scale_a", product.scale_a) if grouping == "m" else ("scale_b", product.scale_b)
        )
        if scale.block_rows == BLOCK:
            raise ValueError(f"{scale_name} has 128x128 blocks; a grouped axis takes 1x128 blocks")
        product = product._replace(out_shape=product.out_shape[1:])
    return check_out(tensors, product._replace(grouping=grouping))


def _count_groups(name: str, tensors: Tensors) -> int:
    groups = tensors.groups
    check_tensor(name, groups, (torch.int32,), beside=tensors.input)
    assert groups is not None
    if groups.dim() != 1 or not 1 <= groups.shape[0] <= MAX_GROUPS:
        raise ValueError(f"{name} has shape {tuple(groups.shape)}; use 1 to {MAX_GROUPS} numbers")
    return groups.shape[0]


def _batched_scale(name: str, scale: Tensor, operand: Tensor, groups: int, grouping: str) -> Tensor:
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
