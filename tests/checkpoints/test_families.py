"""Today's families of models, and the forms in which their checkpoints are published.

tests/data/llm_compressor_* were written by llmcompressor 0.15 from random models.
"""

import copy
import json
import shutil

import pytest
import torch
from cases import relative_error
from checkpoints.test_checkpoints import DATA, FINE_GRAINED, O_PROJ, compress
from checkpoints.test_saving import assert_all_read, assert_saved_as_loaded
from model_cases import (
    ACTIVATION_ERROR,
    assert_is_the_checkpoint,
    edit,
    logits,
    pretrained,
    quantised_layers,
    tiny,
    transformers,
)
from safetensors.torch import load_file, save_file

import fp8gemm
from fp8gemm import Recipe
from fp8gemm._checkpoints import tokens

pytestmark = pytest.mark.filterwarnings("ignore:.*saved wide")
GATES = {
    **dict.fromkeys(("llama4_text", "granitemoe", "minimax_m2", "qwen3_5_moe_text"), "silu"),
    **{"deepseek_v4": "clamped(0.5, 1.0, 0.0)", "nemotron_h": "relu2", "gpt_oss": "swiglu_oai"},
    "step3p7": "capped_silu(0.5)",
}
E8M0 = torch.float8_e8m0fnu


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    fp8gemm.transformers.uninstall()


@pytest.fixture(autouse=True)
def runnable_deepseek_v4(monkeypatch):
    """transformers 5.17 cannot run it beside the FP32 norms that it loads."""
    if transformers.__version__.startswith("5.17."):
        monkeypatch.setattr(
            transformers.DeepseekV4PreTrainedModel, "_keep_in_fp32_modules_strict", []
        )


def family(kind, **changes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this transformers does not have it")
    return tiny(kind, **changes)


def experts_in(model):
    return [m for m in quantised_layers(model).values() if isinstance(m, fp8gemm.nn.Experts)]


def quantise(folder, granularity_of, suffix="_scale_inv", **settings):
    """Each of the file's weights for which that gives a granularity. It returns their values."""

    def quantised(matrix, granularity):
        data, scale = fp8gemm.quantize(matrix, granularity)
        if granularity != "mxfp4":
            return data, scale, fp8gemm.dequantize(data, scale)
        plain = fp8gemm.unswizzle_scales(scale, len(matrix), matrix.shape[1] // 32)
        return data.view(torch.int8), plain, fp8gemm.dequantize(data, scale)

    def change(tensors):
        for key, wide in list(tensors.items()):
            if wide.dim() > 1 and (granularity := granularity_of(key)):
                parts = zip(
                    *(quantised(m, granularity) for m in wide.view(-1, *wide.shape[-2:])),
                    strict=True,
                )
                data, scale, values[key] = (
                    torch.stack(p) if wide.dim() == 3 else p[0] for p in parts
                )
                name = key.replace(".weight", suffix) if suffix[0] == "." else key + suffix
                tensors[key], tensors[name] = data.contiguous(), scale.contiguous()

    values, plain = {}, folder.with_name("plain")
    shutil.copytree(folder, plain)
    edit(folder, change, **settings)
    tensors = load_file(plain / "model.safetensors") | {k: v.bfloat16() for k, v in values.items()}
    save_file(
        {k: t.clone() for k, t in tensors.items()}, plain / "model.safetensors", {"format": "pt"}
    )
    return pretrained(plain, dtype=torch.bfloat16)


def assert_has_the_values(model, reference, allowed=ACTIVATION_ERROR):
    found = fp8gemm.nn.restore(copy.deepcopy(model).cpu()).state_dict()
    for key, expected in reference.state_dict().items():
        assert torch.equal(found[key].bfloat16(), expected.bfloat16()), key
    assert relative_error(logits(model), logits(reference)) < allowed


@pytest.mark.parametrize("kind", GATES)
def test_a_family_converts_with_its_experts_on_moe_and_is_saved(tmp_path, kind):
    model = fp8gemm.nn.convert(family(kind), "rowwise")
    assert {layer.activation for layer in experts_in(model)} == {GATES[kind]}
    reference = fp8gemm.nn.restore(copy.deepcopy(model))
    assert_has_the_values(model, reference)
    assert_has_the_values(assert_all_read(model, tmp_path), reference)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", GATES)
def test_a_family_generates_eager_and_compiled(kind):
    torch._dynamo.reset()
    model = fp8gemm.nn.convert(family(kind).cuda(), "blockwise")
    expected, prompt = (
        logits(fp8gemm.nn.restore(copy.deepcopy(model))),
        torch.arange(3, 9).cuda()[None],
    )
    for _ in range(2):
        assert relative_error(logits(model), expected) < ACTIVATION_ERROR
        assert model.generate(prompt, min_new_tokens=3, max_new_tokens=3).shape == (1, 9)
        model.forward = torch.compile(model.forward)


@pytest.mark.parametrize("kind", sorted(GATES.keys() - {"gpt_oss", "llama4_text"}))
def test_a_family_loads_under_its_published_names(load, tmp_path, kind):
    def granularity_of(key):
        words = ("proj.weight", ".experts.", "put_linear", "attn.wq", "attn.wo")
        return "128x128" if any(w in key for w in words) and "vis" not in key else None

    family(kind).save_pretrained(first := tmp_path / "first")
    reference = quantise(first, granularity_of, **FINE_GRAINED)
    model = load(first)
    assert {layer.activation for layer in experts_in(model)} == {GATES[kind]}
    assert_has_the_values(model, reference)
    assert_saved_as_loaded(model, first, tmp_path / "second")


@pytest.mark.microscaled
def test_deepseek_v4_has_fp4_experts_and_a_batched_projection(load, device, tmp_path):
    def granularity_of(key):
        return "mxfp4" if ".experts." in key else "128x128" if "attn.w" in key else None

    family("deepseek_v4").save_pretrained(first := tmp_path / "first")
    settings = FINE_GRAINED | {"expert_dtype": "fp4", "scale_fmt": "ue8m0"}
    reference = quantise(first, granularity_of, ".scale", **settings)
    model = load(first, device)
    assert {layer.recipe for layer in experts_in(model)} == {Recipe("mxfp4", "fp8")}
    assert model.model.layers[0].self_attn.o_a_proj.is_frozen
    assert_has_the_values(model, reference)
    assert_saved_as_loaded(model, first, tmp_path / "second")


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", "mxfp4"])
def test_a_batched_projection(anywhere, recipe):
    wide = family("deepseek_v4").model.layers[0].self_attn.o_a_proj
    x = torch.randn(3, 5, 2, wide.in_features).bfloat16()
    layer = fp8gemm.nn.convert(copy.deepcopy(wide).to(anywhere), recipe)
    wide.weight.data = layer.weight.dequantize().cpu()
    assert relative_error(layer(x.to(anywhere)).cpu(), wide(x).double()) < 0.04


def test_llama_4_gives_each_token_only_to_its_expert(emulator):
    model = fp8gemm.nn.convert(family("llama4_text", num_experts_per_tok=1), "rowwise")
    block, x, rows = model.model.layers[0].feed_forward, torch.randn(40, 256).bfloat16(), []
    expected = fp8gemm.nn.restore(copy.deepcopy(block))(x)[0].double()
    for _ in range(2):  # A hook has it run as it was written.
        with torch.no_grad():
            assert relative_error(block(x)[0], expected) < 0.06
        block.experts.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    assert rows == [80] and type(block).__bases__[0].__name__ == "Llama4Moe"


def test_squares_of_32_run_as_mxfp8(load, tmp_path):
    def change(tensors):
        for key in [key for key in tensors if "proj.weight" in key]:
            n, k = tensors[key].shape
            tensors[key] = (tensors[key] * 512).to(torch.float8_e4m3fn)
            powers = 2.0 ** torch.randint(-10, -8, (n // 32, k // 32))
            tensors[f"{key}_scale_inv"], values[key] = (
                powers.to(E8M0),
                tensors[key].float() * powers.kron(torch.ones(32, 32)),
            )

    values, first = {}, tmp_path / "first"
    tiny().save_pretrained(first)
    edit(first, change, **FINE_GRAINED | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"})
    model = load(first)
    assert {layer.recipe for layer in quantised_layers(model).values()} == {"mxfp8"}
    assert all(torch.equal(model.get_parameter(key).float(), v) for key, v in values.items())
    assert_saved_as_loaded(model, first, tmp_path / "second")


def test_a_scale_for_each_part_of_a_fused_weight(load, tmp_path):
    def change(tensors):
        for key, sizes in parts.items():
            data, scales = zip(
                *(fp8gemm.quantize(p, "tensorwise") for p in tensors[key].split(sizes)), strict=True
            )
            tensors[key], tensors[f"{key}_scale"] = torch.cat(data), torch.cat(scales).flatten()
            tensors[key.replace("weight", "input_scale")] = torch.rand(len(sizes)) / 50 + 0.02
            values[key] = torch.cat([*map(fp8gemm.dequantize, data, scales)])

    parts = {"self_attn.qkv_proj": [256, 128, 128], "mlp.gate_up_proj": [384, 384]}
    parts, values = {f"model.layers.0.{name}.weight": sizes for name, sizes in parts.items()}, {}
    tiny("phi3").save_pretrained(tmp_path)
    edit(tmp_path, change, quant_method="fp8")
    model = load(tmp_path)
    for key, expected in values.items():
        assert torch.equal(model.get_parameter(key).quantized.values(), expected)


@pytest.mark.parametrize("is_tied", [False, True])
def test_an_fp8_embedding_gets_its_values(load, tmp_path, is_tied):
    tiny(tie_word_embeddings=is_tied).save_pretrained(first := tmp_path / "first")
    reference = quantise(first, lambda key: "head" not in key and "128x128", **FINE_GRAINED)
    assert_has_the_values(model := load(first), reference)
    assert (
        fp8gemm.nn.report(model)["model.embed_tokens"].left
        == "no kernel serves its class, Embedding"
    )
    model.save_pretrained(tmp_path / "second")
    assert_has_the_values(load(tmp_path / "second"), reference)


def test_experts_that_no_kernel_serves_get_their_values(load, tmp_path):
    family("jetmoe", kv_channels=64, num_local_experts=2).save_pretrained(
        first := tmp_path / "first"
    )
    reference = quantise(first, lambda key: "put_linear" in key and "128x128", **FINE_GRAINED)
    assert_has_the_values(model := load(first), reference)
    assert (
        "JetMoeParallelExperts" in fp8gemm.nn.report(model)["model.layers.0.mlp.input_linear"].left
    )


MIXED = {
    "quant_algo": "MIXED_PRECISION",
    "quantized_layers": {"mtp.proj": {"quant_algo": "INT4_AWQ"}},
}


@pytest.mark.parametrize("form", ["side file", "nested", "no method", "mixed"])
def test_every_form_of_modelopts_settings(load, tmp_path, form):
    shutil.copytree(DATA / "modelopt_fp8", tmp_path, dirs_exist_ok=True)
    config, side = (
        json.loads((tmp_path / f"{n}.json").read_text()) for n in ("config", "hf_quant_config")
    )
    del config["quantization_config"]
    forms = {
        "nested": side,
        "no method": side["quantization"],
        "mixed": side | {"quantization": MIXED},
    }
    if form in forms:
        config["quantization_config"] = forms[form]
        (tmp_path / "hf_quant_config.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load(tmp_path)
    assert model.get_submodule(O_PROJ).recipe == Recipe("tensorwise", static=True)
    assert (
        relative_error(
            logits(model), load_file(tmp_path / "wide_logits.safetensors")["logits"].double()
        )
        < 0.15
    )


@pytest.mark.parametrize(
    ("name", "recipe"), [("nvfp4", "nvfp4"), ("fp8_weights", Recipe("rowwise", "wide"))]
)
def test_written_by_llm_compressor(load, tmp_path, name, recipe):
    shutil.copytree(DATA / f"llm_compressor_{name}", first := tmp_path / "first")
    model = load(first)
    assert {layer.recipe for layer in quantised_layers(model).values()} == {recipe}
    assert (
        relative_error(
            logits(model), load_file(first / "wide_logits.safetensors")["logits"].double()
        )
        < 0.15
    )
    assert_saved_as_loaded(model, first, tmp_path / "second")
    assert_is_the_checkpoint(model, first)


def test_wide_tokens_are_saved_as_such(tmp_path):
    again = assert_all_read(fp8gemm.nn.convert(tiny(), Recipe("blockwise", "wide")), tmp_path)
    assert again.get_submodule(O_PROJ).recipe == Recipe("blockwise", "wide")


@pytest.mark.parametrize(
    ("scheme", "on_hopper", "on_blackwell"),
    [
        ("NVFP4", "nvfp4", Recipe("nvfp4", "nvfp4", static=True)),
        ("NVFP4A16", "nvfp4", "nvfp4"),
        ("MXFP4", "mxfp4", Recipe("mxfp4", "mxfp4")),
        ("MXFP8", "mxfp8", Recipe("mxfp8", "mxfp8")),
    ],
)
def test_tokens_are_quantised_where_the_gpu_has_cores_for_it(
    load, tmp_path, monkeypatch, scheme, on_hopper, on_blackwell
):
    compress(tiny(), scheme, first := tmp_path / "first")
    for has_cores, expected in ((False, on_hopper), (True, on_blackwell)):
        monkeypatch.setattr(tokens, "has_cores_for_microscales", lambda has=has_cores: has)
        layer = (model := load(first)).get_submodule(O_PROJ)
        assert layer.recipe == expected and logits(model).isfinite().all()
        assert layer.input_scale is None or layer.input_scale.item() == pytest.approx(1 / 100)
        assert_saved_as_loaded(model, first, tmp_path / str(has_cores))


@pytest.mark.parametrize("kind", ["falcon", "bloom", "rwkv"])
def test_older_models(tmp_path, kind):
    sizes = {"vocab_size": 96, "hidden_size": 128, "num_hidden_layers": 3}
    sizes |= {"rescale_every": 1} if kind == "rwkv" else {"num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
        tmp_path
    )
    model = pretrained(tmp_path, quantization_config=fp8gemm.transformers.Config("rowwise"))
    assert [name for name, row in fp8gemm.nn.report(model).items() if not row.recipe] in (
        ["lm_head"],
        ["head"],
    )
    reference = fp8gemm.nn.restore(copy.deepcopy(model))  # Before RWKV divides its weights.
    logits(model), logits(reference)
    assert_has_the_values(model, reference, 0.1)


def test_saving_copies_no_experts_codes(tmp_path, monkeypatch):
    model, written = fp8gemm.nn.convert(tiny("qwen3_moe"), "blockwise"), {}
    monkeypatch.setattr(
        transformers.modeling_utils, "safe_save_file", lambda t, *_, **__: written.update(t)
    )
    model.save_pretrained(tmp_path)
    stacks = [w.codes for w in experts_in(model)[0].frozen_weights().values()]
    codes = [t for key, t in written.items() if "experts" in key and t.itemsize == 1]
    assert len(codes) == 6 and all(
        any(0 <= t.data_ptr() - s.data_ptr() < s.nbytes for s in stacks) for t in codes
    )
