"""The ops of the dense layers: one product, several of the same tokens, and the two MLPs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._core.runtime import copies, gpu
from ..._core.runtime.declaration import Input, Option
from ..._core.runtime.gradients import wants_gradient
from ..._core.runtime.program import Program
from ..._core.runtime.registry import RegisteredOp
from ..._formats.elements import ANY_SCALE_DTYPES, FP8_DTYPES, PACKED_DTYPES, WIDE_DTYPES
from ..norm.check import NORM_OPTIONS, NORM_WEIGHT, OTHER_NORM_INPUTS
from ..pairs import paired_inputs
from .apart import step_by_step
from .check import DenseLayer, check_dense
from .lowering import lower_dense


class DenseOp(RegisteredOp[DenseLayer]):
    """It takes a norm and a residual, or tokens that are quantised already, as `x` with `x_scale`.
    `first_names` are those of the weights that read the tokens."""

    def __init__(self, name: str, first_names: tuple[str, ...], *parameters: Any) -> None:
        self.first_names = first_names
        # Exported programs have some inputs by their places, so new ones come last.
        around = [each for each in _AROUND if each not in parameters]
        x = Input("x", (*WIDE_DTYPES, *FP8_DTYPES), by_token=True)
        super().__init__(name, x, *parameters, *around)

    def check(self, arguments: dict[str, Any]) -> DenseLayer:
        return check_dense(self.first_names, arguments)

    def lower(self, checked: DenseLayer, arguments: dict[str, Any], program: Program) -> None:
        lower_dense(program, checked)

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Tensor:
        layer = self.check(arguments)
        if layer.gate is None or layer.residual is None or gpu.device_of(layer.x) is None:
            return step_by_step(layer)
        # No kernel takes this gate, but they take all that comes before it.
        result = self.by_name(arguments | {"residual": None, "residual_gate": None})
        return torch.addcmul(layer.residual, result, layer.gate, out=result)

    def differentiate(self, arguments: dict[str, Any], *_: object) -> Tensor:
        return step_by_step(self.check(arguments))

    def dispatch(self, arguments: dict[str, Any]) -> Any:
        layer, tensors = self.check(arguments), [arguments[each.name] for each in self.inputs]
        if wants_gradient(*tensors) or any(hasattr(tensor, "placements") for tensor in tensors):
            return step_by_step(layer)
        return super().dispatch(arguments)


def _matrix(name: str, after: str | None = None, optional: bool = False) -> Iterator[Input]:
    yield Input(name, PACKED_DTYPES, copies.K_LAST, optional, after=after)
    scales = after and f"{after}_scale"
    yield Input(f"{name}_scale", ANY_SCALE_DTYPES, copies.SCALES, optional, after=scales)


def _extras(name: str, after: str | None = None) -> Iterator[Input]:
    yield Input(f"{name}_bias", WIDE_DTYPES, optional=True, after=after and f"{after}_bias")
    yield Input(f"{name}_global_scale", WIDE_DTYPES, copies.CONTIGUOUS_FP32, optional=True)


_RESIDUAL = Input("residual", WIDE_DTYPES, optional=True, by_token=True)
_X_SCALE = Input("x_scale", (torch.float32,), optional=True, by_token=True)
_ROUNDING = (
    Option("amax_cap", "float?", keyword_only=True),
    Option("scale_rounding", "str?", keyword_only=True),
    Option("use_fast_accum", "bool", False, keyword_only=True),
)
_ACTIVATIONS = Option("activations", "str?", keyword_only=True)
_AROUND: tuple[Any, ...] = (
    *(_X_SCALE, NORM_WEIGHT, *OTHER_NORM_INPUTS, _RESIDUAL),
    Input("residual_gate", WIDE_DTYPES, optional=True),
    *(*NORM_OPTIONS, *_ROUNDING, Option("out_dtype", "ScalarType?", keyword_only=True)),
    _ACTIVATIONS,
)
_ONE_PRODUCT = (
    Input("weight", (*PACKED_DTYPES, torch.uint8), copies.K_LAST),
    Input("weight_scale", ANY_SCALE_DTYPES, copies.SCALES),
    Input("bias", WIDE_DTYPES, optional=True),
    Input("input_scale", WIDE_DTYPES, copies.CONTIGUOUS_FP32, optional=True),
    Input("global_scale", WIDE_DTYPES, copies.CONTIGUOUS_FP32, optional=True),
    *_ROUNDING,
    _ACTIVATIONS,
    Option("weight_dtype", "str?", keyword_only=True),
)

LINEAR = DenseOp("linear", ("weight",), *_ONE_PRODUCT)
BARE_LINEAR = LINEAR.taking("x", *(each.name for each in _ONE_PRODUCT))
# The results lie side by side.
QKV_LINEAR = DenseOp(
    "qkv_linear",
    ("q", "k", "v"),
    *(*_matrix("q"), *_matrix("k", "q"), *_matrix("v", "k", optional=True)),
    *(*_extras("q"), *_extras("k", "q"), *_extras("v", "k")),
)
MLP = DenseOp(
    "mlp",
    ("up",),
    *(*_matrix("up"), *_matrix("down"), *paired_inputs(copies.CONTIGUOUS_FP32, "up")),
    # Tokens that the second product reads before the activation's results, in the same rows.
    Input("beside", WIDE_DTYPES, optional=True, by_token=True),
    Option("activation", "str", "gelu", keyword_only=True),
)
# With `up`, which is how models hold their weights, `gate_up` is the gate alone.
GATED_MLP = DenseOp(
    "gated_mlp",
    ("gate_up", "up"),
    *(*_matrix("gate_up"), *_matrix("down"), *paired_inputs(copies.CONTIGUOUS_FP32)),
    *(NORM_WEIGHT, _RESIDUAL, *_matrix("up", "gate_up", optional=True), *_extras("up", "gate_up")),
    Option("activation", "str", "silu", keyword_only=True),
)
DENSE_OPS = (LINEAR, QKV_LINEAR, MLP, GATED_MLP)
