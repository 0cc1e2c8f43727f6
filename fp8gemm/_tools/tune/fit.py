"""Fits cost models to measurements, so that a table also serves shapes that were never timed."""

from __future__ import annotations

import functools
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._core.config import Config
from ..._core.dispatch.choice import plain_time
from ..._core.dispatch.cost_model import (
    COEFFICIENTS,
    MAX_CORRECTION,
    SHARE_COEFFICIENTS,
    WELL_KNOWN,
    CostModel,
    favourites,
    predict,
    share_terms,
)
from ..._core.dispatch.layers import shipped_tables
from ..._core.dispatch.quantities import NAMES, columns_of, quantities
from ..._core.dispatch.table import ANY_SIZE, Condition
from ..._core.kernels.instance import Kernel
from ..._core.kernels.target import Target
from ..._core.problem import GROUPINGS, RECIPES, Problem, Variant
from ..._formats.granularities import MICRO_BLOCKS
from .journal import Trial
from .selection import NOISE, worthwhile

_FEWEST_FOR_FORMULA, _FEWEST_FOR_CORRECTION = 20, 100  # Problems.
_HIDDEN_UNITS = 64
_BATCH = 96
_TIE = 0.02  # Predictions this close count as equal.
_DOUBT = 1.03
_Words = dict[str, tuple[str, ...]]
_Weights = dict[str, tuple[float, ...]]
_PLAIN: _Words = {
    "recipe": tuple(r for r in RECIPES if r not in MICRO_BLOCKS),
    "epilogue": ("plain",),
}
_ROUNDING: _Words = {"recipe": ("mxfp4",), "accumulation": ("fast",)}
_DENSE: _Words = {"grouping": ("none",)}
_EXPERTS: _Words = {"grouping": ("m",)}
_SEGMENTS: _Words = {"blocks": ("1x128-128x128",)}
_MICROSCALED: _Words = {"recipe": tuple(MICRO_BLOCKS)}
# A problem belongs to the first kind that has enough of its like.
_KINDS = {
    "rounded tokens": Condition({"m": (33, ANY_SIZE[1])}, _ROUNDING | _DENSE),
    "microscaled": Condition(words=_MICROSCALED | _DENSE),
    "many rows": Condition({"m": (129, ANY_SIZE[1])}, _PLAIN | _DENSE),
    "dense": Condition(words=_PLAIN | _DENSE),
    "experts": Condition(words=_SEGMENTS | _EXPERTS | {"epilogue": ("plain",)}),
    "grouped": Condition(words=_PLAIN | {"grouping": GROUPINGS[1:]}),
    **{
        f"{epilogue} {name} experts": Condition(words=words | _EXPERTS | {"epilogue": (epilogue,)})
        for name, words in (
            ("rounded", _ROUNDING),
            ("microscaled", _MICROSCALED | {"a_dtype": ("bf16",)}),
        )
        for epilogue in ("plain", "gated")
    },
    "gated": Condition(words={"epilogue": ("gated",)} | _DENSE),
    # With fewer rows the gate, whose tiles are tall, never wins.
    "gated experts": Condition(
        {"m": (20, ANY_SIZE[1])}, _SEGMENTS | _EXPERTS | {"epilogue": ("gated",)}
    ),
    "activated": Condition(words={"epilogue": ("activated",)}),
}


class _Descent(NamedTuple):
    steps: int
    rate: float
    decay: float


_FOR_FORMULA, _FOR_CORRECTION = _Descent(600, 0.02, 0.02), _Descent(12000, 0.01, 0.1)


def fit_models(trials: Sequence[Trial], target: Target) -> dict[str, tuple[Condition, CostModel]]:
    """By name, a model for each kind of problem of which there are enough. It serves all types."""
    models = {}
    for name, kind in _KINDS.items():
        own = [trial for trial in trials if kind.matches(trial.problem)]
        if len(own) >= _FEWEST_FOR_FORMULA:
            start = _shipped_start(target, min(trial.problem for trial in own))
            candidates = {*candidates_for(own, target), *(start.candidates if start else ())}
            (model,) = fit_for_cards([own], sorted(candidates, key=config_order), target, start)
            models[name] = kind, with_fused_share(model, own, target)
            trials = [trial for trial in trials if not kind.matches(trial.problem)]
    return models


def fit_for_cards(
    cards: Sequence[Sequence[Trial]],
    candidates: Sequence[Config],
    target: Target,
    start: CostModel | None = None,
) -> list[CostModel]:
    """A model for each card's trials. They have their own formulas, and learn one correction
    together, in which only the bias is a card's own."""
    generator = torch.Generator().manual_seed(0)
    formulas = [
        start.coefficients if start else _fit_formula(_Measurements([own], target), generator)
        for own in cards
    ]
    corrections: Sequence[Mapping[str, Sequence[float]]]
    corrections = [start.correction if start else {}] * len(cards)
    if sum(map(len, cards)) >= _FEWEST_FOR_CORRECTION:
        models = [CostModel(tuple(candidates), formula) for formula in formulas]
        filled = [_with_untimed(*pair, target) for pair in zip(cards, models, strict=True)]
        corrections = _fit_correction(_Measurements(filled, target), formulas, start, generator)
    return [
        CostModel(tuple(candidates), formula, correction, coarse_m=True)
        for formula, correction in zip(formulas, corrections, strict=True)
    ]


def best_estimates(trial: Trial) -> dict[Config, float]:
    """The finalists were timed again, more carefully but at another temperature."""
    again = {config: time for config, time in trial.finalists.items() if config in trial.screened}
    drift = statistics.median([trial.screened[c] / time for c, time in again.items()] or [1])
    return {
        c: (time + 2 * drift * again[c]) / 3 if c in again else time
        for c, time in trial.screened.items()
    }


def _with_untimed(trials: Sequence[Trial], model: CostModel, target: Target) -> list[Trial]:
    """A new formula has favourites that the one which chose what to time had not. They count as
    a little slower than it says, or the correction would be free to prefer them."""

    @functools.cache
    def legal(variant: Variant) -> list[Config]:
        return [c for c in model.candidates if not target.arch.why_illegal(c, variant)]

    def filled(trial: Trial) -> Trial:
        configs = legal(trial.problem.variant) or list(trial.screened)
        times = model.times(configs, trial.problem, target.sm_count)
        predicted = model.times(tuple(trial.screened), trial.problem, target.sm_count)
        factor = _DOUBT * statistics.median([*trial.screened.values()] / predicted)
        untimed = {configs[i]: factor * times[i] for i in favourites(times, WELL_KNOWN)}
        return replace(trial, screened=untimed | trial.screened)

    return [filled(trial) for trial in trials]


def _shipped_start(target: Target, problem: Problem) -> CostModel | None:
    """The corrected model from the same card, if any. It knows shapes that this run did not."""
    for table in shipped_tables(target.arch.name):
        for condition, model in table.models:
            if condition.matches(problem) and f"{target.card}," in (table.measured_on or ""):
                return model if model.correction else None
    return None


def with_fused_share(model: CostModel, trials: Sequence[Trial], target: Target) -> CostModel:
    """Problems count most where the two ways are close."""
    rows = []
    for trial in trials:
        if trial.apart_time and (plain := plain_time(problem := trial.problem, target)):
            legal = [c for c in model.candidates if not target.arch.why_illegal(c, problem.variant)]
            time = model.times(legal, problem, target.sm_count).min()
            share = np.log(min(trial.finalists.values()) / trial.apart_time)
            rows.append(np.array([*share_terms(problem, time, plain), share]) / (0.1 + abs(share)))
    if len(rows) < _FEWEST_FOR_FORMULA:
        return model
    found = np.exp(np.linalg.lstsq(np.array(rows)[:, :-1], np.array(rows)[:, -1])[0])
    share_by = dict(zip(SHARE_COEFFICIENTS, _rounded(torch.tensor(found)), strict=True))
    return replace(model, coefficients={**model.coefficients, **share_by})


def _fit_formula(data: _Measurements, generator: torch.Generator) -> dict[str, float]:
    prior = torch.tensor(list(COEFFICIENTS.values()), dtype=torch.float64)
    shifts = torch.zeros(len(prior), requires_grad=True)

    def formula(rows: Tensor) -> Tensor:
        coefficients = dict(zip(COEFFICIENTS, prior * shifts.exp(), strict=True))
        work = {name: values[rows] for name, values in data.work.items()}
        return torch.as_tensor(predict(work, coefficients)).log().float()

    data.descend(formula, [shifts], _FOR_FORMULA, generator)
    return dict(zip(COEFFICIENTS, _rounded(prior * shifts.exp()), strict=True))


def _fit_correction(
    data: _Measurements,
    formulas: Sequence[Mapping[str, float]],
    start: CostModel | None,
    generator: torch.Generator,
) -> list[_Weights]:
    by_card = torch.stack([predict(data.work, {**COEFFICIENTS, **own}) for own in formulas])
    formula = by_card[data.cards, torch.arange(len(data.cards))].log().float()
    inputs = torch.stack([data.work[name].log1p() for name in NAMES], dim=-1).float()
    mean, spread = inputs.mean(dim=(0, 1)), inputs.std(dim=(0, 1))
    scale = torch.where(spread > 1e-4, 1 / spread, 0)
    inputs = (inputs - mean) * scale
    if start is not None:
        raw = torch.tensor(start.hidden_weights).float()
        bias, output = (torch.tensor(start.correction[name]) for name in ("bias", "output"))
        first = [raw * spread[:, None], bias + mean @ raw, 3 * output]
    else:
        shapes = ((len(NAMES), _HIDDEN_UNITS), (_HIDDEN_UNITS,), (_HIDDEN_UNITS,))
        first = [0.1 * torch.randn(shape, generator=generator) for shape in shapes]
    weights, bias, output = (values.requires_grad_() for values in first)
    shifts = torch.zeros(len(formulas), 1, len(bias), requires_grad=True)

    def corrected(rows: Tensor) -> Tensor:
        hidden = (inputs[rows] @ weights + bias + shifts[data.cards[rows]]).tanh()
        return formula[rows] + MAX_CORRECTION * (hidden @ output / 3).tanh()

    data.descend(corrected, [weights, bias, shifts, output], _FOR_CORRECTION, generator)
    raw = weights * scale[:, None]  # For inputs as they come, without the normalisation.
    named = {name: _rounded(row) for name, row in zip(NAMES, raw, strict=True) if row.any()}
    return [
        {**named, "bias": _rounded(bias + shift[0] - mean @ raw), "output": _rounded(output / 3)}
        for shift in shifts
    ]


def candidates_for(trials: Sequence[Trial], target: Target) -> set[Config]:
    """What came close to winning, among tiles that each gain clearly more than the noise."""

    def tile(_: Problem, config: Config) -> Kernel:
        return Kernel.serving(target.arch, Variant(), config)

    timings = {trial.problem: best_estimates(trial) for trial in trials}
    tiles = worthwhile(timings, tile, (), 3 * NOISE)
    close: Counter[Config] = Counter()
    for problem, times in timings.items():
        kept = {config: time for config, time in times.items() if tile(problem, config) in tiles}
        close.update(
            config for config, time in kept.items() if time < (1 + NOISE) * min(kept.values())
        )
    return {config for config, count in close.items() if count > len(timings) // 400}


def config_order(config: Config) -> tuple[object, ...]:
    return config.family, not config.transposed, config.schedule, config.tile, str(config)


def _rounded(values: Tensor) -> tuple[float, ...]:
    return tuple(float(f"{value:.4g}") for value in values.tolist())


class _Measurements:
    """Quantities and logarithms of times, as (problem, configuration) tensors with padding."""

    def __init__(self, cards: Sequence[Sequence[Trial]], target: Target) -> None:
        self.cards = torch.tensor([number for number, own in enumerate(cards) for _ in own])
        trials = [trial for own in cards for trial in own]
        timings = [best_estimates(trial) for trial in trials]
        width = max(map(len, timings))
        rows = [
            quantities(columns_of(((*times,) * width)[:width]), trial.problem, target.sm_count)
            for trial, times in zip(trials, timings, strict=True)
        ]
        self.work = {name: torch.tensor(np.stack([row[name] for row in rows])) for name in NAMES}
        self._times = torch.tensor([([*times.values()] * width)[:width] for times in timings]).log()
        self._real = torch.arange(width) < torch.tensor([*map(len, timings)])[:, None]
        self._regret = (self._times - self._times.amin(dim=1, keepdim=True)).clamp(max=1)
        # What matters is telling the good configurations apart.
        self._weight = (-4 * self._regret).masked_fill(~self._real, -torch.inf).softmax(dim=1)

    @torch.enable_grad()
    def descend(
        self,
        model: Callable[[Tensor], Tensor],
        parameters: list[Tensor],
        descent: _Descent,
        generator: torch.Generator,
    ) -> None:
        steps, rate, decay = descent
        optimiser = torch.optim.AdamW(parameters, lr=rate, weight_decay=decay)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
        for _ in range(steps):
            rows = torch.randint(len(self._times), (_BATCH,), generator=generator)
            optimiser.zero_grad()
            self._loss(model(rows), rows).backward()
            optimiser.step()
            schedule.step()

    def _loss(self, predicted: Tensor, rows: Tensor) -> Tensor:
        """The error within a problem, a little of the error common to it, and the time lost."""
        error, weight = predicted - self._times[rows], self._weight[rows]
        common = (weight * error).sum(dim=1, keepdim=True)
        choice = (-predicted / _TIE).masked_fill(~self._real[rows], -torch.inf).softmax(dim=1)
        terms = (
            weight * ((error - common).abs() + 0.1 * common.abs())
            + 0.5 * choice * self._regret[rows]
        )
        return terms.sum(dim=1).mean()
