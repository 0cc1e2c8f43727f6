"""Finds nvcc and the CUTLASS headers."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


class BuildError(RuntimeError):
    """A kernel is missing and cannot be built."""


@dataclass(frozen=True)
class Compiler:
    path: Path
    version: tuple[int, int, int]

    @property
    def label(self) -> str:
        return ".".join(map(str, self.version))


def _package_folders(name: str) -> list[Path]:
    """Where a package lies, found without importing it."""
    spec = importlib.util.find_spec(name)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def _nvcc_candidates() -> Iterator[Path]:
    if chosen := os.environ.get("FP8GEMM_NVCC"):
        yield Path(chosen)
        return
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if home := os.environ.get(variable):
            yield Path(home, "bin", "nvcc")
    if on_path := shutil.which("nvcc"):
        yield Path(on_path)
    for folder in _package_folders("nvidia"):
        yield from sorted(folder.glob("cu*/bin/nvcc"), reverse=True)
    yield Path("/usr/local/cuda/bin/nvcc")


@functools.cache
def _probe(path: Path) -> Compiler | None:
    try:
        output = subprocess.run([path, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return None
    found = re.search(r"V(\d+)\.(\d+)\.(\d+)", output)
    return found and Compiler(path.absolute(), (int(found[1]), int(found[2]), int(found[3])))


def find_compiler(oldest: tuple[int, int]) -> Compiler:
    """The first nvcc that is new enough."""
    trouble = "nvcc was not found"
    for path in _nvcc_candidates():
        if compiler := _probe(path):
            if compiler.version >= oldest:
                return compiler
            trouble = f"{path} is version {compiler.label}"
    raise BuildError(
        f"{trouble}. Install CUDA {oldest[0]}.{oldest[1]} or newer, or run "
        "`pip install 'fp8gemm[nvcc]'`; FP8GEMM_NVCC can name the compiler"
    )


def cutlass_include() -> Path:
    if chosen := os.environ.get("FP8GEMM_CUTLASS_DIR"):
        folders = [Path(chosen, "include"), Path(chosen)]
        advice = f"FP8GEMM_CUTLASS_DIR is {chosen}, which has no include/cutlass/version.h"
    else:
        folders = [folder / "source" / "include" for folder in _package_folders("cutlass_library")]
        advice = "the CUTLASS headers were not found. Run `pip install nvidia-cutlass==4.2.0.0`"
    for folder in folders:
        if (folder / "cutlass" / "version.h").is_file():
            return folder.absolute()
    raise BuildError(advice)


def cutlass_version() -> str:
    text = (cutlass_include() / "cutlass" / "version.h").read_text(encoding="utf-8")
    return ".".join(re.findall(r"#define CUTLASS_(?:MAJOR|MINOR|PATCH) (\d+)", text))


def cutlass_identity() -> str:
    """A wheel is known by its version. Any other copy may be patched, so its text counts."""
    return _identify(cutlass_include(), bool(os.environ.get("FP8GEMM_CUTLASS_DIR")))


@functools.cache
def _identify(include: Path, by_content: bool) -> str:
    if not by_content:
        return cutlass_version()
    content = hashlib.sha256()
    for path in sorted(include.rglob("*")):
        if path.is_file():
            content.update(path.read_bytes())
    return content.hexdigest()
