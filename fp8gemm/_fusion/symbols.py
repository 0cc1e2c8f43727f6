"""Stand-ins for tensors, which turn the operations done to them into nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .nodes import HALVES, RULES, TURNS, Node, Unknown, node_for, part_of

OPERATIONS = {*RULES, *(f"{name}_" for name in RULES), "chunk", "contiguous"}


class Untraceable(BaseException):
    """The code does what no node can say. It is no Exception, so that code cannot catch it."""


class Symbol:
    def __init__(self, node: Node, is_shared: bool = False) -> None:
        self.node = node
        self.is_shared = is_shared  # Whether a write would show in another tensor.

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _apply(function.__name__, *args, **(kwargs or {}))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name == "dtype" and self.node.dtype is not None:
            return self.node.dtype  # type: ignore[no-any-return]
        if name not in OPERATIONS:
            raise Untraceable(f"it reads a tensor's {name}")
        return functools.partial(_apply, name, self)

    def __getitem__(self, index: Any) -> Symbol:
        for start, part in zip((0, 1), TURNS, strict=True):
            if index in ((..., slice(start, None, 2)), (..., slice(start or None, None, 2))):
                return self._part(part)
        raise Untraceable("it indexes a tensor")

    def __neg__(self) -> Any:
        return _apply("neg", self)

    def __bool__(self, *_: object) -> bool:
        raise Untraceable("it depends on a tensor's values")

    __eq__ = __ne__ = __iter__ = __bool__
    __hash__ = object.__hash__

    def _part(self, part: str) -> Symbol:
        self.is_shared = True
        return Symbol(part_of(self.node, part), is_shared=True)


def _apply(name: str, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
    first = args[0]
    if name == "chunk" and (*args[1:], *(kwargs[key] for key in sorted(kwargs))) == (2, -1):
        return tuple(map(first._part, HALVES))
    if name == "contiguous":
        return first
    if name not in RULES and name.endswith("_"):
        name, inplace = name[:-1], True
    # A symbol stands for tensors of any rank, so only the last axis has a known number.
    if name == "mean" and kwargs.get("dim", args[1:2]) not in (-1, (-1,), [-1]):
        raise Untraceable("it takes a mean along another axis")
    try:
        node = node_for(name, [*map(_term, args)], {k: _term(v) for k, v in kwargs.items()})
    except Unknown:
        raise Untraceable(f"it calls {name}") from None
    if node is getattr(first, "node", None):
        return first
    if not inplace:
        return Symbol(node)
    if first.is_shared or node.dtype != first.node.dtype:
        raise Untraceable("it changes its input or a view in place")
    first.node = node
    return first


def _term(value: Any) -> Any:
    return value.node if isinstance(value, Symbol) else value


for _name in ("add", "sub", "mul", "truediv", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(Symbol, _method, functools.partialmethod(lambda x, n, y: _apply(n, x, y), _method))
    setattr(Symbol, f"__i{_name}__", lambda x, y, n=f"__{_name}__": _apply(n, x, y, inplace=True))
