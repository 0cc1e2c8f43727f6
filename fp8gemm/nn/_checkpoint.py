"""Loads a quantised checkpoint into a model that exists already, without requantising."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._checkpoints.entry import Checkpoint, Origin
from .._checkpoints.files import Files
from .._checkpoints.names import Destination, Names, wide_state
from .._checkpoints.plan import Contents, Plan, copied
from .._checkpoints.settings import check_settings, find_settings
from .._checkpoints.stacks import has_separate_wide_experts
from .._formats.quantized import Quantized
from .._fusion.experts import is_llama_4s
from .._support.files import StrPath
from ._convert import adopt
from ._fusion import fuse

_Model = TypeVar("_Model", bound=torch.nn.Module)
_Sources = list[
    dict[str, Destination]
]  # Keys of wide tensors, in groups that are converted together.


def load_checkpoint(model: _Model, path: StrPath) -> _Model:
    """Loads the Hugging Face checkpoint in the folder `path` into `model`, and returns that.

    Linear layers and experts whose weights are FP8 or FP4 there become such layers, on the device
    where they were. What is on the meta device comes to the CPU. After an error, `model` is
    unchanged.
    """
    folder = Path(path)
    settings, source = find_settings(folder)
    options = check_settings(settings, source)
    files, generation = Files(folder), _generation_config(model, folder)
    with _with_separate_experts(model, files):
        names = Names(model)
        plan = Plan(model, files, names, settings, options)
        sources, ties = _plan_wide(model, files, names, plan)
        checkpoint = plan.origin_of(model, folder)

    _fill_computed_buffers(model)
    own = wide_state(model)
    for key, other in ties.items():  # A model that was built empty has lost its ties.
        owner, _, attribute = key.rpartition(".")
        setattr(model.get_submodule(owner), attribute, own[other])
    for targets in sources:
        for name, values in names.convert(targets, files.tensors).items():
            _fill(own[name], values)
    for batch, outline in zip(plan.batches, plan.outline, strict=True):
        contents = batch.build(files.tensors.__getitem__)
        if plan.is_wide(outline):
            for name, values in contents.items():
                _fill(own[name], values)
            continue
        device = own[next(iter(outline))].device
        for name in outline:
            own.pop(name, None)  # So that the wide weights are freed.
        place(model, copied(contents, "cpu" if device.type == "meta" else device))
    finish_layers(model, plan, checkpoint)
    fuse(model)
    vars(model).update(generation)
    return model


def place(model: torch.nn.Module, contents: Contents) -> None:
    """Makes layers of ours out of those that the contents are for."""
    for key, value in contents.items():
        path, _, name = key.rpartition(".")
        layer = adopt(model.get_submodule(path))
        if isinstance(value, Quantized):
            layer.take(name, value)
            for scale in layer.input_scale_names:
                if f"{path}.{scale}" not in contents:
                    layer.hold(scale, None)
        else:
            layer.hold(name, value)


def finish_layers(model: torch.nn.Module, plan: Plan, checkpoint: Checkpoint) -> None:
    """Gives them the recipes that the checkpoint's settings ask for, and their origins."""
    for name, reason in plan.widened.items():
        vars(model.get_submodule(name)).update(_had_fp8gemm=True, _fp8gemm_left=reason)
    for name, recipe in plan.recipes.items():
        layer: Any = model.get_submodule(name)
        layer.recipe = recipe.with_weights(layer.frozen_weights()[layer.weight_names[0]].format)
        layer.origin = Origin(checkpoint, layer.recipe, plan.spellings.get(name, {}))


def _plan_wide(
    model: torch.nn.Module, files: Files, names: Names, plan: Plan
) -> tuple[_Sources, dict[str, str]]:
    """Also returns the weights to tie, and what to."""
    groups: dict[str, dict[str, Destination]] = {}
    unplaced = sorted(plan.unplaced)
    for key in sorted(files.tensors.keys() - plan.taken - set(unplaced)):
        if (target := names.target(key)) is None:
            unplaced.append(key)
        else:
            groups.setdefault(target.name, {})[key] = target
    own, given = wide_state(model), set[str]()
    for targets in groups.values():
        outline = names.convert(targets, {key: files.tensors[key].to("meta") for key in targets})
        for name, tensor in outline.items():
            _check_fit(files, min(targets), tensor, own[name])
            given.add(name)
    given |= {name for tensors in plan.outline if plan.is_wide(tensors) for name in tensors}
    tied = getattr(model, "all_tied_weights_keys", {}).items()
    quantized = {name for tensors in plan.outline for name in tensors}
    ties = {k: s for k, s in tied if k in own and s in given and k not in given | quantized}
    loaded = {id(own[name]) for name in given}  # One name is enough for tied weights.
    missing = [
        name for name, tensor in own.items() if id(tensor) not in loaded and name not in ties
    ]
    if missing := [name for name in missing if name not in quantized]:
        raise ValueError(f"the checkpoint lacks {_some(missing)}")
    if unplaced:
        warnings.warn(f"the model has no place for {_some(unplaced)}", stacklevel=3)
    return list(groups.values()), ties


def _check_fit(files: Files, key: str, given: Tensor, own: Tensor) -> None:
    if given.shape != own.shape:
        shapes = f"{tuple(given.shape)} in the checkpoint, and {tuple(own.shape)} in the model"
        raise files.error(key, f"has shape {shapes}")
    if own.is_floating_point() and given.dtype != own.dtype and 1 in (given.itemsize, own.itemsize):
        raise files.error(key, f"has dtype {given.dtype} and no scale; the model has {own.dtype}")


@torch.no_grad()
def _fill(target: Tensor, values: Tensor) -> None:
    if not target.is_meta:
        target.copy_(values)
        return
    values = values.to(target.dtype, copy=True)
    if isinstance(target, torch.nn.Parameter):
        values = torch.nn.Parameter(values, target.requires_grad)
    torch.utils.swap_tensors(target, values)  # Unlike an assignment, this keeps weights tied.


def _fill_computed_buffers(module: Any, owner: Any = None) -> None:
    """Those that no checkpoint has, such as a rotation's frequencies."""
    owner = module if hasattr(module, "_init_weights") else owner
    stored = module.state_dict().keys() if module._buffers else ()
    empty = [n for n, b in module.named_buffers(recurse=False) if b.is_meta and n not in stored]
    if empty and owner is None:
        warnings.warn(f"the buffer {empty[0]} stays on the meta device", stacklevel=2)
    elif empty:
        for name in empty:
            setattr(module, name, torch.zeros_like(getattr(module, name), device="cpu"))
        with torch.no_grad():
            owner._init_weights(module)
    for child in module.children():
        _fill_computed_buffers(child, owner)


def _generation_config(model: Any, folder: Path) -> dict[str, Any]:
    own = getattr(model, "generation_config", None)
    if own is None or not (folder / "generation_config.json").exists():
        return {}
    return {"generation_config": type(own).from_pretrained(folder)}


@contextlib.contextmanager
def _with_separate_experts(model: Any, files: Files) -> Iterator[None]:
    """Llama 4's experts become MLPs if the files have wide ones so. An error undoes that."""
    old = {n: m for n, m in model.named_modules() if is_llama_4s(type(m))}
    if not old or not has_separate_wide_experts(files):
        yield
        return
    from transformers.quantizers.base import SequentialLlama4TextExperts as Separate

    try:
        for name, module in old.items():
            with torch.device("meta"):
                separate = Separate(model.config.get_text_config()).to(module.down_proj.dtype)
            model.set_submodule(name, separate.to_empty(device=module.down_proj.device))
        yield
    except BaseException:
        for name, module in old.items():
            model.set_submodule(name, module)
        raise


def _some(names: Iterable[str]) -> str:
    first, *others = names
    return f"{first} and {len(others)} more" if others else first
