"""How a checkpoint's names and layouts map onto a model's. transformers knows that for its own."""

from __future__ import annotations

import copy
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Destination(NamedTuple):
    name: str
    converter: Any = None  # If tensors are joined, split or reordered on the way.
    pattern: str = ""


class Names:
    def __init__(self, model: Any, transforms: list[Any] | None = None) -> None:
        if transforms is None and hasattr(model, "all_tied_weights_keys"):
            from transformers.conversion_mapping import get_model_conversion_mapping

            transforms = get_model_conversion_mapping(model)
        self._model, self._own = model, wide_state(model).keys()
        self._renamings = [t for t in transforms or () if not hasattr(t, "operations")]
        self._converters = [t for t in transforms or () if hasattr(t, "operations")]

    def spellings(self, key: str) -> Iterator[str]:
        """What the model might call it, short of converting it."""
        renamed = self._renamed(key)
        for name in (renamed, key, key.replace(".block_sparse_moe.", ".mlp.")):
            yield from self._with_prefixes(name)

    def target(self, key: str) -> Destination | None:
        renamed = self._renamed(key)
        for converter in self._converters:
            name, pattern = converter.rename_source_key(renamed)
            if pattern is not None and (found := _first_in(self._with_prefixes(name), self._own)):
                return Destination(found, converter, pattern)
        return Destination(found) if (found := _first_in(self.spellings(key), self._own)) else None

    def convert(
        self, targets: dict[str, Destination], tensors: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        """For the keys that share a target."""
        name, converter, _ = next(iter(targets.values()))
        if converter is None:
            return {name: tensors[max(targets)]}
        converter = copy.deepcopy(converter)
        for key in sorted(targets, key=_natural_order):
            converter.add_tensor(name, key, targets[key].pattern, lambda key=key: tensors[key])
        with torch.no_grad():
            found = converter.convert(name, model=self._model, config=self._model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in found.items()}

    def _renamed(self, key: str) -> str:
        for renaming in self._renamings:
            key = renaming.rename_source_key(key)[0]
        return key

    def _with_prefixes(self, name: str) -> Iterator[str]:
        yield name
        if prefix := getattr(self._model, "base_model_prefix", ""):
            yield from (name.removeprefix(f"{prefix}."), f"{prefix}.{name}")


def wide_state(model: torch.nn.Module) -> dict[str, Tensor]:
    """The model's own parameters and buffers, by the keys that it would store if it were wide."""
    own = dict(model.named_parameters(remove_duplicate=False)) | dict(
        model.named_buffers(remove_duplicate=False)
    )
    stored = model.state_dict(keep_vars=True)
    for name, layer in model.named_modules():
        for key in getattr(layer, "input_scale_names", ()):
            own.pop(f"{name}.{key}", None)
    return {key: own[key] for key in stored if key in own}


def _first_in(names: Iterator[str], known: Container[str]) -> str | None:
    return next((name for name in names if name in known), None)


def _natural_order(key: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in key.split(".")]
