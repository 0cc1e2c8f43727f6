"""Picks the configuration for a problem."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..._support import settings
from ..._support.layout import round_up
from ..._support.settings import Settings
from ..config import Config
from ..kernels.instance import Kernel
from ..kernels.target import Target
from ..problem import MAX_DIMENSION, Problem, Variant
from .cost_model import CostModel
from .layers import tables_for
from .table import ANY_SIZE, Table
from .tile_order import with_tile_order

_set_aside: set[Hashable] = set()


@dataclass(frozen=True)
class Choice:
    """A configuration, and where it came from."""

    config: Config
    file: str | None = None  # None if the caller gave the configuration.
    rule: int | None = None  # Counted from 1; None if the file's cost model chose.
    measured_on: str | None = None  # None if the file is a prior.
    torch_is_faster: bool = False


class WeightsKey(NamedTuple):
    """All that a choice depends on besides M. A server sees few of these, and new M all day."""

    n: int
    k: int
    groups: int
    variant: Variant
    target: Target
    settings: Settings
    named_tables: str | None

    @classmethod
    def of(cls, problem: Problem, target: Target) -> WeightsKey:
        sizes, tables = (problem.n, problem.k, problem.groups), os.environ.get("FP8GEMM_TABLES")
        return cls(*sizes, problem.variant, target, settings.current, tables)

    def problem(self, m: int) -> Problem:
        return Problem(m, self.n, self.k, self.variant, self.groups)


@dataclass(frozen=True, eq=False)
class Entry:
    """A rule or a cost model that serves some weights, for a range of M."""

    weights: WeightsKey
    table: Table
    rows: tuple[int, int]
    configs: tuple[Config, ...]
    rule: int | None = None
    model: CostModel | None = None

    def rounded(self, m: int) -> int:
        return coarse_m(m) if self.model is not None and self.model.coarse_m else m


def choose(problem: Problem, target: Target, forced: Config | None = None) -> Choice:
    weights = WeightsKey.of(problem, target)
    if forced is None:
        entry = entry_for(weights, problem.m)
        return _choice(entry, entry.rounded(problem.m))
    if reason := objection(forced, weights):
        raise ValueError(f"config {forced} cannot run {problem}: {reason}")
    return Choice(_completed(forced, weights, problem.m))


def is_served(problem: Problem, target: Target) -> bool:
    """Whether any table has a configuration for it."""
    return any(
        e.rows[0] <= problem.m <= e.rows[1] for e in _entries(WeightsKey.of(problem, target))
    )


def rows_alike(problem: Problem, target: Target) -> range:
    """Values of M around the problem's for which the tables choose the same, tile order aside."""
    weights, m = WeightsKey.of(problem, target), problem.m
    own = entry_for(weights, m)
    if own.model is not None and not own.model.coarse_m:
        return range(m, m + 1)
    coarse = coarse_range(m)
    low, high = max(coarse[0], own.rows[0]), min(coarse[-1], own.rows[1])
    for earlier in itertools.takewhile(lambda entry: entry is not own, _entries(weights)):
        if earlier.rows[1] < m:
            low = max(low, earlier.rows[1] + 1)
        else:
            high = min(high, earlier.rows[0] - 1)
    return range(low, high + 1)


def fusion_pays(problem: Problem, target: Target) -> tuple[bool, range]:
    """Whether a product with an activation in its epilogue beats the plain one and a kernel after
    it; and the values of M around the problem's for which the answer is the same."""
    weights, m = WeightsKey.of(problem, target), problem.m
    if is_served(problem, target):
        entry = entry_for(weights, m)
        return _beats_apart(entry, entry.rounded(m)), rows_alike(problem, target)
    ranges = [entry.rows for entry in _entries(weights)]
    low = max((last + 1 for _, last in ranges if last < m), default=1)
    high = min((first for first, _ in ranges if first > m), default=MAX_DIMENSION)
    return False, range(low, high)


@functools.lru_cache(maxsize=4096)
def _beats_apart(entry: Entry, m: int) -> bool:
    """A rule always does."""
    problem, target = entry.weights.problem(m), entry.weights.target
    if entry.model is None or (plain := plain_time(problem, target)) is None:
        return True
    fused = entry.model.times(entry.configs, problem, target.sm_count).min()
    return entry.model.fused_share(problem, fused, plain) < 1


def plain_time(fused: Problem, target: Target) -> float | None:
    """What the tables' models predict for the same product without its activation."""
    variant = replace(fused.variant, epilogue="plain", out_dtype="bf16")
    plain = replace(fused, n=fused.weight_rows, variant=variant)
    for entry in _entries(WeightsKey.of(plain, target)):
        if entry.model is not None and entry.rows[0] <= plain.m <= entry.rows[1]:
            return float(entry.model.times(entry.configs, plain, target.sm_count).min())
    return None


def entry_for(weights: WeightsKey, m: int) -> Entry:
    for entry in _entries(weights):
        if entry.rows[0] <= m <= entry.rows[1]:
            return entry
    target, variant = weights.target, weights.variant
    if variant.microscaled and not target.arch.search_space(variant):
        raise RuntimeError(f"{target.arch.name} has no {variant.recipe} kernels for {variant}")
    named = [config for table in tables_for(target) for config in table.configs_for(variant)]
    reason = (objection(named[-1], weights) if named else None) or "no entry matches"
    raise RuntimeError(
        f"no table has a configuration for {weights.problem(m)} on {target}: {reason}"
    )


def coarse_m(m: int) -> int:
    """Rounds up, in steps that hardly any tile tells apart: three of 144 rows end at 432."""
    if m <= 8:
        return 1 << (m - 1).bit_length()
    step = 8 if m <= 128 else 16 if m <= 2048 else 32 if m <= 4096 else 64
    return min(round_up(m, step), MAX_DIMENSION)


def coarse_range(m: int) -> range:
    """All that round to the same."""
    high = coarse_m(m)
    low = next((each for each in range(m, max(m - 64, 1), -1) if coarse_m(each - 1) != high), 1)
    return range(low, high + 1)


def set_aside(target: Target, variant: Variant, config: Config) -> None:
    """No call of this process gets that kernel on such a card any more."""
    _set_aside.add(_identity(target, variant, config))
    settings.count("table_version", 1)


def is_set_aside(target: Target, variant: Variant, config: Config) -> bool:
    return _identity(target, variant, config) in _set_aside


def _identity(target: Target, variant: Variant, config: Config) -> Hashable:
    return target.card, Kernel.serving(target.arch, variant, config), config.stream_k


def objection(config: Config, weights: WeightsKey) -> str | None:
    """Why a configuration cannot serve them."""
    arch = weights.target.arch
    if reason := arch.why_illegal(config, weights.variant):
        return reason
    if weights.settings.batch_invariant and not arch.family(config).is_batch_invariant(config):
        return "its sums would depend on the batch, and batch-invariant mode is on"
    if config.cluster_size > weights.target.max_cluster:
        return "this context cannot hold its cluster"
    if _set_aside and is_set_aside(weights.target, weights.variant, config):
        return "its kernel gave wrong results in a check"
    return None


@functools.lru_cache(maxsize=1024)
def _entries(weights: WeightsKey) -> list[Entry]:
    return [entry for table in tables_for(weights.target) for entry in _entries_in(table, weights)]


def _entries_in(table: Table, weights: WeightsKey) -> Iterator[Entry]:
    problem = weights.problem(1)
    for number, (condition, config, _) in enumerate(table.rules, start=1):
        if condition.matches_weights(problem) and objection(config, weights) is None:
            yield Entry(weights, table, condition.sizes.get("m", ANY_SIZE), (config,), rule=number)
    for condition, model in table.models:
        if condition.matches_weights(problem) and (
            usable := _usable(model.candidates, weights._replace(n=1, k=1, groups=1))
        ):
            yield Entry(weights, table, condition.sizes.get("m", ANY_SIZE), usable, model=model)


@functools.lru_cache(maxsize=256)
def _usable(configs: tuple[Config, ...], weights: WeightsKey) -> tuple[Config, ...]:
    return tuple(config for config in configs if objection(config, weights) is None)


@functools.lru_cache(maxsize=16384)
def _choice(entry: Entry, m: int) -> Choice:
    weights, table, config = entry.weights, entry.table, entry.configs[0]
    torch_is_faster = entry.rule is not None and table.rules[entry.rule - 1].torch_is_faster
    if entry.model is not None:
        problem, sm_count = weights.problem(m), weights.target.sm_count
        config = entry.model.best(entry.configs, problem, sm_count)
        regions = (region for t in tables_for(weights.target) for region in t.torch_is_faster)
        torch_is_faster = any(region.contains(problem, sm_count) for region in regions)
    completed = _completed(config, weights, m)
    return Choice(completed, table.name, entry.rule, table.measured_on, torch_is_faster)


def _completed(config: Config, weights: WeightsKey, m: int) -> Config:
    config = with_tile_order(config, weights.problem(m), weights.target.sm_count)
    if weights.settings.dependent_launch:
        return config
    return replace(config, dependent_launch=False, share_sm=False)
