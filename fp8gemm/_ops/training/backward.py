"""The gradient of a product's input, from the weights' codes as they are.

Square blocks of scales serve the transposed codes too. A channel's scale lies along the sum of the
backward product, so it multiplies the gradient before that is quantised. No product takes scales
that run along K, so such weights are decoded, and multiplied in bf16.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..._formats.granularities import BLOCK, Format
from ..._formats.quantized import Quantized
from ..._support.layout import ceil_div
from ..unpack.calls import transposed_codes

# Channels' scales are small, and would take small gradients below the least amax that counts.
_GAIN = 2.0**16
_TENSORWISE = Format.named("tensorwise")


def can_transpose(weights: Quantized) -> bool:
    form = weights.format
    has_squares = form.has_blocks and form.block_rows != 1
    return (has_squares or form.block_depth == 0) and not hasattr(weights.data, "placements")


def channel_weights(weights: Quantized) -> Tensor | None:
    """What the gradient's columns are multiplied by: a row for each matrix, or one for all."""
    if weights.format.block_depth or weights.scale.shape[-2] == 1:
        return None
    factors: Tensor = weights.scale.float().reshape(-1, weights.scale.shape[-2]) * _GAIN
    return factors


def transposed(weights: Quantized, ends: Tensor | None = None) -> Quantized:
    """For a gradient that has been multiplied by `channel_weights`."""
    data, scale, form, _ = weights
    if form.has_blocks:
        scale = scale.expand(*scale.shape[:-2], ceil_div(data.shape[-2], BLOCK), -1)
    elif scale.shape[-2] != 1:
        scale = scale.new_full((1,) * scale.dim(), 1 / _GAIN, dtype=torch.float32)
        form = _TENSORWISE._replace(element=form.element)
    return Quantized(transposed_codes(data, ends), scale.mT.float(), form)
