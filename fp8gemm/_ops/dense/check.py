"""Checks the call of a dense layer: some products of the same tokens, and perhaps a gate and a
further product after them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from ..._core.problem import MICRO_BLOCKS
from ..._formats.elements import FP8_DTYPES, WIDE_DTYPES, depth, is_fp6
from ..._formats.quantized import Format, operand_of, quantized_operand
from ..._support import settings
from ..._support.checks import check_dtype, check_elements, check_rank
from ..._support.layout import Array, Result
from ..._support.words import parse_word
from ..experts.check import ACTIVATIONS
from ..matmul.check import check_bias
from ..quantize.check import check_activations, check_cap, check_rounding

FEW_TOKENS = 32
_MX_TOKENS = ("mxfp8", "mxfp4")


class Weights(NamedTuple):
    """What belongs to one (N, K) matrix, in the shapes that the caller gave."""

    data: Array
    scale: Array
    bias: Array | None
    global_scale: Array | None
    input_scale: Array | None
    format: Format
    activations: str | None = None  # What holds of `linear`'s, for this number of tokens.

    @property
    def token_granularity(self) -> str | None:
        """None if its tokens reach the product wide."""
        if self.activations in MICRO_BLOCKS:
            return self.activations
        return activation_granularity(self.format, self.input_scale is not None)


class Norm(NamedTuple):
    weight: Array
    epsilon: float


class DenseLayer(NamedTuple):
    """A checked call."""

    x: Array
    x_scale: Array | None  # If `x` is FP8 already.
    norm: Norm | None
    first: tuple[Weights, ...]  # Their results lie side by side.
    activation: str
    down: Weights | None  # With it, those results are the gate's and the up projection's.
    residual: Array | None
    amax_cap: float | None
    scale_rounding: str | None
    use_fast_accum: bool
    dtype: torch.dtype

    @property
    def channels(self) -> int:
        """Of the first products together."""
        total: int = sum(weights.data.shape[0] for weights in self.first)
        return total

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.x.shape[:-1], self.channels if self.down is None else self.down.data.shape[0])

    @property
    def results(self) -> tuple[Result]:
        return (Result.contiguous(self.out_shape, self.dtype),)


def activation_granularity(weights: Format, static: bool = False) -> str | None:
    if weights.is_microscaled:
        return None
    return "tensorwise" if static else "1x128" if weights.has_blocks else "rowwise"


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
        if is_fp6(arguments[name]) and get(f"{name}_dtype") is None:
            raise TypeError(f"{name} has dtype torch.uint8; name its FP6 format, or view it as FP4")
        check_depths(x, arguments[name], name)
    first = tuple(_weights(name, arguments) for name in names)
    layer = DenseLayer(
        x,
        get("x_scale"),
        _norm(x, get("norm_weight"), get("norm_eps")),
        first,
        parse_word("activation", get("activation", "silu"), ACTIVATIONS),
        None if get("down") is None else _down(first, arguments),
        get("residual"),
        arguments["amax_cap"],
        arguments["scale_rounding"],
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


def _weights(name: str, arguments: dict[str, Any]) -> Weights:
    prefix = "" if name == "weight" else f"{name}_"
    data, scale = arguments[name], arguments[f"{name}_scale"]
    if scale is None:
        raise ValueError(f"{name} needs {name}_scale")
    bias, global_scale = arguments[f"{prefix}bias"], arguments[f"{prefix}global_scale"]
    input_scale = arguments.get(f"{prefix}input_scale")
    form = quantized_operand(
        (name, f"{name}_scale"), data, scale, global_scale, arguments.get(f"{name}_dtype")
    ).format
    check_bias(f"{prefix}bias", bias, data.shape[0], 1)
    activations = check_activations(arguments.get("activations"), form)
    is_static = input_scale is not None and activations != "nvfp4"
    if form.is_microscaled and (is_static or arguments["amax_cap"] is not None):
        raise ValueError("input_scale and amax_cap take effect only without microscales")
    if input_scale is not None and (input_scale.numel() != 1 or arguments["amax_cap"] is not None):
        raise ValueError(f"{prefix}input_scale takes one element, and leaves amax_cap no effect")
    is_given = input_scale is not None or form.is_microscaled
    check_rounding(arguments["scale_rounding"], is_given and activations not in _MX_TOKENS)
    if activations in MICRO_BLOCKS and _are_few(arguments["x"]):
        activations = input_scale = None
    return Weights(data, scale, bias, global_scale, input_scale, form, activations)


def _are_few(x: Array) -> bool:
    """Then quantising them would cost a launch, and gain nothing."""
    return not settings.current.batch_invariant and math.prod(x.shape[:-1]) <= FEW_TOKENS


def _down(first: tuple[Weights, ...], arguments: dict[str, Any]) -> Weights:
    down, rows = arguments["down"], [weights.data.shape[0] for weights in first]
    if down.dim() != 2 or rows not in ([2 * depth(down)], [depth(down)] * 2):
        raise ValueError(
            f"gate_up has {' + '.join(map(str, rows))} rows and down is {tuple(down.shape)}; "
            "use (2 I, H) and (N, I)"
        )
    return _weights("down", arguments)


def _norm(x: Array, weight: Array | None, epsilon: Any) -> Norm | None:
    if weight is None:
        return None
    if tuple(weight.shape) != (x.shape[-1],):
        raise ValueError(f"norm_weight has shape {tuple(weight.shape)}; use ({x.shape[-1]},)")
    if not isinstance(epsilon, int | float | torch.SymFloat) or not 0 <= epsilon < math.inf:
        raise ValueError(f"norm_eps is {epsilon!r}; use a number from 0 on")
    return Norm(weight, float(epsilon))


def _check_tokens(layer: DenseLayer) -> None:
    check_cap(layer.amax_cap)
    granularity = layer.first[0].token_granularity
    if any(weights.token_granularity != granularity for weights in layer.first):
        raise ValueError("weights that read the same tokens need the same recipe")
    if any(weights and weights.format.is_microscaled for weights in (layer.first[0], layer.down)):
        check_elements("x", layer.x, (torch.bfloat16,))
    check_elements("x", layer.x, WIDE_DTYPES if layer.x_scale is None else FP8_DTYPES)
    if layer.x_scale is not None:
        if layer.norm is not None:
            raise ValueError("norm_weight takes effect only without x_scale")
        check_rank("x", layer.x, (2,), "a matrix, since it has a scale")
        if operand_of(("x", "x_scale"), layer.x, layer.x_scale).format.block_rows > 1:
            raise ValueError("x_scale has blocks of 128 rows; use one row for each token")
