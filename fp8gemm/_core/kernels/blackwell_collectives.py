"""CUTLASS's Blackwell collectives: csrc/cutlass/gemm/collective."""

from __future__ import annotations

from collections.abc import Iterator

from ..._formats.granularities import BLOCK
from ..config import Config
from ..problem import Variant
from .base import BuiltCollective, unused_field


class _BlackwellCollective(BuiltCollective):
    has_fast_accumulation = False
    has_microscales = True

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        if variant.a_dtype == "bf16":
            return "only the dequantizing family takes bf16"
        if variant.microscaled and min(config.tile[:2]) < 128:
            return "microscales need a tile of at least 128 by 128"
        return super().why_illegal(config, variant)

    def flags(self, config: Config) -> tuple[str, ...]:
        return ("-Xptxas=-O2",)  # At -O3, several of CUTLASS's kernels spill.


class Sm100Collective(_BlackwellCollective):
    header = "gemm/collective/sm100.cuh"
    template = "sm100::CollectiveGemm"

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        rows, columns, depth = config.tile
        if rows not in (64, 128, 256) or columns not in (16, 32, 64, 128, 256):
            return "tile M must be 64, 128 or 256, and N a power of two from 16 to 256"
        if depth != _sm100_depth(variant):
            return "tile K must be 128, or 256 if both operands are FP4"
        if not set(config.cluster) <= {1, 2, 4} or config.cluster == (4, 4):
            return "cluster M and N must be 1, 2 or 4, and at most 8 together"
        if variant.grouping != "none" and rows == 256:
            return "groups take a tile M of 64 or 128"
        if rows == 256 and config.cluster[0] == 1:
            return "a tile of 256 rows spans two SMs, so cluster M must be even"
        if variant.block_scaled and columns > 128:
            return "block scales leave registers for a tile N of at most 128"
        return super().why_illegal(config, variant) or unused_field(config, "schedule", "stream_k")

    def is_batch_invariant(self, config: Config) -> bool:
        return config.tile[:2] == (128, 128) and not config.transposed

    def search_space(self, variant: Variant) -> Iterator[Config]:
        depth = _sm100_depth(variant)
        for columns in (16, 32, 64):
            for cluster in ((1, 1), (4, 1)):
                yield Config((128, columns, depth), self.name, cluster, transposed=True)
        yield Config((64, 128, depth), self.name)
        yield Config((128, 128, depth), self.name)
        for columns in (128, 256):
            for cluster in ((2, 1), (2, 2)):
                yield Config((256, columns, depth), self.name, cluster)


def _sm100_depth(variant: Variant) -> int:
    return 2 * BLOCK if variant.a_dtype == variant.b_dtype == "e2m1" else BLOCK


class Sm120Collective(_BlackwellCollective):
    header = "gemm/collective/sm120.cuh"
    template = "sm120::CollectiveGemm"

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        rows, columns, depth = config.tile
        if rows + columns > 256:
            return "two stages and the epilogue do not fit in the 99 KB of shared memory"
        if rows != 128 or columns not in (32, 64, 128) or depth != BLOCK:
            return "tile M must be 128, N 32, 64 or 128, and K 128"
        if variant.grouping != "none" and not (variant.block_scaled or variant.microscaled):
            return "CUTLASS 4.2.0 has groups here only with block scales or microscales"
        if config.schedule == "pingpong":
            return "the pingpong schedule can race before CUTLASS 4.4.0"
        return super().why_illegal(config, variant) or unused_field(config, "cluster", "stream_k")

    def is_batch_invariant(self, config: Config) -> bool:
        return True

    def search_space(self, variant: Variant) -> Iterator[Config]:
        for columns in (32, 64, 128):
            for transposed in (True, False):
                yield Config((128, columns, BLOCK), self.name, transposed=transposed)
