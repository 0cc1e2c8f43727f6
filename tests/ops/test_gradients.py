"""A gradient is right, or asking for it raises. Nothing is computed from old weights."""

import contextlib
import copy
import functools

import pytest
import torch
from cases import exact_case, relative_error
from expert_cases import expert_layer
from stored_blocks import Mlp
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fp8gemm

in_and_out_of_the_scope = pytest.mark.parametrize("scoped", [False, True])


def scope(is_open):
    return fp8gemm.nn.micro_batches() if is_open else contextlib.nullcontext()


def trainable(device, recipe="blockwise"):
    return fp8gemm.nn.Linear(256, 128, False, device, recipe=recipe, training=True)


@pytest.mark.parametrize("way", ["eager", "compiled", "operators"])
def test_a_bare_product_beside_a_residual_raises(device, way):
    torch._dynamo.reset()
    w, w_scale = fp8gemm.quantize(torch.randn(32, 32, device=device), "rowwise")

    def block(x):
        if way == "operators":
            a, scale = torch.ops.fp8gemm.quantize(x, torch.float8_e4m3fn, "rowwise")
            return x + torch.ops.fp8gemm.scaled_mm(a, w.t(), scale, w_scale.t(), out_dtype=x.dtype)
        a, scale = fp8gemm.quantize(x, "rowwise")
        return x + fp8gemm.scaled_mm(a, w.t(), scale, w_scale.t(), out_dtype=x.dtype)

    x = torch.randn(4, 32, device=device, requires_grad=True)
    result = (
        torch.compile(block, fullgraph=True, backend="aot_eager") if way == "compiled" else block
    )(x)
    assert torch.equal(result, block(x.detach()))
    with pytest.raises(RuntimeError, match="no gradient for the inputs of"):
        result.sum().backward()


def test_autograd_sees_a_call_for_which_a_plan_exists(device):
    case = exact_case(4, 16, 32, device=device)
    case.bias.requires_grad_()
    with torch.no_grad():
        out = case.run()
    with pytest.raises(RuntimeError, match="no gradient"):
        case.run().sum().backward()
    with pytest.raises(RuntimeError, match="with out= no input may want one"):
        case.run(out=out)


def test_weights_that_were_quantised_from_a_parameter_raise(device):
    weight, x = (torch.randn(32, 32, device=device, requires_grad=True) for _ in range(2))
    with pytest.raises(RuntimeError, match="no gradient for quantised weights"):
        fp8gemm.linear(x, *fp8gemm.quantize(weight, "rowwise")).sum().backward()
    layer = expert_layer(20, device=device)
    layer.weights[1].requires_grad_()
    with pytest.raises(RuntimeError, match="no gradient for quantised weights"):
        layer.run().sum().backward()


def test_operators_give_a_gradient_or_raise():
    block, x = fp8gemm.nn.convert(Mlp(), "rowwise").requires_grad_(False), torch.randn(4, 160)
    layer = expert_layer(20)
    arguments = (layer.x.requires_grad_(), *layer.weights, layer.ids, layer.shares)
    found, expected = (
        torch.autograd.grad(call(*arguments).sum(), layer.x)[0]
        for call in (torch.ops.fp8gemm.moe, fp8gemm.moe)
    )
    assert torch.equal(found, expected)
    blocks = torch.export.export(block, (x,)).module(), block
    assert torch.equal(*(torch.autograd.grad(b(x.requires_grad_()).sum(), x)[0] for b in blocks))
    data, scale = fp8gemm.quantize(x.detach(), "rowwise")
    with pytest.raises(RuntimeError, match="no gradient"):
        product = torch.ops.fp8gemm.scaled_mm
        product(
            data, data.t(), scale.requires_grad_(), scale.t(), out_dtype=x.dtype
        ).sum().backward()


@pytest.mark.parametrize("kind", ["linear", "mlp", "experts", "frozen experts"])
def test_a_gradient_penalty_raises(device, kind):
    layer = expert_layer(20, hidden=256, device=device)
    x, rest = layer.x.requires_grad_(), (layer.ids, layer.shares) * ("experts" in kind)
    if "experts" in kind:
        wide = (weights.float() for weights in layer.exact)
        module = fp8gemm.nn.Experts.quantized(*wide, "blockwise", training=kind == "experts")
    elif kind == "mlp":
        module = Mlp()
        module.gate_proj, module.up_proj, module.down_proj = (
            torch.nn.Linear(256, 256) for _ in range(3)
        )
        module = fp8gemm.nn.convert(module.to(device), "blockwise", training=True)
    else:
        module = trainable(device)
    with pytest.raises(RuntimeError, match="no second-order gradients"):
        torch.autograd.grad(module(x, *rest).sum(), x, create_graph=True)


def test_a_gradient_penalty_through_frozen_layers_is_right(device):
    wide = torch.nn.Sequential(
        torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 64)
    ).to(device)
    x, found = torch.randn(50, 64, device=device, requires_grad=True), []
    for model in (fp8gemm.nn.convert(copy.deepcopy(wide), "rowwise"), wide):
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        found += torch.autograd.grad(slope.square().sum(), x)
    assert relative_error(found[0], found[1].double()) < 0.15


@pytest.mark.parametrize("write", ["data", pytest.param("graph", marks=pytest.mark.gpu)])
def test_weights_are_the_present_ones_however_they_were_written(write):
    device = "cuda" if write == "graph" else "cpu"
    layer, x = trainable(device), torch.randn(8, 256, device=device, requires_grad=True)
    optimiser, negate = torch.optim.SGD(layer.parameters(), lr=1e-5), layer.weight.data.neg_
    if write == "graph":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            negate()
        negate = graph.replay
    for _ in range(3):
        for _ in range(2):
            (result := layer(x)).sum().backward()
            assert relative_error(result, x.double() @ layer.weight.double().T) < 0.06
            negate()
        optimiser.step()


@pytest.mark.parametrize(("recipe", "once"), [("blockwise", 1), ("rowwise", 2)])
def test_inside_the_scope_weights_are_quantised_once(emulator, recipe, once):
    layer, counts = trainable("cpu", recipe), []
    x = torch.randn(128, 256, requires_grad=True)
    for batches in (1, 2, 3):
        emulator.launched.clear()
        layer.weight.data.neg_()
        with fp8gemm.nn.micro_batches():
            for _ in range(batches):
                (result := layer(x)).sum().backward()
        assert relative_error(result, x.double() @ layer.weight.double().T) < 0.06
        counts.append(len(emulator.launched))
    assert counts[2] - counts[1] == counts[1] - counts[0] == counts[0] - once


@in_and_out_of_the_scope
def test_selective_checkpointing_that_saves_our_ops(device, scoped):
    def policy(_, operator, *__, **___):
        is_ours = operator.namespace == "fp8gemm"
        return CheckpointPolicy.MUST_SAVE if is_ours else CheckpointPolicy.PREFER_RECOMPUTE

    layers = (torch.nn.Linear(128, 128, bias=False, device=device) for _ in range(3))
    plain = fp8gemm.nn.convert(torch.nn.Sequential(*layers), "blockwise", training=True)
    model, batches = (
        copy.deepcopy(plain),
        torch.randn(2, 128, 128, device=device, requires_grad=True),
    )
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    optimisers = [torch.optim.SGD(each.parameters(), lr=0) for each in (model, plain)]
    for _ in range(3):
        with scope(scoped):
            for x in batches:
                checkpoint(
                    model, x, use_reentrant=False, context_fn=contexts
                ).square().sum().backward()
        for x in batches:
            plain(x).square().sum().backward()
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            assert relative_error(ours.grad, theirs.grad.double()) < 1e-3
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()


@in_and_out_of_the_scope
@pytest.mark.parametrize("kind", ["register_prehook", "register_hook"])
def test_a_hook_on_the_accumulating_node_sees_every_micro_batch(device, scoped, kind):
    layer, seen = trainable(device), []
    node = torch.autograd.graph.get_gradient_edge(layer.weight).node
    getattr(node, kind)(lambda *gradients: seen.append(gradients[-1][0]))
    with scope(scoped):
        for x in torch.randn(3, 128, 256, device=device):
            layer(x).sum().backward()
    assert len(seen) == 3 and not any(gradient is None for gradient in seen)


@pytest.mark.gpu
@in_and_out_of_the_scope
def test_the_gradient_is_complete_after_a_pass_on_a_side_stream(scoped):
    layer, x, side = trainable("cuda"), torch.randn(256, 256, device="cuda"), torch.cuda.Stream()
    (first := layer(x)).sum().backward(retain_graph=True)  # Its node stays on the default stream.
    expected = 2 * layer.weight.grad
    side.wait_stream(torch.cuda.current_stream())
    with scope(scoped):
        with torch.cuda.stream(side):
            result = layer(x)
            result.register_hook(lambda _: torch.cuda._sleep(200_000_000))
            loss = result.sum()
        loss.backward()
        found = layer.weight.grad.clone()
    assert first.grad_fn and relative_error(found, expected.double()) < 1e-3


def test_trainable_experts_check_their_arguments(device):
    layer = expert_layer(20, hidden=256, device=device)
    wide = [weights.float() for weights in layer.exact]
    experts = fp8gemm.nn.Experts.quantized(*wide, "blockwise", training=True)
    with pytest.raises(TypeError, match=r"expert_ids has dtype torch\.float32"):
        experts(layer.x, layer.shares, layer.ids)
    biases = torch.zeros(6, 7, device=device), None
    with pytest.raises(ValueError, match=r"bias has shape \(6, 7\)"):
        fp8gemm.nn.Experts.quantized(*wide, "blockwise", training=True, biases=biases)(
            layer.x, layer.ids, layer.shares
        )


@pytest.mark.parametrize("learns", [False, True])
def test_equal_results_of_a_compiled_function_do_not_share_memory(device, learns):
    torch._dynamo.reset()

    def twice(x, other):
        return *fp8gemm.quantize(x, "128x128"), *fp8gemm.quantize(x, "128x128"), other * 2

    x, other = (
        torch.randn(8, 128, device=device),
        torch.ones(1, device=device, requires_grad=learns),
    )
    results = torch.compile(twice, fullgraph=True)(x, other)
    assert len({tensor.data_ptr() for tensor in results}) == 5
