"""What can be shown of the Blackwell kernels on the host."""

import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from cases import BLOCKWISE
from microscaled_cases import TABLE_VARIANTS

from fp8gemm._core.build import toolchain
from fp8gemm._core.dispatch.layers import configs_in_tables
from fp8gemm._core.kernels.instance import Kernel
from fp8gemm._core.kernels.target import named_target
from fp8gemm._core.problem import BLOCK_ROWS
from fp8gemm._support import paths


def collectives(arch, variants):
    target = named_target(arch)
    entries = ((v, c) for v in variants for c in configs_in_tables(target, v))
    kernels = (Kernel.serving(target.arch, v, c) for v, c in entries if c.family == "collective")
    return list(dict.fromkeys(kernels))


def replay(folder, walks):
    """The lines that a host program prints, which applies each function to its kernel."""
    calls = "".join(f"replay::{f}<{k.name}, fp8gemm::{k.steps['gemm'][0]}>();" for f, k in walks)
    kernels = list(dict.fromkeys(kernel for _, kernel in walks))
    parts = [
        '#include "replay_epilogue.cuh"',
        *(kernel.declarations for kernel in kernels),
        '#include "replay_scales.cuh"',
        f"int main() {{{calls}}}",
    ]
    (source := folder / "replay.cpp").write_text("\n".join(parts))
    includes = (paths.SOURCES, toolchain.cutlass_include(), Path(__file__).parent)
    arch, program = kernels[0].arch, folder / "replay"
    command = [
        toolchain.find_compiler(arch.oldest_nvcc).path,
        *("-x", "cu", "-std=c++17", "--expt-relaxed-constexpr", "-w", "-O1"),
        f"-arch=compute_{arch.nvcc_target}",
        # Not the stack: CUTLASS's arrays read a 16-bit argument as a whole word.
        "-Xcompiler=-fsanitize=address,--param=asan-stack=0",
    ]
    subprocess.run([*command, *(f"-I{f}" for f in includes), source, "-o", program], check=True)
    return subprocess.check_output(program, text=True).splitlines()


@pytest.mark.parametrize("arch", ["sm100", "sm120"])
def test_each_scale_and_result_is_made_once_and_in_its_place(tmp_path, pytestconfig, arch):
    blockwise = [BLOCKWISE, replace(BLOCKWISE, grouping="m")]
    if pytestconfig.getoption("--all-kernels"):
        pairings = [replace(v, blocks=blocks) for v in blockwise for blocks in BLOCK_ROWS]
        kernels = copying = collectives(arch, [*TABLE_VARIANTS, *pairings])
    else:
        kernels = [min(collectives(arch, [v]), key=lambda k: k.config.tile[1]) for v in blockwise]
        copying = collectives(arch, blockwise)
    walks = [(f"{arch}_epilogue", kernel) for kernel in kernels]
    if arch == "sm100":  # sm120's copies run on Hopper.
        scaled = [kernel for kernel in copying if kernel.variant.block_scaled]
        assert any(kernel.config.tile[1] == 16 for kernel in scaled)
        walks += [(f"sm100_scales_of_{side}", kernel) for kernel in scaled for side in "ab"]
    assert replay(tmp_path, walks) == ["0 0"] * len(walks)
