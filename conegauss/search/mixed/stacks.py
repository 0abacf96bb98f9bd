"""Starting points for an affine model whose rows have different covariances."""

import numpy as np

from conegauss.structures import AffineModel
from conegauss.structures.algebra.stacking import AffineSum
from conegauss.structures.algebra.starts import find_center, generate_starts, rescale_parameters
from conegauss.structures.mixed.groups import GroupedModel
from conegauss.utils.arrays import Array

RANDOM_LOG_SPREAD = 2.0


def find_stack_center(model: AffineModel, variances: Array) -> Array:
    """Unlike `find_center`, this does not mind a matrix that is singular only where nothing is observed."""
    if isinstance(model, GroupedModel):
        return model.stack.repeat(find_stack_center(model.models[0], variances))
    if isinstance(model, AffineSum):
        return np.concatenate([find_stack_center(term, variances / len(model.terms)) for term in model.terms])
    return find_center(model, variances)


def draw_stack_starts(model: AffineModel, covariance: Array, count: int, rng: np.random.Generator) -> Array:
    """Return (count, p) points, not always definite. Each group and each term of a sum has a random scale."""
    if isinstance(model, GroupedModel):
        return np.hstack([draw_stack_starts(inner, covariance, count, rng) for inner in model.models])
    if isinstance(model, AffineSum):
        return np.hstack([draw_stack_starts(term, covariance / len(model.terms), count, rng) for term in model.terms])
    points = generate_starts(model, covariance, count + 1, rng)[1:]
    factors = np.exp(RANDOM_LOG_SPREAD * rng.standard_normal((count, 1 + model.parameter_count)) - 0.5)
    if model.bounds is not None and not model.constraints:
        is_nonnegative = (model.bounds[0] == 0) & (model.bounds[1] == np.inf)
        points = np.where(is_nonnegative, factors[:, 1:] * points / factors[:, :1], points)
    return rescale_parameters(model, points, factors[:, 0])
