"""The Newton loop. Any number of runs advance together, so that their linear algebra is one stack."""

from collections.abc import Sequence
from contextlib import suppress
from math import inf
from typing import Any

import numpy as np

from conegauss.errors import SolverError
from conegauss.optimize.conic import ConicSolver
from conegauss.optimize.conjugate_gradient import MatrixFreeSubproblemSolver, OperatorFirstSubproblemSolver
from conegauss.optimize.options import OptimizerOptions
from conegauss.optimize.program import NonlinearProgram, State, select_state
from conegauss.optimize.records import OptimizationResult, Start, Step, StepRequest
from conegauss.optimize.run_states import RUNNING, RunStates
from conegauss.optimize.stacked_steps import StackedSubproblemSolver
from conegauss.optimize.subproblems import SubproblemSolver
from conegauss.utils.arrays import Array
from conegauss.utils.elementwise import is_any, select
from conegauss.utils.progress import report_progress

# Runs are updated as arrays while there are at least this many, of at most this many unknowns.
MIN_VECTORIZED_RUNS, MAX_VECTORIZED_UNKNOWNS = 6, 100


def minimize(
    program: NonlinearProgram, starts: Sequence[Start], options: OptimizerOptions, conic_solver: ConicSolver
) -> list[OptimizationResult]:
    """Run Newton's method from each start until it converges or cannot continue. A failure ends only its own run."""
    if not starts:
        return []
    is_direct = not program.feasible_set and conic_solver.backend == "auto"
    solver_type: type[SubproblemSolver] = StackedSubproblemSolver
    if program.is_matrix_free:
        solver_type = MatrixFreeSubproblemSolver
    elif is_direct and program.null_space is None and program.objective.has_fast_hessian_operator:
        solver_type = OperatorFirstSubproblemSolver
    solver, runs = solver_type(program, options, conic_solver), RunStates(program, starts, options)
    can_vectorize = is_direct and solver_type is StackedSubproblemSolver and runs.size <= MAX_VECTORIZED_UNKNOWNS
    running: Any = list(range(len(starts)))
    with np.errstate(all="ignore"):
        while len(running):
            if runs.is_vectorized != (can_vectorize and len(running) >= MIN_VECTORIZED_RUNS):
                runs.switch_layout()
                running = np.array(running) if runs.is_vectorized else running.tolist()
            running = (_advance_together if runs.is_vectorized else _advance_separately)(solver, runs, running)
            if len(running):
                report_progress(runs.iterations[running[0]], runs.values[running[0]])
    results = runs.get_results()
    if options.verbose:
        for result in results:
            print(f"{result.status} after {result.iterations} iterations, objective {result.value:.12g}")
    return results


def _advance_separately(solver: Any, runs: RunStates, running: list[int]) -> list[int]:
    """Test each trial point and, where it is accepted, take the next step. Return the runs that continue."""
    candidates, problem_indices = runs.get_candidates(running), [runs.problem_indices[run] for run in running]
    values, state = runs.program.objective.evaluate(candidates, problem_indices)
    moved = [k for k, value in enumerate(values.tolist()) if runs.test_trials(running[k], candidates[k], value)]
    if runs.options.verbose and len(runs.values) == 1 and runs.values[0] == values[0]:
        _print_iteration(runs)
    if indices := [running[k] for k in moved]:
        for run in indices:
            runs.update_metric_weights(run)
        _step_separately(solver, runs, indices, select_state(state, moved))
    return [run for run in running if runs.statuses[run] == RUNNING]


def _advance_together(solver: Any, runs: RunStates, running: Array) -> Array:
    """As `_advance_separately`, on arrays. The runs whose steps the stack cannot solve are retried separately."""
    objective = runs.program.objective
    values, state = objective.evaluate(candidates := runs.get_candidates(running), runs.problem_indices[running])
    if is_any(has_moved := runs.test_trials(running, candidates, values)):
        indices, *parts = select(has_moved, running, *state)
        state, weights = tuple(parts), runs.update_metric_weights(indices)
        is_solved = np.zeros(len(indices), bool)
        with suppress(np.linalg.LinAlgError, SolverError):
            step, shifted = solver.solve_stack(*objective.compute_gradients(state), weights)
            is_solved = step.decrement < inf
            if shifted:
                runs.shift_counts[indices[shifted]] += is_solved[shifted]
        if is_any(is_solved):
            solved, directions, decrements, slopes, is_newton, factors = select(
                is_solved, indices, *step[:4], step.factor
            )
            runs.set_steps(solved, Step(directions, decrements, slopes, is_newton, factor=factors))
        if failed := (~is_solved).nonzero()[0].tolist():
            _step_separately(solver, runs, indices[failed].tolist(), select_state(state, failed))
    return running[runs.statuses[running] == RUNNING]


def _step_separately(solver: SubproblemSolver, runs: RunStates, indices: list[int], state: State) -> None:
    for run, step in zip(indices, _compute_steps(solver, state, list(map(runs.make_request, indices))), strict=True):
        if isinstance(step, Step) and step.decrement < inf:
            runs.set_steps(run, step)
        else:
            runs.record_failure(run, step if isinstance(step, SolverError) else None)


def _compute_steps(
    solver: SubproblemSolver, state: State, requests: Sequence[StepRequest]
) -> Sequence[Step | SolverError | None]:
    """Return a step for each request. If the stack fails, its members are retried one by one."""
    try:
        gradients, hessian_state = solver.program.objective.compute_gradients(state)
        return solver.solve(hessian_state, gradients, requests)
    except (np.linalg.LinAlgError, SolverError) as error:
        if len(requests) == 1:
            return [error if isinstance(error, SolverError) else None]
        return [_compute_steps(solver, select_state(state, [k]), [request])[0] for k, request in enumerate(requests)]


def _print_iteration(runs: RunStates) -> None:
    progress = f"  decrement {runs.decrements[0]:8.2e}  step length {runs.step_lengths[0]:.3g}"
    print(f"iteration {runs.iterations[0]:3}  objective {runs.values[0]:.12g}{progress if runs.iterations[0] else ''}")
