"""Runs nvcc, and seals its output so that a damaged library is never loaded."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from ..._support import paths, settings
from ..kernels.instance import Unit
from . import toolchain
from .toolchain import BuildError, Compiler

_SEAL_BYTES = hashlib.sha256().digest_size


def is_intact(library: Path) -> bool:
    """Loading a truncated library kills the process, so each one ends in its own checksum."""
    try:
        data = library.read_bytes()
    except OSError:
        return False
    return hashlib.sha256(data[:-_SEAL_BYTES]).digest() == data[-_SEAL_BYTES:]


def _work_folder(library: Path) -> contextlib.AbstractContextManager[str]:
    """Line information names the files in it, so one that is kept lies beside the library."""
    if not settings.keeps_sources():
        return tempfile.TemporaryDirectory(prefix="fp8gemm-")
    shutil.rmtree(kept := library.with_suffix(".source"), ignore_errors=True)
    kept.mkdir()
    return contextlib.nullcontext(str(kept))


def compile_kernel(kernel: Unit, compiler: Compiler, library: Path) -> str:
    """Creates `library` whole or not at all, and returns the compiler's warnings."""
    with _work_folder(library) as folder:
        # nvcc splits arguments at commas and passes them through a shell. Links keep every path
        # off its command line, and so out of the library too.
        work = Path(folder)
        (work / "csrc").symlink_to(paths.SOURCES)
        (work / "include").symlink_to(toolchain.cutlass_include())
        (work / "kernel.cu").write_text(kernel.source, encoding="utf-8")
        # NVIDIA's wheels hold the runtime only under its versioned name.
        for runtime in sorted(compiler.path.parent.parent.glob("lib/libcudart.so.*"))[:1]:
            (work / "libcudart.so").symlink_to(runtime)
        command = [str(compiler.path), *kernel.flags, "-Icsrc", "-Iinclude", "-L."]
        result = subprocess.run(
            [*command, "kernel.cu", "-o", "kernel.so"],
            cwd=work,
            env={**os.environ, "TMPDIR": "."},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        (work / "ptxas.txt").write_text(result.stdout, encoding="utf-8")
        if result.returncode != 0:
            raise BuildError(f"nvcc {compiler.label} failed:\n{result.stdout[:4000]}")
        data = (work / "kernel.so").read_bytes()
    partial = library.with_suffix(".partial")  # The caller holds this library's lock.
    try:
        partial.write_bytes(data + hashlib.sha256(data).digest())
        partial.replace(library)
    finally:
        partial.unlink(missing_ok=True)
    return result.stdout
