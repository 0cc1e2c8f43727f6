"""From a checked product or quantisation to its kernels: choice, copies and first check."""

from __future__ import annotations

from dataclasses import replace

from ..._core import dispatch as _dispatch
from ..._core.config import Config
from ..._core.dispatch.choice import coarse_m
from ..._core.kernels import abi
from ..._core.problem import BLOCK, BLOCK_ROWS, Problem, Variant
from ..._core.runtime import copies, shape_log, steps
from ..._core.runtime.program import ClusterTooLarge, Evaluate, Program, Replace
from ..._support.layout import Layout, is_row_major
from ..dense import self_check as norm_check
from ..dense.check import Norm
from ..quantize.check import Quantization
from . import self_check
from .check import Product


def lower_product(program: Program, product: Product, forced: Config | None = None) -> None:
    """For a product whose result is the program's."""
    if 0 in product.out_shape:
        return
    if product.a.data.shape[2] == 0:
        raise Replace(copies.for_empty_sums(), out_dtype=product.out_dtype, mat2_dtype=None)
    problem, config = choose_for(program, product, forced)
    if not can_store(program, config, program.results[0]):
        program.stage_result()
    gemm = describe(program, product, problem, program.results[0])
    if forced is None:
        lower_gemm(program, gemm, problem, config)
        program.rows_served = rows_served(program, product, problem)
    else:
        _append(program, gemm, problem, config)


def choose_for(
    program: Program, product: Product, forced: Config | None = None
) -> tuple[Problem, Config]:
    """Raises Replace if the chosen kernel cannot read the operands."""
    if product.is_block_scaled and (needed := copies.for_block_scales(product)):
        raise Replace(needed)
    if forced is None and _could_mix(product):
        problem = product.problem(with_channel_scales(product.variant))
        config = _dispatch.choose(problem, program.target).config
        if program.target.arch.family(config).mixes_scales:
            return problem, config
    problem = product.problem()
    config = _dispatch.choose(problem, program.target, forced).config
    family = program.target.arch.family(config)
    needs_atoms = problem.variant.microscaled and not family.reads_ragged_atoms
    if needs_atoms and (needed := copies.for_whole_atoms(product)):
        raise Replace(needed)
    return problem, config


def with_channel_scales(variant: Variant) -> Variant:
    """The kernel for 128x128 blocks also serves weights that its epilogue scales by channel."""
    return replace(variant, blocks=next(iter(BLOCK_ROWS))) if variant.block_scaled else variant


def describe(program: Program, product: Product, problem: Problem, out: Layout) -> abi.Struct:
    """For the kernel of `problem`, which `choose_for` gave."""
    gemm = steps.describe_product(program, product, out)
    if problem.variant != product.variant:
        gemm.b = steps.describe_operand(product.b, scaled_in_mainloop=False)
    return gemm


def can_store(program: Program, config: Config, out: Layout) -> bool:
    anywhere = program.target.arch.family(config).stores_anywhere
    return is_row_major(out) if anywhere else steps.tma_can_store(out)


def rows_served(program: Program, product: Product, problem: Problem) -> range:
    """The values of M for which only the number of rows would change in the product's step."""
    form = product.a.format  # The size of these scales does not follow M row by row.
    padded = form.block_rows == BLOCK or form.is_microscaled
    if len(product.out_shape) != 2 or product.grouping != "none" or padded or shape_log.is_on():
        return range(0)
    return _dispatch.rows_alike(problem, program.target)


def lower_gemm(
    program: Program, gemm: abi.Struct, problem: Problem, config: Config, **hints: int
) -> None:
    """Appends the tables' choice. Where the context cannot hold its cluster, they choose again."""
    try:
        _append(program, gemm, problem, config, **hints)
    except ClusterTooLarge:
        smaller = replace(program.target, max_cluster=config.cluster_size - 1)
        lower_gemm(program, gemm, problem, _dispatch.choose(problem, smaller).config, **hints)


def scratch_for(program: Program, job: Quantization) -> tuple[Layout, Layout]:
    """Temporary data and scales in FP8, with room for the most rows that share a plan."""
    rows, k = job.x.shape
    data, scale = map(program.scratch, job.request.results(coarse_m(rows), k))
    return data.narrow(0, 0, rows), scale.narrow(0, 0, min(rows, scale.shape[0]))


def lower_quantization(program: Program, job: Quantization, data: Layout, scale: Layout) -> None:
    steps.append_quantizer(program, job, data, scale)
    self_check.guard_quantizers(program)


def lower_norm(
    program: Program, norm: Norm, job: Quantization, data: Layout, scale: Layout | None
) -> None:
    """Without `scale`, the normalised rows stay bf16."""
    if job.x.shape[1] > steps.LONGEST_NORMALISED_ROW:
        raise Evaluate
    steps.append_norm(program, norm, job, data, scale)
    norm_check.guard(program)


def _could_mix(product: Product) -> bool:
    """Whether the tokens have segments, and the weights a scale for each channel."""
    tokens, weights = product.a.format, product.b.format
    has_segments = tokens.has_blocks and tokens.block_rows != BLOCK
    by_channel = not weights.has_blocks and weights.block_rows == 1
    return has_segments and by_channel and product.grouping == "none"


def _append(
    program: Program, gemm: abi.Struct, problem: Problem, config: Config, **hints: int
) -> None:
    shape_log.record(problem)
    steps.append_product(program, gemm, problem, config, **hints)
    self_check.guard_product(program, problem.variant, config)
