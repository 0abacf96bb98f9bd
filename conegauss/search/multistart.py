"""The search for the best minimum: one run, and more only where that could have missed a better minimum."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from math import prod

import numpy as np

from conegauss.errors import Argument, ConegaussError, InfeasibleError, Message, SolverError, UnboundedError
from conegauss.optimize import Fallback, OptimizationResult, Start
from conegauss.search.budget import (
    MAX_RESTARTS,
    MAX_WORK_RATIO,
    MIN_RESTARTS,
    WORK_BUDGET,
    choose_operator_budget,
    choose_start_count,
    count_required_starts,
    estimate_operator_cost,
    is_stacking_cheap,
    measure_run_work,
)
from conegauss.search.factor import FactorSearch, choose_factor_start, get_principal_minimum, has_factor_profile
from conegauss.search.initialization import (
    choose_first_start,
    draw_random_starts,
    estimate_initial_parameters,
    find_convex_start,
    flip_signs,
    generate_sign_changes,
)
from conegauss.search.minimum import Minimum
from conegauss.search.operators import OperatorMinimum, OperatorRunner
from conegauss.search.optimality import Proof, prove_global_optimality
from conegauss.search.phase_one import find_feasible_point
from conegauss.search.problem import Problem
from conegauss.search.proving import ProofAttempt, prove_by_spectral_bound, prove_on_request
from conegauss.search.refinement import refine_local_minimum
from conegauss.search.unboundedness import make_unbounded_error
from conegauss.structures import AffineModel, NonlinearModel
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import get_diagonal, standardize, try_cholesky
from conegauss.utils.progress import ProgressLine, set_progress_stage

FIRST_ROUND_STARTS = 16
# One stack of starts holds at most this many entries of its covariances and Hessians: about 100 MB.
MAX_STACK_ENTRIES = 2_000_000
# The convex start is used up to this many parameters times variables.
MAX_CONVEX_START_SIZE = 2e4
# Two minima are the same if no entry differs by more than this, relative to the variances.
DUPLICATE_DISTANCE = 2e-3
# A saddle point has a relative curvature below minus this, and is left by a step of this length in the Fisher metric.
SADDLE_CURVATURE, SADDLE_STEP, MAX_SADDLE_DEPTH = 1e-7, 0.3, 30
# Worse minima of a factor profile are refined, and so listed, while their number times p³ is below this.
MAX_REFINEMENT_OPERATIONS = 1e7
# The same for operators, whose least curvature is less accurate.
OPERATOR_SADDLE_CURVATURE, MAX_OPERATOR_SADDLE_DEPTH = 1e-4, 8
BUDGET_NOTE = Message(t"the search stopped at its budget, so try more with {Argument('starts')}")
UNBOUNDED_NOTE = "the likelihood is unbounded towards a singular matrix elsewhere"


def get_objective_tolerance(value: float) -> float:
    """Return the difference from `value` below which two objectives are tied."""
    return 1e-8 + 1e-12 * abs(value)


@dataclass(eq=False)
class Search:
    """The distinct minima found so far, best first, and how many runs ended at each."""

    problem: Problem
    minima: list[Minimum] = field(default_factory=list)
    hit_counts: dict[Minimum, int] = field(default_factory=dict)
    fallbacks: Counter[Fallback] = field(default_factory=Counter)
    start_count: int = 0
    last_improvement: int = 0  # the start count at which the best minimum was found
    proof: Proof | None = None
    spectral_candidate: Minimum | None = None  # the last minimum that the spectral bound was tried on
    attempt: ProofAttempt = field(default_factory=ProofAttempt)
    note: str = ""
    work: float = 0.0  # of all runs on dense rows
    max_work: float = np.inf  # while there is one minimum

    @property
    def best(self) -> Minimum:
        return self.minima[0]

    def find_proof(self) -> Proof | None:
        """Return the proof that `best` is global. The spectral bound is tried once, when it is first needed."""
        if self.proof is None and self.spectral_candidate is not self.best:
            self.proof, self.spectral_candidate = prove_by_spectral_bound(self.best), self.best
        return self.proof

    def prove_on_request(self, max_nodes: int | None) -> None:
        """Try every proof, with branch and bound, which may also find a better minimum."""

        def minimize_from(point: Array) -> None:
            # If the run fails, the lower bound stays below the best minimum, and nothing is claimed.
            with suppress(SolverError):
                self.explore(point[None], self.best.free_parameters)

        if self.find_proof() is None:
            self.attempt = prove_on_request(self.problem, self.minima, minimize_from, max_nodes)
            self.proof, self.spectral_candidate = self.attempt.proof or self.proof, self.best

    def run(self, problem: Problem, starts: list[Start]) -> list[OptimizationResult]:
        results = problem.minimize(starts)
        for result in results:
            self.work += measure_run_work(result)
            if result.fallbacks:
                self.fallbacks.update(result.fallbacks)
        return results

    def _find_duplicate(self, value: float, covariance: Array) -> Minimum | None:
        inexactness = self.problem.options.get_converged_decrement(self.problem.model.parameter_count)
        for minimum in self.minima:
            if abs(minimum.value - value) < 100 * get_objective_tolerance(value) + inexactness:
                known, other = map(self.problem.pad_unobserved, (minimum.covariance, covariance))
                difference = standardize(known - other, get_diagonal(known))
                if np.abs(difference).max() < DUPLICATE_DISTANCE + 3 * inexactness**0.5:
                    return minimum
        return None

    def prove(self, minimum: Minimum) -> Proof | None:
        return prove_global_optimality(minimum)

    def add_minimum(self, minimum: Minimum, hit_count: int = 1) -> None:
        known = self._find_duplicate(minimum.value, minimum.covariance) if self.minima else None
        if known is None:
            # Of tied minima, the first one found stays first.
            index = sum(other.value <= minimum.value + get_objective_tolerance(minimum.value) for other in self.minima)
            self.minima.insert(index, known := minimum)
            if index == 0:
                self.proof, self.last_improvement = self.prove(minimum), self.start_count
        self.hit_counts[known] = self.hit_counts.get(known, 0) + hit_count

    def add_result(self, problem: Problem, result: OptimizationResult, depth: int = 0) -> None:
        """Record the minimum that a run leads to. From a saddle point the search continues in both directions."""
        may_be_known = result.is_converged and self.minima
        if may_be_known and (known := self._find_duplicate(result.value, problem.compute_covariance(result.point))):
            self.hit_counts[known] += 1
            return
        if result.is_converged and isinstance(problem.model, NonlinearModel):
            point = problem.model.normalize_parameters(result.point)
            if point is not result.point and not np.allclose(
                point, result.point, 1e-6, 1e-9 * np.abs(result.point).min()
            ):
                result = self.run(problem, [Start(point, point, is_feasible=True)])[0]
        minimum = refine_local_minimum(problem, result, self.fallbacks)
        if not minimum.is_strict and depth < MAX_SADDLE_DEPTH and prove_global_optimality(minimum) is None:
            curvature, direction = minimum.least_curvature
            if curvature < -SADDLE_CURVATURE:
                self.fallbacks[Fallback.SADDLE_ESCAPE] += 1
                starts = [Start(minimum.point + side * SADDLE_STEP * direction, minimum.point) for side in (1, -1)]
                lower = [
                    r for r in self.run(minimum.problem, starts) if r.is_feasible and r.value < minimum.value - 1e-12
                ]
                for other in lower[: 2 if depth < 2 else 1]:
                    self.add_result(minimum.problem, other, depth + 1)
                if lower:
                    return
        self.add_minimum(minimum)

    def explore(self, points: Array, interior_point: Array) -> None:
        problem, known = self.problem, None
        if self.minima:
            known = np.array([m.free_parameters for m in self.minima]), np.array([m.value for m in self.minima])
        set_progress_stage(f"starts {self.start_count + 1} to {self.start_count + len(points)}, ")
        results = self.run(problem, [Start(point, interior_point, known_minimum=known) for point in points])
        self.start_count += len(results)
        for result in sorted(results, key=lambda result: result.value):
            is_better = (
                known
                and result.is_feasible
                and result.value < self.best.value - get_objective_tolerance(self.best.value)
            )
            if is_better and not (self.note == UNBOUNDED_NOTE and not result.is_converged):
                try:
                    self.add_result(problem, result)
                except UnboundedError:
                    # With missing values, a few rows in one plane cause this; the nonsingular maximum is the estimate.
                    if problem.blocks is None:
                        raise
                    self.note = UNBOUNDED_NOTE
            elif result.is_converged:
                # A worse point only extends the list, so a failure to refine it is no reason to fail.
                with suppress(SolverError, UnboundedError):
                    self.add_result(problem, result)

    @property
    def missing_start_count(self) -> int:
        """The more minima have been found, the longer a search continues after its last improvement."""
        if len(self.minima) == 1:
            return FIRST_ROUND_STARTS + 1 - self.start_count
        window = min(2 * FIRST_ROUND_STARTS * len(self.minima), 64 + 12 * self.problem.model.dimension)
        return self.last_improvement + window - self.start_count

    def count_affordable_starts(self) -> int:
        """Return how many starts the next round may have. A few are run first, to measure their work."""
        if len(self.minima) > 1 or self.max_work == np.inf:
            return MAX_RESTARTS
        if self.start_count == 1:
            return MIN_RESTARTS
        return min(int((self.max_work / self.work - 1) * self.start_count), self.missing_start_count)

    @property
    def is_incomplete(self) -> bool:
        return self.missing_start_count > 0 and self.count_affordable_starts() > 0


class OperatorSearch(Search):
    """The search of a problem whose constraints are operators. Its runs are made one at a time, within `budget`."""

    def __init__(self, problem: Problem, runner: OperatorRunner) -> None:
        super().__init__(problem)
        self.runner, self.required, self.budget = runner, 1, np.inf
        self.error: ConegaussError | None = None

    def prove(self, minimum: Minimum) -> Proof | None:
        assert isinstance(minimum, OperatorMinimum)
        return minimum.prove_global_optimality()

    def add_run(
        self, point: Array, duals: Sequence[Array] | None = None, is_cold: bool = False, depth: int = 0
    ) -> None:
        """Record the minimum from `point`, over θ and perhaps the scalars, or the first error of any run."""
        try:
            minimum = self.runner.solve(point, duals, is_cold)
        except (SolverError, InfeasibleError, UnboundedError) as error:
            if isinstance(error, UnboundedError) and self.problem.blocks is None:
                raise
            self.error = self.error or error
            self.note = UNBOUNDED_NOTE if isinstance(error, UnboundedError) else self.note
            return
        if minimum.program.is_direct and not minimum.is_strict and depth < MAX_OPERATOR_SADDLE_DEPTH:
            curvature, direction = minimum.least_curvature
            if curvature < -OPERATOR_SADDLE_CURVATURE:
                self.fallbacks[Fallback.SADDLE_ESCAPE] += 1
                for side in (1, -1)[: 1 if depth else 2]:
                    self.add_run(minimum.evaluation.point + side * SADDLE_STEP * direction, depth=depth + 1)
                if self.minima and self.best.value < minimum.value - get_objective_tolerance(minimum.value):
                    return
        self.add_minimum(minimum)

    def explore(self, points: Array, interior_point: Array) -> None:
        for point in points:
            if self.start_count < self.required or (self.proof is None and not self.is_over_budget):
                self.start_count += 1
                set_progress_stage(f"start {self.start_count}, ")
                self.add_run(self.problem.reduction.expand_point(point, ()), is_cold=False)

    @property
    def is_over_budget(self) -> bool:
        limit = self.budget if len(self.minima) < 2 else max(self.budget, WORK_BUDGET)
        return estimate_operator_cost(self.runner) * (1 + 1 / self.start_count) > limit

    @property
    def is_incomplete(self) -> bool:
        return super().is_incomplete and not self.is_over_budget


def _search_with_operators(problem: Problem, first: Start, seed: int, starts: int | None) -> Search:
    runner, model, rng = OperatorRunner(problem, first.interior_point), problem.model, np.random.default_rng(seed)
    search = OperatorSearch(problem, runner)
    search.start_count, search.required = 1, starts or 1
    if (minimum := runner.solve_in_closed_form()) is not None:
        search.add_minimum(minimum)
        return search
    search.add_run(*runner.prepare_start(first), is_cold=first.previous is None)
    is_convex = model.is_affine and runner.program.graph.is_linear
    if not search.minima and starts != 1 and not (is_convex and isinstance(search.error, InfeasibleError)):
        search.budget = WORK_BUDGET
        search.explore(
            draw_random_starts(problem, first.interior_point, max(search.required - 1, MIN_RESTARTS), rng),
            first.interior_point,
        )
    if not search.minima:
        assert search.error is not None
        raise search.error
    limit = search.required = starts or count_required_starts(search.best)
    if starts is None and search.proof is None:
        search.budget, note = choose_operator_budget(search.best, runner)
        limit, search.note = (
            max(limit, MAX_RESTARTS if search.budget else 1),
            search.note or (note if limit == 1 else ""),
        )
    if limit > search.start_count:
        _restart(search, first.interior_point, rng, search.required, limit)
        if starts is None and search.proof is None and len(search.minima) > 1 and search.is_over_budget:
            search.note = search.note or BUDGET_NOTE
    return search


def initialize_search(problem: Problem) -> Start | Minimum:
    """Return the first start, or the minimum itself if it has a closed form."""
    model, sample, constrained = problem.model, problem.sample, problem.constrained
    if constrained.operators is not None:
        return choose_first_start(problem) if model.parameter_count else Start(np.empty(0), np.empty(0))
    if not model.parameter_count:
        return _evaluate_fixed_model(problem)
    if (
        isinstance(model, AffineModel)
        and sample.covariance is not None
        and not (constrained.stated or constrained.implied)
    ):
        if sample.log_det is None:
            max_rank = model.dimension if sample.n is None else int(sample.n)
            if (indices := model.find_degenerate_variables(sample.covariance, max_rank)) is not None:
                raise make_unbounded_error(sample, indices)
        elif model.is_unstructured and (point := model.estimate_parameters(sample.covariance)) is not None:
            return Minimum(problem, point, sample.log_det + model.dimension, is_strict=True)
    is_plain = sample.covariance is not None and problem.solver.backend == "auto"
    if (
        is_plain
        and not (constrained.stated or constrained.implied)
        and (solution := model.solve_closed_form(problem.initial_covariance))
    ):
        return Minimum(problem, *solution, problem.program.feasible_set.make_zero_duals(), is_strict=True)
    if has_factor_profile(problem):
        return choose_factor_start(problem)
    return choose_first_start(problem)


def _evaluate_fixed_model(problem: Problem) -> Minimum:
    point, program, d = np.empty(0), problem.program, problem.model.dimension
    matrices = problem.pad_unobserved(problem.compute_covariance(point)).reshape(-1, d, d)
    if any(try_cholesky(matrix) is None for matrix in matrices) or not program.feasible_set.contains(point, 1e-10):
        find_feasible_point(problem)
        raise problem.constrained.make_infeasible_error([c.name for c in problem.constrained.constraints])
    return Minimum(problem, point, program.objective.compute_value(point), program.feasible_set.make_zero_duals(), True)


def search_minima(
    problem: Problem, first: Start | Minimum, seed: int, starts: int | None, result: OptimizationResult | None = None
) -> Search:
    """Search from `first`, which `initialize_search` gives. `result` is that of its run, if that was made elsewhere."""
    with ProgressLine():
        if problem.constrained.operators is not None and isinstance(first, Start):
            return _search_with_operators(problem, first, seed, starts)
        return _search_with_rows(problem, first, seed, starts, result)


def _search_with_rows(
    problem: Problem, first: Start | Minimum, seed: int, starts: int | None, result: OptimizationResult | None
) -> Search:
    search = Search(problem, start_count=1)
    if isinstance(first, Minimum):
        search.add_minimum(first)
        return search
    if has_factor_profile(problem):
        return _search_factor_profile(search, first, seed, starts)
    interior_point, model = first.interior_point, problem.model
    if result is None:
        result = search.run(problem, [first])[0]
    elif result.fallbacks:
        search.fallbacks.update(result.fallbacks)
    # An inexact step can end just outside constraints that nothing satisfies.
    if not (result.is_feasible and (result.is_converged or problem.program.feasible_set.nearly_contains(result.point))):
        interior_point = find_feasible_point(problem) if model.is_affine else interior_point
        result = search.run(problem, [Start(interior_point, interior_point, is_feasible=True)])[0]
    try:
        search.add_result(problem, result)
    except UnboundedError:
        if problem.blocks is None or starts == 1:
            raise
        # With missing values the likelihood may also have a nonsingular local maximum.
        search.note = UNBOUNDED_NOTE
        search.explore(
            draw_random_starts(problem, interior_point, FIRST_ROUND_STARTS, np.random.default_rng(seed)), interior_point
        )
        if not search.minima:
            raise
    required, limit = starts or 1, starts or 1
    if starts is None and search.proof is None:
        limit, note = choose_start_count(search.best, len(search.minima))
        required = count_required_starts(search.best)
        if search.work and not is_stacking_cheap(problem):
            search.max_work = MAX_WORK_RATIO * search.work
        search.note = search.note or (note if required == 1 else "")
        if limit > 1 and search.find_proof() is not None:
            return search
    if max(required, limit) > search.start_count:
        _restart(search, interior_point, np.random.default_rng(seed), required, max(required, limit))
        if starts is None and search.proof is None and len(search.minima) > 1 and search.is_incomplete:
            search.note = search.note or BUDGET_NOTE
    return search


def _search_factor_profile(search: Search, first: Start, seed: int, starts: int | None) -> Search:
    """Add the minima of the profile. One on a bound, or not strict, is refined in all parameters."""
    problem = search.problem
    if starts is None and (minimum := get_principal_minimum(problem)) is not None:
        search.note = "the factors are well separated from the noise, which makes another minimum unlikely"
        search.add_minimum(minimum)
        return search
    profile_search = FactorSearch(problem)
    search.note = "" if profile_search.run(first.point, seed, starts) else BUDGET_NOTE
    search.start_count = profile_search.start_count
    for index, found in enumerate(profile_search.minima):
        theta, value = profile_search.expand_minimum(found)
        if found.is_interior:
            duals = problem.program.feasible_set.make_zero_duals()
            search.add_minimum(Minimum(problem, theta, value, duals, True, found.result.iterations), found.hit_count)
        elif index == 0 or index * len(theta) ** 3 < MAX_REFINEMENT_OPERATIONS:
            with suppress(*((SolverError,) if index else ())):
                search.add_result(problem, search.run(problem, [Start(theta, theta, is_feasible=True)])[0])
            search.hit_counts[search.best] += 0 if index else found.hit_count - 1
    return search


def _restart(search: Search, interior_point: Array, rng: np.random.Generator, required: int, limit: int) -> None:
    """Run rounds of starts, from random points and from the best minima with signs changed."""
    problem = search.problem
    d, size = problem.model.dimension, problem.model.parameter_count
    max_count = max(
        1, MAX_STACK_ENTRIES // (prod(problem.model.matrix_shape) + (0 if problem.program.is_matrix_free else size**2))
    )
    signs, tried_counts = generate_sign_changes(problem, rng), Counter[Minimum]()
    while search.start_count < required or (
        search.start_count < limit and search.proof is None and search.is_incomplete
    ):
        is_first_round = search.start_count == 1
        count = FIRST_ROUND_STARTS * (1 if is_first_round else 2)
        if (
            not is_first_round
            and search.last_improvement < search.start_count
            and problem.constrained.operators is None
        ):
            # A round lasts as long as its slowest run. With no new best minimum to adapt to, one large round is faster.
            count = max(count, search.missing_start_count)
        count = min(limit - search.start_count, max_count, count)
        count = min(count, max(search.count_affordable_starts(), required - search.start_count))
        points = draw_random_starts(problem, interior_point, count, rng)
        untried = ((minimum, k) for minimum in search.minima for k in range(tried_counts[minimum], len(signs)))
        if pairs := list(islice(untried, count * (3 if len(search.minima) > 4 else 1) // 4)):
            tried_counts.update(minimum for minimum, _ in pairs)
            flipped = flip_signs(np.array([minimum.covariance for minimum, _ in pairs]), signs[[k for _, k in pairs]])
            points[-len(pairs) :] = estimate_initial_parameters(problem, interior_point, flipped)
        has_envelope = problem.model.is_affine and problem.sample.log_det is not None
        if (
            is_first_round
            and has_envelope
            and size * d <= MAX_CONVEX_START_SIZE
            and problem.constrained.operators is None
        ):
            points[0] = find_convex_start(problem, search.best.free_parameters)
        search.explore(points, interior_point)
