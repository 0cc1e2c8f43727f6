"""Reads a `quantization_config`. Which layers are quantised, and how, shows in the tensors; this
finds what does not show there, and refuses what would make them mean something else."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from .._support.files import read_text
from .files import Unserved, read_object
from .formats import BY_METHOD, FORMATS
from .formats.base import word

SIDE_FILE = "hf_quant_config.json"
_KNOWN_KEYS = {"quant_method", *(key for each in FORMATS for key in (*each.keys, *each.lists))}


def find_settings(folder: Path) -> tuple[dict[str, Any], Path]:
    """And the file that has them."""
    config = read_object(path := folder / "config.json")
    for section in (config, config.get("text_config")):
        if isinstance(section, dict) and isinstance(section.get("quantization_config"), dict):
            return in_one_form(section["quantization_config"]), path
    if (modelopt := folder / SIDE_FILE).exists():
        return in_one_form(read_object(modelopt)), modelopt
    raise ValueError(f"{path}: it has no quantization_config")


def in_one_form(given: dict[str, Any]) -> dict[str, Any]:
    """ModelOpt may leave out the method, and put the rest into a section of its own."""
    if isinstance(inner := given.get("quantization"), dict):
        given = {key: value for key, value in given.items() if key != "quantization"} | inner
    is_modelopts = "quant_algo" in given or given.get("quant_library") == "modelopt"
    return {"quant_method": "modelopt"} | given if is_modelopts else given


def check_settings(given: dict[str, Any], source: object) -> dict[str, Any]:
    """Returns the fields that they give to the recipes of layers that find their tokens' scales."""
    try:
        method = word(given.get("quant_method"))
        if method not in BY_METHOD:
            raise ValueError(f"quant_method is {method!r}; use one of {', '.join(BY_METHOD)}")
        for each in FORMATS:  # Files borrow each other's settings.
            each.check(given)
        options = BY_METHOD[str(method)].token_options(given)
    except ValueError as error:
        raise Unserved(f"{source}: {error}") from None
    except (AttributeError, TypeError) as error:
        raise Unserved(f"{source}: the quantization_config is malformed: {error}") from None
    if unknown := sorted(str(key) for key in given if given[key] and key not in _KNOWN_KEYS):
        warnings.warn(f"{source}: fp8gemm does not know the setting {unknown[0]!r}", stacklevel=2)
    schemes = [s for s in (given.get("config_groups") or {}).values() if isinstance(s, dict)]
    rounded = (given.get("kv_cache_scheme"), given.get("kv_cache_quant_algo"))
    if any(rounded) or any(scheme.get("output_activations") for scheme in schemes):
        warnings.warn(f"{source}: the cache and the layers' outputs stay wide", stacklevel=2)
    return options


def has_float_weights(given: dict[str, Any]) -> bool:
    """compressed-tensors also holds integers, which are another library's business."""
    groups = given.get("config_groups") or {}
    weights = [scheme.get("weights") for scheme in groups.values() if isinstance(scheme, dict)]
    return all(not each or word(each.get("type")) == "float" for each in weights) and (
        given.get("quant_method") != "compressed-tensors"
        or (any(weights) and word(given.get("quantization_status")) in ("compressed", "frozen"))
    )


def side_files(folder: Path) -> dict[str, str]:
    return {path.name: read_text(path) for path in [folder / SIDE_FILE] if path.exists()}
