"""What configurations have to do for a problem: waves, K blocks and bytes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from ..._formats.elements import OPERAND_BITS, OUTPUT_BYTES
from ..._formats.granularities import BLOCK
from ..config import Config
from ..problem import Problem

Array = Any  # A NumPy array, or a torch tensor while a model is being fitted.

_COLUMNS = (
    "tile_m",
    "tile_n",
    "tile_k",
    "cluster_m",
    "cluster_n",
    "split_k",
    "transposed",
    "pingpong",
    "share_sm",
    "stream_k",
    "gemv",
    "requantizing",
)
_SHARED_BYTES = 190 * 1024  # For stages.
_MAX_STAGES = 16
_GEMV_WARPS = 8
# A cluster lies within one GPC, and GPCs differ in size, so clusters of three or more strand SMs.
# On a 132-SM GPU, one can count on the equivalent of seven and a half GPCs of this size.
_GPC_SMS = 16
_GPCS_PER_SM = 7.5 / 132


@functools.lru_cache(maxsize=64)
def columns_of(configs: tuple[Config, ...]) -> Array:
    rows = [
        (
            *c.tile,
            *c.cluster,
            c.split_k,
            c.transposed,
            c.schedule == "pingpong",
            c.share_sm,
            c.stream_k,
            c.family == "gemv",
            c.family == "requantizing",
        )
        for c in configs
    ]
    return np.array(rows, dtype=np.float64).T


def quantities(columns: Array, problem: Problem, sm_count: int) -> dict[str, Array]:
    """An array per quantity, with an element for each configuration in `columns`."""
    tile_m, tile_n, tile_k, cluster_m, cluster_n, split = columns[:6]
    transposed, pingpong, share_sm, stream_k, gemv, requantizing = columns[6:]
    variant = problem.variant
    if variant.chain.weight_sets == 2:  # It has the work of a plain product that is twice as wide.
        tile_n = np.where(transposed, tile_n, 2 * tile_n)
    m = np.where(transposed, problem.weight_rows, problem.m)
    n = np.where(transposed, problem.m, problem.weight_rows)
    clusters_m, clusters_n = np.ceil(m / (tile_m * cluster_m)), np.ceil(n / (tile_n * cluster_n))
    if variant.has_ragged_tiles:  # Groups vary, and half a tile each is wasted.
        ragged_m = transposed == (variant.grouping == "n")
        clusters_m = np.where(ragged_m, _uneven(m / (tile_m * cluster_m)), clusters_m)
        clusters_n = np.where(ragged_m, clusters_n, _uneven(n / (tile_n * cluster_n)))
    clusters = clusters_m * clusters_n * problem.groups

    k_blocks = np.ceil(problem.k / BLOCK)
    # The gemv family's warps take a K block each at the same time, which counts as one.
    at_once = np.where(gemv, _GEMV_WARPS, 1)
    steps = np.ceil(problem.k / (tile_k * at_once))
    split = np.minimum(split, steps)
    size = cluster_m * cluster_n * split
    in_gpcs = _GPC_SMS // size * _GPCS_PER_SM * sm_count
    slots = np.floor(np.where(size > 2, in_gpcs + 1e-6, sm_count / size)).clip(1)
    waves = np.where(stream_k, np.maximum(clusters / slots, 0.25), np.ceil(clusters / slots))
    blocks_per_tile = np.ceil(steps / split) * (tile_k / BLOCK)
    all_blocks = clusters * cluster_m * cluster_n * k_blocks

    rows_m, rows_n = np.minimum(tile_m, m), np.minimum(tile_n, n)
    # The bytes of one row in a stage. With microscales, those along N become bf16 or e4m3.
    row_m = (
        BLOCK
        / 8
        * np.where(transposed, OPERAND_BITS[variant.b_dtype], OPERAND_BITS[variant.a_dtype])
    )
    row_n = BLOCK * (2 - requantizing if variant.microscaled else 1)
    loaded_bytes = at_once * (rows_m * row_m + rows_n * row_n)
    shared_bytes = at_once * (tile_m * row_m + tile_m / 64 * tile_n * row_n) + loaded_bytes
    room = np.where(share_sm, _SHARED_BYTES / 2, _SHARED_BYTES)
    busy_sms = np.minimum(clusters / waves * size, sm_count)
    stage_bytes = tile_m * row_m + tile_n * row_n
    weight_readers = np.where(transposed, clusters_n, clusters_m)
    column_block = np.where(transposed, *variant.block_rows)
    prepares = (
        1.0
        * variant.microscaled
        * ((variant.a_dtype != "bf16") | (tile_n > 64) | (requantizing > 0))
    )
    return {
        "m": np.full_like(waves, problem.m),
        "n": np.full_like(waves, problem.n),
        "k": np.full_like(waves, problem.k),
        "promotes": np.full_like(waves, not variant.fast_accum and not variant.microscaled),
        "has_block_scales": np.full_like(waves, variant.block_scaled),
        **dict(zip(_COLUMNS, columns, strict=True)),
        "waves": waves,
        "blocks": waves * blocks_per_tile,
        "exposed_tiles": np.where(pingpong, 0, np.maximum(waves - 1, 0)),
        "restarts": gemv * (waves - 1),  # It drains its stages after every tile.
        "hidden_tiles": np.where(pingpong, np.maximum(waves - 1, 0) / 2, 0),
        "area": at_once * tile_m * tile_n,
        "loaded_bytes": loaded_bytes,
        "shared_bytes": shared_bytes,
        "stages": np.floor(room / stage_bytes).clip(2, _MAX_STAGES),
        "column_scales": np.where(column_block == 1, tile_m / 64 * tile_n, 0),
        "decoded_rows": variant.microscaled * at_once * tile_m,
        "prepares": prepares,
        "prepared_values": prepares * n * problem.k,
        "tile_bytes": rows_m * rows_n * OUTPUT_BYTES[variant.out_dtype],
        "is_split": (split > 1) + stream_k,
        "split_bytes": 4 * tile_m * tile_n * ((split - 1) / split + stream_k),
        "is_clustered": 1.0 * (size > 1),
        "senders": split - 1,
        # The next kernel starts early on idle SMs, and beside blocks that leave it room.
        "crowding": (1 - np.maximum(share_sm, gemv))
        * (waves * blocks_per_tile * stage_bytes > _SHARED_BYTES / 2)
        * (2 - sm_count / busy_sms).clip(0),
        "busy_sms": busy_sms,
        "readers": np.minimum(np.maximum(clusters_m, clusters_n), slots),
        "reread_bytes": (weight_readers > 1) * float(problem.groups * problem.n * problem.k),
        "l2_bytes": all_blocks * (rows_m * row_m / cluster_n + rows_n * row_n / cluster_m),
        "memory_bytes": np.full_like(waves, problem.bytes_moved),
        # The power limit grows with the GPU, so energy counts per SM of a 132-SM one.
        "energy_blocks": all_blocks / at_once * 132 / sm_count,
        # The rest are for the correction alone. Most tiles have more room than `stages` counts.
        "whole_stages": np.floor(1.1 * room / stage_bytes).clip(2, _MAX_STAGES),
        "stored_columns": np.where(transposed, 16, np.gcd(tile_n.astype(int), 64)),
        "scale_pieces": (column_block == BLOCK) * tile_n / np.gcd(tile_n.astype(int), BLOCK),
        "three_warpgroups": 1.0 * (tile_m == 192),
        "weight_readers": weight_readers,
        "weight_sharers": np.where(transposed, cluster_n, cluster_m),
        "token_sharers": np.where(transposed, cluster_m, cluster_n),
        "idle_share": 16 * (1 - clusters * size / (waves * sm_count)).clip(0),
        "padding_m": 16 * (clusters_m * tile_m * cluster_m / m - 1),
        "padding_n": 16 * (clusters_n * tile_n * cluster_n / n - 1),
    }


def _uneven(tiles: Array) -> Array:
    return np.maximum(tiles + 0.5, 1 + tiles / 2)


NAMES = tuple(quantities(columns_of((Config((64, 64, BLOCK)),)), Problem(1, 1, 1), 1))
