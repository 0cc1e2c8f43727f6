"""Says which of a checkpoint's tensors go into which quantised layer, and how."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats.elements import as_bytes
from .._formats.granularities import BLOCK, Format
from .._formats.joining import Mismatch, as_one_layer, one_below_another, rows_of
from .._formats.quantized import Quantized
from .._formats.recipe import Recipe
from .._fusion.experts import arrangements_of, holds_experts
from .._fusion.linears import computes_linear, is_grouped
from .entry import Checkpoint, Spelling
from .files import Files, Unserved
from .names import Destination, Names
from .settings import side_files
from .stacks import Stacks, place_of
from .stored import Read, Stored, find_stored
from .tokens import recipe_for, token_bits

# These sit beside a layer's weights, and say nothing about its product.
_HARMLESS = ("bias", "k_scale", "v_scale", "q_scale", "output_scale", "amax_cap", "scales_round_up")

# By their names in the model: quantised weights, their biases and fixed scales, and wide weights.
Contents = dict[str, Any]


class Batch(NamedTuple):
    """Tensors of the checkpoint that are turned into some of the model's together."""

    keys: list[str]
    build: Callable[[Read], Contents]


class _StaysWide(Exception):
    """No layer of ours can hold those weights, so the model gets their values."""


class Plan:
    """Making one checks everything, and changes nothing. `options` are for layers' recipes."""

    def __init__(
        self,
        model: torch.nn.Module,
        files: Files,
        names: Names,
        settings: dict[str, Any],
        options: dict[str, Any],
    ) -> None:
        self._files, self._names, self._settings, self._options = files, names, settings, options
        self._modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        has_blocks = list(settings.get("weight_block_size") or ()) == [BLOCK] * 2
        self._stored = {
            key: stored._replace(parts=_parts_of(key, model))
            for key, stored in find_stored(files, has_blocks).items()
        }
        self.recipes: dict[str, Recipe] = {}  # By layer.
        self.spellings: dict[str, dict[Hashable, Spelling]] = {}  # And by place there.
        self.widened: dict[str, str] = {}  # Why a module gets values, by its name.
        self.batches: list[Batch] = []
        self.outline: list[Contents] = []  # What each builds, on the meta device.
        self.unplaced: set[str] = set()  # Keys of quantised weights that the model has no use for.
        experts: dict[str, dict[Any, Stored]] = {}
        dense: dict[str, dict[str, Destination]] = {}
        for key, stored in self._stored.items():
            target = names.target(key)
            if (found := place_of(key, target, names, self._has_served_experts)) is not None:
                experts.setdefault(found[0], {})[found[1]] = stored
            elif target is None:
                self.unplaced |= {*stored.keys.values()}
            elif "data" not in stored.keys:
                raise stored.error("scale", "has no weights")
            else:
                dense.setdefault(target.name, {})[key] = target
        for targets in dense.values():
            try:
                self._add(self._plan_linear(targets))
            except _StaysWide as reason:
                self._add(self._plan_wide(targets))
                self.widened |= {name.rpartition(".")[0]: str(reason) for name in self.outline[-1]}
        for name, parts in experts.items():
            self._add(self._plan_experts(name, parts))
        self.taken = {key for batch in self.batches for key in batch.keys}
        self._refuse_strangers()

    def origin_of(self, model: torch.nn.Module, folder: Path) -> Checkpoint:
        tensors = self._files.tensors
        others = tensors.keys() - self.taken
        keys = (key for key in others if key in self.unplaced or self._names.target(key) is None)
        unused = copied({key: tensors[key] for key in keys}, "cpu")
        return Checkpoint(type(model).__name__, self._settings, unused, side_files(folder))

    def is_wide(self, contents: Contents) -> bool:
        return not any(isinstance(value, Quantized) for value in contents.values())

    def _add(self, batch: Batch) -> None:
        try:
            self.outline.append(copied(batch.build(self._read_scales), "meta"))
        except Mismatch as error:
            problem = f"does not fit its layer: {error}"
            raise self._files.error(batch.keys[0], problem, Unserved) from None
        self.batches.append(batch)

    def _read_scales(self, key: str) -> Tensor:
        tensor = self._files.tensors[key]
        return tensor.to("meta") if key in self._data_keys else tensor

    @functools.cached_property
    def _data_keys(self) -> set[str]:
        return {each.keys["data"] for each in self._stored.values() if "data" in each.keys}

    @functools.cached_property
    def _has_served_experts(self) -> set[str]:
        stacks = (name for name, module in self._modules.items() if holds_experts(module))
        return {name for name in stacks if arrangements_of(self._modules[name])}

    def _refuse_strangers(self) -> None:
        """Such as AWQ's pre_quant_scale, or an order of columns."""
        owners = {key.rpartition(".")[0] for key in self.taken}
        for key in self._files.tensors.keys() - self.taken:
            owner, _, last = key.rpartition(".")
            if owner in owners and last not in _HARMLESS and self._names.target(key) is None:
                problem = "would change its layer in a way that is not supported"
                raise self._files.error(key, problem, Unserved)

    def _recipe(self, layer: str, source: Stored, form: Format, has_scale: bool) -> Recipe:
        published = source.name.rpartition(".")[0]
        names = (published, published.partition(".experts.")[0] + ".experts", layer)
        bits = token_bits(self._settings, names, form)
        self.recipes[layer] = recipe_for(form, bits, has_scale, **self._options)
        return self.recipes[layer]

    def _plan_linear(self, targets: dict[str, Destination]) -> Batch:
        parts = [self._stored[key] for key in targets]
        self._check_is_linear(next(iter(targets.values())).name)
        rows = self._trace_rows(targets)

        def build(read: Read) -> Contents:
            matrices, tensors = [part.matrices(read, 2)[0] for part in parts], Contents()
            try:
                whole = one_below_another(matrices)
                own = {
                    n: as_one_layer([whole if i is None else rows_of(whole, i)])
                    for n, i in rows.items()
                }
            except Mismatch as error:
                raise _StaysWide(error) from None
            scale_of = (
                Stored.token_global_scale if whole.format.is_microscaled else Stored.input_scale
            )
            static = [scale for part in parts if (scale := scale_of(part, read)) is not None]
            for name, matrix in own.items():
                self._check_is_linear(name)
                parts[0].check_shape(matrix.shape, self._parameters[name].shape)
                layer, tensors[name] = name.rpartition(".")[0], matrix
                if self._recipe(layer, parts[0], matrix.format, bool(static)).static:
                    tensors[f"{layer}.input_scale"] = torch.stack(static).amax(0)
                if rows[name] is None:
                    self._note(layer, "weight", parts[0], matrix.format)
            return tensors

        return Batch([key for part in parts for key in part.keys.values()], build)

    def _plan_wide(self, targets: dict[str, Destination]) -> Batch:
        def values_of(stored: Stored, read: Read) -> Tensor:
            rank = min(self._files.tensors[stored.keys["data"]].dim(), 3)
            matrices = stored.matrices(read, max(rank, 2))
            if matrices[0].data.is_meta:
                matrices = list(copied(dict(enumerate(matrices)), "meta").values())
            values = [matrix.values_as(dtype) for matrix in matrices]
            return values[0] if rank == 2 else torch.stack(values)

        def build(read: Read) -> Contents:
            values = {key: values_of(self._stored[key], read) for key in targets}
            for name, tensor in (found := self._names.convert(targets, values)).items():
                self._stored[min(targets)].check_shape(tensor.shape, self._own(name).shape)
            return found

        dtype = self._own(next(iter(targets.values())).name).dtype
        return Batch([key for name in targets for key in self._stored[name].keys.values()], build)

    def _own(self, name: str) -> Any:
        path, _, last = name.rpartition(".")
        return getattr(self._modules[path], last)

    def _note(
        self, layer: str, place: Hashable, stored: Stored, form: Format, transposed: bool = False
    ) -> None:
        own = self.spellings.setdefault(layer, {})
        if place not in own and {"data", "scale"} <= stored.keys.keys():
            own[place] = stored.spelling(form, transposed)

    def _check_is_linear(self, name: str) -> None:
        path, _, last = name.rpartition(".")
        kind: Any = getattr(self._modules[path], "wide_class", None) or type(self._modules[path])
        is_linear = kind.forward is torch.nn.Linear.forward or computes_linear(kind)
        if last != "weight" or not (is_linear or is_grouped(kind)):
            raise _StaysWide(f"no kernel serves its class, {kind.__name__}")

    def _trace_rows(self, targets: dict[str, Destination]) -> dict[str, Tensor | None]:
        """Which rows each layer gets, found by converting the numbers of the elements."""
        first = next(iter(targets.values()))
        if first.converter is None:
            if len(targets) > 1:
                raise self._stored[max(targets)].error("data", f"contradicts {min(targets)}")
            return {first.name: None}
        parts = {key: self._stored[key].matrices(self._read_scales, 2)[0] for key in targets}
        k, start, numbers = next(iter(parts.values())).shape[1], 0, {}
        for key, matrix in parts.items():
            end = start + matrix.shape[0] * matrix.shape[1]
            dtype = torch.int32 if end < 2**31 else torch.int64
            numbers[key] = torch.arange(start, end, dtype=dtype, device="cpu").view(matrix.shape)
            start = end
        found = self._names.convert(targets, numbers)
        for moved in found.values():
            whole_rows = moved.dim() == 2 and moved.shape[1] == k
            columns = torch.arange(k, dtype=moved.dtype, device="cpu")
            if not whole_rows or not torch.equal(moved, moved[:, :1] // k * k + columns):
                raise _StaysWide("its scales cannot follow the way in which it is rearranged")
        return {name: moved[:, 0].long() // k for name, moved in found.items()}

    def _plan_experts(self, name: str, parts: dict[Any, Stored]) -> Batch:
        stacks = Stacks(self._modules[name], parts, functools.partial(self._note, name))

        def build(read: Read) -> Contents:
            tensors = stacks.build(read)
            self._recipe(name, stacks.source, tensors["down_proj"].format, has_scale=False)
            return {f"{name}.{own}": tensor for own, tensor in tensors.items()}

        return Batch(stacks.keys, build)


def copied(contents: dict[Any, Any], device: torch.device | str) -> Contents:
    """Always a copy, so that the model does not go on depending on a mapped file."""

    def copy(tensor: Tensor) -> Tensor:
        return as_bytes(
            lambda t: t.to(device, copy=True, memory_format=torch.contiguous_format), tensor
        )

    return {
        name: x.map(copy) if isinstance(x, Quantized) else copy(x) for name, x in contents.items()
    }


def _parts_of(key: str, model: Any) -> tuple[int, ...]:
    """For the weights that are known to hold several layers, one below another."""
    name = key.removesuffix(".weight").rpartition(".")[2]
    if name not in ("qkv_proj", "W_pack") or not hasattr(model, "config"):
        return (1, 1) * (name == "gate_up_proj")
    config = model.config.get_text_config()
    shared = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    return config.num_attention_heads, shared, shared
