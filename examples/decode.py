"""Times one decoding step of a Llama with the sizes of Llama 3 8B, under a CUDA graph.

It needs a GPU with 48 GB, and transformers. The weights are random.
"""

import copy
import statistics
from collections.abc import Callable

import torch
import transformers
from torch import Tensor

import fp8gemm

CONTEXT = 256
CONFIG = transformers.LlamaConfig(
    vocab_size=128256, hidden_size=4096, intermediate_size=14336, num_key_value_heads=8
)


class Cache:
    """One layer's keys and values, with the new token always in the last place."""

    def __init__(self, batch: int) -> None:
        shape = (2, batch, CONFIG.num_key_value_heads, CONTEXT, CONFIG.head_dim)
        self.both = torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    def update(self, key: Tensor, value: Tensor, *_: object) -> tuple[Tensor, Tensor]:
        self.both[0, :, :, -1:], self.both[1, :, :, -1:] = key, value
        return self.both[0], self.both[1]


def step_of(model: torch.nn.Module, batch: int) -> Callable[[], Tensor]:
    tokens = torch.arange(batch, device="cuda")[:, None]
    caches = [Cache(batch) for _ in model.model.layers]

    def step() -> Tensor:
        hidden = model.model.embed_tokens(tokens)
        rotation = model.model.rotary_emb(hidden, torch.full_like(tokens, CONTEXT - 1))
        for layer, cache in zip(model.model.layers, caches, strict=True):
            hidden = layer(hidden, position_embeddings=rotation, past_key_values=cache)
        return model.lm_head(model.model.norm(hidden))

    return step


def milliseconds(step: Callable[[], Tensor]) -> float:
    assert step().isfinite().all()
    graph, marks = torch.cuda.CUDAGraph(), [torch.cuda.Event(enable_timing=True) for _ in range(12)]
    with torch.cuda.graph(graph):
        step()
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))


def report(label: str, model: torch.nn.Module) -> None:
    times = [f"{milliseconds(step_of(model, n)):.2f} ms at batch {n}" for n in (1, 32)]
    print(f"{label:22}{', '.join(times)}")


@torch.no_grad()
def main() -> None:
    with torch.device("cuda"):
        wide = transformers.AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
    report("bf16", wide)
    for recipe in ("rowwise", "blockwise"):
        report(f"fp8gemm, {recipe}", fp8gemm.nn.convert(copy.deepcopy(wide), recipe))


if __name__ == "__main__":
    main()
