"""Epilogues: chains of the operations in csrc/cutlass/epilogue/operations.cuh.

Each operation says what it needs of a kernel, so that what is legal follows from the chain.
"""

from __future__ import annotations

from typing import NamedTuple

from .config import Config
from .problem import BLOCK, OUTPUT_BYTES, Variant


class Operation(NamedTuple):
    cpp_name: str
    site_method: str  # What a family's kernel has to provide.
    weight_sets: int = 1  # Each takes a tile's worth of registers, and its part of every stage.
    channels: int = 0  # If not 0, a warp must hold just so many neighbouring ones of each token.


SCALE_BY_TOKEN = Operation("ScaleByToken", "with_token_scale")
SCALE_AND_BIAS_BY_CHANNEL = Operation("ScaleAndBiasByChannel", "with_channel")
ADD_MATRIX = Operation("AddMatrix", "with_addend")
SCALE_RESULT = Operation("ScaleResult", "for_each")
APPLY_GATE = Operation("ApplyGate", "with_up", weight_sets=2)
QUANTIZE = Operation("Quantize", "by_segment", channels=BLOCK)

# What every family provides.
BASIC_SITE = frozenset({"with_token_scale", "with_channel", "with_addend", "for_each"})
GATING_SITE = BASIC_SITE | {"with_up", "by_segment"}


class Epilogue(NamedTuple):
    operations: tuple[Operation, ...]

    @classmethod
    def of(cls, variant: Variant, scales_tokens: bool) -> Epilogue:
        """`scales_tokens` is false where the mainloop, or a common factor, has done that."""
        chain = [*[SCALE_BY_TOKEN] * scales_tokens, SCALE_AND_BIAS_BY_CHANNEL]
        if variant.gated:
            return cls((*chain, APPLY_GATE, QUANTIZE))
        return cls((*chain, ADD_MATRIX, *[SCALE_RESULT] * (OUTPUT_BYTES[variant.out_dtype] == 1)))

    @property
    def weight_sets(self) -> int:
        return max(operation.weight_sets for operation in self.operations)

    @property
    def cpp_type(self) -> str:
        names = ", ".join(f"fp8gemm::epilogue::{each.cpp_name}" for each in self.operations)
        return f"fp8gemm::epilogue::Chain<{names}>"

    def why_illegal(self, config: Config, site: frozenset[str]) -> str | None:
        for name, method, _, channels in self.operations:
            if method not in site:
                return f"the {config.family} family cannot run the epilogue's {name}"
            if channels and (config.transposed or config.tile[1] != channels):
                return f"the epilogue's {name} needs a tile N of {channels}, not transposed"
        return None
