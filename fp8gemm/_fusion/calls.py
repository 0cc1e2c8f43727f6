"""Calls of the dense ops, and how several become one. Their tensors may be stand-ins."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from .._ops.dense.op import GATED_MLP, LINEAR, MLP, QKV_LINEAR, DenseOp

MOST_JOINED = len(QKV_LINEAR.first_names)
_OPTIONS = ("amax_cap", "scale_rounding", "use_fast_accum", "activations")
_RENAMED = {
    name: [
        *(("weight", name), ("weight_scale", f"{name}_scale")),
        *((each, f"{name}_{each}") for each in ("bias", "global_scale", "input_scale")),
    ]
    for name in (*QKV_LINEAR.first_names, *GATED_MLP.first_names, "down")
}


class Call(NamedTuple):
    """All of a call but its tokens, and what goes before and after it."""

    op: DenseOp
    arguments: dict[str, Any]
    form: Hashable | None  # Products with equal ones can be parts of one call.
    layers: tuple[Any, ...] = ()


def joined(calls: Sequence[Call]) -> Call | None:
    """Products of the same tokens."""
    return _combined(QKV_LINEAR, QKV_LINEAR.first_names, calls, {})


def as_mlp(calls: Sequence[Call], activation: str, is_gated: bool) -> Call | None:
    """The first product or the first two, and the last."""
    op = GATED_MLP if is_gated else MLP
    names = (*op.first_names[: len(calls) - 1], "down")
    return _combined(op, names, calls, {"activation": activation})


def _combined(
    op: DenseOp, names: Sequence[str], calls: Sequence[Call], arguments: dict[str, Any]
) -> Call | None:
    form = calls[0].form
    layers: list[Any] = []
    for name, (own_op, own, own_form, own_layers) in zip(names, calls, strict=False):
        if own_op is not LINEAR or form is None or own_form != form:
            return None
        for old, new in _RENAMED[name]:
            if (tensor := own.get(old)) is not None:
                arguments[new] = tensor
        # Products that share their tokens could not each have a fixed scale for them.
        if (
            own.get("input_scale") is not None
            and name != "down"
            and len(calls) > 1 + (op is not QKV_LINEAR)
        ):
            return None
        layers += own_layers
    for option in _OPTIONS:
        arguments[option] = calls[0].arguments[option]
    return Call(op, arguments, form, tuple(layers))
