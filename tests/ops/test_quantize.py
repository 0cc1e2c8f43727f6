"""quantize and dequantize."""

import pytest
import torch
from cases import LAYOUTS, bits, name_of, relative_error
from torch._dynamo.testing import CompileCounterWithBackend

import fp8gemm

SHAPES = {"tensorwise": (1, 1), "rowwise": (130, 1), "1x128": (130, 3), "128x128": (2, 3)}
each_granularity = pytest.mark.parametrize("granularity", SHAPES)


def varied(rows, columns, dtype=torch.bfloat16, device="cpu"):
    """Magnitudes that differ from row to row and from block to block."""
    by_row, by_column = torch.rand(rows, 1, device=device), torch.rand(columns, device=device)
    return (torch.randn(rows, columns, device=device) * 50**by_row * 9**by_column).to(dtype)


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.dtype, ours.stride()) == (theirs.dtype, theirs.stride())
        torch.testing.assert_close(
            ours.cpu().float(), theirs.cpu().float(), rtol=0, atol=0, equal_nan=True
        )


def assert_like_the_cpu(x, granularity, **options):
    on_cpu = {name: v.cpu() if torch.is_tensor(v) else v for name, v in options.items()}
    expected = fp8gemm.quantize(x.cpu(), granularity, **on_cpu)
    assert_same(fp8gemm.quantize(x, granularity, **options), expected)


@each_granularity
@pytest.mark.parametrize(
    ("dtype", "error"), [(torch.float8_e4m3fn, 0.03), (torch.float8_e5m2, 0.06)]
)
def test_a_round_trip_uses_the_whole_range(device, granularity, dtype, error):
    x = torch.randn(300, 130, device=device).bfloat16().t()
    data, scale = fp8gemm.quantize(x, granularity, dtype=dtype)
    assert (data.dtype, data.stride(), scale.shape) == (dtype, (304, 1), SHAPES[granularity])
    assert data.float().abs().max() == torch.finfo(dtype).max
    assert relative_error(fp8gemm.dequantize(data, scale), x.double()) < error


@each_granularity
@pytest.mark.parametrize("rows", [0, 3])
def test_zeros_stay_finite(device, granularity, rows):
    x = torch.zeros(rows, 200, device=device)
    assert torch.equal(fp8gemm.dequantize(*fp8gemm.quantize(x, granularity)), x)


def test_each_scale_is_its_own_blocks_largest_magnitude(device):
    x = torch.ones(130, 300, device=device)
    x[129, 128] = -896
    for granularity, place in zip(SHAPES, ((0, 0), (129, 0), (129, 1), (1, 1)), strict=True):
        expected = torch.full(SHAPES[granularity], 1 / 448, device=device)
        expected[place] = 2
        torch.testing.assert_close(fp8gemm.quantize(x, granularity)[1], expected, rtol=2e-7, atol=0)


def test_a_cap_or_a_given_scale_saturates(device):
    x = torch.tensor([[1.0, -9000.0]], device=device)
    capped = fp8gemm.quantize(x, "rowwise", amax_cap=448)
    given = fp8gemm.quantize(x, "tensorwise", scale=torch.tensor(0.5, device=device))
    assert fp8gemm.dequantize(*capped).tolist() == [[1, -448]]
    assert fp8gemm.dequantize(*given).tolist() == [[1, -224]]


@pytest.mark.parametrize(
    ("granularity", "options", "message"),
    [
        ("columnwise", {}, "granularity is"),
        ("1x128", {"scale": torch.ones(())}, "scale takes"),
        ("rowwise", {"scale": torch.ones(())}, r"takes \(2, 1\)"),
        ("rowwise", {"amax_cap": 0}, "amax_cap is 0"),
        ("rowwise", {"amax_cap": torch.ones(())}, "amax_cap is tensor"),
    ],
)
def test_bad_arguments_are_named(granularity, options, message):
    with pytest.raises(ValueError, match=message):
        fp8gemm.quantize(torch.ones(2, 2), granularity, **options)


@pytest.mark.gpu
@each_granularity
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_kernels_give_the_references_bits(granularity, dtype):
    shapes = [(1, 1), (1, 4096), (3, 100), (7, 1), (130, 1032), (257, 384), (5, 32768), (2, 32776)]
    for shape in shapes:
        x = varied(*shape, dtype, "cuda")
        assert_like_the_cpu(x, granularity)
        assert_like_the_cpu(x.t(), granularity, dtype=torch.float8_e5m2)
        assert_like_the_cpu(x, granularity, amax_cap=20.0)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [*LAYOUTS, "expanded"], ids=name_of)
def test_any_strides(layout):
    x = varied(200, 392, device="cuda")
    x = x[:1].expand_as(x) if layout == "expanded" else LAYOUTS[layout](x)
    for granularity in SHAPES:
        assert_like_the_cpu(x, granularity)
    assert_like_the_cpu(x, "tensorwise", scale=torch.tensor([0.37], device="cuda").bfloat16())
    assert_like_the_cpu(x, "rowwise", scale=torch.rand(200, 2, device="cuda")[:, :1] + 0.1)


@each_granularity
def test_nan_and_infinity_are_not_hidden(device, granularity):
    for poison in (torch.nan, torch.inf):
        x = varied(140, 264, device=device)
        x[135, 200] = poison
        assert fp8gemm.dequantize(*fp8gemm.quantize(x, granularity))[135, 200].isnan()
        assert_like_the_cpu(x, granularity)


@pytest.mark.gpu
@pytest.mark.sm90
def test_rows_beyond_two_billion_elements():
    x = torch.zeros(524416, 4096, dtype=torch.bfloat16, device="cuda")
    x[-128:] = varied(128, 4096, device="cuda")
    for granularity in SHAPES:
        data, scale = fp8gemm.quantize(x, granularity)
        alone, own_scale = fp8gemm.quantize(x[-128:], granularity)
        assert torch.equal(bits(data[-128:]), bits(alone))
        assert torch.equal(scale[-len(own_scale) :], own_scale)


@pytest.mark.gpu
@each_granularity
def test_a_replayed_graph_quantises_new_data(granularity):
    def layer():
        (a, scale_a), (b, scale_b) = (fp8gemm.quantize(t, granularity) for t in (x, weight))
        return fp8gemm.scaled_mm(a, b.t(), scale_a, scale_b.t(), out_dtype=torch.bfloat16)

    x, weight, graph = *(varied(n, 512, device="cuda") for n in (256, 384)), torch.cuda.CUDAGraph()
    layer()
    with torch.cuda.graph(graph):
        result = layer()
    for factor in (4, 0.01):  # A magnitude left over from the first replay would show.
        x.copy_(varied(256, 512) * factor)
        graph.replay()
        assert torch.equal(result, layer())


@each_granularity
def test_one_graph_serves_every_batch(device, granularity):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(fp8gemm.quantize, fullgraph=True, backend=counter)
    for rows in (200, 130, 515):
        x = varied(rows, 300, device=device)
        torch._dynamo.mark_dynamic(x, 0)
        assert_same(compiled(x, granularity), fp8gemm.quantize(x, granularity))
    assert counter.frame_count == 1


@each_granularity
def test_opcheck(device, granularity):
    arguments = (varied(130, 300, device=device), torch.float8_e4m3fn, granularity)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    torch.library.opcheck(torch.ops.fp8gemm.quantize, arguments, test_utils=checks)


def test_the_last_row_has_its_padding_too(device):
    data, _ = fp8gemm.quantize(torch.ones(3, 100, device=device), "rowwise")
    assert data.untyped_storage().nbytes() == 3 * 112
