"""Starting points for a model that is part of another, and the change of its scale."""

import numpy as np

from conegauss.structures.affine import AffineModel
from conegauss.structures.base import CovarianceModel
from conegauss.structures.dense import DenseModel
from conegauss.structures.nonlinear import NonlinearModel
from conegauss.utils.arrays import Array, conjugate_transpose, draw_standard_normal
from conegauss.utils.linalg import get_diagonal, invert_stack

# A start for an affine model dominates this share of the model's center, in the Loewner order.
MIN_CENTER_SHARE = 0.02
SHRINK_FACTOR, MAX_SHRINK_STEPS = 0.7, 20


def get_variances(covariance: Array) -> Array:
    """Return the diagonal of a sample covariance, with the mean in place of entries that are not positive."""
    variances = get_diagonal(covariance)
    return np.where(variances > 0, variances, np.abs(variances).mean() or 1.0)


def is_definite(matrices: Array) -> bool:
    return bool(invert_stack(matrices.reshape(-1, *matrices.shape[-2:]))[1].max() < np.inf)


def get_scale_exponents(model: CovarianceModel) -> Array | None:
    """Return e with Σ(cᵉθ) = cΣ(θ) for all c > 0, or None if `model` has no free scale."""
    if isinstance(model, AffineModel):
        has_scale = model.parameter_count and not model.has_offset
        return np.ones(model.parameter_count) if has_scale else None
    return model.scale_exponents if isinstance(model, NonlinearModel) else None


def rescale_parameters(model: CovarianceModel, points: Array, factors: Array) -> Array:
    """Return (k, p) `points` with Σ multiplied by (k,) `factors`, or unchanged if `model` has no free scale."""
    exponents = get_scale_exponents(model)
    return points if exponents is None else points * factors[:, None] ** exponents


def generate_starts(model: CovarianceModel, covariance: Array, count: int, rng: np.random.Generator) -> Array:
    """Return (count, p) points with a semidefinite Σ. The first resembles `covariance`, and the others are random."""
    if isinstance(model, NonlinearModel):
        return model.generate_starts(covariance, count, rng)
    assert isinstance(model, AffineModel)
    if not model.parameter_count:
        return np.empty((count, 0))
    variances = get_variances(covariance)
    center, targets = find_center(model, variances), _draw_targets(covariance, variances, count, rng)
    points = model.estimate_parameters(targets)
    points = _project_matrices(model, targets, variances) if points is None else points
    points = points if model.bounds is None else np.clip(points, *model.bounds)
    floor = MIN_CENTER_SHARE * model.compute_matrix(center) - 1e-9 * np.diag(variances)
    for point in points:
        point += MIN_CENTER_SHARE * (center - point)
        for _ in range(MAX_SHRINK_STEPS):
            is_feasible = all(constraint.compute_margin(point) >= 0 for constraint in model.constraints)
            if is_feasible and is_definite(model.compute_matrix(point) - floor):
                break
            point[:] = center + SHRINK_FACTOR * (point - center)
        else:
            point[:] = center
    return points


def compute_term_scales(model: CovarianceModel, variances: Array) -> Array:
    return model.compute_scales(variances) if model.parameter_count else np.empty(0)


def find_center(model: AffineModel, variances: Array) -> Array:
    """Return θ with about these `variances`, whose Σ is definite or at least semidefinite if that is easily found."""
    if not model.parameter_count:
        return np.empty(0)
    if (center := model.find_interior_point(variances)) is not None:
        return center
    if isinstance(model, DenseModel) and (shares := model.sum_semidefinite_terms(variances)).any():
        return shares
    center = _project_matrices(model, np.diag(variances)[None], variances)[0]
    return center if model.bounds is None else np.clip(center, *model.bounds)


def _project_matrices(model: AffineModel, targets: Array, variances: Array) -> Array:
    """Return the (k, p) least-squares fits to (k, d, d) `targets`, in units where `variances` are 1."""
    weights = np.broadcast_to(np.diag(1 / variances).astype(model.dtype), model.matrix_shape)
    gram = model.compute_gram(weights, weights)
    products = np.array([model.apply_adjoint((x - model.offset) / np.outer(variances, variances)) for x in targets])
    norms = np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), 1))
    return np.linalg.lstsq(gram / np.outer(norms, norms), (products / norms).T, 1e-10)[0].T / norms


def _draw_targets(covariance: Array, variances: Array, count: int, rng: np.random.Generator) -> Array:
    """Return `covariance`, then random matrices of random rank with about the same variances."""
    if count == 1:
        return covariance[None]
    d = len(covariance)
    ranks = rng.integers(1, d + 2, count - 1)[:, None, None]
    noise = draw_standard_normal(rng, (count - 1, d, d + 1), np.iscomplexobj(covariance)) * (np.arange(d + 1) < ranks)
    noise *= np.sqrt(variances[:, None] / ranks)
    return np.concatenate([covariance[None], noise @ conjugate_transpose(noise)])
