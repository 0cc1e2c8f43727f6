"""Times likely configurations on random products, for `fit_tables.py`.

Run it again to add to the file.
"""

import functools
import random
from collections import Counter
from typing import Any

import sweeping
import torch

from fp8gemm._core.build.prebuild import build_all
from fp8gemm._core.config import Config
from fp8gemm._core.dispatch.choice import WeightsKey, entry_for
from fp8gemm._core.dispatch.layers import configs_in_tables
from fp8gemm._core.kernels.instance import Kernel
from fp8gemm._core.kernels.target import Target, current_target
from fp8gemm._core.problem import Problem, Variant
from fp8gemm._tools.bench import peers
from fp8gemm._tools.bench.suites import SUITES
from fp8gemm._tools.bench.timing import Timer
from fp8gemm._tools.bench.workload import workload_for
from fp8gemm._tools.tune.journal import Trial
from fp8gemm._tools.tune.search import formula_times

# For these, the whole search space is tried. For others, the tables' candidates are.
EXPLORED = [
    Variant.of(recipe="tensorwise", accumulation="fast"),
    Variant.of(recipe="tensorwise"),
    Variant.of(recipe="blockwise"),
]
WEIGHT_GRADIENT = Variant.of(recipe="blockwise", blocks="1x128-1x128")
WEIGHT_ONLY = [Variant.of(recipe=recipe, a_dtype="bf16") for recipe in ("mxfp4", "nvfp4")]
# Variants, and the range of M as powers of two. They take turns.
KINDS = [
    *[(EXPLORED, (0, 7.2))] * 8,
    *[(EXPLORED, (7, 10.6))] * 7,
    *[(EXPLORED, (10, 14))] * 3,
    ([WEIGHT_GRADIENT], (7, 14)),
    *[(WEIGHT_ONLY, (0, 6))] * 2,
    (WEIGHT_ONLY, (5, 13)),
    ([Variant.of(recipe="mxfp8", a_dtype="bf16")], (0, 9)),
    *[([Variant.of(recipe=recipe) for recipe in ("mxfp8", "nvfp4")], (0, 12))] * 2,
    ([Variant.of(recipe="mxfp4", a_dtype="bf16", accumulation="fast")], (5.1, 13)),
    ([Variant.of(accumulation=a, grouping="m") for a in ("fast", "accurate")], (0, 11)),
]
KNOWN_WEIGHTS = sorted({(shape.n, shape.k) for shape in SUITES["standard"]})
MOST_FLOPS, MOST_WEIGHTS = 1.3e12, 1e9
TIMED, SLACK = 48, 1.4


def problem_for(seed: int) -> Problem:
    """Some have the weights of well-known models, some have small ones, and some a short K."""
    draw = random.Random(seed)
    variants, rows = KINDS[seed % len(KINDS)]
    variant = draw.choice(variants)
    while True:
        power, kind = draw.uniform(*rows), draw.random()
        m = int(2 ** (round(power) if draw.random() < 0.3 else power))
        step, low = draw.choice((64, 128, 128, 256)), 7 if kind < 0.2 else 10.5
        n, k = (step * max(round(2 ** draw.uniform(low, top) / step), 1) for top in (15.3, 14.5))
        n, k = draw.choice(KNOWN_WEIGHTS) if kind > 0.75 else (n, k)
        k = draw.choice((128, 256, 384, 512)) if 0.2 < kind < 0.26 else k
        groups = 1 if variant.grouping == "none" else 2 ** draw.randint(2, 7)
        problem = Problem(m, n, k, variant, groups)
        if problem.flops < MOST_FLOPS and groups * n * k < MOST_WEIGHTS:
            return problem


@functools.cache
def configs_for(variant: Variant, target: Target) -> list[Config]:
    if variant in EXPLORED:
        return [c for c in target.arch.search_space(variant) if c.family == "persistent"]
    return configs_in_tables(target, variant)


def likely_configs(problem: Problem, target: Target) -> list[Config]:
    """The formula's favourites, and three that it rejects, so that the fit learns why."""
    most_of_a_tile = 10 if problem.m <= 64 else 3
    configs, per_tile, likely = configs_for(problem.variant, target), Counter[Any](), []
    times = formula_times(configs, problem, target)
    order = [(configs[i], times[i] / times.min()) for i in times.argsort()]
    for config, share in order:
        per_tile[tile := (config.tile, config.transposed, config.schedule)] += 1
        likely += [config] * bool(share < SLACK and per_tile[tile] <= most_of_a_tile)
    likely = likely[: TIMED if times.min() < 200 else TIMED // 2]
    others = [config for config, share in order if share < 2 and config not in likely]
    return likely + random.Random(str(problem)).sample(others, min(len(others), 3))


def runners_up(problem: Problem, target: Target) -> list[Config]:
    """Those that the tables' model nearly chose."""
    entry = entry_for(WeightsKey.of(problem, target), problem.m)
    if entry.model is None:
        return []
    times = entry.model.times(entry.configs, problem, target.sm_count)
    return [entry.configs[i] for i in times.argsort()[:8]]


def trial_of(problem: Problem, target: Target, timer: Timer) -> Trial:
    work = workload_for(problem, skewed=True)
    chosen = sweeping.table_choice(problem, target)
    configs = list(
        dict.fromkeys([chosen, *runners_up(problem, target), *likely_configs(problem, target)])
    )
    calls: list[Any] = [work.ours(config) for config in configs]
    first = calls[0](0)
    some = slice(None, None, len(first) // 64 + 1)
    errors = (torch.stack([call(0)[some].clone() for call in calls]) - first[some]).float()
    if not work.is_right(first) or not errors.norm(dim=2).max() < 0.3 * first[0].float().norm():
        raise ValueError(f"a result is wrong on {problem}")
    peer = peers.checked_call("torch", work) if problem.variant.recipe == "tensorwise" else None
    # Kernels that share SMs take several calls to settle into their places.
    count = max(work.fewest_calls // 2 + 1, min(work.fewest_calls, 8))
    times = timer.microseconds(calls + [peer] * callable(peer), count, 3)
    torch_time = times.pop() if callable(peer) else None
    screened = dict(zip(configs, times, strict=True))
    return Trial(problem, screened, {chosen: times[0]}, chosen, torch_time)


def main() -> None:
    options, target = sweeping.options_of(__doc__), current_target("this benchmark")
    variants = {variant for own, _ in KINDS for variant in own}
    build_all(Kernel.serving(target.arch, v, c) for v in variants for c in configs_for(v, target))
    sweeping.add_trials(options, target, problem_for, trial_of)


if __name__ == "__main__":
    main()
