"""The format of the compressed-tensors library, which llm-compressor writes."""

from __future__ import annotations

import re
from typing import Any, ClassVar

from ..._formats.elements import FP4
from ..._formats.granularities import BLOCK, Format
from ..entry import FileEntry, Spelling
from .base import WIDE_BITS, CheckpointFormat, check_block, word

_PRESETS = {"FP8", "FP8_DYNAMIC", "FP8_BLOCK", "UNQUANTIZED"} | {
    f"{name}{activations}" for name in ("MXFP8", "MXFP4", "NVFP4") for activations in ("", "A16")
}


class CompressedTensors(CheckpointFormat):
    methods = ("compressed-tensors",)
    lists = ("ignore",)
    keys = (
        *("version", "format", "config_groups", "quantization_status", "global_compression_ratio"),
        *("kv_cache_scheme", "transform_config", "sparsity_config"),
    )
    suffixes: ClassVar = {
        "data": ("", "_packed"),
        "scale": ("_scale",),
        "global_divisor": ("_global_scale",),
        "input_scale": (".input_scale",),
        "input_global_scale": (".input_global_scale",),
        "zero_point": ("_zero_point",),
        "input_zero_point": (".input_zero_point",),
        "shape": ("_shape",),
    }

    def check(self, settings: dict[str, Any]) -> None:
        for name, scheme in (settings.get("config_groups") or {}).items():
            if isinstance(scheme, list):
                if name.upper() not in _PRESETS:
                    raise ValueError(f"the preset {name!r} is not FP8 or FP4")
            elif weights := scheme.get("weights"):
                if word(weights.get("type")) != "float" or weights.get("num_bits") not in (4, 8):
                    raise ValueError("the weights are not FP8 or FP4")
                size = weights.get("group_size")
                check_block(weights.get("block_structure"))
                check_block([1, size] if size and size > 0 else None)
        for group in ((settings.get("transform_config") or {}).get("config_groups") or {}).values():
            for place in (use.get("location") for use in group.get("apply", ())):
                if place not in ("weight_input", "weight_output"):
                    raise ValueError(f"transform_config rotates the {place!r} at run time")
        if (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise ValueError("sparsity_config packs the weights in a way that is not supported")
        if settings.get("moe_sparsity_config"):
            raise ValueError("moe_sparsity_config is not supported")

    def token_bits(self, settings: dict[str, Any], names: list[str], weights: Format) -> int | None:
        """A preset's name says it."""
        presets = [
            n.upper() for n, s in settings.get("config_groups", {}).items() if type(s) is list
        ]
        if not presets:
            return None
        return WIDE_BITS if presets[0].endswith("A16") else 4 if "FP4" in presets[0] else 8

    def settings_for(self, entries: list[FileEntry]) -> dict[str, Any] | None:
        by_scheme: dict[tuple[Format, bool, bool], list[FileEntry]] = {}
        for entry in entries:
            recipe, form = entry.recipe, entry.weights.format
            if (
                form.element == "e5m2"
                or recipe.amax_cap
                or (recipe.scale_rounding and not form.is_microscaled)
            ):
                return None
            scheme = form, entry.input_scale is not None, recipe.tokens == "wide"
            by_scheme.setdefault(scheme, []).append(entry)
        groups = [scheme_of(*scheme) for scheme in by_scheme]
        for group, own in zip(groups, by_scheme.values(), strict=True) if groups[1:] else ():
            names = (name for e in own for name in (e.name.removesuffix(".weight"), e.layer))
            group["targets"] = [f"re:{re.escape(name)}$" for name in dict.fromkeys(names)]
        formats = {group["format"] for group in groups}
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        }

    def can_be_read_into(self, model: Any) -> bool:
        """transformers raises for this format if it has to split any of the model's weights, or
        takes our scales for something that the model keeps in FP32."""
        from transformers.conversion_mapping import get_model_conversion_mapping

        if any(name in "weight_scale" for name in model._keep_in_fp32_modules_strict or ()):
            return False
        return all(len(each.target_patterns) == 1 for each in get_model_conversion_mapping(model))

    def can_hold(self, entry: FileEntry) -> bool:
        """transformers misreads the scales of experts with blocks, and those of MXFP8 and NVFP4."""
        is_read = not entry.is_expert or entry.recipe.weights in ("tensorwise", "rowwise", "mxfp4")
        return is_read and super().can_hold(entry)

    def spelling(self, entry: FileEntry) -> Spelling:
        spelling = super().spelling(entry)
        if entry.weights.data.dtype == FP4:
            spelling.suffixes["data"] = "_packed"
        return spelling

    def leaving_wide(
        self, settings: dict[str, Any], layers: list[str], experts: list[str]
    ) -> dict[str, Any]:
        return super().leaving_wide(settings, [*layers, *experts], [])


def scheme_of(form: Format, static: bool, has_wide_tokens: bool = False) -> dict[str, Any]:
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
    group: dict[str, Any] = {"targets": ["Linear"], "format": "float-quantized"}
    if form.is_microscaled:
        nvfp4 = form.recipe == "nvfp4"
        group["format"] = (
            "mxfp8-quantized" if form.recipe == "mxfp8" else f"{form.recipe}-pack-quantized"
        )
        weights: dict[str, Any] = {
            "num_bits": 4 if form.element == "e2m1" else 8,
            "strategy": "tensor_group" if nvfp4 else "group",
            "group_size": form.block_depth,
            "scale_dtype": "torch.float8_e4m3fn" if nvfp4 else "torch.uint8",
        }
        return group | {"weights": fp8 | weights}
    segments: dict[str, Any] = {"strategy": "group", "group_size": BLOCK}
    weights = {
        (0, 0): {"strategy": "tensor"},
        (1, 0): {"strategy": "channel"},
        (1, BLOCK): segments,
    }.get(form[1:], {"strategy": "block", "block_structure": [BLOCK, BLOCK]})
    if has_wide_tokens:
        return group | {"weights": fp8 | weights, "format": "naive-quantized"}
    found = segments if form.has_blocks else {"strategy": "token"}
    tokens = {"strategy": "tensor"} if static else {**found, "dynamic": True}
    return group | {"weights": fp8 | weights, "input_activations": fp8 | tokens}
