"""Checks the kernels around an expert layer's products, by running two small layers."""

from __future__ import annotations

from typing import Any

import torch

from ..._core.kernels.instance import ExpertKernels
from ..._core.kernels.target import Target
from ..._core.runtime import first_use, gpu
from ..._core.runtime.plan import layouts_of
from ..._core.runtime.program import Program
from ..._formats.quantized import quantized_operand
from ..matmul import self_check
from . import reference as experts_reference
from .check import ExpertLayer, Projection
from .lowering import lower_experts

_EXPERTS, _HIDDEN, _WIDTH, _TOP_K = 5, 272, 144, 2
_TOKENS = (1, 70)  # For the direct kernels, and for the others.
_TOLERANCE = 0.1  # Of a row. It is above FP8's noise, and far below a wrong or missing expert.


def guard(program: Program) -> None:
    self_check.guard_unit(program, ExpertKernels, check)


def check(target: Target, device: int) -> None:
    """Raises unless every token's result is near the reference's. It synchronises."""
    wrong = 0
    for tokens in _TOKENS:
        tensors = _case(tokens)
        on_device = tuple(tensor.to(device) for tensor in tensors)
        layer = _layer(*layouts_of(on_device))
        with gpu.current(device):
            program = Program(device, layer.results, (), len(tensors))
            lower_experts(program, layer, layer.x)
        expected = experts_reference.evaluate(_layer(*tensors)).float()
        errors = (self_check.run(program, on_device).cpu() - expected).norm(dim=1)
        wrong += int((~(errors < _TOLERANCE * expected.norm(dim=1))).sum())
    first_use.record(first_use.Subject(ExpertKernels(target.arch), target), wrong, sum(_TOKENS))


def _case(tokens: int) -> tuple[torch.Tensor, ...]:
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32)

    def weights(n: int, k: int) -> tuple[torch.Tensor, torch.Tensor]:
        scale = (1 + normal(_EXPERTS, n, 1).abs()) / k**0.5
        return normal(_EXPERTS, n, k).to(torch.float8_e4m3fn), scale

    shares, ids = normal(tokens, _EXPERTS).softmax(1).topk(_TOP_K)
    x = normal(tokens, _HIDDEN).bfloat16()
    return x, ids, shares, *weights(2 * _WIDTH, _HIDDEN), *weights(_HIDDEN, _WIDTH)


def _layer(x: Any, ids: Any, shares: Any, *weights: Any) -> ExpertLayer:
    gate_up, down = (
        Projection(quantized_operand(("weights", "scale"), data, scale, None), None, None)
        for data, scale in (weights[:2], weights[2:])
    )
    return ExpertLayer(x, ids, shares, gate_up, down, "silu", float("inf"))
