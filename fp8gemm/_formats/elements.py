"""The formats as tensors: their types, packed FP4 and FP6, and swizzled microscales."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._core.problem import FP6_TYPES, FP8_TYPES, OUTPUT_BYTES, ceil_div, round_up
from .._support.layout import Array

FP4 = torch.float4_e2m1fn_x2
DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m1": FP4,
    # torch has no types for FP6. Its tensors are bytes, and these only name it to the quantiser.
    "e2m3": torch.uint6,  # type: ignore[attr-defined]
    "e3m2": torch.int6,  # type: ignore[attr-defined]
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FP8_DTYPES = tuple(DTYPES[name] for name in FP8_TYPES)
FP6_DTYPES = tuple(DTYPES[name] for name in FP6_TYPES)
PACKED_DTYPES = (*FP8_DTYPES, FP4)
OUTPUT_DTYPES = tuple(DTYPES[name] for name in OUTPUT_BYTES)
WIDE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

BLOCKS = {torch.float8_e8m0fnu: 32, torch.float8_e4m3fn: 16}  # By the type of their scale.
ANY_SCALE_DTYPES = (*WIDE_DTYPES, *BLOCKS)
SCALE_DTYPES = {block: dtype for dtype, block in BLOCKS.items()}
ATOM_ROWS, ATOM_COLUMNS = 128, 4

_BITS_OF_ONE = {32: 127, 16: 0x38}


def _magnitudes(exponent_bits: int, mantissa_bits: int) -> tuple[float, ...]:
    steps, bias = 2**mantissa_bits, 2 ** (exponent_bits - 1) - 1
    codes = (divmod(code, steps) for code in range(steps << exponent_bits))
    return tuple((min(e, 1) + m / steps) * 2.0 ** (max(e, 1) - bias) for e, m in codes)


# Of the formats under a byte, by their codes. The negative values follow.
MAGNITUDES = {DTYPES[f"e{e}m{m}"]: _magnitudes(e, m) for e, m in ((2, 1), (2, 3), (3, 2))}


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
    """The number of values along the last axis. Plain bytes are FP6."""
    width: int = operand.shape[-1]
    return 2 * width if operand.dtype == FP4 else width * 4 // 3 if is_fp6(operand) else width


def is_fp6(operand: Array) -> bool:
    return bool(operand.dtype == torch.uint8)


def unpack(data: Tensor) -> Tensor:
    """The codes of FP4 or FP6, a byte each. Earlier values lie in lower bits."""
    raw = data.view(torch.uint8)
    if data.dtype == FP4:
        return torch.stack((raw & 15, raw >> 4), dim=-1).flatten(-2)
    low, middle, high = (raw[..., i::3] for i in range(3))
    codes = (low, low >> 6 | middle << 2, middle >> 4 | high << 4, high >> 2)
    return torch.stack(codes, dim=-1).flatten(-2) & 63


def pack(codes: Tensor, dtype: torch.dtype = FP4) -> Tensor:
    if dtype == FP4:
        return (codes[..., 0::2] | codes[..., 1::2] << 4).view(FP4)
    a, b, c, d = (codes[..., i::4] for i in range(4))
    raw = torch.stack((a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2), dim=-1)
    return raw.flatten(-2)


def values_of(data: Tensor, element: str) -> Tensor:
    """Any operand in FP32, without its scales."""
    if (magnitudes := MAGNITUDES.get(DTYPES[element])) is None:
        return data.float()
    values = torch.tensor([*magnitudes, *(-v for v in magnitudes)], device=data.device)
    return values.float()[unpack(data).int()]


def _atoms(rows: int, columns: int) -> tuple[int, int]:
    return ceil_div(rows, ATOM_ROWS), ceil_div(columns, ATOM_COLUMNS)


def _check_bytes(scale: object) -> None:
    if not isinstance(scale, Tensor) or scale.dtype not in (*BLOCKS, torch.uint8):
        found = f"has dtype {scale.dtype}" if isinstance(scale, Tensor) else "is no tensor"
        raise TypeError(f"scale {found}; use {' or '.join(map(str, (*BLOCKS, torch.uint8)))}")
