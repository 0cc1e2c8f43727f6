"""Trains weights that are DTensors. Each rank multiplies its own shards, with scales of its own,
and DTensor does all the communication."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ..._support.layout import contiguous_strides


def on_shards(run: Callable[..., Tensor], x: Any, weight: Any, bias: Any) -> Tensor:
    """For a linear layer, which `run(x, weight, bias)` computes."""
    from torch.distributed.tensor import Partial, Replicate, Shard

    if not hasattr(x, "placements") or not hasattr(weight, "placements"):
        raise TypeError("x and the weights must both be DTensors, or neither")
    mesh, last = weight.device_mesh, x.dim() - 1

    def roles(weights: Any, tokens: Any) -> tuple[Any, ...]:
        """For one mesh axis, the places of x, the weights and the result. Those of the first two's
        gradients follow."""
        if weights.is_shard(0):
            return Replicate(), weights, Shard(last), Partial(), weights
        if weights.is_shard(1):
            return Shard(last), weights, Partial(), Shard(last), weights
        if tokens.is_shard() and not tokens.is_shard(last):
            return tokens, Replicate(), tokens, tokens, Partial()
        return (Replicate(),) * 5

    places = [*zip(*map(roles, weight.placements, x.placements), strict=True)]
    is_summed = any(place.is_partial() for place in places[2])
    local = run(
        x.redistribute(mesh, places[0]).to_local(grad_placements=places[3]),
        weight.redistribute(mesh, places[1]).to_local(grad_placements=places[4]),
        None
        if bias is None or is_summed
        else bias.redistribute(mesh, places[1]).to_local(grad_placements=places[4]),
    )
    shape = (*x.shape[:-1], weight.shape[0])
    result: Tensor = x.from_local(
        local, mesh, places[2], shape=shape, stride=contiguous_strides(shape)
    )
    return result + bias.to(result.dtype) if is_summed and bias is not None else result


def on_own_experts(
    run: Callable[..., Tensor], tokens: Sequence[Any], stacks: Sequence[Any]
) -> Tensor:
    """For experts that are divided among the ranks of one mesh axis, which all have the same
    `(x, ids, shares)`. `run` takes those, and then this rank's part of the stacks."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    mesh = stacks[0].device_mesh
    if any(t is not None and getattr(t, "placements", ()) != (Shard(0),) for t in stacks):
        raise ValueError("experts' weights and biases must all be Shard(0) on one mesh axis")
    if len(stacks[0]) % mesh.size():
        raise ValueError(f"{len(stacks[0])} experts cannot be divided among {mesh.size()} ranks")

    def local(tensor: Any) -> Any:
        whole = tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh)
        return whole.redistribute(mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    (x, ids, shares), own = map(local, tokens), [t if t is None else t.to_local() for t in stacks]
    sums = run(x, ids - mesh.get_local_rank() * len(stacks[0]) // mesh.size(), shares, *own)
    result = DTensor.from_local(sums, mesh, [Partial()])
    return result if isinstance(tokens[0], DTensor) else result.full_tensor()
