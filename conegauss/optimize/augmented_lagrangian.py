"""A step under curved constraints, by the method of multipliers with semismooth Newton inner steps.

Unlike a conic solver, it starts from the duals of the previous step, and works with the few eigenvectors on which an
LMI is active.
"""

import numpy as np

from conegauss.ir.cones import ConeConstraint, DualProjection, equilibrate
from conegauss.optimize.feasible_set import Duals, FeasibleSet
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import solve_cholesky, solve_lower, try_cholesky

MAX_EVALUATIONS = 150
# The penalty is relative to the model's curvature. A larger one converges faster, but loses digits.
INITIAL_PENALTY, MAX_PENALTY, PENALTY_GROWTH = 10.0, 1e6, 5.0
# The penalty grows unless the squared infeasibility falls by this factor between two updates of the duals.
INFEASIBILITY_DECREASE = 1e-4
# The squared error of the step, relative to its squared length; and its factor after a quarter of the evaluations.
STEP_TOLERANCE, TOLERANCE_RELAXATION = 1e-10, 1e6
SQUARED_ROUNDING = 1e-29
PROBE_COUNT = 6


def solve_by_multipliers(
    hessian: Array,
    factor: Array,
    gradient: Array,
    point: Array,
    feasible_set: FeasibleSet,
    previous_duals: Duals,
    previous_decrement: float,
) -> tuple[Array, Duals] | None:
    """Return the s that minimises sᵀHs/2 + gᵀs with `point + s` feasible, and its duals; None if it is not found.

    H may be indefinite, and then the minimum is a local one. Lengths are in the metric `factor @ factor.T`.
    """
    # Steps of about unit length determine the scaling of the constraints.
    probes = solve_lower(factor, np.random.default_rng(0).standard_normal((len(point), PROBE_COUNT)), transposed=True)
    duals, scalings, scaled = list(previous_duals or feasible_set.make_zero_duals()), {}, []
    for k, constraint in enumerate(feasible_set):
        if len(constraint.offset):
            scalings[k] = equilibrate(constraint.cone, constraint.matrix @ probes, unit_entries=True)
            scaled.append(
                scalings[k].apply(constraint.replace_rows(constraint.matrix, constraint.compute_slack(point)))
            )
    initial_duals = [scaling.scale_dual(duals[k]) for k, scaling in scalings.items()]
    penalty = INITIAL_PENALTY / min(max(previous_decrement, 1e-4), 1) ** 0.5
    if (solution := _iterate(hessian, factor, gradient, scaled, initial_duals, penalty)) is None:
        return None
    for (k, scaling), dual in zip(scalings.items(), solution[1], strict=True):
        duals[k] = scaling.unscale_dual(dual)
    return solution[0], tuple(duals)


def _iterate(
    hessian: Array,
    factor: Array,
    gradient: Array,
    constraints: list[ConeConstraint],
    duals: list[Array],
    penalty: float,
) -> tuple[Array, list[Array]] | None:
    """For duals z and a penalty σ, a constraint adds |Π(z − σ slack)|²/2σ, and that projection is the next z."""
    rounding = SQUARED_ROUNDING * float(gradient @ solve_cholesky(factor, gradient))
    rounding += SQUARED_ROUNDING * sum(c.offset @ c.offset for c in constraints if not c.cone.is_polyhedral)
    step = direction = np.zeros(len(gradient))
    length, decrement, previous_infeasibility = 1.0, 0.0, np.inf
    for count in range(MAX_EVALUATIONS):
        trial = step + length * direction
        residual, infeasibility, projections = hessian @ trial + gradient, 0.0, []
        for constraint, dual in zip(constraints, duals, strict=True):
            projections.append(DualProjection(constraint.cone, dual - penalty * constraint.compute_slack(trial)))
            residual -= projections[-1].point @ constraint.matrix
            infeasibility += ((projections[-1].point - dual) ** 2).sum() / penalty**2
        # `infeasibility` and the `error` of the step are both squared lengths in the model's metric.
        if not np.isfinite(error := float(residual @ solve_cholesky(factor, residual))):
            return None
        # The next step corrects an inexact one, so a slow solve accepts a larger error.
        relaxation = 1.0 if count < MAX_EVALUATIONS / 4 else TOLERANCE_RELAXATION
        tolerance = STEP_TOLERANCE * relaxation * float(((trial @ factor) ** 2).sum())
        is_stationary = error <= tolerance + min(relaxation * rounding * penalty**2, 1e-14)
        if is_stationary and infeasibility <= tolerance / 100 + min(100 * relaxation * rounding, 1e-18):
            return trial, [projection.point for projection in projections]
        if decrement and not is_stationary and (slope := float(residual @ direction)) > 0.3 * decrement:
            length *= max(decrement / (decrement + slope), 0.3)
            continue
        step, length = trial, 1.0
        if is_stationary or error <= infeasibility * penalty:
            if infeasibility > INFEASIBILITY_DECREASE * previous_infeasibility:
                penalty = min(PENALTY_GROWTH * penalty, MAX_PENALTY)
            duals = [projection.point for projection in projections]
            direction, decrement, previous_infeasibility = 0 * direction, 0.0, infeasibility
            continue
        curvature = sum(map(DualProjection.compute_generalized_hessian, projections, constraints, strict=True))
        if (newton_factor := try_cholesky(hessian + penalty * curvature)) is None:
            return None
        direction = -solve_cholesky(newton_factor, residual)
        decrement = -float(residual @ direction)
    return None
