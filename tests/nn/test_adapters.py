"""peft's adapters on frozen layers."""

import copy

import pytest
import torch
from cases import relative_error
from model_cases import ACTIVATION_ERROR, logits, pretrained, tiny
from nn.test_convert import FP8_ERROR

from fp8gemm.nn import convert, restore

peft = pytest.importorskip("peft")


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt2"])
@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize("dora", [False, True])
def test_lora_trains_saves_and_merges(tmp_path, kind, convert_first, dora):
    wide, ids = tiny(kind, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0), torch.arange(24)[None]
    targets = ["c_attn"] if kind == "gpt2" else ["q_proj", "o_proj"]

    def prepared(add):
        model = copy.deepcopy(wide)
        return add(convert(model, "rowwise")) if convert_first else convert(add(model), "rowwise")

    model = prepared(
        lambda m: peft.get_peft_model(m, peft.LoraConfig(target_modules=targets, use_dora=dora))
    )
    adapters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    first = next(p for name, p in adapters.items() if "lora_A" in name)
    assert all("lora" in name for name in adapters)
    assert not torch.equal(first, first.to(torch.float8_e4m3fn).to(first.dtype))
    before, optimiser = logits(model), torch.optim.Adam(adapters.values(), lr=1e-2)
    assert relative_error(before, logits(wide)) < FP8_ERROR
    for _ in range(4):
        model(ids, labels=ids).loss.backward()
        optimiser.step()
    after = logits(model)
    assert relative_error(after, before) > 0.3

    model.save_pretrained(tmp_path)
    assert torch.equal(
        logits(prepared(lambda m: peft.PeftModel.from_pretrained(m, tmp_path))), after
    )
    assert relative_error(logits(model.merge_and_unload()), after) < ACTIVATION_ERROR


def train(model, steps=4, rate=1e-2):
    ids = torch.arange(24, device=model.device)[None]
    optimiser = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=rate)
    for _ in range(steps):
        optimiser.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimiser.step()


ON_EXPERTS = {
    "target_modules": [],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}


@pytest.mark.microscaled
@pytest.mark.parametrize(
    ("kind", "recipe", "targets", "convert_first"),
    [
        ("qwen3_moe", "blockwise", ON_EXPERTS, True),
        ("qwen3_moe", "rowwise", ON_EXPERTS, False),
        ("mixtral", "nvfp4", {"target_modules": "all-linear"}, True),
        ("gpt_oss", "mxfp4", ON_EXPERTS, True),
        ("gpt_oss", "rowwise", {**ON_EXPERTS, "target_parameters": ["experts.down_proj"]}, True),
    ],
)
def test_lora_on_frozen_experts_applies_learns_saves_and_merges(
    device, tmp_path, kind, recipe, targets, convert_first
):
    wide, config = tiny(kind).to(device), peft.LoraConfig(**copy.deepcopy(targets))
    rounded = restore(convert(copy.deepcopy(wide), recipe))
    if convert_first:
        model = peft.get_peft_model(convert(wide, recipe), config)
    else:
        model = convert(peft.get_peft_model(wide, config), recipe)
    before = logits(model)
    train(model)
    after, adapters = (
        logits(model),
        [p for n, p in model.named_parameters() if "experts" in n and "lora_B" in n],
    )
    assert adapters and all(p.grad.any() for p in adapters) and relative_error(after, before) > 0.3
    assert model.get_base_model().model.layers[0].mlp.experts.get_base_layer().is_frozen
    with model.disable_adapter():
        assert relative_error(logits(model), before) < ACTIVATION_ERROR

    model.save_pretrained(tmp_path / "adapter")  # It has to mean the same to a wide model.
    assert (
        relative_error(logits(peft.PeftModel.from_pretrained(rounded, tmp_path / "adapter")), after)
        < 0.05
    )
    merged = model.merge_and_unload()
    assert relative_error(logits(merged), after) < 0.05
    merged.save_pretrained(tmp_path / "merged")
    if device == "cpu":
        assert relative_error(logits(pretrained(tmp_path / "merged")), after) < ACTIVATION_ERROR


@pytest.mark.parametrize("safely", [False, True])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("HRA", {}),
        ("IA3", {"feedforward_modules": ["down_proj"]}),
        ("LoKr", {}),
        ("LoHa", {}),
        ("OFT", {}),
    ],
)
def test_other_adapters_train_and_merge(name, options, safely):
    model = convert(tiny(), "rowwise")
    before = logits(model)
    model = peft.get_peft_model(
        model, getattr(peft, f"{name}Config")(target_modules=["v_proj", "down_proj"], **options)
    )
    assert relative_error(logits(model), before) < ACTIVATION_ERROR
    train(model, rate=5e-2)
    after = logits(model)
    assert relative_error(after, before) > 0.15
    assert (
        relative_error(logits(model.merge_and_unload(safe_merge=safely)), after) < ACTIVATION_ERROR
    )


def test_a_frozen_layer_to_train_whole_names_the_way():
    config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["o_proj"])
    model = convert(tiny(), "rowwise")
    with pytest.raises(RuntimeError, match=r"fp8gemm\.nn\.restore\(layer\)"):
        train(peft.get_peft_model(copy.deepcopy(model), config))
    restore(model.model.layers[0].self_attn.o_proj)
    train(model := peft.get_peft_model(model, config))
    assert any(p.grad.any() for name, p in model.named_parameters() if "modules_to_save" in name)
