"""Recognises the classes that are a linear layer under another name."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch

_NAMES = {"weight", "bias", "T", "t", "torch", "nn", "functional", "F", "linear", "matmul"}
_OPERATORS = {operator.matmul: "matmul", torch.matmul: "matmul", operator.add: "add"}
_PRODUCTS = [("matmul", "x", transposed) for transposed in (("T", "weight"), ("t", "weight"))]


def is_conv1d(module: object) -> bool:
    """GPT-2's linear layer, whose weights are (K, N)."""
    kind = type(module)
    return (kind.__name__, kind.__module__) == ("Conv1D", "transformers.pytorch_utils")


def is_grouped(kind: type) -> bool:
    """DeepSeek V4's: each of `n_groups` parts of a token meets its own rows of the weights."""
    return _is_transformers(kind) and kind.__name__.endswith("GroupedLinear")


@functools.cache
def computes_linear(kind: Any) -> bool:
    """A subclass counts if transformers has it, and it only spells the product in another way."""
    if kind is torch.nn.Linear or not _is_transformers(kind):
        return kind is torch.nn.Linear
    methods = {name for name, value in vars(kind).items() if callable(value)}
    if methods - {"__init__", "forward"} or {*kind.forward.__code__.co_names} - _NAMES:
        return False
    with_bias = [("linear", "x", "weight", "bias"), *(("add", p, "bias") for p in _PRODUCTS)]
    without = [("linear", "x", "weight", None), *_PRODUCTS]
    return _formula_of(kind, bias=True) in with_bias and _formula_of(kind, bias=False) in without


def _is_transformers(kind: type) -> bool:
    return kind.__module__.startswith("transformers.") and kind.__bases__ == (torch.nn.Linear,)


def _formula_of(kind: Any, bias: bool) -> Any:
    layer = torch.nn.Linear(2, 2, bias, device="meta")
    layer.__class__ = kind
    try:
        return _term(torch.fx.Tracer().trace(layer).output_node().args[0])
    except torch.fx.proxy.TraceError:
        return None


def _term(node: Any) -> Any:
    if not isinstance(node, torch.fx.Node):
        return node
    if node.op in ("placeholder", "get_attr"):
        return "x" if node.op == "placeholder" else node.target
    if node.target is getattr:
        return node.args[1], _term(node.args[0])
    name = _OPERATORS.get(node.target) or getattr(node.target, "__name__", node.target)  # type: ignore[arg-type]
    return (name, *map(_term, (*node.args, *node.kwargs.items())))
