"""Gradients of linear layers and of experts, and training with them."""

import copy

import pytest
import torch
import transformers
from cases import relative_error
from expert_cases import ACTIVATIONS, expert_layer
from model_cases import tiny
from nn.test_layers import QUANTISATION_ERROR, each_recipe, mlp
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaMLP

import fp8gemm
from fp8gemm._core.kernels.target import named_target
from fp8gemm._ops.training.quantizers import GATE, GATE_GRADIENT, quantize_both_ways
from fp8gemm.nn._warm_up import rehearse

FORMS = {
    "gradient": ("1x128", "1x128"),
    "activation": ("1x128", "128x128"),
    "weights": ("128x128", "128x128"),
}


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


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_both_gradients_are_products_of_segments_and_blocks(recipe):
    layer = fp8gemm.nn.Linear(256, 384, recipe=recipe, training=True)
    kinds = {(v.blocks, v.out_dtype) for v in rehearse([layer], named_target()).variants}
    assert {("1x128-128x128", "bf16"), ("1x128-128x128", "fp32")} <= kinds


def assert_quantises(layouts, x, form):
    for found, matrix, granularity in zip(layouts, (x, x.t()), FORMS[form], strict=True):
        for ours, alone in zip(found[:2], fp8gemm.quantize(matrix.cpu(), granularity), strict=True):
            assert torch.equal(ours.float().cpu(), alone.float())


@pytest.mark.parametrize("shape", [(0, 8), (1, 1), (7, 104), (136, 264), (256, 384)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_one_quantiser_writes_both_layouts(device, shape, dtype, form):
    whole = torch.randint(-99, 100, shape, device=device).to(dtype)
    for x in (whole, whole.t()):
        *layouts, sums = quantize_both_ways(x, form, with_sums=form == "gradient")
        assert form != "gradient" or torch.equal(sums.sum(0), x.float().sum(0))
        assert_quantises(layouts, x, form)


def test_it_gathers_rows_and_takes_any_other_index_for_zeros(device):
    x, sources = torch.randn(50, 136, device=device), torch.randint(-3, 54, (300,), device=device)
    sources[7] = 2**32 + 1
    taken = x[sources.clamp(0, 49)] * ((sources >= 0) & (sources < 50))[:, None]
    assert_quantises(quantize_both_ways(x, "activation", sources=sources)[:2], taken, "activation")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_a_nan_reaches_the_scales_of_its_row_and_its_column(device, dtype):
    x = torch.randn(200, 256, device=device, dtype=dtype)
    x[133, 7] = torch.nan
    rows, columns, _ = quantize_both_ways(x, "gradient")
    assert rows.scale.isnan().nonzero().tolist() == [[133, 0]]
    assert columns.scale.isnan().nonzero().tolist() == [[7, 1]]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_gate_and_its_gradient_inside_the_quantisers(device, activation):
    gate, up, given = (4 * torch.randn(3, 203, 256, device=device)).bfloat16()
    factors = torch.rand(203, device=device)
    inner = GATE((gate, up, factors, None), (activation,))
    *both, sums, of_factors = GATE_GRADIENT(
        (given, *inner[4:], factors, None, None), (activation, True)
    )

    def values(results, index):
        return fp8gemm.dequantize(*results[2 * index : 2 * index + 2]).double()

    expected = ACTIVATIONS[activation](gate.double(), up.double()) * factors[:, None]
    stored = [t.requires_grad_() for t in (values(inner, 2), values(inner, 3), factors.double())]
    again = ACTIVATIONS[activation](*stored[:2]) * stored[2][:, None]
    *of_halves, of_factor = torch.autograd.grad(again, stored, given.double())
    of_both = torch.cat(of_halves, 1)
    for results, matrix in ((inner, expected), (both, of_both)):
        assert relative_error(values(results, 0), matrix) < 0.03
        assert relative_error(values(results, 1), matrix.T) < 0.03
    assert (
        max(relative_error(s, t.double()) for s, t in zip(stored, (gate, up), strict=False)) < 0.03
    )
    assert relative_error(sums.sum(0), of_both.sum(0)) < 0.005
    assert relative_error(of_factors.sum(0), of_factor) < 0.002


def trainable_block(device, activation="silu", bias=True):
    config = transformers.LlamaConfig(
        hidden_size=272,
        intermediate_size=384,
        num_attention_heads=2,
        mlp_bias=bias,
        hidden_act=activation,
    )
    return LlamaMLP(config).to(device, torch.bfloat16)


@each_recipe
@pytest.mark.parametrize(
    ("way", "activation"),
    [
        ("eager", "silu"),
        ("compiled", "gelu"),
        ("recomputed", "gelu_pytorch_tanh"),
        ("autocast", "silu"),
    ],
)
def test_a_fused_mlp_has_all_gradients(device, recipe, way, activation):
    torch._dynamo.reset()
    wide = trainable_block(device, activation, bias=way != "autocast")
    block = fp8gemm.nn.convert(copy.deepcopy(wide), recipe, training=True)
    x, upstream = torch.randn(2, 3, 67, 272, device=device).bfloat16()
    run = {
        "eager": block,
        "compiled": torch.compile(block, fullgraph=True, backend="aot_eager"),
        "recomputed": lambda x: checkpoint(block, x, use_reentrant=False),
        "autocast": torch.autocast(device, torch.bfloat16)(lambda x: block(x.float())),
    }[way]
    inputs = [x.requires_grad_(), *block.parameters()]
    found, again = (torch.autograd.grad(run(x), inputs, upstream) for _ in range(2))
    exact = gradients(wide.double(), x.detach().double(), upstream)
    for ours, repeated, theirs in zip(found, again, exact, strict=True):
        assert torch.equal(ours, repeated) and relative_error(ours, theirs) < 0.08


@pytest.mark.parametrize("frozen", ["gate_proj up_proj", "down_proj", "up_proj down_proj"])
def test_only_some_of_a_fused_mlp_may_learn(device, frozen):
    wide = trainable_block(device)
    for name in frozen.split():
        getattr(wide, name).requires_grad_(False)
    block = fp8gemm.nn.convert(copy.deepcopy(wide), "blockwise", training=True)
    x, upstream = torch.randn(2, 200, 272, device=device).bfloat16()
    block(x).backward(upstream)
    found = [p.grad for p in block.parameters() if p.grad is not None]
    for ours, theirs in zip(found, gradients(wide.double(), x.double(), upstream)[1:], strict=True):
        assert relative_error(ours, theirs) < 0.08


def test_each_tensor_is_read_once_and_saved_in_fp8(emulator):
    wide = trainable_block("cpu")
    block = fp8gemm.nn.convert(copy.deepcopy(wide), "blockwise", training=True)
    (x, upstream), saved = torch.randn(2, 512, 272).bfloat16(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        result = block(x.requires_grad_())
    activations = [t for t in saved if 512 in t.shape and t.dtype != torch.float32]
    assert sum(t.nbytes for t in activations) == 512 * (272 + 3 * 384)
    found = torch.autograd.grad(result, [x, *block.parameters()], upstream)
    passes = [name for name in emulator.launched if name not in ("gemm", "quantize")]
    assert passes == ["both_ways", "gate", "both_ways", "gate_gradient"]
    assert emulator.launched.count("gemm") == 9 and emulator.launched.count("quantize") == 6
    for ours, theirs in zip(
        found, gradients(wide.double(), x.detach().double(), upstream), strict=True
    ):
        assert relative_error(ours, theirs) < 0.08


@pytest.mark.parametrize("watcher", [None, "register_hook", "register_post_accumulate_grad_hook"])
def test_micro_batches_add_up_and_hooks_see_each(device, watcher):
    layer = fp8gemm.nn.Linear(256, 136, device=device, recipe="blockwise", training=True)
    batches, seen = torch.randn(3, 200, 256, device=device), []
    each = [torch.autograd.grad(layer(x).sum(), layer.weight)[0] for x in batches]
    if watcher:
        getattr(layer.weight, watcher)(seen.append)
    with fp8gemm.nn.micro_batches():
        for x in batches:
            layer(x).sum().backward()
    torch.testing.assert_close(layer.weight.grad, sum(each), rtol=1e-5, atol=1e-4)
    assert len(seen) == (3 if watcher else 0) and None not in seen
    # Asking for a gradient must neither add to the running one nor return it.
    so_far = layer.weight.grad.clone()
    with fp8gemm.nn.micro_batches():
        assert torch.equal(torch.autograd.grad(layer(batches[0]).sum(), layer.weight)[0], each[0])
        layer(batches[0]).sum().backward(inputs=[layer.bias])
    assert torch.equal(layer.weight.grad, so_far)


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


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_compiled_code_keeps_no_weights_codes_and_can_free_all_that_it_saves(recipe):
    torch._dynamo.reset()
    block = fp8gemm.nn.convert(trainable_block("cpu"), recipe, training=True)
    x = torch.randn(200, 272).bfloat16().requires_grad_()
    result = torch.compile(block, fullgraph=True, backend="aot_eager")(x)
    node = result.grad_fn  # In torch 2.11, what it saved lives only as long as the result.
    assert all(200 in tensor.shape for tensor in node.saved_tensors if tensor.itemsize == 1)
    assert not getattr(node, "_tensors_no_vc_check", ())
