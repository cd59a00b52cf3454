"""Draws scores against epsilon. Usage: python -m benchmarks.epsilon_plot OUT.png TITLE=COMPARISON,COMPARISON..."""

import json
import sys
from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure


def point(comparison: Path) -> tuple[float, float, float]:
    """Its epsilon, and the sites' mean alone and federated. Reports count by their findings."""
    epsilon = json.loads((comparison / "run.json").read_text())["settings"]["privacy"].get("epsilon")
    clients = json.loads((comparison / "compare.json").read_text())["clients"].values()
    scores = [client.get("findings_F1") or client for client in clients]
    return epsilon or float("inf"), fmean(s["alone"] for s in scores), fmean(s["federated"] for s in scores)


def main(out: str, *panels: str) -> None:
    figure = Figure(figsize=(3 * len(panels), 2.6), layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        title, _, folders = panel.partition("=")
        epsilons, alone, federated = zip(*sorted(point(Path(one)) for one in folders.split(",")), strict=True)
        names = [f"{epsilon:g}".replace("inf", "no noise") for epsilon in epsilons]
        axes.plot(names, federated, "o-", label="federated")
        axes.plot(names, alone, "--", color="grey", label="alone")
        axes.set(title=title, xlabel="epsilon")
        print(title, *(f"{n}: {a:.1f} > {f:.1f}" for n, a, f in zip(names, alone, federated, strict=True)), sep="\n  ")
    axes.legend()
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    main(*sys.argv[1:])
