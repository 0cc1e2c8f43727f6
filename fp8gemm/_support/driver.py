"""What Python asks the CUDA driver."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch


class Context(NamedTuple):
    id: int
    sm_count: int  # A green context has only some of its device's.


_contexts: dict[int, Context] = {}
_MAX_CONTEXTS = 1024


def context_of(stream: int) -> Context | None:
    """Where work on that stream would run. None if the thread has no context yet."""
    driver = _bindings()
    status, handle = driver.cuStreamGetCtx(stream)
    if status == driver.CUresult.CUDA_ERROR_INVALID_CONTEXT:
        return None
    number = int(_checked(*driver.cuCtxGetId(_checked(status, handle))))
    if (context := _contexts.get(number)) is None:
        kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
        context = Context(number, _checked(*driver.cuCtxGetDevResource(handle, kind)).sm.smCount)
        if len(_contexts) >= _MAX_CONTEXTS:
            _contexts.clear()
        _contexts[number] = context
    return context


def bind_thread(device: int) -> None:
    """Gives a new thread the device's primary context, as any launch would. Others keep theirs."""
    driver = _bindings()
    if not int(_checked(*driver.cuCtxGetCurrent())):
        primary = driver.cuDevicePrimaryCtxRetain(_checked(*driver.cuDeviceGet(device)))
        _checked(*driver.cuCtxSetCurrent(_checked(*primary)))


@contextmanager
def on_device(device: int) -> Iterator[None]:
    """Visits another device. torch alone would come back to the first one's primary context."""
    driver = _bindings()
    before = _checked(*driver.cuCtxGetCurrent())
    try:
        with torch.cuda.device(device):
            yield
    finally:
        if int(before):
            _checked(*driver.cuCtxSetCurrent(before))


@functools.cache
def _bindings() -> Any:
    return importlib.import_module("cuda.bindings.driver")


def _checked(status: Any, result: Any = None) -> Any:
    if status:
        raise RuntimeError(f"the CUDA driver failed with {status.name}")
    return result
