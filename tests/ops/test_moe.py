"""The mixture-of-experts layer, against an FP64 oracle."""

import copy

import pytest
import torch
from cases import relative_error
from expert_cases import ACTIVATIONS, FP8_RECIPES, MICRO_RECIPES, expert_layer

import fp8gemm
from fp8gemm._core import build as _build
from fp8gemm._core.kernels.target import named_target
from fp8gemm._core.runtime import gpu, library, steps
from fp8gemm._core.runtime.rehearsal import Rehearsal
from fp8gemm._ops.experts import lowering as experts
from fp8gemm._ops.experts.calls import MOE

MICRO = [pytest.param(recipe, marks=pytest.mark.microscaled) for recipe in MICRO_RECIPES]
TOKENS = (1, 20, 100, 400)  # For the direct kernels, and for narrow and wide tiles.
GATHERING = "[[rule]]\nepilogue = 'gated'\nm = [20, inf]\nconfig = { tile = [128, 128] }"
each_path = pytest.mark.parametrize("tokens", TOKENS)


@each_path
@pytest.mark.parametrize("recipe", [*FP8_RECIPES, *MICRO])
@pytest.mark.parametrize("width", [192, 208, 256])
def test_every_format(device, tokens, recipe, width):
    hidden = 288 if width == 192 else 272  # FP4's direct kernels take multiples of 32.
    expert_layer(tokens, 6, 2, hidden, width, recipe, device, bias=width == 192).check()


@each_path
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(device, tokens, activation):
    expert_layer(tokens, device=device, bias=True).but(activation=activation).check()


def test_the_oracle_tells_a_wrong_expert_or_activation():
    layer = expert_layer(40)
    ids = layer.ids.clone()
    ids[7, 1] = (ids[7, 1] + 1) % 6
    for wrong in (layer.but(ids=ids), layer.but(activation="swiglu_oai")):
        assert layer.error(wrong.run()) > 2 * layer.tolerance


@each_path
def test_static_scales_and_caps_saturate(device, tokens):
    layer = expert_layer(tokens, recipe="tensorwise", device=device)
    scales = tuple(torch.tensor(amax / 448, device=device) for amax in (1.0, 2.0))
    for limited in (layer.but(input_scales=scales), layer.but(amax_cap=1.0)):
        limited.check()
        assert layer.error(limited.run()) > 0.2


@each_path
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_ids_that_are_not_here_contribute_nothing(device, tokens, dtype):
    layer = expert_layer(tokens, experts=9, top_k=5, device=device)
    ids, shares = layer.ids.to(dtype), layer.shares.clone()
    limits = torch.iinfo(dtype)
    bad = torch.tensor([-1, 9, limits.min, limits.max - 2**31 + 4], dtype=dtype, device=device)
    ids[:, 1], ids[::2, 4] = bad[torch.arange(tokens) % 4], limits.max
    ids[:, 2], shares[::2, 4] = ids[:, 0], torch.nan  # A token may have an expert twice.
    layer.but(ids=ids, shares=shares).check()
    assert not layer.but(ids=torch.full_like(ids, -1)).run().any()


@pytest.mark.parametrize(
    "sizes",
    [
        {"tokens": 0},
        {"tokens": 70, "experts": 1, "top_k": 1},
        {"tokens": 300, "experts": 1024, "top_k": 8, "hidden": 128, "width": 128},
        {"tokens": 33, "experts": 200, "top_k": 200, "hidden": 128, "width": 64},
        {"tokens": 2, "experts": 8, "top_k": 2, "hidden": 2064, "width": 1408},
        {"tokens": 150, "hidden": 203, "width": 75, "recipe": "rowwise"},
        {"tokens": 1, "hidden": 203, "width": 75, "recipe": "rowwise"},
    ],
    ids=str,
)
def test_any_size(device, sizes):
    expert_layer(**sizes, device=device).check()


@each_path
def test_any_type_and_layout(device, tokens):
    layer = expert_layer(2 * tokens, recipe="rowwise", device=device)
    gate_up, gate_up_scale, down, down_scale = layer.weights
    layer.but(x=layer.x.half().view(2, tokens, -1), shares=layer.shares.bfloat16()).check()
    layer.but(x=layer.x.float().t().contiguous().t(), ids=layer.ids.t().contiguous().t()).check()
    layer.but(x=torch.cat([layer.x, layer.x], 1)[:, 3:275]).check()
    weights = (gate_up.mT.contiguous().mT, gate_up_scale[..., 0], down, down_scale.half())
    layer.but(weights=weights).check()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: {"x": c.x[:, 1:]}, ValueError, r"x has shape \(5, 271\); use \(\.\.\., 272\)"),
        (lambda c: {"ids": c.ids[1:]}, ValueError, "expert_ids has shape .* x's 5 tokens"),
        (lambda c: {"ids": c.ids.short()}, TypeError, "expert_ids has dtype torch.int16"),
        (lambda c: {"shares": c.shares[:, :1]}, ValueError, r"expert_weights has shape \(5, 1\)"),
        (lambda c: {"weights": (*c.weights[2:], *c.weights[:2])}, ValueError, "use .experts, 2 I"),
        (
            lambda c: {"weights": (c.weights[0], c.weights[3], *c.weights[2:])},
            ValueError,
            "gate_up_scale has",
        ),
        (lambda c: {"activation": "tanh"}, ValueError, "activation is 'tanh'"),
        (lambda c: {"biases": c.x}, TypeError, "biases is a Tensor; use a pair"),
        (lambda c: {"biases": (None, c.x)}, ValueError, "down_bias has shape"),
        (lambda c: {"global_scales": (c.shares, None)}, ValueError, "only with microscales"),
        (lambda c: {"input_scales": (c.shares, None)}, ValueError, "gate_up_input_scale has 10"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    layer = expert_layer(5)
    with pytest.raises(error, match=message):
        layer.but(**change(layer)).run()


def test_one_compiled_graph_serves_every_number_of_tokens(device):
    torch._dynamo.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(fp8gemm.moe, fullgraph=True, dynamic=True, backend=backend)
    whole = expert_layer(300, device=device, bias=True)
    for tokens in (7, 300, 40):
        layer = whole.but(x=whole.x[:tokens], ids=whole.ids[:tokens], shares=whole.shares[:tokens])
        assert torch.equal(layer.run(compiled), layer.run())


@pytest.mark.parametrize("recipe", [*FP8_RECIPES, *MICRO])
@pytest.mark.parametrize("compiled", [False, True])
def test_frozen_experts_pass_gradients_on(device, recipe, compiled):
    torch._dynamo.reset()
    layer = expert_layer(37, width=144, recipe=recipe, device=device, bias=True)
    layer = layer.but(ids=layer.ids.where(layer.ids != 2, -1))
    inputs = [t.requires_grad_() for t in (layer.x, layer.shares, *layer.options["biases"])]
    function = fp8gemm.moe
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager")
    upstream = torch.randn_like(layer.x)
    result, wide = layer.run(function), layer.oracle(False)
    assert relative_error(result, wide) < 0.06
    found = torch.autograd.grad(result, inputs, upstream)
    expected = torch.autograd.grad(wide, inputs, upstream.double())
    for ours, theirs in zip(found, expected, strict=True):
        assert relative_error(ours, theirs.double()) < 0.08


@each_path
def test_scales_that_are_rounded_up(device, tokens):
    layer = expert_layer(tokens, device=device)
    rounded = layer.but(scale_rounding="rceil")
    rounded.check()
    assert not torch.equal(rounded.run(), layer.run())


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise", *MICRO])
def test_the_module(device, recipe):
    layer = expert_layer(30, device=device, bias=True).but(activation="gelu")
    module, fresh = (
        fp8gemm.nn.Experts.quantized(*(f * w.float() for w in layer.exact), recipe, **layer.options)
        for f in (1, 2)
    )
    fresh.load_state_dict(copy.deepcopy(module).half().state_dict())
    result = fresh(layer.x, layer.ids, layer.shares)
    assert torch.equal(result, module(layer.x, layer.ids, layer.shares))
    assert relative_error(result, layer.oracle(False)) < (0.25 if "fp4" in recipe else 0.08)


@pytest.mark.parametrize(
    ("recipe", "tokens", "steps"),
    [
        ("rowwise", 1, "direct"),
        ("blockwise", 1, "direct"),
        ("mxfp4", 1, "direct"),
        ("nvfp4", 1, "direct"),
        ("tensorwise", 20, "scatter gemm activate gemm combine"),
        ("1x128", 100, "scatter gemm activate gemm combine"),
        ("rowwise", 100, "route gated gemm combine"),
        ("blockwise", 700, "route gated gemm combine"),
        ("mxfp4", 20, "scatter gated gemm combine"),
    ],
)
def test_the_lowering_computes_the_layer(request, table_file, recipe, tokens, steps):
    fp8gemm.load_table(table_file(GATHERING))
    layer = expert_layer(tokens, hidden=288, recipe=recipe, bias=True).but(activation="gelu")
    layer.ids[0, 0] = -1
    emulator = request.getfixturevalue("emulator")
    layer.check()
    assert emulator.launched == steps.split()


@pytest.mark.parametrize("arch", ["sm100", "sm120"])
@pytest.mark.parametrize("recipe", ["mxfp4", "nvfp4"])
@pytest.mark.parametrize("tokens", [20, 400])
def test_the_lowering_for_blackwell_computes_the_layer(request, monkeypatch, arch, recipe, tokens):
    layer = expert_layer(tokens, hidden=288, recipe=recipe, bias=True)
    emulator = request.getfixturevalue("emulator")
    monkeypatch.setattr(gpu, "context", lambda device: (1, named_target(arch)))
    layer.check()
    assert {kernel.arch.name for kernel in emulator.kernels} == {arch}


@pytest.mark.parametrize("where", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("recipe", "activations", "width"),
    [("rowwise", None, 200), ("blockwise", None, 384)]
    + [
        pytest.param(*each, 192, marks=pytest.mark.microscaled)
        for each in (("rowwise", "wide"), ("mxfp4", None), ("mxfp4", "fp8"), ("nvfp4", None))
    ],
)
def test_every_product_in_the_table(request, where, recipe, activations, width):
    device = "cuda" if where == "cuda" else "cpu"
    layer = expert_layer(400, 6, 2, 416, width, recipe, device, bias=True)
    layer.ids[:130, 0], layer.ids[layer.ids == 5] = 1, 4  # Groups end all over a tile.
    if where == "emulated":
        request.getfixturevalue("emulator")
    assert layer.but(activations=activations).check_every_product() > 1


def test_a_rehearsal_finds_both_first_products_whichever_wins():
    layer, target = expert_layer(400), named_target("sm90")
    with Rehearsal(target) as needs:
        fp8gemm.moe(*(t.to("meta") for t in (layer.x, *layer.weights, layer.ids, layer.shares)))
    assert len(needs.problems) == 2
    assert [variant.epilogue for variant in needs.variants] == ["plain", "gated"]


def test_a_nearby_number_of_tokens_shares_the_plan(anywhere, monkeypatch):
    whole = expert_layer(288, device=anywhere)
    layers = [
        whole.but(x=whole.x[:t], ids=whole.ids[:t], shares=whole.shares[:t])
        for t in (280, 288, 273)
    ]
    layers[0].check()
    layers[0].but(out=torch.empty_like(layers[0].x)).run()
    monkeypatch.setattr(experts, "choose_products", lambda *_: pytest.fail("it planned again"))
    for layer in layers:
        layer.check()
        layer.check(layer.but(out=torch.empty_like(layer.x)).run())


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise"])
@pytest.mark.parametrize(
    "options",
    [{}, {"amax_cap": 2.0}, {"weigh_inputs": True}, {"input_scales": (0.01, 0.1)}],
    ids=str,
)
def test_fast_sums_for_wide_experts_with_many_rows(anywhere, recipe, options):
    whole = expert_layer(600, hidden=144, width=1168, recipe=recipe, device=anywhere, bias=True)
    if "input_scales" in options:
        options = {"input_scales": tuple(torch.tensor(options["input_scales"], device=anywhere))}
    for t in (590, 600):  # They share a plan.
        layer = whole.but(x=whole.x[:t], ids=whole.ids[:t], shares=whole.shares[:t], **options)
        layer.but(use_fast_accum=True).check()


@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
@pytest.mark.parametrize("allowed", [False, True])
def test_sums_are_fast_only_where_that_is_allowed_and_scales_permit(recipe, allowed):
    layer = expert_layer(600, width=1152, recipe=recipe)
    tensors = (t.to("meta") for t in (layer.x, *layer.weights, layer.ids, layer.shares))
    with Rehearsal(named_target("sm90")) as needs:
        fp8gemm.moe(*tensors, use_fast_accum=allowed)
    assert [p.variant.fast_accum for p in needs.problems] == [
        allowed and recipe == "rowwise",
        False,
    ]


def test_the_lowering_takes_many_tokens_in_parts(emulator, monkeypatch):
    monkeypatch.setattr(experts, "_MOST_PAIRS", 60)
    expert_layer(100).but(scale_rounding="rceil").check()
    assert emulator.launched.count("scatter") == 4


@pytest.mark.parametrize("recipe", ["rowwise", "tensorwise", "blockwise"])
def test_wanting_a_gradient_does_not_change_how_tokens_are_quantised(device, recipe):
    layer = expert_layer(100, recipe=recipe, device=device)
    expected = layer.run().double()
    assert relative_error(layer.but(x=layer.x.clone().requires_grad_()).run(), expected) < 0.02


@pytest.mark.gpu
class TestOnAGpu:
    @each_path
    def test_a_replayed_graph_follows_new_routing(self, tokens):
        layer, graph = expert_layer(tokens, device="cuda"), torch.cuda.CUDAGraph()
        layer.run()
        with torch.cuda.graph(graph):  # Capture also fails on any synchronisation.
            result = layer.run()
        layer.x.normal_()
        layer.ids.copy_((layer.ids * 5 + 1) % 7)
        graph.replay()
        layer.check(result)

    @each_path
    def test_the_same_call_gives_the_same_bits(self, tokens):
        layer = expert_layer(tokens, 16, 4, 2048, device="cuda")
        results = torch.stack([layer.run() for _ in range(100)])
        assert (results == results[0]).all()

    @pytest.mark.parametrize("recipe", ["rowwise", "blockwise", MICRO[0]])
    def test_in_batch_invariant_mode_a_token_does_not_depend_on_its_batch(self, recipe):
        whole = expert_layer(3000, 8, 3, 1024, 384, recipe, "cuda")
        with fp8gemm.batch_invariant():
            first, *others = (
                whole.but(x=whole.x[-t:], ids=whole.ids[-t:], shares=whole.shares[-t:]).run()[-1]
                for t in (1, 2, 40, 300, 3000)
            )
        assert all(torch.equal(first, other) for other in others)

    @each_path
    def test_the_weights_of_an_expert_without_tokens_are_not_used(self, tokens):
        layer = expert_layer(tokens, device="cuda")
        layer = layer.but(ids=layer.ids.where(layer.ids != 2, 3))
        for tensor in layer.weights:
            tensor[2] = torch.nan
        layer.check()

    def test_many_tokens_are_taken_a_part_at_a_time(self, monkeypatch):
        monkeypatch.setattr(experts, "SCRATCH_LIMIT", 3 << 20)
        layer = expert_layer(2345, device="cuda")
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        result = layer.run()
        assert torch.cuda.max_memory_allocated() - before - result.nbytes <= 3 << 20
        layer.check(result)

    def test_after_warm_up_no_batch_size_needs_a_new_kernel(self, monkeypatch):
        whole = expert_layer(3000, device="cuda")
        module = fp8gemm.nn.Experts(*whole.weights)
        library.load.cache_clear()
        steps._product_step.cache_clear()
        MOE.plans.entries.clear()
        fp8gemm.warm_up(module)
        monkeypatch.setattr(_build, "obtain", lambda unit: pytest.fail(f"{unit.name} is cold"))
        for t in (1, 9, 100, 3000):
            assert module(whole.x[:t], whole.ids[:t], whole.shares[:t]).isfinite().all()


@pytest.mark.parametrize("tokens", [1, 60])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "blockwise"])
def test_fp8_experts_can_meet_wide_tokens(device, request, recipe, tokens):
    stacks = [torch.randn(4, *shape, device=device) / 16 for shape in ((512, 256), (256, 256))]
    layer = fp8gemm.nn.Experts.quantized(*stacks, fp8gemm.Recipe(recipe, "wide"))
    x, (shares, ids) = torch.randn(tokens, 256).bfloat16(), torch.rand(tokens, 4).topk(2)
    first, second = (
        stack.quantized.values().cpu()[ids] for stack in layer.frozen_weights().values()
    )
    gate, up = (first @ x.float()[:, None, :, None]).chunk(2, 2)
    expected = ((second @ (torch.nn.functional.silu(gate) * up))[..., 0] * shares[..., None]).sum(1)
    if device == "cpu":
        request.getfixturevalue("emulator")
    assert (
        relative_error(layer(x.to(device), ids.to(device), shares.to(device)).cpu(), expected)
        < 0.01
    )


@pytest.mark.microscaled
@pytest.mark.parametrize("tokens", [1, 90])
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise", "mxfp4"])
@pytest.mark.parametrize(("gated", "weighs"), [(False, False), (True, True), (False, True)])
def test_no_gate_and_weighed_inputs(anywhere, recipe, tokens, gated, weighs):
    layer = expert_layer(tokens, recipe=recipe, device=anywhere, bias=True, gated=gated)
    layer = layer.but(activation="relu2", weigh_inputs=weighs)
    layer.check()
    inputs = layer.x.requires_grad_(), layer.shares.requires_grad_()
    results = layer.run(), layer.oracle(False)
    found, expected = (torch.autograd.grad(y.square().sum(), inputs) for y in results)
    assert all(relative_error(a, b.double()) < 0.2 for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize(
    "activation", ["clamped", "clamped(0)", "clamped(nan)", "situ(1, 2, 3)", "silu(1)", "situ(a)"]
)
def test_a_gates_numbers_are_checked(activation):
    with pytest.raises(ValueError, match=f"activation is '{activation[:4]}"):
        expert_layer(1).but(activation=activation).run()
