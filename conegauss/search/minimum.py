"""A local minimum, and the constraints that are active at it."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from conegauss.optimize import Duals
from conegauss.optimize.curvature import compute_least_curvature
from conegauss.optimize.feasible_set import find_active_set
from conegauss.search.problem import Problem
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels
from conegauss.utils.linalg import try_cholesky


class ActiveConstraints(NamedTuple):
    """`implicit_equalities` are independent rows, over the unknowns, that inequalities such as a <= x <= a fix.

    `names` are those of the other active inequalities.
    """

    names: Labels
    implicit_equalities: Array


@dataclass(frozen=True, eq=False)
class Minimum:
    """A point that satisfies the first-order conditions. `is_strict` says that the last model was convex there.

    A linear inequality is active if it has a dual, or a relative slack below `slack_tolerance`.
    """

    problem: Problem
    point: Array
    value: float
    duals: Duals = ()
    is_strict: bool = False
    iterations: int = 0
    slack_tolerance: float = 1e-10

    @cached_property
    def free_parameters(self) -> Array:
        return self.problem.get_free_parameters(self.point)

    @cached_property
    def parameters(self) -> Array:
        return self.problem.reduction.expand_point(self.free_parameters, self.duals)

    @cached_property
    def covariance(self) -> Array:
        return self.problem.constrained.model.compute_matrix(self.parameters)

    @cached_property
    def least_curvature(self) -> tuple[float, Array]:
        return compute_least_curvature(self.problem.program, self.point, self.duals)

    @cached_property
    def active(self) -> ActiveConstraints:
        feasible_set, reduction, point = self.problem.program.feasible_set, self.problem.reduction, self.point
        if (linear := feasible_set.linear) is None or not self.duals:
            return ActiveConstraints((), np.empty((0, len(point))))
        terms = np.abs(linear.matrix) @ np.abs(point) + np.abs(linear.offset)
        active = (self.duals[0] > 0) | (linear.compute_slack(point) <= self.slack_tolerance * terms)
        is_implicit, equalities = find_implicit_equalities(linear.matrix[active])
        active[active] = ~is_implicit
        cone_masks = [
            np.full(len(dual), len(find_active_set(cone, point, dual).normals) > 0)
            for cone, dual in zip(feasible_set.cones, self.duals[1:], strict=True)
        ]
        names = reduction.get_constraint_names(reduction.map_to_blocks((active, *cone_masks)))
        return ActiveConstraints(tuple(names), equalities)

    @property
    def free_parameter_count(self) -> int:
        """The dimension of the feasible matrices."""
        null_space = self.problem.program.null_space
        fixed_count = len(self.active.implicit_equalities) + (0 if null_space is None else len(null_space))
        return self.problem.model.parameter_count - fixed_count


def find_implicit_equalities(normals: Array) -> tuple[Array, Array]:
    """Return which rows of `normals @ step >= 0` no feasible step makes positive, and a basis of their span."""
    column_norms = np.abs(normals).max(axis=0, initial=0)
    rows = normals[:, column_norms > 0] / column_norms[column_norms > 0]
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    count, size = rows.shape
    if count < 2 or try_cholesky(rows @ rows.T - 1e-12 * np.eye(count)) is not None:
        return np.zeros(count, bool), normals[:0]
    from scipy.linalg import qr
    from scipy.optimize import linprog

    # Maximise the sum of min(row @ step, 1): by homogeneity, every row that can be positive reaches 1.
    cost, bounds = np.repeat([0, -1], [size, count]), [(None, None)] * size + [(0, 1)] * count
    solution = linprog(cost, np.hstack([-rows, np.eye(count)]), np.zeros(count), bounds=bounds)
    if not solution.success or not (is_implicit := solution.x[size:] < 0.5).any():
        return np.zeros(count, bool), normals[:0]
    triangle, order = qr(rows[is_implicit].T, mode="r", pivoting=True)
    return is_implicit, normals[is_implicit][order[: np.count_nonzero(np.abs(triangle.diagonal()) > 1e-9)]]
