"""NVIDIA ModelOpt's format."""

from __future__ import annotations

from typing import Any, ClassVar

from ..._formats.granularities import Format
from ..entry import FileEntry
from .base import WIDE_BITS, CheckpointFormat

# The bits of each algorithm's tokens. Engines quantise them beside FP8_PB_WO, despite its name.
_TOKEN_BITS = {
    **dict.fromkeys(
        ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "W4A8_MXFP4_FP8"), 8
    ),
    **{"NVFP4": 4, "MXFP4": 4, "W4A8_NVFP4_FP8": 8},
    **dict.fromkeys(("W4A16_NVFP4", "W4A16_MXFP4"), WIDE_BITS),
}
_ALGORITHMS = {None, "MIXED_PRECISION", *_TOKEN_BITS}


class ModelOpt(CheckpointFormat):
    """It is written for NVFP4 experts. In compressed-tensors' format, transformers would read those
    without their global scales; in this one it finds that their shapes differ, and raises."""

    methods = ("modelopt", "modelopt_fp8", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed")
    lists = ("ignore", "exclude_modules")
    keys = (
        "quant_algo",
        "quant_library",
        "producer",
        "group_size",
        "kv_cache_quant_algo",
        "quantized_layers",
    )
    suffixes: ClassVar = {
        "data": ("",),
        "scale": ("_scale",),
        "global_scale": ("_scale_2",),
        "input_scale": (".input_scale", "_input_scale"),
    }

    def check(self, settings: dict[str, Any]) -> None:
        """Each layer of a mix shows its format in its tensors, if the model has any use for it."""
        if (algorithm := settings.get("quant_algo")) not in _ALGORITHMS:
            raise ValueError(f"quant_algo is {algorithm!r}, which is not supported")

    def token_bits(self, settings: dict[str, Any], names: list[str], weights: Format) -> int | None:
        layers = settings.get("quantized_layers") or {}
        own = next((layers[name] for name in names if name in layers), settings)
        return _TOKEN_BITS.get(str(own.get("quant_algo")))

    def settings_for(self, entries: list[FileEntry]) -> dict[str, Any] | None:
        if not any(entry.is_expert and self.can_hold(entry) for entry in entries):
            return None
        return {"quant_method": "modelopt", "quant_algo": "W4A16_NVFP4", "group_size": 16}

    def can_hold(self, entry: FileEntry) -> bool:
        return entry.recipe.weights == "nvfp4" and super().can_hold(entry)

    def leaving_wide(
        self, settings: dict[str, Any], layers: list[str], experts: list[str]
    ) -> dict[str, Any]:
        settings = super().leaving_wide(settings, layers, experts)
        if mixed := settings.get("quantized_layers"):
            settings["quantized_layers"] = {k: v for k, v in mixed.items() if k not in layers}
        return settings
