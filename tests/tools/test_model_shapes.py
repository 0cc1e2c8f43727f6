"""A model's shapes, from its config.json."""

import json
import sys

import pytest
import torch

import fp8gemm
from fp8gemm._core.kernels.target import named_target
from fp8gemm._core.problem import Variant
from fp8gemm._tools.model_shapes import model_shapes

LLAMA = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
DEEPSEEK = {
    **{"hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128},
    **{"q_lora_rank": 1536, "kv_lora_rank": 512, "v_head_dim": 128, "num_hidden_layers": 4},
    **{"qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "num_experts_per_tok": 8},
    **{"n_shared_experts": 1, "moe_intermediate_size": 2048, "n_routed_experts": 256},
}
LLAMA_ON_TWO = {(3072, 4096), (2048, 4096), (512, 4096), (4096, 2048)}
LLAMA_ON_TWO |= {(14336, 4096), (7168, 4096), (4096, 7168)}
OF_DEEPSEEK = {(2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (7168, 2048)}
OF_DEEPSEEK |= {(256, 2, 4096, 7168), (256, 2, 7168, 2048)}


@pytest.fixture
def weights(tmp_path):
    """(N, K), or for 64 tokens' experts (count, mean rows, N, K)."""

    def read(config, ranks=1):
        (tmp_path / "config.json").write_text(json.dumps(config))
        shapes = model_shapes(tmp_path, ranks, [64], [Variant()], named_target("sm90"))
        return {(s.groups, s.m, s.n, s.k)[0 if s.groups > 1 else 2 :] for s in shapes}

    return read


@pytest.mark.parametrize(
    ("config", "expected", "invented"),
    [
        (  # Gemma 3 12B leaves head_dim, 256, to its default.
            {
                "model_type": "gemma3",
                "text_config": {
                    **{"model_type": "gemma3_text", "hidden_size": 3840, "num_hidden_layers": 2},
                    **{"intermediate_size": 15360, "num_attention_heads": 16},
                    "num_key_value_heads": 8,
                },
            },
            {(4096, 3840), (2048, 3840), (8192, 3840), (3840, 4096), (30720, 3840)},
            {(3840, 3840), (1920, 3840)},
        ),
        (
            {"model_type": "qwen2_moe", "num_hidden_layers": 2, "intermediate_size": 1000},
            {(11264, 2048), (2048, 5632), (60, 5, 2816, 2048), (60, 5, 2048, 1408)},
            {(1000, 2048)},
        ),
        (
            {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32},
            {(32, 8, 5760, 2880), (32, 8, 2880, 2880), (5120, 2880)},
            {(5760, 2880), (32, 8, 2880, 5760)},
        ),
        ({"model_type": "gpt2"}, {(2304, 768), (3072, 768), (768, 3072)}, {(6144, 768)}),
        ({"model_type": "deepseek_v3", **DEEPSEEK}, OF_DEEPSEEK, set()),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else "",
)
def test_the_shapes_are_those_of_the_models_own_layers(weights, config, expected, invented):
    pytest.importorskip("transformers")
    found = weights(config)
    assert expected <= found and not invented & found


def test_ranks_share_a_model_as_servers_divide_it(weights):
    pytest.importorskip("transformers")
    config = {"model_type": "llama", "num_hidden_layers": 1, "vocab_size": 1001, **LLAMA}
    assert weights(config, 2) == LLAMA_ON_TWO | {(501, 4096)}
    assert (128, 4096) in weights(config, 16)  # Each keeps a whole key-value head.
    with pytest.raises(ValueError, match="q_proj has 4096 channels, which 3 ranks cannot share"):
        weights(config, 3)
    with pytest.raises(ValueError, match="num_hidden_layers is 1000000; the limit"):
        weights(config | {"num_hidden_layers": 10**6})


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp4"])
@pytest.mark.parametrize("tokens", [16, 600])
def test_experts_get_the_kernels_that_moe_launches(tmp_path, request, recipe, tokens):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_local_experts": 4}
    config = {"model_type": "mixtral", "num_hidden_layers": 1, "num_attention_heads": 2, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))
    variant = Variant.of(recipe=recipe)
    shapes = model_shapes(tmp_path, 1, [tokens], [variant], named_target("sm90"))
    listed = {p.variant for shape in shapes if shape.groups > 1 for p in shape.problems([variant])}

    layer = fp8gemm.nn.Experts.quantized(torch.randn(4, 512, 256), torch.randn(4, 256, 256), recipe)
    emulator, (shares, ids) = request.getfixturevalue("emulator"), torch.rand(tokens, 4).topk(2)
    layer(torch.randn(tokens, 256).bfloat16(), ids, shares)
    assert listed == {unit.variant for unit in emulator.kernels if hasattr(unit, "variant")}


def test_shapes_are_never_guessed(weights, monkeypatch):
    with pytest.raises(ValueError, match="does not know the model_type None"):
        weights(LLAMA)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ValueError, match="needs transformers"):
        weights({"model_type": "llama"})


def test_a_pipeline_stands_for_its_denoiser(tmp_path):
    pytest.importorskip("diffusers")
    (tmp_path / "model_index.json").write_text("{}")
    (tmp_path / "transformer").mkdir()
    config = {"_class_name": "FluxTransformer2DModel", "num_layers": 1, "num_single_layers": 1}
    (tmp_path / "transformer" / "config.json").write_text(json.dumps(config))
    shapes = model_shapes(tmp_path, 1, None, [Variant()], named_target("sm90"))
    problems = (p for shape in shapes for p in shape.problems([Variant()]) if p.m == 4608)
    assert {(p.n, p.k, p.variant.recipe, p.variant.epilogue) for p in problems} >= {
        *((9216, 3072, "rowwise", "plain"), (12288, 3072, "rowwise", "activated")),
        *((3072, 12288, "blockwise", "plain"), (3072, 15360, "blockwise", "plain")),
    }


def test_only_diffusers_models_are_built(weights):
    pytest.importorskip("diffusers")
    with pytest.raises(ValueError, match="diffusers has no model of the class 'FluxPipeline'"):
        weights({"_class_name": "FluxPipeline"})
