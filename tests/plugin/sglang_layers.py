"""SGLang loads the plugin, and its own layer classes give right results through it.

There is no GPU, so SGLang's kernels cannot run, and fp8gemm takes its reference path.
"""

import copy
import inspect
import logging
import math
import os
import types
from unittest import mock

import pytest
import torch

os.environ |= {"FP8GEMM_SGLANG": "1", "GLOO_SOCKET_IFNAME": "lo", "SGLANG_HOST_IP": "127.0.0.1"}

from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins import load_plugins

ModelRunner.load_model = lambda runner: None  # The tests bring their layers loaded.
load_plugins()

from engine_support import (
    ROWWISE_SETTINGS,
    each_recipe,
    error,
    pretend_hopper,
    requantize,
    scale_name,
    weights,
)
from sglang.srt import distributed, runtime_context
from sglang.srt.layers import linear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe as triton_experts
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp8Config
from sglang.srt.layers.quantization.w8a8_fp8 import W8A8Fp8Config
from sglang.srt.models import llama, qwen2, qwen2_moe
from sglang.srt.server_args import ServerArgs
from transformers import LlamaConfig

from fp8gemm._integrations.sglang import admission
from fp8gemm._support import settings

EXPERTS, HIDDEN, WIDTH, TOP_K = 4, 256, 128, 2
silu = torch.nn.functional.silu
# Beside each recipe's usual settings, those whose layers have classes or scales of their own.
OTHER_SETTINGS = {
    "static": ("tensorwise", lambda: Fp8Config(True, activation_scheme="static")),
    "modelopt": ("tensorwise", lambda: ModelOptFp8Config(True, packed_modules_mapping={})),
    "w8a8": ("rowwise", lambda: W8A8Fp8Config(True)),
}


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    ranks = {}
    if "ranks" in inspect.signature(runtime_context.publish).parameters:
        ranks["ranks"] = runtime_context.SpawnRanks(world_rank=0)
    runtime_context.publish(ServerArgs(model_path="dummy", device="cpu"), role="scheduler", **ranks)
    place = (tmp_path_factory.mktemp("ranks") / "meeting").as_uri()
    distributed.init_distributed_environment(1, 0, place, 0, "gloo")
    distributed.initialize_model_parallel()
    torch.set_default_dtype(torch.bfloat16)


@pytest.fixture(autouse=True)
def prepared(monkeypatch, caplog):
    for module in ("fp8", "modelopt_quant", "utils"):
        place = f"sglang.srt.layers.quantization.{module}.scaled_fp8_quant"
        monkeypatch.setattr(place, requantize)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    caplog.set_level(logging.INFO, "sglang.fp8gemm")
    return pretend_hopper(monkeypatch, admission)


def settings_for(recipe, blocks=(128, 128)):
    if recipe == "rowwise":
        return CompressedTensorsConfig.from_config(copy.deepcopy(ROWWISE_SETTINGS))
    blocks = list(blocks) if recipe == "blockwise" else None
    return Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=blocks)


def start(*layers):
    model = torch.nn.ModuleList(layers)
    for layer in model.modules():
        if getattr(layer, "quant_method", None):
            layer.quant_method.process_weights_after_loading(layer)
    ModelRunner.load_model(types.SimpleNamespace(model=model))


def our_lines(caplog):
    return [each.message for each in caplog.records if each.name == "sglang.fp8gemm"]


def load_weights(layer, recipe):
    data, scale, exact = weights(*layer.weight.shape, recipe)
    layer.weight.data.copy_(data)
    getattr(layer, scale_name(recipe)).data.copy_(scale)
    return exact


def loaded_linear(recipe, kind=linear.ReplicatedLinear, config=None):
    layer = kind(HIDDEN, 384, bias=True, quant_config=config or settings_for(recipe), prefix="proj")
    layer.bias.data.normal_()
    return layer, load_weights(layer, recipe)


def loaded_experts(recipe, config=None, **options):
    layer = FusedMoE(
        EXPERTS,
        HIDDEN,
        WIDTH,
        0,
        TOP_K,
        quant_config=config or settings_for(recipe),
        prefix="experts",
        **options,
    )
    exact = []
    for name in ("w13", "w2"):
        stack = getattr(layer, f"{name}_weight")
        data, scales, values = zip(*(weights(*each.shape, recipe) for each in stack), strict=True)
        for expert in range(EXPERTS):
            stack.data[expert] = data[expert]
            getattr(layer, f"{name}_{scale_name(recipe)}").data[expert] = scales[expert]
        exact.append(torch.stack(values).float())
    return layer, exact


def check_experts(layer, exact, activate, factor=1, weighs_inputs=False):
    x, logits = torch.randn(9, HIDDEN) * 2, torch.randn(9, EXPERTS).float()
    shares, ids = logits.softmax(-1).topk(TOP_K)
    ids[0, 1] = -1  # As for another rank's expert.
    before, after = (shares, ids >= 0) if weighs_inputs else (torch.ones(9, 1), shares * (ids >= 0))
    both = torch.einsum("tknh,th->tkn", exact[0][ids], x.float()) * before[..., None]
    hidden = activate(both.flatten(0, 1)).unflatten(0, ids.shape)
    expected = factor * torch.einsum("tkhn,tkn,tk->th", exact[1][ids], hidden, after.float())
    assert error(layer(x, StandardTopKOutput(shares, ids.int(), logits)), expected) < 0.09


def swiglu(both):
    return silu(both[:, :WIDTH]) * both[:, WIDTH:]


@each_recipe
@pytest.mark.parametrize(
    "kind", [linear.ReplicatedLinear, linear.ColumnParallelLinear, linear.RowParallelLinear]
)
def test_linear_layers(recipe, kind, prepared, caplog):
    layer, exact = loaded_linear(recipe, kind)
    start(layer)
    x = torch.randn(3, 5, HIDDEN)
    assert error(layer(x)[0], x.float() @ exact.float().T + layer.bias) < 0.04
    assert prepared
    assert [line.startswith("fp8gemm serves") for line in our_lines(caplog)] == [True]


@each_recipe
def test_linear_layers_compile_whole_and_heed_reloaded_weights(recipe):
    layer, exact = loaded_linear(recipe)
    start(layer)
    torch.compiler.reset()
    compiled, x = torch.compile(layer, fullgraph=True, backend="aot_eager"), torch.randn(5, HIDDEN)
    with torch.no_grad():
        for factor in (1, 2):
            getattr(layer, scale_name(recipe)).mul_(factor)
            assert error(compiled(x)[0], factor * x.float() @ exact.float().T + layer.bias) < 0.04


@each_recipe
@pytest.mark.parametrize("kind", [llama.LlamaMLP, qwen2.Qwen2MLP, qwen2_moe.Qwen2MoeMLP])
def test_an_mlp_is_one_call_until_an_adapter_replaces_a_layer(recipe, kind, caplog):
    mlp = kind(HIDDEN, WIDTH, "silu", settings_for(recipe), prefix="mlp")
    exact = [load_weights(layer, recipe).float() for layer in (mlp.gate_up_proj, mlp.down_proj)]
    start(mlp)
    x = torch.randn(9, HIDDEN)
    expected = swiglu(x.float() @ exact[0].T) @ exact[1].T
    mlp.act_fn.forward = gate = mock.Mock(wraps=swiglu)
    assert error(mlp(x), expected) < 0.07 and not gate.called
    assert our_lines(caplog)[-1] == "fp8gemm serves whole MLPs"
    mlp.down_proj = copy.copy(mlp.down_proj)
    mlp.down_proj.forward = lambda inner, **_: (inner.float() @ exact[1].T + 1, None)
    assert error(mlp(x), expected + 1) < 0.07


@each_recipe
@pytest.mark.parametrize("compiled", [False, True])
@torch.no_grad()
def test_norms_quantise_until_an_adapter_replaces_a_layer(recipe, compiled, caplog, monkeypatch):
    monkeypatch.setattr(llama, "get_rope", mock.Mock())
    monkeypatch.setattr(llama, "append_stages", lambda *_: (None, None), raising=False)
    sizes = LlamaConfig(hidden_size=HIDDEN, intermediate_size=WIDTH, num_attention_heads=2)
    block = llama.LlamaDecoderLayer(sizes, quant_config=settings_for(recipe), prefix="block")
    attention, mlp = block.self_attn, block.mlp
    norms = block.input_layernorm, block.post_attention_layernorm
    layers = attention.qkv_proj, mlp.gate_up_proj, mlp.down_proj, attention.o_proj
    exact = [load_weights(layer, recipe).float() for layer in layers]
    for norm in norms:
        norm.weight.uniform_(0.5, 1.5)
        norm.forward = mock.Mock()
    start(block)
    assert our_lines(caplog)[-1] == "fp8gemm serves norms"

    def run(x, residual):
        tokens, total = norms[1](x, residual)
        return attention.qkv_proj(norms[0](x))[0], mlp(tokens), total

    def normed(x, norm):
        return torch.rms_norm(x.float(), [HIDDEN], norm.weight.float(), norm.variance_epsilon)

    torch.compiler.reset()
    x, residual = torch.randn(2, 9, HIDDEN)
    run = torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run
    qkv, result, total = run(x, residual)
    assert torch.equal(total, x + residual)
    assert error(qkv, normed(x, norms[0]) @ exact[0].T) < 0.04
    assert error(result, swiglu(normed(total, norms[1]) @ exact[1].T) @ exact[2].T) < 0.07
    attention.qkv_proj = copy.copy(attention.qkv_proj)
    assert all(isinstance(norm(x, residual), mock.Mock) for norm in norms)


@pytest.mark.parametrize("name", OTHER_SETTINGS)
def test_other_settings(name, caplog):
    recipe, config = OTHER_SETTINGS[name]
    layer, exact = loaded_linear(recipe, config=config())
    stack, exact_stack = loaded_experts(recipe, config())
    x, limit = torch.randn(15, HIDDEN), math.inf
    if recipe == "tensorwise":
        limit = 1.5  # Low enough to show whether the file's scale for the tokens is heeded.
        layer.input_scale.data.fill_(limit / 448)
    start(layer, stack)
    assert error(layer(x)[0], x.float().clamp(-limit, limit) @ exact.float().T + layer.bias) < 0.04
    check_experts(stack, exact_stack, swiglu)
    assert [line.startswith("fp8gemm serves") for line in our_lines(caplog)] == [True, True]


def test_tokens_that_a_norm_has_quantised_go_to_sglang():
    layer, _ = loaded_linear("blockwise")
    layer.quant_method.apply = theirs = mock.Mock()
    start(layer)
    layer(torch.randn(5, HIDDEN))
    theirs.assert_not_called()
    assert layer(("codes", "scales"))[0] is theirs.return_value


@each_recipe
def test_experts(recipe, prepared, caplog):
    layer, exact = loaded_experts(recipe, routed_scaling_factor=2.5)
    start(layer)
    check_experts(layer, exact, swiglu, factor=2.5)
    assert prepared
    assert our_lines(caplog) == ["fp8gemm serves FP8 experts"]


def _situ(both):
    gate, up = both.chunk(2, -1)
    return 2 * (gate / 2).tanh() * gate.sigmoid() * 1.5 * (up / 1.5).tanh()


GATES = {
    "capped": ({"gemm1_clamp_limit": 1.0}, lambda x: triton_experts._swiglu_silu_clamp_mul(x, 1.0)),
    "gpt-oss": (
        {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 1.0, "gate_up_interleaved": False},
        lambda x: triton_experts.swiglu_no_interleaved_with_alpha_and_limit(x, 1.702, 1.0),
    ),
    "clamped": (
        {"swiglu_limit": 1.0},
        lambda x: silu(x[:, :WIDTH].clamp(max=1)) * x[:, WIDTH:].clamp(-1, 1),
    ),
    "situ": ({"activation": "situ", "gemm1_alpha": 2.0, "gemm1_clamp_limit": 1.5}, _situ),
    "none": ({"activation": "relu2", "is_gated": False}, lambda x: x.relu() ** 2),
}


@pytest.mark.parametrize("gate", GATES)
def test_gates(gate):
    options, activate = GATES[gate]
    layer, exact = loaded_experts("blockwise", **options)
    if gate == "none" and exact[0].shape[1] != WIDTH:
        pytest.skip("this SGLang gives all FP8 experts a gate's rows")
    start(layer)
    with torch.compiler.set_stance("force_eager"):
        check_experts(layer, exact, activate)


def test_router_weights_on_the_input():
    layer, exact = loaded_experts("blockwise", apply_router_weight_on_input=True)
    start(layer)
    check_experts(layer, exact, swiglu, weighs_inputs=True)


def test_what_is_not_served_stays_with_sglang_with_one_line(caplog):
    options = {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0}
    stacks = [loaded_experts("blockwise", **options)[0] for _ in range(2)]
    theirs = stacks[0].quant_method.runner.fused_func
    small_blocks = settings_for("blockwise", (64, 64))
    layer = linear.ReplicatedLinear(HIDDEN, 128, quant_config=small_blocks)
    start(*stacks, layer)
    assert all(each.quant_method.runner.fused_func is theirs for each in stacks)
    assert "apply" not in vars(layer.quant_method)
    assert our_lines(caplog) == [
        "fp8gemm leaves FP8 experts to SGLang: their gate is interleaved",
        "fp8gemm leaves blockwise linear layers to SGLang: their blocks are [64, 64]",
    ]


def test_other_interfaces_do_not_stop_the_server(caplog):
    ModelRunner.load_model(types.SimpleNamespace())
    assert ["interfaces are other ones" in line for line in our_lines(caplog)] == [True]


def test_deterministic_inference_is_batch_invariant(monkeypatch):
    options = types.SimpleNamespace(enable_deterministic_inference=True)
    monkeypatch.setattr(
        runtime_context, "get_exec", lambda: types.SimpleNamespace(deterministic=options)
    )
    monkeypatch.setattr(settings, "current", settings.current)
    start()
    assert settings.current.batch_invariant
