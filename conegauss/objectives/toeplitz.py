"""The likelihood of a small real Toeplitz model, from a few products of half-size matrices."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from conegauss.objectives.centrosymmetric import split_halves
from conegauss.objectives.gaussian import GaussianLikelihood
from conegauss.optimize import State
from conegauss.structures.toeplitz import ToeplitzModel
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import Operator

# Above this dimension the FFT is faster than products with the cosine basis.
MAX_COSINE_DIMENSION = 160
# Up to this many entries, the halves are formed by one product with a dense table.
MAX_TABLE_ENTRIES = 20_000


class _Tables(NamedTuple):
    vectors: Array  # (2, m, d): E₊ and E₋
    weights: Array  # (d, p): T
    near: Array  # (m, m): the lag of Σ[i, j]
    far: Array  # (m, m): the lag of Σ[i, d − 1 − j]
    halves: Array | None  # (p, 2m²): the halves of each basis matrix


class ToeplitzLikelihood(GaussianLikelihood):
    """The halves of `CentrosymmetricLikelihood` are E± diag(Tθ) E±ᵀ.

    With ωⱼ = π(j + ½)/d and xᵢ = i − (d − 1)/2, E₊ = √2 cos(xᵢωⱼ), E₋ = √2 sin(xᵢωⱼ), and T is the cosine transform.
    So the derivatives need only G = EᵀKE and R = Eᵀ(W − K)E: the gradient is −Tᵀ diag R, the Fisher matrix
    Tᵀ(G ∘ G)T, and the Hessian Tᵀ(G ∘ (G + 2R))T, each summed over the two halves.
    """

    def __init__(self, model: ToeplitzModel, covariances: Array) -> None:
        self.padding = model.dimension % 2
        averaged = (covariances + covariances[:, ::-1, ::-1]) / 2
        super().__init__(model, split_halves(averaged), -self.padding * np.log(2))
        self._tables = _build_tables(model.dimension, model.lag_count)

    def compute_matrices(self, points: Array) -> Array:
        tables = self._tables
        if tables.halves is None:
            halves = _expand_lags(points, self.model.dimension, tables.near, tables.far)
        else:
            halves = (points @ tables.halves).reshape(-1, 2, *tables.near.shape)
        if self.padding:
            halves[:, 1, -1, -1] = 1
        return halves

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        vectors, images = self._tables.vectors, state[0] @ self._tables.vectors
        forms = vectors.mT @ images
        residuals = images.mT @ (self.get_covariances(state[1]) @ images)
        residuals -= forms
        diagonals = residuals.diagonal(0, 2, 3)
        return -((diagonals[:, 0] + diagonals[:, 1]) @ self._tables.weights), (forms, residuals)

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        (forms, residuals), weights = state, self._tables.weights
        factors = 2 - 2 * (metric_weights.item() if len(forms) == 1 else metric_weights[:, None, None, None])
        products = residuals * factors
        products += forms
        products *= forms
        return weights.T @ (products[:, 0] + products[:, 1]) @ weights

    def make_hessian_operator(self, state: State, metric_weight: float) -> Operator:
        return self.compute_hessians(state, np.array([metric_weight]))[0].__matmul__


def _expand_lags(points: Array, d: int, near: Array, far: Array) -> Array:
    """(k, p) -> (k, 2, m, m): the halves of the Toeplitz matrices."""
    lags = np.zeros((len(points), d))
    lags[:, : points.shape[1]] = points
    near_values, far_values = lags.take(near, axis=1), lags.take(far, axis=1)
    halves = np.empty((len(points), 2, *near.shape))
    np.add(near_values, far_values, out=halves[:, 0])
    np.subtract(near_values, far_values, out=halves[:, 1])
    return halves


@lru_cache(maxsize=16)
def _build_tables(d: int, lag_count: int) -> _Tables:
    indices, frequencies = np.arange((d + 1) // 2), np.pi * (np.arange(d) + 0.5) / d
    phases = np.outer(indices - (d - 1) / 2, frequencies)
    weights = np.cos(np.outer(frequencies, np.arange(lag_count))) * (2 / d)
    weights[:, 0] /= 2
    near, far = np.abs(indices - indices[:, None]), d - 1 - indices - indices[:, None]
    is_small = 2 * near.size * lag_count <= MAX_TABLE_ENTRIES
    halves = _expand_lags(np.eye(lag_count), d, near, far).reshape(lag_count, -1) if is_small else None
    return _Tables(np.sqrt(2) * np.array([np.cos(phases), np.sin(phases)]), weights, near, far, halves)
