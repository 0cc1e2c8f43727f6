"""vLLM's own layer classes choose the plugin, and give right results. `run` installs each vLLM.

There is no GPU, so its platform is the CPU, its quantisers are its PyTorch ones, and fp8gemm takes
its reference path.
"""

import dataclasses
import logging
import re
import types
from unittest import mock

import cpu_vllm
import pytest
import torch
from torch._inductor.utils import run_and_get_code

cpu_vllm.load_plugin()

import vllm
from engine_support import (
    GRANULARITIES,
    ROWWISE_SETTINGS,
    each_recipe,
    error,
    pretend_hopper,
    requantize,
    scale_name,
    weights,
)
from vllm import distributed, envs
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.compilation.passes.ir.inplace_functionalization import VllmIRInplaceFunctionalizationPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config import VllmConfig, get_current_vllm_config, set_current_vllm_config
from vllm.config.utils import Range
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.activation import SiluAndMul, SiluAndMulWithClamp, SwigluStepAndMul
from vllm.model_executor.layers.fused_moe import layer as moe_layer
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle import fp8 as oracle
from vllm.model_executor.layers.fused_moe.prepare_finalize import batched, naive_dp_ep
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.model_executor.layers.quantization.utils.quant_utils import (
    kFp8Static128BlockSym,
    kFp8StaticChannelSym,
)
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.worker.workspace import init_workspace_manager

import fp8gemm
from fp8gemm._checkpoints.formats.compressed_tensors import scheme_of
from fp8gemm._core.kernels.target import named_target
from fp8gemm._formats.granularities import Format
from fp8gemm._integrations import engines
from fp8gemm._integrations.vllm import experts
from fp8gemm._integrations.vllm.common import admission
from fp8gemm._integrations.vllm.experts import Fp8GemmBatchedExperts, Fp8GemmExperts
from fp8gemm._integrations.vllm.linear import Fp8GemmBlockLinear, Fp8GemmLinear


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    config = VllmConfig()
    config.model_config = types.SimpleNamespace(
        dtype=torch.bfloat16,
        is_moe=True,
        quantization=None,
        hf_config=None,
        hf_text_config=None,
        quantization_config=None,
    )
    with set_current_vllm_config(config):
        place = (tmp_path_factory.mktemp("ranks") / "meeting").as_uri()
        distributed.init_distributed_environment(1, 0, place, 0, "gloo")
        distributed.initialize_model_parallel()
        init_workspace_manager(torch.device("cpu"))
        torch.set_default_dtype(torch.bfloat16)
        yield


@pytest.fixture(autouse=True)
def prepared(monkeypatch, caplog):
    monkeypatch.setattr("vllm._custom_ops.scaled_fp8_quant", requantize)
    monkeypatch.setattr(QuantFP8, "forward", QuantFP8.forward_native)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    cpu_vllm.choose_marlin(monkeypatch)
    caplog.set_level(logging.INFO, "vllm.fp8gemm")
    return pretend_hopper(monkeypatch, admission)


def settings_for(recipe):
    if recipe == "rowwise":
        return CompressedTensorsConfig.from_config(ROWWISE_SETTINGS)
    if recipe == "mxfp4":
        group = scheme_of(Format.named(recipe), False)
        settings = {"format": group["format"], "config_groups": {"all": group}}
        return CompressedTensorsConfig.from_config(settings)
    blocks = [128, 128] if recipe == "blockwise" else None
    return Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=blocks)


def kernel_of(layer):
    return getattr(layer, "scheme", layer.quant_method).fp8_linear


def loaded_linear(recipe, n=384, k=256, kind=linear.ReplicatedLinear):
    layer = kind(
        k, n, bias=True, quant_config=settings_for(recipe), prefix="proj", return_bias=False
    )
    data, scale, exact = weights(n, k, recipe)
    stored = {"weight": data, scale_name(recipe): scale}
    if recipe == "mxfp4":
        scale = fp8gemm.unswizzle_scales(scale, n, k // 32)
        stored = {"weight_packed": data.view(torch.uint8), "weight_scale": scale.view(torch.uint8)}
    for name, value in (stored | {"bias": torch.randn(n)}).items():
        parameter = getattr(layer, name)
        parameter.weight_loader(parameter, value)
    layer.quant_method.process_weights_after_loading(layer)
    return layer, exact


@each_recipe
def test_a_linear_layer_eager_and_compiled(recipe, prepared, monkeypatch, caplog):
    torch._dynamo.reset()
    layer, exact = loaded_linear(recipe)
    assert type(kernel_of(layer)) is (
        Fp8GemmBlockLinear if recipe == "blockwise" else Fp8GemmLinear
    )
    assert caplog.text.count("fp8gemm serves") == 1

    used, evaluate = set(), fp8gemm._ops.matmul.reference.evaluate
    monkeypatch.setattr(
        fp8gemm._ops.matmul.reference,
        "evaluate",
        lambda p, *s: used.add(p.variant) or evaluate(p, *s),
    )
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (7, 1, 130):
        x = torch.randn(tokens, 256)
        with torch.no_grad():
            for run in (layer, compiled):
                assert error(run(x), x.float() @ exact.T + layer.bias) < 0.04
    assert used and used <= prepared


@each_recipe
@pytest.mark.parametrize("kind", [linear.ColumnParallelLinear, linear.RowParallelLinear])
def test_a_tensor_parallel_shard(recipe, kind, monkeypatch):
    for module in (linear, vllm.model_executor.parameter):
        monkeypatch.setattr(module, "get_tensor_model_parallel_world_size", lambda: 2)
        monkeypatch.setattr(module, "get_tensor_model_parallel_rank", lambda: 1)
    layer, exact = loaded_linear(recipe, 512, 512, kind)
    shard = exact[256:] if kind is linear.ColumnParallelLinear else exact[:, 256:]
    x = torch.randn(5, shard.shape[1])
    assert error(layer.quant_method.apply(layer, x), x.float() @ shard.T) < 0.04


@pytest.mark.parametrize("recipe", [*GRANULARITIES, "mxfp4"])
@pytest.mark.parametrize("is_reduced", [False, True])
def test_its_compiler_makes_one_chain_of_a_layer(recipe, is_reduced):
    """From one attention to the next, as vLLM cuts its graphs."""
    torch._dynamo.reset()
    sizes = (256, 384), (768, 256), (256, 384), (512, 256)
    layers, exact = zip(*(loaded_linear(recipe, *size) for size in sizes), strict=True)
    norms, gate = [RMSNorm(256, 1e-5) for _ in range(2)], SiluAndMul.forward_native
    for norm in norms:
        norm.weight.data.uniform_(0.5, 2)

    def piece(products, attended, residual):
        reduce = torch.ops.tests.all_reduce if is_reduced else lambda x: x
        x, residual = norms[0](reduce(products[0](attended)), residual)
        x, residual = norms[1](reduce(products[2](gate(products[1](x)))), residual)
        return products[3](x), residual

    manager = PostGradPassManager()
    manager.configure(get_current_vllm_config())
    manager.fix_functionalization = mock.Mock(uuid=str)  # It names CUDA's operators.
    options = {"post_grad_custom_post_pass": manager, "fx_graph_cache": False}
    options["pre_grad_custom_pass"] = VllmIRInplaceFunctionalizationPass(get_current_vllm_config())
    compiled = torch.compile(piece, fullgraph=True, options=options)
    inputs = torch.randn(7, 384), torch.randn(7, 256)
    wide = [
        lambda x, w=w, b=each.bias: (x.float() @ w.T + b).bfloat16()
        for w, each in zip(exact, layers, strict=True)
    ]
    with torch.no_grad(), pass_context(Range(1, 8192)):
        expected = piece(wide, inputs[0], inputs[1].clone())
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        found, (code,) = run_and_get_code(compiled, layers, *inputs)
    assert all(error(*pair) < 0.06 for pair in zip(found, expected, strict=True))
    calls = re.findall(r"= torch\.ops\.fp8gemm\.(\w+)\.default\(", code)
    inductor_adds = is_reduced and recipe == "mxfp4"  # Its tokens stay wide.
    around = ["normalize"] * (is_reduced and not inductor_adds)
    assert calls == ["linear", *around, "gated_mlp", *around, "linear"]
    assert ("cpp_fused" in code) == inductor_adds and "= torch.ops.vllm" not in code


@torch.library.custom_op("tests::all_reduce", mutates_args=())
def all_reduce(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


all_reduce.register_fake(torch.empty_like)


@pytest.mark.parametrize("recipe", [*GRANULARITIES, "mxfp4"])
def test_weights_that_are_written_in_place_take_effect(recipe):
    (layer, _), (other, exact), x = (
        loaded_linear(recipe),
        loaded_linear(recipe),
        torch.randn(7, 256),
    )
    with torch.no_grad():
        layer(x)
        for name, tensor in other.named_parameters():
            layer.get_parameter(name).copy_(tensor)
        assert error(layer(x), x.float() @ exact.T + other.bias) < 0.04


def test_a_batched_projection_goes_back_to_vllms_own_kernel(monkeypatch, caplog):
    class Batching(Fp8GemmBlockLinear.__bases__[-1]):
        is_supported = can_implement = classmethod(lambda *_, **__: (True, None))

        def process_weights_after_loading(self, layer):
            layer.weight.data = layer.weight.data.unflatten(0, (layer.bmm_batch_size, -1))

    candidates = [Fp8GemmBlockLinear, Batching]
    monkeypatch.setitem(kernels._POSSIBLE_FP8_BLOCK_KERNELS, CpuPlatform._enum, candidates)
    layer = linear.ReplicatedLinear(256, 512, quant_config=settings_for("blockwise"), prefix="wo_a")
    layer.is_bmm, layer.bmm_batch_size = True, 2
    layer.quant_method.process_weights_after_loading(layer)
    assert layer.weight.shape == (2, 256, 256) and candidates[0] is Fp8GemmBlockLinear
    assert "leaves batched projections" in caplog.text


def experts_layer(recipe, name, **options):
    factory = getattr(moe_layer, "FusedMoEFactory", None) or moe_layer.FusedMoE
    # It allows experts without a gate only on a GPU.
    on_gpu = mock.Mock(wraps=CpuPlatform(), is_cuda_alike=lambda: True)
    with mock.patch("vllm.model_executor.layers.fused_moe.config.current_platform", on_gpu):
        runner = factory(4, 2, 256, 128, quant_config=settings_for(recipe), prefix=name, **options)
    return runner.routed_experts


def loaded_experts(recipe, name, **options):
    """And the values of both its stacks."""
    layer, exact = experts_layer(recipe, name.replace(".", ""), **options), [[], []]
    for expert in range(len(layer.w13_weight)):
        parts = weights(layer.w13_weight.shape[1], 256, recipe), weights(256, 128, recipe)
        for stack, (data, scale, wide), found in zip(("w13", "w2"), parts, exact, strict=True):
            getattr(layer, f"{stack}_weight").data[expert] = data
            getattr(layer, f"{stack}_{scale_name(recipe)}").data[expert] = scale
            found.append(wide)
    layer.quant_method.process_weights_after_loading(layer)
    return layer, [torch.stack(each) for each in exact]


def expected_of(exact, gate, x, shares, ids):
    first, second = (each[ids] for each in exact)
    inner = GATES[gate][1](torch.einsum("tknh,th->tkn", first, x.float()))
    return torch.einsum("tkhn,tkn,tk->th", second, inner, shares * (ids >= 0))


GATES = {
    "silu": ({}, SiluAndMul.forward_native),
    "clamped": ({"swiglu_limit": 0.5}, lambda x: SiluAndMulWithClamp(0.5).forward_native(x)),
    "swiglustep": ({"activation": "swiglustep"}, lambda x: SwigluStepAndMul().forward_native(x)),
    "relu2": (
        {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)},
        lambda x: x.relu().square(),
    ),
    "gpt-oss": (
        {
            "activation": "swigluoai_uninterleave",
            "swiglu_limit": 0.5,
            "swiglu_alpha": 1.7,
            "swiglu_beta": 1.0,
        },
        lambda x: SiluAndMulWithClamp(0.5, 1.7, 1.0).forward_native(x),
    ),
}


@pytest.mark.parametrize(
    ("recipe", "gate", "is_mapped"),
    [
        *((recipe, "silu", False) for recipe in GRANULARITIES),
        ("blockwise", "clamped", True),
        *(("rowwise", gate, True) for gate in GATES),
    ],
)
def test_experts(recipe, gate, is_mapped, prepared, request, monkeypatch):
    layer, exact = loaded_experts(recipe, request.node.name, **GATES[gate][0])
    kernel = layer.quant_method.moe_kernel
    assert type(kernel.fused_experts) is Fp8GemmExperts and any(v.grouping == "m" for v in prepared)

    places = torch.tensor(
        [-1, 2, -1, 0, 3, -1, -1, 1] if is_mapped else [0, 1, 2, 3], dtype=torch.int32
    )
    x, (shares, ids) = torch.randn(9, 256), torch.rand(9, len(places)).float().topk(2)
    monkeypatch.setattr(experts, "run_experts", moe := mock.Mock(wraps=experts.run_experts))
    found = kernel.apply(
        *(x, layer.w13_weight, layer.w2_weight, shares, ids.int()),
        activation=layer.activation,
        global_num_experts=len(places),
        expert_map=places if is_mapped else None,
        apply_router_weight_on_input=False,
    )
    assert error(found, expected_of(exact, gate, x, shares, places[ids])) < 0.07
    assert moe.call_args.args[0] is x and moe.call_args.kwargs["out"] is found


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize("backend", ["allgather_reducescatter", "deepep_low_latency"])
def test_experts_behind_an_exchange(recipe, backend, monkeypatch, request):
    """As the second of two ranks, in vLLM's classes for each format. No token really travels."""
    layer, exact = loaded_experts(recipe, request.node.name)
    config, settings = layer.moe_config, layer.quant_method.moe_quant_config
    config.moe_parallel_config = dataclasses.replace(
        config.moe_parallel_config, dp_size=2, ep_size=2, use_ep=True, all2all_backend=backend
    )
    key = kFp8Static128BlockSym if recipe == "blockwise" else kFp8StaticChannelSym
    _, kind = oracle.select_fp8_moe_backend(config, key, None)

    def quantize(x, *_, **__):
        return fp8gemm.quantize(x, "1x128" if recipe == "blockwise" else "rowwise")

    for module in (batched, naive_dp_ep):
        monkeypatch.setattr(module, "moe_kernel_quantize_input", quantize)
    if backend == "deepep_low_latency":
        assert kind is Fp8GemmBatchedExperts
        parts = batched.BatchedPrepareAndFinalize(16, 4, 1, 1), kind(config, settings, 16, 1)
    else:
        group = mock.Mock(combine=lambda x, **_: x)
        group.dispatch = lambda *given, extra_tensors, **_: (*given, extra_tensors)
        monkeypatch.setattr(naive_dp_ep, "get_ep_group", lambda: group)
        parts = naive_dp_ep.MoEPrepareAndFinalizeNaiveDPEPModular(), kind(config, settings)
    assert not parts[1].expects_unquantized_inputs
    places = torch.tensor([-1, -1, -1, -1, 0, 1, 2, 3], dtype=torch.int32)
    x, (shares, ids) = torch.randn(9, 256), torch.rand(9, 8).float().topk(2)
    found = FusedMoEKernel(*parts).apply(
        *(x, layer.w13_weight, layer.w2_weight, shares, ids.int()),
        activation=layer.activation,
        global_num_experts=8,
        expert_map=places,
        apply_router_weight_on_input=False,
    )
    assert error(found, expected_of(exact, "silu", x, shares, places[ids])) < 0.07


def test_what_is_not_served_goes_to_vllm_with_one_line(monkeypatch, caplog):
    def chosen(name, **options):
        try:
            return experts_layer("blockwise", name, **options).quant_method.experts_cls
        except NotImplementedError:  # vLLM has been asked, and has nothing for a CPU.
            return None

    served = envs.compile_factors()["FP8GEMM_VLLM"]
    assert chosen("served") is Fp8GemmExperts
    assert envs.compile_factors()["FP8GEMM_VLLM"] != served
    assert chosen("interleaved", activation="swigluoai") is not Fp8GemmExperts
    monkeypatch.setattr(engines, "current_target", lambda purpose: named_target("sm89"))
    assert Fp8GemmExperts not in (chosen("first"), chosen("second"))
    for reason in ("their gate is interleaved", "is only a prior"):
        assert sum(reason in r.message for r in caplog.records if r.name == "vllm.fp8gemm") == 1


def test_microscaled_layers_stay_with_a_backend_that_was_asked_for(monkeypatch, caplog):
    monkeypatch.setattr(get_current_vllm_config().kernel_config, "linear_backend", "marlin")
    assert type(kernels.init_mxfp4_linear_kernel()) is kernels.MarlinMxFp4LinearKernel
    assert "leaves MXFP4 linear layers to vLLM: the backend marlin" in caplog.text


@pytest.mark.parametrize("granularity", ["mxfp8", "mxfp4", "nvfp4"])
def test_an_interleaved_gate_is_served_only_where_its_biases_are_sorted(granularity, request):
    config = experts_layer("blockwise", request.node.name).moe_config
    config.activation = type(config.activation)("swigluoai")
    chosen = experts.admitted_class("experts", config, lambda: granularity)
    assert chosen is (Fp8GemmExperts if granularity == "mxfp4" else None)


def test_a_kernel_that_cannot_be_built_is_left_to_vllm(monkeypatch):
    config = kernel_of(loaded_linear("tensorwise")[0]).config
    admission._admitted.clear()
    monkeypatch.setattr(engines, "_make_ready", lambda *_: 1 / 0)
    assert Fp8GemmLinear.can_implement(config) == (False, "division by zero")


def test_an_interface_that_has_moved_and_batch_invariance(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr(
        Fp8GemmLinear.__bases__[-1], "apply_weights", lambda self, layer, novelty: None
    )
    monkeypatch.delattr("vllm.model_executor.layers.fused_moe.oracle.fp8.select_fp8_moe_backend")
    monkeypatch.setattr(PostGradPassManager, "configure", PostGradPassManager.configure)
    for part in ("microscaled_linear", "microscaled_experts"):
        monkeypatch.setattr(f"fp8gemm._integrations.vllm.{part}.register", lambda: None)
    settings = fp8gemm._support.settings
    monkeypatch.setattr(settings, "current", settings.current)
    fp8gemm._integrations.vllm.register.__wrapped__()
    assert caplog.text.count("interfaces are other ones") == 2 and settings.current.batch_invariant
