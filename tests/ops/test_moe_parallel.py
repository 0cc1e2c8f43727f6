"""Experts behind an all-to-all: tokens that are quantised already, or that come in batches."""

import pytest
import torch
from expert_cases import batched, expert_layer, quantized_already

import fp8gemm
from fp8gemm._ops.experts import lowering

RECIPES = ["rowwise", "blockwise", pytest.param("mxfp4", marks=pytest.mark.microscaled)]
each_recipe = pytest.mark.parametrize("recipe", RECIPES)


@each_recipe
@pytest.mark.parametrize("tokens", [1, 11, 300])
@pytest.mark.parametrize("granularity", ["1x128", "rowwise", "tensorwise"])
def test_tokens_that_are_quantised_already(anywhere, recipe, tokens, granularity):
    layer = expert_layer(tokens, hidden=264, recipe=recipe, device=anywhere, bias=True)
    layer, codes, scale = quantized_already(layer, granularity)
    layer.check(layer.but(x=codes, x_scale=scale).run())


@pytest.mark.parametrize("tokens", [11, 300])
def test_quantising_first_changes_no_bit(anywhere, tokens):
    layer = expert_layer(tokens, device=anywhere)
    codes, scale = fp8gemm.quantize(layer.x, "1x128")
    assert torch.equal(layer.but(x=codes, x_scale=scale).run(), layer.run())


@each_recipe
@pytest.mark.parametrize("tokens", [1, 100])
@pytest.mark.parametrize("view", [lambda t: t[:, :288], lambda t: t[:, 3:291], lambda t: t[:, ::2]])
def test_the_result_goes_into_out(anywhere, recipe, tokens, view):
    layer = expert_layer(tokens, hidden=288, recipe=recipe, device=anywhere)
    whole, expected = layer.x.new_ones(2, tokens, 576)
    out = view(whole)
    assert layer.but(out=out).run() is out
    view(expected).copy_(layer.run())
    assert torch.equal(whole, expected)


@each_recipe
@pytest.mark.parametrize("granularity", [None, "1x128", "rowwise"])
@pytest.mark.parametrize(("room", "expected_m"), [(1, None), (40, 3), (150, None)])
def test_batches_with_counts(anywhere, recipe, granularity, room, expected_m):
    layer = expert_layer(6 * room, hidden=264, recipe=recipe, device=anywhere, bias=True)
    counts = [room, 0, room // 3, -5, 2**31 - 1, 1]
    check = batched(layer, counts, granularity)
    check(expected_m=expected_m)


def test_long_batches_are_taken_a_window_at_a_time(anywhere, monkeypatch):
    monkeypatch.setattr(lowering, "_MOST_PAIRS", 100)
    batched(expert_layer(6 * 53, device=anywhere), [53, 0, 16, 17, 40, 1], "1x128")()


def test_both_forms_compile(device):
    torch._dynamo.reset()
    layer, codes, scale = quantized_already(expert_layer(60, device=device), "1x128")
    out = torch.empty_like(layer.x)
    routed, masked = (
        torch.compile(function, fullgraph=True, backend="aot_eager")
        for function in (fp8gemm.moe, fp8gemm.masked_moe)
    )
    layer.but(x=codes, x_scale=scale, out=out).run(routed)
    layer.check(out)
    batched(layer, [10, 0, 3, 4, 5, 6], "1x128")(masked)


def test_there_are_no_gradients_to_drop():
    layer, codes, scale = quantized_already(expert_layer(5), "1x128")
    layer.shares.requires_grad_()
    with pytest.raises(RuntimeError, match="gradient"):
        layer.but(x=codes, x_scale=scale).run().sum().backward()
    with pytest.raises(RuntimeError, match="with out= no input may want one"):
        layer.but(out=torch.empty_like(layer.x)).run()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x, q, s: {"x": q}, TypeError, "FP8 tokens need an x_scale"),
        (lambda x, q, s: {"x_scale": s}, TypeError, "wide ones take none"),
        (lambda x, q, s: {"x": q, "x_scale": s[:, :2]}, ValueError, "x_scale has shape"),
        (lambda x, q, s: {"x": q[None], "x_scale": s}, ValueError, "a matrix"),
        (
            lambda x, q, s: {"x": q, "x_scale": s, "input_scales": (s[0, 0], None)},
            ValueError,
            "quantised already",
        ),
        (lambda x, q, s: {"out": x}, ValueError, "out overlaps x"),
        (lambda x, q, s: {"out": x.float()}, TypeError, "out has dtype torch.float32"),
        (lambda x, q, s: {"out": x[1:].clone()}, ValueError, "out has shape"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    layer, codes, scale = quantized_already(expert_layer(5), "1x128")
    with pytest.raises(error, match=message):
        layer.but(**change(layer.x, codes, scale)).run()


def test_bad_batches_are_named():
    layer, counts = expert_layer(12), torch.ones(6, dtype=torch.int32)
    with pytest.raises(ValueError, match=r"use \(6, most tokens, 272\)"):
        fp8gemm.masked_moe(layer.x.view(4, 3, -1), *layer.weights, counts)
    with pytest.raises(ValueError, match=r"counts has shape \(5,\)"):
        fp8gemm.masked_moe(layer.x.view(6, 2, -1), *layer.weights, counts[1:])
