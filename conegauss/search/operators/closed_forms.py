"""Loewner bounds on all of Σ. With no structure, bounds that are multiples of one matrix clip the eigenvalues of S.

In units where that matrix is I, the problem is convex in Σ⁻¹ and invariant under rotations that fix S. So Σ has the
eigenvectors of S, and each eigenvalue minimises log λ + s/λ on an interval. A bound on the condition number makes the
interval [αt, βt], and the objective is then convex in 1/t.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg

from conegauss.composite import CompositeProgram
from conegauss.constraints.terms import as_square
from conegauss.ir import Cone
from conegauss.utils.arrays import Array, conjugate_transpose, symmetrize
from conegauss.utils.linalg import get_diagonal, try_cholesky

PROPORTIONALITY_TOLERANCE = 1e-14
BISECTION_STEPS = 64


class LoewnerBound(NamedTuple):
    """That term is `coefficient * (Σ − matrix) ⪰ 0`; if `is_scaled`, `matrix` is multiplied by the one scalar."""

    term_index: int
    coefficient: float
    matrix: Array
    is_scaled: bool


def find_loewner_bounds(program: CompositeProgram) -> list[LoewnerBound]:
    """Return the coupled terms that bound all of Σ by a positive definite matrix."""
    bounds, scalars = [], slice(program.model.parameter_count, program.size)
    for index, (term, coefficient) in enumerate(zip(program.terms, program.matrix_coefficients, strict=True)):
        if term.kind is Cone.PSD and coefficient:
            is_scaled, constant = bool(term.rows.matrix.nnz > len(term.rows.constant)), term.rows.constant
            if is_scaled and (len(program.graph.scalars) > 1 or constant.any()):
                continue
            matrix = as_square(term.rows.matrix[:, scalars].toarray().ravel() if is_scaled else constant) / -coefficient
            is_representable = program.model.is_complex or not matrix.imag.any()
            matrix = symmetrize(matrix.astype(complex) if program.model.is_complex else matrix.real)
            if is_representable and try_cholesky(matrix) is not None:
                bounds.append(LoewnerBound(index, coefficient, matrix, is_scaled))
    return bounds


def _diagonalize(matrix: Array, metric: Array) -> tuple[Array, Array, Array]:
    """Return s, V and U with `matrix` = U diag(s) Uᴴ, `metric` = U Uᴴ and UᴴV = I."""
    if np.count_nonzero(metric) > len(metric):
        values, vectors = linalg.eigh(matrix, metric, check_finite=False)
        return values, vectors, metric @ vectors
    roots = np.sqrt(get_diagonal(metric))[:, None]
    values, vectors = np.linalg.eigh(matrix / roots / roots.T)
    return values, vectors / roots, vectors * roots


def _compose(vectors: Array, values: Array) -> Array:
    columns = vectors[:, values != 0]
    return symmetrize(columns * values[values != 0] @ conjugate_transpose(columns))


def clip_to_bounds(covariance: Array, bounds: list[LoewnerBound]) -> Array:
    """Return `covariance` with its eigenvalues clipped by each constant bound in turn, the lower bounds last."""
    for bound in sorted((bound for bound in bounds if not bound.is_scaled), key=lambda bound: bound.coefficient):
        values, _, vectors = _diagonalize(covariance, bound.matrix)
        covariance = _compose(vectors, (np.maximum if bound.coefficient > 0 else np.minimum)(values, 1))
    return covariance


def _clip_spectrum(values: Array, limits: Array, is_lower: Array) -> tuple[Array, Array]:
    """Return the clipped eigenvalues, and (bounds, d) multipliers: the gradient, at the tightest bound of its side."""
    lower, upper = np.where(is_lower, limits, 0), np.where(is_lower, np.inf, limits)
    clipped, multipliers = np.clip(values, lower.max(), upper.min()), np.zeros((len(limits), len(values)))
    gradient = (clipped - values) / clipped**2
    multipliers[lower.argmax()] += np.maximum(gradient, 0)
    multipliers[upper.argmin()] += np.minimum(gradient, 0)
    return clipped, multipliers


def _solve_scale(values: Array, ratios: Array, is_lower: Array, is_scaled: Array) -> tuple[float, Array, Array] | None:
    """Return the best t, and the eigenvalues and multipliers there; None if t is at an end of its feasible range."""
    if not ((is_scaled & is_lower).any() and (is_scaled & ~is_lower).any() and values[-1] > 0):
        return None
    alpha, beta = ratios[is_scaled & is_lower].max(), ratios[is_scaled & ~is_lower].min()
    floor, cap = ratios[~is_scaled & is_lower].max(initial=0), ratios[~is_scaled & ~is_lower].min(initial=np.inf)
    low = max(min(values.mean(), cap) / (2 * beta), floor / beta)
    high = min(2 * max(values[-1], floor) / alpha, cap / alpha)

    def evaluate(scale: float) -> tuple[float, Array, Array]:
        clipped, multipliers = _clip_spectrum(values, np.where(is_scaled, scale, 1) * ratios, is_lower)
        return float((ratios * is_scaled) @ multipliers.sum(axis=1)), clipped, multipliers

    if alpha > beta or not low < high or not evaluate(low)[0] <= 0 <= evaluate(high)[0]:
        return None
    for _ in range(BISECTION_STEPS):
        if (slope := evaluate(middle := (low * high) ** 0.5)[0]) == 0:
            return middle, *evaluate(middle)[1:]
        low, high = (low, middle) if slope > 0 else (middle, high)
    # Where a constant bound takes over, the slope jumps, and the multipliers of both sides mix to make it zero.
    (below, clipped, first), (above, _, second) = evaluate(low), evaluate(high)
    return low, clipped, first + (second - first) * (below / (below - above) if below else 0)


def solve_by_clipping(program: CompositeProgram, covariance: Array) -> tuple[Array, list[Array]] | None:
    """Return the global minimum for the sample `covariance` and its duals, or None if there is no closed form."""
    model = program.model
    if not (getattr(model, "is_unstructured", False) and program.separable.is_trivial and program.terms):
        return None
    if len(bounds := find_loewner_bounds(program)) < len(program.terms):
        return None
    metric = bounds[0].matrix
    ratios = np.array([(bound.matrix.trace() / metric.trace()).real for bound in bounds])
    for bound, ratio in zip(bounds[1:], ratios[1:], strict=True):
        if not np.allclose(bound.matrix, ratio * metric, PROPORTIONALITY_TOLERANCE, 0):
            return None
    values, dual_vectors, vectors = _diagonalize(covariance, metric)
    values, is_scaled = np.maximum(values, 0), np.array([bound.is_scaled for bound in bounds])
    is_lower, scalars = np.array([bound.coefficient > 0 for bound in bounds]), []
    if ratios[is_lower & ~is_scaled].max(initial=0) > ratios[~is_lower & ~is_scaled].min(initial=np.inf):
        return None
    if is_scaled.any():
        if (solution := _solve_scale(values, ratios, is_lower, is_scaled)) is None:
            return None
        scalars, clipped, multipliers = [solution[0]], *solution[1:]
    elif is_lower.any() or values[0] > 1e-13 * values[-1]:
        clipped, multipliers = _clip_spectrum(values, ratios, is_lower)
    else:
        return None
    theta = model.linearize(np.empty(0)).estimate_parameters(_compose(vectors, clipped))
    duals = [
        _compose(dual_vectors, row / bound.coefficient).ravel() for bound, row in zip(bounds, multipliers, strict=True)
    ]
    return np.concatenate([theta, scalars]), duals
