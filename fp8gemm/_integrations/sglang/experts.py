"""SGLang's FP8 experts as one call of ours, in place of its Triton kernels."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from sglang.srt.layers.moe.moe_runner.triton import fused_experts_none_to_triton as _theirs
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput

from ..._support.checks import check_dtype
from ..engines import Admission, decline_if, decline_other_blocks, rehearse_experts, run_experts
from .linear import method_of

METHODS = (
    "Fp8MoEMethod",
    "CompressedTensorsW8A8Fp8MoE",
    "ModelOptFp8MoEMethod",
    "W8A8FP8MoEMethod",
)


def take_over(layer: Any, admission: Admission) -> None:
    method = method_of(layer)
    if admission.admit("FP8 experts", lambda: _rehearse(layer, method))[0]:
        method.runner.fused_func = functools.partial(_run, _activation_of(method.runner.config))


def _run(activation: str, tokens: Any, weights: Any, config: Any) -> Any:
    if config.no_combine or tokens.hidden_states_pre_quant is not None:
        return _theirs(tokens, weights, config)
    shares = tokens.topk_output.topk_weights
    if config.routed_scaling_factor not in (None, 1):
        shares = shares * config.routed_scaling_factor
    result = run_experts(
        tokens.hidden_states,
        weights.w13_weight,
        weights.w13_scale,
        weights.w2_weight,
        weights.w2_scale,
        tokens.topk_output.topk_ids,  # Other ranks' experts are -1.
        shares,
        activation=activation,
        gated=config.is_gated,
        weigh_inputs=config.apply_router_weight_on_input,
    )
    return StandardCombineInput(hidden_states=result)


def _activation_of(config: Any) -> str:
    """SGLang tells its variants of SiLU apart by which numbers are given."""
    name: str = config.activation
    rate, limit = config.gemm1_alpha, config.gemm1_clamp_limit
    if config.is_gated and name == "situ":
        return f"situ({rate or 4}, {limit or math.inf})"
    if config.is_gated and name == "silu":
        if rate is not None:
            decline_if((config.gate_up_interleaved, "their gate is interleaved"))
            return f"clamped({limit}, {rate}, 1)"
        if limit is not None:
            return f"capped_silu({limit})"
        if config.swiglu_limit is not None:
            return f"clamped({config.swiglu_limit})"
    decline_if((limit is not None, f"their activation is {name} with a limit"))
    return name


def _rehearse(layer: Any, method: Any) -> None:
    runner = getattr(method, "runner", None)
    if runner is None or runner.fused_func is not _theirs:
        raise ValueError("their backend is not Triton, or ranks exchange their tokens")
    config, blocks = runner.config, getattr(method, "weight_block_size", None)
    decline_other_blocks(blocks)
    decline_other_blocks(getattr(method, "w2_weight_block_size", None))
    weighs_inputs = config.apply_router_weight_on_input
    decline_if(
        (config.no_combine, "their results are not summed"),
        (getattr(layer, "w13_weight_bias", None) is not None, "they have biases"),
        (
            weighs_inputs and config.routed_scaling_factor not in (None, 1),
            "both their inputs and their results are weighed",
        ),
    )
    check_dtype("the weights' type", layer.w13_weight.dtype, (torch.float8_e4m3fn,))
    scale = "_scale_inv" if hasattr(layer, "w13_weight_scale_inv") else "_scale"
    rehearse_experts(
        tuple(getattr(layer, f"{w}_weight{end}") for w in ("w13", "w2") for end in ("", scale)),
        bool(blocks),
        config.top_k,
        config.params_dtype,
        activation=_activation_of(config),
        gated=config.is_gated,
        weigh_inputs=weighs_inputs,
    )
