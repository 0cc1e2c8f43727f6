"""Models are quantised as they load, saved, and read by transformers alone."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from cases import relative_error
from checkpoints.test_checkpoints import FBGEMM, FINE_GRAINED, write_gpt_oss
from model_cases import (
    ACTIVATION_ERROR,
    RECIPES,
    assert_is_the_checkpoint,
    logits,
    pretrained,
    quantised_layers,
    tiny,
    transformers,
    write,
)
from safetensors.torch import load_file

import fp8gemm
from fp8gemm.transformers import Config


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    fp8gemm.transformers.uninstall()


def not_the_head(layer, name):
    return name != "lm_head"


def assert_reloads(model, folder, tolerance=0.0):
    model.save_pretrained(folder)
    expected = logits(model)
    is_gpt_oss = model.config.model_type == "gpt_oss"  # Otherwise it would fetch a kernel.
    options = (
        {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if is_gpt_oss else {}
    )
    assert relative_error(logits(pretrained(folder, **options)), expected) < ACTIVATION_ERROR
    fp8gemm.transformers.install()
    again = pretrained(folder)
    assert relative_error(logits(again), expected) <= tolerance
    assert quantised_layers(again).keys() == quantised_layers(model).keys()
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *(("llama", recipe) for recipe in RECIPES if recipe != "mxfp8"),
        *(("mixtral", "blockwise"), ("deepseek_v3", "rowwise")),
        *(("gpt2", "rowwise"), ("gemma3", "blockwise")),
        *(
            pytest.param(*case, marks=pytest.mark.microscaled)
            for case in (("llama", "mxfp8"), ("gpt_oss", "mxfp4"), ("qwen3_moe", "nvfp4"))
        ),
    ],
)
def test_quantising_while_loading_is_converting(device, tmp_path, kind, recipe):
    (wide := tiny(kind)).save_pretrained(tmp_path)
    model = pretrained(tmp_path, quantization_config=Config(recipe), device_map=device)
    chosen = quantised_layers(model)
    fp8gemm.nn.convert(wide.to(device), recipe, filter=lambda layer, name: name in chosen)
    assert chosen and not any("lm_head" in name or name.endswith(".gate") for name in chosen)
    theirs = wide.state_dict()
    assert model.state_dict().keys() == theirs.keys()
    for key, tensor in model.state_dict().items():
        bits = (
            t.view(torch.uint8) if t.itemsize == 1 else t.float() for t in (tensor, theirs[key])
        )
        assert torch.equal(*bits), key
    assert relative_error(logits(model), logits(wide)) < 0.03
    assert not any(p.requires_grad for p in model.parameters() if hasattr(p, "codes"))


def test_only_one_weight_at_a_time_is_wide(tmp_path, monkeypatch):
    from fp8gemm.transformers import _quantizing

    tiny(num_hidden_layers=3).save_pretrained(tmp_path)
    convert, wide = _quantizing._Quantize.convert, []

    def watching(self, tensors, **keywords):
        layers = (
            m for m in keywords["model"].model.layers.modules() if isinstance(m, torch.nn.Linear)
        )
        wide.extend(layer for layer in layers if layer.weight.itemsize > 1)
        return convert(self, tensors, **keywords)

    monkeypatch.setattr(_quantizing._Quantize, "convert", watching)
    model = pretrained(tmp_path, quantization_config=Config("rowwise"))
    assert len(quantised_layers(model)) == 21 and not wide


def test_heads_routers_and_tiny_layers_stay_wide_unless_asked(tmp_path):
    sizes = {"num_experts": 40, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 16}
    tiny("qwen2_moe", **sizes).save_pretrained(tmp_path)
    usual = quantised_layers(pretrained(tmp_path, quantization_config=Config("rowwise")))
    assert {name.rpartition(".")[2] for name in usual} == {
        "experts",
        *(f"{x}_proj" for x in "qkvo"),
    }
    settings = Config("rowwise", filter=lambda layer, name: True)
    everything = quantised_layers(pretrained(tmp_path, quantization_config=settings))
    assert {"lm_head", "model.layers.0.mlp.shared_expert_gate"} < everything.keys()


def test_what_cannot_be_quantised_while_loading(tmp_path):
    with pytest.raises(ValueError, match="recipe is 'int4'"):
        Config("int4")
    tiny().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks model\.layers\.1\."):
        pretrained(tmp_path, num_hidden_layers=2, quantization_config=Config("rowwise"))
    write(tiny(), tmp_path, {"quant_method": "unheard of"}, "rowwise")
    with pytest.raises(ValueError, match="is quantised already"):
        pretrained(tmp_path, quantization_config=Config("rowwise"))


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *(("llama", recipe) for recipe in RECIPES),
        *(
            (kind, recipe)
            for kind in ("mixtral", "qwen3_moe")
            for recipe in ("rowwise", "blockwise")
        ),
        *(("qwen3_moe", recipe) for recipe in ("tensorwise", "mxfp4")),
        *(("gemma3", "rowwise"), ("qwen2_5_vl", "blockwise"), ("deepseek_v3", "rowwise")),
    ],
)
def test_a_converted_model_is_saved_for_transformers_and_for_us(tmp_path, kind, recipe):
    def in_the_language_model(layer, name):
        return name != "lm_head" and "vis" not in name

    model = fp8gemm.nn.convert(tiny(kind), recipe, filter=in_the_language_model)
    settings = assert_reloads(model, tmp_path, tolerance=0.03)
    assert settings["quant_method"] == ("fp8" if recipe == "blockwise" else "compressed-tensors")
    assert not hasattr(model.config, "quantization_config")
    assert_is_the_checkpoint(pretrained(tmp_path), tmp_path)


def test_a_part_of_a_model_in_each_recipe(tmp_path):
    model = tiny()
    fp8gemm.nn.convert(model.model.layers[0].mlp, "blockwise")
    fp8gemm.nn.convert(model.model.layers[0].self_attn.o_proj, "rowwise")
    assert len(assert_reloads(model, tmp_path, tolerance=0.03)["config_groups"]) == 2


@pytest.mark.parametrize("way", ["load_checkpoint", "from_pretrained"])
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_loaded_checkpoint_is_saved_as_it_was(tmp_path, way, kind):
    settings = FINE_GRAINED | {"scale_fmt": "ue8m0"}
    if kind == "gpt_oss":
        write_gpt_oss(tmp_path)
    else:
        write(tiny(kind), tmp_path, settings, "128x128", "_scale_inv")
    fp8gemm.transformers.install()
    if way == "load_checkpoint":
        model = fp8gemm.nn.load_checkpoint(tiny(kind), tmp_path)
    else:
        model = pretrained(tmp_path)
    fp8gemm.transformers.uninstall()
    saved = assert_reloads(model, tmp_path / "again", tolerance=0.03)
    assert kind == "gpt_oss" or settings.items() <= saved.items()
    before, after = (load_file(f / "model.safetensors") for f in (tmp_path, tmp_path / "again"))
    assert before.keys() == after.keys()
    assert all(torch.equal(before[key].float(), after[key].float()) for key in before)


def test_a_cap_is_saved_in_the_format_that_has_one(tmp_path):
    write(tiny(), tmp_path, FBGEMM, "rowwise")
    (model := fp8gemm.nn.load_checkpoint(tiny(), tmp_path)).save_pretrained(tmp_path / "again")
    assert torch.equal(
        logits(fp8gemm.nn.load_checkpoint(tiny(), tmp_path / "again")), logits(model)
    )
    model.model.layers[0].mlp.up_proj.recipe = fp8gemm.Recipe(amax_cap=3.0)
    with pytest.raises(ValueError, match="no format has"):
        model.save_pretrained(tmp_path / "mixed")


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [("gpt2", "rowwise"), ("gpt_oss", "rowwise"), ("mixtral", "mxfp8")],
)
def test_what_no_format_holds_is_saved_wide(tmp_path, kind, recipe):
    model = fp8gemm.nn.convert(tiny(kind), recipe, filter=not_the_head)
    with pytest.warns(UserWarning, match="saved wide"):
        model.save_pretrained(tmp_path)
    assert relative_error(logits(pretrained(tmp_path)), logits(model)) < ACTIVATION_ERROR


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
def test_the_saved_file_is_still_a_state_dict(tmp_path, recipe):
    saved, fresh = (fp8gemm.nn.convert(tiny(), recipe) for _ in range(2))
    saved.save_pretrained(tmp_path)
    fresh.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert torch.equal(logits(fresh), logits(saved))


def test_a_restored_model_is_saved_as_a_wide_one(tmp_path):
    tiny().save_pretrained(tmp_path)
    model = pretrained(tmp_path, quantization_config=Config("rowwise"))
    for wide in (copy.deepcopy(model).dequantize(), model):
        fp8gemm.nn.restore(wide.model.layers)
        wide.save_pretrained(tmp_path / "wide")
        assert "quantization_config" not in (tmp_path / "wide/config.json").read_text()
        assert torch.equal(logits(pretrained(tmp_path / "wide")), logits(wide))


GENERATE = """
import sys, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
prompt = transformers.AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt")
print(model.generate(**prompt, max_new_tokens=12, do_sample=False)[0].tolist())
assert "fp8gemm" not in sys.modules
"""


def test_a_pretrained_model_generates_the_same_without_fp8gemm(tmp_path):
    name, text = "HuggingFaceTB/SmolLM2-135M-Instruct", "January, February, March, April,"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip("the model hub cannot be reached")
    model = pretrained(name, quantization_config=Config("rowwise"))
    tokens = model.generate(
        **tokenizer(text, return_tensors="pt"), max_new_tokens=12, do_sample=False
    )
    assert "May, June, July, August" in tokenizer.decode(tokens[0])
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path)
    command = [sys.executable, "-c", GENERATE, tmp_path, text]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == tokens[0].tolist()
