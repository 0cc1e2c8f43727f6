"""What the sweeps share: they time one random problem after another, and add each to a file."""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from fp8gemm._core import dispatch
from fp8gemm._core.config import Config
from fp8gemm._core.kernels.target import Target
from fp8gemm._core.problem import Problem
from fp8gemm._tools.bench.timing import Timer
from fp8gemm._tools.tune.journal import Journal, Trial


def table_choice(problem: Problem, target: Target) -> Config:
    """As measurements name it, which is without a tile order."""
    return replace(dispatch.choose(problem, target).config, raster="auto", swizzle=0)


def options_of(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0, help="of the file's first entry")
    return parser.parse_args()


def seeds(first: int, seconds: float) -> Iterator[int]:
    end = time.monotonic() + seconds
    return itertools.takewhile(lambda _: time.monotonic() < end, itertools.count(first))


def add_trials(
    options: argparse.Namespace,
    target: Target,
    problem_for: Callable[[int], Problem],
    trial_of: Callable[[Problem, Target, Timer], Trial],
) -> None:
    journal, timer = Journal(options.output, target, "pruned"), Timer()
    for problem in map(problem_for, seeds(options.seed, options.seconds)):
        if problem not in journal.trials:
            journal.add(trial_of(problem, target, timer))
