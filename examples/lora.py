"""Fine-tunes a pretrained model with LoRA on Python's reference, in bf16 and on frozen FP8 weights.

It needs transformers and peft, and downloads the model that is named on the command line.
"""

import sys
from pydoc_data.topics import topics

import peft
import torch
import transformers

import fp8gemm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS, HELD_OUT, LENGTH = 30, 4, 256


def held_out_losses(name: str, recipe: str | None, windows: torch.Tensor) -> list[float]:
    """Before training, and after every ten steps."""
    config = {"quantization_config": fp8gemm.transformers.Config(recipe)} if recipe else {}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.bfloat16, device_map=DEVICE, **config
    )
    torch.manual_seed(0)
    adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=False)
    optimiser = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    found = []
    for step, window in enumerate(windows[HELD_OUT:, None]):
        if step % 10 == 0:
            with torch.no_grad():
                found.append(float(model(windows[:HELD_OUT], labels=windows[:HELD_OUT]).loss))
        model(window, labels=window).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    return found


def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct") -> None:
    tokens = transformers.AutoTokenizer.from_pretrained(name)(" ".join(topics.values())).input_ids
    windows = torch.tensor(tokens[: len(tokens) // LENGTH * LENGTH]).view(-1, LENGTH)
    order = torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))
    windows = windows[order[: HELD_OUT + STEPS + 1]].to(DEVICE)
    for recipe in (None, "rowwise"):
        losses = held_out_losses(name, recipe, windows)
        print(f"{recipe or 'bf16':10}", *(f"{loss:.3f}" for loss in losses), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
