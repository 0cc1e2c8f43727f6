"""Recognises transformers' stacks of experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._formats.arrangement import Arrangement
from .facts import Finding
from .modules import gate_in

GATED, UNGATED = ("gate_up_proj", "down_proj"), ("up_proj", "down_proj")


def holds_experts(module: Any) -> bool:
    down = getattr(module, "down_proj", None)
    return isinstance(down, Tensor) and down.dim() == 3


def projections_of(module: Any) -> tuple[str, str]:
    return GATED if hasattr(module, GATED[0]) else UNGATED


def is_llama_4s(kind: Any, name: str = "Llama4TextExperts") -> bool:
    """Its experts take a copy of all tokens each, which the router's weights have multiplied."""
    code = getattr(getattr(kind, "forward", None), "__globals__", {}).get("__name__", "")
    return getattr(kind, "__name__", "") == name and code.startswith("transformers.models.llama4")


def arrangements_of(module: Any) -> dict[str, Arrangement] | None:
    """None unless it has two products with an activation between them, and nothing else.
    transformers vouches for that by giving the class a `forward` that any implementation of experts
    may replace."""
    if (known := vars(module).get("arrangements")) is not None:
        return dict(known)
    kind, names = type(module), projections_of(module)
    is_vouched_for = hasattr(kind, "_apply_gate") and hasattr(kind.forward, "__wrapped__")
    if (
        not (is_vouched_for or is_llama_4s(kind))
        or not all(isinstance(getattr(module, name, None), Tensor) for name in names)
        or getattr(module, "has_post_expert_norm", False)
    ):
        return None
    transposed = is_transposed(module)
    first = Arrangement(transposed, gate_of_experts(module, kind).is_interleaved)
    return dict(zip(names, (first, Arrangement(transposed)), strict=True))


def is_transposed(module: Any) -> bool:
    kind = getattr(module, "wide_class", None) or type(module)
    return bool(getattr(module, "is_transposed", False)) or is_llama_4s(kind)


def gate_function(module: Any, kind: Any) -> Callable[[Any, Any], Any]:
    """What that class does between its products. It takes the module, and the first's results."""
    if projections_of(module) == UNGATED:
        return _without_a_gate
    return _gate_by_halves if is_llama_4s(kind) else kind._apply_gate


def gate_of_experts(module: Any, kind: Any) -> Finding:
    return gate_in(module, kind, gate_function(module, kind), projections_of(module) == GATED)


def _without_a_gate(module: Any, values: Any) -> Any:
    return module.act_fn(values)


def _gate_by_halves(module: Any, both: Any) -> Any:
    gate, up = both.chunk(2, dim=-1)
    return module.act_fn(gate) * up
