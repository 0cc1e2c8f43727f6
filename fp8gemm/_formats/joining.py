"""Cuts and joins quantised matrices without changing a value."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._support.layout import ceil_div
from .elements import as_bytes
from .granularities import BLOCK
from .quantized import Quantized


class Mismatch(ValueError):
    """Matrices that belong together cannot be joined."""


def rows_of(matrix: Quantized, index: Tensor) -> Quantized:
    """Scales are repeated, unless whole blocks of rows are taken."""
    (data, _, form, factor), scale = matrix, matrix.plain_scale
    if form.block_rows == BLOCK and len(scale) > 1:
        starts = index[::BLOCK]
        in_blocks = (starts[:, None] + torch.arange(BLOCK, device="cpu")).flatten()[: len(index)]
        is_whole = torch.equal(in_blocks, index) and not (starts % BLOCK).any()
        scale = _take(scale, (starts if is_whole else index) // BLOCK)
        form = form if is_whole else form._replace(block_rows=1)
    elif len(scale) > 1:
        scale = _take(scale, index)
    if factor is not None and factor.numel() > 1:
        factor = _take(factor, index)
        factor = factor[:1] if (factor == factor[0]).all() else factor
    return Quantized.from_plain(_take(data, index), scale, form, factor)


def by_row(matrix: Quantized) -> Quantized:
    """With a row of scales for each of its rows."""
    (data, _, form, factor), scale = matrix, matrix.plain_scale
    rows = len(data)
    scale = (
        scale.repeat_interleave(form.block_rows or rows, 0)[:rows]
        if form.block_rows != 1
        else scale
    )
    factor = None if factor is None else factor.reshape(-1, 1).expand(rows, 1)
    return Quantized(
        data, matrix.scale if form.is_microscaled else scale, form._replace(block_rows=1), factor
    )


def one_below_another(parts: Sequence[Quantized]) -> Quantized:
    """Scales are repeated where blocks would not line up."""
    if len(parts) == 1:
        return parts[0]
    in_blocks = all(part.format.block_rows == BLOCK for part in parts)
    if not in_blocks or any(len(part.data) % BLOCK for part in parts[:-1]):
        parts = [by_row(part) for part in parts]
    data, scale, form, factor = _joined(torch.cat, [p._replace(scale=p.plain_scale) for p in parts])
    return Quantized.from_plain(data, scale, form, factor)


def as_one_layer(parts: Sequence[Quantized]) -> Quantized:
    """One below another, with at most one global scale, as a linear layer has."""
    whole = one_below_another(parts)
    if (factor := whole.global_scale) is None:
        return whole
    if not factor.is_meta and (factor != factor.flatten()[0]).any():
        raise Mismatch("its parts have different global scales")
    return whole._replace(global_scale=factor.flatten()[:1].clone())


def cropped(matrix: Quantized, rows: int, k: int) -> Quantized:
    """Microscaled weights without their padding."""
    (data, _, form, factor), (_, given) = matrix, matrix.shape
    if matrix.shape == (rows, k):
        return matrix
    scale = matrix.plain_scale[:rows, : ceil_div(k, form.block_depth)]
    return Quantized.from_plain(data[:rows, : data.shape[1] * k // given], scale, form, factor)


def stacked(parts: Sequence[Quantized]) -> Quantized:
    if len({(part.data.shape, part.scale.shape) for part in parts}) != 1:
        raise Mismatch("its experts differ in size or in the size of their scales")
    factors = [p.global_scale.reshape(-1, 1) for p in parts if p.global_scale is not None]
    if len(factors) == len(parts):
        pairs = zip(parts, torch.broadcast_tensors(*factors), strict=True)
        parts = [part._replace(global_scale=factor) for part, factor in pairs]
    return _joined(torch.stack, parts)


def _joined(join: Callable[..., Tensor], parts: Sequence[Quantized]) -> Quantized:
    if len({(p.format, p.data.shape[1], p.global_scale is None) for p in parts}) != 1:
        raise Mismatch("its parts are quantised in different ways")
    *both, forms, factors = zip(*parts, strict=True)
    data, scales = (as_bytes(lambda *each: join(each), *tensors) for tensors in both)
    return Quantized(data, scales, forms[0], None if factors[0] is None else join(factors))


def _take(tensor: Tensor, index: Tensor) -> Tensor:
    return as_bytes(lambda bits: bits[index.to(bits.device)], tensor)
