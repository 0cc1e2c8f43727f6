"""The middle of an expert layer: from rows that are sorted by expert to their results."""

from __future__ import annotations

import torch

from ..._core.kernels import abi
from ..._core.kernels.instance import ExpertKernels
from ..._core.runtime import steps
from ..._core.runtime.program import Program
from ..._formats.granularities import BLOCK, WIDE
from ..._formats.quantized import Quantized
from ..._support.layout import ALIGNMENT, Layout, Result, round_up
from ..matmul.check import Projection
from ..matmul.lowering import describe_inner, describe_projection, lower_gemm
from .check import ExpertLayer
from .choice import ROWS, SEGMENTS, Product

WARP_ROWS = 16  # Groups of whole ones are stored by TMA throughout.
# With more, they crowd L2, and weights that ask to be evicted first cost 3% in place of gaining 5.
_FEW_RESULTS = 24 << 20


class Products:
    """Both products and the activation, with temporary memory for up to so many pairs."""

    def __init__(
        self, program: Program, layer: ExpertLayer, chosen: tuple[Product, Product], pairs: int
    ) -> None:
        self._program, self._layer, (self._first, self._second) = program, layer, chosen
        experts, hidden, width = layer.sizes
        self.alignment = 1 if self._first.config.transposed else WARP_ROWS
        self.rows = round_up(pairs + (self.alignment - 1) * min(experts, pairs), WARP_ROWS)
        self.ends = self.new_integers(experts)
        channels = (1 + layer.is_gated) * width
        self._both = None if self._first.has_gate else self._wide(self.rows, channels)
        self._inner = self._new_rows(self.rows, width, layer.down)
        self._results = self._wide(self.rows, hidden)

    def new_integers(self, count: int) -> Layout:
        return self._program.scratch(Result.contiguous((count,), torch.int32))

    def new_tokens(self, rows: int, padded: bool = False) -> Quantized:
        """Room for what the first product reads. To gather them, it needs whole blocks."""
        hidden = self._layer.sizes[1]
        return self._new_rows(rows, round_up(hidden, BLOCK if padded else 1), self._layer.gate_up)

    @staticmethod
    def describe_rows(rows: Quantized, projection: Projection) -> abi.Struct:
        described = abi.Rows(rows.data.word, rows.data.strides[0])
        if rows.scale is not None:
            rule = projection.tokens
            described.scaling = steps.describe_scaling(
                rows.scale, rule.given, rule.request.largest_amax
            )
            described.rounds_up = rule.scale_rounding is not None
        return described

    def append(self, tokens: Quantized, sources: Layout | None = None) -> abi.Struct:
        """Returns the results. `sources` say which token each row has, unless that is its own."""
        layer, activation = self._layer, abi.activation(self._layer.activation)
        describe = describe_inner if self._both is None else describe_projection
        if self._first.takes_whole_rows:  # All of a row's segments have the same scale.
            tokens = Quantized(tokens.data, tokens.scale.narrow(1, 0, 1), ROWS.format)
        gemm = describe(tokens.batched(), layer.gate_up, self.ends)
        gemm.a.rows, gemm.k, gemm.token_rows = self.rows, layer.sizes[1], steps.word_of(sources)
        inner = self.describe_rows(self._inner, layer.down)
        if self._both is None:
            gemm.gate.activation, gemm.scaling = activation, inner.scaling
            self._append_product(gemm, self._inner.data, self._first)
            gemm = describe_projection(self._inner.batched(), layer.down, self.ends)
        else:
            self._append_product(gemm, self._both, self._first)
            gemm = self._gate_for_second(self._both, activation, inner)
        # The first product has waited for the routing before it lets any later kernel start.
        self._append_product(gemm, self._results, self._second, settled_groups=True)
        return steps.describe_tokens(self._results)

    def _gate_for_second(
        self, both: Layout, activation: abi.Struct, inner: abi.Struct
    ) -> abi.Struct:
        """Describes the second product. One that gathers its tokens can also gate them; any other
        gets a kernel before it."""
        program, down, ends = self._program, self._layer.down, self.ends
        width, is_gated = self._layer.sizes[2], self._layer.is_gated
        if is_gated and self._second.gathers(program.target) and width * 2 % ALIGNMENT == 0:
            gate, up = (both.narrow(1, start, width) for start in (0, width))
            gemm = describe_projection(Quantized(gate, None, WIDE).batched(), down, ends)
            gemm.up_tokens, gemm.gate.activation = up.word, activation
            return gemm
        end = ends.narrow(0, ends.shape[0] - 1, 1)
        job = abi.Activate(steps.describe_tokens(both), end.word, activation, inner, is_gated)
        steps.append_simple(program, ExpertKernels(program.target.arch), "activate", job)
        return describe_projection(self._inner.batched(), down, ends)

    def _append_product(
        self, gemm: abi.Struct, out: Layout, product: Product, **hints: bool
    ) -> None:
        gemm.out = steps.describe_output(out)
        short = product.problem.m <= product.token_rows * 3 // 4
        short &= self._results.numel() < _FEW_RESULTS
        lower_gemm(
            self._program, gemm, product.problem, product.config, short_groups=short, **hints
        )

    def _wide(self, rows: int, columns: int) -> Layout:
        return self._program.scratch(Result.aligned((rows, columns), torch.bfloat16))

    def _new_rows(self, rows: int, columns: int, projection: Projection) -> Quantized:
        if projection.tokens.granularity is None:
            return Quantized(self._wide(rows, columns), None, WIDE)
        data, scale = map(self._program.scratch, SEGMENTS.results(rows, columns))
        return Quantized(data, scale, SEGMENTS.format)
