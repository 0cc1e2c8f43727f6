"""Finds the fastest configurations for one problem."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence

from ..._core import dispatch
from ..._core.config import Config
from ..._core.dispatch.cost_model import CostModel, favourites
from ..._core.dispatch.layers import shipped_tables
from ..._core.dispatch.quantities import Array
from ..._core.kernels import Architecture
from ..._core.kernels.target import Target
from ..._core.problem import Problem
from ..._ops.matmul.inner import APART
from ..bench import peers
from ..bench.timing import Timer
from ..bench.workload import workload_for
from .journal import Trial

_SHORTLIST = 48
_SCREENING_REPLAYS = 3
_FINALISTS = 4
_GRAPHS_AT_ONCE = 128


def shortlist(problem: Problem, target: Target, exhaustive: bool) -> list[Config]:
    """The configurations to time: the cost model's favourites, or else all that are legal."""
    configs = _search_space(target.arch, problem.variant)
    if exhaustive:
        return configs
    times = formula_times(configs, problem, target)
    # The best of each family is timed, however it rates.
    by_family = {configs[i].family: i for i in times.argsort()[::-1]}
    return [
        configs[i] for i in dict.fromkeys([*favourites(times, _SHORTLIST), *by_family.values()])
    ]


def formula_times(configs: Sequence[Config], problem: Problem, target: Target) -> Array:
    """The formula alone prunes, since a correction knows nothing of configurations new to it."""
    tables = (t for t in shipped_tables(target.arch.name) if t.why_not_for(target) is None)
    shipped = (model for table in tables for kind, model in table.models if kind.matches(problem))
    formula = CostModel((), next((model.coefficients for model in shipped), {}))
    return formula.times(configs, problem, target.sm_count)


def run_trial(problem: Problem, target: Target, configs: Sequence[Config], timer: Timer) -> Trial:
    work = workload_for(problem, skewed=True)
    wrong: list[Config] = []

    def screen(candidates: Sequence[Config]) -> dict[Config, float]:
        right: list[Config] = []
        for config in candidates:
            (right if work.is_right(work.ours(config)(0)) else wrong).append(config)
        times: dict[Config, float] = {}
        for start in range(0, len(right), _GRAPHS_AT_ONCE):
            part = right[start : start + _GRAPHS_AT_ONCE]
            calls = [work.ours(config) for config in part]
            times.update(
                zip(
                    part,
                    timer.microseconds(calls, work.fewest_calls, _SCREENING_REPLAYS),
                    strict=True,
                )
            )
        return times

    screened = screen(configs)
    best = sorted(screened, key=screened.__getitem__)[:_FINALISTS]
    if not best:
        raise RuntimeError(f"every configuration gave a wrong result on {problem}")
    varied = screen([best[0], *_variations(best[0], problem, target)])
    is_served = dispatch.is_served(problem, target)  # Tables may leave an activation apart.
    baseline = dispatch.choose(problem, target).config if is_served else best[0]
    finalists = list(dict.fromkeys([baseline, *best, min(varied, key=varied.__getitem__)]))
    calls = [work.ours(config) for config in finalists]
    is_fused = problem.variant.epilogue != "plain"
    other = work.ours(APART) if is_fused else peers.checked_call("torch", work)  # type: ignore[arg-type]
    times = timer.microseconds([*calls, *[other] * callable(other)], work.calls_per_graph)  # type: ignore[list-item]
    other_time = times.pop() if callable(other) else None
    return Trial(
        problem,
        screened,
        dict(zip(finalists, times, strict=True)),
        baseline,
        None if is_fused else other_time,
        tuple(wrong),
        other_time if is_fused else None,
    )


def _variations(config: Config, problem: Problem, target: Target) -> Iterator[Config]:
    """Run-time settings around a good configuration. They need no further kernel."""
    changes: list[dict[str, object]] = [{"stages": stages} for stages in (4, 8, 16)]
    changes.append({"dependent_launch": False})
    if problem.m * problem.n > config.tile[0] * config.tile[1] * target.sm_count:
        changes += [{"raster": r, "swizzle": s} for r, s in itertools.product("mn", (1, 4, 8))]
    for change in changes:
        varied = Config.parse({**config, **change}, target.arch.name)
        if target.arch.why_illegal(varied, problem.variant) is None:
            yield varied


_search_space = functools.cache(Architecture.search_space)
