"""An approximation against f, and the costs along a geodesic."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from conegauss.approximations import Approximation
from conegauss.approximations.target import f
from conegauss.errors import InputError
from conegauss.geodesics import Geodesic
from conegauss.plot.canvas import LITERAL_TEXT, get_figure
from conegauss.utils.arrays import as_numeric_array

CRITERIA = ("natural", "likelihood", "reverse_kl", "hellinger")


def approximation(form: Approximation, *, figure: Any = None) -> Any:
    """Plot f(x) = log x + 1/x with an approximation of it, and the approximation's error with its bound.

    Parameters
    ----------
    form : Rational or Segments
    figure : matplotlib.figure.Figure or SubFigure, optional
        The figure to draw on. By default a new one.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from conegauss import plot
    >>> len(plot.approximation(cg.Rational(), figure=Figure()).axes)
    2
    """
    if not isinstance(form, Approximation):
        raise InputError(f"approximation takes Rational() or Segments(), not {form!r}")
    lower, upper = form.domain
    figure = get_figure(figure, 9.5, 3.6)
    left, right = figure.subplots(1, 2)

    x = np.linspace(max(lower, 0.2), 3 * upper, 600)
    left.axvspan(x[0], upper, color="0.94", label="where the bound holds")
    left.plot(x, f(x), color="black", label="f(x) = log x + 1/x")
    left.plot(x, form(x), "--", color="tab:red", label="approximation")
    left.set(xlabel="whitened eigenvalue x", xlim=(0, x[-1]))
    left.legend(fontsize="small")

    # Each piece has its own bump of error, which one grid over the whole range would miss.
    knots = getattr(form, "waypoints", np.geomspace(lower, upper, 60))
    steps = np.linspace(0, len(knots) - 1, max(2000, 4 * (len(knots) - 1) + 1))
    x = np.interp(steps, np.arange(len(knots)), knots)
    error = str(getattr(form, "error", "absolute"))
    right.semilogx(x, (form(x) - f(x)) / (f(x) if error == "relative" else 1), color="tab:red", linewidth=0.7)
    for sign in (1, -1):
        right.axhline(sign * form.error_bound, color="0.4", linestyle=":")
    right.set(xlabel="whitened eigenvalue x", ylabel=f"{error} error (dotted: ±{form.error_bound:.2g})")
    right.ticklabel_format(axis="y", scilimits=(-2, 2))
    figure.suptitle(repr(form), fontsize="medium", **LITERAL_TEXT)
    return figure


def costs(geodesic: Geodesic, S: Any, criteria: Any = CRITERIA, *, t: Any = None, figure: Any = None) -> Any:
    """Plot each criterion between `S` and the matrices of a geodesic, and mark its minimum.

    Parameters
    ----------
    geodesic : Geodesic
    S : array_like of shape (d, d)
    criteria : sequence of str or callable, optional
        The names or spectral functions that `Geodesic.project` accepts. By default every named one.
    t : array_like, optional
        The points to evaluate. By default they cover both anchors and every minimum.
    figure : matplotlib.figure.Figure or SubFigure, optional
        The figure to draw on. By default a new one.

    Returns
    -------
    matplotlib.figure.Figure

    Examples
    --------
    >>> from matplotlib.figure import Figure
    >>> from conegauss import plot
    >>> geodesic = cg.Geodesic(np.eye(2), np.diag([4.0, 9.0]))
    >>> plot.costs(geodesic, np.diag([2.0, 3.0]), "natural", figure=Figure()).axes[0].get_title()
    'natural: t = 0.5'
    """
    if not isinstance(geodesic, Geodesic) or np.ndim(S) != 2:
        raise InputError("costs takes a Geodesic and one matrix S")
    criteria = [criteria] if isinstance(criteria, str) or not isinstance(criteria, Sequence) else criteria
    if not criteria:
        raise InputError(f"criteria is empty; choose from {', '.join(CRITERIA)}")
    minima = [geodesic.project(S, criterion) for criterion in criteria]
    if t is None:
        marks = [0.0, 1.0, *(minimum.t for minimum in minima)]
        t = np.linspace(min(marks) - 0.2 * np.ptp(marks), max(marks) + 0.2 * np.ptp(marks), 161)
    t = as_numeric_array(t, "t").ravel()
    figure = get_figure(figure, 0.6 + 2.6 * len(criteria), 3.0)
    panels = figure.subplots(1, len(criteria), squeeze=False)[0]
    for axes, criterion, minimum in zip(panels, criteria, minima, strict=True):
        for anchor in (0, 1):
            axes.axvline(anchor, color="0.75", linestyle=":")
        axes.plot(t, geodesic.cost(S, t, criterion), color="black")
        axes.plot(minimum.t, minimum.cost, "o", color="tab:red")
        name = criterion if isinstance(criterion, str) else getattr(criterion, "__name__", "custom")
        axes.set_title(f"{name}: t = {minimum.t:.3g}", fontsize="medium", **LITERAL_TEXT)
        axes.set_xlabel("t (A at 0, B at 1)")
    panels[0].set_ylabel("cost")
    return figure
