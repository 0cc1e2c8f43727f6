"""Gets a model's kernels ready before it serves."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .._kernels.target import device_target
from .._ops.linear import RECIPES, activation_granularity
from .._problem.checks import check_dtype
from .._problem.experts import stacked_weights
from .._problem.formats import WIDE_DTYPES, depth
from .._problem.operand import Format, quantized_operand
from .._problem.problem import BLOCK, Variant
from .._problem.product import variant_of
from .._problem.quantization import Request
from .._runtime import experts
from .._verify import experts_check, self_check
from ._experts import PROJECTIONS, Experts
from ._layer import Layer
from ._linear import Linear

# A scale with one row, or with one K block, may be read as another recipe's.
_TOKENS = (1, 2 * BLOCK)


def warm_up(model: torch.nn.Module, dtype: torch.dtype | None = None) -> None:
    """Builds, loads and checks all kernels that the model's FP8 layers need at any batch size.

    `dtype` is that of the activations; by default, that of the model's first parameter. Layers
    that are not on a GPU need nothing.
    """
    dtype = dtype or next((p.dtype for p in model.parameters()), torch.bfloat16)
    check_dtype("dtype", dtype, WIDE_DTYPES)
    needed: dict[torch.device, set[Variant]] = {}
    for layer in model.modules():
        if isinstance(layer, Layer):
            device = next(iter(layer.state_dict().values())).device
            if device.type == "cuda":
                needed.setdefault(device, set()).update(variants_of(layer, dtype))
    for device, variants in needed.items():
        target = device_target(device.index)
        self_check.check_quantizers(target, device.index)
        if any(variant.grouping == "m" for variant in variants):
            experts_check.check(target, device.index)
        self_check.check_tables(target, sorted(variants), device.index)


def variants_of(layer: Layer, dtype: torch.dtype) -> Iterator[Variant]:
    for tokens in _TOKENS:
        if isinstance(layer, Experts) and layer.activation is not None:
            yield from _of_experts(layer)
        elif isinstance(layer, Experts):
            for name in PROJECTIONS:
                weights = getattr(layer, name), getattr(layer, f"{name}_scale")
                yield replace(_frozen(tokens, *weights, False, dtype), grouping="m")
        elif isinstance(layer, Linear) and layer.weight_scale is not None:
            static = layer.input_scale is not None
            yield _frozen(tokens, layer.weight, layer.weight_scale, static, dtype)
        elif isinstance(layer, Linear):
            (n, k), (fine, coarse) = layer.weight.shape, RECIPES[layer.recipe]
            yield variant_of(_blank(tokens, k, fine), _blank(n, k, coarse), dtype)
            yield variant_of(_blank(tokens, n, fine), _blank(k, n, coarse), dtype)
            yield variant_of(_blank(n, tokens, fine), _blank(k, tokens, fine), layer.weight.dtype)


def _of_experts(layer: Experts) -> Iterator[Variant]:
    gate_up, down = (
        stacked_weights(name, getattr(layer, name), getattr(layer, f"{name}_scale"), None)
        for name in PROJECTIONS
    )
    yield from (experts.variant_for(gate_up.format), experts.variant_for(down.format))
    if gated := experts.gated_variant(gate_up.format, down.format, depth(down.data)):
        yield gated


def _frozen(
    tokens: int, weight: Tensor, scale: Tensor, static: bool, dtype: torch.dtype
) -> Variant:
    weights = _format(weight, scale)
    activations = _blank(tokens, weight.shape[-1], activation_granularity(weights, static))
    return variant_of(activations, weights, dtype)


def _blank(rows: int, k: int, granularity: str) -> Format:
    meta = torch.empty(0, device="meta")
    return _format(*(result.like(meta) for result in Request(granularity).results(rows, k)))


def _format(data: Tensor, scale: Tensor) -> Format:
    return quantized_operand(("weight", "weight_scale"), data, scale, None).format
