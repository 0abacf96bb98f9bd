"""The cones with their projection, its Jacobian, their violation and their scaling; and an affine map into a cone.

Values have shape (..., rows), one cone on the last axis. An LMI is packed by `svec`, and a second-order cone has its
bound first.
"""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from conegauss.ir.triangles import smat, svec, triangle, triangle_size
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import Operator

EQUILIBRATION_ROUNDS = 6


class Cone(StrEnum):
    ZERO = "zero"
    NONNEGATIVE = "nonnegative"
    SECOND_ORDER = "second-order"
    PSD = "psd"

    def rows(self, order: int) -> int:
        """Return the number of rows of one cone of this order."""
        return triangle_size(order) if self is Cone.PSD else order

    @property
    def is_polyhedral(self) -> bool:
        return self is Cone.ZERO or self is Cone.NONNEGATIVE


@dataclass(frozen=True, eq=False)
class ConeConstraint:
    """The constraint that `matrix @ x + offset` lies in a stack of equal cones.

    `order` is the order of each LMI, the length of each second-order cone, and 1 otherwise. `matrix` may be sparse.
    """

    name: str
    cone: Cone
    matrix: Any
    offset: Array
    order: int = 1

    @property
    def rows_per_cone(self) -> int:
        return self.cone.rows(self.order)

    @property
    def count(self) -> int:
        """The number of cones in the stack."""
        return len(self.offset) // self.rows_per_cone

    @cached_property
    def coefficient_matrices(self) -> Array:
        """(unknowns, order, order): the matrix of each unknown in one dense LMI."""
        return smat(self.matrix.T)

    @cached_property
    def gram(self) -> Array:
        return self.matrix.T @ self.matrix

    def compute_slack(self, x: Array) -> Array:
        return self.matrix @ x + self.offset

    def compute_margin(self, x: Array) -> float:
        """Return the least eigenvalue of the slack over the cones; it is negative if x is infeasible."""
        slack = self.compute_slack(x).reshape(-1, self.rows_per_cone)
        return -float(compute_violation(self.cone, slack).max(initial=-np.inf))

    def replace_rows(self, matrix: Any, offset: Array) -> ConeConstraint:
        return ConeConstraint(self.name, self.cone, matrix, offset, self.order)


def compute_violation(cone: Cone, values: Array) -> Array:
    """Return minus the least eigenvalue of each value, or its magnitude for the zero cone: (..., rows) -> (...)."""
    if cone is Cone.PSD:
        return -np.linalg.eigvalsh(smat(values))[..., 0]
    if cone is Cone.SECOND_ORDER:
        return np.linalg.norm(values[..., 1:], axis=-1) - values[..., 0]
    return np.abs(values[..., 0]) if cone is Cone.ZERO else -values[..., 0]


class DualProjection:
    """The projection `point` of `values` onto the dual cone, and its Jacobian J there.

    J is symmetric with eigenvalues in [0, 1], and is never formed. Where the projection has no derivative, J is one
    of its limits.
    """

    def __init__(self, cone: Cone, values: Array) -> None:
        self.cone = cone
        if cone is Cone.PSD:
            self.eigenvalues, self.vectors = np.linalg.eigh(smat(values))
            self.point = svec(self.vectors * np.maximum(self.eigenvalues, 0)[..., None, :] @ self.vectors.mT)
        elif cone is Cone.SECOND_ORDER:
            # A point (t, v) has the eigenvalues t ± |v|, on the axes (1, ±v/|v|).
            norm = np.sqrt(np.vecdot(values[..., 1:], values[..., 1:]))[..., None]
            self.eigenvalues = values[..., :1] + norm * [1, -1]
            self.vectors = np.ones((*values.shape[:-1], 2, values.shape[-1]))
            self.vectors[..., 1:] = (values[..., 1:] / (norm + 1e-300))[..., None, :] * [[1], [-1]]
            self.point = np.vecmat(np.maximum(self.eigenvalues, 0) / 2, self.vectors)
        else:
            self.eigenvalues = np.ones(values.shape) if cone is Cone.ZERO else values
            self.point = values if cone is Cone.ZERO else np.maximum(values, 0)

    def apply_jacobian(self, directions: Array, function: Operator) -> Array:
        """Return `function(J)` times each of (k, cones, rows) `directions`, for `values` of shape (cones, rows)."""
        eigenvalues = self.eigenvalues
        if self.cone.is_polyhedral:
            return directions * function(1.0 * (eigenvalues > 0))
        if self.cone is Cone.SECOND_ORDER:
            transverse = function(_divide_differences(eigenvalues[:, :1], eigenvalues[:, 1:]))
            axial = (function(1.0 * (eigenvalues > 0)) - transverse) / 2
            return transverse * directions + np.vecmat(axial * np.matvec(self.vectors, directions), self.vectors)
        factors = function(_divide_differences(eigenvalues[:, :, None], eigenvalues[:, None]))
        result = np.zeros_like(directions)
        k, lmi = np.nonzero(directions.any(axis=2))  # most unknowns are absent from most LMIs
        basis = self.vectors[lmi]
        result[k, lmi] = svec(basis @ (factors[lmi] * (basis.mT @ smat(directions[k, lmi]) @ basis)) @ basis.mT)
        return result

    def compute_generalized_hessian(self, constraint: ConeConstraint) -> Array:
        """Return MᵀJM for the dense matrix M of `constraint`, for `values` of shape (rows,)."""
        eigenvalues, positive = self.eigenvalues, self.eigenvalues > 0
        if self.cone is Cone.SECOND_ORDER:
            transverse, axes = _divide_differences(*eigenvalues), self.vectors @ constraint.matrix
            return transverse * constraint.gram + axes.T * ((positive - transverse) / 2) @ axes
        if self.cone.is_polyhedral:
            factor = constraint.matrix[positive].T
        else:
            # J vanishes between two eigenvectors with negative eigenvalues, and those are usually the majority.
            weights = np.sqrt(2 * eigenvalues[positive] / (eigenvalues[positive] - np.minimum(eigenvalues, 0)[:, None]))
            rotated = self.vectors.T @ (constraint.coefficient_matrices @ self.vectors[:, positive]) * weights
            factor = np.hstack([rotated[:, ~positive].reshape(len(rotated), -1), svec(rotated[:, positive]) / 2**0.5])
        return factor @ factor.T


def _divide_differences(left: Array, right: Array) -> Array:
    """Return the divided difference of max(λ, 0)."""
    return (np.maximum(left, 0) + np.maximum(right, 0)) / (np.abs(left) + np.abs(right) + 1e-300)


class Scaling(NamedTuple):
    """A linear map of one cone onto itself: row weights if `factor` is a vector, else the congruence T X Tᵀ."""

    factor: Array

    def apply(self, constraint: ConeConstraint) -> ConeConstraint:
        factor = self.factor
        if factor.ndim == 1:
            return constraint.replace_rows(constraint.matrix * factor[:, None], constraint.offset * factor)
        matrix = svec(factor @ constraint.coefficient_matrices @ factor.T).T
        return constraint.replace_rows(matrix, svec(factor @ smat(constraint.offset) @ factor.T))

    def unscale_dual(self, dual: Array) -> Array:
        """Return the dual of the original constraint, given that of the scaled one."""
        return self.factor * dual if self.factor.ndim == 1 else svec(self.factor.T @ smat(dual) @ self.factor)

    def scale_dual(self, dual: Array) -> Array:
        return Scaling(1 / self.factor if self.factor.ndim == 1 else np.linalg.inv(self.factor)).unscale_dual(dual)


def scale_rows(cone: Cone, order: int, row_norms: Array) -> Scaling:
    """Return row weights that preserve the cone and bring rows of these norms to about 1."""
    if cone is Cone.SECOND_ORDER:
        row_norms = np.full(len(row_norms), row_norms[1:].max(initial=0) or row_norms[0])
    elif cone is Cone.PSD:
        row, column, _ = triangle(order)
        roots = np.sqrt(row_norms[row == column])
        roots[roots == 0] = roots.max() or 1.0
        row_norms = roots[row] * roots[column]
    return Scaling(1 / np.where(row_norms > 0, row_norms, 1.0))


def equilibrate(cone: Cone, samples: Array, unit_entries: bool = False) -> Scaling:
    """Return the scaling of one cone under which (rows, k) typical values, `samples`, have norms of about 1.

    With `unit_entries`, the mean square of their entries is 1 instead.
    """
    if cone is not Cone.PSD:
        squares = np.vecdot(samples, samples) / (samples.shape[1] if unit_entries else 1)
        if cone is Cone.SECOND_ORDER:
            squares[:] = squares.mean() if unit_entries else squares.max()
        return Scaling(np.where(squares > 0, squares, 1) ** -0.5)
    matrices = smat(samples.T)
    congruence = np.eye(matrices.shape[1])
    for _ in range(EQUILIBRATION_ROUNDS):
        rows = matrices.reshape(-1, len(congruence))
        values, vectors = np.linalg.eigh(rows.T @ rows)
        if values[-1] <= 0 or 0.1 < values[0] <= values[-1] < 10:
            break
        # A direction in which every matrix vanishes keeps the scale of the largest.
        update = vectors.T * np.where(values > 1e-15 * values[-1], values, values[-1])[:, None] ** -0.25
        matrices, congruence = update @ matrices @ update.T, update @ congruence
    return Scaling(congruence / float((svec(matrices) ** 2).mean() or 1) ** 0.25 if unit_entries else congruence)
