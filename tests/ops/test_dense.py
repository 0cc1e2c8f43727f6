"""The MLPs, and the norm and the residual of all dense layers."""

import random

import fuzz
import pytest
import torch
from cases import relative_error
from dense_cases import dense_layer
from expert_cases import ACTIVATIONS, FP8_RECIPES, MICRO_RECIPES, UNGATED

import fp8gemm

each_recipe = pytest.mark.parametrize(
    "recipe",
    [*FP8_RECIPES, *(pytest.param(r, marks=pytest.mark.microscaled) for r in MICRO_RECIPES)],
)
each_layer = pytest.mark.parametrize("gated", [False, True, "no"], ids=["linear", "gated", "mlp"])


@pytest.fixture
def device(anywhere):
    return anywhere


@each_recipe
@each_layer
@pytest.mark.parametrize("extras", [False, True])
def test_against_the_oracle(device, recipe, gated, extras):
    for leading, hidden, width in (
        ((), 272, 256),
        ((2, 0), 272, 256),
        ((2, 5), 130, 202),
        ((3,), 64, 48),
        ((300,), 272, 256),
        ((530,), 400, 144),
    ):
        dense_layer(leading, recipe, device, hidden, width, gated, extras).check()


@pytest.mark.parametrize("tokens", [7, 300])
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_options(device, recipe, tokens):
    layer = dense_layer((tokens,), recipe, device)
    scales = tuple(torch.tensor([scale], device=device) for scale in (0.004, 0.02))
    for changes in (
        *({"activation": name} for name in ACTIVATIONS),
        {"input_scales": scales},
        {"amax_cap": 2.0},
        {"use_fast_accum": True},
        {"scale_rounding": "rceil"},
        {"norm_weight": layer.options["norm_weight"].float()},
        {"norm_weight": layer.options["norm_weight"].half()},
    ):
        layer.but(**changes).check()
    for dtype in (torch.float16, torch.float32):
        layer.but(layer.x.to(dtype), residual=layer.options["residual"].to(dtype)).check()


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("gated", [True, "no"])
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.sm90
def test_every_activation_in_the_epilogue_and_apart(device, table_file, recipe, gated, is_fused):
    if is_fused:
        rule = "[[rule]]\nepilogue = ['gated', 'activated']\nconfig = { tile = [128, 128] }"
        fp8gemm.load_table(table_file(rule))
    layer = dense_layer((7,), recipe, device, width=256 if gated is True else 200, gated=gated)
    for name in UNGATED if gated == "no" else ACTIVATIONS:
        layer.but(activation=name).check()


@each_recipe
@each_layer
def test_any_norm_and_a_gated_residual(device, recipe, gated):
    rng = random.Random(0)
    for leading in ((), (5,), (1, 40), (3, 7), (2, 150), (2, 3, 70)) * 2:
        dense_layer(leading, recipe, device, gated=gated).with_anything_around(rng).check()


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_a_gate_for_each_sample_costs_no_kernel(emulator, monkeypatch, recipe):
    monkeypatch.delattr(torch, "addcmul")
    layer = dense_layer((2, 150), recipe, "cpu", gated=False)
    layer.but(residual=fp8gemm.Residual(layer.options["residual"], torch.randn(2, 1, 256))).check()
    assert emulator.launched == ["norm", "gemm"]


@each_layer
def test_gradients_of_a_norm_and_a_gate(device, gated):
    layer = dense_layer((2, 9), "rowwise", device, gated=gated)
    residual = layer.options["residual"]
    sizes = ((272,), (272,), (2, 1, 272), (2, 9, 272), (2, 1, residual.shape[-1]))
    weight, bias, scale, shift, gate = inputs = [
        torch.randn(s, device=device, requires_grad=True) for s in sizes
    ]
    norm = fp8gemm.Norm(weight, bias, 0.25, "layer", scale, shift, weight_offset=1.0)
    layer = layer.but(
        norm_weight=None, norm_eps=1e-6, norm=norm, residual=fp8gemm.Residual(residual, gate)
    )
    upstream = torch.randn_like(residual)
    found = torch.autograd.grad(layer.run(), inputs, upstream)
    expected = torch.autograd.grad(layer.oracle(rounds=False), inputs, upstream.double())
    assert max(relative_error(a, b.double()) for a, b in zip(found, expected, strict=True)) < 0.1


@each_layer
@pytest.mark.parametrize(
    "recipe", ["rowwise", pytest.param("mxfp4", marks=pytest.mark.microscaled)]
)
def test_any_strides_and_the_residual_is_left_alone(device, recipe, gated):
    layer = dense_layer((3, 5), recipe, device, gated=gated)
    residual, weight = layer.options["residual"], layer.options["norm_weight"]
    expected, before = layer.run(), residual.clone()
    for moved in (
        lambda t: t.transpose(0, -1).contiguous().transpose(0, -1),
        lambda t: torch.cat([t, t], -1)[..., 1 : 1 + t.shape[-1]].copy_(t),
    ):
        other = layer.but(moved(layer.x), residual=moved(residual), norm_weight=moved(weight))
        assert torch.equal(other.run(), expected)
    layer.but(residual=residual[0, 0].expand_as(residual)).check()
    assert torch.equal(residual, before)


@each_layer
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_batch_sizes_that_share_a_plan(device, recipe, gated):
    layer = dense_layer((300,), recipe, device, gated=gated)
    residual = layer.options["residual"]
    for m in (41, 48, 45, 128, 127, 129, 144, 130):
        layer.but(layer.x[:m], residual=residual[:m]).check()
    with pytest.raises(ValueError, match=r"residual has shape \(41,"):
        layer.but(layer.x[:42], residual=residual[:41]).run()


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_a_token_does_not_depend_on_its_batch(recipe):
    layer = dense_layer((700,), recipe, "cuda")
    with fp8gemm.batch_invariant():
        whole = layer.run()
        for m in (1, 9, 130):
            part = layer.but(layer.x[:m], residual=layer.options["residual"][:m])
            assert torch.equal(part.run(), whole[:m])


@pytest.mark.parametrize(
    ("gated", "tokens", "steps"),
    [
        (False, 4, ["norm", "gemm"]),
        (True, 4, ["norm", "gemm", "activate", "gemm"]),
        (True, 4096, ["norm", "gated", "gemm"]),
        ("no", 4, ["norm", "gemm", "activate", "gemm"]),
        ("no", 4096, ["norm", "activated", "gemm"]),
    ],
)
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
def test_what_is_launched(emulator, recipe, gated, tokens, steps):
    dense_layer((tokens,), recipe, "cpu", 256, 2048, gated).run()
    assert emulator.launched == steps


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_fused_is_no_further_from_the_wide_layer_than_apart(device, recipe):
    layer = dense_layer((300,), recipe, device, 512, 1024, extras=False)
    gate, up = fp8gemm.linear(layer.x, *layer.weights[:2]).chunk(2, 1)
    apart = fp8gemm.linear(torch.nn.functional.silu(gate) * up, *layer.weights[2:])
    wide = layer.oracle(rounds=False)
    assert relative_error(layer.run(), wide) < 1.02 * relative_error(apart, wide)


@each_recipe
@each_layer
def test_gradients(device, recipe, gated):
    layer = dense_layer((2, 9), recipe, device, gated=gated)
    options = layer.options
    inputs = [layer.x, options["norm_weight"], options["residual"], *options["biases"]]
    upstream = torch.randn_like(options["residual"])
    for tensor in inputs:
        tensor.requires_grad_()
    found = torch.autograd.grad(layer.run(), inputs, upstream)
    expected = torch.autograd.grad(layer.oracle(rounds=False), inputs, upstream.double())
    for ours, theirs in zip(found, expected, strict=True):
        assert relative_error(ours, theirs.double()) < 0.06


@each_recipe
@each_layer
@pytest.mark.parametrize("norm", [False, True])
def test_compiled(device, recipe, gated, norm):
    torch._dynamo.reset()
    layer = dense_layer((2, 9), recipe, device, gated=gated)
    layer = layer if norm else layer.but(norm_weight=None)
    layer.check(wrap=lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))


def test_the_operator_takes_the_gate_and_the_up_projection_apart(device):
    layer = dense_layer((5,), "rowwise", device, extras=False)
    (gate, up), (gate_scale, up_scale) = (tensor.chunk(2) for tensor in layer.weights[:2])
    for moved in (up, up.clone(), up):
        result = torch.ops.fp8gemm.gated_mlp(
            layer.x, gate, gate_scale, *layer.weights[2:], up=moved, up_scale=up_scale
        )
        assert layer.is_right(result)


def test_random_layers(emulator):
    assert [seed for seed in range(3, 480, 8) if not fuzz.is_right(seed, "cpu")] == []


def test_scales_that_are_rounded_up(device):
    x = torch.tensor([[448.0, 1], [449, 1], [3, 1], [torch.nan, 1]], device=device)
    scale = fp8gemm.quantize(x, "1x128", scale_rounding="rceil")[1][:, 0]
    assert scale[:3].tolist() == [1, 2, 2**-7] and scale[3].isnan()
    weights = fp8gemm.quantize(torch.eye(2, device=device) * 448, "rowwise")
    found = fp8gemm.linear(x[1:2], *weights, scale_rounding="rceil")
    assert found.tolist() == [[448 * 448, 448]]


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"activation": "tanh"}, ValueError, "activation is 'tanh'"),
        ({"norm": fp8gemm.Norm()}, ValueError, "take effect only without norm"),
        ({"residual": fp8gemm.Residual(None, torch.ones(272))}, ValueError, "only with a residual"),
        (
            {"residual": fp8gemm.Residual(torch.ones(3, 272).bfloat16(), torch.ones(2, 272))},
            ValueError,
            r"residual_gate has shape \(2, 272\)",
        ),
        ({"norm_weight": torch.ones(271)}, ValueError, r"norm_weight has shape \(271,\)"),
        ({"norm_eps": -1.0}, ValueError, "norm_eps is -1.0"),
        ({"residual": torch.ones(272).bfloat16()}, ValueError, r"residual has shape \(272,\)"),
        ({"residual": torch.ones(3, 272)}, TypeError, "residual has dtype torch.float32"),
        ({"biases": (torch.ones(256), None)}, ValueError, r"gate_up_bias has shape \(256,\)"),
        ({"biases": torch.ones(2)}, TypeError, "biases is a Tensor"),
        ({"global_scales": (torch.ones(1), None)}, ValueError, "only with microscales"),
        ({"input_scales": (None, torch.ones(2))}, ValueError, "down_input_scale has 2 elements"),
        ({"scale_rounding": "even"}, ValueError, "scale_rounding is 'even'"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    with pytest.raises(error, match=message):
        dense_layer((3,), "rowwise", "cpu").but(**changes).run()


def test_weights_that_do_not_fit_each_other():
    layer = dense_layer((3,), "rowwise", "cpu")
    gate_up, scale, down, down_scale = layer.weights
    with pytest.raises(ValueError, match=r"gate_up has 510 rows and down is \(272, 256\)"):
        fp8gemm.gated_mlp(layer.x, gate_up[2:], scale[2:], down, down_scale)


@pytest.mark.parametrize("tokens", [3, 200])
@pytest.mark.parametrize("granularity", ["tensorwise", "rowwise", "128x128"])
def test_fp8_weights_can_meet_wide_tokens(anywhere, granularity, tokens):
    x, residual = (torch.randn(tokens, n, device=anywhere).bfloat16() for n in (400, 136))
    data, scale = fp8gemm.quantize(torch.randn(136, 400, device=anywhere), granularity)
    bias, values = torch.randn(136, device=anywhere), fp8gemm.dequantize(data, scale).double()
    found = fp8gemm.linear(x, data, scale, bias, residual=residual, activations="wide")
    assert relative_error(found, x.double() @ values.T + bias + residual) < 5e-3
    with pytest.raises(ValueError, match="take effect only on FP8 tokens"):
        fp8gemm.linear(x, data, scale, amax_cap=3.0, activations="wide")
