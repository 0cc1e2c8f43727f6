"""What the dense layers share: their checks, their kernels, and the same as separate calls."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import rms_norm

from ..._core.problem import MICRO_BLOCKS
from ..._core.runtime.op import Op
from ..._core.runtime.program import Program
from ..._formats.elements import WIDE_DTYPES
from ..experts.reference import gated
from ..matmul.calls import microscaled_mm, scaled_mm
from ..quantize.calls import dequantize, quantize
from .check import DenseLayer, Weights, check_dense
from .lowering import lower_dense


class DenseOp(Op[DenseLayer]):
    first_names: tuple[str, ...]  # Of the weights that read the tokens.

    def check(self, arguments: dict[str, Any]) -> DenseLayer:
        return check_dense(self.first_names, arguments)

    def lower(self, checked: DenseLayer, arguments: dict[str, Any], program: Program) -> None:
        lower_dense(program, checked)

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Tensor:
        return step_by_step(self.check(arguments))


def autocast(x: Any) -> Any:
    """What is no floating-point tensor is left for the checks to name."""
    if not isinstance(x, Tensor):
        return x
    kind = "cuda" if x.is_cuda else x.device.type
    enabled = kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype in WIDE_DTYPES
    return x.to(torch.get_autocast_dtype(kind)) if enabled else x


def as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def like(x: Tensor, rows: Tensor) -> Tensor:
    return rows if x.dim() == 2 else rows.view(*x.shape[:-1], rows.shape[1])


def wants_gradient(*tensors: Any) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors
    )


def step_by_step(layer: DenseLayer) -> Tensor:
    """The layer in calls that autograd, DTensor and the CPU all know."""
    x = as_rows(layer.x)
    if layer.norm is not None:
        x = rms_norm(x.float(), x.shape[1:], layer.norm.weight.float(), layer.norm.epsilon)
    dtype = layer.dtype if layer.down is None else torch.bfloat16
    parts = [
        _multiply(layer, x, layer.x_scale, weights, weights.token_granularity, dtype)
        for weights in layer.first
    ]
    result = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
    if (down := layer.down) is not None:
        granularity = "1x128" if down.token_granularity == "rowwise" else down.token_granularity
        inner = gated(result.float(), layer.activation)
        result = _multiply(layer, inner, None, down, granularity, layer.dtype)
    result = like(layer.x, result)
    return result if layer.residual is None else result + layer.residual


def _multiply(
    layer: DenseLayer,
    x: Tensor,
    x_scale: Tensor | None,
    weights: Weights,
    granularity: str | None,
    dtype: torch.dtype,
) -> Tensor:
    data, scale, bias, global_scale, input_scale, form, activations = weights
    if x_scale is not None:
        return scaled_mm(x, data.t(), x_scale, scale.t(), bias, None, dtype, layer.use_fast_accum)
    tensors = (x, bias, data, scale, global_scale, input_scale)
    fast = activations == "fp8" if granularity is None else layer.use_fast_accum
    options = (granularity, layer.amax_cap, layer.scale_rounding, fast, dtype, form.fp6)
    if wants_gradient(*tensors):
        result: Tensor = _Frozen.apply(*tensors, *options)
        return result
    return _Frozen.forward(*tensors, *options)


class _Frozen(torch.autograd.Function):
    """Gradients pass straight through the rounding of `x`, and use the dequantised weights."""

    @staticmethod
    def forward(
        x: Tensor,
        bias: Tensor | None,
        weight: Tensor,
        weight_scale: Tensor,
        global_scale: Tensor | None,
        input_scale: Tensor | None,
        granularity: str | None,
        amax_cap: float | None,
        scale_rounding: str | None,
        fast: bool,
        dtype: torch.dtype,
        fp6: str | None,
    ) -> Tensor:
        theirs = weight_scale, global_scale
        if granularity is None:
            none = x.new_empty(0, dtype=torch.bfloat16), None
            return microscaled_mm(x.bfloat16(), weight.t(), none, theirs, bias, dtype, fast, fp6)
        if granularity in MICRO_BLOCKS:
            data, scale = quantize(
                x, granularity, global_scale=input_scale, scale_rounding=scale_rounding
            )
            return microscaled_mm(
                data, weight.t(), (scale, input_scale), theirs, bias, dtype, fp6=fp6
            )
        data, scale = quantize(
            x, granularity, scale=input_scale, amax_cap=amax_cap, scale_rounding=scale_rounding
        )
        return scaled_mm(data, weight.t(), scale, weight_scale.t(), bias, None, dtype, fast)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[2:5])
        ctx.fp6 = inputs[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_x, for_bias = ctx.needs_input_grad[:2]
        *weights, global_scale = ctx.saved_tensors
        wide = dequantize(*weights, global_scale=global_scale, dtype=ctx.fp6) if for_x else None
        grad_x = None if wide is None else grad @ wide.to(grad.dtype)
        return grad_x, grad.sum(0) if for_bias else None, *[None] * 10
