"""The likelihood of rows with many patterns of missing values, from the missing blocks of one precision matrix."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from conegauss.data.blocks import SampleBlocks
from conegauss.data.sample import Sample
from conegauss.objectives.blocks import BlockLikelihood
from conegauss.objectives.gaussian import Likelihood
from conegauss.optimize import State
from conegauss.structures import AffineModel, CovarianceModel
from conegauss.utils.arrays import Array, symmetrize
from conegauss.utils.linalg import Operator, get_diagonal, invert_stack, solve_cholesky, try_cholesky

# `BlockLikelihood` is as fast with fewer patterns or variables, more rows for each pattern, or more missing values.
MIN_PATTERNS, MIN_DIMENSION, MAX_ROWS_PER_PATTERN, MAX_MISSING_FRACTION = 100, 16, 4, 0.5
# The Kᵢ are differences of terms of the size of K, so they lose the digits of the largest Kⱼⱼ Σⱼⱼ.
MAX_VARIANCE_INFLATION = 1e4
# The Hessian of `BlockLikelihood` costs as much as d² times this many products with a vector.
PRODUCTS_PER_ENTRY = 0.04
# Up to this many parameters for each variable, the preconditioner factorises the Fisher matrix.
MAX_FACTORIZED_RATIO = 4


def has_few_parameters(model: CovarianceModel) -> bool:
    """Return whether the Hessian of `PatternLikelihood` is cheapest as its products with the unit vectors."""
    return model.parameter_count <= PRODUCTS_PER_ENTRY * model.dimension**2


def has_many_patterns(sample: Sample, blocks: SampleBlocks) -> bool:
    """Return whether `PatternLikelihood` applies to these data, and is the faster."""
    if sample.rows is None or sample.reml or not (sample.design is sample.groups is blocks.matrix_index is None):
        return False
    count = len(blocks.weights)
    is_large = count >= MIN_PATTERNS and sample.dimension >= MIN_DIMENSION
    if not is_large or len(sample.rows) > MAX_ROWS_PER_PATTERN * count or not blocks.pair_counts.all():
        return False
    # `blocks` has removed the rounding error of a constant column, which the rows still hold.
    return bool(
        get_diagonal(blocks.pairwise_covariance).all() and 1 - blocks.observed_mask.mean() <= MAX_MISSING_FRACTION
    )


class _Evaluation(NamedTuple):
    precision: Array
    conditionals: list[Array]  # the Cᵢ, as one stack for each number of missing values
    block_diagonal: sparse.csr_array  # the Cᵢ, acting on all missing values in the order of the rows
    correction: Array  # K Σ wᵢCᵢ
    information: Array  # A = Σ wᵢKᵢ
    mean_covariance: Array | None  # A⁻¹, if the mean is estimated
    scores: Array  # (n, d): Kᵢrᵢ


class _Derivatives(NamedTuple):
    evaluation: _Evaluation
    jacobian: AffineModel
    matrix_gradient: Array


class PatternLikelihood(Likelihood):
    """The value of `BlockLikelihood` with a free or zero mean, in O(d² + m³) for a row with m missing values.

    With K = Σ⁻¹, let Cᵢ be the inverse of K's block on the values that row i misses, padded with zeros. The padded
    inverse of the observed block of Σ is Kᵢ = K − KCᵢK, and its log-determinant is log det Σ − log det Cᵢ.
    Where Σ is ill-conditioned or not positive definite, `BlockLikelihood` evaluates the point.
    """

    def __init__(self, model: CovarianceModel, sample: Sample, blocks: SampleBlocks) -> None:
        super().__init__(model)
        assert sample.rows is not None
        self.blocks, self.estimates_mean, d = blocks, sample.estimates_mean, model.dimension
        self.has_fast_hessian_operator = model.is_affine
        order = np.isnan(sample.rows).sum(axis=1).argsort(kind="stable")
        rows = sample.rows[order] - (blocks.coefficient_origin if sample.estimates_mean else 0)
        self.weights = np.ones(len(rows)) if sample.weights is None else sample.weights[order]
        self.observed, self.rows = ~np.isnan(rows), np.nan_to_num(rows)
        self.missing_indices, counts = np.flatnonzero(~self.observed), d - self.observed.sum(axis=1)
        # For each number m of missing values: the rows' weights, and (k, m, m) flat indices of their blocks.
        self.buckets: list[tuple[Array, Array]] = []
        columns, starts = [], counts.cumsum() - counts
        for count in np.unique(counts[counts > 0]):
            positions = starts[counts == count, None] + np.arange(count)
            variables = self.missing_indices[positions] % d
            self.buckets.append((self.weights[counts == count], variables[:, :, None] * d + variables[:, None, :]))
            columns.append(positions.repeat(count, axis=0).ravel())
        self._sparsity = np.concatenate(columns), np.append(0, counts.repeat(counts).cumsum())
        entries = np.concatenate([indices.ravel() for _, indices in self.buckets])
        pointers, shape = np.arange(len(entries) + 1), (d * d, len(entries))
        self._weighted_sums = sparse.csc_array((self.weights.repeat(counts**2), entries, pointers), shape)

    @cached_property
    def general(self) -> BlockLikelihood:
        return BlockLikelihood(self.model, self.blocks, False)

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        values, evaluations = np.empty(len(points)), np.empty(len(points), object)
        for k, point in enumerate(points):
            covariance = self.model.compute_matrix(point)
            values[k], evaluations[k] = self._evaluate_matrix(covariance) or self.general.regress(covariance)
        return values, (evaluations, points)

    def _evaluate_matrix(self, covariance: Array) -> tuple[float, _Evaluation] | None:
        (precision,), (log_det,) = invert_stack(covariance[None])
        if not (
            log_det < np.inf and (get_diagonal(precision) * get_diagonal(covariance)).max() < MAX_VARIANCE_INFLATION
        ):
            return None
        n, conditionals, total = self.blocks.total_weight, [], 0.0
        for weights, indices in self.buckets:
            inverses, log_dets = invert_stack(precision.take(indices))
            conditionals.append(inverses)
            total += weights @ log_dets
        entries = np.concatenate([part.ravel() for part in conditionals])
        block_diagonal = sparse.csr_array((entries, *self._sparsity), (len(self.missing_indices),) * 2)
        correction = precision @ (self._weighted_sums @ entries).reshape(precision.shape)
        information, mean_covariance = symmetrize(n * precision - correction @ precision), None
        if self.estimates_mean:
            (mean_covariance,), (information_log_det,) = invert_stack(information[None])
            if not information_log_det < np.inf:
                return None
        evaluation = _Evaluation(
            precision, conditionals, block_diagonal, correction, information, mean_covariance, self.rows
        )
        scores = self._apply_projection(evaluation, self.rows)
        total += self.weights @ np.vecdot(self.rows, scores).real
        return float(log_det + total / n), evaluation._replace(scores=scores)

    def _apply_precisions(self, evaluation: _Evaluation, rows: Array) -> Array:
        """Return Kᵢyᵢ for the (n, d) `rows` yᵢ."""
        images, filled = rows @ evaluation.precision.T, rows.copy()
        filled.reshape(-1)[self.missing_indices] -= evaluation.block_diagonal @ images.take(self.missing_indices)
        return filled @ evaluation.precision.T

    def _apply_projection(self, evaluation: _Evaluation, rows: Array) -> Array:
        """Return Kᵢ(yᵢ − μ), where μ is the generalised least-squares mean of the yᵢ if the mean is estimated."""
        images = self._apply_precisions(evaluation, rows)
        if evaluation.mean_covariance is None:
            return images
        return self._apply_precisions(evaluation, rows - evaluation.mean_covariance @ (self.weights @ images))

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        derivatives = np.empty(len(state[0]), object)
        for k, (evaluation, point) in enumerate(zip(*state, strict=True)):
            jacobian = self.model.linearize(point)
            if isinstance(evaluation, _Evaluation):
                observed = evaluation.scores.T * self.weights @ evaluation.scores.conj()
                gradient = (evaluation.information - observed) / self.blocks.total_weight
                derivatives[k] = _Derivatives(evaluation, jacobian, gradient)
            else:
                derivatives[k] = self.general.differentiate(evaluation, jacobian)
        gradients = [part.jacobian.apply_adjoint(part.matrix_gradient) for part in derivatives]
        return np.array(gradients), (derivatives, state[1])

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        size, hessians = self.model.parameter_count, []
        for k, weight in enumerate(metric_weights.tolist()):
            derivatives, points = member = tuple(part[k : k + 1] for part in state)
            if isinstance(derivatives[0], _Derivatives):
                if has_few_parameters(self.model):
                    columns = np.array(list(map(self.make_hessian_operator(member, weight), np.eye(size))))
                    hessians.append(symmetrize(columns))
                    if weight < 1 and not self.model.is_affine:
                        hessians[-1] += (1 - weight) * self.model.contract_hessian(
                            points[0], derivatives[0].matrix_gradient
                        )
                    continue
                member = self.general.compute_gradient(points[0])[1]
            hessians.append(self.general.compute_hessians(member, metric_weights[k : k + 1])[0])
        return np.array(hessians)

    def make_hessian_operator(self, state: State, metric_weight: float) -> Operator:
        """As in `BlockLikelihood`, the term in ∂²Σ is left out."""
        if not isinstance(state[0][0], _Derivatives):
            return self.general.make_hessian_operator(state, metric_weight)
        (evaluation, jacobian, _), n = state[0][0], self.blocks.total_weight
        precision, weighted_scores = evaluation.precision, evaluation.scores.conj() * self.weights[:, None]

        def apply(step: Array) -> Array:
            change = jacobian.apply(step)
            form = precision @ change @ precision
            # Σ wᵢ Kᵢ Δ Kᵢ, with Kᵢ expanded.
            pairs = zip(evaluation.conditionals, self.buckets, strict=True)
            products = np.concatenate([(part @ form.take(indices) @ part).ravel() for part, (_, indices) in pairs])
            fisher = precision @ (self._weighted_sums @ products).reshape(form.shape) @ precision
            total = (2 * metric_weight - 1) * (fisher + n * form - 2 * evaluation.correction @ form)
            if metric_weight < 1:
                images = self._apply_projection(evaluation, evaluation.scores @ change.T)
                total += (2 - 2 * metric_weight) * (images.T @ weighted_scores)
            return jacobian.apply_adjoint(symmetrize(total)) / n

        return apply

    def prefers_hessian_operator(self, state: State) -> bool:
        return isinstance(state[0][0], _Derivatives)

    def make_preconditioner(self, point: Array) -> Operator:
        """Invert the Fisher matrix of complete data."""
        jacobian, covariance = self.model.linearize(point), self.model.compute_matrix(point)
        if jacobian.has_fisher_inverse and len(point) > MAX_FACTORIZED_RATIO * len(covariance):
            return jacobian.make_fisher_inverse(covariance)
        precision = invert_stack(covariance[None])[0][0]
        if (factor := try_cholesky(jacobian.compute_gram(precision, precision))) is None:
            raise np.linalg.LinAlgError("the Fisher matrix of complete data is singular")
        return lambda gradient: solve_cholesky(factor, gradient)

    def compute_scales(self, point: Array) -> Array:
        return self.model.compute_scales(get_diagonal(self.model.compute_matrix(point)))
