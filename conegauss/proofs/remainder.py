"""Scalar bounds on the remainder of the likelihood after its linear term.

In coordinates where a reference covariance is I and the sample covariance is W,

    L(I + Δ) − L(I) = tr((I − W)Δ) + Σᵢ δᵢ² h(δᵢ; rᵢ),    h(δ; s) = s/(1 + δ) − a(δ),

where δᵢ are the eigenvalues of Δ, rᵢ is the diagonal of W in its eigenvectors, and a(δ) = (δ − log(1 + δ))/δ².
"""

from functools import cache
from math import exp, expm1, log

import numpy as np

from conegauss.utils.arrays import Array

EPSILON = float(np.finfo(float).eps)
# Below this |δ| the closed forms cancel, and a power series is exact to 1e-14.
SERIES_RADIUS = 0.01
# Covers the rounding error of the closed forms, which is at most EPSILON / SERIES_RADIUS².
SCALAR_MARGIN = 1e-11
# Bounds that use log(1 − ρ) are applied up to this ρ.
MAX_RELATIVE_RADIUS = 0.999


def compute_log_remainder(delta: Array) -> Array:
    """a(δ) = ∫₀¹ u/(1 + uδ) du for δ > −1. It is positive and decreasing, with a(0) = 1/2."""
    is_small = np.abs(delta) < SERIES_RADIUS
    large, x = np.where(is_small, 1.0, delta), np.where(is_small, delta, 0.0)
    series = 1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5 - x * (1 / 6 - x * (1 / 7 - x / 8)))))
    return np.where(is_small, series, (large - np.log1p(large)) / large**2)


def _compute_critical_ratio(delta: Array, remainder: Array) -> Array:
    """σ(δ) = −(1 + δ)² a′(δ), the s for which δ minimises h(·; s). It increases from 0 to 1."""
    is_small = np.abs(delta) < 1e-5
    closed_form = (1 + delta) * (2 * (1 + delta) * remainder - 1) / np.where(is_small, 1.0, delta)
    return np.where(is_small, 1 / 3 + delta / 6, closed_form)


@cache
def _tabulate_minimum() -> tuple[Array, Array]:
    """s and the minimum of h(·; s) over all δ > −1, for increasing s in (0, 1)."""
    delta = np.expm1(np.linspace(-30, 12, 2101))
    remainder = compute_log_remainder(delta)
    ratio = _compute_critical_ratio(delta, remainder)
    return ratio, ratio / (1 + delta) - remainder


def bound_curvature(ratio: Array, lower: Array, upper: Array) -> Array:
    """A lower bound on h(δ; s) over `lower` <= δ <= `upper`, δ > −1, for s = `ratio` >= 0. Arguments broadcast.

    h(·; s) decreases while σ(δ) < s and increases afterwards, so its minimum is at an endpoint or is the
    unconstrained one. That is a minimum of affine functions of s, hence concave, and its chords lie below it.
    """
    ratios, minima = _tabulate_minimum()
    result = np.interp(ratio, ratios, minima, left=-np.inf)
    is_open = lower <= -1
    for endpoint, is_upper in ((np.where(is_open, 0.0, lower), False), (upper, True)):
        remainder = compute_log_remainder(endpoint)
        critical = _compute_critical_ratio(endpoint, remainder)
        is_minimizer = ratio >= critical if is_upper else (ratio <= critical) & ~is_open
        result = np.where(is_minimizer, ratio / (1 + endpoint) - remainder, result)
    return result - SCALAR_MARGIN * (1 + np.abs(result))


def bound_eigenvalue_range(gap: float) -> tuple[float, float]:
    """An interval that contains every x > 0 with log x + 1/x <= 1 + `gap`.

    u + exp(−u) is convex, so Newton's method approaches each root in u = log x from outside.
    """
    gap = max(float(gap), 1e-10) * (1 + 1e-9)
    roots = [-log(2 + 2 * gap), 1 + gap]
    for _ in range(6):
        roots = [u + (u + expm1(-u) - gap) / expm1(-u) for u in roots]
    return exp(roots[0]), exp(min(roots[1], 700.0))
