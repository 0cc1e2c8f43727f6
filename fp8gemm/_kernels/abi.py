"""The C interface of a kernel library, mirroring csrc/cutlass/common/abi.h."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable
from ctypes import POINTER, Structure, c_char_p, c_float, c_int64, c_void_p
from pathlib import Path

import torch

DATA_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
RASTERS = {"m": 0, "n": 1}


def _integers(names: str) -> list[tuple[str, type[c_int64]]]:
    return [(name, c_int64) for name in names.split()]


class View(Structure):
    _fields_ = (("data", c_void_p), *_integers("type row_stride column_stride batch_stride"))


class Operand(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_integers("rows pitch batch_stride"),
        ("scale", View),
        ("microscales", c_void_p),
    )


class Output(Structure):
    _fields_ = (("data", c_void_p), *_integers("row_stride column_stride batch_stride aligned"))


class Gemm(Structure):
    _fields_ = (
        ("a", Operand),
        ("b", Operand),
        *_integers("k batches"),
        ("groups", c_void_p),
        ("out", Output),
        ("bias", View),
        ("result_scale", c_void_p),
        ("alpha", c_float),
        ("beta", c_float),
    )


class Options(Structure):
    _fields_ = _integers(
        "cluster_m cluster_n split_k stream_k swizzle raster stages share_sm "
        "dependent_launch sm_count device"
    )


# One packed argument crosses ctypes several times faster than many separate ones.
CALL = struct.Struct("12P2f")

# csrc/cutlass/quantize/abi.h: the pointers of a Job, and the rest of it.
JOB_POINTERS = struct.Struct("6P")
JOB_LAYOUT = struct.Struct("5q6i3f4x")
GRANULARITIES = {"tensorwise": 0, "rowwise": 1, "1x128": 2, "128x128": 3}
GRANULARITIES |= {"mxfp8": 4, "mxfp4": 4, "nvfp4": 5}
FORMATS = {torch.float8_e4m3fn: 0, torch.float8_e5m2: 1, torch.float4_e2m1fn_x2: 2}
ROUNDINGS = {"floor": 0, "ceil": 1, "even": 2, "rceil": 3}


class Library:
    def __init__(self, path: Path) -> None:
        library = open_library(path)
        self.create_plan = library.fp8gemm_create_plan
        self.create_plan.restype = c_char_p
        self.create_plan.argtypes = [POINTER(t) for t in (Gemm, Options, c_void_p, c_int64)]
        self.launch = library.fp8gemm_launch
        self.launch.restype = c_char_p
        self.destroy_plan = library.fp8gemm_destroy_plan
        self.destroy_plan.restype = None


def quantizer(path: Path) -> Callable[[bytes], bytes | None]:
    function = open_library(path).fp8gemm_quantize
    function.restype = c_char_p
    return function


@functools.cache
def open_library(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        # torch has loaded no CUDA runtime, or one of another major version than the library's.
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("cudart")
        return ctypes.CDLL(str(path))
