"""Tensors without their values, and what the hardware can reach directly."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

ALIGNMENT = 16  # TMA needs addresses and pitches that are multiples of this many bytes.

# A tensor or a Layout. Checks use only what both have, so they also serve fake tensors.
Array = Any


def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


class Layout:
    """Where a tensor will lie in any call of one kind. It has those of a tensor's methods that
    need no values.

    `word` stands for the address in a kernel's arguments: it names one of the call's addresses and
    an offset from it. `skew` is what that address has beyond a multiple of 32.
    """

    __slots__ = ("dtype", "shape", "skew", "strides", "word")

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: torch.dtype,
        word: int,
        skew: int = 0,
    ) -> None:
        self.shape, self.strides, self.dtype = shape, strides, dtype
        self.word, self.skew = word, skew

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def mT(self) -> Layout:
        (*leading, rows, columns), (*outer, down, across) = self.shape, self.strides
        return self.as_strided((*leading, columns, rows), (*outer, across, down))

    def t(self) -> Layout:
        return self.mT if len(self.shape) == 2 else self

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def stride(self) -> tuple[int, ...]:
        return self.strides

    def data_ptr(self) -> int:
        """As aligned as the real one."""
        return self.word + self.skew

    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, contiguous_strides(self.shape), strict=True)
        return 0 in self.shape or all(size == 1 or own == dense for size, own, dense in steps)

    def as_strided(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
        return Layout(shape, strides, self.dtype, self.word, self.skew)

    def unsqueeze(self, axis: int) -> Layout:
        shape, strides = self.shape, self.strides
        if axis == 0:
            return Layout((1, *shape), (0, *strides), self.dtype, self.word, self.skew)
        axis %= len(shape) + 1
        return self.as_strided(
            (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:])
        )

    def squeeze(self, axis: int) -> Layout:
        assert axis == 0 and self.shape[0] == 1
        return self.as_strided(self.shape[1:], self.strides[1:])

    def unflatten(self, axis: int, sizes: tuple[int, int]) -> Layout:
        shape, strides = list(self.shape), list(self.strides)
        shape[axis : axis + 1] = sizes
        strides.insert(axis, strides[axis] * sizes[1])
        return self.as_strided(tuple(shape), tuple(strides))

    def narrow(self, axis: int, start: int, length: int) -> Layout:
        shape = list(self.shape)
        shape[axis] = length
        word = self.word + start * self.strides[axis] * self.itemsize
        return Layout(tuple(shape), self.strides, self.dtype, word, self.skew)

    def as_rows(self) -> Layout | None:
        """With all leading axes as one, if a view can do that."""
        outer = [axis for axis in zip(self.shape[:-1], self.strides, strict=False) if axis[0] != 1]
        rows, step = 1, outer[-1][1] if outer else 0
        for size, stride in reversed(outer):
            if stride != rows * step:
                return None
            rows *= size
        return self.as_strided((rows, self.shape[-1]), (step, self.strides[-1]))


class Result(NamedTuple):
    """A tensor that a call creates."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_padded: bool = False  # Whether its last row has the padding of all the others.

    @classmethod
    def contiguous(cls, shape: tuple[int, ...], dtype: torch.dtype) -> Result:
        return cls(shape, contiguous_strides(shape), dtype)

    @classmethod
    def aligned(cls, shape: tuple[int, ...], dtype: torch.dtype) -> Result:
        padded = (*shape[:-1], round_up(shape[-1], ALIGNMENT))
        return cls(shape, contiguous_strides(padded), dtype, True)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        """With the padding."""
        if not self.is_padded:
            return self.shape
        return (*self.shape[:-1], round_up(self.shape[-1], ALIGNMENT))

    def like(self, tensor: torch.Tensor) -> torch.Tensor:
        """An uninitialised one on that tensor's device."""
        whole = tensor.new_empty_strided(self.whole_shape, self.strides, dtype=self.dtype)
        return whole[..., : self.shape[-1]] if self.is_padded else whole


def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(
            strides[-1] * (size if type(size) is int and size else torch.sym_max(size, 1))
        )
    return tuple(strides[::-1]) if shape else ()


def pitch(matrices: Array) -> int:
    shape = matrices.shape
    found: int = matrices.stride()[-2] if shape[-2] > 1 else round_up(shape[-1], ALIGNMENT)
    return found


def batch_stride(matrices: Array) -> int:
    """Zero if there is one matrix, whose stride means nothing."""
    shape = matrices.shape
    return matrices.stride()[0] if len(shape) == 3 and shape[0] != 1 else 0


def is_row_major(matrices: Array) -> bool:
    columns = matrices.shape[-1]
    return bool((columns == 1 or matrices.stride()[-1] == 1) and pitch(matrices) >= columns)


def is_aligned(matrices: Array) -> bool:
    steps = (pitch(matrices) | batch_stride(matrices)) * matrices.dtype.itemsize
    return not (steps | matrices.data_ptr()) % ALIGNMENT and is_row_major(matrices)


def extent(tensor: Array) -> int:
    """The bytes from the first element to the end of the last."""
    if tensor.numel() == 0:
        return 0
    last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.itemsize)


def overlaps_itself(tensor: Array) -> bool:
    """Whether some stride fails to step over all that the smaller ones span."""
    span = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < span:
            return bool(tensor.numel() != 0)
        span += (size - 1) * stride
    return False
