"""The tuner's measurements. They are saved problem by problem, so that a run can resume."""

from __future__ import annotations

import json
import lzma
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..._core.config import Config
from ..._core.kernels import architecture_named
from ..._core.kernels.target import Target
from ..._core.problem import Problem, Variant
from ..._migrations import stored_config

_MAX_BYTES = 512 << 20


@dataclass(frozen=True)
class Trial:
    """Microseconds per call for one problem."""

    problem: Problem
    screened: dict[Config, float]  # Many configurations, timed briefly.
    finalists: dict[Config, float]  # The best ones and the baseline, timed together in full.
    baseline: Config  # What the tables chose before tuning.
    torch_time: float | None
    wrong: tuple[Config, ...] = ()
    apart_time: float | None = None  # With the activation in a kernel of its own.


class Journal:
    """A file with one JSON line per trial. Lines from another GPU are left alone."""

    def __init__(self, path: Path, target: Target, search: str) -> None:
        self._path = path
        self._scope = f"{target}, {search}"
        found = list(_read(path)) if path.exists() else []
        self.trials = {t.problem: t for scope, t in found if scope == self._scope}
        self._others = [
            t for scope, t in found if scope != self._scope and scope.startswith(f"{target}, ")
        ]
        self._is_exhaustive = search == "exhaustive"

    @property
    def all_trials(self) -> list[Trial]:
        return [*self._others, *self.trials.values()]

    @property
    def best_trials(self) -> list[Trial]:
        """One for each problem that either search has measured on this GPU."""
        others = {trial.problem: trial for trial in self._others}
        return list(
            (others | self.trials if self._is_exhaustive else self.trials | others).values()
        )

    def add(self, trial: Trial) -> None:
        self.trials[trial.problem] = trial
        entry = {
            "scope": self._scope,
            "problem": asdict(trial.problem),
            "screened": [(c.changed_fields(), round(t, 3)) for c, t in trial.screened.items()],
            "finalists": [(c.changed_fields(), round(t, 3)) for c, t in trial.finalists.items()],
            "baseline": trial.baseline.changed_fields(),
            "torch_time": trial.torch_time,
            "wrong": [config.changed_fields() for config in trial.wrong],
            "apart_time": trial.apart_time,
        }
        with self._path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(entry))  # The newline leads, to end any cut-off line.


def read_measurements(paths: Iterable[Path]) -> tuple[Target, list[Trial]]:
    """All that some journals hold, which has to be from one kind of GPU."""
    found = [(_target_of(scope), trial) for path in paths for scope, trial in _read(path)]
    targets = sorted({target for target, _ in found}, key=str)
    if len(targets) != 1:
        cards = " and ".join(map(str, targets)) or "no GPU"
        raise ValueError(f"the measurements are from {cards}; a table is fitted to one")
    return targets[0], list({trial.problem: trial for _, trial in found}.values())


def _read(path: Path) -> Iterator[tuple[str, Trial]]:
    """A name that ends in .xz means that it is compressed."""
    try:
        with (lzma.open if path.suffix == ".xz" else open)(path, "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (lzma.LZMAError, EOFError) as error:
        raise ValueError(f"{path}: {error}") from None
    if len(data) > _MAX_BYTES:
        raise ValueError(f"{path}: it holds more than {_MAX_BYTES >> 20} MiB")
    for line in data.splitlines():
        try:
            entry = json.loads(line)
            yield entry["scope"], _decode(entry, _target_of(entry["scope"]).arch.name)
        except (ValueError, KeyError, TypeError, AttributeError):
            continue  # An interruption cut this line short; its problem is measured again.


def _target_of(scope: str) -> Target:
    if not (found := re.fullmatch(r"(.*) \((\w+), (\d+) SMs\), \w+", scope)):
        raise ValueError(f"the scope is {scope!r}")
    return Target(architecture_named(found[2]), found[1], int(found[3]))


def _decode(entry: dict[str, Any], arch: str) -> Trial:
    def parse(fields: Any) -> Config:
        return Config.parse(stored_config(fields, arch), arch)

    variant = Variant.of(**entry["problem"].pop("variant"))
    return Trial(
        Problem(**entry["problem"], variant=variant),
        {parse(fields): float(time) for fields, time in entry["screened"]},
        {parse(fields): float(time) for fields, time in entry["finalists"]},
        parse(entry["baseline"]),
        entry["torch_time"],
        tuple(parse(fields) for fields in entry["wrong"]),
        entry.get("apart_time"),
    )
