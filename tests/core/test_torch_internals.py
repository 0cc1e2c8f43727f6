"""fp8gemm works without any of the private names of torch's that it uses."""

import re
import subprocess
import sys
from pathlib import Path

import fp8gemm
from fp8gemm._support import torch_internals

HOME = Path(torch_internals.__file__)
# torch needs them itself, so they are missing only while fp8gemm is imported.
WITHOUT = """
import operator, sys, pytest, torch, torch.distributed.fsdp
with pytest.MonkeyPatch.context() as patch:
    for path in sys.argv[2:]:
        owner, _, name = path.rpartition(".")
        patch.delattr(operator.attrgetter(owner)(torch) if owner else torch, name, raising=False)
    import fp8gemm
assert fp8gemm._support.torch_internals.guard([torch.ones(1)]).__name__ == "<lambda>"
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", sys.argv[1]]))
"""


def test_they_are_all_in_one_module():
    for path in Path(fp8gemm.__file__).parent.rglob("*.py"):
        code = re.sub(r'(?s)""".*?"""|"[^"\n]*"|#[^\n]*', "", path.read_text())
        assert path == HOME or not re.findall(r"\btorch(?:\.\w+)*\._[A-Za-z]", code), path


def test_each_has_a_public_fallback():
    paths = re.findall(r'_private\(\s*"((?!_dynamo)[\w.]+)"', HOME.read_text())
    tests = Path(__file__).with_name("test_lazy_tensors.py")
    done = subprocess.run([sys.executable, "-c", WITHOUT, tests, *paths], capture_output=True)
    assert len(paths) > 10 and done.returncode == 0, (done.stdout + done.stderr).decode()
