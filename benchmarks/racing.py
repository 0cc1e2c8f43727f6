"""Times contenders in turns."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fp8gemm._tools.bench.timing import Timer

ROUNDS = 7
ROTATIONS = 4  # In one graph, so that the cost of starting it hardly counts.

Calls = Sequence[Callable[[], Tensor]]  # One for each copy of the weights.


def in_graphs(
    timer: Timer, contenders: dict[str, Calls], expected: Sequence[Tensor], tolerance: float
) -> dict[str, float]:
    """Microseconds a call. Each contender's calls have to give `expected`, as far as that goes."""
    for name, calls in contenders.items():
        for found, right in zip([call() for call in calls], expected, strict=False):
            if not (error := (found - right).norm() / right.norm()) < tolerance:
                raise ValueError(f"{name} has a relative error of {error:.3g}")
    (count,) = set(map(len, contenders.values()))
    chains = [lambda i, calls=calls: calls[i % count]() for calls in contenders.values()]
    return dict(zip(contenders, timer.microseconds(chains, ROTATIONS * count), strict=True))


def by_the_clock(calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    """Median wall times in microseconds, after a round to warm up."""
    spans: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + ROUNDS):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            spans[name].append(1e6 * (time.perf_counter() - start))
    return {name: statistics.median(times[1:]) for name, times in spans.items()}
