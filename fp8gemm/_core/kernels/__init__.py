"""The registry of architectures and their kernel families."""

from __future__ import annotations

from ..._support.words import parse_word
from .base import Architecture, Evidence, Family
from .blackwell_collectives import Sm100Collective, Sm120Collective
from .dequantizing import BlackwellDequantizing, Dequantizing, Sm120Dequantizing
from .gemv import Gemv
from .mma_sync import MmaSync, MmaSyncForGroups
from .persistent import Persistent
from .requantizing import Requantizing
from .sm90_collective import Sm90Collective

__all__ = ["ARCHITECTURES", "Architecture", "Evidence", "Family", "architecture_named"]

ARCHITECTURES = {
    arch.name: arch
    for arch in (
        Architecture(
            name="sm89",
            capabilities=((8, 9),),
            nvcc_target="89",
            oldest_nvcc=(12, 8),
            typical_card="NVIDIA GeForce RTX 4090",
            typical_sm_count=128,
            families=(MmaSync(), Gemv()),
            evidence=Evidence.HOPPER,
        ),
        Architecture(
            name="sm90",
            capabilities=((9, 0),),
            nvcc_target="90a",
            oldest_nvcc=(12, 8),
            typical_card="NVIDIA H100 80GB HBM3",
            typical_sm_count=132,
            families=(Persistent(), Sm90Collective(), Dequantizing(), Requantizing(), Gemv()),
            evidence=Evidence.HARDWARE,
        ),
        Architecture(
            name="sm100",
            capabilities=((10, 0), (10, 3)),
            nvcc_target="100f",
            oldest_nvcc=(12, 9),
            typical_card="NVIDIA B200",
            typical_sm_count=148,
            families=(Sm100Collective(), MmaSyncForGroups(), BlackwellDequantizing()),
            evidence=Evidence.COMPILED,
        ),
        Architecture(
            name="sm120",
            capabilities=((12, 0), (12, 1)),
            nvcc_target="120f",
            oldest_nvcc=(12, 9),
            typical_card="NVIDIA GeForce RTX 5090",
            typical_sm_count=170,
            families=(Sm120Collective(), MmaSyncForGroups(), Sm120Dequantizing()),
            evidence=Evidence.HOPPER,
        ),
    )
}


def architecture_named(name: object) -> Architecture:
    return ARCHITECTURES[parse_word("arch", name, tuple(ARCHITECTURES))]
