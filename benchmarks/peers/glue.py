"""Routing, quantisation and top-k sums for peers that run without their engine's CUDA library."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _finish_expert(
    e,
    count,
    sorted_ids,
    block_experts,
    total,
    offsets,
    n,
    E: tl.constexpr,
    EP: tl.constexpr,
    B: tl.constexpr,
    BP: tl.constexpr,
):
    """Writes expert e's padding, block list and offset; returns its first row."""
    every = tl.arange(0, EP)
    blocks = (count + B - 1) // B
    first = tl.sum(tl.where(every < e, blocks, 0))
    mine = tl.sum(tl.where(every == e, count, 0))
    my_blocks = (mine + B - 1) // B
    tl.store(offsets + e, first * B)
    if e == E - 1:
        tl.store(offsets + E, (first + my_blocks) * B)
        tl.store(total, (first + my_blocks) * B)
    if B > 1:
        j = tl.arange(0, BP)
        tl.store(sorted_ids + first * B + mine + j, n, mask=mine + j < my_blocks * B)
        for b in range(0, my_blocks, BP):
            tl.store(block_experts + first + b + j, e, mask=b + j < my_blocks)
    return first * B


@triton.jit(do_not_specialize=["n"])
def _route_small(
    ids,
    sorted_ids,
    block_experts,
    total,
    offsets,
    pos,
    n,
    E: tl.constexpr,
    EP: tl.constexpr,
    B: tl.constexpr,
    BP: tl.constexpr,
    NP: tl.constexpr,
):
    e = tl.program_id(0)
    i = tl.arange(0, NP)
    v = tl.load(ids + i, mask=i < n, other=0)
    count = tl.histogram(v, EP) - tl.where(tl.arange(0, EP) == 0, NP - n, 0)
    start = _finish_expert(e, count, sorted_ids, block_experts, total, offsets, n, E, EP, B, BP)
    mine = (v == e) & (i < n)
    row = start + tl.cumsum(mine.to(tl.int32), 0) - 1
    tl.store(sorted_ids + row, i, mask=mine)
    tl.store(pos + i, row, mask=mine)


@triton.jit(do_not_specialize=["n"])
def _route_count(ids, counts, pos, n, NP: tl.constexpr):
    i = tl.program_id(0) * NP + tl.arange(0, NP)
    v = tl.load(ids + i, mask=i < n, other=0)
    tl.store(pos + i, tl.atomic_add(counts + v, 1, mask=i < n, sem="relaxed"), mask=i < n)


@triton.jit(do_not_specialize=["n"])
def _route_place(
    ids,
    counts,
    sorted_ids,
    block_experts,
    total,
    offsets,
    pos,
    n,
    E: tl.constexpr,
    EP: tl.constexpr,
    B: tl.constexpr,
    BP: tl.constexpr,
    NP: tl.constexpr,
):
    p = tl.program_id(0)
    count = tl.load(counts + tl.arange(0, EP))
    if p < E:
        _finish_expert(p, count, sorted_ids, block_experts, total, offsets, n, E, EP, B, BP)
    else:
        padded = (count + B - 1) // B * B
        i = (p - E) * NP + tl.arange(0, NP)
        v = tl.load(ids + i, mask=i < n, other=0)
        row = tl.gather(tl.cumsum(padded, 0) - padded, v, 0) + tl.load(pos + i, mask=i < n, other=0)
        tl.store(sorted_ids + row, i, mask=i < n)
        tl.store(pos + i, row, mask=i < n)


class Router:
    """Sorts (token, slot) pairs by expert, padding each expert to `block` rows.

    One launch up to 1024 pairs; a fill and two launches above."""

    def __init__(self, topk_ids: Tensor, experts: int, block: int) -> None:
        n = self.n = topk_ids.numel()
        self.experts, self.block = experts, block
        self.rows = triton.cdiv(n + min(n, experts) * (block - 1), block) * block

        def new(size: int, value: int = 0) -> Tensor:
            return torch.full((size,), value, dtype=torch.int32, device=topk_ids.device)

        self.sorted_ids, self.block_experts = new(self.rows, n), new(self.rows // block)
        self.total, self.offsets, self.pos = new(1), new(experts + 1), new(n).view(topk_ids.shape)

    def __call__(self, ids: Tensor) -> "Router":
        n, e, ep = self.n, self.experts, max(32, triton.next_power_of_2(self.experts))
        out = (self.sorted_ids, self.block_experts, self.total, self.offsets, self.pos)
        sizes = (e, ep, self.block, max(32, triton.next_power_of_2(self.block)))
        if n <= 1024:
            _route_small[(e,)](ids, *out, n, *sizes, 128 if n <= 128 else 1024)
        else:
            counts = torch.zeros(ep, dtype=torch.int32, device=ids.device)
            _route_count[(triton.cdiv(n, 256),)](ids, counts, self.pos, n, 256)
            _route_place[(e + triton.cdiv(n, 256),)](ids, counts, *out, n, *sizes, 256)
        return self


@triton.jit(do_not_specialize=["items", "s_row", "s_col"])
def _quant(
    src,
    dst,
    scales,
    pos,
    ids,
    row_experts,
    items,
    s_row,
    s_col,
    W: tl.constexpr,
    GROUP: tl.constexpr,
    GP: tl.constexpr,
    G: tl.constexpr,
    GATED: tl.constexpr,
    COPIES: tl.constexpr,
):
    item = tl.program_id(0) * G + tl.arange(0, G)
    ok = item < items
    row, g = (item // (W // GROUP)).to(tl.int64), item % (W // GROUP)
    if GATED and pos is not None:
        row = tl.load(pos + row, mask=ok, other=0).to(tl.int64)
    j = tl.arange(0, GP)
    col, m = g[:, None] * GROUP + j[None, :], ok[:, None] & (j < GROUP)[None, :]
    if GATED:
        v = tl.load(src + row[:, None] * (2 * W) + col, mask=m, other=0.0).to(tl.float32)
        v *= tl.sigmoid(v) * tl.load(src + row[:, None] * (2 * W) + W + col, mask=m, other=0.0).to(
            tl.float32
        )
    else:
        v = tl.load(src + row[:, None] * W + col, mask=m, other=0.0).to(tl.float32)
    s = tl.maximum(tl.max(tl.abs(v), 1), 1e-10) / 448.0
    q = tl.clamp(v * (1.0 / s)[:, None], -448.0, 448.0).to(tl.float8e4nv)
    if COPIES == 0:
        tl.store(dst + row[:, None] * W + col, q, mask=m)
        tl.store(scales + row * s_row + g * s_col, s, mask=ok)
    else:
        for k in tl.static_range(COPIES):
            to = tl.load(pos + row * COPIES + k, mask=ok, other=0).to(tl.int64)
            tl.store(dst + to[:, None] * W + col, q, mask=m)
            tl.store(scales + to * s_row + g * s_col, s, mask=ok)
            tl.store(row_experts + to, tl.load(ids + row * COPIES + k, mask=ok), mask=ok & (g == 0))


def quantize(
    x: Tensor,
    blockwise: bool,
    gated: bool = False,
    router: Router | None = None,
    ids: Tensor | None = None,
    row_experts: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """e4m3 rows and fp32 scales, after silu(gate) * up if `gated`.

    With a router the result is in its padded order, with M-major scales."""
    width = x.shape[1] // (2 if gated else 1)
    group = 128 if blockwise else width
    rows, groups = router.rows if router else x.shape[0], width // group
    q = x.new_empty((rows, width), dtype=torch.float8_e4m3fn)
    s = x.new_empty((groups, rows) if router else (rows, groups), dtype=torch.float32)
    s = s.T if router else s
    items = (router.n if router and gated else x.shape[0]) * groups
    gp = triton.next_power_of_2(group)
    g = max(1, (2048 if items * gp >= 1 << 20 else 512) // gp)
    _quant[(triton.cdiv(items, g),)](
        x,
        q,
        s,
        router.pos if router else None,
        ids,
        row_experts,
        items,
        *s.stride(),
        width,
        group,
        gp,
        g,
        gated,
        0 if ids is None else ids.shape[1],
        num_warps=8 if gp >= 4096 else 4,
    )
    return q, s


@triton.jit
def _combine(rows, weights, pos, out, H: tl.constexpr, K: tl.constexpr, BH: tl.constexpr):
    t = tl.program_id(0).to(tl.int64)
    h = tl.program_id(1) * BH + tl.arange(0, BH)
    acc = tl.zeros((BH,), tl.float32)
    for k in tl.static_range(K):
        row = t * K + k
        if pos is not None:
            row = tl.load(pos + row).to(tl.int64)
        v = tl.load(rows + row * H + h, mask=h < H, other=0.0).to(tl.float32)
        if weights is not None:
            v *= tl.load(weights + t * K + k)
        acc += v
    tl.store(out + t * H + h, acc.to(tl.bfloat16), mask=h < H)


def combine(
    rows: Tensor, tokens: int, top_k: int, weights: Tensor | None = None, pos: Tensor | None = None
) -> Tensor:
    h = rows.shape[-1]
    out = rows.new_empty((tokens, h))
    _combine[(tokens, triton.cdiv(h, 1024))](rows, weights, pos, out, h, top_k, 1024)
    return out
