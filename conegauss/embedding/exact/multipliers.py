"""The method of multipliers for large lowered problems, whose subproblems the optimiser solves with no Hessian."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from conegauss.embedding.exact.checks import find_unboundedness
from conegauss.embedding.exact.problem import LoweredProblem
from conegauss.ir import Cone
from conegauss.ir.cones import DualProjection
from conegauss.optimize import (
    ConicSolver,
    FeasibleSet,
    NonlinearProgram,
    Objective,
    OptimizerOptions,
    Start,
    State,
    Termination,
    minimize,
)
from conegauss.optimize.presolve import AffineMap
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import Operator, standardize

# The weight σ of the augmented terms, relative to the metric. It grows unless a round reduces the residual by the rate.
INITIAL_SIGMA, MAX_SIGMA, SIGMA_GROWTH, TARGET_RATE = 5.0, 1e8, 4.0, 0.1
MAX_ROUND_ITERATIONS = 10
# The fall of the least eigenvalue in one round that shows divergence.
MAX_EIGENVALUE_DROP = 0.02
# Over σ: the weight of the proximal term on an unknown without curvature, and relative to the metric on any other.
PROXIMAL_FACTOR, CURVED_PROXIMAL_FACTOR = 1.0, 1e-4
# The error that a subproblem may keep for each unknown, relative to the last change of the multipliers over √σ.
INNER_ACCURACY = 0.02
MAX_THRESHOLD_ITERATIONS = 100


class Epigraphs:
    """The unknowns that only bound a maximum of affine rows from above, at a positive cost, as in an absolute value.

    Minimising over them confines the duals of their rows to a simplex, `weights @ y = costs`. `problem` omits them.
    """

    def __init__(self, problem: LoweredProblem) -> None:
        form, is_linear = problem.form, np.zeros(len(problem.form.b), bool)
        first = len(form.orders(Cone.ZERO))
        is_linear[first : first + len(form.orders(Cone.NONNEGATIVE))] = True
        other_uses = sum(abs(term.basis).sum(axis=0) for term in problem.terms) + (form.A > 0).sum(axis=0)
        other_uses = other_uses + ~is_linear @ abs(form.A) + (0 if form.P is None else form.P.diagonal())
        mask = (form.c > 0) & (other_uses == 0) & (abs(form.A).sum(axis=0) > 0)
        is_shared = 1.0 * (form.A != 0) @ mask > 1
        self.mask = mask & (is_shared @ abs(form.A) == 0)
        self.weights, self.costs = sparse.csr_array(-form.A[:, self.mask].T), form.c[self.mask]
        self.spread, self.squares = sparse.csr_array(self.weights.T), self.weights.power(2)
        self.row_mask = np.diff(self.spread.indptr) > 0
        others = sparse.eye_array(problem.size, format="csr")[:, ~self.mask]
        self.problem = problem.substitute(AffineMap(np.zeros(problem.size), others))

    def find_thresholds(self, values: Array) -> Array:
        """Return τ such that the positive part of `values − spread @ τ` is on the simplices (Michelot's method)."""
        is_active = np.ones(len(values), bool)
        for _ in range(MAX_THRESHOLD_ITERATIONS):
            thresholds = (self.weights @ (values * is_active) - self.costs) / (self.squares @ is_active)
            previous, is_active = is_active, is_active & (values >= self.spread @ thresholds)
            if np.array_equal(previous, is_active):
                break
        return thresholds


class AugmentedLagrangian(Objective):
    """The objective plus |Π(y − σ(b − Ax))|²/2σ and a proximal term, at one point; Π projects onto the dual cones."""

    def __init__(self, epigraphs: Epigraphs, center: Array, duals: Array, sigma: float) -> None:
        self.epigraphs, self.problem, self.center, self.duals, self.sigma = (
            epigraphs,
            epigraphs.problem,
            center,
            duals,
            sigma,
        )
        self.term_count, self.form = self.problem.term_count, self.problem.form
        self.transposed = sparse.csr_array(self.form.A.T)
        diagonal = self.problem.estimate_metric_diagonal(center)
        self.proximal_weights = np.where(diagonal > 0, CURVED_PROXIMAL_FACTOR * diagonal, PROXIMAL_FACTOR) / sigma

    def project(self, x: Array) -> tuple[Array, Array, list[DualProjection]]:
        """Return the next duals, the epigraph unknowns, and the projection of each stack."""
        shifted = self.duals - self.sigma * (self.form.b - self.form.A @ x)
        thresholds = self.epigraphs.find_thresholds(shifted)
        shifted -= self.epigraphs.spread @ thresholds
        projections = [
            DualProjection(cone, shifted[rows].reshape(count, -1)) for cone, _, count, rows in self.form.stacks
        ]
        return (
            np.concatenate([np.empty(0), *(p.point.ravel() for p in projections)]),
            thresholds / self.sigma,
            projections,
        )

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        values, state = self.problem.evaluate(points, problem_indices)
        if values[0] < np.inf:
            (duals, bounds, _), step = self.project(points[0]), points[0] - self.center
            values += (duals - self.duals) @ (duals + self.duals) / (2 * self.sigma) + self.epigraphs.costs @ bounds
            values += self.proximal_weights @ step**2 / 2
        return values, state

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        gradients, state = self.problem.compute_gradients(state)
        duals, _, self._projections = self.project(x := state[0][0])
        self._slopes = np.empty(
            len(duals)
        )  # the diagonal of the projection's Jacobian; for a curved cone, about its mean
        for projection, stack in zip(self._projections, self.form.stacks, strict=True):
            self._slopes[stack.rows] = (projection.eigenvalues > 0).mean(axis=1).repeat(stack.cone.rows(stack.order))
        self._slopes[: len(self.form.orders(Cone.ZERO))] = 1
        self._inverse_norms = 1 / (self.epigraphs.squares @ self._slopes).clip(1e-300)
        return gradients + self.transposed @ duals + self.proximal_weights * (x - self.center), state

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        raise NotImplementedError

    def make_hessian_operator(self, state: State, metric_weight: float) -> Operator:
        multiply_objective, epigraphs = self.problem.make_hessian_operator(state, metric_weight), self.epigraphs
        curved = [
            pair for pair in zip(self._projections, self.form.stacks, strict=True) if not pair[1].cone.is_polyhedral
        ]

        def multiply(step: Array) -> Array:
            change = self.form.A @ step
            response = self._slopes * change
            response -= self._slopes * (epigraphs.spread @ (self._inverse_norms * (epigraphs.weights @ response)))
            for projection, (_, _, count, rows) in curved:
                response[rows] = projection.apply_jacobian(change[rows].reshape(1, count, -1), np.positive).ravel()
            return multiply_objective(step) + self.sigma * (self.transposed @ response) + self.proximal_weights * step

        return multiply

    def make_preconditioner(self, point: Array) -> Operator:
        """The inverse of the Hessian's diagonal."""
        coupling = (self.epigraphs.weights * self._slopes) @ self.form.A
        curvature = self._slopes @ self.form.A.power(2) - self._inverse_norms @ coupling.power(2)
        diagonal = self.problem.estimate_metric_diagonal(point) + self.sigma * curvature.clip(0) + self.proximal_weights
        return lambda gradient: gradient / diagonal


def _compute_least_eigenvalue(problem: LoweredProblem, x: Array) -> float:
    """Return the least eigenvalue of any Σ with singular or incomplete data, in the units of its variances."""
    terms = (term for term in problem.terms if term.sample.log_det is None)
    return min(
        (np.linalg.eigvalsh(standardize(t.compute_matrix(x), t.sample.variances))[0] for t in terms), default=1.0
    )


def iterate_multipliers(
    problem: LoweredProblem, start: Array, options: OptimizerOptions
) -> Iterator[tuple[Array, Array, int]]:
    """Yield x, y and the number of Newton iterations after each round, from a `start` with definite covariances."""
    epigraphs = Epigraphs(problem)
    point, duals, sigma = start[~epigraphs.mask], np.zeros(len(problem.form.b)), INITIAL_SIGMA
    residual, iterations, least = 1.0, 0, _compute_least_eigenvalue(problem, start)
    while sigma <= MAX_SIGMA and iterations < options.max_iterations:
        objective = AugmentedLagrangian(epigraphs, point, duals, sigma)
        tolerance = max(INNER_ACCURACY * min(residual * sigma**0.5, 1) / max(len(point), 10) ** 0.5, options.tolerance)
        program = NonlinearProgram(objective, FeasibleSet(), is_matrix_free=True)
        round_options = replace(options, tolerance=tolerance, max_run_iterations=MAX_ROUND_ITERATIONS)
        (result,) = minimize(program, [Start(point, point, True)], round_options, ConicSolver())
        iterations += max(result.iterations, 1)
        (next_duals, bounds, _), x = objective.project(result.point), np.empty(problem.size)
        x[~epigraphs.mask], x[epigraphs.mask] = result.point, bounds
        next_least = _compute_least_eigenvalue(problem, x)
        # A small σ cannot keep a singular Σ away, where the likelihood falls without bound.
        is_constrained = next_duals[~epigraphs.row_mask].any()
        if is_constrained and next_least < MAX_EIGENVALUE_DROP * least:
            sigma *= SIGMA_GROWTH
            continue
        if not is_constrained and not result.is_converged and (error := find_unboundedness(problem, x)):
            raise error
        point, least = result.point, next_least
        if result.status is not Termination.ITERATION_LIMIT:
            previous_residual, residual = residual, float(np.linalg.norm(next_duals - duals)) / sigma
            duals, sigma = next_duals, sigma * (SIGMA_GROWTH if residual > TARGET_RATE * previous_residual else 1)
        yield x, next_duals, iterations
