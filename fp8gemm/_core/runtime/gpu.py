"""All that the runtime asks of a GPU through torch and the driver."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from ..._support import driver
from ..._support.torch_internals import current_device, current_stream
from ..._support.torch_internals import empty_on_gpu as empty
from ..kernels.target import Target, target_in

__all__ = ["context", "current", "current_device", "current_stream", "device_of", "empty"]

_STAY = nullcontext()


def device_of(tensor: Tensor) -> int | None:
    return tensor.get_device() if tensor.is_cuda else None


def current(device: int) -> AbstractContextManager[None]:
    """Makes it the current device for a block."""
    return _STAY if current_device() == device else driver.on_device(device)


def context(device: int) -> tuple[int, Target]:
    """The id of the context in which a launch would now run, and what that has of the device."""
    stream = current_stream(device)
    if (found := driver.context_of(stream)) is None:
        driver.bind_thread(device)
        found = driver.context_of(stream)
        assert found is not None
    return found.id, target_in(device, found.sm_count)
