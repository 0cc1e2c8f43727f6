"""Host time per eager call, beside PyTorch's: `python benchmarks/host.py`."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterable

import torch

import fp8gemm

BF16 = torch.bfloat16


def microseconds(calls: Iterable[Callable[[], object]]) -> list[float]:
    spans = []
    for call in calls:
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        spans.append((time.perf_counter() - start) * 1e6)
    return spans


def repeated(calls: dict[str, Callable[[], object]], count: int = 400) -> dict[str, float]:
    """Contenders take turns. `count` stays below the depth of the launch queue."""
    spans: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(15):
        for name, call in calls.items():
            spans[name] += microseconds([lambda call=call: [call() for _ in range(count)]])
    return {name: statistics.median(times) / count for name, times in spans.items()}


def show(label: str, times: dict[str, float]) -> None:
    ours, theirs = times["fp8gemm"], times["torch"]
    print(f"{label:34} {ours:7.1f} us against {theirs:7.1f}: {ours / theirs:.2f}")


@torch.no_grad()
def main() -> None:
    wide = torch.nn.Linear(256, 256, bias=False, device="cuda", dtype=BF16)
    layers = {"torch": wide, "fp8gemm": fp8gemm.nn.convert(copy.deepcopy(wide), "rowwise")}
    x = torch.randn(1, 1, 256, device="cuda", dtype=BF16)
    show("a layer's call", repeated({n: functools.partial(f, x) for n, f in layers.items()}))

    (a, scale_a), (w, scale_w) = (
        fp8gemm.quantize(torch.randn(rows, 4096, device="cuda"), "rowwise") for rows in (3000, 4096)
    )
    products = {"torch": torch._scaled_mm, "fp8gemm": fp8gemm.scaled_mm}

    def product(name: str, m: int, n: int = 4096, k: int = 4096) -> Callable[[], object]:
        operands = (a[:m, :k], w[:n, :k].t(), scale_a[:m], scale_w[:n].t())
        return functools.partial(products[name], *operands, out_dtype=BF16)

    show("a repeated product", repeated({name: product(name, 16, 1024, 512) for name in products}))
    for label, first in (("a new M", 7), ("a new M, near earlier ones", 6)):
        spans = {
            name: microseconds([product(name, m) for m in range(first, 3000, 7)])
            for name in products
        }
        for average in (statistics.median, statistics.mean):
            show(f"{label}, {average.__name__}", {name: average(t) for name, t in spans.items()})

    weights = (torch.randn(64, *shape, device="cuda") for shape in ((512, 1024), (1024, 256)))
    experts = fp8gemm.nn.Experts.quantized(*weights, "blockwise")
    fp8gemm.warm_up(experts)
    x = torch.randn(3000, 1024, device="cuda", dtype=BF16)
    shares, ids = torch.rand(3000, 64, device="cuda").topk(4)
    for label, first in (("experts, a new T", 7), ("experts, near earlier ones", 6)):
        calls = (
            functools.partial(experts, x[:t], ids[:t], shares[:t]) for t in range(first, 3000, 7)
        )
        times = microseconds(list(calls))
        median, mean = statistics.median(times), statistics.mean(times)
        print(f"{label:34} {median:7.1f} us, and a mean of {mean:.1f}")


if __name__ == "__main__":
    main()
