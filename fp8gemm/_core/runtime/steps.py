"""Appends single kernels to a program: from layouts to the structs of the C interface."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._formats.elements import depth
from ..._formats.quantized import Operand
from ..._ops.dense.check import Norm
from ..._ops.experts.check import Projection
from ..._ops.matmul.check import Product
from ..._ops.quantize.check import Quantization
from ..._support import settings
from ..._support.layout import ALIGNMENT, Layout, Result, batch_stride, is_aligned, pitch
from ..build import BuildError
from ..config import Config
from ..dispatch.choice import coarse_m
from ..kernels import abi
from ..kernels.instance import Kernel, NormKernel, Quantizers, Unit
from ..kernels.target import Target
from ..problem import MAX_DIMENSION, Problem, Variant
from . import library, shape_log
from .library import Library
from .program import Program, Step, is_input

_LONGEST_ROW = 32768  # What one block of the rowwise quantiser can hold in its registers.
LONGEST_NORMALISED_ROW = 16384
GAP_BYTES = 5 << 20  # Memory idles for about a microsecond between two products.


class _Launch(NamedTuple):
    config: Config
    problem: Problem

    def __str__(self) -> str:
        return f"{self.config} on {self.problem}"


def describe_product(program: Program, product: Product, out: Layout) -> abi.Struct:
    """`beta` multiplies the output's old values."""
    in_mainloop = product.is_block_scaled
    output = describe_output(out)
    return abi.Gemm(
        a=describe_operand(product.a, in_mainloop),
        b=describe_operand(product.b, in_mainloop),
        k=depth(product.a.data),
        batches=product.batches,
        groups=word_of(product.groups),
        out=output,
        alpha=program.scalar("alpha", 1.0),
        bias=describe_view(product.bias),
        beta=program.scalar("beta", 0.0),
        addend=output,
        result_scale=word_of(product.scale_result),
    )


def describe_projection(tokens: Operand, projection: Projection, ends: Layout | None) -> abi.Struct:
    weights, bias, _ = projection
    return abi.Gemm(
        a=describe_operand(tokens, scaled_in_mainloop=tokens.format.has_blocks),
        b=describe_operand(weights, scaled_in_mainloop=weights.format.has_blocks),
        k=tokens.data.shape[2],
        batches=weights.data.shape[0],
        groups=word_of(ends),
        alpha=abi.real(1.0),
        bias=describe_view(bias),
    )


def describe_tokens(matrix: Layout) -> abi.Struct:
    return abi.Tokens(matrix.word, abi.DATA_TYPES[matrix.dtype], matrix.strides[0], *matrix.shape)


def describe_gated(tokens: Operand, projection: Projection, ends: Layout | None) -> abi.Struct:
    """All but its activation and its results."""
    weights, bias, _ = projection
    width = weights.data.shape[1] // 2

    def half(array: Layout | None, index: int, axis: int = 1) -> Layout | None:
        if array is None or array.shape[axis] == 1:
            return array
        return array.narrow(axis, index * array.shape[axis] // 2, array.shape[axis] // 2)

    gate, up = (
        weights._replace(
            data=weights.data.narrow(1, i * width, width), scale=half(weights.scale, i)
        )
        for i in range(2)
    )
    gemm = describe_projection(tokens, Projection(gate, half(bias, 0, 2), None), ends)
    gemm.gate.up = describe_operand(up, weights.format.has_blocks)
    gemm.gate.up_bias = describe_view(half(bias, 1, 2))
    return gemm


def append_product(
    program: Program, gemm: abi.Struct, problem: Problem, config: Config, **hints: int
) -> None:
    """`hints` are further fields of Options."""
    try:
        found, options = _product_step(program.target, program.device, problem.variant, config)
    except BuildError as error:
        kernel = Kernel.serving(program.target.arch, problem.variant, config)
        command = shape_log.build_command(problem, program.target)
        raise BuildError(
            f"{problem} needs the kernel {kernel.name}, but {error}\nWhere there is a compiler, "
            f"`{command}` puts the tables' choice into the kernel cache."
        ) from None
    if hints:
        options = abi.Options.from_buffer_copy(options)
        for name, value in hints.items():
            setattr(options, name, value)
    set_rows = _set_rows_and_pitch if _has_dense_columns(gemm.a) else _set_product_rows
    program.append(Step(found, "gemm", gemm, options, _Launch(config, problem), set_rows))


def append_quantizer(program: Program, job: Quantization, data: Layout, scale: Layout) -> None:
    x, given, request = job
    rows, k = x.shape
    whole_rows = request.granularity == "rowwise" or rows == 1
    one_pass = request.granularity not in ("tensorwise", "rowwise") or (
        whole_rows and k <= _LONGEST_ROW and (rows == 1 or x.strides[0] != 1)
    )
    arguments = describe_job(job, data, scale)
    if not one_pass and given is None:
        magnitudes = Result.contiguous((coarse_m(scale.numel()),), torch.int32)
        arguments.magnitudes = program.scratch(magnitudes).word
    append_simple(program, Quantizers(program.target.arch), "quantize", arguments, _set_job_rows)


def append_norm(
    program: Program, norm: Norm, job: Quantization, data: Layout, scale: Layout | None
) -> None:
    weight = (norm.weight.word, abi.DATA_TYPES[norm.weight.dtype])
    arguments = abi.NormJob(describe_job(job, data, scale), *weight, abi.real(norm.epsilon))
    append_simple(program, NormKernel(program.target.arch), "norm", arguments, _set_norm_rows)


def append_simple(
    program: Program,
    unit: Unit,
    step: str,
    arguments: abi.Struct,
    set_rows: Callable[[Any, int], None] | None = None,
) -> None:
    """For a kernel that has no configuration."""
    try:
        found = library.load(unit)
    except BuildError as error:
        raise BuildError(
            f"the call needs the library {unit.name}, but {error}\nWhere there is a compiler, "
            f"`fp8gemm build --arch {unit.arch.name}` puts it into the kernel cache."
        ) from None
    overlap = settings.current.dependent_launch and unit.arch.has_dependent_launch
    options = abi.Options(program.target.sm_count, program.device, overlap)
    program.append(Step(found, step, arguments, options, f"the kernel {step}", set_rows))


def word_of(layout: Layout | None) -> int:
    return 0 if layout is None else layout.word


def tma_can_store(out: Layout) -> bool:
    """It writes whole 16-byte units, so rows must end on one."""
    return out.shape[-1] * out.dtype.itemsize % ALIGNMENT == 0 and is_aligned(out)


def describe_output(out: Layout) -> abi.Struct:
    return abi.Output(out.word, pitch(out), 1, batch_stride(out), tma_can_store(out))


def describe_operand(operand: Operand, scaled_in_mainloop: bool) -> abi.Struct:
    data, scale, form, global_scale = operand
    if scale is None:
        scales = _ABSENT, describe_view(global_scale)
    elif form.is_microscaled:
        microscales = abi.View(scale.word, batch_stride=scale.strides[0] * (scale.shape[0] != 1))
        scales = microscales, describe_view(global_scale)
    else:
        view = describe_view(scale)
        scales = (view, _ABSENT) if scaled_in_mainloop else (_ABSENT, view)
    size = data.dtype.itemsize
    return abi.Operand(
        data.word, data.shape[1], pitch(data) * size, batch_stride(data) * size, *scales
    )


def describe_view(values: Layout | None) -> abi.Struct:
    """For (batches, rows, columns), or for one element. A size of 1 broadcasts."""
    if values is None:
        return _ABSENT
    if len(values.shape) != 3:
        return abi.View(values.word, abi.DATA_TYPES[values.dtype])
    (batches, rows, columns), (outer, down, across) = values.shape, values.strides
    steps = down * (rows != 1), across * (columns != 1), outer * (batches != 1)
    return abi.View(values.word, abi.DATA_TYPES[values.dtype], *steps)


def describe_scaling(scale: Layout, given: Layout | None, largest_amax: float) -> abi.Struct:
    return abi.Scaling(scale.word, word_of(given), scale.strides[-1], abi.real(largest_amax))


def describe_job(job: Quantization, data: Layout, scale: Layout | None) -> abi.Struct:
    x, given, request = job
    rows, k = x.shape
    if max(rows, k) > MAX_DIMENSION:
        raise ValueError(f"x has shape {(rows, k)}; sizes go up to {MAX_DIMENSION}")
    return abi.QuantizerJob(
        *(x.word, abi.DATA_TYPES[x.dtype], 0 if rows == 1 else x.strides[0], x.strides[1], rows, k),
        *(data.word, data.strides[0], abi.FORMATS[request.dtype]),
        abi.GRANULARITIES[request.granularity],
        abi.Scaling() if scale is None else describe_scaling(scale, given, request.largest_amax),
        *(abi.ROUNDINGS[request.rounding], abi.real(request.largest_value)),
    )


_ABSENT = abi.View()


def _set_job_rows(job: Any, rows: int) -> None:
    job.rows = rows


def _set_norm_rows(norm: Any, rows: int) -> None:
    norm.job.rows = rows


def _set_product_rows(gemm: Any, rows: int) -> None:
    gemm.a.rows = rows


def _has_dense_columns(a: Any) -> bool:
    """Whether the caller's scales lie as many apart along K as there are rows."""
    scale = a.block_scale
    return bool(scale.column_stride == a.rows and scale.row_stride == 1 and is_input(scale.data))


def _set_rows_and_pitch(gemm: Any, rows: int) -> None:
    gemm.a.rows = gemm.a.block_scale.column_stride = rows


@functools.lru_cache(maxsize=4096)
def _product_step(
    target: Target, device: int, variant: Variant, config: Config
) -> tuple[Library, abi.Struct]:
    return library.load(Kernel.serving(target.arch, variant, config)), abi.Options(
        sm_count=target.sm_count,
        device=device,
        dependent_launch=config.dependent_launch and target.arch.has_dependent_launch,
        cluster_m=config.cluster[0],
        cluster_n=config.cluster[1],
        split_k=config.split_k,
        stream_k=config.stream_k,
        swizzle=config.swizzle,
        raster=abi.RASTERS[config.raster],
        stages=config.stages,
        share_sm=config.share_sm,
        prefetch_bytes=GAP_BYTES,
    )
