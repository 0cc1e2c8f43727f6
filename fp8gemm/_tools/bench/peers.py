"""Other FP8 GEMM libraries, each at its best settings. None is a dependency."""

from __future__ import annotations

import functools
import importlib
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ..._core.problem import Problem, Variant
from ..._formats.elements import FP4
from ..._formats.granularities import MICRO_BLOCKS
from ..._formats.swizzle import unswizzle_scales
from ..._support import torch_internals
from ..._support.layout import round_up
from .timing import Call
from .workload import MicroscaledWorkload, Workload

_PLAIN_TYPES = (Variant.a_dtype, Variant.b_dtype, Variant.out_dtype)


@functools.cache
def _module(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except Exception:  # Absent, or built for another torch or CUDA: there is nothing to time.
        return None


def _has_plain_types(problem: Problem) -> bool:
    variant = problem.variant
    return (variant.a_dtype, variant.b_dtype, variant.out_dtype) == _PLAIN_TYPES


def _torch(work: Workload) -> Call | None:
    variant, a, dtype = work.problem.variant, work.a, work.out_dtype
    scale_a, scale_b, fast = work.scale_a, work.scale_b, variant.fast_accum
    if isinstance(work, MicroscaledWorkload):
        return _torch_microscaled(work) if a.dtype == work.weights[0].dtype else None
    if variant.grouping != "none":
        return (
            _torch_grouped(work)
            if variant.grouping == "m" and variant.recipe == "rowwise"
            else None
        )
    if variant.block_scaled:
        return _torch_blockwise(work) if work.problem.groups == 1 else None
    if work.problem.groups == 1:
        mat2 = work.mat2
        return lambda i: torch_internals.scaled_mm(
            a, mat2[i % len(mat2)], scale_a, scale_b, None, None, dtype, fast
        )

    def loop(weight: Tensor) -> Tensor:
        out = a.new_empty((*a.shape[:2], weight.shape[1]), dtype=dtype)
        for x, w, sx, sw, result in zip(a, weight.mT, scale_a, scale_b, out, strict=True):
            torch_internals.scaled_mm(x, w, sx, sw, None, None, dtype, fast, out=result)
        return out

    return work.rotating(loop)


def _torch_grouped(work: Workload) -> Call:
    arguments = (work.scale_a.squeeze(-1), work.scale_b.squeeze(-2), work.offsets, None, None)
    fast = work.problem.variant.fast_accum
    return work.rotating(
        lambda w: torch_internals.scaled_grouped_mm(work.a, w.mT, *arguments, work.out_dtype, fast)
    )


def _torch_blockwise(work: Workload) -> Call:
    """Through torch's newer entry point, since the older one misreads unpadded block scales."""
    kinds = torch.nn.functional.ScalingType

    def arguments(scale: Tensor, block_rows: int) -> tuple[Tensor, Any]:
        if block_rows == 1:
            return scale.mT.contiguous().mT, kinds.BlockWise1x128
        padding = round_up(scale.shape[1], 4) - scale.shape[1]
        return torch.nn.functional.pad(scale, (0, padding)).mT, kinds.BlockWise128x128

    rows_a, rows_b = work.problem.variant.block_rows
    scales = (*arguments(work.scale_a, rows_a), *arguments(work.scale_b.mT, rows_b))
    return work.rotating(
        lambda w: torch.nn.functional.scaled_mm(work.a, w.mT, *scales, output_dtype=work.out_dtype)
    )


def _torch_microscaled(work: MicroscaledWorkload) -> Call:
    functional, count = torch.nn.functional, len(work.weights)
    block = MICRO_BLOCKS[work.problem.variant.recipe]
    recipe = getattr(functional.ScalingType, f"BlockWise1x{block}")
    swizzles = (functional.SwizzleType.SWIZZLE_32_4_4,) * 2
    return lambda i: functional.scaled_mm(
        *(
            work.a,
            work.mat2[i % count],
            work.scale_a,
            recipe,
            work.weight_scales[i % count],
            recipe,
        ),
        *swizzles,
        output_dtype=work.out_dtype,
    )


def _dequantizing(work: Workload) -> Call | None:
    """What serves microscales without a kernel for them: compiled dequantisation, then bf16."""
    block = MICRO_BLOCKS.get(work.problem.variant.recipe)
    if block is None or work.problem.k % 32 or work.out_dtype != torch.bfloat16:
        return None
    if work.problem.variant.recipe == "mxfp6":
        return None
    k, widen = work.problem.k, _compiled_widen()

    def widening(data: Tensor, scale: Tensor) -> Callable[[Tensor], Tensor]:
        if data.dtype == torch.bfloat16:
            return lambda same: same
        plain = unswizzle_scales(scale, len(data), k // block).view(-1, 1).bfloat16()
        dtype = torch.uint8 if data.dtype == FP4 else data.dtype
        return lambda x: widen(x.view(dtype).view(len(plain), -1), plain).view(-1, k)

    wide_a, wide_b = widening(work.a, work.scale_a), widening(work.weights[0], work.scale_b)
    return work.rotating(lambda weight: wide_a(work.a) @ wide_b(weight).t())


@functools.cache
def _compiled_widen() -> Callable[[Tensor, Tensor], Tensor]:
    def widen(blocks: Tensor, scales: Tensor) -> Tensor:
        if blocks.dtype != torch.uint8:
            return blocks.bfloat16() * scales
        shifts = torch.arange(0, 8, 4, dtype=torch.int32, device=blocks.device)
        codes = (blocks[..., None] >> shifts).flatten(1)
        tiny = ((codes & 8) << 12 | (codes & 7) << 9).to(torch.int16).view(torch.float16)
        return (tiny.float() * 2**14 * scales).bfloat16()

    compiled = torch.compile(widen, fullgraph=True)

    def for_any_count(blocks: Tensor, scales: Tensor) -> Tensor:
        torch_internals.mark_rows_dynamic(blocks)
        torch_internals.mark_rows_dynamic(scales)
        return compiled(blocks, scales)

    return for_any_count


def _mslk(work: Workload) -> Call | None:
    problem = work.problem
    if problem.variant.recipe != "rowwise" or not _has_plain_types(problem):
        return None
    ops, scales = torch.ops.mslk, (work.scale_a.squeeze(-1), work.scale_b.squeeze(-2))
    if problem.variant.grouping != "none":
        # Its grouped kernel always accumulates the fast way.
        if problem.variant.grouping != "m" or not problem.variant.fast_accum:
            return None
        counts = work.device_counts.long()
        return work.rotating(
            lambda w: ops.f8f8bf16_rowwise_grouped_stacked(work.a, w, *scales, counts)
        )
    multiply = ops.f8f8bf16_rowwise if problem.groups == 1 else ops.f8f8bf16_rowwise_batched
    return work.rotating(lambda w: multiply(work.a, w, *scales, None, problem.variant.fast_accum))


def _deepgemm_serves(problem: Problem) -> bool:
    usual_blocks = problem.variant.blocks == "1x128-128x128"
    is_batch = problem.groups > 1 and problem.variant.grouping == "none"
    return usual_blocks and _has_plain_types(problem) and not is_batch


def _deepgemm(work: Workload) -> Call | None:
    if not _deepgemm_serves(work.problem):
        return None
    deep_gemm = _module("deep_gemm")
    deep_gemm._C.set_pdl(True)
    problem, scale_b = work.problem, work.scale_b.mT
    a, extra = (work.a, work.scale_a), tuple[Any, ...]()
    function = deep_gemm.fp8_gemm_nt
    if problem.variant.grouping == "masked":
        function, extra = deep_gemm.m_grouped_fp8_gemm_nt_masked, (work.device_counts, problem.m)
    elif problem.variant.grouping == "m":
        places, experts = _padded_rows(work, deep_gemm.get_mk_alignment_for_contiguous_layout())
        data = work.a.new_zeros(len(experts), problem.k)
        scale = work.scale_a.new_ones(work.scale_a.shape[1], len(experts)).T
        data.view(torch.uint8)[places], scale[places] = work.a.view(torch.uint8), work.scale_a
        function, a, extra = deep_gemm.m_grouped_fp8_gemm_nt_contiguous, (data, scale), (experts,)

    def multiply(weight: Tensor) -> Tensor:
        out = weight.new_empty((*a[0].shape[:-1], problem.n), dtype=work.out_dtype)
        function(a, (weight, scale_b), out, *extra, compiled_dims="nk")
        # The padding is taken out for the check, and never in a timed graph.
        padded = problem.variant.grouping == "m" and not torch.cuda.is_current_stream_capturing()
        return out[places] if padded else out

    return work.rotating(multiply)


def _padded_rows(work: Workload, alignment: int) -> tuple[Tensor, Tensor]:
    """Where each row goes when groups are padded, and the group of each padded row, or -1."""
    labels = [
        label
        for group, count in enumerate(work.counts)
        for label in [group] * count + [-1] * (-count % alignment)
    ]
    experts = torch.tensor(labels, dtype=torch.int32, device="cuda")
    return (experts >= 0).nonzero().squeeze(1), experts


# Each peer's module, and what builds its call, or None for a problem that it has no kernel for.
_PEERS: dict[str, tuple[str, Callable[[Workload], Call | None]]] = {
    "torch": ("torch", _torch),
    "mslk": ("mslk", _mslk),
    "deepgemm": ("deep_gemm", _deepgemm),
    "bf16": ("torch", _dequantizing),
}
NAMES = tuple(_PEERS)


def installed() -> list[str]:
    return [name for name, (module, _) in _PEERS.items() if _module(module) is not None]


def checked_call(name: str, work: Workload) -> Call | str:
    """The peer's call if its result is right, or else a word that says what happened."""
    try:
        variant = work.problem.variant
        has_no_peers = variant.epilogue != "plain" or (
            variant.microscaled and variant.grouping != "none"
        )
        call = None if has_no_peers else _PEERS[name][1](work)
        if call is None:
            return ""
        return call if work.is_right(call(0)) else "wrong"
    except (RuntimeError, ValueError, AssertionError):
        return "refused"


def warm_up(problems: Sequence[Problem], skewed: bool) -> None:
    """DeepGEMM compiles a kernel for every shape, so several processes fill its cache first."""
    served = [problem for problem in problems if _deepgemm_serves(problem)]
    workers = min(len(served) // 4, len(os.sched_getaffinity(0)), 14)
    if workers > 1 and "deepgemm" in installed():
        with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(functools.partial(_run_deepgemm, skewed=skewed), served))


def _run_deepgemm(problem: Problem, skewed: bool) -> None:
    checked_call("deepgemm", Workload(problem, skewed))
    torch.cuda.empty_cache()
