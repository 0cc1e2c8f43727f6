"""Published files. Their own libraries write them, and read what we save."""

import json
from pathlib import Path

import pytest
import torch
from cases import relative_error
from diffusion_cases import BF16, diffusers, picture, tiny_denoiser, tiny_pipeline
from model_cases import quantised_layers
from safetensors.torch import load_file, save_file

import fp8gemm
from fp8gemm import Recipe
from fp8gemm._checkpoints.diffusion import Published

comfy = pytest.importorskip("comfy_kitchen.tensor")
DATA = Path(__file__).parents[1] / "data" / "modelopt_flux"
LAYOUTS = {
    **dict.fromkeys(("float8_e4m3fn", "float8_e5m2"), "TensorCoreFP8Layout"),
    **{"mxfp8": "TensorCoreMXFP8Layout", "nvfp4": "TensorCoreNVFP4Layout"},
    "int8_tensorwise": "TensorWiseINT8Layout",
}
# FLUX.2's original names, and ours. Those with several are joined.
ORIGINAL = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    **{
        f"{old}_in.{side}_layer": f"time_guidance_embed.{new}_embedder.linear_{number}"
        for old, new in (("time", "timestep"), ("guidance", "guidance"))
        for number, side in enumerate(("in", "out"), 1)
    },
    **{
        f"{name}.lin": f"{name}.linear"
        for name in (
            "double_stream_modulation_img",
            "double_stream_modulation_txt",
            "single_stream_modulation",
        )
    },
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
    **{
        f"double_blocks.0.{old}": " ".join(f"transformer_blocks.0.{each}" for each in new.split())
        for old, new in {
            "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
            "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
            **{"img_attn.proj": "attn.to_out.0", "txt_attn.proj": "attn.to_add_out"},
            **{"img_mlp.0": "ff.linear_in", "img_mlp.2": "ff.linear_out"},
            **{"txt_mlp.0": "ff_context.linear_in", "txt_mlp.2": "ff_context.linear_out"},
            **{"img_attn.norm.query_norm": "attn.norm_q", "img_attn.norm.key_norm": "attn.norm_k"},
            "txt_attn.norm.query_norm": "attn.norm_added_q",
            "txt_attn.norm.key_norm": "attn.norm_added_k",
        }.items()
    },
    **{
        f"single_blocks.0.{old}": f"single_transformer_blocks.0.attn.{new}"
        for old, new in {
            **{"linear1": "to_qkv_mlp_proj", "linear2": "to_out"},
            **{"norm.query_norm": "norm_q", "norm.key_norm": "norm_k"},
        }.items()
    },
}


@pytest.fixture(autouse=True)
def installed():
    fp8gemm.diffusers.install()
    yield
    fp8gemm.diffusers.uninstall()


def as_comfy(weights, form, **marker):
    """A layer's tensors, and its values."""
    options = {"dtype": getattr(torch, form)} if form.startswith("float8") else {}
    packed = comfy.QuantizedTensor.from_float(weights.float(), LAYOUTS[form], **options)
    tensors = packed.state_dict("weight")
    if form == "mxfp8":
        tensors["weight_scale"] = tensors["weight_scale"].view(torch.uint8)
    text = json.dumps({"format": form, **marker}).encode()
    return tensors | {"comfy_quant": torch.tensor([*text], dtype=torch.uint8)}, packed.dequantize()


def as_bfl(weights, form):
    from diffusers.quantizers.bfl import utils

    parts = getattr(utils, f"quantize_{form}")(weights)
    tensors = dict(zip(("weight", "weight_scale", "weight_scale_2"), parts, strict=False))
    given = {"input_scale": torch.tensor(0.01)} if form == "nvfp4" else {}
    return tensors | given, getattr(utils, f"dequantize_{form}")(*parts)


def changed(layer, **changes):
    """A name takes the place of another, and a function changes a tensor."""
    tensors, values = layer
    for name, change in changes.items():
        old = tensors.pop(name, None)
        if isinstance(change, str):
            tensors[change] = old
        elif change is not None:
            tensors[name] = change(old)
    return tensors, values


def as_old_comfy(weights):
    scale = {"scale_input": lambda _: torch.tensor(0.05)}
    return changed(
        as_comfy(weights, "float8_e4m3fn"), weight_scale="scale_weight", comfy_quant=None, **scale
    )


def as_cast(weights):
    return {"weight": (codes := weights.to(torch.float8_e4m3fn))}, codes.float()


class File:
    """FLUX.2 under its original names. `values` are those of the wide model that it stands for."""

    def __init__(self, folder, write, extra=None, header=None):
        self.model, self.folder, self.path = (
            tiny_denoiser("flux2"),
            folder,
            folder / "a.safetensors",
        )
        self.model.save_config(folder)
        self.values, tensors = self.model.state_dict(), dict(extra or {})
        for old, new in ORIGINAL.items():
            keys = [f"{name}.weight" for name in new.split()]
            weights = torch.cat([self.values[key] for key in keys])
            own, values = {"weight" if weights.dim() == 2 else "scale": weights}, weights
            if weights.dim() == 2 and ("blocks" in old or "adaLN" in old):
                own, values = write(weights)
            values = values.roll(len(values) // 2, 0) if "adaLN" in old else values
            self.values |= dict(zip(keys, values.chunk(len(keys)), strict=True))
            tensors |= {f"{old}.{name}": t.contiguous() for name, t in own.items()}
        save_file(tensors, self.path, header)

    def load(self, **options):
        return type(self.model).from_single_file(self.path, config=str(self.folder), **options)

    def assert_is(self, model, recipe, device="cpu"):
        layers = quantised_layers(model)
        assert {layers[name].recipe for name in layers if "blocks" in name} == {recipe}
        assert sum("blocks" in name for name in layers) == 14
        for key, parameter in model.named_parameters():
            values = parameter.quantized.values() if key[:-7] in layers else parameter
            assert torch.allclose(values, self.values[key].to(values.dtype), 1e-6, 0), key
        self.model.load_state_dict(self.values)
        found, expected = (
            picture("flux2", tiny_pipeline("flux2", m).to(device)) for m in (model, self.model)
        )
        assert relative_error(found, expected) < 0.06


STATIC, WIDE = Recipe("tensorwise", static=True), Recipe("tensorwise", "wide")
OLD = {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
WRITERS = {
    **{
        f"comfy {form}": (lambda w, form=form: as_comfy(w, form), {}, recipe)
        for form, recipe in zip(
            LAYOUTS, ("tensorwise", "tensorwise", "mxfp8", "nvfp4"), strict=False
        )
    },
    "comfy static": (
        lambda w: changed(as_comfy(w, "float8_e4m3fn"), input_scale=lambda _: torch.tensor(0.05)),
        {},
        STATIC,
    ),
    "comfy wide": (
        lambda w: as_comfy(w, "float8_e4m3fn", full_precision_matrix_mult=True),
        {},
        WIDE,
    ),
    "comfy header": (
        lambda w: changed(as_comfy(w, "nvfp4"), comfy_quant=None),
        {
            "header": {
                "_quantization_metadata": json.dumps(
                    {"layers": {k: {"format": "nvfp4"} for k in ORIGINAL if "norm" not in k}}
                )
            },
        },
        "nvfp4",
    ),
    "old comfy": (as_old_comfy, {"extra": OLD}, STATIC),
    "old comfy wide": (
        as_old_comfy,
        {"extra": {"scaled_fp8": torch.zeros(2).to(torch.float8_e4m3fn)}},
        WIDE,
    ),
    "bfl fp8r": (lambda w: as_bfl(w, "fp8r"), {}, "rowwise"),
    "bfl nvfp4": (lambda w: as_bfl(w, "nvfp4"), {}, "nvfp4"),
    "lightx2v": (
        lambda w: changed(as_bfl(w, "fp8r"), weight_scale=lambda s: s[:, None]),
        {},
        "rowwise",
    ),
}


@pytest.mark.microscaled
@pytest.mark.parametrize("writer", WRITERS)
def test_a_single_file_keeps_its_bits(tmp_path, device, writer):
    write, options, recipe = WRITERS[writer]
    file = File(tmp_path, write, **options)
    file.assert_is(file.load(), recipe, device)


def test_any_config_that_fits_reads_it(tmp_path):
    file = File(tmp_path, lambda weights: as_bfl(weights, "fp8r"))
    file.assert_is(file.load(quantization_config=diffusers.BFLQuantizationConfig()), "rowwise")
    half = diffusers.ComfyQuantizationConfig(torch.float16)
    assert file.load(quantization_config=half).dtype == torch.float16
    fp8gemm.diffusers.uninstall()
    with pytest.warns(UserWarning, match="quantised already, so nvfp4 is not applied"):
        file.assert_is(file.load(quantization_config=fp8gemm.diffusers.Config("nvfp4")), "rowwise")
    assert not quantised_layers(file.load(quantization_config=diffusers.BFLQuantizationConfig()))


def test_files_without_scales(tmp_path):
    config, file = fp8gemm.diffusers.Config("rowwise"), File(tmp_path, as_cast)
    assert not quantised_layers(file.load())
    with pytest.warns(UserWarning, match="quantised already"):
        file.assert_is(file.load(quantization_config=config), "tensorwise")
    file = File(tmp_path, lambda weights: ({"weight": weights}, weights))
    found, expected = (
        file.load(quantization_config=config),
        fp8gemm.nn.convert(file.load(dtype=BF16), "rowwise"),
    )
    assert torch.equal(*(picture("flux2", tiny_pipeline("flux2", m)) for m in (found, expected)))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: as_comfy(w, "int8_tensorwise"),
        lambda w: changed(as_comfy(w, "nvfp4"), pre_quant_scale=lambda _: torch.ones(w.shape[1])),
    ],
    ids=["int8", "awq"],
)
def test_what_we_do_not_serve_goes_to_diffusers(tmp_path, write):
    file = File(tmp_path, write)
    model = file.load(quantization_config=diffusers.ComfyQuantizationConfig())
    assert type(model.transformer_blocks[0].attn.to_q).__name__ == "ComfyLinear"
    with pytest.raises(ValueError, match=r"int8_tensorwise|pre_quant_scale"):
        file.load(quantization_config=fp8gemm.diffusers.Config("rowwise"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"comfy_quant": lambda marker: marker[:-1]}, "markers are malformed"),
        ({"weight_scale": None}, "weight needs both weights and their scale"),
        ({"weight_scale": lambda scale: scale * torch.nan}, "weight_scale is not finite"),
        ({"weight_scale": lambda scale: scale.expand(5)}, r"weight_scale has shape \(5,\)"),
        ({"weight": lambda codes: codes[:, :-16]}, r"has shape \(\d+, \d+\); the model has"),
    ],
)
def test_a_damaged_file_is_an_error(tmp_path, changes, message):
    file = File(tmp_path, lambda weights: changed(as_comfy(weights, "float8_e4m3fn"), **changes))
    with pytest.raises(ValueError, match=message):
        file.load()


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "mxfp8", "nvfp4"])
def test_diffusers_reads_the_weights_that_we_save(tmp_path, recipe):
    fp8gemm.diffusers.uninstall()
    model = fp8gemm.nn.convert(tiny_denoiser("flux2"), recipe)
    model.save_pretrained(tmp_path)
    tiny_denoiser("flux2").save_config(tmp_path / "wide")
    config = (
        diffusers.BFLQuantizationConfig
        if recipe == "rowwise"
        else diffusers.ComfyQuantizationConfig
    )
    theirs = type(model).from_single_file(
        tmp_path / "diffusion_pytorch_model.safetensors",
        config=str(tmp_path / "wide"),
        quantization_config=config(),
    )
    values = theirs.dequantize().state_dict()
    for key, expected in fp8gemm.nn.restore(model).state_dict().items():
        assert torch.allclose(values[key], expected, rtol=2**-6, atol=0), key


@pytest.mark.parametrize(("name", "recipe"), [("fp8", STATIC), ("nvfp4", "nvfp4")])
def test_a_folder_that_modelopt_exported(name, recipe):
    model = diffusers.FluxTransformer2DModel.from_pretrained(DATA / name)
    layers, values = quantised_layers(model), load_file(DATA / name / "values.safetensors")
    assert values and {layer.recipe for layer in layers.values()} == {recipe}
    for key, expected in values.items():
        assert torch.allclose(layers[key].weight.dequantize(), expected, rtol=2**-7, atol=0), key


def test_a_header_may_name_layers_without_their_prefix():
    tensors, values = as_comfy(torch.randn(128, 64), "nvfp4")
    tensors = {f"model.a.{key}": tensor for key, tensor in tensors.items() if key != "comfy_quant"}
    header = {"_quantization_metadata": '{"layers": {"a": {"format": "nvfp4"}}}'}
    found = Published(tensors, "", header).matrix("model.a.weight").weights.values()
    assert torch.allclose(found, values)


def test_padding_is_dropped(tmp_path):
    (model := tiny_denoiser("qwen", joint_attention_dim=40)).save_config(tmp_path)
    tensors, values = as_comfy(model.txt_in.weight.detach(), "mxfp8")
    state = model.state_dict() | {f"txt_in.{key}": tensor for key, tensor in tensors.items()}
    assert state["txt_in.weight"].shape == (128, 64)
    layer = type(model).from_single_file(state, config=str(tmp_path)).txt_in
    assert torch.equal(layer.weight.quantized.values(), values)
