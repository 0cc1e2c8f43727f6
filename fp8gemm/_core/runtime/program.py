"""The kernels of one kind of call. They are planned once, and launched together by one C call.

A call is packed as words: the stream, scratch memory, the addresses of the inputs and of the
results, the scalars, and perhaps the number of rows.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Callable
from ctypes import byref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._support.layout import Layout, Result, extent, round_up
from ..kernels import abi
from . import gpu
from .call_cache import Plan, Tensors
from .copies import Copies
from .declaration import Scalar
from .library import Library
from .rehearsal import Rehearsal

_SCRATCH_WORD = 1 << abi.SOURCE_SHIFT
_SCRATCH_ALIGNMENT = 256


class Replace(Exception):
    """Raised by a lowering that needs other inputs, or other options."""

    def __init__(self, copies: Copies, **options: Any) -> None:
        self.copies, self.options = copies, options


class Evaluate(Exception):
    """Raised by a lowering that leaves the call to the op's `evaluate`."""


class ClusterTooLarge(RuntimeError):
    pass


class Step(NamedTuple):
    library: Library
    name: str
    arguments: abi.Struct
    options: abi.Struct
    what: object  # For errors.
    set_rows: Callable[[Any, int], None] | None = None  # Changes the arguments in place.


def input_word(index: int) -> int:
    return (2 + index) << abi.SOURCE_SHIFT


def is_input(word: int) -> bool:
    return word >= input_word(0)


class Program:
    """It has to be built with its device current."""

    _library: Library | None = None
    _out_place: int | None = None
    _staging: Result | None = None
    # A lowering may promise that it would do the same for these, but for the number of rows.
    rows_served = range(0)
    _open_rows: int | None = None
    _owner: Program | None = None  # Of the steps, if they are another program's.

    def __init__(
        self,
        device: int,
        results: tuple[Result, ...],
        scalars: tuple[Scalar, ...],
        inputs: int,
        rehearsal: Rehearsal | None = None,
    ) -> None:
        self.device, self.rehearsal = device, rehearsal
        context, self.target = gpu.context(device) if rehearsal is None else (0, rehearsal.target)
        self.results = [Layout(*each[:3], input_word(inputs + i)) for i, each in enumerate(results)]
        self.guards: list[Callable[[Plan], Plan]] = []  # Each wraps the finished plan.
        self._results, self._scalars = results, scalars
        self._first_scalar = inputs + len(results)
        self._state = abi.Program(0, device, context, _SCRATCH_WORD, 0)
        self._handle = byref(self._state)
        self._steps: list[Step] = []
        self._own_scratch = 0  # Where the last that `scratch` gave out ends.

    def __del__(self) -> None:
        if self._library is not None and self._owner is None:
            self._library.destroy(self._handle)

    def write_to(self, place: int | None, inputs: list[Any], reachable: bool) -> None:
        """Has the first result go into one of the inputs."""
        assert place is not None
        self._out_place, out = place, inputs[place]
        self.results[0] = Layout(out.shape, out.strides, out.dtype, self.results[0].word, out.skew)
        if not reachable:
            self.stage_result()

    def stage_result(self) -> None:
        """Has kernels write the first result to an aligned tensor, from which it is copied."""
        self._staging = Result.aligned(self._results[0].shape, self._results[0].dtype)
        self.results[0] = Layout(*self._staging[:3], self.results[0].word)

    def scalar(self, name: str, default: float) -> int:
        """Its word, or that of a constant if the op has no such scalar."""
        for index, declared in enumerate(self._scalars):
            if declared.name == name:
                return input_word(self._first_scalar + index)
        return abi.real(default)

    def open_rows(self, rows: int) -> int:
        """A word that stands for the number of rows. Steps that have it serve other numbers as they
        are; without it, each is copied and changed by its `set_rows`."""
        self._open_rows = rows
        return input_word(self._first_scalar + len(self._scalars))

    def scratch(self, result: Result) -> Layout:
        """Temporary memory that lasts for one call."""
        offset = round_up(self._state.scratch_bytes, _SCRATCH_ALIGNMENT)
        whole = Layout(result.whole_shape, result.strides, result.dtype, _SCRATCH_WORD + offset)
        self._own_scratch = self._state.scratch_bytes = offset + extent(whole)
        return whole.as_strided(result.shape, result.strides)

    def append(self, step: Step) -> None:
        library, name, arguments, options, what, _ = step
        self._library = library
        if error := library.append[name](self._handle, byref(arguments), byref(options)):
            kind = ClusterTooLarge if error == abi.CLUSTER_TOO_LARGE else RuntimeError
            raise kind(f"cannot set up {what}: {error.decode()}")
        self._steps.append(step)

    def for_rows(self, leading: tuple[int, ...]) -> Plan | None:
        """The plan for tokens with other leading axes, if it serves so many rows."""
        if (rows := math.prod(leading)) not in self.rows_served or self._staging is not None:
            return None
        (shape, _, dtype, _), old = self._results[0], self._state
        twin = object.__new__(Program)
        results = (Result.contiguous((*leading, shape[-1]), dtype),)
        if self._open_rows is not None:
            vars(twin).update(vars(self), _owner=self, _open_rows=rows, _results=results)
            return twin.finish()
        vars(twin).update(vars(self), _library=None, _steps=[], _results=results)
        twin._state = abi.Program(0, old.device, old.context, _SCRATCH_WORD, self._own_scratch)
        twin._handle = byref(twin._state)
        for step in self._steps:
            arguments = type(step.arguments).from_buffer_copy(step.arguments)
            assert step.set_rows is not None
            step.set_rows(arguments, rows)
            twin.append(Step(step.library, step.name, arguments, *step[3:]))
        return twin.finish()

    def finish(self) -> Plan:
        self._pack = pack = _packer(2 + self._first_scalar, len(self._scalars))
        if self._open_rows is not None:
            rows = struct.pack("Q", self._open_rows)
            self._pack = lambda *words: pack(*words) + rows
        self._scratch = (
            ((size,), (1,), torch.uint8) if (size := self._state.scratch_bytes) else None
        )
        self._allocators = list(map(_allocator, self._results))
        plan: Plan = self._run if self._staging is None else self._run_staged
        for guard in self.guards:
            plan = guard(plan)
        return plan

    def _run(
        self,
        tensors: Tensors,
        addresses: list[int],
        scalars: tuple[float, ...],
        out: Tensor | None = None,
    ) -> Any:
        if gpu.current_device() != self.device:
            with gpu.current(self.device):
                return self._run(tensors, addresses, scalars, out)
        if out is None:
            out = self._allocators[0]() if self._out_place is None else tensors[self._out_place]
        results: Any = out
        addresses = [*addresses, out.data_ptr()]
        if len(self._allocators) > 1:
            results = (out, *(allocate() for allocate in self._allocators[1:]))
            addresses += [result.data_ptr() for result in results[1:]]
        if self._library is None:
            return results
        scratch = self._scratch and gpu.empty(*self._scratch)
        stream = gpu.current_stream(self.device)
        call = self._pack(
            stream, 0 if scratch is None else scratch.data_ptr(), *addresses, *scalars
        )
        if error := self._library.run(self._handle, call):
            if error == abi.OTHER_CONTEXT:
                return None
            what = " and ".join(str(step.what) for step in self._steps)
            raise RuntimeError(f"cannot launch {what}: {error.decode()}")
        return results

    def _run_staged(
        self, tensors: Tensors, addresses: list[int], scalars: tuple[float, ...]
    ) -> Any:
        assert self._staging is not None
        staged = self._staging.like(tensors[0])
        if self._out_place is None:
            out = self._results[0].like(tensors[0])
        else:  # The kernel may read it, or leave parts of it as they are.
            staged.copy_(out := tensors[self._out_place])
        return None if self._run(tensors, addresses, scalars, staged) is None else out.copy_(staged)


@functools.cache
def _packer(addresses: int, scalars: int) -> Callable[..., bytes]:
    """One packed argument crosses ctypes several times faster than many separate ones."""
    return struct.Struct(f"{addresses}Q{'f4x' * scalars}").pack


def _allocator(result: Result) -> Callable[[], Tensor]:
    whole = functools.partial(gpu.empty, result.whole_shape, result.strides, result.dtype)
    return whole if result.whole_shape == result.shape else lambda: whole()[..., : result.shape[-1]]
