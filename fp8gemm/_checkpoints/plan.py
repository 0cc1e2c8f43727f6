"""Says which of a checkpoint's tensors go into which quantised layer, and how."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats.elements import as_bytes
from .._formats.granularities import BLOCK, Format
from .._formats.joining import Mismatch, one_below_another, rows_of, stacked
from .._formats.quantized import Quantized
from .._fusion.experts import PROJECTIONS, arrangements_of, holds_experts
from .entry import Checkpoint, Spelling
from .files import Files
from .names import Destination, Names
from .settings import side_files
from .stored import Read, Stored, find_stored

# What checkpoints call one expert's matrices: the gate, the up projection and the down one.
EXPERT_PARTS = {"gate_proj": 0, "up_proj": 1, "down_proj": 2, "w1": 0, "w3": 1, "w2": 2}
EXPERT_KEY = re.compile(
    rf"(.*)\.(?:(\d{{1,9}})\.({'|'.join(EXPERT_PARTS)})\.weight|({'|'.join(PROJECTIONS)}))"
)
# These sit beside a layer's weights, and say nothing about its product.
_HARMLESS = ("bias", "k_scale", "v_scale", "q_scale", "output_scale", "amax_cap", "scales_round_up")

# By their names in the model: quantised weights, and their biases and fixed scales.
Contents = dict[str, Any]


class Batch(NamedTuple):
    """Tensors of the checkpoint that are turned into some of the model's together."""

    keys: list[str]
    build: Callable[[Read], Contents]


class Plan:
    """Making one checks everything, and changes nothing."""

    def __init__(
        self, model: torch.nn.Module, files: Files, names: Names, settings: dict[str, Any]
    ) -> None:
        self._files, self._names = files, names
        self._modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._shapes = {k: p.shape for k, p in model.named_parameters(remove_duplicate=False)}
        self._stored = find_stored(
            files, list(settings.get("weight_block_size") or ()) == [BLOCK] * 2
        )
        self.spellings: dict[str, dict[Hashable, Spelling]] = {}  # By layer, and by place there.
        self.batches: list[Batch] = []
        self.unplaced: set[str] = set()  # Keys of quantised weights that the model has no use for.
        experts: dict[str, dict[Any, Stored]] = {}
        dense: dict[str, dict[str, Destination]] = {}
        for key, stored in self._stored.items():
            target = names.target(key)
            if (found := self._as_expert(key)) is not None:
                experts.setdefault(found[0], {})[found[1]] = stored
            elif target is None:
                self.unplaced |= {*stored.keys.values()}
            elif "data" not in stored.keys:
                raise stored.error("scale", "has no weights")
            else:
                dense.setdefault(target.name, {})[key] = target
        self.batches += [self._plan_linear(targets) for targets in dense.values()]
        self.batches += [self._plan_experts(name, parts) for name, parts in experts.items()]
        self.taken = {key for batch in self.batches for key in batch.keys}
        self.outline = list(map(self._outline_of, self.batches))  # On the meta device.
        self.layers = {name.rpartition(".")[0] for tensors in self.outline for name in tensors}
        self._refuse_strangers()

    def origin_of(
        self, model: torch.nn.Module, settings: dict[str, Any], folder: Path
    ) -> Checkpoint:
        tensors = self._files.tensors
        keys = (
            k
            for k in tensors.keys() - self.taken
            if k in self.unplaced or self._names.target(k) is None
        )
        unused = copied({key: tensors[key] for key in keys}, "cpu")
        return Checkpoint(type(model).__name__, settings, unused, side_files(folder))

    def _outline_of(self, batch: Batch) -> Contents:
        try:
            return copied(batch.build(self._read_scales), "meta")
        except Mismatch as error:
            raise self._files.error(batch.keys[0], f"does not fit its layer: {error}") from None

    def _read_scales(self, key: str) -> Tensor:
        tensor = self._files.tensors[key]
        return tensor.to("meta") if key in self._data_keys else tensor

    @functools.cached_property
    def _data_keys(self) -> set[str]:
        return {each.keys["data"] for each in self._stored.values() if "data" in each.keys}

    def _as_expert(self, key: str) -> tuple[str, Any] | None:
        """The module, and a projection's name or an expert's number and part."""
        for name in self._names.spellings(key):
            match = EXPERT_KEY.fullmatch(name)
            if match and holds_experts(self._modules.get(match[1])):
                return match[1], match[4] or (int(match[2]), EXPERT_PARTS[match[3]])
        return None

    def _refuse_strangers(self) -> None:
        """Such as AWQ's pre_quant_scale, or an order of columns."""
        owners = {key.rpartition(".")[0] for key in self.taken}
        for key in self._files.tensors.keys() - self.taken:
            owner, _, last = key.rpartition(".")
            if owner in owners and last not in _HARMLESS and self._names.target(key) is None:
                raise self._files.error(
                    key, "would change its layer in a way that is not supported"
                )

    def _plan_linear(self, targets: dict[str, Destination]) -> Batch:
        parts = [self._stored[key] for key in targets]
        rows = self._trace_rows(targets)

        def build(read: Read) -> Contents:
            whole = one_below_another([part.matrices(read, 2)[0] for part in parts])
            static = [s for part in parts if (s := part.input_scale(read)) is not None]
            tensors: Contents = {}
            for name, index in rows.items():
                matrix = whole if index is None else rows_of(whole, index)
                layer, factor = self._linear_for(name, matrix, parts[0]), matrix.global_scale
                tensors[name] = matrix._replace(
                    global_scale=None if factor is None else factor.reshape(1)
                )
                if static and not matrix.format.is_microscaled:
                    tensors[f"{layer}.input_scale"] = torch.stack(static).amax(0)
                if index is None:
                    self._note(layer, "weight", parts[0], matrix.format)
            return tensors

        return Batch([key for part in parts for key in part.keys.values()], build)

    def _note(
        self, layer: str, place: Hashable, stored: Stored, form: Format, transposed: bool = False
    ) -> None:
        own = self.spellings.setdefault(layer, {})
        if place not in own and {"data", "scale"} <= stored.keys.keys():
            own[place] = stored.spelling(form, transposed)

    def _linear_for(self, name: str, matrix: Quantized, source: Stored) -> str:
        path, _, last = name.rpartition(".")
        layer = self._modules[path]
        kind = getattr(layer, "wide_class", None) or type(layer)
        # Any other forward would be lost.
        if last != "weight" or kind.forward is not torch.nn.Linear.forward:
            raise source.error("data", f"is FP8 or FP4, which a {kind.__name__} cannot be")
        _check_shape(source, matrix.shape, self._shapes[name])
        if matrix.global_scale is not None and matrix.global_scale.numel() != 1:
            raise source.error("data", "is joined with weights of another global scale")
        return path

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
            numbers[key], start = torch.arange(start, end, device="cpu").view(matrix.shape), end
        found = self._names.convert(targets, numbers)
        for moved in found.values():
            whole_rows = moved.dim() == 2 and moved.shape[1] == k
            columns = torch.arange(k, device="cpu")
            if not whole_rows or not torch.equal(moved, moved[:, :1] // k * k + columns):
                source = self._stored[next(iter(targets))]
                raise source.error("data", "is rearranged in a way that its scales cannot follow")
        return {name: moved[:, 0] // k for name, moved in found.items()}

    def _plan_experts(self, name: str, parts: dict[Any, Stored]) -> Batch:
        module, source = self._modules[name], next(iter(parts.values()))
        if (arrangements := arrangements_of(module)) is None:
            kind = type(module).__name__
            raise source.error("data", f"is for a {kind}, whose experts are not supported")
        count, *sizes = module.down_proj.shape
        hidden, width = sizes[:: -1 if arrangements["down_proj"].transposed else 1]
        shapes = {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}
        if beyond := [
            part for place, part in parts.items() if place not in shapes and place[0] >= count
        ]:
            raise beyond[0].error("data", f"is beyond the model's {count} experts")
        biases = self._biases_of(name, parts)

        def build(read: Read) -> Contents:
            tensors: Contents = {}
            transposed = _is_transposed(parts, shapes, self._files)
            for projection, shape in shapes.items():
                note = functools.partial(self._note, name)
                matrices, turns = _experts_of(parts, projection, count, read, transposed, note)
                own = parts.get(projection, source)
                _check_shape(own, (len(matrices), *matrices[0].shape), (count, *shape))
                if turns and arrangements[projection].interleaved:
                    if not transposed and not own.keys["data"].endswith("_blocks"):
                        raise own.error("data", "has its rows in an order that is not known")
                    order = arrangements[projection].to_kernels(
                        torch.arange(shape[0], device="cpu")[None]
                    )[0]
                    matrices = [rows_of(matrix, order) for matrix in matrices]
                tensors[f"{name}.{projection}"] = stacked(matrices)
            for key, own_name in biases.items():
                bias, wanted = read(key), getattr(module, own_name)
                if bias.shape != wanted.shape:
                    raise self._files.error(key, f"has shape {tuple(bias.shape)}")
                tensors[f"{name}.{own_name}"] = (
                    arrangements[own_name.removesuffix("_bias")].to_kernels(bias).to(wanted.dtype)
                )
            return tensors

        return Batch(
            [*(key for part in parts.values() for key in part.keys.values()), *biases], build
        )

    def _biases_of(self, name: str, parts: dict[Any, Stored]) -> dict[str, str]:
        """Keys, and the names of what they fill."""
        source, found = next(iter(parts.values())), {}
        for own in (f"{p}_bias" for p in PROJECTIONS):
            if getattr(self._modules[name], own, None) is not None:
                owner = min(source.keys.values()).rpartition(".")[0]
                if (key := f"{owner}.{own}") not in self._files.tensors:
                    raise source.error("data", f"lacks its {own}")
                found[key] = own
        return found


def copied(contents: Contents, device: torch.device | str) -> Contents:
    """Always a copy, so that the model does not go on depending on a mapped file."""

    def copy(tensor: Tensor) -> Tensor:
        return as_bytes(
            lambda t: t.to(device, copy=True, memory_format=torch.contiguous_format), tensor
        )

    return {
        name: x.map(copy) if isinstance(x, Quantized) else copy(x) for name, x in contents.items()
    }


def _experts_of(
    parts: dict[Any, Stored],
    projection: str,
    count: int,
    read: Read,
    transposed: bool,
    note: Callable[..., None],
) -> tuple[list[Quantized], bool]:
    """Also says whether they were stored in one tensor, with their rows in the model's order."""
    whole, source = parts.get(projection), next(iter(parts.values()))
    if whole is not None and "data" in whole.keys:
        matrices = whole.matrices(read, 3, transposed)
        note(projection, whole, matrices[0].format, transposed)
        return matrices, True
    numbers = (0, 1) if projection == "gate_up_proj" else (2,)
    rows = [[parts.get((expert, number)) for number in numbers] for expert in range(count)]
    complete = [[part for part in row if part is not None and "data" in part.keys] for row in rows]
    if any(len(row) != len(numbers) for row in complete):
        raise source.error(
            "data", f"is quantised, but not every expert's {projection} is there too"
        )
    if whole is None:
        each = {
            place: parts[place].matrices(read, 2)[0]
            for place in itertools.product(range(count), numbers)
        }
        for place, matrix in each.items():
            note(place, parts[place], matrix.format)
        return [one_below_another([each[e, n] for n in numbers]) for e in range(count)], False
    # transformers saves the weights expert by expert, and their scales all at once.
    data = torch.stack([torch.cat([part.data(read, 2) for part in row]) for row in complete])
    key = complete[0][0].keys["data"]
    joined = whole._replace(keys=whole.keys | {"data": key})
    return joined.matrices(lambda name: data if name == key else read(name), 3), False


def _is_transposed(
    parts: dict[Any, Stored], shapes: dict[str, tuple[int, int]], files: Files
) -> bool:
    """At most one of the two projections is square."""
    return any(
        (stored := parts.get(name)) is not None
        and "data" in stored.keys
        and tuple(files.tensors[stored.keys["data"]].shape[1:]) == shape[::-1] != shape
        and files.tensors[stored.keys["data"]].is_floating_point()
        for name, shape in shapes.items()
    )


def _check_shape(source: Stored, given: tuple[int, ...], own: tuple[int, ...]) -> None:
    if given != tuple(own):
        raise source.error(
            "data", f"has shape {given} in the checkpoint, and {tuple(own)} in the model"
        )
