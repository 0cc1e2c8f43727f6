"""DeepGEMM's contiguous grouped product, between the steps that vLLM puts around it."""

import deep_gemm
from expert_case import Case, Layer, Weights
from torch import Tensor

from . import glue


def experts(case: Case) -> Layer:
    deep_gemm._C.set_pdl(True)
    alignment = deep_gemm.get_mk_alignment_for_contiguous_layout()
    router = glue.Router(case.ids, case.sizes.experts, alignment)

    def multiply(rows: tuple[Tensor, Tensor], weights: Weights, experts: Tensor) -> Tensor:
        out = case.x.new_empty((router.rows, weights.data.shape[1]))
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(
            rows, (weights.data, weights.scale), out, experts, compiled_dims="nk"
        )
        return out

    def layer(ids: Tensor) -> Tensor:
        experts = ids.new_full((router.rows,), -1)
        tokens = glue.quantize(case.x, True, router=router(ids), ids=ids, row_experts=experts)
        both = multiply(tokens, case.gate_up, experts)
        rows = multiply(glue.quantize(both, True, gated=True, router=router), case.down, experts)
        return glue.combine(rows, *ids.shape, case.shares, router.pos)

    return layer
