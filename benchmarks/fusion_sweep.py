"""Times MLPs' first products with their activations fused and apart, for `fit_tables.py`.

The sizes are random, and none is a benchmark's. Run it again to add to the file.
"""

import itertools
import random

import sweeping

from fp8gemm._core.build.prebuild import build_all
from fp8gemm._core.config import Config
from fp8gemm._core.kernels.instance import Kernel
from fp8gemm._core.kernels.target import Target, current_target
from fp8gemm._core.problem import Problem, Variant
from fp8gemm._tools.bench.timing import Timer
from fp8gemm._tools.tune.journal import Trial
from fp8gemm._tools.tune.search import run_trial

VARIANTS = [
    Variant.of(recipe=recipe, accumulation=accumulation, epilogue=epilogue)
    for recipe, accumulation in (
        ("rowwise", "accurate"),
        ("rowwise", "fast"),
        ("blockwise", "accurate"),
    )
    for epilogue in ("gated", "activated")
]
CONFIGS = [
    Config((rows, 128, 128), schedule=schedule, cluster=cluster)
    for rows, schedule, cluster in itertools.product(
        (64, 128, 192, 256), ("cooperative", "pingpong"), ((1, 1), (2, 1), (1, 2))
    )
]


def problem_for(seed: int) -> Problem:
    draw, variant = random.Random(seed), VARIANTS[seed % len(VARIANTS)]
    tokens = int(2 ** draw.uniform(*draw.choice(((5.1, 10), (6.5, 9.5), (9, 13.5)))))
    k = 128 * int(2 ** draw.uniform(2.5, 5.5 if tokens > 2048 else 6))
    n = 128 * int(k * draw.uniform(2, 4.5 if tokens > 2048 else 6.5) / 128)
    return Problem(tokens, n, k, variant)


def legal(variant: Variant, target: Target) -> list[Config]:
    return [config for config in CONFIGS if not target.arch.why_illegal(config, variant)]


def trial_of(problem: Problem, target: Target, timer: Timer) -> Trial:
    return run_trial(problem, target, legal(problem.variant, target), timer)


def main() -> None:
    options, target = sweeping.options_of(__doc__), current_target("this benchmark")
    build_all(Kernel.serving(target.arch, v, c) for v in VARIANTS for c in legal(v, target))
    sweeping.add_trials(options, target, problem_for, trial_of)


if __name__ == "__main__":
    main()
