"""A likelihood in the factors of its semidefinite parameters, which need no constraint: G = LLᴴ and σ² = s²."""

from collections.abc import Sequence

import numpy as np

from conegauss.objectives.gaussian import Likelihood
from conegauss.optimize import Objective, State
from conegauss.structures import AffineModel
from conegauss.utils.arrays import Array, conjugate_transpose, symmetrize
from conegauss.utils.linalg import invert_lower

# The factor of a start keeps eigenvalues of at least this share of the largest, since a zero one would stay zero.
MIN_EIGENVALUE_SHARE = 1e-10


class FactoredLikelihood(Objective):
    """`likelihood` at θₖ = xᵀQₖx, where x = `start` gives `theta`.

    `blocks` lists the position of each unstructured G in θ, its model, and the lower factor of a matrix of its scale.
    Every other parameter is nonnegative. A singular G is a regular minimum in x, which Newton's method reaches without
    a conic subproblem. A stationary point in x need not be one in θ, so the result is only a start.
    """

    def __init__(
        self, likelihood: Likelihood, theta: Array, blocks: Sequence[tuple[slice, AffineModel, Array]]
    ) -> None:
        self.likelihood, self.term_count, p = likelihood, likelihood.term_count, len(theta)
        self.forms, self.start = np.zeros((p, p, p)), np.ones(p)
        self.forms[range(p), range(p), range(p)] = theta
        for part, effects, root in blocks:
            whitener = invert_lower(root)
            values, vectors = np.linalg.eigh(
                whitener @ effects.compute_matrix(theta[part]) @ conjugate_transpose(whitener)
            )
            # The smallest eigenvalue comes last, so that only the last column of L has to vanish.
            factor = (root @ vectors * np.sqrt(np.maximum(values, MIN_EIGENVALUE_SHARE * values[-1])))[:, ::-1]
            triangles = np.tril(effects.compute_dense_basis())
            products = (basis := factor @ triangles)[:, None] @ conjugate_transpose(basis)
            self.forms[part, part, part] = np.moveaxis(
                np.asarray(effects.estimate_parameters(symmetrize(products))), -1, 0
            )
            self.start[part] = triangles.trace(axis1=1, axis2=2).real

    def compute_parameters(self, points: Array) -> Array:
        """Return θ: (..., p) -> (..., p)."""
        return np.matvec(np.matvec(self.forms, points[..., None, :]), points)

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        values, state = self.likelihood.evaluate(self.compute_parameters(points), problem_indices)
        return values, (points, *state)

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        gradients, inner_state = self.likelihood.compute_gradients(state[1:])
        jacobians = 2 * np.matvec(self.forms, state[0][:, None])
        return np.vecmat(gradients, jacobians), (jacobians, gradients, *inner_state)

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        """The metric adds the magnitude of the second-order term, because the Jacobian loses rank at a singular G."""
        jacobians, gradients, *inner_state = state
        curvatures = 2 * (gradients @ self.forms.reshape(len(self.forms), -1)).reshape(jacobians.shape)
        if metric_weights.any():
            values, vectors = np.linalg.eigh(curvatures)
            curvatures -= 2 * metric_weights[:, None, None] * (vectors * np.minimum(values, 0)[:, None]) @ vectors.mT
        return (
            jacobians.mT @ self.likelihood.compute_hessians(tuple(inner_state), metric_weights) @ jacobians + curvatures
        )
