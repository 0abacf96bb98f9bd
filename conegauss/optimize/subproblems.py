"""The minimum of a quadratic model of the objective over the feasible set, from a factorised Hessian."""

from bisect import bisect
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from conegauss.errors import SolverError
from conegauss.optimize.augmented_lagrangian import solve_by_multipliers
from conegauss.optimize.conic import ConicSolver
from conegauss.optimize.feasible_set import ActiveSet, Duals
from conegauss.optimize.options import OptimizerOptions
from conegauss.optimize.polyhedral import project_onto_polyhedron
from conegauss.optimize.program import NonlinearProgram, State, select_state
from conegauss.optimize.records import Fallback, Step, StepRequest
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import solve_cholesky, try_cholesky

# Relative to the metric: the least curvature that counts as positive, and that a step along a cone is credited with.
MIN_CURVATURE, MIN_CONE_CURVATURE = 1e-6, 1e-3
# Relative to the largest eigenvalue: the floor of a modified one.
MIN_MODIFIED_EIGENVALUE = 1e-10


class SubproblemSolver:
    def __init__(self, program: NonlinearProgram, options: OptimizerOptions, conic_solver: ConicSolver) -> None:
        self.program, self.options, self.conic_solver = program, options, conic_solver
        self.regularizer = None if program.null_space is None else program.null_space.T @ program.null_space

    def _compute_hessians(self, state: State, metric_weights: Array) -> Array:
        hessians = self.program.objective.compute_hessians(state, metric_weights)
        return hessians if self.regularizer is None else hessians + self.regularizer

    def solve(self, state: State, gradients: Array, requests: Sequence[StepRequest]) -> list[Step | None]:
        """Return one step for each request, or None where there is none."""
        steps: list[Step | None] = [None] * len(requests)
        pending, indefinite = [], {}
        for k, request in enumerate(requests):
            if request.factor is None:
                pending.append(k)
            else:
                steps[k] = self._solve_convex(request.factor, gradients[k], request, True)
        if pending:
            weights = np.array([requests[k].metric_weight for k in pending])
            for k, hessian in zip(pending, self._compute_hessians(select_state(state, pending), weights), strict=True):
                request, weight = requests[k], requests[k].metric_weight
                is_on_cone = weight < 1 and request.previous is not None and request.previous.has_active_cone
                if not is_on_cone and (factor := try_cholesky(hessian)) is not None:
                    # A backend that fails here may still solve the shifted model.
                    with suppress(SolverError if weight < 1 else ()):  # type: ignore[arg-type]
                        steps[k] = self._solve_convex(factor, gradients[k], request, not weight)
                elif weight == 1:
                    steps[k] = self._solve_modified(hessian, hessian, gradients[k], request)
                if steps[k] is None and weight < 1:
                    indefinite[k] = hessian
        if indefinite:
            metrics = self._compute_hessians(select_state(state, list(indefinite)), np.ones(len(indefinite)))
            for (k, hessian), metric in zip(indefinite.items(), metrics, strict=True):
                steps[k] = self._solve_indefinite(hessian, metric, gradients[k], requests[k])
        return steps

    def _solve_indefinite(self, hessian: Array, metric: Array, gradient: Array, request: StepRequest) -> Step | None:
        """Solve a model that is not positive definite, or that may rely on the curvature of a cone."""
        feasible_set, normals = self.program.feasible_set, np.empty((0, len(gradient)))
        if request.previous is not None and feasible_set:
            # Only the curvature along the active constraints matters, so that across them may be raised freely.
            active = feasible_set.find_active_set(request.point, request.previous.duals)
            norms = active.normals**2 @ (1 / metric.diagonal())
            normals = active.normals[norms > 0] * np.sqrt(
                self.options.active_constraint_weight / norms[norms > 0, None]
            )
            if active.curvature_factor is not None and self.conic_solver.backend == "auto":
                active = active._replace(normals=normals)
                if step := self._solve_along_cone(hessian, metric, gradient, request, active):
                    return step
        hessian = hessian + normals.T @ normals if len(normals) else hessian
        # A model with no curvature along a cone must not pass as definite by rounding.
        factor = try_cholesky(hessian) if feasible_set else None
        if factor is not None and try_cholesky(hessian - MIN_CURVATURE * metric) is not None:
            step = self._solve_convex(factor, gradient, request, not request.metric_weight)
            if step is None or np.abs(normals @ step.direction).max(initial=0) ** 2 <= 0.1 * step.decrement + 1e-18:
                return step
            return step._replace(is_newton=False)
        if (factor := try_cholesky(hessian + self._find_shifts(hessian, metric)[0] * metric)) is None:
            return self._solve_modified(hessian, metric, gradient, request)
        request.fallbacks[Fallback.HESSIAN_SHIFT] += 1
        return self._solve_convex(factor, gradient, request, False)

    def _solve_modified(self, hessian: Array, metric: Array, gradient: Array, request: StepRequest) -> Step | None:
        """Replace the Hessian's eigenvalues by their magnitudes, where the metric is too singular to shift it."""
        if self.program.objective.max_step_norm == np.inf:  # an unlimited step could then be arbitrarily long
            return None
        request.fallbacks[Fallback.EIGENVALUE_MODIFICATION] += 1
        scales = np.sqrt(np.maximum(metric.diagonal(), np.abs(hessian.diagonal())))
        scales[scales == 0] = 1
        values, vectors = np.linalg.eigh(hessian / scales / scales[:, None])
        root = scales[:, None] * vectors * np.sqrt(np.abs(values) + MIN_MODIFIED_EIGENVALUE * np.abs(values).max())
        factor = try_cholesky(root @ root.T)
        return None if factor is None else self._solve_convex(factor, gradient, request, False)

    def _solve_along_cone(
        self, hessian: Array, metric: Array, gradient: Array, request: StepRequest, active: ActiveSet
    ) -> Step | None:
        """Find a local minimum of the unmodified model, which a curved boundary can hold even if it is indefinite.

        The objective may at first increase along the chord to it, so the step is taken whole or not at all.
        """
        assert request.previous is not None and active.curvature_factor is not None
        lagrangian = hessian + active.curvature_factor.T @ active.curvature_factor
        augmented = lagrangian + active.normals.T @ active.normals
        if (factor := try_cholesky(metric)) is None:
            return None
        small_shifts = (0.0, MIN_CONE_CURVATURE) if try_cholesky(augmented) is not None else ()
        for shift in small_shifts + self._find_shifts(augmented, metric)[::2]:
            solution = solve_by_multipliers(
                hessian + shift * metric,
                factor,
                gradient,
                request.point,
                self.program.feasible_set,
                request.previous.duals,
                0,
            )
            if solution is not None:
                direction, duals = solution
                length = float(direction @ metric @ direction)
                decrement = max(float(direction @ lagrangian @ direction) + shift * length, MIN_CONE_CURVATURE * length)
                increase = self.program.objective.compute_value(request.point + direction) - request.value
                if increase <= -0.1 * decrement or (decrement < 1e-9 and increase < 1e-7):
                    request.fallbacks[Fallback.AUGMENTED_LAGRANGIAN] += 1
                    is_newton = not (shift or request.metric_weight)
                    return Step(direction, decrement, -decrement, is_newton, duals, factor=factor)
        return None

    def _solve_convex(self, factor: Array, gradient: Array, request: StepRequest, is_newton: bool) -> Step | None:
        """Solve the model with the Hessian `factor @ factor.T`, by the cheapest method that applies."""
        feasible_set, point, previous = self.program.feasible_set, request.point, request.previous
        solution: tuple[Array, Duals] | None = None
        if self.conic_solver.backend == "auto":
            direction = -solve_cholesky(factor, gradient)
            if (linear := feasible_set.linear) is None:
                slope = float(gradient @ direction)
                return Step(direction, -slope, slope, is_newton, factor=factor)
            guess = None if previous is None else previous.duals[0] > 0
            projected = project_onto_polyhedron(factor, linear.matrix, linear.compute_slack(point), direction, guess)
            if projected is not None and all(c.compute_margin(point + projected[0]) >= 0 for c in feasible_set.cones):
                solution = projected[0], (projected[1], *(np.zeros(len(c.offset)) for c in feasible_set.cones))
            elif feasible_set.cones:
                request.fallbacks[Fallback.AUGMENTED_LAGRANGIAN] += 1
                warm_start = ((), 1.0) if previous is None else (previous.duals, previous.decrement)
                solution = solve_by_multipliers(factor @ factor.T, factor, gradient, point, feasible_set, *warm_start)
            if solution is None:
                request.fallbacks[Fallback.CONIC_SOLVER] += 1
        found = (*solution, 0.0) if solution else self.conic_solver.solve_step(factor, gradient, point, feasible_set)
        if found is None:
            return None
        direction, duals, error = found
        whitened = direction @ factor
        return Step(direction, float(whitened @ whitened), float(gradient @ direction), is_newton, duals, error, factor)

    def _find_shifts(self, hessian: Array, metric: Array) -> tuple[float, ...]:
        """Return the shifts that make `hessian` positive definite, less the first, which may be marginal."""
        shifts = self.options.hessian_shifts
        first = bisect(shifts, False, key=lambda shift: try_cholesky(hessian + shift * metric) is not None)
        return shifts[min(first + 1, len(shifts) - 1) :]
