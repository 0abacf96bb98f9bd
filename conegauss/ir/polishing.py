"""Newton's method on the optimality conditions, to finish a point that a solver left near the optimum.

On a curved cone, an interior-point solver finds x and y only to the square root of its duality gap.
"""

import numpy as np

from conegauss.ir.cones import DualProjection
from conegauss.ir.evidence import compute_residuals, project_duals
from conegauss.ir.standard import StandardForm
from conegauss.utils.arrays import Array

# A step works on dense arrays with a row for each unknown, and a column for each unknown and each row.
MAX_ENTRIES = 1e6
# Keeps the system nonsingular where the point or its duals are not unique.
_DAMPING = 1e-9
_MAX_STEPS = 7
# A step takes a cone for active where its dual exceeds its weighted slack. Small duals need a small weight.
_SLACK_WEIGHTS = (1.0, 0.01)


def polish(form: StandardForm, x: Array, y: Array, tolerance: float) -> tuple[Array, Array]:
    """Return the best point found while solving `P x + c + Aᵀ y = 0` and `y = project(y + weight (A x − b))`.

    A point that is within `tolerance` of both, or a program that is too large, is left as it is.
    """
    if len(x) * (len(x) + len(y)) > MAX_ENTRIES:
        return x, y
    best, min_error = (x, y), _compute_error(form, x, y)
    for weight in _SLACK_WEIGHTS:
        (x, y), error, stall_count = best, min_error, 0
        for _ in range(_MAX_STEPS):
            if min_error <= tolerance or error > 1 or stall_count > 2:
                break
            try:
                x, y = _take_newton_step(form, x, y, weight)
            except np.linalg.LinAlgError:
                break
            error = _compute_error(form, x, y)
            stall_count += error > min_error / 2
            if error < min_error:
                best, min_error = (x, y), error
    return best


def _compute_error(form: StandardForm, x: Array, y: Array) -> float:
    mismatch = y - project_duals(form, y + form.A @ x - form.b)
    return float(max(*compute_residuals(form, x, y), np.abs(mismatch).max(initial=0) / (1 + np.abs(y).max(initial=0))))


def _take_newton_step(form: StandardForm, x: Array, y: Array, weight: float) -> tuple[Array, Array]:
    """With J the Jacobian of the projection, `(1 − J) dy = weight J A dx − mismatch` eliminates the duals."""
    shifted = y + weight * (form.A @ x - form.b)
    transposed, gradient = form.A.T, form.c + form.A.T @ y
    coupling, drift = transposed.toarray(), np.empty(len(y))
    for cone, _, count, rows in form.stacks:
        projection = DualProjection(cone, shifted[rows].reshape(count, -1))
        mismatch, columns = (
            y[rows].reshape(1, count, -1) - projection.point,
            coupling[:, rows].reshape(len(x), count, -1),
        )
        coupling[:, rows] = projection.apply_jacobian(columns, lambda J: weight * J / (1 - J + _DAMPING)).reshape(
            len(x), -1
        )
        drift[rows] = projection.apply_jacobian(mismatch, lambda J: 1 / (1 - J + _DAMPING)).ravel()
    system = transposed @ coupling.T + _DAMPING * np.eye(len(x))
    if form.P is not None:
        system, gradient = system + form.P.toarray(), gradient + form.P @ x
    step = np.linalg.solve(system, transposed @ drift - gradient)
    return x + step, y + step @ coupling - drift
