"""Process-wide switches. `current` is replaced whole, so that plans can use it in their key."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple


def environment_flag(name: str, default: bool = False) -> bool:
    text = os.environ.get(name, "").strip().lower()
    if text in ("1", "true", "yes", "on"):
        return True
    if text in ("0", "false", "no", "off"):
        return False
    if text:
        raise ValueError(f"{name} is {os.environ[name]!r}; use 1 or 0")
    return default


def keeps_sources() -> bool:
    return environment_flag("FP8GEMM_KEEP_SOURCES")


def has_random_delays() -> bool:
    return environment_flag("FP8GEMM_RANDOM_DELAYS")


class Settings(NamedTuple):
    batch_invariant: int  # How many requests for the mode are open.
    dependent_launch: bool
    table_version: int  # Counts changes in what tables may choose. Each outdates all plans.


current = Settings(
    batch_invariant=int(environment_flag("FP8GEMM_BATCH_INVARIANT")),
    dependent_launch=environment_flag("FP8GEMM_DEPENDENT_LAUNCH", default=True),
    table_version=0,
)
_lock = threading.Lock()


def count(name: str, step: int) -> None:
    global current
    with _lock:
        current = current._replace(**{name: getattr(current, name) + step})


@contextmanager
def batch_invariant() -> Iterator[None]:
    """Makes a row's bits independent of the batch that it is in.

    The mode holds in every thread for as long as any thread is inside such a block.
    """
    count("batch_invariant", 1)
    try:
        yield
    finally:
        count("batch_invariant", -1)


@contextmanager
def dependent_launch(enabled: bool) -> Iterator[None]:
    """Lets the benchmark time both ways in one process."""
    global current
    before = current.dependent_launch
    current = current._replace(dependent_launch=enabled)
    try:
        yield
    finally:
        current = current._replace(dependent_launch=before)
