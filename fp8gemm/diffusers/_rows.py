"""Stands in for a file's quantised weights while diffusers renames, cuts and joins them."""

from __future__ import annotations

import bisect
import itertools
from typing import Any

import torch
from torch import Tensor

from .._checkpoints.diffusion import Matrix, Published
from .._formats.joining import Mismatch, as_one_layer, rows_of
from .._support.torch_internals import disabled_torch_function, tree_leaves, tree_map_only

_aten = torch.ops.aten
_COPIES = (_aten.cat.default, _aten.stack.default, _aten.clone.default, _aten._to_copy.default)


class Numbering:
    """Gives a number to each row of each of a file's matrices."""

    def __init__(self, published: Published) -> None:
        self._published, self._keys, self._starts = published, list[str](), [0]

    def stand_in(self, key: str, dtype: torch.dtype) -> Tensor:
        shape = self._published.shape_of(key)
        if len(shape) != 2:
            return self._published.matrix(key).weights.values().view(shape).to(dtype)
        self._keys.append(key)
        self._starts.append(self._starts[-1] + shape[0])
        return Rows(self, torch.arange(*self._starts[-2:], device="cpu"), shape[1], dtype)

    def parts(self, numbers: Tensor) -> list[Matrix]:
        """One for each run of rows that come from the same matrix."""
        parts = []
        for place, run in itertools.groupby(numbers.flatten().tolist(), self._place_of):
            whole = self._published.matrix(self._keys[place])
            index = torch.tensor(list(run), device="cpu") - self._starts[place]
            parts.append(whole._replace(weights=rows_of(whole.weights, index)))
        return parts

    def _place_of(self, number: int) -> int:
        return bisect.bisect_right(self._starts, number) - 1


class Rows(Tensor):
    """Operators that move whole rows move only their numbers. Any other gets their values."""

    __torch_function__ = disabled_torch_function
    numbering: Numbering
    numbers: Tensor

    def __new__(cls, numbering: Numbering, numbers: Tensor, k: int, dtype: torch.dtype) -> Rows:
        self: Rows = cls._make_wrapper_subclass(
            cls, (*numbers.shape, k), dtype=dtype, device=numbers.device
        )
        self.numbering, self.numbers = numbering, numbers.contiguous()
        return self

    def __init__(self, *_: Any) -> None:
        pass

    def as_matrix(self) -> Matrix | None:
        """None if no one layer could hold its parts."""
        parts = self.numbering.parts(self.numbers)
        scales = [part.input_scale for part in parts if part.input_scale is not None]
        if self.dim() != 2 or len({part.recipe for part in parts}) != 1:
            return None
        try:
            weights = as_one_layer([part.weights for part in parts])
        except Mismatch:
            return None
        return Matrix(weights, parts[0].recipe, torch.stack(scales).amax(0) if scales else None)

    def dequantize(self) -> Tensor:
        parts = self.numbering.parts(self.numbers)
        return torch.cat([part.weights.values_as(self.dtype) for part in parts]).view(self.shape)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        tensors = [each for each in tree_leaves(args) if isinstance(each, Tensor)]
        first: Any = tensors[0]
        are_alike = all(isinstance(t, Rows) and t.shape[-1] == first.shape[-1] for t in tensors)
        if are_alike and (operator.is_view or operator in _COPIES) and "device" not in kwargs:
            k, dtype = first.shape[-1], kwargs.get("dtype") or first.dtype
            width = k if operator.is_view else 1  # A view costs no memory, and may name the width.
            proxies = tree_map_only(
                Rows, lambda rows: rows.numbers[..., None].expand(*rows.shape[:-1], width), args
            )
            try:
                moved = operator(*proxies, **{n: v for n, v in kwargs.items() if n != "dtype"})
            except RuntimeError:  # It is no view of whole rows.
                moved = torch.empty(0)
            if all(_has_whole_rows(each, width) for each in tree_leaves(moved)):
                return tree_map_only(
                    Tensor, lambda t: Rows(first.numbering, t[..., 0], k, dtype), moved
                )
        args, kwargs = tree_map_only(Rows, Rows.dequantize, (args, kwargs))
        return operator(*args, **kwargs)


def _has_whole_rows(numbers: Tensor, width: int) -> bool:
    fits = numbers.dim() > 1 and numbers.shape[-1] == width and numbers.dtype == torch.int64
    return fits and numbers.numel() > 0 and (width == 1 or numbers.stride(-1) == 0)
