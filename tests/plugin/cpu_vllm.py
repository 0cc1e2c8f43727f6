"""Importing this sets vLLM up for a machine with no GPU. It has to come before vLLM's layers."""

import os

os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

CpuPlatform.check_and_update_config = lambda *_: None  # No engine is started.
vllm.platforms._current_platform = CpuPlatform()


def load_plugin():
    from vllm.plugins import load_general_plugins

    os.environ["FP8GEMM_VLLM"] = "1"
    load_general_plugins()


def choose_marlin(patch):
    """For microscaled linear layers, as vLLM does on Hopper."""
    from vllm.model_executor.kernels import linear as kernels

    for name in ("Mxfp8", "MxFp4", "NvFp4"):
        marlin = getattr(kernels, f"Marlin{name}LinearKernel")
        patch.setattr(marlin, "is_supported", classmethod(lambda *_: (True, None)))
        lists = getattr(kernels, f"_POSSIBLE_{name.upper()}_KERNELS")
        patch.setitem(lists, CpuPlatform._enum, [marlin])
