"""The mixture-of-experts layer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._core.runtime import copies
from ..._core.runtime.declaration import Input, Option
from ..._core.runtime.gradients import wants_gradient
from ..._core.runtime.op import Op
from ..._core.runtime.program import Program, Replace
from ..._core.runtime.registry import RegisteredOp
from ..._formats.activations import activated
from ..._formats.elements import ANY_SCALE_DTYPES, PACKED_DTYPES, WIDE_DTYPES
from ..._support.layout import is_row_major
from ..pairs import Pair, by_name, paired_inputs
from ..tokens import autocast
from . import reference
from .apart import run_frozen
from .check import ExpertLayer, check_experts
from .lowering import lower_experts


def moe(
    x: Tensor,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    activation: str = "silu",
    use_fast_accum: bool = False,
    biases: Pair | None = None,
    global_scales: Pair | None = None,
    input_scales: Pair | None = None,
    amax_cap: float | None = None,
    scale_rounding: str | None = None,
    activations: str | None = None,
    gated: bool = True,
    weigh_inputs: bool = False,
) -> Tensor:
    """A whole layer of gated experts, from wide tokens to the weighted sum of their results.
    `x`, `expert_weights` and the biases have gradients.

        out[t] = sum over j of expert_weights[t, j] * down[e] @ (activation(gate) * up),
        where e = expert_ids[t, j], and gate and up are the halves of gate_up[e] @ x[t]

    Args:
        x: (..., H) in bf16, fp16 or fp32, which is also the result's type.
        gate_up: (E, 2 I, H), with the gate's rows first. FP8, or microscaled.
        down: (E, H, I). Both scales are as `quantize` returns them, stacked.
        expert_ids: (T, top-k), int32 or int64. An id outside 0 to E - 1 contributes nothing.
        expert_weights: (T, top-k).
        activation: As in `gated_mlp`.
        use_fast_accum: Permits faster, less precise sums, which no kernel uses at present.
        biases: (E, 2 I) and (E, H).
        global_scales: For microscaled weights: one each, (E,), or one for every row.
        input_scales: One element each: fixed scales for the two products' inputs.
        amax_cap: Magnitudes in those inputs above this do not count for their scales.
        scale_rounding: "rceil" rounds the scales of those inputs up to powers of two.
        activations: "fp8" lets MXFP4 weights take those inputs in FP8, wherever that is faster.
            "wide" leaves them in bf16, whatever the weights are.
        gated: Without a gate, `gate_up` is (E, I, H), and `activation` is one of `mlp`'s.
        weigh_inputs: `expert_weights` multiply x[t] in place of the results, as in Llama 4.
    """
    extras = by_name(biases, global_scales, input_scales)
    tensors = MOE.Inputs(
        autocast(x), gate_up, gate_up_scale, down, down_scale, expert_ids, expert_weights, **extras
    )
    result: Tensor = MOE(
        tensors,
        (activation, use_fast_accum, amax_cap, scale_rounding, activations, gated, weigh_inputs),
    )
    return result


class _MoeOp(Op[ExpertLayer]):
    def check(self, arguments: dict[str, Any]) -> ExpertLayer:
        return check_experts(arguments)

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Tensor:
        layer, out = self.check(arguments), arguments.get("out")
        result = _in_separate_calls(layer) if layer.x.is_cuda else reference.evaluate(layer)
        return result if out is None else out.copy_(result)

    def lower(self, checked: ExpertLayer, arguments: dict[str, Any], program: Program) -> None:
        if checked.x.numel() == 0:
            return
        x = checked.x.as_rows()
        if x is None or not is_row_major(x):
            raise Replace({"x": copies.materialised})
        scales = (f"{name}_scale" for name in ("gate_up", "down"))
        if narrow := [name for name in scales if arguments[name].itemsize == 2]:
            raise Replace(dict.fromkeys(narrow, Tensor.float))
        if not program.results[0].is_contiguous():
            raise ValueError("out must be contiguous")
        lower_experts(program, checked, x)


class _RegisteredMoeOp(_MoeOp, RegisteredOp[ExpertLayer]):
    def dispatch(self, arguments: dict[str, Any]) -> Any:
        if wants_gradient(*arguments.values()):
            return self.differentiate(arguments)
        return super().dispatch(arguments)

    def differentiate(self, arguments: dict[str, Any], *_: object) -> Tensor:
        return _in_separate_calls(self.check(arguments))


def _in_separate_calls(layer: ExpertLayer) -> Tensor:
    return run_frozen(layer, lambda both: activated(both.float(), layer.activation, layer.is_gated))


MOE = _RegisteredMoeOp(
    "moe",
    Input("x", WIDE_DTYPES),
    Input("gate_up", PACKED_DTYPES, copies.K_LAST),
    Input("gate_up_scale", ANY_SCALE_DTYPES, copies.SCALES),
    Input("down", PACKED_DTYPES, copies.K_LAST),
    Input("down_scale", ANY_SCALE_DTYPES, copies.SCALES),
    Input("expert_ids", (torch.int32, torch.int64), copies.CONTIGUOUS),
    Input("expert_weights", WIDE_DTYPES, copies.CONTIGUOUS),
    *paired_inputs(),
    Option("activation", "str", "silu", keyword_only=True),
    Option("use_fast_accum", "bool", False, keyword_only=True),
    Option("amax_cap", "float?", keyword_only=True),
    Option("scale_rounding", "str?", keyword_only=True),
    Option("activations", "str?", keyword_only=True),
    Option("gated", "bool", True, keyword_only=True),
    Option("weigh_inputs", "bool", False, keyword_only=True),
)
# For engines that bring a buffer for the result.
MOE_INTO = _MoeOp("moe", *MOE.parameters, Input("out", WIDE_DTYPES, written=True))
