"""The likelihood of complete data for Σ = Z G Zᴴ + Ψ with a diagonal Ψ, in O(d²q) operations by Woodbury's identity."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conegauss.data.sample import Sample
from conegauss.objectives.gaussian import Likelihood
from conegauss.optimize import State
from conegauss.structures import CovarianceModel
from conegauss.structures.algebra.diagonal import VarianceModel
from conegauss.structures.algebra.stacking import AffineSum
from conegauss.structures.mixed.random_effects import RandomEffectsModel
from conegauss.utils.arrays import Array, conjugate_transpose, symmetrize
from conegauss.utils.linalg import get_diagonal, invert_stack

# Below this many variables, or this many for each effect, dense products are as fast.
MIN_DIMENSION, MIN_VARIABLES_PER_EFFECT = 48, 4
# The identity cancels too many digits if Ψ holds less than this share of a variance.
MIN_UNIQUE_SHARE = 1e-4
EM_ITERATIONS = 3


class _Factors(NamedTuple):
    """K = diag(`precisions`) − U diag(`shrinkage`) Uᴴ for the `vectors` U. `products` is S U."""

    precisions: Array
    vectors: Array
    shrinkage: Array
    products: Array


class WoodburyLikelihood(Likelihood):
    """L = log det Σ + tr(Σ⁻¹S), for the sum of the `effects` and the `variances` of a model."""

    def __init__(self, model: AffineSum, covariance: Array, effects_first: bool) -> None:
        super().__init__(model)
        order = slice(None, None, 1 if effects_first else -1)
        self.effects: RandomEffectsModel
        self.variances: VarianceModel
        self.effects, self.variances = model.terms[order]  # type: ignore[assignment]
        self.effect_slice, self.variance_slice = model.slices[order]
        self.covariance = covariance

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        values, factors = np.empty(len(points)), np.empty(len(points), object)
        for k, point in enumerate(points):
            values[k], factors[k] = self._factorize(point)
        return values, (factors,)

    def _factorize(self, theta: Array) -> tuple[float, _Factors | Array | None]:
        """Return L, and the factors of K or else K itself."""
        loadings, effect_covariance = (
            self.effects.loadings,
            self.effects.effects.compute_matrix(theta[self.effect_slice]),
        )
        unique = np.broadcast_to(theta[self.variance_slice], len(loadings))
        if not (unique > MIN_UNIQUE_SHARE * np.abs(np.vecdot(loadings, loadings @ effect_covariance))).all():
            precisions, log_dets = invert_stack(self.model.compute_matrix(theta)[None])
            return log_dets[0] + np.vdot(self.covariance, precisions[0]).real, precisions[0]
        roots = unique[:, None] ** -0.5
        orthogonal, upper = np.linalg.qr(loadings * roots)
        eigenvalues, eigenvectors = np.linalg.eigh(upper @ effect_covariance @ conjugate_transpose(upper))
        if not eigenvalues[0] > -1:
            return np.inf, None
        vectors, shrinkage = orthogonal @ eigenvectors * roots, eigenvalues / (1 + eigenvalues)
        products = self.covariance @ vectors
        trace = get_diagonal(self.covariance) @ (1 / unique) - shrinkage @ np.vecdot(vectors.T, products.T).real
        value = np.log(unique).sum() + np.log1p(eigenvalues).sum() + trace
        return value, _Factors(1 / unique, vectors, shrinkage, products)

    def _expand(self, factors: _Factors | Array) -> tuple[Array, Array]:
        """Return K and W = KSK."""
        if not isinstance(factors, _Factors):
            return factors, factors @ self.covariance @ factors
        precisions, vectors, shrinkage, products = factors
        shrunk = vectors * shrinkage
        precision = -shrunk @ conjugate_transpose(vectors)
        precision.flat[:: len(precision) + 1] += precisions
        partner = precisions[:, None] * products - shrunk @ (conjugate_transpose(vectors) @ products) / 2
        weighted = self.covariance * precisions
        weighted *= precisions[:, None]
        weighted -= np.hstack([partner, shrunk]) @ conjugate_transpose(np.hstack([shrunk, partner]))
        return precision, weighted

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        gradients, pairs = np.empty((len(state[0]), self.model.parameter_count)), np.empty(len(state[0]), object)
        for k, factors in enumerate(state[0]):
            precision, residual = pairs[k] = self._expand(factors)
            residual -= precision
            gradients[k, self.effect_slice] = -self.effects.apply_adjoint(residual)
            gradients[k, self.variance_slice] = -self.variances.apply_adjoint(residual)
        return gradients, (pairs,)

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        """tr(K Bₖ Q Bₗ), with Q as in `GaussianLikelihood`. Between G and Ψⱼⱼ it is row j of KZ times that of QZ."""
        loadings, effects, first, second = (
            self.effects.loadings,
            self.effects.effects,
            self.effect_slice,
            self.variance_slice,
        )
        hessians = np.empty((len(metric_weights), self.model.parameter_count, self.model.parameter_count))
        for hessian, (precision, residual), weight in zip(hessians, state[0], metric_weights.tolist(), strict=True):
            partner = precision if weight == 1 else precision + (2 - 2 * weight) * residual
            left, right = precision @ loadings, partner @ loadings
            hessian[first, first] = effects.compute_gram(*(conjugate_transpose(loadings) @ x for x in (left, right)))
            hessian[second, second] = self.variances.compute_gram(precision, partner)
            cross = effects.apply_adjoint(symmetrize(right[:, :, None].conj() * left[:, None, :]))
            hessian[second, first] = cross if self.variances.parameter_count > 1 else cross.sum(axis=0)
            hessian[first, second] = hessian[second, first].T
        return hessians

    def estimate_components(self, variances: Array) -> tuple[Array, Array]:
        """Return a definite G and the diagonal of Ψ, from a few steps of the EM algorithm."""
        loadings, unique, effect_covariance = self.effects.loadings, variances / 2, None
        for _ in range(EM_ITERATIONS):
            weighted = conjugate_transpose(loadings / unique[:, None])
            information = weighted @ loadings
            # The first step has a flat prior on the effects.
            if effect_covariance is not None:
                information = information + np.linalg.pinv(effect_covariance, hermitian=True)
            posterior = np.linalg.pinv(information, hermitian=True)
            gains = posterior @ weighted
            products = self.covariance @ conjugate_transpose(gains)
            effect_covariance = symmetrize(gains @ products + posterior)
            explained = np.vecdot(loadings, 2 * products - loadings @ effect_covariance).real
            unique = np.maximum(get_diagonal(self.covariance) - explained, 10 * MIN_UNIQUE_SHARE * variances)
        assert effect_covariance is not None
        return effect_covariance, unique


def build_woodbury_likelihood(sample: Sample, model: CovarianceModel) -> WoodburyLikelihood | None:
    """Return the likelihood, or None unless `model` is random effects of low rank plus `Diagonal` or `Identity`."""
    if sample.covariance is None or not isinstance(model, AffineSum) or len(model.terms) != 2:
        return None
    effects_first = isinstance(model.terms[0], RandomEffectsModel)
    effects, variances = model.terms[:: 1 if effects_first else -1]
    if not (
        isinstance(effects, RandomEffectsModel) and isinstance(variances, VarianceModel) and effects.parameter_count
    ):
        return None
    is_large = model.dimension >= max(MIN_DIMENSION, MIN_VARIABLES_PER_EFFECT * effects.effects.dimension)
    return WoodburyLikelihood(model, sample.covariance, effects_first) if is_large else None
