"""The second-order condition from an augmented Lagrangian that is stiff across the active set."""

from collections.abc import Sequence

import numpy as np
from scipy import linalg

from conegauss.composite.program import Evaluation, Iterate, Multipliers
from conegauss.composite.scaling import compute_scalings
from conegauss.composite.systems import NewtonSystem
from conegauss.composite.trust_region import ProjectedModel
from conegauss.optimize.curvature import estimate_least_eigenpair
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import Operator, standardize

# The error of the least curvature is of the order 1/σ.
DIRECT_SIGMA, ITERATIVE_SIGMA = 1e6, 1e4
# The scalars are eliminated by giving them almost no length.
SCALAR_METRIC_WEIGHT = 1e-9
MIN_ITERATIVE_SIZE = 10


def compute_least_curvature(evaluation: Evaluation, duals: Sequence[Array]) -> tuple[float, Array]:
    """Return the least ratio of the Lagrangian's Hessian to the metric along the active set, and its direction."""
    program, sigma = evaluation.program, DIRECT_SIGMA if evaluation.program.is_direct else ITERATIVE_SIGMA
    system = NewtonSystem(Iterate(evaluation, Multipliers(duals, compute_scalings(evaluation), sigma)), 0.0)
    free, direction = np.flatnonzero(is_free := ProjectedModel(system).is_free), np.zeros(program.size)
    if not len(free):
        return np.inf, direction
    weights = np.where(np.arange(program.size) < program.model.parameter_count, 1, SCALAR_METRIC_WEIGHT)
    scales = system.diagonal[free] ** -0.5

    def restrict(operator: Operator, factors: Array) -> Operator:
        def apply(columns: Array) -> Array:
            steps = np.zeros((columns.shape[1], program.size))
            steps[:, free] = columns.T * factors
            return np.array([operator(step)[free] * factors for step in steps]).T

        return apply

    hessian = restrict(system.apply_hessian, scales)
    metric = restrict(lambda step: weights * system.apply_base_metric(step), scales)
    if program.is_direct or len(free) < MIN_ITERATIVE_SIZE:
        dense_metric = metric(np.eye(len(free)))
        diagonal = np.where(dense_metric.diagonal() > 0, dense_metric.diagonal(), 1)
        # A direction that leaves Σ unchanged has no curvature to compare.
        values, vectors = np.linalg.eigh(standardize(dense_metric, diagonal))
        if not (is_regular := values > 1e-12 * values[-1]).any():
            return np.inf, direction
        basis = vectors[:, is_regular] / np.sqrt(np.outer(diagonal, values[is_regular]))
        values, vectors = linalg.eigh(basis.T @ hessian(basis), subset_by_index=(0, 0), check_finite=False)
        value, vector = float(values[0]), basis @ vectors[:, 0]
    else:
        precondition = restrict(system.make_preconditioner(is_free), 1 / scales)
        value, vector = estimate_least_eigenpair(hessian, metric, precondition, len(free))
    direction[free] = vector * scales
    return np.inf if value > sigma / 100 and program.terms else value, direction
