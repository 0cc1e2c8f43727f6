"""From a checked mixture-of-experts layer to its kernels. docs/experts.md has the picture."""

from __future__ import annotations

import torch

from ..._core import dispatch
from ..._core.kernels import abi
from ..._core.kernels.instance import ExpertKernels
from ..._core.runtime import shape_log, steps
from ..._core.runtime.program import Program
from ..._formats.granularities import BLOCK, WIDE
from ..._formats.quantized import Quantized
from ..._support.layout import Layout, Result, ceil_div, is_aligned, round_up
from ..matmul.check import Projection
from ..matmul.lowering import beside_its_tokens
from ..quantize.check import Quantization
from ..quantize.lowering import append_quantizer, scratch_for
from .check import ExpertLayer
from .choice import ROWS, choose_products, is_direct
from .products import WARP_ROWS, Products

SCRATCH_LIMIT = 3 << 29  # More tokens than fit in this are taken a part at a time.
_MOST_PAIRS = 1 << 17  # In one part. Every block of the first kernel counts them all.


def lower_routed(program: Program, layer: ExpertLayer, x: Layout, out: Layout) -> None:
    """`x` and `out` are the tokens and the result as matrices with contiguous rows."""
    tokens = x.shape[0]
    if is_direct(layer, tokens, program.target):
        _append_direct(program, layer, x, out)
        return
    alike = dispatch.coarse_range(tokens)
    may_share = layer.x_scale is None and not is_direct(layer, alike[0], program.target)
    layer = _beside_their_tokens(program, layer)
    most = max(_most_rows(layer) // layer.top_k, 1)
    if alike[-1] <= most:
        part = _RoutedPart(program, layer, alike[-1], x)
        part.append(x, out, 0, program.open_rows(tokens))
        if may_share and not shape_log.is_on():
            program.rows_served = alike
        return
    size = ceil_div(tokens, ceil_div(tokens, most))
    part = _RoutedPart(program, layer, size, x)
    for first in range(0, tokens, size):
        count = min(size, tokens - first)
        part.append(x.narrow(0, first, count), out.narrow(0, first, count), first, count)


def lower_batched(program: Program, layer: ExpertLayer, out: Layout) -> None:
    """For tokens that come in a batch for each expert. A part is a window of every batch."""
    layer, (experts, room, _) = _beside_their_tokens(program, layer), layer.x.shape
    size = ceil_div(room, ceil_div(room, max(_most_rows(layer) // experts, 1)))
    expected = experts * min(layer.expected_rows or size, size)
    chosen = choose_products(layer, expected, program.target)
    products = Products(program, layer, chosen, experts * size)
    rows = products.new_tokens(products.rows)
    for first in range(0, room, size):
        x, results = (_window(each, first, min(size, room - first)) for each in (layer.x, out))
        counts = layer.counts.word, experts, first, products.alignment
        join = abi.Join(
            abi.Input(x, _describe_scale(layer, first)),
            abi.Batches(*counts, layer.x.strides[0]),
            products.describe_rows(rows, layer.gate_up),
            products.ends.word,
        )
        _append(program, "join", join)
        wide = products.append(rows)
        _append(program, "split", abi.Split(wide, abi.Batches(*counts, out.strides[0]), results))


class _RoutedPart:
    """The kernels and temporary memory for up to so many tokens."""

    def __init__(self, program: Program, layer: ExpertLayer, tokens: int, x: Layout) -> None:
        self._program, self._layer, pairs = program, layer, tokens * layer.top_k
        chosen = choose_products(layer, pairs, program.target)
        products = self._products = Products(program, layer, chosen, pairs)
        self._places, self._sources, self._tokens = products.new_integers(pairs), None, None
        self._by_row = None
        if chosen[0].takes_whole_rows and layer.gate_up.tokens.given is None:
            self._by_row = scratch_for(program, ROWS, tokens, x.shape[1])
        if layer.weighs_inputs or not chosen[0].gathers(program.target):
            self._tokens = products.new_tokens(products.rows)
            return
        self._sources = products.new_integers(products.rows)
        is_ready = layer.gate_up.tokens.granularity is None and x.dtype == torch.bfloat16
        if not (is_ready and is_aligned(x)):
            self._tokens = products.new_tokens(round_up(tokens, WARP_ROWS), padded=True)

    def append(self, x: Layout, out: Layout, first_token: int, count: int) -> None:
        """`count` may be an open word."""
        program, layer, products = self._program, self._layer, self._products
        routing, places = _describe_routing(layer, first_token), self._places.word
        given = abi.Input(_describe_tokens(x, count), _describe_scale(layer, first_token))
        if self._by_row is not None:
            given = self._append_quantizer(x, self._by_row, count)
        tokens, packed = Quantized(x, None, WIDE), abi.Rows()
        if self._tokens is not None:
            tokens, packed = self._tokens, products.describe_rows(self._tokens, layer.gate_up)
        scatter = abi.Scatter(
            given, routing, products.alignment, packed, products.ends.word, places
        )
        if self._sources is None:
            _append(program, "scatter", scatter)
        else:
            _append(program, "route", abi.Route(scatter, self._sources.word, layer.top_k))
        rows = products.append(tokens, self._sources)
        _append(
            program, "combine", abi.Combine(rows, routing, places, _describe_tokens(out, count))
        )

    def _append_quantizer(self, x: Layout, to: Quantized, count: int) -> abi.Struct:
        """Scatter finds only the scales of segments, but passes any others on."""
        request = self._layer.gate_up.tokens.request._replace(granularity=ROWS.granularity)
        job = Quantization(x, None, request)
        append_quantizer(self._program, job, to.data, to.scale, open_rows=count)
        return abi.Input(_describe_tokens(to.data, count), steps.describe_view(to.batched().scale))


def _beside_their_tokens(program: Program, layer: ExpertLayer) -> ExpertLayer:
    gate_up, down = (beside_its_tokens(program, each) for each in (layer.gate_up, layer.down))
    return layer._replace(gate_up=gate_up, down=down)


def _most_rows(layer: ExpertLayer) -> int:
    experts, hidden, width = layer.sizes
    row_bytes = 4 * round_up(hidden, BLOCK) + 6 * round_up(width, BLOCK)  # At most.
    return min(SCRATCH_LIMIT // row_bytes - experts * WARP_ROWS, _MOST_PAIRS)


def _append(program: Program, step: str, arguments: abi.Struct) -> None:
    steps.append_simple(program, ExpertKernels(program.target.arch), step, arguments)


def _describe_tokens(matrices: Layout, count: int) -> abi.Struct:
    """FP8 has no type there: its scales tell it apart."""
    kind = abi.DATA_TYPES.get(matrices.dtype, 0)
    return abi.Tokens(matrices.word, kind, matrices.strides[-2], count, matrices.shape[-1])


def _window(batches: Layout, first: int, count: int) -> abi.Struct:
    return _describe_tokens(batches.narrow(1, first, count), count)


def _describe_scale(layer: ExpertLayer, first_token: int) -> abi.Struct:
    described = abi.View.from_buffer_copy(steps.describe_view(layer.x_scale))
    described.data += first_token * described.row_stride * torch.float32.itemsize
    return described


def _describe_routing(layer: ExpertLayer, first_token: int = 0) -> abi.Struct:
    top_k = layer.top_k
    ids, shares = (
        array.as_strided((array.numel(),), (1,)).narrow(0, first_token * top_k, top_k)
        for array in (layer.ids, layer.shares)
    )
    wide = ids.dtype == torch.int64
    views = (steps.describe_view(shares), abi.View())[:: -1 if layer.weighs_inputs else 1]
    return abi.Routing(ids.word, wide, *views, top_k, layer.sizes[0])


def _append_direct(program: Program, layer: ExpertLayer, x: Layout, out: Layout) -> None:
    def describe(projection: Projection) -> abi.Struct:
        weights, bias = projection.weights, projection.biases
        row_shift = max(weights.format.block_rows.bit_length() - 1, 0)
        matrices = steps.describe_operand(weights, scaled_in_mainloop=False)
        return abi.Weights(matrices, row_shift, steps.describe_view(bias))

    form = layer.down.weights.format
    inner = program.scratch(Result.aligned((layer.ids.numel(), layer.sizes[2]), torch.bfloat16))
    arguments = abi.Direct(
        x=steps.describe_tokens(x),
        routing=_describe_routing(layer),
        gate_up=describe(layer.gate_up),
        down=describe(layer.down),
        micro_block=form.block_depth * form.is_microscaled,
        activation=abi.activation(layer.activation),
        is_gated=layer.is_gated,
        inner=steps.describe_tokens(inner),
        out=steps.describe_tokens(out),
    )
    _append(program, "direct", arguments)
