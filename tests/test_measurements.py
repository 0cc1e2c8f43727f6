"""The tables' choices, held against timings that were recorded on a GPU."""

from pathlib import Path
from statistics import geometric_mean

import fp8gemm
from fp8gemm._dispatch import choose
from fp8gemm._tools.tune.journal import read_measurements
from fp8gemm._tools.tune.run import refit

RECORDED = sorted((Path(__file__).parent.parent / "measurements").glob("h200_*.xz"))


def regrets():
    """The choice's time over the best one's. A choice that was not timed counts as the worst."""
    target, trials = read_measurements(RECORDED)
    for trial in trials:
        chosen = choose(trial.problem, target).config
        alike = [
            time
            for config, time in trial.screened.items()
            if all(config[f] == chosen[f] for f in chosen if f not in ("raster", "swizzle"))
        ]
        yield min(alike, default=max(trial.screened.values())) / min(trial.screened.values())


def test_the_shipped_choices_are_near_the_best():
    found = list(regrets())
    assert len(found) >= 60 and geometric_mean(found) < 1.04


def test_a_table_is_refitted_without_a_gpu(tmp_path):
    refit(RECORDED, path := tmp_path / "refitted.toml")
    fp8gemm.load_table(path)
    target, (trial, *_) = read_measurements(RECORDED)
    assert Path(choose(trial.problem, target).file).name == path.name
    assert geometric_mean(regrets()) < 1.08
