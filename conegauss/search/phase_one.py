"""A positive definite starting point, or the constraints that exclude one."""

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from scipy import linalg, sparse

from conegauss.constraints.constrained_model import ConstrainedModel
from conegauss.errors import SolverError
from conegauss.ir import Block, Cone, Program, Solution, Status
from conegauss.ir.triangles import packing, svec
from conegauss.optimize import ConicSolver
from conegauss.search.mixed.stacks import find_stack_center
from conegauss.search.problem import Problem
from conegauss.structures import AffineModel, DenseModel
from conegauss.structures.algebra.starts import is_definite
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import get_diagonal, invert_stack, solve_cholesky, split_complex, try_cholesky

MAX_PROJECTION_ROUNDS, MAX_RESCALINGS = 25, 5
# Phase I succeeds if the least eigenvalue, in the units of the variances, exceeds this.
MIN_EIGENVALUE = 1e-8
# After a variance has been scaled down, a solver's residual can change the least eigenvalue by this factor more.
RESCALED_ERROR_GROWTH = 1e5


def _estimate_variances(model: AffineModel, variances: Array) -> Array:
    """Return the variances that a fit is likely to have: the structure's own, if it determines them."""
    theta = model.find_interior_point(variances)
    return variances if theta is None else get_diagonal(model.compute_matrix(theta))


def project_onto_model(problem: Problem, model: AffineModel, targets: Array, metric: Array) -> Array | None:
    """Return the parameters nearest to a stack of matrices, in the Fisher metric at the positive definite `metric`."""
    precision = invert_stack(metric[None])[0][0]
    right_sides = model.apply_adjoint(precision @ (targets - model.offset) @ precision)
    if problem.program.is_matrix_free:
        return np.array(list(map(model.make_fisher_inverse(metric), right_sides)))
    problem.check_hessian_memory()
    factor = try_cholesky(problem.program.regularize(model.compute_gram(precision, precision)))
    return None if factor is None else solve_cholesky(factor, right_sides.T).T


def find_interior_point(problem: Problem, model: AffineModel) -> Array:
    """Return free parameters whose Σ is positive definite. They need not satisfy the inequalities."""
    if model.row_index is not None:
        return _find_stack_interior_point(problem)
    variances = problem.sample.variances
    if (theta := model.find_interior_point(variances)) is not None:
        return theta
    reference = np.diag(_estimate_variances(problem.constrained.affine_model, variances)).astype(model.dtype)
    # Each round moves the reference towards its projection, staying definite, until the two are close.
    for round_index in range(MAX_PROJECTION_ROUNDS):
        if (points := project_onto_model(problem, model, reference[None], reference)) is None:
            break
        projection = model.compute_matrix(points[0])
        if try_cholesky(projection - 1e-3 * reference) is not None:
            return points[0]
        if not round_index and (theta := _sum_semidefinite_terms(problem)) is not None:
            return theta
        least = linalg.eigvalsh(projection, reference, check_finite=False)[0]
        reference += 0.7 / (1 - least) * (projection - reference)
        if try_cholesky(reference) is None:
            break
    return find_feasible_point(problem)


def _sum_semidefinite_terms(problem: Problem) -> Array | None:
    """Return a positive combination of the semidefinite basis matrices, if it is positive definite."""
    if not isinstance(model := problem.constrained.model, DenseModel):
        return None
    theta = model.sum_semidefinite_terms(problem.sample.variances)[problem.reduction.free]
    covariance = problem.model.compute_matrix(theta)
    return None if try_cholesky(covariance - MIN_EIGENVALUE * np.diag(get_diagonal(covariance))) is None else theta


def find_feasible_point(problem: Problem) -> Array:
    """Return free parameters that satisfy every constraint, with Σ positive definite."""
    if problem.model.row_index is not None:
        return _find_stack_interior_point(problem)
    if (theta := _sum_semidefinite_terms(problem)) is not None and problem.program.feasible_set.contains(theta):
        return theta
    return solve_phase_one(problem.constrained, problem.sample.variances, problem.solver)[problem.reduction.free]


def solve_phase_one(constrained: ConstrainedModel, variances: Array, solver: ConicSolver) -> Array:
    """Return feasible θ with Σ positive definite, or raise InfeasibleError with the constraints that have duals."""
    solution = _solve_with_rescaling(constrained, variances, solver)
    if not isinstance(solution, Solution):
        return solution
    # Feasibility does not depend on the data, whose units may be far from those of the model or of its bounds.
    for units in _generate_units(constrained, variances):
        with suppress(SolverError):
            if not isinstance(theta := _solve_with_rescaling(constrained, units, solver), Solution):
                return theta
    duals = [np.abs(dual) for dual in solution.duals[2:]]
    threshold = max(1e-4 * max((dual.max() for dual in duals), default=0.0), 1e-7)
    raise constrained.make_infeasible_error(constrained.get_constraint_names([dual > threshold for dual in duals]))


def _generate_units(constrained: ConstrainedModel, variances: Array) -> Iterator[Array]:
    """Yield unit variances, then the data's times the least and the largest factor that a bound implies."""
    yield np.ones(len(variances))
    scales = constrained.model.compute_scales(variances)
    norms = np.concatenate([np.empty(0), *(abs(block.matrix) @ scales for block in constrained.blocks)])
    offsets = np.abs(np.concatenate([np.empty(0), *(block.offset for block in constrained.blocks)]))
    if len(factors := offsets[norms * offsets > 0] / norms[norms * offsets > 0]):
        yield from (factor * variances for factor in {factors.min(), factors.max()} if not 1e-2 < factor < 1e2)


def _solve_with_rescaling(constrained: ConstrainedModel, variances: Array, solver: ConicSolver) -> Array | Solution:
    """Maximise the least eigenvalue t of Σ in the units of `variances`. Return θ, or the solution that shows t <= 0."""
    model = constrained.affine_model
    variances = _estimate_variances(model, variances)
    for round_index in range(MAX_RESCALINGS):
        scales = model.compute_scales(variances)
        solution = solver.solve(
            _build_program(constrained, variances, scales), "the search for a feasible covariance", 1e-9
        )
        if solution.status is Status.INFEASIBLE:
            break
        theta, least = solution.x[:-1] * scales, solution.x[-1]
        covariance = model.compute_matrix(theta)
        error = RESCALED_ERROR_GROWTH * solution.residuals.primal if round_index else 0.0
        # The constraints may only require other units. In the wrong ones, the solver's tolerance hides violations.
        rescaled = np.maximum(get_diagonal(covariance), 1e-6 * variances)
        is_last = np.abs(np.log(rescaled / variances)).max() <= 2 or round_index == MAX_RESCALINGS - 1
        if (
            least > max(MIN_EIGENVALUE if is_last else MIN_EIGENVALUE**0.5, error)
            and try_cholesky(covariance) is not None
        ):
            return theta
        if least < -1e-6 or is_last:
            break
        variances = rescaled
    return solution


def _find_stack_interior_point(problem: Problem) -> Array:
    """Return free parameters that satisfy the constraints and make the observed part of every matrix definite."""
    constrained, variances = problem.constrained, problem.sample.variances
    point = find_stack_center(constrained.affine_model, variances)[problem.reduction.free]
    matrices = problem.pad_unobserved(problem.model.compute_matrix(point))
    if is_definite(matrices - MIN_EIGENVALUE * np.diag(variances)) and problem.program.feasible_set.contains(point):
        return point
    scales = constrained.model.compute_scales(variances)
    program = _build_program(constrained, variances, scales, problem.observed_entries)
    solution = problem.solver.solve(program, "the search for a feasible covariance", 1e-9)
    if solution.status is Status.INFEASIBLE or not solution.x[-1] > MIN_EIGENVALUE:
        names = constrained.get_constraint_names([np.abs(dual) > 1e-7 for dual in solution.duals[2:]])
        raise constrained.make_infeasible_error(names)
    return (solution.x[:-1] * scales)[problem.reduction.free]


def _build_program(
    constrained: ConstrainedModel, variances: Array, scales: Array, mask: Array | None = None
) -> Program:
    """For a stack of matrices, only the entries that `mask` selects have to form a definite matrix."""
    model, size, count = constrained.affine_model, len(scales), 1 if mask is None else len(mask)
    order, basis, offset = model.dimension * (1 + model.is_complex), model.basis, model.offset
    pack = packing(model.dimension, model.is_complex) * np.outer(variances**-0.5, variances**-0.5).ravel()
    if mask is not None:
        pack = sparse.kron(sparse.eye_array(count), pack, format="csr")
        basis, offset = basis * mask.reshape(-1, 1), np.where(mask, offset, np.diag(variances))
    rows, identity = sparse.csr_array(split_complex(pack @ basis)[0] * scales), np.tile(svec(np.eye(order)), count)
    offset = (pack @ offset.ravel()).real
    blocks = [
        Block("least eigenvalue", Cone.PSD, sparse.hstack([rows, -identity[:, None]]), offset, order),
        Block("objective bound", Cone.NONNEGATIVE, -np.eye(1, size + 1, size), np.ones(1)),
    ]
    for block, _ in constrained.scale_blocks(scales):
        matrix = sparse.hstack([block.matrix, sparse.csr_array((len(block.offset), 1))])
        blocks.append(Block(block.name, block.cone, matrix, block.offset, block.order))
    # A small cost on the trace keeps free variances bounded.
    return Program(np.append(1e-7 / (order * count) * (identity @ rows), -1.0), tuple(blocks))
