"""vLLM's FP8 experts as one call of ours, from wide tokens to their sums."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP

from ..._formats.activations import UNGATED
from ..._formats.granularities import BLOCK
from ..._ops.experts.calls import MOE_INTO
from ..._support.checks import check_dtype
from ..engines import decline_if, outline, rehearse_experts
from .common import admission, check_overrides

_SELECT = "select_fp8_moe_backend"
_GRANULARITIES = {(-1, -1): "tensorwise", (1, -1): "rowwise", (-1, 1): "rowwise"}
_GRANULARITIES[BLOCK, BLOCK] = "128x128"


def _yes(*_: object) -> bool:
    return True


class Fp8GemmExperts(modular_kernel.FusedMoEExpertsModular):
    # `_rehearse` has decided all this before the class is named.
    _supports_current_device = _supports_quant_scheme = staticmethod(_yes)
    _supports_activation = _supports_parallel_config = staticmethod(_yes)
    _supports_batch_invariance = _supports_no_act_and_mul = staticmethod(_yes)
    expects_unquantized_inputs = True

    @staticmethod
    def activation_format() -> Any:
        return modular_kernel.FusedMoEActivationFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> tuple[Any, ...]:
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        w1: Tensor,
        w2: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: Tensor | None,
        a1q_scale: Tensor | None,
        a2_scale: Tensor | None,
        workspace13: Tensor,
        workspace2: Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        if expert_map is not None:
            topk_ids = expert_map[topk_ids].where(topk_ids >= 0, -1)
        if apply_router_weight_on_input:  # vLLM has done that.
            topk_weights = torch.ones_like(topk_weights)
        tensors = MOE_INTO.Inputs(
            hidden_states,
            w1,
            self.w1_scale.float(),
            w2,
            self.w2_scale.float(),
            topk_ids,
            topk_weights,
            gate_up_bias=self.w1_bias,
            down_bias=self.w2_bias,
            out=output,
        )
        MOE_INTO(
            tensors, MOE_INTO.Options(**_gate_of(activation, self.moe_config, self.quant_config))
        )


def register() -> None:
    check_overrides(Fp8GemmExperts, "apply")
    theirs, plain_layout = getattr(oracle, _SELECT), oracle.Fp8MoeBackend.TRITON

    @functools.wraps(theirs)
    def select(config: Any, weight_key: Any, *given: Any, **named: Any) -> Any:
        if (
            not _only_loads()
            and admission.admit("FP8 experts", lambda: _rehearse(config, weight_key))[0]
        ):
            return plain_layout, Fp8GemmExperts
        return theirs(config, weight_key, *given, **named)

    # vLLM has no list to join, and its modules import the function by name.
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and vars(module).get(_SELECT) is theirs:
            setattr(module, _SELECT, select)


def _only_loads() -> bool:
    """Newer versions can read FP8 weights just to quantise them in another way."""
    kind = getattr(oracle, "Fp8MoEKernelOracle", None)
    return bool(getattr(kind, "maybe_skip_for_requantization_source", bool)())


def _gate_of(activation: Any, config: Any, quant_config: Any = None) -> dict[str, Any]:
    """As `moe` takes it. Numbers that come with the weights go before the model's."""

    def number(own: str, models: str, default: Any = None) -> Any:
        given = getattr(quant_config, own, None), getattr(config, models, None), default
        return next((each for each in given if each is not None), None)

    name, limit = (
        activation.value.removesuffix("_no_mul"),
        number("gemm1_clamp_limit", "swiglu_limit"),
    )
    if name == "silu" and activation.is_gated and limit is not None:
        name = f"clamped({limit})"
    elif name == "swigluoai_uninterleave":
        rate, offset = (
            number("gemm1_alpha", "swiglu_alpha", 1),
            number("gemm1_beta", "swiglu_beta", 0),
        )
        name = f"clamped({limit}, {rate}, {offset})"
    elif name == "swiglustep":
        name = f"capped_silu({limit or 7})"
    elif name == "situ":
        up_limit = config.activation_situ_linear_beta or 0
        name = f"situ({config.activation_situ_beta}, {up_limit if up_limit > 0 else math.inf})"
    elif name not in UNGATED:
        raise ValueError(f"their gate is {activation.value}")
    return {"activation": name, "gated": activation.is_gated}


def _rehearse(config: Any, weight_key: Any) -> None:
    parallel, hidden = config.moe_parallel_config, config.hidden_dim
    count, width = config.num_local_experts, config.intermediate_size_per_partition
    blocks = tuple(weight_key.scale.group_shape)
    check_dtype("the weights' type", weight_key.dtype, (torch.float8_e4m3fn,))
    decline_if(
        (config.moe_backend != "auto", f"the backend {config.moe_backend} was asked for"),
        (parallel.dp_size > 1 or parallel.use_all2all_kernels, "ranks exchange their tokens"),
        (config.is_lora_enabled, "they have adapters"),
        (blocks not in _GRANULARITIES, f"their blocks are {blocks}"),
    )
    granularity, gate = _GRANULARITIES[blocks], _gate_of(config.activation, config)
    weights = (
        *outline(granularity, count, (1 + gate["gated"]) * width, hidden),
        *outline(granularity, count, hidden, width),
    )
    has_blocks = blocks == (BLOCK, BLOCK)
    rehearse_experts(weights, has_blocks, config.experts_per_token, torch.bfloat16, **gate)
