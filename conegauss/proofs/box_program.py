"""Lower bounds on many small quadratic programs over the unit box, and linear cuts from cone constraints."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from conegauss.proofs.likelihood import combine, decompose
from conegauss.utils.arrays import Array

ITERATION_COUNT = 8
# Only the cuts that are closest to excluding a box enter its program.
MAX_CUT_COUNT = 6
CUT_TOLERANCE = 1e-10


@dataclass(frozen=True, eq=False)
class ConeRows:
    """Convex constraints on a homogeneous point y of length P.

    `linear` (k, P) has `linear @ y >= 0`. Each of `second_order` (r, P) maps y to (t, v) with |v| <= t. Each of
    `semidefinite` (P, r, r) has Σ yₖ Mₖ ⪰ 0.
    """

    linear: Array
    second_order: tuple[Array, ...] = ()
    semidefinite: tuple[Array, ...] = ()

    def change_coordinates(self, columns: Array) -> Self:
        """Return the constraints on z, where y = `columns` @ z."""
        return type(self)(
            self.linear @ columns,
            tuple(rows @ columns for rows in self.second_order),
            tuple(combine(columns.T, matrices) for matrices in self.semidefinite),
        )

    def generate_cuts(self, points: Array) -> Array:
        """Return (N, k, P) rows a with a·y >= 0 on the feasible set, which exclude each infeasible one of `points`."""
        cuts = [np.broadcast_to(self.linear, (len(points), *self.linear.shape))]
        for rows in self.second_order:
            vectors = points @ rows[1:].T
            normals = vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-300)
            cuts.append((rows[0] - normals @ rows[1:])[:, None])
        for matrices in self.semidefinite:
            vectors = decompose(combine(points, matrices))[1].mT[:, :MAX_CUT_COUNT]
            squares = (vectors[..., None] * vectors[..., None, :]).reshape(*vectors.shape[:2], -1)
            cuts.append(squares @ matrices.reshape(len(matrices), -1).T)
        return np.concatenate(cuts, axis=1)


def restrict_cuts(cuts: Array, points: Array, half_widths: Array) -> tuple[Array, Array]:
    """Return A (N, k, p) with rows of unit 1-norm, and b (N, k), such that Au + b >= 0 at a feasible centre + h∘u.

    A box is infeasible if some b < −1, and its centre is feasible if all b >= 0.
    """
    rows = cuts[:, :, 1:] * half_widths[:, None]
    norms = np.abs(rows).sum(axis=2) + 1e-150
    tolerances = CUT_TOLERANCE * (np.matvec(np.abs(cuts), np.abs(points)) + norms)
    rows, offsets = rows / norms[..., None], (np.matvec(cuts, points) + tolerances) / norms
    if offsets.shape[1] <= MAX_CUT_COUNT:
        return rows, offsets
    nearest = np.argpartition(offsets, MAX_CUT_COUNT, axis=1)[:, :MAX_CUT_COUNT]
    return np.take_along_axis(rows, nearest[..., None], axis=1), np.take_along_axis(offsets, nearest, axis=1)


def _sweep_coordinates(hessian: Array, linear: Array, point: Array) -> None:
    """Minimise cᵀu + uᵀHu/2 over each coordinate of `point` in turn. The programs are on the last axis."""
    for k in range(len(point)):
        slope = linear[k] + (hessian[k] * point).sum(axis=0)
        point[k] = np.minimum(np.maximum(point[k] - slope / hessian[k, k], -1), 1)


def bound_quadratic(gradient: Array, matrix: Array, rows: Array, offsets: Array) -> Array:
    """Return (N,) lower bounds on gᵀu + uᵀQu over |uₖ| <= 1 and Au + b >= 0; Q may be indefinite.

    Adding μ(uᵀu − p) <= 0 makes Q convex. A few iterations of the alternating direction method give a point and
    multipliers, and the tangent of the Lagrangian at that point is minimised exactly. So the bound holds whether or
    not the iterations have converged.
    """
    parameter_count = gradient.shape[1]
    eigenvalues = np.linalg.eigvalsh(matrix)
    size = np.abs(eigenvalues).max(axis=1) + np.abs(gradient).sum(axis=1) + 1e-100
    shift = np.maximum(-eigenvalues[:, 0], 0) + 1e-12 * size
    hessian = 2 * (matrix + shift[:, None, None] * np.eye(parameter_count))
    hessian, linear = np.ascontiguousarray(hessian.transpose(1, 2, 0)), np.ascontiguousarray(gradient.T)
    point, constant = np.zeros_like(linear), -parameter_count * shift

    def evaluate_tangent(linear: Array) -> Array:
        for _ in range(3):
            _sweep_coordinates(hessian, linear, point)
        curvature = (hessian * point).sum(axis=1)
        return np.asarray(-(curvature * point).sum(axis=0) / 2 - np.abs(linear + curvature).sum(axis=0))

    bound = evaluate_tangent(linear)
    if not (offsets < 1).any():
        return bound + constant
    rows = np.ascontiguousarray((rows * (offsets < 1)[..., None]).transpose(1, 2, 0))
    offsets = np.clip(offsets.T, -2, 1)
    penalty = np.trace(hessian) + np.abs(linear).sum(axis=0)
    augmented = hessian + penalty * np.einsum("ikn,iln->kln", rows, rows)
    scaled_duals, residuals = np.zeros_like(offsets), (rows * point).sum(axis=1) + offsets
    for _ in range(ITERATION_COUNT):
        slacks = np.maximum(residuals - scaled_duals, 0)
        scaled_duals = np.maximum(scaled_duals - residuals, 0)
        shifted = linear + penalty * (rows * (offsets - slacks - scaled_duals)[:, None]).sum(axis=0)
        _sweep_coordinates(augmented, shifted, point)
        residuals = (rows * point).sum(axis=1) + offsets
    duals = penalty * np.maximum(scaled_duals - residuals, 0)
    constrained = evaluate_tangent(linear - (rows * duals[:, None]).sum(axis=0)) - (duals * offsets).sum(axis=0)
    return np.maximum(bound, constrained) + constant
