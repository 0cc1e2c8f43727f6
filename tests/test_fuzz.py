"""The quick form of the fuzzer."""

import fuzz
import pytest

import fp8gemm


@pytest.mark.sm90
def test_some_seeds(device):
    assert [seed for seed in range(150) if not fuzz.is_right(seed, device)] == []


@pytest.mark.parametrize("step", [0, -1], ids=["a wrong value", "a write outside"])
def test_it_notices(monkeypatch, step):
    def faulty(*arguments, out, **options):
        honest(*arguments, out=out, **options)
        out.as_strided((1,), (1,), out.storage_offset() + step).fill_(0.1)

    honest = fp8gemm.scaled_mm
    monkeypatch.setattr(fp8gemm, "scaled_mm", faulty)
    assert not all(fuzz.is_right(seed, "cpu") for seed in range(6))
