"""vLLM's FP8 linear layers as our `linear`, which takes wide tokens and so can be fused.

Both kernels derive from its CUTLASS ones, whose layouts they share and which it asks for by class.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import current_platform

from ..._formats.elements import WIDE_DTYPES
from ..._formats.granularities import BLOCK
from ..._ops.dense.calls import linear
from ..._support.checks import check_dtype
from .common import admission, check_overrides, rehearse_fused

# By their names in 0.26, and since 0.36.
_Cutlass: Any = (
    vars(kernels).get("CutlassFP8ScaledMMLinearKernel") or kernels.CutlassFp8LinearKernel
)
_CutlassBlock: Any = (
    vars(kernels).get("CutlassFp8BlockScaledMMKernel") or kernels.CutlassFp8BlockLinearKernel
)


class _Ours:
    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    def input_quant_key(self) -> None:
        """Nothing before the layer should quantise its tokens."""


class Fp8GemmLinear(_Ours, _Cutlass):
    _amax_cap: float | None = None

    @classmethod
    def can_implement(cls, c: Any) -> tuple[bool, str | None]:
        # A fused layer's single scales may become rowwise ones as it loads.
        kinds = ("tensorwise", "rowwise")
        return admission.admit(
            "tensorwise and rowwise linear layers", lambda: _rehearse(c, kinds), repr(c)
        )

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        """Unlike CUTLASS, we need no padded weights."""
        cap = self._get_layer_params(layer)[3]
        self._amax_cap = None if cap is None else float(cap)

    def apply_weights(
        self, layer: torch.nn.Module, x: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        weight, scale, given, _ = self._get_layer_params(layer)
        return linear(
            *(x, weight.t(), scale.reshape(-1, 1), bias),
            input_scale=given if self.config.activation_quant_key.scale.static else None,
            amax_cap=self._amax_cap,
            use_fast_accum=True,  # As in vLLM's own kernels.
        )


class Fp8GemmBlockLinear(_Ours, _CutlassBlock):
    _theirs: Any = None  # The kernel for a layer that has turned out not to be ours.

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, str | None]:
        def rehearse() -> None:
            tokens, weights = config.activation_quant_key.scale, config.weight_quant_key.scale
            blocks = tuple(tokens.group_shape), tuple(weights.group_shape)
            if tokens.static or blocks != ((1, BLOCK), (BLOCK, BLOCK)):
                raise ValueError(f"their blocks are {blocks}, or their tokens' scales are static")
            _rehearse(config, ("128x128",))

        return admission.admit("blockwise linear layers", rehearse, repr(config))

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        if getattr(layer, "is_bmm", False):  # A model says so only once the layer has its kernel.
            admission.report("batched projections", "the model multiplies by their weights itself")
            names = ("activation_quant_key", "weight_quant_key", "input_dtype", "out_dtype")
            settings = {name: getattr(self.config, name) for name in (*names, "weight_shape")}
            with _without(type(self)):
                self._theirs = kernels.init_fp8_linear_kernel(**settings)
            self._theirs.process_weights_after_loading(layer)
            return
        super().process_weights_after_loading(layer)
        name, scale = _scale_of(layer)
        if scale.dtype != torch.float32:
            replace_parameter(layer, name, scale.data.float())

    def apply_weights(
        self, layer: Any, x: Tensor, bias: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        if self._theirs is not None:
            return self._theirs.apply_weights(layer, x, bias, **kwargs)  # type: ignore[no-any-return]
        return linear(x, layer.weight, _scale_of(layer)[1], bias)


def register() -> None:
    for ours in (Fp8GemmLinear, Fp8GemmBlockLinear):
        check_overrides(ours, "apply_weights")
    for ours in (Fp8GemmLinear, Fp8GemmBlockLinear):
        # The public way to register a kernel puts it last, where it would never be chosen.
        _candidates(ours).insert(0, ours)


def _candidates(ours: type) -> list[type]:
    has_blocks = ours is Fp8GemmBlockLinear
    lists = kernels._POSSIBLE_FP8_BLOCK_KERNELS if has_blocks else kernels._POSSIBLE_FP8_KERNELS
    found: list[type] = lists.setdefault(current_platform._enum, [])
    return found


@contextlib.contextmanager
def _without(ours: type) -> Iterator[None]:
    _candidates(ours).remove(ours)
    try:
        yield
    finally:
        _candidates(ours).insert(0, ours)


def _scale_of(layer: torch.nn.Module) -> tuple[str, Tensor]:
    name = (
        "weight_scale" if getattr(layer, "weight_scale_inv", None) is None else "weight_scale_inv"
    )
    return name, getattr(layer, name)


def _rehearse(config: Any, granularities: tuple[str, ...]) -> None:
    for name in ("activation_quant_key", "weight_quant_key"):
        check_dtype(name, getattr(config, name).dtype, (torch.float8_e4m3fn,))
    check_dtype("out_dtype", config.out_dtype, WIDE_DTYPES)
    check_dtype("input_dtype", config.input_dtype, (config.out_dtype,))
    n, k = config.weight_shape
    for kind in granularities:
        rehearse_fused(kind, n, k, config.out_dtype, use_fast_accum=True)
