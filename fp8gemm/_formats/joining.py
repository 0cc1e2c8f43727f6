"""A quantised matrix as checkpoints hold it, and the ways to cut and join such matrices without
changing a value."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.problem import BLOCK, ceil_div
from .elements import BLOCKS, depth, swizzle_scales, unswizzle_scales
from .quantized import Operand


class Mismatch(ValueError):
    """Matrices that belong together cannot be joined."""


class Matrix(NamedTuple):
    data: Tensor  # (N, K), or half as wide in FP4.
    scale: Tensor  # A matrix: FP32 for all, for rows or for blocks; or microscales, not swizzled.
    global_scale: Tensor | None = None  # (1, 1) or (N, 1).

    @classmethod
    def of(cls, weights: Operand) -> Matrix:
        """From a batch of one."""
        data, scale, form, factor = weights
        assert scale is not None
        if not form.is_microscaled:
            return cls(data[0], scale[0])
        columns = ceil_div(depth(data), form.block_depth)
        scale = unswizzle_scales(scale[0], data.shape[1], columns)
        return cls(data[0], scale, None if factor is None else factor.reshape(-1, 1))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), depth(self.data)

    @property
    def is_microscaled(self) -> bool:
        return self.scale.dtype in BLOCKS

    def rows(self, index: Tensor) -> Matrix:
        """Scales are repeated, unless whole blocks of rows are taken."""
        scale, starts = self.scale, index[::BLOCK]
        if 1 != len(scale) != len(self.data):
            in_blocks = (starts[:, None] + torch.arange(BLOCK, device="cpu")).flatten()[
                : len(index)
            ]
            whole = torch.equal(in_blocks, index) and not (starts % BLOCK).any()
            scale = _take(scale, (starts if whole else index) // BLOCK)
        elif len(scale) != 1:
            scale = _take(scale, index)
        factor = self.global_scale
        factor = factor if factor is None or len(factor) == 1 else _take(factor, index)
        if factor is not None and (factor == factor[0]).all():
            factor = factor[:1]
        return Matrix(_take(self.data, index), scale, factor)

    def for_kernels(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Data, scale and global scale, as `quantize` returns them."""
        scale = swizzle_scales(self.scale) if self.is_microscaled else self.scale
        return self.data, scale, self.global_scale


def one_below_another(parts: Sequence[Matrix]) -> Matrix:
    """Scales are repeated where blocks would not line up."""
    if len(parts) == 1:
        return parts[0]
    _check_alike(parts)
    in_blocks = all(
        len(scale) == ceil_div(len(data), BLOCK) and scale.shape[1] > 1 for data, scale, _ in parts
    )
    lined_up = in_blocks and all(len(part.data) % BLOCK == 0 for part in parts[:-1])
    scales = [part.scale if lined_up else _by_row(part.scale, len(part.data)) for part in parts]
    factors = [_by_row(p.global_scale, len(p.data)) for p in parts if p.global_scale is not None]
    data = torch.cat([part.data for part in parts])
    return Matrix(data, torch.cat(scales), torch.cat(factors) if factors else None)


def stacked(parts: Sequence[Matrix]) -> tuple[Tensor, Tensor, Tensor | None]:
    """As `moe` takes them."""
    _check_alike(parts)
    if len({(p.data.shape, p.scale.shape) for p in parts}) != 1:
        raise Mismatch("its experts differ in size or in the size of their scales")
    data, scales, factors = zip(*(part.for_kernels() for part in parts), strict=True)
    if factors[0] is None:
        return torch.stack(data), torch.stack(scales), None
    return torch.stack(data), torch.stack(scales), torch.stack(torch.broadcast_tensors(*factors))


def _check_alike(parts: Sequence[Matrix]) -> None:
    forms = {
        (data.dtype, data.shape[1], scale.dtype, scale.shape[1], factor is None)
        for data, scale, factor in parts
    }
    if len(forms) != 1:
        raise Mismatch("its parts are quantised in different ways")


def _by_row(scale: Tensor, rows: int) -> Tensor:
    if len(scale) == rows:
        return scale
    return scale.repeat_interleave(rows if len(scale) == 1 else BLOCK, dim=0)[:rows]


def _take(tensor: Tensor, index: Tensor) -> Tensor:
    bits = tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor
    return bits[index.to(tensor.device)].view(tensor.dtype)
