"""What a tuning run achieved."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean

from ..._core.config import Config
from ..._core.problem import Problem
from .journal import Trial


@dataclass(frozen=True, repr=False)
class Report:
    path: Path
    _trials: Sequence[Trial]
    _winners: Mapping[Problem, Config]
    _rule_count: int
    _unmeasured: int

    @property
    def gain_over_tables(self) -> float:
        """The time with the tables that were in use, over the time with the new one on top."""
        return geometric_mean(
            [t.finalists[t.baseline] / self._time(t) for t in self._trials] or [1]
        )

    @property
    def gain_over_torch(self) -> float | None:
        """The same for `torch._scaled_mm`, on the shapes that it could run."""
        gains = [t.torch_time / self._time(t) for t in self._trials if t.torch_time]
        return geometric_mean(gains) if gains else None

    def __repr__(self) -> str:
        lines = [f"{'before':>9} {'after':>9} {'torch':>9}  (microseconds)"]
        for trial in self._trials:
            torch_time = f"{trial.torch_time:9.2f}" if trial.torch_time else f"{'-':>9}"
            times = f"{trial.finalists[trial.baseline]:9.2f} {self._time(trial):9.2f} {torch_time}"
            lines.append(f"{times}  {trial.problem}")
            lines += [f"  rejected for a wrong result: {config}" for config in trial.wrong]
        versus_torch = f", {self.gain_over_torch:.3f}x over torch" if self.gain_over_torch else ""
        lines.append(f"Gain: {self.gain_over_tables:.3f}x over the tables in use{versus_torch}.")
        lines.append(f"Wrote {self._rule_count} rules. Use them with FP8GEMM_TABLES={self.path}")
        if self._unmeasured:
            lines.append(f"The budget left {self._unmeasured} shapes out; run again to go on.")
        return "\n".join(lines)

    def _time(self, trial: Trial) -> float:
        return trial.finalists[self._winners[trial.problem]]
