"""Turns measurements into few kernels and few rules."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace

from ..._core.config import Config
from ..._core.dispatch.table import Condition, Rule
from ..._core.kernels import Architecture
from ..._core.kernels.instance import Kernel
from ..._core.problem import Problem
from .journal import Trial

NOISE = 0.02  # Smaller differences between two timings mean nothing.
_SMALLEST_TILE = 8
_REACH = 0.85  # A rule also covers an M this much below the measured one.

Timings = Mapping[Problem, Mapping[Config, float]]


def worthwhile(
    timings: Timings,
    unit_of: Callable[[Problem, Config], Hashable],
    given: Iterable[Hashable],
    least_gain: float,
) -> set[Hashable]:
    """Adds units one by one, the most useful first, while one gains enough on some problem."""
    times: dict[Hashable, dict[Problem, float]] = {}
    for problem, measured in timings.items():
        for config, time in measured.items():
            own = times.setdefault(unit_of(problem, config), {})
            own[problem] = min(own.get(problem, time), time)
    best = {problem: 2 * max(measured.values()) for problem, measured in timings.items()}
    chosen: set[Hashable] = set()

    def add(unit: Hashable) -> None:
        chosen.add(unit)
        best.update({p: min(best[p], time) for p, time in times.get(unit, {}).items()})

    def gain(unit: Hashable) -> float:
        gains = [max(best[problem] / time - 1, 0) for problem, time in times[unit].items()]
        return sum(gains) if max(gains) > least_gain else 0

    for unit in given:
        add(unit)
    while times and gain(unit := max(times, key=gain)):
        add(unit)
    return chosen


def choose_winners(trials: Sequence[Trial], arch: Architecture) -> dict[Problem, Config]:
    """Each problem's configuration: the baseline, unless another gains more than the noise."""

    def kernel(problem: Problem, config: Config) -> Kernel:
        return Kernel.serving(arch, problem.variant, config)

    baselines = [kernel(trial.problem, trial.baseline) for trial in trials]
    kernels = worthwhile({t.problem: t.finalists for t in trials}, kernel, baselines, NOISE)
    winners = {}
    for trial in trials:
        times = trial.finalists
        best = min((c for c in times if kernel(trial.problem, c) in kernels), key=times.__getitem__)
        gains = times[trial.baseline] > (1 + NOISE) * times[best]
        winners[trial.problem] = best if gains else trial.baseline
    return winners


def rules_for(trials: Sequence[Trial], winners: Mapping[Problem, Config]) -> tuple[Rule, ...]:
    """A rule wherever the tables' choice lost, or torch won."""
    rules: list[Rule] = []
    below: dict[Problem, int] = {}  # By problem with M = 1: the last M measured.
    for trial in sorted(trials, key=lambda t: (replace(t.problem, m=1), t.problem.m)):
        problem, winner = trial.problem, winners[trial.problem]
        low = max(below.get(replace(problem, m=1), 0) + 1, _reach(problem.m))
        below[replace(problem, m=1)] = problem.m
        torch_wins = trial.finalists[winner] > (1 + NOISE) * (trial.torch_time or float("inf"))
        # A rule would fuse an activation that is better left apart.
        loses = trial.finalists[winner] > (trial.apart_time or float("inf"))
        if (winner != trial.baseline or torch_wins) and not loses:
            rules.append(Rule(_condition(problem, low), winner, torch_wins))
    return tuple(rules)


def is_tuned(rule: Rule, trials: Sequence[Trial]) -> bool:
    """Whether `rules_for` can have made it from some of the trials."""
    low, high = rule.condition.sizes.get("m", (0, 0))
    starts = {_reach(high), *(trial.problem.m + 1 for trial in trials)}
    return low in starts and any(
        rule.config in trial.finalists and rule.condition == _condition(trial.problem, low)
        for trial in trials
        if trial.problem.m == high
    )


def _reach(m: int) -> int:
    return 1 if m <= _SMALLEST_TILE else int(_REACH * m)


def _condition(problem: Problem, least_m: int) -> Condition:
    sizes = {name: (getattr(problem, name),) * 2 for name in ("n", "k", "groups")}
    words = {name: (word,) for name, word in asdict(problem.variant).items()}
    return Condition({"m": (least_m, problem.m), **sizes}, words)
