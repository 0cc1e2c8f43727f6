"""Runs our graph rewrite in vLLM's compiler, after its own fusions, such as those of an all-reduce.

Its norms are operators of their own until then, so those that only our layers read are spelt out.
"""

from __future__ import annotations

import functools
import operator
from importlib.metadata import version
from typing import Any

import torch
from torch import fx
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.compilation.passes.pass_manager import PostGradPassManager

from ..._fusion.fx_nodes import op_of
from ..._fusion.inductor import add_node, replace_node, rewrite

_aten, _cast = torch.ops.aten, torch.ops.prims.convert_element_type.default


class FusionPass(InductorPass):
    def __call__(self, graph: fx.Graph) -> None:
        if any(map(op_of, graph.nodes)):
            for node in [*graph.nodes]:
                _spell_out(node)
            rewrite(graph)

    def uuid(self) -> str:
        return f"fp8gemm {version('fp8gemm')}"


def register() -> None:
    theirs = PostGradPassManager.configure

    @functools.wraps(theirs)
    def configure(manager: Any, *given: Any, **named: Any) -> None:
        theirs(manager, *given, **named)
        manager.add(FusionPass())

    PostGradPassManager.configure = configure


def _spell_out(node: fx.Node) -> None:
    adds = node.target is torch.ops.vllm_ir.fused_add_rms_norm.default
    if not adds and node.target is not torch.ops.vllm_ir.rms_norm.default:
        return
    parts = {user.args[1]: user for user in node.users if user.target is operator.getitem}
    names = (each.name for each in node.target._schema.arguments)  # type: ignore[union-attr]
    given: Any = dict(zip(names, node.args, strict=False)) | node.kwargs
    normed, x, weight = parts.get(0, node), given["x"], given["weight"]
    if given.get("variance_size") or not normed.users or not all(map(op_of, normed.users)):
        return
    add = functools.partial(add_node, node.graph)
    with node.graph.inserting_before(node):
        x = add(_aten.add.Tensor, x, given["x_residual"]) if adds else x
        wide = add(_cast, x, torch.float32)
        mean = add(_aten.mean.dim, add(_aten.pow.Tensor_Scalar, wide, 2), [-1], True)
        factor = add(_aten.rsqrt.default, add(_aten.add.Tensor, mean, given["epsilon"]))
        result = add(_aten.mul.Tensor, wide, factor)
        result = result if weight is None else add(_aten.mul.Tensor, result, weight)
        result = add(_cast, result, x.meta["val"].dtype)
    if 1 in parts:
        replace_node(parts[1], x)
    replace_node(normed, result)
