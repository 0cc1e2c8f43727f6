"""Whole pipelines, and what their users do with them."""

import copy
import subprocess
import sys

import pytest
import torch
from cases import relative_error
from diffusion_cases import (
    KINDS,
    denoiser_name,
    denoiser_of,
    diffusers,
    load_pipeline,
    picture,
    tiny_denoiser,
    tiny_pipeline,
)
from model_cases import RECIPES, quantised_layers, tiny
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only

import fp8gemm
from fp8gemm._core.kernels.target import named_target
from fp8gemm.diffusers import Config
from fp8gemm.nn._fusion import Block, Mlp
from fp8gemm.nn._warm_up import rehearse

FP8_ERROR = 0.06


def converted(kind, device="cpu"):
    pipeline = tiny_pipeline(kind).to(device)
    fp8gemm.nn.convert(denoiser_of(pipeline), "rowwise")
    return pipeline


def assert_same_state(found, expected):
    found, expected = found.state_dict(), expected.state_dict()
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        assert torch.equal(found[key].cpu().float(), tensor.cpu().float()), key


@pytest.mark.parametrize("kind", KINDS)
def test_a_pipeline_is_quantised_as_it_loads_and_comes_back(tmp_path, device, kind):
    tiny_pipeline(kind).save_pretrained(tmp_path / "wide")
    wide = load_pipeline(kind, tmp_path / "wide").to(device)
    expected = picture(kind, wide)
    config = diffusers.PipelineQuantizationConfig(
        quant_mapping={denoiser_name(kind): Config("rowwise")}
    )
    pipeline = load_pipeline(kind, tmp_path / "wide", quantization_config=config).to(device)
    assert_same_state(denoiser_of(pipeline), fp8gemm.nn.convert(denoiser_of(wide).cpu(), "rowwise"))
    found = picture(kind, pipeline)
    assert 0 < relative_error(found, expected) < FP8_ERROR
    pipeline.save_pretrained(tmp_path / "saved")
    again = load_pipeline(kind, tmp_path / "saved").to(device)
    assert_same_state(denoiser_of(again), denoiser_of(pipeline))
    assert torch.equal(picture(kind, again), found)


@pytest.mark.parametrize(
    "recipe",
    [
        *RECIPES,
        fp8gemm.Recipe("tensorwise", static=True),
        fp8gemm.Recipe("rowwise", "wide"),
        fp8gemm.Recipe("blockwise", amax_cap=9.0, scale_rounding="rceil"),
    ],
    ids=str,
)
def test_every_recipe_comes_back_from_shards(tmp_path, recipe):
    (wide := tiny_denoiser("flux")).save_pretrained(tmp_path / "wide", max_shard_size=100_000)
    model = type(wide).from_pretrained(tmp_path / "wide", quantization_config=Config(recipe))
    assert_same_state(model, fp8gemm.nn.convert(wide, recipe))
    fp8gemm.nn.convert(model.proj_out, fp8gemm.Recipe("rowwise", accumulation="fast"))
    model.save_pretrained(tmp_path / "saved", max_shard_size=30_000)
    again = type(wide).from_pretrained(tmp_path / "saved")
    assert_same_state(again, model)
    recipes = [{n: x.recipe for n, x in quantised_layers(m).items()} for m in (model, again)]
    assert recipes[0] == recipes[1]


def test_without_fp8gemm_a_saved_folder_is_an_error_and_a_restored_one_is_right(tmp_path):
    (wide := tiny_denoiser("flux")).save_pretrained(tmp_path / "wide")
    model = type(wide).from_pretrained(tmp_path / "wide", quantization_config=Config("rowwise"))
    model.save_pretrained(tmp_path / "saved")
    model.dequantize().save_pretrained(tmp_path / "restored")
    program = f"""
import diffusers, pytest
load = diffusers.FluxTransformer2DModel.from_pretrained
with pytest.raises(ValueError, match="Unknown quantization type, got fp8gemm"):
    load({str(tmp_path / "saved")!r})
load({str(tmp_path / "restored")!r})
"""
    subprocess.run([sys.executable, "-c", program], check=True)
    assert_same_state(type(wide).from_pretrained(tmp_path / "restored"), model)


@pytest.mark.parametrize("kind", KINDS)
def test_embedders_and_final_projections_stay_wide(kind):
    report = fp8gemm.nn.report(denoiser_of(converted(kind)))
    for name, row in report.items():
        assert (row.recipe is not None) == ("block" in name), row


def test_one_backend_serves_text_encoders_too(tmp_path):
    fp8gemm.transformers.install(), fp8gemm.diffusers.install()
    try:
        by_name = diffusers.PipelineQuantizationConfig("fp8gemm", {"recipe": "blockwise"})
        mapping = {"a": fp8gemm.transformers.Config("rowwise"), "b": Config("rowwise")}
        diffusers.PipelineQuantizationConfig(quant_mapping=mapping)
    finally:
        fp8gemm.transformers.uninstall(), fp8gemm.diffusers.uninstall()
    (encoder := tiny()).save_pretrained(tmp_path)
    for config in (by_name._resolve_quant_config(False, "text_encoder"), Config("blockwise")):
        layers = quantised_layers(
            type(encoder).from_pretrained(tmp_path, quantization_config=config)
        )
        assert {layer.recipe for layer in layers.values()} == {"blockwise"}


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("flux", {"ff.net.0.proj": "mlp norm", "ff.net.2": "mlp residual gate", "proj_mlp": "mlp"}),
        ("flux2", {"ff.linear_in": "gated norm", "ff.linear_out": "gated residual gate"}),
        ("qwen", {"img_mlp.net.0.proj": "mlp norm", "txt_mlp.net.2": "mlp residual gate"}),
        ("wan", {"ffn.net.0.proj": "mlp norm", "ffn.net.2": "mlp residual gate"}),
        ("sd3", {"ff.net.0.proj": "mlp norm", "ff.net.2": "mlp residual gate"}),
    ],
)
def test_blocks_are_fused(kind, expected):
    picture(kind, pipeline := converted(kind))
    report = fp8gemm.nn.report(denoiser_of(pipeline))
    for last, words in (expected | {"to_k": "joined"}).items():
        fused = next(row.fused for name, row in report.items() if name.endswith(last))
        assert all(word in " ".join(fused) for word in words.split()), (last, fused)


def lora_for(model):
    names = [name for name in quantised_layers(model) if name.endswith(("to_q", "proj", "net.2"))]
    return {
        f"transformer.{name}.lora_{part}.weight": 0.4 * torch.randn(shape)
        for name, layer in ((name, model.get_submodule(name)) for name in names)
        for part, shape in (("A", (4, layer.in_features)), ("B", (layer.out_features, 4)))
    }


@pytest.mark.parametrize("kind", ["flux", "wan"])
def test_lora_is_loaded_fused_and_unloaded(tmp_path, device, kind):
    pipeline, wide = converted(kind, device), tiny_pipeline(kind).to(device)
    plain, lora = picture(kind, pipeline), lora_for(pipeline.transformer)
    for each in (pipeline, wide):
        each.load_lora_weights(dict(lora))
    adapted = picture(kind, wide)
    allowed = min(FP8_ERROR, relative_error(plain, adapted) / 3)
    assert relative_error(picture(kind, pipeline), adapted) < allowed
    pipeline.unload_lora_weights()
    assert torch.equal(picture(kind, pipeline), plain)
    pipeline.load_lora_weights(dict(lora))
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    assert relative_error(picture(kind, pipeline), adapted) < allowed
    pipeline.save_pretrained(tmp_path)
    assert (
        relative_error(picture(kind, load_pipeline(kind, tmp_path).to(device)), adapted) < allowed
    )
    count = len(quantised_layers(fp8gemm.nn.convert(pipeline.transformer, "rowwise")))
    assert count == sum(
        layer.is_frozen for layer in quantised_layers(pipeline.transformer).values()
    )
    assert relative_error(picture(kind, pipeline), adapted) < allowed


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "nvfp4"])
@pytest.mark.parametrize("kind", ["flux", "wan", "sdxl"])
def test_fused_projections_stay_quantised(device, kind, recipe):
    model = denoiser_of(pipeline := tiny_pipeline(kind).to(device))
    fp8gemm.nn.convert(model, recipe)
    expected = picture(kind, pipeline)
    model.fuse_qkv_projections()
    joined = [layer for name, layer in model.named_modules() if name.endswith("kv")]
    assert joined and all(layer.is_frozen for layer in joined)
    assert relative_error(picture(kind, pipeline), expected) < FP8_ERROR / 2
    model.unfuse_qkv_projections()
    assert relative_error(picture(kind, pipeline), expected) < FP8_ERROR / 2


OFFLOADS = {
    "model": lambda pipeline, device: pipeline.enable_model_cpu_offload(device=device),
    "sequential": lambda pipeline, device: pipeline.enable_sequential_cpu_offload(device=device),
    **{
        f"{level}, {options}": lambda pipeline, device, level=level, options=options: (
            pipeline.enable_group_offload(
                torch.device(device),
                offload_type=level,
                num_blocks_per_group=1,
                **dict.fromkeys(options if device == "cuda" else (), True),
            )
        )
        for level in ("block_level", "leaf_level")
        for options in ((), ("use_stream", "record_stream"))
    },
}


@pytest.mark.parametrize("offload", OFFLOADS)
def test_offloading(device, offload):
    if device == "cpu" and ("stream" in offload or "level" not in offload):
        pytest.skip("diffusers needs a GPU for it")
    expected, pipeline = picture("flux", converted("flux", device)), converted("flux")
    OFFLOADS[offload](pipeline, device)
    for _ in range(2):
        assert relative_error(picture("flux", pipeline), expected) < FP8_ERROR / 2
    assert all(layer.is_frozen for layer in quantised_layers(pipeline.transformer).values())


def test_layers_that_the_loader_offloads_to_disk_are_quantised_too(tmp_path):
    (wide := tiny_denoiser("flux")).save_pretrained(tmp_path)
    places = {name: "disk" if "single" in name else "cpu" for name, _ in wide.named_children()}
    model = type(wide).from_pretrained(
        tmp_path,
        quantization_config=Config("rowwise"),
        device_map=places,
        offload_folder=tmp_path / "off",
    )
    assert (
        quantised_layers(model).keys()
        == quantised_layers(fp8gemm.nn.convert(wide, "rowwise")).keys()
    )
    found, expected = (picture("flux", tiny_pipeline("flux", each)) for each in (model, wide))
    assert relative_error(found, expected) < FP8_ERROR / 2


def test_repeated_blocks_compile_once_for_all_resolutions(device):
    pipeline = converted("flux", device)
    expected = {size: picture("flux", pipeline, size) for size in (16, 24, 40)}
    torch._dynamo.reset()
    pipeline.transformer.compile_repeated_blocks(fullgraph=True, dynamic=True)
    for size, eager in expected.items():
        with torch.compiler.set_stance("default" if size == 16 else "fail_on_recompile"):
            assert relative_error(picture("flux", pipeline, size), eager) < FP8_ERROR / 2


@pytest.mark.parametrize("kind", ["flux", "flux2", "wan"])
def test_warm_up_covers_every_resolution(emulator, kind):
    model = denoiser_of(pipeline := converted(kind))
    parts = [part for part in model.modules() if isinstance(part, Block | Mlp | fp8gemm.nn.Linear)]
    needs = rehearse(parts, named_target("sm90"))
    for size in (16, 64):
        picture(kind, pipeline, size)
    variants = {kernel.variant for kernel in emulator.kernels if hasattr(kernel, "variant")}
    assert variants and variants <= {*needs.variants}
    assert {unit for unit in emulator.kernels if not hasattr(unit, "variant")} <= {*needs.units}


@pytest.mark.parametrize("kind", ["flux", "wan"])
def test_a_denoiser_trains(device, tmp_path, kind):
    pipeline, calls, gradients = tiny_pipeline(kind), [], []
    wide = denoiser_of(pipeline)
    wide.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="load it wide"):
        type(wide).from_pretrained(tmp_path, quantization_config=Config("rowwise", training=True))
    with wide.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True):
        picture(kind, pipeline)
    trained = fp8gemm.nn.convert(copy.deepcopy(wide), "rowwise", training=True)
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(device, copy=True), calls[0])
    for model in (trained.to(device), wide.to(device)):
        with sdpa_kernel(SDPBackend.MATH):  # cuDNN's gets FLUX's gradients wrong in torch 2.11.
            model(*args, **kwargs)[0].square().mean().backward()
        found = (
            p.grad.flatten()
            for n, p in model.named_parameters()
            if "blocks." in n and p.grad is not None
        )
        gradients.append(torch.cat([*found]).double())
    assert 0 < relative_error(*gradients) < FP8_ERROR
