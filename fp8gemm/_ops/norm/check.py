"""The norm as a value, and the checks of it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core.runtime import copies
from ..._core.runtime.declaration import Input, Option
from ..._formats.elements import WIDE_DTYPES
from ..._support.layout import Array
from ..._support.words import parse_word


class Norm(NamedTuple):
    """A norm along the last axis, computed in FP32. Whatever is None is left out.

        y = (normalised(x) * (weight_offset + weight) + bias) * (scale_offset + scale) + shift

    Args:
        weight, bias: (K,).
        kind: "rms" for RMSNorm, or "layer" for LayerNorm.
        scale, shift: A row for each sample, such as (B, 1, K), or for each token, or for all.
        weight_offset: Gemma's is 1.
    """

    weight: Array = None
    bias: Array = None
    eps: float = 1e-6
    kind: str = "rms"
    scale: Array = None
    shift: Array = None
    weight_offset: float = 0.0
    scale_offset: float = 1.0

    def applied_to(self, x: Tensor) -> Tensor:
        """In plain PyTorch, with a result in FP32."""
        normalise = torch.layer_norm if self.kind == "layer" else torch.rms_norm
        y: Tensor = normalise(x.float(), x.shape[-1:], eps=self.eps)
        for factor, offset, addend in (
            (self.weight, self.weight_offset, self.bias),
            (self.scale, self.scale_offset, self.shift),
        ):
            y = y if factor is None else y * (factor.float() + offset if offset else factor.float())
            y = y if addend is None else y + addend
        return y


# An op takes a norm's fields under these names.
NORM_NAMES = tuple(f"norm_{field}" for field in Norm._fields)
NORM_WEIGHT = Input("norm_weight", WIDE_DTYPES, copies.CONTIGUOUS, optional=True)
OTHER_NORM_INPUTS = tuple(
    Input(f"norm_{name}", WIDE_DTYPES, copies.ROWS, optional=True)
    for name in ("bias", "scale", "shift")
)
NORM_OPTIONS = (
    Option("norm_eps", "float", 1e-6, keyword_only=True),
    Option("norm_kind", "str?", keyword_only=True),
    Option("norm_weight_offset", "float", 0.0, keyword_only=True),
    Option("norm_scale_offset", "float", 1.0, keyword_only=True),
)


def norm_arguments(norm: Norm) -> dict[str, Any]:
    if not isinstance(norm, Norm):
        raise TypeError(f"norm is a {type(norm).__name__}; use an fp8gemm.Norm")
    return dict(zip(NORM_NAMES, norm, strict=True))


def check_norm(x: Array, arguments: dict[str, Any]) -> Norm | None:
    """A weight alone means RMSNorm."""
    norm = Norm(*map(arguments.get, NORM_NAMES))  # type: ignore[arg-type]
    if norm.kind is None and all(
        t is None for t in (norm.weight, norm.bias, norm.scale, norm.shift)
    ):
        return None
    for name, vector in (("norm_weight", norm.weight), ("norm_bias", norm.bias)):
        if vector is not None and tuple(vector.shape) != (x.shape[-1],):
            raise ValueError(f"{name} has shape {tuple(vector.shape)}; use ({x.shape[-1]},)")
    check_by_sample("norm_scale", norm.scale, x.shape)
    check_by_sample("norm_shift", norm.shift, x.shape)
    for name, least in (("eps", 0), ("weight_offset", -1e30), ("scale_offset", -1e30)):
        number = getattr(norm, name)
        if not isinstance(number, int | float | torch.SymFloat) or not least <= number < math.inf:
            raise ValueError(f"norm_{name} is {number!r}; use a number from {least} on")
    if norm.weight is None and norm.weight_offset:
        raise ValueError("norm_weight_offset takes effect only with a weight")
    return norm._replace(kind=parse_word("norm_kind", norm.kind or "rms", ("rms", "layer")))


def sample_axes(own: Sequence[Any], shape: Sequence[Any]) -> int | None:
    """Along how many leading axes of `shape` some rows differ, if they broadcast along the rest."""
    if not 0 < len(own) <= len(shape) or own[-1] != shape[-1]:
        return None
    leading = [*[1] * (len(shape) - len(own)), *own[:-1]]
    while leading and leading[-1] == 1:
        leading.pop()
    return len(leading) if leading == list(shape[: len(leading)]) else None


def check_by_sample(name: str, rows: Array | None, shape: Sequence[int]) -> None:
    if rows is not None and sample_axes(rows.shape, shape) is None:
        example = (*shape[:-1][:1], *[1] * (len(shape) - 2), shape[-1])
        raise ValueError(
            f"{name} has shape {tuple(rows.shape)}; use a row for each sample, such as {example}, "
            "or for each token, or for all"
        )
