"""Recognises an activation by algebra, however it was written."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy

from .._formats.activations import FUNCTIONS, applied, spelt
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
# What a formula has to contain to be one of the functions with numbers.
_TELLTALES = {"clamped": "clamp", "capped_silu": "clamp", "situ": "tanh"}
_MOST_CONSTANTS = 5
_INPUTS = sympy.symbols("first second")


def activation_in(steps: Steps) -> tuple[str, bool] | None:
    """Its name, and whether the second of two inputs is the gate's."""
    if not all(op is None or op in _FORMULAS for op, _ in steps):
        return None
    is_gated = sum(op is None for op, _ in steps) == 2
    forms = [_normal_form(steps, order) for order in (_INPUTS, _INPUTS[::-1])]
    for name, numbers in _candidates(steps, is_gated):
        if (form := _form_of(name, numbers, is_gated)) in forms:
            return spelt(name, numbers), bool(forms.index(form))
    return None


def _candidates(steps: Steps, is_gated: bool) -> Iterator[tuple[str, tuple[float, ...]]]:
    """A function's numbers can only be among the constants of the steps."""
    numbers = sorted({float(a) for _, args in steps for a in args if type(a) in (int, float)})
    numbers = [number for number in numbers if abs(number) <= 1e30][:_MOST_CONSTANTS]
    ops = {op for op, _ in steps}
    for name, function in FUNCTIONS.items():
        if not function.numbers:
            yield name, ()
        elif is_gated and _TELLTALES[name] in ops:
            limits = [number for number in numbers if number > 0]
            others = ([default, *numbers] for default in function.defaults)
            yield from (
                (name, each) for each in itertools.product(limits, *others) if 0 not in each[:2]
            )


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


@functools.lru_cache(maxsize=1024)
def _form_of(name: str, numbers: tuple[float, ...], is_gated: bool) -> Any:
    inputs = [Symbol(Node(None, (), (2,), None)) for _ in range(1 + is_gated)]
    traced = steps_to(applied(name, numbers, *inputs).node, lambda node: node.op is None)
    assert traced is not None and traced[1][0] is inputs[0].node
    return _normal_form(traced[0], _INPUTS)
