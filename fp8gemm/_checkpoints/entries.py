"""Takes a model's layers apart into the matrices that a checkpoint has, under their names there."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor

from .._formats.arrangement import Arrangement
from .._formats.joining import rows_of, stacked
from .._formats.quantized import Quantized
from .._fusion.experts import holds_experts, is_llama_4s, projections_of
from .entry import FileEntry
from .names import wide_state
from .stacks import PARTS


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
        self.experts: dict[str, dict[Any, str]] = {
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
            for projection in projections_of(modules[name]):
                parts, count, first = PARTS[projection], len(modules[name].down_proj), len(places)
                places += (
                    (name, projection, place) for place in itertools.product(range(count), parts)
                )
                numbers = torch.arange(first, len(places), device="cpu")
                markers[f"{name}.{projection}"] = numbers.view(count, len(parts), 1)
        for key, marker in self.published(markers).items():
            name, projection, place = places[int(marker.flatten()[0])]
            if marker.numel() == 1 and key.endswith(".weight"):
                self.experts[name][place] = key
            elif marker.numel() == markers[f"{name}.{projection}"].numel():
                self.experts[name][projection] = key
            else:
                self.experts[name][None, place[1]] = key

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
        was_stacked = layer.origin is not None and "down_proj" in layer.origin.spellings
        is_separated = is_llama_4s(layer.wide_class) and not was_stacked
        if is_separated:
            places = separate_places(places["down_proj"], layer.num_experts)
        entries, is_interleaved = [], any(a.interleaved for a in layer.arrangements.values())
        for place, key in places.items():
            if isinstance(place, str):
                matrix = _in_models_order(weights[place], layer.arrangements[place])
            elif has_bias or is_interleaved:
                return []
            else:
                matrix = _part_of(weights, *place)
            entries.append(
                FileEntry(key, name, place, matrix, None, recipe, has_bias, is_separated)
            )
        return entries


def separate_places(down_key: str, experts: int) -> dict[Any, str]:
    """In compressed-tensors' format, transformers gives Llama 4 an MLP for each expert."""
    owner = down_key.rpartition(".")[0]
    return {
        (expert, number): f"{owner}.{expert}.{part}_proj.weight"
        for expert in range(experts)
        for number, part in enumerate(("gate", "up", "down"))
    }


def _part_of(weights: dict[str, Quantized], expert: int | None, part: int) -> Quantized:
    """One expert's codes are a view, so that saving needs no memory for them."""
    projection = next(name for name in weights if part in PARTS[name])
    stack, parts = weights[projection], PARTS[projection]
    if expert is None:
        return stacked([_part_of(weights, each, part) for each in range(len(stack.data))])
    matrix, rows = stack.matrix(expert), stack.shape[1] // len(parts)
    if len(parts) == 1:
        return matrix
    index = torch.arange(part * rows, (part + 1) * rows, device="cpu")
    outline = rows_of(matrix._replace(data=matrix.data.to("meta")), index)
    return outline._replace(data=matrix.data[part * rows :][:rows])


def _in_models_order(stack: Quantized, arrangement: Arrangement) -> Quantized:
    if not arrangement.interleaved:
        return stack
    order = arrangement.to_model(torch.arange(stack.shape[1], device="cpu")[None])[0]
    return stacked([rows_of(stack.matrix(index), order) for index in range(len(stack.data))])
