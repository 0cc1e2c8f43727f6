"""The public matrix multiplies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._problem.config import Config
from .._problem.grouped import check_grouped, check_masked
from .._problem.operand import check_dense, check_microscaled
from .._problem.product import Check, Tensors, check_bmm, check_kinds
from .._runtime.plan import plans
from . import registry as _ops


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    config: Mapping[str, Any] | None = None,
) -> Tensor:
    """Multiplies two scaled FP8 matrices, as `torch._scaled_mm` does.

        product = (input * scale_a) @ (mat2 * scale_b)
        out = cast(scale_result * (alpha * product + bias + beta * out))

    Args:
        input: (M, K), e4m3 or e5m2, in any strides.
        mat2: (K, N), e4m3 or e5m2, in any strides. For (N, K) weights, pass `weight.t()`.
        scale_a: One element, (M, 1), (M, ceil(K/128)) or (ceil(M/128), ceil(K/128)).
        scale_b: One element, (1, N), (ceil(K/128), N) or (ceil(K/128), ceil(N/128)).
            Both may also be swizzled MX or NVFP4 scales, and the operands then packed FP4.
        bias: (N,), in bf16, fp16 or fp32.
        scale_result: One fp32 element. It has no effect unless the output is FP8.
        out_dtype: bf16, fp16, fp32, e4m3 or e5m2. The default is `out`'s, or else `input`'s.
        use_fast_accum: Permits faster, less precise sums. It has no effect with block scales.
        out: Receives the result. It is read only if `beta` is not zero.
        config: Overrides the dispatch tables, with the fields of a rule's `config`.
    """
    tensors = (input, mat2, scale_a, scale_b, bias, scale_result, out, None, None, None)
    return _dense(tensors, check_dense, out_dtype, use_fast_accum, alpha, beta, config)


def scaled_bmm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    config: Mapping[str, Any] | None = None,
) -> Tensor:
    """`scaled_mm` with a leading batch axis, in one launch. The result is (B, M, N).

    An operand, scale or bias without that axis, or with size 1 there, is shared by all batches.
    """
    tensors = (input, mat2, scale_a, scale_b, bias, scale_result, out, None, None, None)
    return _dense(tensors, check_bmm, out_dtype, use_fast_accum, alpha, beta, config)


def scaled_grouped_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    config: Mapping[str, Any] | None = None,
) -> Tensor:
    """One product per group in one launch, as `torch._scaled_grouped_mm` does; bf16 by default.

        input       mat2        offs divides   rowwise scales      result
        (M, K)      (G, K, N)   M              (M,), (G, N)        (M, N)
        (G, M, K)   (K, N)      N              (G, M), (N,)        (M, N)
        (M, K)      (K, N)      K              (G * M,), (G * N,)  (G, M, N)
        (G, M, K)   (G, K, N)   nothing        (G, M), (G, N)      (G, M, N)

    `offs` holds where each group ends, as int32 on the device. A scale with as many axes as its
    operand follows `scaled_mm`'s rules, which gives block scales. `bias` is (N,) or (G, N).
    """
    tensors = (input, mat2, scale_a, scale_b, bias, scale_result, None, offs, None, None)
    if not _ops.need_dispatcher(tensors):
        return _directly(tensors, check_grouped, out_dtype, use_fast_accum, 1.0, 0.0, config)
    _check_are_tensors(tensors)
    result: Tensor = torch.ops.fp8gemm.scaled_grouped_mm.default(
        *tensors[:4],
        offs,
        bias,
        scale_result,
        out_dtype,
        use_fast_accum,
        config=_ops.config_text(config),
    )
    return result


def masked_grouped_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    counts: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
    expected_m: int | None = None,
    config: Mapping[str, Any] | None = None,
) -> Tensor:
    """Multiplies the first `counts[g]` rows of (G, M, K) `input` by (G, K, N) `mat2`, per group.

    `counts` is int32 on the device. The other rows of the (G, M, N) result are not written.
    `expected_m`, the typical count, guides the choice of kernel. The other arguments are
    `scaled_grouped_mm`'s.
    """
    tensors = (input, mat2, scale_a, scale_b, bias, None, out, counts, None, None)
    if not _ops.need_dispatcher(tensors):
        return _directly(
            tensors, check_masked(expected_m), out_dtype, use_fast_accum, 1.0, 0.0, config
        )
    _check_are_tensors(tensors)
    ops = torch.ops.fp8gemm
    arguments = (*tensors[:4], counts, bias, out_dtype, use_fast_accum)
    options = {"expected_m": expected_m, "config": _ops.config_text(config)}
    if out is None:
        result: Tensor = ops.masked_grouped_mm.default(*arguments, **options)
        return result
    ops.masked_grouped_mm_into.default(out, *arguments, **options)
    return out


def microscaled_mm(
    input: Tensor,
    mat2: Tensor,
    scales_a: tuple[Tensor, Tensor | None],
    scales_b: tuple[Tensor, Tensor | None],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    """For `functional` and `linear`. Each operand has swizzled scales and maybe a global one."""
    (scale_a, global_a), (scale_b, global_b) = scales_a, scales_b
    tensors = (input, mat2, scale_a, scale_b, bias, None, None, None, global_a, global_b)
    if not _ops.need_dispatcher(tensors):
        return _directly(tensors, check_microscaled, out_dtype, False, 1.0, 0.0, None)
    _check_are_tensors(tensors)
    result: Tensor = torch.ops.fp8gemm.microscaled_mm.default(
        *tensors[:5], global_a, global_b, out_dtype
    )
    return result


def _dense(
    tensors: tuple[Any, ...],
    check: Check,
    out_dtype: torch.dtype | None,
    use_fast_accum: bool,
    alpha: float,
    beta: float,
    config: Mapping[str, Any] | None,
) -> Tensor:
    out: Tensor | None = tensors[6]
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = _number("alpha", alpha), _number("beta", beta)
    if beta != 0 and out is None:
        raise ValueError(f"beta is {beta}, which needs an out to add to")
    if not _ops.need_dispatcher(tensors):
        return _directly(tensors, check, out_dtype, use_fast_accum, alpha, beta, config)

    _check_are_tensors(tensors)
    ops, text = torch.ops.fp8gemm, _ops.config_text(config)
    arguments = (*tensors[:6], out_dtype, use_fast_accum)
    if out is None:
        returning = ops.scaled_mm if check is check_dense else ops.scaled_bmm
        result: Tensor = returning.default(*arguments, alpha=alpha, config=text)
        return result
    if out.numel() == 0 and beta == 0:
        out.resize_(check(Tensors(*tensors), out_dtype).out_shape)
    writing = ops.scaled_mm_into if check is check_dense else ops.scaled_bmm_into
    writing.default(out, *arguments, alpha=alpha, beta=beta, config=text)
    return out


def _directly(
    tensors: tuple[Any, ...],
    check: Check,
    out_dtype: torch.dtype | None,
    use_fast_accum: bool,
    alpha: float,
    beta: float,
    config: Mapping[str, Any] | None,
) -> Tensor:
    if config is not None and not isinstance(config, Config):
        config = Config.parse(config)
    try:
        plan = plans.find(tensors, (check, out_dtype, use_fast_accum, config))
    except (AttributeError, RuntimeError):
        _check_are_tensors(tensors)
        raise
    return plan(tensors, alpha, beta)


def _check_are_tensors(tensors: tuple[Any, ...]) -> None:
    """Names an argument that is not an ordinary tensor, which torch's own errors would not."""
    check_kinds(Tensors(*tensors), operands=None, scales=None)


def _number(name: str, value: Any) -> float:
    if not isinstance(value, int | float | torch.SymFloat | torch.SymInt):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a Python number")
    return float(value)
