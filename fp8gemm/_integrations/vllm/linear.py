"""vLLM's FP8 linear kernels with our product. Its fusions of a norm and a quantiser stay.

Both derive from its CUTLASS kernels, whose layouts they share and which it asks for by class.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.scaled_mm import cutlass
from vllm.model_executor.layers.linear import RowParallelLinear
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from ..._formats.elements import WIDE_DTYPES
from ..._formats.granularities import BLOCK
from ..._ops.matmul.calls import scaled_mm
from ..._ops.quantize.calls import quantize
from ..._support.checks import check_dtype
from . import admission


class Fp8GemmLinear(cutlass.CutlassFP8ScaledMMLinearKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, c: Any) -> tuple[bool, str | None]:
        # A fused layer's single scales may become rowwise ones as it loads.
        kinds = ("tensorwise", "rowwise")
        return admission.admit(
            "tensorwise and rowwise linear layers",
            lambda: _rehearse(c.weight_shape, _checked(c), kinds, kinds),
        )

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """Unlike CUTLASS, we need no padded weights."""
        tokens, cap = self.config.activation_quant_key.scale, getattr(layer, "input_scale_ub", None)
        if not tokens.static and tuple(tokens.group_shape) == (1, -1) and cap is None:
            _take_over_quantizer(self, layer, "rowwise")

    def apply_scaled_mm(
        self,
        *,
        A: Tensor,
        B: Tensor,
        out_dtype: torch.dtype,
        As: Tensor,
        Bs: Tensor,
        bias: Tensor | None,
        output_shape: list[int],
    ) -> Tensor:
        # vLLM's own kernels use fast accumulation too.
        result = scaled_mm(A, B, As, Bs.reshape(1, -1), bias, None, out_dtype, True)
        return result.view(*output_shape)


class Fp8GemmBlockLinear(cutlass.CutlassFp8BlockScaledMMKernel):
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        def rehearse() -> None:
            tokens, weights = config.activation_quant_key.scale, config.weight_quant_key.scale
            blocks = tuple(tokens.group_shape), tuple(weights.group_shape)
            if tokens.static or blocks != ((1, BLOCK), (BLOCK, BLOCK)):
                raise ValueError(f"their blocks are {blocks}, or their tokens' scales are static")
            _rehearse(config.weight_shape, _checked(config), ("1x128",), ("128x128",))

        return admission.admit("blockwise linear layers", rehearse)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        super().process_weights_after_loading(layer)
        _take_over_quantizer(self, layer, "1x128")
        for name in ("weight_scale", "weight_scale_inv"):
            scale = getattr(layer, name, None)
            if scale is not None and scale.dtype != torch.float32:
                replace_parameter(layer, name, scale.data.float())

    def apply_block_scaled_mm(self, A: Tensor, B: Tensor, As: Tensor, Bs: Tensor) -> Tensor:
        return scaled_mm(A, B.t(), As, Bs.t(), out_dtype=self.config.out_dtype)


def register() -> None:
    admission.check_overrides(Fp8GemmLinear, "apply_scaled_mm")
    admission.check_overrides(Fp8GemmBlockLinear, "apply_block_scaled_mm")
    # The public way to register a kernel puts it last, where it would never be chosen.
    lists = kernels._POSSIBLE_FP8_KERNELS, kernels._POSSIBLE_FP8_BLOCK_KERNELS
    for by_platform, ours in zip(lists, (Fp8GemmLinear, Fp8GemmBlockLinear), strict=True):
        by_platform.setdefault(current_platform._enum, []).insert(0, ours)


def _take_over_quantizer(kernel: Any, layer: torch.nn.Module, granularity: str) -> None:
    """Attention or a gate feeds a row-parallel layer, not a norm. Our quantiser overlaps the
    product after it, or Inductor fuses it with the gate."""
    if isinstance(layer, RowParallelLinear):
        kernel.quant_fp8 = lambda x, *_, **__: quantize(x, granularity)


def _checked(config: Any) -> torch.dtype:
    """The results' type."""
    for name in ("activation_quant_key", "weight_quant_key"):
        check_dtype(name, getattr(config, name).dtype, (torch.float8_e4m3fn,))
    check_dtype("out_dtype", config.out_dtype, WIDE_DTYPES)
    dtype: torch.dtype = config.out_dtype
    return dtype


def _rehearse(
    shape: Any, dtype: torch.dtype, tokens: tuple[str, ...], weights: tuple[str, ...]
) -> None:
    for count, of_tokens, of_weights in itertools.product((1, 256), tokens, weights):
        a, scale_a = quantize(torch.empty(count, shape[1], dtype=dtype, device="meta"), of_tokens)
        b, scale_b = admission.outline(of_weights, *shape)
        scaled_mm(a, b.t(), scale_a, scale_b.t(), None, None, dtype, of_tokens != "1x128")
