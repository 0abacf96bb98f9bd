"""Whether one fitted model is a special case of another, and whether it lies on that model's boundary."""

from collections.abc import Callable
from math import prod
from typing import NamedTuple

import numpy as np

from conegauss.structures import AffineModel, CovarianceModel, NonlinearModel
from conegauss.utils.arrays import Array, group_rows
from conegauss.utils.linalg import get_diagonal

# The limit on the entries of the dense Jacobian of the larger model.
MAX_JACOBIAN_ENTRIES = 2e7
# The largest error of a correlation that counts as zero. A nonlinear model may only approach its special case.
AFFINE_TOLERANCE, NONLINEAR_TOLERANCE = 1e-7, 1e-4
START_COUNT, MAX_EVALUATIONS = 4, 60
# The Jacobian has lost rank if its least singular value is below this fraction of that at the model's own estimate.
RANK_LOSS_RATIO = 0.02


class Projection(NamedTuple):
    """The `parameters` of the matrix nearest to a given one. `loses_rank`: some of them are not identified there."""

    parameters: Array
    is_exact: bool
    loses_rank: bool = False


def project_onto_model(
    get_covariance: Callable[[], Array],
    source: CovarianceModel,
    model: CovarianceModel,
    start: Array,
    observed: Array | None,
) -> Projection | None:
    """Fit `model` by least squares to those entries of a covariance of `source` that a row of `observed` holds.

    The result is None if it would cost too much.
    """
    d, row_index = model.dimension, source.row_index
    if isinstance(model, AffineModel) and model.is_unstructured and row_index is None and model.row_index is None:
        return Projection(model.extract_parameters(get_covariance()), True)
    observed = np.ones((1, d), bool) if observed is None else observed
    indices = [np.zeros(len(observed), int) if index is None else index for index in (row_index, model.row_index)]
    first, pair_index = group_rows(np.column_stack(indices))
    if max(model.parameter_count, 1) * max(len(first) * d * d, prod(model.matrix_shape)) > MAX_JACOBIAN_ENTRIES:
        return None
    distinct = group_rows(np.column_stack([pair_index, np.packbits(observed, axis=1)]))[0]
    mask = np.zeros((len(first), d, d), bool)
    np.logical_or.at(mask, pair_index[distinct], np.triu(observed[distinct, :, None] & observed[distinct, None, :]))
    matrices = get_covariance().reshape(-1, d, d)[indices[0][first]]
    deviations = np.sqrt(np.abs(get_diagonal(matrices)))
    units = (deviations[:, :, None] * deviations[:, None, :])[mask]

    def standardize(stack: Array) -> Array:
        """Return the selected entries of (..., m, d, d) matrices as real correlations."""
        entries = stack[..., mask] / units
        return np.concatenate([entries.real, entries.imag], axis=-1) if model.is_complex else entries

    def compute_residuals(theta: Array) -> Array:
        return standardize(model.compute_matrix(theta).reshape(-1, d, d)[indices[1][first]] - matrices)

    def compute_jacobian(theta: Array) -> Array:
        return standardize(
            model.linearize(theta).compute_dense_basis().reshape(len(theta), -1, d, d)[:, indices[1][first]]
        ).T

    if not len(start):
        return Projection(start, bool(np.abs(compute_residuals(start)).max() < AFFINE_TOLERANCE))
    jacobian = compute_jacobian(start)
    norms = np.linalg.norm(jacobian, axis=0)
    norms[norms == 0] = 1
    if model.is_affine:
        theta = start - np.linalg.lstsq(jacobian / norms, compute_residuals(start))[0] / norms
        return Projection(theta, bool(np.abs(compute_residuals(theta)).max() < AFFINE_TOLERANCE))

    from scipy.optimize import least_squares

    starts, bounds = [start], model.bounds or (-np.inf, np.inf)
    if isinstance(model, NonlinearModel):
        starts += list(model.generate_starts(matrices.mean(axis=0), START_COUNT, np.random.default_rng(0)))
    for point in starts:
        result = least_squares(
            compute_residuals, np.clip(point, *bounds), compute_jacobian, bounds, x_scale=1 / norms,
            ftol=1e-10, xtol=1e-12, gtol=1e-14, max_nfev=MAX_EVALUATIONS,
        )  # fmt: skip
        if np.abs(result.fun).max() < NONLINEAR_TOLERANCE:
            least, reference = (np.linalg.svdvals(matrix / norms)[-1] for matrix in (result.jac, jacobian))
            return Projection(result.x, True, bool(least < RANK_LOSS_RATIO * reference))
    return Projection(start, False)


def contains_design(larger: Array, smaller: Array) -> bool:
    """Return whether the columns of the (N, q) matrix `smaller` lie in the span of those of `larger`."""
    basis = np.linalg.qr(larger)[0]
    residuals = smaller - basis @ (basis.conj().T @ smaller)
    return bool((np.linalg.norm(residuals, axis=0) <= AFFINE_TOLERANCE * np.linalg.norm(smaller, axis=0)).all())
