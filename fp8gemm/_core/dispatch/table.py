"""A dispatch table in memory: ordered rules, then cost models for what no rule names."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..config import Config
from ..kernels import Architecture
from ..kernels.target import Target
from ..problem import MAX_DIMENSION, Problem, Variant, all_variants
from .cost_model import CostModel

SIZES = ("m", "n", "k", "groups")
ANY_SIZE = (1, MAX_DIMENSION)


@dataclass(frozen=True)
class Condition:
    """Which problems an entry is for. What it does not mention, it does not restrict."""

    sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    words: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    def admits(self, variant: Variant) -> bool:
        return all(getattr(variant, name) in words for name, words in self.words.items())

    def matches(self, problem: Problem) -> bool:
        low, high = self.sizes.get("m", ANY_SIZE)
        return low <= problem.m <= high and self.matches_weights(problem)

    def matches_weights(self, problem: Problem) -> bool:
        """Whatever its M."""
        for name, (low, high) in self.sizes.items():
            if name != "m" and not low <= getattr(problem, name) <= high:
                return False
        return self.admits(problem.variant)

    def variants(self) -> tuple[Variant, ...]:
        return _variants_admitted(tuple(self.words.items()))


@functools.lru_cache(maxsize=256)
def _variants_admitted(words: tuple[tuple[str, tuple[str, ...]], ...]) -> tuple[Variant, ...]:
    return tuple(filter(Condition(words=dict(words)).admits, all_variants()))


class Rule(NamedTuple):
    condition: Condition
    config: Config
    torch_is_faster: bool = False


class Region(NamedTuple):
    """Problems that give each SM a certain amount of output, however it is shaped."""

    condition: Condition
    results_per_sm: tuple[int, int]

    def contains(self, problem: Problem, sm_count: int) -> bool:
        low, high = self.results_per_sm
        return low <= problem.m * problem.n / sm_count <= high and self.condition.matches(problem)


@dataclass(frozen=True)
class Table:
    name: str
    arch: Architecture
    card: str | None = None  # Words of the GPU's name, in any letter case.
    sm_count: int | None = None
    measured_on: str | None = None  # None for a prior.
    rules: tuple[Rule, ...] = ()
    models: tuple[tuple[Condition, CostModel], ...] = ()
    torch_is_faster: tuple[Region, ...] = ()  # Than whatever a cost model chooses.

    @property
    def basis(self) -> str:
        return f"measured on {self.measured_on}" if self.measured_on else "a prior"

    def why_not_for(self, target: Target) -> str | None:
        if self.arch.name != target.arch.name:
            return f"it is for {self.arch.name}"
        if self.sm_count not in (None, target.sm_count):
            return f"it is for {self.sm_count} SMs, and {target.sm_count} are usable"
        # Whole words only: an H20 is no H200.
        ours, theirs = (
            {*(c or "").lower().replace("-", " ").split()} for c in (self.card, target.card)
        )
        return None if ours <= theirs else f"it is for the card {self.card}"

    def configs_for(self, variant: Variant) -> list[Config]:
        """Every configuration that this table can choose for a variant."""
        named = [rule.config for rule in self.rules if rule.condition.admits(variant)]
        for condition, model in self.models:
            if condition.admits(variant):
                named += model.candidates
        legal = (c for c in dict.fromkeys(named) if self.arch.why_illegal(c, variant) is None)
        return list(legal)
