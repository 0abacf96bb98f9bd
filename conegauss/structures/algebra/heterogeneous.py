"""Free variances around a structured correlation matrix."""

import numpy as np
from scipy import sparse

from conegauss.errors import InputError
from conegauss.structures.affine import AffineModel
from conegauss.structures.algebra.diagonal import DiagonalModel
from conegauss.structures.algebra.factor import Factor
from conegauss.structures.algebra.jacobians import DenseJacobian, RankTwoModel, ScaledModel, has_small_basis
from conegauss.structures.algebra.restriction import (
    apply_substitution,
    bind_term,
    has_reliable_estimate,
    solve_unit_diagonal,
    validate_structure,
)
from conegauss.structures.algebra.stacking import (
    AffineSum,
    inherit_constraints,
    join_intervals,
    join_names,
    normalize_parts,
)
from conegauss.structures.algebra.starts import compute_term_scales, generate_starts, get_variances
from conegauss.structures.base import CovarianceModel, DataLayout, Structure
from conegauss.structures.entries import EntryModel
from conegauss.structures.linear import CompoundSymmetryModel
from conegauss.structures.nonlinear import NonlinearModel
from conegauss.structures.toeplitz import ToeplitzModel
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.labels import Labels, format_list
from conegauss.utils.linalg import standardize

# The standard deviation of the logarithm of a random start's standard deviations.
START_SPREAD = 0.3


class Heterogeneous(Structure):
    """Σ = D R D, where D holds free standard deviations and R is a member of `structure` with a unit diagonal.

    The parameters are the standard deviations, then those of `structure` that the unit diagonal leaves free.
    `Fit.components` holds R as "correlation".

    Parameters
    ----------
    structure : Structure
        The structure of the correlation matrix. `Factor` and `Heterogeneous` have free variances already, and are
        unchanged.

    Examples
    --------
    >>> S = [[1, 1, 1.5], [1, 4, 3], [1.5, 3, 9]]
    >>> cg.fit(cov=S, structure=cg.Heterogeneous(cg.CompoundSymmetry())).parameters.round(6)
    array([1. , 2. , 3. , 0.5])
    """

    def __init__(self, structure: Structure) -> None:
        self.structure = validate_structure(structure, "the argument of Heterogeneous")

    def bind(self, layout: DataLayout) -> CovarianceModel:
        model = bind_term(self.structure, layout)
        if isinstance(self.structure, Factor | Heterogeneous):
            return model
        substitution = solve_unit_diagonal(model, self.structure, layout)
        is_zero = ~substitution.transform.any(axis=1) & (substitution.origin == 0)
        if names := [model.parameter_names[k] for k in np.flatnonzero(is_zero)]:
            raise InputError(
                f"{self!r} is not available: its correlation matrix has a unit diagonal only with "
                f"{format_list(names)} at 0; add Diagonal() to the structure for free variances instead"
            )
        return HeterogeneousModel(apply_substitution(model, substitution), layout.labels)

    def keep_parametrization(self, model: CovarianceModel) -> Structure:
        return Heterogeneous(self.structure.keep_parametrization(model))

    def __repr__(self) -> str:
        return f"Heterogeneous({self.structure!r})"


class HeterogeneousModel(NonlinearModel):
    """Σᵢⱼ = sᵢ sⱼ Rᵢⱼ, where θ holds s and then the parameters of the model `correlation`."""

    def __init__(self, correlation: CovarianceModel, labels: Labels) -> None:
        d = len(labels)
        parts = [DiagonalModel(d, tuple(f"sd({label})" for label in labels), False), correlation]
        names, inner = join_names(parts, ["D", "R"]), getattr(correlation, "inner", correlation)
        # The parameters of these models are entries of the matrix, which are now correlations.
        self.has_entry_parameters = correlation.is_affine and isinstance(
            inner, EntryModel | ToeplitzModel | CompoundSymmetryModel
        )
        if self.has_entry_parameters:
            names = (*names[:d], *(name.replace("cov(", "corr(", 1) for name in names[d:]))
            names = tuple("correlation" if name == "covariance" else name for name in names)
        super().__init__(d, names, correlation.is_complex, correlation.row_index)
        self.correlation = correlation
        inherit_constraints(self, parts)
        self.scale_exponents = 0.5 * (np.arange(self.parameter_count) < d)
        self.copy_search_hints(correlation)
        self.has_reliable_start &= has_reliable_estimate(correlation)

    def _split_parameters(self, theta: Array) -> tuple[Array, Array]:
        theta = self.clip_to_bounds(theta)
        return theta[: self.dimension], theta[self.dimension :]

    def normalize_parameters(self, theta: Array) -> Array:
        return np.concatenate([theta[: self.dimension], normalize_parts([self.correlation], theta[self.dimension :])])

    def evaluate(self, theta: Array) -> Array:
        deviations, inner = self._split_parameters(theta)
        return self.correlation.compute_matrix(inner) * np.outer(deviations, deviations)

    def linearize(self, theta: Array) -> AffineModel:
        d, names, (deviations, inner) = self.dimension, self.parameter_names, self._split_parameters(theta)
        rows, jacobian = self.correlation.compute_matrix(inner) * deviations, self.correlation.linearize(inner)
        if self.row_index is None and not has_small_basis(self):
            vectors, index = np.hstack([np.eye(d), rows.conj().T]), np.arange(d)
            deviation_term = RankTwoModel(self, names[:d], vectors, (index, index + d), np.ones(d))
            return AffineSum([deviation_term, ScaledModel(jacobian, deviations)], names)
        half = np.eye(d).reshape(d, *[1] * (rows.ndim - 2), d, 1) * rows
        basis = [half + conjugate_transpose(half), jacobian.compute_dense_basis() * np.outer(deviations, deviations)]
        return DenseJacobian(np.concatenate(basis), names, self.is_complex, row_index=self.row_index)

    def contract_hessian(self, theta: Array, weights: Array) -> Array:
        d, (deviations, inner) = self.dimension, self._split_parameters(theta)
        jacobian, scaled = self.correlation.linearize(inner), weights * deviations
        hessian = np.empty((len(theta),) * 2)
        products = (weights.conj() * self.correlation.compute_matrix(inner)).real
        hessian[:d, :d] = 2 * products.reshape(-1, d, d).sum(axis=0)
        if self.row_index is not None or has_small_basis(self):
            cross = np.vecdot(scaled, jacobian.compute_dense_basis()).real
            cross = cross.reshape(len(inner), scaled.size // d**2, d).sum(axis=1).T
        else:
            row_sums = sparse.csr_array((scaled.conj().ravel(), np.arange(d * d), d * np.arange(d + 1)))
            cross = (row_sums @ jacobian.basis).toarray().real
        hessian[:d, d:], hessian[d:, :d] = 2 * cross, 2 * cross.T
        hessian[d:, d:] = self.correlation.contract_hessian(inner, deviations[:, None] * scaled)
        return hessian

    def generate_starts(self, covariance: Array, count: int, rng: np.random.Generator) -> Array:
        variances = get_variances(covariance)
        logarithms = rng.normal(0, START_SPREAD, (count, self.dimension))
        logarithms[0] = 0
        inner = generate_starts(self.correlation, standardize(covariance, variances), count, rng)
        return np.hstack([np.sqrt(variances) * np.exp(logarithms), inner])

    def compute_scales(self, variances: Array) -> Array:
        return np.concatenate([np.sqrt(variances), compute_term_scales(self.correlation, np.ones(self.dimension))])

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        deviations = np.zeros(self.dimension), np.full(self.dimension, np.inf)
        lower, upper = self.correlation.get_parameter_ranges()
        limit = 1 if self.has_entry_parameters else np.inf
        return join_intervals([deviations, (np.maximum(lower, -limit), np.minimum(upper, limit))])

    def compute_components(self, theta: Array) -> dict[str, Array]:
        correlation = self.correlation.compute_matrix(inner := self._split_parameters(theta)[1])
        by_row = correlation if self.row_index is None else correlation[self.row_index]
        return {"correlation": by_row} | self.correlation.compute_components(inner)
