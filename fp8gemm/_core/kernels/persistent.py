"""The persistent Hopper kernel with its FP8 mainloops: csrc/cutlass/gemm/persistent."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from ..._formats.granularities import BLOCK
from ..._support.layout import ceil_div
from ..config import Config
from ..epilogue import GATING_SITE
from ..problem import Variant
from .base import Family, oriented_block_rows, unused_field
from .warpgroups import (
    ADDRESS_REGISTERS,
    LOADER_REGISTERS,
    SLAB_ROWS,
    WARPGROUP_THREADS,
    Warpgroups,
)

MAX_CLUSTER = 8
_STAGING_KIB, _CONTROL_KIB = 2, 12  # For each math warp; and the most that small buffers need.
_STOCK_MMA_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)
_MMA_OPERAND_REGISTERS = 26  # What ptxas counts for one MMA besides its sums.
_SPARE_REGISTERS = 3  # An option that only gains speed is not worth the risk of a spill.

# Tile widths worth timing, by (schedule, transposed, tile height).
_WIDTHS = {
    # Transposed tiles can follow an M that is no multiple of 64.
    ("cooperative", True, 64): (8, 16, 32, 48, 64, 80, 96, 104, 128, 136),
    ("cooperative", True, 128): (16, 32, 64, 80, *range(96, 233, 8)),
    ("cooperative", True, 192): (96, 104, 112, 120, 136, 144, 152, 160, 176, 184, 192, 200),
    ("cooperative", True, 256): (72, 80, 96, 104, 112, 120, 136, 144, 160, 176),
    ("pingpong", True, 128): (112, 144, 160, 176),
    ("cooperative", False, 64): (32, 48, 64, 80, 96, 112, 128, 160),
    ("cooperative", False, 128): (48, 64, 80, 96, 112, 128, 136, 144, 160, 176, 192, 256),
    ("cooperative", False, 192): (80, 96, 112, 128, 144, 160),
    ("cooperative", False, 256): (80, 96, 112, 128),
    ("pingpong", False, 64): (64, 96, 128),
    ("pingpong", False, 128): (112, 128, 144, 160, 176, 192),
}
_GROUPED_WIDTHS = {
    ("cooperative", True, 64): (8, 16, 32),
    ("cooperative", True, 128): (16, 32, 48, 64, 80, 96, 144, 160),
    ("cooperative", True, 256): (16, 32, 48, 80),
    ("cooperative", False, 64): (128,),
    ("pingpong", False, 64): (128, 256),
    ("pingpong", False, 128): (128,),
    ("cooperative", False, 128): (128, 192),
    ("cooperative", False, 192): (128,),
    ("cooperative", False, 256): (128,),
}


class Persistent(Family):
    name = "persistent"
    header = "gemm/persistent/fp8/gemm.cuh"
    compile_memory_gib = 0.8
    stores_anywhere = True
    has_groups = True
    mixes_scales = True
    has_channel_factors = True
    site = GATING_SITE
    shared_kib = 227
    depths: tuple[int, ...] = (BLOCK,)

    def host_class(self, spec: str, variant: Variant) -> str:
        return f"persistent::PersistentGemm<{spec}, fp8gemm::persistent::{self.policy(variant)}>"

    def policy(self, variant: Variant) -> str:
        return "BlockScaled" if variant.block_scaled else "VectorScaled"

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        rows, columns, depth = config.tile
        cluster_m, cluster_n = config.cluster
        if rows not in (64, 128, 192, 256):
            return "tile M must be 64, 128, 192 or 256"
        if columns % 8 or columns > 256:
            return "tile N must be a multiple of 8 up to 256"
        if depth not in self.depths:
            return f"tile K must be {BLOCK}"
        if config.cluster_size > MAX_CLUSTER:
            return f"cluster M x cluster N x split_k must be at most {MAX_CLUSTER}"
        if rows % (8 * cluster_n) or columns % (8 * cluster_m):
            return "multicast needs tile M divisible by 8 x cluster N, and N by 8 x cluster M"
        if config.split_k > 1 and config.schedule == "pingpong":
            return "split_k needs the cooperative schedule"
        if config.split_k > 1 and variant.grouping == "k":
            return "groups along K cannot be split"
        if config.stages == 1:
            return "a pipeline needs at least 2 stages"
        warpgroups = self.warpgroups(config, variant)
        needed = self._registers(config, variant, self._fewest_scratches(variant))
        available = warpgroups.math_registers(1, warpgroups.fewest_loader_registers)
        if needed > available:
            return f"the tile needs about {needed} registers per thread, and {available} exist"
        if columns // 2 + _MMA_OPERAND_REGISTERS > warpgroups.launch_registers(1):
            return "one MMA has to fit in the registers that a thread starts with"
        staging_kib = 4 * warpgroups.teams * warpgroups.along_m * _STAGING_KIB
        room = 1024 * (self.shared_kib - staging_kib - _CONTROL_KIB)
        if 2 * self.stage_bytes(config, variant) + self._partial_bytes(config, variant) > room:
            return "two stages and the split's partial sums do not fit in shared memory"
        return unused_field(config, "stream_k")

    def can_spare_registers(self, config: Config, variant: Variant) -> bool:
        """Of the math warpgroups, for loaders that have more to keep."""
        if self.warpgroups(config, variant).math == 3:
            return self._fewest_scratches(variant) == 0
        return config.tile[1] > 128 or (config.transposed and config.tile[0] > 192)

    def constants(self, config: Config, variant: Variant) -> dict[str, int]:
        warpgroups, scratches = self.warpgroups(config, variant), self._fewest_scratches(variant)
        loader = warpgroups.fewest_loader_registers
        is_cramped = warpgroups.math == 3 and config.tile[1] > 160  # Its loader would spill.
        if (variant.grouping != "none" or is_cramped) and self.can_spare_registers(config, variant):
            loader = LOADER_REGISTERS["groups"]

        def fits(scratches: int, blocks: int) -> bool:
            needed = self._registers(config, variant, scratches) + _SPARE_REGISTERS
            return needed <= warpgroups.math_registers(blocks, loader)

        # Small tiles leave half the register file free, so that the next kernel can start beside
        # them. ptxas also wants a single MMA to fit in the registers that a thread starts with.
        one_mma = config.tile[1] // 2 + 32 <= warpgroups.launch_registers(2)
        blocks = 2 if warpgroups.math < 3 and one_mma and fits(scratches, 2) else 1
        # A warpgroup that has the tensor cores to itself keeps them busy with a second scratch.
        alone = config.tile[0] == SLAB_ROWS and variant.chain.weight_sets == 1
        return {
            "kRowWarpgroups": warpgroups.along_m,
            "kDepthWarpgroups": warpgroups.along_k,
            "kLoaderWarpgroups": warpgroups.loaders,
            "kLoaderRegisters": loader,
            "kMathRegisters": warpgroups.math_registers(blocks, loader),
            "kBlocksPerSm": blocks,
            "kScratchFragments": 2 if scratches and alone and fits(2, blocks) else scratches,
            "kGathersInLoader": self._gathers_in_loader(config, variant),
        }

    def gathers(self, config: Config, variant: Variant) -> bool:
        return self._gathers_in_loader(config, variant) and config.cluster_size == config.cluster[0]

    def warpgroups(self, config: Config, variant: Variant) -> Warpgroups:
        rows = config.tile[0]
        if config.schedule == "pingpong":
            return Warpgroups(teams=2)
        return Warpgroups(along_m=2 if rows > 192 else rows // SLAB_ROWS)

    def stage_bytes(self, config: Config, variant: Variant) -> int:
        return (config.tile[0] + _sets_along_n(config, variant) * config.tile[1]) * BLOCK

    def operand_registers(self, config: Config, variant: Variant) -> int:
        """What a thread's mainloop holds of a stage: here, its block scales."""
        columns, block = config.tile[1], oriented_block_rows(config, variant)[1]
        return columns // (4 if block == 1 else math.gcd(columns, block))

    def compiled_part(self, config: Config) -> Config:
        return Config(
            config.tile, self.name, schedule=config.schedule, transposed=config.transposed
        )

    def flags(self, config: Config) -> tuple[str, ...]:
        stock = config.tile[1] in _STOCK_MMA_WIDTHS
        return () if stock else ("-DCUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED",)

    def is_batch_invariant(self, config: Config) -> bool:
        return config.split_k == 1

    def search_space(self, variant: Variant) -> Iterator[Config]:
        tiles = _WIDTHS if variant.grouping == "none" else _GROUPED_WIDTHS
        for (schedule, transposed, rows), widths in tiles.items():
            for columns in widths:
                tile = Config((rows, columns, BLOCK), schedule=schedule, transposed=transposed)
                yield from _launch_choices(tile)

    def _gathers_in_loader(self, config: Config, variant: Variant) -> bool:
        """That takes registers from the math warpgroups, which three of them cannot spare."""
        is_for_experts = variant.grouping == "m" and variant.epilogue == "gated"
        return is_for_experts and variant.block_scaled and self.warpgroups(config, variant).math < 3

    def _fewest_scratches(self, variant: Variant) -> int:
        return int(not variant.fast_accum and not variant.microscaled)

    def _sums(self, config: Config, variant: Variant) -> int:
        """Of a whole tile."""
        return config.tile[0] * config.tile[1] * _sets_along_n(config, variant)

    def _registers(self, config: Config, variant: Variant, scratches: int) -> int:
        threads = WARPGROUP_THREADS * self.warpgroups(config, variant).along_m
        fragments = self._sums(config, variant) // threads + scratches * config.tile[1] // 2
        return fragments + self.operand_registers(config, variant) + ADDRESS_REGISTERS

    def _partial_bytes(self, config: Config, variant: Variant) -> int:
        """A short K is split fewer ways than asked, and that can take more memory."""
        warpgroups = self.warpgroups(config, variant)
        warps, splits = 4 * warpgroups.along_m, range(1, config.split_k + 1)
        across_blocks = max(ceil_div(warps, ways) * (ways - 1) for ways in splits)
        messages = warps * (warpgroups.along_k - 1) + across_blocks
        return messages * 4 * self._sums(config, variant) // warps


def _sets_along_n(config: Config, variant: Variant) -> int:
    """Along M, a gate's two sets of weights share the tile."""
    return 1 if config.transposed else variant.chain.weight_sets


def _launch_choices(tile: Config) -> Iterator[Config]:
    rows, columns, _ = tile.tile
    small = rows * columns <= 128 * 80
    clusters = [(1, 1), (2, 1), (1, 2), (4, 1), (1, 4)]
    splits = (1, 2, 3, 4, 6, 8) if small else (1, 2, 4)
    for cluster, split_k, share_sm in itertools.product(clusters, splits, {False, small}):
        if split_k == 1 or cluster == (1, 1):
            yield replace(tile, cluster=cluster, split_k=split_k, share_sm=share_sm)
