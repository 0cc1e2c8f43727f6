"""Loads kernel libraries."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path
from typing import Any

from .. import build
from ..kernels.instance import Unit


class Library:
    """The functions of csrc/cutlass/common/program.cuh. Any library can run any program."""

    def __init__(self, unit: Unit, path: Path) -> None:
        library = _open(path)
        self.append = {name: _checked(library[f"fp8gemm_append_{name}"]) for name in unit.steps}
        self.run = _checked(library["fp8gemm_run"])
        self.destroy = library["fp8gemm_destroy"]
        self.destroy.restype = None


@functools.cache
def load(unit: Unit) -> Library:
    return Library(unit, build.obtain(unit))


def _checked(function: Any) -> Any:
    function.restype = ctypes.c_char_p
    return function


def _open(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError:
        # torch has loaded no CUDA runtime, or one of another major version than the library's.
        from cuda.pathfinder import load_nvidia_dynamic_lib

        load_nvidia_dynamic_lib("cudart")
        return ctypes.CDLL(str(path))
