"""Puts fp8gemm behind vLLM's FP8 and FP4 linear layers and experts."""

from __future__ import annotations

import functools
import importlib

from ..._support import settings
from .common import admission

_PARTS = {
    "linear": "linear layers",
    "experts": "experts",
    "microscaled_linear": "microscaled linear layers",
    "microscaled_experts": "microscaled experts",
    "fusion": "the fusion of layers",
}


@functools.cache
def register() -> None:
    """It leaves CUDA alone, since processes without a GPU call it too."""
    from vllm import envs

    settings.environment_flag("FP8GEMM_VLLM")
    # vLLM's variables are part of the key of its cache of compiled graphs.
    envs.environment_variables["FP8GEMM_VLLM"] = admission.fingerprint
    if envs.VLLM_BATCH_INVARIANT:
        settings.count("batch_invariant", 1)
    for part in _PARTS:
        try:
            importlib.import_module(f".{part}", __name__).register()
        except Exception as error:
            admission.report(_PARTS[part], f"this vLLM's interfaces are other ones: {error!r}")
