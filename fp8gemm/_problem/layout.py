"""What the hardware can reach directly, and copies of what it cannot."""

from __future__ import annotations

import torch
from torch import Tensor

from .problem import round_up

ALIGNMENT = 16  # TMA needs addresses and pitches that are multiples of this many bytes.


def strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides, with zero for axes of size 1, whose strides mean nothing."""
    return tuple(0 if n == 1 else s for n, s in zip(tensor.shape, tensor.stride(), strict=True))


def pitch(matrices: Tensor) -> int:
    rows, columns = matrices.shape[-2:]
    return matrices.stride(-2) if rows > 1 else round_up(columns, ALIGNMENT)


def is_row_major(matrices: Tensor) -> bool:
    columns = matrices.shape[-1]
    return (columns == 1 or matrices.stride(-1) == 1) and pitch(matrices) >= columns


def is_aligned(matrices: Tensor) -> bool:
    steps = (pitch(matrices), *strides(matrices)[:-2])
    offsets = (matrices.data_ptr(), *(step * matrices.itemsize for step in steps))
    return is_row_major(matrices) and all(offset % ALIGNMENT == 0 for offset in offsets)


def padded_like(matrices: Tensor) -> Tensor:
    """An uninitialised, aligned tensor of the same shape."""
    *leading, columns = matrices.shape
    return matrices.new_empty((*leading, round_up(columns, ALIGNMENT)))[..., :columns]


def aligned_copy(matrices: Tensor) -> Tensor:
    """Through bytes where there is a choice, since not every torch can copy FP4."""
    plain = matrices.view(torch.uint8) if matrices.itemsize == 1 else matrices
    return padded_like(plain).copy_(plain).view(matrices.dtype)


def extent(tensor: Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.numel() == 0:
        return 0
    last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether some stride fails to step over all that the smaller ones span."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return tensor.numel() != 0
        span += (size - 1) * stride
    return False


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()
