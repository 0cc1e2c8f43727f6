"""The arguments that MLPs take in pairs: one for each product."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from .._core.runtime import copies
from .._core.runtime.declaration import Input, Need
from .._formats.elements import WIDE_DTYPES

Pair = tuple[Tensor | None, Tensor | None]


def by_name(
    biases: Pair | None,
    global_scales: Pair | None,
    input_scales: Pair | None,
    first: str = "gate_up",
) -> dict[str, Tensor | None]:
    """As the inputs that `paired_inputs` declares."""
    found: dict[str, Tensor | None] = {}
    if biases is not None:
        found[f"{first}_bias"], found["down_bias"] = _pair("biases", biases)
    if global_scales is not None:
        found[f"{first}_global_scale"], found["down_global_scale"] = _pair(
            "global_scales", global_scales
        )
    if input_scales is not None:
        found[f"{first}_input_scale"], found["down_input_scale"] = _pair(
            "input_scales", input_scales
        )
    return found


def paired_inputs(global_need: Need | None = None, first: str = "gate_up") -> Iterator[Input]:
    needs = {"bias": None, "global_scale": global_need, "input_scale": copies.CONTIGUOUS_FP32}
    for suffix, need in needs.items():
        for name in (first, "down"):
            yield Input(f"{name}_{suffix}", WIDE_DTYPES, need, optional=True)


def _pair(name: str, given: Pair) -> Pair:
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise TypeError(f"{name} is a {type(given).__name__}; use a pair, one for each product")
    return given
