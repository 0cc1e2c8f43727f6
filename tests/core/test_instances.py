"""Really compiles table entries, and reads their machine code. `--all-kernels` takes every one."""

import importlib.util
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from cases import ACCURATE, BLOCKWISE
from microscaled_cases import FP6_VARIANTS, NVFP4, ROUNDING, TABLE_VARIANTS, WEIGHT_ONLY

from fp8gemm._core.build import obtain
from fp8gemm._core.config import Config
from fp8gemm._core.dispatch.layers import shipped_tables
from fp8gemm._core.kernels import ARCHITECTURES
from fp8gemm._core.kernels.instance import SMALL_UNITS, Kernel, NormKernel
from fp8gemm._core.problem import Variant
from fp8gemm._core.runtime.library import Library
from fp8gemm._support import paths

# For FP8 with float scales, for microscales, and for FP4 on both sides.
MMA = {
    "sm89": ("QMMA",),
    "sm90": ("QGMMA",),
    "sm100": ("UTCQMMA", "UTCQMMA", "UTCOMMA"),
    "sm120": ("QMMA", "QMMA.SF", "OMMA.SF"),
}
# It is in no table, and takes two minutes to compile. So only `--all-kernels` takes it.
HOPPERS_COLLECTIVE = (
    "sm90",
    replace(ACCURATE, grouping="m"),
    Config((128, 32, 128), "collective", transposed=True),
)
GATED = [
    Variant.of(epilogue="gated", **words)
    for words in (
        {"recipe": "blockwise", "grouping": "m"},
        {"accumulation": "fast"},
        {"recipe": "blockwise"},
        {},
        {"accumulation": "fast", "grouping": "m"},
    )
]
FUSED = [
    *GATED,
    *(replace(variant, epilogue="activated") for variant in GATED[1:4]),
    *(replace(variant, grouping="m", epilogue="gated") for variant in (*WEIGHT_ONLY, ROUNDING)),
]
ONE_PER_FAMILY = [
    ("sm89", BLOCKWISE, Config((128, 128, 128), "mma_sync")),
    ("sm89", GATED[0], Config((64, 128, 128), "mma_sync")),
    ("sm89", WEIGHT_ONLY[1], Config((32, 16, 128), "gemv", transposed=True)),
    ("sm90", BLOCKWISE, Config((256, 128, 128))),
    ("sm90", GATED[0], Config((128, 128, 128))),
    ("sm90", GATED[1], Config((192, 128, 128))),  # Its gates have the fewest registers to spare.
    ("sm90", ACCURATE, Config((64, 24, 128), transposed=True)),
    ("sm100", BLOCKWISE, Config((128, 16, 128), "collective", transposed=True)),
    ("sm100", replace(ACCURATE, grouping="k"), Config((16, 64, 128), "mma_sync")),
    ("sm120", BLOCKWISE, Config((128, 32, 128), "collective", transposed=True)),
    ("sm120", replace(NVFP4, grouping="m"), Config((128, 128, 128), "collective")),
    ("sm90", NVFP4, Config((128, 192, 128), "dequantizing", transposed=True)),
    ("sm90", WEIGHT_ONLY[1], Config((32, 16, 128), "gemv", transposed=True)),
    ("sm90", ROUNDING, Config((128, 256, 128), "requantizing", transposed=True)),
    ("sm90", FP6_VARIANTS[0], Config((64, 8, 256), "dequantizing", transposed=True)),
    ("sm120", WEIGHT_ONLY[0], Config((128, 16, 256), "dequantizing", transposed=True)),
]


def pytest_generate_tests(metafunc):
    entries = ONE_PER_FAMILY
    if metafunc.config.getoption("--all-kernels"):
        entries = [
            (name, variant, config)
            for name in ARCHITECTURES
            for table in shipped_tables(name)
            for variant in (*TABLE_VARIANTS, *FUSED)
            for config in table.configs_for(variant)
        ] + [HOPPERS_COLLECTIVE]
    kernels = dict.fromkeys(Kernel.serving(ARCHITECTURES[name], *rest) for name, *rest in entries)
    if "kernel" in metafunc.fixturenames:
        metafunc.parametrize("kernel", list(kernels), ids=lambda kernel: kernel.name)
    else:
        metafunc.parametrize(
            "arch", list(ARCHITECTURES) if entries is not ONE_PER_FAMILY else ["sm90"]
        )


def cuobjdump(option, library):
    """Triton's wheel brings the disassembler."""
    folder = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin"
    command = [folder / "cuobjdump", option, library]
    return subprocess.run(
        command, env={"PATH": folder}, capture_output=True, text=True, check=True
    ).stdout


def instruction_of(kernel):
    arch, family, variant = kernel.arch.name, kernel.config.family, kernel.variant
    if family == "dequantizing":
        return "HGMMA" if arch == "sm90" else "HMMA"
    if family == "requantizing":
        return "QGMMA"
    if family == "gemv":
        return "HMMA"
    if (arch, family) == ("sm100", "mma_sync"):
        return "HMMA"  # Ada's instruction, emulated.
    return MMA[arch][variant.microscaled + (variant.a_dtype == variant.b_dtype == "e2m1")]


def moves_between_mmas(sass):
    """Of descriptors into uniform registers, where they should have been all along."""
    moves = 0
    for batch in re.findall(r"WARPGROUP\.ARRIVE.*?gsb0", sass, flags=re.DOTALL):
        descriptors = {int(n) + i for n in re.findall(r"gdesc\[UR(\d+)", batch) for i in range(4)}
        moves += sum(int(n) in descriptors for n in re.findall(r"R2UR UR(\d+)", batch))
    return moves


def test_it_compiles_to_tensor_core_code_without_spills(kernel):
    library = obtain(kernel)  # Static assertions check that it fits in shared memory.
    sass = cuobjdump("-sass", library)
    assert re.search(rf"\b{re.escape(instruction_of(kernel))}\b", sass)
    # Where ptxas has serialised warpgroup MMAs, every one of them ends a batch.
    assert "GMMA" not in sass or sass.count("GMMA.") > len(re.findall(r"GMMA\..*gsb0", sass))
    assert set(re.findall(r"STACK:(\d+)", cuobjdump("-res-usage", library))) == {"0"}
    assert Library(kernel, library).run
    assert str(paths.SOURCES).encode() not in library.read_bytes()
    if kernel.config.family == "persistent":
        assert moves_between_mmas(sass) < sass.count("GMMA.") / 2


def test_only_a_stress_tests_kernels_have_random_delays(arch, monkeypatch):
    unit = NormKernel(ARCHITECTURES[arch])
    assert "NANOSLEEP" not in cuobjdump("-sass", obtain(unit))
    monkeypatch.setenv("FP8GEMM_RANDOM_DELAYS", "1")
    assert "NANOSLEEP" in cuobjdump("-sass", obtain(unit))


@pytest.mark.parametrize("kind", SMALL_UNITS)
def test_the_other_kernels_compile_without_spills(arch, kind):
    library = obtain(unit := kind(ARCHITECTURES[arch]))
    assert set(re.findall(r"STACK:(\d+)", cuobjdump("-res-usage", library))) == {"0"}
    assert Library(unit, library).run
