"""From a checked product to its kernel: the choice, any copies, and its arguments."""

from __future__ import annotations

from dataclasses import replace

from ..._core import dispatch
from ..._core.config import Config
from ..._core.kernels import abi
from ..._core.kernels.target import Target
from ..._core.problem import BLOCK_ROWS, Problem, Variant
from ..._core.runtime import rehearsal, shape_log, steps
from ..._core.runtime.program import ClusterTooLarge, Evaluate, Program, Replace
from ..._formats.elements import depth
from ..._formats.granularities import BLOCK, Format
from ..._formats.quantized import Quantized
from ..._support import settings
from ..._support.layout import Layout, is_row_major
from . import copies
from .check import Product, Projection

_WITH_WIDE_TOKENS = Problem(1, BLOCK, BLOCK, Variant.of(recipe="mxfp8", a_dtype="bf16"))
_GATED_MICROSCALES = 64  # The channels of a tile, which must not cross a row of atoms.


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
        config = dispatch.choose(problem, program.target).config
        if product.grouping == "m" or program.target.arch.family(config).mixes_scales:
            return problem, config
    problem = product.problem()
    config = dispatch.choose(problem, program.target, forced).config
    family = program.target.arch.family(config)
    needs_atoms = problem.variant.microscaled and not family.reads_ragged_atoms
    if needs_atoms and (needed := copies.for_whole_atoms(product)):
        raise Replace(needed)
    return problem, config


def beside_its_tokens(program: Program, projection: Projection) -> Projection:
    """Raises Evaluate where no kernel multiplies such FP8 weights by wide tokens."""
    weights = projection.weights
    if projection.tokens.granularity is not None or weights.format.is_microscaled:
        return projection
    if weights.format.has_blocks or not dispatch.is_served(_WITH_WIDE_TOKENS, program.target):
        raise Evaluate
    return projection._replace(weights=weights.beside_wide_tokens())


def with_channel_scales(variant: Variant) -> Variant:
    """The kernel for 128x128 blocks also serves weights that its epilogue scales by channel."""
    return replace(variant, blocks=next(iter(BLOCK_ROWS))) if variant.block_scaled else variant


def describe(program: Program, product: Product, problem: Problem, out: Layout) -> abi.Struct:
    """For the kernel of `problem`, which `choose_for` gave."""
    gemm = describe_product(program, product, out)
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
    return dispatch.rows_alike(problem, program.target)


def lower_gemm(
    program: Program, gemm: abi.Struct, problem: Problem, config: Config, **hints: int
) -> None:
    """Appends the tables' choice. Where the context cannot hold its cluster, they choose again."""
    try:
        _append(program, gemm, problem, config, **hints)
    except ClusterTooLarge:
        smaller = replace(program.target, max_cluster=config.cluster_size - 1)
        lower_gemm(program, gemm, problem, dispatch.choose(problem, smaller).config, **hints)


def describe_product(program: Program, product: Product, out: Layout) -> abi.Struct:
    """`beta` multiplies the output's old values."""
    in_mainloop = product.is_block_scaled
    output = steps.describe_output(out)
    return abi.Gemm(
        a=steps.describe_operand(product.a, in_mainloop),
        b=steps.describe_operand(product.b, in_mainloop),
        k=depth(product.a.data),
        batches=product.batches,
        groups=steps.word_of(product.groups),
        out=output,
        alpha=program.scalar("alpha", 1.0),
        bias=steps.describe_view(product.bias),
        beta=program.scalar("beta", 0.0),
        addend=output,
        result_scale=steps.word_of(product.scale_result),
    )


def describe_projection(
    tokens: Quantized, projection: Projection, ends: Layout | None
) -> abi.Struct:
    weights, bias = projection.weights.batched(), projection.biases
    return abi.Gemm(
        a=steps.describe_operand(tokens, scaled_in_mainloop=tokens.format.has_blocks),
        b=steps.describe_operand(weights, scaled_in_mainloop=weights.format.has_blocks),
        k=tokens.data.shape[2],
        batches=weights.data.shape[0],
        groups=steps.word_of(ends),
        alpha=abi.real(1.0),
        bias=steps.describe_view(bias),
    )


def describe_inner(
    tokens: Quantized, projection: Projection, ends: Layout | None, is_gated: bool = True
) -> abi.Struct:
    """An MLP's first product: all but its activation and its results."""
    if not is_gated:
        return describe_projection(tokens, projection, ends)
    weights, bias = projection.weights.batched(), projection.biases
    width = weights.data.shape[1] // 2

    def half(array: Layout | None, index: int, axis: int = 1) -> Layout | None:
        if array is None or array.shape[axis] == 1:
            return array
        return array.narrow(axis, index * array.shape[axis] // 2, array.shape[axis] // 2)

    gate, up = (
        weights._replace(
            data=weights.data.narrow(1, i * width, width),
            scale=weights.scale if weights.format.is_microscaled else half(weights.scale, i),
            global_scale=half(weights.global_scale, i),
        )
        for i in range(2)
    )
    gemm = describe_projection(
        tokens, projection._replace(weights=gate, bias=half(bias, 0, 2)), ends
    )
    gemm.gate.up = steps.describe_operand(up, weights.format.has_blocks)
    gemm.gate.up_bias = steps.describe_view(half(bias, 1, 2))
    return gemm


def fused_variant(
    plain: Variant, weights: Format, width: int, is_gated: bool = True
) -> Variant | None:
    """A layer's first product's, if its epilogue can do all that lies before the second. For that,
    the up projection's rows have to start on a block. Its bits differ from a separate gate's."""
    if settings.current.batch_invariant:
        return None
    if weights.is_microscaled:
        is_for_experts = is_gated and plain.grouping == "m" and width % _GATED_MICROSCALES == 0
        return replace(plain, epilogue="gated") if is_for_experts else None
    if weights.has_blocks and (weights.block_rows == 1 or (is_gated and width % BLOCK)):
        return None
    return replace(plain, epilogue="gated" if is_gated else "activated", out_dtype="e4m3")


def fusion_pays(fused: Problem, target: Target) -> tuple[bool, range]:
    """As the tables say. Their answer can change with every few rows, so a rehearsal gets both."""
    if (needs := rehearsal.current()) is not None and dispatch.is_served(fused, target):
        needs.rivals |= {fused.variant, replace(fused.variant, epilogue="plain", out_dtype="bf16")}
    return dispatch.fusion_pays(fused, target)


def _could_mix(product: Product) -> bool:
    """Whether the tokens have segments, and the weights a scale for each channel."""
    tokens, weights = product.a.format, product.b.format
    has_segments = tokens.has_blocks and tokens.block_rows != BLOCK
    by_channel = not weights.has_blocks and weights.block_rows == 1
    return has_segments and by_channel and product.grouping in ("none", "m")


def _append(
    program: Program, gemm: abi.Struct, problem: Problem, config: Config, **hints: int
) -> None:
    if program.rehearsal is None:
        shape_log.record(problem)
    steps.append_product(program, gemm, problem, config, **hints)
