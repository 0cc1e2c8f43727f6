"""Chooses the order of tiles where a configuration leaves it open."""

from __future__ import annotations

import math
from dataclasses import replace

from ..._support.layout import ceil_div
from ..config import Config
from ..problem import Problem

# What stays in L2 while the other operand streams through it.
_RESIDENT_BYTES = 12 * 2**20


def with_tile_order(config: Config, problem: Problem, sm_count: int) -> Config:
    """Holds a band of the smaller operand in L2, and walks along the larger one."""
    rows = dict(zip("mn", (problem.m, problem.n)[:: -1 if config.transposed else 1], strict=True))
    cluster_rows = {axis: config.tile[i] * config.cluster[i] for i, axis in enumerate("mn")}
    along = config.raster if config.raster != "auto" else "n" if rows["m"] <= rows["n"] else "m"
    ragged = problem.variant.has_ragged_tiles
    if ragged:  # Bands lie across the grouped axis, whose true lengths only the device knows.
        along = "n" if (problem.variant.grouping == "n") == config.transposed else "m"
    across = "m" if along == "n" else "n"

    # When K is too long for any band to stay, a square wave touches the least memory.
    square = math.sqrt(sm_count * config.tile[0] * config.tile[1] / config.split_k)
    band_rows = max(_RESIDENT_BYTES / problem.k, square)
    bands = max(round(rows[across] / band_rows), 1)
    clusters = ceil_div(rows[across], cluster_rows[across])
    if config.family == "collective":  # CUTLASS pads the grid to whole bands of 1, 2, 4 or 8.
        width = math.gcd(clusters, 8) if bands > 1 else 1
    elif ragged:
        width = ceil_div(int(band_rows), cluster_rows[across])
    else:
        width = ceil_div(clusters, bands)
    return replace(config, raster=along, swizzle=config.swizzle or min(width, 1024))
