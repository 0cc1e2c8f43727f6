"""The public matrix multiplies, and their declarations."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._core.config import Config
from ..._core.runtime import copies
from ..._core.runtime.declaration import Input, Option, Parameter, Scalar
from ..._core.runtime.op import Op
from ..._core.runtime.program import Program
from ..._core.runtime.registry import RegisteredOp
from ..._formats.elements import ANY_SCALE_DTYPES, OUTPUT_DTYPES, PACKED_DTYPES, WIDE_DTYPES
from ..._formats.granularities import ROUNDABLE
from ..._formats.quantized import Quantized
from ..._migrations import stored_config
from ..unpack.calls import decoded
from . import reference
from .check import Product, check_batched, check_product
from .check_groups import check_grouped, check_masked
from .lowering import lower_product


class Multiply(Op[Product]):
    """A product with the four usual operands, further `parameters`, and a `config`."""

    def __init__(self, name: str, check: Callable[..., Product], *parameters: Parameter) -> None:
        self._check = check
        operands = list(_OPERANDS)
        if _MAT2_DTYPE in parameters:
            operands[1] = Input("mat2", (*PACKED_DTYPES, torch.uint8), copies.K_BEFORE_LAST)
        super().__init__(name, *operands, *parameters, Option("config", "str?", keyword_only=True))

    def check(self, arguments: dict[str, Any]) -> Product:
        rest = dict(arguments)
        if (config := rest.pop("config")) is not None:
            _parse_config(config, "sm90")  # Whatever the device, a fault in it is an error.
        return self._check(**rest)

    def evaluate(self, arguments: dict[str, Any], scalars: tuple[float, ...]) -> Tensor:
        return reference.evaluate(self.check(arguments), *scalars)

    def lower(self, checked: Product, arguments: dict[str, Any], program: Program) -> None:
        config, arch = arguments["config"], program.target.arch.name
        lower_product(program, checked, None if config is None else _parse_config(config, arch))


class RegisteredMultiply(Multiply, RegisteredOp[Product]):
    def dispatch(self, arguments: dict[str, Any]) -> Any:
        config = arguments["config"]
        text = _config_text(config) if isinstance(config, Config) else config
        return super().dispatch({**arguments, "config": text})


_OPERANDS = (
    Input("input", (*PACKED_DTYPES, torch.bfloat16), copies.K_LAST, by_token=True),
    Input("mat2", PACKED_DTYPES, copies.K_BEFORE_LAST),
    Input("scale_a", ANY_SCALE_DTYPES, copies.SCALES, by_token=True),
    Input("scale_b", ANY_SCALE_DTYPES, copies.SCALES),
)
BIAS = Input("bias", WIDE_DTYPES, optional=True)
SCALE_RESULT = Input("scale_result", (torch.float32,), optional=True)
OUT = Input("out", OUTPUT_DTYPES, written=True)
OFFS = Input("offs", (torch.int32,), copies.CONTIGUOUS, optional=True)
GLOBAL_SCALES = tuple(
    Input(name, WIDE_DTYPES, copies.CONTIGUOUS_FP32, optional=True)
    for name in ("global_a", "global_b")
)
_OUT_DTYPE = Option("out_dtype", "ScalarType?")
_ROUNDS_TOKENS = Option("rounds_tokens", "bool", False, keyword_only=True)
_MAT2_DTYPE = Option("mat2_dtype", "str?", keyword_only=True)
TYPES = (_OUT_DTYPE, Option("use_fast_accum", "bool", False))
_DENSE = (
    *(BIAS, SCALE_RESULT, OUT, *TYPES),
    *(Scalar("alpha", 1.0), Scalar("beta", 0.0, only_with_out=True)),
)

SCALED_MM = RegisteredMultiply("scaled_mm", check_product, *_DENSE)
FP6_MM = RegisteredMultiply("fp6_mm", check_product, *_DENSE, _MAT2_DTYPE)
SCALED_BMM = RegisteredMultiply("scaled_bmm", check_batched, *_DENSE)
MICROSCALED_MM = RegisteredMultiply(
    "microscaled_mm",
    check_product,
    BIAS,
    *GLOBAL_SCALES,
    _OUT_DTYPE,
    *(_ROUNDS_TOKENS, _MAT2_DTYPE),
)
# Dense or grouped, for the benchmark and the tuner.
ANY_MICROSCALED_MM = Multiply(
    "microscaled_mm",
    lambda offs, **rest: (
        check_product(**rest) if offs is None else check_grouped(**rest, offs=offs)
    ),
    *(OFFS, _OUT_DTYPE, _ROUNDS_TOKENS, _MAT2_DTYPE),
)
SCALED_GROUPED_MM = RegisteredMultiply(
    "scaled_grouped_mm",
    check_grouped,
    OFFS,
    *(BIAS, SCALE_RESULT, *TYPES),
)
MASKED_GROUPED_MM = RegisteredMultiply(
    "masked_grouped_mm",
    check_masked,
    Input("counts", (torch.int32,), copies.CONTIGUOUS),
    *(BIAS, OUT, *TYPES, Option("expected_m", "int?", keyword_only=True)),
)


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    config: Mapping[str, Any] | None = None,
    mat2_dtype: str | None = None,
) -> Tensor:
    """Multiplies two scaled FP8 matrices, as `torch._scaled_mm` does.

        product = (input * scale_a) @ (mat2 * scale_b)
        out = cast(scale_result * (alpha * product + bias + beta * out))

    Args:
        input: (M, K), e4m3 or e5m2, in any strides.
        mat2: (K, N), e4m3 or e5m2, in any strides. For (N, K) weights, pass `weight.t()`.
        scale_a: One element, (M, 1), (M, ceil(K/128)) or (ceil(M/128), ceil(K/128)).
        scale_b: One element, (1, N), (ceil(K/128), N) or (ceil(K/128), ceil(N/128)).
            Both may also be swizzled MX or NVFP4 scales, and the operands then packed FP4.
        bias: (N,), in bf16, fp16 or fp32.
        scale_result: One fp32 element. It has no effect unless the output is FP8.
        out_dtype: bf16, fp16, fp32, e4m3 or e5m2. The default is `out`'s, or else `input`'s.
        use_fast_accum: Permits faster, less precise sums. It has no effect with block scales.
        out: Receives the result. It is read only if `beta` is not zero.
        config: Overrides the dispatch tables, with the fields of a rule's `config`.
        mat2_dtype: "e2m3" or "e3m2", if `mat2` holds the bytes of MXFP6.
    """
    named = () if mat2_dtype is None else (mat2_dtype,)
    result: Tensor = (FP6_MM if named else SCALED_MM)(
        (input, mat2, scale_a, scale_b, bias, scale_result, out),
        (out_dtype, use_fast_accum, *named, _option(config)),
        _scalars(alpha, beta, out),
    )
    return result


def scaled_bmm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    config: Mapping[str, Any] | None = None,
) -> Tensor:
    """`scaled_mm` with a leading batch axis, in one launch. The result is (B, M, N).

    An operand, scale or bias without that axis, or with size 1 there, is shared by all batches.
    """
    result: Tensor = SCALED_BMM(
        (input, mat2, scale_a, scale_b, bias, scale_result, out),
        (out_dtype, use_fast_accum, _option(config)),
        _scalars(alpha, beta, out),
    )
    return result


def scaled_grouped_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    config: Mapping[str, Any] | None = None,
) -> Tensor:
    """One product per group in one launch, as `torch._scaled_grouped_mm` does; bf16 by default.

        input       mat2        offs divides   rowwise scales      result
        (M, K)      (G, K, N)   M              (M,), (G, N)        (M, N)
        (G, M, K)   (K, N)      N              (G, M), (N,)        (M, N)
        (M, K)      (K, N)      K              (G * M,), (G * N,)  (G, M, N)
        (G, M, K)   (G, K, N)   nothing        (G, M), (G, N)      (G, M, N)

    `offs` holds where each group ends, as int32 on the device. A scale with as many axes as its
    operand follows `scaled_mm`'s rules, which gives block scales. `bias` is (N,) or (G, N).
    In the first form `mat2` may have microscales, a swizzled row for each group; `input` is then
    bf16, and `scale_a` empty.
    """
    result: Tensor = SCALED_GROUPED_MM(
        (input, mat2, scale_a, scale_b, offs, bias, scale_result),
        (out_dtype, use_fast_accum, _option(config)),
    )
    return result


def masked_grouped_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    counts: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
    expected_m: int | None = None,
    config: Mapping[str, Any] | None = None,
) -> Tensor:
    """Multiplies the first `counts[g]` rows of (G, M, K) `input` by (G, K, N) `mat2`, per group.

    `counts` is int32 on the device. The other rows of the (G, M, N) result are not written.
    `expected_m`, the typical count, guides the choice of kernel. The other arguments are
    `scaled_grouped_mm`'s.
    """
    result: Tensor = MASKED_GROUPED_MM(
        (input, mat2, scale_a, scale_b, counts, bias, out),
        (out_dtype, use_fast_accum, expected_m, _option(config)),
    )
    return result


def microscaled_mm(
    input: Tensor,
    mat2: Tensor,
    scales_a: tuple[Tensor, Tensor | None],
    scales_b: tuple[Tensor, Tensor | None],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    rounds_tokens: bool = False,
    fp6: str | None = None,
) -> Tensor:
    """For `functional` and `linear`. Each operand has swizzled scales and maybe a global one."""
    (scale_a, global_a), (scale_b, global_b) = scales_a, scales_b
    result: Tensor = MICROSCALED_MM(
        (input, mat2, scale_a, scale_b, bias, global_a, global_b),
        (out_dtype, rounds_tokens, fp6, None),
    )
    return result


def multiply(
    tokens: Quantized,
    weights: Quantized,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    *,
    fast: bool = False,
    ends: Tensor | None = None,
    onto: Tensor | None = None,
) -> Tensor:
    """`tokens @ weights.mT`, in any formats. `ends` are those of groups, and `onto` is added to."""
    # Dynamo would take `.mT` in the forward pass, and keep that view until the backward pass ends.
    a, b, is_micro = tokens.data, weights.data.transpose(-2, -1), weights.format.is_microscaled
    if tokens.scale is None and not is_micro:  # Only the layers' own calls have a kernel for this.
        wide_bias = bias if bias is None else bias.flatten().to(a.dtype)
        return torch.nn.functional.linear(a, decoded(weights), wide_bias).to(dtype)
    scale_a = a.new_empty(0) if tokens.scale is None else tokens.scale
    scale_b = weights.scale if is_micro else weights.scale.transpose(-2, -1)
    if ends is not None:
        return scaled_grouped_mm(a, b, scale_a, scale_b, ends, bias, None, dtype, fast)
    if is_micro:
        scales = (scale_a, tokens.global_scale), (scale_b, weights.global_scale)
        rounds_tokens = tokens.format == ROUNDABLE
        return microscaled_mm(a, b, *scales, bias, dtype, rounds_tokens, weights.format.fp6)
    beta = float(onto is not None)
    return scaled_mm(a, b, scale_a, scale_b, bias, None, dtype, fast, out=onto, beta=beta)


def _option(config: Mapping[str, Any] | None) -> Config | str | None:
    """What a family's name means depends on the GPU, so a mapping stays text till that is known."""
    return config if config is None or isinstance(config, Config) else _config_text(config)


def _config_text(config: Mapping[str, Any]) -> str:
    """Op schemas have no mappings, so a configuration travels as a Python literal."""
    if not isinstance(config, Mapping):
        return repr(config)
    return "{" + ", ".join(f"{name!r}: {value!r}" for name, value in config.items()) + "}"


@functools.lru_cache(maxsize=1024)
def _parse_config(config: Config | str, arch: str) -> Config:
    if isinstance(config, Config):
        return config
    try:
        entries = ast.literal_eval(config)
    except (SyntaxError, ValueError):
        raise ValueError(f"config is {config}; use a mapping of numbers and words") from None
    return Config.parse(stored_config(entries, arch), arch)  # It may be from an exported program.


def _scalars(alpha: Any, beta: Any, out: Tensor | None) -> tuple[float, float]:
    if type(alpha) is not float or type(beta) is not float:
        alpha, beta = _number("alpha", alpha), _number("beta", beta)
    if beta != 0 and out is None:
        raise ValueError(f"beta is {beta}, which needs an out to add to")
    return alpha, beta


def _number(name: str, value: Any) -> float:
    if not isinstance(value, int | float | torch.SymFloat | torch.SymInt):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a Python number")
    return float(value)
