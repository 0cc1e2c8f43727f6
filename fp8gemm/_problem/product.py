"""Checks a call's tensors and reads its recipe from their logical shapes.

Nothing here looks at strides or data, so it also serves fake tensors with symbolic sizes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from .formats import FP4, depth
from .problem import (
    BLOCK,
    BLOCK_ROWS,
    FP8_TYPES,
    NO_BLOCKS,
    OUTPUT_BYTES,
    Problem,
    Variant,
    ceil_div,
)

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e2m1": FP4,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
FP8_DTYPES = tuple(DTYPES[name] for name in FP8_TYPES)
OUTPUT_DTYPES = tuple(DTYPES[name] for name in OUTPUT_BYTES)
WIDE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

_Dtypes = tuple[torch.dtype, ...] | None  # None accepts any.


class Tensors(NamedTuple):
    """A call's tensors, under the names that users know them by."""

    input: Tensor
    mat2: Tensor
    scale_a: Tensor
    scale_b: Tensor
    bias: Tensor | None = None
    scale_result: Tensor | None = None
    out: Tensor | None = None
    groups: Tensor | None = None  # A grouped call's offsets or row counts.
    global_a: Tensor | None = None  # These two go with microscales.
    global_b: Tensor | None = None


class Scale(NamedTuple):
    """An operand's scale, seen as (batches, row blocks, K blocks). A size of 1 broadcasts."""

    values: Tensor
    block_rows: int  # Zero if all rows share a scale.

    @property
    def varies_along_k(self) -> bool:
        return self.values.shape[2] != 1

    @property
    def has_blocks(self) -> bool:
        return self.varies_along_k or self.block_rows == BLOCK


class Microscale(NamedTuple):
    """An MX or NVFP4 operand's scales."""

    values: Tensor | None  # Swizzled. A bf16 operand has none.
    block: int
    global_scale: Tensor | None

    @property
    def block_rows(self) -> int:
        return 1

    @property
    def has_blocks(self) -> bool:
        """Of 128 values, that is."""
        return False


class Product(NamedTuple):
    """A checked call in one form: views with a leading batch axis, and both operands K-last."""

    a: Tensor
    b: Tensor
    scale_a: Scale | Microscale
    scale_b: Scale | Microscale
    bias: Tensor | None  # (batches, 1, N)
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype
    batches: int
    grouping: str = "none"
    expected_rows: int = 0  # For masked groups: a hint for dispatch.

    @property
    def is_block_scaled(self) -> bool:
        return self.scale_a.has_blocks or self.scale_b.has_blocks

    def problem(self, use_fast_accum: bool) -> Problem:
        m, n, k = self.a.shape[1], self.b.shape[1], depth(self.a)
        rows = (self.scale_a.block_rows, self.scale_b.block_rows)
        if isinstance(self.scale_b, Microscale):
            mx = "mxfp4" if self.b.dtype == FP4 else "mxfp8"
            recipe, blocks = mx if self.scale_b.block == 32 else "nvfp4", NO_BLOCKS
        elif self.is_block_scaled:
            # A scale that all rows share fits either kernel; pick the usual pairing.
            rows_a = rows[0] or (BLOCK if rows[1] == 1 else 1)
            rows_b = rows[1] or (BLOCK if rows_a == 1 else 1)
            recipe = "blockwise"
            blocks = next(name for name, pair in BLOCK_ROWS.items() if pair == (rows_a, rows_b))
        else:
            recipe, blocks = "rowwise" if 1 in rows else "tensorwise", NO_BLOCKS
        variant = Variant.of(
            recipe=recipe,
            blocks=blocks,
            accumulation="fast" if use_fast_accum else "accurate",
            a_dtype=DTYPE_NAMES[self.a.dtype],
            b_dtype=DTYPE_NAMES[self.b.dtype],
            out_dtype=DTYPE_NAMES[self.out_dtype],
            grouping=self.grouping,
        )
        sizes = {"m": min(m, self.expected_rows or m), "n": n, "k": k}
        if self.grouping in sizes:
            sizes[self.grouping] = ceil_div(sizes[self.grouping], self.batches)
        return Problem(**sizes, variant=variant, groups=self.batches)


# Checks one kind of call, given its tensors and out_dtype.
Check = Callable[[Tensors, torch.dtype | None], Product]


def check_mm(tensors: Tensors, out_dtype: torch.dtype | None) -> Product:
    check_kinds(tensors)
    return check_out(tensors, check_product(tensors, out_dtype, batched=False))


def check_bmm(tensors: Tensors, out_dtype: torch.dtype | None) -> Product:
    check_kinds(tensors)
    return check_out(tensors, check_product(tensors, out_dtype, batched=True))


def check_product(
    tensors: Tensors, out_dtype: torch.dtype | None, batched: bool, groups: int | None = None
) -> Product:
    check_ranks(tensors, batched)
    a, b = tensors.input, tensors.mat2
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"input {tuple(a.shape)} and mat2 {tuple(b.shape)} cannot be multiplied; "
            "for (N, K) weights, pass weight.t()"
        )
    a, b = _with_batch(a), _with_batch(b).mT
    batches = a.shape[0] if b.shape[0] == 1 else b.shape[0]
    if a.shape[0] != batches and a.shape[0] != 1:
        raise ValueError(f"input has {a.shape[0]} batches and mat2 has {batches}")
    batches = batches if groups is None else groups
    (_, m, k), n = a.shape, b.shape[1]
    shared_by = batches if batched else None
    return Product(
        a,
        b,
        check_scale("scale_a", tensors.scale_a, m, k, shared_by),
        check_scale("scale_b", tensors.scale_b, n, k, shared_by),
        check_bias(tensors.bias, n, batches),
        (batches, m, n) if batched else (m, n),
        check_out_dtype(tensors, out_dtype),
        batches,
    )


def check_ranks(tensors: Tensors, batched: bool) -> None:
    for name, operand in (("input", tensors.input), ("mat2", tensors.mat2)):
        if operand.dim() not in ((2, 3) if batched else (2,)):
            form = "a matrix or a batch of matrices" if batched else "a matrix"
            raise ValueError(f"{name} has shape {tuple(operand.shape)}; it must be {form}")


def check_out(tensors: Tensors, product: Product) -> Product:
    if tensors.scale_result is not None and tensors.scale_result.numel() != 1:
        raise ValueError(f"scale_result has {tensors.scale_result.numel()} elements; it takes one")
    out = tensors.out
    if out is not None and out.shape != product.out_shape and out.numel() != 0:
        raise ValueError(f"out has shape {tuple(out.shape)}; the result has {product.out_shape}")
    return product


def check_tensor(
    name: str, tensor: object, dtypes: _Dtypes = None, beside: Tensor | None = None
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    # Dynamo takes only dense tensors, and forbids asking for the layout in a backward pass.
    if not torch.compiler.is_dynamo_compiling() and tensor.layout != torch.strided:
        raise TypeError(f"{name} has layout {tensor.layout}; it must be a dense tensor")
    if dtypes is not None and tensor.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {tensor.dtype}; use {' or '.join(map(str, dtypes))}")
    if beside is not None and tensor.device != beside.device:
        raise ValueError(f"{name} is on {tensor.device}, but input is on {beside.device}")


def check_dtype(name: str, dtype: object, dtypes: Collection[torch.dtype]) -> None:
    if dtype not in dtypes:
        raise TypeError(f"{name} is {dtype!r}; use {' or '.join(map(str, dtypes))}")


def check_kinds(
    tensors: Tensors, operands: _Dtypes = FP8_DTYPES, scales: _Dtypes = WIDE_DTYPES
) -> None:
    accepted = (operands, operands, scales, scales, WIDE_DTYPES, (torch.float32,), OUTPUT_DTYPES)
    for name, tensor, dtypes in zip(Tensors._fields, tensors, accepted, strict=False):
        if tensor is None and name in Tensors._field_defaults:
            continue
        check_tensor(name, tensor, dtypes, beside=tensors.input)


def _with_batch(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 3 else tensor.unsqueeze(0)


def check_scale(name: str, scale: Tensor, rows: int, k: int, batches: int | None = None) -> Scale:
    k_blocks = ceil_div(k, BLOCK)
    if scale.dim() <= 1:
        values = scale.reshape(1, 1, 1) if scale.dim() == 0 else scale[None, :, None]
    else:
        values = _with_batch(scale).mT if name == "scale_b" else _with_batch(scale)
    if scale.dim() <= (2 if batches is None else 3):
        found_batches, found_rows, found_k = values.shape
        if found_batches in (1, batches) and found_k in (1, k_blocks):
            if found_rows == 1:
                return Scale(values, 0)
            if found_rows == rows:
                return Scale(values, 1)
            if found_rows == ceil_div(rows, BLOCK) and found_k == k_blocks and scale.dim() > 1:
                return Scale(values, BLOCK)
    order = -1 if name == "scale_b" else 1
    forms = ((rows, 1), (rows, k_blocks), (ceil_div(rows, BLOCK), k_blocks))
    rowwise, fine, coarse = (form[::order] for form in forms)
    raise ValueError(
        f"{name} has shape {tuple(scale.shape)}; use one element, {rowwise} for rowwise, {fine} "
        f"for 1x128 blocks or {coarse} for 128x128 blocks"
        + ("" if batches is None else f", with or without a leading {batches}")
    )


def check_bias(bias: Tensor | None, n: int, batches: int) -> Tensor | None:
    if bias is None:
        return None
    if bias.shape in ((n,), (1, n), (n, 1), (1, 1, n)) or (bias.dim() == 0 and n == 1):
        return bias.view(1, 1, n)
    if bias.shape in ((batches, n), (batches, 1, n)):
        return bias.view(batches, 1, n)
    per_batch = "" if batches == 1 else f" or ({batches}, {n})"
    raise ValueError(f"bias has shape {tuple(bias.shape)}; use ({n},){per_batch}")


def check_out_dtype(tensors: Tensors, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is None:
        return (tensors.input if tensors.out is None else tensors.out).dtype
    check_dtype("out_dtype", out_dtype, OUTPUT_DTYPES)
    if tensors.out is not None and tensors.out.dtype != out_dtype:
        raise TypeError(f"out has dtype {tensors.out.dtype}, but out_dtype is {out_dtype}")
    return out_dtype
