"""In how many of transformers' architectures the MLP and q, k and v are fused in eager mode.

It needs no GPU. Each architecture that takes token ids or images is shrunk, converted and run. Its
fused result is also compared with that of the same model with every block kept apart.
"""

import argparse
import contextlib
import re
from collections import Counter
from typing import Any

import torch
from shrinking import be_quiet_and_modest, shrunk
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import fp8gemm

QUERIES = re.compile(r"q_proj|query|q|q_lin|wq|to_q|query_proj|q_a_proj")
LAST_OF_MLP = re.compile(
    r"(down_proj|fc2|wo|w2|dense_4h_to_h|mlp\.c_proj|lin2|fc_out|(?<!attention\.)output\.dense)$"
)


def inputs_for(model: Any) -> dict[str, torch.Tensor]:
    if model.main_input_name == "pixel_values":
        size = model.config.image_size
        return {"pixel_values": torch.randn(1, model.config.num_channels, size, size).bfloat16()}
    ids = torch.arange(3, 19).view(2, 8)
    return {"input_ids": ids} | (
        {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    )


def survey(model: Any, inputs: dict[str, torch.Tensor]) -> tuple[dict[str, bool], float]:
    """For each pattern that the model has, whether most of its instances are fused."""

    def run() -> torch.Tensor:
        torch.manual_seed(0)
        return model(**inputs)[0].float()

    fp8gemm.nn.convert(model, "rowwise")
    fused = run()
    rows = [row for row in fp8gemm.nn.report(model).values() if row.recipe]
    ran: set[str] = set()
    for row in rows:
        model.get_submodule(row.name).register_forward_hook(lambda *_, n=row.name: ran.add(n))
    apart = run()
    rows = [row for row in rows if row.name in ran]
    queries = [row for row in rows if QUERIES.fullmatch(row.name.rpartition(".")[2])]
    found = {
        "q, k, v": ["joined" in row.fused for row in queries],
        "mlp": ["mlp" in " ".join(row.fused) for row in rows if LAST_OF_MLP.search(row.name)],
    }
    verdicts = {name: 2 * sum(each) >= len(each) for name, each in found.items() if each}
    return verdicts, float((fused - apart).norm() / apart.norm())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(MODEL_MAPPING_NAMES))
    be_quiet_and_modest()
    counts: Counter[tuple[str, bool]] = Counter()
    for kind in parser.parse_args().kinds:
        model = None
        with contextlib.suppress(Exception):  # Not every one can be shrunk and run like this.
            inputs = inputs_for(wide := shrunk(kind))
            model = wide if wide(**inputs)[0].isfinite().all() else None
        if model is not None:
            try:
                verdicts, error = survey(model, inputs)
            except Exception as fault:
                verdicts, error = {f"FAILED: {fault!r:.200}": False}, 0.0
            counts.update(verdicts.items())
            print(f"{kind:32} {error:.3f} {verdicts}", flush=True)
    for name in sorted({name for name, _ in counts}):
        print(f"{name}: {counts[name, True]} of {counts[name, True] + counts[name, False]}")


if __name__ == "__main__":
    main()
