"""Puts fp8gemm behind SGLang's FP8 linear layers and experts, once a scheduler has loaded them.

Their weights stay as SGLang laid them out, so it can still take any call that we do not serve.
"""

from __future__ import annotations

from typing import Any

from torch import nn

from ..._support import settings
from ..engines import Admission

admission = Admission("SGLang")


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    settings.environment_flag("FP8GEMM_SGLANG")
    loads = "sglang.srt.model_executor.model_runner.ModelRunner.load_model"
    HookRegistry.register(loads, _after_loading, HookType.AFTER)


def _after_loading(result: object, runner: Any, *_: object, **__: object) -> None:
    try:
        _take_over(runner.model)
    except Exception as error:
        admission.report("the remaining layers", f"its interfaces are other ones: {error!r}")


def _take_over(model: nn.Module) -> None:
    from sglang.srt.runtime_context import get_exec

    from . import experts, linear, mlp, norms

    if get_exec().deterministic.enable_deterministic_inference:
        settings.count("batch_invariant", 1)
    for layer in model.modules():
        for part in (linear, experts):
            if type(linear.method_of(layer)).__name__ in part.METHODS:
                part.take_over(layer, admission)
    for whole in (mlp, norms):
        for module in model.modules():
            if f"{type(module).__module__}.{type(module).__name__}" in whole.CLASSES:
                whole.take_over(module, admission)
