"""A dense layer as separate calls, which autograd, DTensor and the CPU all know."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.runtime.gradients import as_constants, wants_gradient
from ..._formats.activations import activated
from ..._formats.inference import read_quantized
from ..._formats.quantized import Quantized
from ..._formats.recipe import TokenRule
from ..matmul.calls import multiply
from ..matmul.check import Projection
from ..quantize.calls import quantize_tokens
from ..tokens import as_rows, like
from .check import DenseLayer


def step_by_step(layer: DenseLayer) -> Tensor:
    x = as_rows(layer.x if layer.norm is None else layer.norm.applied_to(layer.x))
    dtype, fast = layer.dtype if layer.down is None else torch.bfloat16, layer.use_fast_accum
    if layer.x_scale is None:
        parts = [_project(x, projection, dtype, fast) for projection in layer.first]
    else:
        tokens = read_quantized(("x", "x_scale"), x, layer.x_scale, None)
        parts = [
            multiply(tokens, weights, bias, dtype, fast=fast) for weights, bias, _ in layer.first
        ]
    result = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
    if layer.down is not None:
        inner = activated(result.float(), layer.activation, layer.is_gated)
        if layer.beside is not None:
            inner = torch.cat([as_rows(layer.beside).float(), inner], dim=1)
        result = _project(inner, layer.down, layer.dtype, fast)
    result = like(layer.x, result)
    if layer.gate is not None and layer.residual is not None:
        return torch.addcmul(layer.residual, result, layer.gate).to(layer.dtype)
    return result if layer.residual is None else result + layer.residual


def _project(x: Tensor, projection: Projection, dtype: torch.dtype, fast: bool) -> Tensor:
    weights, bias, rule = projection
    x = as_constants(x, weights.data, weights.scale, weights.global_scale, rule.given)
    run = _Frozen.apply if wants_gradient(x, bias) else _Frozen.forward
    result: Tensor = run(x, bias, weights, rule, dtype, fast)
    return result


class _Frozen(torch.autograd.Function):
    """Gradients pass straight through the rounding of `x`, and use the dequantised weights."""

    @staticmethod
    def forward(
        x: Tensor,
        bias: Tensor | None,
        weights: Quantized,
        rule: TokenRule,
        dtype: torch.dtype,
        fast: bool,
    ) -> Tensor:
        return multiply(quantize_tokens(x, rule), weights, bias, dtype, fast=fast)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        data, scale, ctx.format, global_scale = inputs[2]
        ctx.save_for_backward(data, scale, global_scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (for_x, for_bias), (data, scale, factor) = ctx.needs_input_grad[:2], ctx.saved_tensors
        weights = Quantized(data, scale, ctx.format, factor)
        grad_x = grad @ weights.values().to(grad.dtype) if for_x else None
        return grad_x, grad.sum(0) if for_bias else None, None, None, None, None
