"""Checks the call of a dense layer: some products of the same tokens, and perhaps a gate and a
further product after them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from ..._formats.activations import ACTIVATIONS
from ..._formats.elements import FP8_DTYPES, WIDE_DTYPES, depth, holds_fp6
from ..._formats.granularities import MICRO_BLOCKS
from ..._formats.inference import operand_of
from ..._formats.recipe import FEW_TOKENS, TokenRule
from ..._support import settings
from ..._support.checks import check_dtype, check_elements, check_rank
from ..._support.layout import Array, Result
from ..._support.words import parse_word
from ..matmul.check import Projection


class Norm(NamedTuple):
    weight: Array
    epsilon: float


class DenseLayer(NamedTuple):
    """A checked call."""

    x: Array
    x_scale: Array | None  # If `x` is FP8 already.
    norm: Norm | None
    first: tuple[Projection, ...]  # Their results lie side by side.
    activation: str
    down: Projection | None  # With it, those results are the gate's and the up projection's.
    residual: Array | None
    use_fast_accum: bool
    dtype: torch.dtype

    @property
    def channels(self) -> int:
        """Of the first products together."""
        total: int = sum(each.weights.data.shape[0] for each in self.first)
        return total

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
    """An op has only some of the arguments. The weights that follow a gate are named down."""
    x, get = arguments["x"], arguments.get
    names = [name for name in first_names if arguments[name] is not None]
    for name in names:
        if holds_fp6(arguments[name]) and get(f"{name}_dtype") is None:
            raise TypeError(f"{name} has dtype torch.uint8; name its FP6 format, or view it as FP4")
        check_depths(x, arguments[name], name)
    first = tuple(_projection(name, arguments) for name in names)
    layer = DenseLayer(
        x,
        get("x_scale"),
        _norm(x, get("norm_weight"), get("norm_eps")),
        first,
        parse_word("activation", get("activation", "silu"), ACTIVATIONS),
        None if get("down") is None else _down(first, arguments),
        get("residual"),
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


def _down(first: tuple[Projection, ...], arguments: dict[str, Any]) -> Projection:
    down, rows = arguments["down"], [each.weights.data.shape[0] for each in first]
    if down.dim() != 2 or rows not in ([2 * depth(down)], [depth(down)] * 2):
        raise ValueError(
            f"gate_up has {' + '.join(map(str, rows))} rows and down is {tuple(down.shape)}; "
            "use (2 I, H) and (N, I)"
        )
    return _projection("down", arguments)


def _norm(x: Array, weight: Array | None, epsilon: Any) -> Norm | None:
    if weight is None:
        return None
    if tuple(weight.shape) != (x.shape[-1],):
        raise ValueError(f"norm_weight has shape {tuple(weight.shape)}; use ({x.shape[-1]},)")
    if not isinstance(epsilon, int | float | torch.SymFloat) or not 0 <= epsilon < math.inf:
        raise ValueError(f"norm_eps is {epsilon!r}; use a number from 0 on")
    return Norm(weight, float(epsilon))


def _check_tokens(layer: DenseLayer) -> None:
    if len({each.tokens.granularity for each in layer.first}) != 1:
        raise ValueError("weights that read the same tokens need the same recipe")
    if any(each and each.weights.format.is_microscaled for each in (layer.first[0], layer.down)):
        check_elements("x", layer.x, (torch.bfloat16,))
    check_elements("x", layer.x, WIDE_DTYPES if layer.x_scale is None else FP8_DTYPES)
    if layer.x_scale is not None:
        if layer.norm is not None:
            raise ValueError("norm_weight takes effect only without x_scale")
        check_rank("x", layer.x, (2,), "a matrix, since it has a scale")
        if operand_of(("x", "x_scale"), layer.x, layer.x_scale).format.block_rows > 1:
            raise ValueError("x_scale has blocks of 128 rows; use one row for each token")
