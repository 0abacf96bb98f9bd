"""The inequality constraints of a nonlinear program, and those that are active at a point."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conegauss.ir.cones import Cone, ConeConstraint
from conegauss.ir.triangles import smat, svec
from conegauss.optimize.presolve import AffineMap
from conegauss.utils.arrays import Array

STEP_ERROR = 1e-7

# One array for each constraint of a feasible set, in its order.
type Duals = tuple[Array, ...]
NORMAL_TOLERANCE = 1e-11


class ActiveSet(NamedTuple):
    """A step keeps the constraints active to first order if `normals @ step = 0`.

    A curved boundary adds `curvature_factor.T @ curvature_factor` to the Hessian of the Lagrangian.
    """

    normals: Array
    curvature_factor: Array | None = None


@dataclass(frozen=True, eq=False)
class FeasibleSet:
    """Dense constraints with rows of about unit norm: the `linear` inequalities, then one curved cone at a time.

    `linear` is None only if there is no constraint at all; it may have no rows.
    """

    linear: ConeConstraint | None = None
    cones: tuple[ConeConstraint, ...] = ()

    def __iter__(self) -> Iterator[ConeConstraint]:
        return iter(() if self.linear is None else (self.linear, *self.cones))

    def __bool__(self) -> bool:
        return self.linear is not None

    def contains(self, point: Array, tolerance: float = 0.0) -> bool:
        return all(constraint.compute_margin(point) >= -tolerance for constraint in self)

    def nearly_contains(self, point: Array) -> bool:
        """Return whether each violation is within the error of a step, relative to the constraint's offset."""
        return all(c.compute_margin(point) >= -STEP_ERROR * np.abs(c.offset).max(initial=1) for c in self)

    def make_zero_duals(self) -> Duals:
        return tuple(np.zeros(len(constraint.offset)) for constraint in self)

    def substitute(self, mapping: AffineMap) -> FeasibleSet:
        """Return the set of the points that `mapping` takes into this one."""
        if self.linear is None:
            return self
        return FeasibleSet(mapping.substitute(self.linear), tuple(map(mapping.substitute, self.cones)))

    def find_active_set(self, point: Array, duals: Duals) -> ActiveSet:
        parts = [find_active_set(c, point, dual) for c, dual in zip(self, duals, strict=False) if dual.any()]
        if len(parts) == 1:
            return parts[0]
        factors = [part.curvature_factor for part in parts if part.curvature_factor is not None]
        normals = np.vstack([np.empty((0, len(point))), *(part.normals for part in parts)])
        return ActiveSet(normals, np.vstack(factors) if factors else None)


def make_bound_constraint(lower: Array, upper: Array) -> ConeConstraint:
    """Return the finite ones of the bounds `lower <= x <= upper`, the lower ones first, as dense rows."""
    identity, offset = np.eye(len(lower)), np.concatenate([-lower, upper]) + 0.0
    is_finite = np.isfinite(offset)
    return ConeConstraint("bounds", Cone.NONNEGATIVE, np.vstack([identity, -identity])[is_finite], offset[is_finite])


def find_active_set(constraint: ConeConstraint, point: Array, dual: Array) -> ActiveSet:
    """Return the linear rows with a positive dual, or the part of a cone where the dual exceeds the slack."""
    matrix = constraint.matrix
    if constraint.cone is Cone.NONNEGATIVE:
        return ActiveSet(matrix[dual > 0])
    slack = constraint.compute_slack(point)
    if constraint.cone is Cone.SECOND_ORDER:
        radius, dual_radius = np.linalg.norm(slack[1:]), np.linalg.norm(dual[1:])
        if dual[0] + dual_radius <= max(slack[0] - radius, 0):
            return ActiveSet(matrix[:0])
        if dual[0] - dual_radius >= slack[0] + radius or not radius:
            return ActiveSet(matrix)
        unit_normal = slack[1:] / radius
        radial = unit_normal @ matrix[1:]
        factor = (matrix[1:] - np.outer(unit_normal, radial)) * np.sqrt(dual[0] / radius)
        return ActiveSet((matrix[0] - radial)[None], factor)
    slacks, vectors = np.linalg.eigh(smat(slack))
    duals = vectors.T @ smat(dual) @ vectors
    active = duals.diagonal() > np.maximum(slacks, 0)
    inactive = ~active & (slacks > 0)
    rotated = vectors.T @ (constraint.coefficient_matrices @ vectors[:, active])
    weights, axes = np.linalg.eigh(duals[np.ix_(active, active)])
    factor = rotated[:, inactive] @ (axes * np.sqrt(2 * np.maximum(weights, 0))) / np.sqrt(slacks[inactive, None])
    normals = svec(rotated[:, active]).T
    # The real form of a complex LMI has normals that vanish identically. Their rounding error must not count as one.
    is_nonzero = (np.abs(normals) > NORMAL_TOLERANCE * np.abs(normals).max(axis=0, initial=0)).any(axis=1)
    return ActiveSet(normals[is_nonzero], factor.reshape(len(point), int(inactive.sum() * active.sum())).T)
