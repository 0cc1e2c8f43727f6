"""A dense layer as separate calls, which autograd, DTensor and the CPU all know."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..._core.runtime.gradients import as_constants, wants_gradient
from ..._formats.activations import applied, parts_of
from ..._formats.inference import read_quantized
from ..._formats.quantized import Quantized
from ..._formats.recipe import TokenRule
from ..matmul.calls import multiply
from ..matmul.check import Projection
from ..quantize.calls import quantize_tokens
from ..sharing import shared
from ..tokens import as_rows, like
from ..training import backward
from ..training.quantizers import quantize_gradient
from ..unpack.calls import decoded
from .check import DenseLayer


def step_by_step(layer: DenseLayer) -> Tensor:
    x = as_rows(layer.x if layer.norm is None else layer.norm.applied_to(layer.x))
    dtype, fast = layer.dtype if layer.down is None else torch.bfloat16, layer.use_fast_accum
    if layer.x_scale is None:
        parts = [project(x, projection, dtype, fast) for projection in layer.first]
    else:
        tokens = read_quantized(("x", "x_scale"), x, layer.x_scale, None)
        parts = [
            multiply(tokens, weights, bias, dtype, fast=fast) for weights, bias, _ in layer.first
        ]
    if layer.down is None:
        result = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
    else:
        # Autograd would keep all that is computed in FP32.
        parts = parts if wants_gradient(*parts) else [part.float() for part in parts]
        inputs = parts[0].chunk(2, 1) if layer.is_gated and len(parts) == 1 else parts
        inner = applied(*parts_of(layer.activation), *inputs)
        if layer.beside is not None:
            inner = torch.cat([as_rows(layer.beside), inner], dim=1)
        result = project(inner, layer.down, layer.dtype, fast)
    result = like(layer.x, result)
    if layer.gate is not None and layer.residual is not None:
        return torch.addcmul(layer.residual, result, layer.gate).to(layer.dtype)
    return result if layer.residual is None else result + layer.residual


def project(
    x: Tensor, projection: Projection, dtype: torch.dtype, fast: bool, onto: Tensor | None = None
) -> Tensor:
    """With `onto`, it adds to that in place."""
    weights, bias, rule = projection
    x = as_constants(x, weights.data, weights.scale, weights.global_scale, rule.given)
    run = _Frozen.apply if wants_gradient(x, bias, onto) else _Frozen.forward
    result: Tensor = run(x, bias, onto, weights, rule, dtype, fast)
    return result


class _Frozen(torch.autograd.Function):
    """Gradients pass straight through the rounding of `x`. They are FP8 where its tokens are."""

    @staticmethod
    def forward(
        x: Tensor,
        bias: Tensor | None,
        onto: Tensor | None,
        weights: Quantized,
        rule: TokenRule,
        dtype: torch.dtype,
        fast: bool,
    ) -> Tensor:
        make = functools.partial(quantize_tokens, x, rule)
        tokens = shared(x, rule, make) if rule.given is None else make()
        if onto is None or not (tokens.scale is None or weights.format.is_microscaled):
            return multiply(tokens, weights, bias, dtype, fast=fast, onto=onto)
        return onto.add_(multiply(tokens, weights, bias, dtype, fast=fast))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, _, onto, (data, scale, ctx.format, global_scale), rule, *_ = inputs
        ctx.dtype, ctx.is_wide = x.dtype, rule.granularity is None
        ctx.save_for_backward(data, scale, global_scale)
        if onto is not None:
            ctx.mark_dirty(onto)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (for_x, for_bias, for_onto), saved = ctx.needs_input_grad[:3], ctx.saved_tensors
        weights, grad_x = Quantized(*saved[:2], ctx.format, saved[2]), None  # type: ignore[call-arg]
        # Only torch's own product has a gradient in turn.
        is_wide = ctx.is_wide or wants_gradient(grad) or not backward.can_transpose(weights)
        if for_x and is_wide:
            grad_x = grad.bfloat16() @ decoded(weights)
        elif for_x:
            rows = quantize_gradient(grad, backward.channel_weights(weights))
            grad_x = multiply(rows, backward.transposed(weights), None, ctx.dtype)
        rest = grad.sum(0) if for_bias else None, grad if for_onto else None
        return grad_x, *rest, None, None, None, None
