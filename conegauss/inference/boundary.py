"""The geometry of the active constraints at a minimum, over the parameters θ."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from conegauss.constraints.graph import GraphPoint
from conegauss.constraints.terms import Term, as_square
from conegauss.errors import UnavailableError
from conegauss.ir.cones import Cone, ConeConstraint
from conegauss.ir.triangles import svec
from conegauss.optimize.feasible_set import ActiveSet, find_active_set
from conegauss.search.minimum import Minimum
from conegauss.search.operators import OperatorMinimum
from conegauss.utils.arrays import Array, symmetrize
from conegauss.utils.labels import format_list
from conegauss.utils.linalg import differentiate_numerically

# The limit on the entries of the Jacobian of constraints that the optimiser kept as operators.
MAX_JACOBIAN_ENTRIES = 2e7
DIFFERENCE_STEP, ROUNDING = 1e-6, 1e-12


class Boundary(NamedTuple):
    """`normals` are the gradients of the active inequalities. A step along the boundary has `rows @ step = 0`.

    `curvature` is what curved constraints add to the Hessian of the objective along it.
    """

    normals: Array
    rows: Array
    curvature: Array | None = None


def find_boundary(minimum: Minimum) -> Boundary:
    size = len(minimum.parameters)
    if isinstance(minimum, OperatorMinimum):
        return _find_operator_boundary(minimum)
    linear, reduction = minimum.problem.program.feasible_set.linear, minimum.problem.reduction
    if linear is None or not minimum.active.names:
        return Boundary(*np.empty((2, 0, size)))
    # A linear inequality may be active without a dual.
    terms = np.abs(linear.matrix) @ np.abs(minimum.point) + np.abs(linear.offset)
    is_tight = linear.compute_slack(minimum.point) <= minimum.slack_tolerance * terms
    duals = reduction.map_to_blocks((minimum.duals[0] + is_tight, *minimum.duals[1:]))
    parts = [_find_active_part(reduction.blocks[k].constraint, minimum.parameters, dual) for k, dual in duals.items()]
    return _join_active_sets(parts, size)


def _find_active_part(constraint: ConeConstraint, point: Array, dual: Array) -> ActiveSet:
    """The real form of a Hermitian inequality has normals that vanish, and must not be left as rounding error."""
    normals, curvature_factor = find_active_set(constraint, point, dual)
    if constraint.cone is Cone.PSD:
        normals = normals * (np.abs(normals) > ROUNDING * np.abs(constraint.matrix).max(axis=0))
    return ActiveSet(normals, curvature_factor)


def _join_active_sets(parts: list[ActiveSet], size: int) -> Boundary:
    normals = np.vstack([np.empty((0, size)), *(part.normals for part in parts)])
    curvatures = [factor.T @ factor for _, factor in parts if factor is not None]
    return Boundary(normals, normals, np.sum(curvatures, axis=0) if curvatures else None)


def _find_operator_boundary(minimum: OperatorMinimum) -> Boundary:
    program, point, size = minimum.program, minimum.evaluation.graph_point, len(minimum.parameters)
    names, is_linear = minimum.active.names, program.model.is_affine and program.graph.is_linear
    pairs = list(zip(program.term_set.terms, minimum.term_duals, strict=True))
    is_large = program.size * max(program.graph.size, sum(len(dual) for _, dual in pairs)) > MAX_JACOBIAN_ENTRIES
    if names and is_large:
        raise UnavailableError(
            f"standard errors are withheld: the estimate is on the boundary, and the model is too large to separate "
            f"the parameters that this affects (active: {format_list(names)}); use cg.bootstrap",
            constraints=names,
        )
    if not names and (is_linear or is_large):
        return Boundary(*np.empty((2, 0, size)))
    changes = point.apply(np.eye(program.size))
    normals, _, curvature = _join_active_sets(list(_linearize_inequalities(minimum, changes)), program.size)
    if size < program.size:
        # A step of θ stays on the boundary if some step of the scalars goes with it.
        rows = np.vstack([normals, *(term.apply(changes).T for term, _ in pairs if term.kind is Cone.ZERO)])
        rows = rows[rows.any(axis=1)] * (scales := np.where(point.magnitudes > 0, point.magnitudes, 1)[: program.size])
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        rows = linalg.null_space(rows[:, size:].T).T @ rows
        return Boundary(normals[:, :size], (rows * (np.abs(rows) > ROUNDING) / scales)[:, :size])
    if not is_linear:
        adjoint = np.asarray(sum(term.rows.apply_adjoint(-dual) for term, dual in pairs))

        def compute_gradient(theta: Array) -> Array:
            shifted = GraphPoint(program.graph, theta)
            return shifted.compute_gradient(shifted.backpropagate(adjoint.copy()))

        steps = DIFFERENCE_STEP * np.maximum(
            program.model.compute_scales(minimum.problem.sample.variances), np.abs(minimum.parameters)
        )
        hessian = symmetrize(
            differentiate_numerically(compute_gradient, minimum.parameters, steps, program.model.bounds)
        )
        curvature = hessian if curvature is None else hessian + curvature
    return Boundary(normals, normals, curvature)


def _linearize_inequalities(minimum: OperatorMinimum, changes: Array) -> Iterator[ActiveSet]:
    """Yield the active part of each inequality. `changes` are those of the graph's values along each unknown."""
    point = minimum.evaluation.graph_point
    for term, dual in zip(minimum.program.term_set.terms, minimum.term_duals, strict=True):
        if term.kind is Cone.NONNEGATIVE:
            is_tight = term.evaluate(point.values) <= minimum.slack_tolerance * term.compute_magnitudes(point)
            yield ActiveSet(term.apply(changes).T[is_tight | (dual != 0)])
        elif term.kind in (Cone.SECOND_ORDER, Cone.PSD) and dual.any():
            constraint, scaled_dual = _scale_cone(term, point, changes, dual)
            yield _find_active_part(constraint, np.zeros(len(changes)), scaled_dual)


def _scale_cone(term: Term, point: GraphPoint, changes: Array, dual: Array) -> tuple[ConeConstraint, Array]:
    """Return the real constraint on a step from `point`, and its dual, in units in which they are comparable."""
    values, magnitudes = np.vstack([term.apply(changes), term.evaluate(point.values)]), term.compute_magnitudes(point)
    if term.kind is Cone.SECOND_ORDER:
        values, dual = values / magnitudes.max(), dual * magnitudes.max()
        return ConeConstraint("", Cone.SECOND_ORDER, values[:-1].T, values[-1]), dual
    diagonal = as_square(magnitudes).diagonal()
    units = np.sqrt(np.outer(*[np.where(diagonal > 0, diagonal, diagonal.max())] * 2))
    matrices = np.concatenate([as_square(values) / units, as_square(dual)[None] * units])
    if term.is_complex:
        matrices = np.block([[matrices.real, -matrices.imag], [matrices.imag, matrices.real]])
        matrices[-1] /= 2
    packed = svec(matrices.real)
    return ConeConstraint("", Cone.PSD, packed[:-2].T, packed[-2], matrices.shape[1]), packed[-1]
