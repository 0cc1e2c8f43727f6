"""Has a library checked once on a GPU where it has never been verified, and remembers a pass."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from .. import build as _build
from ..build.fingerprint import digest, stem
from ..kernels.instance import Unit
from ..kernels.target import Target

_Result = TypeVar("_Result")


class WrongResult(RuntimeError):
    pass


class Subject(NamedTuple):
    """What one check vouches for."""

    unit: Unit
    target: Target
    detail: str = ""  # A run-time setting that takes a path of its own through the kernel.

    @property
    def name(self) -> str:
        return f"{_stem(self.unit)}-{digest(self.target.card, self.detail)}.checked"


_stem = functools.cache(stem)
_passed: set[str] = set()


def guarded(
    run: Callable[..., _Result], subject: Subject, check: Callable[[], bool | None]
) -> Callable[..., _Result | None]:
    """`run`, preceded by `check` until that has passed. If that returns False, nothing is run."""
    if _has_passed(subject):
        return run
    checked = False

    def checking_first(*arguments: Any) -> _Result | None:
        nonlocal checked
        if not checked and torch.cuda.is_current_stream_capturing():
            warnings.warn(
                f"fp8gemm cannot check {subject.unit.name} during graph capture; "
                "make the call once outside, or run `fp8gemm doctor --self-test`",
                stacklevel=2,
            )
        elif not checked:
            if check() is False:
                return None
            checked = True
        return run(*arguments)

    return checking_first


def record(subject: Subject, wrong: int, total: int) -> None:
    """Remembers that a check found no wrong value, or else raises."""
    if wrong:
        raise WrongResult(
            f"{subject.unit.name} got {wrong} of {total} values wrong in a check on "
            f"{subject.target}. Please report this"
        )
    _passed.add(subject.name)
    with contextlib.suppress(OSError, _build.BuildError):  # Memory will do for a read-only cache.
        _file(subject).touch()


def _has_passed(subject: Subject) -> bool:
    with contextlib.suppress(OSError, _build.BuildError):
        return subject.name in _passed or _file(subject).exists()
    return False


def _file(subject: Subject) -> Path:
    return _build.cache_folder() / subject.name
