"""Decides, while a model is being built, whether fp8gemm serves a kind of layer."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ..._core import dispatch as _dispatch
from ..._core.kernels.target import Target, current_target
from ..._core.problem import Problem, Variant
from ..._ops.experts import self_check as experts_check
from ..._ops.matmul import self_check

_log = logging.getLogger("vllm.fp8gemm")
_verdicts: dict[tuple[str, str | None], None] = {}
_check_quantizers = functools.cache(self_check.check_quantizers)
_TYPICAL_ROWS = 16


def admit(kind: str, needs: Callable[[], Iterable[Problem]]) -> tuple[bool, str | None]:
    """Builds and checks the kernels for every batch size. `needs` may raise to decline."""
    try:
        problems, reason = list(needs()), None
        prepare(problems)
    except Exception as error:
        reason = str(error).partition("\n")[0] or repr(error)
    report(kind, reason)
    return reason is None, reason


def prepare(problems: list[Problem]) -> None:
    target = current_target("fp8gemm")
    if _dispatch.choose(problems[0], target).measured_on is None:
        raise RuntimeError(f"the table for {target} is only a prior; see `fp8gemm tune`")
    for problem in problems:
        _make_ready(target, problem.variant, torch.cuda.current_device())


def problem_of(n: int, k: int, variant: Variant, groups: int = 1) -> Problem:
    return Problem(_TYPICAL_ROWS, n, k, variant, groups)


def report(kind: str, reason: str | None) -> None:
    if (kind, reason) not in _verdicts:
        _verdicts[kind, reason] = None
        if reason is None:
            _log.info("fp8gemm serves %s", kind)
        else:
            _log.warning("fp8gemm leaves %s to vLLM: %s", kind, reason)


def fingerprint() -> str:
    return repr(sorted(kind for kind, reason in _verdicts if reason is None))


def check_overrides(ours: type, *names: str) -> None:
    """Raises if vLLM would call these methods with arguments that they do not heed."""
    if inspect.isabstract(ours):
        raise TypeError(f"{ours.__name__} lacks {sorted(vars(ours)['__abstractmethods__'])}")
    for name in names:
        own, theirs = (_parameters(getattr(kind, name)) for kind in (ours, ours.__base__))
        if own != theirs:
            raise TypeError(f"{name} takes {theirs}")


def _parameters(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters)


@functools.cache
def _make_ready(target: Target, variant: Variant, device: int) -> None:
    self_check.check_tables(target, [variant], device)
    if variant.grouping == "m" and not variant.gated:
        experts_check.check(target, device)
    if variant.grouping == "none":
        _check_quantizers(target, device)
