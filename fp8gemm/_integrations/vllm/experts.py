"""vLLM's experts as one call of ours, from their tokens to their results."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import modular_kernel
from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle
from vllm.model_executor.layers.fused_moe.prepare_finalize import MoEPrepareAndFinalizeNoDPEPModular
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import (
    TopKWeightAndReduceDelegate,
    TopKWeightAndReduceNoOP,
)

from ..._formats.activations import UNGATED
from ..._formats.granularities import BLOCK, BY_NAME
from ..._ops.experts.calls import masked_moe
from ..._support.checks import check_dtype
from ..._support.layout import ceil_div
from ..engines import codes_of, decline_if, outline, rehearse_experts, run_experts
from .common import admission, check_overrides, wrap

_Format = modular_kernel.FusedMoEActivationFormat
# The all-to-all backends that leave the whole layer to the experts, and deliver FP32 scales.
_IS_BATCHED = dict.fromkeys(("naive", "allgather_reducescatter", "deepep_high_throughput"), False)
_IS_BATCHED |= dict.fromkeys(("deepep_low_latency", "nixl_ep"), True)
_GRANULARITIES = {(-1, -1): "tensorwise", (1, -1): "rowwise", (-1, 1): "rowwise"}
_GRANULARITIES[BLOCK, BLOCK] = "128x128"


def _yes(*_: object) -> bool:
    return True


class Fp8GemmExperts(modular_kernel.FusedMoEExpertsModular):
    # `admitted_class` has decided all this before the class is named.
    _supports_current_device = _supports_quant_scheme = staticmethod(_yes)
    _supports_activation = _supports_parallel_config = staticmethod(_yes)
    _supports_batch_invariance = _supports_no_act_and_mul = staticmethod(_yes)
    is_supported_config = staticmethod(lambda *_: (True, None))

    @property
    def expects_unquantized_inputs(self) -> bool:
        """Ranks that exchange their tokens send them in FP8."""
        return not self.moe_config.moe_parallel_config.use_all2all_kernels

    @staticmethod
    def activation_format() -> Any:
        return _Format.Standard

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
        options = _gate_of(activation, self.moe_config, self.quant_config)
        if self.quant_config.quant_dtype is None:  # Only microscaled weights meet wide tokens.
            weights = codes_of(w1), self.w1_scale, codes_of(w2), self.w2_scale
            options["global_scales"] = self.g1_alphas, self.g2_alphas
        else:
            weights = w1, self.w1_scale.float(), w2, self.w2_scale.float()
        options |= {"biases": (self.w1_bias, self.w2_bias), "x_scale": a1q_scale, "out": output}
        if hidden_states.dim() == 3:
            mean = ceil_div(topk_ids.numel() * self.num_dispatchers, global_num_experts)
            counts = expert_tokens_meta.expert_num_tokens[: len(w1)]
            masked_moe(
                hidden_states, *weights, counts, expected_m=1 << (mean - 1).bit_length(), **options
            )
            return
        if expert_map is not None:
            topk_ids = expert_map[topk_ids].where(topk_ids >= 0, -1)
        if apply_router_weight_on_input:  # vLLM has done that.
            topk_weights = torch.ones_like(topk_weights)
        run_experts(hidden_states, *weights, topk_ids, topk_weights, **options)


class Fp8GemmBatchedExperts(Fp8GemmExperts):
    """For an all-to-all that delivers a batch for each expert, and adds up the results itself."""

    expects_unquantized_inputs = False

    @staticmethod
    def activation_format() -> Any:
        return _Format.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceDelegate()

    def workspace_shapes(self, M: int, N: int, K: int, *_: Any, **__: Any) -> tuple[Any, ...]:
        return (0,), (0,), (self.moe_config.num_local_experts, M, K)


def register() -> None:
    check_overrides(Fp8GemmExperts, "apply")
    wrap(oracle, "select_fp8_moe_backend", _select)
    if not hasattr(
        modular_kernel.FusedMoEPrepareAndFinalizeModular, "allocate_fused_expert_output"
    ):
        _spare_the_copy(modular_kernel.FusedMoEKernelModularImpl)


def admitted_class(kind: str, config: Any, granularity: Callable[[], str]) -> type | None:
    """Ours, if we serve such experts. `granularity` names their scales', or raises to decline."""
    if _only_loads() or not admission.admit(kind, lambda: _rehearse(config, granularity()))[0]:
        return None
    parallel = config.moe_parallel_config
    is_batched = parallel.use_all2all_kernels and _IS_BATCHED[parallel.all2all_backend]
    return Fp8GemmBatchedExperts if is_batched else Fp8GemmExperts


def is_interleaved(activation: Any) -> bool:
    return bool(activation.value == "swigluoai")


def _select(theirs: Any, config: Any, weight_key: Any, **more: Any) -> Any:
    def granularity() -> str:
        blocks = tuple(weight_key.scale.group_shape)
        check_dtype("the weights' type", weight_key.dtype, (torch.float8_e4m3fn,))
        decline_if((blocks not in _GRANULARITIES, f"their blocks are {blocks}"))
        return _GRANULARITIES[blocks]

    if ours := admitted_class("FP8 experts", config, granularity):
        return oracle.Fp8MoeBackend.TRITON, ours  # Its weights stay as they were loaded.
    return theirs(config, weight_key, **more)


def _spare_the_copy(kind: Any) -> None:
    """0.26 has experts write into a workspace, and then copies that into the layer's output."""
    theirs = kind._fused_experts
    names = list(inspect.signature(Fp8GemmExperts.apply).parameters)[3:]

    @functools.wraps(theirs)
    def run(kernel: Any, **given: Any) -> Any:
        ours, output = kernel.fused_experts, given.get("output_alias")
        is_local = isinstance(kernel.prepare_finalize, MoEPrepareAndFinalizeNoDPEPModular)
        if not isinstance(ours, Fp8GemmExperts) or not is_local or output is None:
            return theirs(kernel, **given)
        others: Any = map(given.get, names)  # It needs no workspaces.
        ours.apply(output, given["a1q"], *others)
        return output

    kind._fused_experts = run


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
    elif is_interleaved(activation):  # Its rows have been sorted as they loaded.
        name = "swiglu_oai"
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


def _rehearse(config: Any, granularity: str) -> None:
    parallel, hidden = config.moe_parallel_config, config.hidden_dim
    count, width = config.num_local_experts, config.intermediate_size_per_partition
    decline_if(
        (config.moe_backend != "auto", f"the backend {config.moe_backend} was asked for"),
        (
            parallel.use_all2all_kernels and parallel.all2all_backend not in _IS_BATCHED,
            f"ranks exchange their tokens by {parallel.all2all_backend}",
        ),
        (config.is_lora_enabled, "they have adapters"),
        # Only MXFP4's biases pass through our hands, to be sorted like the rows.
        (is_interleaved(config.activation) and granularity != "mxfp4", "their gate is interleaved"),
    )
    gate = _gate_of(config.activation, config)
    weights = (
        *outline(granularity, count, (1 + gate["gated"]) * width, hidden),
        *outline(granularity, count, hidden, width),
    )
    dtype = config.in_dtype if BY_NAME[granularity].is_microscaled else torch.bfloat16
    rehearse_experts(weights, granularity == "128x128", config.experts_per_token, dtype, **gate)
