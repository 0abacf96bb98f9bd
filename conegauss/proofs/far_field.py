"""Bounds from sorted eigenvalues. They hold on any box, however large and however close to singular matrices.

They need every S_b to be I. Then L >= const + Σ w (f(λ) − 1) over the eigenvalues λ of Σ, with f(x) = log x + 1/x:
the mean term is nonnegative, and the REML term is at least its value at Σ = I less ω log λmax, which costs each
weight ω and the constant ω.
"""

from typing import NamedTuple

import numpy as np

from conegauss.proofs.chart import Chart
from conegauss.proofs.likelihood import Expansion, StackExpansion, combine, compute_eigenvalues
from conegauss.proofs.remainder import MAX_RELATIVE_RADIUS, compute_log_remainder
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.linalg import get_diagonal

MIN_EIGENVALUE = 1e-100
WEYL_BISECTION_COUNT, MINOR_BISECTION_COUNT, FRANK_WOLFE_STEP_COUNT = 12, 6, 4


def enclose_eigenvalues(centers: Array, enclosures: Array, errors: Array) -> tuple[Array, Array]:
    """Return bounds on the sorted eigenvalues of the matrices between `centers` ∓ `enclosures`, by Weyl's theorem."""
    lower, upper = compute_eigenvalues(centers - enclosures), compute_eigenvalues(centers + enclosures)
    return lower - errors[..., None], upper + errors[..., None]


def _join(parts: list[Array]) -> Array:
    """Concatenate (..., m, d) arrays into (..., J)."""
    return np.concatenate([part.reshape(*part.shape[:-2], -1) for part in parts], axis=-1)


class _Minors(NamedTuple):
    """For each eigenvalue j: a diagonal entry `centers + slopes·u` of Σ in the centre's eigenvectors, for |uₖ| <= 1.

    If `is_reliable`, the sum of `log_pivots + slopes·u / centers` from j upwards is at most the logarithm of the
    product of the eigenvalues from j upwards.
    """

    centers: Array
    slopes: Array
    log_pivots: Array
    is_reliable: Array


def _bound_minors(stack: StackExpansion, enclosure: Array, half_widths: Array, errors: Array) -> _Minors:
    """By interlacing that product is at least the trailing principal minor, whose logarithm is expanded."""
    d, scales = stack.eigenvalues.shape[-1], 1 / stack.ratios
    directions = stack.directions * half_widths[:, :, None, None, None]
    # Row i of `rows` holds the entries that the trailing block from i has and that from i + 1 has not.
    rows = (directions * np.sqrt(np.triu(np.ones((d, d)) + np.tri(d, k=-1).T))).transpose(0, 2, 3, 1, 4)
    grams = np.cumsum((rows @ conjugate_transpose(rows)).real[:, :, ::-1], axis=2)[:, :, ::-1]
    squares = np.abs(grams).sum(axis=(3, 4))
    entries = np.abs(conjugate_transpose(stack.whitener) @ enclosure @ stack.whitener)
    row_sums = (np.cumsum(entries[..., ::-1], axis=-1)[..., ::-1] * np.tri(d)).max(axis=-2)
    relative_errors = errors[..., None] / scales
    radii = np.minimum(np.sqrt(squares), row_sums) + relative_errors
    is_reliable = (radii < MAX_RELATIVE_RADIUS) & (relative_errors < 1e-6)
    is_reliable &= np.abs(stack.eigenvalues / scales - 1) < 1e-14
    radii = np.minimum(radii, MAX_RELATIVE_RADIUS)
    losses = compute_log_remainder(-radii) * squares + 2 * d * relative_errors / (1 - radii)
    losses[..., :-1] -= losses[..., 1:].copy()
    is_reliable = np.minimum.accumulate(is_reliable[..., ::-1], axis=-1)[..., ::-1]
    slopes = get_diagonal(directions) * scales[:, None]
    return _Minors(stack.eigenvalues + errors[..., None], slopes, np.log(scales) - losses, is_reliable)


class EigenvalueBound:
    def __init__(self, chart: Chart) -> None:
        self.chart, self.likelihood = chart, chart.likelihood
        self.weights = self.likelihood.weights - self.likelihood.reml_weight
        self.constant = self.likelihood.compute_identity_log_term() + self.likelihood.degree

    def _add_constant(self, excess: Array) -> Array:
        error = self.likelihood.unit_error * self.likelihood.condition
        return self.constant + excess - error * (self.likelihood.degree + np.abs(excess))

    def _clip_logarithms(self, lower: Array, upper: Array, bisection_count: int) -> tuple[Array, Array, Array]:
        """Return the log λ in [lower, upper] + log s that minimise Σ w f(λ), log s, and the error of log s.

        The scale s is 1 unless the chart is scale-free. The sum is convex in log s.
        """
        log_scales, steps = np.zeros((len(lower), 1)), np.zeros((len(lower), 1))
        if self.chart.is_scale_free:
            least, greatest = upper.min(axis=1, keepdims=True), upper.max(axis=1, keepdims=True)
            log_scales, steps = -(greatest + least) / 2, (greatest - least) / 2
            for _ in range(bisection_count):
                slopes = np.expm1(-np.minimum(np.maximum(lower + log_scales, 0), upper + log_scales)) @ self.weights
                steps /= 2
                log_scales += np.where(slopes[:, None] > 0, steps, -steps)
        return np.minimum(np.maximum(lower + log_scales, 0), upper + log_scales), log_scales, steps[:, 0]

    def bound_boxes(self, points: Array, half_widths: Array) -> Array:
        """Return the bound in which each eigenvalue takes the best value of its own interval."""
        parts = [
            enclose_eigenvalues(combine(points, stack.basis), combine(half_widths, absolute), errors)
            for stack, absolute, errors in zip(
                self.likelihood.stacks,
                self.chart.absolute_bases,
                self.chart.bound_matrix_errors(points, half_widths),
                strict=True,
            )
        ]
        lower, upper = (np.log(np.maximum(_join(list(side)), MIN_EIGENVALUE)) for side in zip(*parts, strict=True))
        logarithms, _, steps = self._clip_logarithms(lower, upper, WEYL_BISECTION_COUNT)
        inverses = np.expm1(-logarithms)
        # The tangent in log s covers the last bracket of the bisection.
        excess = (logarithms + inverses) @ self.weights - np.abs(inverses @ self.weights) * steps
        return np.where(upper.min(axis=1) > np.log(MIN_EIGENVALUE), self._add_constant(excess), np.inf)

    def _sort_coefficients(self, coefficients: Array) -> Array:
        """Lower `coefficients` until they increase within each block."""
        parts = np.split(coefficients, np.cumsum([s.weights.size * s.order for s in self.likelihood.stacks])[:-1], 1)
        blocks = [part.reshape(len(part), -1, s.order) for part, s in zip(parts, self.likelihood.stacks, strict=True)]
        return _join([np.minimum.accumulate(block[..., ::-1], axis=-1)[..., ::-1] for block in blocks])

    def refine_bounds(
        self, expansion: Expansion, enclosures: list[Array], points: Array, half_widths: Array
    ) -> tuple[Array, Array]:
        """Return a bound in which the eigenvalues move together, and the (N, p) loss that each side causes.

        f(λ) >= c log λ + m − m log m for m = 1 − c > 0. If c increases with λ, Σ c log λ is a positive combination of
        the products of the largest eigenvalues and of the inverse products of the smallest. Principal minors bound
        both, by functions that are linear on the box. Frank–Wolfe steps choose c.
        """
        errors = self.chart.bound_matrix_errors(points, half_widths)
        arguments = zip(expansion.stacks, enclosures, errors, strict=True)
        parts = [_bound_minors(stack, enclosure, half_widths, error) for stack, enclosure, error in arguments]
        centers, slopes, log_pivots, is_reliable = (_join(list(field)) for field in zip(*parts, strict=True))
        spreads = np.abs(slopes).sum(axis=1)
        largest = np.maximum(centers + spreads, MIN_EIGENVALUE)
        pivot_factors = np.where(is_reliable, expansion.ratios, 0)
        log_pivots = np.where(is_reliable, log_pivots, np.log(MIN_EIGENVALUE))
        excess, point = np.full(len(points), -np.inf), np.zeros_like(half_widths)
        for step in range(FRANK_WOLFE_STEP_COUNT):
            changes = np.vecmat(point, slopes)
            references = np.maximum(centers + changes, largest / 2) if step else largest
            lower, upper = log_pivots + changes * pivot_factors, np.log(references)
            logarithms, log_scales, _ = self._clip_logarithms(lower, upper, MINOR_BISECTION_COUNT)
            coefficients = self._sort_coefficients(-np.expm1(-logarithms))
            positive, negative = np.maximum(coefficients, 0), np.minimum(coefficients, 0)
            if self.chart.is_scale_free:
                # The scale cancels if Σ w c = 0.
                totals = np.array([positive @ self.weights, -negative @ self.weights])[..., None]
                positive, negative = np.array([positive, negative]) * (totals.min(axis=0) / (totals + 1e-300))
            masses = np.maximum(1 - positive - negative, 1e-300)
            terms = masses * (1 - np.log(masses)) - 1 + positive * log_pivots
            terms += negative * (upper + centers / references - 1)
            gradient = np.matvec(slopes, (positive * pivot_factors + negative / references) * self.weights)
            excess = np.maximum(excess, terms @ self.weights - np.abs(gradient).sum(axis=1))
            point -= (np.sign(gradient) + point) * (2 / (step + 2))
        # Small eigenvalues do not need short sides: their terms are convex.
        damping = 1 / (expansion.ratios * np.maximum(np.maximum(centers, np.exp(-log_scales)), spreads))
        losses = half_widths * expansion.compute_norms(damping) + np.abs(gradient)
        return np.where(largest.min(axis=1) > MIN_EIGENVALUE, self._add_constant(excess), np.inf), losses
