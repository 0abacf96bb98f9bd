"""A lowered problem for the optimiser's dense steps: equalities eliminated, and the other constraints as dense rows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import linalg, sparse

from conegauss.embedding.exact.problem import LoweredProblem
from conegauss.errors import SolverError
from conegauss.ir import Block, Cone, Program, StandardForm, Status
from conegauss.ir.backend import load_backend
from conegauss.ir.cones import ConeConstraint
from conegauss.ir.solving import run_backend
from conegauss.ir.triangles import packing, svec
from conegauss.optimize import ConicSolver, Duals, FeasibleSet, NonlinearProgram
from conegauss.optimize.conic import STEP_TOLERANCE
from conegauss.optimize.presolve import AffineMap, InconsistentEqualitiesError, eliminate_equalities
from conegauss.utils.arrays import Array
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import find_distinct_rows, split_complex

BYTES_PER_ENTRY = 64.0
# Relative to the largest: the eigenvalue of a Gram matrix below which the objective has no curvature.
NULL_EIGENVALUE = 1e-12
# Phase I succeeds if the least eigenvalue, in the units of the variances, exceeds this.
MIN_EIGENVALUE = 1e-9
# The weights of |x|² that phase I tries in turn. The first keeps unbounded auxiliary unknowns near 0.
PHASE_ONE_RIDGES = (1e-6, 0.0)
# The error of a step's model value that the solver of a problem with exponential or power cones is credited with.
EXTENDED_STEP_ERROR = 1e-10


class InfeasibleProblemError(Exception):
    """`duals` weights the rows of the constraints that exclude a positive definite covariance."""

    def __init__(self, duals: Array) -> None:
        self.duals = duals


def solve_conic(
    form: StandardForm, solver: ConicSolver, purpose: str, extra_blocks: tuple[Block, ...] = ()
) -> tuple[Array | None, Array]:
    """Solve `form` with `extra_blocks` added. Return x, or None if it is infeasible, and the duals of its own rows."""
    blocks = (
        *(Block("", cone, -form.A[rows], form.b[rows], order) for cone, order, _, rows in form.stacks),
        *extra_blocks,
    )
    program, row_count = Program(form.c, blocks, form.P), form.extended_rows.start
    if row_count == len(form.b):
        solution = solver.solve(program, purpose, STEP_TOLERANCE)
        duals = np.concatenate([np.empty(0), *solution.duals])[:row_count]
        return None if solution.status is Status.INFEASIBLE else solution.x, duals
    # The IR has no exponential or power cone, so their rows are appended for Clarabel.
    base, extended = program.standard_form(), form.extended_rows
    A, b = sparse.vstack([base.A, form.A[extended]], format="csr"), np.concatenate([base.b, form.b[extended]])
    base = replace(base, A=A, b=b, exponential_count=form.exponential_count, powers=form.powers)
    claim = run_backend(load_backend(solver.backend), base, solver.options or {}, STEP_TOLERANCE)
    solver.used_backends[solver.backend] = None
    if claim.status not in (Status.OPTIMAL, Status.INACCURATE, Status.INFEASIBLE) or claim.y is None:
        raise SolverError(
            f"{solver.backend} did not solve {purpose}: its status is {claim.native_status!r}; bound the variables",
            claim.native_status,
        )
    duals = np.concatenate([claim.y[rows] for rows in (*base.block_rows[: len(form.stacks)], base.extended_rows)])
    return None if claim.status is Status.INFEASIBLE else claim.x, duals


def find_feasible_point(problem: LoweredProblem, solver: ConicSolver) -> Array:
    """Maximise the least eigenvalue t ≤ 1 of the covariances, in the units of their variances, and return x."""
    form, size = problem.form, problem.size
    blocks = [Block("objective bound", Cone.NONNEGATIVE, -np.eye(1, size + 1, size), np.ones(1))]
    for term in problem.terms:
        (basis, offset), d, is_complex = term.standardize(), term.sample.dimension, term.basis.dtype.kind == "c"
        pack, order = packing(d, is_complex), d * (1 + is_complex)
        matrix = sparse.hstack([split_complex(pack @ basis)[0], sparse.csr_array(-svec(np.eye(order))[:, None])])
        blocks.append(Block("least eigenvalue", Cone.PSD, matrix, (pack @ offset).real, order))
    A = sparse.hstack([form.A, sparse.csr_array((len(form.b), 1))], format="csr")
    for ridge in PHASE_ONE_RIDGES:
        phase_one = replace(
            form, P=ridge * sparse.eye_array(size + 1, format="csr"), c=-np.eye(1, size + 1, size)[0], A=A
        )
        x, duals = solve_conic(phase_one, solver, "the search for a feasible covariance", tuple(blocks))
        if x is None:
            break
        if x[-1] > MIN_EIGENVALUE and problem.is_definite(x[:-1]):
            return x[:-1]
    raise InfeasibleProblemError(duals)


@dataclass
class ExtendedConeSolver(ConicSolver):
    """Takes each step under all rows of `reduced.form`. The duals of the extended cones are kept in `last_duals`."""

    reduced: Any = None
    last_duals: Any = None

    def solve_step(
        self, factor: Array, gradient: Array, point: Array, feasible_set: FeasibleSet
    ) -> tuple[Array, Duals, float] | None:
        form = self.reduced.problem.form
        model = replace(form, P=sparse.csr_array(factor @ factor.T), c=gradient, b=form.b - form.A @ point)
        step, self.last_duals = solve_conic(model, self, "a Newton step")
        return (
            None
            if step is None
            else (step, self.reduced.select_duals(self.last_duals, point + step), EXTENDED_STEP_ERROR)
        )


class ReducedProblem:
    """`problem` is `original` over its `free` unknowns, and `feasible_set` holds its cones but the extended."""

    def __init__(self, original: LoweredProblem) -> None:
        form, size = original.form, original.size
        check_memory(
            BYTES_PER_ENTRY * size * (size + len(form.b)),
            f"a dense step for {size} unknowns and {len(form.b)} constraint rows",
            "use cg.fit with constraints= and penalty=, or a structure with fewer parameters",
        )
        self.original, self.equality_count = original, len(form.orders(Cone.ZERO))
        self.mapping, self.free = AffineMap(np.zeros(size), sparse.eye_array(size, format="csr")), np.arange(size)
        count = self.equality_count
        if form.A[:count].nnz or form.b[:count].any():
            try:
                self.mapping, self.free = eliminate_equalities(-form.A[:count].toarray(), form.b[:count], np.ones(size))
            except InconsistentEqualitiesError as error:
                raise InfeasibleProblemError(np.pad(1.0 * error.row_mask, (0, len(form.b) - count))) from None
        self.problem = original.substitute(self.mapping)
        form = self.problem.form
        # The eliminated rows become exactly 0 = 0.
        A, b = form.A.toarray(), form.b.copy()
        A[:count], b[:count] = 0.0, 0.0
        self.problem = replace(self.problem, form=replace(form, A=sparse.csr_array(A), b=b))
        linear_rows = np.arange(count, count + len(form.orders(Cone.NONNEGATIVE)))
        is_constant = ~A[linear_rows].any(axis=1)
        if (b[linear_rows[is_constant]] < -1e-9).any():
            find_feasible_point(original, ConicSolver("clarabel"))  # which raises, with the duals
        self.linear_rows = linear_rows[~is_constant]
        distinct, self.row_index = find_distinct_rows(A[self.linear_rows], b[self.linear_rows])
        linear = ConeConstraint("", Cone.NONNEGATIVE, -A[self.linear_rows[distinct]], b[self.linear_rows[distinct]])
        self.cone_rows, cones = [], []
        for cone, order, count, span in form.stacks:
            for rows in () if cone.is_polyhedral else np.arange(span.start, span.stop).reshape(count, -1):
                if A[rows].any():
                    self.cone_rows.append(rows)
                    cones.append(ConeConstraint("", cone, -A[rows], b[rows], order))
        self.feasible_set = FeasibleSet(linear, tuple(cones)) if cones or len(distinct) else FeasibleSet()

    def find_null_space(self) -> Array:
        """Return orthonormal rows that span the directions in which the objective is linear."""
        problem = self.problem
        gram = np.zeros((problem.size,) * 2) if problem.form.P is None else problem.form.P.toarray()
        for term in problem.terms:
            basis = term.standardize()[0]
            if term.blocks is not None:
                basis = basis[np.flatnonzero(term.blocks.pair_counts)]
            gram += (basis.conj().T @ basis).toarray().real
        if np.count_nonzero(gram) == np.count_nonzero(gram.diagonal()):
            return np.eye(len(gram))[gram.diagonal() == 0]
        return linalg.eigh(gram, subset_by_value=(-np.inf, NULL_EIGENVALUE * np.abs(gram).max()))[1].T

    def create_program(self, null_space: Array, proximal_weight: float) -> NonlinearProgram:
        return NonlinearProgram(
            self.problem, self.feasible_set, null_space * proximal_weight**0.5 if len(null_space) else None
        )

    def select_duals(self, row_duals: Array, point: Array) -> Duals:
        """Return the duals of `feasible_set` among those of all rows, with those of inactive rows set to 0."""
        if (linear := self.feasible_set.linear) is None:
            return ()
        duals = np.bincount(self.row_index, row_duals[self.linear_rows], len(linear.offset))
        return (duals * (duals > linear.compute_slack(point)), *(row_duals[rows] for rows in self.cone_rows))

    def expand_solution(self, point: Array, duals: Duals, row_duals: Array | None = None) -> tuple[Array, Array]:
        """Return x and y of `original`, from `duals` or all `row_duals`. The equalities absorb the residual."""
        form, x, count = self.original.form, self.mapping.apply(point), self.equality_count
        y = np.zeros(len(form.b)) if row_duals is None else row_duals.copy()
        if duals and row_duals is None:
            y[self.linear_rows] = (duals[0] / np.bincount(self.row_index, minlength=len(duals[0])))[self.row_index]
            for rows, dual in zip(self.cone_rows, duals[1:], strict=True):
                y[rows] = dual
        if len(self.free) < len(x):
            y[:count], basic = 0.0, np.setdiff1d(np.arange(len(x)), self.free)
            residual = self.original.compute_gradient(x)[0] + y @ form.A
            y[:count] = linalg.lstsq(
                form.A[:count][:, basic].T.toarray(), -residual[basic], 1e-12, lapack_driver="gelsy"
            )[0]
        return x, y
