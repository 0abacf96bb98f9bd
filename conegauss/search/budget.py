"""How many starts a default search may take. The rule depends on sizes, not on the clock, so a fit is repeatable."""

from collections.abc import Sequence

import numpy as np

from conegauss.constraints.terms import MATRIX_KINDS
from conegauss.errors import Argument, Message
from conegauss.ir import Cone
from conegauss.optimize import Fallback, OptimizationResult
from conegauss.search.minimum import Minimum
from conegauss.search.operators import OperatorRunner
from conegauss.search.optimality import compute_reduced_chi_square
from conegauss.search.problem import Problem
from conegauss.structures import NonlinearModel

MIN_RESTARTS, MAX_RESTARTS = 4, 400
# The work of a search, in the units of `_estimate_run_cost`: roughly seconds on one core.
WORK_BUDGET = 1.5
# The work that the starts which a nonlinear model requires may take.
REQUIRED_WORK_BUDGET = 6.0
OPERATIONS_PER_UNIT = 2e10
# With operators, the work while there is one minimum: if the model fits the data, and if a penalty or no n hides that.
GOOD_FIT_BUDGET, UNKNOWN_FIT_BUDGET = 0.15, 0.35
# While there is one minimum, the work is at most this multiple of the first run's. The estimates are rough, so it is
# well below the factor of 20 that is promised.
MAX_WORK_RATIO = 12
# In Newton iterations: the fixed work of a run, and that of each fallback.
RUN_OVERHEAD = 2.0
FALLBACK_WORK = {Fallback.HESSIAN_SHIFT: 1.0, Fallback.AUGMENTED_LAGRANGIAN: 5.0, Fallback.CONIC_SOLVER: 20.0}
MAX_STACKED_PARAMETERS = 64
COSTLY_NOTE = Message(t"a search would be costly; ask for one with {Argument('starts')}")
# Below this reduced chi-square, the model fits the data.
MAX_REDUCED_CHI_SQUARE = 3.0
# From this many values for each parameter on, a reliable first start suffices.
MIN_VALUES_PER_PARAMETER = 12


def _estimate_conic_cost(size: int, blocks: Sequence[tuple[str, int]]) -> float:
    """Return the work of one conic subproblem. An interior-point step factorises a dense block for each LMI."""
    return 1e-3 + sum(size * rows**1.5 / 3e7 + (cone == Cone.PSD) * rows**3 / 1e9 for cone, rows in blocks)


def _estimate_run_cost(best: Minimum) -> float:
    problem, feasible_set = best.problem, best.problem.program.feasible_set
    d, size = problem.model.dimension, problem.model.parameter_count
    operations = 8.0 * d**3 + size**3 / 3 + 100.0 * size**2
    if problem.program.is_matrix_free:
        operations = 60.0 * d**3 + 2e7
    cost = 3e-5 + operations / OPERATIONS_PER_UNIT
    if isinstance(problem.model, NonlinearModel) and problem.model.has_analytic_derivatives:
        cost = 5e-4 + 3 * cost
    elif not problem.model.is_affine:
        cost += size * (1e-4 + 20 * size * d**3 / OPERATIONS_PER_UNIT)
    if (blocks := problem.blocks) is not None:
        cost += 3e-4 + len(blocks.weights) * (1e-5 + d**3 / 1e9) + blocks.design.size / 3e7
    if any(dual.any() for dual in best.duals[1:]):
        cost = 1e-3 + 10 * cost
    if problem.solver.backend != "auto":
        cost += _estimate_conic_cost(size, [(c.cone, len(c.offset)) for c in feasible_set])
    return cost * max(best.iterations, 12)


def measure_run_work(result: OptimizationResult) -> float:
    """Return the work of a run on dense rows, in plain Newton iterations."""
    fallbacks = sum(FALLBACK_WORK.get(name, 0.0) * count for name, count in result.fallbacks.items())
    return RUN_OVERHEAD + result.iterations + fallbacks


def is_stacking_cheap(problem: Problem) -> bool:
    """Return whether a round of starts costs only a few times one start, since interpreter time dominates."""
    is_plain = not problem.program.feasible_set and problem.blocks is None and problem.solver.backend == "auto"
    return is_plain and problem.model.is_affine and problem.model.parameter_count <= MAX_STACKED_PARAMETERS


def estimate_operator_cost(runner: OperatorRunner) -> float:
    """Return the work of all runs so far, from their counts of iterations, evaluations and Hessian products."""
    program, blocks, model = runner.program, runner.problem.blocks, runner.program.model
    cube = model.dimension**3 * (1 + 3 * model.is_complex) * (1 if blocks is None else len(blocks.weights))
    term_count, size = len(program.terms), program.size
    product = 6e-5 * (1 + term_count) + (6 + 8 * min(term_count, 2)) * cube / OPERATIONS_PER_UNIT
    iteration = (
        3e-4 * (1 + term_count) + (0 if program.is_matrix_free else size**3 + 2 * size * cube) / OPERATIONS_PER_UNIT
    )
    if program.is_direct:  # the Jacobian of an LMI is rotated into its eigenbasis
        iteration += 4 * size * cube * any(term.kind in MATRIX_KINDS for term in program.terms) / OPERATIONS_PER_UNIT
    if isinstance(model, NonlinearModel) and model.has_analytic_derivatives and program.graph.is_linear:
        iteration *= 2
    elif not (model.is_affine and program.graph.is_linear):
        iteration += size * (1e-4 + 20 * size * cube / OPERATIONS_PER_UNIT)
    if runner.problem.solver.backend != "auto":
        iteration += _estimate_conic_cost(size, [(t.kind, len(t.rows.constant) // 2) for t in runner.term_set.terms])
    return runner.work * product + runner.iterations * iteration


def choose_operator_budget(best: Minimum, runner: OperatorRunner) -> tuple[float, str]:
    """Return the work that a search may take in all while it knows one minimum; or 0 and the reason."""
    # Active inequalities add degrees of freedom that are not counted, so the misfit is spread over many entries.
    min_df, cost = best.problem.model.dimension**2 // 4, estimate_operator_cost(runner)
    chi_square = None if best.problem.constrained.is_penalized else compute_reduced_chi_square(best, min_df)
    budget = UNKNOWN_FIT_BUDGET
    if chi_square is not None:
        budget = GOOD_FIT_BUDGET if chi_square < MAX_REDUCED_CHI_SQUARE else WORK_BUDGET
    if budget < (1 + MIN_RESTARTS) * cost or not len(best.point):
        return 0.0, COSTLY_NOTE
    return min(budget, MAX_WORK_RATIO * cost), ""


def count_required_starts(best: Minimum) -> int:
    """Return the least number of starts: that of a nonlinear model, reduced if each start is costly."""
    model = best.problem.model
    if not isinstance(model, NonlinearModel) or model.min_start_count == 1:
        return 1
    if not model.has_analytic_derivatives:
        return model.min_start_count
    return min(model.min_start_count, 1 + int(REQUIRED_WORK_BUDGET / _estimate_run_cost(best)))


def _is_start_reliable(best: Minimum) -> bool:
    """Return whether the model's first start is reliable, and the data determine it well."""
    model, blocks = best.problem.model, best.problem.blocks
    if not (isinstance(model, NonlinearModel) and model.has_reliable_start):
        return False
    has_adjacent_pairs = blocks is None or np.median(blocks.pair_counts.diagonal(1)) > 0
    value_count = best.problem.sample.value_count or 0
    return bool(has_adjacent_pairs and value_count >= MIN_VALUES_PER_PARAMETER * model.parameter_count)


def choose_start_count(best: Minimum, minimum_count: int) -> tuple[int, str]:
    """Return the largest number of starts after the first has found `minimum_count` minima, and a note if it is 1."""
    problem = best.problem
    n, d = problem.sample.n, problem.sample.dimension
    # A nonlinear model on a bound is degenerate there, and often has other minima.
    is_regular = problem.model.is_affine or not any(dual.any() for dual in best.duals)
    if is_regular and minimum_count == 1 and _is_start_reliable(best):
        return 1, "this structure rarely has another minimum"
    chi_square = compute_reduced_chi_square(best)
    fits_data = chi_square is not None and chi_square < MAX_REDUCED_CHI_SQUARE and minimum_count == 1
    if n is not None and problem.blocks is not None:
        is_large_sample = np.median(problem.blocks.pair_counts) - problem.sample.coefficient_count / d >= 4 * d
    else:
        is_large_sample = (n or 0) >= (4 * d if d < 24 else max(d / 2, 4 * problem.model.parameter_count / d))
    if fits_data and is_large_sample and is_regular:
        return 1, "the model suits the data, which makes another minimum unlikely"
    count = int(WORK_BUDGET / _estimate_run_cost(best) / (20 if fits_data and is_regular and (n or 0) >= 20 * d else 1))
    is_uncertain = chi_square is None or problem.solver.backend != "auto"
    if count < MIN_RESTARTS and (fits_data or (is_uncertain and count < 1)):
        return 1, COSTLY_NOTE
    return 1 + min(max(count, MIN_RESTARTS), MAX_RESTARTS), ""
