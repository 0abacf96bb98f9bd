"""One run of the composite solver from a start, with the diagnosis of its failure."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from conegauss.composite import CompositeProgram, CompositeResult, CompositeStatus, Evaluation, solve_composite
from conegauss.composite.separable import InconsistentBoundsError
from conegauss.composite.sequential import solve_sequentially
from conegauss.errors import Argument, InputError
from conegauss.ir import Cone
from conegauss.objectives import make_likelihood
from conegauss.optimize import Start
from conegauss.search.operators.closed_forms import clip_to_bounds, find_loewner_bounds, solve_by_clipping
from conegauss.search.operators.diagnosis import Diagnosis
from conegauss.search.operators.minimum import OperatorMinimum
from conegauss.search.problem import Problem, check_identified
from conegauss.search.refinement import RIDGE_LEVELS, add_ridge
from conegauss.search.unboundedness import make_unbounded_error
from conegauss.structures import AffineModel
from conegauss.utils.arrays import Array
from conegauss.utils.labels import format_list
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import get_diagonal, try_cholesky

# The first weight of the augmented terms. A likelihood that is unbounded outside the constraints needs a larger one for
# a local minimum to exist, and gets a second attempt.
BOUNDED_SIGMAS, UNBOUNDED_SIGMAS = (3.0,), (20.0, 2000.0)
# The fractions of the way from the interior point to a start that are tried for a positive definite point.
START_FRACTIONS = (1.0, 0.7, 0.3, 0.0)
RELAXED_TOLERANCES = (1e-3, 1e-6)
# A run leaves its constraints violated by about its tolerance, so under coupled constraints that is at most this.
MAX_CONSTRAINED_TOLERANCE = 1e-7
# A run of so many iterations whose correlation matrix has an eigenvalue below this continues with a ridge on the data.
CONTINUATION_ITERATIONS, CONTINUATION_EIGENVALUE = 100, 1e-2
STAGE_TOLERANCE, STAGE_ITERATIONS = 1e-4, 40
# A start for conjugate gradients is perturbed by this much, so that it lies in no subspace that they cannot leave.
START_NOISE = 1e-5
# The bytes for each variable squared of a matrix-free run, and for each coefficient of a conic subproblem.
MATRIX_FREE_BYTES, CONIC_BYTES = 700.0, 150.0


class OperatorRunner:
    """The runs of one problem. `interior_point` is over its free parameters, with Σ positive definite.

    `iterations` and `work`, the evaluations and Hessian products, are totals over the runs.
    """

    def __init__(self, problem: Problem, interior_point: Array) -> None:
        self.problem = problem
        self.iterations = self.work = self._last_iteration = 0
        model, self.interior_point = problem.constrained.model, problem.reduction.expand_point(interior_point, ())
        check_memory(
            MATRIX_FREE_BYTES * model.dimension**2, f"a constrained fit of {model.dimension} variables", "fit fewer"
        )
        self.term_set = problem.constrained.build_term_set(self.interior_point, problem.sample)
        is_reduced = problem.reduction.mapping is not None
        self.objective = (
            make_likelihood(problem.sample, problem.blocks, model) if is_reduced else problem.program.objective
        )
        self.null_space = None if is_reduced else problem.program.null_space
        try:
            self.program = CompositeProgram(self.objective, self.term_set, self.null_space)
        except InconsistentBoundsError as error:
            raise problem.constrained.make_infeasible_error(
                self.term_set.get_constraint_names(error.row_masks)
            ) from None
        self.diagnosis = Diagnosis(problem, self.program)
        if not self.program.is_matrix_free:
            problem.check_hessian_memory()
        if problem.blocks is not None and all(
            term.kind in (Cone.NONNEGATIVE, Cone.PSD, Cone.SECOND_ORDER) for term in self.term_set.terms
        ):
            self._check_identified()

    def _check_identified(self) -> None:
        """Inequalities do not determine an entry that the data leave open."""
        problem, coordinates = self.problem, self.program.coordinates
        if coordinates is None:
            return check_identified(problem)
        assert problem.blocks is not None
        if len(indices := np.flatnonzero(problem.blocks.pair_counts[coordinates.model.indices] == 0)):
            names = [coordinates.model.parameter_names[index] for index in indices]
            raise InputError(
                f"the data do not identify {format_list(names)}: no row holds both variables of the pair. Fix it with "
                "a constraint, add a penalty, or drop the column",
                parameters=names,
            )

    @cached_property
    def _relaxed_program(self) -> CompositeProgram:
        return CompositeProgram(self.objective, self.term_set, self.null_space, len(self.problem.constrained.own))

    def make_minimum(self, evaluation: Evaluation, duals: Sequence[Array], **fields: bool | int) -> OperatorMinimum:
        penalty = self.term_set.compute_penalty(evaluation.graph_point) if self.term_set.penalty is not None else 0.0
        point, value = evaluation.theta[self.problem.reduction.free], evaluation.objective_value + penalty
        return OperatorMinimum(self.problem, point, value, evaluation=evaluation, coupled_duals=duals, **fields)  # type: ignore[arg-type]

    def solve_in_closed_form(self) -> OperatorMinimum | None:
        """Return the global minimum if it has a closed form; raise UnboundedError if there provably is none."""
        problem, model = self.problem, self.program.model
        if problem.blocks is not None or not isinstance(model, AffineModel):
            return None
        if problem.sample.log_det is None and not any(isinstance(term.kind, Cone) for term in self.term_set.terms):
            # A penalty stays finite as Σ becomes singular.
            max_rank = model.dimension if problem.sample.n is None else int(problem.sample.n)
            if (indices := model.find_degenerate_variables(problem.initial_covariance, max_rank)) is not None:
                raise make_unbounded_error(problem.sample, indices)
        if (
            problem.solver.backend != "auto"
            or (solution := solve_by_clipping(self.program, problem.initial_covariance)) is None
        ):
            return None
        return self.make_minimum(
            Evaluation(self.program, solution[0]), solution[1], is_strict=True, is_closed_form=True
        )

    def prepare_start(self, start: Start) -> tuple[Array, Sequence[Array] | None]:
        """Return the first point, over θ and perhaps the scalars, and the duals if a previous solution has them."""
        previous, expand = start.previous, self.problem.reduction.expand_point
        if previous is None:
            return expand(self._improve_estimate(start.point), ()), None
        point, terms = expand(start.point, ()), self.program.terms
        if not isinstance(previous, OperatorMinimum) or previous.program.size != self.program.size:
            return point, None
        shapes = [
            [(t.kind, t.is_complex, len(t.rows.constant)) for t in group] for group in (terms, previous.program.terms)
        ]
        return np.append(point, previous.evaluation.point[len(point) :]), previous.coupled_duals if shapes[0] == shapes[
            1
        ] else None

    def _improve_estimate(self, estimate: Array) -> Array:
        """Return free parameters near to the data and within the Loewner bounds, or else `estimate`."""
        problem, program, model = self.problem, self.program, self.problem.model
        if isinstance(model, AffineModel) and (bounds := find_loewner_bounds(program)):
            target = 0.99 * problem.initial_covariance + 0.01 * np.diag(problem.sample.variances)
            clipped = model.estimate_parameters(clip_to_bounds(target, bounds))
            estimate = estimate if clipped is None else clipped
        if program.is_matrix_free and not program.separable.has_weights:
            noise = np.random.default_rng(0).uniform(-START_NOISE, START_NOISE, len(estimate))
            estimate = estimate + noise * model.compute_scales(problem.sample.variances) / model.dimension**0.5
        return estimate

    def _enter_domain(self, program: CompositeProgram, point: Array, is_best: bool = False) -> Evaluation | None:
        """Return the first, or the best, point towards the interior that is within the bounds and the domain."""
        interior, found = np.concatenate([self.interior_point, point[len(self.interior_point) :]]), None
        for fraction in START_FRACTIONS:
            trial = Evaluation(
                program, program.separable.clip(point if fraction == 1 else interior + fraction * (point - interior))
            )
            is_defined = trial.value < np.inf and all(np.isfinite(part).all() for part in trial.elements)
            if is_defined and (found is None or trial.value < found.value):
                found = trial
                if not is_best:
                    break
        return found

    def _run(self, start: Evaluation, duals: Sequence[Array] | None, tolerance: float, limit: int) -> CompositeResult:
        """Run at most `limit` iterations, and no more than remain for this start."""
        limit = min(limit, self._last_iteration - self.iterations)
        options = replace(self.problem.options, tolerance=tolerance, max_iterations=limit)
        has_cones = any(isinstance(term.kind, Cone) for term in start.program.terms)
        for sigma in UNBOUNDED_SIGMAS if has_cones and self.problem.sample.log_det is None else BOUNDED_SIGMAS:
            result = solve_composite(start, options, partial(self.diagnosis.has_diverged, start), sigma, duals)
            self.iterations, self.work = self.iterations + result.iterations, self.work + result.work
            if result.status is not CompositeStatus.DIVERGED:
                break
        return result

    def _minimize(
        self, start: Evaluation, duals: Sequence[Array] | None, tolerance: float | None = None
    ) -> CompositeResult:
        problem, has_cones = self.problem, any(isinstance(term.kind, Cone) for term in start.program.terms)
        tolerance = tolerance or min(problem.options.tolerance, MAX_CONSTRAINED_TOLERANCE if has_cones else np.inf)
        can_continue = problem.reduction.mapping is None and problem.model.row_index is None
        result = self._run(
            start, duals, tolerance, CONTINUATION_ITERATIONS if can_continue else problem.options.max_iterations
        )
        if result.status is not CompositeStatus.ITERATION_LIMIT or self.iterations >= self._last_iteration:
            return result
        # Near singular matrices the objective has narrow, curved valleys. A ridge on the data widens them.
        variances = np.maximum(get_diagonal(result.evaluation.covariance), problem.sample.variances * 1e-3)
        margins = (CONTINUATION_EIGENVALUE, *(10 * RIDGE_LEVELS))
        for level, margin in zip(RIDGE_LEVELS, margins, strict=False):
            if try_cholesky(result.evaluation.covariance - np.diag(margin * variances)) is not None:
                break
            program = copy(start.program)
            program.objective = add_ridge(problem, level * variances).program.objective
            result = self._run(
                Evaluation(program, result.evaluation.point), result.duals, STAGE_TOLERANCE, STAGE_ITERATIONS
            )
            if result.status is CompositeStatus.DIVERGED:
                return result
        return self._run(
            Evaluation(start.program, result.evaluation.point), result.duals, tolerance, problem.options.max_iterations
        )

    def _solve_relaxed(self, point: Array) -> CompositeResult:
        """Clipping to the bounds leaves no definite start, so they are augmented terms until it does."""
        start, duals = self._enter_domain(self._relaxed_program, point), None
        if start is None:
            raise InputError(
                "a constraint or the penalty is not defined at the start; correlation() needs positive variances"
            )
        for tolerance in RELAXED_TOLERANCES:
            result = self._minimize(start, duals, tolerance)
            if result.status is not CompositeStatus.CONVERGED:
                return result
            start, duals = result.evaluation, result.duals
            if (inside := Evaluation(self.program, self.program.separable.clip(start.point))).value < np.inf:
                return self._minimize(inside, self.program.separable.select_coupled(start.expand_duals(duals)))
        return self._minimize(start, duals)

    def _solve_with_backend(self, point: Array) -> tuple[Array, list[Array] | None]:
        """Return the point that the named backend's steps lead to, and the duals of the coupled terms."""
        program = CompositeProgram(self.objective, self.term_set, self.null_space, 0, is_direct=True)
        row_count = sum(len(term.rows.constant) for term in program.terms)
        job, remedy = "a conic step under these constraints", t"leave out {Argument('backend')}"
        check_memory(CONIC_BYTES * program.size * max(row_count, program.graph.size), job, remedy)
        start = self._enter_domain(self.program, point) or self._enter_domain(self._relaxed_program, point)
        if start is None:
            return point, None
        with np.errstate(all="ignore"):
            end, duals, count = solve_sequentially(
                Evaluation(program, start.point), self.problem.options, self.problem.solver
            )
        self.iterations += count
        return end.point, self.program.separable.select_coupled(duals)

    def solve(self, point: Array, duals: Sequence[Array] | None = None, is_cold: bool = False) -> OperatorMinimum:
        """Return the minimum from `point`, over θ and perhaps the scalars. A cold start may be shrunk first."""
        point, first_iteration = np.pad(point, (0, self.program.size - len(point))), self.iterations
        self._last_iteration = first_iteration + self.problem.options.max_iterations
        if self.problem.solver.backend != "auto" and self.program.size:
            (point, duals), is_cold = self._solve_with_backend(point), False
        separable = self.program.separable
        start = self._enter_domain(self.program, point, is_cold and separable.has_weights)
        result = self._solve_relaxed(point) if start is None else self._minimize(start, duals)
        if result.status is not CompositeStatus.CONVERGED:
            raise self.diagnosis.make_error(result, self.iterations - first_iteration)
        evaluation = result.evaluation
        if (rounded := evaluation.program.separable.round_zeros(evaluation.point, result.duals)) is not None:
            evaluation = Evaluation(evaluation.program, rounded)
        if self.problem.sample.log_det is None:
            self.diagnosis.check_nonsingular(evaluation)
        return self.make_minimum(
            evaluation, result.duals, is_strict=result.is_strict, iterations=self.iterations - first_iteration
        )
