"""Our kernels order memory by the PTX memory model, whatever a compiler does."""

import re
import subprocess

from cases import BLOCKWISE

from fp8gemm._core.build import toolchain
from fp8gemm._core.config import Config
from fp8gemm._core.kernels import ARCHITECTURES
from fp8gemm._core.kernels.instance import Kernel
from fp8gemm._support.paths import SOURCES

# In CUTLASS 4.2.0 these have no memory clobber.
UNORDERED = (
    r"ClusterBarrier|ClusterTransactionBarrier|NamedBarrier|fence_view_async|tma_store_fence"
    r"|fence_barrier_init|cpasync_barrier_arrive|cp_async_wait|cluster_(wait|arrive|sync)\("
)
ORDERING = r"mbarrier|fence\.|barrier\.cluster|bar\.sync|cp\.async|st\.async|griddepcontrol\.wait"


def test_no_compiler_may_move_an_access_across_a_barrier():
    statements = []
    for path in SOURCES.rglob("*.cuh"):
        assert not re.search(UNORDERED, path.read_text()), path
        statements += re.findall(r"(?s)asm volatile\(.*?(?:\);|\"memory\"\))", path.read_text())
    ordering = [statement for statement in statements if re.search(ORDERING, statement)]
    assert len(ordering) > 10 and all('"memory"' in statement for statement in ordering)


def test_signals_between_blocks_have_the_scope_of_the_cluster(tmp_path):
    kernel = Kernel.serving(ARCHITECTURES["sm90"], BLOCKWISE, Config((64, 16, 128)))
    (tmp_path / "kernel.cu").write_text(kernel.source)
    nvcc = toolchain.find_compiler(kernel.arch.oldest_nvcc).path
    flags = ["-std=c++17", "--expt-relaxed-constexpr", "-arch=compute_90a", "--ptx"]
    folders = [f"-I{SOURCES}", f"-I{toolchain.cutlass_include()}"]
    subprocess.run([nvcc, *flags, *folders, "kernel.cu"], cwd=tmp_path, check=True)
    ptx = (tmp_path / "kernel.ptx").read_text()
    remote = re.findall(r"mbarrier\.arrive\S*shared::cluster", ptx)
    assert remote and all(".cluster.shared" in arrival for arrival in remote)
    assert re.search(r"fence\.release\S*\.cluster;", ptx.replace("mbarrier_init", ""))
    assert re.search(r"try_wait\S*\.cluster.*fence\.acquire\S*\.cluster;", ptx)
