"""From a CVXPY problem with likelihood terms to matrices, and from a solution back. This module imports CVXPY."""

from collections.abc import Iterator
from itertools import groupby
from textwrap import shorten
from typing import Any

import cvxpy
import numpy as np
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.constraints.nonpos import Inequality
from cvxpy.reductions.solution import failure_solution
from scipy import sparse

from conegauss.embedding.exact.atom import LikelihoodLoss
from conegauss.embedding.exact.problem import LossTerm, LoweredProblem
from conegauss.errors import InputError, SolverError
from conegauss.ir import Cone, Stack, StandardForm
from conegauss.utils.arrays import Array

VALID_FORM = "the valid form is Minimize(w1 * loss1 + w2 * loss2 + convex terms), with constant weights w >= 0"
PERTURBATION_COUNT, MAX_OBJECTIVE_ERROR = 3, 1e-4
SCS_SOLVED, SCS_INFEASIBLE = 1, -2


def format_constraint(constraint: Any) -> str:
    return shorten(str(constraint), 80, placeholder="…")


def _find_losses(node: Any, enclosing: Any = None) -> Iterator[tuple[LikelihoodLoss, Any]]:
    """Yield each loss under `node`, with a function around it that is not affine, or None."""
    if isinstance(node, LikelihoodLoss):
        yield node, enclosing
    for argument in node if isinstance(node, list) else node.args:
        yield from _find_losses(argument, enclosing if isinstance(node, AffAtom) else node)


def _collect_losses(problem: Any) -> list[LikelihoodLoss]:
    if not isinstance(problem, cvxpy.Problem):
        raise InputError(f"solve takes a cvxpy.Problem, not {type(problem).__name__}; for a Program use ir.solve")
    for constraint in problem.constraints:
        if any(_find_losses(constraint)):
            raise InputError(
                f"a likelihood_loss is inside the constraint {format_constraint(constraint)}; {VALID_FORM}"
            )
    losses = list(_find_losses(problem.objective.expr))
    for _, enclosing in losses:
        if enclosing is not None:
            raise InputError(f"a likelihood_loss is inside the function {type(enclosing).__name__}; {VALID_FORM}")
    if not losses:
        raise InputError("the objective has no cg.likelihood_loss; call problem.solve() instead")
    return list({id(loss): loss for loss, _ in losses}.values())


class Lowering:
    """CVXPY's own conic form of `problem`, in the layout of SCS, with the losses taken out as `lowered.terms`.

    Each loss is replaced by a variable, whose cost is its weight. Its matrix is set equal to another variable, and
    those equalities are the matrix's affine map. `rest_floor` bounds the objective of `lowered.form` from below.
    """

    def __init__(self, problem: Any) -> None:
        self.problem, losses = problem, _collect_losses(problem)
        objective = problem.objective.expr if isinstance(problem.objective, cvxpy.Minimize) else -problem.objective.expr
        placeholders = {id(loss): cvxpy.Variable() for loss in losses}
        constraints = {
            id(c): c for c in problem.constraints + [c for loss in losses for c in loss.structure_constraints]
        }
        self.constraints = list(constraints.values())
        entries = [_split_entries(loss.args[0]) for loss in losses]
        copies = [cvxpy.Variable(vector.size) for vector in entries]
        links = [copy == vector for copy, vector in zip(copies, entries, strict=True)]
        self._surrogate = cvxpy.Problem(cvxpy.Minimize(objective.tree_copy(placeholders)), self.constraints + links)
        data = self._compile()

        A, b, c, first_columns = sparse.csr_array(data["A"]), data["b"], data["c"], data["param_prob"].var_id_to_col
        A.eliminate_zeros()
        self._rows, self._columns, by_column = np.ones(len(b), bool), np.ones(len(c), bool), A.tocsc()
        weights, link_rows = [], []
        for placeholder, copy in zip(placeholders.values(), copies, strict=True):
            columns = first_columns[copy.id] + np.arange(copy.size)
            self._columns[columns] = self._columns[first_columns[placeholder.id]] = False
            link = by_column[:, columns]
            self._rows[link.indices] = False
            weights.append(c[first_columns[placeholder.id]])
            link_rows.append(sparse.csr_array(link.T))  # ±1 in the row of each entry
        if min(weights) < 0 or max(weights) == 0:
            raise InputError(f"a likelihood_loss is maximised, or all have the weight 0; {VALID_FORM}")
        factors, constants = np.transpose([loss.conversion for loss in losses])
        shift, weights = float(constants @ weights), list(factors * weights)
        A, total = A[:, self._columns], sum(weights)
        terms = tuple(
            _create_term(weight / total, loss, -rows @ A, rows @ b)
            for weight, loss, rows in zip(weights, losses, link_rows, strict=True)
            if weight > 0
        )
        P = sparse.csr_array(data["P"])[self._columns][:, self._columns] / total if "P" in data else None
        constant = (float(self._inverse_data[-1][cvxpy.settings.OFFSET]) + shift) / total
        stacks, dims = _list_stacks(data["dims"], int((~self._rows).sum())), data["dims"]
        cost, powers = c[self._columns] / total, tuple(dims.p3d)
        form = StandardForm(P, cost, constant, A[self._rows], b[self._rows], stacks, (), None, dims.exp, powers)
        self.lowered, self._total_weight = LoweredProblem(form, terms), total
        rest = objective.tree_copy({id(loss): cvxpy.Constant(0.0) for loss in losses})
        self.rest_floor = (_find_floor(rest) + shift) / total

    def _compile(self) -> dict[str, Any]:
        surrogate = self._surrogate
        if surrogate.is_mixed_integer():
            raise InputError("solve takes no integer or boolean variables; fix them, or relax them to intervals")
        if not surrogate.is_dcp():
            culprit = next(
                (f"the constraint {format_constraint(c)}" for c in self.constraints if not c.is_dcp()), "the objective"
            )
            raise InputError(f"{culprit} does not follow CVXPY's DCP rules, apart from the losses; {VALID_FORM}")
        if missing := [parameter.name() for parameter in surrogate.parameters() if parameter.value is None]:
            raise InputError(f"the CVXPY parameter {missing[0]} has no value; set its .value")
        # CVXPY 1.10 cannot compile abs(upper_tri(C)) while C has a value.
        values = [(variable, variable._value) for variable in surrogate.variables()]
        try:
            for variable, _ in values:
                variable._value = None
            data, self._chain, self._inverse_data = surrogate.get_problem_data(cvxpy.SCS, ignore_dpp=True)
        except (ValueError, cvxpy.SolverError) as error:
            raise InputError(f"CVXPY cannot compile the problem: {error}") from error
        finally:
            for variable, value in values:
                variable._value = value
        if not all(np.isfinite(part).all() for part in (data["A"].data, data["c"], data["b"])):
            raise InputError("the problem holds NaN or an infinite number; drop the constraints with infinite bounds")
        return data  # type: ignore[no-any-return]

    def assign_verified_solution(self, x: Array, y: Array, margins: Array, value: float) -> None:
        """Set the solution, after evaluating the user's own expressions at it, apart from the lowered rows.

        A nonlinear constraint may be violated by as much as moving x by `margins` changes it, and the objective must
        be near `value`, that of `lowered`. Otherwise `SolverError` is raised and the values are cleared.
        """
        nonlinear = [c for c in self.constraints if isinstance(c, Inequality) and not c.expr.is_affine()]
        rng, changes = np.random.default_rng(0), np.zeros(len(nonlinear))
        with np.errstate(all="ignore"):
            self.assign_solution(x, y)
            excesses = [np.asarray(c.expr.value) for c in nonlinear]
            sign = 1 if isinstance(self.problem.objective, cvxpy.Minimize) else -1
            error = abs(sign * self.problem.value / self._total_weight - value) / (1 + abs(value))
            if any(not excess.max() <= 0 for excess in excesses):
                for _ in range(PERTURBATION_COUNT):
                    self.assign_solution(x + margins * rng.standard_normal(len(x)), y)
                    changes = np.fmax(
                        changes, [np.abs(c.expr.value - e).max() for c, e in zip(nonlinear, excesses, strict=True)]
                    )
                self.assign_solution(x, y)
        failures = [
            f"the constraint {format_constraint(c)}"
            for c, e, change in zip(nonlinear, excesses, changes, strict=True)
            if not e.max() <= change
        ]
        if failures or not error <= MAX_OBJECTIVE_ERROR:
            self.problem.unpack(failure_solution(cvxpy.INFEASIBLE))
            self.problem._status = self.problem._value = None
            raise SolverError(
                f"{[*failures, 'the objective'][0]} lost its accuracy in conic form; scale its terms to about 1",
                "inaccurate",
            )

    def assign_solution(self, x: Array | None, y: Array) -> None:
        """Set the problem's values and duals to x and y of `lowered`; without x, y proves infeasibility."""
        primal, dual = np.zeros(len(self._columns)), np.zeros(len(self._rows))
        primal[self._columns], dual[self._rows] = 0.0 if x is None else x, y * self._total_weight
        status = SCS_INFEASIBLE if x is None else SCS_SOLVED
        info = {"status_val": status, "pobj": 0.0, "iter": 0, "solve_time": 0.0, "setup_time": 0.0}
        solution = self._chain.invert({"x": primal, "y": dual, "info": info}, self._inverse_data)
        self._surrogate.unpack(solution)  # which reaches the constraints of a cg.variable too
        if x is None:
            solution.opt_val = np.inf if isinstance(self.problem.objective, cvxpy.Minimize) else -np.inf
        self.problem.unpack(solution)


def _find_floor(expression: Any) -> float:
    """Return the lower bound that follows from the signs of a sum's terms."""
    if expression.is_constant():
        return float(np.real(expression.value).item())
    if isinstance(expression, AddExpression):
        return sum(map(_find_floor, expression.args))
    return 0.0 if expression.is_nonneg() else -np.inf


def _split_entries(matrix: Any) -> Any:
    """Return the entries by rows: the real parts, then any imaginary parts."""
    parts = [cvxpy.real(matrix), cvxpy.imag(matrix)] if matrix.is_complex() else [matrix]
    return cvxpy.hstack([cvxpy.vec(part, "C") for part in parts])


def _create_term(weight: float, loss: LikelihoodLoss, basis: sparse.csr_array, offset: Array) -> LossTerm:
    size = loss.sample.dimension**2
    if len(offset) > size:
        basis, offset = basis[:size] + 1j * basis[size:], offset[:size] + 1j * offset[size:]
    dtype = complex if loss.sample.is_complex else basis.dtype
    return LossTerm(weight, loss.sample, loss.blocks, basis.astype(dtype), offset.astype(dtype))


def _list_stacks(dims: Any, link_count: int) -> tuple[Stack, ...]:
    runs = [(Cone.ZERO, 1, dims.zero - link_count), (Cone.NONNEGATIVE, 1, dims.nonneg)]
    for cone, orders in {Cone.SECOND_ORDER: dims.soc, Cone.PSD: dims.psd}.items():
        runs += [(cone, order, len(list(run))) for order, run in groupby(orders)]
    stacks, row = [], 0
    for cone, order, count in runs:
        if count:
            stacks.append(Stack(cone, order, count, slice(row, row := row + count * cone.rows(order))))
    return tuple(stacks)
