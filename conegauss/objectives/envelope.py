"""The convex envelope of the likelihood: a proof of global optimality, a lower bound and a good start.

With X = S^-½ Σ S^-½, L = log det S + Σ f(eigenvalues of X), where f(x) = log x + 1/x >= 1. A point below
L = log det S + d + discrepancy has no eigenvalue above the U > 1 with f(U) = 1 + discrepancy. On (0, U] the convex
envelope of f is f up to a point τ, and the tangent there beyond it.
"""

from collections.abc import Sequence
from math import exp, log

import numpy as np

from conegauss.approximations.target import INFLECTION, f, slope
from conegauss.optimize import Objective, State
from conegauss.structures import AffineModel
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.linalg import invert_lower, try_cholesky


def compute_eigenvalue_bound(discrepancy: float) -> float:
    """Return an upper bound on the root U > 1 of log U + 1/U = 1 + `discrepancy`."""
    discrepancy = min(max(discrepancy, 1e-12), 600.0)
    y = 1 + discrepancy
    for _ in range(6):
        y -= (y + exp(-y) - 1 - discrepancy) / (1 - exp(-y))
    return exp(y)


def compute_tangent_point(discrepancy: float, iterations: int = 12) -> float:
    """Return a lower bound on τ. With s = U/τ the tangent condition is τ = (s − 1)² / (s (s − 1 − log s))."""
    upper, tau = compute_eigenvalue_bound(discrepancy), 1.0
    if upper <= INFLECTION or discrepancy > 50:
        return INFLECTION if discrepancy <= 50 else 1.0
    for _ in range(iterations):
        s = upper / tau
        tau = min((s - 1) ** 2 / (s * (s - 1 - log(s))), INFLECTION)
    return tau


def is_below_tangent_point(covariance: Array, sample_covariance: Array, discrepancy: float) -> bool:
    """Return whether Σ ⪯ τS, which makes a point that satisfies the optimality conditions the global optimum."""
    return try_cholesky(compute_tangent_point(discrepancy) * (1 + 1e-12) * sample_covariance - covariance) is not None


class ConvexEnvelope(Objective):
    """Σ f(eigenvalues of X), with f continued by its tangent past `tau`."""

    def __init__(self, model: AffineModel, sample_covariance: Array, tau: float) -> None:
        factor = np.linalg.cholesky(sample_covariance)
        whitener = invert_lower(factor)
        self.tau, self.term_count = tau, model.dimension
        self.offset = whitener @ model.offset @ conjugate_transpose(whitener)
        self.basis = whitener @ model.compute_dense_basis() @ conjugate_transpose(whitener)

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        d = len(self.offset)
        matrices = self.offset + (points @ self.basis.reshape(-1, d * d)).reshape(-1, d, d)
        x, vectors = np.linalg.eigh(np.nan_to_num(matrices))
        clipped = np.clip(x, 1e-300, self.tau)
        values = (f(clipped) + slope(self.tau) * (x - clipped)).sum(axis=1)
        return np.where(x[:, 0] > 0, values, np.inf), (x, vectors)

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        x, vectors = state
        rotated = conjugate_transpose(vectors)[:, None] @ self.basis @ vectors[:, None]
        slopes = slope(np.minimum(x, self.tau))
        gradients = (rotated.diagonal(axis1=2, axis2=3).real @ slopes[:, :, None])[:, :, 0]
        return gradients, (x, rotated.reshape(*rotated.shape[:2], -1))

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        """The Hessian weighs each entry, in the eigenvectors of X, by a divided difference of the slope."""
        x, rotated = state
        a, b = x[:, :, None], x[:, None, :]
        low, high = np.minimum(a, self.tau), np.minimum(b, self.tau)
        fraction = np.divide(
            low - high, a - b, out=np.broadcast_to(a <= self.tau, (*x.shape, x.shape[1])) * 1.0, where=a != b
        )
        divided = fraction * (low + high - low * high) / (low * high) ** 2
        weights = divided + metric_weights[:, None, None] * (1 / (a * b) - divided)
        return ((rotated * weights.reshape(len(x), 1, -1)) @ conjugate_transpose(rotated)).real
