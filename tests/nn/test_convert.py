"""Converted models: what is converted, fused blocks, and the habits of other libraries."""

import copy
import io
import logging

import pytest
import safetensors.torch
import torch
from cases import relative_error
from model_cases import ACTIVATION_ERROR, logits, quantised_layers, tiny, transformers, unfused

import fp8gemm
from fp8gemm.nn import convert, restore
from fp8gemm.nn._fusion import Block

FP8_ERROR = 0.15  # Of logits, with weights and activations rounded in every product.


@pytest.mark.parametrize(
    "kind", ["llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"]
)
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_a_fused_layer_is_four_products_and_little_else(request, kind, recipe):
    model = convert(tiny(kind), recipe, filter=lambda layer, name: name != "lm_head")
    expected = logits(restore(copy.deepcopy(model).float()))
    allowed = 1.1 * relative_error(logits(unfused(model)), expected)
    assert relative_error(logits(model), expected) < allowed < ACTIVATION_ERROR
    emulator = request.getfixturevalue("emulator")
    after = ["norm"] * (kind in ("gemma2", "gemma3_text"))
    found = logits(model.cpu())  # Moving it lays out its weights.
    assert emulator.launched == [
        *("norm", "gemm", *["norm"] * 2 * (kind in ("qwen3", "gemma3_text")), "quantize", "gemm"),
        *(*after, "norm", "gemm", "activate", "gemm", *after),
    ]
    assert relative_error(found, expected) < allowed


@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp4", "nvfp4"])
def test_other_recipes_and_weights_that_have_moved(request, recipe):
    model = convert(tiny(intermediate_size=320), recipe)
    expected = logits(unfused(model))
    emulator = request.getfixturevalue("emulator")
    assert relative_error(logits(model.cpu()), expected) < 0.06
    assert emulator.launched.count("gemm") == (5 if recipe == "mxfp4" else 7)
    emulator.launched.clear()
    assert relative_error(logits(copy.deepcopy(model)), expected) < 0.06
    assert emulator.launched.count("gemm") == (5 if recipe == "mxfp4" else 7)


def test_weights_that_lie_side_by_side_are_saved_and_updated_as_any(request, tmp_path):
    model, other = (convert(tiny(), "rowwise") for _ in range(2))
    request.getfixturevalue("emulator")
    mlp = model.cpu().model.layers[0].mlp
    assert mlp.up_proj.weight.codes.data_ptr() == mlp.gate_proj.weight.codes.data_ptr() + 384 * 256
    safetensors.torch.save_model(other.cpu(), tmp_path / "model.safetensors")
    safetensors.torch.load_model(model, tmp_path / "model.safetensors")
    assert torch.equal(logits(model), logits(other))
    mlp.up_proj.weight.data = torch.zeros_like(mlp.up_proj.weight)
    assert not mlp(torch.ones(2, 256).bfloat16()).any()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_captured_graph_follows_new_weights(kind):
    model, other = (convert(tiny(kind).cuda(), "blockwise").model.layers[0].mlp for _ in range(2))
    x, graph = torch.randn(1, 8, 256, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        with torch.cuda.graph(graph):
            result = model(x)
        model.load_state_dict(other.state_dict())
        graph.replay()
        assert torch.equal(result, other(x))


def test_hooks_on_inner_layers_are_called():
    model, calls = convert(tiny(), "rowwise"), []
    block = model.model.layers[0]
    for layer in (block.self_attn.k_proj, block.mlp.up_proj, block.mlp.act_fn):
        with layer.register_forward_hook(lambda module, *_: calls.append(module)):
            logits(model)
        assert calls.pop() is layer
    block.mlp.act_fn = torch.nn.Tanh()
    assert torch.equal(block.mlp(x := torch.randn(3, 256).bfloat16()), unfused(block.mlp)(x))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen3_moe", "gpt_oss"])
def test_pickled_compiled_and_restored(kind):
    torch._dynamo.reset()
    wide = tiny(kind)
    model = convert(copy.deepcopy(wide), "rowwise")
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    expected = logits(model)
    assert relative_error(expected, logits(wide)) < FP8_ERROR
    assert torch.equal(logits(torch.load(file, weights_only=False)), expected)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert relative_error(logits(compiled), expected) < ACTIVATION_ERROR
    assert relative_error(logits(restore(model)), expected) < ACTIVATION_ERROR
    assert list(map(type, model.modules())) == list(map(type, wide.modules()))
    assert {k: (t.shape, t.dtype) for k, t in model.named_parameters()} == {
        k: (t.shape, t.dtype) for k, t in wide.named_parameters()
    }


@pytest.mark.parametrize("kind", ["gpt2", "mixtral", "deepseek_v3", "gpt_oss"])
def test_nearly_everything_is_converted_and_counted(kind, caplog):
    model, sizes = tiny(kind, max_position_embeddings=32), []
    count = model.num_parameters()
    with caplog.at_level(logging.INFO, "fp8gemm"):
        convert(model, "blockwise", filter=lambda layer, _: not sizes.append(layer.in_features))
    share = sum(p.numel() for p in model.parameters() if hasattr(p, "codes")) / count
    assert model.num_parameters() == count and share > 0.9 and 256 in sizes
    assert f"{100 * share:.0f}% of the parameters" in caplog.text
    assert kind != "gpt2" or "such as lm_head, because their weights are tied" in caplog.text
    with pytest.warns(UserWarning, match="converted nothing.*converted already"):
        convert(model, "blockwise")


def test_experts_with_a_limit_of_their_own():
    wide = tiny("gpt_oss", swiglu_limit=0.2)
    wide.model.layers[0].mlp.experts.limit = 0.2
    model = convert(copy.deepcopy(wide), "rowwise")
    assert model.model.layers[0].mlp.experts.activation == "clamped(0.2, 1.702, 1.0)"
    assert relative_error(logits(model), logits(wide)) < FP8_ERROR


def test_a_model_that_reads_its_layers_weights():
    config = transformers.T5Config(vocab_size=64, d_model=64, d_ff=128, num_layers=1, num_heads=2)
    wide = transformers.T5Model(config).bfloat16().eval()
    model, ids = convert(copy.deepcopy(wide), "rowwise"), torch.arange(16)[None]
    found, expected = (m(ids, decoder_input_ids=ids)[0] for m in (model, wide))
    assert quantised_layers(model) and relative_error(found, expected.double()) < FP8_ERROR


def test_a_state_dict_may_have_other_layers_converted():
    wide = tiny("gpt2")
    model = convert(tiny("gpt2"), "rowwise")
    with pytest.warns(UserWarning, match="becomes wide again"):
        model.load_state_dict(wide.state_dict())
    assert torch.equal(logits(model), logits(wide))

    stored, fresh = (torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0) for _ in range(2))
    for layer in (stored.linear1, stored.linear2):
        convert(layer, "rowwise")
    convert(fresh, "rowwise", filter=lambda _, name: name == "linear1").load_state_dict(
        stored.state_dict()
    )
    assert torch.equal(fresh(x := torch.randn(4, 2, 32)), stored(x))


def test_a_model_that_was_trained_is_frozen():
    wide = tiny()
    model = convert(convert(copy.deepcopy(wide), "blockwise", training=True), "rowwise")
    assert isinstance(model.model.layers[0].self_attn, Block)
    assert torch.equal(logits(model), logits(convert(wide, "rowwise")))
    with pytest.raises(ValueError, match="training takes"):
        convert(tiny(), "mxfp4", training=True)


@pytest.mark.parametrize("recipe", ["rowwise", "nvfp4"])
def test_types_and_inference_mode(recipe):
    model = convert(tiny("qwen3_moe"), recipe, filter=lambda *_: True)
    expected = logits(model)
    with torch.inference_mode():
        model.to("cpu")
        assert torch.equal(logits(model), expected)
    model(torch.arange(8)[None]).logits.sum().backward()
    assert model.model.embed_tokens.weight.grad.any()
    assert relative_error(logits(model.type(torch.float32)), expected) < ACTIVATION_ERROR
    head = model.lm_head.weight.clone()
    assert model.resize_token_embeddings(128).num_embeddings == model.lm_head.out_features
    assert torch.equal(model.lm_head.weight[:96], head)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("when", ["hooks before", "offloaded before", "offloaded after"])
def test_accelerates_hooks(when, training):
    accelerate = pytest.importorskip("accelerate")
    model = tiny("qwen3_moe")
    expected = logits(unfused(convert(copy.deepcopy(model), "rowwise", training=training)))
    if when == "offloaded after":
        convert(model, "rowwise", training=training)
    if when == "hooks before":
        accelerate.dispatch_model(model, {"": "cpu"}, force_hooks=True)
    else:
        accelerate.cpu_offload(model, torch.device("cpu"))
    if when != "offloaded after":
        convert(model, "rowwise", training=training)
    assert torch.equal(logits(model, "cpu"), expected)
    assert all(p.is_meta for p in model.parameters()) == (when != "hooks before")


@pytest.mark.parametrize("kind", ["qwen2_moe", "t5"])
def test_convert_and_config_choose_the_same_layers(tmp_path, kind):
    if kind == "t5":
        sizes = {"vocab_size": 64, "d_model": 64, "d_ff": 128, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(
            **sizes, feed_forward_proj="gated-gelu", tie_word_embeddings=False
        )
        wide = transformers.T5ForConditionalGeneration(config).bfloat16()
    else:
        wide = tiny(
            kind, num_experts=40, moe_intermediate_size=32, shared_expert_intermediate_size=16
        )
    wide.save_pretrained(tmp_path)
    loaded = type(wide).from_pretrained(
        tmp_path, quantization_config=fp8gemm.transformers.Config("rowwise")
    )
    names = quantised_layers(convert(wide, "rowwise")).keys()
    assert names == quantised_layers(loaded).keys()
    assert names and not any(name.endswith(("lm_head", "gate", "wo")) for name in names)


def test_mxfp4_gets_the_most_accurate_rounding():
    wide = torch.nn.Linear(256, 256)
    errors = [
        relative_error(
            fp8gemm.dequantize(
                *fp8gemm.quantize(wide.weight.data.normal_(), "mxfp4", scale_rounding=rule)
            ),
            wide.weight.double(),
        )
        for rule in ("floor", "ceil", "rceil")
    ]
    found = restore(convert(copy.deepcopy(wide), "mxfp4")).weight
    assert relative_error(found, wide.weight.double()) < min(errors) - 0.001


@pytest.mark.microscaled
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_mxfp4_under_fp16_autocast(device, kind):
    model = convert(tiny(kind).to(device).float(), "mxfp4")
    expected = logits(model)
    with torch.autocast(device, torch.float16):
        assert relative_error(logits(model), expected) < 0.03


def test_more_experts_than_kernels_take_stay_wide():
    model = convert(
        tiny("qwen3_moe", num_experts=1025, hidden_size=32, moe_intermediate_size=16), "rowwise"
    )
    assert not isinstance(model.model.layers[0].mlp.experts, fp8gemm.nn.Experts)
    assert logits(model).isfinite().all()
