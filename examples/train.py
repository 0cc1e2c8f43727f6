"""Trains a small Llama and a small mixture of experts on the bytes of Python's standard library, in
bf16 and in FP8.

It needs transformers, and is slow without a GPU.
"""

import itertools
import statistics
import sysconfig
from pathlib import Path

import torch
import transformers

import fp8gemm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, BATCH, LENGTH = 300, 16, 128
SIZES = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "dense": transformers.LlamaConfig(**SIZES, intermediate_size=768),
    "experts": transformers.Qwen3MoeConfig(
        **SIZES,
        num_key_value_heads=4,
        moe_intermediate_size=256,
        num_experts=8,
        num_experts_per_tok=2,
    ),
}


def losses(
    config: transformers.PreTrainedConfig, text: torch.Tensor, recipe: str | None
) -> list[float]:
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE)
    if recipe is not None:
        fp8gemm.nn.convert(model, recipe, training=True)
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
    places = torch.randint(len(text) - LENGTH, (STEPS, BATCH, 1)) + torch.arange(LENGTH)
    found = []
    for batch in text[places].long().to(DEVICE):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(batch, labels=batch).loss
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        found.append(loss.detach())
    return torch.stack(found).tolist()


def main() -> None:
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    print("mean loss over each 50 steps")
    for name, recipe in itertools.product(MODELS, (None, "rowwise", "blockwise")):
        curve = losses(MODELS[name], text, recipe)
        means = (statistics.mean(curve[start : start + 50]) for start in range(0, STEPS, 50))
        print(f"{name:10}{recipe or 'bf16':10}", *(f"{mean:.3f}" for mean in means))


if __name__ == "__main__":
    main()
