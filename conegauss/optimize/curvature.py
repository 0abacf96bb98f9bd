"""The second-order condition: the least curvature of the Lagrangian along the active constraints."""

import warnings

import numpy as np
from scipy import linalg

from conegauss.optimize.feasible_set import Duals
from conegauss.optimize.program import NonlinearProgram
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import Operator

EIGENSOLVER_ITERATIONS, EIGENSOLVER_TOLERANCE = 100, 1e-3


def compute_least_curvature(program: NonlinearProgram, point: Array, duals: Duals) -> tuple[float, Array]:
    """Return the least ratio of the Lagrangian's Hessian to the metric along the active set, and its direction.

    The direction has unit length in the metric. For a matrix-free program the ratio is an upper estimate.
    """
    if not len(point):
        return np.inf, point
    if program.is_matrix_free:
        return _estimate_least_curvature(program, point)
    normals, curvature_factor = program.feasible_set.find_active_set(point, duals)
    _, hessian, metric = program.objective.compute_derivatives(point)
    hessian = hessian if curvature_factor is None else hessian + curvature_factor.T @ curvature_factor
    normals = normals if program.null_space is None else np.vstack([normals, program.null_space])
    tangent = np.diag(np.where(metric.diagonal() > 0, metric.diagonal(), 1) ** -0.5)
    if len(normals):
        normals = normals @ tangent
        tangent = tangent @ linalg.null_space(normals / np.linalg.norm(normals, axis=1)[:, None].clip(1e-300), 1e-9)
    if not tangent.shape[1]:
        return np.inf, np.zeros(len(point))
    try:
        values, vectors = linalg.eigh(
            tangent.T @ hessian @ tangent, tangent.T @ metric @ tangent, subset_by_index=(0, 0)
        )
    except ValueError:  # a singular metric, or an overflow
        return np.nan, np.zeros(len(point))
    return float(values[0]), tangent @ vectors[:, 0]


def _estimate_least_curvature(program: NonlinearProgram, point: Array) -> tuple[float, Array]:
    objective = program.objective
    state, inverse = objective.compute_gradient(point)[1], objective.make_preconditioner(point)
    # The eigensolver measures residuals in the Euclidean norm, so the unknowns are scaled.
    scales = objective.compute_scales(point)

    def restrict(operator: Operator, weights: Array) -> Operator:
        return lambda columns: np.array([operator(column * weights) * weights for column in columns.T]).T

    hessian, metric = (restrict(objective.make_hessian_operator(state, weight), scales) for weight in (0.0, 1.0))
    precondition = restrict(inverse, 1 / scales)
    value, vector = estimate_least_eigenpair(hessian, metric, precondition, len(point))
    return value, vector * scales


def estimate_least_eigenpair(
    hessian: Operator, metric: Operator, precondition: Operator, size: int
) -> tuple[float, Array]:
    """Return the least generalised eigenvalue and its vector, for operators on (size, k) columns."""
    from scipy.sparse.linalg import lobpcg

    noise = np.random.default_rng(0).standard_normal((size, 1))
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # an unconverged value is an upper estimate
        values, vectors = lobpcg(
            hessian,
            precondition(noise),
            metric,
            precondition,
            tol=EIGENSOLVER_TOLERANCE,
            maxiter=EIGENSOLVER_ITERATIONS,
            largest=False,
        )
    return float(values[0]), vectors[:, 0]
