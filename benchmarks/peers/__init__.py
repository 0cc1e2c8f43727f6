"""The serving engines' expert kernels, each behind a function from a `Case` to a `Layer`."""

import functools
import importlib
import os
import sys
from pathlib import Path

from expert_case import Case, Layer

FOLDER = Path(os.environ.get("PEERS_DIR", "peers")).resolve()  # What get_peers.sh filled.
sys.path.append(str(FOLDER))


def _build(module: str, case: Case, **options: str) -> Layer:
    return importlib.import_module(f"{__name__}.{module}").build(case, **options)


_ANY = {
    "humming_indexed": functools.partial(_build, "humming_moe", kind="indexed"),
    "humming_grouped": functools.partial(_build, "humming_moe", kind="grouped_contiguous"),
}
_FP8 = {**_ANY, "vllm_triton": functools.partial(_build, "vllm_triton")}
BY_RECIPE = {
    "rowwise": _FP8,
    "blockwise": {**_FP8, "deepgemm": functools.partial(_build, "deepgemm_moe")},
    "mxfp4": {**_ANY, "triton_kernels": functools.partial(_build, "triton_kernels_moe")},
}
