"""The persistent kernel with the mainloop that turns microscaled weights into bf16."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..._formats.elements import OPERAND_BITS
from ..._formats.granularities import BLOCK
from ..config import Config
from ..problem import Variant
from .base import unused_field
from .persistent import Persistent
from .warpgroups import SLAB_ROWS, Warpgroups

_SCALE_BYTES = 8  # For each step along K, at most.

# Tile widths worth timing, by height and depth.
_WIDTHS = {
    (64, 256): (8, 16, 32, 64),
    (128, 256): (8, 16, 32, 48, 64),
    (128, 128): (32, 48, 64, 96, 128, 160, 176, 192),
}


class Dequantizing(Persistent):
    name = "dequantizing"
    header = "gemm/persistent/dequantizing/gemm.cuh"
    has_fast_accumulation = False
    depths = (BLOCK, 2 * BLOCK)
    has_float_scales = False
    has_microscales = True
    reads_ragged_atoms = True
    token_bytes = 2  # Of a value in a stage.

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        if variant.a_dtype == "bf16" and not config.transposed:
            return "bf16 has to lie along tile N, so the tile must be transposed"
        if variant.recipe == "mxfp6" and not config.transposed:
            return "FP6 has to lie along tile M, so the tile must be transposed"
        if variant.grouping != "none" and not config.transposed:
            return "groups have to lie along tile N, so the tile must be transposed"
        if variant.epilogue == "gated" and config.tile[0] != 2 * SLAB_ROWS:
            return "a gate needs a tile M of 128, half for each set of weights"
        if (config.tile[0], config.tile[2]) not in _WIDTHS:
            return "tile M must be 128 with a K of 128 or 256, or 64 with a K of 256"
        if config.tile[::2] == (128, 256) and config.tile[1] < 32 and variant.a_dtype != "bf16":
            return "a tile of 128 by under 32 by 256 has the registers for its MMAs only with bf16"
        return unused_field(config, "schedule") or super().why_illegal(config, variant)

    def policy(self, variant: Variant) -> str:
        return "Microscaled"

    def warpgroups(self, config: Config, variant: Variant) -> Warpgroups:
        """Decoding is too slow for one warpgroup, so two that share a single slab take a K block
        of every stage each. A few bf16 tokens are reordered in place, by further loaders."""
        rows, columns, depth = config.tile
        return Warpgroups(
            along_m=rows // SLAB_ROWS,
            along_k=depth // BLOCK if rows == SLAB_ROWS else 1,
            loaders=2 if variant.a_dtype == "bf16" and columns <= 64 else 1,
        )

    def gathers(self, config: Config, variant: Variant) -> bool:
        """The kernel that prepares the tokens does."""
        prepared = self.warpgroups(config, variant).loaders == 1
        return prepared and variant.a_dtype == "bf16" and variant.grouping == "m"

    def stage_bytes(self, config: Config, variant: Variant) -> int:
        rows, columns, depth = config.tile
        weights = rows * _packed_bits(config.transposed, variant) // 8
        return (
            weights + self.token_bytes * columns + variant.chain.weight_sets * _SCALE_BYTES
        ) * depth

    def is_batch_invariant(self, config: Config) -> bool:
        whole_k = config.split_k == 1 and config.tile[0] != 64
        return whole_k and config.transposed

    def operand_registers(self, config: Config, variant: Variant) -> int:
        """The weights, decoded and still packed. With eight bits, groups need more."""
        bits = _packed_bits(config.transposed, variant)
        return 32 + 2 * bits + 8 * (bits == 8 and variant.grouping != "none")

    def search_space(self, variant: Variant) -> Iterator[Config]:
        for (rows, depth), widths in _WIDTHS.items():
            for columns in widths:
                tile = Config((rows, columns, depth), self.name, transposed=True)
                for share_sm in {False, columns <= 32}:
                    yield from (
                        replace(tile, split_k=s, share_sm=share_sm) for s in (1, 2, 3, 4, 6, 8)
                    )
                    for cluster in ((2, 1), (1, 2)):
                        yield replace(tile, cluster=cluster, share_sm=share_sm)
        for cluster in ((1, 1), (2, 1)):  # For inputs that are larger than the weights.
            yield Config((128, 192, BLOCK), self.name, cluster)


def _packed_bits(transposed: bool, variant: Variant) -> int:
    """Of a value in the operand that is decoded in registers."""
    return OPERAND_BITS[variant.b_dtype if transposed else variant.a_dtype]


class BlackwellDequantizing(Dequantizing):
    def can_spare_registers(self, config: Config, variant: Variant) -> bool:
        """They have to, or the loaders spill."""
        return True


class Sm120Dequantizing(BlackwellDequantizing):
    shared_kib = 99

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        return super().why_illegal(config, variant) or unused_field(config, "cluster")
