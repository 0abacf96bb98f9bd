"""Choose a backend, run it, and check what it claims."""

from dataclasses import replace
from math import inf, nan
from time import perf_counter

import numpy as np

from conegauss.errors import Argument, ConegaussError, InputError, SolverError
from conegauss.ir import evidence
from conegauss.ir.backend import Backend, Options, check_backend, load_backend
from conegauss.ir.cones import Cone
from conegauss.ir.polishing import polish
from conegauss.ir.program import Program
from conegauss.ir.solution import Claim, Residuals, Solution, Status
from conegauss.ir.standard import StandardForm
from conegauss.utils.arrays import Array
from conegauss.utils.limits import check_memory, get_memory_limit

# Solvers measure their residuals on rescaled data and in norms of their own.
_TOLERANCE_FACTOR = 100
_MAX_INACCURATE_RESIDUAL = 1e-3
_MAX_POLISHED_RESIDUAL = 1e-2
_LARGE_LMI_ORDER = 8
_UNKNOWN = Residuals(inf, inf, inf)


def _plan_runs(form: StandardForm, options: Options) -> list[tuple[str | Backend, Options]]:
    """Return the runs that "auto" tries in turn.

    Clarabel's step costs the sixth power of an LMI's order and SCS's the third, but SCS can stall. So SCS
    first gets about as many iterations as would pay for Clarabel's whole solve.
    """
    order = max((stack.order for stack in form.stacks if stack.cone is Cone.PSD), default=0)
    if order < _LARGE_LMI_ORDER:
        return [("clarabel", options), ("scs", options)]
    if options or not _fits_in_memory("clarabel", form):
        return [("scs", options), ("clarabel", options)]
    budget = 300 + order**3 // 6
    return [("scs", {"max_iters": budget}), ("clarabel", {}), ("scs", {})]


def _fits_in_memory(name: str, form: StandardForm) -> bool:
    return load_backend(name).memory(form, {}) <= get_memory_limit()


def solve(
    program: Program,
    backend: str | Backend = "auto",
    options: Options | None = None,
    *,
    tolerance: float = 1e-8,
    initial: Solution | None = None,
) -> Solution:
    """Solve `program`. Every outcome is a status, and a claim that the residuals do not confirm is downgraded.

    `options` go to the solver under its own names, and win over `tolerance`. "auto" takes the preferred
    open solver that fits in memory and knows those names, and the other one if that ends with no answer.
    SCS starts from `initial`, the solution of a program of the same shape.
    """
    start = perf_counter()
    check_backend(backend, options)
    if not 0 < tolerance < 1:
        raise InputError(f"the tolerance must lie between 0 and 1, not {tolerance!r}")
    form = program.standard_form()
    if initial is not None:
        form = replace(form, initial=_convert_initial(form, initial))
    runs = _plan_runs(form, options or {}) if backend == "auto" else [(backend, options or {})]
    solution, errors = None, []
    for candidate, settings in runs:
        adapter = load_backend(candidate) if isinstance(candidate, str) else candidate
        try:
            claim = run_backend(adapter, form, settings, tolerance)
        except (InputError, SolverError) as error:
            errors.append(error)
            continue
        if solution:
            claim = replace(claim, solve_time=claim.solve_time + solution.solve_time)
        solution = _verify_claim(program, form, claim, adapter.name, max(tolerance, claim.tolerance), start)
        if options or solution.status not in (Status.FAILED, Status.STOPPED):
            break
    if solution is None:
        raise errors[0]
    return solution


def _convert_initial(form: StandardForm, solution: Solution) -> tuple[Array, Array] | None:
    """Return x and y of `solution` in the rows of `form`, or None if it holds no point."""
    shapes = [len(form.c), *(rows.stop - rows.start for rows in form.block_rows)]
    if not isinstance(solution, Solution) or [len(solution.x), *map(len, solution.duals)] != shapes:
        raise InputError(t"{Argument('initial')} must be the Solution of a program with the same unknowns and blocks")
    y = np.empty(len(form.b))
    for rows, dual in zip(form.block_rows, solution.duals, strict=True):
        y[rows] = dual
    return (solution.x, y) if np.isfinite(solution.objective) else None


def run_backend(adapter: Backend, form: StandardForm, options: Options, tolerance: float) -> Claim:
    """Check the memory and solve. Whatever else a backend raises becomes a `SolverError`."""
    try:
        if (size := adapter.memory(form, options)) > get_memory_limit():
            other = next(
                (Argument("backend", repr(name)) for name in ("scs", "clarabel") if _fits_in_memory(name, form)), None
            )
            check_memory(size, f"solving this program with {adapter.name}", t"use {other or 'fewer or smaller LMIs'}")
        claim = adapter.solve(form, options, tolerance) if len(form.c) else _solve_without_unknowns(form)
        if not isinstance(claim, Claim):
            raise TypeError(f"solve() returned {type(claim).__name__}, not a Claim")
    except ConegaussError, KeyboardInterrupt, SystemExit:
        raise
    except BaseException as error:  # a panic in Rust is not an Exception
        message = t"the backend {adapter.name!r} failed with {error!r}; try another {Argument('backend')}"
        raise SolverError(message, type(error).__name__) from error
    return claim


def _solve_without_unknowns(form: StandardForm) -> Claim:
    """With no unknowns, b is in the cones, or the projection of −b on their duals proves that it is not."""
    if evidence.compute_max_violation(form, form.b, 1 + np.abs(form.b)) <= 1e-12:
        return Claim(Status.OPTIMAL, "no unknowns", np.empty(0), np.zeros(len(form.b)))
    return Claim(Status.INFEASIBLE, "no unknowns", None, evidence.project_duals(form, -form.b))


def _validate_vector(values: Array | None, length: int) -> tuple[Array, bool]:
    """Return the vector, and True; or NaN, and False, if it is absent or too large to compute with."""
    if values is not None:
        vector = np.asarray(values, dtype=float)
        if vector.shape == (length,) and np.abs(vector).max(initial=0.0) < 1e100:
            return vector, True
    return np.full(length, nan), False


def _verify_claim(
    program: Program, form: StandardForm, claim: Claim, name: str, tolerance: float, start: float
) -> Solution:
    setup_time = max(perf_counter() - start - claim.solve_time, 0.0)
    x, has_x = _validate_vector(None if claim.status is Status.INFEASIBLE else claim.x, len(form.c))
    y, has_y = _validate_vector(None if claim.status is Status.UNBOUNDED else claim.y, len(form.b))
    status, objective, residuals = Status.FAILED, nan, _UNKNOWN
    if claim.status is Status.INFEASIBLE:
        if has_y and evidence.proves_infeasible(form, y):
            status, objective = Status.INFEASIBLE, inf
    elif claim.status is Status.UNBOUNDED:
        if has_x and evidence.proves_unbounded(form, x):
            status, objective = Status.UNBOUNDED, -inf
    else:
        optimal_limit = min(_TOLERANCE_FACTOR * tolerance, _MAX_INACCURATE_RESIDUAL)
        if has_x and has_y:
            residuals = evidence.compute_residuals(form, x, y)
            if max(residuals) < _MAX_POLISHED_RESIDUAL:
                x, y = polish(form, x, y, tolerance)
                residuals = evidence.compute_residuals(form, x, y)
            objective = program.value(x)
        if max(residuals) <= optimal_limit:
            status = Status.OPTIMAL
        elif claim.status is Status.STOPPED:
            status = Status.STOPPED
        elif max(residuals) <= _MAX_INACCURATE_RESIDUAL:
            status = Status.INACCURATE
    duals = tuple(y[rows] for rows in form.block_rows)
    return Solution(
        status,
        claim.native_status,
        name,
        x,
        duals,
        objective,
        residuals,
        claim.iterations,
        setup_time,
        claim.solve_time,
    )
