"""Reads a `quantization_config`. Which layers are quantised, and how, shows in the tensors; this
finds what does not show there, and refuses what would make them mean something else."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .._core.problem import BLOCK
from .._ops.quantize.check import check_cap
from .files import read_object

METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "mxfp4", "mxfp8")
_DEFAULT_FBGEMM_CAP = 1200.0
_BLOCKS = ([1, BLOCK], [BLOCK, BLOCK], [1, 32], [1, 16])
_PRESETS = {"FP8", "FP8_DYNAMIC", "FP8_BLOCK", "UNQUANTIZED"} | {
    f"{name}{activations}" for name in ("MXFP8", "MXFP4", "NVFP4") for activations in ("", "A16")
}
_ALGORITHMS = {None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "NVFP4"}
_ALGORITHMS |= {"W4A16_NVFP4", "MIXED_PRECISION"}
_KNOWN_KEYS = {
    *("quant_method", "quant_algo", "quant_library", "producer", "version", "fmt", "format"),
    *("activation_scheme", "activation_scale_ub", "weight_block_size", "scale_fmt", "group_size"),
    *("modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "expert_dtype"),
    *("exclude_modules", "config_groups", "quantization_status", "global_compression_ratio"),
    *("kv_cache_scheme", "kv_cache_quant_algo", "transform_config", "sparsity_config"),
    *("dequantize", "quantized_layers", "weight_per_tensor", "act_per_tensor"),
}


class Settings(NamedTuple):
    """How activations are quantised, where they have no scale of their own."""

    amax_cap: float | None = None
    scale_rounding: str | None = None


def find_settings(folder: Path) -> tuple[dict[str, Any], Path]:
    """And the file that has them."""
    config = read_object(path := folder / "config.json")
    for section in (config, config.get("text_config")):
        if isinstance(section, dict) and isinstance(section.get("quantization_config"), dict):
            return section["quantization_config"], path
    if (modelopt := folder / "hf_quant_config.json").exists():
        section = read_object(modelopt).get("quantization")
        if isinstance(section, dict):
            return {"quant_method": "modelopt", **section}, modelopt
    raise ValueError(f"{path}: it has no quantization_config")


def check_settings(given: dict[str, Any], source: object) -> Settings:
    try:
        settings = _check(given)
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None
    except (AttributeError, TypeError) as error:
        raise ValueError(f"{source}: the quantization_config is malformed: {error}") from None
    if unknown := sorted(str(key) for key in given if given[key] and key not in _KNOWN_KEYS):
        warnings.warn(f"{source}: fp8gemm does not know the setting {unknown[0]!r}", stacklevel=2)
    schemes = [s for s in (given.get("config_groups") or {}).values() if isinstance(s, dict)]
    rounded = (given.get("kv_cache_scheme"), given.get("kv_cache_quant_algo"))
    if any(rounded) or any(scheme.get("output_activations") for scheme in schemes):
        warnings.warn(f"{source}: the cache and the layers' outputs stay wide", stacklevel=2)
    return settings


def has_float_weights(given: dict[str, Any]) -> bool:
    """compressed-tensors also holds integers, which are another library's business."""
    groups = given.get("config_groups") or {}
    weights = [scheme.get("weights") for scheme in groups.values() if isinstance(scheme, dict)]
    return all(not each or _word(each.get("type")) == "float" for each in weights) and (
        given.get("quant_method") != "compressed-tensors"
        or (any(weights) and _word(given.get("quantization_status")) in ("compressed", "frozen"))
    )


def _word(value: object) -> object:
    return getattr(value, "value", value)


def _check(given: dict[str, Any]) -> Settings:
    method = _word(given.get("quant_method") or given.get("quant_library"))
    if method not in METHODS:
        raise ValueError(f"quant_method is {method!r}; use one of {', '.join(METHODS)}")
    algorithms = (given, *(given.get("quantized_layers") or {}).values())
    if strange := [a["quant_algo"] for a in algorithms if a.get("quant_algo") not in _ALGORITHMS]:
        raise ValueError(f"quant_algo is {strange[0]!r}, which is not supported")
    # The shape of a scale cannot tell all block sizes apart.
    for block in (given.get("weight_block_size"), *_blocks_of(given.get("config_groups") or {})):
        if block is not None and list(block) not in _BLOCKS:
            raise ValueError(f"the blocks are {block}; use 128x128, 1x128, 1x32 or 1x16")
    for group in ((given.get("transform_config") or {}).get("config_groups") or {}).values():
        for place in (use.get("location") for use in group.get("apply", ())):
            if place not in ("weight_input", "weight_output"):
                raise ValueError(f"transform_config rotates the {place!r} at run time")
    if (given.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise ValueError("sparsity_config packs the weights in a way that is not supported")
    if given.get("moe_sparsity_config"):
        raise ValueError("moe_sparsity_config is not supported")
    if (scales := given.get("scale_fmt")) not in (None, "float", "ue8m0"):
        raise ValueError(f"scale_fmt is {scales!r}; use 'float' or 'ue8m0'")
    if method == "fbgemm_fp8":
        return Settings(check_cap(float(given.get("activation_scale_ub") or _DEFAULT_FBGEMM_CAP)))
    return Settings(scale_rounding="rceil" if scales == "ue8m0" else None)


def _blocks_of(groups: dict[str, Any]) -> Iterator[list[int] | None]:
    for name, scheme in groups.items():
        if isinstance(scheme, list):
            if name.upper() not in _PRESETS:
                raise ValueError(f"the preset {name!r} is not FP8 or FP4")
        elif weights := scheme.get("weights"):
            if _word(weights.get("type")) != "float" or weights.get("num_bits") not in (4, 8):
                raise ValueError("the weights are not FP8 or FP4")
            size = weights.get("group_size")
            yield weights.get("block_structure")
            yield [1, size] if size and size > 0 else None
