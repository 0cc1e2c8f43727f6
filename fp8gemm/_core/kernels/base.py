"""What a kernel family and an architecture have to say about themselves."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum

from ..config import Config
from ..epilogue import BASIC_SITE, Epilogue
from ..problem import Variant

FIRST_WITH_MICROSCALES = (10, 0)  # The capability whose tensor cores read them.


class Family(ABC):
    """One C++ template, instantiated over configurations."""

    name: str
    header: str  # Relative to csrc/cutlass.
    template: str  # Of the host class, in the namespace fp8gemm.
    compile_memory_gib: float
    stores_anywhere = False  # Whether it writes outputs that are not 16-byte aligned.
    has_fast_accumulation = True  # Otherwise one kernel serves both modes.
    has_groups = False
    has_float_scales = True
    # Whether its dense kernels take tokens with block scales beside weights with rowwise ones.
    # All grouped ones do.
    mixes_scales = False
    has_microscales = False
    has_channel_factors = False  # Whether it heeds `Gemm::channel_factors`.
    reads_ragged_atoms = False  # Whether K may end inside an atom of microscales.
    site = BASIC_SITE  # What it provides to an epilogue's operations.

    @abstractmethod
    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        """The reason why this family cannot run `config`, or None if it can."""

    @abstractmethod
    def compiled_part(self, config: Config) -> Config:
        """`config` with every run-time field at its default."""

    @abstractmethod
    def search_space(self, variant: Variant) -> Iterator[Config]:
        """Configurations worth timing. Illegal ones are filtered out by the caller."""

    def host_class(self, spec: str, variant: Variant) -> str:
        return f"{self.template}<{spec}>"

    def epilogue(self, variant: Variant) -> Epilogue:
        return variant.chain.completed(
            not (variant.block_scaled or variant.microscaled), variant.out_dtype
        )

    def constants(self, config: Config, variant: Variant) -> dict[str, int]:
        """What its template needs to know beyond common/spec.h."""
        return {}

    def gathers(self, config: Config, variant: Variant) -> bool:
        """Whether it takes `Gemm::token_rows`."""
        return False

    def flags(self, config: Config) -> tuple[str, ...]:
        """Further options for nvcc."""
        return ()

    def is_batch_invariant(self, config: Config) -> bool:
        """Whether `config` gives the same bits as all others for which this is true."""
        return False


class BuiltCollective(Family):
    """What all families from CUTLASS's collective builders have in common."""

    name = "collective"
    compile_memory_gib = 3.0
    has_groups = True

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        # Groups along N start at any address, and CUTLASS 4.2.0 takes no empty group along K.
        if variant.grouping in ("n", "k"):
            return "the collective family's groups have to divide M"
        if config.swizzle not in (0, 1, 2, 4, 8):
            return "swizzle must be 1, 2, 4 or 8"
        blocks = oriented_block_rows(config, variant)
        if variant.block_scaled and (config.tile[0] % blocks[0] or config.tile[1] % blocks[1]):
            return "the tile must hold whole scale blocks"
        return unused_field(config, "split_k", "stages", "share_sm")

    def epilogue(self, variant: Variant) -> Epilogue:
        """The global scale of microscaled tokens is a leaf of the tree, like any other."""
        return variant.chain.completed(not variant.block_scaled, variant.out_dtype)

    def compiled_part(self, config: Config) -> Config:
        return replace(config, swizzle=0, raster="auto", dependent_launch=True)


class Evidence(Enum):
    """How far an architecture's kernels have been tested."""

    HARDWARE = "run on its own hardware"
    HOPPER = "run on Hopper"
    COMPILED = "compiled only"


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str
    capabilities: tuple[tuple[int, int], ...]
    nvcc_target: str
    oldest_nvcc: tuple[int, int]
    typical_card: str  # What `explain` assumes when no such GPU is present.
    typical_sm_count: int
    families: tuple[Family, ...]
    evidence: Evidence
    is_stand_in: bool = False  # Compiled for Hopper.

    @property
    def flags(self) -> tuple[str, ...]:
        return ("-DFP8GEMM_ON_HOPPER",) if self.is_stand_in else ()

    @property
    def has_dependent_launch(self) -> bool:
        return self.nvcc_target != "89"

    @property
    def has_microscaled_mma(self) -> bool:
        return min(self.capabilities) >= FIRST_WITH_MICROSCALES

    def family(self, config: Config) -> Family:
        return self._by_name[config.family]

    @functools.cached_property
    def _by_name(self) -> dict[str, Family]:
        return {family.name: family for family in self.families}

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        if config.family not in self._by_name:
            return f"{self.name} has no {config.family} family"
        family = self.family(config)
        if variant.grouping != "none" and not family.has_groups:
            return f"the {config.family} family of {self.name} has no grouped kernels"
        if not (family.has_microscales if variant.microscaled else family.has_float_scales):
            return f"the {config.family} family of {self.name} has no {variant.recipe} kernels"
        if variant.microscaled and self.is_stand_in and isinstance(family, BuiltCollective):
            return "Hopper has nothing to stand in for tensor cores that take microscales"
        reason = family.epilogue(variant).why_illegal(config, family.site)
        return reason or family.why_illegal(config, variant)

    def on_hopper(self) -> Architecture:
        """The same kernels, compiled so that they can be tested on a Hopper GPU."""
        if self.evidence is Evidence.COMPILED:
            raise RuntimeError(f"{self.name} kernels cannot run on Hopper")
        if self.evidence is Evidence.HARDWARE:
            return self
        return _stand_in(self)

    def search_space(self, variant: Variant) -> list[Config]:
        configs = (config for family in self.families for config in family.search_space(variant))
        return [config for config in configs if self.why_illegal(config, variant) is None]


@functools.cache
def _stand_in(arch: Architecture) -> Architecture:
    return replace(arch, nvcc_target="90a", is_stand_in=True)


def oriented_block_rows(config: Config, variant: Variant) -> tuple[int, int]:
    """The rows per block scale along the tile's M and N axes."""
    a, b = variant.block_rows
    return (b, a) if config.transposed else (a, b)


def unused_field(config: Config, *names: str) -> str | None:
    """Complains about the first of `names` that is set, since it would have no effect."""
    for name in names:
        if name in config.changed_fields():
            return f"the {config.family} family has no {name} setting"
    return None
