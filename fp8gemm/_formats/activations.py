"""The gates of gated MLPs. csrc/cutlass/epilogue/activation.cuh has the same table."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import gelu, silu


class Activation(NamedTuple):
    cpp_name: str
    function: Callable[[Tensor, Tensor], Tensor]  # Of the gate's values and the up projection's.


def _clamped(gate: Tensor, up: Tensor) -> Tensor:
    """gpt-oss's."""
    gate = gate.clamp(max=7.0)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-7.0, 7.0) + 1)


GATES = {
    "silu": Activation("kSilu", lambda gate, up: silu(gate) * up),
    "gelu": Activation("kGelu", lambda gate, up: gelu(gate) * up),
    "gelu_tanh": Activation("kGeluTanh", lambda gate, up: gelu(gate, approximate="tanh") * up),
    "swiglu_oai": Activation("kSwigluOai", _clamped),
}
ACTIVATIONS = tuple(GATES)


def gated(both: Tensor, activation: str) -> Tensor:
    """For rows that hold the gate's values and then the up projection's."""
    return GATES[activation].function(*both.chunk(2, dim=-1))
