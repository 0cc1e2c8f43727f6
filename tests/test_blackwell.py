"""What can be shown of the Blackwell kernels on the host."""

import subprocess
from dataclasses import replace
from pathlib import Path

from cases import BLOCKWISE

from fp8gemm._build import toolchain
from fp8gemm._dispatch.layers import configs_in_tables
from fp8gemm._kernels.instance import Kernel
from fp8gemm._kernels.target import named_target
from fp8gemm._problem.problem import BLOCK_ROWS
from fp8gemm._support import paths


def test_sm100_copies_block_scales_into_their_own_stage(tmp_path, pytestconfig):
    target = named_target("sm100")
    pairings = list(BLOCK_ROWS)[: None if pytestconfig.getoption("--all-kernels") else 1]
    kernels = [
        Kernel.serving(target.arch, variant, config)
        for variant in (replace(BLOCKWISE, blocks=blocks) for blocks in pairings)
        for config in configs_in_tables(target, variant)
    ]
    assert any(kernel.config.tile[1] == 16 for kernel in kernels)
    calls = "".join(f"replay<{kernel.name}>();" for kernel in kernels)
    parts = [
        *(k.declarations for k in kernels),
        '#include "replay_scales.cuh"',
        f"int main() {{{calls}}}",
    ]
    (source := tmp_path / "replay.cpp").write_text("\n".join(parts))
    folders = (paths.SOURCES, toolchain.cutlass_include(), Path(__file__).parent)
    nvcc = toolchain.find_compiler(target.arch.oldest_nvcc).path
    flags = ["-x", "cu", "-std=c++17", "--expt-relaxed-constexpr", "-arch=compute_100f", "-w"]
    program = tmp_path / "replay"
    subprocess.run([nvcc, *flags, *(f"-I{f}" for f in folders), source, "-o", program], check=True)
    assert subprocess.check_output(program, text=True).splitlines() == ["0 0"] * 2 * len(kernels)
