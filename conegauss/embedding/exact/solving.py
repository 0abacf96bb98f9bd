"""`solve`: a CVXPY problem with likelihood terms, taken to a stationary point by the library's optimiser."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from conegauss.embedding.exact.checks import find_unboundedness, measure_residuals, prove_global_optimality
from conegauss.embedding.exact.direct import (
    ExtendedConeSolver,
    InfeasibleProblemError,
    ReducedProblem,
    find_feasible_point,
)
from conegauss.embedding.exact.multipliers import iterate_multipliers
from conegauss.embedding.exact.problem import LoweredProblem
from conegauss.embedding.exact.scaling import scale_problem
from conegauss.errors import Argument, InfeasibleError, InputError, SolverError, make_missing_extra_error
from conegauss.fitting import validate_options
from conegauss.ir import Backend, Cone, Options, Residuals, check_backend
from conegauss.optimize import ConicSolver, OptimizationResult, OptimizerOptions, Start, minimize
from conegauss.optimize.curvature import compute_least_curvature
from conegauss.utils.arrays import Array
from conegauss.utils.labels import format_list

# The residuals, relative to `tolerance`, at which the method of multipliers ends and at which any point is accepted.
TARGET_RESIDUAL_FACTOR, MAX_RESIDUAL_FACTOR, MIN_RESIDUAL_LIMIT = 10.0, 100.0, 1e-6
# The rounds of multipliers that may follow the first acceptable point.
MAX_EXTRA_ROUNDS = 4
# Dense steps are the faster up to this many coefficients of inequalities, unknowns, and curved cones.
MAX_DENSE_COEFFICIENTS, MAX_DENSE_UNKNOWNS, MAX_DENSE_CONES = 25_000, 700, 16
# Up to this many coefficients they also follow a failure of the method of multipliers.
MAX_FALLBACK_COEFFICIENTS = 4_000_000
# The curvature that each run in turn gives to the directions in which the objective is linear.
PROXIMAL_WEIGHTS = (1e-2, 1e-3, 1e-4, 1e-6, 1e-8, 1e-10, 1e-12)
# Relative to the metric: the curvature below which a point is a saddle, and the lengths of the steps that leave it.
SADDLE_CURVATURE, ESCAPE_LENGTHS = -1e-5, (0.3, -0.3, 0.01, -0.01)
MAX_SADDLE_ESCAPES = 10
# A start has the sample's correlations times this. The method of multipliers must start far from a singular matrix.
SHRINKAGE, SINGULAR_SHRINKAGE = 0.99, 0.3
# From this many unknowns, simple equalities are eliminated sparsely first.
MIN_PRESOLVE_UNKNOWNS = 200
# A start is used if its correlation matrices have no eigenvalue below this.
START_MARGIN = 1e-4
# Relative to the largest: the dual from which a constraint is named as a cause of infeasibility.
MIN_CERTIFICATE_WEIGHT = 1e-4


@dataclass(frozen=True)
class SolveResult:
    """The outcome of `solve`. The solution itself is in the problem's variables and constraints.

    Attributes
    ----------
    objective : float
        The problem's value, with the exact likelihood.
    optimality : {"global", "local"}
        "global" only with a proof. "local" is the end of a descent from one start.
    reason : str
        The proof, or what was checked.
    residuals : conegauss.ir.Residuals
        The relative errors in feasibility, stationarity and complementarity, recomputed from the problem.
    iterations : int
        The number of Newton steps.
    backends : tuple of str
        The conic solvers that were called; often none.

    Examples
    --------
    >>> import cvxpy as cp
    >>> loss = cg.likelihood_loss(cp.Variable() * np.eye(2), cov=[[2, 1], [1, 4]])
    >>> result = cg.solve(cp.Problem(cp.Minimize(loss)))
    >>> round(result.objective, 4), result.optimality
    (4.1972, 'global')
    """

    objective: float
    optimality: str
    reason: str
    residuals: Residuals
    iterations: int
    backends: tuple[str, ...]


class StationaryPoint(NamedTuple):
    x: Array
    y: Array
    residuals: Residuals
    iterations: int
    reduction: tuple[ReducedProblem, Array] | None = None  # the dense problem that was solved, and its point


def _get_residual_limit(options: OptimizerOptions) -> float:
    return max(MAX_RESIDUAL_FACTOR * options.tolerance, MIN_RESIDUAL_LIMIT)


def _make_convergence_error() -> SolverError:
    return SolverError(
        t"no stationary point was reached; raise {Argument('max_iterations')} or name a {Argument('backend')}. "
        t"If the solution is nearly singular, add a constraint C >> eps * np.eye(d) with a larger eps",
        "not converged",
    )


def _find_start(problem: LoweredProblem, shrinkage: float = SHRINKAGE) -> Start | None:
    """Return a start near the data, which need not satisfy the constraints; None if no simple one is definite."""
    points = [problem.estimate_start(shrinkage), problem.estimate_start(0.0)]
    interior = next((point for point in reversed(points) if problem.is_definite(point, START_MARGIN)), None)
    return (
        None
        if interior is None
        else Start(points[0] if problem.is_definite(points[0], START_MARGIN) else interior, interior)
    )


def _solve_by_multipliers(
    problem: LoweredProblem, solver: ConicSolver, options: OptimizerOptions
) -> StationaryPoint | None:
    is_singular = any(term.sample.log_det is None for term in problem.terms)
    start, accepted_rounds = _find_start(problem, SINGULAR_SHRINKAGE if is_singular else SHRINKAGE), 0
    best: StationaryPoint | None = None
    for x, y, iterations in iterate_multipliers(
        problem, start.point if start else find_feasible_point(problem, solver), options
    ):
        residuals = measure_residuals(problem, x, y)
        if max(residuals) <= (max(best.residuals) if best else _get_residual_limit(options)):
            best = StationaryPoint(x, y, residuals, iterations)
        accepted_rounds += best is not None
        if max(residuals) <= TARGET_RESIDUAL_FACTOR * options.tolerance or accepted_rounds > MAX_EXTRA_ROUNDS:
            break
    return best


class DirectSolver:
    """Runs of the optimiser with dense steps, until one ends at a point that passes the checks."""

    def __init__(self, reduced: ReducedProblem, solver: ConicSolver, options: OptimizerOptions) -> None:
        self.reduced, self.solver, self.options, self.iterations = reduced, solver, options, 0
        self.null_space, self.proximal_weight = reduced.find_null_space(), PROXIMAL_WEIGHTS[0]
        self.is_extended = isinstance(solver, ExtendedConeSolver)

    def _run(self, start: Start) -> OptimizationResult:
        options = replace(self.options, max_iterations=self.options.max_iterations - self.iterations)
        (result,) = minimize(
            self.reduced.create_program(self.null_space, self.proximal_weight), [start], options, self.solver
        )
        self.iterations += result.iterations
        if result.error is not None and self.solver.options:  # the user's own limits stopped the backend
            raise result.error
        return result

    def _escape_saddles(self, result: OptimizationResult) -> OptimizationResult:
        program = self.reduced.create_program(self.null_space, self.proximal_weight)
        for _ in range(MAX_SADDLE_ESCAPES if result.is_converged and not self.is_extended else 0):
            curvature, direction = compute_least_curvature(program, result.point, result.duals)
            if not curvature < SADDLE_CURVATURE:
                break
            runs = (self._run(Start(result.point + length * direction, result.point)) for length in ESCAPE_LENGTHS)
            if (
                lower := next((run for run in runs if run.is_converged and run.value < result.value - 1e-12), None)
            ) is None:
                break
            result = lower
        return result

    def _verify(self, point: Array, duals: Any) -> StationaryPoint:
        x, y = self.reduced.expand_solution(point, duals, self.solver.last_duals if self.is_extended else None)  # type: ignore[attr-defined]
        return StationaryPoint(
            x, y, measure_residuals(self.reduced.original, x, y), self.iterations, (self.reduced, point)
        )

    def solve(self) -> StationaryPoint:
        reduced, limit = self.reduced, _get_residual_limit(self.options)
        # The steps under extended cones keep a point feasible, but only phase I can tell that it is.
        start = None if self.is_extended else _find_start(reduced.problem)
        result = self._run(start) if start and reduced.problem.size else None
        if result is None or not (result.is_feasible and reduced.feasible_set.contains(result.point, limit)):
            point = find_feasible_point(reduced.original, self.solver)[reduced.free]
            if not len(point):
                return self._verify(point, ())
            result = self._run(Start(point, point, is_feasible=True))
        for self.proximal_weight in PROXIMAL_WEIGHTS:
            result = self._escape_saddles(result)
            if result.is_converged and max((found := self._verify(result.point, result.duals)).residuals) <= limit:
                return found
            if self.iterations >= self.options.max_iterations or not result.iterations:
                break
            result = self._run(Start(result.point, result.point, is_feasible=True))
        is_held = result.step is not None and result.step.has_active_cone
        raise find_unboundedness(reduced.problem, result.point, is_held) or result.error or _make_convergence_error()


def _find_stationary_point(problem: LoweredProblem, solver: ConicSolver, options: OptimizerOptions) -> StationaryPoint:
    form = problem.form
    has_extended_cones = bool(form.exponential_count or form.powers)
    inequality_count = sum(stack.rows.stop - stack.rows.start for stack in form.stacks if stack.cone is not Cone.ZERO)
    is_large = problem.size > MAX_DENSE_UNKNOWNS or problem.size * inequality_count > MAX_DENSE_COEFFICIENTS
    is_large |= sum(stack.cones for stack in form.stacks if not stack.cone.is_polyhedral) > MAX_DENSE_CONES
    if has_extended_cones and solver.backend not in ("auto", "clarabel"):
        raise InputError(t"the problem has exponential or power cones, which need {Argument('backend', "'clarabel'")}")
    if is_large and solver.backend == "auto" and not has_extended_cones:
        if found := _solve_by_multipliers(problem, solver, options):
            return found
        if problem.size * inequality_count > MAX_FALLBACK_COEFFICIENTS:
            find_feasible_point(problem, solver)  # which raises if that is the cause
            raise _make_convergence_error()
    reduced = ReducedProblem(problem)
    if has_extended_cones:
        solver = ExtendedConeSolver("clarabel", solver.options, solver.used_backends, reduced)
    return DirectSolver(reduced, solver, options).solve()


def _presolve_and_solve(problem: LoweredProblem, solver: ConicSolver, options: OptimizerOptions) -> StationaryPoint:
    lengths = np.diff(problem.form.A.indptr)[: len(problem.form.orders(Cone.ZERO))]
    if problem.size < MIN_PRESOLVE_UNKNOWNS or not np.isin(lengths, (1, 2)).any():
        return _find_stationary_point(problem, solver, options)
    from conegauss.embedding.exact.presolve import PairElimination

    elimination = PairElimination(problem)
    try:
        found = _find_stationary_point(elimination.problem, solver, options)
    except InfeasibleProblemError as error:
        raise InfeasibleProblemError(elimination.expand_duals(error.duals, 0.0)) from None
    x = elimination.mapping.apply(found.x)
    return found._replace(x=x, y=elimination.expand_duals(found.y, problem.compute_gradient(x)[0]))


def solve(
    problem: Any,
    backend: str | Backend = "auto",
    *,
    backend_options: Options | None = None,
    tolerance: float = 1e-9,
    max_iterations: int = 1000,
    verbose: bool = False,
) -> SolveResult:
    """Take a CVXPY problem with `likelihood_loss` terms to a stationary point, and set its values and duals.

    Parameters
    ----------
    problem : cvxpy.Problem
        It minimises a sum of losses with nonnegative weights plus any convex terms, under any convex constraints
        that CVXPY's DCP rules accept.
    backend, backend_options
        As for `fit`. A named backend solves every Newton step.
    tolerance, max_iterations, verbose
        As for `fit`.

    Returns
    -------
    SolveResult

    Raises
    ------
    InputError
        If a loss is maximised, or is inside a function or a constraint; or the rest is not DCP or has integers.
    InfeasibleError
        If no positive definite matrices satisfy the constraints.
    UnboundedError
        If the objective has no minimum, as singular data can cause.
    SolverError
        If no point is reached that satisfies the optimality conditions.

    Examples
    --------
    >>> import cvxpy as cp
    >>> C = cp.Variable((2, 2), symmetric=True)
    >>> loss = cg.likelihood_loss(C, cov=[[2, 1], [1, 3]])
    >>> result = cg.solve(cp.Problem(cp.Minimize(loss + 0.5 * cp.abs(C[0, 1]))))
    >>> C.value.round(6) + 0
    array([[2., 0.],
           [0., 3.]])
    """
    try:
        from conegauss.embedding.exact.lowering import Lowering, format_constraint
    except ModuleNotFoundError:
        raise make_missing_extra_error("cg.solve", "cvxpy") from None
    check_backend(backend, backend_options)
    options = validate_options(tolerance, max_iterations, verbose)
    solver, lowering = ConicSolver(backend, dict(backend_options or {})), Lowering(problem)
    scaled, scales, _ = scaling = scale_problem(lowering.lowered)
    try:
        with np.errstate(all="ignore"):
            x, y, residuals, iterations, reduction = _presolve_and_solve(scaled, solver, options)
    except InfeasibleProblemError as error:
        is_involved = np.abs(error.duals) > MIN_CERTIFICATE_WEIGHT * np.abs(error.duals).max(initial=0)
        lowering.assign_solution(None, scaling.unscale_duals(error.duals * is_involved))
        names = [format_constraint(c) for c in lowering.constraints if any(np.any(v.value) for v in c.dual_variables)]
        cause = f" under {format_list(names)}; relax one of these constraints" if names else "; check its expression"
        raise InfeasibleError(
            f"the matrix of a likelihood_loss cannot be positive definite{cause}", constraints=names
        ) from None
    margins = 10 * _get_residual_limit(options) * scales * (1 + np.abs(x))
    lowering.assign_verified_solution(scales * x, scaling.unscale_duals(y), margins, scaled.compute_value(x))
    # The proofs assume the optimality conditions, which a loose tolerance may leave unmet.
    is_exact = max(residuals) <= MIN_RESIDUAL_LIMIT
    proof = prove_global_optimality(scaled, x, y, lowering.rest_floor, reduction) if is_exact else None
    reason = proof or "the optimality conditions hold at the end of a descent from one start"
    optimality = "global" if proof else "local"
    return SolveResult(float(problem.value), optimality, reason, residuals, iterations, tuple(solver.used_backends))
