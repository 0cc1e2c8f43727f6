"""Whoever reads a frozen weight gets its values, and whoever writes it is not ignored."""

import copy
import gc
import io
import subprocess
import sys

import pytest
import torch
from cases import relative_error
from model_cases import logits, tiny

import fp8gemm
from fp8gemm.nn import convert

RECIPES = {
    "tensorwise": 0.04,
    "blockwise": 0.04,
    "mxfp4": 0.16,
    "nvfp4": 0.13,
}  # With their errors.
each_recipe = pytest.mark.parametrize("recipe", RECIPES)
READS = {
    "linear": lambda w, x: torch.nn.functional.linear(x, w.to(x.dtype)),
    "transposed": lambda w, x: x @ w.T,
    "parts": lambda w, x: torch.cat([x @ part.t() for part in w.chunk(3)], 1),
    "columns": lambda w, x: w.data[:, 7:99].float() + 0,
    "cast": lambda w, x: x.type_as(w) @ w.double().mT.to(x.dtype),
    "norm": lambda w, x: w.detach().norm(dim=1),
    "lookup": lambda w, x: torch.nn.functional.embedding(x[0].abs().long(), w),
    "beside zeros": lambda w, x: torch.cat([w, w.new_zeros(2, 160)]).clone().add_(w[0]),
}


class Reader(torch.nn.Module):
    def __init__(self, read):
        super().__init__()
        self.fc, self.read = torch.nn.Linear(160, 144, dtype=torch.bfloat16), read

    def forward(self, x):
        return self.helper(x)

    def helper(self, x):
        return self.read(self.fc.weight, x)


@each_recipe
@pytest.mark.parametrize("read", READS)
def test_code_that_reads_a_weight_gets_its_values(device, recipe, read):
    wide, x = Reader(READS[read]).to(device), torch.randn(5, 160, device=device).bfloat16()
    model = convert(copy.deepcopy(wide), recipe)
    assert isinstance(model.fc, fp8gemm.nn.Linear)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            assert relative_error(model(x), wide(x).double()) < RECIPES[recipe]


@pytest.mark.parametrize("read", ["linear", "transposed", "parts"])
def test_so_does_compiled_code(device, read):
    torch._dynamo.reset()
    model = convert(Reader(READS[read]).to(device), "nvfp4")
    x = torch.randn(5, 160, device=device).bfloat16()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), model(x))


@pytest.mark.parametrize(
    "write",
    [
        lambda w: w.zero_(),
        lambda w: w.data.mul_(-2),
        lambda w: w.data[3].fill_(1),
        lambda w: w.t()[:4].copy_(torch.ones(4, 1)),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: torch.add(w, 1, out=w),
        lambda w: torch._foreach_add_([w], 1),
        lambda w: torch.nn.init.normal_(w),
        lambda w: w.copy_(torch.ones(w.shape).to(torch.float8_e4m3fn)),
        lambda w: setattr(w, "data", torch.ones(w.shape).to(torch.float8_e4m3fn)),
        lambda w: w.view(torch.uint8),
    ],
)
def test_a_write_that_would_be_lost_raises(write):
    layer = fp8gemm.nn.Linear(64, 48)
    before = layer.weight.clone()
    with torch.no_grad(), pytest.raises((RuntimeError, TypeError), match="quantised weights"):
        write(layer.weight)
    assert torch.equal(layer.weight, before)


@each_recipe
def test_a_copy_rounds_and_an_assignment_widens(device, recipe):
    layer = fp8gemm.nn.Linear(160, 144, False, device, torch.bfloat16, recipe=recipe)
    x, new = (torch.randn(rows, 160, device=device).bfloat16() for rows in (5, 144))
    view, address = layer.weight.t(), layer.state_dict()["weight"].data_ptr()
    layer.weight.data.copy_(new)
    assert layer.is_frozen and layer.state_dict()["weight"].data_ptr() == address
    assert relative_error(layer(x), x.double() @ new.double().T) < 1.5 * RECIPES[recipe]
    assert torch.equal(view, layer.weight.t())

    expected, alias = layer.weight + 2**-7, layer.weight.data
    alias += 2**-7
    assert torch.equal(layer(x), x @ expected.T) and torch.equal(alias, expected)
    plain = torch.nn.Linear(160, 144, False, device, torch.bfloat16)
    plain.load_state_dict(layer.state_dict())
    assert torch.equal(plain(x), layer(x))


def test_data_can_be_put_aside_and_back(device):
    layer, x = fp8gemm.nn.Linear(64, 48, device=device), torch.randn(3, 64, device=device)
    expected, aside = layer(x), layer.weight.data.cpu()
    layer.weight.data = layer.weight.data.to("meta")
    layer.weight.data = aside.to(device)
    assert torch.equal(layer(x), expected)


def test_a_weight_that_requires_a_gradient_names_the_way():
    model = convert(tiny("qwen3_moe"), "rowwise")
    for name in ("self_attn.q_proj", "mlp.experts"):
        layer = model.model.layers[0].get_submodule(name).requires_grad_()
        with pytest.raises(RuntimeError, match=r"fp8gemm\.nn\.restore"):
            model(torch.arange(8)[None])
        assert logits(model).isfinite().all()
        layer.requires_grad_(False)


def test_codes_are_never_loaded_beside_other_scales():
    saved, model = (
        convert(torch.nn.Sequential(torch.nn.Linear(64, 48)), "tensorwise") for _ in range(2)
    )
    state = {k.replace("weight_scale", "scale_weight"): t for k, t in saved.state_dict().items()}
    before = model[0].weight.float()
    with pytest.raises(RuntimeError, match="weight_scale is missing"):
        model.load_state_dict(state, strict=False)
    assert torch.equal(model[0].weight.float(), before)

    with pytest.warns(UserWarning, match="converted nothing"):
        left = convert(
            torch.nn.Sequential(torch.nn.Linear(64, 48)), "rowwise", filter=lambda *_: False
        )
    with pytest.raises(RuntimeError, match="weight_scale is missing"):
        left.load_state_dict(state, strict=False)
    assert type(left[0]) is torch.nn.Linear


@pytest.mark.parametrize("assign", [False, True])
def test_a_model_on_the_meta_device_is_filled(assign):
    saved, x = fp8gemm.nn.Linear(64, 48, recipe="nvfp4"), torch.randn(3, 64)
    layer = fp8gemm.nn.Linear(64, 48, device="meta", recipe="nvfp4")
    (layer if assign else layer.to_empty(device="cpu")).load_state_dict(
        saved.state_dict(), assign=assign
    )
    assert torch.equal(layer(x), saved(x))


def test_a_layer_says_the_recipe_that_it_was_given():
    for recipe in RECIPES:
        assert fp8gemm.nn.Linear(128, 128, recipe=recipe).recipe == recipe


def test_an_export_is_saved_and_loaded():
    model, ids = convert(tiny("qwen3_moe", use_cache=False), "blockwise"), torch.arange(8)[None]
    with torch.no_grad():
        torch.export.save(torch.export.export(model, (ids,)), file := io.BytesIO())
        file.seek(0)
        found = torch.export.load(file).module()(ids).logits
    assert relative_error(found, model(ids).logits.double()) < 0.01  # With gradients, as unfused.


def test_no_library_stays_patched():
    program = """
import gc, fp8gemm, peft, transformers
owners = transformers.PreTrainedModel, peft.tuners.lora.Linear
before = [dict(vars(owner)) for owner in owners]
layer = fp8gemm.nn.Linear(32, 32)
del layer
gc.collect()
assert [dict(vars(owner)) for owner in owners] == before
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def _receive(queue, results):
    state, block, x = queue.get()
    with torch.no_grad():
        results.put(
            ({k: t.float().sum().item() for k, t in state.items()}, block(x).float().cpu().tolist())
        )
    del state, block, x


@pytest.mark.gpu
def test_a_fused_blocks_weights_reach_another_process():
    block = convert(tiny().cuda(), "rowwise").model.layers[0].mlp.requires_grad_(False)
    x, context = (
        torch.randn(3, 256, device="cuda").bfloat16(),
        torch.multiprocessing.get_context("spawn"),
    )
    gc.collect()
    queue, results, state = context.SimpleQueue(), context.Queue(), block.state_dict()
    (process := context.Process(target=_receive, args=(queue, results))).start()
    try:
        queue.put((state, block, x))
        sums, result = results.get(timeout=120)
    finally:
        process.join(10)
        process.kill()
    assert sums == {key: tensor.float().sum().item() for key, tensor in state.items()}
    assert result == block(x).float().tolist()
