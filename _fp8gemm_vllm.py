"""The entry point that vLLM calls in each of its processes. It lies outside the package, so that
nothing is imported unless the plugin is wanted."""

import logging
import os


def register() -> None:
    if os.environ.get("FP8GEMM_VLLM", "").strip().lower() in ("", "0", "false", "no", "off"):
        return
    try:
        from fp8gemm._integrations import vllm

        vllm.register()
    except Exception as error:  # Nothing here may keep a server from starting.
        logging.getLogger("vllm.fp8gemm").warning("fp8gemm serves nothing: %r", error)
