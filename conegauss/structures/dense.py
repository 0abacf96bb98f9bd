"""Affine models whose basis is an explicit array."""

from functools import cached_property
from math import prod

import numpy as np
from scipy import sparse

from conegauss.structures.affine import AffineModel, compute_rank_one_gram
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.labels import Labels
from conegauss.utils.linalg import get_diagonal, try_cholesky

# Below either size, the search for a low-rank form of the basis costs more than it saves.
MIN_LOW_RANK_PARAMETERS, MIN_LOW_RANK_DIMENSION = 8, 24


class DenseModel(AffineModel):
    """The model of a (p, d, d) array of `matrices`, or of a (p, m, d, d) array with `row_index`."""

    has_independent_basis = False

    def __init__(
        self,
        matrices: Array,
        names: Labels,
        is_complex: bool,
        offset: Array | None = None,
        row_index: Array | None = None,
    ) -> None:
        super().__init__(matrices.shape[-1], len(matrices), is_complex, offset, row_index)
        self.matrices = np.ascontiguousarray(matrices, dtype=self.dtype)
        self._flat = self.matrices.reshape(len(matrices), self.offset.size)
        self._names = names

    @property
    def parameter_names(self) -> Labels:
        return self._names

    @cached_property
    def basis(self) -> sparse.csr_array:
        return sparse.csr_array(self._flat.T)

    def compute_dense_basis(self) -> Array:
        return self.matrices

    def apply(self, theta: Array) -> Array:
        return (theta @ self._flat).reshape(*theta.shape[:-1], *self.matrix_shape)

    def apply_adjoint(self, matrices: Array) -> Array:
        return (matrices.reshape(*matrices.shape[: -len(self.matrix_shape)], -1).conj() @ self._flat.T).real

    def compute_gram(self, left: Array, right: Array) -> Array:
        if self.row_index is not None:
            return _contract_grams(self.matrices, left[..., None, :, :, :], right[..., None, :, :, :])
        if self._low_rank_form is not None:
            return compute_rank_one_gram(*self._low_rank_form, left, right)
        d, stack_shape = self.dimension, left.shape[:-2]
        # tr(P Bₖ Q Bₗ) pairs Bₖ Q with the transpose of Bₗ P.
        rows = self.matrices.reshape(-1, d)
        first = (rows @ right).reshape(*stack_shape, self.parameter_count, d * d)
        second = (rows @ left).reshape(*stack_shape, self.parameter_count, d, d).mT.reshape(first.shape)
        return (first @ second.mT).real

    def sum_grams(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        if matrix_index is not None:
            return _contract_grams(self.matrices[:, matrix_index], left, right)
        if self.parameter_count < self.dimension and self._low_rank_form is None:
            return _contract_grams(self.matrices[:, None], left, right)
        return super().sum_grams(left, right)

    def sum_bilinear_forms(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        if matrix_index is None and len(left) * self.parameter_count > left.shape[2] * (len(left) + self.dimension):
            return super().sum_bilinear_forms(left, right)
        images = self.matrices[:, matrix_index] @ right
        flat_left = conjugate_transpose(left.reshape(-1, left.shape[2]))
        return np.moveaxis(flat_left @ images.reshape(len(images), flat_left.shape[1], right.shape[2]), 0, -1)

    def compute_scales(self, variances: Array) -> Array:
        weights = np.outer(1 / variances, 1 / variances).ravel()
        entries = self._flat.reshape(self.parameter_count, self.offset.size // len(weights), len(weights))
        squares = (np.abs(entries) ** 2 @ weights).mean(axis=1)
        return np.where(squares > 0, squares, 1) ** -0.5

    def sum_semidefinite_terms(self, variances: Array) -> Array:
        """Return θ that gives equal shares of `variances` to the semidefinite basis matrices, and 0 to the others."""
        d = self.dimension
        diagonals = get_diagonal(self.matrices).reshape(self.parameter_count, self.offset.size // d**2, d)
        is_semidefinite = np.array([are_semidefinite(matrix) for matrix in self.matrices]) & diagonals.any(axis=(1, 2))
        support = (diagonals > 0) & is_semidefinite[:, None, None]
        shares = (support * variances / np.maximum(support.sum(axis=0), 1)).sum(axis=(1, 2))
        return shares / np.where(is_semidefinite, diagonals.sum(axis=(1, 2)), 1)

    @cached_property
    def _low_rank_form(self) -> tuple[Array, Array] | None:
        """E (d, r) and T (r, p) with Bₖ = Σᵢ Tᵢₖ eᵢ eᵢᴴ, or None if the total rank r is too high to save work."""
        d, p = self.dimension, self.parameter_count
        if p < MIN_LOW_RANK_PARAMETERS or d < MIN_LOW_RANK_DIMENSION:
            return None
        vectors, values, parameter_indices = [], [], []
        for k, matrix in enumerate(self.matrices):
            support = np.flatnonzero(matrix.any(axis=0))
            block = matrix[np.ix_(support, support)]
            # Equilibration makes the rank independent of the units.
            scales = np.sqrt(np.abs(block).max(axis=0, initial=0))
            scales = np.where(get_diagonal(block) != 0, np.sqrt(np.abs(get_diagonal(block))), scales)
            eigenvalues, eigenvectors = np.linalg.eigh(block / scales[:, None] / scales)
            for index in np.flatnonzero(np.abs(eigenvalues) > 1e-14 * np.abs(eigenvalues).max(initial=0)):
                vectors.append(np.zeros(d, self.dtype))
                vectors[-1][support] = eigenvectors[:, index] * scales
                values.append(eigenvalues[index])
                parameter_indices.append(k)
            if len(values) ** 2 > p * d * d / 4:
                return None
        weights = np.zeros((len(values), p))
        weights[range(len(values)), parameter_indices] = values
        return np.reshape(vectors, (-1, d)).T, weights


def _contract_grams(basis: Array, left: Array, right: Array) -> Array:
    """Return Σ_g Re tr(P_g B_kg Q_g B_lg), for a `basis` of shape (p, G or 1, d, d)."""
    first, second = basis @ right, (basis @ left).mT
    shape = (*first.shape[:-3], prod(first.shape[-3:]))
    return (first.reshape(shape) @ second.reshape(shape).mT).real


def are_semidefinite(matrices: Array) -> bool:
    for matrix in matrices.reshape(-1, *matrices.shape[-2:]):
        support = matrix.any(axis=0)
        block = matrix[np.ix_(support, support)]
        if try_cholesky(block + 1e-9 * np.diag(get_diagonal(block))) is None:
            return False
    return True
