"""The registry of architectures and their kernel families."""

from __future__ import annotations

from .._problem.config import parse_word
from .base import Architecture, Evidence, Family
from .blackwell_collectives import Sm100Collective, Sm120Collective
from .dequantizing import Decoding, Sm120Decoding
from .gemv import Streaming
from .mma_sync import Sm89Collective, Sm89ForBlackwell
from .persistent import Sm90Native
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
            families=(Sm89Collective(),),
            evidence=Evidence.HOPPER,
        ),
        Architecture(
            name="sm90",
            capabilities=((9, 0),),
            nvcc_target="90a",
            oldest_nvcc=(12, 8),
            typical_card="NVIDIA H100 80GB HBM3",
            typical_sm_count=132,
            families=(Sm90Native(), Sm90Collective(), Decoding(), Streaming()),
            evidence=Evidence.HARDWARE,
        ),
        Architecture(
            name="sm100",
            capabilities=((10, 0), (10, 3)),
            nvcc_target="100f",
            oldest_nvcc=(12, 9),
            typical_card="NVIDIA B200",
            typical_sm_count=148,
            families=(Sm100Collective(), Sm89ForBlackwell(), Decoding()),
            evidence=Evidence.COMPILED,
        ),
        Architecture(
            name="sm120",
            capabilities=((12, 0), (12, 1)),
            nvcc_target="120f",
            oldest_nvcc=(12, 9),
            typical_card="NVIDIA GeForce RTX 5090",
            typical_sm_count=170,
            families=(Sm120Collective(), Sm89ForBlackwell(), Sm120Decoding()),
            evidence=Evidence.HOPPER,
        ),
    )
}


def architecture_named(name: object) -> Architecture:
    return ARCHITECTURES[parse_word("arch", name, tuple(ARCHITECTURES))]
