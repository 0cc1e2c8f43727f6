"""Gradients of linear layers and of experts, and training with them."""

import copy

import pytest
import torch
from cases import relative_error
from expert_cases import expert_layer
from model_cases import tiny
from test_layers import QUANTISATION_ERROR, each_recipe, mlp
from torch.utils.checkpoint import checkpoint

import fp8gemm
from fp8gemm._kernels.target import named_target
from fp8gemm._ops import training
from fp8gemm._ops.both_ways import quantize_both_ways
from fp8gemm._problem.quantization import Request
from fp8gemm._verify.quantizer_reference import quantize
from fp8gemm.nn._warm_up import variants_of


def gradients(layer, x, upstream):
    x = x.clone().requires_grad_()
    (layer(x) * upstream).sum().backward()
    return [x.grad, *(p.grad for p in layer.parameters() if p.requires_grad)]


@each_recipe
@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_are_close_to_those_in_high_precision(device, recipe, compiled):
    torch._dynamo.reset()
    original = torch.nn.Linear(256, 136, device=device, dtype=torch.bfloat16)
    x, upstream = (torch.randn(3, 67, size, device=device).bfloat16() for size in (256, 136))
    layers = [
        fp8gemm.nn.convert(copy.deepcopy(original), recipe, training=t) for t in (True, False)
    ]
    if compiled:
        layers = [torch.compile(layer, fullgraph=True, backend="aot_eager") for layer in layers]
    trained, frozen = (gradients(layer, x, upstream) for layer in layers)
    for_x, for_weight, for_bias = gradients(original, x, upstream)
    for found, expected in zip((*trained[:2], frozen[0]), (for_x, for_weight, for_x), strict=True):
        assert 0.01 < relative_error(found, expected.double()) < QUANTISATION_ERROR
    for found in (trained[2], frozen[1]):
        torch.testing.assert_close(found, for_bias)


def test_fp32_master_weights_under_autocast(device):
    layer = fp8gemm.nn.Linear(256, 136, device=device, recipe="blockwise", training=True)
    with torch.autocast(device, torch.bfloat16):
        result = layer(torch.randn(200, 256, device=device))
    result.relu_().sum().backward()
    assert (result.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_the_training_loss_follows_that_in_high_precision(recipe):
    def final_loss(model):
        optimiser = torch.optim.Adam(model.parameters(), lr=2e-3)
        for _ in range(40):
            loss = (model(x) - target).square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
        return loss.item()

    x, model = torch.randn(1024, 256), mlp(dtype=torch.float32)
    target = (x @ torch.randn(256, 136) / 16).tanh()
    ours = final_loss(fp8gemm.nn.convert(copy.deepcopy(model), recipe, training=True))
    assert ours == pytest.approx(final_loss(model), rel=0.1) and ours < target.var() / 4


def test_training_needs_three_kinds_of_product():
    layer = fp8gemm.nn.Linear(256, 384, recipe="blockwise", training=True)
    kinds = {(v.blocks, v.out_dtype) for v in variants_of(layer, torch.bfloat16, named_target())}
    assert {("1x128-128x128", "bf16"), ("1x128-1x128", "fp32")} <= kinds


@pytest.mark.parametrize("shape", [(0, 5), (1, 1), (7, 101), (133, 260), (256, 384)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_one_quantiser_writes_both_layouts(device, shape, dtype):
    whole = torch.randint(-99, 100, shape, device=device).to(dtype)
    for x in (whole, whole.t()):
        *layouts, sums = quantize_both_ways(x, "1x128", with_sums=True)
        assert torch.equal(sums, x.float().sum(0))
        for found, matrix in zip(layouts, (x, x.t()), strict=True):
            for ours, alone in zip(found, fp8gemm.quantize(matrix, "1x128"), strict=True):
                assert torch.equal(ours.float(), alone.float())


def test_each_tensor_is_read_once_and_saved_in_fp8(emulator):
    layer = fp8gemm.nn.Linear(256, 384, dtype=torch.bfloat16, recipe="blockwise", training=True)
    x, saved = torch.randn(512, 256).bfloat16().requires_grad_(), []
    with pytest.MonkeyPatch.context() as patch:  # The emulator has no quantiser for weights.
        patch.setattr(training, "quantize", lambda w, kind: quantize(w, None, Request(kind)))
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            result = layer(x)
        result.backward(torch.ones_like(result))
    assert emulator.launched == ["both_ways", "gemm", "both_ways", "gemm", "gemm"]
    assert sum(t.nbytes for t in saved if t is not layer.weight) < 0.52 * x.nbytes
    assert (layer.bias.grad == 512).all()
    assert relative_error(layer.weight.grad[5], x.double().sum(0)) < QUANTISATION_ERROR


def trainable_experts(layer):
    wide = (weights.float() for weights in layer.exact)
    return fp8gemm.nn.Experts.quantized(*wide, "blockwise", training=True, **layer.options)


@pytest.mark.parametrize(
    ("tokens", "hidden", "width"), [(1, 256, 128), (150, 272, 72), (600, 256, 128)]
)
@pytest.mark.parametrize("way", ["eager", "compiled", "recomputed", "autocast"])
def test_experts_have_all_gradients(device, tokens, hidden, width, way):
    torch._dynamo.reset()
    layer = expert_layer(tokens, 5, 2, hidden, width, device=device, bias=True)
    layer.ids[layer.ids == 3] = 7  # One expert has no tokens, and some pairs no expert.
    module, upstream = trainable_experts(layer), torch.randn_like(layer.x)
    inputs = [t.requires_grad_() for t in (layer.x, layer.shares)]
    run = {
        "eager": module,
        "compiled": torch.compile(module, fullgraph=True, backend="aot_eager"),
        "recomputed": lambda *given: checkpoint(module, *given, use_reentrant=False),
        "autocast": torch.autocast(device, torch.bfloat16)(
            lambda x, *rest: module(x.float(), *rest)
        ),
    }[way]
    found, again = (
        torch.autograd.grad(
            run(layer.x, layer.ids, layer.shares), [*inputs, *module.parameters()], upstream
        )
        for _ in range(2)
    )
    exact = [t.requires_grad_() for t in (*layer.exact, *layer.options["biases"])]
    expected = torch.autograd.grad(layer.oracle(False), [*inputs, *exact], upstream.double())
    for ours, repeated, theirs in zip(found, again, expected, strict=True):
        assert torch.equal(ours, repeated)
        assert relative_error(ours, theirs.double()) < (0.2 if tokens == 1 else 0.09)
    assert not found[2][3].any()


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_converted_model_of_experts_keeps_its_parameters_and_learns(kind):
    def final_loss(model):
        optimiser = torch.optim.Adam(model.parameters(), lr=1e-3)
        for _ in range(8):
            optimiser.zero_grad()
            (loss := model(ids, labels=ids).loss).backward()
            optimiser.step()
        return loss.item()

    wide, ids = tiny(kind).float(), torch.randint(3, 96, (4, 64))
    model = copy.deepcopy(wide)
    before = list(map(id, model.parameters()))
    fp8gemm.nn.convert(model, "blockwise", training=True)
    experts = model.model.layers[0].mlp.experts
    assert list(map(id, model.parameters())) == before and isinstance(experts, fp8gemm.nn.Experts)
    assert final_loss(model) == pytest.approx(final_loss(wide), rel=0.05)
    assert experts.down_proj.grad.any()
    trained = model(ids).logits.double()
    assert (
        relative_error(fp8gemm.nn.convert(copy.deepcopy(model), "blockwise")(ids).logits, trained)
        < 0.1
    )
    assert relative_error(fp8gemm.nn.restore(model)(ids).logits, trained) < 0.1


@pytest.mark.parametrize("update", ["step", "step and data", "data", "in place"])
def test_weights_are_quantised_once_a_step_and_never_stale(monkeypatch, update):
    layer = fp8gemm.nn.Linear(64, 48, bias=False, recipe="blockwise", training=True)
    optimiser, counts = torch.optim.SGD(layer.parameters(), lr=1e-3), []
    x = torch.randn(8, 64, requires_grad=True)

    def counting(matrix, granularity):
        counts[-1] += granularity == "128x128"
        return fp8gemm.quantize(matrix, granularity)

    monkeypatch.setattr(training, "quantize", counting)
    for _ in range(3):
        counts.append(0)
        for _ in range(4):
            if update == "in place":
                layer.weight.detach().neg_()
            (result := layer(x)).sum().backward()
            assert relative_error(result, x.double() @ layer.weight.double().T) < 0.06
        if update != "data":
            optimiser.step()
        if "data" in update:
            layer.weight.data.neg_()
    assert counts == ([8, 2, 2] if "step" in update else [8, 8, 8])
