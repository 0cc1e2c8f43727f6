"""All that knows an older stored form. Each is converted as it loads.

tables, measurements, exports  families went by other words
models 1 and 2, pickled        a layer held its codes and their scales as tensors of their own
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from ._formats.arrangement import Arrangement
from ._formats.frozen import FrozenWeight, part_names, unpacked
from ._formats.inference import read_quantized
from ._formats.recipe import Recipe

_FAMILY_WORDS = {
    "sm89": {"native": "mma_sync", "collective": "mma_sync"},
    "sm90": {"native": "persistent", "decoding": "dequantizing", "streaming": "gemv"},
    "sm100": {"native": "mma_sync", "decoding": "dequantizing"},
    "sm120": {"native": "mma_sync", "decoding": "dequantizing"},
}


def stored_config(fields: Any, arch: str) -> Any:
    if not isinstance(fields, dict) or not isinstance(word := fields.get("family"), str):
        return fields
    return fields | {"family": _FAMILY_WORDS[arch].get(word.strip().lower(), word)}


def stored_correction(correction: Any) -> Any:
    if not isinstance(correction, dict):
        return correction
    return {"gemv" if name == "streaming" else name: row for name, row in correction.items()}


class WideForm(NamedTuple):
    """What pickled experts held, as fp8gemm.nn._experts.WideForm."""

    transposed: bool = False
    interleaved: bool = False
    activation: str | None = None


def pickled_layer(state: dict[str, Any], weight_names: tuple[str, ...]) -> dict[str, Any]:
    if "_recipe" in state:
        return state
    parameters, buffers = state["_parameters"], state["_buffers"]
    word, dtype = state.pop("recipe", "blockwise"), state.pop("_wide_dtype", torch.bfloat16)
    transposed, interleaved, _ = state.pop("_wide_form", WideForm())
    activation = state.pop("activation", None)
    if wide_class := state.pop("_wide_class", None):
        state["wide_class"] = wide_class
        state.pop("_gate", None)
    elif "down_proj" in weight_names:
        state["_activation"] = activation  # Or None, and the gate is the function `_gate`.
    state["arrangements"] = {
        name: Arrangement(transposed, interleaved and name == "gate_up_proj")
        for name in weight_names
    }
    for name in weight_names:
        scale, factor = (buffers.pop(key, None) for key in part_names(name)[1:])
        state["is_trainable"] = scale is None
        if scale is not None:
            codes = buffers.pop(name) if name in buffers else parameters[name]
            weights = read_quantized((name, "its scale"), unpacked(codes.detach()), scale, factor)
            parameters[name] = FrozenWeight.of(weights, dtype, state["arrangements"][name])
            word = weights.format.recipe
    options = {name: state.pop(name, None) for name in ("amax_cap", "scale_rounding")}
    return state | {"_recipe": Recipe(word, **options)}


def pickled_block(state: dict[str, Any]) -> dict[str, Any]:
    derived = ("_activation", "_other_modules")
    return {key: value for key, value in state.items() if key not in derived}
