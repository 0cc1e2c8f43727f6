"""Humming, called as vLLM calls it."""

import copy
import functools
import json
import os
from collections.abc import Callable
from typing import Any

import humming.forward
import humming.layer
import humming.tune
import humming.utils.nvrtc
import torch
from expert_case import Case, Layer, Weights
from torch import Tensor

from . import FOLDER, glue

(FOLDER / "humming/_native/x86_64/nvrtc_compile").chmod(0o755)  # A copy can lose the wheel's mode.
try:
    humming.utils.nvrtc.get_nvrtc_library_path()
except RuntimeError:
    os.environ.setdefault("HUMMING_COMPILER", "nvcc")

_FP8 = {"dtype": "float8e4m3"}
_MXFP4 = {"dtype": "float4e2m1", "scale_dtype": "float8e8m0", "group_size": 32}
_NVFP4 = {**_MXFP4, "scale_dtype": "float8e4m3", "group_size": 16, "scale_2_type": "tensor"}
_FORMATS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {  # Of weights, and of tokens.
    "rowwise": (_FP8, {**_FP8, "group_size": 0}),
    "blockwise": ({**_FP8, "group_size": 128, "group_size_n": 128}, {**_FP8, "group_size": 128}),
    "mxfp4": (_MXFP4, {}),
    "mxfp4-fp8": (_MXFP4, _FP8),
    "nvfp4": (_NVFP4, {}),
}
_GATES = {
    "silu": "__fdividef(a, 1.f + __expf(-a)) * b",
    "swiglu_oai": "__fdividef(fminf(a, 7.f), 1.f + __expf(-1.702f * fminf(a, 7.f)))"
    " * (fminf(fmaxf(b, -7.f), 7.f) + 1.f)",
}


@functools.lru_cache(4)
def _repacked(weights: Weights, recipe: str) -> Any:
    experts, n, row_bytes = weights.data.shape
    packed = "fp4" in recipe
    with torch.device("cuda"):
        layer = humming.layer.HummingLayer(
            shape_n=n,
            shape_k=row_bytes * (2 if packed else 1),
            weight_config=dict(_FORMATS[recipe][0]),
            input_config=dict(_FORMATS[recipe][1]),
            num_experts=experts if experts > 1 else None,
            torch_dtype=torch.bfloat16,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
        )
    layer.weight.data.copy_(weights.data.view(torch.int32).reshape(layer.weight.shape))
    layer.weight_scale.data.copy_(weights.scale.reshape(layer.weight_scale.shape))
    if recipe == "nvfp4":
        layer.weight_scale_2.data.fill_(1)
    layer.transform()
    return layer


def linear(x: Tensor, weights: Weights, recipe: str) -> Callable[[], Tensor]:
    """With its own copy of the weights."""
    product = copy.copy(_repacked(weights, recipe))
    product._parameters = {name: t.detach().clone() for name, t in product._parameters.items()}
    return functools.partial(product, x, **_options(_tuning(product, len(x), "dense"), "dense"))


def _tuning(product: Any, rows: int, kind: str) -> Any:
    """Its own choice for this many rows alone, which spares compiling those for all others."""
    return humming.tune.get_heuristics_config(product.humming_config, shape_m=rows, gemm_type=kind)


def _options(tuning: Any, kind: str) -> dict[str, str]:
    return {"compute_config": json.dumps({"gemm_type": kind}), "tuning_config": json.dumps(tuning)}


def experts(case: Case, kind: str, recipe: str) -> Layer:
    (tokens, top_k), pairs, indexed = case.ids.shape, case.ids.numel(), kind == "indexed"
    products = [_repacked(weights, recipe) for weights in (case.gate_up, case.down)]
    tunings = [_tuning(product, pairs, kind) for product in products]
    blocks = [tuning["block_shape"][0] if indexed else 1 for tuning in tunings]
    # vLLM too sorts twice if the tiles differ.
    routers = {block: glue.Router(case.ids, case.sizes.experts, block) for block in blocks}
    places = None if indexed else routers[1].pos

    def multiply(step: int, x: Tensor, n: int, repeats: int, **processing: Any) -> Tensor:
        product, router = products[step], routers[blocks[step]]
        data, by_group, by_token = humming.forward.may_process_input(
            product.humming_config, x, **processing
        )
        by_index = {
            "sorted_ids": router.sorted_ids,
            "expert_ids": router.block_experts,
            "num_tokens_padded": router.total,
        }
        return product(
            inputs=data,
            input_scale=by_group if case.blockwise else by_token,
            outputs=x.new_empty((pairs, n)),
            valid_shape_m=pairs,
            top_k=repeats,
            **_options(tunings[step], kind),
            **(by_index if indexed else {"expert_layout": router.offsets}),
        )

    def layer(ids: Tensor) -> Tensor:
        for router in routers.values():
            router(ids)
        scatter = {} if indexed else {"layout": "scatter", "scatter_idx": places}
        gate = {"activation_type": "binary_split", "activation_impl": _GATES[case.activation]}
        both = multiply(0, case.x, 2 * case.sizes.width, top_k if indexed else 1, **scatter)
        rows = multiply(1, both, case.sizes.hidden, 1, **gate)
        return glue.combine(rows, tokens, top_k, case.shares, places)

    return layer
