"""The graph over which patterns are stated, and the operations of torch that can be nodes of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from .._formats.elements import WIDE_DTYPES
from .._ops.norm.check import Norm


class Uses:
    """What a block did with a layer's result."""

    is_read = False  # By something that a pattern could go on from.
    needs_contiguous = False


class Node:
    """`op` of some nodes and constants. A leaf has no `op`. A "call" is one of a dense op, and a
    "norm" has its input and the fields of a Norm.

    `source` is what the node stands for, in the terms of whoever made the graph.
    """

    # For blocks that run in eager mode.
    base: Node | None = None  # Whose memory it is a view of.
    is_reordered = False  # Whether that view has swapped any axes.
    is_viewed = False
    uses: Uses  # Of a call's result.
    is_slice = False  # Of a wider result, so that its rows have gaps between them.
    is_taken = False  # By a pattern, so that no other should compute it.

    def __init__(
        self, op: str | None, args: tuple[Any, ...], shape: Any, dtype: Any, source: Any = None
    ) -> None:
        self.op, self.args, self.shape, self.dtype, self.source = op, args, shape, dtype, source


class Unknown(Exception):
    """The operation has no node, at least with these arguments."""


def node_for(name: str, args: Any, kwargs: dict[str, Any]) -> Node:
    """For torch's function or method of that name, with nodes in place of its tensors. One that
    changes nothing gives its argument back."""
    try:
        return RULES[name](*args, **kwargs)
    except (KeyError, TypeError, AttributeError):
        raise Unknown(name) from None


def _by_element(op: str, *args: Any) -> Node:
    shape: Any = None
    dtype: Any = None
    for each in args:
        if type(each) is not Node:
            if each is not None and type(each) not in (int, float, str):
                raise Unknown(op)
        elif shape is None:
            shape, dtype = each.shape, each.dtype
        else:
            if not shape or not each.shape:  # Such a tensor's type counts for less.
                raise Unknown(op)
            shape = shape if shape == each.shape else _broadcast(shape, each.shape)
            dtype = dtype if dtype == each.dtype else torch.promote_types(dtype, each.dtype)
    return Node(op, args, shape, dtype)


def _broadcast(first: Any, second: Any) -> tuple[Any, ...]:
    rank = max(len(first), len(second))
    pairs = [*zip(*((1,) * (rank - len(s)) + tuple(s) for s in (first, second)), strict=True)]
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        raise Unknown("broadcast")
    return tuple(b if a == 1 else a for a, b in pairs)


def _cast(x: Node, dtype: Any) -> Node:
    dtype = dtype.dtype if type(dtype) is Node else dtype
    if dtype not in WIDE_DTYPES or x.dtype is None:
        raise Unknown("to")
    return x if dtype == x.dtype else Node("to", (x,), x.shape, dtype)


def _mean(x: Node, dim: Any, keepdim: bool = False) -> Node:
    dim = dim[0] if isinstance(dim, list | tuple) and len(dim) == 1 else dim
    if not keepdim or dim not in (-1, len(x.shape) - 1):
        raise Unknown("mean")
    return Node("mean", (x,), (*x.shape[:-1], 1), x.dtype)


def _side_by_side(tensors: Any, dim: int = 0) -> Node:
    if len(tensors) != 2 or dim not in (-1, len(tensors[0].shape) - 1):
        raise Unknown("cat")
    left, right = tensors
    if (left.shape[:-1], left.dtype) != (right.shape[:-1], right.dtype):
        raise Unknown("cat")
    return Node(
        "cat", (left, right), (*left.shape[:-1], left.shape[-1] + right.shape[-1]), left.dtype
    )


def _norm(kind: str, x: Node, sizes: Any, weight: Any, bias: Any, eps: float | None) -> Node:
    others = {each.dtype for each in (weight, bias) if each is not None}
    if tuple(sizes) != tuple(x.shape[-1:]) or others - {x.dtype} or eps is None:
        raise Unknown("norm")
    return Node("norm", (x, *Norm(weight, bias, eps, kind)), x.shape, x.dtype)


def _dropout(x: Node, p: float = 0.5, training: bool = True) -> Node:
    if p and training:
        raise Unknown("dropout")
    return x


def _binary(op: str) -> dict[str, Callable[..., Node]]:
    special = "truediv" if op == "div" else op
    return {
        **dict.fromkeys((op, f"__{special}__"), lambda a, b: _by_element(op, a, b)),
        **dict.fromkeys((f"__r{op}__", f"__r{special}__"), lambda a, b: _by_element(op, b, a)),
    }


def _unary(op: str, x: Node) -> Node:
    return Node(op, (x,), x.shape, x.dtype)


UNARY = ("neg", "sqrt", "rsqrt", "exp", "erf", "tanh", "sigmoid", "silu", "relu")
RULES: dict[str, Callable[..., Node]] = {
    **{k: v for op in ("add", "sub", "mul", "div", "pow") for k, v in _binary(op).items()},
    **{op: functools.partial(_unary, op) for op in UNARY},
    **dict.fromkeys(("to", "type", "type_as"), _cast),
    "float": lambda x: _cast(x, torch.float32),
    "square": lambda x: _by_element("pow", x, 2),
    "gelu": lambda x, approximate="none": _by_element("gelu", x, approximate),
    "clamp": lambda x, min=None, max=None: _by_element("clamp", x, min, max),
    "mean": _mean,
    "cat": _side_by_side,
    "dropout": _dropout,
    "layer_norm": lambda x, normalized_shape, weight=None, bias=None, eps=1e-5: _norm(
        "layer", x, normalized_shape, weight, bias, eps
    ),
    "rms_norm": lambda x, normalized_shape, weight=None, eps=None: _norm(
        "rms", x, normalized_shape, weight, None, eps
    ),
}
# The parts of a row: its halves, or its even and its odd places.
HALVES, TURNS = ("first_half", "second_half"), ("even_places", "odd_places")


def half_at(x: Node, start: Any, stop: Any) -> int:
    """Which half of its rows a slice is."""
    size = x.shape[-1]
    if type(size) is int and size % 2 == 0 and {type(start), type(stop)} <= {int, type(None)}:
        ends = slice(start, stop).indices(size)[:2]
        if ends in (halves := ((0, size // 2), (size // 2, size))):
            return halves.index(ends)
    raise Unknown("slice")


def part_of(x: Node, op: str) -> Node:
    return Node(op, (x,), (*x.shape[:-1], x.shape[-1] // 2), x.dtype)
