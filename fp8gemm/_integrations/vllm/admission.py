"""Decides, while a model is being built, whether fp8gemm serves a kind of layer."""

from __future__ import annotations

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core import dispatch
from ..._core.kernels.target import current_target
from ..._core.runtime import first_use
from ..._core.runtime.rehearsal import Rehearsal
from ..._formats.request import Request

_log = logging.getLogger("vllm.fp8gemm")
_reported: dict[tuple[str, str | None], None] = {}
_admitted: set[str] = set()


def admit(kind: str, rehearse: Callable[[], None], settings: str = "") -> tuple[bool, str | None]:
    """Builds and checks the kernels for every batch size. `rehearse` makes the layer's calls on
    meta tensors, or raises to decline. Layers with the same `settings` get the same answer."""
    if settings in _admitted:
        return True, None
    try:
        target, reason = current_target("fp8gemm"), None
        with Rehearsal(target) as needs:
            rehearse()
        if dispatch.choose(next(iter(needs.problems)), target).measured_on is None:
            raise RuntimeError(f"the table for {target} is only a prior; see `fp8gemm tune`")
        _make_ready(target, tuple(needs.variants), tuple(needs.units), torch.cuda.current_device())
    except Exception as error:
        reason = str(error).partition("\n")[0] or repr(error)
    report(kind, reason)
    if settings and reason is None:
        _admitted.add(settings)
    return reason is None, reason


def outline(granularity: str, *shape: int) -> tuple[Tensor, Tensor]:
    """A quantised matrix or stack on the meta device."""
    meta = torch.empty(0, device="meta")
    data, scale = (result.like(meta) for result in Request(granularity).results(*shape[-2:]))
    return data.expand(*shape[:-2], -1, -1), scale.expand(*shape[:-2], -1, -1)


def report(kind: str, reason: str | None) -> None:
    if (kind, reason) not in _reported:
        _reported[kind, reason] = None
        if reason is None:
            _log.info("fp8gemm serves %s", kind)
        else:
            _log.warning("fp8gemm leaves %s to vLLM: %s", kind, reason)


def fingerprint() -> str:
    return repr(sorted(kind for kind, reason in _reported if reason is None))


def check_overrides(ours: type, *names: str) -> None:
    """Raises if vLLM would call these methods with arguments that they do not heed."""
    if inspect.isabstract(ours):
        raise TypeError(f"{ours.__name__} lacks {sorted(vars(ours)['__abstractmethods__'])}")
    for name in names:
        own, theirs = (_parameters(getattr(kind, name)) for kind in (ours, ours.__bases__[-1]))
        if own != theirs:
            raise TypeError(f"{name} takes {theirs}")


def _parameters(method: Any) -> list[str]:
    return list(inspect.signature(method).parameters)


_make_ready = functools.cache(first_use.make_ready)
