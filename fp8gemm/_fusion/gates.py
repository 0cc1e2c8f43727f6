"""Recognises a model's gate by what it computes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._ops.experts.check import ACTIVATIONS
from .._ops.experts.reference import gated


def activation_of(gate: Callable[[Tensor], Tensor]) -> str | None:
    """The name of the activation that does the same to the gate's values and the up projection's,
    side by side."""
    values = torch.linspace(-12, 12, 64, device="cpu", dtype=torch.float64).sinh() / 8
    probe = torch.cat([values, values.roll(21)])[None]  # Up to 10,000, to meet any clamp.
    try:
        found = gate(probe.clone())
        matches = (a for a in ACTIVATIONS if torch.allclose(gated(probe, a), found, 1e-6, 1e-6))
        return next(matches, None)
    except Exception:  # A model's own code may need its width, its type, or anything else.
        return None


def interleaved(tensor: Tensor, axis: int) -> Tensor:
    """From the gate's half and the up projection's, to the two in turns."""
    return _swapped(tensor.unflatten(axis, (2, -1)), axis)


def in_halves(tensor: Tensor, axis: int) -> Tensor:
    return _swapped(tensor.unflatten(axis, (-1, 2)), axis)


def _swapped(tensor: Tensor, axis: int) -> Tensor:
    return tensor.transpose(axis, axis + 1).flatten(axis, axis + 1)
