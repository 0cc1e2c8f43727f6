"""Recognises MLPs, the gates of experts and norms, from their code."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._formats.elements import WIDE_DTYPES
from .._support.torch_internals import is_any_autocast_enabled
from .facts import Facts, Finding
from .nodes import HALVES, TURNS, Node
from .patterns import activation_of, inner_of, norm_of
from .symbols import Symbol, Untraceable
from .tracing import Watched, checked


def mlp_in(
    block: torch.nn.Module,
    kind: type,
    is_layer: Callable[[Any], bool],
    training: bool | None = None,
) -> Finding:
    """Whether `kind.forward` is down(activation(up(x))), with or without a gate, in any names."""
    facts, x = Facts(kind), _input()
    with contextlib.suppress(Untraceable, Exception):  # A model's own code may raise anything.
        down = Watched(block, facts, is_layer, training)(x).node
        if down.op == "call" and (found := inner_of(down.args[0])):
            activation, is_gated, firsts, _ = found
            if firsts[0].args[0] is x.node:
                names = tuple(call.source for call in (*firsts, down))
                return Finding(facts, activation, names, is_gated)
    return Finding(facts)


def gate_in(module: torch.nn.Module, kind: type, function: Any, is_gated: bool) -> Finding:
    """Which activation `function(module, values)` is. A gate's values lie beside the others."""
    facts, both = Facts(kind), _input()
    with contextlib.suppress(Untraceable, Exception):
        result = checked(function, module)(Watched(module, facts, lambda _: False), both).node
        if not is_gated:
            found = activation_of(result, lambda node: node is both.node)
            return Finding(facts, found[0] if found else None, is_gated=False)
        found = activation_of(result, lambda node: node.op in (*HALVES, *TURNS))
        if found and all(part.args[0] is both.node for part in found[1]):
            if (parts := tuple(part.op for part in found[1])) in (HALVES, TURNS):
                return Finding(facts, found[0], is_interleaved=parts == TURNS)
    return Finding(facts)


def norm_in(module: torch.nn.Module, kind: type, dtype: torch.dtype, width: int) -> Finding:
    """Whether `kind.forward` is a norm of such rows. Its tensors are the names of parameters."""
    facts, x = Facts(kind), _input(dtype, width)
    with contextlib.suppress(Untraceable, Exception):
        result = Watched(module, facts, lambda _: False, has_parameters=True)(x).node
        if (found := norm_of(result)) and found[0] is x.node:
            norm, vectors = found[1], {"weight": found[1].weight, "bias": found[1].bias}
            names = {field: node.source for field, node in vectors.items() if node is not None}
            if not (norm.scale or norm.shift) and all(names.values()):
                norm, is_fp32 = norm._replace(**names), _measures_in_fp32(result)
                return Finding(facts, norm=norm, dtype=result.dtype, is_fp32=is_fp32)
    return Finding(facts)


def norm_with_gradients(x: Tensor, finding: Finding, parameters: Any) -> Tensor | None:
    """Autocast would give another type than the code's own, unless that has chosen FP32 itself."""
    if finding.norm is None or type(x) is not Tensor or x.dtype not in WIDE_DTYPES:
        return None
    if is_any_autocast_enabled() and not finding.is_fp32:
        return None
    weight, bias = (name and parameters[name] for name in finding.norm[:2])
    norm, width = finding.norm._replace(weight=weight, bias=bias), x.shape[-1:]
    vectors = [each for each in (weight, bias) if each is not None]
    if any(each.shape != width for each in vectors):
        return None
    with torch.autocast(x.device.type, enabled=False):
        if norm.weight_offset or any(each.dtype != x.dtype for each in vectors):
            result = norm.applied_to(x)
        elif norm.kind == "layer":
            result = torch.layer_norm(x, width, weight, bias, norm.eps)
        else:
            result = torch.rms_norm(x, width, weight, norm.eps)
            result = result if bias is None else result + bias
    return result.to(finding.dtype)


def _measures_in_fp32(node: Node) -> bool:
    is_measure = node.op in ("norm", "mean", "pow", "rsqrt", "sqrt")
    inputs = (each for each in node.args if type(each) is Node)
    return (node.dtype == torch.float32 or not is_measure) and all(map(_measures_in_fp32, inputs))


def _input(dtype: torch.dtype | None = None, width: int = 2) -> Symbol:
    return Symbol(Node(None, (), (1, width), dtype), is_shared=True)
