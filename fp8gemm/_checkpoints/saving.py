"""`save_pretrained` for frozen layers, so that a folder means the same to every reader."""

from __future__ import annotations

import inspect
import itertools
import re
import warnings
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats.joining import Mismatch, by_row
from .._fusion.experts import is_llama_4s
from .._fusion.roles import joined_groups, sensitive_layers
from .._support.files import write_text
from .entries import Publisher, separate_places
from .entry import FileEntry
from .formats import BY_METHOD, FORMATS


def save_pretrained(original: Callable[..., Any], model: Any, *given: Any, **named: Any) -> Any:
    layers = frozen_layers(model)
    is_ours = layers or any(map(was_quantized, model.modules()))
    if not is_ours or getattr(model, "_hf_peft_config_loaded", False):
        return original(model, *given, **named)
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    call = inspect.signature(original).bind(model, *given, **named)
    call.apply_defaults()
    state = dict(call.arguments["state_dict"] or model.state_dict())
    check_gathered(state)

    publisher = Publisher(model)
    entries = {name: publisher.entries(name, layer, state) for name, layer in layers.items()}
    written = _as_loaded(model, layers, entries) or _anew(model, layers, entries)
    for name, layer in layers.items():
        _take_out(state, name, layer, stays_quantized=name in written.layers)
    _warn_of_wide([name for name in layers if name not in written.layers])
    settings = _with_wide_layers(written, model, publisher, state)
    state = publisher.published(remove_tied_weights_from_state_dict(state, model))
    call.arguments.update(state_dict=written.tensors | state, save_original_format=False)
    with (
        changed(model.config.get_text_config(), quantization_config=None),
        changed(model.config, quantization_config=settings),
        changed(model, hf_quantizer=None),
    ):
        result = original(*call.args, **call.kwargs)
    folder = Path(call.arguments["save_directory"])
    for name, text in written.side_files.items() if call.arguments["is_main_process"] else ():
        write_text(folder / name, text)
    return result


def check_gathered(state: dict[str, Tensor]) -> None:
    if any(t.is_meta or hasattr(t, "placements") for t in state.values()):
        raise ValueError("an offloaded or sharded model with FP8 layers cannot be saved; gather it")


class _Written(NamedTuple):
    layers: Collection[str]
    tensors: dict[str, Tensor]
    settings: dict[str, Any] | None
    side_files: dict[str, str]
    is_as_loaded: bool = False  # Then its settings have the layers that were wide all along.


def frozen_layers(model: torch.nn.Module) -> dict[str, Any]:
    return {n: m for n, m in model.named_modules() if hasattr(m, "frozen_weights") and m.is_frozen}


def _as_loaded(
    model: Any, layers: dict[str, Any], entries: dict[str, list[FileEntry]]
) -> _Written | None:
    """With every tensor and setting of the checkpoint that all layers came from, if they did."""
    origins = [layer.origin for layer in layers.values()]
    if not origins or None in origins or len({id(origin.checkpoint) for origin in origins}) != 1:
        return None
    model_class, settings, unused, side_files = origins[0].checkpoint
    if model_class != type(model).__name__ or any(
        x.origin.recipe != x.recipe for x in layers.values()
    ):
        return None
    kept, tensors = (
        _joinable(model, entries, {name for name, own in entries.items() if own}),
        dict(unused),
    )
    try:
        for entry in (entry for name in kept for entry in entries[name]):
            tensors |= layers[entry.layer].origin.spellings[entry.place].tensors(entry)
    except (KeyError, Mismatch):
        return None
    is_whole = len(kept) == len(layers) and not any(map(was_quantized, model.modules()))
    return _Written(kept, tensors, settings, side_files if is_whole else {}, True)


def _anew(model: Any, layers: dict[str, Any], entries: dict[str, list[FileEntry]]) -> _Written:
    sensitive = sensitive_layers(model)
    entries = {
        n: list(map(_as_engines_take_it, own))
        for n, own in entries.items()
        if layers[n] not in sensitive
    }
    if not (every := list(itertools.chain(*entries.values()))):
        return _Written((), {}, None, {})
    form = next((each for each in FORMATS if each.settings_for(every) is not None), None)
    if form is None:
        raise ValueError(
            "no format has these layers' mix of e5m2, amax_cap and scale_rounding; "
            "save the model's state dict instead"
        )
    if not form.can_be_read_into(model):
        return _Written((), {}, None, {})
    held = {name for name, own in entries.items() if own and all(map(form.can_hold, own))}
    kept = _joinable(model, entries, held)
    every = [entry for name, own in entries.items() if name in kept for entry in own]
    tensors = {key: t for entry in every for key, t in form.spelling(entry).tensors(entry).items()}
    return _Written(kept, tensors, (form.settings_for(every) if every else None), {})


def _as_engines_take_it(entry: FileEntry) -> FileEntry:
    """vLLM has experts with one scale only beside tokens with a fixed one."""
    is_tensorwise = entry.is_expert and entry.weights.format.granularity == "tensorwise"
    return (
        entry._replace(weights=by_row(entry.weights))
        if is_tensorwise and not entry.is_stack
        else entry
    )


def _joinable(model: Any, entries: dict[str, list[FileEntry]], held: set[str]) -> set[str]:
    """Without the layers that an engine would join with a wide one, or with one of another form."""

    def form(name: str) -> Hashable:
        if name not in held:
            return None
        entry = entries[name][0]
        factor = entry.weights.global_scale
        return (
            entry.weights.format,
            entry.recipe.static,
            factor is None or factor.flatten()[0].item(),
        )

    names = (
        name
        for name, module in model.named_modules()
        if name in held or isinstance(module, torch.nn.Linear)
    )
    return {
        n
        for group in joined_groups(names)
        if len({*map(form, group)}) == 1
        for n in group
        if n in held
    }


def _take_out(state: dict[str, Tensor], name: str, layer: Any, stays_quantized: bool) -> None:
    """Leaves what is wide of the layer, in the form that its own class has."""
    prefix = f"{name}."
    wide = layer.wide_tensors(state, prefix, () if stays_quantized else layer.weight_names)
    for key in layer.state_dict():
        if not key.endswith("bias") and "." not in key:
            state.pop(prefix + key, None)
    state |= {f"{name}.{key}": tensor.contiguous().cpu() for key, tensor in wide.items()}


def _with_wide_layers(
    written: _Written, model: Any, publisher: Publisher, state: dict[str, Tensor]
) -> dict[str, Any] | None:
    """The settings, with every wide layer listed under its own name and its published one."""
    if written.settings is None:
        return None
    form, layers, experts = BY_METHOD[written.settings["quant_method"]], [], []
    for name, module in model.named_modules():
        is_matrix = getattr(module._parameters.get("weight"), "ndim", 0) == 2
        is_matrix &= not isinstance(module, torch.nn.Embedding)
        if name in written.layers or not (
            is_matrix or name in publisher.experts or was_quantized(module)
        ):
            continue
        if (
            written.is_as_loaded
            and not was_quantized(module)
            and not hasattr(module, "frozen_weights")
        ):
            continue
        keys = (
            [*publisher.experts[name].values()]
            if name in publisher.experts
            else [publisher.names.get(f"{name}.weight", f"{name}.weight")]
        )
        kind = getattr(module, "wide_class", type(module))
        if is_llama_4s(kind) and "compressed-tensors" in form.methods:
            keys = _separate_experts(state, name, keys[0])
        layers += [
            name,
            *(
                re.sub(r"(\.\d+\.\w+)?\.\w+$" if name in publisher.experts else r"\.\w+$", "", key)
                for key in keys
            ),
        ]
        experts += [
            key.removesuffix(".weight")
            for key in keys
            if name in publisher.experts and key.endswith(".weight")
        ]
    return form.leaving_wide(written.settings, layers, experts) if layers else written.settings


def _separate_experts(state: dict[str, Tensor], name: str, published: str) -> list[str]:
    """Gives each of Llama 4's wide experts its own matrices, and returns their published keys."""
    stacks = (*state.pop(f"{name}.gate_up_proj").chunk(2, 2), state.pop(f"{name}.down_proj"))
    for (expert, part), key in separate_places(f"{name}.down_proj", len(stacks[0])).items():
        state[key] = stacks[part][expert].t().contiguous()
    return list(separate_places(published, len(stacks[0])).values())


def was_quantized(module: Any) -> bool:
    """Whether it is wide now, which the model's config may not know."""
    if hasattr(module, "frozen_weights"):
        return not module.is_frozen and not module.is_trainable
    return hasattr(module, "_had_fp8gemm")


def _warn_of_wide(names: list[str]) -> None:
    if names:
        warnings.warn(
            f"other programs could not read {names[0]} quantised, so it and {len(names) - 1} more "
            "are saved wide, with their rounding",
            stacklevel=4,
        )


@contextmanager
def changed(owner: object, **values: object) -> Iterator[None]:
    """None takes an attribute away."""

    def assign(changes: dict[str, object]) -> None:
        for name, value in changes.items():
            vars(owner).pop(name, None)
            if value is not None:
                vars(owner)[name] = value

    before = {name: vars(owner).get(name) for name in values}
    assign(values)
    try:
        yield
    finally:
        assign(before)
