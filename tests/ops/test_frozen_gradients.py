"""The gradients that frozen layers pass on, and the kernels behind them."""

import pytest
import torch
from cases import relative_error
from torch._inductor.utils import run_and_get_code
from torch.utils._python_dispatch import TorchDispatchMode

import fp8gemm
from fp8gemm import Recipe
from fp8gemm._formats.elements import DTYPES
from fp8gemm._formats.granularities import BY_NAME, Format
from fp8gemm._formats.joining import stacked
from fp8gemm._formats.quantized import Quantized
from fp8gemm._formats.request import Request
from fp8gemm._ops.experts.sorting import SORT, SUM
from fp8gemm._ops.training.quantizers import quantize_both_ways, quantize_gradient
from fp8gemm._ops.unpack.calls import decoded, transposed_codes

FORMATS = [(name, element) for name, each in BY_NAME.items() for element in each.elements]
RECIPES = ["tensorwise", "rowwise", "blockwise", Recipe("rowwise", "wide"), "mxfp4", "nvfp4"]


def stack_of(name, element, count, *shape):
    def matrix():
        values = torch.randn(shape) * torch.rand(shape[0], 1)
        factor = torch.rand(1) / 100 + 0.001 if name == "nvfp4" else None
        parts = Request(name, DTYPES[element]).evaluate(values, factor)
        return Quantized(*parts, Format.named(name, element), factor)

    return stacked([matrix() for _ in range(count)])


@pytest.mark.parametrize("shape", [(8, 32), (136, 416), (200, 48)], ids=str)
@pytest.mark.parametrize(("name", "element"), FORMATS)
def test_decoding_gives_the_values_of_the_used_matrices(anywhere, name, element, shape):
    weights = stack_of(name, element, 3, *shape)
    moved = weights.map(lambda part: part.view(torch.uint8).to(anywhere).view(part.dtype))
    found = decoded(moved, torch.tensor([2, 2, 7], dtype=torch.int32, device=anywhere)).cpu()
    assert torch.equal(found[::2], weights.values_as(torch.bfloat16)[::2])
    assert torch.equal(decoded(moved.matrix(1)).cpu(), weights.matrix(1).values().bfloat16())


@pytest.mark.parametrize("shape", [(8, 8), (136, 408), (256, 128), (5, 33)], ids=str)
def test_transposing_moves_every_byte(anywhere, shape):
    bits = torch.randint(256, (3, *shape), dtype=torch.uint8, device=anywhere)
    ends = torch.tensor([0, 1, 2], dtype=torch.int32, device=anywhere)
    found = transposed_codes(bits.view(torch.float8_e4m3fn), ends).view(torch.uint8)
    assert torch.equal(found[1:], bits.mT[1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("shape", [(1, 8), (203, 392), (64, 100)], ids=str)
def test_a_gradient_is_weighed_before_it_is_quantised(anywhere, dtype, shape):
    x, weights = torch.randn(shape).to(dtype), torch.rand(3, shape[1]) * 1e5
    owners = torch.randint(-1, 4, shape[:1])
    moved = [tensor.to(anywhere) for tensor in (x, weights, owners)]
    for found, own in (
        (quantize_gradient(*moved), weights[owners.clamp(min=0) % 3]),
        (quantize_both_ways(moved[0], "gradient", weights=moved[1][:1])[0], weights[0]),
    ):
        for ours, expected in zip(found[:2], fp8gemm.quantize(x * own, "1x128"), strict=True):
            assert torch.equal(ours.cpu().float(), expected.float())


@pytest.mark.parametrize(("tokens", "top_k", "alignment"), [(1, 1, 1), (77, 3, 128), (700, 8, 1)])
def test_pairs_are_sorted_by_expert_and_their_rows_summed(anywhere, tokens, top_k, alignment):
    ids = torch.randint(-1, 7, (tokens, top_k))
    places, pairs, ends = (t.cpu() for t in SORT((ids.to(anywhere),), (6, alignment)))
    expected = []
    for expert in range(6):
        expected += (ids.flatten() == expert).nonzero()[:, 0].tolist()
        expected += [-1] * (-len(expected) % alignment)
        assert ends[expert] == len(expected)
    assert pairs.tolist() == expected + [-1] * (len(pairs) - len(expected))
    assert places.flatten().tolist() == [
        expected.index(pair) if pair in expected else -1 for pair in range(ids.numel())
    ]
    rows = torch.randint(-9, 9, (len(pairs), 72)).bfloat16()
    sums = SUM((rows.to(anywhere), places.to(anywhere)), ())
    assert torch.equal(sums.cpu(), (rows[places] * (places >= 0)[..., None]).sum(1))


class LargestResult(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not operator.is_view:
            self.size = max(self.size, result.nbytes)
        return result


@pytest.mark.microscaled
@pytest.mark.parametrize("size", [1.0, 1e-12])
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_a_linear_layer_needs_two_bytes_a_weight_at_most(anywhere, recipe, size):
    wide = torch.nn.Linear(256, 392, dtype=torch.bfloat16)
    wide.weight.data *= torch.rand(392, 1) ** 3
    layer = fp8gemm.nn.convert(wide.to(anywhere), recipe)
    x = torch.randn(9, 256, device=anywhere).bfloat16().requires_grad_()
    result, upstream = layer(x), (torch.randn(9, 392, device=anywhere) * size).bfloat16()
    with LargestResult() as largest:
        (found,) = torch.autograd.grad(result, x, upstream)
    is_fp8 = not Recipe.of(recipe).needs_bf16
    assert largest.size == (1 if is_fp8 else 2) * layer.weight.numel()
    expected = upstream.double() @ layer.weight.dequantize().double()
    assert relative_error(found, expected) < (0.035 if is_fp8 else 0.004)


@pytest.mark.microscaled
@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_experts_read_only_those_that_were_used(device, recipe):
    gate_up, down = (
        torch.randn(4, n, k, device=device) / k**0.5 for n, k in ((256, 256), (256, 128))
    )
    layer = fp8gemm.nn.Experts.quantized(gate_up.bfloat16(), down.bfloat16(), recipe)
    gate_up, down = (weight.dequantize().double() for weight in layer.parameters())
    for weight in layer.parameters():
        weight.codes.view(torch.uint8)[1] = 0x7F  # NaN, or FP4's largest.
    x, upstream = torch.randn(2, 50, 256, device=device).bfloat16()
    ids = torch.tensor([0, 2, 3], device=device)[torch.rand(50, 3).argsort()[:, :2]]
    inputs = x.requires_grad_(), torch.rand(50, 2, device=device).requires_grad_()
    found = torch.autograd.grad(layer(x, ids, inputs[1]), inputs, upstream)
    gate, up = torch.einsum("tknh,th->tkn", gate_up[ids], x.double()).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up * inputs[1][..., None]
    exact = torch.einsum("tkhn,tkn->th", down[ids], inner)
    for ours, theirs in zip(
        found, torch.autograd.grad(exact, inputs, upstream.double()), strict=True
    ):
        assert relative_error(ours, theirs.double()) < 0.08


def test_inductor_quantises_a_gradient_that_it_computes(device):
    torch._dynamo.reset()
    layer = fp8gemm.nn.Linear(128, 256, device=device, dtype=torch.bfloat16)
    x, upstream = (torch.randn(9, n, device=device).bfloat16() for n in (128, 256))

    def gradient(call):
        return torch.autograd.grad(call(x.requires_grad_()), x, upstream)[0]

    found, (_, code) = run_and_get_code(gradient, torch.compile(lambda x: layer(x).sin()))
    assert "quantize_weighed.default(" not in code and "transpose_codes.default(" in code
    assert relative_error(found, gradient(lambda x: layer(x).sin()).double()) < 0.02
