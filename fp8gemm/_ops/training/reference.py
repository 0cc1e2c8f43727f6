"""Training's quantisers in plain PyTorch. CPU tensors take this path."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._formats.activations import activated
from ..._formats.granularities import BLOCK
from ..._support.layout import Array, Result
from ..._support.torch_internals import autograd_inside_operator
from .check import FORMS, SEGMENTS, BothWays, Gate, GateGradient, Weighed

_JUST_INSIDE = 1 - 2**-40  # Less than a step of FP32, so it moves no value across a limit.


def both_ways(job: BothWays) -> tuple[Tensor, ...]:
    x = job.x
    if (sources := job.sources) is not None:
        x = pad(x, (0, 0, 0, 1))[sources.where((sources >= 0) & (sources < len(x)), -1)]
    return (*_layouts(x, job.form, job.weights), _partial_sums(x, job.results[4]))


def weighed(job: Weighed) -> tuple[Tensor, ...]:
    owners, count = job.owners, len(job.weights)
    own = job.weights[0 if owners is None else owners.where((owners >= 0) & (owners < count), 0)]
    return SEGMENTS.evaluate(job.x * own)


def gate(job: Gate) -> tuple[Tensor, ...]:
    both = job.gate if job.up is None else torch.cat([job.gate, job.up], 1)
    values = _by_row(activated(both.float(), job.activation, job.up is not None), job.factors)
    up = job.gate[:0] if job.up is None else job.up
    copies = (part for x in (job.gate, up) for part in SEGMENTS.evaluate(x))
    return (*_layouts(values.bfloat16(), "activation"), *copies)


def gate_gradient(job: GateGradient) -> tuple[Tensor, ...]:
    stored = ((job.gate, job.gate_scale), (job.up, job.up_scale))[: 1 + (job.up is not None)]
    both = torch.cat([_values(*each) for each in stored], 1)
    given, results = job.gradient.float(), job.results
    with autograd_inside_operator():
        # At a limit the kernels take the slope from inside, and clamp's depends on torch's version.
        both = (both.double() * _JUST_INSIDE).requires_grad_()
        values = activated(both, job.activation, job.up is not None)
        gradient = torch.autograd.grad(values, both, _by_row(given, job.factors).double())[0]
    gradient = gradient.bfloat16()
    return (
        *_layouts(gradient, "gradient", job.weights),
        _partial_sums(gradient, results[4]),
        _partial_sums((given * values).t(), results[5]),
    )


def _values(data: Array, scale: Array) -> Tensor:
    return torch.mul(data.float(), scale.repeat_interleave(BLOCK, 1))


def _layouts(x: Tensor, form: str, weights: Tensor | None = None) -> tuple[Tensor, ...]:
    own, transposed = FORMS[form]
    return (*own.evaluate(x if weights is None else x * weights), *transposed.evaluate(x.t()))


def _by_row(x: Tensor, factors: Tensor | None) -> Tensor:
    return x if factors is None else x * factors[:, None]


def _partial_sums(x: Tensor, result: Result) -> Tensor:
    sums = result.like(x)
    if len(sums):
        padded = pad(x.float(), (0, 0, 0, -len(x) % BLOCK))
        sums.copy_(padded.reshape(len(sums), BLOCK, x.shape[1]).sum(1))
    return sums
