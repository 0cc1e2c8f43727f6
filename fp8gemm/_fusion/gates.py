"""Recognises gated MLPs, and the gates of experts, by their operations."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import sympy
import torch

from .._formats.activations import GATES
from .facts import Facts, Finding
from .symbols import HALVES, TURNS, Symbol, Untraceable, normal_form
from .tracing import Watched, checked

_INPUT, _GATE, _UP = sympy.symbols("input gate up", cls=sympy.Dummy)


def gated_mlp_in(
    block: torch.nn.Module,
    kind: type,
    is_layer: Callable[[Any], bool],
    training: bool | None = None,
) -> Finding:
    """Whether `kind.forward` is down(activation(gate(x), up(x))), whatever those are called."""
    facts = Facts(kind)
    with contextlib.suppress(Untraceable, Exception):  # A model's own code may raise anything.
        result = Watched(block, facts, is_layer, training)(Symbol(_INPUT, is_shared=True)).formula
        down, (inner,) = result.func.__name__, result.args
        firsts = [call for call in inner.atoms(sympy.Function) if call.args == (_INPUT,)]
        pairs = itertools.permutations(firsts if len(firsts) == 2 else [f(*firsts) for f in HALVES])
        gate, up = next(pair for pair in pairs if _activation(inner, *pair))
        names = [call.func.__name__ for call in (firsts if len(firsts) == 1 else (gate, up))]
        if gate.func != HALVES[1] and all(is_layer(getattr(block, n)) for n in (*names, down)):
            return Finding(facts, _activation(inner, gate, up), (*names, down))
    return Finding(facts)


def gate_of_experts(module: torch.nn.Module, kind: Any) -> Finding:
    """What `kind._apply_gate` does, as transformers' classes of experts have it."""
    facts = Facts(kind)
    with contextlib.suppress(Untraceable, Exception):
        watched = Watched(module, facts, lambda _: False)
        result = checked(kind._apply_gate, module)(watched, Symbol(_INPUT, is_shared=True)).formula
        for parts in (HALVES, TURNS):
            if name := _activation(result, *(part(_INPUT) for part in parts)):
                return Finding(facts, name, is_interleaved=parts is TURNS)
    return Finding(facts)


def _activation(formula: Any, gate: Any, up: Any) -> str | None:
    return _known_gates().get(normal_form(formula.xreplace({gate: _GATE, up: _UP})))


@functools.cache
def _known_gates() -> dict[Any, str]:
    halves: Any = Symbol(_GATE), Symbol(_UP)
    results: dict[str, Any] = {name: each.function(*halves) for name, each in GATES.items()}
    return {normal_form(result.formula): name for name, result in results.items()}
