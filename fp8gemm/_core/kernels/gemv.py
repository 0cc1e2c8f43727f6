"""FP4 or FP6 weights times a few bf16 tokens: csrc/cutlass/gemm/gemv."""

from __future__ import annotations

from collections.abc import Iterator

from ..._formats.elements import FP6_TYPES
from ..._formats.granularities import BLOCK
from ..config import Config
from ..problem import Variant
from .base import Family, unused_field

_TILES = [(*tile, BLOCK) for tile in ((16, 8), (32, 8), (48, 8), (16, 16), (32, 16))]


class Gemv(Family):
    name = "gemv"
    header = "gemm/gemv/gemm.cuh"
    template = "gemv::Gemv"
    compile_memory_gib = 0.8
    stores_anywhere = True
    has_fast_accumulation = False
    has_float_scales = False
    has_microscales = True
    reads_ragged_atoms = True

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        if variant.a_dtype != "bf16" or variant.b_dtype not in ("e2m1", *FP6_TYPES):
            return "the gemv family multiplies bf16 by FP4 or FP6"
        if not config.transposed:
            return "the weights have to lie along tile M, so the tile must be transposed"
        if config.tile not in _TILES:
            return "the tile must be 16 or 32 by 8 or 16, or 48 by 8, and its K 128"
        if variant.b_dtype in FP6_TYPES and config.tile[:2] == (32, 16):
            return "two stages of FP6 do not fit in shared memory"
        return unused_field(
            config, "schedule", "cluster", "split_k", "stream_k", "stages", "share_sm"
        )

    def compiled_part(self, config: Config) -> Config:
        return Config(config.tile, self.name, transposed=True)

    def search_space(self, variant: Variant) -> Iterator[Config]:
        return (Config(tile, self.name, transposed=True) for tile in _TILES)
