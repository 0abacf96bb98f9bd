"""Plots of a run: the times of each suite, and the margin of each target."""

from collections.abc import Sequence
from math import isnan
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from benchmarks.report import SuiteRun


def _create_axes(labels: Sequence[str], quantity: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(11, 1.4 + 0.27 * len(labels)), layout="constrained")
    axes = figure.subplots(subplot_kw={"xscale": "log", "xlabel": quantity, "axisbelow": True})
    axes.set_yticks(range(len(labels)), [label.replace("`", "") for label in labels], parse_math=False)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.grid(color="0.9")
    return figure, axes


def plot_times(run: SuiteRun, output_directory: Path) -> None:
    """Implementations without a time are listed at the right."""
    names = list(dict.fromkeys(r.benchmark for r in run.measurements))
    figure, axes = _create_axes(names, "seconds")
    for k, label in enumerate(dict.fromkeys(r.implementation for r in run.measurements)):
        timed = [r for r in run.measurements if r.implementation == label and r.status == "ok"]
        rows = [names.index(r.benchmark) for r in timed]
        axes.plot([r.seconds for r in timed], rows, "osD^vP*X"[k % 8], label=label, fillstyle="none", mew=1.5)
    for row, name in enumerate(names):
        failed = [
            f"{r.implementation} {r.status}" for r in run.measurements if r.benchmark == name and r.status != "ok"
        ]
        axes.text(1.01, row, ", ".join(failed), transform=axes.get_yaxis_transform(), va="center", size=8)
    figure.legend(loc="outside upper center", ncols=6, frameon=False)
    if any(r.status == "ok" for r in run.measurements):  # a logarithmic axis needs a value
        figure.savefig(output_directory / f"{run.name}.png")


def plot_targets(runs: Sequence[SuiteRun], output_directory: Path) -> None:
    if targets := [target for run in runs for target in run.targets if not isnan(target.margin)]:
        labels = [f"{target.name}: {target.reference}".removesuffix(": ") for target in targets]
        figure, axes = _create_axes(labels, "margin over the target; the labels are the measured values")
        colours = ["tab:blue" if target.outcome == "met" else "tab:red" for target in targets]
        bars = axes.barh(range(len(targets)), [target.margin - 1 for target in targets], left=1, color=colours)
        axes.bar_label(bars, [target.measured.split(", but")[0] for target in targets], padding=3, size=8)
        axes.use_sticky_edges = False
        axes.margins(x=0.15)
        axes.axvline(1, color="black", linewidth=0.8)
        figure.savefig(output_directory / "targets.png")
