"""SGLang's FP8 linear layers as our `linear`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend
from torch import Tensor

from ..._formats.elements import WIDE_DTYPES
from ..._ops.dense.op import LINEAR
from ..._support.checks import check_dtype
from ..engines import Admission, batches, decline_if, decline_other_blocks, on_meta

METHODS = (
    "Fp8LinearMethod",
    "CompressedTensorsW8A8Fp8",
    "ModelOptFp8LinearMethod",
    "W8A8Fp8LinearMethod",
)


class Tokens(NamedTuple):
    """What one of our norms has quantised, and from which type."""

    x: Tensor
    x_scale: Tensor | None
    out_dtype: torch.dtype


def take_over(layer: Any, admission: Admission) -> None:
    blocks = blocks_of(layer)
    kind = "blockwise linear layers" if blocks else "tensorwise and rowwise linear layers"
    if admission.admit(kind, lambda: _rehearse(layer), settings_of(layer))[0]:
        layer.quant_method.apply = functools.partial(_apply, layer.quant_method.apply)


def is_served(layer: Any) -> bool:
    apply = getattr(getattr(layer, "quant_method", None), "apply", None)
    return getattr(apply, "func", None) is _apply


def tokens_of(x: Any) -> dict[str, Any] | None:
    """The arguments for them, or None if one of SGLang's own norms has quantised them."""
    if isinstance(x, Tokens):
        return {"x": x.x, "x_scale": x.x_scale, "out_dtype": x.out_dtype}
    return {"x": x} if isinstance(x, Tensor) and x.dtype in WIDE_DTYPES else None


def method_of(layer: Any) -> Any:
    """compressed-tensors has one method for all its formats, and a scheme for each."""
    return getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)


def settings_of(layer: Any) -> str:
    tensors = [(name, each.shape, each.dtype) for name, each in layer.named_parameters()]
    return repr((blocks_of(layer), tensors))


def arguments_of(layer: Any) -> dict[str, Any]:
    """Read in every call, so that reloaded weights take effect."""
    if blocks_of(layer):
        name = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
        return {"weight": layer.weight, "weight_scale": getattr(layer, name), "input_scale": None}
    return {
        "weight": layer.weight.t(),
        "weight_scale": layer.weight_scale.reshape(-1, 1),
        "input_scale": getattr(layer, "input_scale", None),
        "use_fast_accum": True,  # As in SGLang's own kernels.
    }


def blocks_of(layer: Any) -> list[int] | None:
    return getattr(method_of(layer), "weight_block_size", None)


def _apply(
    theirs: Callable[..., Tensor],
    layer: Any,
    x: Any,
    bias: Tensor | None = None,
    *more: Any,
    **named: Any,
) -> Any:
    if (tokens := tokens_of(x)) is None or more or named:
        return theirs(layer, x, bias, *more, **named)
    return LINEAR.by_name({**tokens, "bias": bias, **arguments_of(layer)})


def _rehearse(layer: Any) -> None:
    backend = get_fp8_gemm_runner_backend()
    decline_if(
        (not backend.is_auto(), f"the backend {backend.value} was asked for"),
        (getattr(method_of(layer), "use_marlin", False), "their weights are packed for Marlin"),
    )
    decline_other_blocks(blocks_of(layer))
    arguments = on_meta(arguments_of(layer))
    check_dtype("the weights' type", arguments["weight"].dtype, (torch.float8_e4m3fn,))
    check_dtype("the scales' type", arguments["weight_scale"].dtype, (torch.float32,))
    for x in batches(arguments["weight"].shape[1], layer.params_dtype):
        LINEAR.by_name({"x": x, **arguments})
