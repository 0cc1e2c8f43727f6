"""Computes the nodes that a block has put off, in as few calls as the patterns allow.

A leaf's `source` is its tensor, and a call's is its Call. Any other node has what torch was asked:
a function, its arguments and its keywords.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from .._ops.dense.op import LINEAR
from .._ops.norm.calls import WIDE_NORM
from .._ops.norm.check import NORM_NAMES, Norm
from .._ops.norm.lowering import LONGEST_ROW
from .calls import MOST_JOINED, Call, joined
from .nodes import Node, Uses
from .patterns import norm_of, residual_of

# For a layer: those that are likely to read the same tokens, itself included.
Guesses = dict[Any, tuple[Any, ...]]


class Evaluator:
    def __init__(self, guesses: Guesses) -> None:
        self.guesses = guesses
        self.called: set[Any] = set()  # The layers that the block has called so far.
        self.early: dict[tuple[Any, Node], Node] = {}  # Run on a guess, by layer and tokens.
        self._products: list[weakref.ref[Node]] = []
        self.joined: list[dict[Any, Uses]] = []  # For each call that ran several layers.

    def may_join(self, product: Node) -> None:
        """It may run with others that read the same tokens, unless it `is_taken` before."""
        self._products.append(weakref.ref(product))

    def value_of(self, node: Node) -> Tensor:
        """The node becomes a leaf."""
        if node.op == "call":
            self._join_or_run(node)
        elif node.op is not None:
            _settle(node, self._compute(node))
        return node.source  # type: ignore[no-any-return]

    def run(self, call: Call, x: Node, beside: Node | None = None, **extras: Any) -> Tensor:
        """`x` may be a norm that was put off, or tokens that are quantised already."""
        dtype, found = x.dtype, x.op and norm_of(x)
        if found and x.shape[-1] <= LONGEST_ROW:
            x, extras = found[0], extras | self._norm_arguments(found[1])
        elif x.op == "tokens":
            x, extras["x_scale"] = x.args[0], x.args[1].source
        if beside is not None:
            extras["beside"] = self.value_of(beside)
        note(call, bool(found), "residual" in extras, "residual_gate" in extras)
        arguments = call.arguments | extras | {"x": self.value_of(x), "out_dtype": dtype}
        return call.op.by_name(arguments)  # type: ignore[no-any-return]

    def _compute(self, node: Node) -> Tensor:
        if node.op in ("add", "to") and (found := residual_of(node)) is not None:
            call, residual, gate = found
            extras: dict[str, Any] = {"residual": self.value_of(residual)}
            if gate is not None:
                extras["residual_gate"] = self.value_of(gate)
            if call.op == "call":  # Unless the residual has needed it.
                call.is_taken = True
                return self.run(call.source, *call.args, **extras)
        is_one_operator = node.op == "norm" and node.source is not None
        if not is_one_operator and node.op != "view" and (normed := norm_of(node)) is not None:
            return normalised(self.value_of(normed[0]), self._norm_arguments(normed[1]), node.dtype)
        if node.op == "cat":
            return torch.cat([*map(self.value_of, node.args)], dim=-1)
        function, args, kwargs = node.source
        args = [self._plain(each) for each in args]
        kwargs = {name: self._plain(each) for name, each in kwargs.items()}
        if node.op == "view" and node.args[0].is_slice:
            try:
                return function(*args, **kwargs)  # type: ignore[no-any-return]
            except RuntimeError:  # Its strides do not allow that.
                args[0] = node.args[0].source = args[0].contiguous()
        return function(*args, **kwargs)  # type: ignore[no-any-return]

    def _plain(self, argument: Any) -> Any:
        return self.value_of(argument) if type(argument) is Node else argument

    def _norm_arguments(self, norm: Norm) -> dict[str, Any]:
        return {
            name: self.value_of(each) if type(each) is Node else each
            for name, each in zip(NORM_NAMES, norm, strict=True)
            if each is not None
        }

    def _join_or_run(self, node: Node) -> None:
        x = node.args[0]
        others = [
            other
            for reference in self._products
            if (other := reference()) is not None
            and other is not node
            and other.op == "call"
            and other.args[0] is x
            and other.source.form == node.source.form
            and other.source.op is LINEAR
            and not other.is_taken
        ]
        group = [node, *others[: MOST_JOINED - 1]]
        early = self._guessed(group) if len(group) < MOST_JOINED else []
        group = sorted(group + early, key=lambda each: each.source.layers[0].place)
        if len(group) == 1 or (call := joined([each.source for each in group])) is None:
            _settle(node, self.run(node.source, *node.args))
            return
        parts = self.run(call, x).split_with_sizes([each.shape[-1] for each in group], -1)
        self.early.update({(each.source.layers[0], x): each for each in early})
        self.joined.append({each.source.layers[0]: each.uses for each in group})
        for each, part in zip(group, parts, strict=True):
            _settle(each, part)
            each.is_slice = True

    def _guessed(self, group: list[Node]) -> list[Node]:
        """A block may use its queries before it calls the layers for keys and values."""
        node, layers = group[0], {each.source.layers[0] for each in group}
        x, first, found = node.args[0], node.source.layers[0], []
        later = [layer for layer in self.guesses.get(first, ()) if layer not in layers]
        if node.source.op is not LINEAR or x.op == "tokens" or not self.called.isdisjoint(later):
            self.guesses.pop(first, None)
            return []
        for layer in later[: MOST_JOINED - len(group)]:
            if (call := layer.as_call()) is not None and layer.can_take(x.shape, x.dtype):
                found.append(Node("call", (x,), (*x.shape[:-1], layer.out_features), x.dtype, call))
                found[-1].uses = Uses()
        return found

    def forget_wrong_guesses(self) -> None:
        unused = {layer for layer, _ in self.early}
        for group in [group for group in self.joined if not unused.isdisjoint(group)]:
            self.joined.remove(group)
            for layer in group:
                self.guesses.pop(layer, None)
                layer.__dict__["last_call"] = None


def normalised(x: Tensor, norm: dict[str, Any], dtype: torch.dtype) -> Tensor:
    """As in torch, the result's axes lie in memory in the input's order."""
    steps = [*x.stride()[:-1]]
    if steps == sorted(steps, reverse=True) or "norm_scale" in norm or "norm_shift" in norm:
        return _normalised(x, norm, dtype)
    order = [*sorted(range(len(steps)), key=steps.__getitem__, reverse=True), len(steps)]
    return _normalised(x.permute(order), norm, dtype).permute(*map(order.index, range(x.dim())))


def _normalised(x: Tensor, norm: dict[str, Any], dtype: torch.dtype) -> Tensor:
    result: Tensor = WIDE_NORM.by_name({"x": x, "out_dtype": dtype, **norm})
    return result.contiguous()


def note(call: Call, *around: bool) -> None:
    """For `nn.report`. `around` is whether it has a norm, a residual and a gate."""
    words = call.op.name, id(call.layers[-1]), around
    for layer in call.layers:
        layer.__dict__["last_call"] = words


def _settle(node: Node, value: Tensor) -> None:
    node.op, node.args, node.source = None, (), value
