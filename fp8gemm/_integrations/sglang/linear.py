"""SGLang's FP8 linear layers as our `linear`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend
from torch import Tensor

from ..._formats.elements import WIDE_DTYPES
from ..._ops.dense.calls import linear
from ..._support.checks import check_dtype
from ..engines import Admission, batches, decline_if, decline_other_blocks, on_meta

METHODS = (
    "Fp8LinearMethod",
    "CompressedTensorsW8A8Fp8",
    "ModelOptFp8LinearMethod",
    "W8A8Fp8LinearMethod",
)


def take_over(layer: Any, method: Any, admission: Admission) -> None:
    blocks = _blocks_of(layer)
    kind = "blockwise linear layers" if blocks else "tensorwise and rowwise linear layers"
    if admission.admit(kind, lambda: _rehearse(layer, method, blocks), settings_of(layer))[0]:
        layer.quant_method.apply = functools.partial(_apply, layer.quant_method.apply)


def is_served(layer: Any) -> bool:
    apply = getattr(getattr(layer, "quant_method", None), "apply", None)
    return getattr(apply, "func", None) is _apply


def is_wide(x: Any) -> bool:
    """A norm may have quantised it."""
    return isinstance(x, Tensor) and x.dtype in WIDE_DTYPES


def method_of(layer: Any) -> Any:
    """compressed-tensors has one method for all its formats, and a scheme for each."""
    return getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)


def settings_of(layer: Any) -> str:
    tensors = [(name, each.shape, each.dtype) for name, each in layer.named_parameters()]
    return repr((_blocks_of(layer), tensors))


def arguments_of(layer: Any) -> dict[str, Any]:
    """Read in every call, so that reloaded weights take effect."""
    if _blocks_of(layer):
        name = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
        return {"weight": layer.weight, "weight_scale": getattr(layer, name), "input_scale": None}
    return {
        "weight": layer.weight.t(),
        "weight_scale": layer.weight_scale.reshape(-1, 1),
        "input_scale": getattr(layer, "input_scale", None),
        "use_fast_accum": True,  # As in SGLang's own kernels.
    }


def _blocks_of(layer: Any) -> list[int] | None:
    return getattr(method_of(layer), "weight_block_size", None)


def _apply(
    theirs: Callable[..., Tensor],
    layer: Any,
    x: Any,
    bias: Tensor | None = None,
    *more: Any,
    **named: Any,
) -> Tensor:
    if not is_wide(x) or more or named:
        return theirs(layer, x, bias, *more, **named)
    return linear(x, bias=bias, **arguments_of(layer))


def _rehearse(layer: Any, method: Any, blocks: list[int] | None) -> None:
    backend = get_fp8_gemm_runner_backend()
    decline_if(
        (not backend.is_auto(), f"the backend {backend.value} was asked for"),
        (getattr(method, "use_marlin", False), "their weights are packed for Marlin"),
    )
    decline_other_blocks(blocks)
    arguments = on_meta(arguments_of(layer))
    check_dtype("the weights' type", arguments["weight"].dtype, (torch.float8_e4m3fn,))
    check_dtype("the scales' type", arguments["weight_scale"].dtype, (torch.float32,))
    for x in batches(arguments["weight"].shape[1], layer.params_dtype):
        linear(x, **arguments)
