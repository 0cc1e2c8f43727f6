"""The native kernel with the mainloop that decodes microscaled weights to bf16."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from .._config import Config
from .._problem import BLOCK, OPERAND_BITS, Variant
from .base import unused_field
from .sm90_native import Sm90Native

_WIDTHS = {128: (8, 16, 32, 64, 128, 192), 256: (16, 32, 64, 96, 128)}  # By tile height.


class Decoding(Sm90Native):
    name = "decoding"
    has_fast_accumulation = False
    has_groups = False
    has_float_scales = False
    has_microscales = True
    reads_ragged_atoms = True

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        if not config.transposed or config.schedule != "cooperative":
            return "weights are decoded along tile M, so it must be transposed and cooperative"
        if config.tile[0] not in _WIDTHS:
            return "tile M must be 128 or 256"
        return super().why_illegal(config, variant)

    def stage_bytes(self, config: Config, variant: Variant) -> int:
        weights = config.tile[0] * (OPERAND_BITS[variant.b_dtype] * BLOCK // 8 + 8)
        return weights + 2 * config.tile[1] * BLOCK

    def working_registers(self, config: Config, variant: Variant) -> int:
        return 32 + 2 * OPERAND_BITS[variant.b_dtype]

    def search_space(self, variant: Variant) -> Iterator[Config]:
        for rows, widths in _WIDTHS.items():
            for columns in widths:
                tile = Config((rows, columns, BLOCK), self.name, transposed=True)
                for share_sm in {False, rows == 128 and columns <= 32}:
                    yield from (replace(tile, split_k=s, share_sm=share_sm) for s in range(1, 9))
                    for cluster in ((2, 1), (1, 2)):
                        yield replace(tile, cluster=cluster, share_sm=share_sm)


class Sm120Decoding(Decoding):
    shared_kib = 99

    def why_illegal(self, config: Config, variant: Variant) -> str | None:
        return super().why_illegal(config, variant) or unused_field(config, "cluster")
