"""Toeplitz covariances: stationary series and uniform arrays."""

from functools import cached_property, lru_cache

import numpy as np
from scipy import sparse

from conegauss.structures.affine import AffineModel, build_selection_basis, compute_rank_one_gram
from conegauss.structures.base import DataLayout, Structure
from conegauss.utils.arrays import Array, as_count
from conegauss.utils.labels import Labels
from conegauss.utils.linalg import Operator

# Up to this dimension, products with the Fourier matrix are faster than the FFT.
MAX_DENSE_FOURIER_DIMENSION = 80


class Toeplitz(Structure):
    """A covariance that is constant along each diagonal. The parameters are the first row.

    Parameters
    ----------
    bandwidth : int, optional
        The largest lag with a nonzero covariance.

    Examples
    --------
    >>> cg.fit([[1, 2, 0], [0, 1, 3]], cg.Toeplitz(), assume_centered=True).parameters.round(4) + 0
    array([2.5 , 1.25, 0.  ])
    """

    def __init__(self, bandwidth: int | None = None) -> None:
        self.bandwidth = None if bandwidth is None else as_count(bandwidth, "bandwidth", 0)

    def bind(self, layout: DataLayout) -> AffineModel:
        d = len(layout.labels)
        return ToeplitzModel(d, d if self.bandwidth is None else min(self.bandwidth + 1, d), layout.is_complex)

    def __repr__(self) -> str:
        return "Toeplitz()" if self.bandwidth is None else f"Toeplitz(bandwidth={self.bandwidth})"


class ToeplitzModel(AffineModel):
    """θ holds the real parts of lags 0 to `count` − 1, then if complex the imaginary parts from lag 1."""

    def __init__(self, d: int, count: int, is_complex: bool) -> None:
        super().__init__(d, 2 * count - 1 if is_complex else count, is_complex)
        self.lag_count, self.is_centrosymmetric = count, not is_complex
        self.is_closed_under_inversion = count == 1 or d == 2

    @cached_property
    def parameter_names(self) -> Labels:
        if not self.is_complex:
            return tuple(f"lag {k}" for k in range(self.lag_count))
        return ("lag 0", *(f"{part} lag {k}" for part in ("re", "im") for k in range(1, self.lag_count)))

    @cached_property
    def _diagonal_index(self) -> Array:
        """(d, d): the diagonal that each entry lies on, numbered from the bottom left."""
        index = np.arange(self.dimension)
        return index - index[:, None] + (self.dimension - 1)

    def _expand_diagonals(self, theta: Array) -> Array:
        """(..., p) -> (..., 2d − 1): the value on each diagonal."""
        d, count = self.dimension, self.lag_count
        values = np.zeros((*theta.shape[:-1], 2 * d - 1), self.dtype)
        values[..., d - 1 : d - 1 + count] = theta[..., :count]
        if self.is_complex:
            values[..., d : d - 1 + count] += 1j * theta[..., count:]
        values[..., : d - 1] = values[..., : d - 1 : -1].conj()
        return values

    def _fold_diagonals(self, sums: Array) -> Array:
        """(..., 2d − 1) -> (..., p): the transpose of `_expand_diagonals`."""
        d, count = self.dimension, self.lag_count
        above, below = sums[..., d - 1 : d - 1 + count], sums[..., d - 1 :: -1][..., :count]
        folded = above + below
        folded[..., 0] /= 2
        return np.concatenate([folded, 1j * (above - below)[..., 1:]], axis=-1) if self.is_complex else folded

    @cached_property
    def basis(self) -> sparse.csr_array:
        if not self.is_complex:
            return build_selection_basis(np.abs(self._diagonal_index - (self.dimension - 1)), self.lag_count)
        return sparse.csr_array(self._expand_diagonals(np.eye(self.parameter_count)).T)[self._diagonal_index.ravel()]

    def apply(self, theta: Array) -> Array:
        return self._expand_diagonals(theta).take(self._diagonal_index, axis=-1)

    def apply_adjoint(self, matrices: Array) -> Array:
        d, stack = self.dimension, matrices.shape[:-2]
        # Reading rows of length 2d back at length 2d − 1 shears the diagonals into columns.
        padded = np.zeros((*stack, d, 2 * d), matrices.dtype)
        padded[..., :d] = matrices[..., ::-1]
        sheared = padded.reshape(*stack, -1)[..., : d * (2 * d - 1)].reshape(*stack, d, 2 * d - 1)
        return self._fold_diagonals(sheared.sum(axis=-2)).real

    def compute_gram(self, left: Array, right: Array) -> Array:
        """A Toeplitz matrix is a sum of N >= 2d − 1 Fourier terms f(ω) a aᴴ / N, each of rank one.

        Between two of them the form is (aᴴPb)(bᴴQa), a product of 2-D transforms, and f is linear in θ.
        """
        if self.dimension <= MAX_DENSE_FOURIER_DIMENSION:
            return compute_rank_one_gram(
                *_compute_fourier_terms(self.dimension, self.lag_count, self.is_complex), left, right
            )
        from scipy.fft import next_fast_len

        size, count = next_fast_len(2 * self.dimension - 1, real=True), self.lag_count

        def transform_products(columns: Array) -> Array:
            spectra = np.fft.fft(_pad_rows(columns, size))
            products = spectra[0].real * spectra[-1].real
            products += spectra[0].imag * spectra[-1].imag
            lags = np.fft.rfft(products)[..., :count]
            return np.concatenate([lags.real, lags.imag[..., 1:]], -1) if self.is_complex else lags.real

        transform = np.fft.fft if self.is_complex else np.fft.rfft
        pair = left[None] if left is right else np.stack([left, right])
        table = _map_rows_transposed(
            transform_products, _map_rows_transposed(lambda rows: transform(_pad_rows(rows, size)), pair)
        )
        if self.is_complex:
            table = np.fft.rfft(table)[..., :count]
            table = np.concatenate([table.real, -table.imag[..., 1:]], axis=-1)
        else:
            table = np.fft.irfft(table, size, norm="forward")[..., :count]
        weights = np.full(self.parameter_count, 2 / size)
        weights[0] /= 2
        return table * weights * weights[:, None]

    def compute_scales(self, variances: Array) -> Array:
        return np.full(self.parameter_count, variances.mean())

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        lower, upper = super().get_parameter_ranges()
        return np.append(0, lower[1:]), upper

    def find_interior_point(self, variances: Array) -> Array:
        theta = np.zeros(self.parameter_count)
        theta[0] = variances.sum() / self.dimension
        return theta

    def estimate_parameters(self, matrices: Array) -> Array:
        # Dividing every lag by d, not by its own length, keeps a semidefinite matrix semidefinite.
        theta = self.apply_adjoint(matrices) / (2 * self.dimension)
        theta[..., 0] *= 2
        return theta


@lru_cache(maxsize=16)
def _compute_fourier_terms(d: int, count: int, is_complex: bool) -> tuple[Array, Array]:
    """Return the vectors a (d, N) and the map (N, p) from θ to f/N. For real data cos + sin replaces a."""
    size = 2 * d - 1
    phases = np.exp(-2j * np.pi / size * np.outer(np.arange(d), np.arange(size)))
    spectra = np.vstack([phases[:count].real, -phases[1:count].imag]) if is_complex else phases[:count].real.copy()
    spectra[1:] *= 2
    return phases if is_complex else phases.real + phases.imag, spectra.T / size


def _pad_rows(rows: Array, size: int) -> Array:
    """NumPy transforms several rows at once only if they come at their full length."""
    padded = np.zeros((*rows.shape[:-1], size), rows.dtype)
    padded[..., : rows.shape[-1]] = rows
    return padded


def _map_rows_transposed(function: Operator, matrices: Array) -> Array:
    """Apply `function` to each row and transpose the result, in chunks of rows that fit in the cache."""
    count = matrices.shape[-2]
    step = max(8, 4096 * count // matrices.size)
    first = function(matrices[..., :step, :]).swapaxes(-1, -2)
    if step >= count:
        return first
    result = np.empty((*first.shape[:-1], count), first.dtype)
    result[..., :step] = first
    for k in range(step, count, step):
        result[..., k : k + step] = function(matrices[..., k : k + step, :]).swapaxes(-1, -2)
    return result
