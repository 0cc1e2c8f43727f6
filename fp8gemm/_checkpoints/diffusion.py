"""The files of diffusion models: ComfyUI's, BFL's and ModelOpt's."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._formats.elements import FP4, FP8_DTYPES, as_bytes
from .._formats.quantized import Quantized
from .._formats.recipe import Recipe
from .._formats.swizzle import unswizzle_scales
from .._support.layout import ceil_div, round_up
from .files import Files, Unserved
from .formats.base import WIDE_BITS
from .stored import Stored, find_stored
from .tokens import recipe_for, token_bits

_MARKER, _HEADER, _OLD_MARKER = "comfy_quant", "_quantization_metadata", "scaled_fp8"
_WIDE_TOKENS = "full_precision_matrix_mult"
_OLD_NAMES = {"scale_weight": "weight_scale", "scale_input": "input_scale"}
_BESIDE_WEIGHTS = ("bias", "weight_scale", "weight_scale_2", "input_scale", _MARKER)
_COMFY_FP8 = {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}
_COMFY_MICROSCALES = {"mxfp8": (32, torch.float8_e8m0fnu), "nvfp4": (16, torch.float8_e4m3fn)}


class Matrix(NamedTuple):
    weights: Quantized
    recipe: Recipe
    input_scale: Tensor | None


class Published:
    """Making one reads no weights. `settings` are ModelOpt's, or the recipes that we saved."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        source: object,
        header: Mapping[str, str],
        settings: dict[str, Any] | None = None,
    ) -> None:
        self._settings = settings or {}
        self._files = files = Files.of({_renamed(k): t for k, t in tensors.items()}, source)
        self._markers = _markers(files, header)
        old = [key for key in files.tensors if key.rpartition(".")[2] == _OLD_MARKER]
        self._all_wide = any(files.tensors[key].numel() == 2 for key in old)
        scaled = [k.removesuffix("_scale") for k in files.tensors if k.endswith(".weight_scale")]
        self.has_scales = bool(scaled or old or self._markers)
        for key, tensor in list(files.tensors.items()) if old or not self.has_scales else ():
            if key.endswith(".weight") and tensor.dtype in FP8_DTYPES and tensor.dim() == 2:
                files.tensors.setdefault(f"{key}_scale", torch.ones(()))  # It is a plain cast.
        has_blocks = self._settings.get("quant_algo") == "FP8_PB_WO"
        self._stored = {
            name: stored
            for name, stored in find_stored(files, has_blocks).items()
            if _is_quantized(stored, self.has_scales)
        }
        self._refuse_what_is_not_served(header)
        parts = {key for each in self._stored.values() for key in each.keys.values()}
        self._taken = {*parts, *old, *(f"{layer}.{_MARKER}" for layer in self._markers)}

    def __contains__(self, key: str) -> bool:
        return key in self._stored

    def __bool__(self) -> bool:
        return bool(self._stored)

    def is_companion(self, key: str) -> bool:
        """Whether it is a scale or a marker, for which a wide model has no place."""
        return _renamed(key) in self._taken and key not in self._stored

    def shape_of(self, key: str) -> tuple[int, ...]:
        *leading, columns = (data := self._files.tensors[key]).shape
        return (*leading, columns * (1 if data.dtype in FP8_DTYPES else 2))

    def matrix(self, key: str) -> Matrix:
        """A convolution's weights come with all but their first axis as one."""
        stored, layer = self._stored[key], key.removesuffix(".weight")
        fields = self._settings.get("other_recipes", {}).get(layer, self._settings.get("recipe"))
        recipe = fields and Recipe(**fields)
        stored = stored._replace(has_blocks=recipe.format.has_blocks) if recipe else stored
        weights = stored.matrices(lambda name: self._read(name, key), 2)[0]
        if weights.global_scale is not None:
            weights = weights._replace(global_scale=weights.global_scale.reshape(1))
        given = stored.input_scale(self._files.tensors.__getitem__)
        if recipe:
            return Matrix(weights, recipe, given)
        bits = 4 if weights.data.dtype == FP4 else 8
        if self._all_wide or self._markers.get(layer, {}).get(_WIDE_TOKENS):
            bits = WIDE_BITS
        elif self._settings:
            bits = token_bits(self._settings, [layer], weights.format)
        return Matrix(weights, recipe_for(weights.format, bits, given is not None), given)

    def _read(self, name: str, key: str) -> Tensor:
        """ComfyUI's microscales are swizzled, and its first FP4 value is a byte's upper half."""
        tensor, data = self._files.tensors[name], self._files.tensors[key]
        form = self._markers.get(key.removesuffix(".weight"), {}).get("format")
        if name == key:
            return (tensor << 4 | tensor >> 4 if form == "nvfp4" else tensor).flatten(1)
        if name != f"{key}_scale":
            return tensor
        if form not in _COMFY_MICROSCALES:
            return tensor.flatten(1) if data.dim() > 2 and tensor.dim() > 2 else tensor
        block, dtype = _COMFY_MICROSCALES[form]
        try:
            columns = ceil_div(self.shape_of(key)[1], block)
            return unswizzle_scales(tensor.flatten(), len(data), columns).view(dtype)
        except (TypeError, ValueError) as error:
            raise self._files.error(name, f"does not fit its weights: {error}") from None

    def _refuse_what_is_not_served(self, header: Mapping[str, str]) -> None:
        tensors = self._files.tensors
        for layer, marker in self._markers.items():
            if marker.get("format") not in (*_COMFY_FP8, *_COMFY_MICROSCALES):
                raise Unserved(f"{layer} is in the format {marker.get('format')!r}")
        for key, stored in self._stored.items():
            if len(stored.keys.keys() & {"data", "scale"}) < 2:
                raise stored.error("data", "needs both weights and their scale")
            if tensors[key].dtype not in (*FP8_DTYPES, torch.uint8):
                raise Unserved(f"{key} has dtype {tensors[key].dtype}")
            if tensors[key].dtype == torch.uint8 and "quantization_config" in header:
                raise Unserved(f"ModelOpt may have reordered {key}'s scales, and does not say")
        for key in tensors:
            layer, _, last = key.rpartition(".")
            if f"{layer}.weight" in self._stored and last not in ("weight", *_BESIDE_WEIGHTS):
                raise Unserved(f"{key} changes its layer")


def file_tensors(name: str, weights: Quantized, recipe: Recipe) -> dict[str, Tensor]:
    """A layer's weights as BFL writes rowwise ones, and as ComfyUI writes all that it has. Others
    have their scales as a plain matrix."""
    data, scale, form = weights.data, weights.plain_scale, None
    if recipe.weights == "rowwise":
        scale = scale.flatten()
    elif recipe.weights == "tensorwise":
        scale = scale.reshape(())
        form = next(word for word, own in _COMFY_FP8.items() if own == weights.format.element)
    elif recipe.weights in _COMFY_MICROSCALES and weights.format.element != "e5m2":
        scale, form = weights.scale.view(round_up(len(data), 128), -1), recipe.weights
    if data.dtype == FP4:
        data = data.view(torch.uint8)
        data = data << 4 | data >> 4 if form else data
    found = {"weight": data, "weight_scale": scale, "weight_scale_2": weights.global_scale}
    if scale.dtype == torch.float8_e8m0fnu:
        found["weight_scale"] = scale.view(torch.uint8)
    if weights.global_scale is not None:
        found["weight_scale_2"] = weights.global_scale.reshape(())
    if form is not None:
        text = json.dumps({"format": form, _WIDE_TOKENS: recipe.tokens == "wide"})
        found[_MARKER] = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
    return {
        f"{name}.{last}": as_bytes(Tensor.contiguous, tensor)
        for last, tensor in found.items()
        if tensor is not None
    }


def _renamed(key: str) -> str:
    layer, _, last = key.rpartition(".")
    return f"{layer}.{_OLD_NAMES[last]}" if last in _OLD_NAMES else key


def _is_quantized(stored: Stored, others_have_scales: bool) -> bool:
    """Vectors may be plain casts in any file."""
    if "scale" in stored.keys:
        return True
    return others_have_scales and stored.files.tensors[stored.keys["data"]].dim() == 2


def _markers(files: Files, header: Mapping[str, str]) -> dict[str, Any]:
    """By layer. The header may name layers without the prefix that their keys have."""
    try:
        listed = dict(json.loads(header.get(_HEADER, '{"layers": {}}'))["layers"])
        found = {
            key.removesuffix(f".{_MARKER}"): dict(json.loads(bytes(tensor.tolist())))
            for key, tensor in files.tensors.items()
            if key.endswith(f".{_MARKER}")
        }
        for key in (key for key in files.tensors if listed and key.endswith(".weight")):
            parts = key.split(".")[:-1]
            names = (".".join(parts[start:]) for start in range(len(parts)))
            if (name := next((each for each in names if each in listed), None)) is not None:
                found.setdefault(".".join(parts), dict(listed[name]))
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"{files.source}: ComfyUI's markers are malformed: {error!r}") from None
    wide = {key.removesuffix(".weight") for key, t in files.tensors.items() if t.itemsize > 1}
    return {layer: marker for layer, marker in found.items() if layer not in wide}
