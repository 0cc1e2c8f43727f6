"""Gets a model's kernels ready before it serves."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.kernels.target import Target, device_target
from .._core.runtime import first_use
from .._core.runtime.rehearsal import TOKEN_COUNTS, Rehearsal
from .._formats.elements import WIDE_DTYPES
from .._formats.frozen import FrozenWeight, Shard, frozen_in
from .._formats.recipe import Recipe
from .._fusion.calls import as_mlp
from .._support.checks import check_dtype
from ._experts import Experts
from ._fusion import Block, Fused, Mlp
from ._layer import Layer
from ._linear import GroupedLinear, Linear


def warm_up(model: torch.nn.Module, dtype: torch.dtype | None = None) -> None:
    """Builds, loads and checks all kernels that the model's layers need at any batch size.

    `dtype` is that of the activations; by default, that of the model's first parameter. Layers that
    are not on a GPU need nothing.
    """
    wide = (p.dtype for p in model.parameters() if p.dtype in WIDE_DTYPES)
    dtype = dtype or next(wide, torch.bfloat16)
    check_dtype("dtype", dtype, WIDE_DTYPES)
    parts: dict[torch.device, list[torch.nn.Module]] = {}
    for part in model.modules():
        if isinstance(part, Layer | Block) or (isinstance(part, Mlp) and part.layer_names):
            parts.setdefault(next(part.parameters()).device, []).append(part)
    for device, own in parts.items():
        if device.type == "cuda":
            needs = rehearse(own, device_target(device.index), dtype)
            first_use.make_ready(needs.target, needs.variants, needs.units, device.index)


def rehearse(
    parts: Iterable[torch.nn.Module],
    target: Target,
    dtype: torch.dtype = torch.bfloat16,
    token_counts: Sequence[int] = TOKEN_COUNTS,
    top_k: int = 2,
) -> Rehearsal:
    """Runs a twin of each kind of layer or MLP, and its backward pass if it is trainable."""
    parts = list(parts)
    blocks = [part for part in parts if isinstance(part, Block)]
    kinds = {_kind_of(part): part for part in parts if not isinstance(part, Block)}
    inside = (layer for block in blocks for layer in block.modules() if type(layer) is Linear)
    with Rehearsal(target) as needs, torch.inference_mode(False):
        for kind in {(x.recipe, x.in_features, x.out_features): 0 for x in inside if x.is_frozen}:
            _run_all_that_a_block_may_fuse(*kind, dtype, token_counts)
        for twin in map(_on_meta, kinds.values()):
            learns = any(layer.is_trainable for layer in twin.modules() if isinstance(layer, Layer))
            for count in token_counts:
                inputs = _inputs_for(twin, count, dtype, top_k)
                with torch.set_grad_enabled(learns):
                    result = twin(inputs[0].requires_grad_(learns), *inputs[1:])
                if learns:
                    result.backward(torch.empty_like(result))
    return needs


@torch.no_grad()
def _run_all_that_a_block_may_fuse(
    recipe: Recipe, k: int, n: int, dtype: torch.dtype, counts: Sequence[int]
) -> None:
    """With a layer of those sizes first. What a block does fuse shows only when it runs."""
    dtype, n = torch.bfloat16 if recipe.needs_bf16 else dtype, n + n % 2
    up, both, down = (
        Linear(*sizes, device="meta", recipe=recipe).as_call()
        for sizes in ((k, n), (k, 2 * n), (n, k))
    )
    assert up and both and down
    calls = up, as_mlp([up, down], "gelu", False), as_mlp([both, down], "silu", True)
    for call, count in itertools.product(filter(None, calls), counts):
        x = torch.empty(count, k, dtype=dtype, device="meta")
        call.op.by_name(call.arguments | {"x": x, "norm_kind": "layer"})


def _kind_of(part: torch.nn.Module) -> Hashable:
    return type(part), repr(part), *((n, t.shape, t.dtype) for n, t in part.state_dict().items())


def _inputs_for(part: Any, count: int, dtype: torch.dtype, top_k: int) -> list[Tensor]:
    empty = functools.partial(torch.empty, count, dtype=dtype, device="meta")
    if isinstance(part, Experts):
        hidden = part.down_proj.shape[1 + part.arrangements["down_proj"].transposed]
        return [empty(hidden), empty(top_k, dtype=torch.int64), empty(top_k)]
    if isinstance(part, GroupedLinear):
        return [empty(part.n_groups, part.in_features)]
    return [
        empty((part if isinstance(part, Layer) else getattr(part, part.layer_names[0])).in_features)
    ]


def _on_meta(module: Any) -> Any:
    """Without its hooks, and without what a distributed wrapper has made of it."""
    kinds = (k for k in type(module).__mro__ if "FSDPModule" not in {b.__name__ for b in k.__mro__})
    twin: Any = object.__new__(next(kinds))
    vars(twin).update(vars(module) | vars(torch.nn.Module()), training=module.training)
    vars(twin).pop("forward", None)
    twin._modules = {name: _on_meta(child) for name, child in module.named_children()}
    twin._buffers = {name: _outline(tensor) for name, tensor in module._buffers.items()}
    twin._parameters = {name: _outline(tensor) for name, tensor in module._parameters.items()}
    if isinstance(twin, Fused):
        twin.prepare()
    return twin


def _outline(tensor: Any) -> Any:
    """Of the whole, if it is distributed."""
    if (weight := frozen_in(tensor)) is not None:
        weight = Shard.blank(weight.map(_outline), len(tensor)) if weight is not tensor else weight
        return FrozenWeight.of(weight.quantized.map(_outline), weight.dtype, weight.arrangement)
    if tensor is None:
        return None
    return torch.empty(
        tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad
    )
