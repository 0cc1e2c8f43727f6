"""The first half of an MLP: a product and an activation. Beside FP8 weights, their results are
quantised in 1x128 blocks."""

from __future__ import annotations

from dataclasses import asdict, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._core import dispatch
from ..._core.epilogue import EPILOGUES
from ..._core.kernels import abi
from ..._core.kernels.instance import ExpertKernels
from ..._core.problem import Variant
from ..._core.runtime import copies, steps
from ..._core.runtime.declaration import Input, Option
from ..._core.runtime.op import Op
from ..._core.runtime.program import Program
from ..._formats.activations import activated
from ..._formats.elements import ANY_SCALE_DTYPES, FP8_DTYPES, PACKED_DTYPES
from ..._formats.recipe import TokenRule
from ..._formats.request import Request
from ..._support.layout import Layout, Result
from . import reference
from .check import Product, Projection, check_product
from .check_groups import check_grouped
from .lowering import describe_inner, describe_product, fused_variant, lower_gemm

_REQUEST = Request("1x128")
APART = "apart"  # In place of a configuration: the tables' plain product, and a kernel after it.
TYPICAL_ACTIVATIONS = {"gated": "silu", "activated": "gelu"}


def append_activation(
    program: Program,
    wide: Layout,
    activation: str,
    out: Layout,
    scaling: abi.Struct,
    rounds_up: bool = False,
) -> None:
    """The kernel for what no epilogue has done. It is a gate if it halves the width."""
    rows = abi.Rows(out.word, out.strides[0], scaling, rounds_up)
    is_gated = wide.shape[1] != out.shape[1]
    job = abi.Activate(steps.describe_tokens(wide), 0, abi.activation(activation), rows, is_gated)
    steps.append_simple(program, ExpertKernels(program.target.arch), "activate", job, _set_rows)


def _set_rows(activate: Any, rows: int) -> None:
    activate.both.rows = rows


class _Inner(NamedTuple):
    product: Product
    epilogue: str

    @property
    def results(self) -> tuple[Result, ...]:
        rows, channels = self.product.out_shape
        shape = rows, channels // EPILOGUES[self.epilogue].weight_sets
        return (
            (Result.aligned(shape, torch.bfloat16),) if self.is_wide else _REQUEST.results(*shape)
        )

    @property
    def is_wide(self) -> bool:
        return self.product.b.format.is_microscaled


class _InnerOp(Op[_Inner]):
    """That half alone, for the benchmark, the tuner and the check on first use."""

    def check(self, arguments: dict[str, Any]) -> _Inner:
        rest = {k: v for k, v in arguments.items() if k not in ("offs", "config", "epilogue")}
        check = check_product if (offs := arguments["offs"]) is None else check_grouped
        rest |= {"out_dtype": torch.bfloat16} | ({} if offs is None else {"offs": offs})
        checked = _Inner(check(**rest, rounds_tokens=rest["use_fast_accum"]), arguments["epilogue"])
        variant, form = checked.product.variant, checked.product.b.format
        if checked.is_wide and not fused_variant(variant, form, checked.results[0].shape[1]):
            raise ValueError("with microscales, a gate takes groups, and N in multiples of 64")
        return checked

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Any:
        product, epilogue = checked = self.check(arguments)
        wide = reference.evaluate(product._replace(out_dtype=torch.float32))
        values = typically_activated(wide, epilogue)
        return values.bfloat16() if checked.is_wide else _REQUEST.evaluate(values)

    def lower(self, checked: _Inner, arguments: dict[str, Any], program: Program) -> None:
        (product, epilogue), data, scaling = checked, program.results[0], abi.Scaling()
        activation, target = TYPICAL_ACTIVATIONS[epilogue], program.target
        if not checked.is_wide:
            scaling = steps.describe_scaling(program.results[1], None, _REQUEST.largest_amax)
        if arguments["config"] == APART:
            wide = program.scratch(Result.aligned(product.out_shape, torch.bfloat16))
            gemm, problem = describe_product(program, product, wide), product.problem()
            lower_gemm(program, gemm, problem, dispatch.choose(problem, target).config)
            append_activation(program, wide, activation, data, scaling)
            return
        variant = Variant.of(**asdict(product.variant) | {"epilogue": epilogue})
        problem = replace(product.problem(variant), n=data.shape[1])
        projection = Projection(product.b, None, TokenRule(None))
        gemm = describe_inner(product.a, projection, product.groups, epilogue == "gated")
        gemm.gate.activation = abi.activation(activation)
        gemm.out, gemm.scaling = steps.describe_output(data), scaling
        config = dispatch.choose(problem, target, arguments["config"]).config
        steps.append_product(program, gemm, problem, config)


def typically_activated(wide: Tensor, epilogue: str) -> Tensor:
    return activated(wide, TYPICAL_ACTIVATIONS[epilogue], epilogue == "gated")


INNER = _InnerOp(
    "inner",
    Input("input", (*FP8_DTYPES, torch.bfloat16), copies.K_LAST),
    Input("mat2", PACKED_DTYPES, copies.K_BEFORE_LAST),
    Input("scale_a", (torch.float32, torch.bfloat16)),
    Input("scale_b", ANY_SCALE_DTYPES),
    Input("offs", (torch.int32,), copies.CONTIGUOUS, optional=True),
    Option("use_fast_accum", "bool", False),
    Option("epilogue", "str"),
    Option("config", "str?"),
)
