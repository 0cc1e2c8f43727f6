"""Bad arguments raise an error that names them, before anything is written."""

import pytest
import torch
from cases import exact_case

import fp8gemm
from fp8gemm._core.kernels.target import architecture_with


def keywords(device):
    names = ("input", "mat2", "scale_a", "scale_b", "bias")
    arguments = dict(zip(names, exact_case(24, 48, 256, device=device).arguments, strict=True))
    return {**arguments, "out": torch.full((24, 48), 7.0, device=device)}


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        (
            "input",
            lambda x: x.float(),
            TypeError,
            "input has dtype torch.float32; use torch.float8",
        ),
        ("input", lambda x: x[None], ValueError, r"input has shape \(1, 24, 256\)"),
        ("input", lambda x: None, TypeError, "input is a NoneType"),
        ("mat2", lambda x: x.t(), ValueError, "cannot be multiplied"),
        ("scale_a", lambda x: 1.0, TypeError, "scale_a is a float"),
        ("scale_a", lambda x: x[:5], ValueError, r"scale_a has shape \(5, 1\).*\(24, 1\)"),
        ("scale_a", lambda x: x.t(), ValueError, r"scale_a has shape \(1, 24\)"),
        ("scale_a", lambda x: x[None], ValueError, r"scale_a has shape \(1, 24, 1\)"),
        ("scale_a", lambda x: x.to_sparse(), TypeError, "scale_a has layout"),
        ("scale_b", lambda x: x.int(), TypeError, "scale_b has dtype torch.int32"),
        (
            "scale_b",
            lambda x: x.expand(3, 48),
            ValueError,
            r"scale_b has shape \(3, 48\).*\(2, 48\)",
        ),
        ("scale_b", lambda x: x.to("meta"), ValueError, "scale_b is on meta"),
        ("bias", lambda x: x[:24], ValueError, r"bias has shape \(24,\); use \(48,\)"),
        ("bias", lambda x: x.double(), TypeError, "bias has dtype torch.float64"),
        ("out", lambda x: x[:5], ValueError, r"out has shape \(5, 48\)"),
        ("out", lambda x: x[:1].expand(24, 48), ValueError, "out has strides"),
        ("out", lambda x: x.as_strided((24, 48), (40, 1)), ValueError, "out has strides"),
        ("out_dtype", lambda _: torch.int8, TypeError, "out_dtype is torch.int8"),
        ("out_dtype", lambda _: torch.float16, TypeError, "out has dtype torch.float32, but"),
        ("alpha", lambda _: torch.ones(()), TypeError, "alpha is a Tensor"),
        ("config", lambda _: {"tiles": (64, 64)}, ValueError, "unknown key 'tiles'; did you mean"),
        ("config", lambda _: {"tile": ("64;", 64)}, ValueError, "a size in tile is '64;'"),
        ("config", lambda _: "fast", ValueError, "config is 'fast'"),
    ],
)
def test_the_argument_is_named(device, name, spoil, error, message):
    arguments = keywords(device)
    with pytest.raises(error, match=message):
        fp8gemm.scaled_mm(**{**arguments, name: spoil(arguments.get(name))})
    assert (arguments["out"] == 7).all()


def test_scale_result_takes_one_element(device):
    with pytest.raises(ValueError, match="scale_result has 2 elements"):
        fp8gemm.scaled_mm(**keywords(device), scale_result=torch.ones(2, device=device))


@pytest.mark.parametrize("out", [None, torch.empty(0)])
def test_beta_needs_an_old_output(out):
    with pytest.raises(ValueError, match="beta"):
        fp8gemm.scaled_mm(**{**keywords("cpu"), "out": out}, beta=1)


@pytest.mark.parametrize("name", ["input", "scale_a"])
def test_out_may_not_overlap_an_input_even_once_its_plan_is_known(device, name):
    arguments = keywords(device)
    fp8gemm.scaled_mm(**arguments)
    original = arguments[name]
    memory = arguments["out"].view(-1).view(original.dtype)
    if name == "input":
        memory = torch.zeros(8192, dtype=original.dtype, device=device)
        arguments["out"] = memory[2048 : 2048 + 24 * 48 * 4].view(torch.float32).view(24, 48)
    arguments[name] = memory[: original.numel()].view(original.shape)
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        fp8gemm.scaled_mm(**arguments)


def test_batch_counts_must_agree():
    case = exact_case(4, 16, 32, batch=(3,))
    with pytest.raises(ValueError, match="input has 3 batches and mat2 has 2"):
        case.but(b=case.b[:2]).run()
    with pytest.raises(ValueError, match=r"scale_a has shape \(2, 4, 1\)"):
        case.but(scale_a=case.scale_a[:2]).run()


@pytest.mark.parametrize("capability", [(8, 0), (8, 6)])
def test_gpus_without_fp8_are_refused(capability):
    with pytest.raises(RuntimeError, match=f"no kernels for compute capability 8.{capability[1]}"):
        architecture_with(capability)


@pytest.mark.gpu
def test_scales_on_the_cpu():
    arguments = keywords("cuda")
    with pytest.raises(ValueError, match="scale_a is on cpu, but input is on cuda"):
        fp8gemm.scaled_mm(**{**arguments, "scale_a": arguments["scale_a"].cpu()})


@pytest.mark.gpu
@pytest.mark.sm90
def test_an_illegal_config_says_why():
    with pytest.raises(ValueError, match="registers"):
        fp8gemm.scaled_mm(**keywords("cuda"), config={"tile": (256, 256)})
