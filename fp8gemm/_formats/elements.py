"""The types of single values, and how those of under a byte are packed."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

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
OPERAND_BITS = {"e4m3": 8, "e5m2": 8, "e2m3": 6, "e3m2": 6, "e2m1": 4, "bf16": 16}
OUTPUT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "e4m3": 1, "e5m2": 1}
FP8_TYPES, FP6_TYPES = ("e4m3", "e5m2"), ("e2m3", "e3m2")

FP8_DTYPES = tuple(DTYPES[name] for name in FP8_TYPES)
PACKED_DTYPES = (*FP8_DTYPES, FP4)
OUTPUT_DTYPES = tuple(DTYPES[name] for name in OUTPUT_BYTES)
WIDE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
MICROSCALE_DTYPES = (torch.float8_e8m0fnu, torch.float8_e4m3fn)
ANY_SCALE_DTYPES = (*WIDE_DTYPES, *MICROSCALE_DTYPES)


def _magnitudes(exponent_bits: int, mantissa_bits: int) -> tuple[float, ...]:
    steps, bias = 2**mantissa_bits, 2 ** (exponent_bits - 1) - 1
    codes = (divmod(code, steps) for code in range(steps << exponent_bits))
    return tuple((min(e, 1) + m / steps) * 2.0 ** (max(e, 1) - bias) for e, m in codes)


# Of the formats under a byte, by their codes. The negative values follow.
MAGNITUDES = {DTYPES[f"e{e}m{m}"]: _magnitudes(e, m) for e, m in ((2, 1), (2, 3), (3, 2))}


def depth(operand: Array) -> int:
    """The number of values along the last axis. Plain bytes are FP6."""
    width: int = operand.shape[-1]
    return 2 * width if operand.dtype == FP4 else width * 4 // 3 if holds_fp6(operand) else width


def holds_fp6(operand: Array) -> bool:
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


def spacing_of(data: Tensor, element: str) -> Tensor:
    """How far each value lies from the next larger one, for a type named as "e4m3" is."""
    exponent_bits, mantissa_bits = int(element[1]), int(element[3])
    exponents = (
        values_of(data, element).abs().log2().floor().clamp(min=2 - 2 ** (exponent_bits - 1))
    )
    return (exponents - mantissa_bits).exp2()


def largest_value(dtype: torch.dtype) -> float:
    return MAGNITUDES[dtype][-1] if dtype in MAGNITUDES else torch.finfo(dtype).max


def saturating_cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A value halfway between two codes takes the even one. Under a byte there is no NaN, which
    is left to the scale."""
    if dtype in WIDE_DTYPES:
        return values.to(dtype)
    if dtype in FP8_DTYPES:
        return values.clamp(-largest_value(dtype), largest_value(dtype)).to(dtype)
    known = MAGNITUDES[dtype]
    values = values.nan_to_num(known[-1])
    magnitudes, codes = values.abs(), len(known) * values.signbit().to(torch.uint8)
    for code, neighbours in enumerate(itertools.pairwise(known)):
        middle = sum(neighbours) / 2
        codes += magnitudes >= middle if code % 2 else magnitudes > middle
    return pack(codes, dtype)


def as_bytes(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Moves, copies or joins tensors of a type that torch can do little with."""
    if tensors[0].itemsize != 1:
        return function(*tensors)
    return function(*(tensor.view(torch.uint8) for tensor in tensors)).view(tensors[0].dtype)
