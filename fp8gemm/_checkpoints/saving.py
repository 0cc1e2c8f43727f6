"""`save_pretrained` for a model with quantised layers, in a format that other programs read."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.problem import BLOCK
from .._formats.elements import FP4
from .._formats.joining import Matrix
from .._formats.quantized import Format, quantized_operand
from .._fusion.gates import interleaved
from ..nn._experts import PROJECTIONS, Experts
from ..nn._layer import Layer, unpacked
from ..nn._linear import Linear

_OWN_ENTRIES = ("_scale", "amax_cap", "scales_round_up")


class _Entry(NamedTuple):
    """One matrix to write."""

    name: str  # Of its layer in the checkpoint.
    own_name: str  # And in the model.
    matrix: Matrix
    form: Format
    input_scale: Tensor | None = None

    @property
    def scheme(self) -> tuple[Format, bool]:
        return self.form, self.input_scale is not None


def save_pretrained(original: Callable[..., Any], model: Any, *given: Any, **named: Any) -> Any:
    layers = {n: m for n, m in model.named_modules() if isinstance(m, Layer) and m.is_frozen}
    was_quantized = bool(layers) or any(getattr(m, "_had_fp8gemm", False) for m in model.modules())
    if not was_quantized or getattr(model, "_hf_peft_config_loaded", False):
        return original(model, *given, **named)
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    call = inspect.signature(original).bind(model, *given, **named)
    call.apply_defaults()
    state = dict(call.arguments["state_dict"] or model.state_dict())
    if any(t.is_meta or hasattr(t, "placements") for t in state.values()):
        raise ValueError("an offloaded or sharded model with FP8 layers cannot be saved; gather it")

    def published(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = revert_weight_conversion(model, tensors)
        return found

    writer = _Writer(state, published)
    for name, layer in layers.items():
        writer.add(name, layer)
    wide = [
        name
        for name, module in model.named_modules()
        if (isinstance(module, torch.nn.Linear) or "Router" in type(module).__name__)
        and (name not in layers or name in writer.widened)
    ]
    settings, quantized = writer.finish(layers, wide)
    state = published(remove_tied_weights_from_state_dict(state, model)) | quantized
    call.arguments.update(state_dict=state, save_original_format=False)
    with _changed(model.config, quantization_config=settings), _changed(model, hf_quantizer=None):
        return original(*call.args, **call.kwargs)


@contextmanager
def _changed(owner: object, **values: object) -> Iterator[None]:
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


class _Writer:
    """Takes the quantised layers out of a state dict. Those that no format holds go back wide."""

    def __init__(
        self, state: dict[str, Tensor], published: Callable[..., dict[str, Tensor]]
    ) -> None:
        self._state, self._published = state, published
        self._entries: list[_Entry] = []
        self._packed_experts: dict[str, Tensor] = {}  # In gpt-oss's own format.
        self.widened: dict[str, Layer] = {}

    def add(self, name: str, layer: Layer) -> None:
        ends = (*layer.weight_names, *_OWN_ENTRIES, *(f"{p}_bias" for p in PROJECTIONS))
        own = {
            key: self._state.pop(f"{name}.{key}")
            for key in [*layer.state_dict()]
            if key.endswith(ends) and "." not in key
        }
        if isinstance(layer, Linear):
            entries = self._of_linear(name, layer, own)
        else:
            assert isinstance(layer, Experts)
            entries = self._of_experts(name, layer)
        if entries is None:
            self._widen(name, layer)
        self._entries += entries or ()

    def finish(
        self, layers: dict[str, Layer], wide: list[str]
    ) -> tuple[dict[str, Any] | None, dict[str, Tensor]]:
        """The quantization_config, and the tensors under their published names."""
        if self._packed_experts:  # That format has no other quantised layers.
            for name in dict.fromkeys(entry.own_name for entry in self._entries):
                self._widen(name, layers[name])
                wide.append(name)
            self._entries.clear()
        if self.widened:
            first = next(iter(self.widened))
            warnings.warn(
                f"no format holds {first} quantised, so it and {len(self.widened) - 1} more are "
                "saved wide, with their rounding",
                stacklevel=4,
            )
        ignored = list(dict.fromkeys([*wide, *filter(None, map(self._layer_name, wide))]))
        if self._packed_experts:
            return {
                "quant_method": "mxfp4",
                "modules_to_not_convert": ignored,
            }, self._packed_experts
        if not self._entries:
            return None, {}
        kept = [layer for name, layer in layers.items() if name not in self.widened]
        settings = _settings(self._entries, kept, ignored)
        tensors = (_tensors(entry, settings["quant_method"]) for entry in self._entries)
        return settings, {key: t.contiguous() for each in tensors for key, t in each}

    def _widen(self, name: str, layer: Any) -> None:
        self.widened[name] = layer
        if isinstance(layer, Experts):
            tensors = layer.wide_tensors()
        else:
            weight = layer.dequantize()
            is_linear = issubclass(layer._wide_class or Linear, torch.nn.Linear)
            tensors = {"weight": weight if is_linear else weight.t().contiguous()}
        self._state.update({f"{name}.{key}": tensor for key, tensor in tensors.items()})

    def _layer_name(self, name: str) -> str | None:
        """None if its weights are more than renamed on the way."""
        marker = torch.arange(4, device="cpu").view(2, 2)
        try:
            found = self._published({f"{name}.weight": marker})
        except (RuntimeError, ValueError):
            return None
        key = next((key for key, tensor in found.items() if tensor is marker), "")
        return key.removesuffix(".weight") if key.endswith(".weight") else None

    def _of_linear(self, name: str, layer: Linear, own: dict[str, Tensor]) -> list[_Entry] | None:
        published = self._layer_name(name)
        if published is None or not issubclass(layer._wide_class or Linear, torch.nn.Linear):
            return None
        weights = quantized_operand(
            ("weight", "weight_scale"),
            unpacked(own["weight"]),
            own["weight_scale"],
            own.get("global_scale"),
        )
        if not _fills_blocks(weights.format, layer.in_features):
            return None
        return [_Entry(published, name, Matrix.of(weights), weights.format, own.get("input_scale"))]

    def _of_experts(self, name: str, layer: Experts) -> list[_Entry] | None:
        stacks = {projection: layer.weights(projection) for projection in PROJECTIONS}
        count, hidden, _ = stacks["down_proj"].data.shape
        width = stacks["gate_up_proj"].data.shape[1] // 2
        if not all(_fills_blocks(stacks["down_proj"].format, k) for k in (hidden, width)):
            return None
        if layer._wide_form.interleaved or getattr(layer, "down_proj_bias", None) is not None:
            return self._pack_experts(name, layer)
        if stacks["down_proj"].format.recipe == "mxfp8":
            return None  # transformers would misread their scales.
        entries = []
        for projection, parts in zip(PROJECTIONS, (2, 1), strict=True):
            # Each value says which expert and which half it belongs to.
            markers = torch.arange(count * parts, device="cpu").view(count, parts, 1)
            found = self._published({f"{name}.{projection}": markers})
            if len(found) != count * parts or not all(key.endswith(".weight") for key in found):
                return None
            weights, rows = stacks[projection], width if parts == 2 else hidden
            if parts == 2 and weights.format.block_rows == BLOCK and width % BLOCK:
                return None
            for key, marker in found.items():
                expert, half = divmod(int(marker), parts)
                index = torch.arange(half * rows, (half + 1) * rows, device="cpu")
                matrix = Matrix.of(weights.of_batch(expert)).rows(index)
                if matrix.global_scale is not None and matrix.global_scale.numel() != 1:
                    return None
                entries.append(_Entry(key.removesuffix(".weight"), name, matrix, weights.format))
        return entries

    def _pack_experts(self, name: str, layer: Experts) -> list[_Entry] | None:
        is_gpt_oss = getattr(layer._wide_class, "__name__", "") == "GptOssExperts"
        if not is_gpt_oss or any(layer.weights(p).format.recipe != "mxfp4" for p in PROJECTIONS):
            return None
        for projection in PROJECTIONS:
            weights = layer.weights(projection)
            each = [Matrix.of(weights.of_batch(e)) for e in range(layer.num_experts)]
            tensors = {
                "blocks": weights.data.view(torch.uint8).unflatten(2, (-1, 16)),
                "scales": torch.stack([matrix.scale.view(torch.uint8) for matrix in each]),
                "bias": getattr(layer, f"{projection}_bias"),
            }
            for suffix, tensor in tensors.items():
                in_turns = layer._wide_form.interleaved and projection == "gate_up_proj"
                tensor = interleaved(tensor, 1) if in_turns else tensor
                self._packed_experts[f"{name}.{projection}_{suffix}"] = tensor.contiguous()
        return []


def _fills_blocks(form: Format, k: int) -> bool:
    """Other programs take only whole microscaled blocks."""
    return not form.is_microscaled or k % form.block_depth == 0


def _settings(entries: list[_Entry], layers: list[Layer], ignored: list[str]) -> dict[str, Any]:
    schemes = list(dict.fromkeys(entry.scheme for entry in entries))
    options = {(layer.amax_cap, layer.scale_rounding) for layer in layers}
    (cap, rounding), is_uniform = min(options, key=str), len(options) == 1
    # transformers reads partial blocks of this format only on a GPU, and experts' in no other.
    in_whole_blocks = not any(size % BLOCK for entry in entries for size in entry.matrix.shape)
    is_best = in_whole_blocks or rounding or any(isinstance(layer, Experts) for layer in layers)
    if is_best and is_uniform and cap is None and all(map(_is_fine_grained, entries)):
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": ignored,
            **({"scale_fmt": "ue8m0"} if rounding else {}),
        }
    if is_uniform and cap and not rounding and schemes == [(Format("e4m3", 1), False)]:
        return {
            "quant_method": "fbgemm_fp8",
            "activation_scale_ub": cap,
            "modules_to_not_convert": ignored,
        }
    if options != {(None, None)} or any(form.element == "e5m2" for form, _ in schemes):
        raise ValueError(
            "no format has these layers' mix of e5m2, amax_cap and scale_rounding; "
            "save the model's state dict instead"
        )
    groups = [_group(*scheme) for scheme in schemes]
    for group, scheme in zip(groups, schemes, strict=True):
        own = [entry for entry in entries if entry.scheme == scheme]
        if scheme[0].has_blocks and any(entry.matrix.shape[1] % BLOCK for entry in own):
            del group["input_activations"]  # The format has no partial blocks of these.
        if len(groups) > 1:
            names = (name for entry in own for name in (entry.name, entry.own_name))
            group["targets"] = [f"re:{re.escape(name)}$" for name in dict.fromkeys(names)]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": ignored,
    }


def _is_fine_grained(entry: _Entry) -> bool:
    """A matrix of one block reads as having one scale."""
    blocks = tuple(-(-size // BLOCK) for size in entry.matrix.shape)
    is_fp8 = entry.form.element == "e4m3" and not entry.form.is_microscaled
    return is_fp8 and entry.input_scale is None and entry.matrix.scale.shape == blocks


def _group(form: Format, static: bool) -> dict[str, Any]:
    """A scheme of compressed-tensors."""
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
    group: dict[str, Any] = {"targets": ["Linear"], "format": "float-quantized"}
    if form.is_microscaled:
        nvfp4 = form.recipe == "nvfp4"
        group["format"] = (
            "mxfp8-quantized" if form.recipe == "mxfp8" else f"{form.recipe}-pack-quantized"
        )
        weights: dict[str, Any] = {
            "num_bits": 4 if form.element == "e2m1" else 8,
            "strategy": "tensor_group" if nvfp4 else "group",
            "group_size": form.block_depth,
            "scale_dtype": "torch.float8_e4m3fn" if nvfp4 else "torch.uint8",
        }
        return group | {"weights": fp8 | weights}
    segments: dict[str, Any] = {"strategy": "group", "group_size": BLOCK}
    weights = {
        (0, 0): {"strategy": "tensor"},
        (1, 0): {"strategy": "channel"},
        (1, BLOCK): segments,
    }.get(form[1:], {"strategy": "block", "block_structure": [BLOCK, BLOCK]})
    found = segments if form.has_blocks else {"strategy": "token"}
    tokens = {"strategy": "tensor"} if static else {**found, "dynamic": True}
    return group | {"weights": fp8 | weights, "input_activations": fp8 | tokens}


def _tensors(entry: _Entry, method: str) -> Iterator[tuple[str, Tensor]]:
    name, (data, scale, factor) = entry.name, entry.matrix
    if data.dtype == FP4:
        yield f"{name}.weight_packed", data.view(torch.uint8)
    else:
        yield f"{name}.weight", data
    if scale.dtype == torch.float8_e8m0fnu:
        scale = scale.view(torch.uint8)
    elif method == "compressed-tensors" and entry.form.recipe == "tensorwise":
        scale = scale.reshape(1)
    yield f"{name}.weight_scale{'_inv' * (method == 'fp8')}", scale.clone()
    if entry.form.recipe == "nvfp4":
        factor = scale.new_ones(1, dtype=torch.float32) if factor is None else factor
        yield f"{name}.weight_global_scale", factor.reciprocal().reshape(1)
    if entry.input_scale is not None:
        yield f"{name}.input_scale", entry.input_scale.reshape(1)
