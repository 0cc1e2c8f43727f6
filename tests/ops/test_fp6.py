"""MXFP6 weights."""

import pytest
import torch
from cases import LAYOUTS, name_of, relative_error, shipped_configs
from microscaled_cases import FP6_VARIANTS, FP6_WEIGHT_ONLY, fp6_values, micro_case, packed_fp6
from ops.test_microscaled_quantize import RULES, assert_same_bits, with_ties
from ops.test_quantize import varied

import fp8gemm
from fp8gemm._core.dispatch import choose
from fp8gemm._core.kernels import ARCHITECTURES
from fp8gemm._core.kernels.target import Target
from fp8gemm._core.problem import Problem
from fp8gemm._ops.matmul.check import check_product
from fp8gemm._ops.matmul.copies import for_whole_atoms

each_element = pytest.mark.parametrize("element", ["e2m3", "e3m2"])


@each_element
@pytest.mark.parametrize("rule", RULES)
def test_the_quantiser_gives_torchaos_bits(device, element, rule):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    x = with_ties(torch.float32)
    scale, codes = to_mx(
        x, f"fp6_{element}", 32, ScaleCalculationMode(rule), is_swizzled_scales=True
    )
    found = fp8gemm.quantize(x.to(device), "mxfp6", dtype=element, scale_rounding=rule)
    assert found[0].dtype == torch.uint8
    assert_same_bits(found, (packed_fp6(codes.long()), scale))


@each_element
@pytest.mark.parametrize("shape", [(1, 4), (3, 20), (131, 388)], ids=str)
def test_a_ragged_round_trip(device, element, shape):
    for place in LAYOUTS.values():
        x = place(varied(*shape, device=device))
        found = fp8gemm.quantize(x, "mxfp6", dtype=element)
        assert_same_bits(found, fp8gemm.quantize(x.cpu(), "mxfp6", dtype=element))
        assert relative_error(fp8gemm.dequantize(*found, dtype=element), x.double()) < 0.12


@pytest.mark.microscaled
@pytest.mark.parametrize("variant", FP6_VARIANTS, ids=name_of)
def test_ragged_products(device, variant):
    for shape in ((2, 4, 64), (5, 300, 4), (130, 257, 332), (0, 8, 32), (8, 8, 0)):
        case = micro_case(*shape, variant, device)
        case.check(mat2_dtype=variant.b_dtype)


@pytest.mark.gpu
@pytest.mark.microscaled
@pytest.mark.parametrize("config", shipped_configs(FP6_WEIGHT_ONLY)[::9], ids=str)
def test_configurations(config, usable_sms):
    case = micro_case(301, 1096, 1172, FP6_WEIGHT_ONLY, "cuda")
    case.check_in_guarded_window(alpha=0.5, beta=0.25, config=config, mat2_dtype="e2m3")
    usable_sms(8)
    case.check(config=config, mat2_dtype="e2m3")


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(1, 1, 4), (7, 4500, 128), (16, 131, 5412), (19, 9000, 1156)])
def test_every_gemv_tile(shape):
    case = micro_case(*shape, FP6_WEIGHT_ONLY, "cuda")
    configs = [config for config in shipped_configs(FP6_WEIGHT_ONLY) if config.family == "gemv"]
    if not configs:
        pytest.skip("Blackwell has no such family")
    for config in configs:
        case.check_in_guarded_window(0.5, 0.25, offset=3, config=config, mat2_dtype="e2m3")


@pytest.mark.microscaled
@each_element
def test_every_value_in_every_place(device, element):
    codes = (torch.arange(64)[:, None] + 7 * torch.arange(32)) % 64
    scale = fp8gemm.swizzle_scales(torch.arange(95, 159, dtype=torch.uint8)[:, None])
    weights = (t.to(device) for t in (packed_fp6(codes), scale.view(torch.float8_e8m0fnu)))
    x = torch.eye(32, device=device).bfloat16()
    expected = fp6_values(element)[codes] * 2.0 ** torch.arange(-32, 32)[:, None]
    assert torch.equal(
        fp8gemm.linear(x, *weights, weight_dtype=element).t().float().cpu(), expected
    )


@pytest.mark.microscaled
@pytest.mark.parametrize("activations", [None, "mxfp8", "mxfp4"])
def test_linear_eager_compiled_and_backward(device, activations):
    torch._dynamo.reset()
    x = torch.randn(40, 256, device=device).bfloat16().requires_grad_()
    wide = torch.randn(136, 256, device=device)

    def layer(x):
        weights = fp8gemm.quantize(wide, "mxfp6")
        return fp8gemm.linear(x, *weights, weight_dtype="e2m3", activations=activations)

    for run in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        limit = 0.14 if activations == "mxfp4" else 0.05
        result = run(x)
        assert relative_error(result, x.double() @ wide.double().t()) < limit
        (grad,) = torch.autograd.grad(result.sum(), x)
        assert relative_error(grad[0], wide.double().sum(0)) < 0.05
    with torch.no_grad():
        assert torch.equal(torch.compile(layer, fullgraph=True)(x), layer(x))


def test_blackwell_gets_rows_of_whole_runs():
    case = micro_case(8, 16, 128, FP6_VARIANTS[1])
    wider = torch.zeros(16, 128, dtype=torch.uint8)[:, :96].t()
    for b, is_copied in ((case.b, False), (wider, True)):
        product = check_product(
            case.a, b, case.scale_a, case.scale_b, out_dtype=torch.bfloat16, mat2_dtype="e2m3"
        )
        assert bool(for_whole_atoms(product)) == is_copied


def test_bad_arguments_are_named():
    x = torch.ones(2, 8).bfloat16()
    data, scale = fp8gemm.quantize(x, "mxfp6")
    for call, error, message in (
        (lambda: fp8gemm.quantize(x[:, :6], "mxfp6"), ValueError, "mxfp6 packs 4 values"),
        (lambda: fp8gemm.quantize(x, "mxfp6", dtype="e4m1"), ValueError, "dtype is 'e4m1'"),
        (lambda: fp8gemm.quantize(x, "mxfp8", dtype="e2m3"), TypeError, "dtype is e2m3"),
        (lambda: fp8gemm.linear(x, data, scale), TypeError, "weight has dtype torch.uint8"),
        (lambda: fp8gemm.linear(x, data, scale, weight_dtype="e2m1"), ValueError, "is 'e2m1'"),
        (lambda: fp8gemm.dequantize(data[:, :5], scale, dtype="e3m2"), ValueError, "in threes"),
        (lambda: fp8gemm.nn.Linear(8, 8, recipe="mxfp6"), ValueError, "recipe is 'mxfp6'"),
    ):
        with pytest.raises(error, match=message):
            call()


def test_which_architectures_have_it():
    ada = Target(ARCHITECTURES["sm89"], "", 128)
    assert choose(Problem(200, 4096, 4096, FP6_WEIGHT_ONLY), ada).config.family == "gemv"
    for arch, family in (
        ("sm90", "dequantizing"),
        ("sm100", "collective"),
        ("sm120", "collective"),
    ):
        assert fp8gemm.explain(200, 4096, 4096, "mxfp6", arch).config.family == family
