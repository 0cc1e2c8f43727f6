"""Sorts tokens by expert and back, with gradients, no synchronisation and no atomic sums."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..tokens import as_rows
from .sorting import SORT, SUM, taken


class Routing(NamedTuple):
    """Each pair of token and expert has a row, and an expert's rows lie together. -1 is none."""

    places: Tensor  # (tokens, top-k): each pair's row.
    pairs: Tensor  # Each row's pair.
    ends: Tensor  # Of each expert's rows.

    @classmethod
    def of(cls, ids: Tensor, experts: int, alignment: int = 1) -> Routing:
        return cls(*SORT((as_rows(ids),), (experts, alignment)))

    @property
    def tokens(self) -> Tensor:
        """Each row's token."""
        return self.pairs.long() // self.places.shape[1]

    @property
    def ends_of_all(self) -> Tensor:
        """With the rows that have no expert given to the last, for kernels that must write all."""
        return pad(self.ends[:-1], (0, 1), value=len(self.pairs))

    @property
    def experts(self) -> Tensor:
        """Each row's expert, by those ends."""
        rows = torch.arange(len(self.pairs), device=self.ends.device, dtype=self.ends.dtype)
        return torch.searchsorted(self.ends_of_all, rows, right=True)


def summed(rows: Tensor, places: Tensor) -> Tensor:
    """For each row of `places`, the sum of the rows that it names."""
    if places.shape[1] == 1:
        return taken(rows, places[:, 0])
    result: Tensor = SUM((rows, places), ())
    return result


class Take(torch.autograd.Function):
    """Rows by index, or zeros for -1. `takers` lists the rows that take each of x's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, takers: Tensor) -> Tensor:
        ctx.save_for_backward(takers)
        return taken(x, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return summed(grad, ctx.saved_tensors[0]), None, None
