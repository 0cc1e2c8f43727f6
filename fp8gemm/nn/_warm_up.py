"""Gets a model's kernels ready before it serves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from .._core.dispatch.layers import configs_in_tables
from .._core.kernels.target import Target, device_target
from .._core.problem import BLOCK, Variant
from .._formats.elements import WIDE_DTYPES, depth
from .._formats.quantized import WIDE, Format, quantized_operand
from .._ops.dense import lowering as dense
from .._ops.dense.check import activation_granularity
from .._ops.dense.linear import RECIPES
from .._ops.experts import lowering as experts
from .._ops.experts import self_check as experts_check
from .._ops.matmul import lowering, self_check
from .._ops.matmul.check import variant_of
from .._ops.quantize.check import TELLING_ROWS, format_of
from .._ops.training import self_check as training_check
from .._support.checks import check_dtype
from ._experts import PROJECTIONS, Experts
from ._fusion import GatedMlp
from ._layer import unpacked
from ._linear import Linear


def warm_up(model: torch.nn.Module, dtype: torch.dtype | None = None) -> None:
    """Builds, loads and checks all kernels that the model's FP8 layers need at any batch size.

    `dtype` is that of the activations; by default, that of the model's first wide parameter. Layers
    that are not on a GPU need nothing.
    """
    wide = (p.dtype for p in model.parameters() if p.dtype in WIDE_DTYPES)
    dtype = dtype or next(wide, torch.bfloat16)
    check_dtype("dtype", dtype, WIDE_DTYPES)
    layers: dict[torch.device, list[torch.nn.Module]] = {}
    for layer in model.modules():
        if isinstance(layer, Linear | Experts | GatedMlp):
            layers.setdefault(next(iter(layer.state_dict().values())).device, []).append(layer)
    for device, own in layers.items():
        if device.type == "cuda":
            target = device_target(device.index)
            variants = {v for layer in own for v in variants_of(layer, dtype, target)}
            self_check.check_quantizers(target, device.index)
            if not all(getattr(layer, "is_frozen", True) for layer in own):
                training_check.check(target, device.index)
            if not all(isinstance(layer, Linear) for layer in own):
                experts_check.check(target, device.index)
            self_check.check_tables(target, sorted(variants), device.index)


def variants_of(layer: torch.nn.Module, dtype: torch.dtype, target: Target) -> Iterator[Variant]:
    for tokens in TELLING_ROWS:
        if isinstance(layer, GatedMlp):
            yield from _of_mlp(layer, tokens, dtype, target)
        elif isinstance(layer, Experts):
            yield from _of_experts(layer, tokens) if layer.is_frozen else _trained(layer, dtype)
        elif isinstance(layer, Linear):
            yield _forward(layer, tokens, dtype if layer.recipe in RECIPES else torch.bfloat16)
            if not layer.is_frozen:
                yield _input_gradient(layer, tokens, dtype)
                yield _in_blocks(layer.out_features, layer.in_features, tokens, layer.weight.dtype)


def _of_mlp(block: Any, tokens: int, dtype: torch.dtype, target: Target) -> Iterator[Variant]:
    gate, down = block.gate_proj, block.down_proj
    if not all(type(layer) is Linear and layer.recipe in RECIPES for layer in (gate, down)):
        return
    width, bf16 = down.in_features, torch.bfloat16
    yield (first := _forward(gate, tokens, bf16))
    if not gate.is_frozen:
        yield _input_gradient(down, tokens, bf16)
    elif gated := dense.gated_variant(first, _weights(gate), width):
        yield gated
    second = variant_of(format_of(tokens, width, "1x128"), _weights(down), dtype)
    if not _weights(down).has_blocks:
        yield (mixed := lowering.with_channel_scales(second))
        if all(target.arch.family(c).mixes_scales for c in configs_in_tables(target, mixed)):
            return
    yield second


def _of_experts(layer: Experts, tokens: int) -> Iterator[Variant]:
    gate_up, down = (layer.weights(name) for name in PROJECTIONS)
    if layer.activation is not None:
        yield from experts.variants_for(gate_up.format, down.format, depth(down.data))
        return
    for weights in (gate_up, down):
        rows = _tokens(tokens, depth(weights.data), weights.format)
        yield variant_of(rows, weights.format, torch.bfloat16, grouping="m")


def _trained(layer: Experts, dtype: torch.dtype) -> Iterator[Variant]:
    segments, blocks = Format("e4m3", 1, BLOCK), Format("e4m3", BLOCK, BLOCK)
    yield from (variant_of(segments, blocks, t, grouping="m") for t in (dtype, torch.bfloat16))
    yield variant_of(segments, blocks, layer.down_proj.dtype, grouping="k")


def _tokens(rows: int, k: int, weights: Format, static: bool = False) -> Format:
    granularity = activation_granularity(weights, static)
    return WIDE if granularity is None else format_of(rows, k, granularity)


def _in_blocks(m: int, n: int, k: int, dtype: torch.dtype) -> Variant:
    return variant_of(format_of(m, k, "1x128"), format_of(n, k, "128x128"), dtype)


def _input_gradient(layer: Linear, tokens: int, dtype: torch.dtype) -> Variant:
    return _in_blocks(tokens, layer.in_features, layer.out_features, dtype)


def _forward(layer: Linear, tokens: int, dtype: torch.dtype) -> Variant:
    weights = _weights(layer)
    rows = _tokens(tokens, layer.in_features, weights, layer.input_scale is not None)
    return variant_of(rows, weights, dtype)


def _weights(layer: Any) -> Format:
    if not layer.is_frozen:
        return format_of(layer.out_features, layer.in_features, RECIPES[layer.recipe].weights)
    names = ("weight", "weight_scale")
    return quantized_operand(names, unpacked(layer.weight), layer.weight_scale, None).format
