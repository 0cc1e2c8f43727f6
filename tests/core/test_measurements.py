"""The tables' choices, held against timings that were recorded on a GPU."""

import math
from pathlib import Path
from statistics import geometric_mean

import fp8gemm
from fp8gemm._core.dispatch import choose, fusion_pays
from fp8gemm._tools.tune.journal import read_measurements
from fp8gemm._tools.tune.run import refit

FOLDER = Path(__file__).parents[2] / "measurements"
H200, H100 = (FOLDER / f"{card}_unseen.jsonl.xz" for card in ("h200", "h100"))


def time_of_choice(trial, target):
    """A choice that was not timed counts as the worst."""
    chosen = choose(trial.problem, target).config
    alike = [
        time
        for config, time in trial.screened.items()
        if all(config[f] == chosen[f] for f in chosen if f not in ("raster", "swizzle"))
    ]
    return min(alike, default=max(trial.screened.values()))


def regrets(path, most_rows=math.inf):
    """The choice's time over the best one's."""
    target, trials = read_measurements([path])
    return [
        time_of_choice(trial, target) / min(trial.screened.values())
        for trial in trials
        if trial.problem.m <= most_rows
    ]


def test_the_shipped_choices_are_near_the_best():
    few, many = regrets(H200, most_rows=128), regrets(H100)  # Only the H100 timed the wider tiles.
    assert len(few + many) >= 60 and max(map(geometric_mean, (few, many))) < 1.04


def test_most_calls_that_torch_wins_are_handed_back_and_nothing_is_lost_by_it():
    target, trials = read_measurements([FOLDER / "h100_many_rows.jsonl.xz"])
    speeds = {True: [], False: []}
    for trial in trials:
        if trial.problem.variant.recipe == "tensorwise":
            speed = trial.torch_time / time_of_choice(trial, target)
            speeds[choose(trial.problem, target).torch_is_faster].append(speed)
    caught, missed = (sum(speed < 0.97 for speed in speeds[back]) for back in (True, False))
    assert caught > missed and geometric_mean(speeds[True]) < 1 < geometric_mean(speeds[False])


def test_a_table_is_refitted_without_a_gpu(tmp_path):
    refit([H200], path := tmp_path / "refitted.toml")
    fp8gemm.load_table(path)
    target, (trial, *_) = read_measurements([H200])
    assert Path(choose(trial.problem, target).file).name == path.name
    assert geometric_mean(regrets(H200)) < 1.08


def test_an_activation_is_fused_where_that_pays():
    target, trials = read_measurements([FOLDER / "h200_fusion.jsonl.xz"])
    lost = []
    for trial in trials:
        fused, apart = min(trial.finalists.values()), trial.apart_time
        lost.append((fused if fusion_pays(trial.problem, target)[0] else apart) / min(fused, apart))
    assert geometric_mean(lost) < 1.01 and max(lost) < 1.25
    assert geometric_mean(regrets(FOLDER / "h200_fusion.jsonl.xz")) < 1.02
