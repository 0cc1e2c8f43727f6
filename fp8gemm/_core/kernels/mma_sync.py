"""The kernel on the warp-level FP8 MMA, which is Ada's: csrc/cutlass/gemm/mma_sync."""

from __future__ import annotations

from collections.abc import Iterator

from ..._formats.granularities import BLOCK
from ..config import Config
from ..epilogue import BASIC_SITE, GATING_SITE
from ..problem import Variant
from .base import Family, unused_field

_HEIGHTS, _WIDTHS = (16, 32, 64, 128), (64, 128)
_HIGHEST_GATED = 64  # It has two sets of sums.


class MmaSync(Family):
    name = "mma_sync"
    header = "gemm/mma_sync/gemm.cuh"
    template = "mma_sync::MmaSyncGemm"
    compile_memory_gib = 1.5
    stores_anywhere = True
    has_groups = True
    mixes_scales = True
    site = GATING_SITE

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        rows, columns, depth = config.tile
        if rows not in _HEIGHTS or columns not in _WIDTHS or depth != BLOCK:
            return f"tile M must be one of {_HEIGHTS}, N one of {_WIDTHS}, and K {BLOCK}"
        if config.stream_k and variant.grouping != "none":
            return "groups cannot be streamed along K"
        if variant.chain.quantizes and variant.chain.weight_sets == 1:
            return "the mma_sync family quantises its results only after a gate"
        if variant.chain.weight_sets > 1 and (config.stream_k or rows > _HIGHEST_GATED):
            return f"a gated product needs a tile M of at most {_HIGHEST_GATED}, and no stream_k"
        return unused_field(
            config, "cluster", "schedule", "transposed", "split_k", "stages", "share_sm"
        )

    def compiled_part(self, config: Config) -> Config:
        return Config(config.tile, self.name)

    def is_batch_invariant(self, config: Config) -> bool:
        return not config.stream_k

    def search_space(self, variant: Variant) -> Iterator[Config]:
        for rows, columns in ((16, 64), (32, 64), (64, 64), (64, 128), (128, 128)):
            for stream_k in (False, True):
                yield Config((rows, columns, BLOCK), self.name, stream_k=stream_k)


class MmaSyncForGroups(MmaSync):
    """Blackwell has Ada's instruction too, for the groups that its collectives do not take."""

    has_fast_accumulation = False
    site = BASIC_SITE  # A gate is not worth leaving the collectives for.

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        if variant.grouping == "none":
            return "the mma_sync family serves only grouped products here"
        return super().why_illegal(config, variant)
