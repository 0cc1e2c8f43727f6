"""Microscaled weights with tokens that a layer quantises."""

from dataclasses import replace

import pytest
import torch
from cases import ARCH, relative_error, shipped_configs
from dense_cases import dense_layer
from expert_cases import expert_layer
from microscaled_cases import E2M1, ROUNDING, micro_case, packed

import fp8gemm
from fp8gemm._core.config import Config
from fp8gemm._ops.matmul.calls import ANY_MICROSCALED_MM

pytestmark = pytest.mark.microscaled
WIDE_TILE = Config((128, 128, 128), "requantizing", transposed=True)
WORTH_ROUNDING = (2064, 2048)  # Smaller weights do not repay the extra launch.


def rounding_mm(case, config, offs=None):
    return ANY_MICROSCALED_MM((*case.arguments[:4], offs), (case.out_dtype, True, None, config))


def requantizing_configs(variant):
    return [config for config in shipped_configs(variant) if config.family == "requantizing"]


@pytest.mark.parametrize(
    ("weights", "activations"), [("mxfp4", "mxfp8"), ("mxfp4", "mxfp4"), ("nvfp4", "nvfp4")]
)
@pytest.mark.parametrize("way", ["eager", "emulated", "compiled"])
def test_microscaled_tokens(request, device, weights, activations, way):
    torch._dynamo.reset()
    if way == "emulated" and device == "cpu":
        request.getfixturevalue("emulator")
    layer = dense_layer((2, 20), weights, device, gated=False).but(norm_weight=None)
    factor = torch.tensor([0.01], device=device) if weights == "nvfp4" else None
    asked = layer.but(activations=activations, input_scales=(factor,))
    tokens = fp8gemm.quantize(layer.x.flatten(0, 1), activations, global_scale=factor)
    rounded = fp8gemm.dequantize(*tokens, global_scale=factor).view_as(layer.x)

    def wrap(linear):
        compiled = torch.compile(linear, fullgraph=True, backend="aot_eager")
        return compiled if way == "compiled" else linear

    result = asked.run(wrap)
    assert relative_error(result, layer.oracle(rounded)) < 0.005
    assert relative_error(result, layer.oracle()) > 0.01
    few = {"x": layer.x[:, :16], "residual": layer.options["residual"][:, :16]}
    assert torch.equal(asked.but(**few).run(), layer.but(**few).run())
    normed = {"norm_weight": torch.full((272,), 2.0, device=device)}
    assert relative_error(asked.but(**normed).run(wrap), layer.but(**normed).oracle()) < 0.15


def test_in_batch_invariant_mode_few_tokens_are_quantised_too(device):
    layer = dense_layer((40,), "mxfp4", device, gated=False, extras=False).but(activations="mxfp8")
    with fp8gemm.batch_invariant():
        for each in (layer, layer.but(activations="fp8")):
            assert torch.equal(each.run()[:3], each.but(each.x[:3]).run())


@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4", "rowwise"])
@pytest.mark.parametrize("tokens", [3, 300])
def test_fp8_is_a_permission(device, recipe, tokens):
    torch._dynamo.reset()
    layer = dense_layer((tokens,), recipe, device, *WORTH_ROUNDING, gated=False)
    asked = layer.but(activations="fp8")
    rounds = (device, ARCH.name, recipe, tokens) == ("cuda", "sm90", "mxfp4", 300)
    assert torch.equal(asked.run(), layer.run()) != rounds
    compiled = asked.run(lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))
    assert max(relative_error(each, layer.oracle()) for each in (asked.run(), compiled)) < 0.03


@pytest.mark.parametrize("tokens", [1, 150, 700])
def test_experts(device, tokens):
    layer = expert_layer(tokens, 4, 2, recipe="mxfp4", device=device, bias=True)
    layer.ids[0, 0] = -1
    result = layer.but(activations="fp8").run()
    assert relative_error(result, layer.oracle(False)) < 0.06
    assert torch.equal(result, layer.run()) != (
        (device, ARCH.name) == ("cuda", "sm90") and tokens > 1
    )


def test_bad_words_are_named():
    for recipe, word in (("mxfp4", "nvfp4"), ("nvfp4", "mxfp8"), ("rowwise", "mxfp8")):
        with pytest.raises(ValueError, match=f"activations, with {recipe} weights, is '{word}'"):
            dense_layer((2,), recipe, "cpu", gated=False).but(activations=word).run()
    with pytest.raises(ValueError, match="activations is 'mxfp8'"):
        expert_layer(3, recipe="mxfp4").but(activations="mxfp8").run()


def test_fast_accumulation_alone_does_not_round_tokens(emulator):
    layer = dense_layer((300,), "mxfp4", "cpu", *WORTH_ROUNDING, gated=False).but(
        use_fast_accum=True
    )
    for activations, family in ((None, "dequantizing"), ("fp8", "requantizing")):
        layer.but(activations=activations).run()
        assert emulator.kernels[-1].config.family == family


@pytest.mark.gpu
@pytest.mark.sm90
class TestTheRequantizingFamily:
    @pytest.mark.parametrize("width", sorted({c.tile[1] for c in requantizing_configs(ROUNDING)}))
    def test_every_configuration(self, width, usable_sms):
        shapes = ((3, 328, 400), (301, 1096, 1170), (70, 130, 8322))
        cases = [micro_case(*shape, ROUNDING, "cuda", None) for shape in shapes]
        cases[2].a[:, 512:8000] = cases[2].left.values[:, 512:8000] = 0  # Keeps the sums exact.
        for sms in (100, 8):
            usable_sms(sms)
            for config in requantizing_configs(ROUNDING):
                for case in cases * (config.tile[1] == width):
                    case.assert_gives(rounding_mm(case, config))

    def test_groups(self):
        sizes = [5, 0, 250, 1]
        cases = [micro_case(size, 264, 416, ROUNDING, "cuda", None) for size in sizes]
        weights, scales = (
            torch.stack([t.view(torch.uint8) for t in each]).view(each[0].dtype)
            for each in zip(*((case.b.t(), case.scale_b) for case in cases), strict=True)
        )
        whole = cases[0].but(a=torch.cat([c.a for c in cases]), b=weights.mT, scale_b=scales)
        ends = torch.tensor(sizes, device="cuda").cumsum(0).int()
        for config in requantizing_configs(replace(ROUNDING, grouping="m"))[:2]:
            result = rounding_mm(whole, config, ends)
            whole.assert_gives(result, torch.cat([case.exact() for case in cases]))

    def test_weights_are_exact_down_to_fourteen_steps_below_their_rows_largest(self):
        case = micro_case(64, 256, 64, ROUNDING, "cuda", None)
        codes = torch.arange(64, device="cuda").repeat(256, 1) % 16
        rows = torch.arange(256, device="cuda")
        exponents = torch.stack([60 + rows // 2, 60 + rows // 2 - rows % 32], 1).to(torch.uint8)
        exponents[255, 1] = 255
        own = case.right
        own.data, own.values = packed(codes), torch.tensor(E2M1, device="cuda")[codes]
        own.scale = exponents.view(torch.float8_e8m0fnu)
        eye = torch.eye(64, device="cuda").bfloat16()
        found = rounding_mm(case.but(a=eye, b=own.data.t(), scale_b=own.swizzled), WIDE_TILE).t()
        errors = (found - own.exact).abs().amax(1) / own.exact.abs().amax(1)
        assert not errors[rows % 32 <= 14].any() and errors[:255].max() < 2**-18
        assert found[255].isnan().all()

    def test_a_tokens_nan_stays_in_its_row(self):
        case = micro_case(70, 136, 256, ROUNDING, "cuda", None)
        case.a[5, 9] = torch.nan
        assert rounding_mm(case, WIDE_TILE).isnan().any(1).nonzero().tolist() == [[5]]


@pytest.mark.microscaled
def test_a_layer_finds_the_global_scale_of_small_nvfp4_tokens(device):
    x, weight = (0.002 * torch.randn(size, 256, device=device).bfloat16() for size in (40, 128))
    factor = weight.float().abs().max() / (6 * 448)
    weights = fp8gemm.quantize(weight, "nvfp4", global_scale=factor)
    result = fp8gemm.linear(x, *weights, global_scale=factor, activations="nvfp4")
    assert relative_error(result, x.double() @ weight.double().T) < 0.16
    with fp8gemm.batch_invariant(), pytest.raises(ValueError, match="need an input_scale"):
        fp8gemm.linear(x, *weights, global_scale=factor, activations="nvfp4")
