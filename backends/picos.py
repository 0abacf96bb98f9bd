"""PICOS, and through it CVXOPT (the default), QICS or any other solver that PICOS drives."""

import threading
from dataclasses import replace
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from time import perf_counter
from typing import Any

import numpy as np
import scipy.linalg
from conegauss_backends.mosek import LIMIT_CODES, get_termination
from scipy import sparse

from conegauss.errors import Argument, InputError, SolverError, make_missing_extra_error
from conegauss.ir import Backend, Claim, Cone, Options, StandardForm, Status
from conegauss.ir.triangles import svec, unpacking
from conegauss.utils.arrays import Array

_TOLERANCES = [f"{kind}_{what}_tol" for kind in ("abs", "rel") for what in ("prim_fsb", "dual_fsb", "ipm_opt")]
_STATUSES = {"feasible": Status.OPTIMAL, "infeasible": Status.INFEASIBLE, "unbounded": Status.UNBOUNDED}
# Unknowns per variable: every constraint that uses a variable stores a pointer for each of its columns.
_VARIABLE_LENGTH = 4096
_CVXOPT_MAX_ITERATIONS = 100  # CVXOPT's own limit on iterations, which PICOS lifts
_MOSEK_SOLVERS = ("mosek", "mskfsn")
_LOCK = threading.Lock()  # PICOS numbers its objects, and CVXOPT keeps its options, in globals


def build_affine(matrix: sparse.sparray, vector: Any, offset: Array | None = None) -> Any:
    """Return the PICOS expression `matrix @ vector + offset`. Its own product would expand the matrix densely."""
    import cvxopt
    from picos.expressions import AffineExpression

    entries = matrix.tocsc().tocoo()
    row, column = (index.astype(int) for index in entries.coords)
    left = cvxopt.spmatrix(entries.data, row, column, tuple(map(int, matrix.shape)))
    terms = {mutables: left * coefficients for mutables, coefficients in vector._coefs.items()}
    if offset is not None:
        terms[()] = cvxopt.matrix(offset) + terms.get((), 0)
    return AffineExpression(f"M·{vector.string:.40}", (left.size[0], 1), terms)


@cache
def _get_symmetric_type() -> type:
    """Return a type that is known to be symmetric. PICOS's own check would be most of the set-up time."""
    from picos.expressions import AffineExpression

    class Symmetric(AffineExpression):
        hermitian = True

        def __sub__(self, other: Any) -> Any:
            return self if isinstance(other, AffineExpression) and other.is0 else super().__sub__(other)

    return Symmetric


def lower_form(form: StandardForm, name: str = "x") -> tuple[list[Any], Any, list[Any]]:
    """Return the PICOS variables (the unknowns, concatenated), objective and constraints of a linear form.

    There is one constraint per stack of linear rows, and one per cone otherwise: PICOS has no batches.
    """
    import picos
    from picos.constraints import LMIConstraint, SOCConstraint
    from picos.expressions import AffineExpression

    size, constraints = len(form.c), []
    x = [picos.RealVariable(f"{name}_{k}", min(_VARIABLE_LENGTH, size - k)) for k in range(0, size, _VARIABLE_LENGTH)]
    for cone, order, count, rows in form.stacks:
        F, g = -form.A[rows], form.b[rows]
        if cone is Cone.PSD:
            expansion, zero = unpacking(order, count), AffineExpression.zero((order, order))
            for terms in _split_terms(x, expansion @ F, expansion @ g, count):
                slack = _get_symmetric_type()(f"F({name})", zero.shape, terms)
                constraints.append(LMIConstraint(slack, LMIConstraint.GE, zero))
        elif cone is Cone.SECOND_ORDER:
            slacks = (AffineExpression(f"F({name})", (order, 1), terms) for terms in _split_terms(x, F, g, count))
            constraints += [SOCConstraint(slack[1:], slack[0]) for slack in slacks]
        else:
            slack = AffineExpression(f"F({name})", (count, 1), *_split_terms(x, F, g, 1))
            constraints.append(slack == 0 if cone is Cone.ZERO else slack >= 0)
    cost = _split_terms(x, sparse.csr_array(form.c[None]), np.array([form.constant]), 1)
    return x, AffineExpression(f"c({name})", (1, 1), *cost), constraints


def _split_terms(x: list[Any], F: sparse.csr_array, g: Array, count: int) -> list[dict[Any, Any]]:
    """Return `F @ x + g` split into `count` equal parts, each as PICOS's table of coefficients by variable."""
    import cvxopt

    entries = F.tocoo()
    part, row = np.divmod(entries.row.astype(int), len(g) // count)
    variable, column = np.divmod(entries.col.astype(int), _VARIABLE_LENGTH)
    # CVXOPT fills a matrix quickest column by column.
    order = np.argsort(part * F.shape[1] + entries.col, kind="stable")
    values, row, column = (cvxopt.matrix(each[order]) for each in (entries.data, row, column))
    groups, starts = np.unique((part * len(x) + variable)[order], return_index=True)
    terms = [{(): cvxopt.matrix(offset)} if offset.any() else {} for offset in g.reshape(count, -1)]
    for group, span in zip(groups.tolist(), pairwise([*starts.tolist(), F.nnz]), strict=True):
        selection, unknowns = slice(*span), x[group % len(x)]
        shape = (len(g) // count, unknowns.dim)
        terms[group // len(x)][unknowns] = cvxopt.spmatrix(values[selection], row[selection], column[selection], shape)
    return terms


def remove_dependent_equalities(form: StandardForm) -> tuple[StandardForm, Any]:
    """Return the form with its dependent equalities made 0 = 0, and a certificate if they contradict the rest.

    CVXOPT needs equalities of full rank, and PICOS removes only the rows that are zero.
    """
    count = len(form.orders(Cone.ZERO))
    if not count:
        return form, None
    A = form.A[:count].toarray()
    norms = np.linalg.norm(A, axis=1)
    norms[norms == 0] = 1
    R, order = scipy.linalg.qr(A.T / norms, mode="r", pivoting=True)
    rank = int((np.abs(R.diagonal()) > 1e-11).sum())
    if rank == count:
        return form, None
    kept, dropped, b = order[:rank], order[rank:], form.b[:count] / norms
    weights = scipy.linalg.solve_triangular(R[:rank, :rank], R[:rank, rank:])
    residuals = b[dropped] - b[kept] @ weights
    y = np.zeros(len(form.b))
    if (np.abs(residuals) > 1e-9 * (1 + np.abs(b[dropped]))).any():
        y[dropped], y[kept] = -residuals / norms[dropped], weights @ residuals / norms[kept]
        return form, y
    y[dropped] = 1
    return replace(form, A=sparse.diags_array(1 - y, format="csr") @ form.A, b=form.b * (1 - y)), None


def _read_duals(form: StandardForm, constraints: list[Any], duals: dict[Any, Any]) -> Any:
    values = [duals.get(constraint) for constraint in constraints]
    if any(value is None for value in values):
        return None
    y, remaining = np.empty(len(form.b)), iter(values)
    for cone, order, count, rows in form.stacks:
        pieces = count if cone in (Cone.PSD, Cone.SECOND_ORDER) else 1
        stack = np.array([next(remaining) for _ in range(pieces)])
        y[rows] = (svec(stack.reshape(count, order, order)) if cone is Cone.PSD else stack).ravel()
    return y


class PicosBackend(Backend):
    """Options are those of `picos.Options`; `solver` names the inner solver."""

    name = "picos"

    def memory(self, form: StandardForm, options: Options) -> float:
        unknowns = len(form.c)
        rows = sum(s.cones * s.order ** (2 if s.cone is Cone.PSD else 1) for s in form.stacks)
        # CVXOPT holds the scaled constraint matrix densely.
        dense_rows = rows if options.get("solver", "cvxopt") == "cvxopt" else 0
        return 10.0 * unknowns * (dense_rows + 3 * unknowns) + 200.0 * form.A.nnz

    def solve(self, form: StandardForm, options: Options, tolerance: float) -> Claim:
        if find_spec("picos") is None:
            raise make_missing_extra_error(t"{Argument('backend', "'picos'")}", "picos")
        linear, certificate = remove_dependent_equalities(form.linearised(ordered=False))
        settings = {"solver": "cvxopt", **options}  # by itself, PICOS prefers MOSEK, licensed or not
        with _LOCK:
            problem = _create_problem(settings, len(form.b))
            if certificate is not None:
                return Claim(Status.INFEASIBLE, "contradictory equalities", y=certificate[: len(form.b)])
            x, objective, constraints = lower_form(linear)
            problem.set_objective("min", objective)
            for constraint in constraints:
                problem.add_constraint(constraint)
            # MOSEK refuses a feasibility tolerance below 1e-9.
            targets = [max(tolerance, 1e-9) if settings["solver"] in _MOSEK_SOLVERS else tolerance]
            # Asked for more than it can reach, CVXOPT runs past its best point and breaks down.
            if settings["solver"] == "cvxopt":
                targets = sorted({max(tolerance, floor) for floor in (1e-8, 1e-7, 1e-6)})
            elapsed = 0.0
            for target in targets:
                problem.options.update(**{name: target for name in _TOLERANCES if name not in options})
                claim = _run_solver(problem, linear, x, constraints)
                elapsed += claim.solve_time
                if claim.status is not Status.FAILED:
                    break
        return replace(
            claim,
            x=None if claim.x is None else claim.x[: len(form.c)],
            y=None if claim.y is None else claim.y[: len(form.b)],
            solve_time=elapsed,
            tolerance=max(options.get(name) or 0.0 for name in _TOLERANCES),
        )


def _create_problem(options: Options, rows: int) -> Any:
    import picos

    # On a breakdown PICOS would retry with a dense factorisation of the whole system.
    defaults = {"strict_options": True, **({"cvxopt_kktsolver": "chol"} if rows > 500 else {})}
    accept_any_result = {"primals": None, "duals": None, "apply_solution": False}
    try:
        return picos.Problem(**{**defaults, **options, **accept_any_result})
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"PICOS does not take the options {dict(options)}: {error}") from None


def _run_solver(problem: Any, form: StandardForm, x: list[Any], constraints: list[Any]) -> Claim:
    import picos
    from picos.modeling.strategy import NoStrategyFound
    from picos.solvers.solver import OptionError

    solver, limit, start = problem.options.solver, problem.options.max_iterations, perf_counter()
    try:
        result = problem.solve(max_iterations=limit or (_CVXOPT_MAX_ITERATIONS if solver == "cvxopt" else None))
        if solver == "mskfsn" and result.problemStatus != "feasible":
            from mosek.fusion import AccSolutionStatus

            # By default Fusion withholds all but optimal points, and its model exists only after a first solve.
            problem.strategy.solver.int.acceptedSolutionStatus(AccSolutionStatus.Anything)
            result = problem.solve(max_iterations=limit)
    except (picos.SolutionFailure, NoStrategyFound, OptionError) as error:
        raise InputError(f"PICOS cannot use the solver {solver!r} with these options: {error}") from None
    except (ArithmeticError, ValueError) as error:  # how CVXOPT reports a breakdown
        return Claim(Status.FAILED, f"{solver}: {error}", solve_time=perf_counter() - start)
    except Exception as error:  # the inner solver's own type, such as MOSEK's for a licence
        if "err_param_" in str(error) or type(error).__name__ == "ParameterError":  # MOSEK's, and Fusion's
            raise InputError(f"PICOS cannot use the solver {solver!r} with these options: {error}") from None
        raise SolverError(f"{solver} failed inside PICOS ({error}); try 'cvxopt'", str(error)) from error

    native = result.info.get("cvxopt_sol") or result.info.get("qics_info") or {}
    iterations = native.get("iterations", native.get("num_iter", 0))
    termination = native.get("status") or native.get("exit_status") or result.problemStatus
    if solver in _MOSEK_SOLVERS:  # PICOS drops the termination code
        model = problem.strategy.solver.int
        termination = get_termination(model.getTask() if solver == "mskfsn" else model)
    reached_limit = iterations >= (limit or np.inf) or termination in ("max_time", "max_iter", *LIMIT_CODES)
    # A variable that nothing uses is not part of the problem.
    primals: Any = result.primals or {}
    parts = [primals.get(v) if v.name in problem.variables else np.zeros(v.dim) for v in x]
    return Claim(
        _STATUSES.get(result.problemStatus, Status.STOPPED if reached_limit else Status.FAILED),
        f"{solver}: {termination}",
        None if any(part is None for part in parts) else np.concatenate([np.ravel(part) for part in parts]),
        _read_duals(form, constraints, result.duals or {}),
        iterations,
        result.searchTime or 0.0,
    )
