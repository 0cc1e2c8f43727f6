"""Fits the cost models of Hopper's tables to `measurements/`, and prints what their choices lose.

It needs no GPU. Rules stay as they are, and each model keeps its conditions.
"""

import argparse
import functools
import statistics
import tomllib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import expert_trials
import torch
from sweeping import table_choice

from fp8gemm._core.config import Config
from fp8gemm._core.dispatch.cost_model import CostModel
from fp8gemm._core.dispatch.layers import shipped_tables
from fp8gemm._core.dispatch.table import Condition, Table
from fp8gemm._core.dispatch.table_file import read_table
from fp8gemm._core.dispatch.table_writer import write_table
from fp8gemm._core.kernels.target import Target
from fp8gemm._support import paths, settings
from fp8gemm._tools.tune import fit
from fp8gemm._tools.tune.journal import Trial, read_measurements

MEASUREMENTS = Path(__file__).parents[1] / "measurements"
TABLES = {"h100": paths.TABLES / "sm90.toml", "h200": paths.TABLES / "sm90_h200.toml"}
# Each card has its own. The others are fitted to both cards alike, and are in the first table.
BY_CARD = ("many rows", "dense", "gated", "activated")
HELD_OUT = 11  # One product in so many is kept from the fit, to judge it by.
# It hardly ever wins, and ptxas moves its descriptors between its MMAs.
NOT_FOR_EXPERTS = (128, 80, 128)
FIRST_MODEL = "[[model]]"

Models = dict[str, tuple[Condition, CostModel]]


@functools.cache
def products(card: str) -> tuple[Target, list[Trial]]:
    return read_measurements([MEASUREMENTS / f"{card}_products.jsonl.xz"])


@functools.cache
def layers(card: str) -> list[expert_trials.Swept]:
    return expert_trials.read([MEASUREMENTS / f"{card}_experts.jsonl.xz"])


def shipped_models(card: str = "h100") -> Models:
    entries = tomllib.loads(TABLES[card].read_text(encoding="utf-8"))["model"]
    names = (entry["correction"] for entry in entries)
    return dict(zip(names, read_table(TABLES[card]).models, strict=True))


def by_model(trials: Iterable[Trial], models: Models) -> dict[str | None, list[Trial]]:
    found = defaultdict(list)
    for trial in trials:
        names = (name for name, (kind, _) in models.items() if kind.matches(trial.problem))
        found[next(names, None)].append(trial)
    return found


def trials_to_fit(card: str, models: Models) -> dict[str | None, list[Trial]]:
    own = [trial for place, trial in enumerate(products(card)[1]) if place % HELD_OUT]
    experts = [trial for layer in layers(card) for trial in layer.trials()]
    # The models for experts serve no other groups, and no other model serves experts.
    found = by_model(expert_trials.with_losers(experts), models)
    return by_model(own, models) | {k: v for k, v in found.items() if k and "experts" in k}


def fitted(name: str, old: CostModel, cards: list[list[Trial]], target: Target) -> list[CostModel]:
    """Candidates are chosen anew where the sweeps try more than the tables' own."""
    torch.set_num_threads(1)
    both = [trial for own in cards for trial in own]
    candidates: Sequence[Config] = old.candidates
    if name in ("many rows", "dense") or "experts" in name:
        candidates = sorted(fit.candidates_for(both, target), key=fit.config_order)
    if name == "experts":
        candidates = [config for config in candidates if config.tile != NOT_FOR_EXPERTS]
    return fit.fit_for_cards(cards if name in BY_CARD else [both], candidates, target)


def write(card: str, models: Models) -> None:
    path, arch = TABLES[card], products(card)[0].arch
    rules = path.read_text(encoding="utf-8").partition(FIRST_MODEL)[0]
    write_table(path, Table(path.name, arch, models=tuple(models.values())), list(models))
    written = path.read_text(encoding="utf-8").partition(FIRST_MODEL)[2]
    path.write_text(rules + FIRST_MODEL + written, encoding="utf-8")
    shipped_tables.cache_clear()
    settings.count("table_version", 1)


def regret(trial: Trial, target: Target) -> float:
    """The tables' choice over the best. One that was not timed counts as the median."""
    chosen = table_choice(trial.problem, target)
    times = trial.screened.values()
    return trial.screened.get(chosen, statistics.median(times)) / min(times)


def held_out_regrets(card: str) -> dict[str | None, float]:
    target, trials = products(card)
    return {
        name: statistics.geometric_mean(regret(trial, target) for trial in own)
        for name, own in by_model(trials[::HELD_OUT], shipped_models()).items()
    }


def report() -> None:
    for card in TABLES:
        regrets = held_out_regrets(card)
        regrets["experts"] = statistics.geometric_mean(
            layer.regret(products(card)[0]) for layer in layers(card)
        )
        print(card, *(f"{name} {share:.3f}" for name, share in regrets.items()), sep="\n  ")
    for bits in (8, 4):
        found = expert_trials.direct_costs([each for c in TABLES for each in layers(c)], bits)
        print(f"{bits} bits: {{}}, {{:.3f}} of the best time".format(*found))


def main() -> None:
    old, target = shipped_models(), products("h100")[0]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=old, default=list(old))
    wanted = parser.parse_args().models
    trials = {card: trials_to_fit(card, old) for card in TABLES}
    with ProcessPoolExecutor() as pool:
        fits = {
            name: pool.submit(fitted, name, model, [own[name] for own in trials.values()], target)
            for name, (_, model) in old.items()
            if name in wanted
        }
    for place, card in enumerate(TABLES):
        models = shipped_models(card)
        for name in models.keys() & fits.keys():
            models[name] = models[name][0], fits[name].result()[place]
        write(card, models)  # Whether an activation is fused is fitted to the plain models.
        for name, (condition, model) in models.items():
            own = [t for c in ([card] if name in BY_CARD else TABLES) for t in trials[c][name]]
            models[name] = condition, fit.with_fused_share(model, own, products(card)[0])
        write(card, models)
    report()


if __name__ == "__main__":
    main()
