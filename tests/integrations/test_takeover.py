"""install(): what is served, what goes back to PyTorch, and that neither changes a program."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from cases import ACCURATE, ARCH, BLOCKWISE, FAST, exact_case
from ops.test_functional import VARIANTS, arguments
from ops.test_grouped import Experts

import fp8gemm
from fp8gemm._core.problem import Variant
from fp8gemm._core.runtime.call_cache import CallCache
from fp8gemm._integrations import pytorch
from fp8gemm._integrations.pytorch import OVERLOADS, contract
from fp8gemm._integrations.pytorch import admission as verdict
from fp8gemm._integrations.pytorch.admission import plan_or_reason
from fp8gemm._integrations.pytorch.overloads import TorchTensors

TENSORWISE = Variant.of(recipe="tensorwise")
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Counting:
    """Installs for a block, and then holds what became of the calls in it."""

    def __init__(self, **options):
        self.installed = fp8gemm.installed(**options)

    def __enter__(self):
        self.before = fp8gemm.stats()
        self.installed.__enter__()
        return self

    def __exit__(self, *error):
        self.installed.__exit__(*error)
        served, handed_back = fp8gemm.stats()
        self.served = served - self.before.served
        self.handed_back = Counter(handed_back) - Counter(self.before.handed_back)


def stock_blockwise(device):
    case = exact_case(256, 384, 512, BLOCKWISE, device)
    return case.but(scale_a=case.scale_a.t().contiguous().t())


def malformed(device):
    """Calls that fp8gemm could run, but that PyTorch refuses."""
    scalar, rows = (exact_case(32, 48, 256, v, device) for v in (TENSORWISE, ACCURATE))
    blocks = stock_blockwise(device)
    return {
        "two e5m2": scalar.but(a=scalar.a.float().to(E5M2), b=scalar.b.float().to(E5M2)),
        "row-major b": scalar.but(b=scalar.b.contiguous()),
        "column-major a": scalar.but(a=scalar.a.t().contiguous().t()),
        "odd k": scalar.but(a=scalar.a[:, :200], b=scalar.b[:200]),
        "odd n": scalar.but(b=scalar.b[:, :40], bias=None),
        "bias with fp32": scalar.but(out_dtype=torch.float32),
        "fp32 bias": scalar.but(bias=scalar.bias.float()),
        "bias of the other half type": scalar.but(bias=scalar.bias.half()),
        "e5m2 from e4m3": scalar.but(out_dtype=E5M2),
        "bf16 scales": rows.but(scale_a=rows.scale_a.bfloat16()),
        "a flat scale": rows.but(scale_a=rows.scale_a[:, 0]),
        "a scalar with a vector": rows.but(scale_a=scalar.scale_a),
        "fast blocks": blocks.but(fast=True),
        "row-major blocks": blocks.but(scale_a=blocks.scale_a.contiguous()),
    }


def stock(case, **options):
    return torch._scaled_mm(*case.arguments, None, case.out_dtype, case.fast, **options)


def test_the_contract_tells_the_two_kinds_apart():
    def accepted(case):
        return contract.accepts_inferred(TorchTensors(*case.arguments), case.out_dtype, case.fast)

    assert all(accepted(exact_case(17, 48, 256, v)) for v in (TENSORWISE, FAST))
    assert accepted(stock_blockwise("cpu"))
    assert [name for name, case in malformed("cpu").items() if accepted(case)] == []


@pytest.fixture
def is_on(monkeypatch):
    """Takes over the CPU's kernels, where there is no GPU. Says whether a call comes to us."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    case = exact_case(16, 32, 64, TENSORWISE, device)

    def calls():
        served, handed_back = fp8gemm.stats()
        return served + sum(handed_back.values())

    def look():
        before = calls()
        case.assert_gives(stock(case))
        return calls() > before

    if device == "cpu":
        monkeypatch.setattr(verdict, "_doubt", lambda *_: None)
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(pytorch, "_DISPATCH_KEY", "CPU")
        monkeypatch.setattr(pytorch, "OVERLOADS", {"_scaled_mm": OVERLOADS["_scaled_mm"]})
        monkeypatch.setattr(pytorch, "_library", None)
    yield look
    fp8gemm.uninstall()


def test_a_cpu_build_of_torch_is_left_alone(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(pytorch, "_library", None)
    with fp8gemm.installed():
        assert pytorch._library is None


def test_installing_nests(is_on):
    with fp8gemm.installed():
        with fp8gemm.installed():
            assert is_on()
        assert is_on()
    assert not is_on()
    fp8gemm.install()
    with fp8gemm.installed():
        fp8gemm.uninstall()
        assert not is_on()
    fp8gemm.install()
    with fp8gemm.installed():
        pass
    assert is_on()


def test_blocks_that_overlap_hold_while_any_is_open(is_on):
    first, second = fp8gemm.installed(), fp8gemm.installed()
    with ThreadPoolExecutor(1) as other_thread:
        first.__enter__()
        other_thread.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert is_on()
        other_thread.submit(second.__exit__, None, None, None).result()
    assert not is_on()


def test_no_call_fails_while_another_thread_installs(is_on):
    stop = threading.Event()

    def call():
        while not stop.is_set():
            is_on()

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(call) for _ in range(3)]
        try:
            for _ in range(300):
                with fp8gemm.installed():
                    is_on()
        finally:
            stop.set()
        for caller in callers:
            caller.result()


def test_every_overload_that_torch_has_is_covered():
    packets = ("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
    for packet in packets:
        for overload in getattr(torch.ops.aten, packet).overloads():
            assert f"{packet}.{overload}".removesuffix(".default") in OVERLOADS


def test_a_grouped_call_may_have_an_out():
    experts = Experts([16, 32], FAST, "cpu", n=32)
    case, out = experts.case, torch.zeros(51, 32, dtype=torch.bfloat16)
    experts.case = case.but(bias=torch.zeros_like(case.bias))
    rowwise = [F.ScalingType.RowWise.value]
    scales = ([case.scale_a[:, 0]], rowwise, [], [case.scale_b[:, 0]], rowwise, [])
    unpack = OVERLOADS["_scaled_grouped_mm_v2.out"]
    tensors, options = unpack(case.a, case.b, *scales, experts.offs, out=out)
    with fp8gemm.batch_invariant():  # So that no GPU is asked about.
        assert CallCache(plan_or_reason).call(tensors, (options, False)) is out
    experts.assert_gives(out)


@pytest.mark.gpu
@pytest.mark.sm90
class TestOnHopper:
    def test_all_dense_overloads_are_served(self):
        cases = [exact_case(33, 144, 256, v, "cuda") for v in (TENSORWISE, FAST, ACCURATE)]
        with Counting() as calls:
            for case in (*cases, stock_blockwise("cuda")):
                case.assert_gives(stock(case))
                for shape in ((0,), case.exact().shape):
                    out = torch.empty(shape, dtype=case.out_dtype, device="cuda")
                    assert stock(case, out=out) is out
                    case.assert_gives(out)
            for variant in VARIANTS.values():
                case, (a, b, scale_a, kind_a, scale_b, kind_b) = arguments(variant, "cuda")
                case.assert_gives(F.scaled_mm(a, b, scale_a, kind_a, scale_b, kind_b))
                lists = ([scale_a], [kind_a.value], [], [scale_b], [kind_b.value], [])
                out = torch.empty(256, 384, dtype=case.out_dtype, device="cuda")
                torch._scaled_mm_v2(a, b, *lists, None, case.out_dtype, out=out)
                case.assert_gives(out)
        assert (calls.served, calls.handed_back) == (22, {})

    def test_grouped_overloads_are_served(self):
        experts = Experts([5, 0, 300, 1], FAST, "cuda", n=272)
        case = experts.case = experts.case.but(bias=torch.zeros_like(experts.case.bias))
        scales, rowwise = (case.scale_a[:, 0], case.scale_b[:, 0]), F.ScalingType.RowWise
        with Counting() as calls:
            first = torch._scaled_grouped_mm(
                case.a, case.b, *scales, experts.offs, None, None, torch.bfloat16, True
            )
            second = F.scaled_grouped_mm(
                case.a, case.b, scales[0], rowwise, scales[1], rowwise, offs=experts.offs
            )
        experts.assert_gives(first)
        experts.assert_gives(second)
        assert (calls.served, calls.handed_back) == (2, {})

    def test_malformed_calls_keep_their_errors(self):
        def outcome(case):
            with pytest.raises((RuntimeError, ValueError)) as error:
                stock(case)
            return error.type, str(error.value).split("\n")[0]

        for name, case in malformed("cuda").items():
            expected = outcome(case)
            with Counting() as calls:
                assert outcome(case) == expected, name
            assert (calls.served, sum(calls.handed_back.values())) == (0, 1)

    def test_torchs_own_meanings_are_kept(self):
        empty = exact_case(16, 32, 0, TENSORWISE, "cuda")
        narrow = exact_case(16, 32, 512, replace(TENSORWISE, out_dtype="e4m3"), "cuda")
        narrow = narrow.but(scale_a=narrow.scale_a * 32)  # So that it saturates.
        half = torch.tensor(0.5, device="cuda")

        def results():
            return stock(empty), stock(narrow), torch._scaled_mm(*narrow.arguments, half)

        expected = results()
        with Counting() as calls:
            for ours, theirs in zip(results(), expected, strict=True):
                assert torch.equal(ours.float(), theirs.float())
        assert calls.served >= 1 and calls.handed_back["empty"] == 1

    def test_a_table_can_hand_a_shape_back(self, table_file):
        case = exact_case(24, 144, 256, ACCURATE, "cuda")
        rule = "[[rule]]\nm = 24\ntorch_is_faster = true\nconfig = { tile = [128, 128] }"
        with Counting() as calls:
            stock(case)
            fp8gemm.load_table(table_file(rule))
            case.assert_gives(stock(case))
            with fp8gemm.batch_invariant():
                case.assert_gives(stock(case))
        assert (calls.served, calls.handed_back) == (2, {"torch is faster": 1})

    def test_a_missing_kernel_is_no_error(self, monkeypatch, tmp_path):
        monkeypatch.setenv("FP8GEMM_NO_COMPILE", "1")
        monkeypatch.setenv("FP8GEMM_CACHE_DIR", str(tmp_path))
        case = exact_case(
            24, 144, 256, replace(FAST, a_dtype="e5m2", out_dtype="fp16"), "cuda", None
        )
        with Counting() as calls:
            case.assert_gives(stock(case))
        assert calls.handed_back == {"no kernel": 1}

    def test_code_that_was_compiled_earlier_is_served(self):
        torch._dynamo.reset()
        case, compiled = exact_case(48, 144, 256, FAST, "cuda"), torch.compile(stock)
        compiled(case)
        with Counting() as calls:
            case.assert_gives(compiled(case))
        assert calls.served == 1


@pytest.mark.gpu
@pytest.mark.skipif(ARCH.name == "sm90", reason="needs an architecture whose table is a prior")
def test_a_prior_serves_only_what_torch_lacks_unless_trusted():
    rowwise, blockwise = exact_case(24, 144, 256, ACCURATE, "cuda"), stock_blockwise("cuda")
    for trust_priors, handed_back in ((False, {"unmeasured": 1}), (True, {})):
        with Counting(trust_priors=trust_priors) as calls:
            for case in (rowwise, blockwise):
                case.assert_gives(stock(case))
        assert calls.handed_back == handed_back


@pytest.mark.gpu
def test_the_operators_of_asynchronous_tensor_parallelism_are_served(monkeypatch):
    """With one rank, and so without their overlap."""
    from torch.distributed import _symmetric_memory

    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    case, ops = exact_case(64, 256, 512, ACCURATE, "cuda").but(bias=None), torch.ops.symm_mem
    a, b, scale_a, scale_b = case.arguments[:4]
    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        group, dtype = torch.distributed.group.WORLD.group_name, case.out_dtype
        with Counting(trust_priors=True) as counts, _symmetric_memory._test_mode():
            _, (gathered,) = ops.fused_all_gather_scaled_matmul(
                a, [b], scale_a, [scale_b], 0, group, [None], [None], [dtype], [False]
            )
            scattered = ops.fused_scaled_matmul_reduce_scatter(
                a, b, scale_a, scale_b, "sum", 0, 0, group, [64, 256], out_dtype=dtype
            )
        case.assert_gives(gathered)
        case.assert_gives(scattered)
    finally:
        torch.distributed.destroy_process_group()
    assert counts.served == 2
