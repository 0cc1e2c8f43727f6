"""The tables' choices, held against timings that were recorded on a GPU."""

import itertools
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from statistics import geometric_mean, median

import fit_tables
import pytest
from sweeping import table_choice

import fp8gemm
from fp8gemm._core.dispatch import choose, fusion_pays
from fp8gemm._core.dispatch.choice import WeightsKey, entry_for
from fp8gemm._tools.tune.journal import read_measurements
from fp8gemm._tools.tune.run import refit

RELEASED = Path(__file__).parents[1] / "data" / "tuner_2.measurements.xz"  # From an H200.
each_card = pytest.mark.parametrize("card", fit_tables.TABLES)


def time_of_choice(trial, target):
    """A choice that was not timed counts as the worst."""
    return trial.screened.get(table_choice(trial.problem, target), max(trial.screened.values()))


def regret(trials, target):
    """The choice's time over the best one's."""
    return geometric_mean(time_of_choice(t, target) / min(t.screened.values()) for t in trials)


def regret_among_timed(trials, target):
    """For measurements from before some of today's candidates, which say nothing about those."""

    def time(trial):
        entry = entry_for(WeightsKey.of(trial.problem, target), trial.problem.m)
        timed = [config for config in entry.configs if config in trial.screened]
        return trial.screened[entry.model.best(timed, trial.problem, target.sm_count)]

    return geometric_mean(time(trial) / min(trial.screened.values()) for trial in trials)


def test_the_shipped_choices_are_near_the_best_on_released_measurements():
    target, trials = read_measurements([RELEASED])
    assert len(trials) == 60 and regret_among_timed(trials, target) < 1.02


@each_card
def test_choices_are_near_the_best_on_products_that_the_fit_never_saw(card):
    regrets = fit_tables.held_out_regrets(card)
    assert max(regrets["dense"], regrets["many rows"]) < 1.03 and max(regrets.values()) < 1.05
    target, trials = fit_tables.products(card)
    held_out = fit_tables.by_model(trials[:: fit_tables.HELD_OUT], fit_tables.shipped_models())
    assert max(regret(held_out[name], target) for name in ("dense", "many rows")) < 1.04


@each_card
def test_products_beyond_the_sweeps_get_what_suited_the_largest_in_them(card):
    target, _ = fit_tables.products(card)
    by_variant = defaultdict(list)
    for trial in (t for each in fit_tables.TABLES for t in fit_tables.products(each)[1]):
        if (variant := trial.problem.variant).grouping == "none" and trial.problem.m >= 1024:
            by_variant[variant].append(trial)
    sizes = itertools.product((4096, 16384, 131072), (8192, 28672, 128256), (1024, 4096, 65536))
    for (m, n, k), trials in itertools.product(sizes, by_variant.values()):
        largest = sorted(trials, key=lambda trial: trial.problem.flops)[-30:]
        chosen = table_choice(problem := replace(largest[0].problem, m=m, n=n, k=k), target)
        timed = [trial.screened for trial in largest if chosen in trial.screened]
        assert median(times[chosen] / min(times.values()) for times in timed) < 1.25, problem


@each_card
def test_choices_for_experts_are_near_the_best(card):
    target, _ = fit_tables.products(card)
    assert geometric_mean(layer.regret(target) for layer in fit_tables.layers(card)[::5]) < 1.03


@each_card
def test_each_card_gets_its_own_table(card):
    target, trials = fit_tables.products(card)
    assert Path(choose(trials[0].problem, target).file).name == fit_tables.TABLES[card].name


@each_card
def test_calls_are_handed_back_where_torch_wins_on_the_whole(card):
    (target, trials), speeds = fit_tables.products(card), {True: [], False: []}
    for trial in (trial for trial in trials if trial.torch_time):
        ours = time_of_choice(trial, target)
        speeds[choose(trial.problem, target).torch_is_faster].append(trial.torch_time / ours)
    assert geometric_mean(speeds[True]) < 1 < geometric_mean(speeds[False])


def test_a_table_is_refitted_without_a_gpu(tmp_path):
    refit([RELEASED], path := tmp_path / "refitted.toml")
    fp8gemm.load_table(path)
    target, trials = read_measurements([RELEASED])
    assert Path(choose(trials[0].problem, target).file).name == path.name
    assert regret_among_timed(trials, target) < 1.02


@each_card
def test_an_activation_is_fused_where_that_pays(card):
    (target, trials), lost = fit_tables.products(card), []
    trials = [trial for trial in trials if trial.apart_time]
    for trial in trials:
        fused, apart = min(trial.finalists.values()), trial.apart_time
        lost.append((fused if fusion_pays(trial.problem, target)[0] else apart) / min(fused, apart))
    assert geometric_mean(lost) < 1.01 and max(lost) < 1.25
    assert regret(trials, target) < 1.02
