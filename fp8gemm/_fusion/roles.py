"""What a layer is to its model: a head, a router, one that engines join, or part of a block."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

_ROUTER = re.compile(r"(^|\.)(\w*router\w*|\w*expert_gate)(\.|$)")
_CONTAINERS = (torch.nn.ModuleList, torch.nn.ModuleDict, torch.nn.Sequential)
_JOINED = (
    *(
        ("q_proj", "k_proj", "v_proj"),
        ("query", "key", "value"),
        ("q", "k", "v"),
        ("wq", "wk", "wv"),
    ),
    *(("to_q", "to_k", "to_v"), ("add_q_proj", "add_k_proj", "add_v_proj")),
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


def place_among_joined(name: str) -> tuple[int, int]:
    """A key that sorts a module's layers in the order in which they are likely to be called."""
    places = ((number, group.index(name)) for number, group in enumerate(_JOINED) if name in group)
    return next(places, (len(_JOINED), 0))


def sensitive_layers(model: torch.nn.Module) -> dict[torch.nn.Module, str]:
    """Those whose rounding would cost the most, and that other programs expect wide. Each comes
    with what it is."""
    found: dict[Any, str] = {}
    inner_models: set[Any] = set()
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
        if hasattr(module, "register_to_config") and module not in inner_models:
            inner_models |= {*module.modules()}
            found |= dict.fromkeys(_outside_blocks(module), "embedders and final projections")
        attributes = ("_keep_in_fp32_modules", "_keep_in_fp32_modules_strict")
        kept = [word for each in attributes for word in getattr(module, each, None) or ()]
        for path, layer in module.named_modules() if kept else ():
            if any(f".{word}." in f".{path}." for word in kept):
                found.setdefault(layer, "kept in FP32 by the model")
    return found


def _outside_blocks(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Of one of diffusers' models. An embedder may have blocks of its own."""
    for name, child in module.named_children():
        if "embed" in name:
            yield from child.modules()
        elif not isinstance(child, torch.nn.ModuleList):
            yield from (child, *_outside_blocks(child))


def blocks_of(model: torch.nn.Module, is_layer: Callable[[Any], bool]) -> set[torch.nn.Module]:
    """The modules whose calls are worth fusing: the members of a model's stacks, or the model if it
    has none; and any that holds two layers itself, in case a hook keeps the outer one apart."""
    counts: dict[Any, int] = {}  # Of the layers in each module.
    has_stack: dict[Any, bool] = {}

    def count(module: Any) -> int:
        if module not in counts:
            inner = [*map(count, module.children())]
            counts[module] = is_layer(module) + sum(inner)
            has_stack[module] = any(has_stack[child] for child in module.children()) or (
                isinstance(module, _CONTAINERS) and max(inner, default=0) >= 2
            )
        return counts[module]

    def can_be(module: Any) -> bool:
        has_forward = not isinstance(module, torch.nn.ModuleList | torch.nn.ModuleDict)
        return counts[module] >= 2 and has_forward and not hasattr(module, "save_pretrained")

    count(model)
    found = {m for m in model.modules() if can_be(m) and sum(map(is_layer, m.children())) >= 2}
    pending = [(model, False)]
    for module, is_member in pending:
        is_stack = isinstance(module, _CONTAINERS) and has_stack[module]
        if can_be(module) and not is_stack and (is_member or not has_stack[module]):
            found.add(module)
        else:
            pending += ((child, is_stack) for child in module.children())
    return found


def calls_foreign_code(block: torch.nn.Module) -> bool:
    """Whether its classes name a compiled extension, which cannot read a deferred tensor."""
    kinds: set[Any] = {type(module) for module in block.modules()}
    return any(map(_names_foreign_code, kinds))


@functools.cache
def _names_foreign_code(kind: type) -> bool:
    def is_foreign(value: Any) -> bool:
        if isinstance(value, type) and issubclass(value, torch.autograd.Function):
            return True
        name = (
            getattr(value, "__module__", None)
            if inspect.isbuiltin(value)
            else getattr(value, "__name__", None)
        )
        is_compiled = inspect.isbuiltin(value) or (
            inspect.ismodule(value) and str(vars(value).get("__file__")).endswith(".so")
        )
        return is_compiled and str(name).partition(".")[0] not in (
            "torch",
            "None",
            *sys.stdlib_module_names,
        )

    functions = (f for base in kind.__mro__ for f in vars(base).values() if inspect.isfunction(f))
    return any(
        is_foreign(function.__globals__.get(name))
        for function in map(inspect.unwrap, functions)
        if not function.__module__.startswith(("torch.", "fp8gemm."))
        for name in function.__code__.co_names
    )
