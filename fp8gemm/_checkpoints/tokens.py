"""What a checkpoint does to a layer's tokens, and the recipe that follows on this GPU."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch

from .._core.kernels.base import FIRST_WITH_MICROSCALES
from .._formats.elements import OPERAND_BITS
from .._formats.granularities import Format
from .._formats.recipe import Recipe
from .formats import BY_METHOD
from .formats.base import WIDE_BITS, word


def token_bits(settings: dict[str, Any], names: Iterable[str], weights: Format) -> int:
    """How many bits the settings give to the tokens of a layer that is known by those names."""
    schemes = [
        scheme
        for scheme in (settings.get("config_groups") or {}).values()
        if isinstance(scheme, dict)
        and (scheme.get("weights") or {}).get("num_bits") == OPERAND_BITS[weights.element]
    ]
    method, names = BY_METHOD[str(word(settings["quant_method"]))], list(names)
    if (stated := method.token_bits(settings, names, weights)) is not None or not schemes:
        return stated or (WIDE_BITS if weights.element == "e2m1" else 8)
    named = (each for each in schemes if len(schemes) > 1 and _is_target(each, names))
    general = (each for each in schemes if "Linear" in (each.get("targets") or ()))
    tokens = next(named, next(general, schemes[0])).get("input_activations") or {}
    return int(tokens["num_bits"]) if word(tokens.get("type")) == "float" else WIDE_BITS


def recipe_for(weights: Format, bits: int, has_scale: bool, **options: Any) -> Recipe:
    """Tokens beside microscales stay wide unless the GPU has tensor cores for what is asked.
    `options` are for FP8 tokens whose scales are found."""
    name = weights.recipe
    if bits == WIDE_BITS:
        return Recipe(name, "wide")
    if not weights.is_microscaled:
        return Recipe(name, static=True) if has_scale else Recipe(name, **options)
    if not has_cores_for_microscales():
        return Recipe(name, "fp8" if (name, bits) == ("mxfp4", 8) else "wide")
    if name == "nvfp4":
        return Recipe(name, "nvfp4", static=has_scale) if bits == 4 else Recipe(name)
    return Recipe(name, f"mxfp{bits}")


def has_cores_for_microscales() -> bool:
    return (
        torch.cuda.is_available() and torch.cuda.get_device_capability() >= FIRST_WITH_MICROSCALES
    )


def _is_target(scheme: dict[str, Any], names: list[str]) -> bool:
    return any(
        re.match(target[3:], name) if target.startswith("re:") else target == name
        for target in scheme.get("targets") or ()
        for name in names
    )
