"""Clarabel, an interior-point solver: accurate, and fast while the LMIs are small."""

from time import perf_counter
from typing import Any

import numpy as np
from conegauss_backends.interrupts import defer_interrupt
from scipy import sparse

from conegauss.errors import Argument, InputError
from conegauss.ir import Backend, Claim, Cone, Options, StandardForm, Status
from conegauss.ir.triangles import triangle
from conegauss.utils.limits import check_memory

_STATUSES = {
    "Solved": Status.OPTIMAL,
    "AlmostSolved": Status.INACCURATE,
    "PrimalInfeasible": Status.INFEASIBLE,
    "AlmostPrimalInfeasible": Status.INFEASIBLE,
    "DualInfeasible": Status.UNBOUNDED,
    "AlmostDualInfeasible": Status.UNBOUNDED,
    "MaxIterations": Status.STOPPED,
    "MaxTime": Status.STOPPED,
    "CallbackTerminated": Status.STOPPED,
}
_TOLERANCES = ("tol_feas", "tol_gap_abs", "tol_gap_rel")
# Measured peaks. Each LMI of t rows adds a dense t × t block to the KKT system, which is then factorised.
_BYTES_PER_BLOCK_ENTRY = 45
_BYTES_PER_FACTOR_ENTRY = 15


class ClarabelBackend(Backend):
    name = "clarabel"

    def memory(self, form: StandardForm, options: Options) -> float:
        # The factor fills in between LMIs that share unknowns, which about doubles what each further LMI needs.
        entries = _count_block_entries(form)
        bytes_per_entry = _BYTES_PER_BLOCK_ENTRY + _BYTES_PER_FACTOR_ENTRY
        return bytes_per_entry * (2.0 * sum(entries) - max(entries, default=0)) + 100.0 * form.A.nnz

    def solve(self, form: StandardForm, options: Options, tolerance: float) -> Claim:
        import clarabel

        settings = clarabel.DefaultSettings()
        for name, value in {"verbose": False, **dict.fromkeys(_TOLERANCES, tolerance), **options}.items():
            try:
                setattr(settings, name, value)
            except (AttributeError, TypeError, OverflowError) as error:
                raise InputError(f"Clarabel does not take the option {name}={value!r}: {error}") from None

        A, b, rows, cones = form.A, form.b, np.arange(len(form.b)), []
        for cone, order, count, span in form.stacks:
            if cone is Cone.PSD:
                # Clarabel packs the upper triangle by columns, which is the lower one by rows.
                row, column, _ = triangle(order)
                rows[span] = rows[span].reshape(count, -1)[:, np.lexsort((column, row))].ravel()
                cones += [clarabel.PSDTriangleConeT(order)] * count
            elif cone is Cone.SECOND_ORDER:
                cones += [clarabel.SecondOrderConeT(order)] * count
            else:
                cones.append((clarabel.ZeroConeT if cone is Cone.ZERO else clarabel.NonnegativeConeT)(count))
        cones += [clarabel.ExponentialConeT()] * form.exponential_count + list(map(clarabel.PowerConeT, form.powers))
        has_lmis = any(stack.cone is Cone.PSD for stack in form.stacks)
        if has_lmis:
            clarabel.force_load_blas_lapack()  # an interrupt during its lazy load would panic
            A, b = A[rows], b[rows]
        size = len(form.c)
        P = sparse.csc_array((size, size)) if form.P is None else form.P.T
        data = (form.c, A.tocsc(), b, cones, settings)

        start = perf_counter()
        with defer_interrupt() as is_interrupted:
            try:
                solver = clarabel.DefaultSolver(P, *data)
            except Exception as error:  # Clarabel checks the settings' values here, and raises a plain Exception
                raise InputError(f"Clarabel does not take the options {dict(options)}: {error}") from None
            if has_lmis and _needs_padding(solver.get_info().linsolver, size):
                del solver
                solver = clarabel.DefaultSolver(_pad_with_zeros(P), *data)
            # The size of the factor is now known exactly, and none of it has been written yet.
            factor_bytes = _BYTES_PER_FACTOR_ENTRY * solver.get_info().linsolver.nnzL
            block_bytes = _BYTES_PER_BLOCK_ENTRY * sum(_count_block_entries(form))
            check_memory(factor_bytes + block_bytes, "solving with clarabel", t"use {Argument('backend', "'scs'")}")
            solver.set_termination_callback(is_interrupted)
            result = solver.solve()
        elapsed = perf_counter() - start

        y = np.empty(len(rows))
        y[rows] = result.z
        native = str(result.status)
        solver_tolerance = max(getattr(settings, name) for name in _TOLERANCES)
        status = _STATUSES.get(native, Status.FAILED)
        return Claim(status, native, np.array(result.x), y, result.iterations, elapsed, solver_tolerance)


def _count_block_entries(form: StandardForm) -> list[int]:
    return [Cone.PSD.rows(order) ** 2 for order in form.orders(Cone.PSD)]


def _needs_padding(factor: Any, size: int) -> bool:
    """Return whether eliminating the unknowns first has filled the factor in, and a dense P is affordable."""
    return bool(factor.nnzL > 3 * factor.nnzA + size**2 / 2 and size**2 / 2 < factor.nnzA)


def _pad_with_zeros(P: sparse.csc_array) -> sparse.csc_array:
    """Return the upper triangle of P with its zeros stored, which makes the ordering take the unknowns last."""
    row, column = np.triu_indices(P.shape[0])
    return sparse.csc_array((P.toarray()[row, column], (row, column)), shape=P.shape)
