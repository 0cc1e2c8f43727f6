"""Lets Inductor fuse the quantiser with a norm or an activation that feeds it.

An input that is in memory anyway keeps our own kernel, which overlaps the product after it. So do
long rows with one scale, which Inductor's code reads twice.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..._formats.elements import saturating_cast
from ..._formats.granularities import BLOCK
from ..._formats.request import Request
from ..._support.layout import ALIGNMENT
from ..._support.torch_internals import add_inductor_rewrite
from .calls import QUANTIZE
from .check import check_quantization

_aten, _prims = torch.ops.aten, torch.ops.prims
_OPERATOR = torch.ops.fp8gemm.quantize.default
_LONGEST_ROW = 1024
_VIEWS = (_aten.view.default, _aten.reshape.default, _aten.unsqueeze.default)


def _rewrite(match: Any) -> None:
    (node,) = match.nodes
    if _merge_with_twin(node):
        return
    _separate_returned_results(node)
    names = [parameter.name for parameter in QUANTIZE.parameters]
    given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
    values = {name: v.meta["val"] if isinstance(v, Node) else v for name, v in given.items()}
    _, scale, request = check_quantization(**values)
    if inductor_wins(given["x"], request.granularity, scale is not None):
        inputs = [given["x"]] if scale is None else [given["x"], given["scale"]]
        match.replace_by_example(functools.partial(quantized_by_inductor, request), inputs)


def inductor_wins(x: Node, granularity: str, has_scale: bool = False) -> bool:
    columns = x.meta["val"].shape[-1]
    if not isinstance(columns, int) or not columns or not is_computed_by_element(x):
        return False
    if granularity == "1x128":
        return columns % BLOCK == 0
    is_short = granularity == "rowwise" and columns <= _LONGEST_ROW
    return columns % ALIGNMENT == 0 and (has_scale or is_short)


def _merge_with_twin(node: Node) -> bool:
    """Layers that read the same tokens quantise them once."""
    source, tokens = _source(node.args[0]), _shape(node.args[0])
    twins = [
        other
        for other in node.graph.find_nodes(op="call_function", target=_OPERATOR)
        if other.args[1:] == node.args[1:]
        and other.kwargs == node.kwargs
        and other.meta.get("mutation_region_id") == node.meta.get("mutation_region_id")
        and _source(other.args[0]) is source
        and _shape(other.args[0]) == tokens
    ]
    first = min(twins)
    if first is node or (_is_returned(first) and _is_returned(node)):  # They would share memory.
        return False
    for user in list(node.users):
        assert user.target is operator.getitem
        same = next((u for u in first.users if u.args[1] == user.args[1]), None)
        if same is None:
            user.replace_input_with(node, first)
        else:
            user.replace_all_uses_with(same)
            node.graph.erase_node(user)
    node.graph.erase_node(node)
    return True


def _separate_returned_results(node: Node) -> None:
    """In a graph with gradients, torch has merged equal calls whatever became of their results."""
    returned = [user for user in node.users if _is_returned(user)]
    for place, user in enumerate(returned):
        if any(earlier.args[1] == user.args[1] for earlier in returned[:place]):
            with node.graph.inserting_after(node):
                user.replace_input_with(node, node.graph.node_copy(node))


def _is_returned(node: Node) -> bool:
    """Whether the caller gets it, a part of it or a view."""
    for user in node.users:
        if user.op == "output":
            results: Any = user.args[0]
            visible = user.meta.get("user_visible_output_idxs", range(len(results)))
            if any(results[index] is node for index in visible):
                return True
        is_alias = user.target is operator.getitem or getattr(user.target, "is_view", False)
        if is_alias and _is_returned(user):
            return True
    return False


def _shape(node: Any) -> str:
    return str(node.meta["val"].shape)


def _source(node: Any) -> Any:
    while node.target in _VIEWS:
        node = node.args[0]
    return node


def is_computed_by_element(node: Node) -> bool:
    target = _source(node).target
    is_cast = target is _prims.convert_element_type.default
    return is_cast or torch.Tag.pointwise in getattr(target, "tags", ())


def quantized_by_inductor(
    request: Request, x: Tensor, given: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    values = x.float().unflatten(1, (-1, BLOCK if request.granularity == "1x128" else x.shape[1]))
    if given is None:
        scale = request.scale_for(values.abs().amax(dim=2))[0]
    else:
        scale = given.float().reshape(-1, 1).clone()
    data = saturating_cast(values * scale.reciprocal()[..., None], request.dtype).flatten(1)
    return (
        data.contiguous(),
        scale.t().contiguous().t() if request.granularity == "1x128" else scale,
    )


add_inductor_rewrite(_OPERATOR, _rewrite, turn=1)
