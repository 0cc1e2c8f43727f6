"""The tuner's decisions, on made-up timings, and one real run."""

import random
from dataclasses import replace

import pytest
import torch
from cases import ACCURATE, FAST, exact_case

import fp8gemm
from fp8gemm._core.config import Config
from fp8gemm._core.dispatch.cost_model import CostModel
from fp8gemm._core.dispatch.layers import shipped_tables
from fp8gemm._core.dispatch.table_file import read_table
from fp8gemm._core.kernels import ARCHITECTURES
from fp8gemm._core.kernels.target import Target, current_target
from fp8gemm._core.problem import Problem
from fp8gemm._tools.bench.timing import Timer
from fp8gemm._tools.bench.workload import Workload
from fp8gemm._tools.tune import fit, run, search
from fp8gemm._tools.tune.journal import Journal, Trial
from fp8gemm._tools.tune.selection import choose_winners, rules_for

SM90 = ARCHITECTURES["sm90"]
CARD = Target(SM90, "Imaginary H1", 100)
OLD, NEW, NEWER = (Config((64, width, 128)) for width in (32, 48, 64))


def trial(m, times, torch_time=None):
    return Trial(Problem(m, 512, 512), times, times, OLD, torch_time)


def test_a_kernel_joins_only_if_it_gains_more_than_the_noise():
    trials = [
        trial(8, {OLD: 10, NEW: 9.9}),
        trial(64, {OLD: 10, NEW: 8}),
        trial(128, {OLD: 10, NEW: 9.05, NEWER: 9}),
    ]
    assert list(choose_winners(trials, SM90).values()) == [OLD, NEW, NEW]


def test_rules_cover_what_was_measured_and_record_where_torch_won():
    trials = [trial(100, {OLD: 9}, torch_time=8), trial(4, {OLD: 9, NEW: 5}), trial(50, {OLD: 9})]
    rules = rules_for(trials, choose_winners(trials, SM90))
    found = [(rule.condition.sizes["m"], rule.config, rule.torch_is_faster) for rule in rules]
    assert found == [((1, 4), NEW, False), ((85, 100), OLD, True)]


def test_the_journal_survives_a_cut_off_line_and_keeps_gpus_apart(tmp_path):
    path, first, second = tmp_path / "journal", trial(8, {OLD: 3.5}, 4.0), trial(9, {NEW: 1.0})
    Journal(path, CARD, "pruned").add(first)
    with path.open("a") as file:
        file.write('\n{"scope": "Imag')
    Journal(path, CARD, "pruned").add(second)
    assert list(Journal(path, CARD, "pruned").trials.values()) == [first, second]
    assert not Journal(path, Target(SM90, "Another", 100), "pruned").trials


@pytest.fixture
def tuner(monkeypatch):
    """It needs no GPU, and finds NEW twice as fast as OLD."""
    monkeypatch.setattr(search, "run_trial", lambda p, *_: trial(p.m, {OLD: 10, NEW: 5}))
    monkeypatch.setattr(run, "current_target", lambda _: CARD)
    for name in ("build_all", "Timer"):
        monkeypatch.setattr(run, name, list)


def test_an_interrupted_run_resumes_and_leaves_no_partial_table(tuner, tmp_path, monkeypatch):
    measured = []

    def run_trial(problem, *_):
        measured.append(problem.m)
        if measured == [8, 16]:
            raise KeyboardInterrupt
        return trial(problem.m, {OLD: 10, NEW: 5}, torch_time=15)

    monkeypatch.setattr(search, "run_trial", run_trial)
    shapes, output = [(8, 512, 512), (16, 512, 512)], tmp_path / "mine.toml"
    with pytest.raises(KeyboardInterrupt):
        fp8gemm.tune(shapes, output)
    assert not output.exists()
    assert "left 1 shapes out" in str(fp8gemm.tune(shapes, output, budget_seconds=1e-9))
    report = fp8gemm.tune(shapes, output)
    assert measured == [8, 16, 16]
    assert (report.gain_over_tables, report.gain_over_torch) == pytest.approx((2, 3))
    table = read_table(output)
    assert (table.card, table.sm_count, len(table.rules)) == (CARD.card, 100, 2)

    (tmp_path / "by_hand.toml").write_text("precious")
    with pytest.raises(ValueError, match="not from an earlier tuning run"):
        fp8gemm.tune(shapes, tmp_path / "by_hand.toml")


def test_the_tuner_erases_nothing(tuner, tmp_path, monkeypatch):
    output = tmp_path / "mine.toml"
    fp8gemm.tune([(8, 512, 512)], output)
    fp8gemm.tune([(64, 512, 512)], output, exhaustive=True)
    assert len(read_table(output).rules) == 2
    tuned = output.read_text()
    for added in ("[[rule]]\nm = 300\nconfig = { tile = [128, 128] }\n", "# A remark.\n"):
        output.write_text(tuned + added)
        with pytest.raises(ValueError, match="tuning would erase that"):
            fp8gemm.tune([(16, 512, 512)], output)
        assert output.read_text() == tuned + added
    output.write_text(tuned)
    monkeypatch.setattr(run, "current_target", lambda _: replace(CARD, card="Another"))
    with pytest.raises(ValueError, match="tuning would erase that"):
        fp8gemm.tune([(16, 512, 512)], output)
    assert output.read_text() == tuned


def test_pruning_keeps_every_family_in_the_running():
    problem = Problem(512, 4096, 4096, FAST)
    pruned, everything = (
        search.shortlist(problem, CARD, exhaustive) for exhaustive in (False, True)
    )
    assert {config.family for config in pruned} == {"persistent", "collective"}
    assert set(pruned) < set(everything)


def test_a_fitted_model_learns_what_the_formula_does_not_know(monkeypatch):
    tiles = ((64, 32), (64, 64), (128, 64), (128, 128), (256, 128))
    configs = [Config((*tile, 128)) for tile in tiles]
    truth, draw = CostModel((), {"l2_byte": 2e-7}), random.Random(0)
    problems = [
        Problem(int(2 ** draw.uniform(7.1, 12)), draw.randrange(512, 8192), 4096)
        for _ in range(460)
    ]
    quirks = [1, 1.25, 1, 0.85, 1.1]
    times = {
        p: dict(zip(configs, (truth.times(configs, p, 100) * quirks).tolist(), strict=True))
        for p in problems
    }
    monkeypatch.setattr(fit, "_FOR_CORRECTION", fit._FOR_CORRECTION._replace(steps=2000))
    trials = [Trial(p, times[p], {}, OLD, None) for p in problems[:420]]
    _, fitted = fit.fit_models(trials, CARD)["many rows"]

    def worst_regret(model):
        return max(
            times[p][model.best(configs, p, 100)] / min(times[p].values()) for p in problems[420:]
        )

    assert worst_regret(fitted) < 1.05 < 1.1 < worst_regret(truth)


@pytest.mark.parametrize("table", shipped_tables("sm90"), ids=lambda table: table.card)
@pytest.mark.parametrize(
    ("kind", "rows"),
    [("dense", range(1, 101)), ("many rows", range(200, 300)), ("dense", range(1, 60))],
)
def test_on_its_own_card_a_fit_goes_on_from_the_shipped_model(monkeypatch, kind, rows, table):
    problems = [Problem(m, 4096, 4096) for m in rows]
    shipped = next(model for condition, model in table.models if condition.matches(problems[0]))
    trials = [Trial(problem, {OLD: 10.0}, {}, OLD, None) for problem in problems]
    monkeypatch.setattr(fit, "_FOR_CORRECTION", fit._Descent(1, 0.0, 0.0))
    _, fitted = fit.fit_models(trials, replace(CARD, card=table.measured_on.split(",")[0]))[kind]
    assert set(fitted.candidates) == {*shipped.candidates, OLD}
    before, after = (model.times([OLD], problems[50], 100) for model in (shipped, fitted))
    assert after == pytest.approx(before, rel=0.02)


def test_too_few_problems_of_a_narrow_kind_count_towards_the_wider_one(monkeypatch):
    monkeypatch.setattr(fit, "_FOR_FORMULA", fit._Descent(1, 0.0, 0.0))
    trials = [Trial(Problem(m, 512, 512), {OLD: 10.0}, {}, OLD, None) for m in range(115, 140)]
    assert list(fit.fit_models(trials, CARD)) == ["dense"]


@pytest.mark.gpu
@pytest.mark.sm90
def test_a_wrong_configuration_is_rejected(monkeypatch):
    honest = Workload.ours

    def ours(work, config=None):
        call = honest(work, config)
        return (lambda i: call(i).roll(1, dims=0)) if config == OLD else call

    monkeypatch.setattr(Workload, "ours", ours)
    result = search.run_trial(Problem(8, 4096, 4096), current_target("a test"), [OLD, NEW], Timer())
    assert result.wrong == (OLD,) and OLD not in result.screened


@pytest.mark.gpu
@pytest.mark.sm90
def test_a_tuned_table_is_used(tmp_path, table_file):
    poor = "[[rule]]\nm = 24\nconfig = { tile = [256, 128] }"
    fp8gemm.load_table(table_file(poor))
    fp8gemm.tune([(24, 1024, 4096)], tmp_path / "mine.toml")
    fp8gemm.load_table(tmp_path / "mine.toml")
    choice = fp8gemm.explain(24, 1024, 4096)
    assert (choice.file, choice.rule) == (str(tmp_path / "mine.toml"), 1)
    assert torch.cuda.get_device_name() in choice.measured_on
    exact_case(24, 1024, 4096, ACCURATE, "cuda").check()
