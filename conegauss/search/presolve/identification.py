"""Changes of the parameters that leave Σ, or the likelihood of the observed values, unchanged."""

from collections.abc import Iterable, Iterator
from math import prod

import numpy as np
from scipy import linalg

from conegauss.objectives import BlockLikelihood
from conegauss.structures import AffineModel, CovarianceModel, DenseModel, NonlinearModel
from conegauss.utils.arrays import Array, draw_standard_normal
from conegauss.utils.linalg import get_diagonal, standardize, try_cholesky

# The curvature added along a null direction is the square of this: enough to factorise, too little to slow a step.
NULL_SPACE_WEIGHT = 1e-2
# Above this many entries, a basis that is not explicit already is examined through its Gram matrix.
MAX_BASIS_ENTRIES = 10**6
# The eigenvalues of a Gram matrix with a unit diagonal that count as zero.
NULL_EIGENVALUE = 1e-12
GENERIC_POINT_COUNT, GENERIC_RANK = 3, 8


def draw_generic_points(model: NonlinearModel, variances: Array) -> Iterator[Array]:
    """Yield parameters of about these `variances`. The Jacobian has its largest rank at almost every point."""
    rng, d = np.random.default_rng(0), model.dimension
    noise = draw_standard_normal(rng, (d, min(d, GENERIC_RANK)), model.is_complex)
    covariance = noise @ noise.conj().T / noise.shape[1] + np.eye(d) / 2
    covariance = standardize(covariance, get_diagonal(covariance) / variances)
    starts = model.clip_to_bounds(model.generate_starts(covariance, GENERIC_POINT_COUNT + 1, rng))
    # The first start is a valid point, but may be a special one.
    for point in [*(starts[0] + starts[1:]) / 2, starts[0]]:
        if np.isfinite(model.compute_matrix(point)).all():
            yield point


def select_fewest(candidates: Iterable[Array]) -> Array:
    """Return the shortest of several lists of directions. An empty one ends the search."""
    lists = []
    for directions in candidates:
        lists.append(directions)
        if not len(directions):
            break
    return min(lists, key=len, default=np.empty((0, 0)))


def _find_gram_null_space(jacobian: AffineModel, variances: Array) -> Array:
    weights = np.broadcast_to(np.diag(1 / variances).astype(jacobian.dtype), jacobian.matrix_shape)
    gram = jacobian.compute_gram(weights, weights)
    squares = np.where(gram.diagonal() > 0, gram.diagonal(), 1)
    gram = np.nan_to_num(standardize(gram, squares))
    if try_cholesky(gram - NULL_EIGENVALUE * np.eye(len(gram))) is not None:
        return np.empty((0, len(gram)))
    values, vectors = np.linalg.eigh(gram)
    null_space = vectors[:, values < NULL_EIGENVALUE].T
    return np.where(np.abs(null_space) > NULL_EIGENVALUE**0.5, null_space, 0) / np.sqrt(squares)


def find_null_directions(model: CovarianceModel, variances: Array | None = None) -> Array:
    """Return (k, p) changes of the parameters that leave Σ unchanged; for a nonlinear model, at a generic point.

    A nonlinear or large model is examined in the units of `variances`, and any other whatever the units.
    """
    size, variances = model.parameter_count, np.ones(model.dimension) if variances is None else variances
    if model.has_independent_basis or not size:
        return np.empty((0, size))
    if isinstance(model, NonlinearModel):
        points = draw_generic_points(model, variances)
        return select_fewest(_find_gram_null_space(model.linearize(point), variances) for point in points)
    assert isinstance(model, AffineModel)
    if not isinstance(model, DenseModel) and size * prod(model.matrix_shape) > MAX_BASIS_ENTRIES:
        return _find_gram_null_space(model, variances)
    entries = model.compute_dense_basis().reshape(size, -1)
    entries = np.hstack([entries.real, entries.imag]) if model.is_complex else entries
    entries, weights = entries[:, entries.any(axis=0)], np.ones(size)
    for _ in range(2):
        norms = np.abs(entries).max(axis=1, initial=0)
        norms[norms == 0] = 1
        entries, weights = entries / norms[:, None], weights / norms
        entries /= np.abs(entries).max(axis=0)
    gram = entries @ entries.T
    if try_cholesky(gram - 1e-10 * np.diag(gram.diagonal())) is not None:
        return np.empty((0, size))
    left, values, _ = np.linalg.svd(entries, full_matrices=entries.shape[1] < size)
    null_space = left[:, np.count_nonzero(values > 1e-13 * values.max(initial=0)) :].T
    return np.where(np.abs(null_space) > 1e-12, null_space, 0) * weights


def make_null_space_regularizer(model: CovarianceModel, variances: Array) -> Array | None:
    """Return rows whose Gram matrix, added to a Hessian, fixes the directions that leave Σ unchanged."""
    if not len(directions := find_null_directions(model, variances)):
        return None
    scales = model.compute_scales(variances)
    return NULL_SPACE_WEIGHT * np.linalg.qr((directions / scales).T)[0].T / scales


def find_unobserved_directions(
    likelihood: BlockLikelihood, jacobian: AffineModel, variances: Array, null_space: Array | None
) -> Array:
    """Return (k, p) changes of Σ about which these rows have no information, though complete rows would."""
    covariance, precision = (
        np.broadcast_to(np.diag(v).astype(jacobian.dtype), jacobian.matrix_shape) for v in (variances, 1 / variances)
    )
    regularizer, regression = 0 if null_space is None else null_space.T @ null_space, likelihood.regress(covariance)[1]
    assert regression is not None
    complete = jacobian.compute_gram(precision, precision) / np.prod(jacobian.matrix_shape[:-2]) + regularizer
    observed = likelihood.compute_linearized_hessian(likelihood.differentiate(regression, jacobian), 1.0) + regularizer
    if (
        try_cholesky(observed - 1e-10 * complete) is not None
        or try_cholesky(complete - 1e-6 * np.diag(complete.diagonal())) is None
    ):
        return np.empty((0, len(complete)))
    values, vectors = linalg.eigh(observed, complete)
    return vectors[:, values < 1e-9].T
