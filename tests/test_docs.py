"""The examples in the manual work as they stand."""

import re
from pathlib import Path

import pytest
import torch
from cases import ACCURATE, ARCH, BLOCKWISE, exact_case, integers, name_of, relative_error

import fp8gemm
from fp8gemm._core.problem import Variant

ROOT = Path(__file__).parent.parent


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def example(page, language):
    return "\n".join(examples(page, language))


def replacement_for(call):
    names = {}
    exec(example("docs/migrating.md", "python"), names)
    return names[call]


def as_deepgemm_takes_it(case):
    return (case.a, case.scale_a), (case.b.mT, case.scale_b.mT)


def test_the_readme_example():
    names = {}
    exec(example("README.md", "python"), names)
    x, w = (fp8gemm.dequantize(names[name], names[f"{name}_scale"]) for name in "xw")
    torch.testing.assert_close(names["y"].float(), x @ w.T, rtol=0.01, atol=0.2)


def test_the_api_example():
    names = {}
    exec(example("docs/api.md", "python"), names)
    assert relative_error(names["y"], names["tokens"].double() @ names["weight"].double().T) < 0.05


def test_the_numerics_example():
    names = {}
    exec(example("docs/numerics.md", "python"), names)
    assert torch.equal(names["alone"], names["together"][:1])
    assert relative_error(names["faster"], names["together"].double()) < 0.01


def test_the_rule_added_by_hand(table_file):
    fp8gemm.load_table(table_file(example("docs/dispatch.md", "toml"), header=""))
    assert fp8gemm.explain(20, 4096, 4096, arch="sm90").config.tile == (64, 24, 128)


@pytest.mark.skipif(ARCH.name == "sm89", reason="Ada has no microscaled kernels")
def test_the_microscaled_examples():
    names = {}
    fp4, fp6 = examples("docs/microscaling.md", "python")
    exec(fp4, names)
    exact = names["x"].double() @ names["weight"].double().T
    assert max(relative_error(names[name], exact) for name in "yz") < 0.13
    exec(fp6, names)
    weight = fp8gemm.dequantize(names["w"], names["w_scale"], dtype="e2m3")
    assert relative_error(names["y"], names["x"].double() @ weight.double().T) < 0.005


def test_the_experts_example():
    names = {}
    exec(example("docs/experts.md", "python"), names)
    x, ids = names["x"].float(), names["ids"]
    gate, up = torch.einsum("tknh,th->tkn", names["gate_up"][ids], x).chunk(2, -1)
    inner = torch.nn.functional.silu(gate) * up
    exact = torch.einsum("tkhn,tkn,tk->th", names["down"][ids], inner, names["weights"])
    assert relative_error(names["y"], exact.double()) < 0.1


def test_the_dense_example():
    names = {}
    exec(example("docs/layers.md", "python"), names)
    x = names["x"].double()
    both = torch.nn.functional.rms_norm(x, (512,)) @ names["gate_up"].double().T
    gate, up = both.chunk(2, -1)
    added = (torch.nn.functional.silu(gate) * up) @ names["down"].double().T
    assert relative_error(names["both"], both) < 0.05
    assert relative_error(names["y"] - x, added) < 0.1


def test_the_training_example():
    names = {}
    exec(example("docs/training.md", "python"), names)
    assert isinstance(names["model"][0], fp8gemm.nn.Linear)
    assert all(p.grad.abs().sum() > 0 for p in names["model"].parameters())


def test_the_converted_model():
    names = {}
    exec(example("docs/models.md", "python"), names)
    assert isinstance(names["model"][2], fp8gemm.nn.Linear) and names["y"].shape == (2, 8, 136)


@pytest.mark.parametrize("variant", [Variant.of(recipe="tensorwise"), ACCURATE], ids=name_of)
def test_moving_from_vllm(device, variant):
    case = exact_case(6, 144, 256, variant, device)
    result = replacement_for("cutlass_scaled_mm")(
        case.a.view(2, 3, -1), case.b, case.scale_a, case.scale_b.t(), case.out_dtype, case.bias
    )
    case.assert_gives(result, case.exact().view(2, 3, -1))


# At K = 16384, there are as many block scales as columns.
@pytest.mark.parametrize("k", [128, 640, 16384])
def test_moving_from_vllm_with_blocks(device, k):
    case = exact_case(6, 256, k, BLOCKWISE, device, bias=None)
    result = replacement_for("cutlass_scaled_mm")(
        case.a.view(2, 3, -1), case.b, case.scale_a.view(2, 3, -1), case.scale_b, case.out_dtype
    )
    case.assert_gives(result, case.exact().view(2, 3, -1))


def test_moving_from_deepgemm(device):
    multiply = replacement_for("fp8_gemm_nt")
    case = exact_case(5, 256, 384, BLOCKWISE, device, bias=None)
    d = torch.full((5, 256), torch.nan, dtype=case.out_dtype, device=device)
    multiply(*as_deepgemm_takes_it(case), d)
    case.assert_gives(d)

    gradient = Variant.of(recipe="blockwise", blocks="1x128-1x128", out_dtype="fp32")
    case = exact_case(5, 256, 384, gradient, device, bias=None)
    c, d = integers(5, 256, device=device), torch.empty(5, 256, device=device)
    multiply(*as_deepgemm_takes_it(case), d, c)
    multiply(*as_deepgemm_takes_it(case), d, d)
    case.assert_gives(d, 2 * case.exact() + c)


def test_moving_from_deepgemms_groups(device):
    case = exact_case(8, 256, 384, BLOCKWISE, device, bias=None, batch=(3,))
    a, b = as_deepgemm_takes_it(case)
    counts = torch.tensor([5, 0, 8], dtype=torch.int32, device=device)
    used = torch.arange(8, device=device) < counts[:, None]

    d = torch.zeros(3, 8, 256, dtype=case.out_dtype, device=device)
    replacement_for("m_grouped_fp8_gemm_nt_masked")(a, b, d, counts, 4)
    case.assert_gives(d, case.exact() * used[..., None])

    packed = (case.a.float()[used].to(case.a.dtype), case.scale_a[used])
    case.assert_gives(replacement_for("experts")(packed, b, counts), case.exact()[used])


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda p: p.name
)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
