"""The 32x4x4 layout in which tensor cores read microscales."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._support.layout import Array, ceil_div, round_up
from .elements import MICROSCALE_DTYPES

ATOM_ROWS, ATOM_COLUMNS = 128, 4


def swizzle_scales(scale: Tensor) -> Tensor:
    """Takes a matrix of one-byte scales to the flat 32x4x4 layout, padded with zeros."""
    _check_bytes(scale)
    if scale.dim() != 2:
        raise ValueError(f"scale has shape {tuple(scale.shape)}; it must be a matrix")
    rows, columns = scale.shape
    padded = pad(scale.view(torch.uint8), (0, -columns % ATOM_COLUMNS, 0, -rows % ATOM_ROWS))
    down, across = _atoms(rows, columns)
    atoms = padded.reshape(down, 4, 32, across, ATOM_COLUMNS)
    return atoms.permute(0, 3, 2, 1, 4).flatten().view(scale.dtype)


def unswizzle_scales(scale: Tensor, rows: int, columns: int) -> Tensor:
    """The inverse of `swizzle_scales`, for a matrix that had that many rows and columns."""
    _check_bytes(scale)
    check_swizzled("scale", scale, rows, columns)
    down, across = _atoms(rows, columns)
    atoms = scale.view(torch.uint8).reshape(down, across, 32, 4, ATOM_COLUMNS)
    padded = atoms.permute(0, 3, 2, 1, 4).reshape(down * ATOM_ROWS, across * ATOM_COLUMNS)
    return padded[:rows, :columns].contiguous().view(scale.dtype)


def swizzled_size(rows: int, columns: int) -> int:
    return round_up(rows, ATOM_ROWS) * round_up(columns, ATOM_COLUMNS)


def check_swizzled(name: str, scale: Array, rows: int, columns: int) -> None:
    if min(rows, columns) < 0 or scale.numel() != swizzled_size(rows, columns):
        raise ValueError(
            f"{name} has {scale.numel()} elements; swizzled, {rows} x {columns} scales take "
            f"{swizzled_size(rows, columns)}"
        )
    if scale.dim() > 1 and not scale.is_contiguous():
        raise ValueError(
            f"{name} is swizzled, so it must be flat or contiguous; do not transpose it"
        )


def _atoms(rows: int, columns: int) -> tuple[int, int]:
    return ceil_div(rows, ATOM_ROWS), ceil_div(columns, ATOM_COLUMNS)


def _check_bytes(scale: object) -> None:
    if not isinstance(scale, Tensor) or scale.dtype not in (*MICROSCALE_DTYPES, torch.uint8):
        found = f"has dtype {scale.dtype}" if isinstance(scale, Tensor) else "is no tensor"
        raise TypeError(
            f"scale {found}; use {' or '.join(map(str, (*MICROSCALE_DTYPES, torch.uint8)))}"
        )
