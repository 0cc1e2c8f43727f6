"""Finds a kernel's library among the prebuilt and cached ones, or builds it."""

from __future__ import annotations

import logging
import os
import stat
import sys
from pathlib import Path

from ..._support import paths
from ..._support.settings import environment_flag
from ..kernels.instance import Unit
from .compiler import compile_kernel, is_intact
from .fingerprint import stem
from .toolchain import BuildError, find_compiler

_log = logging.getLogger("fp8gemm")


def cache_folder() -> Path:
    if chosen := os.environ.get("FP8GEMM_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    import platformdirs

    folder = platformdirs.user_cache_path("fp8gemm")
    # Libraries in it get executed, so a folder that the user did not name has to be theirs alone.
    if os.path.isdir(folder):
        status = folder.stat()
        if status.st_uid not in (0, os.getuid()) or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            raise BuildError(
                f"other users can write to the kernel cache {folder}. Restrict it with "
                "`chmod go-w`, or name a folder that you trust in FP8GEMM_CACHE_DIR"
            )
    return folder


def find(kernel: Unit) -> Path | None:
    """A prebuilt library or a cached one. Without a compiler, any compiler's work will do."""
    if prebuilt := _first_intact(paths.PREBUILT, f"{stem(kernel)}-*.so"):
        return prebuilt
    try:
        version = "*" if _compiling_forbidden() else find_compiler(kernel.arch.oldest_nvcc).label
    except BuildError:
        version = "*"
    return _first_intact(cache_folder(), f"{stem(kernel)}-{version}.so")


def build(kernel: Unit, folder: Path, announce: bool = False) -> Path:
    """Compiles into `folder`, unless another thread or process gets there first."""
    import filelock

    compiler = find_compiler(kernel.arch.oldest_nvcc)
    library = folder / f"{stem(kernel)}-{compiler.label}.so"
    try:
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        # The system releases this kind of lock when its holder dies.
        with filelock.FileLock(library.with_suffix(".lock")):
            if not is_intact(library):
                if announce:
                    print(f"fp8gemm: compiling {kernel.name} (first use only)", file=sys.stderr)
                if warnings := compile_kernel(kernel, compiler, library):
                    _log.info("nvcc on %s:\n%s", kernel.name, warnings)
    except OSError as error:
        raise BuildError(
            f"cannot build in {folder}: {error}. FP8GEMM_CACHE_DIR moves the kernel cache"
        ) from error
    return library


def obtain(kernel: Unit) -> Path:
    if library := find(kernel):
        return library
    if _compiling_forbidden():
        raise BuildError("FP8GEMM_NO_COMPILE forbids compiling it")
    return build(kernel, cache_folder(), announce=True)


def _compiling_forbidden() -> bool:
    return environment_flag("FP8GEMM_NO_COMPILE")


def _first_intact(folder: Path, pattern: str) -> Path | None:
    found = sorted(folder.glob(pattern), reverse=True) if os.path.isdir(folder) else []
    return next(filter(is_intact, found), None)
