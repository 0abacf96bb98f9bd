"""MOSEK through Fusion, with one batched constraint or variable per stack of cones."""

import sys
from importlib.util import find_spec
from time import perf_counter
from typing import Any

import numpy as np
from conegauss_backends.interrupts import defer_interrupt
from scipy import sparse

from conegauss.errors import Argument, InputError, SolverError, make_missing_extra_error
from conegauss.ir import Backend, Claim, Cone, Options, StandardForm, Status
from conegauss.ir.triangles import packing, triangle, unpacking
from conegauss.utils.arrays import Array

_TOLERANCES = ("intpntCoTolPfeas", "intpntCoTolDfeas", "intpntCoTolRelGap")
_LINEAR_TOLERANCES = ("intpntTolPfeas", "intpntTolDfeas", "intpntTolRelGap")
LIMIT_CODES = ("trm_max_iterations", "trm_max_time", "trm_user_callback")


def build_affine(matrix: sparse.sparray, x: Any, offset: Any = None) -> Any:
    """Return the Fusion expression `matrix @ x + offset`."""
    from mosek.fusion import Expr, Matrix

    entries = matrix.tocoo()
    indices = (index.astype(np.int32, copy=False) for index in entries.coords)
    product = Expr.mul(Matrix.sparse(*map(int, matrix.shape), *indices, entries.data.astype(float)), x)
    return product if offset is None or not offset.any() else Expr.add(product, np.array(offset))


def _find_variable_lmis(form: StandardForm, leading: int = 0) -> tuple[Array, Array]:
    """Return the rows of LMIs whose entries are multiples of unknowns of their own, and their indices in A.data.

    The `leading` unknowns are never substituted.
    """
    first = form.A.indptr[:-1]

    def keep_whole_lmis(mask: Array) -> Array:
        for cone, _, count, rows in form.stacks:
            by_cone = mask[rows].reshape(count, -1)
            by_cone &= by_cone.all(axis=1, keepdims=True) & (cone is Cone.PSD)
        return mask

    substituted = keep_whole_lmis((np.diff(form.A.indptr) == 1) & (form.b == 0))
    unknowns = form.A.indices[first[substituted]]
    substituted[substituted] = (np.bincount(unknowns)[unknowns] == 1) & (unknowns >= leading)
    substituted = keep_whole_lmis(substituted)
    return substituted, first[substituted]


def lower_form(form: StandardForm, model: Any, leading: int = 0) -> tuple[Any, Any, list[Any]]:
    """Add a linear form to a Fusion model; return its `leading` unknowns, objective and constraints.

    A stack of LMIs equals a stack of PSD variables, which Fusion sets up twice as fast as a conic domain.
    An LMI on unknowns of its own needs no equalities: the entries of its variable replace those unknowns.
    """
    from mosek.fusion import Domain, Expr, Var

    A, (substituted, entries) = form.A, _find_variable_lmis(form, leading)
    free = np.bincount(A.indices[entries], minlength=len(form.c)) == 0
    variables, width = [model.variable(int(free.sum()))], int(free.sum())
    # The slack of an LMI's row is `weight` times the variables' entry at `slack`.
    slack, weight = np.zeros(len(form.b), np.int32), np.zeros(len(form.b))
    for cone, order, count, rows in form.stacks:
        if cone is Cone.PSD:
            pack = packing(order, count=count)
            slack[rows], weight[rows], width = width + pack.indices, pack.data, width + pack.shape[1]
            variables.append(Var.flatten(model.variable(Domain.inPSDCone(order, count))))
    v, index, scale = Var.vstack(variables), free.cumsum(dtype=np.int32) - 1, np.ones(len(form.c))
    index[A.indices[entries]], scale[A.indices[entries]] = slack[substituted], -weight[substituted] / A.data[entries]

    shape = (len(form.b), width)
    F = sparse.csr_array((-A.data * scale[A.indices], index[A.indices], A.indptr), shape)
    F -= sparse.csr_array((weight, slack, np.arange(len(slack) + 1, dtype=np.int32)), shape)
    constraints = []
    for cone, order, count, rows in form.stacks:
        explicit_rows = rows.start + np.flatnonzero(~substituted[rows])
        if cone is Cone.SECOND_ORDER:
            cones = Expr.reshape(build_affine(F[rows], v, form.b[rows]), count, order)
            constraints.append(model.constraint(cones, Domain.inQCone(count, order)))
        elif len(explicit_rows):
            domain = Domain.greaterThan if cone is Cone.NONNEGATIVE else Domain.equalsTo
            constraints.append(model.constraint(build_affine(F[explicit_rows], v), domain(-form.b[explicit_rows])))
    used = np.flatnonzero(form.c)
    cost = sparse.coo_array(((form.c * scale)[used], (0 * used, index[used])), (1, width))
    return variables[0].slice(0, leading), build_affine(cost, v, np.array([form.constant])).index(0), constraints


def _get_row_mask(form: StandardForm, cone: Cone) -> Array:
    mask = np.zeros(len(form.b), bool)
    for stack in form.stacks:
        mask[stack.rows] = stack.cone is cone
    return mask


def _read_matrices(form: StandardForm, getter: Any, solution_type: Any) -> Array:
    """Return svec of the task's matrix variables or their duals, on the rows of the LMIs, and 0 on the others."""
    values, orders = np.zeros(len(form.b)), form.orders(Cone.PSD)
    if orders:
        weights = np.concatenate([triangle(order)[2] for order in orders])
        values[_get_row_mask(form, Cone.PSD)] = weights * getter(solution_type, 0, len(orders), len(weights))
    return values


def _build_primal(form: StandardForm, model: Any) -> None:
    from mosek.fusion import ObjectiveSense

    model.objective(ObjectiveSense.Minimize, lower_form(form, model)[1])


def _read_primal(form: StandardForm, task: Any, solution_type: Any) -> tuple[Array, Array]:
    (substituted, entries), conic = _find_variable_lmis(form), _get_row_mask(form, Cone.SECOND_ORDER)
    x, y, unknowns = (
        np.empty(len(form.c)),
        _read_matrices(form, task.getbarsslice, solution_type),
        form.A.indices[entries],
    )
    x[unknowns] = -_read_matrices(form, task.getbarxslice, solution_type)[substituted] / form.A.data[entries]
    x[np.bincount(unknowns, minlength=len(x)) == 0] = task.getxx(solution_type)[1:]  # Fusion's variable 0 is fixed at 1
    y[~substituted & ~conic], y[conic] = (
        task.gety(solution_type),
        task.getaccdotys(solution_type) if conic.any() else [],
    )
    return x, y


def _build_dual(form: StandardForm, model: Any) -> None:
    """Minimise `b @ y` with `A.T @ y = −c` and y in the dual cones. The multipliers of those rows are x."""
    from mosek.fusion import Domain, Expr, ObjectiveSense, Var

    parts, expansions = [], []
    for cone, order, count, rows in form.stacks:
        if cone is Cone.PSD:
            domain = Domain.inPSDCone(order, count)
        elif cone is Cone.SECOND_ORDER:
            domain = Domain.inQCone(count, order)
        else:
            domain = Domain.unbounded(count) if cone is Cone.ZERO else Domain.greaterThan(0.0, count)
        parts.append(Var.flatten(model.variable(domain)))
        expansions.append(unpacking(order, count) if cone is Cone.PSD else sparse.eye_array(len(form.b[rows])))
    y, expansion = Var.vstack(parts), sparse.block_diag(expansions, format="csr")
    model.constraint(build_affine((expansion @ form.A).T, y), Domain.equalsTo(-form.c))
    model.objective(ObjectiveSense.Minimize, Expr.sum(build_affine(sparse.csr_array([expansion @ form.b]), y)))


def _read_dual(form: StandardForm, task: Any, solution_type: Any) -> tuple[Array, Array]:
    y = _read_matrices(form, task.getbarxslice, solution_type)
    y[~_get_row_mask(form, Cone.PSD)] = task.getxx(solution_type)[1:]
    return np.array(task.gety(solution_type)), y


_FORMS = {"primal": (_build_primal, _read_primal), "dual": (_build_dual, _read_dual)}


def get_termination(task: Any) -> str:
    """Return the name of the code with which the task's optimiser ended."""
    import mosek

    return str(mosek.rescode(task.getintinf(mosek.iinfitem.optimize_response))).rpartition(".")[2]


def map_status(solution: str, termination: str, form: str) -> Status:
    """Return the status for MOSEK's names of a solution status and a termination code."""
    if solution in ("prim_infeas_cer", "dual_infeas_cer"):
        return Status.INFEASIBLE if solution.startswith(form[:4]) else Status.UNBOUNDED
    if solution == "optimal":
        return Status.OPTIMAL
    return Status.STOPPED if termination in LIMIT_CODES else Status.FAILED


class MosekBackend(Backend):
    """Options are Fusion's solver parameters, and `form`: "primal" or "dual". `log=1` prints the log."""

    name = "mosek"

    def memory(self, form: StandardForm, options: Options) -> float:
        return 300.0 * form.A.nnz

    def solve(self, form: StandardForm, options: Options, tolerance: float) -> Claim:
        if find_spec("mosek") is None:
            raise make_missing_extra_error(t"{Argument('backend', "'mosek'")}", "mosek")
        import mosek
        from mosek import fusion

        linear = form.linearised(ordered=False)
        settings = {**dict.fromkeys(_TOLERANCES + _LINEAR_TOLERANCES, tolerance), **options}
        # The dual form has a row per unknown, and the primal form one per entry of each LMI.
        formulation = settings.pop("form", "dual" if linear.orders(Cone.PSD) else "primal")
        if formulation not in tuple(_FORMS):
            raise InputError(f"MOSEK's option 'form' is 'primal' or 'dual', not {formulation!r}")
        formulation = formulation if linear.stacks else "primal"  # the dual would have no unknowns
        build, read = _FORMS[formulation]

        with fusion.Model() as model:
            for name, value in settings.items():
                try:
                    model.setSolverParam(name, value)
                except Exception as error:  # Fusion, the task and ctypes each have types of their own
                    raise InputError(f"MOSEK does not take the option {name}={value!r}: {error}") from None
            if settings.get("log"):
                model.setLogHandler(sys.stdout)
            build(linear, model)

            start = perf_counter()
            with defer_interrupt() as is_interrupted:
                model.setCallbackHandler(is_interrupted)
                try:
                    model.solve()
                except fusion.OptimizeError as error:
                    raise _make_solver_error(str(error)) from None
            elapsed = perf_counter() - start

            task, solution_type = model.getTask(), mosek.soltype.itr
            if not task.solutiondef(solution_type):
                solution_type = mosek.soltype.bas  # the simplex method gives no other
            if not task.solutiondef(solution_type):
                return Claim(Status.FAILED, "no solution", solve_time=elapsed)
            x, y = read(linear, task, solution_type)
            names = [str(task.getsolsta(solution_type)).rpartition(".")[2], get_termination(task)]
            return Claim(
                map_status(names[0], names[1], formulation),
                ", ".join(names),
                x[: len(form.c)],
                y[: len(form.b)],
                task.getintinf(mosek.iinfitem.intpnt_iter),
                elapsed,
                max(float(settings[name]) for name in _TOLERANCES + _LINEAR_TOLERANCES),
            )


def _make_solver_error(text: str) -> SolverError:
    code = text.partition("(")[0].removeprefix("rescode.")
    cause = "has no valid licence" if "licens" in code or "flexlm" in code else "could not run"
    return SolverError(
        f"MOSEK {cause} ({code}); the backends 'auto', 'clarabel', 'scs' and 'picos' need no licence. "
        f"MOSEK said: {text}",
        code,
    )
