"""Tokens as layers take them: with any leading axes, and under autocast."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._formats.elements import WIDE_DTYPES


def autocast(x: Any) -> Any:
    """What is no floating-point tensor is left for the checks to name."""
    if not isinstance(x, Tensor):
        return x
    kind = "cuda" if x.is_cuda else x.device.type
    enabled = kind != "meta" and torch.is_autocast_enabled(kind) and x.dtype in WIDE_DTYPES
    return x.to(torch.get_autocast_dtype(kind)) if enabled else x


def as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2) if x.dim() > 1 else x[None]


def like(x: Tensor, rows: Tensor) -> Tensor:
    return rows if x.dim() == 2 else rows.view(*x.shape[:-1], rows.shape[1])
