"""GPU timing by CUDA graph replay, shared by the benchmark and the tuner."""

from __future__ import annotations

import itertools
import statistics
import time
from collections.abc import Callable, Sequence

import torch

REPLAYS = 7

# Makes one call. Its argument counts the calls, so that it can rotate through weights.
Call = Callable[[int], object]


class Timer:
    """Captures graphs that share one memory pool, and replays them in turn."""

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()
        self._latest: list[torch.cuda.CUDAGraph] = []  # A pool lives only as long as a graph in it.

    def microseconds(
        self, calls: Sequence[Call], count: int, replays: int = REPLAYS
    ) -> list[float]:
        """The median time per call of each contender, over replays of `count` calls."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            graphs = self._latest = [
                self._capture(call, range(i * count, (i + 1) * count))
                for i, call in enumerate(calls)
            ]
            marks = [[_event() for _ in range(len(graphs) + 1)] for _ in range(replays)]
            for graph in graphs:
                graph.replay()
            # Nothing waits for the GPU in between, so host time stays out of the spans.
            for row in marks:
                row[0].record()
                for graph, mark in zip(graphs, row[1:], strict=True):
                    graph.replay()
                    mark.record()
        self._stream.synchronize()
        return [
            1000 * statistics.median(row[i].elapsed_time(row[i + 1]) for row in marks) / count
            for i in range(len(graphs))
        ]

    def _capture(self, call: Call, indices: range) -> torch.cuda.CUDAGraph:
        call(0)  # First-use work stays outside the graph.
        graph = torch.cuda.CUDAGraph()
        # torch.cuda.graph would also collect garbage, which takes longer than the measurement.
        graph.capture_begin(pool=self._pool)
        try:
            for index in indices:
                call(index)
        finally:
            graph.capture_end()
        return graph


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)


def host_microseconds(calls: Sequence[Call], count: int = 300, rounds: int = 15) -> list[float]:
    """The median host time per eager call. `count` stays below the depth of the launch queue."""
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(rounds):
        for call, times in zip(calls, samples, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for index in range(count):
                call(index)
            times.append(1e6 * (time.perf_counter() - start) / count)
    return [statistics.median(times) for times in samples]


def copy_bandwidth() -> float:
    """The bytes per microsecond that a large device copy reads and writes, at its best."""
    source = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    target = torch.empty_like(source)
    marks = [_event() for _ in range(100)]
    for mark in marks:
        target.copy_(source)  # In a graph, the same copy is a fifth slower.
        mark.record()
    torch.cuda.synchronize()
    elapsed: float = min(a.elapsed_time(b) for a, b in itertools.pairwise(marks))
    return 2 * source.numel() / (1000 * elapsed)
