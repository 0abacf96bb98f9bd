"""The figures that --plot, --plot-residuals and --plot-means write."""

import warnings
from pathlib import Path
from typing import Any

from conegauss import plot
from conegauss.cli.inference import InferenceOptions
from conegauss.cli.messages import print_message
from conegauss.cli.reports import get_covariance
from conegauss.errors import InputError
from conegauss.plot.canvas import import_matplotlib
from conegauss.plot.trees import get_tree_size
from conegauss.results import Fit
from conegauss.utils.files import check_writable, replace_atomically

SUFFIXES = (".png", ".svg", ".pdf")


def check_paths(paths: dict[str, str], output: str | None) -> None:
    """Check the files of the plotting options in `paths`, before the fit."""
    import_matplotlib()
    used = {} if output is None else {Path(output).resolve(): "--output"}
    for option, path in paths.items():
        if (other := used.setdefault(Path(path).resolve(), option)) != option:
            raise InputError(f"{option} and {other} both name {path}; give each its own file")
        check_writable(path)
        if Path(path).suffix.lower() not in SUFFIXES:
            raise InputError(f"cannot tell the format of {path}; end the name in {', '.join(SUFFIXES)}")


def write_figures(fit: Fit, paths: dict[str, str], inference: InferenceOptions) -> None:
    draw = {
        "--plot": lambda: _draw_covariance(fit),
        "--plot-residuals": lambda: plot.residuals(fit, figure=_create_figure(11, 3.6)),
        "--plot-means": lambda: plot.marginal_means(fit, figure=_create_figure(6.4, 4), **inference.means_arguments),
    }
    # All are drawn first, so that an error in one leaves no file of another.
    for path, figure in {path: draw[option]() for option, path in paths.items()}.items():
        with warnings.catch_warnings(record=True) as caught, replace_atomically(path) as temporary:
            figure.savefig(temporary, dpi=130)
        # Matplotlib warns once for each character that its font lacks.
        for warning in caught[:1]:
            print_message("note", f"{path}: {warning.message}")


def _create_figure(width: float, height: float) -> Any:
    return import_matplotlib().figure.Figure(figsize=(width, height), layout="constrained")


def _draw_covariance(fit: Fit) -> Any:
    has_tree = hasattr(fit, "newick")
    heights = [7.2 if get_covariance(fit).dtype.kind == "c" else 3.6, *([get_tree_size(fit)[1]] if has_tree else [])]
    figure = _create_figure(11, sum(heights))
    panels = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    plot.heatmaps(fit, figure=panels[0])
    if has_tree:
        plot.tree(fit, figure=panels[1])
    return figure
