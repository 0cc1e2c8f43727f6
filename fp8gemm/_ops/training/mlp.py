"""An MLP or a layer of experts as one step of autograd. The activation and its derivative run
inside quantisers, and all that is saved is FP8."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.runtime.gradients import refuse_second_order
from ..._formats.granularities import BLOCK
from ..._formats.quantized import Quantized
from ..._formats.recipe import Recipe
from ..experts.apart import WideProjection
from ..experts.routing import Routing, summed
from .check import SEGMENTS
from .linear import SQUARES, Kept, Products, Use, leaf_of, quantize_input
from .quantizers import GATE, GATE_GRADIENT, quantize_both_ways


def trainable_mlp(
    x: Tensor,
    projections: Sequence[WideProjection],
    recipe: Recipe,
    activation: str,
    is_gated: bool = True,
    routing: Routing | None = None,
    factors: Tensor | None = None,
) -> Tensor:
    """`projections` are the gate's, the up and the down one, or have the first two as one, or
    have no gate. Their inner width is a multiple of 128. With `routing` they are experts' and the
    last has no bias; each row is then multiplied by its factor."""
    *first, (down, _) = projections
    inputs = (x, factors, *(tensor for projection in first for tensor in projection))
    uses = (*(Use.of(weight, recipe, x) for weight, _ in first), Use.of(down, recipe, *inputs))
    gate, up = first[0], first[1] if len(first) == 2 else (None, None)
    places = (
        (None, None, None) if routing is None else (routing.tokens, routing.places, routing.ends)
    )
    result: Tensor = _TrainableMlp.apply(
        x, factors, *gate, *up, *projections[-1], *places, _Step(uses, activation, is_gated)
    )
    return result


class _Step(NamedTuple):
    uses: tuple[Use, ...]
    activation: str
    is_gated: bool


class _TrainableMlp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        factors: Tensor | None,
        gate: Tensor,
        gate_bias: Tensor | None,
        up: Tensor | None,
        up_bias: Tensor | None,
        down: Tensor,
        down_bias: Tensor | None,
        sources: Tensor | None,
        places: Tensor | None,
        ends: Tensor | None,
        options: _Step,
    ) -> Tensor:
        weights, uses = (gate, down) if up is None else (gate, up, down), options.uses
        *first, last = (Products(w, ends, use) for w, use in zip(weights, uses, strict=True))
        end = None if ends is None else ends[-1:]
        learns = any(use.learns for use in uses[:-1])
        rows, columns = quantize_input(x, uses[0].recipe, learns, sources, end)
        halves: list[Any] = []
        kept: list[Tensor | None] = []
        for products, bias in zip(first, (gate_bias, up_bias), strict=False):
            half, own = products.forward(rows, bias, torch.bfloat16)
            halves.append(half)
            kept += [*own]
        del rows, half
        if up is None:
            halves = [*halves[0].chunk(2, 1)] if options.is_gated else [halves[0], None]
        inner = GATE((*halves, factors, end), (options.activation,))
        del halves
        inner = inner if options.is_gated else (*inner[:6], None, None)
        result, own = last.forward(
            Quantized(inner[0], inner[1], SEGMENTS.format), down_bias, x.dtype
        )
        ctx.options, ctx.dtype, ctx.leaves = options, x.dtype, [leaf_of(w) for w in weights]
        ctx.save_for_backward(
            *(factors, sources, places, ends, *columns, *inner[2:], *weights, *kept, *own)
        )
        return result if places is None else summed(result, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_order("a layer with training=True")
        factors, sources, places, ends, *saved = ctx.saved_tensors
        (uses, activation, _), needs = ctx.options, ctx.needs_input_grad
        inputs, inner = (Quantized(saved[i], saved[i + 1], SQUARES) for i in (0, 2))
        weights, rest = saved[8 : 8 + len(uses)], saved[8 + len(uses) :]
        kept = [Kept(*rest[3 * i : 3 * i + 3]) for i in range(len(uses))]
        *first, last = (Products(w, ends, use) for w, use in zip(weights, uses, strict=True))
        end = None if ends is None else ends[-1:]
        found: list[Tensor | None] = [None] * len(needs)

        rows, columns, sums = quantize_both_ways(
            grad, "gradient", needs[7], sources, end, kept[-1].channel_weights
        )
        if needs[6]:
            found[6] = last.weight_gradient(columns, inner, ctx.leaves[-1])
        if needs[7]:
            found[7] = sums.sum(0)
        if not any(needs[:6]):
            return tuple(found)
        given = last.input_gradient(rows, kept[-1], torch.bfloat16)
        del rows, columns
        by_channel = [
            each.channel_weights for each in kept[:-1] if each.channel_weights is not None
        ]
        joined = torch.cat(by_channel, 1) if by_channel else None
        *both, sums, of_factors = GATE_GRADIENT(
            (given, *saved[4:8], factors, end, joined), (activation, needs[3] or needs[5])
        )
        del given
        if needs[1]:
            found[1] = of_factors.sum(0)

        parts = len(first)
        all_rows = zip(both[0].chunk(parts, 1), both[1].chunk(parts, 1), strict=True)
        all_columns = zip(both[2].chunk(parts), both[3].chunk(parts), strict=True)
        for i, (own_rows, own_columns) in enumerate(zip(all_rows, all_columns, strict=True)):
            if needs[0]:
                found[0] = first[i].input_gradient(
                    Quantized(*own_rows, SEGMENTS.format), kept[i], ctx.dtype, found[0]
                )
            if needs[2 + 2 * i]:
                found[2 + 2 * i] = first[i].weight_gradient(
                    Quantized(*own_columns, SEGMENTS.format), inputs, ctx.leaves[i]
                )
            if needs[3 + 2 * i]:
                found[3 + 2 * i] = _sums_by_group(sums.chunk(parts, 1)[i], ends)
        if found[0] is not None and places is not None:
            found[0] = summed(found[0], places)
        return tuple(found)


def _sums_by_group(by_block: Tensor, ends: Tensor | None) -> Tensor:
    if ends is None:
        return by_block.sum(0)
    starts = BLOCK * torch.arange(len(by_block), device=ends.device, dtype=ends.dtype)
    owners = torch.searchsorted(ends, starts, right=True)
    owns = owners == torch.arange(len(ends), device=ends.device)[:, None]
    return owns.float() @ by_block.where(owners[:, None] < len(ends), 0)
