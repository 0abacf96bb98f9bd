"""Sequential quadratic programming, in which a conic backend solves each subproblem."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from conegauss.composite.preconditioners import factor_with_ridge
from conegauss.composite.program import Evaluation, Iterate, Multipliers, Scalings
from conegauss.composite.projections import Congruence
from conegauss.composite.scaling import compute_scalings
from conegauss.composite.systems import NewtonSystem
from conegauss.constraints.lowering import ConicForm
from conegauss.constraints.terms import as_square
from conegauss.ir import Cone, Program, Status
from conegauss.optimize.conic import STEP_TOLERANCE, ConicSolver
from conegauss.optimize.options import OptimizerOptions
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import solve_lower, try_cholesky
from conegauss.utils.progress import report_progress

# A backend's tolerance limits the accuracy of a step to about the root of this decrement.
FINAL_DECREMENT = 1e-9
# The weight of a violation in the merit function, relative to the norm of its multiplier.
MERIT_WEIGHT = 2.0
# Multipliers are held at the estimate by a σ this small.
FROZEN_SIGMA = 1e-12


def _scale_rows(scaling: Array | Congruence, elements: Array) -> Array:
    if isinstance(scaling, Congruence):
        return scaling.scale(as_square(elements)).reshape(elements.shape)
    return np.sqrt(scaling) * elements


def _unscale_dual(scaling: Array | Congruence, dual: Array) -> Array:
    if isinstance(scaling, Congruence):
        return _scale_rows(Congruence(np.conj(scaling.whitener).T, 0.0), dual)
    return _scale_rows(scaling, dual)


def _factor_hessian(
    evaluation: Evaluation, multipliers: Multipliers, options: OptimizerOptions, is_first: bool
) -> Array:
    """Return the factor of the Lagrangian's Hessian plus a multiple of the metric that makes it safely definite."""
    system = NewtonSystem(Iterate(evaluation, multipliers), 0.0)
    metric = system.base_metric
    shifts = () if is_first else (0.0, *options.hessian_shifts)
    for shift, margin in zip(shifts, (1e-6, *shifts), strict=False):
        if try_cholesky(system.smooth_hessian + (margin if shift else -margin / 2) * metric) is not None:
            return factor_with_ridge(system.smooth_hessian + shift * metric)
    return factor_with_ridge(metric)


def _compute_merit(evaluation: Evaluation, scalings: Scalings, weights: Sequence[float]) -> float:
    """Return the objective, the penalties, and `weights` times the scaled distance from each cone."""
    if not (evaluation.value < np.inf and all(np.isfinite(part).all() for part in evaluation.elements)):
        return np.inf
    projections = Multipliers([0 * part for part in evaluation.elements], scalings, 1.0).project(evaluation)
    return evaluation.value + sum(
        weight * projection.residual
        if isinstance(term.kind, Cone)
        else term.compute_penalty(evaluation.graph_point.values)
        for term, projection, weight in zip(evaluation.program.terms, projections, weights, strict=True)
    )


def solve_sequentially(
    evaluation: Evaluation, options: OptimizerOptions, solver: ConicSolver
) -> tuple[Evaluation, list[Array], int]:
    """Return the last point, its duals and the number of subproblems, for a direct program with no presolve."""
    program, terms = evaluation.program, evaluation.program.terms
    duals, iteration = [0 * elements for elements in evaluation.elements], 0
    while iteration < min(options.max_run_iterations, options.max_iterations):
        scalings, iteration = compute_scalings(evaluation), iteration + 1
        factor = _factor_hessian(evaluation, Multipliers(duals, scalings, FROZEN_SIGMA), options, iteration == 1)
        # A penalty is in the objective's units already.
        units = [
            s if isinstance(term.kind, Cone) else np.ones(1) for term, s in zip(terms, scalings.terms, strict=True)
        ]
        inverse = solve_lower(factor, np.eye(program.size))
        parts = zip(units, program.compute_jacobians(evaluation.graph_point), evaluation.elements, strict=True)
        form = ConicForm(terms, [(_scale_rows(u, inverse @ j).T, _scale_rows(u, e)) for u, j, e in parts], program.size)
        is_step = np.arange(len(form.cost)) < program.size
        form.cost[is_step] += inverse @ evaluation.derivatives[0]
        quadratic = sparse.diags_array(1.0 * is_step, format="csr")
        solution = solver.solve(Program(form.cost, tuple(form.blocks), quadratic), "a Newton step", STEP_TOLERANCE)
        if solution.status is Status.INFEASIBLE:
            break
        scaled_duals, whitened = form.read_duals(solution.duals), solution.x[is_step]
        weights = [MERIT_WEIGHT * float(np.linalg.norm(dual)) for dual in scaled_duals]
        decrement, merit, length = float(whitened @ whitened), _compute_merit(evaluation, scalings, weights), 1.0
        duals = [_unscale_dual(unit, dual) for unit, dual in zip(units, scaled_duals, strict=True)]
        while length * decrement > FINAL_DECREMENT:
            trial = Evaluation(program, evaluation.point + length * whitened @ inverse)
            if _compute_merit(trial, scalings, weights) <= merit - options.sufficient_decrease * length * decrement:
                break
            length /= 2
        else:
            break
        evaluation = trial
        report_progress(iteration, merit)
        if options.verbose:
            print(
                f"iteration {iteration:3}  objective {merit:.12g}  decrement {decrement:8.2e}  step length {length:.3g}"
            )
    return evaluation, duals, iteration
