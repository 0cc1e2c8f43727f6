"""SGLang's gated MLPs as our `gated_mlp`, which has the gate in its first product's epilogue."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._ops.dense.op import GATED_MLP
from ..engines import Admission, batches, decline_if, on_meta
from . import linear

# Their forward does nothing else.
CLASSES = tuple(
    f"sglang.srt.models.{name}"
    for name in ("llama.LlamaMLP", "qwen2.Qwen2MLP", "qwen2_moe.Qwen2MoeMLP")
)


def take_over(mlp: Any, admission: Admission) -> None:
    """Its two layers have been offered to `linear`."""
    layers = mlp.gate_up_proj, mlp.down_proj
    if all(map(linear.is_served, layers)):
        settings = repr([linear.settings_of(layer) for layer in layers])
        if admission.admit("whole MLPs", lambda: _rehearse(layers), settings)[0]:
            mlp.forward = functools.partial(_forward, mlp.forward, mlp, layers)


def is_served(mlp: Any) -> bool:
    return getattr(mlp.forward, "func", None) is _forward


def _forward(
    theirs: Callable[..., Tensor], mlp: Any, layers: Any, x: Any, *more: Any, **named: Any
) -> Any:
    # Adapters replace the layers after loading.
    if (mlp.gate_up_proj, mlp.down_proj) != layers or (tokens := linear.tokens_of(x)) is None:
        return theirs(x, *more, **named)
    return _run(tokens, *map(linear.arguments_of, layers))


def _run(tokens: dict[str, Any], first: dict[str, Any], second: dict[str, Any]) -> Any:
    arguments = {**tokens, "use_fast_accum": True}
    for name, own in (("gate_up", first), ("down", second)):
        arguments[name], arguments[f"{name}_scale"] = own["weight"], own["weight_scale"]
        arguments[f"{name}_input_scale"] = own["input_scale"]
    return GATED_MLP.by_name(arguments)


def _rehearse(layers: Any) -> None:
    decline_if(
        (torch.distributed.get_world_size() > 1, "their layers may have to exchange results"),
        (any(layer.bias is not None for layer in layers), "they have biases"),
    )
    first, second = (on_meta(linear.arguments_of(layer)) for layer in layers)
    for x in batches(first["weight"].shape[1], layers[0].params_dtype):
        _run({"x": x}, first, second)
