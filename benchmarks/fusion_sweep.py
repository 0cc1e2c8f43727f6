"""Times MLPs' first products with their activations fused and apart, for `fit_tables.py`.

The sizes are random, and none is a benchmark's. Run it again to add to the file.
"""

import argparse
import itertools
import random
import time
from pathlib import Path

from fp8gemm._core.build.prebuild import build_all
from fp8gemm._core.config import Config
from fp8gemm._core.kernels.instance import Kernel
from fp8gemm._core.kernels.target import current_target
from fp8gemm._core.problem import Problem, Variant
from fp8gemm._tools.bench.timing import Timer
from fp8gemm._tools.tune.journal import Journal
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0, help="of the file's first problem")
    options, target = parser.parse_args(), current_target("this benchmark")
    legal = {v: [c for c in CONFIGS if not target.arch.why_illegal(c, v)] for v in VARIANTS}
    build_all(Kernel.serving(target.arch, v, c) for v, configs in legal.items() for c in configs)
    journal, timer = Journal(options.output, target, "pruned"), Timer()
    end = time.monotonic() + options.seconds
    for problem in map(problem_for, itertools.count(options.seed)):
        if time.monotonic() > end:
            break
        if problem not in journal.trials:
            journal.add(run_trial(problem, target, legal[problem.variant], timer))


if __name__ == "__main__":
    main()
