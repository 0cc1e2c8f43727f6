"""CUTLASS's Hopper collectives with an EVT epilogue: csrc/cutlass/gemm/collective."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..._formats.granularities import BLOCK
from ..config import Config
from ..problem import Variant
from .base import BuiltCollective

_ACCUMULATOR_REGISTERS = 192
_SHARED_BYTES = 192 * 1024


class Sm90Collective(BuiltCollective):
    header = "gemm/collective/sm90.cuh"
    template = "sm90::CollectiveGemm"

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        rows, columns, depth = config.tile
        cooperative = config.schedule == "cooperative"
        if rows not in ((128, 256) if cooperative else (64, 128)):
            return "tile M must be 128 or 256 for cooperative, and 64 or 128 for pingpong"
        if columns not in (16, 32, 64, 128, 256):
            return "tile N must be a power of two from 16 to 256"
        if depth not in ((BLOCK,) if variant.block_scaled else (BLOCK, 2 * BLOCK)):
            return "tile K must be 128, or 256 without block scales"
        if not set(config.cluster) <= {1, 2}:
            return "cluster M and N must be 1 or 2"
        if variant.grouping != "none" and (config.stream_k or not cooperative):
            return "groups need the cooperative schedule, without stream_k"
        if config.stream_k and not cooperative:
            return "stream_k needs the cooperative schedule"
        sums = rows * columns // (256 if cooperative else 128)
        if sums * (1 if variant.fast_accum else 2) > _ACCUMULATOR_REGISTERS:
            return "the tile's accumulators do not fit in registers"
        if 2 * (rows + columns) * depth > _SHARED_BYTES:
            return "two stages do not fit in shared memory"
        return super().why_illegal(config, variant)

    def search_space(self, variant: Variant) -> Iterator[Config]:
        square = Config((128, 128, 128), self.name)
        if variant.fast_accum:
            yield replace(square, schedule="pingpong", cluster=(2, 1))
        else:
            yield replace(square, cluster=(1, 2))
        yield replace(square, stream_k=True)
        yield Config((64, 128, 128), self.name, schedule="pingpong")
        if variant.block_scaled:
            yield Config((128, 16, 128), self.name, transposed=True)
        else:
            yield Config((64, 16, 256), self.name, schedule="pingpong", transposed=True)
