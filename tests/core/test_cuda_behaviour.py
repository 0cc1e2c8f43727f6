"""Streams, threads, graphs, devices, memory and dependent launch."""

import ctypes
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from cases import ACCURATE, BLOCKWISE, MAIN_VARIANTS, exact_case, name_of
from microscaled_cases import NVFP4, WEIGHT_ONLY, micro_case

import fp8gemm
from fp8gemm._core.build.toolchain import find_compiler
from fp8gemm._core.config import Config
from fp8gemm._core.kernels import ARCHITECTURES

pytestmark = pytest.mark.gpu


def launches(function, tmp_path):
    function()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    return [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]


@pytest.mark.sm90
@pytest.mark.parametrize("variant", MAIN_VARIANTS, ids=name_of)
@pytest.mark.parametrize("shape", [(1, 2112, 7168), (33, 578, 640), (2000, 1536, 512)], ids=name_of)
def test_one_launch_and_no_memory_but_the_output(tmp_path, variant, shape):
    case = exact_case(*shape, variant, "cuda")
    out = case.run()
    assert len(launches(case.run, tmp_path)) == 1
    torch.cuda.reset_peak_memory_stats()
    case.run(out=out)
    assert torch.cuda.max_memory_allocated() == torch.cuda.memory_allocated()


def test_a_carve_out_limits_the_grid(tmp_path, usable_sms):
    case = exact_case(4096, 4096, 256, device="cuda")
    usable_sms(40)
    launch = launches(case.run, tmp_path)[-1]
    x, y, z = launch["args"]["grid"]
    assert 20 < x * y * z <= 40


IN_A_GREEN_CONTEXT = """
import sys, torch, fp8gemm
from cuda.bindings import driver
from pathlib import Path
from cases import exact_case
from core.test_cuda_behaviour import launches

def blocks():
    x, y, z = launches(large.run, Path(sys.argv[1]))[-1]["args"]["grid"]
    return x * y * z

large = exact_case(4096, 4096, 256, device="cuda")
narrow, x = exact_case(3, 256, 8192, device="cuda"), torch.randn(9, 256, device="cuda")
expected = large.exact(), narrow.exact()
green = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
torch.cuda.synchronize()
for _ in range(2):
    green.set_context()
    context = int(driver.cuCtxGetCurrent()[1])
    results = large.run(), narrow.run(), fp8gemm.quantize(x, "rowwise")
    assert int(driver.cuCtxGetCurrent()[1]) == context and blocks() <= 16
    green.pop_context()
    torch.cuda.synchronize()
    large.assert_gives(results[0], expected[0])
    narrow.assert_gives(results[1], expected[1])
    assert blocks() > 64
with torch.cuda.stream(green.Stream()):
    assert blocks() <= 16
"""


@pytest.mark.sm90
def test_a_green_context_is_left_current_and_the_grid_fits_it(tmp_path):
    """In a new process, since a kernel's first use is what counts."""
    command = [sys.executable, "-c", IN_A_GREEN_CONTEXT, tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_it_never_synchronises():
    case = exact_case(16, 256, 256, device="cuda")
    config = fp8gemm.explain(16, 256, 256).config
    case.run(config=config)
    torch.cuda._sleep(2 * 10**9)
    case.but(a=case.a[:15], scale_a=case.scale_a[:15]).run(config=config)  # A new plan.
    assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("variant", MAIN_VARIANTS, ids=name_of)
def test_a_replayed_graph_uses_new_data_and_scales(variant):
    case, later = (exact_case(7, 2120, 1168, variant, "cuda") for _ in range(2))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # The first call of its kind, so it is planned during capture.
        result = case.run()
    for target, source in zip(case.arguments, later.arguments, strict=True):
        target.copy_(source)
    graph.replay()
    later.assert_gives(result)


def test_threads_on_their_own_streams():
    cases = [exact_case(5 + 90 * i, 1096, 528, MAIN_VARIANTS[i % 3], "cuda") for i in range(8)]
    torch.cuda.synchronize()

    def work(case):
        with torch.cuda.stream(torch.cuda.Stream()):
            a = torch.zeros_like(case.a)
            torch.cuda._sleep(10**7)  # A launch on any other stream would see the zeros.
            late = case.but(a=a.copy_(case.a))
            for result in [late.run() for _ in range(20)]:
                case.assert_gives(result)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, cases))


def test_a_thread_whose_first_cuda_call_is_ours():
    case = exact_case(16, 256, 256, device="cuda")
    out = case.run().zero_()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(case.run, out=out).result()
    case.assert_gives(out)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device():
    exact_case(16, 256, 256, device="cuda:1").check()
    assert torch.cuda.current_device() == 0


def test_offsets_beyond_four_gigabytes():
    m, n, k = 2**20 + 70, 2304, 4224
    tail = exact_case(200, n, k, device="cuda")
    a = torch.zeros(m, k, dtype=tail.a.dtype, device="cuda")
    scale_a = torch.ones(m, 1, device="cuda")
    a[-200:], scale_a[-200:] = tail.a, tail.scale_a
    out = tail.but(a=a, scale_a=scale_a).run()
    tail.assert_gives(out[-200:])
    tail.but(a=a, scale_a=scale_a).run(out=out, alpha=0, beta=1)
    tail.assert_gives(out[-200:], tail.rounded(tail.exact()).double() + tail.bias.double())


@pytest.fixture(scope="module")
def write_late(tmp_path_factory):
    path = tmp_path_factory.mktemp("late") / "late_writer.so"
    nvcc = find_compiler(ARCHITECTURES["sm90"].oldest_nvcc).path
    source = Path(__file__).with_name("late_writer.cu")
    flags = ["-arch=sm_90", "--shared", "-Xcompiler=-fPIC"]
    subprocess.run([nvcc, *flags, source, "-o", path], check=True)
    library = ctypes.CDLL(str(path))

    def write(targets, sources):
        pairs = zip(targets, sources, strict=True)
        words = [word for t, s in pairs for word in (t.data_ptr(), s.data_ptr(), t.nbytes)]
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        assert library.launch((ctypes.c_int64 * 24)(*words), stream) == 0

    return write


@pytest.mark.sm90
@pytest.mark.parametrize("variant", [ACCURATE, BLOCKWISE], ids=name_of)
@pytest.mark.parametrize(
    "config",
    [
        None,
        Config((64, 16, 128), transposed=True, split_k=2, share_sm=True),
        Config((128, 128, 128), cluster=(2, 1)),
        Config((128, 128, 128), "collective", cluster=(1, 2)),
        Config((128, 128, 128), "collective", stream_k=True),
        Config((64, 128, 128), "collective", schedule="pingpong"),
    ],
    ids=name_of,
)
def test_nothing_is_read_before_the_preceding_kernel_has_written_it(write_late, variant, config):
    for _ in range(3):
        stale, fresh = (exact_case(40, 1024, 1024, variant, "cuda") for _ in range(2))
        out = stale.run(config=config)
        old_output = torch.ones_like(out)
        stale.run(out=out, beta=1, config=config)
        write_late((*stale.arguments, out), (*fresh.arguments, old_output))
        stale.run(out=out, beta=1, config=config)
        fresh.assert_gives(out, fresh.exact() + 1)


@pytest.mark.sm90
@pytest.mark.parametrize(
    ("variant", "config"),
    [
        (NVFP4, None),
        (WEIGHT_ONLY[0], Config((64, 16, 256), "dequantizing", transposed=True)),
        (WEIGHT_ONLY[1], Config((16, 16, 128), "gemv", transposed=True)),
    ],
    ids=name_of,
)
def test_microscaled_kernels_wait_too(write_late, variant, config):
    for _ in range(3):
        stale, fresh = (micro_case(16, 1024, 1024, variant, "cuda") for _ in range(2))
        stale.run(config=config)
        write_late(stale.arguments, fresh.arguments)
        fresh.assert_gives(stale.run(config=config))


@pytest.mark.sm90
@pytest.mark.parametrize("granularity", ["tensorwise", "rowwise", "1x128", "128x128", "nvfp4"])
def test_quantisers_wait_for_the_preceding_kernel(write_late, granularity):
    for transposed in (False, True):
        stale, fresh = (torch.randn(40, 1024, device="cuda") for _ in range(2))
        x, same = (t.t() if transposed else t for t in (stale, fresh))
        options = {"global_scale": x.new_ones(1)} if granularity == "nvfp4" else {}
        expected = fp8gemm.dequantize(*fp8gemm.quantize(same, granularity, **options))
        write_late((stale,), (fresh,))
        assert torch.equal(
            fp8gemm.dequantize(*fp8gemm.quantize(x, granularity, **options)), expected
        )


def test_a_chain_of_products_in_which_each_feeds_the_next():
    shift = torch.eye(2048, device="cuda").roll(1, dims=1).to(torch.float8_e4m3fn).t()
    start = exact_case(16, 8, 2048, device="cuda").a
    one = torch.ones((), device="cuda")
    graph, x = torch.cuda.CUDAGraph(), start
    with torch.cuda.graph(graph):
        for _ in range(100):
            x = fp8gemm.scaled_mm(x, shift, one, one)
    graph.replay()
    assert torch.equal(x.float(), start.float().roll(-100, dims=1))
