"""Whole blocks with gradients: trained, or frozen beside adapters."""

import copy

import pytest
import torch
from cases import relative_error
from model_cases import pretrained, tiny, transformers
from torch.utils.checkpoint import checkpoint

import fp8gemm
from fp8gemm.nn import convert

peft = pytest.importorskip("peft")
PROJECTIONS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


def gradients(model, device="cpu"):
    model.zero_grad()
    ids = torch.arange(136, device=device).view(2, 68) % 90
    model(ids, labels=ids, use_cache=False).loss.backward()
    return {name: p.grad.cpu().double() for name, p in model.named_parameters() if p.requires_grad}


def assert_close(found, expected, tolerance=0.2):
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert relative_error(found[name], gradient) < tolerance, name


def with_lora(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=PROJECTIONS, lora_alpha=24, **options)
    peft.inject_adapter_in_model(config, model)
    for name, weight in model.named_parameters():
        if "lora_" in name and weight.dim() == 2:
            weight.data.copy_(torch.randn(weight.shape) * 0.03)
    return model


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "gpt_neox"])
def test_a_trained_block_has_all_gradients_and_the_same_when_it_is_recomputed(device, kind, recipe):
    wide = tiny(kind, tie_word_embeddings=False).train()
    model = convert(copy.deepcopy(wide).to(device), recipe, training=True)
    found = gradients(model, device)
    assert_close(found, gradients(wide.float()))
    model.gradient_checkpointing_enable()
    assert all(map(torch.equal, found.values(), gradients(model, device).values()))


@pytest.mark.parametrize("activation", ["GELU", "SiLU"])
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_an_mlp_without_a_gate_trains_in_one_step(anywhere, recipe, activation):
    class Own(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.grow, self.shrink = torch.nn.Linear(136, 256), torch.nn.Linear(256, 72)
            self.bend = getattr(torch.nn, activation)()

        def forward(self, x):
            return self.shrink(self.bend(self.grow(x)))

    wide, x, upstream = Own().bfloat16(), torch.randn(200, 136), torch.randn(200, 72)
    model = convert(copy.deepcopy(wide).to(anywhere), recipe, training=True)
    results = []
    for each, dtype, place in ((model, torch.bfloat16, anywhere), (wide, torch.float64, "cpu")):
        inputs = [x.to(place, dtype).requires_grad_(), *each.to(dtype).parameters()]
        result = each(inputs[0])
        assert ("TrainableMlp" in result.grad_fn.name()) == (each is model)
        results.append([result, *torch.autograd.grad(result, inputs, upstream.to(place, dtype))])
    for found, expected in zip(*results, strict=True):
        assert relative_error(found.cpu(), expected) < 0.08


@pytest.mark.parametrize("training", [False, True])
def test_layers_that_read_the_same_tokens_quantise_them_once(emulator, training):
    model = convert(tiny(), "blockwise", training=training)
    model = model if training else with_lora(model)
    emulator.launched.clear()
    with torch.profiler.profile() as profile:
        model(torch.arange(24)[None], use_cache=False)
    passes = emulator.launched.count("both_ways" if training else "quantize")
    assert passes == (3 if training else 4) and emulator.launched.count("gemm") == 7
    names = [event.name for event in profile.events() if event.cpu_parent is None]
    assert names.count("aten::rms_norm") == 2


@pytest.mark.microscaled
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "nvfp4"])
@pytest.mark.parametrize("way", ["eager", "compiled", "autocast", "dora", "disabled"])
def test_lora_has_the_gradients_of_the_wide_model(device, recipe, way):
    torch._dynamo.reset()
    model = convert(tiny().to(device), recipe)
    wide = fp8gemm.nn.restore(copy.deepcopy(model)).cpu().float()
    for each in (model, wide):
        with_lora(each, use_dora=way == "dora")
        if way == "disabled":
            each.model.layers[0].mlp.up_proj.enable_adapters(False)
    if way == "compiled":
        model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    if way == "autocast":
        peft.tuners.tuners_utils.cast_adapter_dtype(model, "default")
    with torch.autocast(device, torch.bfloat16, enabled=way == "autocast"):
        found, again = gradients(model, device), gradients(model, device)
    assert_close(found, gradients(wide))
    assert all(map(torch.equal, found.values(), again.values()))


def test_the_product_adds_the_adapters_result_unless_a_hook_has_to_see_it():
    model = with_lora(convert(tiny(), "rowwise"))
    gradients(model)
    layer, x = model.model.layers[0].mlp.up_proj, torch.randn(5, 256).bfloat16()
    fused = layer(x)
    layer.base_layer.register_forward_hook(lambda *call: call[-1] * 0)
    assert fused.grad_fn.name() == "_FrozenBackward"
    with torch.no_grad():
        assert relative_error(fused - layer(x), (x @ layer.base_layer.weight.T).double()) < 0.05


def test_a_checkpoint_may_hold_a_part_of_a_block():
    model = convert(tiny(), "blockwise", training=True)
    expected, layer = gradients(model), model.model.layers[0].self_attn.k_proj
    plain = type(layer).forward
    layer.__class__ = type(
        "Recomputed",
        (type(layer),),
        {"forward": lambda *a: checkpoint(plain, *a, use_reentrant=False)},
    )
    assert all(map(torch.equal, expected.values(), gradients(model).values()))


@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_the_trainer_resumes_and_saves_a_wide_model(tmp_path, kind):
    def train(resume=None):
        config = fp8gemm.transformers.Config("rowwise", training=True)
        model = pretrained(tmp_path / "wide", quantization_config=config)
        assert model.model.layers[0].self_attn.q_proj.is_trainable
        options = {"max_steps": 4, "save_steps": 2, "learning_rate": 2e-3, "use_cpu": True}
        arguments = transformers.TrainingArguments(tmp_path / "run", report_to=[], **options)
        transformers.Trainer(model, arguments, train_dataset=rows).train(resume)
        return model.state_dict()

    (wide := tiny(kind)).save_pretrained(tmp_path / "wide")
    rows = [dict.fromkeys(("input_ids", "labels"), ids) for ids in torch.randint(90, (32, 16))]
    whole, resumed = train(), train(str(tmp_path / "run" / "checkpoint-2"))
    saved = pretrained(tmp_path / "run" / "checkpoint-4")
    assert not hasattr(saved.config, "quantization_config")
    for name, weight in saved.state_dict().items():
        assert torch.equal(weight, whole[name]) and torch.equal(weight, resumed[name])
        assert weight.dim() == 1 or not torch.equal(weight, wide.state_dict()[name])
