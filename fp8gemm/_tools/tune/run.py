"""One tuning run: compile, measure, choose, write."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ..._core import dispatch
from ..._core.build.prebuild import build_all
from ..._core.dispatch.table import Table
from ..._core.dispatch.table_file import read_table
from ..._core.dispatch.table_writer import write_table
from ..._core.kernels.instance import Kernel
from ..._core.kernels.target import Target, current_target
from ..._core.problem import Problem
from ..._support.files import StrPath, read_text
from ..._support.progress import progress_bar
from ..bench.timing import Timer
from . import search
from .fit import fit_models
from .journal import Journal, read_measurements
from .report import Report
from .selection import choose_winners, is_tuned, rules_for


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
    journal = Journal(journal_path, target, "exhaustive" if exhaustive else "pruned")
    earlier = _earlier_table(output, target, journal)
    pending = [problem for problem in dict.fromkeys(problems) if problem not in journal.trials]
    _measure(pending, target, journal, budget_seconds, exhaustive)

    # Earlier runs' shapes stay in the table, so that tuning can be added to.
    trials = journal.best_trials
    winners = choose_winners(trials, target.arch)
    table = replace(new_table(output, target), rules=rules_for(trials, winners))
    models = tuple(fit_models(trials, target).values()) if fit else ()
    _earlier_table(output, target, journal)  # It may have been edited in the meantime.
    write_table(output, replace(table, models=models or earlier.models))
    unmeasured = sum(problem not in journal.trials for problem in pending)
    return Report(output, trials, winners, len(table.rules), unmeasured)


def _earlier_table(output: Path, target: Target, journal: Journal) -> Table:
    """Raises unless all that the file holds is the tuner's own work on this GPU."""
    if not output.exists():
        return new_table(output, target)
    advice = "tuning would erase that. Choose another name; FP8GEMM_TABLES takes several tables"
    if not journal.all_trials:
        raise ValueError(
            f"{output} exists, and not from an earlier tuning run on {target}; {advice}"
        )
    table = read_table(output)
    if (table.card, table.sm_count) != (target.card, target.sm_count):
        raise ValueError(f"{output} is for another GPU; {advice}")
    for number, rule in enumerate(table.rules, start=1):
        if not is_tuned(rule, journal.all_trials):
            raise ValueError(f"rule {number} of {output} is not the tuner's; {advice}")
    if table.torch_is_faster or "#" in read_text(output):
        raise ValueError(f"{output} has been edited; {advice}")
    return table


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
        for config in (*configs, dispatch.choose(problem, target).config)
    )
    timer, start = Timer(), time.monotonic()
    for problem in progress_bar(problems, "Tuning", len(problems)):
        if budget is not None and time.monotonic() - start > budget:
            break
        journal.add(search.run_trial(problem, target, shortlists[problem], timer))
