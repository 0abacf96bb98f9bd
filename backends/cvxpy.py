"""A standard form as CVXPY objects, for embedding. CVXPY is not a backend: it drives the same solvers."""

from typing import Any

import numpy as np
from scipy import sparse

from conegauss.ir import Cone, StandardForm
from conegauss.ir.triangles import triangle
from conegauss.utils.arrays import Array

# A batch has three dimensions, which makes CVXPY warn and change its compiler. A short stack avoids that.
_MIN_BATCH_SIZE = 32


def lower_form(form: StandardForm) -> tuple[Any, Any, list[Any]]:
    """Return the CVXPY unknowns, objective and constraints of a form with a linear objective."""
    import cvxpy

    x, constraints = cvxpy.Variable(len(form.c)), []
    batched = any(stack.cones >= _MIN_BATCH_SIZE for stack in form.stacks if stack.cone is Cone.PSD)
    for cone, order, count, rows in form.stacks:
        F, g = -form.A[rows], form.b[rows]
        if cone is Cone.PSD and batched:
            constraints.append(_build_lmis(F, g, x, (count, order, order)))
        elif cone is Cone.PSD:
            parts = (slice(k * cone.rows(order), (k + 1) * cone.rows(order)) for k in range(count))
            constraints += [_build_lmis(F[part], g[part], x, (order, order)) for part in parts]
        elif cone is Cone.SECOND_ORDER:
            cones = cvxpy.reshape(F @ x + g, (order, count), "F")
            constraints.append(cvxpy.SOC(cones[0], cones[1:]))
        else:
            constraints.append(F @ x + g == 0 if cone is Cone.ZERO else F @ x + g >= 0)
    return x, (sparse.csr_array(form.c[None]) @ x)[0] + form.constant, constraints


def _build_lmis(F: sparse.csr_array, g: Array, x: Any, shape: tuple[int, ...]) -> Any:
    """CVXPY constrains the symmetric part, so one triangle with doubled off-diagonals suffices."""
    import cvxpy

    row, column, weight = triangle(shape[-1])
    count = len(g) // len(row)
    indices = (count * (row + shape[-1] * column) + np.arange(count)[:, None]).ravel()
    weights, offset, packed = np.tile(weight, count), np.zeros(np.prod(shape)), F.tocsc()
    offset[indices] = weights * g
    parts = (packed.data * weights[packed.indices], indices[packed.indices], packed.indptr)
    slack = sparse.csc_array(parts, shape=(len(offset), F.shape[1])) @ x
    return cvxpy.PSD(cvxpy.reshape(slack + offset if g.any() else slack, shape, "F"))
