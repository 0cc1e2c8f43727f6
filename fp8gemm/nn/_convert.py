"""Turns a model's layers into FP8 ones, and back."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any, NamedTuple, TypeVar

import torch

from .._formats.elements import WIDE_DTYPES
from .._integrations import accelerate
from .._support.checks import check_tensor
from ._experts import PROJECTIONS, Experts, WideForm
from ._fusion import fuse
from ._layer import Layer
from ._linear import Linear
from ._recipes import parse_recipe

Filter = Callable[[torch.nn.Module, str], bool]
_Model = TypeVar("_Model", bound=torch.nn.Module)
_log = logging.getLogger("fp8gemm")
_READ_BY_OWNER = "their owner reads their weights"
_IN_ADAPTER = "they belong to an adapter"


def convert(
    model: _Model, recipe: str, *, training: bool = False, filter: Filter | None = None
) -> _Model:
    """Turns the model's linear layers and experts into FP8 ones, in place, and returns it. The
    logger "fp8gemm" says how much that was, and what was left and why.

    Args:
        recipe: "tensorwise", "rowwise" or "blockwise". Without `training`, also "mxfp8", "mxfp4"
            or "nvfp4", whose activations stay wide.
        training: Keeps the weights wide, with gradients. A later call without it freezes them.
        filter: Takes a layer and its name, and says whether to convert it. For experts and Conv1D
            it gets an empty `torch.nn.Linear` of their size.
    """
    recipe = parse_recipe(recipe, training)
    if not training and any(_is_sharded(module) for module in model.modules()):
        raise ValueError("the model is sharded already; call convert before fully_shard")
    choice = choose(model, recipe, training, filter)
    for name, layer in choice.layers.items():
        for key, weight in weights_of(layer):
            check_tensor(f"{name}.{key}".lstrip("."), weight, WIDE_DTYPES)
    choice.report(model, recipe)
    for layer in choice.layers.values():
        with accelerate.onloaded(layer):
            adopt(layer).quantize(recipe, training)
    for name in (*choice.left.get(_READ_BY_OWNER, ()), *choice.left.get(_IN_ADAPTER, ())):
        model.get_submodule(name).register_load_state_dict_pre_hook(_take_quantized)
    fuse(model)
    return model


def restore(model: _Model) -> _Model:
    """Turns the model's FP8 layers into ordinary wide ones, in place, and returns it. Weights that
    were quantised keep their rounding."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, Layer)}
    for name, layer in layers.items():
        if isinstance(layer, Experts) and layer._wide_class is None:
            raise ValueError(f"{name or 'the model'} was made as nn.Experts, and has no wide form")
    for layer in layers.values():
        with accelerate.onloaded(layer):
            layer.widen()
    fuse(model)
    for module in model.modules() if layers else ():
        if hasattr(module, "save_pretrained") and "config" in vars(module):
            for name in ("hf_quantizer", "is_quantized", "quantization_method"):
                vars(module).pop(name, None)
            for name in ("quantization_config", "_is_quantized"):
                vars(module.config).pop(name, None)
    return model


def adopt(layer: torch.nn.Module) -> Linear | Experts:
    return Linear.adopt(layer) if WideForm.of(layer) is None else Experts.adopt(layer)


def is_conv1d(module: object) -> bool:
    """GPT-2's linear layer, whose weights are (K, N)."""
    return (type(module).__name__, type(module).__module__) == (
        "Conv1D",
        "transformers.pytorch_utils",
    )


def weights_of(layer: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    names = PROJECTIONS if hasattr(layer, "down_proj") else ("weight",)
    return ((name, getattr(layer, name)) for name in names if hasattr(layer, name))


class Choice(NamedTuple):
    layers: dict[str, torch.nn.Module]
    left: dict[str, list[str]]  # Names, by the reason.

    def report(self, model: torch.nn.Module, recipe: str) -> None:
        own = sum(w.numel() for layer in self.layers.values() for _, w in weights_of(layer))
        share = own / max(sum(p.numel() for p in model.parameters()), 1)
        left = "".join(
            f"; left {len(names)}, such as {names[0] or 'the model'}, because {reason}"
            for reason, names in self.left.items()
        )
        if self.layers:
            words = (len(self.layers), recipe, 100 * share, left)
            _log.info("converted %d layers to %s, %.0f%% of the parameters%s", *words)
        else:
            warnings.warn(f"fp8gemm converted nothing{left}", stacklevel=3)


def choose(model: torch.nn.Module, recipe: str, training: bool, filter: Filter | None) -> Choice:
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    modules, choice = dict(model.named_modules()), Choice({}, {})
    adapters = tuple(f"{name}." for name, m in modules.items() if hasattr(m, "adapter_layer_names"))
    for name, layer in modules.items():
        if (sizes := _sizes(layer)) is None:
            continue
        path, _, attribute = name.rpartition(".")
        is_base = attribute == "base_layer"
        owner, _, attribute = path.rpartition(".") if is_base else (path, "", attribute)
        weights = [weight for _, weight in weights_of(layer)]
        if isinstance(layer, Layer) and (layer.is_frozen or training):
            reason = "they are converted already"
        elif not isinstance(layer, Layer) and not _is_known(layer, training):
            reason = f"a {type(layer).__name__} may compute something else"
        elif name.startswith(adapters) and not (is_base and isinstance(layer, torch.nn.Linear)):
            reason = _IN_ADAPTER
        elif not training and any(owners[id(weight)] > 1 for weight in weights):
            reason = "their weights are tied"
        elif not training and name and attribute in _weights_read_by(modules[owner]):
            reason = _READ_BY_OWNER
        elif recipe.endswith("fp4") and any(size % 2 for size in _depths(layer, sizes)):
            reason = "FP4 needs an even number of inputs"
        elif filter is not None and not filter(_as_linear(layer, sizes), name):
            reason = "the filter says so"
        else:
            choice.layers[name] = layer
            continue
        choice.left.setdefault(reason, []).append(name)
    return choice


def _sizes(layer: Any) -> tuple[int, int] | None:
    """The inputs and outputs of anything that holds a product's weights."""
    if isinstance(layer, torch.nn.Linear):
        return layer.in_features, layer.out_features
    if is_conv1d(layer):
        return layer.weight.shape[0], layer.weight.shape[1]
    down = getattr(layer, "down_proj", None)
    if not isinstance(down, torch.Tensor) or down.dim() != 3:
        return None
    transposed = getattr(layer, "is_transposed", False) and not getattr(layer, "is_frozen", False)
    hidden, width = (down.mT if transposed else down).shape[1:]
    return hidden, 2 * width


def _depths(layer: torch.nn.Module, sizes: tuple[int, int]) -> tuple[int, ...]:
    return (sizes[0], sizes[1] // 2) if hasattr(layer, "down_proj") else sizes[:1]


def _is_known(layer: torch.nn.Module, training: bool) -> bool:
    if type(layer) is torch.nn.Linear or is_conv1d(layer):
        return not training or not is_conv1d(layer)  # An optimiser may hold the old weights.
    is_split = any(hasattr(weight, "placements") for _, weight in weights_of(layer))
    return WideForm.of(layer) is not None and not is_split


def _as_linear(layer: torch.nn.Module, sizes: tuple[int, int]) -> torch.nn.Module:
    if isinstance(layer, torch.nn.Linear):
        return layer
    dtype = next(weights_of(layer))[1].dtype
    return torch.nn.Linear(*sizes, bias=is_conv1d(layer), device="meta", dtype=dtype)


def _is_sharded(module: torch.nn.Module) -> bool:
    return any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)


def _weights_read_by(owner: torch.nn.Module) -> set[str]:
    """The attributes whose `weight` its forward pass names, as T5's does to pick a type."""
    own = (vars(base).get("forward") for base in type(owner).__mro__)
    codes = (getattr(inspect.unwrap(f), "__code__", None) for f in own if f is not None)
    return {name for code in codes if code is not None for name in _weights_named_in(code)}


@functools.cache
def _weights_named_in(code: CodeType) -> list[str]:
    return [
        first.argval
        for first, second in itertools.pairwise(dis.get_instructions(code))
        if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight"
    ]


def _take_quantized(layer: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """The first release converted such layers too, and what it stored has to load."""
    if f"{prefix}weight_scale" in state and type(layer) is torch.nn.Linear:
        data, scale = (state[prefix + name] for name in ("weight", "weight_scale"))
        if data.shape == layer.weight.shape:
            Linear.adopt(layer).take(*(t.to(layer.weight.device, copy=True) for t in (data, scale)))
