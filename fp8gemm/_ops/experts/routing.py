"""Sorts tokens by expert and back in PyTorch, with no synchronisation and no atomic sums."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """Each pair of token and expert has a row, and an expert's rows lie together. -1 is none."""

    places: Tensor  # (tokens, top-k): each pair's row.
    pairs: Tensor  # Each row's pair.
    experts: Tensor  # Each row's expert, and the last one's for rows that no product writes.
    ends: Tensor  # Of each expert's rows.

    @property
    def tokens(self) -> Tensor:
        """Each row's token."""
        return self.pairs // self.places.shape[1]

    @classmethod
    def of(cls, ids: Tensor, experts: int, alignment: int = 1) -> Routing:
        flat, count = ids.flatten().long(), ids.numel()
        keys = flat.where((flat >= 0) & (flat < experts), experts)
        # A sort takes a pass for each byte.
        keys, order = keys.to(torch.int16 if experts < 2**15 else torch.int32).sort(stable=True)
        keys = keys.long()
        bounds = torch.searchsorted(keys, torch.arange(experts + 1, device=ids.device))
        sizes = bounds[1:] - bounds[:-1]
        padded = (sizes + alignment - 1) // alignment * alignment
        ends = padded.cumsum(0)
        shifts = ends - padded - bounds[:-1]
        sorted_places = torch.arange(count, device=ids.device) + shifts[keys.clamp(max=experts - 1)]
        places = torch.empty_like(flat).scatter(0, order, sorted_places.where(keys < experts, -1))

        # At least two blocks, since a single one's scales would read as rowwise ones.
        most = (count + (alignment - 1) * (experts + 2)) // alignment * alignment
        rows = torch.arange(most, device=ids.device)
        owners = torch.searchsorted(ends, rows, right=True).clamp(max=experts - 1)
        ranks = rows - shifts[owners]
        pairs = order[ranks.clamp(max=count - 1)].where(ranks < bounds[owners + 1], -1)
        return cls(places.view(-1, ids.shape[-1]), pairs, owners, ends.int())


def _taken(x: Tensor, index: Tensor) -> Tensor:
    return x[index.clamp(min=0)].where(index[..., None] >= 0, 0)


def summed(rows: Tensor, places: Tensor) -> Tensor:
    """For each row of `places`, the sum of the rows that it names."""
    total = rows.new_zeros(len(places), rows.shape[1], dtype=torch.float32)
    for column in places.unbind(1):  # Inductor's kernel for `sum` is four times slower.
        total += _taken(rows, column)
    return total.to(rows.dtype)


class Take(torch.autograd.Function):
    """Rows by index, or zeros for -1. `takers` lists the rows that take each of x's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, takers: Tensor) -> Tensor:
        ctx.save_for_backward(takers)
        return _taken(x, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return summed(grad, ctx.saved_tensors[0]), None, None
