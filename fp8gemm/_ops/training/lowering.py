"""Appends training's quantisers to a program. Their results are the program's."""

from __future__ import annotations

from typing import Any

from ..._core.kernels import abi
from ..._core.kernels.instance import TrainingQuantizers
from ..._core.runtime.program import Evaluate, Program
from ..._core.runtime.steps import append_simple, word_of
from ..._support.layout import Layout
from ..quantize.check import Quantization
from ..quantize.lowering import describe_job
from .check import FORMS, SEGMENTS, VECTOR, BothWays, Gate, GateGradient, Weighed


def append_both_ways(program: Program, job: BothWays) -> None:
    x = job.x.as_strided(job.shape, job.x.strides)
    out = _describe_results(program, x, job.form, job.with_sums, job.end, job.weights)
    _append(program, "both_ways", abi.BothWaysJob(out, word_of(job.sources), job.x.shape[0]))


def append_weighed(program: Program, job: Weighed) -> None:
    if job.x.shape[1] % VECTOR:
        raise Evaluate
    words = job.weights.word, word_of(job.owners), job.weights.shape[0]
    _append(program, "weighed", abi.WeighedJob(_segments(job.x, *program.results), *words))


def append_gate(program: Program, job: Gate) -> None:
    out = _describe_results(program, job.gate, "activation", False, job.end)
    copies = (job.gate, *program.results[4:6]), (job.up, *program.results[6:8])
    _append(program, "gate", _describe_gate(job, out, *(_segments(*copy) for copy in copies)))


def append_gate_gradient(program: Program, job: GateGradient) -> None:
    given = job.gradient
    both = given.as_strided(program.results[0].shape, given.strides)
    forward = _describe_gate(
        job,
        _describe_results(program, both, "gradient", job.with_sums, job.end, job.weights),
        _segments(given, job.gate, job.gate_scale),
        _segments(job.up and given, job.up, job.up_scale),
    )
    of_factors = 0 if job.factors is None else program.results[5].word
    _append(program, "gate_gradient", abi.GateGradientJob(forward, of_factors))


def _describe_results(
    program: Program,
    x: Layout,
    form: str,
    with_sums: bool,
    end: Layout | None,
    weights: Layout | None = None,
) -> abi.Struct:
    results, (own, transposed) = program.results, FORMS[form]
    return abi.BothWays(
        describe_job(Quantization(x, None, own), *results[:2]),
        describe_job(Quantization(x.t(), None, transposed), *results[2:4]),
        results[4].word if with_sums else 0,
        word_of(end),
        word_of(weights),
    )


def _describe_gate(job: Gate | GateGradient, *parts: abi.Struct) -> abi.Struct:
    return abi.GateJob(*parts, word_of(job.factors), abi.activation(job.activation))


def _segments(x: Layout | None, data: Any, scale: Any) -> abi.Struct:
    if x is None:
        return abi.QuantizerJob()
    return describe_job(Quantization(x, None, SEGMENTS), data, scale)


def _append(program: Program, step: str, arguments: abi.Struct) -> None:
    append_simple(program, TrainingQuantizers(program.target.arch), step, arguments)
