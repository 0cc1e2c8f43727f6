"""What `expert_sweep.py` measured, as trials of single products that a model can be fitted to."""

import json
import lzma
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from sweeping import table_choice

from fp8gemm._core import dispatch
from fp8gemm._core.config import Config
from fp8gemm._core.kernels.target import Target
from fp8gemm._core.problem import Problem, Variant
from fp8gemm._ops.experts.choice import DirectCosts, direct_bytes
from fp8gemm._support.layout import ceil_div
from fp8gemm._tools.tune.journal import Trial

LOSS = 1.3  # What a configuration that was not timed is taken to lose.
Times = dict[Config, float]


class Swept(NamedTuple):
    """A layer's times, with one product varied at a time."""

    entry: dict[str, Any]
    plain: tuple[Problem, Times]
    fused: tuple[Problem, Times]
    second: tuple[Problem, Times]

    @classmethod
    def of(cls, entry: dict[str, Any]) -> "Swept":
        recipe, pairs = entry["recipe"], entry["tokens"] * entry["top_k"]
        words = {"recipe": "blockwise", "grouping": "m"}
        if "fp4" in recipe:
            words |= {"recipe": recipe.removesuffix("-fp8"), "a_dtype": "bf16"}
            words["accumulation"] = "fast" if recipe.endswith("-fp8") else "accurate"

        def part(n: int, k: int, epilogue: str, timed: list[Any]) -> tuple[Problem, Times]:
            variant, experts = Variant.of(**words, epilogue=epilogue), entry["experts"]
            problem = Problem(ceil_div(pairs, experts), n, k, variant, min(experts, pairs))
            return problem, {Config.parse(fields): us for fields, us in timed}

        plain, gated = ([x[1:] for x in entry["first"] if x[0] == e] for e in ("plain", "gated"))
        hidden, width = entry["hidden"], entry["width"]
        return cls(
            entry,
            part(2 * width, hidden, "plain", plain),
            part(width, hidden, "gated", gated),
            part(hidden, width, "plain", entry["second"]),
        )

    @property
    def best_first(self) -> float:
        return min([*self.plain[1].values(), *self.fused[1].values()])

    def trials(self) -> Iterator[Trial]:
        """A product gets its share of the layer's best time, and all that it adds to that."""
        best_second = min(self.second[1].values())
        first_rest, second_rest = self.best_first - best_second * 2 / 3, best_second * 2 / 3
        apart = min(self.plain[1].values()) - first_rest
        for (problem, times), rest in zip(
            self[1:], (first_rest, first_rest, second_rest), strict=True
        ):
            if own := {config: us - rest for config, us in times.items()}:
                is_fused = problem.variant.epilogue == "gated"
                yield Trial(
                    problem, own, own, next(iter(own)), None, (), apart if is_fused else None
                )

    def regret(self, target: Target) -> float:
        """The tables' choice over the best. One that was not timed counts as the worst."""

        def chosen(problem: Problem, times: Times) -> float:
            config = table_choice(problem, target)
            return times.get(config, max(times.values(), default=1.1 * self.best_first))

        first = self.fused if dispatch.fusion_pays(self.fused[0], target)[0] else self.plain
        return (
            chosen(*first) / self.best_first * chosen(*self.second) / min(self.second[1].values())
        )


def read(paths: list[Path]) -> list[Swept]:
    lines = (line for path in paths for line in lzma.decompress(path.read_bytes()).splitlines())
    return [Swept.of(json.loads(line)) for line in lines]


def with_losers(trials: list[Trial]) -> Iterator[Trial]:
    """The sweep leaves out what cannot win, and the fit has to learn that too."""
    configs: dict[Variant, dict[Config, None]] = defaultdict(dict)
    for trial in trials:
        configs[trial.problem.variant] |= dict.fromkeys(trial.screened)
    for trial in trials:
        losers = dict.fromkeys(configs[trial.problem.variant], LOSS * min(trial.screened.values()))
        yield replace(trial, screened=losers | trial.screened)


def direct_costs(layers: list[Swept], bits: int) -> tuple[DirectCosts, float]:
    """Those with which the choice loses least, and what it then loses."""
    rows = []
    for entry, _, _, (_, times) in layers:
        if entry["direct"] and ("fp4" in entry["recipe"]) == (bits == 4):
            size = 3 * entry["hidden"] * entry["width"] * bits / 8
            amounts = direct_bytes(entry["experts"], entry["top_k"], entry["tokens"], size)
            rows.append((*amounts, entry["direct"] / min(times.values())))
    found = np.array(rows)
    losses = {}
    for costs in (
        DirectCosts(a, b)
        for a in np.geomspace(1e-10, 1e-7, 31)
        for b in np.geomspace(1e-9, 1e-6, 31)
    ):
        gains = np.log(found[:, 2]) * np.where(found[:, :2] @ costs < 1, 1, -1)
        losses[costs] = float(np.exp(gains.clip(0).mean()))
    best = min(losses, key=losses.__getitem__)
    return DirectCosts(*(float(f"{cost:.2g}") for cost in best)), losses[best]
