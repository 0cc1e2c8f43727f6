"""Times fp8gemm's public call against the installed peers. docs/performance.md has the method."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..._core import dispatch
from ..._core.build.prebuild import build_all
from ..._core.config import Config
from ..._core.kernels.instance import Kernel
from ..._core.kernels.target import Target
from ..._core.problem import Problem, Variant
from ..._support import settings
from ..._support.progress import progress_bar
from . import peers, timing
from .timing import Call
from .workload import Workload, workload_for

OURS, OURS_PLAIN = "fp8gemm", "fp8gemm_plain"  # With dependent launch, and without.
_PEAK_FLOPS_PER_SM = {"sm90": 1979e6 / 132}  # In a microsecond.


@dataclass(frozen=True)
class Result:
    problem: Problem
    band: str
    config: Config
    floor: float
    times: dict[str, float]  # Microseconds per call, by contender.
    failures: dict[str, str]  # Peers that refused the problem or got it wrong.

    @property
    def fastest_peer(self) -> float | None:
        return min((self.times[name] for name in peers.NAMES if name in self.times), default=None)


def measure(
    problems: Sequence[tuple[Problem, str]],
    target: Target,
    elementwise: bool = False,
    skewed: bool = False,
) -> Iterator[Result]:
    """Takes (problem, band) pairs. `elementwise` puts an ordinary kernel after every call, and
    `skewed` routes the rows of grouped problems unevenly."""
    configs = {problem: dispatch.choose(problem, target).config for problem, _ in problems}
    build_all(Kernel.serving(target.arch, p.variant, config) for p, config in configs.items())
    peers.warm_up(list(configs), skewed)
    bandwidth, timer = timing.copy_bandwidth(), timing.Timer()
    peak = _PEAK_FLOPS_PER_SM.get(target.arch.name, float("inf")) * target.sm_count
    for problem, band in progress_bar(problems, "Timing", len(problems)):
        work = workload_for(problem, skewed)
        calls, failures = _contenders(work)
        timed = [_then_elementwise(call) if elementwise else call for call in calls.values()]
        times = dict(zip(calls, timer.microseconds(timed, work.calls_per_graph), strict=True))
        unused_weights = work.counts.count(0) * problem.n * problem.k
        floor = max(problem.flops / peak, (problem.bytes_moved - unused_weights) / bandwidth)
        yield Result(problem, band, configs[problem], floor, times, failures)


def measure_host_time() -> dict[str, float]:
    """Microseconds of host time per eager call, on a problem too small to fill the queue."""
    calls, _ = _contenders(Workload(Problem(16, 1024, 512, Variant.of(accumulation="fast"))))
    del calls[OURS_PLAIN]
    return dict(zip(calls, timing.host_microseconds(list(calls.values())), strict=True))


def _contenders(work: Workload) -> tuple[dict[str, Call], dict[str, str]]:
    ours = work.ours()

    def plain(index: int) -> object:
        with settings.dependent_launch(False):
            return ours(index)

    calls: dict[str, Call] = {OURS: ours, OURS_PLAIN: plain}
    if not all(work.is_right(call(0)) for call in calls.values()):
        raise RuntimeError(f"fp8gemm's result is wrong on {work.problem}; please report this")
    failures = {}
    for name in peers.installed():
        call = peers.checked_call(name, work)
        if callable(call):
            calls[name] = call
        elif call:
            failures[name] = call
    return calls, failures


def _then_elementwise(call: Call) -> Call:
    def both(index: int) -> object:
        result: Any = call(index)
        return result.relu_()

    return both
