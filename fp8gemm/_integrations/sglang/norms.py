"""The norms of SGLang's Llama as our `normalize`, which also quantises for the next layer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._ops.dense.op import LINEAR
from ..._ops.norm.calls import normalize
from ..._ops.norm.check import Norm
from ..engines import Admission, batches, decline_if, on_meta
from . import linear, mlp

# Nothing but one product reads what each of their norms returns.
CLASSES = ("sglang.srt.models.llama.LlamaDecoderLayer",)

_Run = Callable[[Tensor, Tensor | None, Norm], tuple[linear.Tokens, Tensor]]


def take_over(block: Any, admission: Admission) -> None:
    """Its MLP has been offered to `mlp`, which serves only a single rank."""
    layers, norms = _layers_of(block), (block.input_layernorm, block.post_attention_layernorm)
    if linear.is_served(layers[0]) and mlp.is_served(block.mlp):
        for norm, reader in zip(norms, layers[:2], strict=True):
            run = functools.partial(_run, "1x128" if linear.blocks_of(reader) else "rowwise")
            rehearse = functools.partial(_rehearse, run, reader)
            if admission.admit("norms", rehearse, f"before {linear.settings_of(reader)}")[0]:
                norm.forward = functools.partial(_forward, norm.forward, run, norm, block, layers)


def _layers_of(block: Any) -> tuple[Any, ...]:
    return block.self_attn.qkv_proj, block.mlp.gate_up_proj, block.mlp.down_proj


def _forward(
    theirs: Callable[..., Any],
    run: _Run,
    norm: Any,
    block: Any,
    layers: tuple[Any, ...],
    x: Tensor,
    residual: Tensor | None = None,
    post_residual_addition: Tensor | None = None,
    **named: Any,
) -> Any:
    # Adapters replace the layers after loading, and need wide tokens.
    if _layers_of(block) != layers or x.dim() != 2 or post_residual_addition is not None or named:
        return theirs(x, residual, post_residual_addition, **named)
    tokens, total = run(x, residual, Norm(norm.weight, eps=norm.variance_epsilon))
    return tokens if residual is None else (tokens, total)


def _run(
    granularity: str, x: Tensor, residual: Tensor | None, norm: Norm
) -> tuple[linear.Tokens, Tensor]:
    data, scale, total = normalize(x, norm, granularity, residual=residual)
    return linear.Tokens(data, scale, x.dtype), total


def _rehearse(run: _Run, reader: Any) -> None:
    arguments = on_meta(linear.arguments_of(reader))
    decline_if((arguments["input_scale"] is not None, "their tokens have a fixed scale"))
    for x in batches(arguments["weight"].shape[1], reader.params_dtype):
        LINEAR.by_name(run(x, x, Norm(x[0]))[0]._asdict() | arguments)
