"""Which way an expert layer runs: by the direct kernels, or by which two products."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from ..._core import dispatch
from ..._core.config import Config
from ..._core.kernels.target import Target
from ..._core.problem import Problem, Variant
from ..._formats.granularities import BLOCK
from ..._formats.recipe import TokenRule
from ..._formats.request import Request
from ..._support import settings
from ..._support.layout import ALIGNMENT, ceil_div, extent, is_aligned
from ..matmul.check import Projection, variant_of
from ..matmul.lowering import fused_variant, fusion_pays
from .check import ExpertLayer

SEGMENTS, ROWS = Request("1x128"), Request("rowwise")
_DIRECT_TOP_K = 32
_FAST_GATE = Variant.of(accumulation="fast", grouping="m", epilogue="gated")


class DirectCosts(NamedTuple):
    """What the direct kernels lose against sorting, as shares of what they save in launches."""

    weight_byte: float
    repeated_byte: float  # They read an expert again for each token that has it.


# By the bits of a weight. `benchmarks/fit_tables.py` finds them.
DIRECT_COSTS = {8: DirectCosts(1e-9, 6.3e-8), 4: DirectCosts(7.9e-9, 4e-8)}


class Product(NamedTuple):
    problem: Problem
    config: Config

    @property
    def token_rows(self) -> int:
        """Of a tile."""
        return self.config.tile[self.config.transposed]

    @property
    def has_gate(self) -> bool:
        return self.problem.variant.epilogue == "gated"

    @property
    def takes_whole_rows(self) -> bool:
        """Whether a token has a single scale."""
        return self.problem.variant.recipe == "rowwise"

    def gathers(self, target: Target) -> bool:
        return target.arch.family(self.config).gathers(self.config, self.problem.variant)


class Problems(NamedTuple):
    plain: Problem
    fused: Problem | None  # The first product with its gate, if an epilogue can do that.
    second: Problem


def problems_of(layer: ExpertLayer, pairs: int) -> Problems:
    (experts, hidden, width), down = layer.sizes, layer.down.tokens

    def problem(n: int, k: int, variant: Variant) -> Problem:
        return Problem(ceil_div(pairs, experts), n, k, variant, min(experts, pairs))

    plain = problem((1 + layer.is_gated) * width, hidden, _variant_for(layer.gate_up))
    gated = fused_variant(plain.variant, layer.gate_up.weights.format, width)
    fused = None
    if layer.is_gated and gated is not None and down.scale_rounding is None:
        if gated.chain.quantizes == (down.granularity is not None):
            fused = problem(width, hidden, gated)
    return Problems(plain, fused, problem(hidden, width, _variant_for(layer.down)))


def choose_products(layer: ExpertLayer, pairs: int, target: Target) -> tuple[Product, Product]:
    plain, fused, second = problems_of(layer, pairs)
    gated = [fused] if fused else []
    if fused and _suits_fast_sums(layer):
        gated.insert(0, replace(fused, variant=_FAST_GATE))
    first = next((each for each in gated if fusion_pays(each, target)[0]), plain)
    return (
        Product(first, dispatch.choose(first, target).config),
        Product(second, dispatch.choose(second, target).config),
    )


def direct_bytes(experts: int, top_k: int, tokens: int, expert_bytes: float) -> tuple[float, float]:
    """The quantities that DirectCosts multiply, for even routing."""
    used = experts * (1 - (1 - min(top_k / experts, 1)) ** tokens)
    return used * expert_bytes, max(tokens * top_k - used, 0) * expert_bytes


def is_direct(layer: ExpertLayer, tokens: int, target: Target) -> bool:
    if not can_be_direct(layer, target):
        return False
    experts, hidden, width = layer.sizes
    bits = 4 if layer.down.weights.format.is_microscaled else 8
    expert_bytes = (2 + layer.is_gated) * hidden * width * bits / 8
    amounts = direct_bytes(experts, layer.top_k, tokens, expert_bytes)
    # However small the experts are, a token's work there has a fixed part.
    is_sparse = amounts[1] <= 2 * amounts[0]
    return is_sparse and sum(c * a for c, a in zip(DIRECT_COSTS[bits], amounts, strict=True)) < 1


def can_be_direct(layer: ExpertLayer, target: Target) -> bool:
    """Its tokens stay wide, so it is not for layers that say how to quantise them."""
    if layer.counts is not None or layer.x_scale is not None or settings.current.batch_invariant:
        return False
    formats = {each.weights.format for each in (layer.gate_up, layer.down)}
    kinds = {(form.element, form.is_microscaled and form.block_depth) for form in formats}
    is_fp4 = kinds in ({("e2m1", 16)}, {("e2m1", 32)}) and layer.x.dtype == torch.bfloat16
    return (
        (kinds == {("e4m3", False)} or is_fp4)
        and layer.top_k <= _DIRECT_TOP_K
        and all(size % (ALIGNMENT << is_fp4) == 0 for size in layer.sizes[1:])
        and is_aligned(layer.x.as_rows())
        and all(_suits_direct(each) for each in (layer.gate_up, layer.down))
        # More tokens would be an error, so these are one too.
        and (not is_fp4 or dispatch.is_served(problems_of(layer, 1).second, target))
    )


def _suits_fast_sums(layer: ExpertLayer) -> bool:
    """They need scales that are the same all along K."""
    weights, _, rule = layer.gate_up
    is_by_row = weights.format.element == "e4m3" and not weights.format.has_blocks
    return (
        layer.may_sum_fast and is_by_row and rule.granularity is not None and layer.x_scale is None
    )


def _suits_direct(projection: Projection) -> bool:
    weights, _, rule = projection
    is_usual = rule.granularity is None or rule == TokenRule("1x128")
    factors = weights.global_scale if weights.format.is_microscaled else weights.scale
    return is_usual and (factors is None or extent(factors) < 2**32)


def _variant_for(projection: Projection) -> Variant:
    """Weights without blocks are scaled in the epilogue, by the kernel for 128x128 blocks. Fixed
    scales of tokens are written out as 1x128 ones."""
    tokens, weights = SEGMENTS.format, projection.weights.format
    if projection.tokens.granularity is None:
        tokens = projection.tokens.wide_format
    elif not weights.has_blocks:
        weights = weights._replace(block_rows=BLOCK, block_depth=BLOCK)
    return variant_of(tokens, weights, torch.bfloat16, grouping="m")
