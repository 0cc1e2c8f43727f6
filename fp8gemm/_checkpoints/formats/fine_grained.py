"""FineGrainedFP8, as DeepSeek and Qwen publish it."""

from __future__ import annotations

from typing import Any, ClassVar

from ..._formats.granularities import BLOCK, Format
from ..entry import FileEntry
from .base import CheckpointFormat, check_block


class FineGrained(CheckpointFormat):
    methods = ("fp8", "mxfp8")
    lists = ("modules_to_not_convert", "ignored_layers")
    keys = (
        *("fmt", "activation_scheme", "weight_block_size", "scale_fmt", "modules_to_convert"),
        *("expert_dtype", "dequantize", "weight_per_tensor", "act_per_tensor"),
    )
    suffixes: ClassVar = {
        "data": ("",),
        "scale": ("_scale_inv", ".scale", ".qscale_weight"),
        "input_scale": (".activation_scale", "_activation_scale"),
    }

    def check(self, settings: dict[str, Any]) -> None:
        check_block(settings.get("weight_block_size"))
        if (scales := settings.get("scale_fmt")) not in (None, "float", "ue8m0"):
            raise ValueError(f"scale_fmt is {scales!r}; use 'float' or 'ue8m0'")

    def token_options(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {"scale_rounding": "rceil"} if settings.get("scale_fmt") == "ue8m0" else {}

    def token_bits(self, settings: dict[str, Any], names: list[str], weights: Format) -> int | None:
        return 8

    def settings_for(self, entries: list[FileEntry]) -> dict[str, Any] | None:
        if any(entry.is_separated or entry.recipe.tokens == "wide" for entry in entries):
            return None
        forms = {(e.weights.format, e.recipe.static, e.recipe.amax_cap) for e in entries}
        roundings = {entry.recipe.scale_rounding for entry in entries}
        if forms != {(Format.named("128x128"), False, None)} or len(roundings) != 1:
            return None
        settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
        rounding = {"scale_fmt": "ue8m0"} if roundings.pop() else {}
        return settings | {"weight_block_size": [BLOCK, BLOCK]} | rounding
