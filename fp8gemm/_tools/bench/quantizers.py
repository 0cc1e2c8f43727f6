"""Times the quantisers against a device copy, and against the same maths under torch.compile."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from rich.table import Table
from torch import Tensor

from ..._formats.granularities import BY_NAME, MICRO_BLOCKS
from ..._formats.request import Request
from ..._ops.quantize.calls import quantize
from ..._support.layout import ceil_div
from .timing import Call, Timer, copy_bandwidth

_ROTATION_BYTES = 256 * 2**20
_MOST_COPIES = 64  # Small activations come from L2 in a model too.

_GRANULARITIES = [name for name in BY_NAME if name not in MICRO_BLOCKS]


class Case(NamedTuple):
    granularity: str
    rows: int
    k: int
    transposed: bool

    @property
    def bytes_moved(self) -> int:
        """bf16 in and FP8 out. A tensorwise scale has to be found in a pass of its own."""
        return self.rows * self.k * (5 if self.granularity == "tensorwise" else 3)


CASES = [
    *(Case(g, 16384, 8192, t) for g, t in itertools.product(_GRANULARITIES, (False, True))),
    *(Case(g, m, 4096, False) for g, m in itertools.product(_GRANULARITIES[:3], (32, 1024))),
]


def contenders(case: Case) -> tuple[list[Call], int]:
    """Ours and the compiled call, both checked, and the number of calls in a rotation."""
    count = min(ceil_div(_ROTATION_BYTES, 2 * case.rows * case.k) + 1, _MOST_COPIES)
    shape = (case.k, case.rows) if case.transposed else (case.rows, case.k)
    stored = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(count))
    inputs = [x.t() if case.transposed else x for x in stored]
    torch.compiler.reset()
    compiled = torch.compile(_plain, dynamic=False, fullgraph=True)
    calls: list[Call] = [
        lambda i: quantize(inputs[i % count], case.granularity)[0],
        lambda i: compiled(inputs[i % count], case.granularity)[0],
    ]
    ours, theirs = (torch.as_tensor(call(0)).view(torch.uint8) for call in calls)
    if (ours != theirs).float().mean() > 0.01:  # Compiled code rounds its reciprocals differently.
        raise RuntimeError(f"the quantisers disagree on {case}; please report this")
    return calls, count


def rows() -> Iterator[tuple[str, ...]]:
    bandwidth, timer = copy_bandwidth(), Timer()
    for case in CASES:
        ours, theirs = timer.microseconds(*contenders(case))
        share = case.bytes_moved / ours / bandwidth
        shape = f"{case.rows}x{case.k}{', transposed' if case.transposed else ''}"
        yield case.granularity, shape, f"{ours:.1f}", f"{theirs:.1f}", f"{share:.0%}"


def table(card: str) -> Table:
    headers = ("granularity", "shape", "fp8gemm, us", "torch.compile, us", "of copy bandwidth")
    result = Table(*headers, title=f"Quantising bf16 to e4m3 on {card}")
    for row in rows():
        result.add_row(*row)
    return result


def _plain(x: Tensor, granularity: str) -> tuple[Tensor, Tensor]:
    request = Request(granularity)
    height, width = (size or whole for size, whole in zip(request.format[1:], x.shape, strict=True))
    blocks = x.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    scale, inverse = request.scale_for(blocks.abs().amax((1, 3), keepdim=True))
    data = (blocks * inverse).clamp(-448, 448).to(request.dtype)
    return data.contiguous().view(x.shape), scale
