"""The likelihood of a large real pattern with a narrow band, in O(d²) operations for a fixed bandwidth."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import lapack

from conegauss.objectives.gaussian import GaussianLikelihood, compute_right_factors
from conegauss.optimize import State
from conegauss.structures.entries import EntryModel
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import Operator

# Dense products are as fast below this dimension, or above this ratio of the bandwidth to it.
MIN_BANDED_DIMENSION, MAX_BANDWIDTH_RATIO = 150, 0.1
# The rows of one matrix product.
BLOCK_SIZE = 24

# The rows of a diagonal block, the columns that the band adds before it, and all columns of the band in those rows.
type Block = tuple[slice, slice, slice]


def find_bandwidth(model: EntryModel) -> int | None:
    """Return the bandwidth if `BandedLikelihood` applies to `model` and is the faster, and otherwise None."""
    d = model.dimension
    if d < MIN_BANDED_DIMENSION or model.is_complex or model.has_offset:
        return None
    bandwidth = int((np.arange(d) - model.free.argmax(axis=1)).max())
    return bandwidth if bandwidth <= MAX_BANDWIDTH_RATIO * d else None


class BandedLikelihood(GaussianLikelihood):
    """Products with K are solves with the banded Cholesky factor, and a Hessian product is formed on the band only.

    Banded matrices are stored in full arrays, of which only the blocks that meet the band are read.
    """

    has_fast_hessian_operator = True

    def __init__(self, model: EntryModel, covariances: Array, bandwidth: int) -> None:
        super().__init__(model, covariances)
        self.bandwidth, (self.rows, self.columns), d = bandwidth, model.indices, model.dimension
        self.is_diagonal, size = self.rows == self.columns, max(BLOCK_SIZE, bandwidth)
        self.blocks: list[Block] = []
        for start in range(0, d, size):
            rows = slice(start, min(start + size, d))
            self.blocks.append((rows, slice(max(start - bandwidth, 0), start), self._widen(rows)))

    def _widen(self, indices: slice) -> slice:
        return slice(max(indices.start - self.bandwidth, 0), min(indices.stop + self.bandwidth, self.model.dimension))

    def _fill_band(self, matrix: Array, entries: Array) -> Array:
        matrix[self.rows, self.columns] = matrix[self.columns, self.rows] = entries
        return matrix

    def _factorize(self, point: Array) -> tuple[float, list[tuple[Array, Array]]]:
        """Return log det Σ or inf; and for Σ = LLᵀ, the inverse of each diagonal block of L and the part before it."""
        packed = np.zeros((self.bandwidth + 1, self.model.dimension), order="F")
        packed[self.columns - self.rows, self.rows] = point
        packed, failed = lapack.dpbtrf(packed, lower=1, overwrite_ab=1)
        if failed or not (log_det := 2 * float(np.log(packed[0]).sum())) < np.inf:
            return np.inf, []
        parts = []
        for rows, before, _ in self.blocks:
            columns = np.arange(before.start, rows.stop)
            lags, width = np.arange(rows.start, rows.stop)[:, None] - columns, before.stop - before.start
            panel = packed[lags.clip(0, self.bandwidth), columns] * ((lags >= 0) & (lags <= self.bandwidth))
            parts.append((lapack.dtrtri(panel[:, width:], lower=1)[0], panel[:, :width]))
        return log_det, parts

    def _solve(self, parts: list[tuple[Array, Array]], matrix: Array) -> Array:
        """Overwrite `matrix` with K times it, by block forward and back substitution."""
        steps, bandwidth = list(zip(self.blocks, parts, strict=True)), self.bandwidth
        for (rows, before, _), (inverse, panel) in steps:
            matrix[rows][:bandwidth] -= panel[:bandwidth] @ matrix[before]
            matrix[rows] = inverse @ matrix[rows]
        for (rows, before, _), (inverse, panel) in reversed(steps):
            matrix[rows] = inverse.T @ matrix[rows]
            matrix[before] -= panel[:bandwidth].T @ matrix[rows][:bandwidth]
        return matrix

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        d, count = self.model.dimension, len(points)
        values, precisions, factors = np.empty(count), np.zeros((count, d, d)), np.empty(count, object)
        for k, (point, precision) in enumerate(zip(points, precisions, strict=True)):
            values[k], factors[k] = self._factorize(point)
            if factors[k]:
                np.fill_diagonal(precision, 1)
                values[k] += np.vdot(self._solve(factors[k], precision), self.get_covariances([problem_indices[k]])[0])
        return values, (precisions, np.asarray(problem_indices), points, factors)

    def compute_residuals(self, state: State) -> Array:
        residuals = np.empty_like(state[0])
        for residual, precision, index, _, parts in zip(residuals, *state, strict=True):
            residual[:] = self._solve(parts, self.get_covariances([index])[0].copy()).T
            self._solve(parts, residual)
            residual -= precision
        return residuals

    def make_hessian_operator(self, state: State, metric_weight: float) -> Operator:
        precision, right = state[0][0], compute_right_factors(state, np.array([metric_weight]))[0]
        change, half, product = np.zeros(precision.shape), np.empty(precision.shape), np.empty(precision.shape)
        weights = np.where(self.is_diagonal, 0.5, 1.0)

        def apply(step: Array) -> Array:
            self._fill_band(change, step)
            for rows, _, band in self.blocks:
                np.matmul(change[rows, band], precision[band], out=half[rows])
            for rows, _, band in self.blocks:
                product[band, rows] = right[band] @ half[:, rows]
            return weights * (product[self.rows, self.columns] + product[self.columns, self.rows])

        return apply

    def make_preconditioner(self, point: Array) -> Operator:
        """Return the Fisher inverse of the unstructured model, G ↦ ΣGΣ, on the pattern."""
        shape, weights = self.model.matrix_shape, np.where(self.is_diagonal, 1.0, 0.5)
        covariance, change, product = self._fill_band(np.zeros(shape), point), np.zeros(shape), np.empty(shape)
        blocks = [(rows, band, self._widen(band)) for rows, _, band in self.blocks]

        def solve(gradient: Array) -> Array:
            self._fill_band(change, gradient * weights)
            for rows, band, wide in blocks:
                product[rows, band] = covariance[rows, band] @ change[band, wide] @ covariance[wide, band]
            return product[self.rows, self.columns]

        return solve
