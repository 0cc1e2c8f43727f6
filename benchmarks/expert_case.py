"""The inputs of one timed mixture-of-experts layer, its reference result, and how it is timed."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import fp8gemm

# From expert ids to the summed output.
Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Sizes:
    experts: int
    top_k: int
    hidden: int
    width: int  # Of an expert, on one GPU.


@dataclass(frozen=True, eq=False)
class Weights:
    """(experts, N, K), packed if FP4. Microscales are in rows, not swizzled."""

    data: Tensor
    scale: Tensor

    @classmethod
    def random(cls, experts: int, n: int, k: int, recipe: str) -> "Weights":
        granularity = "128x128" if recipe == "blockwise" else recipe.removesuffix("-fp8")
        datas, scales = [], []
        overall = torch.ones((), device="cuda") if recipe == "nvfp4" else None
        for _ in range(experts):
            wide = torch.randn(n, k, device="cuda") / k**0.5
            data, scale = fp8gemm.quantize(wide, granularity, global_scale=overall)
            if scale.dtype != torch.float32:
                scale = fp8gemm.unswizzle_scales(scale, n, k // (16 if recipe == "nvfp4" else 32))
            datas.append(data)
            scales.append(scale)
        return cls(_stacked(datas), _stacked(scales))

    @functools.cached_property
    def our_scale(self) -> Tensor:
        if self.scale.dtype == torch.float32:
            return self.scale
        return _stacked([fp8gemm.swizzle_scales(rows) for rows in self.scale])

    def values(self, expert: int) -> Tensor:
        return fp8gemm.dequantize(self.data[expert], self.our_scale[expert])


def _stacked(parts: list[Tensor]) -> Tensor:
    return torch.stack([part.contiguous().view(torch.uint8) for part in parts]).view(parts[0].dtype)


def activations_of(recipe: str) -> str | None:
    return "fp8" if recipe.endswith("-fp8") else None


@dataclass(frozen=True, eq=False)
class Case:
    sizes: Sizes
    recipe: str
    gate_up: Weights
    down: Weights
    x: Tensor
    ids: Tensor
    shares: Tensor

    @property
    def blockwise(self) -> bool:
        return self.recipe == "blockwise"

    @property
    def activation(self) -> str:
        return "swiglu_oai" if "fp4" in self.recipe else "silu"

    @functools.cached_property
    def routings(self) -> list[Tensor]:
        """Shifted ids, so that few tokens do not find their weights in L2."""
        experts, count = self.sizes.experts, 8 if len(self.x) < 1024 else 2
        return [((self.ids + turn * experts // 8) % experts).int() for turn in range(count)]

    def reference(self, tokens: slice) -> Tensor:
        """FP32, with unquantised activations. Layers that quantise them are about 5% away."""
        x, ids, shares = self.x[tokens].float(), self.routings[0][tokens], self.shares[tokens]
        total = torch.zeros_like(x)
        for expert in ids.unique().tolist():
            token, slot = torch.where(ids == expert)
            gate, up = (x[token] @ self.gate_up.values(expert).T).chunk(2, 1)
            if self.activation == "silu":
                inner = gate * gate.sigmoid() * up
            else:
                gate = gate.clamp(max=7)
                inner = gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
            total.index_add_(
                0, token, inner @ self.down.values(expert).T * shares[token, slot, None]
            )
        return total

    def race(self, layers: Sequence[Layer], rounds: int = 8) -> list[float]:
        """Microseconds a layer. Contenders take turns, each replaying one graph of all routings."""
        graphs = [self._capture(layer) for layer in layers]
        spans: list[list[Sequence[torch.cuda.Event]]] = [[] for _ in graphs]
        for turn in range(rounds):
            for place in range(len(graphs)):
                index = (turn + place) % len(graphs)
                start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
                graphs[index].replay()
                start.record()
                graphs[index].replay()
                end.record()
                spans[index].append((start, end))
        torch.cuda.synchronize()
        medians = (statistics.median(a.elapsed_time(b) for a, b in own[1:]) for own in spans)
        return [1000 * median / len(self.routings) for median in medians]

    def _capture(self, layer: Layer) -> torch.cuda.CUDAGraph:
        for ids in self.routings:
            layer(ids)
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            try:
                for ids in self.routings:
                    layer(ids)
            finally:
                graph.capture_end()
        return graph


def route(tokens: int, sizes: Sizes, skewed: bool) -> tuple[Tensor, Tensor]:
    """Ids and shares. Skewed routing draws experts with weights of 1, 1/2, 1/3 and so on."""
    rank = torch.randperm(sizes.experts, device="cuda") + 1.0
    odds = 1 / rank if skewed else torch.ones_like(rank)
    ids = torch.multinomial(odds.expand(tokens, -1), sizes.top_k)
    return ids.int(), torch.randn(ids.shape, device="cuda").softmax(1)
