"""Tiny checkpoints in each format load, both ways, and are their dequantised weights.

tests/data/modelopt_* were written by nvidia-modelopt 0.49 from random models, with its default
settings for FP8 and NVFP4. Beside each lie the logits of the model before that.
"""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from cases import relative_error
from model_cases import (
    assert_is_the_checkpoint,
    blank,
    edit,
    logits,
    pretrained,
    quantised_layers,
    tiny,
    transformers,
    unfused,
    write,
)
from safetensors.torch import load_file, save_file

import fp8gemm

DATA = Path(__file__).parents[1] / "data"
# As DeepSeek-V3.1, Llama 3.1 405B and gpt-oss have them.
FINE_GRAINED = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}
FBGEMM = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 900.0}
MXFP4 = {
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
    "quant_method": "mxfp4",
}
O_PROJ = "model.layers.0.self_attn.o_proj"


def assert_loads(load, folder, device="cpu"):
    model = load(folder, device)
    stored = load_file(folder / "model.safetensors").values()
    held = (
        getattr(m, name).codes for m in quantised_layers(model).values() for name in m.weight_names
    )
    assert sum(t.nbytes for t in held) > 0.85 * sum(t.nbytes for t in stored if t.itemsize == 1)
    assert_is_the_checkpoint(model, folder)
    return model


def fine_grained(folder, kind="llama", **changes):
    write(model := tiny(kind, **changes), folder, FINE_GRAINED, "128x128", "_scale_inv")
    return model


def write_gpt_oss(folder):
    def pack(tensors):
        for key in [key for key in tensors if key.endswith("_proj") and "experts" in key]:
            experts, k, n = tensors.pop(key).shape
            tensors[f"{key}_blocks"] = torch.randint(256, (experts, n, k // 32, 16)).byte()
            tensors[f"{key}_scales"] = torch.randint(119, 122, (experts, n, k // 32)).byte()

    tiny("gpt_oss").save_pretrained(folder)
    edit(folder, pack, **MXFP4)


@pytest.mark.parametrize("scales", ["fp32", "e8m0", "uint8"])
def test_fine_grained_blocks(load, tmp_path, scales):
    dtype = torch.float32 if scales == "fp32" else torch.float8_e8m0fnu
    settings = FINE_GRAINED | ({} if scales == "fp32" else {"scale_fmt": "ue8m0"})
    write(tiny(intermediate_size=320), tmp_path, settings, "128x128", "_scale_inv", dtype=dtype)
    model = assert_loads(load, tmp_path)
    layer = model.get_submodule(O_PROJ)
    assert layer.recipe == fp8gemm.Recipe(
        "blockwise", scale_rounding=None if scales == "fp32" else "rceil"
    )
    if scales == "uint8":
        edit(
            tmp_path,
            lambda ts: ts.update({k: t.view(torch.uint8) for k, t in ts.items() if "inv" in k}),
        )
        assert torch.equal(logits(load(tmp_path)), logits(model))


def test_fine_grained_with_static_activations(load, device, tmp_path):
    settings = {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"}
    extra = {"activation_scale": torch.tensor(2.0**-6)}
    write(tiny(), tmp_path, settings, "tensorwise", "_scale_inv", extra)
    assert assert_loads(load, tmp_path, device).get_submodule(O_PROJ).input_scale == 2.0**-6


def test_fbgemm(load, device, tmp_path):
    write(tiny(), tmp_path, FBGEMM, "rowwise")
    assert assert_loads(load, tmp_path, device).get_submodule(O_PROJ).recipe.amax_cap == 900


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_written_by_transformers(load, tmp_path, monkeypatch, kind):
    # Its quantiser is plain PyTorch, but asks for a GPU.
    module = pytest.importorskip("transformers.quantizers.quantizer_finegrained_fp8")
    monkeypatch.setattr(module.FineGrainedFP8HfQuantizer, "validate_environment", lambda *a, **k: 0)
    tiny(kind).save_pretrained(tmp_path / "wide")
    settings = transformers.FineGrainedFP8Config()
    pretrained(tmp_path / "wide", quantization_config=settings).save_pretrained(tmp_path / "fp8")
    assert_loads(load, tmp_path / "fp8")


def compress(model, scheme, folder):
    library = pytest.importorskip("compressed_tensors")
    quantization = library.quantization
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in model.modules():  # In place of calibration, which is another library's job.
        if (found := getattr(layer, "weight_scale", None)) is not None:
            size = {"NVFP4": 64, "MXFP4": 2**-6}.get(scheme[:5], 2**-11)
            found.data = (size * 2.0 ** torch.randint(0, 2, found.shape)).to(found.dtype)
        for name, value in (("weight_global", 5000), ("input_global", 100), ("input", 2**-6)):
            if hasattr(layer, f"{name}_scale"):
                getattr(layer, f"{name}_scale").data.fill_(value)
    compressor = library.compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize("scheme", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "MXFP4", "NVFP4"])
def test_written_by_compressed_tensors(load, tmp_path, scheme):
    compress(tiny(), scheme, tmp_path)
    layer = assert_loads(load, tmp_path).get_submodule(O_PROJ)
    recipe = {"FP8": "tensorwise", "FP8_DYNAMIC": "rowwise", "FP8_BLOCK": "blockwise"}
    assert layer.recipe.weights == recipe.get(scheme, scheme.lower())
    assert (layer.input_scale is not None) == (scheme == "FP8")


@pytest.mark.parametrize("name", ["modelopt_fp8", "modelopt_nvfp4"])
def test_written_by_modelopt(load, tmp_path, name):
    shutil.copytree(DATA / name, tmp_path, dirs_exist_ok=True)
    model = assert_loads(load, tmp_path)
    wide = load_file(tmp_path / "wide_logits.safetensors")["logits"].double()
    assert relative_error(logits(model), wide) < 0.15


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("granularity", ["tensorwise", "128x128"])
def test_experts(load, tmp_path, kind, granularity):
    model = tiny(kind, intermediate_size=320)
    write(model, tmp_path, {"quant_method": "fp8"}, granularity, "_scale_inv")
    model = assert_loads(load, tmp_path)
    assert model.model.layers[0].mlp.experts.activation == "silu"
    # A state dict has all experts in one tensor.
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert torch.equal(logits(load(tmp_path)), logits(model))


@pytest.mark.parametrize(
    "kind",
    [
        "llama",
        "qwen3_moe",
        "deepseek_v3",
        "gemma3",
        pytest.param("gpt_oss", marks=pytest.mark.microscaled),
    ],
)
def test_models_generate_eager_and_compiled(load, device, tmp_path, kind):
    torch._dynamo.reset()
    write_gpt_oss(tmp_path) if kind == "gpt_oss" else fine_grained(tmp_path, kind)
    model = assert_loads(load, tmp_path, device)
    prompt, expected = torch.arange(3, 9, device=device)[None], logits(model)
    assert model.generate(prompt, min_new_tokens=3, max_new_tokens=3).shape == (1, 9)
    backend = "inductor" if device == "cuda" else "aot_eager"
    model.forward = torch.compile(model.forward, fullgraph=True, backend=backend)
    assert relative_error(logits(model), expected) < 0.06


def test_published_names_that_transformers_maps_to_new_ones(load, tmp_path):
    fine_grained(tmp_path, "qwen2_5_vl")
    assert f"{O_PROJ}.weight_scale_inv" in load_file(tmp_path / "model.safetensors")
    assert "model.language_model.layers.0.mlp.up_proj" in quantised_layers(
        assert_loads(load, tmp_path)
    )


@pytest.mark.parametrize("granularity", ["rowwise", "128x128"])
def test_weights_that_transformers_splits(load, tmp_path, monkeypatch, granularity):
    from transformers import conversion_mapping, core_model_loading

    splitting = core_model_loading.WeightConverter(
        "mlp.both_proj.weight",
        ["mlp.gate_proj.weight", "mlp.up_proj.weight"],
        [core_model_loading.Chunk(dim=0)],
    )
    found = conversion_mapping.get_checkpoint_conversion_mapping
    monkeypatch.setattr(
        conversion_mapping,
        "get_checkpoint_conversion_mapping",
        lambda kind: [copy.deepcopy(splitting)] if kind == "llama" else found(kind),
    )
    write(tiny(intermediate_size=320), tmp_path, {"quant_method": "fp8"}, granularity)
    assert "model.layers.0.mlp.both_proj.weight_scale" in load_file(tmp_path / "model.safetensors")
    assert_loads(load, tmp_path)


def test_experts_that_are_stored_transposed(load, tmp_path):
    def transpose(tensors):
        for key in [key for key in tensors if ".experts." in key]:
            tensors[key] = tensors[key].mT.contiguous()

    fine_grained(tmp_path, "qwen3_moe")
    model = load(tmp_path)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    edit(tmp_path, transpose)
    assert torch.equal(logits(load(tmp_path)), logits(model))


def test_llama_4s_experts(load, tmp_path):
    from transformers.quantizers.base import SequentialLlama4TextExperts

    model = tiny("llama4_text")
    model.model.layers[0].feed_forward.experts = SequentialLlama4TextExperts(
        model.config
    ).bfloat16()
    expected = logits(model)
    write(model, tmp_path, {"quant_method": "fp8"}, "rowwise")
    rowwise = {"num_bits": 8, "type": "float", "strategy": "channel"}
    groups = {"group_0": {"targets": ["Linear"], "weights": rowwise}}
    edit(
        tmp_path,
        quant_method="compressed-tensors",
        config_groups=groups,
        quantization_status="compressed",
    )
    assert relative_error(logits(load(tmp_path)), expected) < 0.1


def shard(folder, stale=()):
    tensors = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    files = {
        key: "a.safetensors" if key in stale or i % 2 else "b.safetensors"
        for i, key in enumerate(tensors)
    }
    for name in ("a.safetensors", "b.safetensors"):
        old = {key: torch.zeros_like(tensors[key]) for key in stale}
        save_file(old | {k: t for k, t in tensors.items() if files[k] == name}, folder / name)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def test_tied_weights_from_several_files_of_which_the_index_counts(load, tmp_path):
    original = fine_grained(tmp_path, tie_word_embeddings=True)
    expected = logits(fp8gemm.nn.load_checkpoint(original, tmp_path))
    shard(tmp_path, [f"{O_PROJ}.weight", f"{O_PROJ}.weight_scale_inv", "model.norm.weight"])
    model = load(tmp_path)
    assert relative_error(logits(model), expected) < 0.02
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_the_generation_config_comes_along(load, tmp_path):
    fine_grained(tmp_path)
    transformers.GenerationConfig(eos_token_id=[2, 7]).save_pretrained(tmp_path)
    assert load(tmp_path).generation_config.eos_token_id == [2, 7]


def test_a_second_load_keeps_addresses(device, tmp_path):
    for name in "ab":
        fine_grained(tmp_path / name, "qwen3_moe")
    model = fp8gemm.nn.load_checkpoint(tiny("qwen3_moe").to(device), tmp_path / "a")
    addresses = {key: tensor.data_ptr() for key, tensor in model.state_dict().items()}
    assert_is_the_checkpoint(fp8gemm.nn.load_checkpoint(model, tmp_path / "b"), tmp_path / "b")
    assert {key: tensor.data_ptr() for key, tensor in model.state_dict().items()} == addresses


def replacing(suffix, change):
    return lambda tensors: tensors.update({O_PROJ + suffix: change(tensors.get(O_PROJ + suffix))})


ROTATION = {"config_groups": {"r": {"apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (replacing(".weight", lambda t: t.view(torch.uint8)), {}, "holds bytes"),
        (replacing(".weight_zero_point", lambda _: torch.ones(1)), {}, "is not zero"),
        (replacing(".pre_quant_scale", lambda _: torch.ones(256)), {}, "would change its layer"),
        (None, {"weight_block_size": [160, 160]}, r"the blocks are \[160, 160\]"),
        (None, {"transform_config": ROTATION}, "transform_config rotates the 'input'"),
        (None, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (None, {"quant_algo": "W4A8_AWQ"}, "quant_algo is 'W4A8_AWQ'"),
        (None, {"config_groups": {"W4A16": ["Linear"]}}, "the preset 'W4A16'"),
    ],
)
def test_what_we_do_not_serve_is_left_to_transformers(tmp_path, change, settings, message):
    def outcome():
        try:
            return pretrained(tmp_path).state_dict().keys()
        except Exception as error:
            return type(error)

    fine_grained(tmp_path)
    edit(tmp_path, change, **settings)
    with pytest.raises(ValueError, match=message):
        fp8gemm.nn.load_checkpoint(blank(tmp_path), tmp_path)
    before = outcome()
    fp8gemm.transformers.install()
    try:
        with pytest.warns(UserWarning, match=f"leaves this model to transformers: .*{message}"):
            assert outcome() == before
    finally:
        fp8gemm.transformers.uninstall()


@pytest.mark.parametrize("load", ["from_pretrained"], indirect=True)
def test_the_report_says_that_transformers_runs_it(load, tmp_path):
    fine_grained(tmp_path)
    edit(tmp_path, replacing(".pre_quant_scale", lambda _: torch.ones(256)))
    with pytest.warns(UserWarning, match="leaves this model"):
        assert "transformers runs it" in fp8gemm.nn.report(load(tmp_path))[O_PROJ].left
    edit(tmp_path, quant_method="modelopt")  # It has no reader for that, and would take the codes.
    with pytest.raises(ValueError, match="would change its layer"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (replacing(".weight", lambda t: t[1:]), {}, r"has shape \(255, 256\) in the checkpoint"),
        (replacing(".weight", lambda t: t.bfloat16()), {}, "dtype torch.bfloat16"),
        (
            replacing(".weight", lambda t: t.flatten()),
            {},
            r"safetensors: .*o_proj.weight has shape",
        ),
        (replacing(".weight", lambda t: t[None, None]), {}, "it must have 2 axes"),
        (replacing(".weight_scale_inv", lambda t: t * torch.nan), {}, "_inv is not finite"),
        (replacing(".weight_scale_inv", lambda t: t.repeat(2, 1)), {}, r"_inv has shape \(4, 2\)"),
        (replacing(".input_scale", lambda _: torch.zeros(1)), {}, "input_scale must be finite"),
        (lambda tensors: tensors.pop(f"{O_PROJ}.weight_scale_inv"), {}, "has no scale"),
    ],
)
def test_a_damaged_checkpoint_is_refused(load, tmp_path, change, settings, message):
    fine_grained(tmp_path)
    edit(tmp_path, change, **settings)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_settings_that_are_not_applied_are_named(load, tmp_path):
    fine_grained(tmp_path)
    edit(tmp_path, kv_cache_quant_algo="FP8", novelty=True)
    with pytest.warns(UserWarning, match="the cache"), pytest.warns(UserWarning, match="'novelty'"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("settings", "model", "message"),
    [
        ({"quant_method": "gptq"}, {}, "quant_method is 'gptq'"),
        ({}, {"intermediate_size": 128}, r"has shape \(256, 384\) in the checkpoint"),
        ({}, {"num_hidden_layers": 2}, r"lacks model\.layers\.1\."),
        ({}, {"vocab_size": 64}, r"lm_head.weight has shape \(96, 256\)"),
    ],
)
def test_a_refused_checkpoint_leaves_the_model_alone(tmp_path, settings, model, message):
    fine_grained(tmp_path)
    edit(tmp_path, **settings)
    model = tiny(**model)
    before = logits(model)
    with pytest.raises(ValueError, match=message):
        fp8gemm.nn.load_checkpoint(model, tmp_path)
    assert torch.equal(logits(model), before)


def test_a_layer_with_a_forward_of_its_own_keeps_it(tmp_path):
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = fine_grained(tmp_path)
    model.model.layers[0].mlp.up_proj.__class__ = Doubling
    expected = logits(model)
    assert relative_error(logits(fp8gemm.nn.load_checkpoint(model, tmp_path)), expected) < 0.1
    assert type(model.model.layers[0].mlp.up_proj) is Doubling


def test_an_index_cannot_lead_out_of_its_folder(tmp_path):
    fine_grained(tmp_path / "inner")
    index = {"weight_map": {"x": "../inner/model.safetensors"}}
    (tmp_path / "inner/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="not a file beside it"):
        fp8gemm.nn.load_checkpoint(tiny(), tmp_path / "inner")


@pytest.mark.parametrize("load", ["from_pretrained"], indirect=True)
def test_the_loaders_own_options(load, tmp_path):
    fine_grained(tmp_path / "fp8", "qwen3_moe")
    expected = logits(load(tmp_path / "fp8"))
    places = {"model.layers": "disk", "lm_head": "cpu"}
    places |= dict.fromkeys(("model.embed_tokens", "model.norm", "model.rotary_emb"), "cpu")
    offloaded = load(tmp_path / "fp8", places, offload_folder=tmp_path / "disk")
    assert offloaded.get_submodule(O_PROJ).weight.is_meta
    assert torch.equal(logits(offloaded, "cpu"), logits(unfused(load(tmp_path / "fp8"))))

    wanted = transformers.FineGrainedFP8Config(dequantize=True)
    assert not quantised_layers(load(tmp_path / "fp8", quantization_config=wanted))
    edit(tmp_path / "fp8", lambda ts: [ts.update({f"old.{k}": ts.pop(k)}) for k in list(ts)])
    assert torch.equal(logits(load(tmp_path / "fp8", key_mapping={r"^old\.": ""})), expected)
