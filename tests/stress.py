"""Long runs: `python tests/stress.py` with `threads SECONDS`, `shapes COUNT` or `delays ROUNDS`."""

import contextlib
import faulthandler
import itertools
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from cases import MAIN_VARIANTS, exact_case

THREADS = 8
CALLS_PER_SHAPE = 10
HOST_GROWTH_LIMIT = 32 * 2**20


def captured(case):
    """Like `case.run`, but by replaying a graph over an output that was spoilt first."""
    out, graph = case.run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        case.run(out=out.fill_(torch.nan))

    def replay():
        graph.replay()
        return out

    return replay


def calls_for_a_thread(rng, device):
    """Pairs of a call and its right result."""
    calls = []
    for variant, most_rows in itertools.product(MAIN_VARIANTS, (16, 700)):
        shape = rng.randint(1, most_rows), 8 * rng.randint(1, 150), 16 * rng.randint(1, 70)
        case = exact_case(*shape, variant, device)
        runs = [case.run, captured(case)] if device == "cuda" else [case.run]
        calls += [(run, case.rounded(case.exact())) for run in runs]
    return calls


def mix_on_threads(seconds, device):
    """How many calls all threads made, and how many of them were wrong."""
    on_gpu = device == "cuda"
    repertoires = [calls_for_a_thread(random.Random(seed), device) for seed in range(THREADS)]
    if on_gpu:
        torch.cuda.synchronize()

    def work(seed):
        rng, end, rounds = random.Random(seed), time.monotonic() + seconds, 0
        with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
            wrong = torch.zeros((), dtype=torch.int64, device=device)
            while rounds == 0 or time.monotonic() < end:
                run, expected = rng.choice(repertoires[seed])
                wrong += (run() != expected).any()  # No synchronisation, so streams overlap.
                rounds += 1
            return rounds, wrong.item()

    with ThreadPoolExecutor(THREADS) as pool:
        return tuple(map(sum, zip(*pool.map(work, range(THREADS)), strict=True)))


def memory_in_use(device):
    # The kernel libraries allocate no device memory, so torch sees all of it.
    on_device = torch.cuda.memory_reserved() if device == "cuda" else 0
    return psutil.Process().memory_info().rss, on_device


def growth_over_shapes(count, device):
    """Host and device bytes gained over `count` distinct shapes, once a third have run."""
    whole = exact_case(250, 400, 16 * (1 + count // 100_000), device=device, bias=None)
    sizes = itertools.product(range(1, 251), range(1, 401), range(16, whole.a.shape[1] + 1, 16))
    for done, (m, n, k) in enumerate(random.Random(0).sample(list(sizes), count)):
        if done == count // 3:
            before = memory_in_use(device)
        case = whole.but(
            a=whole.a[:m, :k],
            b=whole.b[:k, :n],
            scale_a=whole.scale_a[:m],
            scale_b=whole.scale_b[:, :n],
        )
        for _ in range(CALLS_PER_SHAPE):
            case.run()
    return tuple(now - then for now, then in zip(memory_in_use(device), before, strict=True))


def with_random_delays(rounds):
    """The sanitizers' calls, on kernels whose warps dawdle at every barrier. A wrong one raises."""
    os.environ["FP8GEMM_RANDOM_DELAYS"] = "1"
    import sanitize

    for seed in range(rounds):
        faulthandler.dump_traceback_later(3600 if seed == 0 else 300, exit=True)
        torch.manual_seed(seed)
        sanitize.main(own=True)


def main(kind, amount):
    device, amount = "cuda" if torch.cuda.is_available() else "cpu", int(amount)
    if kind == "threads":
        faulthandler.dump_traceback_later(amount + 300, exit=True)  # A hang fails the run.
        calls, wrong = mix_on_threads(amount, device)
        print(f"{calls} calls from {THREADS} threads on {device}; {wrong} wrong")
        sys.exit(wrong > 0)
    if kind == "shapes":
        host, on_device = growth_over_shapes(amount, device)
        print(
            f"{amount * CALLS_PER_SHAPE} calls over {amount} shapes on {device}; the last two "
            f"thirds added {host / 2**20:.1f} MiB on the host and {on_device / 2**20:.1f} on a GPU"
        )
        sys.exit(host > HOST_GROWTH_LIMIT or on_device > 0)
    if kind == "delays":
        sys.exit(with_random_delays(amount))
    sys.exit(__doc__)


if __name__ == "__main__":
    main(*sys.argv[1:])
