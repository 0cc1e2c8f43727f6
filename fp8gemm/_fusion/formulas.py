"""Recognises an activation by algebra, however it was written."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy

from .._formats.activations import BY_ACTIVATION
from .nodes import Node
from .patterns import Steps, steps_to
from .symbols import Symbol

_exp, _tanh, _erf, _at_least, _at_most = map(
    sympy.Function, ["exp_", "tanh_", "erf_", "at_least", "at_most"]
)


def _gelu(x: Any, approximate: str) -> Any:
    if approximate == "tanh":
        return x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + _erf(x / math.sqrt(2))) / 2


def _clamp(x: Any, least: Any, most: Any) -> Any:
    x = x if least is None else _at_least(x, least)
    return x if most is None else _at_most(x, most)


_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow")},
    **{"div": operator.truediv, "to": lambda x: x, "exp": _exp, "tanh": _tanh, "erf": _erf},
    **{"sigmoid": lambda x: 1 / (1 + _exp(-x)), "silu": lambda x: x / (1 + _exp(-x))},
    **{"gelu": _gelu, "clamp": _clamp, "relu": lambda x: _at_least(x, 0)},
}
_INPUTS = sympy.symbols("first second")


def activation_in(steps: Steps) -> tuple[str, bool] | None:
    """Its name, and whether the second of two inputs is the gate's."""
    if not all(op is None or op in _FORMULAS for op, _ in steps):
        return None
    for order in (_INPUTS, _INPUTS[::-1]):
        if name := _known().get(_normal_form(steps, order)):
            return name, order != _INPUTS
    return None


def _normal_form(steps: Steps, inputs: Any) -> Any:
    """Equal for formulas that differ only by algebra, and by their constants' seventh digits."""
    values: list[Any] = []
    unused = iter(inputs)
    for op, args in steps:
        terms = (values[a[0]] if type(a) is tuple else a for a in args)
        values.append(next(unused) if op is None else _FORMULAS[op](*terms))
    expanded = sympy.expand(values[-1])
    return expanded.xreplace(
        {n: sympy.Rational(f"{float(n):.6g}") for n in expanded.atoms(sympy.Number) if n.is_finite}
    )


@functools.cache
def _known() -> dict[Any, str]:
    found = {}
    for name, (_, of_gate, of_up) in BY_ACTIVATION.items():
        gate, up = symbols = [Symbol(Node(None, (), (2,), None)) for _ in range(2)]
        alone: Any = of_gate(gate)  # type: ignore[arg-type]
        for result in (alone * (up if of_up is None else of_up(up)), *[alone] * (of_up is None)):  # type: ignore[arg-type]
            traced = steps_to(result.node, lambda node: node.op is None)
            assert traced is not None and traced[1][0] is symbols[0].node
            found[_normal_form(traced[0], _INPUTS)] = name
    return found
