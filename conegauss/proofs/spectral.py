"""The spectral Lagrangian bound: a proof of global optimality for an affine model of any size.

Whitened by the estimate, a feasible covariance is I + Δ. L(I + Δ) − L(I) and several inequalities that hold on the
model are sums over the eigenvalues δ of Δ, so the Lagrangian is bounded below one eigenvalue at a time. This is done
for each interval of the spectral radius of Δ. docs/proofs.md has the derivation.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from conegauss.proofs.remainder import bound_curvature, bound_eigenvalue_range
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import try_cholesky

# A proof shows that no feasible objective is lower by more than this.
PROOF_TOLERANCE = 1e-8
MAX_RADIUS = 1e60
SMALL_EIGENVALUE = 1e-3
MAX_ROUNDING_ERROR = 1e-4
LOCAL_RADII = np.expm1(np.geomspace(0.004, 12, 63))
# The ends of an interval of δ differ by this factor in log(1 + δ).
RADIUS_RATIO = 1.16
# An interval without a positive bound is split into this many, for a limited number of rounds.
REFINEMENT_FACTOR, MAX_REFINEMENTS, MAX_INTERVAL_COUNT = 4, 4, 400
# Grid points on each side of δ = 0, to choose the multipliers and to verify them.
COARSE_GRID, FINE_GRID = np.linspace(0, 1, 9) ** 1.7, np.linspace(0, 1, 15) ** 1.5
# The pairs (c − 1/(1 + r), αr) that are tried, in the unit of `choose_multipliers`.
CANDIDATES = np.array(
    [(x, x) for x in (*np.arange(12) / 10, 1.25, 1.45, 1.7, 2.2)] + [(x, 0) for x in (0.1, 0.2, 0.35, 0.55, 1, 2)]
)
# Multipliers are chosen from at most this many terms, and verified on all.
MAX_UNMERGED_TERMS = 20
# The bound is estimated first at these radii, where it most often fails.
SCREENING_RADII = np.array([3.0, 8.0, 20.0])


@dataclass(frozen=True, eq=False)
class SpectralModel:
    """What the bound needs to know about a first-order point, in parameters x with Fisher matrix I.

    Attributes
    ----------
    eigenvalues, weights : (J,)
        The eigenvalues s >= 0 of Σ⁻¹S over all sample blocks, and the weight in L of the block of each.
    gram : (p, p) or None
        Σ w tr(K Bₖ W Bₗ). None uses only the range of s.
    constraint_curvature : (p, p) or None
        C such that the linear term of the active constraints is at least xᵀCx / r at spectral radius r.
    residual_norm : float
        The norm of the gradient of the Lagrangian.
    complementarity : float
        The sum of duals times slacks.
    rounding_error : float
        A bound on the error of `eigenvalues`, `gram` and the gradients.
    mean_term, reml_weight : float
        The part of the quadratic term of L that depends on the mean, and q / n under REML.
    mean_gram : (p, p) or None
        Half the Hessian of `mean_term`.
    complete_order : int
        If positive, the last this many eigenvalues belong to a block of which all others are principal submatrices.
        By interlacing it has the extreme eigenvalues of Δ, and the others may be singular.
    """

    eigenvalues: Array
    weights: Array
    gram: Array | None
    constraint_curvature: Array | None
    residual_norm: float
    complementarity: float
    rounding_error: float
    mean_term: float = 0.0
    reml_weight: float = 0.0
    mean_gram: Array | None = None
    complete_order: int = 0

    @property
    def extreme_terms(self) -> slice:
        """The terms that can have the extreme eigenvalue of Δ."""
        return slice(len(self.weights) - (self.complete_order or len(self.weights)), len(self.weights))

    @cached_property
    def eigenvalue_range(self) -> tuple[float, float]:
        return max(self.eigenvalues.min() - self.rounding_error, 0), self.eigenvalues.max() + self.rounding_error

    @cached_property
    def least_gram_ratio(self) -> float:
        """ℓ, such that xᵀGx >= ℓ xᵀx."""
        if self.gram is None:
            return self.eigenvalue_range[0]
        return float(lapack.dsyevr(self.gram, compute_v=0, range="I", il=1, iu=1)[0][0]) - self.rounding_error

    @cached_property
    def delta_range(self) -> tuple[float, float]:
        """An interval that contains the eigenvalues of Δ at every point that is better than the estimate."""
        s, error, weight = self.eigenvalues, self.rounding_error, self.weights[self.extreme_terms].min()
        smallest, largest = s[self.extreme_terms].min() - error, s[self.extreme_terms].max() + error
        # A term with a small s is bounded by log(1 + δ) − s, and any other by its own minimum.
        is_small = s < min(SMALL_EIGENVALUE, smallest)
        small_weight = self.weights @ is_small
        if smallest < 9 * error or weight <= self.reml_weight + small_weight:
            return -1.0, np.inf
        gap = self.weights @ (s + error - np.where(is_small, 0, 1 + np.log(np.maximum(s - error, 1e-300))))
        gap += self.mean_term + self.reml_weight * np.log(largest) - small_weight * np.log(smallest)
        if not gap < MAX_RADIUS:
            return -1.0, np.inf
        # The extreme eigenvalues x of S⁻¹Σ pay for the logarithms, since |log x| <= f(x) = log x + 1/x.
        lower, upper = bound_eigenvalue_range(
            (gap + self.reml_weight + small_weight) / (weight - self.reml_weight - small_weight)
        )
        lower, upper = bound_eigenvalue_range(
            (gap + self.reml_weight * np.log(upper) - small_weight * np.log(lower)) / weight
        )
        return min(lower * smallest - 1, -LOCAL_RADII[0]), max(upper * largest - 1, LOCAL_RADII[0])

    @property
    def has_finite_range(self) -> bool:
        """Whether the sample covariances are far enough from singular to bound the spectrum of Δ."""
        return bool(self.delta_range[1] < MAX_RADIUS)

    @cached_property
    def terms(self) -> Array:
        """(3, J′, 1): a and b of each scalar term a log(1 + δ) − b δ/(1 + δ), and its weight in xᵀGx − ℓ xᵀx."""
        quadratic = self.weights * self.eigenvalues
        columns = [np.array([self.weights, quadratic, quadratic - self.least_gram_ratio * self.weights])]
        columns += [np.array([[0], [self.mean_term], [0]])] if self.mean_term else []
        columns += [np.array([[-self.reml_weight], [0], [0]])] if self.reml_weight else []
        return np.hstack(columns)[:, :, None]

    @cached_property
    def merged_terms(self) -> tuple[Array, slice]:
        """(3, J″) terms, with similar ones of a single large block merged; and those that can be extreme."""
        terms, count = self.terms[..., 0], len(self.weights)
        if count <= MAX_UNMERGED_TERMS or terms.shape[1] > count or np.ptp(self.weights):
            return terms, self.extreme_terms
        starts = np.unique(np.round((count - 1) * (1 - np.cos(np.linspace(0, np.pi, MAX_UNMERGED_TERMS))) / 2))
        return np.add.reduceat(
            terms[:, np.argsort(self.eigenvalues)], np.union1d(starts, [1]).astype(int), axis=1
        ), slice(None)


class SpectralProof(NamedTuple):
    """No feasible objective is lower by more than `gap`. `margin` is the least bound on L − L̂ past `local_radius`."""

    gap: float
    margin: float
    local_radius: float


def bound_locally(model: SpectralModel) -> tuple[float, float]:
    """A radius r, and a gap such that L >= L̂ − gap wherever the spectral radius of Δ is at most r.

    The curvature h(δ; s) of the remainder is at least a concave function of s, hence at least its chord κs − ν.
    """
    (lower, upper), (smallest, largest) = model.delta_range, model.eigenvalue_range
    radii = LOCAL_RADII[:, None]
    ends = bound_curvature(np.array([smallest, largest]), np.maximum(-radii, lower), np.minimum(radii, upper))
    ends = ends[np.isfinite(ends).all(axis=1)]
    slopes = np.maximum(ends[:, 1] - ends[:, 0], 0) / (largest - smallest)
    intercepts = ends[:, 0] - slopes * smallest
    # With curvature μ, the residual gradient lowers L by at most residual² / 4μ.
    loss = (model.residual_norm + model.rounding_error) ** 2 / 4
    allowance = PROOF_TOLERANCE - 2 * model.complementarity
    if not (allowance > 0 and model.rounding_error < MAX_ROUNDING_ERROR):
        return 0.0, np.inf
    required = max(loss / allowance, 1e-3)
    curvatures = slopes * model.least_gram_ratio + intercepts
    accepted = int(np.append(curvatures >= required, False).argmin()) - 1
    if model.gram is not None and (model.constraint_curvature is not None or model.mean_gram is not None):
        rejected, identity = len(ends), np.eye(len(model.gram))
        while rejected - accepted > 1:
            index = (accepted + rejected) // 2
            diagonal = intercepts[index] - (1 + slopes[index]) * model.rounding_error - required
            matrix = slopes[index] * model.gram + diagonal * identity
            for term, shift in ((model.constraint_curvature, 0), (model.mean_gram, 1)):
                matrix += 0 if term is None else term / (LOCAL_RADII[index] + shift)
            is_definite = try_cholesky(matrix) is not None
            accepted, rejected = (index, rejected) if is_definite else (accepted, index)
    if accepted < 0:
        return 0.0, np.inf
    return float(LOCAL_RADII[accepted]), float(2 * model.complementarity + loss / max(required, curvatures[accepted]))


def _build_grid(model: SpectralModel, lower: Array, upper: Array, fractions: Array) -> Array:
    """(T, G): increasing values of δ from −`lower`, or the least possible one, through 0 to `upper`."""
    ends = np.log1p([np.maximum(-lower, model.delta_range[0]), upper])[:, :, None]
    return np.expm1(np.hstack([ends[0] * fractions[:0:-1], ends[1] * fractions]))


def choose_multipliers(model: SpectralModel, extremes: Array) -> tuple[Array, Array]:
    """Return (T, 2) multipliers c and αr for T extreme eigenvalues ±r, and estimates from above of their bounds.

    c belongs to gᵀx >= 0, and α to xᵀGx >= ℓ xᵀx. The best pair nearly always has α = 0, or c = 1/(1 + r) + αr, which
    makes the term at δ = r the same for all s. That term must be positive, which limits αr.
    """
    radii = np.abs(extremes)
    # The grid is on the first axis, along which a minimum is fastest.
    delta, fractions = _build_grid(model, radii, radii, COARSE_GRID).T[:, :, None], radii / (1 + radii)
    (log_weights, inverse_weights, gram_weights), extreme_terms = model.merged_terms
    limits = (np.log1p(radii) - fractions) / (1.1 * radii * max(1 - model.least_gram_ratio, 1e-9))
    units, linear = np.minimum(fractions, limits)[:, None], (inverse_weights - log_weights) * delta
    constants = log_weights * np.log1p(delta) - inverse_weights * (delta / (1 + delta)) + linear / (1 + radii[:, None])
    slopes = np.array([units * linear, (-units / radii[:, None] * delta**2) * gram_weights])
    values = (CANDIDATES @ slopes.reshape(2, -1)).reshape(-1, *constants.shape) + constants
    minima = values.min(axis=1)
    excess = np.where(extremes[:, None] > 0, values[:, -1], values[:, 0]) - minima
    estimates = minima.sum(axis=2) + excess[..., extreme_terms].min(axis=2)
    return CANDIDATES[estimates.argmax(axis=0)] * units + np.outer(1 - fractions, [1, 0]), estimates.max(axis=0)


def _bound_cells(model: SpectralModel, delta: Array, linear: Array, quadratic: Array, errors: Array) -> Array:
    """(T, J′): lower bounds on each term plus `linear` δ + `quadratic` δ², over the span of the (T, G) grid `delta`.

    Between two grid points a function is at least the parabola through both whose second derivative is an upper
    bound on its own. `errors` (3, T, 1, 1) bound the errors of the coefficients of δ/(1 + δ), δ and δ².
    """
    log_weights, inverse_weights = model.terms[:2]
    delta = delta[:, None]
    inverse, logarithm = 1 / (1 + delta), np.log1p(delta)
    values = log_weights * logarithm + delta * (linear + quadratic * delta - inverse_weights * inverse)
    second_derivatives = 2 * inverse_weights * inverse[..., :-1] ** 3 + 2 * quadratic
    second_derivatives -= log_weights * np.where(log_weights > 0, inverse[..., 1:], inverse[..., :-1]) ** 2
    sags, rises = np.maximum(second_derivatives * (np.diff(delta) ** 2 / 2), 0), np.diff(values)
    fractions = np.clip(sags - rises, 0, 2 * sags) / (2 * sags + 1e-300)
    # The error grows with |δ|, so over a cell it is largest at an endpoint.
    error = errors[0] * np.abs(logarithm) + np.abs(delta) * (errors[0] * inverse + errors[1]) + errors[2] * delta**2
    minima = np.minimum(values[..., :-1] + fractions * (rises - sags * (1 - fractions)), values[..., 1:])
    return (minima - np.maximum(error[..., :-1], error[..., 1:])).min(axis=2)


def bound_intervals(model: SpectralModel, intervals: Array, multipliers: Array) -> Array:
    """(T,) lower bounds on L − L̂ where the eigenvalue of Δ of largest magnitude lies in each of the (T, 2) intervals.

    At radius r the multiplier α is `multipliers[:, 1] / r`. So at δ = ±r its term is linear in δ, and at other δ it
    is monotone in r.
    """
    inner, outer = np.sort(np.abs(intervals)).T
    log_weights, inverse_weights, gram_weights = model.terms
    slope, curvature = multipliers.T[:, :, None, None]
    linear, quadratic, inner_radii = (
        slope * (inverse_weights - log_weights),
        -curvature * gram_weights,
        inner[:, None, None],
    )
    convex_part, concave_part = np.maximum(quadratic, 0) / outer[:, None, None], np.minimum(quadratic, 0)
    errors = (
        model.rounding_error * model.weights.max() * np.array([np.ones_like(slope), slope, curvature / inner_radii])
    )
    grid = _build_grid(model, outer, inner, FINE_GRID)
    interior = _bound_cells(model, grid, linear, convex_part + concave_part / inner_radii, errors)
    # The cell from the inner to the outer radius, and the cell of the extreme eigenvalue.
    end, extreme = _bound_cells(
        model,
        np.vstack([np.column_stack([inner, outer]), np.sort(intervals)]),
        np.vstack([linear + concave_part, linear + np.sign(intervals[:, :1, None]) * quadratic]),
        np.vstack([convex_part, 0 * convex_part]),
        np.hstack([errors, errors]),
    ).reshape(2, *interior.shape)
    free = np.minimum(interior, end)
    residuals = np.sqrt(model.weights.sum()) * outer * (model.residual_norm + model.rounding_error)
    excess = (extreme - free)[:, model.extreme_terms].min(axis=1)
    return free.sum(axis=1) + excess - multipliers[:, 0] * (residuals + model.complementarity)


def _cover_range(start: float, stop: float) -> Array:
    """Return (T, 2) increasing intervals that cover the values from `start` away from 0 to `stop`, of the same sign."""
    if abs(stop) <= abs(start):
        return np.empty((0, 2))
    first, last = np.log1p(start), np.log1p(stop)
    count = int(np.log(last / first) / np.log(RADIUS_RATIO)) + 1
    edges = np.expm1(first * (last / first) ** (np.arange(count + 1) / count))
    edges[0], edges[-1] = start, stop
    edges.sort()
    return np.column_stack([edges[:-1], edges[1:]])


def split_intervals(intervals: Array) -> Array:
    edges = np.linspace(intervals[:, 0], intervals[:, 1], REFINEMENT_FACTOR + 1, axis=1)
    return np.column_stack([edges[:, :-1].ravel(), edges[:, 1:].ravel()])


def close_intervals(model: SpectralModel, radius: float, stop_early: bool) -> tuple[Array, float]:
    """Return the intervals of the extreme eigenvalue, past `radius`, that stay open; and the least bound of the others.

    With `stop_early`, open intervals are refined, and all are returned as soon as one is known to stay open.
    """
    lower, upper = model.delta_range
    intervals, margin = np.vstack([_cover_range(-radius, lower), _cover_range(radius, upper)]), np.inf
    for refinement in range(MAX_REFINEMENTS if stop_early else 2):
        if not 0 < len(intervals) <= MAX_INTERVAL_COUNT:
            break
        intervals = split_intervals(intervals) if refinement else intervals
        multipliers, estimates = choose_multipliers(model, intervals.mean(axis=1))
        if stop_early and (estimates < 0).any():
            break
        bounds = bound_intervals(model, intervals, multipliers)
        intervals, margin = intervals[~(bounds > 0)], bounds.min(initial=margin, where=bounds > 0)
    return intervals, float(margin)


def may_succeed(model: SpectralModel) -> bool:
    """Return False if an estimate at a few radii shows that the bound fails."""
    if not model.has_finite_range:
        return False
    radii = SCREENING_RADII[model.delta_range[1] > SCREENING_RADII]
    return not (len(radii) and (choose_multipliers(model, radii)[1] < 0).any())


def prove_spectrally(model: SpectralModel) -> SpectralProof | None:
    """Return the proof that the point of `model` is the global minimum, or None if the bound does not give one."""
    if not may_succeed(model):
        return None
    radius, gap = bound_locally(model)
    if not radius:
        return None
    intervals, margin = close_intervals(model, radius, stop_early=True)
    return None if len(intervals) else SpectralProof(gap, margin, radius)
