"""From a checked mixture-of-experts layer to its kernels. docs/experts.md has the picture."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..._core import dispatch
from ..._core.config import Config
from ..._core.kernels import abi
from ..._core.kernels.instance import ExpertKernels
from ..._core.problem import Problem, Variant
from ..._core.runtime import steps
from ..._core.runtime.program import Program
from ..._formats.granularities import BLOCK, WIDE
from ..._formats.quantized import Quantized
from ..._formats.recipe import TokenRule
from ..._formats.request import Request
from ..._support import settings
from ..._support.layout import ALIGNMENT, Layout, Result, ceil_div, is_aligned, round_up
from ..matmul.check import Projection, variant_of
from ..matmul.lowering import (
    beside_its_tokens,
    describe_inner,
    describe_projection,
    fused_variant,
    lower_gemm,
)
from .check import ExpertLayer

SCRATCH_LIMIT = 3 << 29  # More tokens than fit in this are taken a part at a time.
_MOST_PAIRS = 1 << 17  # In one part. Every block of the first kernel counts them all.
_WARP_ROWS = 16  # Groups of whole ones are stored by TMA throughout.
# The direct kernels read an expert again for each token that has it. Sorting costs about as much
# time as these bytes do.
_SORTING_BYTES = 16 << 20
_DIRECT_TOP_K = 32
_SEGMENTS = Request("1x128")


class _Product(NamedTuple):
    problem: Problem
    config: Config

    @property
    def token_rows(self) -> int:
        """Of a tile."""
        return self.config.tile[self.config.transposed]

    def gathers(self, program: Program) -> bool:
        return program.target.arch.family(self.config).gathers(self.config, self.problem.variant)


def _variant_for(projection: Projection) -> Variant:
    """Weights without blocks are scaled in the epilogue, by the kernel for 128x128 blocks. Fixed
    scales of tokens are written out as 1x128 ones."""
    tokens, weights = _SEGMENTS.format, projection.weights.format
    if projection.tokens.granularity is None:
        tokens = projection.tokens.wide_format
    elif not weights.has_blocks:
        weights = weights._replace(block_rows=BLOCK, block_depth=BLOCK)
    return variant_of(tokens, weights, torch.bfloat16, grouping="m")


def lower_experts(program: Program, layer: ExpertLayer, x: Layout) -> None:
    """`x` is the tokens as a matrix with contiguous rows."""
    tokens, hidden = x.shape
    out = program.results[0].as_strided(x.shape, (hidden, 1))
    if _is_direct(layer, x):
        _append_direct(program, layer, x, out)
        return
    gate_up, down = (beside_its_tokens(program, each) for each in (layer.gate_up, layer.down))
    layer = layer._replace(gate_up=gate_up, down=down)
    experts, _, width = layer.sizes
    pair_bytes = 4 * round_up(hidden, BLOCK) + 6 * round_up(width, BLOCK)  # At most.
    pairs = min(SCRATCH_LIMIT // pair_bytes - experts * _WARP_ROWS, _MOST_PAIRS)
    parts = ceil_div(tokens, max(pairs // layer.ids.shape[-1], 1))
    part = _Part(program, layer, ceil_div(tokens, parts))
    for first in range(0, tokens, part.tokens):
        count = min(part.tokens, tokens - first)
        part.append(x.narrow(0, first, count), out.narrow(0, first, count), first)


class _Part:
    """The kernels and temporary memory for up to so many tokens."""

    def __init__(self, program: Program, layer: ExpertLayer, tokens: int) -> None:
        self.tokens, self._program, self._layer = tokens, program, layer
        (experts, hidden, width), pairs = layer.sizes, tokens * layer.ids.shape[-1]
        gate_up, down = layer.gate_up, layer.down

        def problem(n: int, k: int, variant: Variant) -> Problem:
            return Problem(ceil_div(pairs, experts), n, k, variant, min(experts, pairs))

        channels = (1 + layer.is_gated) * width
        first = problem(channels, hidden, _variant_for(gate_up))
        # The tables say from how many rows on the gate is fused.
        may_fuse = layer.is_gated and down.tokens.granularity and down.tokens.scale_rounding is None
        if may_fuse and (gated := fused_variant(first.variant, gate_up.weights.format, width)):
            fused = problem(width, hidden, gated)
            first = fused if dispatch.is_served(fused, program.target) else first
        self._first, self._second = (
            _Product(each, dispatch.choose(each, program.target).config)
            for each in (first, problem(hidden, width, _variant_for(down)))
        )
        self._alignment = 1 if self._first.config.transposed else _WARP_ROWS
        rows = round_up(pairs + (self._alignment - 1) * min(experts, pairs), _WARP_ROWS)

        self._ends = program.scratch(Result.contiguous((experts,), torch.int32))
        self._places = program.scratch(Result.contiguous((pairs,), torch.int32))
        self._sorted_rows, self._token_rows = rows, None
        if self._first.gathers(program) and not layer.weighs_inputs:
            self._token_rows = program.scratch(Result.contiguous((rows,), torch.int32))
            self._gathered = self._rows(
                round_up(tokens, _WARP_ROWS), round_up(hidden, BLOCK), gate_up
            )
        else:
            self._gathered = self._rows(rows, hidden, gate_up)
        self._both = None if first.variant.chain.quantizes else self._wide(rows, channels)
        self._inner = self._rows(rows, width, down)
        self._products = self._wide(rows, hidden)

    def append(self, x: Layout, out: Layout, first_token: int) -> None:
        layer, ends, places = self._layer, self._ends, self._places
        routing = _describe_routing(layer, first_token)
        gathered = self._describe_rows(self._gathered, layer.gate_up)
        inner = self._describe_rows(self._inner, layer.down)
        activation = abi.activation(layer.activation)
        token_rows = steps.word_of(self._token_rows)
        words = (ends.word, places.word, token_rows)
        self._append(
            "scatter",
            abi.Scatter(steps.describe_tokens(x), routing, self._alignment, gathered, *words),
        )
        describe = describe_inner if self._both is None else describe_projection
        gemm = describe(self._gathered.batched(), layer.gate_up, ends)
        gemm.a.rows, gemm.k, gemm.token_rows = self._sorted_rows, x.shape[1], token_rows
        if self._both is None:
            gemm.gate.activation, gemm.scaling = activation, inner.scaling
            self._append_product(gemm, self._inner.data, self._first)
            gemm = describe_projection(self._inner.batched(), layer.down, ends)
        else:
            self._append_product(gemm, self._both, self._first)
            gemm = self._gate_for_second(self._both, activation, inner)
        # The first product has waited for the routing before it lets any later kernel start.
        self._append_product(gemm, self._products, self._second, settled_groups=True)
        rows = steps.describe_tokens(self._products)
        self._append("combine", abi.Combine(rows, routing, places.word, steps.describe_tokens(out)))

    def _gate_for_second(
        self, both: Layout, activation: abi.Struct, inner: abi.Struct
    ) -> abi.Struct:
        """Describes the second product. One that gathers its tokens can also gate them; any other
        gets a kernel before it."""
        down, ends, width = self._layer.down, self._ends, self._layer.sizes[2]
        is_gated = self._layer.is_gated
        if is_gated and self._second.gathers(self._program) and width * 2 % ALIGNMENT == 0:
            gate, up = (both.narrow(1, start, width) for start in (0, width))
            gemm = describe_projection(Quantized(gate, None, WIDE).batched(), down, ends)
            gemm.up_tokens, gemm.gate.activation = up.word, activation
            return gemm
        end = ends.narrow(0, ends.shape[0] - 1, 1)
        tokens = steps.describe_tokens(both)
        self._append("activate", abi.Activate(tokens, end.word, activation, inner, is_gated))
        return describe_projection(self._inner.batched(), down, ends)

    def _append(self, step: str, arguments: abi.Struct) -> None:
        kernels = ExpertKernels(self._program.target.arch)
        steps.append_simple(self._program, kernels, step, arguments)

    def _append_product(
        self, gemm: abi.Struct, out: Layout, product: _Product, **hints: bool
    ) -> None:
        gemm.out = steps.describe_output(out)
        short = product.problem.m <= product.token_rows * 3 // 4
        lower_gemm(
            self._program, gemm, product.problem, product.config, short_groups=short, **hints
        )

    def _wide(self, rows: int, columns: int) -> Layout:
        return self._program.scratch(Result.aligned((rows, columns), torch.bfloat16))

    def _rows(self, rows: int, columns: int, projection: Projection) -> Quantized:
        """What a product reads."""
        if projection.tokens.granularity is None:
            return Quantized(self._wide(rows, columns), None, WIDE)
        data, scale = map(self._program.scratch, _SEGMENTS.results(rows, columns))
        return Quantized(data, scale, _SEGMENTS.format)

    def _describe_rows(self, rows: Quantized, projection: Projection) -> abi.Struct:
        described = abi.Rows(rows.data.word, rows.data.strides[0])
        if rows.scale is not None:
            rule = projection.tokens
            described.scaling = steps.describe_scaling(
                rows.scale, rule.given, rule.request.largest_amax
            )
            described.rounds_up = rule.scale_rounding is not None
        return described


def _describe_routing(layer: ExpertLayer, first_token: int = 0) -> abi.Struct:
    top_k = layer.ids.shape[-1]
    ids, shares = (
        array.as_strided((array.numel(),), (1,)).narrow(0, first_token * top_k, top_k)
        for array in (layer.ids, layer.shares)
    )
    wide = ids.dtype == torch.int64
    views = (steps.describe_view(shares), abi.View())[:: -1 if layer.weighs_inputs else 1]
    return abi.Routing(ids.word, wide, *views, top_k, layer.sizes[0])


def _is_direct(layer: ExpertLayer, x: Layout) -> bool:
    """Its tokens stay wide, so it is not for layers that say how to quantise them."""
    (experts, hidden, width), tokens, top_k = layer.sizes, x.shape[0], layer.ids.shape[-1]
    repeats = tokens * (tokens - 1) * top_k**2 / (2 * experts)
    return (
        repeats * 3 * hidden * width <= _SORTING_BYTES
        and repeats <= tokens * top_k / 4
        and top_k <= _DIRECT_TOP_K
        and hidden % ALIGNMENT == width % ALIGNMENT == 0
        and is_aligned(x)
        and not settings.current.batch_invariant
        and all(
            weights.format.element == "e4m3"
            and not weights.format.is_microscaled
            and rule in (TokenRule("1x128"), TokenRule(None))
            for weights, _, rule in (layer.gate_up, layer.down)
        )
    )


def _append_direct(program: Program, layer: ExpertLayer, x: Layout, out: Layout) -> None:
    def describe(projection: Projection) -> abi.Struct:
        weights, bias = projection.weights, projection.biases
        row_shift = max(weights.format.block_rows.bit_length() - 1, 0)
        matrices = steps.describe_operand(weights, scaled_in_mainloop=False)
        return abi.Weights(matrices, row_shift, steps.describe_view(bias))

    inner = program.scratch(Result.aligned((layer.ids.numel(), layer.sizes[2]), torch.bfloat16))
    arguments = abi.Direct(
        *(steps.describe_tokens(x), _describe_routing(layer)),
        *(describe(layer.gate_up), describe(layer.down), abi.activation(layer.activation)),
        layer.is_gated,
        *(steps.describe_tokens(inner), steps.describe_tokens(out)),
    )
    steps.append_simple(program, ExpertKernels(program.target.arch), "direct", arguments)
