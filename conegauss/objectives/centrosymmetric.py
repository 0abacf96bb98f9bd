"""The likelihood of a centrosymmetric model, in a quarter of the operations."""

import numpy as np

from conegauss.objectives.gaussian import GaussianLikelihood
from conegauss.optimize import State
from conegauss.structures import AffineModel
from conegauss.utils.arrays import Array

# Below this dimension the change of basis costs more than it saves.
MIN_CENTROSYMMETRIC_DIMENSION = 80


class CentrosymmetricLikelihood(GaussianLikelihood):
    """A real Σ with JΣJ = Σ is block diagonal on the even and the odd vectors, so L is a sum of two halves.

    With m = ⌈d/2⌉ the rows of U± are (eᵢ ± Jeᵢ)/√2, i < m, and the halves are U± Σ U±ᵀ. For odd d the last
    row of U₊ has length √2, which adds log 2 to L, and that of U₋ is zero, so its half is padded with a 1.
    """

    def __init__(self, model: AffineModel, covariances: Array) -> None:
        self.padding = model.dimension % 2
        averaged = (covariances + covariances[:, ::-1, ::-1]) / 2
        super().__init__(model, split_halves(averaged), -self.padding * np.log(2))

    def compute_matrices(self, points: Array) -> Array:
        halves = split_halves(self.model.compute_matrix(points))
        halves[:, 1, -1, -1] += self.padding
        return halves

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        residuals = self._join_halves(self.compute_residuals(state))
        return -self.model.linearize(state[2]).apply_adjoint(residuals), (
            self._join_halves(state[0]),
            residuals,
            state[2],
        )

    def _join_halves(self, halves: Array) -> Array:
        """Return U₊ᵀ M₊ U₊ + U₋ᵀ M₋ U₋: (k, 2, m, m) -> (k, d, d)."""
        d, m = self.model.dimension, halves.shape[-1]
        whole = np.empty((len(halves), d, d))
        whole[:, :m, :m] = (halves[:, 0] + halves[:, 1]) / 2
        whole[:, :m, ::-1][:, :, :m] = (halves[:, 0] - halves[:, 1]) / 2
        if self.padding:
            whole[:, :m, m - 1] = halves[:, 0, :, -1]
            whole[:, m - 1, :m] = halves[:, 0, -1]
            whole[:, m - 1, m - 1 :] = halves[:, 0, -1, ::-1]
            whole[:, m - 1, m - 1] *= 2
        whole[:, m:] = whole[:, : d - m][:, ::-1, ::-1]
        return whole


def split_halves(matrices: Array) -> Array:
    """(k, d, d) -> (k, 2, m, m), for matrices with JMJ = M."""
    m = (matrices.shape[-1] + 1) // 2
    near, far = matrices[:, :m, :m], matrices[:, :m, ::-1][:, :, :m]
    return np.stack([near + far, near - far], axis=1)
