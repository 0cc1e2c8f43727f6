"""linear, nn.Linear, convert and warm_up."""

import copy

import pytest
import torch
from cases import relative_error
from model_cases import tiny
from safetensors.torch import load_file, save_file

import fp8gemm
from fp8gemm._core import build as _build
from fp8gemm._core.build import BuildError
from fp8gemm._core.dispatch.layers import configs_in_tables
from fp8gemm._core.kernels.instance import Kernel
from fp8gemm._core.kernels.target import named_target
from fp8gemm._core.runtime import library, steps
from fp8gemm._ops.dense.op import BARE_LINEAR
from fp8gemm.nn._fusion import Block, Mlp
from fp8gemm.nn._layer import Layer
from fp8gemm.nn._warm_up import rehearse

each_recipe = pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
QUANTISATION_ERROR = 0.045  # Of a product of two e4m3 operands.


def mlp(device="cpu", dtype=torch.bfloat16):
    layers = torch.nn.Linear(256, 384), torch.nn.GELU(), torch.nn.Linear(384, 136, bias=False)
    return torch.nn.Sequential(*layers).to(device, dtype)


def rounded(x, granularity, **options):
    return fp8gemm.dequantize(*fp8gemm.quantize(x, granularity, **options)).double()


@pytest.mark.parametrize(
    ("weights", "activations"),
    [("tensorwise", "rowwise"), ("rowwise", "rowwise"), ("128x128", "1x128")],
)
@pytest.mark.parametrize("leading", [(), (5,), (2, 0), (2, 3, 4)], ids=str)
def test_linear_is_the_product_of_the_rounded_operands(device, weights, activations, leading):
    x, weight, bias = (
        torch.randn(shape, device=device).bfloat16() for shape in ((*leading, 256), (136, 256), 136)
    )
    result = fp8gemm.linear(x, *fp8gemm.quantize(weight, weights), bias)
    expected = rounded(x.view(-1, 256), activations) @ rounded(weight, weights).T + bias
    assert (result.shape, result.dtype) == ((*leading, 136), x.dtype)
    torch.testing.assert_close(result.view(-1, 136).double(), expected, rtol=0.005, atol=0.02)


def test_a_static_scale_or_a_cap_saturates_activations(device):
    weight = fp8gemm.quantize(torch.eye(16, device=device) * 448, "rowwise")
    x = torch.full((1, 16), 1000.0, dtype=torch.bfloat16, device=device)
    static = fp8gemm.linear(x, *weight, input_scale=torch.tensor(0.5, device=device))
    assert static.unique().tolist() == [224 * 448]
    assert fp8gemm.linear(x, *weight, amax_cap=448).unique().tolist() == [448 * 448]


def test_bad_arguments_are_named():
    x, (weight, scale) = torch.ones(2, 32), fp8gemm.quantize(torch.ones(8, 32), "rowwise")
    with pytest.raises(ValueError, match=r"x is \(2, 31\) and weight \(8, 32\)"):
        fp8gemm.linear(x[:, 1:], weight, scale)
    with pytest.raises(ValueError, match=r"weight_scale has shape \(7, 1\)"):
        fp8gemm.linear(x, weight, scale[1:])
    with pytest.raises(TypeError, match=r"weight has dtype torch\.float32"):
        fp8gemm.linear(x, weight.float(), scale)
    with pytest.raises(ValueError, match="recipe is 'int8'"):
        fp8gemm.nn.convert(mlp(), "int8")


@each_recipe
def test_a_converted_model_is_close_and_half_the_size(device, recipe):
    def size(model):
        return sum(tensor.nbytes for tensor in model.state_dict().values())

    original = mlp(device)
    model = copy.deepcopy(original)
    assert fp8gemm.nn.convert(model, recipe) is model
    x = torch.randn(3, 7, 256, device=device).bfloat16()
    assert 0.01 < relative_error(model(x), original(x).double()) < 1.5 * QUANTISATION_ERROR
    assert size(model) < 0.51 * size(original)


def test_what_convert_leaves_alone():
    model = torch.nn.ModuleDict({name: torch.nn.Linear(16, 16) for name in ("a", "b", "head")})
    model["attention"] = torch.nn.MultiheadAttention(16, 2)
    model["embedding"] = torch.nn.Embedding(16, 16)
    model["embedding"].weight = model["head"].weight
    for _ in range(2):
        fp8gemm.nn.convert(model, "rowwise", filter=lambda layer, name: name != "b")
    assert [n for n, m in model.named_modules() if isinstance(m, fp8gemm.nn.Linear)] == ["a"]


@each_recipe
def test_weights_survive_a_change_of_type(recipe):
    model = fp8gemm.nn.convert(mlp(dtype=torch.float32), recipe)
    weight, scale = model[0].weight.codes.clone(), model[0].weight_scale.clone()
    model.to(torch.bfloat16).half()
    assert model[0].weight.dtype == model[0].bias.dtype == torch.float16
    assert torch.equal(model[0].weight.codes.float(), weight.float())
    assert torch.equal(model[0].weight_scale, scale)
    assert model(torch.ones(256).half()).dtype == torch.float16
    assert model.to("meta")[0].weight_scale.is_meta


@each_recipe
def test_a_state_dict_goes_through_safetensors(device, recipe, tmp_path):
    saved, fresh = (fp8gemm.nn.convert(mlp(device), recipe) for _ in range(2))
    saved[0].recipe = fp8gemm.Recipe(recipe, amax_cap=1.5)
    saved[2].input_scale = torch.full((1, 1), 1e-3, device=device)
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    fresh.load_state_dict(load_file(tmp_path / "model.safetensors"))
    x = torch.randn(5, 256, device=device).bfloat16()
    assert torch.equal(fresh(x), saved(x))


def test_a_state_dict_of_another_recipe_is_refused():
    model = fp8gemm.nn.convert(mlp(), "rowwise")
    before = model[0].weight.float()
    with pytest.raises(RuntimeError, match=r"0\.weight and its scales are not rowwise"):
        model.load_state_dict(fp8gemm.nn.convert(mlp(), "blockwise").state_dict(), strict=False)
    assert torch.equal(model[0].weight.float(), before)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("recipe", ["tensorwise", "blockwise"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_rehearsal_finds_all_that_a_model_launches(request, kind, recipe, training):
    model = fp8gemm.nn.convert(tiny(kind), recipe, training=training)
    parts = [m for m in model.modules() if isinstance(m, Layer | Mlp | Block)]
    needs, launched = rehearse(parts, named_target("sm90")), set()
    assert all(p.grad is None and not p.is_meta for p in model.parameters())
    if training and kind == "qwen3_moe":  # The emulator has no groups along K.
        assert {variant.grouping for variant in needs.variants} == {"none", "m", "k"}
        return
    emulator = request.getfixturevalue("emulator")
    model.cpu()
    for tokens in (1, 40, 300):
        with torch.set_grad_enabled(training):
            result = model(torch.zeros(1, tokens, dtype=torch.long)).logits
        training and result.sum().backward()
        launched |= set(emulator.kernels)
    arch = needs.target.arch
    known = {
        Kernel.serving(arch, v, c)
        for v in needs.variants
        for c in configs_in_tables(needs.target, v)
    }
    assert launched <= known | {*needs.units}


@pytest.mark.gpu
def test_after_warm_up_no_batch_size_needs_a_new_kernel(monkeypatch):
    model = fp8gemm.nn.convert(mlp("cuda"), "blockwise")
    library.load.cache_clear()
    steps._product_step.cache_clear()
    fp8gemm.warm_up(model)

    def refuse(kernel):
        raise BuildError(f"{kernel.name} was not warmed up")

    monkeypatch.setattr(_build, "obtain", refuse)
    BARE_LINEAR.plans.entries.clear()
    for tokens in (1, 2, 40, 130, 700, 5000):
        assert model(torch.ones(tokens, 256, device="cuda").bfloat16()).isfinite().all()


@pytest.mark.gpu
@each_recipe
def test_batch_sizes_that_share_a_plan(recipe):
    layer = fp8gemm.nn.Linear(384, 136, device="cuda", dtype=torch.bfloat16, recipe=recipe)
    x = torch.randn(1100, 384, device="cuda").bfloat16()
    data, scale = fp8gemm.quantize(x, "1x128" if recipe == "blockwise" else "rowwise")
    weights = layer.weight.codes.t(), layer.weight_scale.t()
    with torch.no_grad(), fp8gemm.batch_invariant():
        whole = layer(x)
        for m in (*range(2, 40), *range(80, 40, -1), 1025, 1088, 1087):
            assert torch.equal(layer(x[None, :m])[0], whole[:m])
            assert torch.equal(layer(x[:m].t().contiguous().t()), whole[:m])
            rows = scale[:m].t().contiguous().t()
            product = fp8gemm.scaled_mm(
                data[:m], weights[0], rows, weights[1], layer.bias, None, x.dtype
            )
            assert torch.equal(product, whole[:m])
