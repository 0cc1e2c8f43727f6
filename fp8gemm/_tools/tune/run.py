"""One tuning run: compile, measure, choose, write."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ..._core import dispatch as _dispatch
from ..._core.build.prebuild import build_all
from ..._core.dispatch.table import Table
from ..._core.dispatch.table_writer import write_table
from ..._core.kernels.instance import Kernel
from ..._core.kernels.target import Target, current_target
from ..._core.problem import Problem
from ..._support.files import StrPath
from ..._support.progress import progress_bar
from ..bench.timing import Timer
from . import search
from .fit import fit_models
from .journal import Journal, read_measurements
from .report import Report
from .selection import choose_winners, rules_for


def run(
    problems: Sequence[Problem],
    output: StrPath,
    budget_seconds: float | None,
    exhaustive: bool,
    fit: bool = False,
) -> Report:
    if not problems:
        raise ValueError("there are no shapes to tune")
    if budget_seconds is not None and not budget_seconds > 0:
        raise ValueError(f"the budget is {budget_seconds} seconds; it must be positive")
    output = Path(output)
    if output.is_dir() or not output.parent.is_dir():
        raise ValueError(f"cannot write the table {output}: name a file in an existing folder")
    target = current_target("tuning")
    journal_path = output.with_name(f"{output.name}.measurements")
    if output.exists() and not journal_path.exists():
        raise ValueError(
            f"{output} exists, and not from an earlier tuning run; choose another name"
        )

    journal = Journal(journal_path, target, "exhaustive" if exhaustive else "pruned")
    pending = [problem for problem in dict.fromkeys(problems) if problem not in journal.trials]
    _measure(pending, target, journal, budget_seconds, exhaustive)

    # Earlier runs' shapes stay in the table, so that tuning can be added to.
    trials = list(journal.trials.values())
    winners = choose_winners(trials, target.arch)
    table = replace(new_table(output, target), rules=rules_for(trials, winners))
    if fit:
        table = replace(table, models=tuple(fit_models(trials, target).values()))
    write_table(output, table)
    unmeasured = sum(problem not in journal.trials for problem in pending)
    return Report(output, trials, winners, len(table.rules), unmeasured)


def refit(measurements: Sequence[Path], output: Path) -> Table:
    """Writes a table of cost models, with their networks beside it. It needs no GPU."""
    target, trials = read_measurements(measurements)
    if not (models := fit_models(trials, target)):
        raise ValueError(f"{len(trials)} problems are too few of any one kind to fit a model to")
    table = Table(
        str(output), target.arch, target.card, target.sm_count, f"{target.card}, refitted"
    )
    write_table(output, table := replace(table, models=tuple(models.values())), list(models))
    return table


def new_table(path: Path, target: Target) -> Table:
    setting = f"{target.card}, CUDA {torch.version.cuda}, {time.strftime('%Y-%m-%d')}"
    return Table(str(path), target.arch, target.card, target.sm_count, measured_on=setting)


def _measure(
    problems: list[Problem],
    target: Target,
    journal: Journal,
    budget: float | None,
    exhaustive: bool,
) -> None:
    shortlists = {problem: search.shortlist(problem, target, exhaustive) for problem in problems}
    build_all(
        Kernel.serving(target.arch, problem.variant, config)
        for problem, configs in shortlists.items()
        for config in (*configs, _dispatch.choose(problem, target).config)
    )
    timer, start = Timer(), time.monotonic()
    for problem in progress_bar(problems, "Tuning", len(problems)):
        if budget is not None and time.monotonic() - start > budget:
            break
        journal.add(search.run_trial(problem, target, shortlists[problem], timer))
