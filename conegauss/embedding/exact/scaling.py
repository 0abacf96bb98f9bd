"""The scaling of unknowns and constraints that makes a lowered problem independent of its units."""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy import sparse

from conegauss.embedding.exact.problem import LoweredProblem
from conegauss.ir import Cone, StandardForm
from conegauss.ir.blocks import entry_rows
from conegauss.ir.cones import scale_rows
from conegauss.ir.triangles import smat, svec
from conegauss.optimize.presolve import AffineMap
from conegauss.utils.arrays import Array

MAX_PROPAGATION_ROUNDS = 50


class ScaledProblem(NamedTuple):
    """`problem` has the unknowns x / `scales`. Its rows have passed through `row_maps`, whose product keeps each cone.

    The maps stay apart because their product would cancel catastrophically.
    """

    problem: LoweredProblem
    scales: Array
    row_maps: list[sparse.csr_array]

    def unscale_duals(self, duals: Array) -> Array:
        return reduce(lambda y, row_map: y @ row_map, reversed(self.row_maps), duals)


def scale_problem(problem: LoweredProblem) -> ScaledProblem:
    """An unknown of a covariance is scaled by the data's variances. Any other takes the scale of the rows it is in."""
    squares = np.asarray(sum(abs(term.standardize()[0]).power(2).sum(axis=0) for term in problem.terms))
    known = np.divide(1, np.sqrt(squares), out=np.zeros(problem.size), where=squares > 0)
    rotated_rows, rotation = _find_rotated_cones(problem.form)
    form = _transform_rows(problem.form, rotation)
    scales = _propagate_scales(form, known, rotated_rows)
    row_maps = [rotation, _balance_cones(form, scales, rotated_rows), rotation]
    form = reduce(_transform_rows, row_maps[1:], form)
    norms, weights = np.sqrt(form.A.power(2) @ scales**2), np.ones(len(form.b))
    for cone, order, count, rows in form.stacks:
        sizes = np.maximum(norms[rows], np.abs(form.b[rows]) * (cone is Cone.PSD or norms[rows] == 0))
        groups = [sizes] if cone.is_polyhedral else sizes.reshape(count, -1)
        weights[rows] = np.concatenate([scale_rows(cone, order, group).factor for group in groups])
    row_maps.append(sparse.diags_array(weights, format="csr"))
    scaled = replace(problem, form=_transform_rows(form, row_maps[-1]))
    return ScaledProblem(scaled.substitute(AffineMap(0 * scales, sparse.diags_array(scales))), scales, row_maps)


def _transform_rows(form: StandardForm, row_map: sparse.csr_array) -> StandardForm:
    return replace(form, A=row_map @ form.A, b=row_map @ form.b)


def _find_rotated_cones(form: StandardForm) -> tuple[Array, sparse.csr_array]:
    """Return the first rows of the cones |(u − v, x)| ≤ u + v, and the map of those two rows to √2 u and √2 v.

    CVXPY states squares, quotients and geometric means so, and u, v and x may then all differ in their units.
    """
    stacks = (stack for stack in form.stacks if stack.cone is Cone.SECOND_ORDER and stack.order > 2)
    rows = np.array([row for stack in stacks for row in range(stack.rows.start, stack.rows.stop, stack.order)], int)
    is_rotated = abs(abs(form.A[rows]) - abs(form.A[rows + 1])).sum(axis=1) == 0
    rows = rows[is_rotated & (np.abs(form.b[rows]) == np.abs(form.b[rows + 1]))]
    diagonal, off_diagonal = np.ones(len(form.b)), np.zeros(len(form.b))
    diagonal[rows], diagonal[rows + 1], off_diagonal[rows] = 0.5**0.5, -(0.5**0.5), 0.5**0.5
    return rows, _build_tridiagonal(diagonal, off_diagonal, off_diagonal)


def _build_tridiagonal(diagonal: Array, upper: Array, lower: Array) -> sparse.csr_array:
    shape = (len(diagonal),) * 2
    return sparse.dia_array(([lower, diagonal, np.roll(upper, 1)], [-1, 0, 1]), shape=shape).tocsr()


def _reduce_max(index: Array, values: Array, length: int) -> Array:
    maxima = np.zeros(length)
    np.maximum.at(maxima, index, values)
    return maxima


def _propagate_scales(form: StandardForm, known: Array, rotated_rows: Array) -> Array:
    """Fill in the zeros of `known`: from the other unknowns of a row, else of a cone, else from constants."""
    rows, columns, magnitudes, scales = entry_rows(form.A), form.A.indices, np.abs(form.A.data), known.copy()
    for _ in range(MAX_PROPAGATION_ROUNDS):
        row_sizes = _reduce_max(rows, magnitudes * scales[columns], len(form.b))
        for sizes in (row_sizes, _infer_sizes_in_cones(form, row_sizes, rotated_rows), np.abs(form.b)):
            if (update := _reduce_max(columns, sizes[rows] / magnitudes, len(scales)) * (scales == 0)).any():
                break
        else:
            break
        scales += update
    # An unknown that is in no row has the scale at which it changes the objective by 1.
    slopes = np.abs(form.c) if form.P is None else np.maximum(np.abs(form.c), np.sqrt(form.P.diagonal()))
    return np.where(scales > 0, scales, 1 / np.where(slopes > 0, slopes, 1))


def _infer_sizes_in_cones(form: StandardForm, row_sizes: Array, rotated_rows: Array) -> Array:
    """Return sizes for all rows of each cone that has one of nonzero size, such that the cone's boundary is near."""
    sizes, inferred = np.maximum(row_sizes, np.abs(form.b)), np.zeros(len(form.b))
    for cone, order, count, rows in form.stacks:
        group = sizes[rows].reshape(count, -1)
        result = np.tile(group.max(axis=1, keepdims=True), group.shape[1])
        if cone is Cone.PSD:
            entries = smat(group)
            diagonal = entries.diagonal(axis1=1, axis2=2)
            complements = (entries**2 / np.where(diagonal > 0, diagonal, np.inf)[:, None]).max(axis=2)
            roots = np.sqrt(np.where(diagonal > 0, diagonal, np.where(complements > 0, complements, result[:, :1])))
            result = svec(roots[:, :, None] * roots[:, None])
        elif cone is Cone.SECOND_ORDER and order > 2:
            mask = np.isin(np.arange(rows.start, rows.stop, order), rotated_rows)
            triples = np.column_stack([group[mask, :2], group[mask, 2:].max(axis=1)])
            result[mask] = _complete_geometric_mean(triples, np.full(len(triples), 0.5))[:, np.arange(order).clip(0, 2)]
        inferred[rows] = (result * row_sizes[rows].reshape(count, -1).any(axis=1, keepdims=True)).ravel()
    triples, count = sizes[form.extended_rows].reshape(-1, 3), form.exponential_count
    exponential = np.tile(np.where(triples[:count, 1] > 0, triples[:count, 1], triples[:count].max(axis=1))[:, None], 3)
    result = np.vstack([exponential, _complete_geometric_mean(triples[count:], np.array(form.powers))])
    inferred[form.extended_rows] = (result * row_sizes[form.extended_rows].reshape(-1, 3).any(axis=1)[:, None]).ravel()
    return inferred


def _complete_geometric_mean(triples: Array, powers: Array) -> Array:
    """Fill in the zeros of rows (x, y, z): one by x^α y^(1 − α) = z, and two by the value of the third."""
    is_missing, exponents = triples == 0, np.column_stack([powers, 1 - powers, -np.ones(len(powers))])
    solved = np.exp(-np.vecdot(exponents, np.log(triples + is_missing))[:, None] / exponents * is_missing)
    filled = np.where(is_missing.sum(axis=1, keepdims=True) == 1, solved, triples.max(axis=1, keepdims=True))
    return np.where(is_missing, filled, triples)


def _balance_cones(form: StandardForm, scales: Array, rotated_rows: Array) -> sparse.csr_array:
    """Return a map of each rotated, exponential and power cone onto itself that gives its rows one unit."""
    sizes = np.maximum(abs(form.A) @ scales, np.abs(form.b))
    sizes[sizes == 0], diagonal, upper = 1.0, np.ones(len(form.b)), np.zeros(len(form.b))
    diagonal[rotated_rows] = np.sqrt(sizes[rotated_rows + 1] / sizes[rotated_rows])
    diagonal[rotated_rows + 1] = 1 / diagonal[rotated_rows]
    diagonal[form.extended_rows] = 1 / sizes[form.extended_rows]
    first_rows, powers = np.arange(form.extended_rows.start, len(form.b), 3), np.array(form.powers)
    rows = first_rows[: form.exponential_count]  # y exp(x/y) ≤ z
    diagonal[rows], upper[rows] = diagonal[rows + 1], np.log(sizes[rows + 1] / sizes[rows + 2]) * diagonal[rows + 1]
    rows = first_rows[form.exponential_count :]  # x^α y^(1 − α) ≥ |z|
    diagonal[rows + 2] = diagonal[rows] ** powers * diagonal[rows + 1] ** (1 - powers)
    return _build_tridiagonal(diagonal, upper, 0 * upper)
