"""Models under linear equations on their parameters: a fixed scale, a unit diagonal, or an intersection."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import NoReturn

import numpy as np
from scipy import linalg, sparse

from conegauss.errors import Argument, InfeasibleError, InputError
from conegauss.ir.cones import Cone, ConeConstraint
from conegauss.structures.affine import AffineModel
from conegauss.structures.algebra.jacobians import MappedModel
from conegauss.structures.algebra.reparametrization import ReparametrizedModel
from conegauss.structures.algebra.stacking import get_bounds, normalize_parts
from conegauss.structures.algebra.starts import generate_starts, get_scale_exponents, is_definite
from conegauss.structures.base import CovarianceModel, DataLayout, Structure
from conegauss.structures.dense import DenseModel
from conegauss.structures.entries import Correlation, Unstructured
from conegauss.structures.nonlinear import NonlinearModel
from conegauss.structures.toeplitz import ToeplitzModel
from conegauss.utils.arrays import Array
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import find_distinct_rows, get_diagonal

# Relative sizes below this are rounding error.
TOLERANCE = 1e-10
RESCALING_ITERATIONS = 30


def validate_structure(structure: object, what: str) -> Structure:
    if not isinstance(structure, Structure):
        raise InputError(f"{what} must be a structure object such as cg.Toeplitz(), not {structure!r:.60}")
    return structure


def bind_term(structure: Structure, layout: DataLayout) -> CovarianceModel:
    """Return the model of a structure within another. The redundant parameters of `a & b` are eliminated."""
    parts = [part for part in structure.parts if not isinstance(part, Correlation | Unstructured)]
    needs_unit_diagonal = any(isinstance(part, Correlation) for part in structure.parts)
    if not parts:
        return (Correlation() if needs_unit_diagonal else Unstructured()).bind(layout)
    model = parts[0].bind(layout)
    for part in parts[1:]:
        model = _intersect_models(model, part.bind(layout), structure)
    if not needs_unit_diagonal:
        return model
    model = apply_substitution(model, solve_unit_diagonal(model, structure, layout))
    if isinstance(model, NonlinearModel):
        # Without a free scale, data of other variances give several minima.
        model.has_reliable_start = False
    return model


def _intersect_models(model: CovarianceModel, other: CovarianceModel, structure: Structure) -> CovarianceModel:
    if not (isinstance(model, AffineModel) and isinstance(other, AffineModel)):
        raise InputError(
            t"{structure!r} is not available: a nonlinear structure can be intersected only with Correlation(); "
            t"state the other condition as {Argument('constraints', 'lambda C: [C[0, 2] == 0]')}"
        )
    if model.row_index is not None or other.row_index is not None:
        raise InputError(f"{structure!r} is not available: & needs structures whose matrix all rows share")
    size = 32.0 * model.dimension**2 * (model.parameter_count + other.parameter_count)
    check_memory(size, f"the intersection {structure!r} within another structure", "state its basis with Linear")
    columns = np.column_stack([model.basis.toarray(), (model.offset - other.offset).ravel()])
    coordinates = (other.basis_left_inverse @ columns).real
    residuals = columns - other.basis @ coordinates
    residuals[np.abs(residuals) <= TOLERANCE * np.abs(columns).max(axis=0)] = 0
    residuals = np.vstack([residuals.real, residuals.imag])
    constraints = _map_constraints(other, coordinates[:, :-1], coordinates[:, -1], np.arange(other.parameter_count))
    return restrict_model(model, residuals[:, :-1], -residuals[:, -1], repr(structure), constraints)


def solve_unit_diagonal(model: CovarianceModel, structure: Structure, layout: DataLayout) -> Substitution:
    """Return the parameters of `model` whose variances are 1. The variances must be linear in the parameters."""
    d = model.dimension
    rows = (np.arange(prod(model.matrix_shape[:-2]))[:, None] * d * d + np.arange(d) * (d + 1)).ravel()
    if isinstance(model, AffineModel):
        matrix, offset = model.basis[rows].real.toarray(), get_diagonal(model.offset).ravel()
    else:
        points = generate_starts(model, np.eye(d, dtype=model.dtype), 3, np.random.default_rng(0))
        variances = get_diagonal(model.compute_matrix(points)).reshape(len(points), -1)
        matrix, other = (model.linearize(point).basis[rows].real.toarray() for point in points[:2])
        matrix[np.abs(matrix) < TOLERANCE] = 0
        offset = variances[0] - matrix @ points[0]
        mismatch = np.nan_to_num(np.abs(points @ matrix.T + offset - variances)).max()
        if max(mismatch, np.abs(matrix - other).max()) > 1e-7:
            raise InputError(
                t"the variances of {structure!r} are not linear in its parameters, so they cannot be set to 1; fit it "
                t"alone, or with {Argument('constraints', 'lambda C: [C.diagonal() == 1]')}"
            )
    # A row of the data may have fewer than d values, and its other variances are then arbitrary.
    is_used = layout.find_used_variables(model).ravel()
    return _solve_equations(matrix[is_used], 1 - offset[is_used], f"{structure!r} with a unit diagonal")


def has_reliable_estimate(model: CovarianceModel) -> bool:
    """Return False for an affine model whose likelihood often has several minima when the data do not fit it."""
    model = model.inner if isinstance(model, RestrictedAffineModel) else model
    if not isinstance(model, AffineModel) or not model.parameter_count:
        return True
    return isinstance(model, ToeplitzModel) or bool(model.is_closed_under_inversion)


def get_scale_weights(model: CovarianceModel) -> Array:
    """Return w such that w @ θ is positive and increases with the scale of a model whose scale is free."""
    if isinstance(model, NonlinearModel):
        return model.compute_scale_weights()
    assert isinstance(model, AffineModel)
    first_entry = np.zeros(model.matrix_shape, model.dtype)
    first_entry.flat[0] = 1
    return model.apply_adjoint(first_entry)


@dataclass(frozen=True, eq=False)
class Substitution:
    """The solutions `transform @ θ + origin` of the equations `matrix @ x = target`. θ is `x[kept]`."""

    matrix: Array
    target: Array
    kept: Array
    transform: Array
    origin: Array
    description: str

    def project_points(self, model: CovarianceModel, points: Array) -> Array:
        """Return θ for (k, q) `points` of `model`, each rescaled to satisfy the sum of the equations if it can be."""
        exponents, weights, total = get_scale_exponents(model), self.matrix.sum(axis=0), self.target.sum()
        if exponents is not None and total > 0:
            for _ in range(RESCALING_ITERATIONS):
                values = points @ weights
                factors = total / np.where(values > 0, values, total)
                points = points * factors[..., None] ** exponents
                if np.abs(factors - 1).max() < TOLERANCE:
                    break
        return points[..., self.kept]


def _raise_infeasible(description: str) -> NoReturn:
    raise InfeasibleError(f"no matrix has the structure {description}; choose another structure")


def _solve_equations(matrix: Array, target: Array, description: str) -> Substitution:
    rows = find_distinct_rows(matrix, target)[0]
    matrix, target, count = matrix[rows], target[rows], matrix.shape[1]
    norms = np.linalg.norm(matrix, axis=0)
    norms[norms == 0] = 1
    orthogonal, upper, pivots = linalg.qr(matrix / norms, mode="economic", pivoting=True)
    rank = np.count_nonzero(np.abs(upper.diagonal()) > TOLERANCE)
    eliminated, kept = pivots[:rank], np.sort(pivots[rank:])
    right = orthogonal[:, :rank].T @ np.column_stack([-matrix[:, kept], target])
    solution = linalg.solve_triangular(upper[:rank, :rank], right)
    solution[np.abs(solution) <= TOLERANCE * np.abs(solution).max(axis=0, initial=0)] = 0
    transform, origin = np.eye(count)[:, kept], np.zeros(count)
    transform[eliminated], origin[eliminated] = (
        solution[:, :-1] / norms[eliminated, None],
        solution[:, -1] / norms[eliminated],
    )
    # Redundant parameters cancel only with exact coefficients. Rounding error would count as an identified direction.
    integers = np.rint(transform)
    transform = np.where(np.abs(transform - integers) <= TOLERANCE * np.abs(integers), integers, transform)
    if np.abs(matrix @ origin - target).max(initial=0) > 1e-7 * np.abs(target).max(initial=1):
        _raise_infeasible(description)
    return Substitution(matrix, target, kept, transform, origin, description)


def _map_constraints(model: CovarianceModel, transform: Array, origin: Array, bounded: Array) -> list[ConeConstraint]:
    """Return the constraints of `model`, and its bounds at the indices `bounded`, for `transform @ θ + origin`."""
    constraints = [c.replace_rows(c.matrix @ transform, c.compute_slack(origin)) for c in model.constraints]
    for sign, relation, limits in zip((1, -1), (">=", "<="), get_bounds(model), strict=True):
        for k in bounded[np.isfinite(limits[bounded])]:
            name, offset = f"{model.parameter_names[k]} {relation} {limits[k]:g}", origin[k : k + 1] - limits[k]
            constraints.append(ConeConstraint(name, Cone.NONNEGATIVE, sign * transform[k : k + 1], sign * offset))
    return constraints


def restrict_model(
    model: CovarianceModel, matrix: Array, target: Array, description: str, extra: Sequence[ConeConstraint] = ()
) -> CovarianceModel:
    """Return `model` under `matrix @ θ = target` and the `extra` constraints, with as many parameters eliminated."""
    return apply_substitution(model, _solve_equations(matrix, target, description), extra)


def apply_substitution(
    model: CovarianceModel, substitution: Substitution, extra: Sequence[ConeConstraint] = ()
) -> CovarianceModel:
    """Return `model` in the parameters that `substitution` keeps, under the `extra` constraints."""
    if not (extra or substitution.matrix.any()):
        return model
    kept, transform, origin = substitution.kept, substitution.transform, substitution.origin
    lower, upper = (limits[kept] for limits in get_bounds(model))
    candidates = _map_constraints(model, transform, origin, np.setdiff1d(np.arange(len(origin)), kept))
    candidates += [c.replace_rows(c.matrix @ transform, c.compute_slack(origin)) for c in extra]
    constraints = []
    for constraint in candidates:
        coefficients = sparse.coo_array(constraint.matrix)
        if not coefficients.nnz:
            if constraint.compute_margin(np.zeros(len(kept))) < -TOLERANCE:
                _raise_infeasible(substitution.description)
        elif coefficients.nnz == len(constraint.offset) == 1 and constraint.cone is not Cone.ZERO:
            k, limit = coefficients.col[0], -constraint.offset[0] / coefficients.data[0]
            if coefficients.data[0] > 0:
                lower[k] = max(lower[k], limit)
            else:
                upper[k] = min(upper[k], limit)
        else:
            constraints.append(constraint)
    if not len(kept):
        empty = np.empty((0, *model.matrix_shape))
        return DenseModel(empty, (), model.is_complex, model.compute_matrix(origin), model.row_index)
    restricted: CovarianceModel
    if isinstance(model, AffineModel):
        restricted = RestrictedAffineModel(model, substitution)
    else:
        restricted = RestrictedModel(model, substitution)
    restricted.bounds = (lower, upper) if np.isfinite([lower, upper]).any() else None
    restricted.constraints = tuple(constraints)
    return restricted


def _get_restricted_ranges(model: RestrictedAffineModel | RestrictedModel) -> tuple[Array, Array]:
    (lower, upper), (inner_lower, inner_upper) = get_bounds(model), model.inner.get_parameter_ranges()
    kept = model.substitution.kept
    return np.maximum(lower, inner_lower[kept]), np.minimum(upper, inner_upper[kept])


class RestrictedAffineModel(MappedModel):
    def __init__(self, inner: AffineModel, substitution: Substitution) -> None:
        names = tuple(inner.parameter_names[k] for k in substitution.kept)
        super().__init__(inner, substitution.transform, names, inner.compute_matrix(substitution.origin))
        self.substitution, self.has_independent_basis = substitution, inner.has_independent_basis

    def compute_scales(self, variances: Array) -> Array:
        return self.inner.compute_scales(variances)[self.substitution.kept]

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        return _get_restricted_ranges(self)

    def find_interior_point(self, variances: Array) -> Array | None:
        if (point := self.inner.find_interior_point(variances)) is None:
            return None
        theta = self.substitution.project_points(self.inner, point)
        is_feasible = all(constraint.compute_margin(theta) >= 0 for constraint in self.constraints)
        return theta if is_feasible and is_definite(self.compute_matrix(theta)) else None

    def estimate_parameters(self, matrices: Array) -> Array | None:
        points = self.inner.estimate_parameters(matrices)
        return None if points is None else self.substitution.project_points(self.inner, points)


class RestrictedModel(ReparametrizedModel):
    def __init__(self, inner: CovarianceModel, substitution: Substitution) -> None:
        super().__init__(inner, tuple(inner.parameter_names[k] for k in substitution.kept))
        self.substitution = substitution

    def normalize_parameters(self, theta: Array) -> Array:
        return normalize_parts([self.inner], self.map_parameters(theta))[self.substitution.kept]

    def map_parameters(self, theta: Array) -> Array:
        return self.substitution.transform @ theta + self.substitution.origin

    def differentiate_map(self, theta: Array) -> Array:
        return self.substitution.transform

    def contract_map_hessian(self, theta: Array, weights: Array) -> Array:
        return np.zeros((len(theta),) * 2)

    def generate_starts(self, covariance: Array, count: int, rng: np.random.Generator) -> Array:
        starts = generate_starts(self.inner, covariance, count, rng)
        return self.clip_to_bounds(self.substitution.project_points(self.inner, starts))

    def compute_scales(self, variances: Array) -> Array:
        return self.inner.compute_scales(variances)[self.substitution.kept]

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        return _get_restricted_ranges(self)
