"""Affine models, Σ = offset + Σₖ θₖ Bₖ. The Jacobian of any model is one too."""

from abc import abstractmethod
from functools import cached_property
from typing import Self

import numpy as np
from scipy import linalg, sparse

from conegauss.structures.base import CovarianceModel
from conegauss.utils.arrays import Array, conjugate_transpose, symmetrize
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import Operator, find_distinct_rows, split_complex

# The limits, in array entries, on the table of Kronecker products and on one stack of Gram matrices.
MAX_KRONECKER_ENTRIES = 10**7
MAX_GRAM_STACK_ENTRIES = 500_000
# One entry of a Gram form costs about this many multiply-adds of a matrix product.
GRAM_ENTRY_COST = 200


class AffineModel(CovarianceModel):
    """`apply`, `apply_adjoint` and `compute_gram` accept stacks along leading axes."""

    is_affine = True
    is_unstructured = False
    is_centrosymmetric = False  # every Σ is real and invariant under reversal of the variables
    has_fisher_inverse = False  # `make_fisher_inverse` is implemented
    is_closed_under_inversion: bool | None = None  # None selects a numerical test

    def __init__(
        self,
        dimension: int,
        parameter_count: int,
        is_complex: bool,
        offset: Array | None = None,
        row_index: Array | None = None,
    ) -> None:
        super().__init__(dimension, parameter_count, is_complex, row_index)
        self.has_offset = offset is not None and bool(offset.any())
        if offset is not None:
            self.offset = offset

    @cached_property
    def offset(self) -> Array:
        """Σ at θ = 0."""
        return np.zeros(self.matrix_shape, self.dtype)

    @property
    @abstractmethod
    def basis(self) -> sparse.csr_array:
        """(d², p), with `Bₖ.ravel()` in column k."""

    @abstractmethod
    def apply(self, theta: Array) -> Array:
        """Return Σₖ θₖ Bₖ: (..., p) -> (..., d, d)."""

    @abstractmethod
    def apply_adjoint(self, matrices: Array) -> Array:
        """Return tr(M Bₖ) for Hermitian M: (..., d, d) -> (..., p)."""

    @abstractmethod
    def compute_gram(self, left: Array, right: Array) -> Array:
        """Return Re tr(P Bₖ Q Bₗ) for Hermitian P and Q: (..., d, d) twice -> (..., p, p)."""

    def compute_matrix(self, theta: Array) -> Array:
        return self.apply(theta) + self.offset if self.has_offset else self.apply(theta)

    def linearize(self, theta: Array) -> Self:
        return self

    def contract_hessian(self, theta: Array, weights: Array) -> Array:
        return np.zeros((self.parameter_count,) * 2)

    def compute_dense_basis(self) -> Array:
        """Return the basis as a (p, d, d) array."""
        return self.apply(np.eye(self.parameter_count))

    def sum_grams(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        """Return Σ_g Re tr(P_g Bₖ Q_g Bₗ) for (G, d, d) stacks; term g takes Bₖ from matrix `matrix_index[g]`."""
        count, d, _ = left.shape
        gram_entries = max(self.parameter_count, 2 * d) ** 2
        if d**4 <= min(MAX_KRONECKER_ENTRIES, GRAM_ENTRY_COST * count / (count + 10) * gram_entries):
            # One matrix product sums the Kronecker products of all terms.
            table = (left.reshape(count, -1).T @ right.reshape(count, -1)).reshape(d, d, d, d)
            half = self._basis_rows @ table.transpose(1, 2, 3, 0).reshape(d * d, d * d)
            return (self._basis_rows @ half.T).real
        chunk_size = max(1, MAX_GRAM_STACK_ENTRIES // gram_entries)
        chunks = (slice(k, k + chunk_size) for k in range(0, count, chunk_size))
        return np.asarray(sum(self.compute_gram(left[chunk], right[chunk]).sum(axis=0) for chunk in chunks))

    def sum_bilinear_forms(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        """Return Σ_c U_cᴴ Bₖ V_c: (C, d, a) and (C, d, b) -> (a, b, p); `matrix_index` is as in `sum_grams`."""
        (count, d, a), b = left.shape, right.shape[2]
        job = f"the Hessian for {a} coefficients of the mean in {d} variables"
        check_memory(4.0 * left.itemsize * a * b * d * d, job, "fit fewer variables or coefficients")
        outer = (right.reshape(count, -1).T @ left.reshape(count, -1).conj()).reshape(d, b, d, a).transpose(3, 1, 0, 2)
        forms = self.apply_adjoint(symmetrize(outer))
        return forms + 1j * self.apply_adjoint(symmetrize(-1j * outer)) if self.is_complex else forms

    @cached_property
    def _basis_rows(self) -> sparse.csr_array:
        return sparse.csr_array(self.basis.T)

    def compute_scales(self, variances: Array) -> Array:
        weights = np.outer(1 / variances, 1 / variances).ravel()
        squares = abs(self.basis).power(2).T @ weights
        return np.where(squares > 0, squares, 1) ** -0.5

    def find_interior_point(self, variances: Array) -> Array | None:
        """Return θ with a positive definite Σ of about these variances, or None if none is known."""
        return None

    def estimate_parameters(self, matrices: Array) -> Array | None:
        """Return θ with Σ(θ) close to each matrix but not always definite, or None without a closed form."""
        return None

    def make_fisher_inverse(self, covariance: Array) -> Operator:
        """Return an approximate inverse of `compute_gram(Σ⁻¹, Σ⁻¹)`, if `has_fisher_inverse`."""
        raise NotImplementedError

    def compute_entry_variances(self, covariance: Array) -> Array | None:
        """Return n times the variances of the estimated entries, or None without a closed form."""
        return None

    def find_degenerate_variables(self, covariance: Array, max_rank: int) -> Array | None:
        """Return variables that provably make the likelihood of a singular sample covariance unbounded, or None."""
        return None

    def extract_parameters(self, matrix: Array) -> Array:
        """Return θ of a `matrix` that belongs to the model."""
        return (self.basis_left_inverse @ (matrix - self.offset).ravel()).real

    @cached_property
    def basis_left_inverse(self) -> sparse.csr_array:
        """(p, d²), with `(basis_left_inverse @ (Σ(θ) − offset).ravel()).real = θ`."""
        entries, (entry_count, parameter_count) = self.basis.tocoo(), self.basis.shape
        real = sparse.vstack(split_complex(self.basis), format="csr")
        real.eliminate_zeros()
        if np.diff(real.indptr).max() <= 1:
            # Each entry of Σ depends on one parameter, so the first entry of each parameter determines it.
            columns, first = np.unique(entries.col, return_index=True)
            values = 1 / entries.data[first]
            return sparse.csr_array((values, (columns, entries.row[first])), shape=(parameter_count, entry_count))
        rows = find_distinct_rows(real)[0]
        dense = real[rows].toarray()
        dense /= (norms := np.maximum(np.linalg.norm(dense, axis=0), 1e-300))
        pivots = linalg.qr(dense.T, mode="r", pivoting=True)[1][:parameter_count]
        inverse = np.linalg.pinv(dense[pivots], 1e-12)
        inverse[np.abs(inverse) < 1e-13 * np.abs(inverse).max(axis=1, keepdims=True)] = 0
        is_imaginary, entry = np.divmod(rows[pivots], entry_count)
        factors = np.where(is_imaginary, -1j, 1) if self.is_complex else np.ones(len(entry))
        selection = sparse.csr_array((factors, (range(len(entry)), entry)), shape=(len(entry), entry_count))
        return sparse.csr_array(inverse / norms[:, None]) @ selection


def build_selection_basis(sources: Array, parameter_count: int) -> sparse.csr_array:
    """Return `basis` for a model in which each entry equals the parameter `sources`, or is constant past the last."""
    is_free, pointers = sources.ravel() < parameter_count, np.zeros(sources.size + 1, np.int32)
    is_free.cumsum(out=pointers[1:])
    columns = sources.ravel()[is_free].astype(np.int32)
    return sparse.csr_array((np.ones(len(columns)), columns, pointers), shape=(sources.size, parameter_count))


def compute_rank_one_gram(vectors: Array, weights: Array, left: Array, right: Array) -> Array:
    """Return the Gram form of Bₖ = Σᵢ Tᵢₖ eᵢ eᵢᴴ, for `vectors` E (d, r) and `weights` T (r, p)."""
    first = conjugate_transpose(vectors) @ (left @ vectors)
    first *= (first if left is right else conjugate_transpose(vectors) @ (right @ vectors)).conj()
    return weights.T @ (first.real @ weights)
