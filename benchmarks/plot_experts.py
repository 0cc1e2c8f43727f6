"""Draws what experts.py printed: `python benchmarks/plot_experts.py experts.csv experts.png`."""

import csv
import sys
from collections import defaultdict

from matplotlib.figure import Figure


def main(source: str, target: str) -> None:
    times: dict[tuple[str, ...], dict[int, dict[str, float]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    with open(source, newline="") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        line = times[row["recipe"], row["model"], row["routing"]]
        line[int(row["tokens"])][row["contender"]] = float(row["us"])
    recipes, models = (list(dict.fromkeys(key[i] for key in times)) for i in range(2))

    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(
        f"Speed relative to the fastest peer, {rows[0]['gpu']} (dashed: skewed routing)"
    )
    panels = figure.subplots(1, len(recipes), sharey=True, squeeze=False)[0]
    for (recipe, model, routing), line in times.items():
        ours = [contenders.pop("fp8gemm") for contenders in line.values()]
        speeds = [min(peers.values()) / us for peers, us in zip(line.values(), ours, strict=True)]
        style, label = ("o-", model) if routing == "even" else ("--", None)
        axes = panels[recipes.index(recipe)]
        axes.semilogx(list(line), speeds, style, color=f"C{models.index(model)}", label=label)
    for axes, recipe in zip(panels, recipes, strict=True):
        axes.axhline(1, color="black", linewidth=0.6)
        axes.set(title=recipe, xlabel="tokens")
        axes.legend(frameon=False, fontsize=8)
    figure.savefig(target, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
