"""What users stored with a release opens in every later one. Never change these files."""

import ast
import csv
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fp8gemm
from fp8gemm._core.config import Config
from fp8gemm._core.dispatch import choose
from fp8gemm._core.kernels import ARCHITECTURES
from fp8gemm._core.kernels.target import Target
from fp8gemm._core.problem import Problem, Variant
from fp8gemm._tools.tune.journal import Journal

DATA = Path(__file__).with_name("data")
RESULTS = load_file(DATA / "stored_results_1.safetensors")
H100 = Target(ARCHITECTURES["sm90"], "NVIDIA H100 80GB HBM3", 132)
X = torch.linspace(-1, 1, 3 * 144).view(3, 144).bfloat16()


def assert_as_stored(result, name):
    """Another CPU may round a sum the other way, and so move a value by a step of FP8."""
    expected = RESULTS[name].float()
    assert (result.float().cpu() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("name", "recipe", "kind", "sizes"),
    [
        ("dense", "blockwise", "llama", {"intermediate_size": 48}),
        (
            "experts",
            "rowwise",
            "qwen3_moe",
            {"moe_intermediate_size": 16, "num_experts": 3, "num_experts_per_tok": 2},
        ),
    ],
)
def test_the_state_dict_of_a_converted_model(device, name, recipe, kind, sizes):
    transformers = pytest.importorskip("transformers")
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=32, hidden_size=144, num_hidden_layers=1, **heads, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    fp8gemm.nn.convert(model, recipe)
    model.load_state_dict(load_file(DATA / f"converted_{name}_1.safetensors"))
    with torch.no_grad():
        assert_as_stored(model.to(device)(torch.arange(8, device=device)[None]).logits, name)


def test_a_pickled_model(device):
    model = torch.load(DATA / "pickled_model_1.pt", weights_only=False).to(device)
    ids = torch.tensor([[0, 1], [2, 0], [1, 2]], device=device)
    shares = torch.full((3, 2), 0.5, device=device)
    with torch.no_grad():
        assert_as_stored(model["layers"](X.to(device)), "pickled_layers")
        assert_as_stored(model["experts"](X.to(device), ids, shares), "pickled_experts")


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="torch 2.13 wrote the file")
def test_an_exported_program():
    assert_as_stored(torch.export.load(DATA / "exported_program_1.pt2").module()(X), "exported")


def test_a_table_with_inline_weights_keeps_its_choices():
    fp8gemm.load_table(DATA / "sm90_format_1.toml")
    with (DATA / "sm90_format_1_choices.csv").open() as file:
        for row in csv.DictReader(file):
            m, n, k, groups = (int(row.pop(name)) for name in ("m", "n", "k", "groups"))
            expected = Config.parse(ast.literal_eval(row.pop("config")))
            choice = choose(Problem(m, n, k, Variant.of(**row), groups), H100)
            assert (Path(choice.file).name, choice.config) == ("sm90_format_1.toml", expected)


def test_the_tuners_measurements():
    first, second = Journal(DATA / "tuner_1.measurements", H100, "pruned").trials.values()
    assert first.screened == {
        Config((64, 32, 128), transposed=True, split_k=2): 3.5,
        Config((128, 128, 128), "collective"): 5.25,
    }
    assert (first.torch_time, first.wrong) == (4.0, (Config((64, 64, 128)),))
    assert [(config.tile, time) for config, time in second.finalists.items()] == [
        ((64, 16, 256), 3.4),
        ((16, 8, 128), 2.3),
    ]
