"""Zero-mean Gaussian rows with missing values: their densities, conditional means and random draws."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import linalg

from conegauss.errors import InputError
from conegauss.utils.arrays import Array, draw_standard_normal, group_rows
from conegauss.utils.linalg import get_diagonal

# Up to this many variables, rows with rare patterns are factorised as one stack, in chunks of this many entries.
MAX_STACKED_DIMENSION, MAX_CHUNK_ENTRIES = 32, 2**20
MIN_SHARED_ROWS = 8


class RowCovariances(NamedTuple):
    """Row i has the covariance `matrices[row_index[i]]`. Only the part that the row observes need be definite."""

    matrices: Array
    row_index: Array

    def _factorize(self, observed: Array) -> Iterator[tuple[Array, Array]]:
        """Yield sets of rows with their Cholesky factors, padded by the identity: (d, d) if shared, else one each."""
        d = observed.shape[1]

        def factorize(rows: Array) -> Array:
            mask = observed[rows, :, None] & observed[rows, None, :]
            try:
                return np.linalg.cholesky(np.where(mask, self.matrices[self.row_index[rows]], np.eye(d)))
            except np.linalg.LinAlgError:
                raise InputError(
                    "the fitted covariance is not positive definite on the variables of some row; only the "
                    "combinations that the fitted data observed are certain to be"
                ) from None

        _, blocks = group_rows(np.column_stack([np.packbits(observed, axis=1), self.row_index]))
        counts, order = np.bincount(blocks), np.argsort(blocks, kind="stable")
        is_shared, ends = counts >= (MIN_SHARED_ROWS if d <= MAX_STACKED_DIMENSION else 1), counts.cumsum()
        for block in np.flatnonzero(is_shared):
            rows = order[ends[block] - counts[block] : ends[block]]
            yield rows, factorize(rows[:1])[0]
        others, step = np.flatnonzero(~is_shared[blocks]), MAX_CHUNK_ENTRIES // d**2 + 1
        for start in range(0, len(others), step):
            yield (rows := others[start : start + step]), factorize(rows)

    def solve(self, residuals: Array) -> tuple[Array, Array]:
        """Return Σ⁻¹r and log det Σ over the observed part of each row. The first is zero elsewhere."""
        observed = ~np.isnan(residuals)
        solutions, log_dets = np.where(observed, residuals, 0).astype(self.matrices.dtype), np.empty(len(residuals))
        for rows, factors in self._factorize(observed):
            log_dets[rows] = 2 * np.log(get_diagonal(factors)).sum(axis=-1)
            if factors.ndim == 2:
                solutions[rows] = linalg.cho_solve((factors, True), solutions[rows].T, check_finite=False).T
            else:
                solutions[rows] = np.linalg.solve(factors @ factors.conj().mT, solutions[rows, :, None])[..., 0]
        return solutions, log_dets

    def compute_log_densities(self, residuals: Array) -> Array:
        """Return those of the observed part of each row; 0 for a row with none."""
        power, base = (1.0, np.pi) if np.iscomplexobj(self.matrices) else (0.5, 2 * np.pi)
        (solutions, log_dets), observed = self.solve(residuals), ~np.isnan(residuals)
        squares = np.vecdot(np.where(observed, residuals, 0), solutions).real
        return 0.0 - power * (observed.sum(axis=1) * np.log(base) + log_dets + squares)

    def compute_conditional_means(self, residuals: Array) -> Array:
        """Return the expectation of each value, given the observed ones of its row."""
        solutions = self.solve(residuals)[0]
        if len(self.matrices) > len(residuals) / MIN_SHARED_ROWS:
            return np.matvec(self.matrices[self.row_index], solutions)
        for index, matrix in enumerate(self.matrices):
            solutions[self.row_index == index] @= matrix.T
        return solutions

    def draw_rows(self, observed: Array, rng: np.random.Generator) -> Array:
        """Return random rows that are NaN where the mask `observed` is False."""
        rows = draw_standard_normal(rng, observed.shape, np.iscomplexobj(self.matrices))
        for indices, factors in self._factorize(observed):
            rows[indices] = rows[indices] @ factors.T if factors.ndim == 2 else np.matvec(factors, rows[indices])
        return np.where(observed, rows, np.nan)


def index_covariances(covariance: Array, row_index: Array | None, row_count: int) -> RowCovariances:
    """Return the covariances of the rows, for a model's matrix and `row_index`."""
    if row_index is None:
        return RowCovariances(covariance[None], np.zeros(row_count, np.intp))
    return RowCovariances(covariance, row_index)
