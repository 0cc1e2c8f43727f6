"""The entry points for engines. tests/plugin has the tests that need the engines themselves."""

import importlib.metadata
import subprocess
import sys

import pytest
import torch

from fp8gemm import linear
from fp8gemm._core.kernels.target import named_target
from fp8gemm._core.runtime.rehearsal import Rehearsal
from fp8gemm._integrations.engines import Admission, outline

PROGRAM = """
import os, sys, importlib.metadata
_, group, value = sys.argv
engine = group.partition(".")[0]
os.environ[f"FP8GEMM_{engine.upper()}"] = value
sys.modules[engine] = None
importlib.metadata.entry_points(group=group)["fp8gemm"].load()()
print("torch" in sys.modules)
"""


@pytest.mark.parametrize("group", ["vllm.general_plugins", "sglang.srt.plugins"])
@pytest.mark.parametrize(("value", "is_on"), [("", False), ("0", False), ("1", True)])
def test_it_imports_nothing_unless_asked_and_never_raises(tmp_path, group, value, is_on):
    assert "fp8gemm" in importlib.metadata.entry_points(group=group).names
    command = [sys.executable, "-c", PROGRAM, group, value]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (done.stdout.strip(), "serves nothing" in done.stderr) == (str(is_on), is_on)


@pytest.mark.gpu
@pytest.mark.sm90
def test_kernels_pass_their_checks_under_the_defaults_that_vllm_builds_models_with():
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("cuda"):
            x = torch.empty(8, 512, device="meta")
            verdict = Admission("vLLM").admit(
                "layers", lambda: linear(x, *outline("128x128", 512, 512))
            )
    finally:
        torch.set_default_dtype(torch.float32)
    assert verdict == (True, None)


def test_a_rehearsal_sees_the_kernels_under_a_default_device():
    with torch.device("cpu"), Rehearsal(named_target("sm90")) as needs:
        linear(torch.empty(8, 512, device="meta"), *outline("128x128", 512, 512))
    assert [problem.m for problem in needs.problems] == [8]
