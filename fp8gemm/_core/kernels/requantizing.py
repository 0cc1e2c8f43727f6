"""The dequantizing mainloop on FP8 tensor cores, for MXFP4 weights and rounded tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..config import Config
from ..epilogue import Epilogue
from ..problem import Variant
from .dequantizing import Dequantizing
from .warpgroups import Warpgroups

# Tile widths worth timing, by height and depth.
_WIDTHS = {
    (64, 256): (8, 16, 32, 64, 128),
    (128, 256): (8, 16, 32, 48, 64, 96, 128),
    (128, 128): (32, 64, 96, 128, 160, 192, 224, 256),
}


class Requantizing(Dequantizing):
    name = "requantizing"
    header = "gemm/persistent/requantizing/gemm.cuh"
    has_fast_accumulation = True
    token_bytes = 1

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        if not variant.rounds_tokens:
            return 'the requantizing family takes MXFP4 weights with activations="fp8"'
        return super().why_illegal(config, variant)

    def policy(self, variant: Variant) -> str:
        return "Requantized"

    def epilogue(self, variant: Variant) -> Epilogue:
        return variant.chain.completed(True, variant.out_dtype)

    def warpgroups(self, config: Config, variant: Variant) -> Warpgroups:
        return super().warpgroups(config, variant)._replace(loaders=1)

    def is_batch_invariant(self, config: Config) -> bool:
        return False

    def operand_registers(self, config: Config, variant: Variant) -> int:
        """Also the tables that decode the weights."""
        return super().operand_registers(config, variant) + 8

    def search_space(self, variant: Variant) -> Iterator[Config]:
        for (rows, depth), widths in _WIDTHS.items():
            for columns in widths:
                tile = Config((rows, columns, depth), self.name, transposed=True)
                yield from (replace(tile, split_k=splits) for splits in (1, 2, 3, 4, 6))
                yield from (replace(tile, cluster=(2, 1), split_k=splits) for splits in (1, 2))
                yield replace(tile, cluster=(1, 2))
                yield from [replace(tile, share_sm=True)] * (columns <= 32)
