"""Reads a compiled graph of ATen's operators as nodes. Each has its FX node as its `source`."""

from __future__ import annotations

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from .._formats.elements import WIDE_DTYPES
from .._ops.dense.op import DENSE_OPS
from .nodes import HALVES, Node, Unknown, half_at, node_for, part_of

_aten = torch.ops.aten
_OPS = {op.operator: op for op in DENSE_OPS}
_COPIES = (torch.ops.prims.convert_element_type.default, _aten.clone.default, _aten.alias.default)
_DEEPEST = 32  # No pattern is longer, and a model's chain of residuals is far longer.


def op_of(node: fx.Node) -> Any:
    """The dense op that it calls, or None."""
    return _OPS.get(node.target)


def arguments_of(node: fx.Node) -> dict[str, Any]:
    arguments: dict[str, Any] = op_of(node).named(node.args, node.kwargs)
    return arguments


def is_only_for(node: fx.Node, ends: Collection[fx.Node], depth: int = _DEEPEST) -> bool:
    """Whether every way from it leads through one of the ends, and no write lies in between."""
    region = node.meta.get("mutation_region_id")
    return node in ends or (
        depth > 0
        and node.op != "output"
        and node < max(ends)
        and all(
            user.meta.get("mutation_region_id") == region and is_only_for(user, ends, depth - 1)
            for user in node.users
        )
    )


class Reader:
    def __init__(self) -> None:
        self._nodes: dict[fx.Node, Node] = {}

    def read(self, source: Any, depth: int = _DEEPEST) -> Any:
        if not isinstance(source, fx.Node) or not isinstance(source.meta.get("val"), torch.Tensor):
            return source
        if source not in self._nodes:
            value = source.meta["val"]
            try:
                if not depth or value.dtype not in WIDE_DTYPES:
                    raise Unknown
                op, args = self._meaning(source, depth - 1)
            except Unknown:
                op, args = None, ()
            # Comparing symbolic sizes would add guards.
            shape = tuple(size if isinstance(size, int) else size.node.expr for size in value.shape)
            self._nodes[source] = Node(op, args, shape, value.dtype, source)
        return self._nodes[source]

    def _meaning(self, source: fx.Node, depth: int) -> tuple[str | None, tuple[Any, ...]]:
        target: Any = source.target
        if target in _OPS:
            return "call", (self.read(source.args[0], 0),)
        if target is operator.getitem:
            node = self._one_of_several(source.args[0], source.args[1], depth)
            return node.op, node.args
        if getattr(target, "namespace", None) not in ("aten", "prims"):
            raise Unknown
        args: Any = fx.map_arg(source.args, lambda each: self.read(each, depth))
        if any(type(each) is Node and each.dtype not in WIDE_DTYPES for each in args):
            raise Unknown
        if target in _COPIES:
            return "to", (args[0],)
        if (
            target is _aten.slice.Tensor
            and len(args) == 4
            and args[1] in (-1, len(args[0].shape) - 1)
        ):
            return HALVES[half_at(args[0], *args[2:])], (args[0],)
        name = target.overloadpacket.__name__
        if name in ("clamp_min", "clamp_max"):
            node = node_for("clamp", args[:1], {name[-3:]: args[1]})
        else:
            node = node_for(name, args, dict(source.kwargs))
        if any(isinstance(each, fx.Node) for each in node.args):  # A symbolic number.
            raise Unknown
        return node.op, node.args

    def _one_of_several(self, whole: Any, place: Any, depth: int) -> Node:
        if whole.target not in (_aten.var_mean.correction, _aten.split.Tensor):
            raise Unknown
        x = self.read(whole.args[0], depth)
        if whole.target is _aten.split.Tensor:
            if (
                whole.args[2:] not in ((-1,), (len(x.shape) - 1,))
                or 2 * whole.args[1] != x.shape[-1]
            ):
                raise Unknown
            return part_of(x, HALVES[place])
        if whole.kwargs != {"correction": 0, "keepdim": True}:
            raise Unknown
        mean = node_for("mean", (x, whole.args[1], True), {})
        squares = node_for("square", (node_for("sub", (x, mean), {}),), {})
        return mean if place == 1 else node_for("mean", (squares, -1, True), {})
