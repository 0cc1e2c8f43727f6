"""vLLM's own models and loader run saved folders on the plugin, on one rank and on two.

Their feed-forward blocks are held against transformers' in FP32. PyTorch stands in for vLLM's CUDA
kernels, and gloo for NCCL.
"""

import cpu_vllm

cpu_vllm.load_plugin()

import pytest
import torch
import vllm
from cases import bits
from checkpoints.test_checkpoints import write_gpt_oss
from engine_support import error, pretend_hopper, requantize
from model_cases import dequantised, edit, tiny
from vllm import distributed
from vllm.config import LoadConfig, ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe.prepare_finalize import naive_dp_ep
from vllm.model_executor.layers.fused_moe.router import fused_topk_router
from vllm.model_executor.model_loader import get_model_loader
from vllm.v1.worker.workspace import init_workspace_manager

import fp8gemm
from fp8gemm._checkpoints.formats.compressed_tensors import scheme_of
from fp8gemm._formats.granularities import Format
from fp8gemm._integrations.vllm.common import admission

# 0.26 gives llm-compressor's MXFP4 experts to Marlin without asking anyone.
RECIPES = ("rowwise", "blockwise", "mxfp8", "nvfp4", *["mxfp4"] * (vllm.__version__ != "0.26.0"))
# A dense layer and one of experts, of which each token takes half.
QWEN = {"num_hidden_layers": 2, "mlp_only_layers": [0], "num_experts": 4}
QWEN |= {"intermediate_size": 512, "head_dim": 128}  # Two ranks get whole blocks.
LAYOUTS = {
    "alone": {},
    "tensor": {"tensor_parallel_size": 2},
    "expert": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "data": {"data_parallel_size": 2, "enable_expert_parallel": True},
}
TOKENS = (5, 12)  # Of each data-parallel rank.


def write_microscaled(folder, recipe):
    """As llm-compressor does. Plain transformers reads no such experts, so we never save them."""
    form = Format.named(recipe)

    def quantize(tensors):
        for key in [key for key in tensors if key.endswith("proj.weight")]:
            # vLLM needs one for all the layers that it joins.
            overall = {"global_scale": torch.tensor(2e-4 if "down" in key else 3e-4)}
            wide = tensors.pop(key)
            codes, scale = fp8gemm.quantize(wide, recipe, **overall if recipe == "nvfp4" else {})
            scale = fp8gemm.unswizzle_scales(scale, len(wide), wide.shape[1] // form.block_depth)
            if recipe == "nvfp4":
                tensors[f"{key}_global_scale"] = 1 / overall["global_scale"].view(1)
            tensors[f"{key}_scale"] = scale if recipe == "nvfp4" else scale.view(torch.uint8)
            is_fp4 = "fp4" in recipe
            tensors[key + "_packed" * is_fp4] = codes.view(torch.uint8) if is_fp4 else codes

    tiny("qwen3_moe", **QWEN).save_pretrained(folder)
    group = scheme_of(form, False)
    settings = {"quant_method": "compressed-tensors", "ignore": ["lm_head", "re:.*mlp.gate$"]}
    edit(folder, quantize, format=group["format"], config_groups={"all": group}, **settings)


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """By name: a folder, tokens, and what each layer's block makes of them."""
    torch.manual_seed(0)
    found, x = {}, torch.randn(sum(TOKENS), 256).bfloat16()
    for name in (*RECIPES, "gpt-oss"):
        folder = tmp_path_factory.mktemp(name)
        if name == "gpt-oss":
            write_gpt_oss(folder)
        elif name.endswith("wise"):
            fp8gemm.nn.convert(tiny("qwen3_moe", **QWEN), name).save_pretrained(folder)
        else:
            write_microscaled(folder, name)
        with torch.no_grad():
            results = [layer.mlp(x[None].float()) for layer in dequantised(folder).model.layers]
        found[name] = folder, x, [(r[0] if isinstance(r, tuple) else r)[0] for r in results]
    return found


def top_k(weights, ids, _, logits, renormalize=False, **__):
    shares, chosen = logits.float().softmax(1).topk(ids.shape[1])
    return weights.copy_(shares / shares.sum(1, True) if renormalize else shares), ids.copy_(chosen)


def gathered(communicator, tensors, dim, sizes):
    parts = [None] * communicator.world_size
    torch.distributed.all_gather_object(parts, [bits(t) for t in tensors])
    return [torch.cat(own).view(t.dtype) for t, *own in zip(tensors, *parts, strict=True)]


def scattered(communicator, tensor, dim, sizes):
    return communicator.all_reduce(tensor.clone()).split(sizes)[communicator.rank_in_group]


def quantized(x, *_, quant_dtype, block_shape, **__):
    return fp8gemm.quantize(x, "1x128" if block_shape else "rowwise") if quant_dtype else (x, None)


def stand_in_for_cuda(patch):
    pretend_hopper(patch, admission)
    patch.setattr("vllm._custom_ops.scaled_fp8_quant", requantize)
    patch.setattr(torch.ops._C, "silu_and_mul", None, raising=False)
    patch.setattr(fused_topk_router, "vllm_topk_softmax", top_k)
    patch.setattr(naive_dp_ep, "moe_kernel_quantize_input", quantized)
    patch.setattr(CpuCommunicator, "all_gatherv", gathered, raising=False)
    patch.setattr(CpuCommunicator, "reduce_scatterv", scattered, raising=False)
    cpu_vllm.choose_marlin(patch)


def run_rank(rank, layout, cases, meeting):
    stand_in_for_cuda(pytest.MonkeyPatch())
    is_own = "data_parallel_size" in layout
    rows = slice(sum(TOKENS[:rank]), sum(TOKENS[: rank + 1])) if is_own else slice(None)
    for name, (folder, x, expected) in cases.items():
        admission._reported.clear(), admission._admitted.clear()
        settings = ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True)
        parallel = ParallelConfig(**layout, data_parallel_rank=rank * is_own)
        config = VllmConfig(settings, parallel_config=parallel)
        config.compilation_config.custom_ops = ["none"]
        with set_current_vllm_config(config), torch.no_grad():
            if not torch.distributed.is_initialized():
                count = parallel.world_size_across_dp
                torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=count)
                distributed.init_distributed_environment(
                    parallel.world_size, rank * (not is_own), meeting, 0, "gloo"
                )
                distributed.initialize_model_parallel(parallel.tensor_parallel_size)
                init_workspace_manager(torch.device("cpu"))
            model = get_model_loader(LoadConfig()).load_model(config, settings)
            counts = {"num_tokens_across_dp": torch.tensor(TOKENS)} if is_own else {}
            with set_forward_context(None, config, num_tokens=len(x[rows]), **counts):
                found = [layer.mlp(x[rows].clone()) for layer in model.model.layers]
        errors = [float(error(f, e[rows])) for f, e in zip(found, expected, strict=True)]
        assert max(errors) < (0.06 if name.endswith("wise") else 0.01), (name, errors)
        served = [kind for kind, reason in admission._reported if reason is None]
        assert len(served) == len(admission._reported) == len(found), admission._reported


@pytest.mark.parametrize("layout", LAYOUTS)
def test_feed_forward_blocks(cases, layout, tmp_path):
    arguments = LAYOUTS[layout], cases, (tmp_path / "meeting").as_uri()
    torch.multiprocessing.spawn(run_rank, arguments, 1 if layout == "alone" else 2)
