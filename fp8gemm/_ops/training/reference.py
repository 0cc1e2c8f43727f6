"""Training's quantisers in plain PyTorch. CPU tensors take this path."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._formats.activations import gated
from ..._formats.granularities import BLOCK
from ..._support.layout import Result
from ..._support.torch_internals import autograd_inside_operator
from .check import FORMS, SEGMENTS, BothWays, Gate, GateGradient


def both_ways(job: BothWays) -> tuple[Tensor, ...]:
    x = job.x
    if (sources := job.sources) is not None:
        x = pad(x, (0, 0, 0, 1))[sources.where((sources >= 0) & (sources < len(x)), -1)]
    return (*_layouts(x, job.form), _partial_sums(x, job.results[4]))


def gate(job: Gate) -> tuple[Tensor, ...]:
    values = _by_row(gated(torch.cat([job.gate, job.up], 1).float(), job.activation), job.factors)
    copies = (part for x in (job.gate, job.up) for part in SEGMENTS.evaluate(x))
    return (*_layouts(values.bfloat16(), "activation"), *copies)


def gate_gradient(job: GateGradient) -> tuple[Tensor, ...]:
    stored = ((job.gate, job.gate_scale), (job.up, job.up_scale))
    both = torch.cat([data.float() * s.repeat_interleave(BLOCK, 1) for data, s in stored], 1)
    given, results = job.gradient.float(), job.results
    gradient = _pulled_back(both, _by_row(given, job.factors), job.activation).bfloat16()
    return (
        *_layouts(gradient, "gradient"),
        _partial_sums(gradient, results[4]),
        _partial_sums((given * gated(both, job.activation)).t(), results[5]),
    )


def _pulled_back(both: Tensor, given: Tensor, activation: str) -> Tensor:
    """The gradient of the gate's inputs. Within an operator, autograd is switched off."""
    with autograd_inside_operator():
        both = both.clone().requires_grad_()
        return torch.autograd.grad(gated(both, activation), both, given.clone())[0]


def _layouts(x: Tensor, form: str) -> tuple[Tensor, ...]:
    own, transposed = FORMS[form]
    return (*own.evaluate(x), *transposed.evaluate(x.t()))


def _by_row(x: Tensor, factors: Tensor | None) -> Tensor:
    return x if factors is None else x * factors[:, None]


def _partial_sums(x: Tensor, result: Result) -> Tensor:
    sums = result.like(x)
    if len(sums):
        padded = pad(x.float(), (0, 0, 0, -len(x) % BLOCK))
        sums.copy_(padded.reshape(len(sums), BLOCK, x.shape[1]).sum(1))
    return sums
