"""vLLM's own layer classes choose the plugin, and give right results. `run` installs each vLLM.

There is no GPU, so its platform is the CPU, its quantisers are its PyTorch ones, and fp8gemm takes
its reference path.
"""

import logging
import os
import types

import pytest
import torch
from torch._inductor.utils import run_and_get_code

os.environ |= {"FP8GEMM_VLLM": "1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}

import vllm.platforms
from vllm.platforms.cpu import CpuPlatform

CpuPlatform.check_and_update_config = lambda *_: None  # No engine is started.
vllm.platforms._current_platform = CpuPlatform()

from vllm import distributed, envs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.plugins import load_general_plugins

load_general_plugins()

from vllm.model_executor.layers import linear
from vllm.model_executor.layers.fused_moe import layer as moe_layer
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8
from vllm.v1.worker.workspace import init_workspace_manager

import fp8gemm
from fp8gemm._checkpoints.formats.compressed_tensors import scheme_of
from fp8gemm._core.kernels.target import named_target
from fp8gemm._formats.granularities import Format
from fp8gemm._integrations.vllm import admission
from fp8gemm._integrations.vllm.experts import Fp8GemmExperts
from fp8gemm._integrations.vllm.linear import Fp8GemmBlockLinear, Fp8GemmLinear

GRANULARITIES = {"tensorwise": "tensorwise", "rowwise": "rowwise", "blockwise": "128x128"}
each_recipe = pytest.mark.parametrize("recipe", GRANULARITIES)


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
    """The variants whose kernels would have been built."""
    variants = set()
    torch.manual_seed(0)
    monkeypatch.setattr(admission, "current_target", lambda purpose: named_target("sm90"))
    monkeypatch.setattr(admission, "_make_ready", lambda _, own, *__: variants.update(own))
    monkeypatch.setattr(admission, "_reported", {})
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr("vllm._custom_ops.scaled_fp8_quant", requantize)
    monkeypatch.setattr(QuantFP8, "forward", QuantFP8.forward_native)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    caplog.set_level(logging.INFO, "vllm.fp8gemm")
    return variants


def settings_for(recipe):
    if recipe == "rowwise":  # As fp8gemm saves it.
        groups = {"group_0": scheme_of(Format("e4m3", 1), False)}
        return CompressedTensorsConfig.from_config(
            {"format": "float-quantized", "config_groups": groups}
        )
    blocks = [128, 128] if recipe == "blockwise" else None
    return Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=blocks)


def weights(n, k, recipe):
    data, scale = fp8gemm.quantize(
        torch.randn(n, k) * (1 + torch.rand(n, 1)) / k**0.5, GRANULARITIES[recipe]
    )
    return (
        data,
        scale.squeeze() if recipe == "tensorwise" else scale,
        fp8gemm.dequantize(data, scale),
    )


def scale_name(recipe):
    return "weight_scale_inv" if recipe == "blockwise" else "weight_scale"


def error(found, expected):
    return (found.float() - expected).norm() / expected.norm()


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


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_vllms_quantiser_stays_after_a_norm_and_ours_is_fused_with_a_gate(recipe):
    torch._dynamo.reset()
    first, _ = loaded_linear(recipe, 512, 256, linear.ColumnParallelLinear)
    second, exact = loaded_linear(recipe, 384, 256, linear.RowParallelLinear)
    assert isinstance(kernel_of(first).quant_fp8, QuantFP8)

    def gated(x):
        return second(torch.nn.functional.silu(x[:, :256]) * x[:, 256:])

    x = torch.randn(7, 512)
    inner = torch.nn.functional.silu(x[:, :256]) * x[:, 256:]
    torch._dynamo.mark_dynamic(x, 0)
    with torch.no_grad():
        for call, apart in ((gated, False), (lambda x: second(inner), True)):
            found, (code,) = run_and_get_code(torch.compile(call, fullgraph=True), x)
            assert error(found, inner.float() @ exact.T + second.bias) < 0.04
            assert ("torch.ops.fp8gemm.quantize.default(" in code) == apart


def experts_layer(recipe, name, **options):
    factory = getattr(moe_layer, "FusedMoEFactory", None) or moe_layer.FusedMoE
    runner = factory(4, 2, 256, 128, quant_config=settings_for(recipe), prefix=name, **options)
    return runner.routed_experts


@each_recipe
@pytest.mark.parametrize("is_mapped", [False, True])
def test_experts(recipe, is_mapped, prepared, request):
    layer = experts_layer(recipe, request.node.name.replace(".", ""))
    exact = [[], []]
    for expert in range(4):
        parts = weights(256, 256, recipe), weights(256, 128, recipe)
        for name, (data, scale, wide), found in zip(("w13", "w2"), parts, exact, strict=True):
            getattr(layer, f"{name}_weight").data[expert] = data
            getattr(layer, f"{name}_{scale_name(recipe)}").data[expert] = scale
            found.append(wide)
    layer.quant_method.process_weights_after_loading(layer)
    kernel = layer.quant_method.moe_kernel
    assert type(kernel.fused_experts) is Fp8GemmExperts and any(v.chain.quantizes for v in prepared)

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
    gate, up = torch.einsum("tknh,th->tkn", first, x.float()).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up
    expected = torch.einsum("tkhn,tkn,tk->th", second, inner, shares * (places[ids] >= 0))
    assert error(found, expected) < 0.07


def requantize(x, scale, **_):
    return (x.float() / scale).to(torch.float8_e4m3fn), scale


def test_what_is_not_served_goes_to_vllm_with_one_line(monkeypatch, caplog):
    def chosen(name, **options):
        try:
            return experts_layer("blockwise", name, **options).quant_method.experts_cls
        except NotImplementedError:  # vLLM has been asked, and has nothing for a CPU.
            return None

    served = envs.compile_factors()["FP8GEMM_VLLM"]
    assert chosen("served") is Fp8GemmExperts
    assert envs.compile_factors()["FP8GEMM_VLLM"] != served
    assert chosen("clamped", swiglu_limit=10.0) is not Fp8GemmExperts
    monkeypatch.setattr(admission, "current_target", lambda purpose: named_target("sm89"))
    assert Fp8GemmExperts not in (chosen("first"), chosen("second"))
    for reason in ("their gate is clamped", "is only a prior"):
        assert sum(reason in r.message for r in caplog.records if r.name == "vllm.fp8gemm") == 1


def test_a_kernel_that_cannot_be_built_is_left_to_vllm(monkeypatch):
    config = kernel_of(loaded_linear("tensorwise")[0]).config
    monkeypatch.setattr(admission, "_make_ready", lambda *_: 1 / 0)
    assert Fp8GemmLinear.can_implement(config) == (False, "division by zero")


def test_an_interface_that_has_moved_and_batch_invariance(monkeypatch, caplog):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setattr(Fp8GemmLinear.__base__, "apply_scaled_mm", lambda self, A, B, novelty: None)
    monkeypatch.delattr("vllm.model_executor.layers.fused_moe.oracle.fp8.select_fp8_moe_backend")
    settings = fp8gemm._support.settings
    monkeypatch.setattr(settings, "current", settings.current)
    fp8gemm._integrations.vllm.register.__wrapped__()
    assert caplog.text.count("interfaces are other ones") == 2 and settings.current.batch_invariant
