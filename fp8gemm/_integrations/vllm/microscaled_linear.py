"""vLLM's MXFP8, MXFP4 and NVFP4 linear layers as our `linear`, wherever its own choice is a kernel
that decodes weights for wide tokens. Ours derive from its Marlin ones, which load the same way."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.utils import replace_parameter

from ..._formats.granularities import BY_NAME
from ..._formats.swizzle import swizzle_scales
from ..._ops.dense.calls import linear
from ..engines import codes_of, decline_if
from .common import admission, check_overrides, rehearse_fused, wrap

_ANY_SHAPE = 4096, 4096  # vLLM does not tell, and all shapes draw on the same kernels.


class _Microscaled:
    granularity: str

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, str | None]:
        return True, None

    def process_weights_after_loading(self, layer: Any) -> None:
        scale = layer.weight_scale.data.view(BY_NAME[self.granularity].scale_dtype)
        replace_parameter(layer, "weight_scale", swizzle_scales(scale))
        replace_parameter(layer, "weight", codes_of(layer.weight.data))

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        overall = layer.weight_global_scale if self.granularity == "nvfp4" else None
        return linear(x, layer.weight, layer.weight_scale, bias, global_scale=overall)


class Fp8GemmMxfp8Linear(_Microscaled, kernels.MarlinMxfp8LinearKernel):
    granularity = "mxfp8"


class Fp8GemmMxfp4Linear(_Microscaled, kernels.MarlinMxFp4LinearKernel):
    granularity = "mxfp4"


class Fp8GemmNvfp4Linear(_Microscaled, kernels.MarlinNvFp4LinearKernel):
    granularity = "nvfp4"


def register() -> None:
    for ours in (Fp8GemmMxfp8Linear, Fp8GemmMxfp4Linear, Fp8GemmNvfp4Linear):
        check_overrides(ours, "apply_weights")
        wrap(kernels, f"init_{ours.granularity}_linear_kernel", functools.partial(_choose, ours))


def _choose(ours: Any, theirs: Any, **arguments: Any) -> Any:
    chosen, config = theirs(**arguments), get_current_vllm_config()
    name, dtype, wishes = type(chosen).__name__, config.model_config.dtype, config.kernel_config
    backend = getattr(wishes, "linear_backend_per_quant", None) or wishes.linear_backend

    def rehearse() -> None:
        decline_if(
            (backend != "auto", f"the backend {backend} was asked for"),
            (not name.startswith(("Marlin", "Humming")), f"it has {name} for them"),
        )
        rehearse_fused(ours.granularity, *_ANY_SHAPE, dtype)

    kind = f"{ours.granularity.upper()} linear layers"
    is_served, _ = admission.admit(kind, rehearse, f"{name}, {backend}, {dtype}")
    return ours(chosen.config) if is_served else chosen
