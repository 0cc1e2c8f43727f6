"""A kernel, set up for tensors of one shape and layout, and ready to launch."""

from __future__ import annotations

import functools
import weakref
from ctypes import c_int64, c_void_p
from typing import Any

import torch
from torch import Tensor

from .. import _build as _store
from .._kernels import abi as _abi
from .._kernels.target import Target
from .._problem import layout as _memory
from .._problem.config import Config
from .._problem.formats import depth
from .._problem.problem import Problem
from .._problem.product import Microscale, Product, Scale
from .._problem.shape_list import build_command

_pack_call = _abi.CALL.pack
# These do what their public counterparts do, at a fraction of the host time.
current_device: Any = getattr(torch._C, "_cuda_getDevice", None)  # Absent from CPU builds.
current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
allocate: Any = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class Launch:
    """Everything about a call but its pointers, alpha and beta."""

    def __init__(
        self, product: Product, out: Tensor | None, problem: Problem, target: Target, config: Config
    ) -> None:
        library = _library_for(problem, target, config)
        self._device = product.a.device.index
        self._shape = product.out_shape
        self._strides = _memory.contiguous_strides(product.out_shape)
        self._dtype = product.out_dtype
        self._description = f"{config} on {problem}"
        self._launch = library.launch
        self._handle, workspace_bytes = c_void_p(), c_int64()
        gemm, options = _describe(product, out), _options(config, target, self._device)
        with torch.cuda.device(self._device):
            if error := library.create_plan(gemm, options, self._handle, workspace_bytes):
                raise RuntimeError(f"cannot set up {self._description}: {error.decode()}")
        weakref.finalize(self, library.destroy_plan, self._handle).atexit = False
        self._workspace_bytes = workspace_bytes.value

    def run(self, tensors: tuple[Any, ...], alpha: float, beta: float) -> Tensor:
        if current_device() != self._device:
            with torch.cuda.device(self._device):
                return self.run(tensors, alpha, beta)
        a, b, scale_a, scale_b, bias, scale_result, out, groups, global_a, global_b = tensors
        if out is None:
            out = allocate(self._shape, self._strides, self._dtype)
        size = self._workspace_bytes
        workspace = allocate((size,), (1,), torch.uint8) if size else None
        call = _pack_call(
            a.data_ptr(),
            b.data_ptr(),
            scale_a.data_ptr(),
            scale_b.data_ptr(),
            0 if global_a is None else global_a.data_ptr(),
            0 if global_b is None else global_b.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if scale_result is None else scale_result.data_ptr(),
            0 if groups is None else groups.data_ptr(),
            out.data_ptr(),
            0 if workspace is None else workspace.data_ptr(),
            current_stream(self._device),
            alpha,
            beta,
        )
        if error := self._launch(self._handle, call):
            raise RuntimeError(f"cannot launch {self._description}: {error.decode()}")
        result: Tensor = out
        return result


def output_is_aligned(product: Product, out: Tensor | None) -> bool:
    """Whether TMA can store to it. It writes whole 16-byte units, so rows must end on one."""
    whole_units = product.out_shape[-1] * product.out_dtype.itemsize % _memory.ALIGNMENT == 0
    return whole_units and (out is None or _memory.is_aligned(out))


def _library_for(problem: Problem, target: Target, config: Config) -> _abi.Library:
    kernel = _store.Kernel.serving(target.arch, problem.variant, config)
    try:
        return _load(kernel)
    except _store.BuildError as error:
        raise _store.BuildError(
            f"{problem} needs the kernel {kernel.name}, but {error}\nWhere there is a compiler, "
            f"`{build_command(problem, target)}` puts the tables' choice into the kernel cache."
        ) from None


@functools.cache
def _load(kernel: _store.Kernel) -> _abi.Library:
    return _abi.Library(_store.obtain(kernel))


def _describe(product: Product, out: Tensor | None) -> _abi.Gemm:
    aligned = output_is_aligned(product, out)
    if out is None:
        out = torch.empty(product.out_shape, dtype=product.out_dtype, device="meta")
    batch_stride = _memory.strides(out)[0] if out.dim() == 3 else 0
    return _abi.Gemm(
        a=_operand(product.a, product.scale_a),
        b=_operand(product.b, product.scale_b),
        k=depth(product.a),
        batches=product.batches,
        out=_abi.Output(None, _memory.pitch(out), 1, batch_stride, aligned),
        bias=_abi.View() if product.bias is None else _view(product.bias),
    )


def _operand(matrices: Tensor, scale: Scale | Microscale) -> _abi.Operand:
    steps = (_memory.pitch(matrices), _memory.strides(matrices)[0])
    view = _view(scale.values) if isinstance(scale, Scale) else _abi.View()
    return _abi.Operand(None, matrices.shape[1], *(s * matrices.itemsize for s in steps), view)


def _view(values: Tensor) -> _abi.View:
    batch_stride, row_stride, column_stride = _memory.strides(values)
    return _abi.View(None, _abi.DATA_TYPES[values.dtype], row_stride, column_stride, batch_stride)


def _options(config: Config, target: Target, device: int) -> _abi.Options:
    return _abi.Options(
        cluster_m=config.cluster[0],
        cluster_n=config.cluster[1],
        split_k=config.split_k,
        stream_k=config.stream_k,
        swizzle=config.swizzle,
        raster=_abi.RASTERS[config.raster],
        stages=config.stages,
        share_sm=config.share_sm,
        dependent_launch=config.dependent_launch,
        sm_count=target.sm_count,
        device=device,
    )
