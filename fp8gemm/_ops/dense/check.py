"""Checks the call of a dense layer: some products of the same tokens, and perhaps an activation
and a further product after them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from ..._formats.activations import check_activation
from ..._formats.elements import FP8_DTYPES, WIDE_DTYPES, depth, holds_fp6
from ..._formats.granularities import MICRO_BLOCKS
from ..._formats.inference import operand_of
from ..._formats.recipe import FEW_TOKENS, TokenRule
from ..._support import settings
from ..._support.checks import check_dtype, check_elements
from ..._support.layout import Array, Result
from ..matmul.check import Projection
from ..norm.check import Norm, check_by_sample, check_norm


class DenseLayer(NamedTuple):
    """A checked call."""

    x: Array
    x_scale: Array | None  # If `x` is FP8 already.
    norm: Norm | None
    first: tuple[Projection, ...]  # Their results lie side by side.
    activation: str
    is_gated: bool  # Whether those results are the gate's and the up projection's.
    beside: Array | None  # What `down` reads before the activation's results.
    down: Projection | None
    residual: Array | None
    gate: Array | None  # What the result is multiplied by, before the residual is added.
    use_fast_accum: bool
    dtype: torch.dtype

    @property
    def channels(self) -> int:
        """Of the first products together."""
        total: int = sum(each.weights.data.shape[0] for each in self.first)
        return total

    @property
    def needs_bf16(self) -> bool:
        products = filter(None, (*self.first, self.down))
        return any(p.weights.format.is_microscaled or not p.tokens.granularity for p in products)

    @property
    def out_shape(self) -> tuple[int, ...]:
        down = self.down
        return (*self.x.shape[:-1], self.channels if down is None else down.weights.data.shape[0])

    @property
    def results(self) -> tuple[Result]:
        return (Result.contiguous(self.out_shape, self.dtype),)


def check_depths(x: Array, weight: Array, name: str = "weight") -> None:
    if weight.dim() != 2 or x.dim() == 0 or x.shape[-1] != depth(weight):
        raise ValueError(
            f"x is {tuple(x.shape)} and {name} {tuple(weight.shape)}; use (..., K) and (N, K)"
        )


def check_dense(first_names: tuple[str, ...], arguments: dict[str, Any]) -> DenseLayer:
    """An op has only some of the arguments. The weights after an activation are named down."""
    x, get = arguments["x"], arguments.get
    names = [name for name in first_names if arguments[name] is not None]
    for name in names:
        if holds_fp6(arguments[name]) and get(f"{name}_dtype") is None:
            raise TypeError(f"{name} has dtype torch.uint8; name its FP6 format, or view it as FP4")
        check_depths(x, arguments[name], name)
    first = tuple(_projection(name, arguments) for name in names)
    is_gated = "gate_up" in arguments
    layer = DenseLayer(
        x,
        get("x_scale"),
        check_norm(x, arguments),
        first,
        check_activation(get("activation", "silu"), is_gated),
        is_gated,
        get("beside"),
        None if get("down") is None else _down(first, is_gated, arguments),
        get("residual"),
        get("residual_gate"),
        bool(get("use_fast_accum")),
        get("out_dtype") or x.dtype,
    )
    check_dtype("out_dtype", layer.dtype, WIDE_DTYPES)
    _check_tokens(layer)
    if (residual := layer.residual) is not None:
        check_elements("residual", residual, (layer.dtype,))
        if tuple(residual.shape) != layer.out_shape:
            raise ValueError(
                f"residual has shape {tuple(residual.shape)}; the result has {layer.out_shape}"
            )
    elif layer.gate is not None:
        raise ValueError("residual_gate takes effect only with a residual")
    check_by_sample("residual_gate", layer.gate, layer.out_shape)
    return layer


def _projection(name: str, arguments: dict[str, Any]) -> Projection:
    projection = Projection.checked(name, arguments, in_segments=name == "down")
    rule, is_invariant = projection.tokens, settings.current.batch_invariant
    if rule.granularity == "nvfp4" and rule.given is None and is_invariant:
        raise ValueError("in batch-invariant mode, NVFP4 tokens need an input_scale")
    if rule.granularity in MICRO_BLOCKS and not is_invariant:
        are_few = math.prod(arguments["x"].shape[:-1]) <= FEW_TOKENS
        return projection._replace(tokens=TokenRule(None)) if are_few else projection
    return projection


def _down(first: tuple[Projection, ...], is_gated: bool, arguments: dict[str, Any]) -> Projection:
    down, rows = arguments["down"], [each.weights.data.shape[0] for each in first]
    width, beside = depth(down), arguments.get("beside")
    if beside is not None:
        if beside.dim() == 0 or tuple(beside.shape[:-1]) != tuple(arguments["x"].shape[:-1]):
            raise ValueError(f"beside has shape {tuple(beside.shape)}; use a row for each token")
        width -= beside.shape[-1]
    if down.dim() != 2 or rows not in ([(1 + is_gated) * width], [width] * 2):
        name, height = ("gate_up", "2 I") if is_gated else ("up", "I")
        raise ValueError(
            f"{name} has {' + '.join(map(str, rows))} rows and down is {tuple(down.shape)}; "
            f"use ({height}, H) and (N, I)"
        )
    return _projection("down", arguments)


def _as_matrix(x: Array) -> Array:
    """Only its shape and type count."""
    return x.as_strided((math.prod(x.shape[:-1]), x.shape[-1]), (0, 0))


def _check_tokens(layer: DenseLayer) -> None:
    if len({each.tokens.granularity for each in layer.first}) != 1:
        raise ValueError("weights that read the same tokens need the same recipe")
    if layer.needs_bf16 and (layer.norm is None or layer.dtype != torch.bfloat16):
        check_elements("x", layer.x, (torch.bfloat16,))
    check_elements("x", layer.x, WIDE_DTYPES if layer.x_scale is None else FP8_DTYPES)
    if layer.x_scale is not None:
        if layer.norm is not None:
            raise ValueError("a norm takes effect only without x_scale")
        rows = layer.x if layer.x.dim() == 2 else _as_matrix(layer.x)
        if operand_of(("x", "x_scale"), rows, layer.x_scale).format.block_rows > 1:
            raise ValueError("x_scale has blocks of 128 rows; use one row for each token")
