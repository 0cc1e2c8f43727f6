"""Runs the quantisers in csrc/cutlass/quantize."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from .. import _build as _store
from .._kernels import abi as _abi
from .._kernels.target import Target, device_target
from .._problem.formats import FP4
from .._problem.problem import MAX_DIMENSION
from .._problem.product import FP8_DTYPES, WIDE_DTYPES
from .._problem.quantization import GRANULARITIES, SMALLEST_AMAX, Request
from .._support import settings as _settings
from .._verify import first_use as _first_use
from .._verify import quantizer_reference as reference
from .program import allocate, current_device, current_stream

_LONGEST_ROW = 32768  # What one block can hold in its registers.
_pack_pointers = _abi.JOB_POINTERS.pack

_Plan = Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]


def quantize(x: Tensor, given: Tensor | None, request: Request) -> tuple[Tensor, Tensor]:
    plan = _checked_plan(
        x.shape, x.stride(), x.dtype, x.device, request, _settings.current.dependent_launch
    )
    return plan(x, None if given is None else given.float().contiguous())


def check(target: Target, device: torch.device) -> None:
    """Raises unless every kernel gives exactly the reference's bits. It synchronises."""
    values = torch.randn(200, 328, generator=torch.Generator().manual_seed(0), device="cpu")
    wrong = total = 0
    cases = itertools.product(WIDE_DTYPES, FP8_DTYPES, GRANULARITIES, (False, True))
    for dtype, fp8, granularity, transposed in cases:
        x = values.to(dtype).t() if transposed else values.to(dtype)
        request = Request(granularity, FP4 if granularity.endswith("fp4") else fp8)
        ready = x.to(device)
        found = _plan(ready.shape, ready.stride(), dtype, device, request, False)(ready, None)
        for ours, expected in zip(found, reference.quantize(x, None, request), strict=True):
            wrong += int((_bits(ours.cpu()) != _bits(expected)).sum())
            total += expected.numel()
    _first_use.record(_subject(target), wrong, total)


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8 if tensor.itemsize == 1 else torch.int32)


def _subject(target: Target) -> _first_use.Subject:
    return _first_use.Subject(_store.Quantizers(target.arch), target)


@functools.lru_cache(maxsize=4096)
def _checked_plan(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    request: Request,
    dependent_launch: bool,
) -> _Plan:
    target = device_target(device.index)
    plan = _plan(shape, strides, dtype, device, request, dependent_launch)
    return _first_use.guarded(plan, _subject(target), lambda: check(target, device))


def _plan(
    shape: torch.Size,
    strides: tuple[int, ...],
    dtype: torch.dtype,
    device: torch.device,
    request: Request,
    dependent_launch: bool,
) -> _Plan:
    if max(shape) > MAX_DIMENSION:
        raise ValueError(f"x has shape {tuple(shape)}; sizes go up to {MAX_DIMENSION}")
    (rows, k), index = shape, device.index
    run = _library(_store.Quantizers(device_target(index).arch))
    data, scale = request.outputs(torch.empty(shape, device="meta"))
    # Kernels write whole vectors, so the last row needs its padding too.
    width, pitch = data.shape[1], data.stride(0)
    data_form = (rows, pitch), (pitch, 1), data.dtype
    scale_form = tuple(scale.shape), scale.stride(), scale.dtype
    whole_rows = request.granularity == "rowwise" or rows == 1
    one_pass = request.granularity not in ("tensorwise", "rowwise") or (
        whole_rows and k <= _LONGEST_ROW and (rows == 1 or strides[0] != 1)
    )
    layout = _abi.JOB_LAYOUT.pack(
        _abi.DATA_TYPES[dtype],
        *(0 if rows == 1 else strides[0], strides[1], pitch),
        _abi.GRANULARITIES[request.granularity],
        *(rows, k, _abi.FORMATS[request.dtype], _abi.ROUNDINGS[request.rounding]),
        dependent_launch and torch.cuda.get_device_properties(index).major >= 9,
        index,
        *(SMALLEST_AMAX, request.largest_amax, request.largest_value),
    )

    def plan(x: Tensor, given: Tensor | None) -> tuple[Tensor, Tensor]:
        if current_device() != index:
            with torch.cuda.device(index):
                return plan(x, given)
        data, scale = allocate(*data_form), allocate(*scale_form)
        magnitudes = None if one_pass or given is not None else allocate(*scale_form)
        pointers = _pack_pointers(
            x.data_ptr(),
            data.data_ptr(),
            scale.data_ptr(),
            0 if given is None else given.data_ptr(),
            0 if magnitudes is None else magnitudes.data_ptr(),
            current_stream(index),
        )
        if error := run(pointers + layout):
            raise RuntimeError(f"cannot quantise a {rows}x{k} tensor: {error.decode()}")
        return data if pitch == width else data[:, :width], scale

    return plan


@functools.cache
def _library(unit: _store.Quantizers) -> Callable[[bytes], bytes | None]:
    try:
        return _abi.quantizer(_store.obtain(unit))
    except _store.BuildError as error:
        raise _store.BuildError(
            f"quantising needs the library {unit.name}, but {error}\nWhere there is a compiler, "
            f"`fp8gemm build --arch {unit.arch.name}` puts it into the kernel cache."
        ) from None
