"""In how many of transformers' architectures the MLP and q, k and v are fused in eager mode.

It needs no GPU. Each architecture that takes token ids or images is shrunk, converted and run. Its
fused result is also compared with that of the same model with every block kept apart.
"""

import argparse
import contextlib
import re
import resource
import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import fp8gemm

LARGEST = 40_000_000  # Parameters.
SIZES = {
    r"hidden_size|d_model|n_embd|dim|embed_dim|embedding_size|emb_dim": 64,
    r"intermediate_size|.*ffn_dim|d_ff|n_inner|hidden_dim|.*_intermediate_size|ffn_hidden_size": 96,
    r"num_(hidden_|decoder_)?layers|n_layers?|(en|de)coder_layers": 2,
    r"num_(attention_|key_value_)?heads|n_heads?|(en|de)coder_attention_heads": 2,
    r"head_dim|d_kv|kv_channels": 32,
    r"num_(local_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok": 4,
}
QUERIES = re.compile(r"q_proj|query|q|q_lin|wq|to_q|query_proj|q_a_proj")
LAST_OF_MLP = re.compile(
    r"(down_proj|fc2|wo|w2|dense_4h_to_h|mlp\.c_proj|lin2|fc_out|(?<!attention\.)output\.dense)$"
)


def shrunk(kind: str) -> Any:
    usual = transformers.AutoConfig.for_model(kind).to_dict()
    changes = {
        key: size
        for pattern, size in SIZES.items()
        for key, value in usual.items()
        if re.fullmatch(pattern, key) and type(value) is int
    }
    config = transformers.AutoConfig.for_model(kind, **changes)
    with torch.device("meta"):
        if transformers.AutoModel.from_config(config).num_parameters() > LARGEST:
            raise ValueError("it is still too large")
    return transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()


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
    fused = fp8gemm.nn.convert(model, "rowwise")(**inputs)[0].float()
    rows = [row for row in fp8gemm.nn.report(model).values() if row.recipe]
    ran: set[str] = set()
    for row in rows:
        model.get_submodule(row.name).register_forward_hook(lambda *_, n=row.name: ran.add(n))
    apart = model(**inputs)[0].float()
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
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_AS, (12 << 30, 12 << 30))  # Some have large buffers.
    counts: Counter[tuple[str, bool]] = Counter()
    for kind in parser.parse_args().kinds:
        torch.manual_seed(0)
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
