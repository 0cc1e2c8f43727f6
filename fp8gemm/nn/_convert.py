"""Turns a model's layers into quantised ones, and back."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._formats.elements import WIDE_DTYPES
from .._formats.granularities import nvfp4_global_scale
from .._formats.recipe import Recipe
from .._fusion.experts import GATED, arrangements_of, holds_experts, is_transposed, projections_of
from .._fusion.linears import computes_linear, is_conv1d, is_grouped
from .._fusion.roles import joined_groups, sensitive_layers
from .._integrations import accelerate
from .._ops.experts.check import MAX_EXPERTS
from .._support.checks import check_tensor
from ._experts import Experts
from ._fusion import fuse
from ._layer import Layer, check_recipe
from ._linear import Linear

Filter = Callable[[torch.nn.Module, str], bool]
_Model = TypeVar("_Model", bound=torch.nn.Module)
_log = logging.getLogger("fp8gemm")
_SMALLEST_SIZE = 32  # A narrower layer gains nothing, and is often a sensitive one.


def convert(
    model: _Model, recipe: Recipe | str, *, training: bool = False, filter: Filter | None = None
) -> _Model:
    """Turns the model's linear layers and experts into quantised ones, in place, and returns it.
    The logger "fp8gemm" says how much that was, and what was left and why.

    Args:
        recipe: A `Recipe`, or a preset's name. Training takes only the FP8 ones.
        training: Keeps the weights wide, with gradients. A later call without it freezes them.
        filter: Takes a layer and its name, and says whether to convert it. For experts and Conv1D
            it gets an empty `torch.nn.Linear` of their size. Without one, output heads, routers,
            a diffusion model's embedders and final projections, layers with fewer than 32 inputs
            or outputs, and those that the model keeps in FP32 stay wide.
    """
    recipe = check_recipe(recipe, training)
    if not training and any(_is_sharded(module) for module in model.modules()):
        raise ValueError("the model is sharded already; call convert before fully_shard")
    choice = choose(model, recipe, training, filter)
    for name, layer in choice.layers.items():
        for key, weight in weights_of(layer):
            check_tensor(f"{name}.{key}".lstrip("."), weight, WIDE_DTYPES)
    choice.report(model, recipe)
    for group in joined_groups(choice.layers):
        layers = [choice.layers[name] for name in group]
        shared = _shared_global_scale(layers) if recipe.weights == "nvfp4" and group[1:] else None
        for layer in layers:
            with accelerate.onloaded(layer):
                if training:
                    adopt(layer).make_trainable(recipe)
                else:
                    adopt(layer).quantize(recipe, shared)
    choice.watch_the_others(model)
    fuse(model)
    return model


def restore(model: _Model) -> _Model:
    """Turns the model's quantised layers into ordinary wide ones, in place, and returns it.
    Weights that were quantised keep their rounding."""
    layers = {name: m for name, m in model.named_modules() if isinstance(m, Layer)}
    for name, layer in layers.items():
        if isinstance(layer, Experts) and layer.wide_class is None:
            raise ValueError(f"{name or 'the model'} was made as nn.Experts, and has no wide form")
    for layer in layers.values():
        with accelerate.onloaded(layer):
            layer.widen()
    fuse(model)
    for module in model.modules():
        if (hook := vars(module).pop("_fp8gemm_hook", None)) is not None:
            hook.remove()
        vars(module).pop("_fp8gemm_left", None)
    if layers:
        forget_quantizer(model)
    return model


def forget_quantizer(model: torch.nn.Module) -> None:
    """Takes back what transformers and diffusers note on a model that they load quantised."""
    for module in model.modules():
        if hasattr(module, "save_pretrained"):
            for name in ("hf_quantizer", "is_quantized", "quantization_method"):
                vars(module).pop(name, None)
            for name in ("quantization_config", "_is_quantized") * ("config" in vars(module)):
                vars(module.config).pop(name, None)


def adopt(layer: torch.nn.Module) -> Linear | Experts:
    return Experts.adopt(layer) if holds_experts(layer) else Linear.adopt(layer)


def _shared_global_scale(layers: list[Any]) -> Tensor:
    """Engines join these layers, and keep one global scale for them all."""
    scales = []
    for layer in layers:
        with accelerate.onloaded(layer):
            scales.append(nvfp4_global_scale(layer.weight))
    return torch.stack([scale.to(scales[0].device) for scale in scales]).amax(0)


def weights_of(layer: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    names = projections_of(layer) if holds_experts(layer) else ("weight",)
    return ((name, getattr(layer, name)) for name in names if hasattr(layer, name))


class Selection(NamedTuple):
    layers: dict[str, torch.nn.Module]
    left: dict[str, list[str]]  # Names, by the reason.

    def report(self, model: torch.nn.Module, recipe: Recipe) -> None:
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

    def watch_the_others(self, model: torch.nn.Module) -> None:
        """A state dict may have those quantised, and torch would take their codes for values."""
        for reason, name in (
            (reason, name) for reason, names in self.left.items() for name in names
        ):
            layer: Any = model.get_submodule(name)
            if not isinstance(layer, Layer):
                layer._fp8gemm_left = reason
                if "_fp8gemm_hook" not in vars(layer):
                    layer._fp8gemm_hook = layer.register_load_state_dict_pre_hook(_take_quantized)


def choose(
    model: torch.nn.Module, recipe: Recipe, training: bool, filter: Filter | None
) -> Selection:
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    modules, choice = dict(model.named_modules()), Selection({}, {})
    adapters = tuple(f"{name}." for name, m in modules.items() if hasattr(m, "adapter_layer_names"))
    sensitive = sensitive_layers(model) if filter is None else {}
    for name, layer in modules.items():
        if (sizes := sizes_of(layer)) is None:
            continue
        is_base = name.endswith(".base_layer")
        weights = [weight for _, weight in weights_of(layer)]
        if isinstance(layer, Layer) and (layer.is_frozen or (training and layer.is_trainable)):
            reason = "they are converted already"
        elif not isinstance(layer, Layer) and not _is_known(layer, training):
            reason = f"a {type(layer).__name__} may compute something else"
        elif name.startswith(adapters) and not (is_base and not is_conv1d(layer)):
            reason = "they belong to an adapter"
        elif not training and any(owners[id(weight)] > 1 for weight in weights):
            reason = "their weights are tied"
        elif recipe.format.element == "e2m1" and any(size % 2 for size in _depths(layer, sizes)):
            reason = "FP4 needs an even number of inputs"
        elif holds_experts(layer) and len(weights[0]) > MAX_EXPERTS:
            reason = f"there are more than {MAX_EXPERTS} experts"
        elif layer in sensitive:
            reason = f"they are {sensitive[layer]}"
        elif filter is None and name and min(sizes) < _SMALLEST_SIZE:
            reason = f"they have fewer than {_SMALLEST_SIZE} inputs or outputs"
        elif filter is not None and not filter(_as_linear(layer, sizes), name):
            reason = "the filter says so"
        else:
            choice.layers[name] = layer
            continue
        choice.left.setdefault(reason, []).append(name)
    return choice


def sizes_of(layer: Any) -> tuple[int, int] | None:
    """The inputs and outputs of anything that holds a product's weights."""
    if isinstance(layer, torch.nn.Linear):
        return layer.in_features, layer.out_features
    if is_conv1d(layer):
        return layer.weight.shape[0], layer.weight.shape[1]
    if not holds_experts(layer):
        stack = layer._parameters.get("weight")
        is_stack = stack is not None and stack.dim() == 3 and not hasattr(layer, "kernel_size")
        return (stack.shape[2], stack.shape[1]) if is_stack else None
    hidden, width = layer.down_proj.shape[1:][:: -1 if is_transposed(layer) else 1]
    return hidden, (1 + (projections_of(layer) == GATED)) * width


def _depths(layer: Any, sizes: tuple[int, int]) -> Any:
    return layer.down_proj.shape[1:] if holds_experts(layer) else sizes[:1]


def _is_known(layer: torch.nn.Module, training: bool) -> bool:
    if isinstance(layer, torch.nn.Linear):
        kind: Any = type(layer)
        return computes_linear(kind) or (is_grouped(kind) and not training)
    if is_conv1d(layer):
        return not training  # An optimiser may hold the old weights.
    is_split = any(hasattr(weight, "placements") for _, weight in weights_of(layer))
    return arrangements_of(layer) is not None and not is_split


def _as_linear(layer: torch.nn.Module, sizes: tuple[int, int]) -> torch.nn.Module:
    if isinstance(layer, torch.nn.Linear):
        return layer
    dtype = next(weights_of(layer))[1].dtype
    return torch.nn.Linear(*sizes, bias=is_conv1d(layer), device="meta", dtype=dtype)


def _is_sharded(module: torch.nn.Module) -> bool:
    return any(kind.__name__ == "FSDPModule" for kind in type(module).__mro__)


def _take_quantized(
    layer: Any, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any
) -> None:
    """A hook on layers that were left wide. Pickles name it."""
    names = [name for name, _ in weights_of(layer)]
    given = [t for name in names if (t := state.get(prefix + name)) is not None and t.itemsize == 1]
    if not given or isinstance(layer, Layer):
        return
    if not _is_known(layer, training=False):
        rest[-1].append(
            f"{prefix}{names[0]} is quantised, which a {type(layer).__name__} cannot be"
        )
    else:
        adopted = adopt(layer)
        adopted.is_trainable = False  # The state has its biases in the kernels' order.
        if adopted.take_state(state, prefix, metadata, rest[-1]):
            return
        adopted.is_trainable = isinstance(adopted, Experts)
        adopted.widen()
    state.update({prefix + name: getattr(layer, name) for name in names})
