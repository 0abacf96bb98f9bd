"""Minimisation along one geodesic, in the basis where it is diag(exp(t ℓ)). The ℓ are called rates."""

from collections.abc import Callable

import numpy as np

from conegauss.errors import InputError, SolverError, UnboundedError
from conegauss.geodesics.criteria import Divergence, UserFunction
from conegauss.geodesics.spectra import MAX_EIGENVALUE_RATIO, MIN_LOG_EIGENVALUE, compute_log_spectrum, exponentiate
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.linalg import get_diagonal

# (t, rows of the stack) ↦ value, slope and curvature; the last two may share any positive factor.
Derivatives = Callable[[Array, Array], tuple[Array, Array, Array]]


def minimise_convex(
    derivatives: Derivatives, start: Array, bounds: tuple[float, float], unit: float
) -> tuple[Array, Array]:
    """Minimisers and minima of a stack of smooth convex functions that bend on the scale `unit`.

    Newton's method, which doubles its step until the minimum is bracketed, and then bisects, whenever
    it fails to halve the step.
    """
    lower, upper = bounds
    t, minimum, rows = start.clip(lower, upper), np.empty(len(start)), np.arange(len(start))
    below, above, last = np.array([[-np.inf], [np.inf], [4 * unit]])
    current = t
    for _ in range(200):
        value, slope, curvature = derivatives(current, rows)
        step = -slope / np.maximum(curvature, np.abs(slope) * (1e-30 / unit) + 1e-300)
        size = np.abs(step)
        # The error after a Newton step is of the order of its square.
        is_running = size > 1e-5 * unit
        if is_running.any():
            below, above = np.where(slope <= 0, current, below), np.where(slope >= 0, current, above)
            width = above - below
            if (is_unsafe := is_running & ((size > last / 2) | (size >= width))).any():
                safeguarded = np.copysign(np.where(width < np.inf, width / 2, 2 * last), step)
                step = np.where(is_unsafe, safeguarded, step)
        following = np.minimum(np.maximum(current + step, lower), upper)
        step = following - current
        t[rows], minimum[rows], last = following, value + step * (slope + curvature * step / 2), np.abs(step)
        is_running &= last > 1e-12 * unit
        if not is_running.any():
            return t, minimum
        rows, current, below, above, last = (
            rows[is_running],
            following[is_running],
            below[is_running],
            above[is_running],
            last[is_running],
        )
    raise SolverError("the search for t did not converge; set bounds on t", status="iteration limit")


def fit_variances(rates: Array, variances: Array, bounds: tuple[float, float]) -> Array:
    """The t that minimises Σᵢ (zᵢ exp(−t ℓᵢ) + t ℓᵢ), for each row z of `variances`."""
    has_variance = variances > 0
    if not has_variance.all():
        _check_bounded(rates, has_variance, bounds)
    logs = np.log(variances, out=np.full_like(variances, -np.inf), where=has_variance)

    def derivatives(t: Array, rows: Array) -> tuple[Array, Array, Array]:
        exponents = logs[rows] - t[:, None] * rates
        shift = exponents.max(axis=1, initial=0)  # against overflow; it leaves the Newton step as it is
        terms = np.exp(exponents - shift[:, None])
        return shift, rates.sum() * np.exp(-shift) - terms @ rates, terms @ rates**2

    start = np.where(has_variance, logs, 0) @ rates / (rates @ rates)
    return minimise_convex(derivatives, start, bounds, 1 / np.abs(rates).max())[0]


def _check_bounded(rates: Array, has_variance: Array, bounds: tuple[float, float]) -> None:
    """Far out, the cost rises only if the determinant grows or a direction that holds data shrinks."""
    for sign, bound, side in ((-1, bounds[0], "a lower"), (1, bounds[1], "an upper")):
        increases = (has_variance & (sign * rates < -MIN_LOG_EIGENVALUE)).any(axis=1) | (
            sign * rates.sum() > MIN_LOG_EIGENVALUE
        )
        if np.isinf(bound) and not increases.all():
            which = f" (matrix {increases.argmin()} of the stack)" if len(increases) > 1 else ""
            raise UnboundedError(
                f"the likelihood{which} keeps rising as t goes to {bound}: the sample has no variance in the "
                f"directions that the geodesic shrinks; set {side} bound on t, or use more samples"
            )


def compute_spectrum(rates: Array, factors: Array, t: Array) -> tuple[Array, Array]:
    """The log spectrum of S⁻¹Σ(t), where W Wᴴ is S⁻¹ in the diagonal basis for each W in `factors`."""
    return compute_log_spectrum(exponentiate(t[..., None] * rates / 2)[..., None] * factors)


def minimise_divergence(
    divergence: Divergence, rates: Array, factors: Array, start: Array, bounds: tuple[float, float]
) -> tuple[Array, Array]:
    """With M = Qᴴ diag(ℓ) Q in the eigenvectors Q, the derivatives of Σ h(μⱼ) in t are

    Σⱼ h′(μⱼ) Mⱼⱼ   and   Σⱼₖ |Mⱼₖ|² (h′(μⱼ) − h′(μₖ)) / (2 tanh((μⱼ − μₖ)/2)).
    """

    def derivatives(t: Array, rows: Array) -> tuple[Array, Array, Array]:
        logs, vectors = compute_spectrum(rates, factors[rows], t)
        mixed = conjugate_transpose(vectors) @ (rates[:, None] * vectors)
        slopes = divergence.slope(logs)
        # Nearly equal eigenvalues take the limit of the quotient, h″.
        differences, increases = logs[:, :, None] - logs[:, None, :], slopes[:, :, None] - slopes[:, None, :]
        weights = divergence.curvature(logs)[:, :, None].repeat(len(rates), axis=2)
        np.divide(increases, 2 * np.tanh(differences / 2), out=weights, where=np.abs(differences) > 1e-7)
        curvature = np.vecdot(mixed, weights * mixed).real.sum(axis=1)
        return divergence.value(logs), np.vecdot(slopes, get_diagonal(mixed)), curvature

    t, minimum = minimise_convex(derivatives, start, bounds, 1 / np.abs(rates).max())
    return t, np.maximum(minimum, 0)


def scan_grid(
    criterion: UserFunction, rates: Array, factor: Array, centre: float, bounds: tuple[float, float]
) -> tuple[float, float]:
    """The lowest minimum that a grid shows: fine near `centre`, and reaching as far as floats resolve."""
    from scipy.optimize import minimize_scalar

    def cost(offset: float) -> float:
        return float(criterion.value(compute_spectrum(rates, factor, np.array(centre + offset))[0]))

    fastest = np.abs(rates).max()
    log_range = np.log(MAX_EIGENVALUE_RATIO) - np.ptp(compute_spectrum(rates, factor, np.array(centre))[0])
    radius = 0.95 * log_range / max(np.ptp(rates), fastest)
    limits = bounds[0] - centre, bounds[1] - centre
    grid = np.unique(np.clip(radius * np.sinh(np.linspace(-4, 4, 65)) / np.sinh(4), *limits))
    costs = np.array([cost(offset) for offset in grid])
    best = costs.argmin()
    if not np.isfinite(costs[best]) or (len(grid) > 1 and costs[best] == costs.max()):
        raise InputError(
            f"the spectral function gives {costs[best]} along the geodesic, so it singles out no t; "
            "if it is a product that overflows or saturates, pass its logarithm"
        )
    if best in (0, len(grid) - 1) and grid[best] not in limits:
        raise UnboundedError(
            f"the spectral function is still falling at t = {centre + grid[best]:.6g}; set bounds on t"
        )
    found = [(costs[best], grid[best])]
    padded = np.pad(costs, 1, constant_values=np.inf)
    for index in np.flatnonzero((costs < padded[:-2]) & (costs <= padded[2:])).tolist():
        bracket = grid[max(index - 1, 0)], grid[min(index + 1, len(grid) - 1)]
        with np.errstate(invalid="ignore"):  # an infinite cost spoils a parabola, and Brent then bisects
            refined = minimize_scalar(cost, bounds=bracket, options={"xatol": 1e-10 / fastest})
        found.append((refined.fun, refined.x))
    value, offset = min(found)
    return bounds[limits.index(offset)] if offset in limits else centre + offset, value
