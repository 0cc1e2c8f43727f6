"""Quantisation in plain PyTorch. CPU tensors take this path, and the kernels give its bits."""

from __future__ import annotations

import torch
from torch import Tensor

from .._core.problem import MICRO_BLOCKS
from .._ops.matmul.reference import saturating_cast, spread
from .._ops.quantize.check import Request
from . import granularities as microscale_reference


@torch.no_grad()
def quantize(x: Tensor, given: Tensor | None, request: Request) -> tuple[Tensor, Tensor]:
    if request.granularity in MICRO_BLOCKS:
        return microscale_reference.quantize(x, given, request)
    data, scale = (result.like(x) for result in request.results(*x.shape))
    if given is not None:
        scale.copy_(given.reshape(scale.shape))
    else:
        amax = _largest_magnitudes(x, request) if x.numel() else scale.zero_()
        scale.copy_(request.scale_for(amax))
    scaled = x.float() * spread(scale.reciprocal(), *request.block(*x.shape), *x.shape)
    return data.copy_(saturating_cast(scaled, request.dtype)), scale


def _largest_magnitudes(x: Tensor, request: Request) -> Tensor:
    (rows, k), (height, width) = x.shape, request.block(*x.shape)
    padded = torch.nn.functional.pad(x.float().abs(), (0, -k % width, 0, -rows % height))
    return padded.reshape(-1, height, padded.shape[1] // width, width).amax(dim=(1, 3))
