"""Builds many kernels at once, within the machine's cores and memory."""

from __future__ import annotations

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

import psutil

from ..._support.progress import progress_bar
from ..kernels.instance import Unit
from . import cache


def build_all(kernels: Iterable[Unit], folder: Path | None = None, jobs: int = 0) -> int:
    """Builds into `folder`, or the cache, and returns how many kernels were missing."""
    missing = [k for k in dict.fromkeys(kernels) if folder is not None or cache.find(k) is None]
    if not missing:
        return 0
    # The heaviest go first, so that no long build starts last.
    missing.sort(key=lambda kernel: -kernel.compile_memory_gib)
    target = folder or cache.cache_folder()
    pool = ThreadPoolExecutor(jobs or _jobs_that_fit(missing))
    try:
        builds = [pool.submit(cache.build, kernel, target) for kernel in missing]
        for finished in progress_bar(as_completed(builds), "Compiling kernels", len(builds)):
            finished.result()
    finally:
        pool.shutdown(cancel_futures=True)
    return len(missing)


def _jobs_that_fit(heaviest_first: list[Unit]) -> int:
    left = _available_bytes() / 2**30
    jobs = 0
    for kernel in heaviest_first[: len(os.sched_getaffinity(0))]:
        left -= kernel.compile_memory_gib
        jobs += left >= 0
    return max(jobs, 1)


def _available_bytes() -> int:
    available: int = psutil.virtual_memory().available
    try:  # A container may be allowed much less than its host has.
        return min(available, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return available
