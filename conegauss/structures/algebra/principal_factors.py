"""The exploratory factor model where its factors are well separated from the noise, in O(d² rank) for each step."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.linalg import get_lapack_funcs

from conegauss.utils.arrays import Array
from conegauss.utils.linalg import solve_cholesky, try_cholesky

# The root-mean-square error that remains in log ψ, and the largest in an eigenvector.
TOLERANCE = 1e-9
# Below this unique share of a variance, the likelihood often has other minima.
MIN_UNIQUENESS = 0.01
# Up to this order the steps use the Hessian, which is then cheap and far from diagonal; above it, only its diagonal.
MAX_NEWTON_ORDER = 150
FIXED_POINT_ITERATIONS, MAX_ITERATIONS = 2, 18
# Products with M − I in each iteration, with and without the Hessian.
NEWTON_POWER, DIAGONAL_POWER = 6, 2
# The Hessian is kept once a step is shorter than this.
MAX_REUSE_STEP = 0.02


class PrincipalFactors(NamedTuple):
    """Λ and Ψ of a correlation matrix. If `objective` is not None, they are a local minimum with that value."""

    loadings: Array
    uniquenesses: Array
    objective: float | None
    iterations: int


def compute_loadings(values: Array, vectors: Array, uniquenesses: Array, min_excess: float = 0.0) -> Array:
    """Return the best Λ for Ψ, from the leading eigenvalues and eigenvectors of M = Ψ^(-1/2) S Ψ^(-1/2)."""
    return np.sqrt(uniquenesses)[:, None] * vectors * np.sqrt(np.maximum(values - 1, min_excess))


@lru_cache(maxsize=8)
def _get_initial_subspace(d: int, rank: int) -> Array:
    return np.random.default_rng(0).standard_normal((d, rank))


def iterate_principal_factors(correlation: Array, rank: int, min_excess: float) -> PrincipalFactors:
    """Alternate subspace iteration on M − I with steps in log ψ, until both converge or `MAX_ITERATIONS`.

    The other eigenvalues of M cluster around 1, so the subspace converges in time only if those of the factors are
    well separated from them. Steps with a definite matrix converge only to a local minimum. An unconverged result
    gives each factor an eigenvalue of at least 1 + `min_excess`.
    """
    d, is_complex = len(correlation), np.iscomplexobj(correlation)
    factorize, expand, diagonalize = get_lapack_funcs(
        ["geqrf", "orgqr", "heev" if is_complex else "syev"], [correlation]
    )
    is_small, factor, step_norm = d <= MAX_NEWTON_ORDER, None, np.inf
    uniquenesses, image, shifted = np.full(d, 0.5), _get_initial_subspace(d, rank), correlation

    def multiply(block: Array) -> Array:
        return shifted @ block if is_small else scales * (correlation @ (scales * block)) - block

    for iteration in range(1, MAX_ITERATIONS + 1):
        scales = uniquenesses[:, None] ** -0.5
        if is_small:
            shifted = correlation * (scales * scales.T)
            shifted.ravel()[:: d + 1] -= 1
        for _ in range((NEWTON_POWER if is_small else DIAGONAL_POWER) - 1):
            image = multiply(image)
        basis = expand(*factorize(image)[:2])[0]
        image = multiply(basis)
        excess, rotation, _ = diagonalize(basis.conj().T @ image)
        vectors, image = basis @ rotation, image @ rotation
        squares = (vectors * vectors.conj()).real
        gradient = 1 - 1 / uniquenesses + squares @ excess
        if iteration <= FIXED_POINT_ITERATIONS:
            uniquenesses = np.maximum(uniquenesses * (1 - gradient), MIN_UNIQUENESS).clip(max=1)
            continue
        if not excess[0] > min_excess:
            break
        if is_small and step_norm > MAX_REUSE_STEP:
            factor = try_cholesky(_approximate_hessian(shifted, excess, vectors, gradient))
            if factor is None:
                break
        step = gradient / (1 - squares.sum(axis=1)) ** 2 if factor is None else solve_cholesky(factor, gradient)
        step_norm = np.abs(step).max()
        if step @ step < d * TOLERANCE**2 and np.abs(image / excess - vectors).max() < TOLERANCE:
            objective = np.log(uniquenesses).sum() + (1 / uniquenesses).sum() + (np.log1p(excess) - excess).sum()
            loadings = compute_loadings(excess + 1, vectors, uniquenesses)
            return PrincipalFactors(loadings, uniquenesses, float(objective), iteration)
        updated = uniquenesses * (1 - step / max(1, 1.5 * step_norm))
        if iteration == MAX_ITERATIONS or not updated.min() > MIN_UNIQUENESS:
            break
        uniquenesses = updated
    return PrincipalFactors(
        compute_loadings(excess + 1, vectors, uniquenesses, min_excess), uniquenesses, None, iteration
    )


def _approximate_hessian(shifted: Array, excess: Array, vectors: Array, gradient: Array) -> Array:
    """Return the Hessian of `FactorProfile` in relative changes of ψ, to third order in the other λₘ − 1."""
    adjoint, stride = vectors.conj().T, len(vectors) + 1
    projector = -vectors @ adjoint
    projector.ravel()[::stride] += 1
    residual = shifted - vectors * excess @ adjoint
    square, weights = residual @ residual, 2 * (excess + 1) / excess**2
    hessian = projector * projector.conj() + residual * (projector - vectors * (1 + 2 / excess) @ adjoint).conj()
    hessian -= square * (vectors * weights @ adjoint).conj()
    hessian -= square @ residual * (vectors * (weights / excess) @ adjoint).conj()
    hessian.ravel()[::stride] -= gradient
    return hessian.real
