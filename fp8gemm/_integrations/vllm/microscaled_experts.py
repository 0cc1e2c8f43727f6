"""Leads vLLM's MXFP8, MXFP4 and NVFP4 experts to ours, and lays out their weights as they load."""

from __future__ import annotations

import enum
import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.oracle import fp8, mxfp4, mxfp8, nvfp4

from ..._formats.arrangement import Arrangement
from ..._formats.granularities import BY_NAME
from ..._formats.swizzle import swizzle_scales
from ..engines import decline_if, decline_where_microscales_are_native
from .common import wrap
from .experts import Fp8GemmExperts, admitted_class, is_interleaved

_STACKS = "w13", "w2", "w13_scale", "w2_scale"


class Backend(enum.Enum):
    """It is none of vLLM's, since some models run a backend's kernels on the weights themselves."""

    FP8GEMM = "fp8gemm"


def register() -> None:
    for oracle, maker, backends in (
        (fp8, "fp8", fp8.Fp8MoeBackend),
        (mxfp4, "mxfp4", mxfp4.Mxfp4MoeBackend),
        (nvfp4, "nvfp4", nvfp4.NvFp4MoeBackend),
    ):
        for part in ("quant_config", "kernel"):
            wrap(oracle, f"make_{maker}_moe_{part}", functools.partial(_as_for, backends.MARLIN))
    wrap(fp8, "convert_to_fp8_moe_kernel_format", _convert_mxfp8)
    wrap(mxfp4, "convert_weight_to_mxfp4_moe_kernel_format", _convert_mxfp4)
    wrap(mxfp4, "convert_gpt_oss_weight_to_mxfp4_moe_kernel_format", _convert_mxfp4)
    wrap(nvfp4, "convert_to_nvfp4_moe_kernel_format", _convert_nvfp4)
    # These come last, so that nothing is ours unless all of the above are in place.
    for oracle, name, granularity in (
        (mxfp8, "select_mxfp8_moe_backend", "mxfp8"),
        (mxfp4, "select_mxfp4_moe_backend", "mxfp4"),
        (mxfp4, "select_deepseek_v4_mxfp4_moe_backend", "mxfp4"),
        (nvfp4, "select_nvfp4_moe_backend", "nvfp4"),
    ):
        wrap(oracle, name, functools.partial(_select, granularity))


def _select(name: str, theirs: Any, config: Any, **more: Any) -> Any:
    def granularity() -> str:
        decline_where_microscales_are_native()
        # Without tensor cores for NVFP4, vLLM leaves those tokens wide too.
        decline_if((name == "mxfp4" and more.get("activation_key"), "their tokens are quantised"))
        return name

    ours = admitted_class(f"{name.upper()} experts", config, granularity)
    return (Backend.FP8GEMM, ours) if ours else theirs(config, **more)


def _as_for(marlin: Any, theirs: Any, **arguments: Any) -> Any:
    """Its settings are those for wide tokens."""
    return theirs(**{k: marlin if v is Backend.FP8GEMM else v for k, v in arguments.items()})


def _convert_mxfp8(theirs: Any, **given: Any) -> Any:
    kind = given.get("experts_cls", object)  # Newer versions pass that in place of the backend.
    is_ours = issubclass(kind, Fp8GemmExperts) and given["w13_scale"].dtype == torch.uint8
    if not is_ours and given.get("fp8_backend") is not Backend.FP8GEMM:
        return theirs(**given)
    return _laid_out("mxfp8", *map(given.get, _STACKS))


def _convert_mxfp4(theirs: Any, **given: Any) -> Any:
    if given["mxfp4_backend"] is not Backend.FP8GEMM:
        return theirs(**given)
    sort = Arrangement(interleaved=is_interleaved(given["layer"].activation)).to_kernels
    w13, scale, bias = (
        sort(given["w13_weight"]),
        sort(given["w13_weight_scale"]),
        given.get("w13_bias"),
    )
    weights = _laid_out("mxfp4", w13, given["w2_weight"], scale, given["w2_weight_scale"])
    return *weights, bias if bias is None else sort(bias), given.get("w2_bias")


def _convert_nvfp4(theirs: Any, **given: Any) -> Any:
    if given["nvfp4_backend"] is not Backend.FP8GEMM:
        return theirs(**given)
    w13, w2, w13_scale, w2_scale = _laid_out("nvfp4", *map(given.get, _STACKS))
    return w13, w13_scale, given["w13_scale_2"], None, w2, w2_scale, given["w2_scale_2"], None


def _laid_out(granularity: str, *tensors: Any) -> tuple[Tensor, ...]:
    def swizzled(stack: Tensor) -> Tensor:
        flat = [swizzle_scales(matrix) for matrix in stack.view(torch.uint8)]
        return torch.stack(flat).view(BY_NAME[granularity].scale_dtype)

    w13, w2, w13_scale, w2_scale = (each.data for each in tensors)
    return w13, w2, swizzled(w13_scale), swizzled(w2_scale)
