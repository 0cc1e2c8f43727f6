"""A saved folder means the same to every reader, and holds all that the loaded one held.

tests/plugin/vllm_folders.py has vLLM as the reader.
"""

import json
import shutil

import pytest
import torch
from cases import relative_error
from checkpoints.test_checkpoints import DATA, compress
from model_cases import (
    ACTIVATION_ERROR,
    FILTERS,
    RECIPES,
    edit,
    logits,
    pretrained,
    quantised_layers,
    tiny,
)
from safetensors.torch import load_file

import fp8gemm

pytestmark = pytest.mark.filterwarnings("ignore:.*saved wide")


@pytest.fixture(autouse=True)
def uninstalled():
    yield
    fp8gemm.transformers.uninstall()


def settings_in(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def assert_all_read(model, folder, is_refused=False):
    """`is_refused` by plain transformers, which must then raise."""
    model.save_pretrained(folder)
    expected = logits(model)
    if is_refused:
        with pytest.raises(RuntimeError):
            pretrained(folder)
    else:
        assert relative_error(logits(pretrained(folder)), expected) < ACTIVATION_ERROR
    fp8gemm.transformers.install()
    again = pretrained(folder)
    assert relative_error(logits(again), expected) < ACTIVATION_ERROR
    return again


@pytest.mark.parametrize("choice", FILTERS)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", ["llama", "qwen2_moe"])
def test_every_recipe_and_filter(tmp_path, kind, recipe, choice):
    model = fp8gemm.nn.convert(tiny(kind, num_hidden_layers=2), recipe, filter=FILTERS[choice])
    is_refused = kind != "llama" and (recipe == "nvfp4" or (recipe, choice) == ("mxfp4", "some"))
    again = quantised_layers(assert_all_read(model, tmp_path, is_refused))
    assert "model.layers.1.self_attn.o_proj" in again
    assert not any(name.endswith(("lm_head", "gate")) for name in again)
    if choice == "some":  # Engines join it with the wide k_proj.
        assert "model.layers.0.self_attn.q_proj" not in again


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "nvfp4"])
def test_llama_4(tmp_path, recipe):
    assert_all_read(fp8gemm.nn.convert(tiny("llama4_text"), recipe), tmp_path)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_partial_blocks(tmp_path, kind):
    assert_all_read(fp8gemm.nn.convert(tiny(kind, intermediate_size=320), "blockwise"), tmp_path)


@pytest.mark.parametrize("way", ["convert", "Config"])
def test_layers_that_engines_join_share_a_global_scale(tmp_path, way):
    model = tiny()
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.weight *= 3
        model.model.layers[0].mlp.up_proj.weight *= 3
    model.save_pretrained(tmp_path / "wide")
    if way == "convert":
        fp8gemm.nn.convert(model, "nvfp4")
    else:
        settings = fp8gemm.transformers.Config("nvfp4")
        model = pretrained(tmp_path / "wide", quantization_config=settings)
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for block, names in (("self_attn", "qkv"), ("mlp", ("gate", "up"))):
        keys = (f"model.layers.0.{block}.{name}_proj.weight_global_scale" for name in names)
        assert len({tensors[key].item() for key in keys}) == 1


def calibrated(folder, kind):
    if kind.startswith("modelopt"):
        shutil.copytree(DATA / kind, folder)
        return
    compress(tiny(), kind, folder)
    scales = {f"model.layers.0.self_attn.{x}_scale": torch.rand(1).bfloat16() for x in "kv"}
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
    edit(folder, lambda tensors: tensors.update(scales), kv_cache_scheme=cache)


@pytest.mark.filterwarnings("ignore:.*cache")
@pytest.mark.parametrize("way", ["load_checkpoint", "from_pretrained"])
@pytest.mark.parametrize(
    "kind", ["FP8", "FP8_BLOCK", "NVFP4", "NVFP4A16", "MXFP4", "modelopt_fp8", "modelopt_nvfp4"]
)
def test_loading_and_saving_keeps_every_tensor_and_setting(tmp_path, kind, way):
    calibrated(first := tmp_path / "first", kind)
    fp8gemm.transformers.install()
    model = pretrained(first)
    if way == "load_checkpoint":
        model = fp8gemm.nn.load_checkpoint(fp8gemm.nn.restore(model), first)
    assert_saved_as_loaded(model, first, tmp_path / "second")


def assert_saved_as_loaded(model, first, second):
    model.save_pretrained(second)
    before, after = (load_file(folder / "model.safetensors") for folder in (first, second))
    assert before.keys() == after.keys()
    for key, tensor in before.items():
        assert (after[key].dtype, after[key].shape) == (tensor.dtype, tensor.shape), key
        assert torch.equal(*(t.flatten().view(torch.uint8) for t in (after[key], tensor))), key
    assert settings_in(second) == settings_in(first)


def test_transformers_is_asked_about_names_equally_often_for_any_depth(tmp_path, monkeypatch):
    """Each question costs it a pass over the model."""
    from transformers import core_model_loading

    revert, questions = core_model_loading.revert_weight_conversion, []
    monkeypatch.setattr(
        core_model_loading, "revert_weight_conversion", lambda *a: questions.append(0) or revert(*a)
    )
    counts = []
    for depth in (1, 4):
        questions.clear()
        model = fp8gemm.nn.convert(tiny("mixtral", num_hidden_layers=depth), "rowwise")
        model.save_pretrained(tmp_path)
        counts.append(len(questions))
    assert counts[0] == counts[1] > 0
