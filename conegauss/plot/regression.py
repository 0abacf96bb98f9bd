"""Plots of the mean model: residuals, and marginal means with their intervals."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from conegauss.errors import InputError
from conegauss.plot.canvas import LITERAL_TEXT, format_tick_label, get_figure
from conegauss.plot.matrices import MAX_LABELLED_VARIABLES
from conegauss.results import Fit

# Above this number, points are an image inside a vector file, which keeps it small.
MAX_VECTOR_POINTS = 5000
MAX_QUANTILES = 2000


def residuals(fit: Fit, kind: Literal["raw", "pearson", "normalized"] = "normalized", *, figure: Any = None) -> Any:
    """Plot the residuals against the fitted means, against the variables, and against normal quantiles.

    The real and imaginary parts of complex residuals are pooled, each times √2.

    Parameters
    ----------
    fit : Fit
        A fit of data, not of a covariance.
    kind : {"normalized", "pearson", "raw"}
        As in `Fit.residuals`. Normalized residuals are independent and standard normal under the model.
    figure : matplotlib.figure.Figure or SubFigure, optional
        The figure to draw on. By default a new one.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from conegauss import plot
    >>> fit = cg.fit([[1.0, 2.0], [2.0, 4.5], [4.0, 5.0], [3.0, 6.5]])
    >>> [axes.get_xlabel() for axes in plot.residuals(fit, figure=Figure()).axes]
    ['fitted mean', 'variable', 'normal quantile']
    """
    from scipy.special import ndtri

    if not isinstance(fit, Fit):
        raise InputError(f"residuals takes the result of fit, not {type(fit).__name__}")
    values, means = fit.residuals(kind).to_numpy(), fit.fitted_values.to_numpy()
    observed = ~np.isnan(values)
    if np.iscomplexobj(values):
        values, means = np.sqrt(2) * np.vstack([values.real, values.imag]), np.vstack([means.real, means.imag])
        observed = np.vstack([observed, observed])
    figure = get_figure(figure, 11, 3.6)
    by_mean, by_variable, quantiles = figure.subplots(1, 3, sharey=True)
    points, style = values[observed], {"marker": ".", "linestyle": "", "color": "black", "markersize": 4}
    scatter = {**style, "alpha": 0.5, "rasterized": len(points) > MAX_VECTOR_POINTS}

    by_mean.plot(means[observed], points, **scatter)
    by_mean.set(xlabel="fitted mean", ylabel=f"{kind} residual")

    by_variable.plot(np.nonzero(observed)[1], points, **scatter)
    by_variable.set(xlabel="variable", xlim=(-0.5, len(fit.labels) - 0.5))
    if len(fit.labels) <= MAX_LABELLED_VARIABLES:
        _label_ticks(by_variable, fit.labels)
    for axes in (by_mean, by_variable):
        axes.axhline(0, color="tab:red", linewidth=0.8)

    # Thinning evenly in the normal quantile keeps every point of the tails.
    expected = ndtri((np.arange(len(points)) + 0.5) / len(points))
    grid = np.linspace(expected[0], expected[-1], MAX_QUANTILES)
    ranks = slice(None) if len(points) <= MAX_QUANTILES else np.unique(np.searchsorted(expected, grid))
    quantiles.plot(expected[ranks], np.sort(points)[ranks], **style)
    slope = np.sqrt(np.mean(points**2)) if kind == "raw" else 1.0
    quantiles.axline((0, 0), slope=slope, color="tab:red", linewidth=0.8)
    quantiles.set_xlabel("normal quantile")
    return figure


def marginal_means(
    fit: Fit, factor: str | Sequence[str], by: str | Sequence[str] | None = None, *, figure: Any = None, **options: Any
) -> Any:
    """Plot marginal means with their confidence intervals: one series for each level of `factor`, across `by`.

    Parameters
    ----------
    fit : Fit
        A real fit of a long table with a formula.
    factor, by : str or sequence of str
        As in `Fit.marginal_means`. Without `by`, the levels of `factor` lie along the horizontal axis.
    figure : matplotlib.figure.Figure or SubFigure, optional
        The figure to draw on. By default a new one.
    **options
        The other arguments of `Fit.marginal_means`, such as `pairwise`, `method` and `level`.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> import pandas as pd
    >>> from matplotlib.figure import Figure
    >>> from conegauss import plot
    >>> table = pd.DataFrame({"id": range(6), "arm": list("aaabbb"), "y": [1.0, 2.0, 4.0, 5.0, 7.0, 8.0]})
    >>> data, design = cg.repeated_measures(table, "id", None, "y", "arm")
    >>> figure = plot.marginal_means(cg.fit(data, design=design), "arm", figure=Figure())
    >>> [label.get_text() for label in figure.axes[0].get_xticklabels()]
    ['a', 'b']
    """
    if not isinstance(fit, Fit):
        raise InputError(f"marginal_means takes the result of fit, not {type(fit).__name__}")
    table = fit.marginal_means(factor, by, **options)
    # By position, because a factor may be named like a column of results.
    names = list(table.columns)
    estimate, lower, upper = (len(names) - 1 - names[::-1].index(name) for name in ("estimate", "lower", "upper"))
    if table.dtypes.iloc[estimate].kind == "c":
        raise InputError("complex means have no confidence intervals to plot; read them from fit.marginal_means")
    by_count = 1 if isinstance(by, str) else len(by or ())
    axis_keys, series_keys = (slice(by_count), slice(by_count, estimate)) if by_count else (slice(estimate), slice(0))
    rows = list(table.itertuples(index=False, name=None))
    positions = {key: index for index, key in enumerate(dict.fromkeys(row[axis_keys] for row in rows))}
    series = list(dict.fromkeys(row[series_keys] for row in rows))

    figure = get_figure(figure, 6.4, 4.0)
    axes, handles = figure.subplots(), []
    for number, key in enumerate(series):
        own = [row for row in rows if row[series_keys] == key]
        # An offset keeps the intervals of different series apart.
        offset = 0.3 * (number - (len(series) - 1) / 2) / len(series)
        centre, low, high = (np.array([row[k] for row in own], float) for k in (estimate, lower, upper))
        x = [positions[row[axis_keys]] + offset for row in own]
        handles.append(
            axes.errorbar(x, centre, [centre - low, high - centre], fmt="o-" if by_count else "o", capsize=3)
        )
    if options.get("pairwise"):
        axes.axhline(0, color="0.6", linewidth=0.8)
    _label_ticks(axes, list(map(_format_key, positions)))
    axes.set_xlim(-0.5, len(positions) - 0.5)
    axes.set_xlabel(format_tick_label(_format_key(names[axis_keys]), 60), **LITERAL_TEXT)
    quantity = "difference of means" if options.get("pairwise") else "marginal mean"
    axes.set_ylabel(f"{quantity}, with {100 * options.get('level', 0.95):g}% interval", **LITERAL_TEXT)
    if by_count:
        # Matplotlib drops a legend entry that starts with an underscore, so the texts are set afterwards.
        legend = axes.legend(handles, ["-"] * len(series), title="-", fontsize="small")
        for text, key in zip([legend.get_title(), *legend.get_texts()], [names[series_keys], *series], strict=True):
            text.set(text=format_tick_label(_format_key(key), 60), **LITERAL_TEXT)
    return figure


def _format_key(key: Sequence[object]) -> str:
    return ", ".join(map(str, key))


def _label_ticks(axes: Any, labels: Sequence[str]) -> None:
    names = [format_tick_label(label, 20) for label in labels]
    axes.set_xticks(range(len(names)), names, rotation=90 if sum(map(len, names)) > 36 else 0, **LITERAL_TEXT)
