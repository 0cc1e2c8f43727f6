"""Tiny checkpoints in each format load, and give the logits of their dequantised weights."""

import copy
import json

import pytest
import torch
from cases import relative_error, spread
from safetensors.torch import load_file, save_file

import fp8gemm
from fp8gemm.nn._experts import Experts

transformers = pytest.importorskip("transformers")
SIZES = {"vocab_size": 96, "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
ACTIVATION_ERROR = 0.08  # Only activations are rounded anew, in five products in a row.


def tiny(kind="llama", **changes):
    experts = {"num_experts_per_tok": 2, "num_key_value_heads": 2}
    sizes = {
        "llama": {"intermediate_size": 320, "attention_bias": True},
        "mixtral": dict(intermediate_size=320, num_local_experts=2, **experts),
        "qwen3_moe": dict(moe_intermediate_size=256, num_experts=2, **experts),
    }[kind]
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **sizes, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "proj" in name and weight.dim() > 1:  # So that scales differ from block to block.
                weight[..., 128:, :] *= 2
                weight[..., 128:] *= 0.6
    return model


def logits(model):
    with torch.no_grad():
        return model(torch.arange(48, device=model.device).view(2, 24)).logits.double()


def write(model, folder, settings, granularity, suffix="_scale", extra=None, dtype=torch.float32):
    """Quantises the projections in the file that transformers saves."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if "proj.weight" in key or ".experts." in key]:
        tensors[key], scale = fp8gemm.quantize(tensors[key], granularity)
        tensors[key + suffix] = scale.to(dtype).contiguous()
        tensors.update(
            {key.replace("weight", name): v.clone() for name, v in (extra or {}).items()}
        )
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": settings}))


def dequantised(folder):
    """The same model through transformers' own loader, with plain weights."""
    tensors = load_file(folder / "model.safetensors")
    for key in [key for key in tensors if key.endswith("proj_scale_inv")]:  # All experts' at once.
        owner, _, name = key.rpartition(".")
        parts = ["gate_proj", "up_proj"] if name.startswith("gate") else ["down_proj"]
        for expert, scales in enumerate(tensors[key]):
            for part, scale in zip(parts, scales.chunk(len(parts)), strict=True):
                tensors[f"{owner}.{expert}.{part}.weight_scale"] = scale
    plain = {key: t for key, t in tensors.items() if "scale" not in key and "zero" not in key}
    for key, weight in plain.items():
        if weight.dtype == torch.float8_e4m3fn:
            scale = tensors.get(f"{key}_scale", tensors.get(f"{key}_scale_inv")).float()
            plain[key] = (weight.double() * spread(scale, *weight.shape[-2:])).float()
    (target := folder / "plain").mkdir()
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (target / "config.json").write_text(json.dumps(config))
    save_file(plain, target / "model.safetensors")
    return transformers.AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)


def assert_loads(folder, blank):
    model = fp8gemm.nn.load_checkpoint(blank, folder)
    reference = dequantised(folder)
    state = model.state_dict()
    for name, expected in reference.state_dict().items():
        weight = state[name].cpu().double()
        if "proj" in name and weight.dim() > 1:
            weight *= spread(state[f"{name}_scale"].cpu(), *weight.shape[-2:])
        assert torch.equal(weight.float(), expected), name
    assert relative_error(logits(model).cpu(), logits(reference)) < ACTIVATION_ERROR
    return model.model.layers[0].self_attn.o_proj


FINE_GRAINED = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu], ids=str)
def test_fine_grained_blocks(device, tmp_path, dtype):
    write(tiny(), tmp_path, FINE_GRAINED, "128x128", "_scale_inv", dtype=dtype)
    assert assert_loads(tmp_path, tiny().to(device)).recipe == "blockwise"


def test_fine_grained_with_static_activations(device, tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}
    extra = {"activation_scale": torch.tensor(2.0**-6)}
    write(tiny(), tmp_path, settings, "tensorwise", "_scale_inv", extra)
    assert assert_loads(tmp_path, tiny().to(device)).input_scale == 2.0**-6


def test_fbgemm(device, tmp_path):
    write(tiny(), tmp_path, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 900.0}, "rowwise")
    assert assert_loads(tmp_path, tiny().to(device)).amax_cap == 900


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_written_by_transformers(tmp_path, monkeypatch, kind):
    # Its quantiser is plain PyTorch, but asks for a GPU.
    module = pytest.importorskip("transformers.quantizers.quantizer_finegrained_fp8")
    monkeypatch.setattr(module.FineGrainedFP8HfQuantizer, "validate_environment", lambda *a, **k: 0)
    tiny(kind, intermediate_size=384).save_pretrained(tmp_path / "wide")
    transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "wide", quantization_config=transformers.FineGrainedFP8Config()
    ).save_pretrained(tmp_path / "fp8")
    assert_loads(tmp_path / "fp8", tiny(kind, intermediate_size=384))


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_written_by_compressed_tensors(tmp_path, scheme):
    library = pytest.importorskip("compressed_tensors")
    model = tiny(intermediate_size=384)
    groups = {scheme: ["Linear"]}
    config = library.quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    library.quantization.apply_quantization_config(model, config)
    granularity = {"FP8": "tensorwise", "FP8_DYNAMIC": "rowwise", "FP8_BLOCK": "128x128"}[scheme]
    for layer in model.modules():  # In place of calibration, which is another library's job.
        if hasattr(layer, "weight_scale"):
            found = fp8gemm.quantize(layer.weight, granularity)[1]
            layer.weight_scale.data.copy_(found.view_as(layer.weight_scale))
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(2.0**-6)
    compressor = library.compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    layer = assert_loads(tmp_path, tiny(intermediate_size=384))
    assert (layer.input_scale is not None) == (scheme == "FP8")


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("granularity", ["tensorwise", "128x128"])
def test_experts(device, tmp_path, kind, granularity):
    write(tiny(kind), tmp_path, {"quant_method": "fp8"}, granularity, "_scale_inv")
    model = tiny(kind).to(device)
    assert_loads(tmp_path, model)
    assert model.model.layers[0].mlp.experts.activation == "silu"
    # What the model saves has all experts in one tensor.
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert torch.equal(
        logits(fp8gemm.nn.load_checkpoint(tiny(kind).to(device), tmp_path)), logits(model)
    )


def test_each_token_gets_its_own_experts(device):
    def stacked(n, k):
        data, scale = fp8gemm.quantize(torch.randn(5 * n, k, device=device), "128x128")
        exact = fp8gemm.dequantize(data, scale).view(5, n, k).double()
        return (data.view(5, n, k), scale.view(5, n // 128, -1)), exact

    (first, up), (second, down) = stacked(384, 256), stacked(256, 384)
    experts = Experts(*first, *second)
    experts.take_gate(torch.relu)
    x, shares = torch.randn(9, 256, device=device).bfloat16(), torch.rand(9, 2, device=device)
    index = torch.randint(0, 4, (9, 2), device=device)
    each = (down[index] @ (up[index] @ x.double()[:, None, :, None]).relu())[..., 0]
    index[3, 1], each[3, 1] = 5, 0  # Another rank's expert.
    expected = (each * shares[..., None]).sum(1)
    assert relative_error(experts(x, index, shares), expected, dim=1) < 0.05
    with pytest.raises(NotImplementedError, match="no gradient"):
        experts(x.requires_grad_(), index, shares).sum().backward()


def test_empty_and_tied_weights_from_several_files(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    original = tiny(tie_word_embeddings=True)
    write(original, tmp_path, FINE_GRAINED, "128x128", "_scale_inv")
    expected = logits(fp8gemm.nn.load_checkpoint(copy.deepcopy(original), tmp_path))
    tensors = load_file(tmp_path / "model.safetensors")
    files = {key: f"part-{i % 2}.safetensors" for i, key in enumerate(tensors)}
    for name in set(files.values()):
        save_file({key: t for key, t in tensors.items() if files[key] == name}, tmp_path / name)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    with accelerate.init_empty_weights():
        model = transformers.AutoModelForCausalLM.from_config(original.config, dtype=torch.bfloat16)
    assert torch.equal(logits(fp8gemm.nn.load_checkpoint(model, tmp_path).eval()), expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("settings", "model", "message"),
    [
        ({"quant_method": "gptq"}, {}, "quant_method is 'gptq'"),
        ({**FINE_GRAINED, "weight_block_size": [160, 160]}, {}, r"the blocks are \[160, 160\]"),
        (FINE_GRAINED, {"intermediate_size": 128}, r"has shape \(320, 256\) in the checkpoint"),
        (FINE_GRAINED, {"num_hidden_layers": 2}, r"lacks model\.layers\.1\."),
    ],
)
def test_a_refused_checkpoint_leaves_the_model_alone(tmp_path, settings, model, message):
    write(tiny(), tmp_path, settings, "128x128", "_scale_inv")
    model = tiny(**model)
    before = logits(model)
    with pytest.raises(ValueError, match=message):
        fp8gemm.nn.load_checkpoint(model, tmp_path)
    assert torch.equal(logits(model), before)


def test_a_layer_with_a_forward_of_its_own_is_refused(tmp_path):
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    write(model := tiny(), tmp_path, FINE_GRAINED, "128x128", "_scale_inv")
    model.model.layers[0].mlp.up_proj.__class__ = Doubling
    with pytest.raises(ValueError, match=r"up_proj\.weight is FP8"):
        fp8gemm.nn.load_checkpoint(model, tmp_path)


def test_an_index_cannot_lead_out_of_its_folder(tmp_path):
    write(tiny(), tmp_path / "inner", FINE_GRAINED, "128x128", "_scale_inv")
    index = {"weight_map": {"x": "../inner/model.safetensors"}}
    (tmp_path / "inner/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="not a file beside it"):
        fp8gemm.nn.load_checkpoint(tiny(), tmp_path / "inner")
