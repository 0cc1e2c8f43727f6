"""What a layer is to its model: a head, a router, or one of those that engines join."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch

_ROUTER = re.compile(r"(^|\.)(\w*router\w*|\w*expert_gate)(\.|$)")
_JOINED = (
    *(
        ("q_proj", "k_proj", "v_proj"),
        ("query", "key", "value"),
        ("q", "k", "v"),
        ("wq", "wk", "wv"),
    ),
    *(("gate_proj", "up_proj"), ("w1", "w3"), ("wi_0", "wi_1")),
    *(("q_a_proj", "kv_a_proj_with_mqa"), ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a")),
)


def joined_groups(names: Iterable[str]) -> list[list[str]]:
    """Each of a model's layers is in one group, which for most holds nothing else."""
    groups: dict[tuple[str, object], list[str]] = {}
    for name in names:
        owner, _, last = name.removesuffix(".base_layer").rpartition(".")
        groups.setdefault((owner, next((g for g in _JOINED if last in g), last)), []).append(name)
    return list(groups.values())


def sensitive_layers(model: torch.nn.Module) -> dict[torch.nn.Module, str]:
    """Those whose rounding would cost the most, and that other programs expect wide. Each comes
    with what it is."""
    found: dict[Any, str] = {}
    module: Any
    for name, module in model.named_modules():
        children = dict(module.named_children())
        if _ROUTER.search(name):
            found[module] = "routers"
        if "gate" in children and any("expert" in other for other in children):
            found |= dict.fromkeys(children["gate"].modules(), "routers")
        if hasattr(module, "get_output_embeddings") and hasattr(module, "base_model_prefix"):
            heads = [*children.values()] if module.base_model is not module else []
            # An adapter may wrap a head.
            heads += [getattr(head, "base_layer", None) for head in heads]
            if isinstance(last := module.get_output_embeddings(), torch.nn.Module):
                heads += last.modules()
            found |= dict.fromkeys(heads, "output heads")
        attributes = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        kept = [word for each in attributes for word in getattr(module, each, None) or ()]
        for path, layer in module.named_modules() if kept else ():
            if any(f".{word}." in f".{path}." for word in kept):
                found.setdefault(layer, "kept in FP32 by the model")
    return found
