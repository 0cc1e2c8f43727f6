"""Recognises transformers' stacks of experts."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .._formats.arrangement import Arrangement
from .modules import gate_of_experts

PROJECTIONS = ("gate_up_proj", "down_proj")


def holds_experts(module: Any) -> bool:
    down = getattr(module, "down_proj", None)
    return isinstance(down, Tensor) and down.dim() == 3


def arrangements_of(module: Any) -> dict[str, Arrangement] | None:
    """None unless it has gated experts and nothing else. transformers vouches for that by giving
    the class a `forward` that any implementation of experts may replace."""
    if (known := vars(module).get("arrangements")) is not None:
        return dict(known)
    if (
        not hasattr(module, "_apply_gate")
        or not hasattr(type(module).forward, "__wrapped__")
        or not all(isinstance(getattr(module, name, None), Tensor) for name in PROJECTIONS)
        or getattr(module, "has_post_expert_norm", False)
    ):
        return None
    transposed = bool(getattr(module, "is_transposed", False))
    first = Arrangement(transposed, gate_of_experts(module, type(module)).is_interleaved)
    return dict(zip(PROJECTIONS, (first, Arrangement(transposed)), strict=True))
