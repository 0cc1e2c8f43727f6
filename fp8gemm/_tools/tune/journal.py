"""The tuner's measurements. They are saved problem by problem, so that a run can resume."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..._kernels.target import Target
from ..._problem.config import Config
from ..._problem.problem import Problem, Variant


@dataclass(frozen=True)
class Trial:
    """Microseconds per call for one problem."""

    problem: Problem
    screened: dict[Config, float]  # Many configurations, timed briefly.
    finalists: dict[Config, float]  # The best ones and the baseline, timed together in full.
    baseline: Config  # What the tables chose before tuning.
    torch_time: float | None
    wrong: tuple[Config, ...] = ()


class Journal:
    """A file with one JSON line per trial. Lines from another GPU or search are left alone."""

    def __init__(self, path: Path, target: Target, search: str) -> None:
        self._path = path
        self._scope = f"{target}, {search}"
        self.trials: dict[Problem, Trial] = {}
        for line in path.read_bytes().splitlines() if path.exists() else ():
            try:
                entry = json.loads(line)
                if entry["scope"] == self._scope:
                    trial = _decode(entry)
                    self.trials[trial.problem] = trial
            except (ValueError, KeyError, TypeError):
                continue  # An interruption cut this line short; its problem is measured again.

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
        }
        with self._path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(entry))  # The newline leads, to end any cut-off line.


def _decode(entry: dict[str, Any]) -> Trial:
    variant = Variant.of(**entry["problem"].pop("variant"))
    return Trial(
        Problem(**entry["problem"], variant=variant),
        {Config.parse(fields): float(time) for fields, time in entry["screened"]},
        {Config.parse(fields): float(time) for fields, time in entry["finalists"]},
        Config.parse(entry["baseline"]),
        entry["torch_time"],
        tuple(map(Config.parse, entry["wrong"])),
    )
