"""Picks the configuration for a problem."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace

from .._kernels import Architecture
from .._kernels.target import Target, named_target
from .._problem.config import Config
from .._problem.problem import Problem, Variant
from .._support import settings as _settings
from .layers import tables_for
from .tile_order import with_tile_order


@dataclass(frozen=True)
class Choice:
    """A configuration, and where it came from."""

    config: Config
    file: str | None = None  # None if the caller gave the configuration.
    rule: int | None = None  # Counted from 1; None if the file's cost model chose.
    measured_on: str | None = None  # None if the file is a prior.
    torch_is_faster: bool = False

    def __str__(self) -> str:
        origin = "the cost model" if self.rule is None else f"rule {self.rule}"
        basis = f"measured on {self.measured_on}" if self.measured_on else "a prior, not measured"
        remark = "\n  torch._scaled_mm was faster here" if self.torch_is_faster else ""
        return f"{self.config}\n  from {origin} of {self.file} ({basis}){remark}"


def explain(
    m: int,
    n: int,
    k: int,
    recipe: str = "rowwise",
    arch: str | None = None,
    *,
    use_fast_accum: bool = False,
    sm_count: int | None = None,
) -> Choice:
    """Says how a product in the recipe's usual types would run, and why. It needs no GPU.

    The result has the `config`, and the `file` and `rule` behind it. Without a GPU of the
    architecture `arch`, the answer is for a typical one.
    """
    variant = Variant.of(recipe=recipe, accumulation="fast" if use_fast_accum else "accurate")
    return choose(Problem(m, n, k, variant), named_target(arch, sm_count))


def choose(problem: Problem, target: Target, forced: Config | None = None) -> Choice:
    settings = _settings.current
    invariant = bool(settings.batch_invariant)
    if forced is None:
        choice = _look_up(problem, target, invariant)
    elif reason := _objection(forced, target.arch, problem.variant, invariant):
        raise ValueError(f"config {forced} cannot run {problem}: {reason}")
    else:
        choice = Choice(forced)
    config = with_tile_order(choice.config, problem, target.sm_count)
    if not settings.dependent_launch:
        config = replace(config, dependent_launch=False, share_sm=False)
    return replace(choice, config=config)


def _objection(config: Config, arch: Architecture, variant: Variant, invariant: bool) -> str | None:
    if reason := arch.why_illegal(config, variant):
        return reason
    if invariant and not arch.family(config).is_batch_invariant(config):
        return "its sums would depend on the batch, and batch-invariant mode is on"
    return None


@functools.lru_cache(maxsize=256)
def _usable(
    configs: tuple[Config, ...], arch: Architecture, variant: Variant, invariant: bool
) -> list[Config]:
    return [config for config in configs if _objection(config, arch, variant, invariant) is None]


def _look_up(problem: Problem, target: Target, invariant: bool) -> Choice:
    objection = functools.partial(
        _objection, arch=target.arch, variant=problem.variant, invariant=invariant
    )
    if problem.variant.microscaled and not any(f.has_microscales for f in target.arch.families):
        raise RuntimeError(f"{target.arch.name} has no {problem.variant.recipe} kernels")
    reason = "no entry matches"
    for table in tables_for(target):
        for number, rule in enumerate(table.rules, start=1):
            if rule.condition.matches(problem) and objection(rule.config) is None:
                return Choice(
                    rule.config, table.name, number, table.measured_on, rule.torch_is_faster
                )
        for condition, model in table.models:
            if not condition.matches(problem):
                continue
            if usable := _usable(model.candidates, target.arch, problem.variant, invariant):
                best = model.best(usable, problem, target.sm_count)
                return Choice(best, table.name, None, table.measured_on)
            reason = objection(model.candidates[0]) or reason
    raise RuntimeError(f"no table has a configuration for {problem} on {target}: {reason}")
