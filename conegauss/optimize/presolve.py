"""Affine changes of variables, and the one that eliminates equality constraints."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import linalg, sparse

from conegauss.ir.cones import ConeConstraint
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import Matrix

EQUILIBRATION_ROUNDS = 6
RANK_TOLERANCE = 1e-11
# Up to this many unknowns, products with a dense null-space basis are faster than with a sparse one.
MAX_DENSE_UNKNOWNS = 300


def _multiply_stack(stack: Array, matrix: Any) -> Array:
    if not sparse.issparse(matrix):
        return stack @ matrix
    return (stack.reshape(-1, stack.shape[-1]) @ matrix).reshape(*stack.shape[:-1], matrix.shape[1])


@dataclass(frozen=True, eq=False)
class AffineMap:
    """y ↦ `origin + basis @ y`. The methods accept stacks along leading axes."""

    origin: Array
    basis: Matrix

    def apply(self, points: Array) -> Array:
        return self.origin + self.apply_linear(points)

    def apply_linear(self, steps: Array) -> Array:
        return _multiply_stack(steps, self.basis.T)

    def apply_transpose(self, gradients: Array) -> Array:
        return _multiply_stack(gradients, self.basis)

    def substitute(self, constraint: ConeConstraint) -> ConeConstraint:
        """Return the dense `constraint` as one on y."""
        return constraint.replace_rows(self.apply_transpose(constraint.matrix), constraint.compute_slack(self.origin))


class InconsistentEqualitiesError(Exception):
    """The equalities have no solution; `row_mask` selects an inconsistent subset."""

    def __init__(self, row_mask: Array) -> None:
        self.row_mask = row_mask


def eliminate_equalities(matrix: Array, offset: Array, scales: Array) -> tuple[AffineMap, Array]:
    """Return the solutions of `matrix @ x + offset = 0` as a map of the free unknowns, and the indices of those."""
    # The rank is computed from the equilibrated coefficients alone, so that it does not depend on `scales`.
    row_scales, column_scales = np.ones(len(matrix)), np.ones(len(scales))
    for _ in range(EQUILIBRATION_ROUNDS):
        magnitudes = np.abs(matrix) * column_scales * row_scales[:, None]
        row_scales /= np.sqrt(np.where((largest := magnitudes.max(axis=1, initial=0)) > 0, largest, 1))
        column_scales /= np.sqrt(np.where((largest := magnitudes.max(axis=0)) > 0, largest, 1))
    scaled, constant = matrix * column_scales * row_scales[:, None], offset * row_scales
    triangle, order = linalg.qr(scaled.T, mode="r", pivoting=True, check_finite=False)
    independent = order[: np.count_nonzero(np.abs(triangle.diagonal()) > RANK_TOLERANCE)]
    # Solving for the largest unknowns leaves no small one as a difference of large ones.
    basic = _select_pivots(scaled[independent], scales / column_scales)
    free = np.setdiff1d(np.arange(len(scales)), basic)
    square = scaled[np.ix_(independent, basic)]
    solved = -np.linalg.solve(square, np.column_stack([scaled[np.ix_(independent, free)], constant[independent]]))
    terms = np.abs(scaled[:, basic]) @ np.abs(solved[:, -1]) + np.abs(constant)
    residuals = np.abs(scaled[:, basic] @ solved[:, -1] + constant) - 1e-10 * terms
    if residuals.max() > 1e-15 * np.abs(solved[:, -1]).max(initial=0):
        row_mask = np.arange(len(matrix)) == residuals.argmax()
        row_mask[independent] = np.abs(np.linalg.solve(square.T, scaled[residuals.argmax(), basic])) > 1e-9
        raise InconsistentEqualitiesError(row_mask)
    coupling = np.where(np.abs(solved[:, :-1]) > 1e-14, solved[:, :-1], 0)
    coupling = coupling * column_scales[basic, None] / column_scales[free]
    origin = np.zeros(len(scales))
    origin[basic] = solved[:, -1] * column_scales[basic]
    basis = sparse.vstack([sparse.csr_array(coupling), sparse.eye_array(len(free))], format="csr")
    basis = basis[np.argsort(np.concatenate([basic, free]))]
    return AffineMap(origin, basis.toarray() if len(scales) <= MAX_DENSE_UNKNOWNS else basis), free


def _select_pivots(rows: Array, priorities: Array) -> Array:
    """Return one column for each of the independent `rows`, by Gaussian elimination with threshold pivoting."""
    rows, pivots = rows.copy(), []
    for k, row in enumerate(rows):
        magnitudes = np.abs(row)
        column = int(np.where(magnitudes > 1e-6 * magnitudes.max(), magnitudes * priorities, 0).argmax())
        pivots.append(column)
        later = k + 1 + np.flatnonzero(rows[k + 1 :, column])
        rows[later] -= np.outer(rows[later, column] / row[column], row)
    return np.array(pivots, dtype=int)
