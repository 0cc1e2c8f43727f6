"""Rewrites the dense layers' calls in a compiled graph. Importing this module registers that."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from .._formats.elements import WIDE_DTYPES
from .._formats.granularities import MICRO_BLOCKS
from .._ops.dense.check import DenseLayer
from .._ops.dense.op import DENSE_OPS, LINEAR
from .._ops.norm.calls import NORMALIZE
from .._ops.norm.check import norm_arguments
from .._ops.norm.lowering import LONGEST_ROW
from .._ops.quantize.calls import QUANTIZE
from .._ops.quantize.inductor import inductor_wins, is_computed_by_element
from .._support.torch_internals import add_inductor_rewrite
from .calls import MOST_JOINED, Call, as_mlp, joined
from .fx_nodes import Reader, arguments_of, is_only_for, op_of
from .nodes import Node
from .patterns import inner_of, norm_of, residual_of

_aten = torch.ops.aten


def rewrite(graph: fx.Graph) -> None:
    """For a functional graph of ATen's operators, whose nodes know their values."""
    for step in (_fuse_mlps, _join_products, _fuse_residuals, _prepare_tokens):
        step(graph)


def _fuse_mlps(graph: fx.Graph) -> None:
    for down in _bare_products(graph):
        if (found := inner_of(Reader().read(down.args[0]))) is None:
            continue
        activation, is_gated, inputs, beside = found
        firsts = [each.source for each in inputs]
        if all(_is_bare(first) and is_only_for(first, [down]) for first in firsts):
            call = as_mlp([*map(_call_of, (*firsts, down))], activation, is_gated)
            if call is not None and _value(firsts[0]).dtype == _value(down).dtype:
                tokens = {"x": firsts[0].args[0]} | ({"beside": beside.source} if beside else {})
                with graph.inserting_before(down):
                    replace_node(down, add_node(graph, call.op, call.arguments | tokens))


def _join_products(graph: fx.Graph) -> None:
    groups = defaultdict(list)
    for node in _bare_products(graph):
        groups[node.args[0], _call_of(node).form].append(node)
    for group in groups.values():
        for start in range(0, len(group) - 1, MOST_JOINED):
            nodes = group[start : start + MOST_JOINED]
            first, call = min(nodes), joined([*map(_call_of, nodes)])
            needed = (each for node in nodes for each in node.all_input_nodes)
            if call is None or not all(_bring_before(each, first) for each in needed):
                continue
            with graph.inserting_before(first):
                whole, end, parts = (
                    add_node(graph, call.op, call.arguments | {"x": nodes[0].args[0]}),
                    0,
                    [],
                )
                for node in nodes:
                    begin, end = end, end + _value(node).shape[-1]
                    parts.append(add_node(graph, _aten.slice.Tensor, whole, -1, begin, end))
            for node, part in zip(nodes, parts, strict=True):
                replace_node(node, part)


def _bring_before(node: fx.Node, place: fx.Node) -> bool:
    """Weights may be viewed just before they are used."""
    is_view = getattr(node.target, "is_view", False)
    if node > place and is_view and all(_bring_before(n, place) for n in node.all_input_nodes):
        place.prepend(node)
    return bool(node < place)


def _fuse_residuals(graph: fx.Graph) -> None:
    for node in reversed([*graph.nodes]):  # A cast comes before the sum that it casts.
        if not node.users or not isinstance(_value(node), torch.Tensor):
            continue
        if node.target not in (_aten.add.Tensor, torch.ops.prims.convert_element_type.default):
            continue
        if (found := residual_of(Reader().read(node))) is None:
            continue
        sources: list[Any] = [each and each.source for each in found]
        call, residual, gate = sources
        arguments = arguments_of(call)
        is_apart = not any(is_only_for(call, [other]) for other in (residual, gate) if other)
        if arguments["residual"] is None and is_apart and is_only_for(call, [node]):
            with graph.inserting_before(node):
                extras = {"residual": residual, "residual_gate": gate}
                replace_node(node, add_node(graph, op_of(call), arguments | extras))


def _prepare_tokens(graph: fx.Graph) -> None:
    """A norm goes into the quantiser. Calls that read the same tokens quantise them once."""
    groups = defaultdict(list)
    for node in graph.nodes:
        if op_of(node) in DENSE_OPS and (layer := _checked(node)).norm is None:
            if layer.x_scale is None and isinstance(layer.x.shape[-1], int):
                rule = layer.first[0].tokens
                groups[node.args[0], rule._replace(given=rule.given is not None and node)].append(
                    node
                )
    for (_, rule), nodes in reversed(groups.items()):
        x, layer = nodes[0].args[0], _checked(nodes[0])
        reader = Reader()
        found = norm_of(reader.read(x)) if layer.x.shape[-1] <= LONGEST_ROW else None
        found = found if set(x.users) == set(nodes) else None
        can_share = rule.granularity in ("rowwise", "1x128") and not layer.needs_bf16
        granularity = str(rule.granularity)
        options = {"amax_cap": rule.amax_cap, "scale_rounding": rule.scale_rounding}
        with graph.inserting_before(nodes[0]):
            if found is not None:
                source = found[0]
                changes = {"x": source.source, **_sources(norm_arguments(found[1]))}
                if can_share and (nodes[1:] or _is_plain_sum(source, changes)):
                    changes = _add_norm(graph, source, changes | options, granularity)
            elif can_share and (nodes[1:] or inductor_wins(x, granularity)):
                rows = add_node(graph, _aten.reshape.default, x, [-1, layer.x.shape[-1]])
                request = {"dtype": torch.float8_e4m3fn, "granularity": granularity}
                changes = _tokens(
                    graph, add_node(graph, QUANTIZE, {"x": rows} | request | options), x
                )
            else:
                continue
        for node in nodes:
            with graph.inserting_before(node):
                arguments = arguments_of(node) | changes | {"out_dtype": _value(node).dtype}
                replace_node(node, add_node(graph, op_of(node), arguments))


def _is_plain_sum(x: Node, others: dict[str, Any]) -> bool:
    """Of two tensors that are in memory or that others read too, and before which the norm has all
    else that it needs."""
    return (
        x.op == "add"
        and all(
            type(each) is Node
            and (each.shape, each.dtype) == (x.shape, x.dtype)
            and not (is_computed_by_element(each.source) and len(each.source.users) == 1)
            for each in x.args
        )
        and all(each <= x.source for each in others.values() if isinstance(each, fx.Node))
    )


def _add_norm(
    graph: fx.Graph, x: Node, arguments: dict[str, Any], granularity: str
) -> dict[str, Any]:
    arguments |= {"granularity": granularity}
    if not _is_plain_sum(x, arguments):
        return _tokens(graph, add_node(graph, NORMALIZE, arguments), x.source)
    with graph.inserting_before(x.source):
        terms = {"x": x.args[0].source, "addend": x.args[1].source}
        results = add_node(graph, NORMALIZE, arguments | terms)
        tokens = _tokens(graph, results, terms["x"])
        replace_node(x.source, add_node(graph, operator.getitem, results, 2))
    return tokens


def _tokens(graph: fx.Graph, results: fx.Node, like: fx.Node) -> dict[str, Any]:
    data, scale = (add_node(graph, operator.getitem, results, place) for place in range(2))
    shape = [
        size if isinstance(size, int) else add_node(graph, _aten.sym_size.int, like, axis)
        for axis, size in enumerate(_value(like).shape)
    ]
    return {"x": add_node(graph, _aten.reshape.default, data, shape), "x_scale": scale}


def _sources(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: each.source if type(each) is Node else each for name, each in arguments.items()}


def _bare_products(graph: fx.Graph) -> Iterable[fx.Node]:
    return filter(_is_bare, graph.find_nodes(op="call_function", target=LINEAR.operator))


def _is_bare(node: fx.Node) -> bool:
    if op_of(node) is not LINEAR or not node.users:
        return False
    layer = _checked(node)
    has_more = layer.norm or layer.residual is not None or layer.x_scale is not None
    return not has_more and layer.dtype == layer.x.dtype in WIDE_DTYPES


def _call_of(node: fx.Node) -> Call:
    own, weights = arguments_of(node), _checked(node).first[0].weights
    is_usual = own["activations"] not in MICRO_BLOCKS
    options = own["amax_cap"], own["scale_rounding"], own["use_fast_accum"], own["activations"]
    form = weights.format, options, node.meta.get("mutation_region_id")
    return Call(LINEAR, own, form if is_usual and own["weight_dtype"] is None else None)


def _checked(node: fx.Node) -> DenseLayer:
    layer: DenseLayer = op_of(node).check(fx.map_arg(arguments_of(node), _value))
    return layer


def _value(node: Any) -> Any:
    return node.meta.get("val")


def add_node(graph: fx.Graph, target: Any, *args: Any) -> fx.Node:
    """One of our ops takes its arguments by name, and any other in order."""
    kwargs: dict[str, Any] = {}
    if hasattr(target, "operator"):
        target, (args, kwargs) = target.operator, target.spelt_out(*args)
    node = graph.call_function(target, args, kwargs)
    values: Any = fx.map_arg((args, kwargs), _value)
    first = values[0][0]
    with (first[0] if isinstance(first, tuple) else first).fake_mode:
        node.meta["val"] = target(*values[0], **values[1])
    node.meta["mutation_region_id"] = node.next.meta.get("mutation_region_id")
    return node


def replace_node(old: fx.Node, new: fx.Node) -> None:
    """Also erases all that only the old one needed."""
    old.replace_all_uses_with(new)
    unused = [old]
    for node in unused:
        if (
            not node.users
            and node.op == "call_function"
            and not node._erased
            and not node.is_impure()
        ):
            unused += node.all_input_nodes
            node.graph.erase_node(node)


def _is_due(match: Any) -> bool:
    """Once for each graph that has our layers, unless it moves between streams."""
    graph = match.graph
    was_seen, graph._fp8gemm_seen = hasattr(graph, "_fp8gemm_seen"), True
    return (
        not was_seen
        and any(map(op_of, graph.nodes))
        and not any("stream" in node.meta.get("custom", ()) for node in graph.nodes)
    )


# Inductor passes over calls that have e8m0 scales, so any sum starts the rewrite too.
for _operator in (_aten.add.Tensor, *(op.operator for op in DENSE_OPS)):
    add_inductor_rewrite(_operator, lambda match: rewrite(match.graph), 0, _is_due)
