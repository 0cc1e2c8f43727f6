"""The kernel store. Most tests use a stand-in for nvcc, so that they can count and break builds."""

import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest
from cases import ACCURATE, FAST

from fp8gemm._core.build import BuildError, cache, fingerprint, obtain
from fp8gemm._core.build.fingerprint import stem
from fp8gemm._core.build.prebuild import build_all
from fp8gemm._core.config import Config
from fp8gemm._core.kernels import ARCHITECTURES
from fp8gemm._core.kernels.instance import Kernel
from fp8gemm._support import paths

SM90 = ARCHITECTURES["sm90"]
KERNEL = Kernel.serving(SM90, ACCURATE, Config((64, 16, 128)))
OBTAIN = """
from fp8gemm._core.config import Config
from fp8gemm._core.kernels import ARCHITECTURES
from fp8gemm._core.problem import Variant
from fp8gemm._core.kernels.instance import Kernel
from fp8gemm._core.build import obtain
print(obtain(Kernel.serving(ARCHITECTURES["sm90"], Variant(), Config((64, 16, 128)))))
"""


class StandIn:
    def __init__(self, folder, monkeypatch):
        self.folder, self.monkeypatch = folder, monkeypatch
        self.log = folder / "builds"
        self.log.touch()
        self.install()

    def install(self, version="13.0.1", action="echo library > kernel.so"):
        path = self.folder / f"nvcc-{len(list(self.folder.iterdir()))}"
        path.write_text(
            f'#!/bin/sh\n[ "$1" = --version ] && echo V{version} && exit\n'
            f"echo >> '{self.log}'\n{action}\n"
        )
        path.chmod(0o755)
        self.monkeypatch.setenv("FP8GEMM_NVCC", str(path))

    def remove(self):
        self.monkeypatch.setenv("FP8GEMM_NVCC", str(self.folder / "absent"))

    @property
    def builds(self):
        return len(self.log.read_text())


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FP8GEMM_CACHE_DIR", str(tmp_path / "a cache, with spaces"))
    monkeypatch.delenv("FP8GEMM_NO_COMPILE", raising=False)
    monkeypatch.setattr(paths, "PREBUILT", tmp_path / "prebuilt")


@pytest.fixture
def nvcc(tmp_path, monkeypatch, empty_cache):
    return StandIn(tmp_path, monkeypatch)


def test_a_kernel_is_compiled_once_and_announced_in_one_line(nvcc, capsys):
    assert obtain(KERNEL) == obtain(KERNEL)
    assert nvcc.builds == 1
    assert capsys.readouterr().err == f"fp8gemm: compiling {KERNEL.name} (first use only)\n"


def test_racing_processes_compile_once(nvcc):
    nvcc.install(action="sleep 3; echo library > kernel.so")
    racers = [
        subprocess.Popen([sys.executable, "-c", OBTAIN], stdout=subprocess.PIPE) for _ in range(8)
    ]
    assert len({racer.communicate()[0] for racer in racers}) == 1
    assert [racer.returncode for racer in racers] == [0] * 8
    assert nvcc.builds == 1


def test_a_killed_build_leaves_no_harm(nvcc):
    nvcc.install(action="echo half > kernel.so; sleep 60")
    victim = subprocess.Popen([sys.executable, "-c", OBTAIN], start_new_session=True)
    while nvcc.builds == 0 and victim.poll() is None:
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)
    victim.wait()
    nvcc.install()
    assert obtain(KERNEL).read_bytes().startswith(b"library")


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-5], lambda b: b"L" + b[1:]])
def test_a_damaged_entry_is_rebuilt(nvcc, damage):
    library = obtain(KERNEL)
    whole = library.read_bytes()
    library.write_bytes(damage(whole))
    assert obtain(KERNEL).read_bytes() == whole


def test_a_new_compiler_rebuilds_and_no_compiler_uses_what_is_there(nvcc):
    first = obtain(KERNEL)
    nvcc.install(version="13.1.7")
    second = obtain(KERNEL)
    nvcc.remove()
    assert first != second == obtain(KERNEL)


def test_prebuilt_kernels_need_no_compiler(nvcc):
    assert build_all([KERNEL, KERNEL], paths.PREBUILT) == 1
    nvcc.remove()
    assert obtain(KERNEL).parent == paths.PREBUILT


def test_what_stops_a_build_is_named(nvcc, monkeypatch, tmp_path):
    nvcc.remove()
    with pytest.raises(BuildError, match=r"nvcc was not found.*pip install 'fp8gemm\[nvcc\]'"):
        obtain(KERNEL)
    nvcc.install(version="11.8.89")
    with pytest.raises(BuildError, match=r"is version 11\.8\.89\. Install CUDA 12\.8"):
        obtain(KERNEL)
    nvcc.install(action="echo out of memory; exit 1")
    with pytest.raises(BuildError, match="failed:\nout of memory"):
        obtain(KERNEL)
    monkeypatch.setenv("FP8GEMM_CACHE_DIR", str(nvcc.log / "not a folder"))
    with pytest.raises(BuildError, match=r"cannot build in .*FP8GEMM_CACHE_DIR"):
        obtain(KERNEL)
    monkeypatch.setenv("FP8GEMM_NO_COMPILE", "1")
    with pytest.raises(BuildError, match="FP8GEMM_NO_COMPILE"):
        obtain(KERNEL)
    monkeypatch.setenv("FP8GEMM_CUTLASS_DIR", str(tmp_path))
    with pytest.raises(BuildError, match="FP8GEMM_CUTLASS_DIR"):
        obtain(KERNEL)


def test_a_full_disk_leaves_nothing_behind(nvcc):
    library = obtain(KERNEL)
    library.unlink()
    library.with_suffix(".partial").symlink_to("/dev/full")
    with pytest.raises(BuildError, match="No space left on device"):
        obtain(KERNEL)
    assert {path.suffix for path in library.parent.iterdir()} <= {".lock"}
    assert obtain(KERNEL) == library


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_processes_share_a_build(nvcc):
    nvcc.install(action="sleep 1; echo library > kernel.so")
    children = [
        multiprocessing.get_context("fork").Process(target=obtain, args=(KERNEL,)) for _ in range(3)
    ]
    for child in children:
        child.start()
    obtain(KERNEL)
    for child in children:
        child.join(60)
    assert ([child.exitcode for child in children], nvcc.builds) == ([0, 0, 0], 1)


def test_a_cache_that_others_can_write_to_has_to_be_asked_for(tmp_path, monkeypatch):
    shared = tmp_path / "fp8gemm"
    shared.mkdir()
    shared.chmod(0o777)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("FP8GEMM_CACHE_DIR", raising=False)
    with pytest.raises(BuildError, match="other users can write"):
        cache.cache_folder()
    monkeypatch.setenv("FP8GEMM_CACHE_DIR", str(shared))
    assert cache.cache_folder() == shared


def test_run_time_settings_share_a_kernel():
    tuned = Config((64, 16, 128), cluster=(2, 1), split_k=2, swizzle=4, share_sm=True)
    assert Kernel.serving(SM90, replace(ACCURATE, recipe="tensorwise"), tuned) == KERNEL
    assert stem(Kernel.serving(SM90, FAST, tuned)) != stem(KERNEL)


def test_the_key_follows_the_headers_that_a_kernel_includes(tmp_path, monkeypatch):
    collective = Kernel.serving(SM90, ACCURATE, Config((128, 128, 128), "collective"))

    def stems():
        fingerprint._included_text.cache_clear()
        found = stem(KERNEL), stem(collective)
        fingerprint._included_text.cache_clear()
        return found

    before = stems()
    monkeypatch.setattr(paths, "SOURCES", shutil.copytree(paths.SOURCES, tmp_path / "moved"))
    assert stems() == before
    with (paths.SOURCES / "gemm/persistent/mma.cuh").open("a") as header:
        header.write("// edited\n")
    assert [old == new for old, new in zip(before, stems(), strict=True)] == [False, True]
