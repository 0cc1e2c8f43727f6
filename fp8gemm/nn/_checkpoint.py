"""Loads an FP8 checkpoint into a model, without requantising."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._problem.operand import quantized_operand
from .._support.files import StrPath
from ._experts import PROJECTIONS, Experts
from ._formats import Checkpoint, read_checkpoint
from ._linear import Linear, adopt

_Model = TypeVar("_Model", bound=torch.nn.Module)
_Change = Callable[[], None]
_PLAIN_FORWARDS = (torch.nn.Linear.forward, Linear.forward)  # Any other would be lost.


def load_checkpoint(model: _Model, path: StrPath) -> _Model:
    """Loads the Hugging Face checkpoint in the folder `path` into `model`, and returns that.

    Linear layers and experts whose weights are FP8 there become FP8 layers, on the device where
    they were. Parameters on the meta device come to the CPU. After an error, `model` is unchanged.
    """
    checkpoint = read_checkpoint(Path(path))
    own = model.state_dict(keep_vars=True)
    if not any(".block_sparse_moe." in key for key in own):  # transformers 5 has renamed it.
        checkpoint = checkpoint.renamed(".block_sparse_moe.", ".mlp.")

    changes: list[_Change] = []
    for name, module in model.named_modules():
        if type(module).forward in _PLAIN_FORWARDS and checkpoint.is_quantized(f"{name}.weight"):
            changes.append(_linear(checkpoint, name, module))
            replaced: tuple[str, ...] = ("weight", "weight_scale", "input_scale")
        elif all(isinstance(getattr(module, p, None), Tensor) for p in PROJECTIONS) and (
            change := _experts(checkpoint, name, model)
        ):
            changes.append(change)
            replaced = (*PROJECTIONS, *(f"{p}_scale" for p in PROJECTIONS))
        else:
            continue
        for key in (*replaced, "amax_cap"):
            own.pop(f"{name}.{key}", None)
    changes += _ties(checkpoint, own, model)
    changes += _plain_tensors(checkpoint, own)
    if checkpoint.tensors:
        warnings.warn(f"the model has no place for {_some(checkpoint.tensors)}", stacklevel=2)
    with torch.no_grad():
        for change in changes:
            change()
    return model


def _linear(checkpoint: Checkpoint, name: str, layer: Any) -> _Change:
    weight, scale = checkpoint.take_weight(f"{name}.weight")
    _check_shape(f"{name}.weight", weight, layer.weight)
    static = checkpoint.take_input_scale(name)
    recipe = quantized_operand((f"{name}.weight", "its scale"), weight, scale, None).format.recipe
    place = _mover(layer.weight)
    return lambda: adopt(
        layer,
        recipe,
        (place(weight), place(scale)),
        None if static is None else place(static),
        checkpoint.amax_cap if static is None else None,
    )


def _experts(checkpoint: Checkpoint, name: str, model: torch.nn.Module) -> _Change | None:
    """None if the checkpoint does not hold them in FP8."""
    module: Any = model.get_submodule(name)
    if not checkpoint.has_experts(name):
        return None
    unusual = ("has_bias", "is_transposed", "has_post_expert_norm")
    if not hasattr(module, "_apply_gate") or any(getattr(module, flag, False) for flag in unusual):
        raise ValueError(f"{name} is a {type(module).__name__}, whose experts are not supported")
    weights = {p: checkpoint.take_experts(name, p, len(module.down_proj)) for p in PROJECTIONS}
    for projection, (weight, _) in weights.items():
        _check_shape(f"{name}.{projection}", weight, getattr(module, projection))

    def change() -> None:
        place, placed = _mover(module.down_proj), list[Tensor]()
        for projection in PROJECTIONS:
            placed += map(place, weights.pop(projection))
            delattr(module, projection)
        experts = Experts(*placed, amax_cap=checkpoint.amax_cap)
        experts.take_gate(module._apply_gate)
        model.set_submodule(name, experts)

    return change


def _ties(checkpoint: Checkpoint, own: dict[str, Tensor], model: torch.nn.Module) -> list[_Change]:
    """Ties weights again, in `own` at once. A model that was built empty has lost its ties."""
    changes: list[_Change] = []
    for key, source in getattr(model, "all_tied_weights_keys", {}).items():
        if key in own and source in own and key not in checkpoint.tensors:
            path, _, attribute = key.rpartition(".")
            own[key], owner = own[source], model.get_submodule(path)
            changes.append(functools.partial(setattr, owner, attribute, own[key]))
    return changes


def _plain_tensors(checkpoint: Checkpoint, own: dict[str, Tensor]) -> list[_Change]:
    given = {key: checkpoint.tensors.pop(key) for key in own if key in checkpoint.tensors}
    loaded = {id(own[key]) for key in given}  # One name is enough for tied weights.
    if missing := [key for key, tensor in own.items() if id(tensor) not in loaded]:
        raise ValueError(f"the checkpoint lacks {_some(missing)}")
    for key, tensor in given.items():
        _check_shape(key, tensor, own[key])
        if tensor.itemsize == 1 and tensor.is_floating_point():
            raise ValueError(f"{key} is FP8, and only plain linear layers and experts can be")
    return [functools.partial(_fill, own[key], tensor) for key, tensor in given.items()]


def _fill(target: Tensor, values: Tensor) -> None:
    if not target.is_meta:
        target.copy_(values)
        return
    values = values.to(target.dtype, copy=True)
    if isinstance(target, torch.nn.Parameter):
        values = torch.nn.Parameter(values, target.requires_grad)
    torch.utils.swap_tensors(target, values)  # Unlike an assignment, this keeps weights tied.


def _mover(old: Tensor) -> Callable[[Tensor], Tensor]:
    """Always copies, so that the model does not go on depending on a mapped file."""
    device = "cpu" if old.is_meta else old.device
    return lambda tensor: tensor.to(device, copy=True)


def _check_shape(name: str, given: Tensor, own: Tensor) -> None:
    if given.shape != own.shape:
        raise ValueError(
            f"{name} has shape {tuple(given.shape)} in the checkpoint, "
            f"and {tuple(own.shape)} in the model"
        )


def _some(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first} and {len(others)} more" if others else first
