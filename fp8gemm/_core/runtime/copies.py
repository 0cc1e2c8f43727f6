"""How to replace the inputs that kernels cannot read as they are."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._formats.elements import FP4
from ..._support.layout import ALIGNMENT, Array, Result, is_aligned
from .declaration import Need

Copies = dict[str, Callable[[Tensor], Any]]  # By the name of an input.


def aligned_copy(matrices: Tensor) -> Tensor:
    return _copy_to(Result.aligned(matrices.shape, matrices.dtype), matrices)


def materialised(tensor: Tensor) -> Tensor:
    """A contiguous copy, whose memory is its value."""
    return _copy_to(Result.contiguous(tensor.shape, tensor.dtype), tensor)


def _copy_to(layout: Result, tensor: Tensor) -> Tensor:
    """Through bytes for FP4, which not every torch can copy."""
    dtype = torch.uint8 if tensor.dtype == FP4 else tensor.dtype
    target = layout._replace(dtype=dtype).like(torch.empty(0, device=tensor.device))
    return target.copy_(tensor if dtype == tensor.dtype else tensor.view(dtype)).view(tensor.dtype)


def _is_plain_scale(scale: Array) -> bool:
    """FP32 scales may have any strides, and microscales are read in aligned runs."""
    if scale.itemsize != 1:
        return True
    return bool(scale.is_contiguous() and scale.data_ptr() % ALIGNMENT == 0)


K_LAST = Need(is_aligned, aligned_copy)
K_BEFORE_LAST = Need(lambda b: is_aligned(b.mT), lambda b: aligned_copy(b.mT).mT)
SCALES = Need(_is_plain_scale, materialised)
ROWS = Need(lambda array: array.as_rows() is not None and array.stride()[-1] == 1, materialised)
CONTIGUOUS = Need(lambda array: array.is_contiguous(), materialised)
CONTIGUOUS_FP32 = Need(
    lambda array: array.dtype == torch.float32 and array.is_contiguous(),
    lambda tensor: tensor.float().contiguous(),
)
