"""Newton steps by conjugate gradients, for programs with too many unknowns to form the Hessian."""

from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from conegauss.optimize.program import State, select_state
from conegauss.optimize.records import Fallback, Step, StepRequest
from conegauss.optimize.subproblems import SubproblemSolver
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import Operator

MAX_ITERATIONS = 400
# Where a Hessian matrix is an alternative, it costs about as much as this many products.
MAX_PRODUCTS_PER_HESSIAN = 200
# The largest squared residual, relative to the squared gradient, at which an inexact Newton step is accepted.
MAX_FORCING_TERM = 0.01
MIN_DECREMENT = 1e-20
# The squared residual, relative to the right side, to which the test of convexity solves its system.
PROBE_TOLERANCE = 1e-10


class MatrixFreeSubproblemSolver(SubproblemSolver):
    """The steps of a program with no constraints."""

    def solve(self, state: State, gradients: Array, requests: Sequence[StepRequest]) -> list[Step | None]:
        precondition = self.program.objective.make_preconditioner
        return [
            self._solve_iteratively(select_state(state, [k]), gradients[k], request, precondition(request.point))
            for k, request in enumerate(requests)
        ]

    def _solve_iteratively(self, state: State, gradient: Array, request: StepRequest, inverse: Operator) -> Step | None:
        """The forcing term shrinks with the gradient, which keeps the convergence quadratic."""
        direction, weight = inverse(-gradient), request.metric_weight
        decrement = -float(gradient @ direction)
        if not decrement > MIN_DECREMENT:
            return Step(direction, abs(decrement), -abs(decrement), False) if decrement > -MIN_DECREMENT else None
        floor = self.options.get_converged_decrement(len(gradient)) / 4
        tolerance = max(decrement * min(MAX_FORCING_TERM, decrement), floor)
        while True:
            hessian = self.program.objective.make_hessian_operator(state, weight)
            solution, is_solved = self._solve_system(hessian, inverse, -gradient, direction, tolerance)
            if solution is not None:
                slope = float(gradient @ solution)
                return Step(solution, -slope, slope, is_solved and not weight)
            if weight == 1:
                return None
            weight = min(4 * weight + 0.03, 1.0)
            request.fallbacks[Fallback.HESSIAN_SHIFT] += 1

    def _solve_system(self, *arguments: Any) -> tuple[Array | None, bool]:
        return solve_conjugate_gradients(*arguments)


class OperatorFirstSubproblemSolver(MatrixFreeSubproblemSolver):
    """Unconstrained steps by conjugate gradients, and from the Hessian matrix where those do not succeed."""

    is_ill_conditioned = False

    def _solve_system(self, *arguments: Any) -> tuple[Array | None, bool]:
        solution, is_solved = partial(solve_conjugate_gradients, max_iterations=MAX_PRODUCTS_PER_HESSIAN)(*arguments)
        if solution is not None and not is_solved:
            self.is_ill_conditioned = True
            raise np.linalg.LinAlgError("conjugate gradients did not converge")
        return solution, is_solved

    def solve(self, state: State, gradients: Array, requests: Sequence[StepRequest]) -> list[Step | None]:
        return [self._solve_one(select_state(state, [k]), gradients[k], request) for k, request in enumerate(requests)]

    def _solve_one(self, state: State, gradient: Array, request: StepRequest) -> Step | None:
        objective, previous, threshold = self.program.objective, request.previous, self.options.asymptotic_decrement
        if not self.is_ill_conditioned and objective.prefers_hessian_operator(state):
            with suppress(np.linalg.LinAlgError):
                inverse = objective.make_preconditioner(request.point)
                step = self._solve_iteratively(state, gradient, request, inverse)
                is_verified = previous is not None and previous.is_newton and previous.decrement < threshold
                if step and (not step.is_newton or step.decrement >= threshold or is_verified):
                    return step
                if step and self._is_convex(state, request.point, inverse):
                    return step
        return SubproblemSolver.solve(self, state, gradient[None], [request])[0]

    def _is_convex(self, state: State, point: Array, inverse: Operator) -> bool:
        """Test the Hessian in all directions, not only in those that the gradient leads to.

        While every curvature is positive, conjugate gradients cannot shrink the residual along an eigenvector with a
        negative one. So they solve a random system only if there is none.
        """
        right = np.random.default_rng(0).standard_normal(len(point)) / self.program.objective.compute_scales(point)
        direction, hessian = inverse(right), self.program.objective.make_hessian_operator(state, 0.0)
        return self._solve_system(hessian, inverse, right, direction, PROBE_TOLERANCE * (right @ direction))[1]


def solve_conjugate_gradients(
    operator: Operator,
    precondition: Operator,
    right: Array,
    direction: Array,
    tolerance: float,
    max_iterations: int = MAX_ITERATIONS,
) -> tuple[Array | None, bool]:
    """Return the solution, or None at negative curvature, and whether the squared residual reached `tolerance`.

    `direction` is `precondition(right)`.
    """
    solution, residual, squared_norm = np.zeros(len(right)), right.copy(), float(right @ direction)
    for _ in range(max_iterations):
        image = operator(direction)
        if not (curvature := float(direction @ image)) > 0:
            return None, False
        solution += squared_norm / curvature * direction
        residual -= squared_norm / curvature * image
        correction = precondition(residual)
        previous, squared_norm = squared_norm, float(residual @ correction)
        if squared_norm <= tolerance:
            return solution, True
        direction = correction + squared_norm / previous * direction
    return solution, False
