"""What each published format declares."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from ..._formats.elements import FP4
from ..._formats.granularities import BLOCK, Format
from ..entry import FileEntry, Spelling

WIDE_BITS = 16  # Those of tokens that are not quantised.
_BLOCKS = ([1, BLOCK], [BLOCK, BLOCK], [32, 32], [1, 32], [1, 16])


class CheckpointFormat:
    """It reads and writes a `quantization_config`, and says what its tensors are called."""

    methods: ClassVar[tuple[str, ...]]  # Its values of quant_method.
    lists: ClassVar[tuple[str, ...]] = (
        "modules_to_not_convert",
    )  # The settings that name wide layers.
    keys: ClassVar[tuple[str, ...]] = ()  # Its other settings.
    suffixes: ClassVar[dict[str, tuple[str, ...]]]  # By role. Files are written with the first.

    def check(self, settings: dict[str, Any]) -> None:
        """Raises ValueError for what would make the weights mean something else."""

    def token_options(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Fields of the recipes of layers that find their tokens' scales."""
        return {}

    def token_bits(self, settings: dict[str, Any], names: list[str], weights: Format) -> int | None:
        """For the layer of those names, if its settings say so outside their config_groups."""
        return None

    def settings_for(self, entries: list[FileEntry]) -> dict[str, Any] | None:
        """None unless it is a format for just these."""
        return None

    def can_be_read_into(self, model: Any) -> bool:
        return True

    def can_hold(self, entry: FileEntry) -> bool:
        """So that other programs read it rightly."""
        return entry.fills_blocks and not entry.is_stack

    def spelling(self, entry: FileEntry) -> Spelling:
        data, _, form, _ = weights = entry.weights
        examples = {"data": data, "scale": weights.plain_scale}
        if form.granularity == "tensorwise":
            examples["scale"] = weights.scale.reshape(1)
        if entry.input_scale is not None:
            examples["input_scale"] = entry.input_scale.reshape(1)
        if form.granularity == "nvfp4":
            role = "global_divisor" if "global_divisor" in self.suffixes else "global_scale"
            examples[role] = weights.scale.new_ones(1, dtype=torch.float32)
        examples = {role: _as_file_type(tensor) for role, tensor in examples.items()}
        return Spelling({role: self.suffixes[role][0] for role in examples}, examples, form)

    def leaving_wide(
        self, settings: dict[str, Any], layers: list[str], experts: list[str]
    ) -> dict[str, Any]:
        """`experts` are the single matrices in those of the layers that hold experts."""
        keys = [key for key in self.lists if settings.get(key) is not None] or self.lists[:1]
        return settings | {
            k: list(dict.fromkeys([*(settings.get(k) or ()), *layers])) for k in keys
        }


def check_block(block: Any) -> None:
    """The shape of a scale cannot tell all block sizes apart."""
    if block is not None and list(block) not in _BLOCKS:
        raise ValueError(f"the blocks are {block}; use 128x128, 1x128, 32x32, 1x32 or 1x16")


def word(value: object) -> object:
    """transformers turns some settings into enums."""
    return getattr(value, "value", value)


def _as_file_type(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype in (FP4, torch.float8_e8m0fnu) else tensor
