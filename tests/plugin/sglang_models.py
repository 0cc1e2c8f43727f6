"""SGLang's engine runs saved folders on the plugin, on one rank and on two.

It runs on the CPU, where SGLang has no FP8 kernels: a layer that the plugin left to it would raise.
"""

import random
from unittest import mock

import pytest
import serving
import torch
from engine_support import pretend_hopper
from sglang.srt.entrypoints.engine import Engine
from sglang.srt.managers.scheduler import run_scheduler_process
from sglang_engine import Sglang

from fp8gemm._integrations.sglang import admission

ON_THE_CPU = {"device": "cpu", "attention_backend": "torch_native", "disable_cuda_graph": True}
VARIABLES = {"FP8GEMM_SGLANG": "1", "GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1"}
CASES = {
    "dense": ("llama-8b", "rowwise", {}),
    "alone": ("qwen3-30b", "rowwise", {}),
    "tensor": ("qwen3-30b", "blockwise", {"tp_size": 2}),
    "expert": ("qwen3-30b", "rowwise", {"tp_size": 2, "ep_size": 2}),
}


def stand_in_for_cuda(patch):
    pretend_hopper(patch, admission)
    patch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    patch.setattr("sglang.srt.layers.rotary_embedding.base._is_cpu", True)
    patch.setattr("sglang.srt.layers.moe.token_dispatcher.standard.get_device", lambda: "cpu")
    nccl = "sglang.srt.distributed.device_communicators.pynccl.NCCLLibrary"
    patch.setattr(nccl, mock.Mock(side_effect=OSError))  # Gloo takes its place.


def run_scheduler(*arguments, **options):
    stand_in_for_cuda(pytest.MonkeyPatch())
    run_scheduler_process(*arguments, **options)


@pytest.mark.parametrize("case", CASES)
def test_log_probabilities(case, tmp_path, monkeypatch):
    model, recipe, ranks = CASES[case]
    cores = "|".join(["0"] * ranks.get("tp_size", 1))  # Else each rank needs a NUMA node.
    monkeypatch.setenv("SGLANG_CPU_OMP_THREADS_BIND", cores)
    draw = random.Random(0)
    prompts = [draw.choices(range(serving.TINY["vocab_size"]), k=32) for _ in range(4)]
    exact = torch.tensor(serving.write_tiny(model, Sglang, recipe, tmp_path, prompts))
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(Engine, "run_scheduler_process_func", staticmethod(run_scheduler))
    engine = Sglang(str(tmp_path), is_tiny=True, **ON_THE_CPU, **ranks)
    try:
        engine.generate(prompts, 3)
        found = torch.tensor(engine.log_probabilities(prompts))
    finally:
        engine.close()
    assert (found - exact).abs().mean() < 0.1 * exact.std()
