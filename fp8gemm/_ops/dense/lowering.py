"""From a checked dense layer to its kernels. docs/layers.md has the picture."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import torch

from ..._core import dispatch
from ..._core.config import Config
from ..._core.dispatch.choice import coarse_m
from ..._core.kernels import abi
from ..._core.problem import Problem
from ..._core.runtime import copies, steps
from ..._core.runtime.program import Evaluate, Program, Replace
from ..._formats.granularities import BLOCK, MICRO_BLOCKS, ROUNDABLE
from ..._formats.inference import read_quantized
from ..._formats.quantized import Quantized
from ..._formats.request import Request
from ..._support import settings
from ..._support.layout import Layout, Result, ceil_div, is_row_major
from ..matmul import lowering
from ..matmul.check import Product, Projection, check_product
from ..matmul.copies import for_block_scales
from ..matmul.inner import append_activation
from ..norm.lowering import LONGEST_ROW, append_norm, copies_for
from ..quantize.check import Quantization
from ..quantize.lowering import append_quantizer, scratch_for
from .check import DenseLayer

_FEWEST_GATED_TOKENS = 128  # In a sample. Each is a batch of the product, with tiles of its own.


def lower_dense(program: Program, layer: DenseLayer) -> None:
    """Raises Evaluate for what only the separate calls can do, such as copying scales."""
    if 0 in layer.x.shape or 0 in layer.out_shape or layer.channels == 0:
        raise Evaluate
    rule = layer.first[0].tokens
    finds_global_scale = rule.granularity == "nvfp4" and rule.given is None
    if finds_global_scale or (layer.norm and layer.x.shape[-1] > LONGEST_ROW):
        raise Evaluate
    if needed := _copies_for(layer):
        raise Replace(needed)
    try:
        _Lowering(program, layer).run()
    except Replace:
        raise Evaluate from None


def _copies_for(layer: DenseLayer) -> copies.Copies:
    rows, norm = layer.x.as_rows(), layer.norm
    needed = copies_for(layer.x, norm, is_readable=rows is not None)
    goes_to_product = layer.x_scale is not None or (
        norm is None and layer.first[0].tokens.granularity is None
    )
    if rows is not None and goes_to_product and not copies.K_LAST.is_met(rows):
        needed["x"] = copies.aligned_copy
    if layer.beside is not None and layer.beside.as_rows() is None:
        needed["beside"] = copies.materialised
    if layer.residual is not None:
        residual = layer.residual.as_rows()
        if residual is None or not is_row_major(residual):
            needed["residual"] = copies.materialised
    return needed


class _Lowering:
    def __init__(self, program: Program, layer: DenseLayer) -> None:
        self._program, self._layer = program, layer
        self._x: Layout = layer.x.as_rows()
        self._rows = self._x.shape[0]
        self._first = [lowering.beside_its_tokens(program, p) for p in _joined(layer.first)]
        self._served: list[range] = []  # The numbers of rows that each choice also holds for.

    def run(self) -> None:
        layer, program = self._layer, self._program
        out = program.results[0].as_rows()
        assert out is not None
        residual = None if layer.residual is None else layer.residual.as_rows()
        tokens = self._prepare_tokens()
        if layer.down is None:
            self._multiply_first(tokens, out, residual)
        else:
            down = lowering.beside_its_tokens(program, layer.down)
            self._multiply(self._activate(tokens, down), down, out, residual)
        by_sample = (layer.gate, *((layer.norm.scale, layer.norm.shift) if layer.norm else ()))
        if any(by_sample):
            return
        low, high = max(r.start for r in self._served), min(r.stop for r in self._served)
        program.rows_served = range(low, high)

    def _prepare_tokens(self) -> Quantized:
        program, layer, rule, x = self._program, self._layer, self._first[0].tokens, self._x
        norm = layer.norm
        if layer.x_scale is not None:
            return read_quantized(("x", "x_scale"), x, layer.x_scale, None)
        if norm is not None and self._first[0].weights.format.is_microscaled:
            job, x = Quantization(x, None, Request("rowwise")), self._scratch(x.shape[1])
            append_norm(program, norm, job, x, None)
            norm = None
        if rule.granularity is None:
            return Quantized(x, None, rule.wide_format)
        job = Quantization(x, rule.given, rule.request)
        tokens = scratch_for(program, job.request, *x.shape)
        if norm is None:
            append_quantizer(program, job, tokens.data, tokens.scale)
        else:
            append_norm(program, norm, job, tokens.data, tokens.scale)
        return tokens._replace(global_scale=rule.given) if tokens.format.is_microscaled else tokens

    def _multiply_first(
        self, tokens: Quantized, out: Layout, residual: Layout | None = None
    ) -> None:
        if residual is not None and len(self._first) > 1:
            raise Evaluate
        start = 0
        for projection in self._first:
            channels = projection.weights.data.shape[0]
            self._multiply(tokens, projection, out.narrow(1, start, channels), residual)
            start += channels

    def _multiply(
        self, tokens: Quantized, projection: Projection, out: Layout, residual: Layout | None
    ) -> None:
        program, product = self._program, self._product(tokens, projection, out.dtype)
        gate = None if residual is None else self._layer.gate
        if gate is not None:
            assert residual is not None
            if (gate := gate.as_rows()) is None or settings.current.batch_invariant:
                raise Evaluate
            product = _by_sample(product, gate.shape[0])
            out, residual = (
                each.unflatten(0, (product.batches, product.out_shape[1]))
                for each in (out, residual)
            )
        problem, config = lowering.choose_for(program, product)
        if not lowering.can_store(program, config, out):
            raise Evaluate
        gemm = lowering.describe(program, product, problem, out)
        if residual is not None:
            gemm.addend, gemm.beta = steps.describe_output(residual), abi.real(1.0)
        if gate is not None:
            if not program.target.arch.family(config).has_channel_factors:
                raise Evaluate
            gemm.channel_factors = steps.describe_view(gate.unsqueeze(1))
        self._append(gemm, product, problem, config)

    def _activate(self, tokens: Quantized, down: Projection) -> Quantized:
        layer, program, rule = self._layer, self._program, down.tokens
        width, scaling = layer.channels // (1 + layer.is_gated), abi.Scaling()
        start = 0 if layer.beside is None else layer.beside.shape[-1]
        if rule.granularity in MICRO_BLOCKS:
            raise Evaluate
        if rule.granularity is None:
            inner = Quantized(self._scratch(width), None, rule.wide_format)
        else:  # A fixed scale, too, is written out for every segment.
            inner = scratch_for(program, Request("1x128"), self._rows, start + width)
        out, scale = inner.data, inner.scale
        if layer.beside is not None:
            if start % BLOCK or not start or rule.granularity != "1x128":
                raise Evaluate
            job = Quantization(layer.beside.as_rows(), None, rule.request)
            append_quantizer(program, job, out, scale)
            out, scale = (
                out.narrow(1, start, width),
                scale.narrow(1, start // BLOCK, ceil_div(width, BLOCK)),
            )
        if scale is not None:
            scaling = steps.describe_scaling(scale, rule.given, rule.request.largest_amax)
            if rule.scale_rounding is None and self._in_epilogue(tokens, out, scaling):
                return inner
        self._multiply_first(tokens, wide := self._scratch(layer.channels))
        rounds_up = rule.scale_rounding is not None
        append_activation(program, wide, layer.activation, out, scaling, rounds_up)
        return inner

    def _in_epilogue(self, tokens: Quantized, out: Layout, scaling: abi.Struct) -> bool:
        """Has the first product activate and quantise its results, where that pays."""
        if len(self._first) != 1:
            return False
        program, width, is_gated = self._program, out.shape[1], self._layer.is_gated
        product = self._product(tokens, self._first[0], torch.bfloat16)
        variant = lowering.fused_variant(product.variant, product.b.format, width, is_gated)
        if variant is None or product.a.format.has_blocks != product.b.format.has_blocks:
            return False
        if product.is_block_scaled and for_block_scales(product):
            return False
        problem = replace(product.problem(variant), n=width)
        pays, rows = lowering.fusion_pays(problem, program.target)
        self._served.append(rows)
        if not pays:
            return False
        gemm = lowering.describe_inner(product.a, self._first[0], None, is_gated)
        gemm.gate.activation = abi.activation(self._layer.activation)
        gemm.out, gemm.scaling = steps.describe_output(out), scaling
        self._append(gemm, product, problem, dispatch.choose(problem, program.target).config)
        return True

    def _append(self, gemm: abi.Struct, product: Product, problem: Problem, config: Config) -> None:
        lowering.lower_gemm(self._program, gemm, problem, config, prefetch_bytes=steps.GAP_BYTES)
        self._served.append(lowering.rows_served(self._program, product, problem))

    def _product(self, tokens: Quantized, projection: Projection, dtype: torch.dtype) -> Product:
        (weights, bias, _), none = projection, tokens.data.as_strided((0,), (1,))
        if weights.scale is None:
            shape = (self._rows, weights.data.shape[0])
            return Product(tokens.batched(), weights.batched(), projection.biases, shape, dtype)
        scale = weights.scale if weights.format.is_microscaled else weights.scale.t()
        return check_product(
            *(tokens.data, weights.data.t(), tokens.scale or none, scale, bias, None, dtype),
            self._layer.use_fast_accum,
            global_a=tokens.global_scale,
            global_b=weights.global_scale,
            mat2_dtype=weights.format.fp6,
            rounds_tokens=tokens.format == ROUNDABLE,
        )

    def _scratch(self, columns: int) -> Layout:
        """Rows of bf16, with room for the most that share a plan."""
        whole = Result.aligned((coarse_m(self._rows), columns), torch.bfloat16)
        return self._program.scratch(whole).narrow(0, 0, self._rows)


def _by_sample(product: Product, samples: int) -> Product:
    """With a batch for each, so that no tile has tokens of two."""
    tokens, channels = product.out_shape
    sizes, a = (samples, tokens // samples), product.a
    if samples > 1:
        if sizes[1] < _FEWEST_GATED_TOKENS or product.b.format.is_microscaled:
            raise Evaluate
        a = a.map(lambda t: t.squeeze(0).unflatten(0, sizes) if t.shape[1] == tokens else t)
    return product._replace(a=a, out_shape=(*sizes, channels), batches=samples)


def _joined(parts: tuple[Projection, ...]) -> tuple[Projection, ...]:
    """As one matrix, if they lie in memory as one would."""
    weights, biases, _ = zip(*parts, strict=True)
    if len(parts) == 1 or any(each.global_scale is not None for each in weights):
        return parts
    if not any(_scales_line_up(weights, rows) for rows in (1, BLOCK)):
        return parts
    data, scale = _stacked([w.data for w in weights]), _stacked([w.scale for w in weights])
    bias = _stacked(list(biases)) if all(b is not None and b.dim() == 1 for b in biases) else None
    if data is None or scale is None or (bias is None and any(b is not None for b in biases)):
        return parts
    whole = read_quantized(("weights", "their scale"), data, scale, None)
    return (Projection(whole, bias, parts[0].tokens),)


def _scales_line_up(parts: tuple[Quantized, ...], block_rows: int) -> bool:
    sizes = [part.data.shape[0] for part in parts]
    if any(size % block_rows for size in sizes[:-1]):
        return False
    if parts[0].format.is_microscaled:
        return block_rows == BLOCK
    return all(
        part.scale.shape[0] == ceil_div(size, block_rows)
        and (block_rows == 1 or part.format.has_blocks)
        for part, size in zip(parts, sizes, strict=True)
    )


def _stacked(parts: list[Any]) -> Layout | None:
    first: Layout = parts[0]
    for earlier, later in itertools.pairwise(parts):
        alike = (later.dtype, later.shape[1:]) == (first.dtype, first.shape[1:])
        follows = later.word == earlier.word + earlier.numel() * earlier.itemsize
        if not (alike and follows and earlier.is_contiguous() and later.is_contiguous()):
            return None
    whole = Result.contiguous((sum(part.shape[0] for part in parts), *first.shape[1:]), first.dtype)
    return first.as_strided(whole.shape, whole.strides)
