"""Makes a tiny model of one of transformers' architectures, from its default settings."""

import copy
import re
import resource
import warnings
from typing import Any

import torch
import transformers

LARGEST = 40_000_000  # Parameters.
SIZES = {
    r"hidden_size|d_model|n_embd|dim|embed_dim|embedding_size|emb_dim|word_embed_proj_dim": 128,
    r"attention_hidden_size|lru_width|(q|kv|o)_lora_rank|hidden_size_per_layer_input": 128,
    r"(.*_)?intermediate_size(_mlp)?|.*ffn_dim|d_ff|n_inner|hidden_dim|.*ffn_hidden_size|dff": 256,
    r"num_(hidden_|decoder_)?layers|n_layers?|(en|de)coder_layers|depth|num_blocks": 4,
    r"num_(attention_|key_value_)?heads|n_heads?|(en|de)coder_attention_heads": 2,
    r"linear_num_(key|value)_heads|index_n_heads|o_groups": 2,
    r"num_experts_per_tok(en)?|moe_(top_?)?k": 2,
    r"head_dim|d_kv|kv_channels": 64,
    r"mamba_(n|num)_heads": 4,
    r"(moe_)?num_(local_)?experts|n_routed_experts": 8,
    r"mamba_d_ssm": 256,
    r"mamba_(d_head|head_dim)": 64,
    r"n_groups?|topk_group|n_shared_experts|mamba_n_groups|first_k_dense_replace": 1,
    r"(src_|tgt_|decoder_|unpadded_)?vocab_size(_per_layer_input)?": 256,
    r"(pad|bos|eos|decoder_start)_token_id": 1,
    r"max_position_embeddings|n_positions": 512,
}
# Some configs have no default for these.
NEEDED = (
    "head_dim",
    "num_key_value_heads",
    "num_experts_per_tok",
    "n_routed_experts",
    "n_shared_experts",
)


def be_quiet_and_modest() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    resource.setrlimit(resource.RLIMIT_AS, (12 << 30, 12 << 30))  # Some have large buffers.


def _smaller(usual: dict[str, Any]) -> dict[str, Any]:
    depth = next((usual[key] for key in ("num_hidden_layers", "num_layers") if usual.get(key)), 0)
    changes: dict[str, Any] = {}
    for key, value in usual.items():
        size = next((size for pattern, size in SIZES.items() if re.fullmatch(pattern, key)), None)
        if size is not None and (type(value) is int or (value is None and key in NEEDED)):
            changes[key] = size
        elif key.endswith("_config") and isinstance(value, dict) and "model_type" in value:
            changes[key] = {"model_type": value["model_type"]} | _smaller(value)
        elif isinstance(value, list) and len(value) == depth > 4:  # One for each layer.
            changes[key] = value[:2] + value[-2:]
    if "qk_rope_head_dim" in usual:  # There it is the rotated part alone.
        changes.pop("head_dim", None)
    return changes


def shrunk(kind: str, auto: Any = transformers.AutoModel) -> Any:
    changes = _smaller(transformers.AutoConfig.for_model(kind).to_dict())
    config = transformers.AutoConfig.for_model(kind, **changes)
    with torch.device("meta"):
        if auto.from_config(copy.deepcopy(config)).num_parameters() > LARGEST:
            raise ValueError("it is still too large")
    torch.manual_seed(0)
    return auto.from_config(config, dtype=torch.bfloat16).eval()
