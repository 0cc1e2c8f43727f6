"""Appends single kernels to a program: from layouts to the structs of the C interface."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._formats.quantized import Quantized
from ..._support import settings
from ..._support.layout import ALIGNMENT, Layout, batch_stride, is_aligned, pitch
from ..build import BuildError
from ..config import Config
from ..kernels import Evidence, abi
from ..kernels.instance import Kernel, Unit
from ..kernels.target import Target
from ..problem import Problem, Variant
from . import first_use, library, shape_log
from .library import Library
from .program import Program, Step, is_input

GAP_BYTES = 5 << 20  # Memory idles for about a microsecond between two products.


class _Launch(NamedTuple):
    config: Config
    problem: Problem

    def __str__(self) -> str:
        return f"{self.config} on {self.problem}"


def describe_tokens(matrix: Layout) -> abi.Struct:
    return abi.Tokens(matrix.word, abi.DATA_TYPES[matrix.dtype], matrix.strides[0], *matrix.shape)


def append_product(
    program: Program, gemm: abi.Struct, problem: Problem, config: Config, **hints: int
) -> None:
    """`hints` are further fields of Options."""
    if program.rehearsal is not None:
        program.rehearsal.problems[problem] = None
        return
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
    if program.target.arch.evidence is not Evidence.HARDWARE:
        first_use.guard(program, first_use.Subject.of(program.target, problem.variant, config))


def append_simple(
    program: Program,
    unit: Unit,
    step: str,
    arguments: abi.Struct,
    set_rows: Callable[[Any, int], None] | None = None,
) -> None:
    """For a kernel that has no configuration."""
    if program.rehearsal is not None:
        program.rehearsal.units[unit] = None
        return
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
    if unit.arch.evidence is not Evidence.HARDWARE:
        first_use.guard(program, first_use.Subject(unit, program.target))


def word_of(layout: Layout | None) -> int:
    return 0 if layout is None else layout.word


def tma_can_store(out: Layout) -> bool:
    """It writes whole 16-byte units, so rows must end on one."""
    return out.shape[-1] * out.dtype.itemsize % ALIGNMENT == 0 and is_aligned(out)


def describe_output(out: Layout) -> abi.Struct:
    return abi.Output(out.word, pitch(out), 1, batch_stride(out), tma_can_store(out))


def describe_operand(operand: Quantized, scaled_in_mainloop: bool) -> abi.Struct:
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


_ABSENT = abi.View()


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
