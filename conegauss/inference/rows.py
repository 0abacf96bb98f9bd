"""Quantities of the individual rows at the estimate: residuals, scores and kurtosis."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from conegauss.data.sample import Sample
from conegauss.structures import AffineModel
from conegauss.utils.arrays import Array, conjugate_transpose, group_rows
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import get_diagonal, invert_stack

# The number of array entries that one chunk of rows may occupy.
CHUNK_ENTRIES = 2**21


class Kurtosis(NamedTuple):
    """The multivariate kurtosis over its Gaussian value, and its distance from that value in standard deviations."""

    ratio: float
    z_score: float


def split_weights(weights: Array) -> tuple[Array, Array]:
    """Return how many independent rows each row stands for, and the multiplier of each one's log-likelihood.

    Whole numbers are repeated rows. Any others are sampling weights, which stay with their rows.
    """
    ones = np.ones(len(weights))
    return (ones, weights.copy()) if (weights != np.rint(weights)).any() else (weights, ones)


def get_mean_design(sample: Sample) -> Array:
    """Return the (n, d, q) design of the mean, also of a free one; its first axis has length 1 if the rows share it."""
    if sample.design is not None:
        return sample.design
    groups, variables = np.nonzero(sample.free_means)
    selection = (np.arange(sample.dimension)[:, None] == variables)[None] * 1.0
    if sample.groups is None:
        return selection
    check_memory(24.0 * len(sample.groups) * selection.size, "the design of the groups' means", "fit each group alone")
    return selection * (sample.groups[:, None, None] == groups)


class FittedRows:
    """The (n, d) `residuals`, NaN where a value is missing, of rows with these `weights`.

    Row i has the covariance `covariance[row_index[i]]`, or `covariance` without an index. `design` is the (n, d, q)
    design times R, the root of the coefficients' covariance; a leading axis of length 1 is shared by all rows.
    """

    def __init__(
        self, residuals: Array, weights: Array, covariance: Array, row_index: Array | None, design: Array | None = None
    ) -> None:
        self.observed = ~np.isnan(residuals)
        is_complete, self.weights, self.row_index = self.observed.all(), weights, row_index
        self.residuals = residuals if is_complete else np.where(self.observed, residuals, 0)
        self.design, (self.frequencies, self.multipliers) = design, split_weights(weights)
        self.score_weights = self.frequencies * self.multipliers**2
        first, self.block_index = np.zeros(1, np.intp), np.zeros(len(residuals), np.intp)
        if row_index is not None or not is_complete:
            keys = np.packbits(self.observed, axis=1)
            first, self.block_index = group_rows(keys if row_index is None else np.column_stack([keys, row_index]))
        self._value_counts = self.observed[first].sum(axis=1)
        mask, d = self.observed[first], residuals.shape[1]
        check_memory(4.0 * residuals.itemsize * len(first) * d * d, "the residuals of each row", "fit fewer variables")
        self._padding = np.eye(d) * ~mask[:, :, None]
        matrices = covariance if row_index is None else covariance[row_index[first]]
        self._covariances = np.where(mask[:, :, None] & mask[:, None, :], matrices, self._padding)

    @cached_property
    def _precisions(self) -> Array:
        return invert_stack(self._covariances)[0] - self._padding

    def _split_rows(self, entries_per_row: int) -> Iterator[slice]:
        size = max(1, CHUNK_ENTRIES // entries_per_row)
        return (slice(start, start + size) for start in range(0, len(self.residuals), size))

    def _multiply(self, matrices: Array, vectors: Array) -> Array:
        """Return each row of `vectors` times the one of `matrices` that belongs to its block."""
        if len(matrices) == 1:
            return vectors @ matrices[0].T
        chunks = self._split_rows(matrices[0].size)
        return np.concatenate([np.matvec(matrices[self.block_index[rows]], vectors[rows]) for rows in chunks])

    def _apply_design_adjoint(self, vectors: Array) -> Array:
        assert self.design is not None
        return vectors @ self.design[0].conj() if len(self.design) == 1 else np.vecmat(vectors, self.design).conj()

    def standardize(self) -> Array:
        """Return each residual over its standard deviation."""
        return np.where(
            self.observed, self.residuals / np.sqrt(get_diagonal(self._covariances))[self.block_index], np.nan
        )

    def compute_condition_number(self) -> float:
        """Return the largest condition number of the correlation matrix that a row observes."""
        deviations = np.sqrt(get_diagonal(self._covariances))
        values = np.linalg.eigvalsh(self._covariances / deviations[:, :, None] / deviations[:, None, :])
        return float((values[:, -1] / values[:, 0]).max())

    def whiten(self) -> Array:
        """Return L⁻¹r for each row, with L the lower Cholesky factor of its observed covariance."""
        whitened = self._multiply(np.linalg.inv(np.linalg.cholesky(self._covariances)), self.residuals)
        return np.where(self.observed, whitened, np.nan)

    @cached_property
    def weighted_residuals(self) -> Array:
        """(n, d): K r."""
        return self._multiply(self._precisions, self.residuals)

    @cached_property
    def distances(self) -> Array:
        """(n,): the squared Mahalanobis distances rᴴK r."""
        return np.vecdot(self.residuals, self.weighted_residuals).real

    @cached_property
    def coefficient_scores(self) -> Array:
        """(n, q): RᴴZᴴK r. Row i moves the coefficients by R times its score."""
        return self._apply_design_adjoint(self.weighted_residuals)

    @cached_property
    def coefficient_sandwich(self) -> Array:
        """(q, q): the weighted sum of the outer products of `coefficient_scores`; near I for a correct model."""
        return self.coefficient_scores.T * self.score_weights @ self.coefficient_scores.conj()

    def apply_information(self, direction: Array) -> Array:
        """Return RᴴZᴴK Z R u of each row, times its multiplier, for the (q,) `direction` u."""
        assert self.design is not None
        means = np.broadcast_to(self.design @ direction, self.residuals.shape)
        return self._apply_design_adjoint(self._multiply(self._precisions, means)) * self.multipliers[:, None]

    def sum_score_products(self, jacobian: AffineModel, reml: bool, is_profiled: bool) -> Array:
        """Return the (p, p) scatter of the rows' gradients of log det Σ + rᴴK r with respect to θ.

        `reml` adds each row's share of the REML term. `is_profiled` adds its effect through the coefficients, which
        the observed information requires.
        """
        p, (_, d) = jacobian.parameter_count, self.residuals.shape
        if not p:
            return np.zeros((0, 0))
        basis = None if self.row_index is None else jacobian.compute_dense_basis()
        uses_design = self.design is not None and (reml or is_profiled)
        q = self.coefficient_scores.shape[1] if uses_design else 0

        def contract(matrices: Array, rows: slice) -> Array:
            """Return tr(M Bₖ) for the Hermitian M of each row."""
            if basis is None or self.row_index is None:
                return jacobian.apply_adjoint(matrices)
            return np.vecdot(basis[:, self.row_index[rows]].reshape(p, -1, d * d), matrices.reshape(-1, d * d)).real.T

        def compute_weighted_design(rows: slice) -> Array:
            assert self.design is not None
            return self._precisions[self.block_index[rows]] @ self.design[rows if len(self.design) > 1 else slice(1)]

        chunks = list(self._split_rows(d * max(d * (1 if basis is None else p), q)))
        coupling = np.zeros((q, p), self.residuals.dtype)
        for rows in chunks if is_profiled and q else ():
            weighted, index = self.weighted_residuals[rows] * self.weights[rows, None], self.row_index
            forms = jacobian.sum_bilinear_forms(
                compute_weighted_design(rows), weighted[:, :, None], None if index is None else index[rows]
            )
            coupling += forms[:, 0]
        scatter, total, mean = np.zeros((p, p)), np.zeros(p), np.zeros(p)
        for rows in chunks:
            weighted = self.weighted_residuals[rows]
            matrices = self._precisions[self.block_index[rows]] - weighted[:, :, None] * weighted[:, None, :].conj()
            if reml and q:
                design = compute_weighted_design(rows)
                matrices -= design @ conjugate_transpose(design)
            scores = contract(matrices, rows)
            if q:
                scores += 2 * (self.coefficient_scores[rows] @ coupling.conj()).real
            scatter += scores.T * self.score_weights[rows] @ scores
            total += self.score_weights[rows] @ scores
            mean += self.weights[rows] @ scores / self.weights.sum()
        # The scores sum to zero only along the directions that no constraint blocks.
        return scatter - np.outer(total, mean) - np.outer(mean, total - self.score_weights.sum() * mean)

    def compute_kurtosis(self) -> Kurtosis:
        """Return Mardia's kurtosis, extended to rows of different lengths.

        For m chi-square on k degrees of freedom, m² − 2(k + 2)m + k(k + 2) has mean 0 and variance 8k(k + 2). It is
        uncorrelated with the scores, so the estimation of Σ does not change its variance.
        """
        multiplicity = 1 + np.iscomplexobj(self.residuals)
        m, k = multiplicity * self.distances, multiplicity * self._value_counts[self.block_index]
        excess, expected = self.weights @ (m**2 - 2 * (k + 2) * m + k * (k + 2)), self.weights @ (k * (k + 2))
        return Kurtosis(float(1 + excess / expected), float(excess / np.sqrt(8 * self.score_weights @ (k * (k + 2)))))
