"""The serving engines' kernels, by recipe. Each is a function that returns a layer to call."""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

FOLDER = Path(os.environ.get("PEERS_DIR", "peers")).resolve()  # What get_peers.sh filled.
sys.path.append(str(FOLDER))


def _lazy(module: str, function: str, **options: str) -> Callable[..., Any]:
    def build(*arguments: object) -> Any:
        found = getattr(importlib.import_module(f"{__name__}.{module}"), function)
        return found(*arguments, **options)

    return build


def _humming_experts(recipe: str) -> dict[str, Callable[..., Any]]:
    return {
        f"humming {kind} {recipe}": _lazy("humming_layers", "experts", kind=kind, recipe=recipe)
        for kind in ("indexed", "grouped_contiguous")
    }


def _humming_linear(recipe: str) -> dict[str, Callable[..., Any]]:
    return {f"humming {recipe}": _lazy("humming_layers", "linear", recipe=recipe)}


_VLLM = {"vllm_triton": _lazy("vllm_triton", "experts")}
# These take a Case.
EXPERTS = {
    "rowwise": _humming_experts("rowwise") | _VLLM,
    "blockwise": _humming_experts("blockwise")
    | _VLLM
    | {"deepgemm": _lazy("deepgemm_moe", "experts")},
    "mxfp4": _humming_experts("mxfp4")
    | {"triton_kernels": _lazy("triton_kernels_layers", "experts")},
}
# These take tokens, and the Weights of a single expert.
LINEAR = {
    "nvfp4": _humming_linear("nvfp4"),
    "mxfp4": _humming_linear("mxfp4")
    | {"triton_kernels": _lazy("triton_kernels_layers", "linear")},
}
# Where tokens may be rounded to FP8, those that leave them wide still compete.
EXPERTS["mxfp4-fp8"] = EXPERTS["mxfp4"] | _humming_experts("mxfp4-fp8")
LINEAR["mxfp4-fp8"] = LINEAR["mxfp4"] | _humming_linear("mxfp4-fp8")
