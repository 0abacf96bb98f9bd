"""Profile-likelihood limits of a scalar function g of the parameters.

A minimiser of the deviance plus κ(g − c)² lies on the profile of g, whatever the target c, and the profile has the
slope 2κ(c − g) there. So the fit's own optimiser traces the profile under the fit's own constraints, also where g is
nonlinear or reaches a bound, and the secant method on c finds the limit.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from conegauss.composite import CompositeProgram, CompositeStatus, Evaluation, solve_composite
from conegauss.errors import Argument, InputError
from conegauss.optimize import Objective, Start, State
from conegauss.search.minimum import Minimum
from conegauss.search.operators import OperatorMinimum
from conegauss.search.operators.runs import BOUNDED_SIGMAS
from conegauss.utils.arrays import Array, as_confidence_level

# Takes the reported parameters to the value and the gradient of g.
type ScalarFunction = Callable[[Array], tuple[float, Array]]

# κ, for g in standard errors. The deviance of a variance has a curvature of at least −1/27 in these units.
PENALTY_WEIGHT, PENALTY_GROWTH, MAX_PENALTY_WEIGHT = 10.0, 30.0, 1e4
# In standard errors: the accuracy of a limit, and the distance at which it counts as infinite.
LIMIT_TOLERANCE, MAX_DISTANCE = 1e-6, 1e5
# A root of the deviance that changes faster than this with the logarithm of the target is discontinuous.
MAX_RATE = 50.0
MAX_TARGET_GROWTH, MAX_TARGETS, REFIT_TOLERANCE = 4.0, 40, 1e-7
# A deviance below this shows that the fit is not the maximum.
MIN_DEVIANCE = -1e-3


class _Trial(NamedTuple):
    """A target, and the root of the deviance at its minimiser."""

    target: float
    root: float


class PenalizedObjective(Objective):
    """`inner` plus `weight` (g − `target`)² / 2, without the second derivative of g in the Hessian."""

    def __init__(self, inner: Objective, function: ScalarFunction, target: float, weight: float) -> None:
        self.inner, self.function, self.target, self.weight = inner, function, target, weight
        self.term_count, self.max_step_norm = inner.term_count, inner.max_step_norm + abs(target) * weight**0.5

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        values, state = self.inner.evaluate(points, problem_indices)
        outputs, gradients = map(np.array, zip(*map(self.function, points), strict=True))
        excess = np.where(np.isfinite(gradients).all(axis=1), outputs - self.target, np.inf)
        return values + self.weight * excess**2 / 2, (*state, excess, gradients)

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        gradients, inner_state = self.inner.compute_gradients(state[:-2])
        return gradients + self.weight * state[-2][:, None] * state[-1], (*inner_state, state[-1])

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        outer = state[-1][:, :, None] * state[-1][:, None, :]
        return self.inner.compute_hessians(state[:-1], metric_weights) + self.weight * outer


class LikelihoodProfile:
    """The profiles around `minimum`. The deviance is `deviance_scale` times the increase of its objective."""

    def __init__(self, minimum: Minimum, deviance_scale: float) -> None:
        self.minimum, self.deviance_scale, problem = minimum, deviance_scale, minimum.problem
        problem.check_hessian_memory("a likelihood profile", "use Wald intervals")
        self.estimate = problem.constrained.get_reported_parameters(minimum.parameters)
        # The operator solver works in θ followed by any scalars, and the other in the problem's unknowns.
        if isinstance(minimum, OperatorMinimum):
            self.objective, self.start = minimum.program.objective, minimum.evaluation.point
            steps = np.eye(len(minimum.parameters))
        else:
            self.objective, self.start = problem.program.objective, minimum.point
            steps = problem.expand_steps(np.eye(len(minimum.point)))
        self.basis, self.origin = problem.constrained.get_reported_steps(steps), self.start[: len(steps)]

    @cached_property
    def _wald_covariance(self) -> Array:
        """Of the unknowns, regardless of the inequalities. It only sets the unit of the search."""
        problem, fisher = self.minimum.problem, self.objective.compute_derivatives(self.origin)[2]
        # Where the information vanishes, the unit is the size of the parameter.
        sizes = np.maximum(
            problem.constrained.reported_model.compute_scales(problem.sample.variances), np.abs(self.estimate)
        )
        information = fisher * self.deviance_scale / 2 + self.basis / sizes**2 @ self.basis.T
        scaling = np.outer(scales := information.diagonal() ** -0.5, scales)
        return np.linalg.inv(information * scaling + 1e-12 * np.eye(len(scales))) * scaling

    def find_limits(
        self, function: ScalarFunction, level: float, name: str, bounds: tuple[float, float] = (-np.inf, np.inf)
    ) -> tuple[float, float]:
        """Return the least and greatest value of `function` that a likelihood-ratio test at this `level` accepts.

        They are within its `bounds`. A limit is NaN if the refits near it do not converge.
        """
        from statistics import NormalDist

        threshold = NormalDist().inv_cdf((1 + as_confidence_level(level)) / 2)
        center, gradient = function(self.estimate)
        if not (gradient := self.basis @ gradient).any():
            return center, center
        unit = float(np.sqrt(gradient @ self._wald_covariance @ gradient))

        def find_limit(step: float, bound: float) -> float:
            def compute_distance(point: Array) -> tuple[float, Array]:
                value, gradient = function(self.estimate + (point - self.origin) @ self.basis)
                return (value - center) / step, self.basis @ gradient / step

            max_distance = min((bound - center) / step - LIMIT_TOLERANCE, MAX_DISTANCE)
            distance = self._find_distance(compute_distance, threshold, max_distance, name)
            return bound if distance >= max_distance else center + step * float(np.maximum(distance, 0))

        return find_limit(-unit, bounds[0]), find_limit(unit, bounds[1])

    def _find_distance(self, function: ScalarFunction, threshold: float, max_distance: float, name: str) -> float:
        """Return the value of `function` at which the root of the deviance is `threshold`, or one past the maximum."""
        point, distance, weight = self.start, 0.0, PENALTY_WEIGHT
        # `point` belongs to the last trial that was accepted, `below`. The trial `above` was rejected.
        previous = below = _Trial(0.0, 0.0)
        above, target = _Trial(np.inf, np.inf), threshold * (1 + 1 / weight)
        for _ in range(MAX_TARGETS):
            if distance >= max_distance:
                return distance
            minimizer, value, deviance = self._minimize(function, target, weight, point)
            if deviance < MIN_DEVIANCE:
                raise InputError(
                    t"the profile of {name} reaches a higher likelihood than the fit; refit with more "
                    t"{Argument('starts')}"
                )
            trial, slope = _Trial(target, max(deviance, 0) ** 0.5), 2 * weight * (target - value)
            if abs(threshold**2 - deviance) <= LIMIT_TOLERANCE * (slope if trial.root < threshold else min(slope, 1)):
                return value
            if trial.root < threshold:
                point, distance, below = minimizer, value, trial
            else:
                above = trial
            rate = (trial.root - previous.root) / (trial.target - previous.target)
            secant, previous = target + (threshold - trial.root) / rate if 0 < rate < np.inf else np.inf, trial
            if above.target == np.inf:
                target = min(secant, MAX_TARGET_GROWTH * target)
            elif above.root - below.root <= MAX_RATE * (above.target - below.target) / above.target:
                target = secant if below.target < secant < above.target else (below.target + above.target) / 2
            elif above.root == np.inf and above.target - below.target > above.target / MAX_RATE:
                target = (below.target + above.target) / 2
            elif (weight := weight * PENALTY_GROWTH) <= MAX_PENALTY_WEIGHT:
                # The minimiser jumps across the limit, because the profile is more concave than the penalty is convex.
                previous = below = _Trial(distance, below.root)
                above, target = _Trial(np.inf, np.inf), distance + (above.target - distance) / PENALTY_GROWTH
            else:
                break
        return np.nan

    def _minimize(
        self, function: ScalarFunction, target: float, weight: float, start: Array
    ) -> tuple[Array, float, float]:
        """Return the penalised minimiser, and `function` and the deviance there; the deviance is +inf on failure."""
        minimum, problem = self.minimum, self.minimum.problem
        objective = PenalizedObjective(self.objective, function, target, 2 * weight / self.deviance_scale)
        options = replace(problem.options, tolerance=REFIT_TOLERANCE, verbose=False)
        if isinstance(minimum, OperatorMinimum):
            program = CompositeProgram(objective, minimum.program.term_set, minimum.program.null_space, is_direct=True)
            outcome = solve_composite(Evaluation(program, start), options, lambda *_: False, BOUNDED_SIGMAS[0], None)
            point, is_converged = outcome.evaluation.point, outcome.status is CompositeStatus.CONVERGED
        else:
            problem = replace(problem, program=problem.program._replace(objective=objective, is_matrix_free=False))
            (result,) = problem.minimize([Start(start, start, is_feasible=True)], options)
            point, is_converged = result.point, result.is_converged
        unknowns = point[: len(self.origin)]
        deviance = self.deviance_scale * (self.objective.compute_value(unknowns) - minimum.value)
        return point, function(unknowns)[0], deviance if is_converged else np.inf
