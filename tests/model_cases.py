"""Tiny models, and an oracle for checkpoints that shares no code with the loader."""

import copy
import json

import pytest
import torch
from cases import relative_error, spread
from safetensors.torch import load_file, save_file

import fp8gemm

transformers = pytest.importorskip("transformers")
ACTIVATION_ERROR = 0.08  # Only activations are rounded anew, in five products in a row.
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
RECIPES = ("tensorwise", "rowwise", "blockwise", "mxfp8", "mxfp4", "nvfp4")
FILTERS = {
    "default": None,
    "all": lambda layer, name: True,
    "some": lambda layer, name: not name.endswith(("0.self_attn.k_proj", "0.mlp.experts", "head")),
}

SIZES = {
    **{"vocab_size": 96, "hidden_size": 256, "num_hidden_layers": 1, "intermediate_size": 384},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64},
    **{"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
}
# Every token takes every expert, so that rounding cannot change the routing.
_LOCAL = {"num_local_experts": 2, "num_experts_per_tok": 2}
_KINDS = {
    "llama": {"attention_bias": True},
    "mixtral": _LOCAL,
    "gpt_oss": {**_LOCAL, "intermediate_size": 128},
    "llama4_text": {**_LOCAL, "intermediate_size_mlp": 384},
    "qwen3_moe": {"moe_intermediate_size": 256, "num_experts": 2, "num_experts_per_tok": 2},
    "qwen2_moe": {
        **{"moe_intermediate_size": 256, "num_experts": 2, "num_experts_per_tok": 2},
        "shared_expert_intermediate_size": 128,
    },
    "deepseek_v3": {
        **{"moe_intermediate_size": 128, "n_routed_experts": 2, "num_experts_per_tok": 2},
        **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0, "num_key_value_heads": 4},
        **{"q_lora_rank": 128, "kv_lora_rank": 128, "head_dim": 32, "qk_rope_head_dim": 32},
        **{"qk_nope_head_dim": 32, "v_head_dim": 64},
    },
}
_ROUTED = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
_KINDS |= {
    "deepseek_v4": {
        **{**_ROUTED, "num_key_value_heads": 1, "q_lora_rank": 128, "swiglu_limit": 0.5},
        **{"o_groups": 2, "o_lora_rank": 128, "index_n_heads": 2, "index_head_dim": 64},
    },
    "nemotron_h": {
        **{**_ROUTED, "layers_block_type": ["attention", "moe"], "num_hidden_layers": 2},
        **{"moe_shared_expert_intermediate_size": 128, "n_group": 1, "topk_group": 1},
    },
    "step3p7": {
        **{**_ROUTED, "share_expert_dim": 128, "swiglu_limits": [0.5]},
        **{"mlp_layer_types": ["sparse"], "num_sliding_attention_heads": 4, "sliding_window": 8},
    },
    "granitemoe": _LOCAL,
    "minimax_m2": _LOCAL,
    "qwen3_5_moe_text": {
        **{**_KINDS["qwen2_moe"], "layer_types": ["linear_attention", "full_attention"]},
        **{"num_hidden_layers": 2, "linear_num_key_heads": 1, "linear_num_value_heads": 2},
    },
}
_VISION = {"hidden_size": 32, "intermediate_size": 32}
_VISION_KINDS = {
    "gemma3": {**_VISION, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32},
    "step3p7": {**_VISION, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 56},
    "qwen2_5_vl": {**_VISION, "depth": 1, "num_heads": 2, "out_hidden_size": 256},
}


def auto_class(config):
    has_vision = config.model_type in _VISION_KINDS
    return getattr(transformers, "AutoModelFor" + ("ImageTextToText" if has_vision else "CausalLM"))


def tiny(kind="llama", **changes):
    sizes = {**SIZES, **_KINDS.get(kind, {}), **changes}
    if kind in _VISION_KINDS:
        sizes = {"text_config": sizes, "vision_config": _VISION_KINDS[kind]}
    if kind == "gemma3":
        sizes["mm_tokens_per_image"] = 4
    if kind == "qwen2_5_vl":
        rotation = {"rope_type": "default", "mrope_section": [8, 12, 12], "rope_theta": 1e4}
        sizes["text_config"]["rope_parameters"] = rotation
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(sizes))
    model = auto_class(config).from_config(config, dtype=torch.bfloat16).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if name.endswith("bias") and "proj" in name:
                weight.normal_(0, 0.1)
            elif "proj" in name and weight.dim() > 1:  # So that scales differ from block to block.
                weight[..., 128:, :] *= 2
                weight[..., 128:] *= 0.6
    return model


def logits(model, device=None):
    ids = torch.arange(48, device=device or model.device).view(2, 24)
    with torch.no_grad():
        return model(ids, use_cache=False).logits.double().cpu()


def pretrained(folder, **options):
    return auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, **options
    )


def edit(folder, change=None, **settings):
    """`change` may alter the dictionary of tensors, and `settings` join the quantization_config."""
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    if change:
        change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = config.get("quantization_config", {}) | settings
    (folder / "config.json").write_text(json.dumps(config))


def write(model, folder, settings, granularity, suffix="_scale", extra=None, dtype=torch.float32):
    """Quantises the language model's projections in the file that transformers saves."""

    def quantize(tensors):
        for key in [
            k for k in tensors if "proj.weight" in k or "mqa.weight" in k or ".experts." in k
        ]:
            if "vis" not in key:
                tensors[key], scale = fp8gemm.quantize(tensors[key], granularity)
                tensors[key + suffix] = scale.to(dtype).contiguous()
                tensors |= {key.replace("weight", n): v.clone() for n, v in (extra or {}).items()}

    model.save_pretrained(folder)
    edit(folder, quantize, **settings)


def _wide(tensors, key, name):
    data, layer = tensors[key], name.removesuffix(".weight")
    scale = next(tensors[k] for s in ("_scale", "_scale_inv") if (k := name + s) in tensors)
    if data.dtype == torch.uint8:
        data = FP4_VALUES[torch.stack([data & 15, data >> 4], -1).flatten(-2).long()]
    if scale.dtype in (torch.uint8, torch.float8_e4m3fn):
        scale = 2.0 ** (scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()
        factor = tensors.get(f"{layer}.weight_scale_2", 1)
        factor = factor * tensors.get(f"{layer}.weight_global_scale", torch.ones(1)).reciprocal()
        return data.float() * scale.repeat_interleave(data.shape[1] // scale.shape[1], 1) * factor
    return (data.double() * spread(scale.float(), *data.shape[-2:])).float()


def dequantised(folder):
    """The same model through transformers' own loader, with plain weights."""
    tensors = load_file(folder / "model.safetensors")
    if any(key.endswith("_blocks") for key in tensors):
        fp8gemm.transformers.uninstall()
        settings = transformers.Mxfp4Config(dequantize=True)
        return pretrained(folder, quantization_config=settings, dtype=torch.float32)
    for key in [key for key in tensors if key.endswith("proj_scale_inv")]:  # All experts' at once.
        owner, _, name = key.rpartition(".")
        parts = ["gate_proj", "up_proj"] if name.startswith("gate") else ["down_proj"]
        for expert, scales in enumerate(tensors[key]):
            for part, scale in zip(parts, scales.chunk(len(parts)), strict=True):
                tensors[f"{owner}.{expert}.{part}.weight_scale"] = scale
    plain = {}
    for key in (key for key in tensors if "_scale" not in key and "zero" not in key):
        name = key.removesuffix("_packed")
        plain[name] = _wide(tensors, key, name) if tensors[key].itemsize == 1 else tensors[key]
    (target := folder / "plain").mkdir(exist_ok=True)
    config = json.loads((folder / "config.json").read_text())
    config.pop("quantization_config", None)
    (target / "config.json").write_text(json.dumps(config))
    save_file(plain, target / "model.safetensors")
    return pretrained(target, dtype=torch.float32)


def assert_is_the_checkpoint(model, folder):
    """Every weight has its value there, and the logits are those of these values."""
    reference = dequantised(folder)
    found = fp8gemm.nn.restore(copy.deepcopy(model).to("cpu", torch.float32)).state_dict()
    assert found.keys() == reference.state_dict().keys()
    for name, expected in reference.state_dict().items():
        assert torch.equal(found[name], expected), name
    assert relative_error(logits(model), logits(reference)) < ACTIVATION_ERROR


def quantised_layers(model):
    kinds = fp8gemm.nn.Linear | fp8gemm.nn.Experts
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


def unfused(model):
    """Any hook on a block's layers has it run as it was written."""
    model = copy.deepcopy(model)
    for layer in quantised_layers(model).values():
        layer.register_forward_hook(lambda *_: None)
    return model


def blank(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        return auto_class(config).from_config(config, dtype=torch.bfloat16).eval()
