"""The activations of MLPs. csrc/cutlass/epilogue/activation.cuh has the same table."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import gelu, relu, silu


class Activation(NamedTuple):
    cpp_name: str
    of_gate: Callable[[Tensor], Tensor]
    of_up: Callable[[Tensor], Tensor] | None = None  # With one, it exists only as a gate.


def _quick_gelu(x: Tensor) -> Tensor:
    return x * (1.702 * x).sigmoid()


BY_ACTIVATION = {
    "silu": Activation("kSilu", silu),
    "gelu": Activation("kGelu", gelu),
    "gelu_tanh": Activation("kGeluTanh", lambda x: gelu(x, approximate="tanh")),
    "swiglu_oai": Activation(  # gpt-oss's.
        "kSwigluOai", lambda x: _quick_gelu(x.clamp(max=7.0)), lambda up: up.clamp(-7.0, 7.0) + 1
    ),
    "quick_gelu": Activation("kQuickGelu", _quick_gelu),
    "relu": Activation("kRelu", relu),
    "relu2": Activation("kRelu2", lambda x: relu(x) ** 2),
}
ACTIVATIONS = tuple(BY_ACTIVATION)
UNGATED = tuple(name for name, each in BY_ACTIVATION.items() if each.of_up is None)


def activated(values: Tensor, activation: str, is_gated: bool) -> Tensor:
    """With a gate, rows hold the gate's values and then the up projection's."""
    _, of_gate, of_up = BY_ACTIVATION[activation]
    if not is_gated:
        return of_gate(values)
    gate, up = values.chunk(2, dim=-1)
    return of_gate(gate) * (up if of_up is None else of_up(up))


def gated(both: Tensor, activation: str) -> Tensor:
    return activated(both, activation, is_gated=True)
