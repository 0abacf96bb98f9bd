"""Lower bounds on the likelihood over boxes of parameters, thousands at a time. docs/proofs.md derives them."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from conegauss.proofs.box_program import ConeRows, bound_quadratic, restrict_cuts
from conegauss.proofs.chart import Chart
from conegauss.proofs.likelihood import Expansion, combine, compute_eigenvalues
from conegauss.proofs.remainder import MAX_RELATIVE_RADIUS, bound_curvature, compute_log_remainder
from conegauss.utils.arrays import Array, conjugate_transpose

# Past this relative radius the quadratic bound is too weak to be worth its cost.
MAX_QUADRATIC_RADIUS = 1.5


class FarFieldBound(Protocol):
    """Bounds for any box around the (N, 1 + p) `points`, also where Σ is not positive definite."""

    def bound_boxes(self, points: Array, half_widths: Array) -> Array: ...

    def refine_bounds(
        self, expansion: Expansion, enclosures: list[Array], points: Array, half_widths: Array
    ) -> tuple[Array, Array]:
        """Return bounds that use the expansion at the centres, and the (N, p) loss that each side causes."""


class BoxBounds(NamedTuple):
    """For each box: a lower bound on L, L at a feasible centre (or infinity) with its scale, and the side to split."""

    bounds: Array
    values: Array
    scales: Array
    split_axes: Array


class Neighborhood(NamedTuple):
    """L >= `bound` wherever the eigenvalues of RᴴΣR, for each stack's R in `whiteners`, are within `radius` of 1."""

    whiteners: tuple[Array, ...]
    radius: float
    bound: float


class BoxBounder:
    """Bounds for boxes in the coordinates x of `chart`, whose points are z = (1, x)."""

    def __init__(self, chart: Chart, constraints: ConeRows, far_field: FarFieldBound) -> None:
        self.chart, self.likelihood, self.far_field = chart, chart.likelihood, far_field
        if chart.is_projective:
            constraints = replace(constraints, linear=np.vstack([constraints.linear, np.eye(1, len(chart.columns))]))
        self.constraints = constraints.change_coordinates(chart.columns)
        self.neighborhoods: list[Neighborhood] = []

    def bound_boxes(self, centers: Array, half_widths: Array, threshold: float) -> BoxBounds:
        """Bound each box. Once the bound of a box reaches `threshold`, no more work is spent on it."""
        count = len(centers)
        result = BoxBounds(np.full(count, np.inf), np.full(count, np.inf), np.ones(count), half_widths.argmax(axis=1))
        points = np.column_stack([np.ones(count), centers])
        rows, offsets = restrict_cuts(self.constraints.generate_cuts(points), points, half_widths)
        indices = np.flatnonzero((offsets >= -1).all(axis=1))
        if len(indices):
            result.bounds[indices] = self.far_field.bound_boxes(points[indices], half_widths[indices])
            indices = indices[result.bounds[indices] < threshold]
        if not len(indices):
            return result
        points, half_widths, rows, offsets = points[indices], half_widths[indices], rows[indices], offsets[indices]
        enclosures = [combine(half_widths, matrices) for matrices in self.chart.absolute_bases]
        expansion = self.likelihood.expand(points)
        bounds, losses = self.far_field.refine_bounds(expansion, enclosures, points, half_widths)
        result.bounds[indices], result.split_axes[indices] = np.fmax(result.bounds[indices], bounds), losses.argmax(1)
        is_kept = expansion.is_definite & ~(bounds >= threshold)
        is_kept &= np.matvec(np.abs(expansion.diagonals.mT), half_widths).max(axis=1) < MAX_QUADRATIC_RADIUS
        if not is_kept.any():
            return result
        expansion, enclosures = expansion.select(is_kept), [enclosure[is_kept] for enclosure in enclosures]
        indices, points, half_widths, rows, offsets = (
            a[is_kept] for a in (indices, points, half_widths, rows, offsets)
        )
        errors = self.chart.bound_relative_errors(points, half_widths, expansion)
        radii = self._bound_radii(expansion, enclosures, half_widths) * (1 + errors) + errors
        values, scales, bounds = self._bound_quadratically(expansion, points, half_widths, radii, errors, rows, offsets)
        result.values[indices] = np.where((offsets >= 0).all(axis=1), values, np.inf)
        result.scales[indices] = scales
        bounds = np.fmax(result.bounds[indices], bounds)
        is_open = (bounds < threshold) & (radii < MAX_RELATIVE_RADIUS)
        if is_open.any():
            local = self._bound_in_neighborhoods(points[is_open], half_widths[is_open], radii[is_open], values[is_open])
            bounds[is_open] = np.maximum(bounds[is_open], local)
        result.bounds[indices] = bounds
        return result

    def _bound_radii(self, expansion: Expansion, enclosures: list[Array], half_widths: Array) -> Array:
        """Return ρ such that (1 − ρ)Σc ⪯ Σ ⪯ (1 + ρ)Σc throughout each box."""
        squares = np.vecdot(half_widths, np.matvec(np.abs(expansion.compute_gram()), half_widths))
        radii = [
            compute_eigenvalues(conjugate_transpose(stack.whitener) @ enclosure @ stack.whitener).max(axis=(1, 2))
            for stack, enclosure in zip(expansion.stacks, enclosures, strict=True)
        ]
        return np.minimum(np.max(radii, axis=0), np.sqrt(squares / self.likelihood.weights.min()))

    def _bound_quadratically(
        self,
        expansion: Expansion,
        points: Array,
        half_widths: Array,
        radii: Array,
        errors: Array,
        rows: Array,
        offsets: Array,
    ) -> tuple[Array, Array, Array]:
        """Return L at each centre, the scale s of Σ there, and a bound from a quadratic minorant of L on the box."""
        degree, quadratic_term, mean = self.likelihood.degree, expansion.quadratic_term, expansion.mean_terms
        log_gradient, quadratic_gradient = expansion.compute_gradients()
        if self.chart.is_scale_free:
            # L = A + N log(B/N) + N, where B = Bc(1 + z + R), z is linear and 0 <= R <= `remainders`.
            inverse_scales, slopes = degree / quadratic_term, quadratic_gradient / quadratic_term[:, None]
            is_valid, clipped = radii < MAX_RELATIVE_RADIUS, np.minimum(radii, MAX_RELATIVE_RADIUS)
            spreads = np.minimum(np.vecdot(np.abs(slopes), half_widths) * (1 + errors) + errors, clipped)
            gram = expansion.compute_gram(expansion.ratios) + (0 if mean is None else mean.gram)
            remainders = np.vecdot(half_widths, np.matvec(np.abs(gram), half_widths)) / quadratic_term
            remainders = (np.minimum(remainders, clipped**2) + errors) / (1 - clipped)
            factors = inverse_scales * np.log1p(remainders / (1 + spreads)) / remainders
            gradient = log_gradient + degree * slopes
            left, right = slopes, -degree * compute_log_remainder(-spreads)[:, None] * slopes
        else:
            # L = A − N log y₀ + y₀B, where y₀ = y₀c(1 + ξ) and ξ is linear.
            inverse_scales = np.maximum(points @ self.chart.denominator, 1e-100)
            slopes = self.chart.denominator[1:] / inverse_scales[:, None]
            spreads = np.vecdot(np.abs(slopes), half_widths)
            is_valid, spreads = spreads < MAX_RELATIVE_RADIUS, np.minimum(spreads, MAX_RELATIVE_RADIUS)
            factors, scaled_gradient = inverse_scales * (1 - spreads), inverse_scales[:, None] * quadratic_gradient
            gradient = log_gradient + scaled_gradient + (inverse_scales * quadratic_term - degree)[:, None] * slopes
            left, right = slopes, degree * compute_log_remainder(spreads)[:, None] * slopes + scaled_gradient
        values = expansion.log_term - degree * np.log(inverse_scales) + inverse_scales * quadratic_term
        ratios = np.maximum(expansion.ratios - (errors * expansion.ratios.max(axis=1))[:, None], 0)
        curvatures = bound_curvature(factors[:, None] * ratios, -radii[:, None], radii[:, None])
        is_valid &= np.isfinite(curvatures).all(axis=1)
        matrix = expansion.compute_gram(np.where(is_valid[:, None], curvatures, 0))
        cross = left[:, :, None] * right[:, None] * is_valid[:, None, None]
        matrix += (cross + cross.mT) / 2
        if mean is not None:
            matrix += (factors / (1 + radii))[:, None, None] * mean.gram
        gradient, matrix = gradient * half_widths, matrix * half_widths[:, :, None] * half_widths[:, None]
        magnitudes = (degree + inverse_scales * quadratic_term) * (1 + radii) + np.abs(matrix).sum(axis=(1, 2))
        bounds = values + bound_quadratic(gradient, matrix, rows, offsets) - errors * magnitudes
        bounds = np.where(is_valid, bounds, -np.inf)
        if self.chart.is_projective:
            # Near y₀ = 0 the covariance is large, and its log-determinant alone is a bound.
            largest = np.maximum(points @ self.chart.denominator + half_widths @ np.abs(self.chart.denominator[1:]), 0)
            clipped, reml_weight = np.minimum(radii, MAX_RELATIVE_RADIUS), self.likelihood.reml_weight
            change = (degree + reml_weight) * np.log1p(-clipped) - reml_weight * np.log1p(clipped)
            change -= degree * (np.log(largest + 1e-100) + errors)
            is_bounded = radii < MAX_RELATIVE_RADIUS
            bounds = np.where(is_bounded, np.fmax(bounds, expansion.log_term + change), bounds)
        return values, 1 / inverse_scales, bounds

    def _bound_in_neighborhoods(self, points: Array, half_widths: Array, radii: Array, values: Array) -> Array:
        """Return the bound of a neighbourhood of a known minimum for each box that lies in one; otherwise −∞."""
        bounds, denominator = np.full(len(points), -np.inf), self.chart.denominator
        centers, spreads = points @ denominator, half_widths @ np.abs(denominator[1:])
        matrices = [combine(points, stack.basis) for stack in self.likelihood.stacks]
        for neighborhood in self.neighborhoods:
            whitened = [conjugate_transpose(r) @ m @ r for r, m in zip(neighborhood.whiteners, matrices, strict=True)]
            eigenvalues = np.hstack([compute_eigenvalues(m).reshape(len(points), -1) for m in whitened])
            smallest, largest = eigenvalues.min(axis=1) * (1 - radii), eigenvalues.max(axis=1) * (1 + radii)
            radius = neighborhood.radius * MAX_RELATIVE_RADIUS
            if self.chart.is_scale_free:
                # The best scale of such a matrix lies between 1/largest and 1/smallest.
                is_inside = largest <= (1 + radius) * smallest
            else:
                is_inside = largest <= (1 + radius) * (centers - spreads)
                is_inside &= smallest >= (1 - radius) * (centers + spreads)
            bounds[is_inside] = np.maximum(bounds[is_inside], neighborhood.bound)
        return bounds
