"""The gated product alone, for the benchmark, the tuner and the check on first use."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..._core import dispatch
from ..._core.kernels import abi
from ..._core.runtime import copies, steps
from ..._core.runtime.declaration import Input, Option
from ..._core.runtime.op import Op
from ..._core.runtime.program import Program
from ..._formats.activations import gated
from ..._formats.elements import FP8_DTYPES
from ..._formats.recipe import TokenRule
from ..._formats.request import Request
from ..._support.layout import Result
from . import reference
from .check import Product, Projection, check_product
from .check_groups import check_grouped
from .lowering import describe_gated

_REQUEST = Request("1x128")


class _Gated(NamedTuple):
    product: Product

    @property
    def results(self) -> tuple[Result, Result]:
        rows, both = self.product.out_shape
        return _REQUEST.results(rows, both // 2)


class _GatedOp(Op[_Gated]):
    """`scaled_mm` or `scaled_grouped_mm`, then SiLU's gate, then `quantize` in 1x128 blocks."""

    def check(self, arguments: dict[str, Any]) -> _Gated:
        rest = {name: value for name, value in arguments.items() if name not in ("offs", "config")}
        if arguments["offs"] is None:
            return _Gated(check_product(**rest))
        return _Gated(check_grouped(**rest, offs=arguments["offs"]))

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Any:
        product = self.check(arguments).product
        both = reference.evaluate(product._replace(out_dtype=torch.float32))
        return _REQUEST.evaluate(gated(both, "silu"))

    def lower(self, checked: _Gated, arguments: dict[str, Any], program: Program) -> None:
        product, (data, scale) = checked.product, program.results
        problem = product.problem(replace(product.variant, epilogue="gated", out_dtype="e4m3"))
        problem = replace(problem, n=data.shape[1])
        projection = Projection(product.b, None, TokenRule(None))
        gemm = describe_gated(product.a, projection, product.groups)
        gemm.gate.activation = abi.ACTIVATIONS["silu"]
        gemm.out = steps.describe_output(data)
        gemm.scaling = steps.describe_scaling(scale, None, _REQUEST.largest_amax)
        config = dispatch.choose(problem, program.target, arguments["config"]).config
        steps.append_product(program, gemm, problem, config)


GATED = _GatedOp(
    "gated",
    Input("input", FP8_DTYPES, copies.K_LAST),
    Input("mat2", FP8_DTYPES, copies.K_BEFORE_LAST),
    Input("scale_a", (torch.float32,)),
    Input("scale_b", (torch.float32,)),
    Input("offs", (torch.int32,), copies.CONTIGUOUS, optional=True),
    Option("use_fast_accum", "bool", False),
    Option("config", "str?"),
)
