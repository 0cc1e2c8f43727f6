"""Notes the problems that a program runs, so that they can be built or tuned ahead of time."""

from __future__ import annotations

import csv
import fcntl
import os
import threading
import warnings
from dataclasses import asdict

from ..kernels.target import Target
from ..problem import Problem
from ..shape_list import COLUMNS, MAX_SHAPES

_logged: set[Problem] = set()
_log_lock = threading.Lock()


def is_on() -> bool:
    return bool(os.environ.get("FP8GEMM_SHAPE_LOG"))


def record(problem: Problem) -> None:
    """Adds a problem to the file that FP8GEMM_SHAPE_LOG names. Processes may share the file."""
    path = os.environ.get("FP8GEMM_SHAPE_LOG")
    if not path or problem in _logged or len(_logged) >= MAX_SHAPES:
        return
    cells = {**asdict(problem), **asdict(problem.variant)}
    with _log_lock:
        _logged.add(problem)
        try:
            with open(path, "a", encoding="utf-8", newline="") as log:
                fcntl.flock(log, fcntl.LOCK_EX)
                # Each process writes a header, since the file may hold rows with other columns.
                header = [COLUMNS] if len(_logged) == 1 or not log.seek(0, os.SEEK_END) else []
                csv.writer(log).writerows([*header, [cells[name] for name in COLUMNS]])
        except OSError as error:
            warnings.warn(f"cannot write FP8GEMM_SHAPE_LOG={path}: {error.strerror}", stacklevel=2)


def build_command(problem: Problem, target: Target) -> str:
    words = asdict(problem.variant).items()
    options = " ".join(f"--{name.replace('_', '-')} {word}" for name, word in words)
    return (
        f"fp8gemm build --arch {target.arch.name} --sm-count {target.sm_count} "
        f"--shape {problem.shape} {options}"
    )
