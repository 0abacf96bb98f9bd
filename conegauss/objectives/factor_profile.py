"""The likelihood of an exploratory factor model, minimised over the loadings in closed form."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conegauss.optimize import Objective, State
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import standardize

MIN_EIGENVALUE_GAP = 1e-12


class Spectrum(NamedTuple):
    """The eigenpairs of M = Ψ^(-1/2) R Ψ^(-1/2), descending. `factor_count` of the leading `rank` exceed 1."""

    uniquenesses: Array
    values: Array
    vectors: Array
    factor_count: int


class FactorProfile(Objective):
    """min over Λ of log det Σ + tr(Σ⁻¹R), with Σ = ΛΛᴴ + Ψ, as a function of the diagonal ψ > 0 of Ψ.

    With the eigenpairs (λ, w) of M split into those of the factors, t, and the others, m, it is
    Σ log ψᵢ + Σₜ (log λₜ + 1) + Σₘ λₘ. In x = log ψ, with Pₘ = wₘwₘᴴ and ∘ the entrywise product with a conjugate,
    the gradient is diag Σₘ (1 − λₘ) Pₘ, the Fisher matrix Σₘ Pₘ ∘ Σₘ Pₘ, and the Hessian

        Σₘ λₘPₘ ∘ Σₘ Pₘ + Σₜ Σₘ (λₘ − 1)(λₘ + λₜ)/(λₘ − λₜ) Pₘ ∘ Pₜ.
    """

    def __init__(self, correlation: Array, rank: int) -> None:
        self.correlation, self.rank, self.term_count = correlation, rank, len(correlation)

    def compute_spectrum(self, uniquenesses: Array) -> Spectrum:
        values, vectors = np.linalg.eigh(standardize(self.correlation, uniquenesses))
        return Spectrum(uniquenesses, values[::-1], vectors[:, ::-1], int(np.count_nonzero(values[-self.rank :] > 1)))

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        values, spectra = np.full(len(points), np.inf), np.empty(len(points), object)
        for index, point in enumerate(points):
            if point.min() > 0 and point.max() < np.inf:
                spectra[index] = spectrum = self.compute_spectrum(point)
                leading, others = np.split(spectrum.values, [spectrum.factor_count])
                values[index] = np.log(point).sum() + (np.log(leading) + 1).sum() + others.sum()
        return values, (spectra,)

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        gradients = np.array(
            [np.abs(vectors[:, k:]) ** 2 @ (1 - values[k:]) / shares for shares, values, vectors, k in state[0]]
        )
        return gradients, (state[0], gradients)

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        return np.array([self._compute_hessian(*parts) for parts in zip(*state, metric_weights, strict=True)])

    def _compute_hessian(self, spectrum: Spectrum, gradient: Array, metric_weight: float) -> Array:
        uniquenesses, values, vectors, count = spectrum
        others, other_values, leading_values = vectors[:, count:], values[count:], values[:count, None]
        projector = others @ others.conj().T
        hessian = (projector * projector.conj()).real
        if metric_weight < 1:
            correction = (others * (other_values - 1) @ others.conj().T) * projector.conj()
            gaps = np.maximum(leading_values - other_values, MIN_EIGENVALUE_GAP)
            weights = (1 - other_values) * (leading_values + other_values) / gaps
            for vector, row in zip(vectors.T, weights, strict=False):
                correction += (others * row @ others.conj().T) * np.outer(vector.conj(), vector)
            hessian += (1 - metric_weight) * correction.real
            hessian.flat[:: len(hessian) + 1] -= (1 - metric_weight) * gradient * uniquenesses
        return hessian / uniquenesses / uniquenesses[:, None]
