"""Checks dense and batched products, and reads their recipe from logical shapes."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch

from ..._core.problem import BLOCK_ROWS, NO_BLOCKS, Problem, Variant
from ..._formats.elements import DTYPE_NAMES, FP4, FP8_DTYPES, OUTPUT_DTYPES, WIDE_DTYPES, depth
from ..._formats.granularities import BLOCK, BLOCKS, ROUNDABLE, WIDE, Format
from ..._formats.inference import is_microscaled, operand_of, read_quantized
from ..._formats.quantized import Quantized, with_batch
from ..._formats.recipe import TokenRule, token_rule
from ..._support.checks import check_dtype, check_elements, check_rank, check_single
from ..._support.layout import Array, Result, ceil_div


class Product(NamedTuple):
    """A checked call, in the one form that all products take."""

    a: Quantized
    b: Quantized
    bias: Array | None  # (batches, 1, N)
    out_shape: tuple[int, ...]
    out_dtype: torch.dtype
    batches: int = 1
    use_fast_accum: bool = False
    scale_result: Array | None = None
    out: Array | None = None
    grouping: str = "none"
    groups: Array | None = None  # Offsets or row counts.
    expected_rows: int = 0  # Of a group, where the sizes do not tell: a hint for dispatch.

    @property
    def results(self) -> tuple[Result]:
        return (Result.contiguous(self.out_shape, self.out_dtype),)

    @property
    def is_block_scaled(self) -> bool:
        return self.a.format.has_blocks or self.b.format.has_blocks

    @property
    def variant(self) -> Variant:
        return variant_of(
            self.a.format, self.b.format, self.out_dtype, bool(self.use_fast_accum), self.grouping
        )

    def problem(self, variant: Variant | None = None) -> Problem:
        m, n, k = self.a.data.shape[1], self.b.data.shape[1], depth(self.a.data)
        sizes = {"m": m, "n": n, "k": k}
        if self.grouping in sizes:
            sizes[self.grouping] = ceil_div(sizes[self.grouping], self.batches)
        if self.expected_rows:
            sizes["m"] = min(m, self.expected_rows)
        return Problem(**sizes, variant=variant or self.variant, groups=self.batches)


class Projection(NamedTuple):
    """One of a layer's products: its weights, and what happens to the tokens that they meet."""

    weights: Quantized
    bias: Array | None  # In the shape that the caller gave.
    tokens: TokenRule

    @classmethod
    def checked(cls, name: str, arguments: dict[str, Any], in_segments: bool) -> Projection:
        """From a layer's arguments, among which its own begin with the weights' name."""
        prefix, get = "" if name == "weight" else f"{name}_", arguments.get
        data, scale, given = (
            arguments[name],
            arguments[f"{name}_scale"],
            get(f"{prefix}input_scale"),
        )
        if scale is None:
            raise ValueError(f"{name} needs {name}_scale")
        names, factor = (name, f"{name}_scale"), get(f"{prefix}global_scale")
        weights = read_quantized(names, data, scale, factor, get(f"{name}_dtype"))
        count = data.shape[0] if len(data.shape) == 3 else 1
        check_bias(f"{prefix}bias", bias := get(f"{prefix}bias"), data.shape[-2], count)
        check_single(f"{prefix}input_scale", given)
        options = get("amax_cap"), get("scale_rounding"), get("activations")
        return cls(
            weights, bias, token_rule(weights.format, given, *options, in_segments=in_segments)
        )

    @property
    def biases(self) -> Array | None:
        """As (matrices or 1, 1, N)."""
        *count, channels, _ = self.weights.data.shape
        return check_bias("bias", self.bias, channels, math.prod(count))


@functools.cache
def variant_of(
    a: Format, b: Format, out_dtype: torch.dtype, fast: bool = False, grouping: str = "none"
) -> Variant:
    blocks = NO_BLOCKS
    if b.is_microscaled:
        recipe, fast = b.recipe, a == ROUNDABLE
    elif a.has_blocks or b.has_blocks:
        # A scale that all rows share fits either kernel; pick the usual pairing.
        rows_a = a.block_rows or (BLOCK if b.block_rows == 1 else 1)
        rows_b = b.block_rows or (BLOCK if rows_a == 1 else 1)
        recipe = "blockwise"
        blocks = next(name for name, pair in BLOCK_ROWS.items() if pair == (rows_a, rows_b))
    else:
        recipe = "rowwise" if a.block_rows or b.block_rows else "tensorwise"
    return Variant.of(
        recipe=recipe,
        blocks=blocks,
        accumulation="fast" if fast else "accurate",
        a_dtype=a.element,
        b_dtype=b.element,
        out_dtype=DTYPE_NAMES[out_dtype],
        grouping=grouping,
    )


def check_product(
    input: Array,
    mat2: Array,
    scale_a: Array,
    scale_b: Array,
    bias: Array | None = None,
    scale_result: Array | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Array | None = None,
    global_a: Array | None = None,
    global_b: Array | None = None,
    batches: int | None = None,
    rounds_tokens: bool = False,
    mat2_dtype: str | None = None,
) -> Product:
    """Two matrices with scales of any kind; or with `batches`, arrays that may have that axis.

    Beside microscales, `input` may also be bf16, with an empty scale.
    """
    if batches is None:
        check_rank("input", input, (2,), "a matrix")
        check_rank("mat2", mat2, (2,), "a matrix")
    microscaled = (
        is_microscaled(input, scale_a) or is_microscaled(mat2, scale_b) or bool(mat2_dtype)
    )
    if not microscaled:  # A wrong K would otherwise show as a scale of the wrong shape.
        _check_inner_sizes(input, mat2)
    check_elements("scale_b", scale_b, BLOCKS if microscaled else WIDE_DTYPES)
    b = operand_of(
        ("mat2", "scale_b"),
        mat2,
        scale_b,
        global_b,
        batches=batches,
        transposed=True,
        fp6=mat2_dtype,
    )
    if microscaled and input.dtype == torch.bfloat16 and scale_a.numel() == 0:
        check_single("the global scale of scale_a", global_a)
        a = Quantized(with_batch(input), None, ROUNDABLE if rounds_tokens else WIDE, global_a)
    else:
        check_elements("scale_a", scale_a, (scale_b.dtype,) if microscaled else WIDE_DTYPES)
        if microscaled and batches is not None:  # torch's matrix of them is padded group by group.
            a = read_quantized(("input", "scale_a"), input, scale_a, global_a).batched()
        else:
            a = operand_of(("input", "scale_a"), input, scale_a, global_a, batches=batches)
    if depth(a.data) != depth(b.data):
        raise ValueError(
            f"input {tuple(input.shape)} has K = {depth(a.data)} and mat2 {tuple(mat2.shape)} has "
            f"K = {depth(b.data)}, counting the values that are packed into bytes"
        )
    check_single("scale_result", scale_result)
    m, n = a.data.shape[1], b.data.shape[1]
    return Product(
        a,
        b,
        check_bias("bias", bias, n, 1 if batches is None else batches),
        (m, n) if batches is None else (batches, m, n),
        _result_dtype(input, out, out_dtype),
        1 if batches is None else batches,
        use_fast_accum,
        scale_result,
        out,
    )


def check_batched(input: Array, mat2: Array, **rest: Any) -> Product:
    for name, operand in (("input", input), ("mat2", mat2)):
        check_rank(name, operand, (2, 3), "a matrix or a batch of matrices")
        check_elements(name, operand, FP8_DTYPES)
    ours, theirs = (x.shape[0] if len(x.shape) == 3 else 1 for x in (input, mat2))
    if ours != theirs and ours != 1 and theirs != 1:
        raise ValueError(f"input has {ours} batches and mat2 has {theirs}")
    return check_product(input, mat2, **rest, batches=ours if theirs == 1 else theirs)


def check_bias(name: str, bias: Array | None, n: int, batches: int) -> Array | None:
    if bias is None:
        return None
    shape = tuple(bias.shape)
    if shape in ((n,), (1, n), (n, 1), (1, 1, n)) or (not shape and n == 1):
        bias = bias.mT if shape == (n, 1) else bias
        for _ in range(len(shape), 3):
            bias = bias.unsqueeze(0)
        return bias
    if shape in ((batches, n), (batches, 1, n)):
        return bias if len(shape) == 3 else bias.unsqueeze(1)
    per_batch = "" if batches == 1 else f" or ({batches}, {n})"
    raise ValueError(f"{name} has shape {shape}; use ({n},){per_batch}")


def _check_inner_sizes(a: Array, b: Array) -> None:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(
            f"input {tuple(a.shape)} and mat2 {tuple(b.shape)} cannot be multiplied; "
            "for (N, K) weights, pass weight.t()"
        )


def _result_dtype(input: Array, out: Array | None, out_dtype: torch.dtype | None) -> torch.dtype:
    if out_dtype is None:
        found: torch.dtype = (input if out is None else out).dtype
        if found == FP4:
            raise ValueError("out_dtype is needed, since the result cannot have input's type, FP4")
        return found
    check_dtype("out_dtype", out_dtype, OUTPUT_DTYPES)
    if out is not None and out.dtype != out_dtype:
        raise TypeError(f"out has dtype {out.dtype}, but out_dtype is {out_dtype}")
    return out_dtype
