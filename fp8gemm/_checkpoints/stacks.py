"""Builds a layer's stacks of experts from a checkpoint, which may cut them up in several ways.

A *place* is a projection's name, for a whole stack; or an expert and a part, where the expert is
None for a stack of just that part.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Container
from typing import Any

import torch

from .._formats.joining import one_below_another, rows_of, stacked
from .._formats.quantized import Quantized
from .._fusion.experts import arrangements_of
from .files import Files, Unserved
from .names import Destination, Names
from .stored import Read, Stored

# The gate, the up projection and the down one are parts 0, 1 and 2.
PARTS = {"gate_up_proj": (0, 1), "up_proj": (1,), "down_proj": (2,)}
_NUMBERS = {"gate_proj": 0, "up_proj": 1, "down_proj": 2, "w1": 0, "w3": 1, "w2": 2}
_KEY = re.compile(rf"(.*)\.(?:(\d{{1,9}})\.({'|'.join(_NUMBERS)})\.weight|({'|'.join(PARTS)}))")


def place_of(
    key: str, target: Destination | None, names: Names, modules: Container[str]
) -> tuple[str, Any] | None:
    """Which of those modules a weight is for, and its place there."""
    for name in names.spellings(key):
        if (match := _KEY.fullmatch(name)) and match[1] in modules:
            return match[1], match[4] or (int(match[2]), _NUMBERS[match[3]])
    owner, _, projection = target.name.rpartition(".") if target else ("", "", "")
    part = _NUMBERS.get(key.removesuffix(".weight").rpartition(".")[2])
    if owner in modules and projection == "gate_up_proj" and part in (0, 1):
        return owner, (None, part)
    return None


def has_separate_wide_experts(files: Files) -> bool:
    return any(
        key.endswith(".experts.0.down_proj.weight") and tensor.itemsize > 1
        for key, tensor in files.tensors.items()
    )


class Stacks:
    """`note` is told how each place is spelt."""

    def __init__(self, module: Any, places: dict[Any, Stored], note: Callable[..., None]) -> None:
        self.source, self._module = next(iter(places.values())), module
        self._places, self._note = places, note
        self._arrangements = arrangements_of(module) or {}
        self._count, *sizes = module.down_proj.shape
        hidden, width = sizes[:: -1 if self._arrangements["down_proj"].transposed else 1]
        self._shapes = {
            name: (hidden, width) if name == "down_proj" else (len(PARTS[name]) * width, hidden)
            for name in self._arrangements
        }
        numbers = {number for name in self._shapes for number in PARTS[name]}
        for place, stored in places.items():
            if isinstance(place, tuple) and (place[0] or 0) >= self._count:
                raise stored.error("data", f"is beyond the model's {self._count} experts")
            if place not in self._shapes and place[1] not in numbers:
                raise stored.error("data", "is no part of the model's experts")
        self._biases = self._find_biases()
        self.keys = [
            *(key for each in places.values() for key in each.keys.values()),
            *self._biases,
        ]

    def build(self, read: Read) -> dict[str, Any]:
        """By their names in the module."""
        tensors: dict[str, Any] = {}
        for name, shape in self._shapes.items():
            matrices, own = self._matrices(name, read), self._places.get(name, self.source)
            own.check_shape((len(matrices), *matrices[0].shape), (self._count, *shape))
            tensors[name] = stacked(matrices)
        for key, name in self._biases.items():
            bias, wanted = read(key), getattr(self._module, name)
            if bias.shape != wanted.shape:
                raise self.source.files.error(key, f"has shape {tuple(bias.shape)}")
            arrangement = self._arrangements[name.removesuffix("_bias")]
            tensors[name] = arrangement.to_kernels(bias).to(wanted.dtype)
        return tensors

    def _matrices(self, name: str, read: Read) -> list[Quantized]:
        """One for each expert, with its rows in the kernels' order."""
        whole = self._places.get(name)
        if whole is not None and "data" in whole.keys:
            return self._from_whole(name, whole, read)
        experts = [None] if (None, PARTS[name][0]) in self._places else range(self._count)
        rows = [[(expert, part) for part in PARTS[name]] for expert in experts]
        if not all(p in self._places and "data" in self._places[p].keys for r in rows for p in r):
            problem = f"is quantised, but not every expert's {name} is there too"
            raise self.source.error("data", problem, Unserved)
        if whole is not None:  # transformers saves codes expert by expert, and scales all at once.
            data = torch.stack(
                [torch.cat([self._places[p].data(read, 2) for p in r]) for r in rows]
            )
            key = self._places[rows[0][0]].keys["data"]
            joined = whole._replace(keys=whole.keys | {"data": key})
            return joined.matrices(lambda each: data if each == key else read(each), 3)
        return [
            one_below_another(parts)
            for row in rows
            for parts in zip(*(self._read(place, read) for place in row), strict=True)
        ]

    def _read(self, place: tuple[int | None, int], read: Read) -> list[Quantized]:
        matrices = self._places[place].matrices(read, 3 if place[0] is None else 2)
        self._note(place, self._places[place], matrices[0].format)
        return matrices

    def _from_whole(self, name: str, whole: Stored, read: Read) -> list[Quantized]:
        transposed, arrangement = self._is_transposed(), self._arrangements[name]
        matrices = whole.matrices(read, 3, transposed)
        self._note(name, whole, matrices[0].format, transposed)
        if not arrangement.interleaved:
            return matrices
        if not transposed and not whole.keys["data"].endswith("_blocks"):
            raise whole.error("data", "has its rows in an order that is not known", Unserved)
        order = arrangement.to_kernels(torch.arange(len(matrices[0].data), device="cpu")[None])[0]
        return [rows_of(matrix, order) for matrix in matrices]

    def _is_transposed(self) -> bool:
        """Where both projections are square, they lie as the model has them."""
        stacks = [
            (self.source.files.tensors[self._places[name].keys["data"]], shape)
            for name, shape in self._shapes.items()
            if name in self._places and "data" in self._places[name].keys and len({*shape}) == 2
        ]
        if not stacks:
            return self._arrangements["down_proj"].transposed
        return any(t.is_floating_point() and t.shape[1:] == shape[::-1] for t, shape in stacks)

    def _find_biases(self) -> dict[str, str]:
        """Keys, and the names of what they fill."""
        owner, found = min(self.source.keys.values()).rpartition(".")[0], {}
        for name in (f"{projection}_bias" for projection in self._shapes):
            if getattr(self._module, name, None) is not None:
                if (key := f"{owner}.{name}") not in self.source.files.tensors:
                    raise self.source.error("data", f"lacks its {name}")
                found[key] = name
        return found
