"""The activations of MLPs. csrc/cutlass/epilogue/activation.cuh has the same table.

An activation is a word, which for some has numbers after it, as in "clamped(7, 1.702, 1)".
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import gelu, relu, silu

from .._support.words import parse_word


class Function(NamedTuple):
    """Both of its parts take the numbers after their tensor."""

    cpp_name: str
    of_gate: Callable[..., Any]
    of_up: Callable[..., Any] | None = None  # With one, it exists only as a gate.
    numbers: tuple[str, ...] = ()  # The first is a limit, and has to be given.
    defaults: tuple[float, ...] = ()  # Of the others.


def _swish(x: Tensor, rate: float) -> Tensor:
    return x * (rate * x).sigmoid()


def _softly_within(x: Tensor, limit: float) -> Tensor:
    return x if limit == math.inf else limit * (x / limit).tanh()


FUNCTIONS = {
    "silu": Function("kSilu", silu),
    "gelu": Function("kGelu", gelu),
    "gelu_tanh": Function("kGeluTanh", lambda x: gelu(x, approximate="tanh")),
    "clamped": Function(
        "kClamped",
        lambda gate, limit, rate, _: _swish(gate.clamp(max=limit), rate),
        lambda up, limit, _, offset: up.clamp(-limit, limit) + offset,
        ("limit", "rate", "offset"),
        (1.0, 0.0),
    ),
    "quick_gelu": Function("kQuickGelu", lambda x: _swish(x, 1.702)),
    "relu": Function("kRelu", relu),
    "relu2": Function("kRelu2", lambda x: relu(x) ** 2),
    "situ": Function(
        "kSitu",
        lambda gate, limit, _: _softly_within(gate, limit) * gate.sigmoid(),
        lambda up, _, up_limit: _softly_within(up, up_limit),
        ("limit", "up_limit"),
        (math.inf,),
    ),
    "capped_silu": Function(
        "kCappedSilu",
        lambda gate, limit: silu(gate).clamp(max=limit),
        lambda up, limit: up.clamp(-limit, limit),
        ("limit",),
    ),
}
UNGATED = tuple(name for name, each in FUNCTIONS.items() if each.of_up is None)
_GPT_OSS = "swiglu_oai", ("clamped", (7.0, 1.702, 1.0))


def parts_of(activation: str, is_gated: bool = True) -> tuple[str, tuple[float, ...]]:
    """Its function's name, and all its numbers. It raises if there is no such activation."""
    word, _, rest = (
        activation.partition("(") if isinstance(activation, str) else (activation, "", "")
    )
    name = parse_word("activation", word, (*FUNCTIONS, _GPT_OSS[0]) if is_gated else UNGATED)
    if name == _GPT_OSS[0] and not rest:
        return _GPT_OSS[1]
    names, defaults = FUNCTIONS[name][3:] if name in FUNCTIONS else ((), ())
    if not names and not rest:
        return name, ()
    try:
        given = tuple(float(text) for text in rest.strip().removesuffix(")").split(","))
    except ValueError:
        given = ()
    numbers = (*given, *defaults[len(given) - 1 :])
    if not 0 < len(given) <= len(names) or not all(map(_fits, names, numbers)):
        form = f"{name}({', '.join(names)}), with limits above 0" if names else f"{name} alone"
        raise ValueError(f"activation is {activation!r}; use {form}")
    return name, numbers


def spelt(name: str, numbers: tuple[float, ...]) -> str:
    if (name, numbers) == _GPT_OSS[1]:
        return _GPT_OSS[0]
    return f"{name}({', '.join([repr(number) for number in numbers])})" if numbers else name


def check_activation(activation: str, is_gated: bool = True) -> str:
    return spelt(*parts_of(activation, is_gated))


def activated(values: Tensor, activation: str, is_gated: bool) -> Tensor:
    """With a gate, rows hold the gate's values and then the up projection's."""
    parts = values.chunk(2, dim=-1) if is_gated else (values,)
    result: Tensor = applied(*parts_of(activation), *parts)
    return result


def applied(name: str, numbers: tuple[float, ...], gate: Any, up: Any = None) -> Any:
    function = FUNCTIONS[name]
    result = function.of_gate(gate, *numbers)
    if up is None:
        return result
    return result * (up if function.of_up is None else function.of_up(up, *numbers))


def _fits(name: str, number: float) -> bool:
    """FP32 has to hold it, and a limit's inverse."""
    if not name.endswith("limit"):
        return abs(number) <= 1e30
    return 1e-30 <= number <= 1e30 or (name, number) == ("up_limit", math.inf)
