"""Reads a format from shapes and types, where a signature or a file does not state one."""

from __future__ import annotations

import torch

from .._support.checks import check_elements, check_single
from .._support.layout import Array, ceil_div
from .._support.words import parse_word
from .elements import DTYPE_NAMES, FP4, FP6_TYPES, FP8_DTYPES, PACKED_DTYPES, WIDE_DTYPES, depth
from .granularities import BLOCK, BLOCKS, SCALE_DTYPES, Format
from .quantized import Quantized, with_batch
from .swizzle import check_swizzled, swizzled_size


def is_microscaled(data: Array, scale: Array) -> bool:
    return data.dtype == FP4 or scale.dtype in BLOCKS


def operand_of(
    names: tuple[str, str],
    data: Array,
    scale: Array,
    global_scale: Array | None = None,
    *,
    batches: int | None = None,
    transposed: bool = False,
    fp6: str | None = None,
) -> Quantized:
    """Checks (rows, K) data and its scales, or with `transposed` (K, rows). `names` are theirs.

    With `batches`, the scales may have a leading axis of that size. `fp6` is the format of bytes.
    """
    data = with_batch(data.mT if transposed else data)
    if fp6 is not None or is_microscaled(data, scale):
        return _microscaled(names, data, scale, global_scale, batches, fp6)
    check_elements(names[0], data, FP8_DTYPES)
    check_elements(names[1], scale, WIDE_DTYPES)
    if global_scale is not None:
        raise ValueError("global_scale takes effect only with microscales")
    _, rows, k = data.shape
    values, block_rows = scale_blocks(names[1], scale, rows, k, batches, transposed)
    block_depth = BLOCK if values.shape[2] != 1 or block_rows == BLOCK else 0
    return Quantized(data, values, Format(DTYPE_NAMES[data.dtype], block_rows, block_depth))


def read_quantized(
    names: tuple[str, str],
    data: Array,
    scale: Array,
    global_scale: Array | None,
    fp6: str | None = None,
) -> Quantized:
    """For what `quantize` returns, or a stack of that, whose scales' first axis is the stack's. A
    matrix's microscales have to be flat, since a matrix of them could be in either layout."""
    stacked = len(data.shape) == 3
    if stacked:
        scale = scale if scale.dtype in BLOCKS else _by_matrix(scale)
        global_scale = _by_matrix(global_scale)
    if scale.dtype in BLOCKS and len(scale.shape) != 1 + stacked:
        raise ValueError(
            f"{names[1]} has shape {tuple(scale.shape)}; microscales must be swizzled and flat, "
            "as fp8gemm.swizzle_scales returns them" + ", with a row for each matrix" * stacked
        )
    batches = data.shape[0] if stacked else None
    found = operand_of(names, data, scale, global_scale, batches=batches, fp6=fp6)
    if stacked:
        return found
    is_canonical = len(scale.shape) == 2 or found.format.is_microscaled
    return Quantized(data, scale if is_canonical else found.scale.squeeze(0), *found[2:])


def _by_matrix(scale: Array | None) -> Array | None:
    while scale is not None and scale.dim() < 3:
        scale = scale.unsqueeze(-1)
    return scale


def scale_blocks(
    name: str, scale: Array, rows: int, k: int, batches: int | None = None, transposed: bool = False
) -> tuple[Array, int]:
    """An FP32 scale as (batches, row blocks, K blocks), and how many rows a block has."""
    k_blocks, rank = ceil_div(k, BLOCK), len(scale.shape)
    if rank <= (2 if batches is None else 3):
        values = scale.mT if transposed and rank > 1 else scale
        for _ in range(rank, 2):
            values = values.unsqueeze(-1)
        values = with_batch(values)
        found_batches, found_rows, found_k = values.shape
        if found_batches in (1, batches) and found_k in (1, k_blocks):
            if found_rows == 1:
                return values, 0
            if found_rows == rows:
                return values, 1
            if found_rows == ceil_div(rows, BLOCK) and found_k == k_blocks and rank > 1:
                return values, BLOCK
    forms = ((rows, 1), (rows, k_blocks), (ceil_div(rows, BLOCK), k_blocks))
    rowwise, fine, coarse = (form[:: -1 if transposed else 1] for form in forms)
    raise ValueError(
        f"{name} has shape {tuple(scale.shape)}; use one element, {rowwise} for rowwise, {fine} "
        f"for 1x128 blocks or {coarse} for 128x128 blocks"
        + ("" if batches is None else f", with or without a leading {batches}")
    )


def _microscaled(
    names: tuple[str, str],
    data: Array,
    scale: Array,
    global_scale: Array | None,
    batches: int | None,
    fp6: str | None,
) -> Quantized:
    check_elements(names[1], scale, tuple(BLOCKS) if fp6 is None else (SCALE_DTYPES[32],))
    block = BLOCKS[scale.dtype]
    if fp6 is None:
        check_elements(names[0], data, PACKED_DTYPES if block == 32 else (FP4,))
        element = DTYPE_NAMES[data.dtype]
    else:
        check_elements(names[0], data, (torch.uint8,))
        element = parse_word(f"the format of {names[0]}", fp6, FP6_TYPES)
        if data.shape[2] % 3:
            raise ValueError(f"{names[0]} has {data.shape[2]} bytes along K; FP6 comes in threes")
    rows, columns = data.shape[1], ceil_div(depth(data), block)
    if batches is None:
        check_swizzled(names[1], scale, rows, columns)
        check_single(f"the global scale of {names[1]}", global_scale)
        scale = scale.unsqueeze(0)
    else:
        if tuple(scale.shape) != (expected := (batches, swizzled_size(rows, columns))):
            raise ValueError(
                f"{names[1]} has shape {tuple(scale.shape)}; swizzled group by group, "
                f"{rows} x {columns} scales take {expected}"
            )
        if global_scale is not None:
            global_scale = scale_blocks("the global scale", global_scale, rows, 1, batches)[0]
    return Quantized(data, scale, Format(element, 1, block), global_scale)
