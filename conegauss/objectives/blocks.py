"""The likelihood as a weighted sum over sample blocks, with a linear mean, by maximum likelihood or REML."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conegauss.data.blocks import SampleBlocks, make_summation_matrix
from conegauss.objectives.gaussian import Likelihood
from conegauss.optimize import State
from conegauss.structures import AffineModel, CovarianceModel
from conegauss.utils.arrays import Array, conjugate_transpose, symmetrize
from conegauss.utils.linalg import Operator, invert_lower, invert_stack, try_cholesky


class Regression(NamedTuple):
    """The generalised least-squares fit at one Σ. With A = Σᵢ ZᵢᴴKᵢZᵢ, `covariance_root` is R with R Rᴴ = A⁻¹."""

    precisions: Array  # (G, d, d): K of each block, padded with zeros
    weighted_residuals: Array  # (C, d): K r of each regression row
    weighted_design: Array  # (C, d, q): K Z R
    covariance_root: Array
    coefficients: Array


class BlockDerivatives(NamedTuple):
    """The gradient with respect to a block's covariance is `expected − observed`."""

    regression: Regression
    jacobian: AffineModel
    observed: Array  # (G, d, d): Σ K r rᴴ K
    expected: Array  # (G, d, d): the weight times K, less `projected`
    projected: Array | float  # (G, d, d): Σ K Z A⁻¹ ZᴴK under REML, else 0
    matrix_gradient: Array  # of the model's matrix shape


class BlockLikelihood(Likelihood):
    """−2/n times the log-likelihood less its constant, with the mean at its generalised least-squares value.

    That is (Σᵢ log det Σᵢ + Σᵢ rᵢᴴ Kᵢ rᵢ) / n, plus log det A / n under REML, where Σᵢ is the submatrix that row i
    observes and Kᵢ its inverse. Only those submatrices need be positive definite.
    """

    def __init__(self, model: CovarianceModel, blocks: SampleBlocks, reml: bool) -> None:
        super().__init__(model)
        self.blocks, self.reml = blocks, reml
        self.mask = blocks.observed_mask[:, :, None] & blocks.observed_mask[:, None, :]
        self.padding = np.eye(model.dimension) * ~blocks.observed_mask[:, :, None]
        self._block_sums = make_summation_matrix(blocks.block_index, len(self.mask))
        index = blocks.matrix_index
        self._matrix_sums = None if index is None else make_summation_matrix(index, model.matrix_shape[0])
        self._row_matrix_index = None if index is None else index[blocks.block_index]

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        values, regressions = np.empty(len(points)), np.empty(len(points), object)
        for k, point in enumerate(points):
            values[k], regressions[k] = self.regress(self.model.compute_matrix(point))
        return values, (regressions, points)

    def regress(self, covariance: Array) -> tuple[float, Regression | None]:
        """Return the objective and the regression at any `covariance`, which need not belong to the model."""
        blocks, q = self.blocks, len(self.blocks.coefficient_origin)
        covariances = covariance if covariance.ndim == 2 else covariance[blocks.matrix_index]
        precisions, log_dets = invert_stack(np.where(self.mask, covariances, self.padding))
        if not log_dets.max() < np.inf:
            return np.inf, None
        precisions -= self.padding
        row_precisions = precisions[blocks.block_index]
        residuals, design = np.matvec(row_precisions, blocks.responses), row_precisions @ blocks.design
        total = blocks.weights @ log_dets + np.vdot(blocks.scatter, precisions) + np.vdot(blocks.responses, residuals)
        root, change = np.empty((0, 0)), np.empty(0)
        if q:
            transposed = conjugate_transpose(blocks.design.reshape(-1, q))
            if (factor := try_cholesky(transposed @ design.reshape(-1, q))) is None:
                return np.inf, None
            root = conjugate_transpose(invert_lower(factor))
            score = conjugate_transpose(root) @ (transposed @ residuals.ravel())
            design = (design.reshape(-1, q) @ root).reshape(design.shape)
            residuals, change, root = residuals - design @ score, root @ score, blocks.coefficient_basis @ root
            total -= np.vdot(score, score) + (2 * np.linalg.slogdet(root)[1] if self.reml else 0)
        coefficients = blocks.coefficient_origin + blocks.coefficient_basis @ change
        return float(total.real) / blocks.total_weight, Regression(precisions, residuals, design, root, coefficients)

    def _sum_by_block(self, matrices: Array) -> Array:
        return (self._block_sums @ matrices.reshape(len(matrices), self.mask[0].size)).reshape(self.mask.shape)

    def differentiate(self, regression: Regression, jacobian: AffineModel) -> BlockDerivatives:
        precisions, residuals, design = regression[:3]
        observed = precisions @ self.blocks.scatter @ precisions
        observed += self._sum_by_block(residuals[:, :, None] * residuals[:, None, :].conj())
        projected = self._sum_by_block(design @ conjugate_transpose(design)) if self.reml else 0.0
        expected = self.blocks.weights[:, None, None] * precisions - projected
        gradients = (expected - observed).reshape(len(expected), -1)
        gradient = gradients.sum(axis=0) if self._matrix_sums is None else self._matrix_sums @ gradients
        gradient = gradient.reshape(self.model.matrix_shape) / self.blocks.total_weight
        return BlockDerivatives(regression, jacobian, observed, expected, projected, gradient)

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        derivatives = np.empty(len(state[0]), object)
        for k, (regression, point) in enumerate(zip(*state, strict=True)):
            derivatives[k] = self.differentiate(regression, self.model.linearize(point))
        gradients = [part.jacobian.apply_adjoint(part.matrix_gradient) for part in derivatives]
        return np.array(gradients), (derivatives, state[1])

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        hessians = []
        for derivatives, point, weight in zip(*state, metric_weights.tolist(), strict=True):
            hessians.append(self.compute_linearized_hessian(derivatives, weight))
            if weight < 1 and not self.model.is_affine:
                hessians[-1] += (1 - weight) * self.model.contract_hessian(point, derivatives.matrix_gradient)
        return np.array(hessians)

    def compute_linearized_hessian(self, derivatives: BlockDerivatives, metric_weight: float) -> Array:
        """With P = K − KZA⁻¹ZᴴK over all rows, the Hessian is 2 rᴴK Bₖ P Bₗ K r less the Fisher matrix.

        The Fisher matrix is tr(K Bₖ K Bₗ), or tr(P Bₖ P Bₗ) under REML. The term in ∂²Σ is left out.
        """
        (precisions, residuals, design, *_), jacobian, observed, expected, projected, _ = derivatives
        observed_weight, fisher_weight = 2 - 2 * metric_weight, 2 * metric_weight - 1
        right = observed_weight * observed + fisher_weight * (expected - projected)
        total = jacobian.sum_grams(precisions, right, self.blocks.matrix_index)
        if design.size and observed_weight:
            total -= observed_weight * self._sum_squared_forms(jacobian, design, residuals[:, :, None])
        if design.size and self.reml:
            total += fisher_weight * self._sum_squared_forms(jacobian, design, design)
        return total / self.blocks.total_weight

    def make_hessian_operator(self, state: State, metric_weight: float) -> Operator:
        """The product with `compute_linearized_hessian`, for an affine model with one matrix."""
        (precisions, residuals, design, *_), jacobian, observed, expected, projected, _ = state[0][0]
        observed_weight, fisher_weight = 2 - 2 * metric_weight, 2 * metric_weight - 1
        right = observed_weight * observed + fisher_weight * (expected - projected)
        forms = (
            [(-observed_weight, residuals[:, :, None]), *[(fisher_weight, design)] * self.reml] if design.size else []
        )

        def apply(step: Array) -> Array:
            change = jacobian.apply(step)
            total = (precisions @ change @ right).sum(axis=0)
            for weight, columns in forms:
                form = np.tensordot(design.conj(), change @ columns, ([0, 1], [0, 1]))
                total += weight * np.tensordot(design @ form, columns.conj(), ([0, 2], [0, 2]))
            return jacobian.apply_adjoint(symmetrize(total)) / self.blocks.total_weight

        return apply

    def _sum_squared_forms(self, jacobian: AffineModel, left: Array, right: Array) -> Array:
        """Return Re tr(Tₖᴴ Tₗ), for Tₖ = Σ_c left_cᴴ Bₖ right_c."""
        forms = jacobian.sum_bilinear_forms(left, right, self._row_matrix_index)
        forms = forms.reshape(left.shape[2] * right.shape[2], jacobian.parameter_count)
        return (conjugate_transpose(forms) @ forms).real
