"""The spectral bound with matrix multipliers, for one sample block. It is stronger, and costs a semidefinite program.

Let Φ(δ) = log(1 + δ) I − δ/(1 + δ) W − δZ − δ²Q. For the eigenvectors vᵢ of Δ,

    L(I + Δ) − L(I) = Σᵢ vᵢᴴ Φ(δᵢ) vᵢ + tr(ZΔ) + tr(QΔ²).

If Φ ⪰ Y on the spectrum, Φ ⪰ Y + νI at the extreme eigenvalue, and the last two terms are at least −κ on the
feasible set, then this is at least tr Y + ν − κ.
"""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from conegauss.proofs.likelihood import combine
from conegauss.proofs.matrix_program import choose_matrix_multipliers, compute_model_form
from conegauss.proofs.spectral import SpectralModel, SpectralProof, bound_locally, close_intervals, split_intervals
from conegauss.utils.arrays import Array

# The numbers of nearest linear constraints that get a multiplier alone, and in products of two.
MAX_CUT_COUNT, MAX_PRODUCT_CUT_COUNT = 60, 14
# The first programs are solved at radii that differ by at most this factor.
KNOT_RATIO = 2.5
MAX_PROGRAM_COUNT, MAX_REFINEMENTS, MAX_INTERVAL_COUNT = 40, 6, 500
# The grid of δ is uniform in asinh(log(1 + δ) / GRID_SCALE), with more points near a large radius.
GRID_SCALE, GRID_STEP, MIN_GRID_SIZE, LINEAR_GRID = 0.5, 0.14, 21, np.arange(4, 12) / 12
VERIFICATION_SUBDIVISIONS = 3


class MatrixBound:
    """`basis` (p, d, d) is orthonormal where Σ̂ = I and W is diagonal. Feasible x have `cuts` @ (1, x) >= 0."""

    def __init__(self, model: SpectralModel, basis: Array, cuts: Array) -> None:
        self.model, self.basis = model, basis
        distances = cuts[:, 0] / (np.linalg.norm(cuts[:, 1:], axis=1) + 1e-300)
        cuts = cuts[np.argsort(distances, kind="stable")[:MAX_CUT_COUNT]]
        self.cuts = np.vstack([np.eye(1, len(basis) + 1), cuts[cuts[:, 1:].any(axis=1)]])
        products = combinations(range(1, min(len(self.cuts), MAX_PRODUCT_CUT_COUNT + 1)), 2)
        self.pairs = np.array([*((0, k) for k in range(len(self.cuts))), *products])
        # For each solved extreme eigenvalue: Y, Z, Q and κI.
        self.knots: dict[float, Array] = {}

    def _build_grid(self, radius: float) -> Array:
        lowest = max(-radius, self.model.delta_range[0])
        first, last = np.arcsinh(np.log1p([lowest, radius]) / GRID_SCALE)
        steps = np.linspace(first, last, max(int((last - first) / GRID_STEP), MIN_GRID_SIZE))[1:-1]
        grid = np.append(np.expm1(GRID_SCALE * np.sinh(steps)), [lowest, radius])
        return np.union1d(grid, radius * LINEAR_GRID if radius > 2 else [])

    def _compute_costs(self, delta: Array) -> Array:
        """(G, d): the diagonal of log(1 + δ) I − δ/(1 + δ) W, less its rounding error."""
        logarithm, ratio = np.log1p(delta)[:, None], (delta / (1 + delta))[:, None]
        return logarithm - ratio * self.model.eigenvalues - self.model.rounding_error * np.abs(ratio + logarithm)

    def add_knot(self, extreme: float) -> bool:
        """Choose multipliers for this eigenvalue of largest magnitude; return whether their bound is positive."""
        radius, identity = abs(extreme), np.eye(self.basis.shape[1])
        delta = np.append(self._build_grid(radius), extreme)
        cuts = self.cuts * np.append(1, np.full(len(self.basis), radius))
        left, right = (cuts / np.linalg.norm(cuts, axis=1, keepdims=True))[self.pairs.T]
        products = left[:, :, None] * right[:, None]
        forms = -(products + products.mT) / 2
        forms[0] *= -1
        found = choose_matrix_multipliers(self._compute_costs(delta), delta / radius, self.basis, forms)
        if found is None:
            return False
        (constant, linear, quadratic), weights = found.matrices, np.maximum(found.weights, 0)
        # Adding I to Q and 1 to κ adds the identity to the form, which covers its rounding error.
        form = compute_model_form(self.basis, linear, quadratic) + combine(weights[None], forms)[0]
        size = np.linalg.norm(linear) + np.linalg.norm(quadratic) + weights.sum()
        shift = max(-np.linalg.eigvalsh(form)[0], 0) + 4 * self.model.rounding_error * size
        self.knots[extreme] = np.array(
            [constant, linear / radius, (quadratic + shift * identity) / radius**2, (weights[0] + shift) * identity]
        )
        return True

    def _interpolate(self, extreme: float) -> Array:
        """A convex combination of multipliers keeps their form semidefinite. They vary about linearly in 1/r."""
        knots = sorted((k for k in self.knots if k * extreme > 0), key=lambda k: 1 / k)
        weights = [np.interp(1 / extreme, [1 / k for k in knots], unit) for unit in np.eye(len(knots))]
        return np.asarray(sum(weight * self.knots[k] for weight, k in zip(weights, knots, strict=True) if weight))

    def _bound_cells(self, delta: Array, multipliers: Array) -> float:
        """Return ε such that Φ ⪰ Y + εI over the span of the increasing grid `delta`.

        On a cell Φ is at least a matrix parabola whose second derivative bounds its own, and that parabola is a convex
        combination of its three Bézier control points.
        """
        identity, shifted = np.eye(self.basis.shape[1]), 1 + delta[:, None]
        values = self._compute_costs(delta)[:, None] * identity - combine(delta[:, None] ** np.arange(3), multipliers)
        curvatures = 2 * self.model.eigenvalues / shifted[:-1] ** 3 - 1 / shifted[1:] ** 2
        second_derivatives = curvatures[:, None] * identity - 2 * multipliers[2]
        controls = (values[:-1] + values[1:]) / 2 - second_derivatives * (np.diff(delta) ** 2 / 4)[:, None, None]
        eigenvalues = np.linalg.eigvalsh(np.concatenate([values, controls]))
        error = (
            self.model.rounding_error * np.linalg.norm(multipliers, axis=(1, 2)) @ np.abs(delta).max() ** np.arange(3)
        )
        return float((eigenvalues[:, 0] - self.model.rounding_error * np.abs(eigenvalues[:, -1])).min() - error)

    def bound_interval(self, interval: Array) -> float:
        """Return a lower bound on L − L̂ where the eigenvalue of largest magnitude lies in `interval`."""
        extreme = float(interval[np.abs(interval).argmax()])
        multipliers, grid = self._interpolate(extreme), self._build_grid(abs(extreme))
        grid = np.append(np.linspace(grid[:-1], grid[1:], VERIFICATION_SUBDIVISIONS, endpoint=False, axis=1), grid[-1])
        free = self._bound_cells(grid, multipliers[:3])
        bound = np.trace(multipliers[0]).real - multipliers[3, 0, 0].real + (len(multipliers[0]) - 1) * free
        return float(bound + self._bound_cells(interval, multipliers[:3]))


def _choose_first_knots(intervals: Array) -> list[float]:
    """Return eigenvalues that span the intervals of each sign; those where a bound most often fails come first."""
    knots: list[float] = []
    for side in (intervals[intervals > 0], intervals[intervals < 0]):
        if len(side):
            count = int(np.abs(np.log(side.max() / side.min())) / np.log(KNOT_RATIO)) + 2
            knots += np.geomspace(side.min(), side.max(), count).tolist()
    return sorted(knots, key=lambda knot: abs(knot - 4) / (abs(knot) + 4))


def prove_with_matrices(bound: MatrixBound, report_progress: Callable[[int], None]) -> SpectralProof | None:
    """Return the proof, or None. Programs are solved only for the radii that scalar multipliers leave open."""
    radius, gap = bound_locally(bound.model)
    if not (radius and bound.model.has_finite_range):
        return None
    intervals, margin = close_intervals(bound.model, radius, stop_early=False)
    knots = _choose_first_knots(intervals)
    for _ in range(MAX_REFINEMENTS):
        if not 0 < len(intervals) <= MAX_INTERVAL_COUNT or len(bound.knots) + len(knots) > MAX_PROGRAM_COUNT:
            break
        for knot in knots:
            report_progress(len(bound.knots))
            if not bound.add_knot(knot):
                return None
        bounds = np.array([bound.bound_interval(interval) for interval in intervals])
        margin, is_open = bounds.min(initial=margin, where=bounds > 0), ~(bounds > 0)
        # Between two knots, a new one goes to the middle of the open intervals.
        centers = intervals[is_open].mean(axis=1)
        gaps = np.searchsorted(sorted(bound.knots), centers)
        knots = [float(np.median(centers[gaps == index])) for index in np.unique(gaps)]
        intervals = split_intervals(intervals[is_open])
    return None if len(intervals) else SpectralProof(gap, float(margin), radius)
