"""The dequantizing mainloop on FP8 tensor cores, for MXFP4 weights and rounded tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from .._problem.config import Config
from .._problem.problem import BLOCK, Variant
from .dequantizing import Dequantizing
from .epilogue import Epilogue
from .warpgroups import Warpgroups

_WIDTHS = (32, 64, 96, 128, 160, 192, 256)


class Requantizing(Dequantizing):
    name = "requantizing"
    header = "gemm/persistent/requantizing/gemm.cuh"
    has_fast_accumulation = True
    token_bytes = 1

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        if not variant.rounds_tokens:
            return 'the requantizing family takes MXFP4 weights with activations="fp8"'
        if config.tile[::2] != (128, BLOCK) or config.tile[1] < _WIDTHS[0]:
            return f"tile M and K must be 128, and N at least {_WIDTHS[0]}"
        return super().why_illegal(config, variant)

    def policy(self, variant: Variant) -> str:
        return "Requantized"

    def epilogue(self, variant: Variant) -> Epilogue:
        return Epilogue.of(variant, scales_tokens=True)

    def warpgroups(self, config: Config, variant: Variant) -> Warpgroups:
        return Warpgroups(along_m=2)

    def is_batch_invariant(self, config: Config) -> bool:
        return False

    def operand_registers(self, config: Config, variant: Variant) -> int:
        """Also the tables that decode the weights."""
        return super().operand_registers(config, variant) + 10

    def search_space(self, variant: Variant) -> Iterator[Config]:
        for columns in _WIDTHS:
            tile = Config((128, columns, BLOCK), self.name, transposed=True)
            yield from (replace(tile, split_k=splits) for splits in (1, 2, 3, 4))
            yield from (replace(tile, cluster=(2, 1), split_k=splits) for splits in (1, 2))
