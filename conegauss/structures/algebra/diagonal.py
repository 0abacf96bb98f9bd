"""Uncorrelated variables, with one variance or one for each."""

from functools import cached_property

import numpy as np
from scipy import sparse

from conegauss.structures.affine import AffineModel
from conegauss.structures.base import DataLayout, Structure
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels
from conegauss.utils.linalg import get_diagonal


class Identity(Structure):
    """Σ = σ²I, with σ² >= 0. As a term of a sum it is the residual variance, or the nugget.

    Examples
    --------
    >>> cg.fit(cov=[[2, 1], [1, 4]], structure=cg.Identity()).parameters.round(6)
    array([3.])
    """

    def bind(self, layout: DataLayout) -> AffineModel:
        return IdentityModel(len(layout.labels), ("variance",), layout.is_complex)


class Diagonal(Structure):
    """A nonnegative variance for each variable, and no covariances.

    Examples
    --------
    >>> cg.fit(cov=[[2, 1], [1, 4]], structure=cg.Diagonal()).parameters.round(6)
    array([2., 4.])
    """

    def bind(self, layout: DataLayout) -> AffineModel:
        return DiagonalModel(len(layout.labels), tuple(f"var({label})" for label in layout.labels), layout.is_complex)


class VarianceModel(AffineModel):
    """A diagonal Σ whose parameters are variances: one in all, or one for each variable."""

    is_closed_under_inversion = True

    def __init__(self, dimension: int, names: Labels, is_complex: bool) -> None:
        super().__init__(dimension, len(names), is_complex)
        self._names = names
        self.bounds = np.zeros(len(names)), np.full(len(names), np.inf)

    @property
    def parameter_names(self) -> Labels:
        return self._names

    @cached_property
    def basis(self) -> sparse.csr_array:
        d, index = self.dimension, np.arange(self.dimension)
        entries = (np.ones(d, self.dtype), (index * (d + 1), index % self.parameter_count))
        return sparse.csr_array(entries, shape=(d * d, self.parameter_count))

    def _sum_by_parameter(self, values: Array) -> Array:
        """(..., d) -> (..., p)."""
        return values.reshape(*values.shape[:-1], -1, self.parameter_count).sum(axis=-2)

    def apply(self, theta: Array) -> Array:
        d = self.dimension
        matrices = np.zeros((*theta.shape[:-1], d * d), self.dtype)
        matrices[..., :: d + 1] = theta
        return matrices.reshape(*theta.shape[:-1], d, d)

    def apply_adjoint(self, matrices: Array) -> Array:
        return self._sum_by_parameter(get_diagonal(matrices))

    def sum_grams(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        return self.compute_gram(left, right).sum(axis=0)

    def compute_scales(self, variances: Array) -> Array:
        return self._sum_by_parameter(variances) * (self.parameter_count / self.dimension)

    def find_interior_point(self, variances: Array) -> Array:
        return self.compute_scales(variances)

    def estimate_parameters(self, matrices: Array) -> Array:
        return self.compute_scales(get_diagonal(matrices))


class IdentityModel(VarianceModel):
    def compute_gram(self, left: Array, right: Array) -> Array:
        return np.vecdot(left, right).real.sum(axis=-1)[..., None, None]

    def sum_bilinear_forms(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        return (left.reshape(-1, left.shape[2]).conj().T @ right.reshape(-1, right.shape[2]))[..., None]


class DiagonalModel(VarianceModel):
    def compute_gram(self, left: Array, right: Array) -> Array:
        return (left * right.conj()).real

    def sum_bilinear_forms(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        return np.moveaxis(left.transpose(1, 2, 0).conj() @ right.swapaxes(0, 1), 0, -1)
