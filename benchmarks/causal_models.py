"""How many of transformers' causal architectures are converted, and come back from a save.

It needs no GPU. Each is shrunk, and counts if plain transformers can save and load it twice. It
passes if 85% of the weights of its matrices are converted, embeddings, convolutions and the head
aside, and if the saved folder is the same model with fp8gemm and without.
"""

import argparse
import contextlib
import copy
import io
import tempfile
from typing import Any

import torch
import transformers
from shrinking import be_quiet_and_modest, shrunk
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fp8gemm

AUTO, LEAST_SHARE = transformers.AutoModelForCausalLM, 0.85


def logits(model: Any) -> torch.Tensor:
    return model(input_ids=torch.arange(3, 19).view(2, 8), use_cache=False).logits.float()


def error(found: Any, expected: Any) -> float:
    return float((logits(found) - logits(expected)).norm() / logits(expected).norm())


def reloaded(model: Any, **options: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder, dtype=torch.bfloat16, **options)


def share_converted(model: Any) -> float:
    others = torch.nn.Embedding | torch.nn.modules.conv._ConvNd
    owners = (m for m in model.modules() if not isinstance(m, others))
    matrices = [
        weights
        for owner in owners
        for name, weights in owner.named_parameters(recurse=False)
        if weights.dim() > 1
        and name.endswith(("weight", "proj"))
        and owner is not model.get_output_embeddings()
    ]
    return sum(p.numel() for p in matrices if hasattr(p, "codes")) / sum(map(torch.numel, matrices))


def have_the_same_weights(found: Any, expected: Any) -> bool:
    own, values = (fp8gemm.nn.restore(copy.deepcopy(m)).state_dict() for m in (found, expected))
    return all(torch.equal(own[name].bfloat16(), values[name].bfloat16()) for name in values)


def fault_of(wide: Any, recipe: str) -> str | None:
    model = reloaded(wide, quantization_config=fp8gemm.transformers.Config(recipe))
    if not have_the_same_weights(model, fp8gemm.nn.convert(copy.deepcopy(wide), recipe)):
        return "Config and convert differ"
    # Routers can turn a small difference into a large one, so the weights are what is compared.
    fp8gemm.transformers.install()
    try:
        again = reloaded(model)
    finally:
        fp8gemm.transformers.uninstall()
    if not have_the_same_weights(again, model) or not logits(again).isfinite().all():
        return "it comes back changed"
    if not (off := error(reloaded(model), model)) < max(0.1, 2 * error(model, wide)):
        return f"without fp8gemm it is off by {off:.2f}"
    if (share := share_converted(model)) < LEAST_SHARE:
        reasons = {row.left for row in fp8gemm.nn.report(model).values() if row.recipe is None}
        return f"{share:.0%} is converted: {'; '.join(sorted(map(str, reasons)))}"
    return None


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    parser.add_argument("--recipe", default="rowwise")
    options, faults = parser.parse_args(), []
    be_quiet_and_modest()
    for kind in options.kinds:
        survives = False
        with contextlib.suppress(Exception):  # Not every one can be shrunk and run like this.
            wide = reloaded(first := shrunk(kind, AUTO))
            survives = error(reloaded(wide), first) < 0.05
        try:
            with contextlib.redirect_stderr(io.StringIO()):  # Progress bars.
                fault = fault_of(wide, options.recipe) if survives else "it does not count"
        except Exception as raised:
            fault = f"{raised!r:.200}"
        faults += [fault] * survives
        print(f"{kind:32} {fault or 'ok'}", flush=True)
    print(f"{faults.count(None)} of {len(faults)} pass")


if __name__ == "__main__":
    main()
