"""The entry points that serving engines call in each of their processes. They lie outside the
package, so that nothing is imported unless a plugin is wanted."""

import functools
import importlib
import logging
import os


def _register(engine: str) -> None:
    wish = os.environ.get(f"FP8GEMM_{engine.upper()}", "")
    if wish.strip().lower() in ("", "0", "false", "no", "off"):
        return
    try:
        importlib.import_module(f"fp8gemm._integrations.{engine}").register()
    except Exception as error:  # Nothing here may keep a server from starting.
        logging.getLogger(f"{engine}.fp8gemm").warning("fp8gemm serves nothing: %r", error)


vllm = functools.partial(_register, "vllm")
sglang = functools.partial(_register, "sglang")
