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
from ..engines import Admission, batches, decline_if, decline_other_blocks

METHODS = (
    "Fp8LinearMethod",
    "CompressedTensorsW8A8Fp8",
    "ModelOptFp8LinearMethod",
    "W8A8Fp8LinearMethod",
)


def take_over(layer: Any, method: Any, admission: Admission) -> None:
    blocks = getattr(method, "weight_block_size", None)
    kind = "blockwise linear layers" if blocks else "tensorwise and rowwise linear layers"
    tensors = [(name, each.shape, each.dtype) for name, each in layer.named_parameters()]
    if admission.admit(kind, lambda: _rehearse(layer, method, blocks), repr((blocks, tensors)))[0]:
        theirs = layer.quant_method.apply
        layer.quant_method.apply = functools.partial(_apply, theirs, bool(blocks))


def _apply(
    theirs: Callable[..., Tensor],
    has_blocks: bool,
    layer: Any,
    x: Any,
    bias: Tensor | None = None,
    *more: Any,
    **named: Any,
) -> Tensor:
    is_wide = isinstance(x, Tensor) and x.dtype in WIDE_DTYPES  # A norm may have quantised it.
    if not is_wide or more or named:
        return theirs(layer, x, bias, *more, **named)
    return linear(x, bias=bias, **_arguments(layer, has_blocks))


def _arguments(layer: Any, has_blocks: bool) -> dict[str, Any]:
    """Read in every call, so that reloaded weights take effect."""
    if has_blocks:
        name = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
        return {"weight": layer.weight, "weight_scale": getattr(layer, name)}
    return {
        "weight": layer.weight.t(),
        "weight_scale": layer.weight_scale.reshape(-1, 1),
        "input_scale": getattr(layer, "input_scale", None),
        "use_fast_accum": True,  # As in SGLang's own kernels.
    }


def _rehearse(layer: Any, method: Any, blocks: list[int] | None) -> None:
    backend = get_fp8_gemm_runner_backend()
    decline_if(
        (not backend.is_auto(), f"the backend {backend.value} was asked for"),
        (getattr(method, "use_marlin", False), "their weights are packed for Marlin"),
    )
    decline_other_blocks(blocks)
    arguments = _arguments(layer, bool(blocks))
    check_dtype("the weights' type", arguments["weight"].dtype, (torch.float8_e4m3fn,))
    check_dtype("the scales' type", arguments["weight_scale"].dtype, (torch.float32,))
    arguments = {
        name: each.to("meta") if isinstance(each, Tensor) else each
        for name, each in arguments.items()
    }
    for x in batches(arguments["weight"].shape[1], layer.params_dtype):
        linear(x, **arguments)
