"""vLLM's own layer classes choose the plugin, and give right results. `run` installs each vLLM.

There is no GPU, so its platform is the CPU, its quantisers are its PyTorch ones, and fp8gemm takes
its reference path.
"""

import logging
import os
import re
import types
from unittest import mock

import pytest
import torch
from torch._inductor.utils import run_and_get_code

os.environ |= {"FP8GEMM_VLLM": "1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

CpuPlatform.check_and_update_config = lambda *_: None  # No engine is started.
vllm.platforms._current_platform = CpuPlatform()

from vllm import distributed, envs
from vllm.config import VllmConfig, get_current_vllm_config, set_current_vllm_config
from vllm.plugins import load_general_plugins

load_general_plugins()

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
from vllm.compilation.passes.inductor_pass import pass_context
from vllm.compilation.passes.ir.inplace_functionalization import VllmIRInplaceFunctionalizationPass
from vllm.compilation.passes.pass_manager import PostGradPassManager
from vllm.config.utils import Range
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.layers import linear
from vllm.model_executor.layers.activation import SiluAndMul, SiluAndMulWithClamp, SwigluStepAndMul
from vllm.model_executor.layers.fused_moe import layer as moe_layer
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.v1.worker.workspace import init_workspace_manager

import fp8gemm
from fp8gemm._core.kernels.target import named_target
from fp8gemm._integrations import engines
from fp8gemm._integrations.vllm.common import admission
from fp8gemm._integrations.vllm.experts import Fp8GemmExperts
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
    caplog.set_level(logging.INFO, "vllm.fp8gemm")
    return pretend_hopper(monkeypatch, admission)


def settings_for(recipe):
    if recipe == "rowwise":
        return CompressedTensorsConfig.from_config(ROWWISE_SETTINGS)
    blocks = [128, 128] if recipe == "blockwise" else None
    return Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=blocks)


def kernel_of(layer):
    return getattr(layer, "scheme", layer.quant_method).fp8_linear


def loaded_linear(recipe, n=384, k=256, kind=linear.ReplicatedLinear):
    layer = kind(
        k, n, bias=True, quant_config=settings_for(recipe), prefix="proj", return_bias=False
    )
    data, scale, exact = weights(n, k, recipe)
    for name, value in {"weight": data, scale_name(recipe): scale, "bias": torch.randn(n)}.items():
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


@each_recipe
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
    around = ["normalize"] * is_reduced
    assert calls == ["linear", *around, "gated_mlp", *around, "linear"]
    assert "cpp_fused" not in code and "= torch.ops.vllm" not in code


@torch.library.custom_op("tests::all_reduce", mutates_args=())
def all_reduce(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


all_reduce.register_fake(torch.empty_like)


@each_recipe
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
def test_experts(recipe, gate, is_mapped, prepared, request):
    layer = experts_layer(recipe, request.node.name.replace(".", ""), **GATES[gate][0])
    exact = [[], []]
    for expert in range(4):
        parts = weights(layer.w13_weight.shape[1], 256, recipe), weights(256, 128, recipe)
        for name, (data, scale, wide), found in zip(("w13", "w2"), parts, exact, strict=True):
            getattr(layer, f"{name}_weight").data[expert] = data
            getattr(layer, f"{name}_{scale_name(recipe)}").data[expert] = scale
            found.append(wide)
    layer.quant_method.process_weights_after_loading(layer)
    kernel = layer.quant_method.moe_kernel
    assert type(kernel.fused_experts) is Fp8GemmExperts and any(v.grouping == "m" for v in prepared)

    places = torch.tensor(
        [-1, 2, -1, 0, 3, -1, -1, 1] if is_mapped else [0, 1, 2, 3], dtype=torch.int32
    )
    x, (shares, ids) = torch.randn(9, 256), torch.rand(9, len(places)).float().topk(2)
    found = kernel.apply(
        *(x, layer.w13_weight, layer.w2_weight, shares, ids.int()),
        activation=layer.activation,
        global_num_experts=len(places),
        expert_map=places if is_mapped else None,
        apply_router_weight_on_input=False,
    )
    first, second = (torch.stack(each)[places[ids]] for each in exact)
    inner = GATES[gate][1](torch.einsum("tknh,th->tkn", first, x.float()))
    expected = torch.einsum("tkhn,tkn,tk->th", second, inner, shares * (places[ids] >= 0))
    assert error(found, expected) < 0.07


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
    for reason in ("their gate is swigluoai", "is only a prior"):
        assert sum(reason in r.message for r in caplog.records if r.name == "vllm.fp8gemm") == 1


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
    settings = fp8gemm._support.settings
    monkeypatch.setattr(settings, "current", settings.current)
    fp8gemm._integrations.vllm.register.__wrapped__()
    assert caplog.text.count("interfaces are other ones") == 2 and settings.current.batch_invariant
