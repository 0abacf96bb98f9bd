"""The likelihood of complete data, which form one sample block."""

from collections.abc import Sequence

import numpy as np

from conegauss.optimize import Objective, State
from conegauss.structures import CovarianceModel
from conegauss.utils.arrays import Array, conjugate_transpose, symmetrize
from conegauss.utils.linalg import Operator, get_diagonal, invert_stack

# The first trial step of a nonlinear model changes log Σ by at most about this much for each eigenvalue.
MAX_NONLINEAR_STEP = 2.0


class Likelihood(Objective):
    """A function of Σ(θ), with the Fisher matrix as its metric."""

    def __init__(self, model: CovarianceModel) -> None:
        self.model, self.term_count = model, model.dimension
        if not model.is_affine:
            self.max_step_norm = MAX_NONLINEAR_STEP * model.dimension**0.5


class GaussianLikelihood(Likelihood):
    """L = log det Σ + tr(Σ⁻¹S) + `constant` for an affine model, for each S of the stack `covariances`.

    With K = Σ⁻¹ and W = KSK, the gradient is tr((K − W)Bₖ), the Fisher matrix tr(K Bₖ K Bₗ) and the Hessian
    tr(K Bₖ (2W − K) Bₗ). S is never inverted.
    """

    def __init__(self, model: CovarianceModel, covariances: Array, constant: float = 0.0) -> None:
        super().__init__(model)
        self.covariances, self.constant = covariances, constant

    def compute_matrices(self, points: Array) -> Array:
        """Return Σ at each point, in the layout of `covariances`: whole, or as a stack of its diagonal blocks."""
        return self.model.compute_matrix(points)

    def get_covariances(self, problem_indices: Sequence[int] | Array) -> Array:
        """Return S of each problem, or the only one."""
        return self.covariances if len(self.covariances) == 1 else self.covariances.take(problem_indices, axis=0)

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        precisions, log_dets = invert_stack(self.compute_matrices(points))
        covariances = self.get_covariances(problem_indices)
        traces = np.vecdot(covariances.reshape(len(covariances), -1), precisions.reshape(len(points), -1))
        return log_dets + traces.real + self.constant, (precisions, np.asarray(problem_indices), points)

    def compute_residuals(self, state: State) -> Array:
        """Return W − K."""
        precisions, problem_indices, _ = state
        residuals = precisions @ self.get_covariances(problem_indices) @ precisions
        residuals -= precisions
        return residuals

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        residuals = self.compute_residuals(state)
        return -self.model.linearize(state[2]).apply_adjoint(residuals), (state[0], residuals, state[2])

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        return self.model.linearize(state[2]).compute_gram(state[0], compute_right_factors(state, metric_weights))

    def make_hessian_operator(self, state: State, metric_weight: float) -> Operator:
        precision, right = state[0][0], compute_right_factors(state, np.array([metric_weight]))[0]
        jacobian = self.model.linearize(state[2][0])
        return lambda step: jacobian.apply_adjoint(symmetrize(precision @ jacobian.apply(step) @ right))

    def make_preconditioner(self, point: Array) -> Operator:
        return self.model.linearize(point).make_fisher_inverse(self.model.compute_matrix(point))

    def compute_scales(self, point: Array) -> Array:
        return self.model.compute_scales(get_diagonal(self.model.compute_matrix(point)))


class CorrelationLikelihood(GaussianLikelihood):
    """Where the data's variances are small, the minima and the valleys that lead to them are nearly singular."""

    has_retraction = True

    def retract(self, points: Array, steps: Array) -> Array:
        """Return the correlation matrix of (I + A)Σ(I + A), with AΣ + ΣA = Δ.

        A congruence rotates the small eigenvectors of Σ without changing their eigenvalues to second order.
        """
        model = self.model.linearize(points)
        values, vectors = np.linalg.eigh(model.compute_matrix(points))
        change = conjugate_transpose(vectors) @ model.apply(steps) @ vectors
        roots = vectors + vectors @ (change / (values[:, :, None] + values[:, None, :]))
        result = model.estimate_parameters(roots * values[:, None, :] @ conjugate_transpose(roots))
        assert result is not None
        return result


class NonlinearGaussianLikelihood(GaussianLikelihood):
    """Each point has its own Jacobian, and the Hessian gains tr((K − W) ∂²Σ)."""

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        residuals, jacobians = self.compute_residuals(state), np.array([self.model.linearize(x) for x in state[2]])
        gradients = [-jacobian.apply_adjoint(residual) for jacobian, residual in zip(jacobians, residuals, strict=True)]
        return np.array(gradients), (state[0], residuals, state[2], jacobians)

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        hessians, right_factors = [], compute_right_factors(state, metric_weights)
        for precision, residual, point, jacobian, right, weight in zip(
            *state, right_factors, metric_weights, strict=True
        ):
            second_order = (1 - weight) * self.model.contract_hessian(point, residual) if weight < 1 else 0
            hessians.append(jacobian.compute_gram(precision, right) - second_order)
        return np.array(hessians)


def compute_right_factors(state: State, metric_weights: Array) -> Array:
    """Return Q of the curvature tr(K Bₖ Q Bₗ)."""
    precisions, residuals = state[:2]
    if len(metric_weights) == 1:
        return precisions if (weight := metric_weights.item()) == 1 else precisions + (2 - 2 * weight) * residuals
    return precisions if metric_weights.min() == 1 else precisions + (2 - 2 * metric_weights)[:, None, None] * residuals
