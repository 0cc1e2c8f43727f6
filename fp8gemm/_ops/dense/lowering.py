"""From a checked dense layer to its kernels. docs/layers.md has the picture."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..._core import dispatch as _dispatch
from ..._core.config import Config
from ..._core.dispatch.choice import coarse_m
from ..._core.kernels import abi
from ..._core.kernels.instance import ExpertKernels
from ..._core.problem import BLOCK, Problem, Variant, ceil_div
from ..._core.runtime import copies, steps
from ..._core.runtime.program import Evaluate, Program, Replace
from ..._formats.quantized import Format
from ..._support import settings
from ..._support.layout import Layout, Result, is_row_major
from ..experts import self_check as experts_check
from ..experts.check import Projection
from ..matmul import lowering
from ..matmul.check import Product, check_product
from ..quantize.check import check_cap, check_quantization
from .check import DenseLayer, Weights

_E4M3 = torch.float8_e4m3fn


class _Tokens(NamedTuple):
    """What a product reads: quantised values, or bf16 with an empty scale."""

    data: Layout
    scale: Layout
    global_scale: Layout | None = None

    @classmethod
    def wide(cls, data: Layout) -> _Tokens:
        return cls(data, data.as_strided((0,), (1,)))


def lower_dense(program: Program, layer: DenseLayer) -> None:
    """Raises Evaluate for what only the separate calls can do, such as copying scales."""
    if 0 in layer.x.shape or 0 in layer.out_shape or layer.channels == 0:
        raise Evaluate
    if needed := _copies_for(layer):
        raise Replace(needed)
    try:
        _Lowering(program, layer).run()
    except Replace:
        raise Evaluate from None


def gated_variant(plain: Variant, weights: Format, width: int) -> Variant | None:
    """The first product's, if its epilogue can do all that lies between the two."""
    if weights.is_microscaled or (
        weights.has_blocks and (weights.block_rows == 1 or width % BLOCK)
    ):
        return None
    return replace(plain, epilogue="gated", out_dtype="e4m3")


def _copies_for(layer: DenseLayer) -> copies.Copies:
    needed: copies.Copies = {}
    rows, norm = layer.x.as_rows(), layer.norm
    goes_to_product = layer.x_scale is not None or (
        norm is None and layer.first[0].token_granularity is None
    )
    if rows is None or (goes_to_product and not copies.K_LAST.is_met(rows)):
        needed["x"] = copies.aligned_copy
    if norm is not None and norm.weight.dtype not in (layer.x.dtype, torch.float32):
        needed["norm_weight"] = torch.Tensor.float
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
        self._first = _joined(layer.first)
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
            self._multiply(self._gate(tokens, layer.down), layer.down, out, residual)
        low, high = max(r.start for r in self._served), min(r.stop for r in self._served)
        program.rows_served = range(low, high)

    def _prepare_tokens(self) -> _Tokens:
        layer, weights, x = self._layer, self._first[0], self._x
        if layer.x_scale is not None:
            return _Tokens(x, layer.x_scale)
        granularity = weights.token_granularity
        if weights.format.is_microscaled and layer.norm is not None:
            job, x = check_quantization(x, _E4M3, "rowwise"), self._scratch(x.shape[1])
            lowering.lower_norm(self._program, layer.norm, job, x, None)
        if granularity is None:
            return _Tokens.wide(x)
        if weights.format.is_microscaled:
            job = check_quantization(
                x, _E4M3, granularity, None, None, weights.input_scale, layer.scale_rounding
            )
            data, scale = map(self._program.scratch, job.results)
            lowering.lower_quantization(self._program, job, data, scale)
            return _Tokens(data, scale, weights.input_scale)
        job = check_quantization(
            x, _E4M3, granularity, weights.input_scale, layer.amax_cap, None, layer.scale_rounding
        )
        data, scale = lowering.scratch_for(self._program, job)
        if layer.norm is None:
            lowering.lower_quantization(self._program, job, data, scale)
        else:
            lowering.lower_norm(self._program, layer.norm, job, data, scale)
        return _Tokens(data, scale)

    def _multiply_first(self, tokens: _Tokens, out: Layout, residual: Layout | None = None) -> None:
        start = 0
        for weights in self._first:
            channels = weights.data.shape[0]
            self._multiply(tokens, weights, out.narrow(1, start, channels), residual)
            start += channels

    def _multiply(
        self, tokens: _Tokens, weights: Weights, out: Layout, residual: Layout | None
    ) -> None:
        program, product = self._program, self._product(tokens, weights, out.dtype)
        problem, config = lowering.choose_for(program, product)
        if not lowering.can_store(program, config, out):
            raise Evaluate
        gemm = lowering.describe(program, product, problem, out)
        if residual is not None:
            gemm.addend, gemm.beta = steps.describe_output(residual), abi.real(1.0)
        self._append(gemm, product, problem, config)

    def _gate(self, tokens: _Tokens, down: Weights) -> _Tokens:
        layer, program, width = self._layer, self._program, self._layer.channels // 2
        scaling = abi.Scaling()
        if down.format.is_microscaled:
            inner = _Tokens.wide(self._scratch(width))
        else:
            shape = self._x.as_strided((self._rows, width), (width, 1))
            inner = _Tokens(
                *lowering.scratch_for(program, check_quantization(shape, _E4M3, "1x128"))
            )
            cap = check_cap(layer.amax_cap)
            scaling = steps.describe_scaling(inner.scale, down.input_scale, cap)
            if self._gate_in_epilogue(tokens, inner.data, scaling):
                return inner
        both = self._scratch(2 * width)
        self._multiply_first(tokens, both)
        rows = abi.Rows(
            inner.data.word, inner.data.strides[0], scaling, layer.scale_rounding is not None
        )
        job = abi.Activate(steps.describe_tokens(both), 0, abi.ACTIVATIONS[layer.activation], rows)
        steps.append_simple(program, ExpertKernels(program.target.arch), "activate", job, _set_rows)
        experts_check.guard(program)
        return inner

    def _gate_in_epilogue(self, tokens: _Tokens, out: Layout, scaling: abi.Struct) -> bool:
        """The tables say for which sizes. Its bits are other ones than the separate gate's."""
        if len(self._first) != 1 or settings.current.batch_invariant or self._layer.scale_rounding:
            return False
        program, width = self._program, out.shape[1]
        product = self._product(tokens, self._first[0], torch.bfloat16)
        variant = gated_variant(product.variant, product.b.format, width)
        if variant is None or product.a.format.has_blocks != product.b.format.has_blocks:
            return False
        if product.is_block_scaled and copies.for_block_scales(product):
            return False
        problem = replace(product.problem(variant), n=width)
        if not _dispatch.is_served(problem, program.target):
            self._served.append(_dispatch.rows_unserved(problem, program.target))
            return False
        projection = Projection(product.b, product.bias, None)
        gemm = steps.describe_gated(product.a, projection, None)
        gemm.gate.activation = abi.ACTIVATIONS[self._layer.activation]
        gemm.out, gemm.scaling = steps.describe_output(out), scaling
        self._append(gemm, product, problem, _dispatch.choose(problem, program.target).config)
        return True

    def _append(self, gemm: abi.Struct, product: Product, problem: Problem, config: Config) -> None:
        lowering.lower_gemm(self._program, gemm, problem, config, prefetch_bytes=steps.GAP_BYTES)
        self._served.append(lowering.rows_served(self._program, product, problem))

    def _product(self, tokens: _Tokens, weights: Weights, dtype: torch.dtype) -> Product:
        scale = weights.scale if weights.format.is_microscaled else weights.scale.t()
        return check_product(
            *(tokens.data, weights.data.t(), tokens.scale, scale, weights.bias, None, dtype),
            self._layer.use_fast_accum,
            global_a=tokens.global_scale,
            global_b=weights.global_scale,
            mat2_dtype=weights.format.fp6,
            rounds_tokens=weights.activations == "fp8",
        )

    def _scratch(self, columns: int) -> Layout:
        """Rows of bf16, with room for the most that share a plan."""
        whole = Result.aligned((coarse_m(self._rows), columns), torch.bfloat16)
        return self._program.scratch(whole).narrow(0, 0, self._rows)


def _set_rows(activate: Any, rows: int) -> None:
    activate.both.rows = rows


def _joined(parts: tuple[Weights, ...]) -> tuple[Weights, ...]:
    """As one matrix, if they lie in memory as one would."""
    if len(parts) == 1 or any(part.global_scale is not None for part in parts):
        return parts
    if not any(_scales_line_up(parts, rows) for rows in (1, BLOCK)):
        return parts
    biases = [part.bias for part in parts]
    data, scale = _stacked([p.data for p in parts]), _stacked([p.scale for p in parts])
    bias = _stacked(biases) if all(b is not None and b.dim() == 1 for b in biases) else None
    if data is None or scale is None or (bias is None and any(b is not None for b in biases)):
        return parts
    return (parts[0]._replace(data=data, scale=scale, bias=bias),)


def _scales_line_up(parts: tuple[Weights, ...], block_rows: int) -> bool:
    sizes = [part.data.shape[0] for part in parts]
    if any(size % block_rows for size in sizes[:-1]):
        return False
    if parts[0].format.is_microscaled:
        return block_rows == BLOCK
    return all(
        part.scale.dim() == 2
        and part.scale.shape[0] == ceil_div(size, block_rows)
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
