"""The mixture-of-experts layer."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._core.runtime import copies
from ..._core.runtime.declaration import Input, Option, Parameter
from ..._core.runtime.gradients import wants_gradient
from ..._core.runtime.program import Program, Replace
from ..._core.runtime.registry import RegisteredOp
from ..._formats.activations import activated
from ..._formats.elements import ANY_SCALE_DTYPES, PACKED_DTYPES, WIDE_DTYPES
from ..._support.layout import is_aligned, is_row_major
from ..pairs import Pair, by_name, paired_inputs
from ..tokens import autocast
from . import reference
from .apart import run_frozen
from .check import ExpertLayer, check_experts
from .lowering import lower_batched, lower_routed

_SCALE_KINDS = ("scale", "global_scale")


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
    x_scale: Tensor | None = None,
    out: Tensor | None = None,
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
        use_fast_accum: Permits faster, less precise sums, and one scale for each token. The first
            product of rowwise weights uses them where experts are wide and have many rows.
        biases: (E, 2 I) and (E, H).
        global_scales: For microscaled weights: one each, (E,), or one for every row.
        input_scales: One element each: fixed scales for the two products' inputs.
        amax_cap: Magnitudes in those inputs above this do not count for their scales.
        scale_rounding: "rceil" rounds the scales of those inputs up to powers of two.
        activations: "fp8" lets MXFP4 weights take those inputs in FP8, wherever that is faster.
            "wide" leaves them in bf16, whatever the weights are.
        gated: Without a gate, `gate_up` is (E, I, H), and `activation` is one of `mlp`'s.
        weigh_inputs: `expert_weights` multiply x[t] in place of the results, as in Llama 4.
        x_scale: Then `x` is a matrix of e4m3, with FP32 scales for 1x128 blocks, for rows or for
            all. The result is bf16, or of `out`'s type, and has no gradient.
        out: Receives the result.
    """
    extras = by_name(biases, global_scales, input_scales)
    tensors = MOE.Inputs(
        autocast(x),
        gate_up,
        gate_up_scale,
        down,
        down_scale,
        expert_ids,
        expert_weights,
        x_scale=x_scale,
        out=out,
        **extras,
    )
    result: Tensor = MOE(
        tensors,
        (activation, use_fast_accum, amax_cap, scale_rounding, activations, gated, weigh_inputs),
    )
    return result


def masked_moe(
    x: Tensor,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    counts: Tensor,
    *,
    activation: str = "silu",
    biases: Pair | None = None,
    global_scales: Pair | None = None,
    input_scales: Pair | None = None,
    amax_cap: float | None = None,
    scale_rounding: str | None = None,
    activations: str | None = None,
    gated: bool = True,
    x_scale: Tensor | None = None,
    out: Tensor | None = None,
    expected_m: int | None = None,
) -> Tensor:
    """Runs expert e on the first `counts[e]` rows of `x[e]`, as all-to-all libraries deliver them.

    `x` is (E, M, H), and `counts` is int32 on the device. The other rows of the (E, M, H) result
    are not written. `expected_m`, the typical count, guides the choice of kernels. The other
    arguments are `moe`'s. It has no gradient.
    """
    extras = by_name(biases, global_scales, input_scales)
    tensors = MASKED_MOE.Inputs(
        autocast(x),
        gate_up,
        gate_up_scale,
        down,
        down_scale,
        counts,
        x_scale=x_scale,
        out=out,
        **extras,
    )
    options = activation, amax_cap, scale_rounding, activations, gated, expected_m
    result: Tensor = MASKED_MOE(tensors, options)
    return result


class _ExpertsOp(RegisteredOp[ExpertLayer]):
    def check(self, arguments: dict[str, Any]) -> ExpertLayer:
        return check_experts(arguments)

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Tensor:
        layer, out = self.check(arguments), arguments["out"]
        if layer.x.is_meta or layer.x.numel() == 0:
            return layer.results[0].like(layer.x) if out is None else out
        run = _in_separate_calls if layer.x.is_cuda else reference.evaluate
        result = run(reference.as_routed(layer)).to(layer.out_dtype)
        if out is not None and layer.counts is not None:
            result = result.where(reference.counted_rows(layer), out)
        return result if out is None else out.copy_(result)

    def lower(self, checked: ExpertLayer, arguments: dict[str, Any], program: Program) -> None:
        if checked.x.numel() == 0:
            return
        is_routed = checked.counts is None
        x, out = (t.as_rows() if is_routed else t for t in (checked.x, program.results[0]))
        if checked.x_scale is not None and not is_aligned(x):
            raise Replace({"x": copies.aligned_copy})
        if x is None or not is_row_major(x):
            raise Replace({"x": copies.materialised})
        scales = (f"{name}_{kind}" for name in ("gate_up", "down") for kind in _SCALE_KINDS)
        if narrow := [n for n in scales if getattr(arguments[n], "itemsize", None) == 2]:
            raise Replace(dict.fromkeys(narrow, Tensor.float))
        if out is None or not is_row_major(out):
            program.stage_result()
            out = program.results[0].as_rows() if is_routed else program.results[0]
        assert out is not None
        if is_routed:
            lower_routed(program, checked, x, out)
        else:
            lower_batched(program, checked, out)


class _MoeOp(_ExpertsOp):
    def dispatch(self, arguments: dict[str, Any]) -> Any:
        if _has_gradients(arguments) and wants_gradient(*arguments.values()):
            return _in_separate_calls(self.check(arguments))
        return super().dispatch(arguments)

    def differentiate(self, arguments: dict[str, Any], call: Callable[[], Any]) -> Any:
        if _has_gradients(arguments):
            return _in_separate_calls(self.check(arguments))
        return super().differentiate(arguments, call)


def _has_gradients(arguments: dict[str, Any]) -> bool:
    return arguments["x_scale"] is None and arguments["out"] is None


def _in_separate_calls(layer: ExpertLayer) -> Tensor:
    return run_frozen(layer, lambda both: activated(both.float(), layer.activation, layer.is_gated))


def _inputs(*routing: Input) -> tuple[Parameter, ...]:
    return (
        Input("x", (*WIDE_DTYPES, torch.float8_e4m3fn), by_token=True),
        Input("gate_up", PACKED_DTYPES, copies.K_LAST),
        Input("gate_up_scale", ANY_SCALE_DTYPES, copies.SCALES),
        Input("down", PACKED_DTYPES, copies.K_LAST),
        Input("down_scale", ANY_SCALE_DTYPES, copies.SCALES),
        *routing,
        *paired_inputs(),
        Input("x_scale", (torch.float32,), optional=True),
        Input("out", WIDE_DTYPES, written=True, by_token=True),
    )


_ACTIVATION = Option("activation", "str", "silu", keyword_only=True)
_OPTIONS = (
    Option("amax_cap", "float?", keyword_only=True),
    Option("scale_rounding", "str?", keyword_only=True),
    Option("activations", "str?", keyword_only=True),
    Option("gated", "bool", True, keyword_only=True),
)
MOE = _MoeOp(
    "moe",
    *_inputs(
        Input("expert_ids", (torch.int32, torch.int64), copies.CONTIGUOUS, by_token=True),
        Input("expert_weights", WIDE_DTYPES, copies.CONTIGUOUS, by_token=True),
    ),
    *(_ACTIVATION, Option("use_fast_accum", "bool", False, keyword_only=True), *_OPTIONS),
    Option("weigh_inputs", "bool", False, keyword_only=True),
)
MASKED_MOE = _ExpertsOp(
    "masked_moe",
    *_inputs(Input("counts", (torch.int32,), copies.CONTIGUOUS)),
    *(_ACTIVATION, *_OPTIONS, Option("expected_m", "int?", keyword_only=True)),
)
