"""What the tests of both engines' plugins share."""

import pytest
import torch

import fp8gemm
from fp8gemm._checkpoints.formats.compressed_tensors import scheme_of
from fp8gemm._core.kernels.target import named_target
from fp8gemm._formats.granularities import Format
from fp8gemm._integrations import engines

GRANULARITIES = {"tensorwise": "tensorwise", "rowwise": "rowwise", "blockwise": "128x128"}
each_recipe = pytest.mark.parametrize("recipe", GRANULARITIES)
# As fp8gemm saves it.
ROWWISE_SETTINGS = {
    "format": "float-quantized",
    "config_groups": {"group_0": scheme_of(Format("e4m3", 1), False)},
}


def pretend_hopper(monkeypatch, admission):
    """Returns the variants whose kernels would have been built."""
    variants = set()
    torch.manual_seed(0)
    monkeypatch.setattr(engines, "current_target", lambda purpose: named_target("sm90"))
    monkeypatch.setattr(engines, "_make_ready", lambda _, own, *__: variants.update(own))
    monkeypatch.setattr(admission, "_reported", set())
    monkeypatch.setattr(admission, "_admitted", set())
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    return variants


def weights(n, k, recipe):
    data, scale = fp8gemm.quantize(
        torch.randn(n, k) * (1 + torch.rand(n, 1)) / k**0.5, GRANULARITIES.get(recipe, recipe)
    )
    return (
        data,
        scale.squeeze() if recipe == "tensorwise" else scale,
        fp8gemm.dequantize(data, scale),
    )


def requantize(x, scale, **_):
    return (x.float() / scale).to(torch.float8_e4m3fn), scale


def scale_name(recipe):
    return "weight_scale_inv" if recipe == "blockwise" else "weight_scale"


def error(found, expected):
    return (found.float() - expected).norm() / expected.norm()
