"""The `SpectralModel` of a first-order point, from a dense basis or from Gram matrices."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from conegauss.proofs.likelihood import (
    ROUNDING_FACTOR,
    SINGULARITY_TOLERANCE,
    AffineLikelihood,
    Expansion,
    combine,
    compute_eigenvalues,
)
from conegauss.proofs.spectral import SpectralModel
from conegauss.structures import AffineModel
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.linalg import get_diagonal, invert_lower, standardize, try_cholesky

# Covers the rounding error of a matrix-free Fisher inverse.
FISHER_INVERSE_MARGIN = 10.0
# Past this many operations, nuclear norms are bounded by Frobenius norms.
MAX_NUCLEAR_NORM_COST = 1e7


class FirstOrderPoint(NamedTuple):
    """A homogeneous `point` (1, θ), and one row of `cuts` for each active constraint, times its dual.

    `cuts @ y >= 0` on the feasible set, and the sum of `cuts[:, 1:]` is close to the gradient of L.
    """

    point: Array
    value: float
    cuts: Array


def _compute_constraint_curvature(rows: Array, nuclear_norms: Array, error: float) -> Array | None:
    """Return C = Σ aaᵀ/‖Ã‖, since 0 <= aᵀx = tr(ÃΔ) <= ‖Ã‖r gives aᵀx >= (aᵀx)²/(‖Ã‖r), in the nuclear norm."""
    return rows.T / (nuclear_norms * (1 + 1e-3) + error) @ rows if len(rows) else None


def _sum_complementarity(estimate: FirstOrderPoint) -> float:
    return float(np.abs(estimate.cuts @ estimate.point).sum())


class DenseModel(NamedTuple):
    """`expansion` is at the estimate, in the parameters x of `spectral`; θ = θ̂ + `axes` @ x."""

    spectral: SpectralModel
    expansion: Expansion
    axes: Array


def build_dense_model(likelihood: AffineLikelihood, estimate: FirstOrderPoint) -> DenseModel | None:
    """Return the model at `estimate`, or None if Σ is singular there or the basis is dependent.

    The basis is orthonormalised by a QR factorisation, which does not square the condition number of Σ.
    """
    expansion = likelihood.expand(estimate.point[None])
    if not expansion.is_definite[0]:
        return None
    pairs = list(zip(likelihood.stacks, expansion.stacks, strict=True))
    rows = np.hstack(
        [(e.directions[0] * np.sqrt(b.weights)[:, None, None]).reshape(len(b.basis) - 1, -1) for b, e in pairs]
    )
    triangle = np.linalg.qr((np.hstack([rows.real, rows.imag]) if np.iscomplexobj(rows) else rows).T, mode="r")
    if len(triangle) < len(rows) or not triangle.diagonal().all():
        return None
    whitener = invert_lower(triangle.T)
    stacks = tuple(e._replace(directions=combine(whitener, e.directions[0])[None]) for _, e in pairs)
    expansion = Expansion(likelihood, stacks)
    # Whitening Bₖ commits an error of about ε‖Bₖ‖/λmin(Σ), which the orthonormalisation then combines.
    squares = sum((b.errors[1:] / e.eigenvalues[0, :, 0]) ** 2 @ b.weights for b, e in pairs)
    error = np.linalg.norm(np.abs(whitener) @ np.sqrt(squares))
    error += max((np.abs(estimate.point) @ b.errors / e.eigenvalues[0, :, 0]).max() for b, e in pairs)
    error += likelihood.unit_error * (expansion.condition[0] + likelihood.condition)
    ratios, mean = np.maximum(expansion.ratios[0], 0), expansion.mean_terms
    mean_term = 0.0 if mean is None else float(mean.value[0])
    error *= 1 + ratios.max() + mean_term
    gradient, cuts = np.add(*expansion.compute_gradients())[0], estimate.cuts[:, 1:] @ whitener.T
    nuclear_norms = np.zeros(len(cuts))
    for block, stack in zip(likelihood.stacks, stacks, strict=True):
        nuclear_norms += np.abs(compute_eigenvalues(combine(cuts, stack.directions[0]))).sum(axis=2) @ block.weights
    spectral = SpectralModel(
        eigenvalues=ratios,
        weights=likelihood.weights,
        gram=expansion.compute_gram(ratios)[0],
        constraint_curvature=_compute_constraint_curvature(cuts, nuclear_norms, error),
        residual_norm=float(np.linalg.norm(gradient - cuts.sum(axis=0))),
        complementarity=_sum_complementarity(estimate),
        rounding_error=float(error),
        mean_term=mean_term,
        reml_weight=likelihood.reml_weight,
        mean_gram=None if mean is None else mean.gram[0],
        complete_order=likelihood.complete_order,
    )
    return DenseModel(spectral, expansion, whitener.T)


def build_gram_model(
    model: AffineModel, covariance: Array, sample_covariance: Array, estimate: FirstOrderPoint, use_gram: bool
) -> SpectralModel | None:
    """Return the model of one sample block without a dense basis, or None if a factorisation fails.

    Without `use_gram` no p x p matrix is formed: the model must have a Fisher inverse, which is then an upper bound.
    """
    d, variances = model.dimension, get_diagonal(covariance)
    values, vectors = np.linalg.eigh(standardize(covariance, variances))
    if not values[0] > SINGULARITY_TOLERANCE * values[-1]:
        return None
    whitener = vectors / np.sqrt(values) / np.sqrt(variances)[:, None]
    whitened = conjugate_transpose(whitener) @ sample_covariance @ whitener
    ratios = np.maximum(np.linalg.eigvalsh(whitened), 0)
    precision, weighted = (whitener @ middle @ conjugate_transpose(whitener) for middle in (np.eye(d), whitened))
    gradient, cuts = model.apply_adjoint(precision - weighted), estimate.cuts[:, 1:]
    residual, unit_error = gradient - cuts.sum(axis=0), ROUNDING_FACTOR * d * (1 + ratios[-1])
    complementarity, error = _sum_complementarity(estimate), unit_error * values[-1] / values[0]
    if not use_gram:
        norm = FISHER_INVERSE_MARGIN * np.sqrt(abs(residual @ model.make_fisher_inverse(covariance)(residual)))
        return SpectralModel(ratios, np.ones(d), None, None, norm, complementarity, error)
    fisher, gram = model.compute_gram(precision, precision), model.compute_gram(precision, weighted)
    if (factor := try_cholesky(fisher)) is None:
        return None
    inverse = lapack.dtrtri(factor, lower=1)[0]
    # A Gram form has an error of about ε‖Bₖ‖‖Bₗ‖‖K‖², where ‖Bₖ‖ <= λmax √Fₖₖ. Whitening the parameters combines them.
    error += unit_error * (values[-1] / values[0]) ** 2 * (inverse**2).sum(axis=0) @ fisher.diagonal()
    cuts = cuts @ inverse.T
    nuclear_norms = np.sqrt(d) * np.linalg.norm(cuts, axis=1)
    if 0 < len(cuts) * d**3 <= MAX_NUCLEAR_NORM_COST:
        normals = conjugate_transpose(whitener) @ model.apply(cuts @ inverse) @ whitener
        nuclear_norms = np.abs(np.linalg.eigvalsh(normals)).sum(axis=1)
    curvature, norm = _compute_constraint_curvature(cuts, nuclear_norms, error), np.linalg.norm(inverse @ residual)
    return SpectralModel(ratios, np.ones(d), inverse @ gram @ inverse.T, curvature, float(norm), complementarity, error)
