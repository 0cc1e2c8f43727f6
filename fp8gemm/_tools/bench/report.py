"""Benchmark results as a table by band, as CSV and as a plot."""

from __future__ import annotations

import csv
import io
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

from rich.table import Table
from rich.text import Text

from ..._core.problem import Variant
from ..._support.files import write_text
from ..._support.words import as_cell, printable
from . import peers
from .measure import OURS, OURS_PLAIN, Result

_CONTENDERS = (OURS, OURS_PLAIN, *peers.NAMES)


def _label(variant: Variant) -> str:
    return str(variant).removesuffix(", e4m3 x e4m3 -> bf16")


def _speeds(results: Sequence[Result], name: str) -> list[float]:
    """The fastest peer's time over this contender's, or the floor's, wherever both exist."""
    times = ((r.fastest_peer, r.floor if name == "floor" else r.times.get(name)) for r in results)
    return [peer / time for peer, time in times if peer and time]


def _by_band(results: Sequence[Result]) -> dict[tuple[str, str], list[Result]]:
    bands: dict[tuple[str, str], list[Result]] = {}
    for result in results:
        bands.setdefault((_label(result.problem.variant), result.band), []).append(result)
    return bands


def band_table(results: Sequence[Result], card: str) -> Table:
    present = [name for name in peers.NAMES if any(name in r.times for r in results)]
    table = Table(
        *(
            "recipe",
            "band",
            "shapes",
            "TFLOP/s",
            OURS,
            "worst",
            "no dep. launch",
            *present,
            "floor",
        ),
        title=f"Speed relative to the fastest peer on {card} (geometric means)",
    )
    for (recipe, band), rows in _by_band(results).items():
        means = [
            f"{geometric_mean(speeds):.3f}" if (speeds := _speeds(rows, name)) else ""
            for name in (OURS, OURS_PLAIN, *present, "floor")
        ]
        worst = f"{min(ours):.3f}" if (ours := _speeds(rows, OURS)) else ""
        rate = geometric_mean(r.problem.flops / r.times[OURS] / 1e6 for r in rows)
        table.add_row(
            recipe,
            Text(printable(band)),
            str(len(rows)),
            f"{rate:.0f}",
            means[0],
            worst,
            *means[1:],
        )
    return table


def write_csv(results: Sequence[Result], path: Path) -> None:
    """The file is also a valid list of shapes."""
    rows = [
        {
            "band": as_cell(r.band),
            **{name: getattr(r.problem, name) for name in ("m", "n", "k", "groups")},
            **asdict(r.problem.variant),
            "floor_us": f"{r.floor:.2f}",
            **{
                f"{name}_us": f"{r.times[name]:.2f}"
                if name in r.times
                else r.failures.get(name, "")
                for name in _CONTENDERS
            },
            "config": r.config,
        }
        for r in results
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_text(path, text.getvalue())


def plot(results: Sequence[Result], card: str, path: Path) -> None:
    from matplotlib.figure import Figure

    bands = _by_band(results)
    recipes = list(dict.fromkeys(recipe for recipe, _ in bands))
    colours = {OURS: "#0b6fb8", "torch": "#8c8c8c", "mslk": "#e39b2d", "deepgemm": "#4ca36b"}
    colours["bf16"] = "#9a6fb0"
    figure = Figure(figsize=(max(4 * len(recipes), 7), 3.6), layout="constrained")
    figure.suptitle(f"Speed relative to the fastest peer, {card}")
    panels = figure.subplots(1, len(recipes), sharey=True, squeeze=False)[0]
    for axes, recipe in zip(panels, recipes, strict=True):
        own = {band: rows for (label, band), rows in bands.items() if label == recipe}
        names = [name for name in colours if all(_speeds(rows, name) for rows in own.values())]
        for index, name in enumerate(names):
            width = 0.8 / len(names)
            places = [band - 0.4 + (index + 0.5) * width for band in range(len(own))]
            heights = [geometric_mean(_speeds(rows, name)) for rows in own.values()]
            bars = axes.bar(places, heights, width, label=name, color=colours[name])
            axes.bar_label(bars, fmt="%.2f", fontsize=7)
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set_xticks(range(len(own)), list(map(printable, own)), parse_math=False)
        axes.set_title(recipe)
        axes.spines[["top", "right"]].set_visible(False)
        if names:
            axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=4, frameon=False)
    figure.savefig(path, dpi=110)
