"""Projection onto a polyhedron, by nonnegative least squares (Lawson and Hanson, chapter 23)."""

import numpy as np
from scipy.linalg import lapack

from conegauss.utils.arrays import Array
from conegauss.utils.linalg import solve_cholesky, solve_lower

MIN_PIVOT_COLUMNS, MAX_PIVOT_ROUNDS = 41, 20


def project_onto_polyhedron(
    factor: Array, rows: Array, slack: Array, step: Array, guess: Array | None
) -> tuple[Array, Array] | None:
    """Return the s nearest to `step` with `rows @ s + slack >= 0`, and its multipliers; None if none is found.

    The metric is `factor @ factor.T`. `guess` selects the rows that are expected to be active. Only those and the
    violated ones enter the working set.
    """
    initial_slack = slack + rows @ step
    duals = np.zeros(len(slack))
    violated = initial_slack < 0
    if not violated.any():
        return step, duals
    working = violated if guess is None or not guess.any() else guess
    while True:
        indices = np.flatnonzero(working)
        normals = solve_lower(factor, rows[indices].T)
        solution = solve_active_system(normals, -initial_slack[indices])
        if solution is None and (solution := _solve_least_distance(normals, -initial_slack[indices])) is None:
            return None
        projected = step + solve_lower(factor, normals @ solution, transposed=True)
        final_slack = slack + rows @ projected
        violated = (final_slack < 0) & ~working
        if not violated.any():
            duals[indices] = solution
            # A nearly singular metric makes `projected` a small difference of huge vectors.
            is_accurate = (
                final_slack.min() > -1e-12 or (final_slack > -1e-9 * (np.abs(rows) @ np.abs(projected) + 1e-3)).all()
            )
            return (projected, duals) if is_accurate else None
        working = working | violated


def solve_active_system(normals: Array, targets: Array) -> Array | None:
    """Return the result of `_solve_least_distance` if the columns are independent and all active; else None.

    With many columns block principal pivoting also removes the inactive ones.
    """
    if normals.shape[1] > len(normals):
        return None
    gram = normals.T @ normals
    upper, failed = lapack.dpotrf(gram.T)
    if failed or (upper.diagonal() ** 2 < 1e-5 * gram.diagonal()).any():
        return None
    duals = solve_cholesky(upper.T, targets)
    if duals.min() >= 0:
        return duals
    active = duals > 0
    for _ in range(MAX_PIVOT_ROUNDS if len(targets) >= MIN_PIVOT_COLUMNS else 0):
        duals = np.zeros(len(targets))
        duals[active] = np.linalg.solve(gram[np.ix_(active, active)], targets[active])
        misclassified = np.where(active, duals < 0, gram @ duals < targets)
        if not misclassified.any():
            return duals
        active ^= misclassified
    return None


def _solve_least_distance(normals: Array, targets: Array) -> Array | None:
    """Return λ >= 0 such that y = `normals @ λ` is the shortest vector with `normals.T @ y >= targets`."""
    from scipy.optimize import nnls

    lengths = np.sqrt(np.vecdot(normals.T, normals.T))
    distances = targets / lengths
    max_distance = distances.max()
    if max_distance <= 0:
        return np.zeros(len(targets))
    # The small relaxation keeps two opposite inequalities from contradicting each other by rounding.
    system = np.vstack([normals / lengths, distances / max_distance - 1e-14])
    target = np.zeros(len(system))
    target[-1] = 1
    try:
        weights, residual_norm = nnls(system, target, maxiter=10 * len(targets) + 30)
    except RuntimeError, ValueError:
        return None
    if residual_norm < 1e-7:
        return None
    duals = weights * (max_distance / residual_norm**2) / lengths
    shortfall = distances - (normals @ duals) @ normals / lengths
    return duals if shortfall.max() <= 1e-9 * max_distance / residual_norm else None
