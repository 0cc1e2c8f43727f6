"""Reads a folder with an FP8 checkpoint: FineGrainedFP8, FBGEMM-FP8 or compressed-tensors."""

from __future__ import annotations

import itertools
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._problem.formats import FP8_DTYPES
from .._problem.operand import scale_blocks
from .._problem.problem import BLOCK
from .._support.files import read_text

_METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors")
_DEFAULT_FBGEMM_CAP = 1200.0

# What checkpoints call one expert's matrices, by the projection that they are part of.
_EXPERT_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
}


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]  # Those that nothing has taken yet.
    amax_cap: float | None

    def renamed(self, old: str, new: str) -> Checkpoint:
        return self._replace(tensors={k.replace(old, new): t for k, t in self.tensors.items()})

    def is_quantized(self, name: str) -> bool:
        return name in self.tensors and self.tensors[name].dtype in FP8_DTYPES

    def take_weight(self, name: str) -> tuple[Tensor, Tensor]:
        """Weights (..., N, K), and their scale in FP32 with the same number of axes."""
        key = self._scale_key(name)
        if key is None or not self.is_quantized(name):
            raise ValueError(f"the checkpoint has no FP8 {name} with a scale")
        weight, scale = self.tensors.pop(name), self.tensors.pop(key).float()
        self._take_zero_point(f"{name}_zero_point")
        *batch, rows, k = weight.shape
        if batch and scale.shape == (*batch,):
            scale = scale[:, None, None]
        values = scale_blocks(key, scale, rows, k, batch[0] if batch else None)[0]
        return weight, (values.expand(*batch, -1, -1) if batch else values[0]).contiguous()

    def has_experts(self, name: str) -> bool:
        keys = ("down_proj", "0.down_proj.weight", "0.w2.weight")
        return any(self.is_quantized(f"{name}.{key}") for key in keys)

    def take_experts(self, name: str, projection: str, count: int) -> tuple[Tensor, Tensor]:
        """Weights and scales may each be stored for all experts at once, or expert by expert."""
        fused = f"{name}.{projection}"
        self.tensors.pop(f"{fused}_activation_scale", None)
        for parts in _EXPERT_PARTS[projection]:
            layers = [[f"{name}.{i}.{part}" for part in parts] for i in range(count)]
            if not all(self.is_quantized(f"{layer}.weight") for row in layers for layer in row):
                continue
            for layer in itertools.chain(*layers):
                self.take_input_scale(layer)
            if self._scale_key(fused) is None:
                rows = ([self.take_weight(f"{layer}.weight") for layer in row] for row in layers)
                weights, scales = zip(*map(_stack_rows, rows), strict=True)
                return torch.stack(weights), torch.stack(scales)
            each = [torch.cat([self.tensors.pop(f"{x}.weight") for x in row]) for row in layers]
            self.tensors[fused] = torch.stack(each)
        return self.take_weight(fused)

    def take_input_scale(self, layer: str) -> Tensor | None:
        self._take_zero_point(f"{layer}.input_zero_point")
        for key in (f"{layer}.input_scale", f"{layer}.activation_scale"):
            if key in self.tensors:
                if self.tensors[key].numel() != 1:
                    raise ValueError(
                        f"{key} has {self.tensors[key].numel()} elements; it takes one"
                    )
                return self.tensors.pop(key).float().reshape(1, 1)
        return None

    def _scale_key(self, name: str) -> str | None:
        return next((k for k in (f"{name}_scale_inv", f"{name}_scale") if k in self.tensors), None)

    def _take_zero_point(self, key: str) -> None:
        if key in self.tensors and self.tensors.pop(key).float().any():
            raise ValueError(f"{key} is not zero; only symmetric quantisation is supported")


def read_checkpoint(folder: Path) -> Checkpoint:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    cap = _check_settings(folder / "config.json")
    tensors: dict[str, Tensor] = {}
    for path in _weight_files(folder):
        try:
            tensors.update(load_file(path))
        except (OSError, SafetensorError) as error:
            raise ValueError(f"{path}: {error}") from error
    return Checkpoint(tensors, cap)


def _check_settings(path: Path) -> float | None:
    """Returns the cap on activations, if the format has one."""
    settings = _section(path, "quantization_config")
    method = settings.get("quant_method")
    if method not in _METHODS:
        raise ValueError(f"{path}: quant_method is {method!r}; use one of {', '.join(_METHODS)}")
    # The shape of a scale cannot tell all block sizes apart.
    blocks = [settings.get("weight_block_size")]
    for group in (settings.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        if weights and (weights.get("type"), weights.get("num_bits")) != ("float", 8):
            raise ValueError(f"{path}: the weights are not FP8")
        size = weights.get("group_size")
        blocks += [weights.get("block_structure"), [1, size] if size and size > 0 else None]
    for block in blocks:
        if block not in (None, [1, BLOCK], [BLOCK, BLOCK]):
            raise ValueError(
                f"{path}: the blocks are {block}; only 1x128 and 128x128 are supported"
            )
    if method == "fbgemm_fp8":
        return float(settings.get("activation_scale_ub") or _DEFAULT_FBGEMM_CAP)
    return None


def _weight_files(folder: Path) -> list[Path]:
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        return [folder / "model.safetensors"]
    present = {path.name: path for path in folder.iterdir()}
    names = sorted({str(name) for name in _section(index, "weight_map").values()})
    if absent := [name for name in names if name not in present]:
        raise ValueError(f"{index} names {absent[0]!r}, which is not a file beside it")
    return [present[name] for name in names]


def _section(path: Path, name: str) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}: this is not JSON: {error}") from None
    section = content.get(name) if isinstance(content, dict) else None
    if not isinstance(section, dict):
        raise ValueError(f"{path}: it has no {name}")
    return section


def _stack_rows(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Puts matrices one below the other. Scales are repeated where blocks would not line up."""
    lined_up = len(parts) == 1 or all(
        len(weight) == BLOCK * len(scale) and scale.shape[1] > 1 for weight, scale in parts
    )
    scales = []
    for weight, scale in parts:
        rows = len(weight)
        if not lined_up and len(scale) != rows:
            scale = scale.repeat_interleave(rows if len(scale) == 1 else BLOCK, dim=0)[:rows]
        scales.append(scale)
    return torch.cat([weight for weight, _ in parts]), torch.cat(scales)
