"""What the quantised layers have in common."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from .. import _migrations
from .._checkpoints.entry import Origin
from .._checkpoints.plan import copied
from .._formats.arrangement import Arrangement
from .._formats.elements import WIDE_DTYPES
from .._formats.frozen import FrozenWeight, frozen_in, part_names, unpacked, values_in
from .._formats.granularities import MICRO_BLOCKS, Format
from .._formats.inference import read_quantized
from .._formats.quantized import Quantized
from .._formats.recipe import PRESETS, Recipe
from .._integrations import accelerate, patches
from .._integrations.fsdp import GathersInFp8
from .._ops.quantize.calls import quantize_weights
from .._support.layout import contiguous_strides

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
_OWN_ATTRIBUTES = (
    *("_recipe", "_options", "needs_bf16", "fused_form", "_finding", "is_trainable", "origin"),
    *("wide_class", "arrangements", "resident_scales", "_keywords", "_rule", "place", "last_call"),
    "weighs_inputs",
)
_CAP, _ROUNDS_UP = "amax_cap", "scales_round_up"


class Layer(GathersInFp8):
    """Its weights are frozen: parameters of type FrozenWeight, which `model.to(dtype)` does not
    round again. Or they are wide, and then either trainable in FP8, or used as they are because
    something has replaced them."""

    arrangements: dict[str, Arrangement]  # By the names of its weights.
    _parameters: dict[str, Any]
    is_trainable = False
    origin: Origin | None = None  # If it was loaded from a checkpoint.
    wide_class: type[torch.nn.Module] | None = None  # What it was before it was converted.
    _recipe = Recipe()

    @property
    def weight_names(self) -> tuple[str, ...]:
        return tuple(self.arrangements)

    @property
    def input_scale_names(self) -> tuple[str, ...]:
        return tuple(f"{name}_input_scale".removeprefix("weight_") for name in self.arrangements)

    @property
    def recipe(self) -> Recipe:
        has_scale = any(self._buffers.get(name) is not None for name in self.input_scale_names)
        return replace(self._recipe, static=has_scale)

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        recipe = self._as_served(check_recipe(recipe, self.is_trainable))
        weights = next(iter(self.frozen_weights().values()), None)
        if weights is not None and weights.format.recipe != recipe.weights:
            raise ValueError(f"the recipe is {recipe}, but the weights are {weights.format.recipe}")
        self._recipe = replace(recipe, static=False)
        for name in self.input_scale_names:
            given, device = self._buffers.get(name), getattr(self, self.weight_names[0]).device
            one = torch.ones(1, 1, dtype=torch.float32, device=device) if given is None else given
            self._buffers[name] = one if recipe.static else None
        self._derive_options()

    @property
    def is_frozen(self) -> bool:
        return len(self.frozen_weights()) == len(self.weight_names)

    def frozen_weights(self) -> dict[str, FrozenWeight]:
        found = {name: frozen_in(self._parameters.get(name)) for name in self.weight_names}
        return {name: weight for name, weight in found.items() if weight is not None}

    def gathered_format(self, name: str) -> Format | None:
        """A block of scales must not hold rows of two experts."""
        form, shape = self._recipe.format, self._parameters[name].shape
        is_plain = self.is_trainable and self.arrangements.get(name) == Arrangement()
        return form if is_plain and (len(shape) == 2 or shape[1] % form.block_rows == 0) else None

    def after_adoption(self) -> None:
        self.recipe = self._recipe
        accelerate.assemble_offloaded(self, self._offloaded)

    def quantize(self, recipe: Recipe, global_scale: Tensor | None = None) -> None:
        """Freezes its wide weights. `global_scale` is NVFP4's, if other layers share it."""
        for name in self.weight_names:
            wide = self.arrangements[name].to_kernels(getattr(self, name).detach())
            self.take(name, quantize_weights(wide, recipe, global_scale))
        self.recipe = recipe

    def make_trainable(self, recipe: Recipe) -> None:
        self.is_trainable = True
        self.recipe = recipe

    def take(self, name: str, weights: Quantized, dtype: torch.dtype | None = None) -> None:
        """Holds these in place of the weights of that name. Their recipe becomes its own."""
        old = self._parameters.get(name)
        if not isinstance(old, FrozenWeight) or not old.receive(weights):
            dtype = dtype or getattr(self, name).dtype
            self._parameters[name] = FrozenWeight.of(
                weights.map(Tensor.detach), dtype, self.arrangements[name]
            )
        self.is_trainable = False
        if name == self.weight_names[0] and self._recipe.weights != weights.format.recipe:
            self._recipe = Recipe(weights.format.recipe)
            self._derive_options()
        patches.apply_for(self)

    def hold(self, name: str, tensor: Tensor | None) -> None:
        """For a bias or a fixed scale. It copies where it can, since a graph may point there."""
        old = getattr(self, name, None)
        if old is not None and tensor is not None and _can_receive(old, tensor):
            with torch.inference_mode(old.is_inference()), torch.no_grad():
                old.copy_(tensor)
        elif tensor is not None and name in self._parameters:
            self._parameters[name] = torch.nn.Parameter(
                tensor.detach(), getattr(old, "requires_grad", False)
            )
        else:
            self.register_buffer(name, None if tensor is None else tensor.detach())

    def quantized_in(self, name: str, state: Mapping[str, Any], prefix: str = "") -> Quantized:
        """The weights of that name in a state dict. They have its own format, if it has one."""
        codes, scale, factor = (state.get(prefix + key) for key in part_names(name))
        if isinstance(codes, FrozenWeight):
            return codes.quantized
        if codes is None or scale is None:
            lacking = part_names(name)[codes is not None]
            raise ValueError(
                f"{prefix}{name} needs codes and scales together, and {lacking} is missing"
            )
        own = self.frozen_weights().get(name)
        if own is None:
            return read_quantized((prefix + name, "its scale"), unpacked(codes), scale, factor)
        scale, factor = _shaped_as(own.scale, scale), _shaped_as(own.global_scale, factor)
        return Quantized(unpacked(codes), scale, own.format, factor)

    def wide_tensors(
        self, state: Mapping[str, Any], prefix: str, names: Sequence[str]
    ) -> dict[str, Tensor]:
        """The values of those weights in a state, and whatever else this class has reordered, as
        `wide_class` holds them."""
        found = {}
        for name in names:
            weights = state[prefix + name]
            if weights.itemsize == 1:
                own = self.frozen_weights()[name]
                weights = FrozenWeight.of(
                    self.quantized_in(name, state, prefix), own.dtype, own.arrangement
                )
            found[name] = values_in(weights.detach())
        return found

    def _own_wide_tensors(self) -> dict[str, Tensor]:
        return self.wide_tensors(self._buffers | self._parameters, "", self.weight_names)

    def widen(self) -> None:
        """Becomes an ordinary layer again."""
        assert self.wide_class is not None
        for name, tensor in ({} if self.is_trainable else self._own_wide_tensors()).items():
            old = getattr(self, name)
            if old.data_ptr() != tensor.data_ptr() or old.stride() != tensor.stride():
                self._parameters[name] = torch.nn.Parameter(tensor.contiguous())
        for name in self.input_scale_names:
            self._buffers.pop(name, None)
        kind = self.wide_class
        for name in _OWN_ATTRIBUTES:
            vars(self).pop(name, None)
        self._had_fp8gemm = True  # The model's config may still say that it is quantised.
        accelerate.set_class(self, kind)

    def _as_served(self, recipe: Recipe) -> Recipe:
        return recipe

    def _derive_options(self) -> None:
        """Its op's options are worked out once, since every call needs them."""
        raise NotImplementedError

    def _refuse_gradient(self) -> None:
        raise RuntimeError(
            "frozen weights have no gradient, but these require one. Call requires_grad_(False) on "
            "them; or to train them, fp8gemm.nn.restore(layer) and then perhaps "
            "fp8gemm.nn.convert(layer, recipe, training=True)"
        )

    def __getattr__(self, name: str) -> Any:
        """Each key of the state dict is an attribute, as distributed checkpoints expect."""
        if name.endswith(("_scale", _CAP, _ROUNDS_UP)) and name not in self._buffers:
            entries = self._entries()
            if name in entries:
                return entries[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.endswith(("_scale", _CAP)) and name not in self._buffers:
            raise AttributeError(
                f"{name} follows from the layer's weights and recipe, so set those"
            )
        super().__setattr__(name, value)
        if name == "_hf_hook":
            accelerate.assemble_offloaded(self, self._offloaded)

    def _offloaded(self, name: str, state: Mapping[str, Any]) -> Tensor:
        own, value = self.frozen_weights().get(name), state[name]
        if own is None or isinstance(value, FrozenWeight):
            return value  # type: ignore[no-any-return]
        resident = vars(self).get("resident_scales", {})
        keys = [
            key for key, part in zip(part_names(name), own.parts, strict=True) if part is not None
        ]
        parts = {key: resident[key] if key in resident else state[key] for key in keys}
        return FrozenWeight.of(self.quantized_in(name, parts), own.dtype, own.arrangement)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_migrations.pickled_layer(state, self.weight_names))  # type: ignore[no-untyped-call]
        self._derive_options()
        if not self.is_trainable:
            patches.apply_for(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keeping_type(tensor: Tensor) -> Tensor:
            bits = tensor.detach().view(_INTEGERS[tensor.itemsize])
            moved = fn(bits)
            if moved.dtype != bits.dtype:  # `type` converts integers too.
                moved = bits.to(moved.device)
            return tensor if moved is bits else moved.view(tensor.dtype)

        frozen = {n: p for n, p in self._parameters.items() if isinstance(p, FrozenWeight)}
        scales = {id(self._buffers.get(name)) for name in self.input_scale_names}
        self._parameters.update(dict.fromkeys(frozen))
        try:
            super()._apply(lambda t: keeping_type(t) if id(t) in scales else fn(t), recurse)
        finally:
            self._parameters.update(frozen)
        for weight in frozen.values():
            dtype = fn(torch.empty(0, dtype=weight.dtype, device=weight.device)).dtype
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.map(keeping_type, dtype if dtype in WIDE_DTYPES else None)
        return self

    def _entries(self) -> dict[str, Tensor]:
        """What its state dict has in place of the frozen weights."""
        entries: dict[str, Any] = {}
        for name, weight in self.frozen_weights().items():
            entries |= dict(zip(part_names(name), weight.parts, strict=True))
            if (whole := getattr(self, name)) is not weight:
                entries[name] = _distributed_as(whole, weight.codes)
        if entries and self._recipe.amax_cap is not None:
            entries[_CAP] = torch.tensor([self._recipe.amax_cap], dtype=torch.float32, device="cpu")
        if entries and self._recipe.scale_rounding == "rceil":
            entries[_ROUNDS_UP] = torch.ones(1, dtype=torch.bool, device="cpu")
        return {key: tensor.detach() for key, tensor in entries.items() if tensor is not None}

    @property
    def _was_replaced(self) -> bool:
        weights = (self._parameters.get(name) for name in self.weight_names)
        is_wide = (
            w is not None and frozen_in(w) is None and w.dtype in WIDE_DTYPES for w in weights
        )
        return not self.is_trainable and any(is_wide)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        is_wide = self._was_replaced
        for name in self.input_scale_names if is_wide else ():
            destination.pop(prefix + name, None)
        for key, tensor in (self._own_wide_tensors() if is_wide else self._entries()).items():
            destination[prefix + key] = tensor.contiguous() if is_wide else tensor

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: Any, *rest: Any
    ) -> None:
        given = [state.get(prefix + name) for name in self.weight_names]
        is_wide = any(
            t is not None and frozen_in(t) is None and t.dtype in WIDE_DTYPES for t in given
        )
        if is_wide and not self.is_trainable and self.wide_class is not None:
            if self.is_frozen:
                warnings.warn(
                    "a layer is wide in the state dict, so it becomes wide again", stacklevel=2
                )
            self.widen()
            self._load_from_state_dict(state, prefix, metadata, *rest)
        elif (is_wide and not self.is_frozen) or self.take_state(state, prefix, metadata, rest[-1]):
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    def take_state(
        self, state: dict[str, Any], prefix: str, metadata: Any, errors: list[str]
    ) -> bool:
        """Takes its frozen weights, and what goes with them, out of a state dict. It leaves torch
        nothing to do for those, and says whether all was well."""
        if f"{prefix}weight_scale_inv" in state:  # As `save_pretrained` may name it.
            state[f"{prefix}weight_scale"] = state.pop(f"{prefix}weight_scale_inv")
        names = [
            n for n in self.weight_names if any(prefix + key in state for key in part_names(n))
        ]
        try:
            found = {name: self._fitting(name, state, prefix) for name in names}
        except (TypeError, ValueError) as error:
            errors.append(f"{error}; convert the model in the same way as the one that was saved")
            return False
        for name, weights in found.items():
            own, device = self.frozen_weights().get(name), getattr(self, name).device
            if own is not None and own is not self._parameters[name]:
                own.receive(weights._replace(data=weights.data.to_local()))
            elif metadata.get("assign_to_params_buffers") or device.type == "meta":
                self._parameters[name] = FrozenWeight.of(
                    weights, getattr(self, name).dtype, self.arrangements[name]
                )
                self.take(name, weights)
            else:
                self.take(
                    name,
                    weights if own is not None else copied({name: weights}, device)[name],
                )
            for key in part_names(name):
                state.pop(prefix + key, None)
            state[prefix + name] = self._parameters[name]
        if found:
            cap, rounds_up = (state.pop(prefix + key, None) for key in (_CAP, _ROUNDS_UP))
            rounding = self._recipe.scale_rounding if self._recipe.tokens in MICRO_BLOCKS else None
            self.recipe = replace(
                self._recipe,
                static=any(prefix + name in state for name in self.input_scale_names),
                amax_cap=None if cap is None else float(cap),
                scale_rounding="rceil" if rounds_up else rounding,
            )
        for name in self.input_scale_names:
            if prefix + name in state:
                state[prefix + name] = _shaped_as(self._buffers[name], state[prefix + name])
            elif found:
                self._buffers[name] = None
        return True

    def _fitting(self, name: str, state: dict[str, Any], prefix: str) -> Quantized:
        codes, own = state.get(prefix + name), getattr(self, name)
        if codes is not None and (
            self.is_trainable or (frozen_in(codes) is None and codes.itemsize != 1)
        ):
            kind = "wide" if self.is_trainable else "quantised"
            raise TypeError(
                f"{prefix}{name} has dtype {codes.dtype}, and the layer's weights are {kind}"
            )
        weights, frozen = self.quantized_in(name, state, prefix), frozen_in(own)
        shape = own.shape[:-2] + own.shape[-2:][:: -1 if self.arrangements[name].transposed else 1]
        if weights.shape != shape:
            raise ValueError(
                f"{prefix}{name} has shape {weights.shape}, and the layer {tuple(shape)}"
            )
        if frozen is not None and _form(weights) != _form(frozen.quantized):
            raise ValueError(f"{prefix}{name} and its scales are not {frozen.format.granularity}")
        return weights


def check_recipe(recipe: Recipe | str, training: bool) -> Recipe:
    recipe = Recipe.of(recipe)
    trainable = [name for name in PRESETS if name not in MICRO_BLOCKS]
    if training and str(replace(recipe, accumulation="accurate")) not in trainable:
        raise ValueError(
            f"recipe is {recipe}; training takes {', '.join(trainable)}, with either accumulation"
        )
    return recipe


def _form(weights: Quantized) -> tuple[Any, ...]:
    scales = [t if t is None else (t.shape, t.dtype) for t in (weights.scale, weights.global_scale)]
    return weights.data.dtype, weights.format, scales


def _shaped_as(own: Tensor | None, given: Any) -> Any:
    if own is None or given is None or own.numel() != given.numel():
        return given
    given = given.to(own.dtype) if {own.dtype, given.dtype} <= {*WIDE_DTYPES} else given
    return given if given.dim() == own.dim() else given.reshape(own.shape)


def _distributed_as(whole: Any, codes: Tensor) -> Tensor:
    shape = (len(whole), *codes.shape[1:])
    options = {"shape": torch.Size(shape), "stride": contiguous_strides(shape)}
    found: Tensor = whole.from_local(codes, whole.device_mesh, whole.placements, **options)
    return found


def _can_receive(old: Tensor, new: Tensor) -> bool:
    alike = (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
    return alike and not old.is_meta
