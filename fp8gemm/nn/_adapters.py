"""peft's LoRA on a frozen layer, whose product adds the adapter's result in its epilogue."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

from .._formats.elements import WIDE_DTYPES
from .._ops.dense.apart import project
from .._ops.tokens import as_rows, autocast, like
from .._support.torch_internals import runs_only_its_forward
from ._linear import Linear


def lora_class() -> type | None:
    return getattr(sys.modules.get("peft.tuners.lora.layer"), "Linear", None)


def with_lora(wrapper: Any, x: Any) -> Tensor | None:
    """None unless it has one active adapter of the plain kind, which computes in the type of x."""
    base, names = wrapper.base_layer, wrapper.active_adapters
    if wrapper.disable_adapters or wrapper.merged or len(names) != 1 or type(base) is not Linear:
        return None
    if (name := names[0]) not in wrapper.lora_A or name in wrapper.lora_variant:
        return None
    down, up, call = wrapper.lora_A[name], wrapper.lora_B[name], base.as_call()
    if call is None or type(x) is not Tensor or x.dtype not in WIDE_DTYPES:
        return None
    tokens = autocast(x)
    if (
        type(up) is not torch.nn.Linear
        or up.bias is not None
        or autocast(up.weight).dtype != tokens.dtype
        or not base.can_take(tokens.shape, tokens.dtype)
        or not all(map(runs_only_its_forward, (base, up)))
    ):
        return None
    inner = down(wrapper.lora_dropout[name](x)) * wrapper.scaling[name]
    layer = call.op.check(call.op.defaults | call.arguments | {"x": tokens})
    onto = up(as_rows(inner))
    return like(
        x, project(as_rows(tokens), layer.first[0], layer.dtype, layer.use_fast_accum, onto)
    )
