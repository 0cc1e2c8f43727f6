"""One matrix of a checkpoint, and the ways in which its tensors are named and shaped there."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats.elements import as_bytes
from .._formats.granularities import Format
from .._formats.joining import Mismatch
from .._formats.quantized import Quantized
from .._formats.recipe import Recipe
from .._support.torch_internals import with_own_storage


class FileEntry(NamedTuple):
    """A matrix to write, or a stack of them."""

    name: str  # What its tensor is called where it is wide.
    layer: str  # The module that holds it.
    place: Hashable  # Within that: its weight's name, or an expert (None for all) and a part.
    weights: Quantized
    input_scale: Tensor | None
    recipe: Recipe
    has_bias: bool = False  # For experts.
    is_separated: bool = False  # Whether readers make a linear layer of each expert's matrix.

    @property
    def is_expert(self) -> bool:
        return self.place != "weight" and not self.is_separated

    @property
    def is_stack(self) -> bool:
        return len(self.weights.shape) == 3

    @property
    def fills_blocks(self) -> bool:
        (*_, rows, k), (_, height, depth) = self.weights.shape, self.weights.format
        return rows % (height or 1) == k % (depth or 1) == 0


class Spelling(NamedTuple):
    """How a file holds an entry. A suffix follows the weight's name, or with a dot its layer's."""

    suffixes: dict[str, str]  # By their tensors' roles.
    # By role too. They give shapes and types, and all but the codes and their scales have values.
    examples: dict[str, Tensor]
    format: Format
    transposed: bool = False

    def tensors(self, entry: FileEntry) -> dict[str, Tensor]:
        """Raises Mismatch if the entry cannot be written so."""
        weights = entry.weights
        factor: Any = weights.global_scale
        given = {"data": weights.data, "scale": _coarsened(weights, self.format)}
        if self.transposed:
            given = {role: tensor.mT for role, tensor in given.items()}
        if factor is not None:
            factor = factor.flatten()[:1] if (factor == factor.flatten()[0]).all() else factor
            role = "global_divisor" if "global_divisor" in self.suffixes else "global_scale"
            was = self.examples.get(role, torch.empty(0)).to(factor.device)
            is_as_read = role == "global_divisor" and torch.equal(
                was.float().reciprocal().flatten(), factor.flatten()
            )
            given[role] = (
                was if is_as_read else factor.reciprocal() if role == "global_divisor" else factor
            )
        if entry.input_scale is not None:
            given["input_scale"] = entry.input_scale
        if given.keys() - self.suffixes.keys():
            raise Mismatch("it has other scales")
        found = self.examples | {
            r: _stored_as(self.examples.get(r, t), t) for r, t in given.items()
        }
        return {key_of(entry.name, self.suffixes[role]): t for role, t in found.items()}


class Origin(NamedTuple):
    """What a layer's checkpoint held besides its weights, so that saving can give that back."""

    checkpoint: Checkpoint
    recipe: Recipe
    spellings: dict[Hashable, Spelling]  # By an entry's place.


class Checkpoint(NamedTuple):
    model_class: str
    settings: dict[str, Any]
    unused: dict[str, Tensor]  # Such as the scales of a KV cache.
    side_files: dict[str, str]


def key_of(name: str, suffix: str) -> str:
    return (name.rpartition(".")[0] if suffix.startswith(".") else name) + suffix


def _coarsened(weights: Quantized, form: Format) -> Tensor:
    """Its scales in that format. Joining matrices may have repeated them row by row."""
    scale, own = weights.plain_scale, weights.format
    if own._replace(block_rows=form.block_rows) != form or own.block_rows not in (
        1,
        form.block_rows,
    ):
        raise Mismatch("it has another format")
    if own == form:
        return scale
    step = form.block_rows or scale.shape[-2]
    coarse = scale[..., ::step, :]
    again = as_bytes(lambda rows: rows.repeat_interleave(step, -2), coarse)[
        ..., : scale.shape[-2], :
    ]
    if not torch.equal(again.float(), scale.float()):
        raise Mismatch("its scales differ from row to row")
    return coarse


def _stored_as(example: Tensor, tensor: Tensor) -> Tensor:
    """A scale that the file's type cannot hold any more stays in FP32."""
    if tensor.numel() != example.numel():
        raise Mismatch("it has another shape")
    if tensor.itemsize != 1:
        narrow = tensor.to(torch.float8_e8m0fnu if example.itemsize == 1 else example.dtype)
        tensor = narrow if torch.equal(narrow.to(tensor.dtype), tensor) else tensor
    if tensor.itemsize == 1 and example.itemsize == 1:
        # A part of a stack would be taken for a tied weight, and copied.
        own = with_own_storage(tensor.view(torch.uint8).contiguous().flatten())
        return own.view(example.shape).view(example.dtype)
    tensor = tensor.to(example.dtype) if tensor.itemsize == 1 else tensor
    return tensor.reshape(example.shape).clone(memory_format=torch.contiguous_format)
