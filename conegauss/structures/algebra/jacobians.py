"""Affine models that are derived from other models or from vectors, and keep a fast Gram form at large sizes."""

from functools import cached_property
from math import prod

import numpy as np
from scipy import sparse

from conegauss.structures.affine import AffineModel
from conegauss.structures.base import CovarianceModel
from conegauss.structures.dense import DenseModel
from conegauss.structures.entries import compute_entry_gram
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.labels import Labels
from conegauss.utils.limits import check_memory

# Up to this many entries in the basis, products with the explicit array are the fastest form.
MAX_DENSE_ENTRIES = 20_000


def has_small_basis(model: CovarianceModel) -> bool:
    return model.parameter_count * prod(model.matrix_shape) <= MAX_DENSE_ENTRIES


class DenseJacobian(DenseModel):
    """A dense model that serves one iteration, so that no analysis of its basis pays off."""

    _low_rank_form = None

    @cached_property
    def _basis_rows(self) -> Array:  # type: ignore[override]
        return self._flat


class DerivedModel(AffineModel):
    """Base class of the models that form their explicit basis only on demand."""

    has_independent_basis = False

    def __init__(self, like: CovarianceModel, names: Labels, offset: Array | None = None) -> None:
        """`like` gives the shape and type of the matrices."""
        super().__init__(like.dimension, len(names), like.is_complex, offset, like.row_index)
        self._names = names

    @property
    def parameter_names(self) -> Labels:
        return self._names

    @cached_property
    def basis(self) -> sparse.csr_array:
        size = prod(self.matrix_shape)
        job = f"the explicit basis of {self.parameter_count} matrices of order {self.dimension}"
        check_memory(32.0 * self.parameter_count * size, job, "fit fewer variables, or fit without constraints")
        return sparse.csr_array(self.compute_dense_basis().reshape(-1, size).T)

    def simplify(self) -> AffineModel:
        """Return an equal Jacobian in the form that is fastest at its size."""
        if not has_small_basis(self):
            return self
        return DenseJacobian(self.compute_dense_basis(), self._names, self.is_complex, row_index=self.row_index)


class MappedModel(DerivedModel):
    """The basis Σⱼ Tⱼₖ Bⱼ, for the basis Bⱼ of `inner` and the `transform` T."""

    def __init__(self, inner: AffineModel, transform: Array, names: Labels, offset: Array | None = None) -> None:
        super().__init__(inner, names, offset)
        self.inner, self.transform = inner, transform

    @cached_property
    def basis(self) -> sparse.csr_array:
        return self.inner.basis @ sparse.csr_array(self.transform)

    def apply(self, theta: Array) -> Array:
        return self.inner.apply(theta @ self.transform.T)

    def apply_adjoint(self, matrices: Array) -> Array:
        return self.inner.apply_adjoint(matrices) @ self.transform

    def compute_gram(self, left: Array, right: Array) -> Array:
        return self.transform.T @ self.inner.compute_gram(left, right) @ self.transform

    def sum_grams(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        return self.transform.T @ self.inner.sum_grams(left, right, matrix_index) @ self.transform

    def sum_bilinear_forms(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        return self.inner.sum_bilinear_forms(left, right, matrix_index) @ self.transform


class ScaledModel(DerivedModel):
    """The basis D Bₖ D, for the basis Bₖ of `inner` and D = diag(`scales`)."""

    def __init__(self, inner: AffineModel, scales: Array) -> None:
        super().__init__(inner, inner.parameter_names)
        self.inner, self.products = inner, np.outer(scales, scales)

    def apply(self, theta: Array) -> Array:
        return self.inner.apply(theta) * self.products

    def apply_adjoint(self, matrices: Array) -> Array:
        return self.inner.apply_adjoint(matrices * self.products)

    def compute_gram(self, left: Array, right: Array) -> Array:
        return self.inner.compute_gram(left * self.products, right * self.products)

    def sum_grams(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        return self.inner.sum_grams(left * self.products, right * self.products, matrix_index)


class RankTwoModel(DerivedModel):
    """The basis Bₖ = cₖ uᵢ uⱼᴴ + conj(cₖ) uⱼ uᵢᴴ.

    The u are the columns of `vectors` (d, r). `indices` holds i and j, and `weights` holds c, for each k.
    """

    def __init__(
        self, like: CovarianceModel, names: Labels, vectors: Array, indices: tuple[Array, Array], weights: Array
    ) -> None:
        super().__init__(like, names)
        self.vectors, self.indices, self.weights = vectors.astype(self.dtype, copy=False), indices, weights

    @cached_property
    def _factors(self) -> tuple[Array, Array]:
        """(p, d) twice: cₖ uᵢ and conj(uⱼ)."""
        return self.weights[:, None] * self.vectors.T[self.indices[0]], self.vectors.T[self.indices[1]].conj()

    def compute_dense_basis(self) -> Array:
        half = self._factors[0][:, :, None] * self._factors[1][:, None, :]
        return half + conjugate_transpose(half)

    def apply(self, theta: Array) -> Array:
        half = (self._factors[0].T * theta[..., None, :]) @ self._factors[1]
        return half + conjugate_transpose(half)

    def _project(self, matrices: Array) -> Array:
        return conjugate_transpose(self.vectors) @ matrices @ self.vectors

    def apply_adjoint(self, matrices: Array) -> Array:
        return 2 * (self._project(matrices)[..., self.indices[1], self.indices[0]] * self.weights).real

    def compute_gram(self, left: Array, right: Array) -> Array:
        projected = self._project(left)
        return compute_entry_gram(
            self.indices, self.weights, projected, projected if left is right else self._project(right)
        )
