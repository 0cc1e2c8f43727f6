"""The quantisers for MX and NVFP4."""

import pytest
import torch
from cases import LAYOUTS, relative_error
from microscaled_cases import FP4, quantized
from ops.test_quantize import varied

import fp8gemm

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RULES = ["floor", "ceil", "even", "rceil"]
each_format = pytest.mark.parametrize("recipe", ["mxfp8", "mxfp4", "nvfp4"])


def bits(tensor):
    return tensor.view(torch.uint8)


def assert_same_bits(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert torch.equal(bits(ours).cpu().flatten(), bits(theirs).cpu().flatten())


def with_ties(dtype):
    """Rows of many magnitudes, and rows of sixteenths, many of which lie between two codes."""
    sixteenths = torch.randint(-96, 97, (100, 352)) / 16
    return torch.cat([varied(150, 352, torch.float32) * 1e-2, sixteenths, torch.zeros(1, 352)]).to(
        dtype
    )


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", [E4M3, E5M2, FP4], ids=str)
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32], ids=str)
def test_mx_gives_torchaos_bits(device, source, dtype, rule):
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    x, recipe = with_ties(source), "mxfp4" if dtype == FP4 else "mxfp8"
    scale, data = to_mx(x, dtype, 32, ScaleCalculationMode(rule), is_swizzled_scales=True)
    found = fp8gemm.quantize(x.to(device), recipe, dtype=dtype, scale_rounding=rule)
    assert_same_bits(found, (data, scale))


@pytest.mark.parametrize("factor", [1.0, 0.0137])
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float32], ids=str)
def test_nvfp4_gives_torchaos_bits(device, source, factor):
    from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize
    from torchao.prototype.mx_formats.utils import to_blocked

    x, global_scale = with_ties(source), torch.tensor(factor)
    scale, data = nvfp4_quantize(x, 16, global_scale)
    found = fp8gemm.quantize(x.to(device), "nvfp4", global_scale=global_scale.to(device))
    assert_same_bits(found, (data, to_blocked(scale)))


@pytest.mark.parametrize(("recipe", "error"), [("mxfp8", 0.04), ("mxfp4", 0.13), ("nvfp4", 0.11)])
def test_a_ragged_round_trip(device, recipe, error):
    x = torch.randn(102, 131, device=device).t()
    options = {"global_scale": torch.tensor([0.01], device=device)} if recipe == "nvfp4" else {}
    result = fp8gemm.dequantize(*fp8gemm.quantize(x, recipe, **options), **options)
    assert relative_error(result, x.double()) < error


@each_format
def test_zeros_nan_and_infinity(device, recipe):
    x = torch.zeros(3, 64, device=device)
    x[1, 40], x[2, 40] = torch.nan, torch.inf
    data, scale = quantized(x, recipe)
    result = fp8gemm.dequantize(data, scale)
    assert result[1:, 32:48].isnan().all() and not result[0].any() and not result[:, :32].any()
    if recipe != "nvfp4":
        assert bits(fp8gemm.unswizzle_scales(scale, 3, 2)).tolist() == [[0, 0], [0, 255], [0, 255]]
    assert fp8gemm.dequantize(*quantized(x[:0], recipe)).shape == (0, 64)


@pytest.mark.parametrize("rule", RULES)
def test_mx_spans_the_whole_range(device, rule):
    x = (2.0 ** torch.arange(-130, 128, device=device).double()).float()[:, None].repeat(1, 32)
    assert torch.equal(fp8gemm.dequantize(*fp8gemm.quantize(x, "mxfp8", scale_rounding=rule)), x)


@pytest.mark.gpu
@each_format
def test_kernels_give_the_references_bits(recipe):
    inputs = [place(varied(200, 392, device="cuda")) for place in LAYOUTS.values()]
    inputs += [varied(*shape, torch.float16, "cuda") for shape in ((1, 2), (3, 100), (257, 1030))]
    for x in inputs:
        assert_same_bits(quantized(x, recipe), quantized(x.cpu(), recipe))


@each_format
def test_compiled(device, recipe):
    torch._dynamo.reset()
    x = varied(130, 300, device=device)
    options = {"scale_rounding": "even"}
    if recipe == "nvfp4":
        options = {"global_scale": torch.tensor(0.3, device=device)}
    compiled = torch.compile(fp8gemm.quantize, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(x, recipe, **options), fp8gemm.quantize(x, recipe, **options))


@pytest.mark.parametrize(
    ("recipe", "options", "error", "message"),
    [
        ("mxfp4", {"dtype": E5M2}, TypeError, "dtype is torch.float8_e5m2"),
        ("mxfp8", {"scale_rounding": "up"}, ValueError, "scale_rounding is 'up'"),
        ("nvfp4", {}, ValueError, "nvfp4 needs a global_scale"),
        (
            "nvfp4",
            {"scale_rounding": "ceil", "global_scale": torch.ones(1)},
            ValueError,
            "scale_rounding takes effect only",
        ),
        ("mxfp8", {"global_scale": torch.ones(())}, ValueError, "global_scale takes effect only"),
        ("nvfp4", {"global_scale": torch.ones(2)}, ValueError, "has 2 elements"),
        ("nvfp4", {"amax_cap": 3.0}, ValueError, "amax_cap takes effect only"),
        ("nvfp4", {"scale": torch.ones(())}, ValueError, "scale takes effect only"),
    ],
)
def test_bad_arguments_are_named(recipe, options, error, message):
    with pytest.raises(error, match=message):
        fp8gemm.quantize(torch.ones(2, 2), recipe, **options)


def test_fp4_needs_an_even_k():
    with pytest.raises(ValueError, match="x has 3 columns"):
        fp8gemm.quantize(torch.ones(2, 3), "mxfp4")
