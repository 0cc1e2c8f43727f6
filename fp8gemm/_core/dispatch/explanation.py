"""Says how a choice came about."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ..._formats.recipe import Recipe
from ..._support.words import printable
from ..config import Config
from ..kernels.target import Target, named_target
from ..problem import Problem, Variant
from .choice import Choice, WeightsKey, choose, entry_for, objection
from .layers import shipped_tables, user_tables
from .table import Table
from .table_writer import toml_value

_RUNNERS_UP = 4


@dataclass(frozen=True)
class Explanation(Choice):
    # Microseconds, if a cost model chose: for its choice, and then for the runners-up.
    _predictions: tuple[tuple[Config, float], ...] = ()
    _passed_over: tuple[str, ...] = ()
    _for_a_rule: str = ""

    def __str__(self) -> str:
        origin = "the cost model" if self.rule is None else f"rule {self.rule}"
        basis = f"measured on {self.measured_on}" if self.measured_on else "a prior, not measured"
        lines = [str(self.config), f"from {origin} of {self.file} ({basis})"]
        lines += ["torch._scaled_mm is likely to be faster here"] * self.torch_is_faster
        lines += [f"passed over {reason}" for reason in self._passed_over]
        lines += [f"predicted {time:8.2f} us  {config}" for config, time in self._predictions]
        return printable("\n  ".join([*lines, f"for a rule: config = {self._for_a_rule}"]))


def explain(
    m: int,
    n: int,
    k: int,
    recipe: Recipe | str = "rowwise",
    arch: str | None = None,
    *,
    use_fast_accum: bool = False,
    sm_count: int | None = None,
) -> Explanation:
    """Says how a product in the recipe's usual types would run, and why. It needs no GPU.

    The result has the `config`, and the `file` and `rule` behind it. Printed, it also shows the
    runners-up and what was passed over. Without a GPU of the architecture `arch`, the answer is
    for a typical one.
    """
    variant = Variant.for_recipe(recipe, use_fast_accum)
    return explain_problem(Problem(m, n, k, variant), named_target(arch, sm_count))


def explain_problem(problem: Problem, target: Target) -> Explanation:
    weights = WeightsKey.of(problem, target)
    entry = entry_for(weights, problem.m)
    config, predictions = entry.configs[0], []
    if entry.model is not None:
        rounded = weights.problem(entry.rounded(problem.m))
        times = entry.model.times(entry.configs, rounded, target.sm_count)
        best = times.argsort(kind="stable")[: 1 + _RUNNERS_UP]
        predictions = [(entry.configs[i], float(times[i])) for i in best]
        config = predictions[0][0]
    passed_over: list[str] = []
    for table in (*user_tables(), *shipped_tables(target.arch.name)):
        reasons = [
            *_refused_rules(table, problem, weights, entry.rule if table is entry.table else None)
        ]
        if table is entry.table:
            passed_over += reasons
            break
        if scope := table.why_not_for(target):
            reasons = [f"{table.name}: {scope}"]
        passed_over += reasons or [f"{table.name}: nothing in it serves this problem"]
    return Explanation(
        **vars(choose(problem, target)),
        _predictions=tuple(predictions),
        _passed_over=tuple(passed_over),
        _for_a_rule=toml_value(config.changed_fields()),
    )


def _refused_rules(
    table: Table, problem: Problem, weights: WeightsKey, end: int | None
) -> Iterator[str]:
    """Those before rule `end` whose conditions hold, but whose configuration cannot serve."""
    for number, rule in enumerate(table.rules[:end], start=1):
        if rule.condition.matches(problem) and (reason := objection(rule.config, weights)):
            yield f"rule {number} of {table.name}: {reason}"
