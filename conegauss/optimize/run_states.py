"""The state of the runs of Newton's method, and the rules of its line search and termination."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from math import inf
from typing import Any

import numpy as np

from conegauss.errors import SolverError
from conegauss.optimize.options import OptimizerOptions, get_objective_scale
from conegauss.optimize.program import NonlinearProgram
from conegauss.optimize.records import Fallback, OptimizationResult, Start, Step, StepRequest, Termination
from conegauss.utils.arrays import Array
from conegauss.utils.elementwise import as_column, is_any, maximum, minimum, select, where

# The index of one run, or an array of them.
type Runs = Any

_STATUSES = (
    Termination.CONVERGED,
    Termination.ITERATION_LIMIT,
    Termination.LINE_SEARCH_FAILED,
    Termination.SUBPROBLEM_FAILED,
)
RUNNING, (CONVERGED, ITERATION_LIMIT, LINE_SEARCH_FAILED, SUBPROBLEM_FAILED) = -1, range(4)


# The fields with one number for each run, and their initial values. A trial point is accepted if the objective
# increases by at most step_length * required_slope + allowed_increase.
_INITIAL_VALUES = {
    "statuses": RUNNING,
    "values": inf,
    "iterations": 0,
    "step_lengths": 1.0,
    "metric_weights": 1.0,
    "decrements": 0.0,
    "slopes": 0.0,
    "required_slopes": 0.0,
    "allowed_increases": 0.0,
    "convergence_ratios": 1.0,
    "stall_counts": 0,
    "shift_counts": 0,
    "is_feasible": False,
    "is_last_step": False,
    "reuses_factor": False,
    "is_curved": False,
}


class RunStates:
    """The runs of one call of the optimiser. Until a run is feasible, its objective may increase.

    Each rule is written once, for two layouts. If `is_vectorized`, the fields are arrays and `runs` may be an index
    array. Otherwise they are lists and `runs` is one index, so that a few runs do not pay for array operations.
    """

    statuses: Any
    values: Any
    iterations: Any
    step_lengths: Any
    metric_weights: Any
    decrements: Any
    slopes: Any
    required_slopes: Any
    allowed_increases: Any
    convergence_ratios: Any
    stall_counts: Any
    shift_counts: Any
    is_last_step: Any
    reuses_factor: Any
    is_curved: Any

    def __init__(self, program: NonlinearProgram, starts: Sequence[Start], options: OptimizerOptions) -> None:
        self.program, self.options, self.is_vectorized, count = program, options, False, len(starts)
        for name, value in _INITIAL_VALUES.items():
            setattr(self, name, [value] * count)
        self.is_feasible: Any = [start.is_feasible for start in starts]
        self.trials: Any = [start.point for start in starts]
        self.points: Any = [start.interior_point for start in starts]
        self.problem_indices: Any = [start.problem_index for start in starts]
        # The last step of each run. Of a step from a stack, it is kept only if the run may end there.
        self.steps: Any = [None] * count
        self.errors: dict[int, SolverError | None] = {}
        self.fallbacks: list[Counter[Fallback]] = [Counter() for _ in starts]
        self.size, known = len(starts[0].point), starts[0].known_minimum
        self.known_minima = known and (np.atleast_2d(known[0]), np.atleast_1d(known[1]))
        self._is_unconstrained, self._has_curves = not program.feasible_set, False
        self._converged_decrement = options.get_converged_decrement(self.size)

    def switch_layout(self) -> None:
        """Convert the fields from lists to arrays, or back."""
        self.is_vectorized = not self.is_vectorized
        for name in (*_INITIAL_VALUES, "problem_indices"):
            field = getattr(self, name)
            setattr(self, name, np.array(field) if self.is_vectorized else field.tolist())
        self.trials, self.points = (
            np.array(x, float) if self.is_vectorized else list(x) for x in (self.trials, self.points)
        )
        self.steps = np.fromiter(self.steps, object) if self.is_vectorized else self.steps.tolist()

    def get_candidates(self, runs: Any) -> Array:
        """Return the trial points of a list or array of `runs`, retracted for those that follow a curve."""
        if self.is_vectorized:
            candidates = self.trials.take(runs, axis=0)
            curved = self.is_curved[runs].nonzero()[0] if self._has_curves else ()
        else:
            candidates = np.array([self.trials[run] for run in runs])
            curved = [k for k, run in enumerate(runs) if self.is_curved[run]] if self._has_curves else ()
        if len(curved):
            points = (
                self.points[runs[curved]] if self.is_vectorized else np.array([self.points[runs[k]] for k in curved])
            )
            with suppress(np.linalg.LinAlgError):
                candidates[curved] = self.program.objective.retract(points, candidates[curved] - points)
        return candidates

    def test_trials(self, runs: Runs, candidates: Array, values: Any) -> Any:
        """Move to the `candidates` whose `values` are acceptable, and backtrack from the others.

        Return whether each run has moved and needs another step.
        """
        lengths, increases = self.step_lengths[runs], values - self.values[runs]
        is_accepted = increases <= lengths * self.required_slopes[runs] + self.allowed_increases[runs]
        if is_any(is_rejected := is_accepted ^ True):
            self._backtrack(*select(is_rejected, runs, increases, lengths))
        if is_any(is_accepted):
            self._accept_trials(*select(is_accepted, runs, candidates, values, lengths))
        return is_accepted & (self.statuses[runs] == RUNNING)

    def _accept_trials(self, runs: Runs, candidates: Array, values: Any, lengths: Any) -> None:
        options, iterations, is_full = self.options, self.iterations[runs], lengths == 1
        self.points[runs], self.values[runs] = candidates, values
        is_feasible = self._is_unconstrained or self.is_feasible[runs] | (is_full & (iterations > 0))
        self.is_feasible[runs] = is_feasible
        limit = where(is_feasible, options.max_run_iterations, options.max_infeasible_iterations)
        status = where(iterations >= minimum(limit, options.max_iterations), ITERATION_LIMIT, RUNNING)
        self.statuses[runs] = where(self.is_last_step[runs] & is_full, CONVERGED, status)

    def _backtrack(self, runs: Runs, increases: Any, lengths: Any) -> None:
        """Shorten the steps to the minimum of a parabola, or by the largest factor outside the objective's domain."""
        min_factor, max_factor = self.options.backtracking_range
        predicted = maximum(-self.slopes[runs] * lengths, 0.0)
        factors = minimum(maximum(predicted / (2 * (increases + predicted)), min_factor), max_factor)
        factors = where((increases < inf) & (predicted > 0), factors, max_factor)
        points, lengths = self.points[runs], lengths * factors
        self.trials[runs] = points + as_column(factors) * (self.trials[runs] - points)
        self.step_lengths[runs] = lengths
        if self._is_unconstrained and self.program.objective.has_retraction:
            self.is_curved[runs] = is_curved = self.iterations[runs] >= self.options.min_retraction_iterations
            self._has_curves = self._has_curves or bool(is_any(is_curved))
        self.statuses[runs] = where(lengths < self.options.min_step_length, LINE_SEARCH_FAILED, RUNNING)

    def update_metric_weights(self, runs: Runs) -> Any:
        """The first steps use the metric. They become Newton steps as they shrink or are shortened."""
        options, weights = self.options, self.metric_weights[runs]
        decay = where(self.step_lengths[runs] == 1, options.full_step_decay, options.short_step_decay)
        decayed = minimum(weights * decay, self.decrements[runs] * min(4 / self.program.objective.term_count, 1))
        decayed = where(decayed > options.min_metric_weight, decayed, 0.0)
        self.metric_weights[runs] = weights = where(
            self.is_feasible[runs] & (self.iterations[runs] > 0), decayed, weights
        )
        return weights

    def make_request(self, run: int) -> StepRequest:
        options, step, point = self.options, self.steps[run], self.points[run]
        if not (self.iterations[run] or self.is_feasible[run]):
            self.is_feasible[run] = self.program.feasible_set.contains(point)
        self.reuses_factor[run] = reuses_factor = (
            self.size >= options.min_reuse_order
            and step is not None
            and step.is_newton
            and step.factor is not None
            and not step.duals
            and self.step_lengths[run] == 1
            and step.decrement < options.max_reuse_decrement
            and self.convergence_ratios[run] < options.max_reuse_ratio
        )
        factor = step.factor if reuses_factor else None
        return StepRequest(point, self.values[run], self.metric_weights[run], step, factor, self.fallbacks[run])

    def record_failure(self, run: int, error: SolverError | None) -> None:
        self.statuses[run], self.errors[run] = SUBPROBLEM_FAILED, error

    def set_steps(self, runs: Runs, step: Step) -> None:
        """Set the next trial points. For an array of `runs`, the fields of `step` have a leading axis."""
        options, max_norm, is_stack = self.options, self.program.objective.max_step_norm, type(runs) is not int
        scales = get_objective_scale(self.values[runs])
        relative, previous = step.decrement / scales, self.decrements[runs]
        self.convergence_ratios[runs] = ratios = where(previous > 0, step.decrement / maximum(previous, 1e-300), 1.0)
        is_last_step = relative < self._converged_decrement
        if is_any(is_asymptotic := relative < options.asymptotic_decrement):
            is_noise = relative < max(options.noise_decrement, 10 * step.solver_error)
            is_stalled = is_asymptotic & is_noise & (previous > 0) & (ratios > options.stall_ratio)
            self.stall_counts[runs] = stall_counts = self.stall_counts[runs] + is_stalled
            # Newton's method converges quadratically, but only linearly with a reused Hessian or on a cone.
            is_linear = not is_stack and (self.reuses_factor[runs] or step.has_active_cone)
            rates = where(step.is_newton, minimum(10 * ratios if is_linear else ratios * ratios, 1.0), 1.0)
            is_converged = (relative * rates < self._converged_decrement) | (stall_counts >= options.max_stalls)
            is_last_step = is_last_step | (is_asymptotic & is_converged)

        # The duals times the violation: to first order, the cost of becoming feasible.
        infeasibility = 0.0 if is_stack else max(step.slope + step.decrement, 0.0)
        slopes = options.sufficient_decrease * step.slope + options.violation_penalty * infeasibility
        is_negligible = relative < options.negligible_decrement
        self.required_slopes[runs] = where(is_negligible, 0.0, slopes)
        self.allowed_increases[runs] = where(is_negligible, options.negligible_increase * scales, step.solver_error)
        self.decrements[runs], self.slopes[runs], self.is_last_step[runs] = step.decrement, step.slope, is_last_step
        self.iterations[runs] += 1

        direction, lengths = step.direction, 1.0
        if max_norm < inf:
            lengths = minimum(max_norm / maximum(step.decrement, 1e-300) ** 0.5, 1.0)
            direction, lengths = as_column(lengths) * direction, maximum(lengths, options.min_step_length**0.5)
        self.trials[runs], self.step_lengths[runs] = self.points[runs] + direction, lengths
        may_end = is_last_step
        if self.known_minima and step.factor is not None:
            is_near = (relative < options.max_capture_decrement) & step.is_newton
            if is_any(is_near):
                self._capture(*select(is_near, runs, step.factor, step.decrement))
                may_end = may_end | (self.statuses[runs] == CONVERGED)
        if not is_stack:
            self.steps[runs] = step
            return
        self.steps[runs] = None
        if is_any(may_end):
            runs, directions, decrements, slopes, is_newton, factors = select(may_end, runs, *step[:4], step.factor)
            columns = (runs.tolist(), directions, decrements.tolist(), slopes.tolist(), is_newton.tolist(), factors)
            for run, direction, decrement, slope, is_exact, factor in zip(*columns, strict=True):
                self.steps[run] = Step(direction, decrement, slope, is_exact, (), 0.0, factor)

    def _capture(self, runs: Runs, factors: Array, decrements: Any) -> None:
        """Stop the runs whose trial points are much nearer to a known minimum than their steps are long."""
        assert self.known_minima is not None
        points, values = self.known_minima
        # Only the minimum whose value is nearest to the predicted one is tested.
        predicted = as_column(self.values[runs] - decrements / 2)
        nearest = 0 * runs if len(values) == 1 else np.abs(predicted - values).argmin(axis=-1)
        distances = np.vecmat(self.trials[runs] - points[nearest], factors)
        if is_any(is_captured := np.vecdot(distances, distances) <= self.options.capture_ratio * decrements):
            runs, nearest = select(is_captured, runs, nearest)
            self.points[runs], self.values[runs] = points[nearest], values[nearest].tolist()
            self.is_feasible[runs], self.statuses[runs] = True, CONVERGED

    def get_results(self) -> list[OptimizationResult]:
        if self.is_vectorized:
            self.switch_layout()
        for fallbacks, count in zip(self.fallbacks, self.shift_counts, strict=True):
            if count:
                fallbacks[Fallback.HESSIAN_SHIFT] += count
        statuses, errors = map(_STATUSES.__getitem__, self.statuses), map(self.errors.get, range(len(self.steps)))
        fields = (self.points, self.values, self.is_feasible, self.iterations, self.fallbacks, self.steps)
        return list(map(OptimizationResult, statuses, *fields, errors, strict=True))
