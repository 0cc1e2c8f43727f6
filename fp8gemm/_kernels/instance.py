"""What gets compiled: each library's name, its C++ source and its fingerprint."""

from __future__ import annotations

import functools
import hashlib
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from .._build import toolchain
from .._problem.config import Config
from .._problem.problem import MICRO_BLOCKS, Variant
from .._support import paths as _paths
from . import Architecture, Family

_CPP_TYPES = {
    "e4m3": "cutlass::float_e4m3_t",
    "e5m2": "cutlass::float_e5m2_t",
    "e2m1": "cutlass::float_e2m1_t",
    "bf16": "cutlass::bfloat16_t",
    "fp16": "cutlass::half_t",
    "fp32": "float",
}
_COMMON_FLAGS = (
    "-std=c++17",
    "-O3",
    "-DNDEBUG",
    "--expt-relaxed-constexpr",
    "--shared",
    "--cudart=shared",
    "-Xcompiler=-fPIC,-fvisibility=hidden,-fno-gnu-unique",
    "-Xfatbin=-compress-all",
    "-Xlinker=--strip-all",
    "-Xptxas=--warn-on-spills",
)


@dataclass(frozen=True)
class Unit(ABC):
    """One source file, which becomes one library."""

    arch: Architecture

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def source(self) -> str: ...

    @property
    def compile_memory_gib(self) -> float:
        return 0.5

    @property
    def flags(self) -> tuple[str, ...]:
        target = self.arch.nvcc_target
        gencode = f"-gencode=arch=compute_{target},code=sm_{target}"
        return (*_COMMON_FLAGS, gencode, *self.arch.flags)

    @property
    def stem(self) -> str:
        """The name and a digest of all that goes into the library, except for the compiler."""
        headers = map(_included_text, _includes(self.source))
        inputs = (self.source, *headers, toolchain.cutlass_identity(), *self.flags)
        return f"{self.name}-{digest(*inputs)}"


@dataclass(frozen=True)
class Quantizers(Unit):
    """All of an architecture's quantisers, which are small enough to share a library."""

    @property
    def name(self) -> str:
        return f"{self.arch.name}_quantize"

    @property
    def source(self) -> str:
        return '#include "quantize/quantize.cuh"\n'


@dataclass(frozen=True)
class Kernel(Unit):
    """One instance of a product's template."""

    variant: Variant
    config: Config

    @classmethod
    def serving(cls, arch: Architecture, variant: Variant, config: Config) -> Kernel:
        """The instance that runs `config`. Many configurations share one."""
        if variant.recipe == "tensorwise":
            variant = replace(variant, recipe="rowwise")
        if not arch.family(config).has_fast_accumulation:
            variant = replace(variant, accumulation="accurate")
        return cls(arch, variant, arch.family(config).compiled_part(config))

    @property
    def family(self) -> Family:
        return self.arch.family(self.config)

    @property
    def name(self) -> str:
        """Also a C++ identifier, which profilers show."""
        variant, config = self.variant, self.config
        detail = variant.blocks.replace("-", "_") if variant.block_scaled else variant.accumulation
        parts = [
            self.arch.name,
            config.family,
            variant.recipe if variant.microscaled else detail,
            f"{variant.a_dtype}_{variant.b_dtype}_{variant.out_dtype}",
            f"grouped_{variant.grouping}" if variant.grouping != "none" else "",
            "x".join(map(str, config.tile)),
            config.schedule,
            "c{}x{}".format(*config.cluster) if config.cluster != (1, 1) else "",
            "transposed" if config.transposed else "",
            "streamk" if config.stream_k else "",
        ]
        return "_".join(filter(None, parts))

    @property
    def source(self) -> str:
        variant, config = self.variant, self.config
        constants = {
            "kBlockRowsA": variant.block_rows[0],
            "kBlockRowsB": variant.block_rows[1],
            "kMicroBlock": MICRO_BLOCKS.get(variant.recipe, 0),
            "kFastAccum": variant.fast_accum,
            "kTransposed": config.transposed,
            "kStreamK": config.stream_k,
            **dict(zip(("kTileM", "kTileN", "kTileK"), config.tile, strict=True)),
            **dict(zip(("kClusterM", "kClusterN"), config.cluster, strict=True)),
        }
        members = [
            f"using ElementA = {_CPP_TYPES[variant.a_dtype]};",
            f"using ElementB = {_CPP_TYPES[variant.b_dtype]};",
            f"using ElementOut = {_CPP_TYPES[variant.out_dtype]};",
            f"static constexpr auto kSchedule = fp8gemm::Schedule::k{config.schedule.title()};",
            f"static constexpr auto kGrouping = fp8gemm::Grouping::k{variant.grouping.title()};",
            *(f"static constexpr auto {k} = {str(v).lower()};" for k, v in constants.items()),
        ]
        body = "".join(f"  {member}\n" for member in members)
        return (
            f'#include "{self.family.header}"\n\nstruct {self.name} {{\n{body}}};\n\n'
            f"FP8GEMM_EXPORT({self.family.host_class}<{self.name}>)\n"
        )

    @property
    def compile_memory_gib(self) -> float:
        return self.family.compile_memory_gib

    @property
    def flags(self) -> tuple[str, ...]:
        return (*super().flags, *self.family.flags(self.config))


def digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]


@functools.cache
def _included_text(header: str) -> str:
    """A digest of `header` and those of our headers that it includes, directly or not."""
    texts: dict[str, str] = {}
    pending = [header]
    while pending:
        if (name := pending.pop()) not in texts:
            texts[name] = (_paths.SOURCES / name).read_text(encoding="utf-8")
            pending += _includes(texts[name])
    return digest(*(texts[name] for name in sorted(texts)))


def _includes(text: str) -> list[str]:
    return re.findall(r'^#include "(.+)"', text, flags=re.MULTILINE)
