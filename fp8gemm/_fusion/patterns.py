"""What kernels can fuse, by what it computes. Casts between wide types count as rounding."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._ops.norm.check import Norm, sample_axes
from .nodes import HALVES, Node

# Operations in order. An argument is a constant, or a tuple with an earlier step's place.
Steps = tuple[tuple[str | None, tuple[Any, ...]], ...]
_MOST_STEPS = 24


def activation_of(node: Node, is_input: Callable[[Node], bool]) -> tuple[str, list[Node]] | None:
    """Its name, and its one input; or the gate's and the up projection's."""
    if (traced := steps_to(node, is_input)) is None or (found := _recognised(traced[0])) is None:
        return None
    return found[0], traced[1][:: -1 if found[1] else 1]


class Inner(NamedTuple):
    """What an MLP has between its products."""

    activation: str
    is_gated: bool
    calls: list[Node]  # One or two, on the same tokens.
    beside: Node | None  # What the last product reads before the activation's results.


def inner_of(node: Node) -> Inner | None:
    beside, node = node.args if node.op == "cat" else (None, node)
    if (found := activation_of(node, lambda each: each.op in ("call", *HALVES))) is None:
        return None
    (name, inputs), is_gated = found, len(found[1]) == 2
    is_one = len({each.args[0] for each in inputs}) == 1
    if tuple(each.op for each in inputs) == HALVES and is_one:
        inputs = [inputs[0].args[0]]
    fits = is_one and all(each.op == "call" and each.shape == inputs[0].shape for each in inputs)
    return Inner(name, is_gated, inputs, beside) if fits and not (beside and is_gated) else None


def residual_of(node: Node) -> tuple[Node, Node, Node | None] | None:
    """For `residual + gate * call`: the call, the residual, and the gate if there is one."""
    total = node.args[0] if node.op == "to" else node
    for branch, residual in _orders(total, "add"):
        residual = residual if residual.dtype == node.dtype else narrowed(residual)
        branch = _uncast(branch)
        for call, gate in [(branch, None), *_orders(branch, "mul")]:
            call = _uncast(call)
            if (
                call.op == "call"
                and call.shape == residual.shape == node.shape
                and call.dtype == residual.dtype == node.dtype
                and (gate is None or sample_axes(gate.shape, node.shape) is not None)
            ):
                return call, residual, gate and narrowed(gate)
    return None


def norm_of(node: Node) -> tuple[Node, Norm] | None:
    """Its input, and a Norm with nodes for its tensors."""
    node = _uncast(node)
    if node.op == "norm":
        return narrowed(node.args[0]), Norm(*node.args[1:])
    if (found := _normalised(node)) is not None:
        return found
    for inner, rows in _orders(node, "add") if node.op == "add" else _orders(node, "mul"):
        if sample_axes(rows.shape, inner.shape) is not None and (found := norm_of(inner)):
            norm = _with_term(found[1], rows) if node.op == "add" else _with_factor(found[1], rows)
            if norm is not None:
                return found[0], norm
    return None


def narrowed(node: Node) -> Node:
    """Without the casts that only widen it."""
    while node.op == "to" and node.dtype in (torch.float32, node.args[0].dtype):
        node = node.args[0]
    return node


def steps_to(node: Node, is_input: Callable[[Node], bool]) -> tuple[Steps, list[Node]] | None:
    """The operations from up to two inputs, and those. None if anything else goes into it."""
    steps: dict[Node, tuple[str | None, tuple[Any, ...]]] = {}
    if not _add_steps(node, is_input, steps, _MOST_STEPS):
        return None
    inputs = [each for each, (op, _) in steps.items() if op is None]
    return (tuple(steps.values()), inputs) if len(inputs) <= 2 else None


def _add_steps(node: Node, is_input: Callable[[Node], bool], steps: Any, depth: int) -> bool:
    if node in steps or is_input(node):
        steps.setdefault(node, (None, ()))
        return True
    if node.op is None or not depth or len(steps) > _MOST_STEPS:
        return False
    if not all(_add_steps(a, is_input, steps, depth - 1) for a in node.args if type(a) is Node):
        return False
    order = [*steps]
    steps[node] = node.op, tuple((order.index(a),) if type(a) is Node else a for a in node.args)
    return True


@functools.lru_cache(maxsize=256)
def _recognised(steps: Steps) -> tuple[str, bool] | None:
    from .formulas import activation_in  # It needs sympy, which is slow to import.

    return activation_in(steps)


def _uncast(node: Node) -> Node:
    while node.op == "to":
        node = node.args[0]
    return node


def _orders(node: Node, op: str) -> Iterator[tuple[Node, Node]]:
    """Both of its arguments' orders, if it is that operation on two tensors."""
    if node.op == op and type(node.args[0]) is type(node.args[1]) is Node:
        yield node.args[0], node.args[1]
        yield node.args[1], node.args[0]


def _plus_constant(node: Node) -> tuple[Node, float]:
    if (inner := _uncast(node)).op == "add":
        for tensor, number in (inner.args, inner.args[::-1]):
            if type(number) in (int, float):
                return narrowed(tensor), float(number)
    return narrowed(node), 0.0


def _normalised(node: Node) -> tuple[Node, Norm] | None:
    """x / sqrt(mean(x^2) + eps), where x may be centred first."""
    pairs = [*_orders(node, "div")][:1] or _orders(node, "mul")
    for x, root in ((narrowed(x), _uncast(root)) for x, root in pairs):
        power = (
            root.args[1] if root.op == "pow" else {"rsqrt": -0.5, "sqrt": 0.5}.get(root.op or "")
        )
        if power != (0.5 if node.op == "div" else -0.5):
            continue
        mean, eps = _plus_constant(root.args[0])
        if mean.op != "mean" or eps < 0 or not _is_square_of(_uncast(mean.args[0]), x):
            continue
        source = _centred(x)
        return source or x, Norm(eps=eps, kind="layer" if source else "rms")
    return None


def _is_square_of(square: Node, x: Node) -> bool:
    is_power = square.op == "pow" and square.args[1] == 2
    factors = square.args[:1] if is_power else square.args if square.op == "mul" else [None]
    return all(
        type(each) is Node
        and (narrowed(each) is x or _centred(narrowed(each)) is (_centred(x) or 0))
        for each in factors
    )


def _centred(node: Node) -> Node | None:
    """The x of x - mean(x)."""
    for x, mean in [*_orders(node, "sub")][:1]:
        if mean.op == "mean" and narrowed(mean.args[0]) is narrowed(x):
            return narrowed(x)
    return None


def _with_factor(norm: Norm, rows: Node) -> Norm | None:
    factor, offset = _plus_constant(rows)
    if norm.scale or norm.shift:
        return None
    if len(factor.shape) == 1 and not (norm.weight or norm.bias):
        return norm._replace(weight=factor, weight_offset=offset)
    return norm._replace(scale=factor, scale_offset=offset)


def _with_term(norm: Norm, rows: Node) -> Norm | None:
    if norm.shift:
        return None
    is_bias = len(rows.shape) == 1 and not (norm.bias or norm.scale)
    return norm._replace(bias=narrowed(rows)) if is_bias else norm._replace(shift=narrowed(rows))
