"""Affine covariance matrices V(θ) that can be solved and differentiated without forming a d x d matrix."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import eigh_tridiagonal, lapack

from conegauss.utils.arrays import Array

NEGLIGIBLE_EIGENVALUE = 1e-6


class Factorization(ABC):
    """V at one θ, with K = V⁻¹ and Bₖ = ∂V/∂θₖ. The methods act on `values` of shape (rows, d, columns)."""

    log_det: float

    @abstractmethod
    def solve(self, values: Array) -> Array:
        """Return K times each row of `values`."""

    @abstractmethod
    def apply_basis(self, values: Array) -> Array:
        """Return Bₖ times each row of `values`: (rows, d, columns) -> (rows, d, p, columns)."""

    @abstractmethod
    def compute_traces(self) -> tuple[Array, Array]:
        """Return tr(K Bₖ), of shape (p,), and tr(K Bₖ K Bₗ), of shape (p, p)."""


class CovarianceOperator(ABC):
    is_vectorized = False  # `compute_grams` at a dozen points costs about as much as one factorization

    @abstractmethod
    def factorize(self, theta: Array) -> Factorization | None:
        """Return the factorization of V(θ), or None if V(θ) is not positive definite."""

    def compute_grams(self, points: Array, values: Array) -> tuple[Array, Array]:
        """Return log det V (k,), +inf unless V is definite, and the sum of UᴴKU over the rows U of `values`."""
        count = values.shape[2]
        log_dets, grams = np.full(len(points), np.inf), np.zeros((len(points), count, count), values.dtype)
        for k, point in enumerate(points):
            if (factorization := self.factorize(point)) is not None:
                log_dets[k] = factorization.log_det
                grams[k] = values.reshape(-1, count).conj().T @ factorization.solve(values).reshape(-1, count)
        return log_dets, grams


def as_real_columns(values: Array) -> Array:
    """Return (rows, d, columns) `values` as real right-hand sides, of shape (d, k), for a real matrix."""
    return np.ascontiguousarray(values.swapaxes(0, 1)).reshape(values.shape[1], -1).view(float)


def from_real_columns(columns: Array, like: Array) -> Array:
    """Invert `as_real_columns`, for values with the shape and type of `like`."""
    row_count, d, column_count = like.shape
    return np.ascontiguousarray(columns).view(like.dtype).reshape(d, row_count, column_count).swapaxes(0, 1)


@dataclass(frozen=True, eq=False)
class SmallMatrices(CovarianceOperator):
    """One small matrix for each row, or one for all rows. `basis` is (p + 1, m, r, r), with the offset last.

    `weights` (m,) multiply the log-determinants.
    """

    basis: Array
    weights: Array

    def factorize(self, theta: Array) -> Factorization | None:
        matrices = (np.append(theta, 1.0) @ self.basis.reshape(len(self.basis), -1)).reshape(self.basis.shape[1:])
        # Gauss-Jordan elimination on all matrices at once: a LAPACK call for each would cost more than its work.
        inverses, log_det = np.moveaxis(matrices, 0, -1).copy(), 0.0
        for index in range(len(inverses)):
            pivots = inverses[index, index].real.copy()
            if not pivots.min() > 0:
                return None
            log_det += self.weights @ np.log(pivots)
            column = inverses[:, index].copy()
            inverses[:, index], inverses[index, index] = 0, 1
            row = inverses[index] / pivots
            inverses -= column[:, None] * row
            inverses[index] = row
        return _SmallInverses(self, np.ascontiguousarray(np.moveaxis(inverses, -1, 0)), log_det)

    @cached_property
    def stacked_basis(self) -> Array:
        """(m, r p, r): row i p + k of each matrix is row i of Bₖ."""
        _, count, order, _ = self.basis.shape
        return self.basis[:-1].transpose(1, 2, 0, 3).reshape(count, -1, order)


@dataclass(frozen=True, eq=False)
class _SmallInverses(Factorization):
    operator: SmallMatrices
    inverses: Array
    log_det: float

    def solve(self, values: Array) -> Array:
        return self.inverses @ values

    def apply_basis(self, values: Array) -> Array:
        return (self.operator.stacked_basis @ values).reshape(*values.shape[:2], -1, values.shape[2])

    def compute_traces(self) -> tuple[Array, Array]:
        products = self.apply_basis(self.inverses).transpose(2, 0, 1, 3)
        weighted = products * self.operator.weights[:, None, None]
        count = len(products)
        pairs = weighted.reshape(count, -1) @ products.mT.reshape(count, -1).T
        return np.einsum("kmii->k", weighted).real, pairs.real


class ShiftedMatrix(CovarianceOperator):
    """V = a M + b I, where (a, b) is `coefficients` (2, p + 1) times (θ, 1), in the basis of `rotate`.

    In that basis the Hermitian `matrix` M is real and tridiagonal, so each evaluation costs O(d). The reduction
    costs less than half of an eigendecomposition, because no eigenvector is computed.
    """

    def __init__(self, matrix: Array, coefficients: Array) -> None:
        self.coefficients = coefficients
        prefix = "zhe" if np.iscomplexobj(matrix) else "dsy"
        work_size = int(getattr(lapack, f"{prefix}trd_lwork")(len(matrix), lower=1)[0].real)
        # LAPACK is column-major: the conjugate transpose is the same matrix, and needs no rearrangement.
        reduction = getattr(lapack, f"{prefix}trd")(matrix.conj().T, lower=1, lwork=work_size)
        self._reflectors, self.diagonal, self.subdiagonal, self._scalars, _ = reduction
        self.eigenvalues: Array = lapack.dsterf(self.diagonal, self.subdiagonal)[0]

    @property
    def nullity(self) -> int:
        """The number of eigenvalues of M that are negligible."""
        return int(np.count_nonzero(self.eigenvalues < NEGLIGIBLE_EIGENVALUE * self.eigenvalues.mean()))

    def rotate(self, values: Array) -> Array:
        """Return Qᴴ times each row of (rows, d, columns) `values`, where QᴴMQ is the tridiagonal matrix."""
        is_complex = np.iscomplexobj(self._reflectors)
        columns = as_real_columns(values).copy()
        columns = columns.view(complex) if is_complex else columns
        multiply, operation = (lapack.zunmqr, "C") if is_complex else (lapack.dormqr, "T")
        arguments = ("L", operation, np.asfortranarray(self._reflectors[1:, :-1]), self._scalars, columns[1:])
        work_size = int(multiply(*arguments, -1)[1][0].real)
        columns[1:] = multiply(*arguments, work_size)[0]
        return from_real_columns(columns.view(float), values)

    def diagonalize(self, values: Array) -> Array:
        """Change to the eigenvectors of M, where a nearly singular V loses no digits; return `values` in them."""
        self.eigenvalues, vectors = eigh_tridiagonal(self.diagonal, self.subdiagonal, check_finite=False)
        self.diagonal, self.subdiagonal = self.eigenvalues, np.zeros_like(self.subdiagonal)
        return vectors.T @ values

    def factorize(self, theta: Array) -> Factorization | None:
        scale, shift = self.coefficients @ np.append(theta, 1.0)
        eigenvalues = scale * self.eigenvalues + shift
        pivots, multipliers, failed = lapack.dpttrf(scale * self.diagonal + shift, scale * self.subdiagonal)
        # Within the rounding error of the reduction, a singular V can pass for a definite one.
        if failed or not eigenvalues.min() > len(eigenvalues) * np.finfo(float).eps * eigenvalues.max():
            return None
        return _TridiagonalFactors(self, pivots, multipliers, eigenvalues, float(np.log(pivots).sum()))


@dataclass(frozen=True, eq=False)
class _TridiagonalFactors(Factorization):
    operator: ShiftedMatrix
    pivots: Array
    multipliers: Array
    eigenvalues: Array
    log_det: float

    def solve(self, values: Array) -> Array:
        return from_real_columns(lapack.dpttrs(self.pivots, self.multipliers, as_real_columns(values))[0], values)

    def apply_basis(self, values: Array) -> Array:
        operator = self.operator
        product = operator.diagonal[:, None] * values
        product[:, 1:] += operator.subdiagonal[:, None] * values[:, :-1]
        product[:, :-1] += operator.subdiagonal[:, None] * values[:, 1:]
        scales, shifts = operator.coefficients[:, :-1, None]
        return scales * product[:, :, None] + shifts * values[:, :, None]

    def compute_traces(self) -> tuple[Array, Array]:
        scales, shifts = self.operator.coefficients[:, :-1, None]
        ratios = (scales * self.operator.eigenvalues + shifts) / self.eigenvalues
        return ratios.sum(axis=1), ratios @ ratios.T
