"""Operands for timing one problem, and the check that precedes every timing."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ..._core.config import Config
from ..._core.problem import Problem
from ..._core.runtime.copies import aligned_copy
from ..._formats.elements import DTYPES, OPERAND_BITS
from ..._formats.granularities import BLOCK, Format
from ..._ops.dense.calls import linear
from ..._ops.matmul import calls as products
from ..._ops.matmul.check import Product, check_product
from ..._ops.matmul.inner import INNER, typically_activated
from ..._ops.quantize.calls import dequantize, quantize
from ..._support.layout import ceil_div, round_up
from .timing import Call

# Weights have to come from device memory. With a shorter rotation, loads that ask to be evicted
# first leave enough older copies in L2 to gain several percent.
_ROTATION_BYTES = 640 * 10**6
_MIN_ROTATION_BYTES = 160 * 10**6  # For small weights, where the former would take many copies.
_MANY_COPIES = 64
_MAX_COPIES = 2048
_MIN_GRAPH_MICROSECONDS = 300  # Spreads the cost of starting a graph over enough calls.
_CHECKED_ROWS = 96


def _copies(weight_bytes: int) -> int:
    wanted = min(ceil_div(_ROTATION_BYTES, weight_bytes), _MANY_COPIES)
    return min(max(wanted, ceil_div(_MIN_ROTATION_BYTES, weight_bytes), 2), _MAX_COPIES)


def route(problem: Problem, skewed: bool) -> list[int]:
    """Rows per expert: equal, or shuffled in proportion to 1 / rank with an eighth left empty."""
    if not skewed:
        return [problem.m] * problem.groups
    shares = 1 / torch.arange(1, problem.groups + 1, dtype=torch.float64)
    shares[problem.groups - problem.groups // 8 :] = 0
    ends = (shares.cumsum(0) / shares.sum() * problem.m * problem.groups).round().long()
    order = torch.randperm(problem.groups, generator=torch.Generator().manual_seed(0))
    return ends.diff(prepend=ends.new_zeros(1))[order].tolist()


class Workload:
    """Random normal operands with distinct scales, in the layouts that every contender prefers."""

    def __init__(self, problem: Problem, skewed: bool = False) -> None:
        variant = problem.variant
        if variant.grouping in ("n", "k"):
            raise ValueError(f"{problem} cannot be timed: only groups along M and masked ones can")
        self.problem = problem
        self.out_dtype = DTYPES[variant.out_dtype]
        self._fp6 = Format(variant.b_dtype).fp6
        self._random = torch.Generator("cuda").manual_seed(0)
        self.counts = route(problem, skewed and variant.grouping != "none")
        self.device_counts = torch.tensor(self.counts, dtype=torch.int32, device="cuda")
        self.offsets = self.device_counts.cumsum(0, dtype=torch.int32)
        self._make_operands()

    def _make_operands(self) -> None:
        problem, variant = self.problem, self.problem.variant
        batch = () if problem.groups == 1 and variant.grouping == "none" else (problem.groups,)
        rows = (sum(self.counts),) if variant.grouping == "m" else (*batch, max(self.counts))
        self.a = self._operand(rows, variant.a_dtype)
        self.scale_a = self._scale(rows, variant.block_rows[0])
        self.scale_b = self._scale((*batch, problem.weight_rows), variant.block_rows[1]).mT
        weight = self._operand((*batch, problem.weight_rows), variant.b_dtype)
        storage = weight.new_empty(
            _copies(weight.numel()), *batch, problem.weight_rows, round_up(problem.k, 16)
        )
        self.weights = list(storage[..., : problem.k].copy_(weight))  # Each (N, K).
        self.mat2 = [weight.mT for weight in self.weights]

    @property
    def fewest_calls(self) -> int:
        """Enough calls in a graph to time it, if other graphs carry the rotation on."""
        estimate = 2 + max(self.problem.flops / 1.4e9, self.problem.bytes_moved / 3e6)
        return int(_MIN_GRAPH_MICROSECONDS / estimate) + 1

    @property
    def calls_per_graph(self) -> int:
        """Whole rotations through the weights."""
        return round_up(self.fewest_calls, len(self.weights))

    def ours(self, config: Config | None = None) -> Call:
        variant, a, mat2 = self.problem.variant, self.a, self.mat2
        multiply: Callable[..., Tensor] = (
            products.scaled_mm if a.dim() == 2 else products.scaled_bmm
        )
        optional: tuple[Tensor | None, ...] = (None, None)
        if variant.grouping == "m":
            multiply, optional = products.scaled_grouped_mm, (self.offsets, None, None)
        elif variant.grouping == "masked":
            multiply = functools.partial(products.masked_grouped_mm, expected_m=self.problem.m)
            optional = (self.device_counts, None)
        if config is not None:
            multiply = functools.partial(multiply, config=config)
        rest = (self.scale_a, self.scale_b, *optional, self.out_dtype, variant.fast_accum)
        return lambda i: multiply(a, mat2[i % len(mat2)], *rest)

    def rotating(self, multiply: Callable[[Tensor], Tensor]) -> Call:
        return lambda i: multiply(self.weights[i % len(self.weights)])

    def rows_of(self, tensor: Tensor, group: int) -> Tensor:
        """One group's part of A, of its scales or of the result."""
        if self.problem.variant.grouping == "m":
            start = sum(self.counts[:group])
            return tensor[start : start + self.counts[group]] if len(tensor) > 1 else tensor
        return tensor[group, : self.counts[group]] if tensor.dim() == 3 else tensor

    def is_right(self, result: object) -> bool:
        """Compares rows spread through the result with the reference, each on its own."""
        # Above the rounding of the output and of fast sums, and below one wrong scale block.
        tolerance = 0.02 + torch.finfo(self.out_dtype).eps + self.problem.k / 5e6
        tolerance += 0.02 * self.problem.variant.rounds_tokens
        return isinstance(result, Tensor) and all(
            (self.rows_of(result, group)[rows].float() - expected).norm(dim=1).max()
            < tolerance * size
            for group, rows, expected, size in self._samples
        )

    @functools.cached_property
    def _samples(self) -> list[tuple[int, Tensor, Tensor, float]]:
        used = [group for group, count in enumerate(self.counts) if count]
        samples = []
        for group in {used[0], used[len(used) // 2], used[-1]}:
            count = self.counts[group]
            rows = (
                torch.linspace(0, count - 1, min(count, _CHECKED_ROWS), dtype=torch.float64)
                .long()
                .cuda()
            )
            product = self._product(group)
            a = product.a.values()[0, rows]
            expected = a @ product.b.values()[0].T
            if self.problem.variant.epilogue != "plain":
                expected = typically_activated(expected, self.problem.variant.epilogue)
            samples.append((group, rows, expected, float(expected.norm(dim=1).mean())))
        return samples

    def _product(self, group: int) -> Product:
        mat2, scale_b = (
            t[group] if self.mat2[0].dim() == 3 else t for t in (self.mat2[0], self.scale_b)
        )
        a, scale_a = self.rows_of(self.a, group), self.rows_of(self.scale_a, group)
        return check_product(
            a, mat2, scale_a, scale_b, out_dtype=self.out_dtype, mat2_dtype=self._fp6
        )

    def _operand(self, rows: tuple[int, ...], dtype: str) -> Tensor:
        shape = (*rows, round_up(self.problem.k, 16))
        values = torch.randn(shape, generator=self._random, device="cuda", dtype=torch.bfloat16)
        return values.to(DTYPES[dtype])[..., : self.problem.k]

    def _scale(self, shape: tuple[int, ...], block_rows: int) -> Tensor:
        """Shaped (..., rows, K blocks), and sized so that results stay near 1."""
        *batch, rows = shape

        def random(*sizes: int) -> Tensor:
            values = torch.rand((*batch, *sizes), generator=self._random, device="cuda")
            return (values + 0.5) * float(self.problem.k**-0.25)

        k_blocks = ceil_div(self.problem.k, BLOCK)
        if block_rows == 1:
            return random(k_blocks, round_up(rows, 4))[..., :rows].mT
        if block_rows == BLOCK:
            return random(ceil_div(rows, BLOCK), k_blocks)
        return random(rows if self.problem.variant.recipe == "rowwise" else 1, 1)


class MicroscaledWorkload(Workload):
    """Quantised normal data. The weights' scales rotate with them."""

    def _make_operands(self) -> None:
        problem, variant = self.problem, self.problem.variant
        self.a, self.scale_a = self._quantized(sum(self.counts), variant.a_dtype)
        weight, self.scale_b = self._quantized(problem.weight_rows, variant.b_dtype)
        if variant.grouping != "none":  # Each expert has its own copy of the same weights.
            weight, self.scale_b = (
                t.view(torch.uint8).expand(problem.groups, *t.shape).contiguous().view(t.dtype)
                for t in (weight, self.scale_b)
            )
        count = _copies(weight.numel())
        self.weights = [aligned_copy(weight) for _ in range(count)]
        self.weight_scales = [self.scale_b.clone() for _ in range(count)]
        self.mat2 = [weight.mT for weight in self.weights]

    def ours(self, config: Config | None = None) -> Call:
        a, count, scales = self.a, len(self.weights), self.weight_scales
        variant = self.problem.variant
        if (
            variant.grouping == "none"
            and a.dtype == self.out_dtype == torch.bfloat16
            and config is None
        ):
            layer = functools.partial(
                linear, activations="fp8" if variant.rounds_tokens else None, weight_dtype=self._fp6
            )
            return lambda i: layer(a, self.weights[i % count], scales[i % count])
        offs = None if variant.grouping == "none" else self.offsets
        if variant.epilogue != "plain":
            return InnerWorkload.ours(self, config)  # type: ignore[arg-type]
        options = (self.out_dtype, variant.rounds_tokens, self._fp6, config)
        return lambda i: products.ANY_MICROSCALED_MM(
            (a, self.mat2[i % count], self.scale_a, scales[i % count], offs), options
        )

    def _quantized(self, rows: int, dtype: str) -> tuple[Tensor, Tensor]:
        shape = (rows, self.problem.k)
        x = torch.randn(shape, generator=self._random, device="cuda", dtype=torch.bfloat16)
        if dtype == "bf16":
            return x, x.new_empty(0)
        recipe = f"mxfp{OPERAND_BITS[dtype]}"
        recipe = "nvfp4" if self.problem.variant.recipe == "nvfp4" else recipe
        factor = x.new_ones(1) if recipe == "nvfp4" else None  # Normal data needs no other.
        return quantize(x, recipe, dtype=DTYPES[dtype], global_scale=factor)


class InnerWorkload(Workload):
    def ours(self, config: Config | str | None = None) -> Call:
        variant, mat2 = self.problem.variant, self.mat2
        rest = (self.scale_a, self.scale_b, None if variant.grouping == "none" else self.offsets)
        options = variant.fast_accum, variant.epilogue, config
        return lambda i: INNER((self.a, mat2[i % len(mat2)], *rest), options)

    def is_right(self, result: object) -> bool:
        return isinstance(result, tuple) and super().is_right(dequantize(*result))


def workload_for(problem: Problem, skewed: bool = False) -> Workload:
    if problem.variant.chain.quantizes:
        return InnerWorkload(problem, skewed)
    return (MicroscaledWorkload if problem.variant.microscaled else Workload)(problem, skewed)
