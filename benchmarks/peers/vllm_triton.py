"""vLLM's Triton kernel: the fastest of its own configuration and a few likely others."""

import ast
import functools
import json
import os
import sys
import typing
from types import ModuleType, SimpleNamespace

import torch
import triton
import triton.language as tl
from expert_case import Case, Layer
from torch import Tensor

from . import FOLDER, glue

_WANTED = {
    "write_zeros_to_output",
    "fused_moe_kernel",
    "invoke_fused_moe_triton_kernel",
    "get_config_file_name",
    "get_moe_configs",
    "get_default_config",
}


@functools.cache
def _vllm() -> ModuleType:
    """The functions that we need from its unchanged fused_moe.py, without the engine."""

    def nothing(*args: object, **kwargs: object) -> None:
        return None

    path = FOLDER / "vllm_moe" / "fused_moe.py"
    module = sys.modules["vllm_fused_moe"] = ModuleType("vllm_fused_moe")
    vars(module).update({each.__name__: each for each in (torch, triton, os, json, functools)})
    vars(module).update(
        __file__=str(path),
        tl=tl,
        Any=typing.Any,
        logger=SimpleNamespace(info_once=nothing, warning_once=nothing),
        envs=SimpleNamespace(VLLM_BATCH_INVARIANT=False, VLLM_TUNED_CONFIG_FOLDER=None),
        current_platform=SimpleNamespace(
            is_cuda=lambda: True,
            is_rocm=lambda: False,
            is_device_capability_family=lambda family: family == 90,
        ),
        enable_swap_ab=lambda m, n: m < 64 and n >= 64,
        resolve_moe_use_td=lambda: False,
        warn_if_moe_use_td_ineffective=nothing,
        set_triton_allocator=nothing,
        get_device_name_as_file_name=lambda: torch.cuda.get_device_name().replace(" ", "_"),
    )
    body = [
        node for node in ast.parse(path.read_text()).body if getattr(node, "name", "") in _WANTED
    ]
    exec(compile(ast.Module(body, []), str(path), "exec"), vars(module))
    return module


def _own_config(case: Case) -> dict[str, int]:
    vllm, sizes, tokens = _vllm(), case.sizes, len(case.x)
    block = [128, 128] if case.blockwise else None
    if table := vllm.get_moe_configs(sizes.experts, sizes.width, "fp8_w8a8", *(block or (0, 0))):
        return table[min(table, key=lambda m: abs(m - tokens))]
    return vllm.get_default_config(
        tokens, sizes.experts, sizes.width, sizes.hidden, sizes.top_k, "fp8_w8a8", block
    )


def _likely_configs(case: Case) -> list[dict[str, int]]:
    rows, rowwise = case.ids.numel() / case.sizes.experts, not case.blockwise
    tiles = [(64, 128, 4, 4), (128, 128, 4, 3), (128, 128, 4, 4)]
    if rows <= 12:
        grid = [(16, *tile) for tile in [*tiles, (64, 128, 4, 6)] + [(64, 256, 4, 4)] * rowwise]
    elif rows <= 48:
        grid = [(m, *tile) for m in (32, 64) for tile in tiles]
    else:
        grid = [(64, *tile) for tile in tiles[1:]] + [(128, 128, 128, 8, s) for s in (3, 4)]
        grid += [(128, 256, 128, 8, 4)] * rowwise
    names = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "num_warps", "num_stages")
    group = 16 if rows > 128 else 1
    return [dict(zip(names, values, strict=True), GROUP_SIZE_M=group) for values in grid]


def _layer(case: Case, config: dict[str, int]) -> Layer:
    x, (tokens, top_k), sizes = case.x, case.ids.shape, case.sizes
    unsorted = 4 * tokens * top_k <= sizes.experts  # vLLM then gives each pair a tile of its own.
    router = glue.Router(case.ids, sizes.experts, config["BLOCK_SIZE_M"])
    all_rows = router.total.new_full((1,), tokens * top_k * router.block)
    product = functools.partial(
        _vllm().invoke_fused_moe_triton_kernel,
        config=config,
        compute_type=tl.bfloat16,
        use_fp8_w8a8=True,
        use_int8_w8a8=False,
        use_int8_w8a16=False,
        use_int4_w4a16=False,
        per_channel_quant=not case.blockwise,
        block_shape=[128, 128] if case.blockwise else None,
    )

    def layer(ids: Tensor) -> Tensor:
        data, scale = glue.quantize(x, case.blockwise)
        if unsorted:
            routes = (None, ids.view(-1), all_rows)
        else:
            routes = (router(ids).sorted_ids, router.block_experts, router.total)
        both, rows = (x.new_empty((tokens, top_k, n)) for n in (2 * sizes.width, sizes.hidden))
        product(
            data, case.gate_up.data, both, scale, case.gate_up.scale, None, *routes, False, top_k
        )
        data, scale = glue.quantize(both.flatten(0, 1), case.blockwise, gated=True)
        product(data, case.down.data, rows, scale, case.down.scale, case.shares, *routes, True, 1)
        return glue.combine(rows, tokens, top_k)

    return layer


def experts(case: Case) -> Layer:
    timed = []
    for config in (_own_config(case), *_likely_configs(case)):
        layer = _layer(case, config)
        try:
            timed.append((case.race([layer], rounds=4)[0], layer))
        except triton.OutOfResources:
            continue
    return min(timed, key=lambda pair: pair[0])[1]
