"""Stand-ins for tensors, which turn the operations done to them into a formula."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import sympy


class Untraceable(BaseException):
    """The code does what no formula can say. It is no Exception, so that code cannot catch it."""


_sigmoid, _tanh, _erf, _at_least, _at_most = map(
    sympy.Function, ["sigmoid", "tanh", "erf", "at_least", "at_most"]
)
# A row's halves, or its even and its odd values.
HALVES = sympy.Function("first_half"), sympy.Function("second_half")
TURNS = sympy.Function("even_places"), sympy.Function("odd_places")


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
    return x * (1 + _erf(x / math.sqrt(2))) / 2


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else _at_least(x, min)
    return x if max is None else _at_most(x, max)


# By their names in torch. An argument that a formula does not have is a TypeError.
_FORMULAS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "pow")},
    **{"div": operator.truediv, "sigmoid": _sigmoid, "tanh": _tanh, "erf": _erf, "gelu": _gelu},
    **{"silu": lambda x: x * _sigmoid(x), "clamp": _clamp},
}
OPERATIONS = {*_FORMULAS, *(f"{name}_" for name in _FORMULAS), "chunk", "contiguous", "dropout"}


class Symbol:
    def __init__(self, formula: Any, is_shared: bool = False) -> None:
        self.formula = formula
        self.is_shared = is_shared  # Whether a write would show in another tensor.

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _apply(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPERATIONS:
            raise Untraceable(f"it reads a tensor's {name}")
        return functools.partial(_apply, name, self)

    def __getitem__(self, index: Any) -> Symbol:
        for start, part in zip((0, 1), TURNS, strict=True):
            if index in ((..., slice(start, None, 2)), (..., slice(start or None, None, 2))):
                return self._part(part)
        raise Untraceable("it indexes a tensor")

    def __bool__(self, *_: object) -> bool:
        raise Untraceable("it depends on a tensor's values")

    __eq__ = __ne__ = __iter__ = __bool__
    __hash__ = object.__hash__

    def _part(self, part: Any) -> Symbol:
        self.is_shared = True
        return Symbol(part(self.formula), is_shared=True)


def _apply(name: str, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
    first = args[0]
    if name == "chunk" and (*args[1:], *(kwargs[key] for key in sorted(kwargs))) == (2, -1):
        return tuple(map(first._part, HALVES))
    if name == "contiguous" or (name == "dropout" and not (kwargs["p"] and kwargs["training"])):
        return first
    if name.rstrip("_") not in _FORMULAS:
        raise Untraceable(f"it calls {name}")
    formula = _FORMULAS[name.rstrip("_")](
        *map(_term, args), **{k: _term(v) for k, v in kwargs.items()}
    )
    if not (inplace or name.endswith("_")):
        return Symbol(formula)
    if first.is_shared:
        raise Untraceable("it changes its input or a view in place")
    first.formula = formula
    return first


def _term(value: Any) -> Any:
    if isinstance(value, Symbol):
        return value.formula
    if value is None or type(value) in (int, float, str):
        return value
    raise Untraceable(f"it computes with a {type(value).__name__}")


for _method, _name in {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "div",
    "pow": "pow",
    "neg": "neg",
}.items():
    setattr(Symbol, f"__{_method}__", lambda *args, name=_name: _apply(name, *args))
    setattr(Symbol, f"__i{_method}__", lambda *args, name=_name: _apply(f"{name}_", *args))
    setattr(Symbol, f"__r{_method}__", lambda a, b, name=_name: _apply(name, b, a))


@functools.lru_cache(maxsize=256)
def normal_form(formula: Any) -> Any:
    """Equal for formulas that differ only by algebra, and by their constants' seventh digits."""
    expanded = sympy.expand(formula)
    return expanded.xreplace(
        {n: sympy.Rational(f"{float(n):.6g}") for n in expanded.atoms(sympy.Number)}
    )
