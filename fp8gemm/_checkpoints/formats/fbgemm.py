"""FBGEMM's format: rowwise scales, and a cap on the tokens'."""

from __future__ import annotations

from typing import Any, ClassVar

from ..._formats.granularities import Format
from ..._formats.recipe import check_cap
from ..entry import FileEntry
from .base import CheckpointFormat

_DEFAULT_CAP = 1200.0


class Fbgemm(CheckpointFormat):
    methods = ("fbgemm_fp8",)
    keys = ("activation_scale_ub",)
    suffixes: ClassVar = {"data": ("",), "scale": ("_scale",)}

    def token_options(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {"amax_cap": check_cap(float(settings.get("activation_scale_ub") or _DEFAULT_CAP))}

    def settings_for(self, entries: list[FileEntry]) -> dict[str, Any] | None:
        forms = {(e.weights.format, e.recipe.amax_cap, e.recipe.scale_rounding) for e in entries}
        cap = entries[0].recipe.amax_cap
        if cap is None or forms != {(Format.named("rowwise"), cap, None)}:
            return None
        return {"quant_method": "fbgemm_fp8", "activation_scale_ub": cap}

    def can_hold(self, entry: FileEntry) -> bool:
        return entry.place == "weight"
