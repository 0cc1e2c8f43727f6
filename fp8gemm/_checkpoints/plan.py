"""Says which of a checkpoint's tensors go into which quantised layer, and how."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats.elements import depth
from .._formats.joining import Matrix, Mismatch, one_below_another, stacked
from .._fusion.gates import in_halves
from ..nn._convert import adopt
from ..nn._experts import PROJECTIONS, WideForm
from ..nn._layer import unpacked
from ..nn._linear import Linear
from .files import Files
from .names import Names, Target
from .settings import Settings
from .stored import Read, Stored, find_stored

# What checkpoints call one expert's matrices: the gate, the up projection and the down one.
_PARTS = {"gate_proj": 0, "up_proj": 1, "down_proj": 2, "w1": 0, "w3": 1, "w2": 2}
_EXPERT = re.compile(
    rf"(.*)\.(?:(\d{{1,9}})\.({'|'.join(_PARTS)})\.weight|({'|'.join(PROJECTIONS)}))"
)
_PLAIN_FORWARDS = (torch.nn.Linear.forward, Linear.forward)  # Any other would be lost.
# These sit beside a layer's weights, and say nothing about its product.
_HARMLESS = ("bias", "k_scale", "v_scale", "q_scale", "output_scale", "amax_cap", "scales_round_up")

Tensors = dict[str, Tensor]  # By their names in the converted model's state dict.


class Unit(NamedTuple):
    """Tensors of the checkpoint that are turned into some of the model's together."""

    keys: list[str]
    build: Callable[[Read], Tensors]


class Plan:
    """Making one checks everything, and changes nothing."""

    def __init__(self, model: torch.nn.Module, files: Files, names: Names) -> None:
        self._files, self._names = files, names
        self._modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))
        self._stored = find_stored(files)
        self.units: list[Unit] = []
        self.unplaced: list[str] = []  # Keys of quantised weights that the model has no use for.
        experts: dict[str, dict[Any, Stored]] = {}
        dense: dict[str, dict[str, Target]] = {}
        for key, stored in self._stored.items():
            target = names.target(key)
            if (found := self._as_expert(key)) is not None:
                experts.setdefault(found[0], {})[found[1]] = stored
            elif target is None:
                self.unplaced += stored.keys.values()
            elif "data" not in stored.keys:
                raise stored.error("scale", "has no weights")
            else:
                dense.setdefault(target.name, {})[key] = target
        self.units += [self._plan_linear(targets) for targets in dense.values()]
        self.units += [self._plan_experts(name, parts) for name, parts in experts.items()]
        self.taken = {key for unit in self.units for key in unit.keys}
        self.outline = list(map(self._rehearse, self.units))  # On the meta device.
        self.layers = {name.rpartition(".")[0] for tensors in self.outline for name in tensors}
        self._refuse_strangers()

    def _rehearse(self, unit: Unit) -> Tensors:
        try:
            return {name: t.to("meta") for name, t in unit.build(self._read_scales).items()}
        except Mismatch as error:
            raise self._files.error(unit.keys[0], f"does not fit its layer: {error}") from None

    def _read_scales(self, key: str) -> Tensor:
        tensor = self._files.tensors[key]
        return tensor.to("meta") if key in self._data_keys else tensor

    @functools.cached_property
    def _data_keys(self) -> set[str]:
        return {each.keys["data"] for each in self._stored.values() if "data" in each.keys}

    def _as_expert(self, key: str) -> tuple[str, Any] | None:
        """The module, and a projection's name or an expert's number and part."""
        for name in self._names.spellings(key):
            match = _EXPERT.fullmatch(name)
            if match and isinstance(getattr(self._modules.get(match[1]), "down_proj", 0), Tensor):
                return match[1], match[4] or (int(match[2]), _PARTS[match[3]])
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

    def _plan_linear(self, targets: dict[str, Target]) -> Unit:
        parts = [self._stored[key] for key in targets]
        rows = self._trace_rows(targets)

        def build(read: Read) -> Tensors:
            whole = one_below_another([part.matrices(read, 2)[0] for part in parts])
            static = [s for part in parts if (s := part.input_scale(read)) is not None]
            tensors: Tensors = {}
            for name, index in rows.items():
                matrix = whole if index is None else whole.rows(index)
                layer = self._linear_for(name, matrix, parts[0])
                data, scale, factor = matrix.for_kernels()
                tensors |= {f"{layer}.weight": data, f"{layer}.weight_scale": scale}
                if factor is not None:
                    tensors[f"{layer}.global_scale"] = factor.reshape(1)
                if static and not matrix.is_microscaled:
                    tensors[f"{layer}.input_scale"] = torch.stack(static).amax(0)
            return tensors

        return Unit([key for part in parts for key in part.keys.values()], build)

    def _linear_for(self, name: str, matrix: Matrix, source: Stored) -> str:
        path, _, last = name.rpartition(".")
        layer = self._modules[path]
        kind = getattr(layer, "_wide_class", None) or type(layer)
        if last != "weight" or kind.forward not in _PLAIN_FORWARDS:
            raise source.error("data", f"is FP8 or FP4, which a {kind.__name__} cannot be")
        _check_shape(source, matrix.shape, _shape(layer.weight))
        if matrix.global_scale is not None and matrix.global_scale.numel() != 1:
            raise source.error("data", "is joined with weights of another global scale")
        return path

    def _trace_rows(self, targets: dict[str, Target]) -> dict[str, Tensor | None]:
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

    def _plan_experts(self, name: str, parts: dict[Any, Stored]) -> Unit:
        module, source = self._modules[name], next(iter(parts.values()))
        if (form := WideForm.of(module)) is None:
            kind = type(module).__name__
            raise source.error("data", f"is for a {kind}, whose experts are not supported")
        down = module.down_proj
        down = down if getattr(module, "is_frozen", False) else form.to_ours("down_proj", down)
        count, hidden, width = len(down), *_shape(down[0])
        shapes = {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}
        if beyond := [
            part for place, part in parts.items() if place not in shapes and place[0] >= count
        ]:
            raise beyond[0].error("data", f"is beyond the model's {count} experts")
        biases = self._biases_of(name, parts)

        def build(read: Read) -> Tensors:
            tensors: Tensors = {}
            transposed = _is_transposed(parts, shapes, self._files)
            for projection, shape in shapes.items():
                matrices, turns = _experts_of(parts, projection, count, read, transposed, source)
                own = parts.get(projection, source)
                _check_shape(own, (len(matrices), *matrices[0].shape), (count, *shape))
                if turns and form.interleaved and projection == "gate_up_proj":
                    if not transposed and not own.keys["data"].endswith("_blocks"):
                        raise own.error("data", "has its rows in an order that is not known")
                    order = in_halves(torch.arange(shape[0], device="cpu"), 0)
                    matrices = [matrix.rows(order) for matrix in matrices]
                data, scale, factor = stacked(matrices)
                key = f"{name}.{projection}"
                tensors |= {key: data, f"{key}_scale": scale}
                if factor is not None:
                    tensors[f"{key}_global_scale"] = factor
            for key, own_name in biases.items():
                bias, wanted = read(key), getattr(module, own_name)
                if bias.shape != wanted.shape:
                    raise self._files.error(key, f"has shape {tuple(bias.shape)}")
                tensors[f"{name}.{own_name}"] = form.to_ours(own_name, bias).to(wanted.dtype)
            return tensors

        return Unit(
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


def place(model: torch.nn.Module, tensors: Tensors) -> None:
    """Makes layers of ours out of those that the tensors are for."""
    by_layer: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        path, _, name = key.rpartition(".")
        by_layer.setdefault(path, {})[name] = tensor
    for path, own in by_layer.items():
        layer = adopt(model.get_submodule(path))
        if isinstance(layer, Linear):
            extras = own.get("global_scale"), own.get("input_scale")
            layer.take(own["weight"], own["weight_scale"], *extras)
            continue
        for name in PROJECTIONS:
            layer.take(name, own[name], own[f"{name}_scale"], own.get(f"{name}_global_scale"))
        layer.hold({name: tensor for name, tensor in own.items() if name.endswith("_bias")})


def apply_settings(layer: Any, settings: Settings) -> None:
    finds_scales = layer._buffers.get("input_scale") is None and all(
        layer._buffers[f"{name}_scale"].dtype == torch.float32 for name in layer.weight_names
    )
    layer.amax_cap, layer.scale_rounding = settings if finds_scales else Settings()


def _experts_of(
    parts: dict[Any, Stored],
    projection: str,
    count: int,
    read: Read,
    transposed: bool,
    source: Stored,
) -> tuple[list[Matrix], bool]:
    """Also says whether they were stored in one tensor, with their rows in the model's order."""
    whole = parts.get(projection)
    if whole is not None and "data" in whole.keys:
        return whole.matrices(read, 3, transposed), True
    numbers = (0, 1) if projection == "gate_up_proj" else (2,)
    rows = [[parts.get((expert, number)) for number in numbers] for expert in range(count)]
    complete = [[part for part in row if part is not None and "data" in part.keys] for row in rows]
    if any(len(row) != len(numbers) for row in complete):
        raise source.error(
            "data", f"is quantised, but not every expert's {projection} is there too"
        )
    if whole is None:
        each = ([part.matrices(read, 2)[0] for part in row] for row in complete)
        return list(map(one_below_another, each)), False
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


def _shape(matrix: Tensor) -> tuple[int, int]:
    return len(matrix), depth(unpacked(matrix))


def _check_shape(source: Stored, given: tuple[int, ...], own: tuple[int, ...]) -> None:
    if given != tuple(own):
        raise source.error(
            "data", f"has shape {given} in the checkpoint, and {tuple(own)} in the model"
        )
