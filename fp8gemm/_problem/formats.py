"""The formats as tensors: their types, packed FP4, and the swizzled layout of microscales."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .layout import Array
from .problem import FP8_TYPES, OUTPUT_BYTES, ceil_div, round_up

FP4 = torch.float4_e2m1fn_x2
DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m1": FP4,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FP8_DTYPES = tuple(DTYPES[name] for name in FP8_TYPES)
PACKED_DTYPES = (*FP8_DTYPES, FP4)
OUTPUT_DTYPES = tuple(DTYPES[name] for name in OUTPUT_BYTES)
WIDE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
BLOCKS = {torch.float8_e8m0fnu: 32, torch.float8_e4m3fn: 16}  # By the type of their scale.
ANY_SCALE_DTYPES = (*WIDE_DTYPES, *BLOCKS)
SCALE_DTYPES = {block: dtype for dtype, block in BLOCKS.items()}
ATOM_ROWS, ATOM_COLUMNS = 128, 4

_BITS_OF_ONE = {32: 127, 16: 0x38}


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


def unit_scales(operand: Tensor, block: int) -> Tensor:
    """Swizzled scales that leave a (rows, K) operand as it is."""
    size = swizzled_size(operand.shape[0], ceil_div(depth(operand), block))
    ones = torch.full((size,), _BITS_OF_ONE[block], dtype=torch.uint8, device=operand.device)
    return ones.view(SCALE_DTYPES[block])


def depth(operand: Array) -> int:
    """The number of values along the last axis."""
    width: int = operand.shape[-1]
    return 2 * width if operand.dtype == FP4 else width


def unpack(data: Tensor) -> Tensor:
    """FP4's codes, a byte each. The even one of two neighbours is in the low half."""
    pairs = data.view(torch.uint8)
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)


def pack(codes: Tensor) -> Tensor:
    return (codes[..., 0::2] | codes[..., 1::2] << 4).view(FP4)


def values_of(data: Tensor) -> Tensor:
    """Any operand in FP32, without its scales."""
    if data.dtype != FP4:
        return data.float()
    values = torch.tensor([*FP4_MAGNITUDES, *(-v for v in FP4_MAGNITUDES)], device=data.device)
    return values.float()[unpack(data).int()]


def _atoms(rows: int, columns: int) -> tuple[int, int]:
    return ceil_div(rows, ATOM_ROWS), ceil_div(columns, ATOM_COLUMNS)


def _check_bytes(scale: object) -> None:
    if not isinstance(scale, Tensor) or scale.dtype not in (*BLOCKS, torch.uint8):
        found = f"has dtype {scale.dtype}" if isinstance(scale, Tensor) else "is no tensor"
        raise TypeError(f"scale {found}; use {' or '.join(map(str, (*BLOCKS, torch.uint8)))}")
