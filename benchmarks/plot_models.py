"""Draws what models.py printed: `python benchmarks/plot_models.py models.csv models.png`."""

import csv
import sys
from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure

COLOURS = {"fp8gemm rowwise": "C0", "fp8gemm blockwise": "C9", "torchao": "0.7"}
BAR = 0.27


def main(source: str, target: str) -> None:
    times: dict[str, dict[str, float]] = defaultdict(dict)
    with open(source, newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        times[row["contender"]][row["model"]] = float(row["ms"])
    models = list(times["bf16 eager"])
    series = {name: np.array([own[model] for model in models]) for name, own in times.items()}
    series["bf16 compiled"] = np.minimum(series["bf16 compiled"], series["bf16 eager"])

    figure = Figure(figsize=(12, 3.6), layout="constrained")
    figure.suptitle(f"Speed relative to bf16, {rows[0]['gpu']}")
    for way, axes in zip(("eager", "compiled"), figure.subplots(1, 2, sharey=True), strict=True):
        names = [name for name in COLOURS if f"{name} {way}" in series]
        for place, name in enumerate(names):
            middles = np.arange(len(models)) + BAR * (place - (len(names) - 1) / 2)
            speeds = series[f"bf16 {way}"] / series[f"{name} {way}"]
            axes.bar(middles, speeds, BAR, color=COLOURS[name], label=name)
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set(title=way, xticks=range(len(models)), xticklabels=models)
    axes.legend(frameon=False, fontsize=8, ncols=3)
    figure.savefig(target, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
