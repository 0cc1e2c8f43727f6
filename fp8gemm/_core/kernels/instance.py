"""What gets compiled: each library's name and its C++ source."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace

from ..._support import settings
from ..config import Config
from ..problem import Variant
from . import abi
from .base import Architecture, Family

_CPP_TYPES = {
    "e4m3": "cutlass::float_e4m3_t",
    "e5m2": "cutlass::float_e5m2_t",
    "e2m1": "cutlass::float_e2m1_t",
    "e2m3": "cutlass::float_e2m3_t",
    "e3m2": "cutlass::float_e3m2_t",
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
    def declarations(self) -> str:
        """The C++ that defines its host classes."""

    @property
    @abstractmethod
    def steps(self) -> dict[str, tuple[str, type[abi.Struct]]]:
        """What it exports: by name, a host class and the struct of its arguments."""

    @property
    def source(self) -> str:
        exports = (f"FP8GEMM_EXPORT({name}, fp8gemm::{s[0]})\n" for name, s in self.steps.items())
        checks = abi.assertions(*(arguments for _, arguments in self.steps.values()))
        return f'#include "common/program.cuh"\n{self.declarations}\n{"".join(exports)}\n{checks}'

    @property
    def compile_memory_gib(self) -> float:
        return 0.5

    @property
    def flags(self) -> tuple[str, ...]:
        target = self.arch.nvcc_target
        gencode = f"-gencode=arch=compute_{target},code=sm_{target}"
        inspection = ("-lineinfo", "-Xptxas=-v") if settings.keeps_sources() else ()
        delays = ("-DFP8GEMM_RANDOM_DELAYS",) if settings.has_random_delays() else ()
        return (*_COMMON_FLAGS, gencode, *self.arch.flags, *inspection, *delays)


@dataclass(frozen=True)
class Quantizers(Unit):
    """All of an architecture's quantisers, which are small enough to share a library."""

    @property
    def name(self) -> str:
        return f"{self.arch.name}_quantize"

    @property
    def declarations(self) -> str:
        return '#include "quantize/quantize.cuh"\n'

    @property
    def steps(self) -> dict[str, tuple[str, type[abi.Struct]]]:
        return {"quantize": ("quantize::Quantizer", abi.QuantizerJob)}


@dataclass(frozen=True)
class NormKernel(Unit):
    """The quantiser that applies a norm in its one pass."""

    @property
    def name(self) -> str:
        return f"{self.arch.name}_norm"

    @property
    def declarations(self) -> str:
        return '#include "quantize/norm.cuh"\n'

    @property
    def steps(self) -> dict[str, tuple[str, type[abi.Struct]]]:
        return {"norm": ("quantize::NormStep", abi.NormJob)}


@dataclass(frozen=True)
class TrainingQuantizers(Unit):
    """Those that write a matrix and its transpose, and the one for a frozen layer's gradient."""

    @property
    def name(self) -> str:
        return f"{self.arch.name}_training"

    @property
    def declarations(self) -> str:
        return '#include "quantize/gate.cuh"\n'

    @property
    def steps(self) -> dict[str, tuple[str, type[abi.Struct]]]:
        return {
            "both_ways": ("quantize::BothWaysStep", abi.BothWaysJob),
            "gate": ("quantize::GateStep", abi.GateJob),
            "gate_gradient": ("quantize::GateGradientStep", abi.GateGradientJob),
            "weighed": ("quantize::WeighedStep", abi.WeighedJob),
        }


@dataclass(frozen=True)
class Unpackers(Unit):
    """They transpose quantised weights, or decode them."""

    @property
    def name(self) -> str:
        return f"{self.arch.name}_unpack"

    @property
    def declarations(self) -> str:
        return '#include "quantize/unpack.cuh"\n'

    @property
    def steps(self) -> dict[str, tuple[str, type[abi.Struct]]]:
        return {n: (f"quantize::{n.title()}Step", abi.Unpack) for n in ("transpose", "decode")}


@dataclass(frozen=True)
class ExpertKernels(Unit):
    """All that an expert layer runs besides its products. MLPs use its activation too."""

    @property
    def name(self) -> str:
        return f"{self.arch.name}_experts"

    @property
    def declarations(self) -> str:
        headers = ("scatter", "route", "batches", "activate", "combine", "direct")
        return "".join(f'#include "experts/{name}.cuh"\n' for name in headers)

    @property
    def steps(self) -> dict[str, tuple[str, type[abi.Struct]]]:
        structs = (
            abi.Scatter,
            abi.Route,
            abi.Join,
            abi.Split,
            abi.Activate,
            abi.Combine,
            abi.Direct,
        )
        return {s.__name__.lower(): (f"{s.cpp_name}Step", s) for s in structs}


# All libraries but the products'.
SMALL_UNITS = (Quantizers, NormKernel, TrainingQuantizers, Unpackers, ExpertKernels)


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
            variant.epilogue if variant.epilogue != "plain" else "",
            "x".join(map(str, config.tile)),
            config.schedule,
            "c{}x{}".format(*config.cluster) if config.cluster != (1, 1) else "",
            "transposed" if config.transposed else "",
            "streamk" if config.stream_k else "",
        ]
        return "_".join(filter(None, parts))

    @property
    def declarations(self) -> str:
        variant, config = self.variant, self.config
        constants = {
            "kBlockRowsA": variant.block_rows[0],
            "kBlockRowsB": variant.block_rows[1],
            "kMicroBlock": variant.micro_block,
            "kFastAccum": variant.fast_accum,
            "kTransposed": config.transposed,
            "kStreamK": config.stream_k,
            **dict(zip(("kTileM", "kTileN", "kTileK"), config.tile, strict=True)),
            **dict(zip(("kClusterM", "kClusterN"), config.cluster, strict=True)),
            **self.family.constants(config, variant),
        }
        members = [
            f"using ElementA = {_CPP_TYPES[variant.a_dtype]};",
            f"using ElementB = {_CPP_TYPES[variant.b_dtype]};",
            f"using ElementOut = {_CPP_TYPES[variant.out_dtype]};",
            f"using Epilogue = {self.family.epilogue(variant).cpp_type};",
            f"static constexpr auto kSchedule = fp8gemm::Schedule::k{config.schedule.title()};",
            f"static constexpr auto kGrouping = fp8gemm::Grouping::k{variant.grouping.title()};",
            *(f"static constexpr auto {k} = {str(v).lower()};" for k, v in constants.items()),
        ]
        body = "".join(f"  {member}\n" for member in members)
        return f'#include "{self.family.header}"\n\nstruct {self.name} {{\n{body}}};\n'

    @property
    def steps(self) -> dict[str, tuple[str, type[abi.Struct]]]:
        return {"gemm": (self.family.host_class(self.name, self.variant), abi.Gemm)}

    @property
    def compile_memory_gib(self) -> float:
        return self.family.compile_memory_gib

    @property
    def flags(self) -> tuple[str, ...]:
        return (*super().flags, *self.family.flags(self.config))
