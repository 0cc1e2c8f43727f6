"""vLLM's own loader reads what `save_pretrained` writes, and then holds the saved weights.

There is no GPU, so it gets no kernels, and the test stops before weights are repacked for them.
"""

import re
import sys
from unittest.mock import MagicMock

import cpu_vllm  # noqa: F401
import pytest
import torch

# isort: split
from model_cases import FILTERS, FP4_VALUES, RECIPES, tiny
from vllm import distributed
from vllm.config import LoadConfig, ModelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.model_loader.utils import initialize_model
from vllm.utils.torch_utils import set_default_torch_dtype

import fp8gemm

JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    with set_current_vllm_config(VllmConfig()):
        place = (tmp_path_factory.mktemp("ranks") / "meeting").as_uri()
        distributed.init_distributed_environment(1, 0, place, 0, "gloo")
        distributed.initialize_model_parallel()


@pytest.fixture(autouse=True)
def no_kernels(monkeypatch):
    monkeypatch.setattr(torch.ops._C, "silu_and_mul", None, raising=False)
    get_quantization_config("fp8")  # This imports them all.
    for module in [m for name, m in sys.modules.items() if name.startswith("vllm.model_executor")]:
        for name in list(vars(module)):
            if re.fullmatch(r"init_\w+_linear_kernel|MarlinNvFp4LinearKernel", name):
                monkeypatch.setattr(module, name, MagicMock())
            elif re.fullmatch(r"select_\w*(fp8|fp4)_moe_backend", name):
                monkeypatch.setattr(module, name, MagicMock(return_value=(MagicMock(), None)))


def loaded(folder):
    settings = ModelConfig(str(folder), skip_tokenizer_init=True, enforce_eager=True)
    config = VllmConfig(model_config=settings)
    with set_current_vllm_config(config), set_default_torch_dtype(settings.dtype):
        model = initialize_model(config)
        for parameter in model.parameters():
            parameter.data.view(-1).view(torch.uint8).fill_(255)  # NaN in every format.
        get_model_loader(LoadConfig()).load_weights(model, settings)
    return model


def values(layer, prefix, parts, expert=...):
    """Of a matrix as its kernels would read it. `parts` are the rows of those joined in it."""

    def first(*suffixes):
        found = (getattr(layer, f"{prefix}weight{suffix}", None) for suffix in suffixes)
        return next((tensor.data[expert] for tensor in found if tensor is not None), None)

    codes, scale = first("_packed", ""), first("_scale_inv", "_scale")
    if scale is None:
        return codes.float()
    if codes.dtype == torch.uint8:
        codes = FP4_VALUES[torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()]
    scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
    if scale.dim() < 2:
        scale = scale.repeat_interleave(torch.tensor(parts))[:, None]
    for axis in (0, 1):
        scale = scale.repeat_interleave(codes.shape[axis] // scale.shape[axis], axis)
    # It keeps one global scale for all parts.
    if (divisor := first("_global_scale")) is not None:
        scale = scale / divisor.max()
    if (factor := first("_scale_2")) is not None:
        scale = scale * factor.max()
    return codes.float() * scale


@pytest.mark.filterwarnings("ignore:.*saved wide")
@pytest.mark.parametrize("choice", FILTERS)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", ["llama", "qwen2_moe"])
def test_vllm_holds_the_saved_weights(tmp_path, kind, recipe, choice):
    model = fp8gemm.nn.convert(tiny(kind, num_hidden_layers=2), recipe, filter=FILTERS[choice])
    model.save_pretrained(tmp_path)
    ours, theirs = fp8gemm.nn.restore(model.float()), loaded(tmp_path)
    pairs = []
    for name, layer in theirs.named_modules(remove_duplicate=False):
        owner, _, last = name.rpartition(".")
        if hasattr(layer, "w2_weight") or hasattr(layer, "w2_weight_packed"):
            experts = ours.get_submodule(name.partition(".experts")[0]).experts
            for prefix, stack in (("w13_", experts.gate_up_proj), ("w2_", experts.down_proj)):
                count = 2 if prefix == "w13_" else 1
                for expert, matrix in enumerate(stack):
                    parts = [len(matrix) // count] * count
                    pairs.append((name, values(layer, prefix, parts, expert), matrix))
        elif last == "embed_tokens" or ".experts." in name or last == "expert_gate":
            continue  # The last two are second names of other layers.
        elif hasattr(layer, "output_partition_sizes") or last == "lm_head":
            names = [f"{owner}.{part}".lstrip(".") for part in JOINED.get(last, [last])]
            matrices = [ours.get_submodule(each).weight for each in names]
            expected = torch.cat(matrices)
            found = values(layer, "", [len(matrix) for matrix in matrices])
            pairs.append((name, found[: len(expected)], expected))
    assert len(pairs) == {"llama": 9, "qwen2_moe": 21}[kind]
    assert any(parameter.itemsize == 1 for parameter in theirs.parameters())
    for name, found, expected in pairs:
        torch.testing.assert_close(found, expected, rtol=2**-8, atol=0, msg=lambda m: name + m)  # noqa: B023
