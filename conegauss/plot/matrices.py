"""Heat maps of a fit."""

from typing import Any

import numpy as np

from conegauss.errors import InputError
from conegauss.plot.canvas import LITERAL_TEXT, format_tick_label, get_figure
from conegauss.results import Fit
from conegauss.utils.labels import Labels

MAX_LABELLED_VARIABLES = 24
SPARSE_TICK_COUNT = 12


def heatmaps(fit: Fit, *, standardize: bool = False, figure: Any = None) -> Any:
    """Plot the estimate Σ and the sample covariance S on one scale, and the residual (Sᵢⱼ − Σᵢⱼ)/√(Σᵢᵢ Σⱼⱼ).

    A complex fit has a second row for the imaginary parts. A pair that was never observed together is grey.

    Parameters
    ----------
    fit : Fit
    standardize : bool, default False
        Divide Σ and S by √(Σᵢᵢ Σⱼⱼ) too, for variables in different units.
    figure : matplotlib.figure.Figure or SubFigure, optional
        The figure to draw on. By default a new one.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from conegauss import plot
    >>> fit = cg.fit(cov=[[2, 1], [1, 3]], structure=cg.CompoundSymmetry())
    >>> [axes.get_title() for axes in plot.heatmaps(fit, figure=Figure()).axes]
    ['estimate', 'sample', 'standardised residual']
    """
    if not isinstance(fit, Fit):
        raise InputError(f"heatmaps takes the result of fit, not {type(fit).__name__}")
    deviations = np.sqrt(fit.covariance.diagonal().real)
    scale = np.outer(deviations, deviations)
    unit = scale if standardize else 1.0
    sample = fit.sample_covariance
    shared = {"estimate": fit.covariance / unit, "sample": sample / unit}
    groups = [shared, {"standardised residual": (sample - fit.covariance) / scale}]
    parts = {", real part": np.real, ", imaginary part": np.imag} if np.iscomplexobj(fit.covariance) else {"": np.real}

    figure = get_figure(figure, 11, 3.6 * len(parts))
    rows = figure.subplots(len(parts), 3, squeeze=False)
    for row, (suffix, part) in zip(rows, parts.items(), strict=True):
        free = list(row)
        for group in groups:
            # The floor keeps a residual of pure rounding error from filling the scale.
            floor = 0.0 if group is shared else 1e-3
            limit = max(floor, *(np.nanmax(np.abs(matrix)) for matrix in group.values()))
            panels = [free.pop(0) for _ in group]
            for axes, (title, matrix) in zip(panels, group.items(), strict=True):
                colours = "RdBu_r" if group is shared else "PuOr_r"
                image = axes.imshow(part(matrix), cmap=colours, vmin=-limit, vmax=limit)
                axes.set_facecolor("0.6")
                axes.set_title(title + suffix, fontsize="medium")
                _label_axes(axes, fit.labels, with_rows=axes is row[0])
            figure.colorbar(image, cax=panels[-1].inset_axes([1.04, 0, 0.05, 1]))
    return figure


def _label_axes(axes: Any, labels: Labels, with_rows: bool) -> None:
    step = 1 if len(labels) <= MAX_LABELLED_VARIABLES else -(-len(labels) // SPARSE_TICK_COUNT)
    ticks = range(0, len(labels), step)
    names = [format_tick_label(labels[k], 20) for k in ticks]
    style = {"fontsize": "small" if len(ticks) <= 12 else "x-small", **LITERAL_TEXT}
    axes.set_xticks(ticks, names, rotation=90 if sum(map(len, names)) > 24 else 0, **style)
    axes.set_yticks(ticks, names if with_rows else [""] * len(names), **style)
