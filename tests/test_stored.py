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
from fp8gemm._migrations import stored_config
from fp8gemm._tools.tune.journal import Journal
from fp8gemm.nn._fusion import Mlp

DATA = Path(__file__).with_name("data")
RESULTS = load_file(DATA / "stored_results_1.safetensors")
H100 = Target(ARCHITECTURES["sm90"], "NVIDIA H100 80GB HBM3", 132)
X = torch.linspace(-1, 1, 3 * 144).view(3, 144).bfloat16()


def assert_as_stored(result, name, tolerance=0.02):
    """Another CPU may round a sum the other way, and so move a value by a step of FP8."""
    expected = RESULTS[name].float()
    assert (result.float().cpu() - expected).norm() < tolerance * expected.norm()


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
    # With gradients, norms and residuals are rounded on their own, as in the stored results.
    assert_as_stored(model.to(device)(torch.arange(8, device=device)[None]).logits.detach(), name)


def test_a_pickled_model(device):
    model = torch.load(DATA / "pickled_model_1.pt", weights_only=False).to(device)
    ids = torch.tensor([[0, 1], [2, 0], [1, 2]], device=device)
    shares = torch.full((3, 2), 0.5, device=device)
    with torch.no_grad():
        assert_as_stored(model["layers"](X.to(device)), "pickled_layers")
        # That result is of tokens rounded row by row, where experts round them in segments.
        assert_as_stored(model["experts"](X.to(device), ids, shares), "pickled_experts", 0.06)


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="torch 2.13 wrote the file")
def test_an_exported_program():
    assert_as_stored(torch.export.load(DATA / "exported_program_1.pt2").module()(X), "exported")


@pytest.mark.parametrize("name", ["sm90_format_1", "sm90_format_2"])
def test_a_table_keeps_its_choices(name):
    fp8gemm.load_table(DATA / f"{name}.toml")
    with (DATA / f"{name}_choices.csv").open() as file:
        for row in csv.DictReader(file):
            m, n, k, groups = (int(row.pop(name)) for name in ("m", "n", "k", "groups"))
            expected = Config.parse(stored_config(ast.literal_eval(row.pop("config")), "sm90"))
            choice = choose(Problem(m, n, k, Variant.of(**row), groups), H100)
            assert (Path(choice.file).name, choice.config) == (f"{name}.toml", expected)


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


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("tensorwise", [-0.3105, 0.5664, 0.1797]),  # With an input_scale.
        ("rowwise", [-0.0669, 0.0981, 0.3594]),  # With an amax_cap.
        ("blockwise", [0.3789, 0.7188, 0.3633]),
    ],
)
def test_a_layers_state_dict_loads_whole(recipe, expected):
    stored = load_file(DATA / "state_dict_format_1.safetensors")
    own = {key: tensor for key, tensor in stored.items() if key.startswith(recipe)}
    layer = fp8gemm.nn.Linear(144, 8, dtype=torch.bfloat16, recipe=recipe)
    model = torch.nn.ModuleDict({recipe: layer})
    model.load_state_dict(own)
    assert model.state_dict().keys() == own.keys()
    result = layer(torch.linspace(-1, 1, 144).bfloat16())
    assert result[:3].tolist() == pytest.approx(expected, rel=0.01)


class TestModels2:
    """Its state dicts and folders have quantised heads, and separate global scales."""

    FOLDER = DATA / "models_2"
    X = torch.linspace(-1, 1, 3 * 160).view(3, 160).bfloat16()
    ROUTING = torch.tensor([[0, 1], [2, 0], [1, 2]]), torch.full((3, 2), 0.5)
    ROTATION = torch.ones(1, 3, 8).bfloat16(), torch.zeros(1, 3, 8).bfloat16()
    SIZES = (
        {"vocab_size": 32, "hidden_size": 160, "num_hidden_layers": 1, "head_dim": 16}
        | {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 64}
        | {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    )
    QWEN = "qwen3_moe", {"moe_intermediate_size": 32, "num_experts": 3, "num_experts_per_tok": 3}
    GPT_OSS = "gpt_oss", {"intermediate_size": 32, "num_local_experts": 2, "num_experts_per_tok": 2}

    def assert_gives(self, name, result, error=0.02):
        expected = load_file(self.FOLDER / "results.safetensors")[name].float()
        assert (result.float().cpu() - expected).norm() < error * expected.norm()

    def assert_logits(self, name, model, device):
        logits = model.to(device)(torch.arange(8, device=device)[None]).logits
        self.assert_gives(name, logits.detach(), 0.04 if device == "cpu" else 0.07)

    @pytest.mark.microscaled
    @pytest.mark.parametrize(
        ("name", "recipe", "kind", "sizes"),
        [
            ("head", "rowwise", "llama", {}),
            ("mxfp4", "mxfp4", "llama", {}),
            ("nvfp4", "nvfp4", "llama", {}),
            ("experts", "blockwise", *QWEN),
            ("nvfp4_experts", "nvfp4", *QWEN),
            ("interleaved_experts", "mxfp4", *GPT_OSS),
        ],
    )
    def test_a_state_dict(self, device, name, recipe, kind, sizes):
        transformers = pytest.importorskip("transformers")
        config = transformers.AutoConfig.for_model(kind, **self.SIZES | sizes)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        stored = load_file(self.FOLDER / f"{name}.safetensors")
        fp8gemm.nn.convert(model, recipe).load_state_dict(stored)
        own = model.state_dict()
        assert own.keys() == stored.keys() and isinstance(model.lm_head, fp8gemm.nn.Linear)
        assert all(
            torch.equal(own[k].flatten().view(torch.uint8), t.flatten().view(torch.uint8))
            for k, t in stored.items()
        )
        self.assert_logits(name, model, device)

    @pytest.mark.microscaled
    @pytest.mark.parametrize("name", ["nvfp4_folder", "nvfp4_experts_folder"])
    def test_a_folder(self, device, name):
        transformers = pytest.importorskip("transformers")
        fp8gemm.transformers.install()
        try:
            model = transformers.AutoModelForCausalLM.from_pretrained(self.FOLDER / name)
        finally:
            fp8gemm.transformers.uninstall()
        self.assert_logits(name, model, device)

    @torch.no_grad()
    def test_pickled_blocks(self):
        blocks = torch.load(self.FOLDER / "blocks.pt", weights_only=False)
        assert isinstance(blocks["mlp"], Mlp) and blocks["trainable_mlp"].up_proj.is_trainable
        for name, block in blocks.items():
            self.assert_gives(f"pickled_{name}", block(self.X, *self.ROUTING * ("experts" in name)))

    @torch.no_grad()
    def test_pickled_blocks_of_transformers(self):
        pytest.importorskip("transformers", "5.27")  # Its own classes are in the file.
        blocks = torch.load(self.FOLDER / "transformers_blocks.pt", weights_only=False)
        self.assert_gives(
            "pickled_attention", blocks["attention"](self.X[None], self.ROTATION, None)[0]
        )
        ids, shares = self.ROUTING
        self.assert_gives(
            "pickled_interleaved_experts", blocks["experts"](self.X, ids % 2, shares.bfloat16())
        )

    @pytest.mark.skipif(torch.__version__ < (2, 13), reason="torch 2.13 wrote the file")
    def test_exported_blocks(self):
        program = torch.export.load(self.FOLDER / "blocks.pt2").module()
        self.assert_gives("exported", program(self.X, *self.ROUTING, *self.ROTATION))
