"""Checks products of MX and NVFP4 operands, whose scales are swizzled."""

from __future__ import annotations

import torch
from torch import Tensor

from .formats import BLOCKS, FP4, check_swizzled, depth
from .problem import ceil_div
from .product import (
    FP8_DTYPES,
    WIDE_DTYPES,
    Microscale,
    Product,
    Tensors,
    check_bias,
    check_kinds,
    check_mm,
    check_out,
    check_out_dtype,
    check_ranks,
    check_tensor,
)

PACKED_DTYPES = (*FP8_DTYPES, FP4)


def is_microscaled(data: object, scale: object) -> bool:
    return getattr(data, "dtype", None) == FP4 or getattr(scale, "dtype", None) in BLOCKS


def check_dense(tensors: Tensors, out_dtype: torch.dtype | None) -> Product:
    """A product of two matrices, with scales of any kind."""
    pairs = ((tensors.input, tensors.scale_a), (tensors.mat2, tensors.scale_b))
    microscaled = any(is_microscaled(*pair) for pair in pairs)
    return (check_microscaled if microscaled else check_mm)(tensors, out_dtype)


def check_microscaled(tensors: Tensors, out_dtype: torch.dtype | None) -> Product:
    """`input` may also be bf16, with an empty scale."""
    check_kinds(tensors, operands=None, scales=None)
    check_ranks(tensors, batched=False)
    a, b = tensors.input, tensors.mat2.t()
    scale_b = check_microscale(("mat2", "scale_b"), b, tensors.scale_b, tensors.global_b)
    if a.dtype == torch.bfloat16 and tensors.scale_a.numel() == 0:
        scale_a = Microscale(None, scale_b.block, check_global("scale_a", tensors.global_a, a))
    else:
        check_tensor("scale_a", tensors.scale_a, (tensors.scale_b.dtype,))
        scale_a = check_microscale(("input", "scale_a"), a, tensors.scale_a, tensors.global_a)
    if depth(a) != depth(b):
        raise ValueError(
            f"input {tuple(a.shape)} has K = {depth(a)} and mat2 {tuple(tensors.mat2.shape)} has "
            f"K = {depth(b)}, counting two values for a byte of FP4"
        )
    if a.dtype == FP4 and out_dtype is None and tensors.out is None:
        raise ValueError("out_dtype is needed, since the result cannot have input's type, FP4")
    shape = (a.shape[0], b.shape[0])
    bias, dtype = check_bias(tensors.bias, shape[1], 1), check_out_dtype(tensors, out_dtype)
    return check_out(tensors, Product(a[None], b[None], scale_a, scale_b, bias, shape, dtype, 1))


def check_microscale(
    names: tuple[str, str], data: Tensor, scale: Tensor, global_scale: Tensor | None
) -> Microscale:
    """For (rows, K) `data`. `names` are those of the data and of the scale."""
    check_tensor(names[1], scale, tuple(BLOCKS), beside=data)
    block = BLOCKS[scale.dtype]
    check_tensor(names[0], data, PACKED_DTYPES if block == 32 else (FP4,))
    check_swizzled(names[1], scale, data.shape[0], ceil_div(depth(data), block))
    return Microscale(scale, block, check_global(names[1], global_scale, data))


def check_quantized(
    names: tuple[str, str], data: Tensor, scale: Tensor, global_scale: Tensor | None
) -> Microscale:
    """The same for what `quantize` returns. A matrix of scales could be either layout."""
    if isinstance(scale, Tensor) and scale.dtype in BLOCKS and scale.dim() != 1:
        raise ValueError(
            f"{names[1]} has shape {tuple(scale.shape)}; microscales must be swizzled and flat, "
            "as fp8gemm.swizzle_scales returns them"
        )
    return check_microscale(names, data, scale, global_scale)


def check_global(owner: str, scale: Tensor | None, data: Tensor) -> Tensor | None:
    if scale is not None:
        check_tensor(f"the global scale of {owner}", scale, WIDE_DTYPES, beside=data)
        if scale.numel() != 1:
            raise ValueError(f"the global scale of {owner} has {scale.numel()} elements, not one")
    return scale
