"""The registered operators: opcheck, torch.compile and fake tensors."""

import subprocess
import sys

import pytest
import torch
from cases import ACCURATE, BLOCKWISE, exact_case, name_of
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import fp8gemm
from fp8gemm._core.runtime.op import Op
from fp8gemm._ops.dense.op import BARE_LINEAR
from fp8gemm._ops.matmul import calls as products
from fp8gemm._ops.quantize.calls import QUANTIZE


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()


def backend(device):
    return "inductor" if device == "cuda" else "aot_eager"


@pytest.mark.parametrize("variant", [ACCURATE, BLOCKWISE], ids=name_of)
@pytest.mark.parametrize(("name", "batch"), [("scaled_mm", ()), ("scaled_bmm", (2,))])
def test_opcheck(device, variant, name, batch, monkeypatch):
    # opcheck looks for changed inputs with torch.allclose, which has no FP8 kernel.
    allclose = torch.allclose
    monkeypatch.setattr(torch, "allclose", lambda a, b, **k: allclose(a.float(), b.float(), **k))
    case = exact_case(20, 264, 272, variant, device, batch=batch)
    arguments = (*case.arguments, None, torch.bfloat16)
    torch.library.opcheck(getattr(torch.ops.fp8gemm, name), arguments, {"alpha": 0.5})
    writing = getattr(torch.ops.fp8gemm, f"{name}_into")
    torch.library.opcheck(writing, (case.run(), *arguments), {"beta": 1.0})


@pytest.mark.parametrize("variant", [ACCURATE, BLOCKWISE], ids=name_of)
def test_one_graph_serves_every_m(device, variant):
    counter = CompileCounterWithBackend(backend(device))

    @torch.compile(fullgraph=True, backend=counter)
    def layer(*arguments):
        return fp8gemm.scaled_mm(*arguments, out_dtype=torch.bfloat16) * 2

    for m in (8, 5, 33, 257, 4096):
        case = exact_case(m, 264, 272, variant, device)
        torch._dynamo.mark_dynamic(case.a, 0)
        torch._dynamo.mark_dynamic(case.scale_a, 0)
        case.assert_gives(layer(*case.arguments), 2 * case.exact())
    assert counter.frame_count == 1


def test_out_alpha_beta_and_config_under_compile(device):
    case = exact_case(20, 136, 272, device=device)
    config = dict(fp8gemm.explain(20, 136, 272).config)

    @torch.compile(fullgraph=True, backend=backend(device))
    def accumulate(out, *arguments):
        return fp8gemm.scaled_mm(*arguments, out=out, alpha=0.5, beta=2, config=config)

    out = torch.ones(20, 136, dtype=torch.bfloat16, device=device)
    accumulate(out, *case.arguments)
    case.assert_gives(out, case.exact(0.5) + 2)


@pytest.mark.parametrize("shape", [(0, 32, 64), (8, 0, 64), (8, 32, 0)], ids=name_of)
def test_empty_products_under_compile(device, shape):
    case = exact_case(*shape, device=device)
    compiled = torch.compile(fp8gemm.scaled_mm, fullgraph=True, backend=backend(device))
    case.assert_gives(compiled(*case.arguments, out_dtype=torch.bfloat16))


def test_fake_and_meta_tensors_get_a_shape():
    case = exact_case(20, 136, 272)
    with FakeTensorMode() as mode:
        fake = fp8gemm.scaled_mm(*map(mode.from_tensor, case.arguments))
    meta = fp8gemm.scaled_mm(*(tensor.to("meta") for tensor in case.arguments))
    assert fake.shape == meta.shape == (20, 136)
    assert fake.dtype == meta.dtype == torch.float8_e4m3fn


def test_dispatch_modes_see_the_call():
    seen = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    case = exact_case(4, 16, 32)
    with Recorder():
        case.run()
    assert seen == [torch.ops.fp8gemm.scaled_mm.default]


def test_the_declaration_reaches_every_input():
    for op in (*vars(products).values(), QUANTIZE, BARE_LINEAR):
        for place, declared in enumerate(op.inputs if isinstance(op, Op) else ()):
            tensors = [torch.zeros(1, dtype=each.dtypes[0]) for each in op.inputs]
            tensors[place] = torch.zeros(1, dtype=torch.int8)
            with pytest.raises(TypeError, match=f"^{declared.name} has dtype torch.int8"):
                op(tuple(tensors), (None,) * len(op.options), (0.0,) * len(op.scalars))


def test_import_is_light():
    program = (
        "import sys, torch; before = set(sys.modules); import fp8gemm\n"
        "assert not torch.cuda.is_initialized()\n"
        "heavy = {'typer', 'rich', 'matplotlib', 'psutil', 'platformdirs', 'torch._dynamo'}\n"
        "assert not heavy & (set(sys.modules) - before), heavy & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
