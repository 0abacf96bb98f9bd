"""The method of multipliers, with projected semismooth Newton steps on each augmented Lagrangian."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np

from conegauss.composite.program import Evaluation, Iterate, Multipliers
from conegauss.composite.scaling import compute_scalings
from conegauss.composite.systems import NewtonSystem
from conegauss.composite.trust_region import ProjectedModel
from conegauss.ir import Cone
from conegauss.optimize.options import OptimizerOptions, get_objective_scale
from conegauss.utils.arrays import Array
from conegauss.utils.progress import report_progress

# The weight σ of the augmented terms, relative to the objective's metric. A larger one needs fewer updates of the
# multipliers, but more Newton steps and conjugate gradients.
MAX_SIGMA, MIN_SIGMA_TO_DUAL = 1e10, 4.0
SIGMA_GROWTH, DIRECT_SIGMA_GROWTH = 3.0, 10.0
# The first σ if the only terms are a few linear rows, which cost the same at any σ.
FEW_ROWS_SIGMA = 300.0
# σ grows unless an update reduces the residual by this factor.
TARGET_RATE, DIRECT_TARGET_RATE = 0.1, 0.02
# The multipliers are updated once the subproblem's error is below this fraction of the change that the update causes.
INNER_ACCURACY = 0.5
# The terms are scaled again after steps of this total length in the metric.
RESCALING_DISTANCE = 1.0
# σ grows only after a subproblem of at most so many steps. After the larger number it shrinks, since steps along a
# curved boundary are short if σ is large; its lower limit then rises, so that this cannot cycle.
MAX_EASY_ITERATIONS, MAX_INNER_ITERATIONS = 3, 10
SIGMA_REDUCTION, MIN_SIGMA_GROWTH = 4.0, 1.2
# A step is solved again without the unknowns that a bound blocks: always if that is cheap, else after so short a step.
MAX_BLOCKING_ROUNDS, MIN_UNBLOCKED_LENGTH = 3, 0.2
MAX_UNCORRECTED_SIGMA = 1e3
PROJECTION_WORK = 3  # in Hessian products
# The violation, weighted by the duals, at which no feasible point can be within reach; for each term of the objective.
INFEASIBLE_GAP = 1e3
# It must also be this multiple of the objective, and the last update must have left this fraction of the residual.
INFEASIBLE_VALUE_RATIO, STAGNATION_RATIO = 10.0, 0.8
# A residual that was never below the first number, and grows by the second as steps reduce the violation, shows that
# the constraints recede in the metric: they hold only beyond the singular matrices.
MIN_RECEDING_RESIDUAL, RECEDING_GROWTH = 0.5, 20.0
# Constraints with no interior may have no multipliers, and then hold only to this residual at the largest σ.
MAX_DEGENERATE_RESIDUAL = 1e-6
# Below each error, a run that makes no progress in so many iterations has reached the rounding error.
STALLS = ((1e-8, 1), (1e-7, 3), (1e-6, 8))
# A failed line search below this error is due to rounding.
MAX_FINAL_ERROR = 1e-5


class CompositeStatus(StrEnum):
    CONVERGED = "converged"
    ITERATION_LIMIT = "iteration limit"
    STALLED = "stalled"
    INFEASIBLE = "infeasible"
    DIVERGED = "diverged"


@dataclass(eq=False)
class CompositeResult:
    """`duals` are those of the program's coupled terms. `work` counts evaluations and Hessian products."""

    status: CompositeStatus
    evaluation: Evaluation
    duals: Sequence[Array]
    iterations: int
    work: int
    is_strict: bool = False


class MultiplierMethod:
    """The state of one run."""

    def __init__(
        self, start: Evaluation, duals: Sequence[Array] | None, options: OptimizerOptions, sigma: float
    ) -> None:
        self.program = program = start.program
        self.options, self.iterations, self.work = options, 0, 1
        if program.is_matrix_free and program.has_exact_steps:
            sigma = max(sigma, FEW_ROWS_SIGMA)
        duals = [0 * elements for elements in start.elements] if duals is None else duals
        self.iterate = Iterate(start, Multipliers(duals, compute_scalings(start), sigma))
        self.radius = self.initial_radius = 0.5 * program.objective.term_count**0.5
        self.last_residual, self.distance = np.inf, 0.0
        self.inner_iterations, self.min_sigma = 0, sigma
        # The tolerance is for each unknown, and for each row if there are fewer rows.
        row_count = min(sum(len(elements) for elements in start.elements), program.size)
        self.residual_weight = (
            options.get_converged_decrement(program.size) / options.get_converged_decrement(row_count)
        ) ** 0.5
        # The first step, and one after a failed line search, use the metric in place of the Hessian.
        self.metric_weight = self.step_length = 1.0
        self.tolerance = options.get_converged_decrement(program.size) ** 0.5
        self.least_residual = np.inf
        self.is_strict, self.duals = False, list[Array]()
        self.best_error, self.stalled_iterations = np.inf, 0

    def _build_model(self) -> ProjectedModel:
        return ProjectedModel(NewtonSystem(self.iterate, self.metric_weight))

    def _restart_subproblem(self, duals: Sequence[Array], sigma: float) -> None:
        multipliers = Multipliers(duals, compute_scalings(evaluation := self.iterate.evaluation), sigma)
        # The objective's curvature grows with its gradient, which the duals balance, so σ must exceed them.
        multipliers.sigma = max(sigma, MIN_SIGMA_TO_DUAL * multipliers.compute_dual_size(self.program.terms))
        self.iterate = Iterate(evaluation, multipliers)
        self.distance, self.work = 0.0, self.work + 1

    def _update_multipliers(self) -> None:
        residual, sigma, is_direct = self.iterate.residual, self.iterate.multipliers.sigma, self.program.has_exact_steps
        is_slow = residual > (DIRECT_TARGET_RATE if is_direct else TARGET_RATE) * self.last_residual
        if is_slow and self.inner_iterations <= MAX_EASY_ITERATIONS:
            sigma = min(
                sigma * (DIRECT_SIGMA_GROWTH if is_direct else SIGMA_GROWTH),
                MAX_SIGMA * get_objective_scale(abs(self.iterate.evaluation.value)),
            )
        self.last_residual, self.inner_iterations = residual, 0
        self._restart_subproblem(self.iterate.duals, sigma)
        self.radius = max(self.radius, 4 * self.iterate.residual * sigma**0.5)

    def _is_infeasible(self) -> bool:
        """At the minimum of a subproblem, duals that dwarf the objective's gradient are a certificate.

        For any feasible Σ′, the duals times the violations are at most the gradient times Σ′ − Σ. That is about the
        objective's size, plus the penalty's slopes times the change, unless Σ′ is far larger than Σ.
        """
        iterate, evaluation, term_count = self.iterate, self.iterate.evaluation, self.program.objective.term_count
        if iterate.residual < max(STAGNATION_RATIO * self.last_residual, STALLS[0][0]):
            return False
        point, gap = evaluation.graph_point, 0.0
        slopes = float(self.program.separable.weights @ point.magnitudes[: self.program.size])
        for term, dual, elements in zip(self.program.terms, iterate.duals, evaluation.elements, strict=True):
            if isinstance(term.kind, Cone):
                gap -= float(np.vdot(dual, elements).real)
            else:
                slopes += float(np.abs(dual) @ term.compute_magnitudes(point))
        scale = max(term_count, abs(evaluation.value))
        is_certified = gap > max(INFEASIBLE_GAP * (term_count + slopes), INFEASIBLE_VALUE_RATIO * scale)
        is_exhausted = iterate.multipliers.sigma >= MAX_SIGMA * get_objective_scale(scale)
        return is_certified or (is_exhausted and iterate.residual > MAX_DEGENERATE_RESIDUAL)

    def _test_convergence(self, model: ProjectedModel) -> bool:
        iterate = self.iterate
        # The gradient exceeds its norm in the augmented metric by up to √σ. A direct program corrects its duals.
        is_stiff = iterate.residual > 0 and not self.program.is_direct
        magnification = max(iterate.multipliers.sigma / MAX_UNCORRECTED_SIGMA * is_stiff, 1) ** 0.5
        error = max(model.error * magnification, iterate.residual * self.residual_weight)
        self.stalled_iterations = self.stalled_iterations + 1 if error > 0.7 * self.best_error else 0
        self.best_error = min(self.best_error, error)
        if iterate.multipliers.sigma >= MAX_SIGMA and iterate.residual < MAX_DEGENERATE_RESIDUAL:
            return model.error < MAX_FINAL_ERROR
        remainder = model.relative_error
        return error <= self.tolerance or any(
            remainder < limit and self.stalled_iterations >= count for limit, count in STALLS
        )

    def _advance_subproblem(self, model: ProjectedModel) -> ProjectedModel | None:
        """Return the model to step on, after updating the multipliers or σ if that is due; None if infeasible."""
        residual, multipliers = self.iterate.residual, self.iterate.multipliers
        self.least_residual = min(self.least_residual, residual)
        if self.least_residual > MIN_RECEDING_RESIDUAL and residual > RECEDING_GROWTH * self.least_residual:
            return None
        is_degenerate = multipliers.sigma >= MAX_SIGMA and residual < MAX_DEGENERATE_RESIDUAL
        is_solved = not is_degenerate and model.error <= INNER_ACCURACY * min(multipliers.sigma**0.5 * residual, 1.0)
        if is_solved and residual * self.residual_weight > self.tolerance / 10:
            if self._is_infeasible():
                return None
            self._update_multipliers()
        elif self.inner_iterations >= MAX_INNER_ITERATIONS and multipliers.sigma > self.min_sigma:
            self.min_sigma, self.inner_iterations = MIN_SIGMA_GROWTH * self.min_sigma, 0
            self._restart_subproblem(multipliers.duals, max(multipliers.sigma / SIGMA_REDUCTION, self.min_sigma))
        else:
            return model
        return self._build_model()

    def _take_step(self, model: ProjectedModel) -> bool:
        """Move to the next iterate and adapt the trust region. Return whether the line search succeeded."""
        step, round_count = model.solve(self.radius, self.tolerance / 10), 0
        direction = step.direction
        if not self.program.separable.is_trivial:
            may_be_blocked = self.program.is_direct or self.step_length < MIN_UNBLOCKED_LENGTH
            for _ in range(MAX_BLOCKING_ROUNDS * may_be_blocked):
                if not model.fix_blocked_unknowns(step.direction):
                    break
                self.work, step = self.work + step.product_count, model.solve(self.radius, self.tolerance / 10)
            direction, round_count = model.project_direction(step.direction)
        trial, self.step_length, trial_count = model.search_line(direction, self.options)
        self.iterations, self.inner_iterations = self.iterations + 1, self.inner_iterations + 1
        self.work += step.product_count + PROJECTION_WORK * round_count + trial_count
        report_progress(self.iterations, self.iterate.value)
        if self.options.verbose:
            print(
                f"iteration {self.iterations:3}  objective {self.iterate.value:.12g}  error {model.error:8.2e}  "
                f"residual {self.iterate.residual:8.2e}  sigma {self.iterate.multipliers.sigma:7.1e}  "
                f"products {step.product_count:3}  step length {self.step_length:.3g}"
            )
        if trial is None:
            return False
        moved = self.step_length * step.length
        self.radius = max(self.radius, 2 * moved) if self.step_length == 1 else max(1.5 * moved, self.radius / 4)
        self.iterate, self.metric_weight, self.distance = trial, 0.0, self.distance + moved
        return True

    def _finish(self, model: ProjectedModel) -> CompositeStatus:
        self.iterate, self.is_strict = model.snap_to_bounds(), model.is_exact and not self.metric_weight
        if self.program.is_direct and self.program.terms:
            # σ magnifies the rounding error of the terms in the duals. The dual part of one more step removes it.
            changes = self.iterate.evaluation.graph_point.apply(model.first_direction + model.bound_step)
            self.duals = []
            for term, projection in zip(self.program.terms, model.iterate.projections, strict=True):
                dual = projection.dual - projection.apply_hessian(term.apply(changes))
                self.duals.append(np.maximum(dual, 0) if term.kind is Cone.NONNEGATIVE else dual)
        return CompositeStatus.CONVERGED

    def run(self, has_diverged: Callable[[Iterate], bool]) -> CompositeStatus:
        while True:
            if self._test_convergence(current := self._build_model()):
                return self._finish(current)
            if self.iterations >= self.options.max_iterations:
                return CompositeStatus.ITERATION_LIMIT
            if (model := self._advance_subproblem(current)) is None:
                return CompositeStatus.INFEASIBLE
            del current  # its preconditioner may be large
            if not self._take_step(model):
                if model.relative_error < MAX_FINAL_ERROR:
                    return self._finish(model)
                if self.metric_weight == 1 and self.iterations > 1:
                    return CompositeStatus.STALLED
                self.metric_weight, self.radius = 1.0, self.initial_radius
            elif has_diverged(self.iterate):
                return CompositeStatus.DIVERGED
            elif self.program.terms and self.distance > RESCALING_DISTANCE:
                sigma = self.iterate.multipliers.sigma
                self._restart_subproblem(self.iterate.multipliers.duals, sigma)
                self.radius = max(self.radius, 2 * self.iterate.residual * sigma**0.5)
            del model


def solve_composite(
    start: Evaluation,
    options: OptimizerOptions,
    has_diverged: Callable[[Iterate], bool],
    sigma: float,
    duals: Sequence[Array] | None = None,
) -> CompositeResult:
    """Minimise from `start`, which is within the program's bounds and the objective's domain.

    `sigma` and `duals` are the first weight of the augmented terms and the first estimates of their multipliers.
    """
    with np.errstate(all="ignore"):
        method = MultiplierMethod(start, duals, options, sigma)
        try:
            status = method.run(has_diverged)
        except np.linalg.LinAlgError, OverflowError:
            status = CompositeStatus.DIVERGED
        duals = method.duals or method.iterate.duals
    return CompositeResult(status, method.iterate.evaluation, duals, method.iterations, method.work, method.is_strict)
