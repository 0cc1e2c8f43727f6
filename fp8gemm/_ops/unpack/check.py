"""Checks the calls that unpack a stack of matrices. With `ends`, those of empty groups may be left
unwritten."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..._formats.elements import DTYPES
from ..._formats.granularities import BY_NAME, Format
from ..._formats.quantized import Quantized
from ..._formats.swizzle import swizzled_size
from ..._support.checks import check_elements, check_rank
from ..._support.layout import Array, Result, ceil_div
from ..._support.words import parse_word


class Transposition(NamedTuple):
    codes: Array
    ends: Array | None = None

    @property
    def results(self) -> tuple[Result]:
        count, rows, columns = self.codes.shape
        return (Result.aligned((count, columns, rows), self.codes.dtype),)

    def checked(self) -> Transposition:
        _check_stack(self.codes, self.ends)
        return self


class Decoding(NamedTuple):
    codes: Array
    scale: Array
    global_scale: Array | None
    ends: Array | None
    granularity: str
    element: str

    @property
    def weights(self) -> Quantized:
        form = Format.named(self.granularity, self.element)
        return Quantized(self.codes, self.scale, form, self.global_scale)

    @property
    def results(self) -> tuple[Result]:
        return (Result.contiguous(self.weights.shape, torch.bfloat16),)

    def checked(self) -> Decoding:
        _check_stack(self.codes, self.ends)
        kind = BY_NAME[parse_word("granularity", self.granularity, tuple(BY_NAME))]
        form = Format.named(self.granularity, parse_word("element", self.element, kind.elements))
        check_elements("codes", self.codes, (torch.uint8 if form.fp6 else DTYPES[form.element],))
        count, rows, k = self.weights.shape
        down, across = ceil_div(rows, form.block_rows or rows), ceil_div(k, form.block_depth or k)
        if not form.is_microscaled:
            _check_sizes("scale", self.scale, (count, 1), (down, 1), (across, 1))
            return self
        check_elements("scale", self.scale, (kind.scale_dtype,))
        _check_sizes("scale", self.scale, (count, 1), (swizzled_size(down, across),))
        if self.global_scale is not None:
            _check_sizes("global_scale", self.global_scale, (count, 1), (rows, 1), (1,))
        return self


def _check_stack(codes: Array, ends: Array | None) -> None:
    check_rank("codes", codes, (3,), "a stack of matrices")
    if ends is not None:
        _check_sizes("ends", ends, (codes.shape[0],))


def _check_sizes(name: str, array: Array, *allowed: tuple[int, ...]) -> None:
    pairs = zip(array.shape, allowed, strict=False)
    if array.dim() != len(allowed) or not all(size in own for size, own in pairs):
        wanted = tuple(own[0] for own in allowed)
        raise ValueError(f"{name} has shape {tuple(array.shape)}; use {wanted}")
