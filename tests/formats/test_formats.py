"""What holds for every declared format, and for recipes."""

import pickle

import pytest
import torch
from cases import relative_error

import fp8gemm
from fp8gemm import Recipe
from fp8gemm._core.dispatch import choose
from fp8gemm._core.kernels.target import named_target
from fp8gemm._core.problem import Variant
from fp8gemm._formats.elements import DTYPES
from fp8gemm._formats.granularities import BY_NAME, Format, nvfp4_global_scale
from fp8gemm._formats.inference import read_quantized
from fp8gemm._formats.joining import one_below_another, rows_of, stacked
from fp8gemm._formats.quantized import Quantized
from fp8gemm._formats.request import Request
from fp8gemm.nn._warm_up import rehearse

EVERY_FORMAT = [(name, element) for name, each in BY_NAME.items() for element in each.elements]


@pytest.mark.parametrize(("name", "element"), EVERY_FORMAT)
def test_a_format_keeps_its_values(device, name, element):
    x = torch.randn(300, 392, device=device) * torch.logspace(-3, -2, 300, device=device)[:, None]
    factor = nvfp4_global_scale(x) if "global_scale" in BY_NAME[name].keywords else None
    data, scale = fp8gemm.quantize(x, name, dtype=DTYPES[element], global_scale=factor)
    stated = Quantized(data, scale, Format.named(name, element), factor)
    values = stated.values()
    assert relative_error(values, x.double()) < 0.3 / 2 ** int(element[-1])
    assert (stated.shape, stated.format.granularity) == (x.shape, name)
    assert read_quantized(("", ""), data, scale, factor, stated.format.fp6).format == stated.format

    reference = Request(name, DTYPES[element]).evaluate(
        x.cpu(), None if factor is None else factor.cpu()
    )
    assert torch.equal(
        stated._replace(data=reference[0].to(device), scale=reference[1].to(device)).values(),
        values,
    )
    order = torch.randperm(300)
    parts = [rows_of(stated, index) for index in order.split(170)]
    assert torch.equal(one_below_another(parts).values(), values[order])
    assert torch.equal(stacked([stated] * 2).values()[1], values)


def test_a_preset_is_its_name():
    assert Recipe("Blockwise ") == "blockwise" and {Recipe("mxfp4"): 1}["mxfp4"]
    fast = Recipe("rowwise", accumulation="fast")
    assert fast != "rowwise" and str(fast) == "Recipe('rowwise', accumulation='fast')"
    assert pickle.loads(pickle.dumps(fast)) == fast


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"weights": "mxfp6"}, "recipe is 'mxfp6'"),
        ({"tokens": "mxfp8"}, "tokens is 'mxfp8'; use one of wide, fp8"),
        ({"weights": "mxfp4", "tokens": "nvfp4"}, "tokens is 'nvfp4'"),
        ({"weights": "nvfp4", "amax_cap": 3.0}, "only on FP8 tokens"),
        ({"weights": "nvfp4", "weight_rounding": "even"}, "weight_rounding takes effect only"),
        ({"static": True, "amax_cap": 3.0}, "amax_cap takes effect only"),
        ({"scale_rounding": "floor"}, "FP32 scales take 'rceil'"),
        ({"accumulation": "slow"}, "accumulation is 'slow'"),
    ],
)
def test_a_recipe_ignores_nothing(fields, message):
    with pytest.raises(ValueError, match=message):
        Recipe(**fields)


@pytest.mark.parametrize(
    ("recipe", "words"),
    [
        (Recipe("rowwise", accumulation="fast"), {"accumulation": "fast"}),
        (
            Recipe("mxfp4", tokens="fp8"),
            {"recipe": "mxfp4", "a_dtype": "bf16", "accumulation": "fast"},
        ),
        (Recipe("mxfp4", tokens="mxfp8"), {"recipe": "mxfp4", "a_dtype": "e4m3"}),
        (Recipe("nvfp4", tokens="nvfp4"), {"recipe": "nvfp4", "a_dtype": "e2m1"}),
    ],
    ids=str,
)
def test_a_converted_model_reaches_the_kernels_of_its_recipe(recipe, words):
    with torch.device("meta"):
        layer = fp8gemm.nn.convert(torch.nn.Linear(4096, 4096, dtype=torch.bfloat16), recipe)
    needs = rehearse([layer], named_target("sm90"), token_counts=[4096])
    assert layer.recipe == recipe and needs.variants == [Variant.of(**words)]
    expected = choose(next(iter(needs.problems)), needs.target).config
    assert fp8gemm.explain(4096, 4096, 4096, recipe, "sm90").config == expected


def test_static_and_capped_scales_saturate_tokens(device):
    x = torch.full((1, 32), 1000.0, device=device)
    for recipe, largest in ((Recipe(static=True), 448), (Recipe(amax_cap=3.0), 3)):
        layer = fp8gemm.nn.Linear(32, 32, bias=False, device=device, recipe=recipe)
        assert relative_error(layer(x), largest * layer.weight.double().sum(1)[None]) < 1e-3
        with pytest.raises(ValueError, match="training takes"):
            fp8gemm.nn.Linear(32, 32, recipe=recipe, training=True)
