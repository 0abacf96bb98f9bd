"""From the end of a run to a local minimum: continuation, preconditioned restarts, or a diagnosis."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import linalg

from conegauss.errors import Argument, SolverError
from conegauss.objectives import GaussianLikelihood, make_likelihood
from conegauss.optimize import Fallback, NonlinearProgram, OptimizationResult, Start, Termination
from conegauss.optimize.presolve import AffineMap
from conegauss.search.minimum import Minimum
from conegauss.search.presolve.identification import make_null_space_regularizer
from conegauss.search.problem import Problem
from conegauss.search.unboundedness import FLOOR_REMEDY, check_bounded
from conegauss.structures import AffineModel, DenseModel
from conegauss.structures.algebra.starts import is_definite
from conegauss.utils.arrays import Array, conjugate_transpose, symmetrize
from conegauss.utils.limits import get_memory_limit
from conegauss.utils.linalg import get_diagonal, invert_lower, standardize, try_cholesky

MAX_RESTARTS = 7
MIN_REWHITENING_DISTANCE = 1e-3
# A squared Cholesky pivot this far below its diagonal entry means that the Hessian has too few correct digits.
MIN_PIVOT_RATIO = 1e-9
# The ridges of the continuation, relative to the variances.
RIDGE_LEVELS = 0.2 ** np.arange(2, 20)
# The limit on (parameters × variables)², to which the operations of the orthogonal factorisation are proportional.
MAX_WHITENING_COST = 1e11
# The rounding error of the objective, for each unit of the condition number of Σ, and the largest that is accepted.
ROUNDING_ALLOWANCE, MAX_OBJECTIVE_NOISE = 1e-14, 1e-3


def refine_local_minimum(problem: Problem, result: OptimizationResult, fallbacks: Counter[Fallback]) -> Minimum:
    """Restart Newton's method from a feasible `result` until it converges, and count the restarts in `fallbacks`.

    Raise UnboundedError if the covariance becomes singular, or SolverError after `MAX_RESTARTS` or the iteration limit.
    """
    iterations, limit = result.iterations, problem.options.max_iterations

    def run(stage: Problem, point: Array) -> OptimizationResult:
        nonlocal iterations
        if iterations >= limit:
            message = t"the fit did not converge in {iterations} iterations; raise {Argument('max_iterations')}"
            raise SolverError(message, Termination.ITERATION_LIMIT)
        outcome = stage.minimize(
            [Start(point, point, True)], replace(stage.options, max_iterations=limit - iterations)
        )[0]
        iterations += outcome.iterations
        fallbacks.update(outcome.fallbacks)
        return outcome

    if result.status is Termination.ITERATION_LIMIT and problem.preconditioner is None and problem.model.is_affine:
        # Near singular matrices the objective has narrow, curved valleys. A ridge on the data widens them.
        fallbacks[Fallback.CONTINUATION] += 1
        point = result.point
        diagonals = get_diagonal(problem.compute_covariance(point)).reshape(-1, problem.model.dimension)
        variances = np.maximum(diagonals.min(axis=0), problem.sample.variances * 1e-3)
        for level in RIDGE_LEVELS:
            point = run(add_ridge(problem, level * variances), point).point
            if is_definite(problem.pad_unobserved(problem.compute_covariance(point)) - np.diag(10 * level * variances)):
                break
        result = run(problem, point)
    for attempt in range(MAX_RESTARTS + 1):
        if result.error is not None and problem.solver.options:  # the user's own limits stopped the backend
            raise result.error
        if problem.sample.log_det is None:
            check_bounded(problem, result, attempt == MAX_RESTARTS)
        if attempt > 1 and result.step and _has_reached_rounding_error(problem, result):
            return Minimum(problem, result.point, result.value, result.duals, result.step.is_newton, iterations)
        # Whitening again gains nothing if the run has hardly left the point at which it was done.
        is_near_center = (
            problem.preconditioner is not None and result.point @ result.point < MIN_REWHITENING_DISTANCE**2
        )
        is_final = result.is_converged and (is_near_center or _is_well_conditioned(problem, result))
        whitened = None if is_final or attempt == MAX_RESTARTS else _whiten_parameters(problem, result.point)
        if result.is_converged and result.step and whitened is None:
            return Minimum(problem, result.point, result.value, result.duals, result.step.is_newton, iterations)
        if attempt < MAX_RESTARTS:
            fallbacks[Fallback.RESTART] += 1
            problem = whitened or problem
            result = run(problem, result.point if whitened is None else np.zeros(len(result.point)))
    if result.error is not None:
        raise result.error
    covariance = problem.pad_unobserved(problem.compute_covariance(result.point))
    values = np.linalg.eigvalsh(standardize(covariance, np.abs(get_diagonal(covariance)) + 1e-300))
    raise SolverError(
        f"the fit did not converge in {iterations} iterations, and the correlation matrix reached has "
        f"eigenvalues from {values.min():.2g} to {values.max():.2g}. If it is nearly singular, drop a variable "
        f"that the others determine, or {FLOOR_REMEDY}",
        "not converged",
    )


def _has_reached_rounding_error(problem: Problem, result: OptimizationResult) -> bool:
    """Return whether the decrease that a nonlinear model still predicts is lost in the rounding of its objective.

    Its parameters cannot be whitened as an affine model's are, so that error grows with the condition number of Σ.
    """
    if problem.model.is_affine or result.is_converged or result.step is None:
        return False
    covariance = problem.pad_unobserved(problem.compute_covariance(result.point))
    values = np.linalg.eigvalsh(standardize(covariance, np.abs(get_diagonal(covariance)) + 1e-300))
    noise = ROUNDING_ALLOWANCE * values.max() / max(values.min(), 1e-300)
    return bool(result.step.decrement < min(noise, MAX_OBJECTIVE_NOISE))


def _is_well_conditioned(problem: Problem, result: OptimizationResult) -> bool:
    # Curvature added across active constraints, or an earlier whitening, can hide a poor metric from the pivots.
    is_modified = problem.preconditioner is not None or not (result.step and result.step.is_newton)
    if is_modified and problem.program.feasible_set and problem.model.is_affine and problem.model.row_index is None:
        covariance = problem.compute_covariance(result.point)
        if try_cholesky(covariance - MIN_PIVOT_RATIO**0.5 * np.diag(get_diagonal(covariance))) is None:
            return False
    factor = None if result.step is None else result.step.factor
    return factor is None or bool((factor.diagonal() ** 2 > MIN_PIVOT_RATIO * np.vecdot(factor, factor)).all())


def add_ridge(problem: Problem, ridge: Array) -> Problem:
    """Return the problem with independent noise of variance `ridge` added to each variable."""
    sample, blocks = problem.sample, problem.blocks
    if blocks is None:
        sample = replace(sample, covariance=problem.initial_covariance + np.diag(ridge))
    else:
        added = (blocks.weights[:, None] * blocks.observed_mask * ridge)[:, :, None] * np.eye(len(ridge))
        blocks = replace(blocks, scatter=blocks.scatter + added)
    return replace(problem, program=problem.program._replace(objective=make_likelihood(sample, blocks, problem.model)))


def _factor_fisher_matrix(model: AffineModel, covariance: Array, null_space: Array | None) -> tuple[Array, ...] | None:
    """Return the upper factor of the Fisher matrix, the inverse factor of `covariance`, and the basis whitened by it.

    Forming the Fisher matrix squares the condition number of Σ; this orthogonal factorisation does not. The result is
    None if it would cost too much, or `covariance` is not one positive definite matrix.
    """
    d, size = model.dimension, model.parameter_count
    is_too_large = 64.0 * size * d * d > get_memory_limit() or (size * d) ** 2 > MAX_WHITENING_COST
    if is_too_large or covariance.ndim > 2 or (factor := try_cholesky(covariance)) is None:
        return None
    whitener = invert_lower(factor)
    whitened = symmetrize(whitener @ model.compute_dense_basis() @ conjugate_transpose(whitener)).reshape(size, -1)
    rows = np.hstack([whitened.real, whitened.imag]) if model.is_complex else whitened
    triangle: Any = np.linalg.qr(rows.T if null_space is None else np.vstack([rows.T, null_space]), mode="r")
    is_regular = len(triangle) == size and np.isfinite(triangle).all() and triangle.diagonal().all()
    return (triangle, whitener, whitened) if is_regular else None


def _whiten_parameters(problem: Problem, point: Array) -> Problem | None:
    """Return the problem in unknowns for which `point` is 0 and the Fisher matrix there is the identity, or None."""
    model, center = problem.model, problem.get_free_parameters(point)
    if not isinstance(model, AffineModel):
        return None
    covariance, null_space = model.compute_matrix(center), make_null_space_regularizer(model, problem.sample.variances)
    if (factors := _factor_fisher_matrix(model, covariance, null_space)) is None:
        return None
    (triangle, whitener, whitened), d = factors, model.dimension
    mapping = AffineMap(center, linalg.solve_triangular(triangle, np.eye(len(center)), check_finite=False))
    if problem.blocks is None:
        basis = DenseModel((mapping.basis.T @ whitened).reshape(-1, d, d), (), model.is_complex, np.eye(d))
        sample = symmetrize(whitener @ problem.initial_covariance @ conjugate_transpose(whitener))
        objective: Any = GaussianLikelihood(basis, sample[None], -2 * float(np.log(get_diagonal(whitener)).sum()))
    else:
        basis = DenseModel(model.apply(mapping.basis.T), (), model.is_complex, covariance)
        objective = make_likelihood(problem.sample, problem.blocks, basis)
    null_space = None if null_space is None else mapping.apply_transpose(null_space)
    program = NonlinearProgram(objective, problem.reduction.feasible_set.substitute(mapping), null_space)
    return replace(problem, program=program, preconditioner=mapping)
