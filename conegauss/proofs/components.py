"""Variance-component models, whose sample covariances may be singular: Σ = σB₀ + M with B₀ ≻ 0 and M ⪰ 0.

Near a singular Σ the ratio M/σ is large, so that its log-determinant alone excludes a minimum there.
"""

from typing import NamedTuple

import numpy as np

from conegauss.ir.triangles import smat, svec
from conegauss.proofs.box_program import ConeRows
from conegauss.proofs.chart import Chart, compute_absolute_values
from conegauss.proofs.far_field import MIN_EIGENVALUE, enclose_eigenvalues
from conegauss.proofs.likelihood import (
    ROUNDING_FACTOR,
    AffineLikelihood,
    Expansion,
    combine,
    compute_eigenvalues,
    decompose,
)
from conegauss.proofs.presolve import SPLIT_TOLERANCE, split_blocks, whiten_blocks
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.linalg import get_diagonal, standardize

# A residual sum of squares below this fraction of the total is rounding error.
MIN_RESIDUAL_RATIO = 1e-20
MAX_CORNER_CONDITION = 1e6


class ComponentModel(NamedTuple):
    """In `likelihood`, B₀ = I and σ = y[`floor_index`]. `null_masks` mark the variables on which every M vanishes."""

    likelihood: AffineLikelihood
    floor_index: int
    null_masks: list[Array]
    has_matrix_component: bool


def _is_semidefinite(matrices: Array) -> bool:
    values = compute_eigenvalues(matrices)
    return bool((values[..., 0] >= -SPLIT_TOLERANCE * np.abs(values).max(axis=-1)).all())


def _find_matrix_component(likelihood: AffineLikelihood, lmi: Array) -> tuple[Array, Array] | None:
    """Return the parameters of an LMI G ⪰ 0 and their values at G = I, if they are G's entries and add ZGZᴴ to Σ.

    G ↦ Σ is semidefinite if it takes a generic vvᵀ, hence every one, to rank 1, and its trace is nonnegative on G ⪰ 0.
    """
    indices = np.flatnonzero(lmi.any(axis=(1, 2)))
    packed = svec(lmi[indices])
    if lmi[0].any() or len(packed) != packed.shape[1] or (np.count_nonzero(packed, axis=0) != 1).any():
        return None
    inverse, vectors = np.linalg.inv(packed), np.cos(np.arange(1, 1 + 2 * len(lmi[0])) ** 1.5).reshape(2, -1, 1)
    for stack in likelihood.stacks:
        images = combine(inverse, stack.basis[indices])
        values = np.sort(np.abs(compute_eigenvalues(combine(svec(vectors @ vectors.mT), images))))
        is_rank_one = (values[..., :-1] <= 100 * SPLIT_TOLERANCE * values[..., -1:]).all()
        if not (is_rank_one and _is_semidefinite(smat(get_diagonal(images).sum(axis=-1).T))):
            return None
    return indices, svec(np.eye(len(lmi[0]))) @ inverse


def _has_resolved_ranks(likelihood: AffineLikelihood, floor_index: int, indices: Array) -> bool:
    """Return whether each eigenvalue of the components `indices` that the bounds neglect is only rounding error.

    The bounds judge by the norm of a whitened component, beside which all of diag(1e15, 1, 1) but one entry is
    negligible. Its true rank and signs show once it is scaled to a unit diagonal.
    """
    if (whitened := whiten_blocks(likelihood, [stack.basis[floor_index] for stack in likelihood.stacks])) is None:
        return False
    for stack, whitened_stack in zip(likelihood.stacks, whitened.stacks, strict=True):
        matrices, d = stack.basis[indices], stack.order
        variances = np.abs(get_diagonal(matrices))
        exact = np.abs(compute_eigenvalues(standardize(matrices, np.where(variances > 0, variances, 1))))
        ranks = (exact > ROUNDING_FACTOR * d * exact.max(axis=-1, keepdims=True)).sum(axis=-1)
        values = compute_eigenvalues(whitened_stack.basis[indices])
        if ((values > SPLIT_TOLERANCE * d * np.linalg.norm(values, axis=-1, keepdims=True)).sum(axis=-1) < ranks).any():
            return False
    return True


def find_component_model(
    likelihood: AffineLikelihood, constraints: ConeRows, original: AffineLikelihood
) -> ComponentModel | None:
    """Return the model in this form, or None unless the constraints make each of its terms semidefinite.

    `original` is `likelihood` before any rotation of the variables.
    """
    rows = np.vstack([constraints.linear, *(get_diagonal(lmi).T for lmi in constraints.semidefinite)])
    is_bound = (np.count_nonzero(rows[:, 1:], axis=1) == 1) & (rows[:, 0] <= 0)
    is_nonnegative = np.append(True, (rows[is_bound, 1:] > 0).any(axis=0))
    interior, is_covered = np.zeros(len(is_nonnegative)), np.zeros(len(is_nonnegative), bool)
    for lmi in constraints.semidefinite:
        if len(lmi[0]) > 1 and (found := _find_matrix_component(likelihood, lmi)) and not is_covered[found[0]].any():
            interior[found[0]], is_covered[found[0]] = found[1], True
    scalars = np.flatnonzero(~is_covered)
    if not (is_nonnegative[scalars].all() and all(_is_semidefinite(s.basis[scalars]) for s in likelihood.stacks)):
        return None
    norms = np.max([np.linalg.norm(stack.basis, axis=(2, 3)).max(axis=1) for stack in likelihood.stacks], axis=0)
    interior[scalars] = np.divide(1, norms, out=np.zeros_like(norms), where=norms > 0)[scalars]
    # The offset is the best floor, since it does not vanish; then the most nearly diagonal matrix.
    counts = np.sum([np.count_nonzero(stack.basis, axis=(1, 2, 3)) for stack in likelihood.stacks], axis=0)
    for index in sorted(scalars[norms[scalars] > 0], key=lambda k: (k > 0, counts[k])):
        if (whitened := whiten_blocks(likelihood, [stack.basis[index] for stack in likelihood.stacks])) is not None:
            if not _has_resolved_ranks(original, index, scalars[(norms[scalars] > 0) & (scalars != index)]):
                continue
            split, masks = split_blocks(whitened, np.eye(len(interior))[index], interior)
            return ComponentModel(split, int(index), masks, bool(is_covered.any()))
    return None


def _compute_limit_residual(model: ComponentModel) -> float:
    """Return the infimum of the quadratic term at Σ = I + M: the residual on the variables where M vanishes."""
    total, rows, squares = 0.0, [], 0.0
    for stack, mask in zip(model.likelihood.stacks, model.null_masks, strict=True):
        assert stack.scatter is not None
        total += stack.weights @ (get_diagonal(stack.scatter) * mask).sum(axis=1)
        squares += stack.weights @ get_diagonal(stack.scatter).sum(axis=1) + np.linalg.norm(stack.cells[..., -1]) ** 2
        rows.append(stack.cells[mask[stack.cell_blocks]])
    # Householder's factor spans at least the design, whatever its rank, so this does not overstate the residual.
    triangle = np.linalg.qr(np.vstack([*rows, np.zeros((rows[0].shape[1],) * 2)]), mode="r")
    total += abs(triangle[-1, -1]) ** 2
    return float(total) * (1 - 1e-6) if total > MIN_RESIDUAL_RATIO * squares else 0.0


def _compute_leverages(likelihood: AffineLikelihood) -> list[Array]:
    """Return for each block the largest eigenvalue of its part of the hat matrix at Σ = I."""
    designs = [stack.cells[..., :-1] for stack in likelihood.stacks]
    rows = np.vstack([design.reshape(-1, design.shape[2]) for design in designs])
    inverse, leverages = np.linalg.inv(np.linalg.qr(rows, mode="r")), []
    for stack, design in zip(likelihood.stacks, designs, strict=True):
        hats = np.zeros(stack.basis.shape[1:], rows.dtype)
        np.add.at(hats, stack.cell_blocks, design @ inverse @ conjugate_transpose(design @ inverse))
        leverages.append(compute_eigenvalues(hats)[:, -1] * (1 + 1e-9))
    return leverages


class Corner(NamedTuple):
    """L >= `constant` + `weight` log(y[`component`] / `row` @ y), which is large where that component dominates."""

    constant: float
    weight: float
    component: int
    row: Array


def _compute_geometric_means(matrices: Array, errors: Array) -> Array:
    """Return a lower bound on det^(1/d) of each of the (k, d, d) semidefinite `matrices`."""
    return np.exp(np.log(np.maximum(compute_eigenvalues(matrices) - errors[:, None], 1e-300)).mean(axis=1))


def _find_corner(likelihood: AffineLikelihood, index: int) -> Corner | None:
    """Bound the likelihood of one block near a singular component, on whose null space the others are definite.

    det Σ is at least the determinant on that null space times that of the component on its range. By Minkowski's
    inequality the first is at least (Σ gₖyₖ)ⁿ for the geometric means gₖ, and there 1/B is at most its tangent Σ mₖyₖ.
    """
    stack = likelihood.stacks[0]
    values, vectors = decompose(stack.basis[index, 0])
    is_null, errors = values <= SPLIT_TOLERANCE * values[-1], stack.errors[:, 0]
    if not (values[-1] > 0 and stack.cells.shape[2] <= (null_count := int(is_null.sum()))):
        return None
    projected = stack.transform(vectors[None, :, is_null])
    is_other = stack.basis.any(axis=(1, 2, 3)) & (np.arange(len(errors)) != index)
    means = _compute_geometric_means(projected.basis[:, 0], 4 * errors)
    columns = np.column_stack([is_other / np.maximum(means, MIN_EIGENVALUE), np.eye(len(errors))])
    expansion = AffineLikelihood((projected,)).change_coordinates(columns).expand(np.eye(1, len(errors) + 1))
    quadratic_term, slopes = expansion.quadratic_term[0], -expansion.compute_gradients()[1][0]
    if not (expansion.condition[0] < MAX_CORNER_CONDITION and quadratic_term > 0):
        return None
    row, degree, weight = is_other * np.maximum(slopes, 0) * (1 + 1e-5), likelihood.degree, stack.weights[0]
    log_ratio = np.log((means[is_other] / (row[is_other] + 1e-300)).min())
    log_det = np.log(np.maximum(values[~is_null] - errors[index], 1e-300)).sum()
    constant = likelihood.constant + weight * (null_count * log_ratio + log_det)
    constant += degree * (2 * np.log(quadratic_term) - np.log(degree) + 1)
    return Corner(float(constant), weight * (stack.order - null_count), index, row)


class ComponentBound:
    """L = A(I + M/σ) + N log s + B(I + M/σ)/s, where s = σ/y₀ is the true coefficient of B₀.

    A increases with M, by at least Σ (w − εh) log(1 + λ(M)/σ) for the blocks' leverages h. B is at least its limit.
    """

    def __init__(self, chart: Chart, model: ComponentModel) -> None:
        self.chart, likelihood = chart, chart.likelihood
        self.floor, self.is_offset = chart.columns[model.floor_index], model.floor_index == 0
        self.bases = [s.basis - self.floor[:, None, None, None] * np.eye(s.order) for s in likelihood.stacks]
        pairs = zip(self.bases, likelihood.stacks, strict=True)
        self.absolute_bases = [compute_absolute_values(basis[1:], stack.basis[0]) for basis, stack in pairs]
        self.weights = [stack.weights for stack in likelihood.stacks]
        if likelihood.reml_factor:
            leverages = _compute_leverages(likelihood)
            self.weights = [w - likelihood.reml_factor * h for w, h in zip(self.weights, leverages, strict=True)]
        self.constant = likelihood.compute_identity_log_term()
        self.limit_residual, self.corners = _compute_limit_residual(model), []
        is_plain = len(likelihood.stacks) == len(likelihood.stacks[0].weights) == 1 and not likelihood.reml_factor
        if is_plain and not (self.limit_residual or model.has_matrix_component):
            self.corners = [c for k in range(len(chart.columns)) if (c := _find_corner(model.likelihood, k))]

    def _bound_log_term(self, points: Array, half_widths: Array) -> Array:
        """Return a lower bound on A(I + M/σ); it is infinite if no point of the box has σ >= 0 and M ⪰ 0."""
        lowest, highest = _enclose_linear(self.floor, points, half_widths)
        bounds = np.where(highest > 0, self.constant, np.inf)
        errors = self.chart.bound_matrix_errors(points, half_widths)
        for basis, absolute, weights, error in zip(self.bases, self.absolute_bases, self.weights, errors, strict=True):
            lower, upper = enclose_eigenvalues(combine(points, basis), combine(half_widths, absolute), 2 * error)
            # A block with a negative weight needs an upper bound instead.
            is_increasing = weights[:, None] >= 0
            divisors = np.maximum(np.where(is_increasing, highest[:, None, None], lowest[:, None, None]), 1e-200)
            ratios = np.maximum(np.where(is_increasing, lower, upper), 0) / divisors
            terms = np.where(is_increasing | (lowest[:, None, None] > 0), np.log1p(ratios), 1e100)
            bounds += terms.sum(axis=2) @ weights
        return bounds

    def _add_scale_terms(self, log_terms: Array, residuals: Array, points: Array, half_widths: Array) -> Array:
        """Return `log_terms` plus the minimum of N log s + `residuals`/s over the scales s of each box."""
        degree = self.chart.likelihood.degree
        scales = np.ones(len(points)) if self.is_offset else residuals / degree
        if not (self.is_offset or self.chart.is_scale_free):
            floors, denominators = (
                _enclose_linear(r, points, half_widths) for r in (self.floor, self.chart.denominator)
            )
            scales = np.maximum(scales, floors[0] / np.maximum(denominators[1], MIN_EIGENVALUE))
            scales = np.where(denominators[0] > 0, np.minimum(scales, floors[1] / (denominators[0] + 1e-200)), scales)
        divisors = np.where(scales > 0, scales, 1)
        bounds = log_terms + degree * np.log(divisors) + residuals / divisors
        error = self.chart.likelihood.unit_error * self.chart.likelihood.condition * degree
        return np.where(log_terms == np.inf, np.inf, np.where(scales > 0, bounds - error, -np.inf))

    def bound_boxes(self, points: Array, half_widths: Array) -> Array:
        residuals = np.full(len(points), self.limit_residual)
        bounds = self._add_scale_terms(self._bound_log_term(points, half_widths), residuals, points, half_widths)
        for corner in self.corners:
            lowest = _enclose_linear(self.chart.columns[corner.component], points, half_widths)[0]
            highest = _enclose_linear(corner.row @ self.chart.columns, points, half_widths)[1]
            bounds = np.fmax(
                bounds, corner.constant + corner.weight * np.log(lowest / np.maximum(highest, MIN_EIGENVALUE))
            )
        return bounds

    def refine_bounds(
        self, expansion: Expansion, enclosures: list[Array], points: Array, half_widths: Array
    ) -> tuple[Array, Array]:
        """1/B is concave and increasing in Σ, so its tangent at the matrix that whitens the centre bounds it."""
        quadratic_term = expansion.quadratic_term
        spreads = np.vecdot(np.abs(expansion.compute_gradients()[1]), half_widths)
        pairs = zip(self.chart.bound_matrix_errors(points, half_widths), expansion.stacks, strict=True)
        errors = np.max([(e / (np.abs(stack.eigenvalues).min(axis=2) + 1e-200)).max(axis=1) for e, stack in pairs], 0)
        residuals = quadratic_term**2 / (quadratic_term + spreads + 1e-200) * np.maximum(1 - 4 * errors, 0)
        residuals = np.maximum(residuals * _enclose_linear(self.floor, points, half_widths)[0], self.limit_residual)
        bounds = self._add_scale_terms(self._bound_log_term(points, half_widths), residuals, points, half_widths)
        norms = expansion.compute_norms(np.ones_like(expansion.ratios))
        if self.chart.is_projective:
            highest = np.maximum(_enclose_linear(self.chart.denominator, points, half_widths)[1], MIN_EIGENVALUE)
            norms += np.sqrt(self.chart.likelihood.degree) * np.abs(self.chart.denominator[1:]) / highest[:, None]
        return bounds, half_widths * norms


def _enclose_linear(row: Array, points: Array, half_widths: Array) -> tuple[Array, Array]:
    """Return the range over each box of a linear function that is nonnegative on the feasible set."""
    spreads = half_widths @ np.abs(row[1:])
    spreads += 1e-14 * (np.abs(points) @ np.abs(row) + spreads)
    return np.maximum(points @ row - spreads, 0), points @ row + spreads
