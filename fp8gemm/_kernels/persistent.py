"""Our own Hopper kernel: csrc/cutlass/sm90/native."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from .._problem.config import Config
from .._problem.problem import BLOCK, Variant, ceil_div
from .base import Family, oriented_block_rows, unused_field

_SLAB_ROWS = 64
_MAX_CLUSTER = 8
_MATH_REGISTERS = {1: 248, 2: 232, 3: 160}  # Per thread, by the number of math warpgroups.
_ADDRESS_REGISTERS = 28
_STAGING_KIB, _CONTROL_KIB = 2, 12  # For each math warp; and the most that small buffers need.
_STOCK_MMA_WIDTHS = (8, 16, 32, 64, 96, 128, 192, 256)

# Tile widths worth timing, by (schedule, transposed, tile height).
_WIDTHS = {
    ("cooperative", True, 64): (8, 16, 32, 48, 64, 96, 128),
    ("cooperative", True, 128): (16, 32, 64, 80, 96),
    ("cooperative", True, 192): (128,),
    ("cooperative", False, 64): (32, 48, 64, 80, 96, 112),
    ("cooperative", False, 128): (48, 64, 80, 96, 112, 128, 136, 144, 160, 176, 192, 256),
    ("cooperative", False, 192): (80, 96, 112, 128),
    ("cooperative", False, 256): (80, 96, 112, 128),
    ("pingpong", False, 64): (64, 96, 128),
    ("pingpong", False, 128): (128, 144, 160, 176, 192),
}
_GROUPED_WIDTHS = {
    ("cooperative", True, 64): (16,),
    ("cooperative", True, 128): (16, 48),
    ("pingpong", False, 64): (128, 256),
    ("pingpong", False, 128): (128,),
    ("cooperative", False, 128): (128, 192),
    ("cooperative", False, 192): (128,),
    ("cooperative", False, 256): (128,),
}


class Sm90Native(Family):
    name = "native"
    header = "gemm/persistent/gemm.cuh"
    host_class = "fp8gemm::sm90::native::NativeGemm"
    compile_memory_gib = 0.8
    stores_anywhere = True
    has_groups = True
    shared_kib = 227
    depths: tuple[int, ...] = (BLOCK,)

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        rows, columns, depth = config.tile
        cluster_m, cluster_n = config.cluster
        if rows not in (64, 128, 192, 256):
            return "tile M must be 64, 128, 192 or 256"
        if columns % 8 or columns > 256:
            return "tile N must be a multiple of 8 up to 256"
        if depth not in self.depths:
            return f"tile K must be {BLOCK}"
        if cluster_m * cluster_n * config.split_k > _MAX_CLUSTER:
            return f"cluster M x cluster N x split_k must be at most {_MAX_CLUSTER}"
        if rows % (8 * cluster_n) or columns % (8 * cluster_m):
            return "multicast needs tile M divisible by 8 x cluster N, and N by 8 x cluster M"
        if config.split_k > 1 and config.schedule == "pingpong":
            return "split_k needs the cooperative schedule"
        if config.split_k > 1 and variant.grouping == "k":
            return "groups along K cannot be split"
        if config.stages == 1:
            return "a pipeline needs at least 2 stages"
        warpgroups = 2 if config.schedule == "pingpong" else team_warpgroups(config)
        sums = rows * columns // (128 * team_warpgroups(config))
        needed = sums + self.working_registers(config, variant) + _ADDRESS_REGISTERS
        available = _MATH_REGISTERS[warpgroups]
        if needed > available:
            return f"the tile needs about {needed} registers per thread, and {available} exist"
        room = 1024 * (self.shared_kib - 4 * warpgroups * _STAGING_KIB - _CONTROL_KIB)
        if 2 * self.stage_bytes(config, variant) + partial_sum_bytes(config) > room:
            return "two stages and the split's partial sums do not fit in shared memory"
        return unused_field(config, "stream_k")

    def stage_bytes(self, config: Config, variant: Variant) -> int:
        return (config.tile[0] + config.tile[1]) * BLOCK

    def working_registers(self, config: Config, variant: Variant) -> int:
        """What a thread's mainloop holds besides its sums: a scratch fragment, and scales."""
        columns, block = config.tile[1], oriented_block_rows(config, variant)[1]
        scales = columns // (4 if block == 1 else math.gcd(columns, block))
        return scales + (0 if variant.fast_accum else columns // 2)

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


def _launch_choices(tile: Config) -> Iterator[Config]:
    rows, columns, _ = tile.tile
    small = rows * columns <= 128 * 80
    clusters = [(1, 1), (2, 1), (1, 2)]
    splits = (1, 2, 3, 4, 6, 8) if small else (1, 2, 4)
    for cluster, split_k, share_sm in itertools.product(clusters, splits, {False, small}):
        if split_k == 1 or cluster == (1, 1):
            yield replace(tile, cluster=cluster, split_k=split_k, share_sm=share_sm)


def team_warpgroups(config: Config) -> int:
    """How many warpgroups share the rows of one tile."""
    rows = config.tile[0]
    return 1 if config.schedule == "pingpong" else 2 if rows > 192 else rows // _SLAB_ROWS


def partial_sum_bytes(config: Config) -> int:
    """A short K is split fewer ways than asked, and that can take more memory."""
    warps = 4 * team_warpgroups(config)
    per_warp = 4 * config.tile[0] * config.tile[1] // warps
    splits = range(1, config.split_k + 1)
    within_block = warps if config.tile[0] == _SLAB_ROWS and config.tile[2] != BLOCK else 0
    return (within_block + max(ceil_div(warps, ways) * (ways - 1) for ways in splits)) * per_warp
