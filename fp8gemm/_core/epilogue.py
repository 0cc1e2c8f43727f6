"""Epilogues: chains of the operations in csrc/cutlass/epilogue/operations.cuh.

Each operation says what it needs of a kernel, so that what is legal follows from the chain.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from .._formats.elements import OUTPUT_BYTES
from .._formats.granularities import BLOCK
from .config import Config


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
ACTIVATE = Operation("Activate", "for_each")
QUANTIZE = Operation("Quantize", "by_segment", channels=BLOCK)

# What every family provides.
BASIC_SITE = frozenset({"with_token_scale", "with_channel", "with_addend", "for_each"})
GATING_SITE = BASIC_SITE | {"with_up", "by_segment"}


class Epilogue(NamedTuple):
    operations: tuple[Operation, ...]

    @functools.cache  # noqa: B019
    def completed(self, scales_tokens: bool, out_dtype: str) -> Epilogue:
        """With what the types ask for. `scales_tokens` is false where the mainloop, or a common
        factor, has done that."""
        scales_result = OUTPUT_BYTES[out_dtype] == 1 and not self.quantizes
        chain = [*[SCALE_BY_TOKEN] * scales_tokens, *self.operations]
        return Epilogue((*chain, *[SCALE_RESULT] * scales_result))

    @property
    def quantizes(self) -> bool:
        """Then its results are e4m3 with 1x128 scales."""
        return QUANTIZE in self.operations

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


# By their words in tables. A gated product has twice N rows of weights, multiplies the activation
# of the first half's results by the second's, and quantises that. An activated one has no gate.
EPILOGUES = {
    "plain": Epilogue((SCALE_AND_BIAS_BY_CHANNEL, ADD_MATRIX)),
    "gated": Epilogue((SCALE_AND_BIAS_BY_CHANNEL, APPLY_GATE, QUANTIZE)),
    "activated": Epilogue((SCALE_AND_BIAS_BY_CHANNEL, ACTIVATE, QUANTIZE)),
}
# With microscaled weights the next product takes wide tokens, so the gate's results stay wide.
WIDE_GATE = Epilogue((SCALE_AND_BIAS_BY_CHANNEL, APPLY_GATE))
