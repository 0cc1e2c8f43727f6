"""The quick form of the long runs."""

import stress

import fp8gemm
from fp8gemm._core.runtime import call_cache
from fp8gemm._ops.matmul.calls import SCALED_MM


def test_threads_share_plans_that_keep_being_dropped(device, monkeypatch):
    monkeypatch.setattr(call_cache, "_MAX_KEYS", 5)
    calls, wrong = stress.mix_on_threads(1, device)
    assert calls >= stress.THREADS and wrong == 0


def test_wrong_results_are_counted(monkeypatch):
    honest = fp8gemm.scaled_mm
    monkeypatch.setattr(fp8gemm, "scaled_mm", lambda *arguments: -honest(*arguments))
    calls, wrong = stress.mix_on_threads(0, "cpu")
    assert calls == wrong == stress.THREADS


def test_plans_do_not_pile_up(device, monkeypatch):
    monkeypatch.setattr(call_cache, "_MAX_KEYS", 20)
    stress.growth_over_shapes(60, device)
    assert 0 < len(SCALED_MM.plans.entries) <= 20
