"""gpt-oss's format: whole stacks of MXFP4 experts, with all other layers wide."""

from __future__ import annotations

from typing import Any, ClassVar

from ..entry import FileEntry, Spelling
from .base import CheckpointFormat


class GptOss(CheckpointFormat):
    methods = ("mxfp4",)
    suffixes: ClassVar = {"data": ("_blocks",), "scale": ("_scales",)}

    def settings_for(self, entries: list[FileEntry]) -> dict[str, Any] | None:
        return {"quant_method": "mxfp4"} if any(map(self.can_hold, entries)) else None

    def can_hold(self, entry: FileEntry) -> bool:
        return (
            entry.is_stack
            and entry.has_bias
            and entry.recipe.weights == "mxfp4"
            and entry.fills_blocks
        )

    def spelling(self, entry: FileEntry) -> Spelling:
        spelling = super().spelling(entry)
        spelling.examples["data"] = spelling.examples["data"].unflatten(2, (-1, 16))
        return spelling
