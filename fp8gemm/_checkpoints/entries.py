"""Takes a model's layers apart into the matrices that a checkpoint has, under their names there."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .._formats.arrangement import Arrangement
from .._formats.joining import rows_of, stacked
from .._formats.quantized import Quantized
from .._fusion.experts import PROJECTIONS, holds_experts
from .entry import FileEntry
from .names import wide_state


class Publisher:
    """transformers knows how its models' tensors are named and cut in published files. It is asked
    about all layers at once, since each question costs it a pass over the model."""

    def __init__(self, model: Any) -> None:
        self._model = model
        modules = dict(model.named_modules())
        outline = {
            key: torch.empty(t.shape, device="meta")
            for key, t in wide_state(model).items()
            if not holds_experts(modules[key.rpartition(".")[0]])
        }
        kept = {id(tensor): key for key, tensor in self.published(outline).items()}
        # Only of the tensors that are no more than renamed.
        self.names = {
            key: kept[id(tensor)] for key, tensor in outline.items() if id(tensor) in kept
        }
        # By module: the name of each place.
        self.experts: dict[str, dict[Hashable, str]] = {
            n: {} for n, m in modules.items() if holds_experts(m)
        }
        self._find_experts(modules)

    def published(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        from transformers.core_model_loading import revert_weight_conversion

        found: dict[str, Tensor] = revert_weight_conversion(self._model, dict(tensors))
        return found

    def _find_experts(self, modules: dict[str, Any]) -> None:
        """Each value of a marker says which module, expert and part it belongs to."""
        places: list[tuple[str, str, tuple[int, int]]] = []
        markers = {}
        for name in self.experts:
            for projection, parts in zip(PROJECTIONS, ((0, 1), (2,)), strict=True):
                count, first = len(modules[name].down_proj), len(places)
                places += (
                    (name, projection, place) for place in itertools.product(range(count), parts)
                )
                numbers = torch.arange(first, len(places), device="cpu")
                markers[f"{name}.{projection}"] = numbers.view(count, len(parts), 1)
        for key, marker in self.published(markers).items():
            name, projection, place = places[int(marker.flatten()[0])]
            if marker.numel() == 1 and key.endswith(".weight"):
                self.experts[name][place] = key
            elif key.endswith(projection):
                self.experts[name][projection] = key

    def entries(self, name: str, layer: Any, state: dict[str, Tensor]) -> list[FileEntry]:
        """None, if the checkpoint has no place where they could go as they are."""
        recipe, prefix = layer.recipe, f"{name}."
        weights = {own: layer.quantized_in(own, state, prefix) for own in layer.weight_names}
        if name not in self.experts:
            key = self.names.get(f"{name}.weight", "")
            if not key.endswith(".weight") or not issubclass(layer.wide_class, torch.nn.Linear):
                return []
            # Tokens beside microscales are left to the reader.
            static = None if recipe.format.is_microscaled else state.get(f"{name}.input_scale")
            return [FileEntry(key, name, "weight", weights["weight"], static, recipe)]
        places, has_bias = self.experts[name], f"{name}.down_proj_bias" in state
        if places.keys() == {*PROJECTIONS}:
            stacks = {p: _in_models_order(weights[p], layer.arrangements[p]) for p in PROJECTIONS}
            return [
                FileEntry(places[p], name, p, stacks[p], None, recipe, has_bias)
                for p in PROJECTIONS
            ]
        if (
            has_bias
            or len(places) != 3 * layer.num_experts
            or any(a.interleaved for a in layer.arrangements.values())
        ):
            return []
        entries = []
        for expert, part in itertools.product(range(layer.num_experts), range(3)):
            matrix = weights[PROJECTIONS[part // 2]].matrix(expert)
            if part < 2:
                matrix = rows_of(
                    matrix, torch.arange(len(matrix.data), device="cpu").chunk(2)[part]
                )
            entries.append(
                FileEntry(places[expert, part], name, (expert, part), matrix, None, recipe)
            )
        return entries


def _in_models_order(stack: Quantized, arrangement: Arrangement) -> Quantized:
    if not arrangement.interleaved:
        return stack
    order = arrangement.to_model(torch.arange(stack.shape[1], device="cpu")[None])[0]
    return stacked([rows_of(stack.matrix(index), order) for index in range(len(stack.data))])
