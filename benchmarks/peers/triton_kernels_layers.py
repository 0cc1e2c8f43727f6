"""`triton_kernels`, on MXFP4 weights. Its routing starts from logits, so it includes a top-k."""

import functools
from collections.abc import Callable

import torch
from expert_case import Case, Layer, Weights
from torch import Tensor
from triton_kernels import matmul_ogs as ogs
from triton_kernels import routing, swiglu, tensor
from triton_kernels.tensor_details import layout


def _repacked(weights: Weights, gated: bool) -> tuple[object, ogs.PrecisionConfig]:
    data, scale = (t.view(torch.uint8).clone() for t in (weights.data, weights.scale))
    if gated:  # It wants the rows of gate and up in turn.
        data, scale = (t.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2) for t in (data, scale))
    kind, options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
    data = tensor.convert_layout(tensor.wrap_torch_tensor(data.mT, tensor.FP4), kind, **options)
    kind, options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
    scale = tensor.convert_layout(tensor.wrap_torch_tensor(scale.mT), kind, **options)
    return data, ogs.PrecisionConfig(weight_scale=scale)


def linear(x: Tensor, weights: Weights) -> Callable[[], Tensor]:
    data, scale = _repacked(weights, False)
    return lambda: ogs.matmul_ogs(x[None], data, None, precision_config=scale)[0]


def experts(case: Case) -> Layer:
    gate_up, gate_up_scale = _repacked(case.gate_up, True)
    down, down_scale = _repacked(case.down, False)
    gate = ogs.FusedActivation(
        ogs.FnSpecs("swiglu", swiglu.swiglu_fn, ("alpha", "limit")), (1.702, 7.0), 2
    )
    unchosen = case.shares.new_full((len(case.x), case.sizes.experts), -100.0)
    logits = {
        ids: unchosen.scatter(1, ids.long(), case.shares.log()).bfloat16() for ids in case.routings
    }

    def layer(ids: Tensor) -> Tensor:
        routes, gather, scatter = routing.routing(logits[ids], case.sizes.top_k)
        multiply = functools.partial(ogs.matmul_ogs, bias=None, routing_data=routes)
        inner = multiply(
            case.x,
            gate_up,
            gather_indx=gather,
            precision_config=gate_up_scale,
            fused_activation=gate,
        )
        return multiply(
            inner, down, scatter_indx=scatter, precision_config=down_scale, gammas=routes.gate_scal
        )

    return layer
