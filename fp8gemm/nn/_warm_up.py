"""Gets a model's kernels ready before it serves."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .._kernels.target import device_target
from .._ops.linear import RECIPES, activation_granularity
from .._problem.problem import BLOCK, Variant
from .._problem.product import WIDE_DTYPES, Tensors, check_dtype, check_mm
from .._problem.quantization import Request
from .._runtime import quantizer as quantizers
from .._verify import self_check as _self_check
from . import Linear
from ._experts import PROJECTIONS, Experts
from ._layer import Layer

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
        quantizers.check(target, device)
        _self_check.check_tables(target, sorted(variants), device)


def variants_of(layer: Layer, dtype: torch.dtype) -> Iterator[Variant]:
    for tokens in _TOKENS:
        if isinstance(layer, Experts):
            for name in PROJECTIONS:
                weights = getattr(layer, name)[0], getattr(layer, f"{name}_scale")[0]
                yield replace(_frozen(tokens, *weights, False, dtype), grouping="m")
        elif isinstance(layer, Linear) and layer.weight_scale is not None:
            static = layer.input_scale is not None
            yield _frozen(tokens, layer.weight, layer.weight_scale, static, dtype)
        elif isinstance(layer, Linear):
            (n, k), (fine, coarse) = layer.weight.shape, RECIPES[layer.recipe]
            yield _variant(_blank(tokens, k, fine), _blank(n, k, coarse), dtype)
            yield _variant(_blank(tokens, n, fine), _blank(k, n, coarse), dtype)
            yield _variant(_blank(n, tokens, fine), _blank(k, tokens, fine), layer.weight.dtype)


def _frozen(
    tokens: int, weight: Tensor, scale: Tensor, static: bool, dtype: torch.dtype
) -> Variant:
    granularity = "tensorwise" if static else activation_granularity(scale)
    activations = _blank(tokens, weight.shape[1], granularity)
    return _variant(activations, (weight.to("meta"), scale.to("meta")), dtype)


def _blank(rows: int, k: int, granularity: str) -> tuple[Tensor, Tensor]:
    return Request(granularity).outputs(torch.empty(rows, k, device="meta"))


def _variant(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor], dtype: torch.dtype) -> Variant:
    return check_mm(Tensors(a[0], b[0].t(), a[1], b[1].t()), dtype).problem(False).variant
