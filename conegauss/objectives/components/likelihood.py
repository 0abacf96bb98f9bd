"""The likelihood of variance components, from solves with their covariance and no d x d matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conegauss.objectives.components.operators import CovarianceOperator, Factorization
from conegauss.objectives.gaussian import Likelihood
from conegauss.optimize import State
from conegauss.structures import CovarianceModel
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.linalg import invert_lower, try_cholesky


class OperatorBlock(NamedTuple):
    """Rows with the covariance of `operator`. `values` (rows, d, q + 1) holds their design and then their response.

    The log-determinant of `operator` counts `weight` times. For random effects, `loadings` is Z in the basis of
    `values`, for the leading rows, which are those of the sample.
    """

    operator: CovarianceOperator
    values: Array
    weight: float = 1.0
    loadings: Array | None = None


class Evaluation(NamedTuple):
    """With the design X and the residual r, `solutions` holds K [X R, r] for each block, and R Rᴴ = (XᴴKX)⁻¹."""

    factorizations: list[Factorization]
    solutions: list[Array]
    covariance_root: Array
    coefficients: Array
    quadratic_form: float


@dataclass(frozen=True, eq=False)
class Moments:
    """With V = K [X R, r]: `first` (p, q + 1, q + 1) is VᴴBₖV, and `second` (p, p, q + 1, q + 1) is VᴴBₖK BₗV."""

    traces: Array  # tr(K Bₖ)
    trace_products: Array  # tr(K Bₖ K Bₗ)
    first: Array
    second: Array
    covariance_root: Array
    coefficients: Array

    def compute_first_order(self, directions: Array) -> Array:
        """Return Uᴴ first[k] U over the design's columns as (u, u, p), for (q, u) `directions` U."""
        return np.moveaxis(conjugate_transpose(directions) @ self.first[:, :-1, :-1] @ directions, 0, -1)

    def sum_second_order(self, steps: Array) -> Array:
        """Return the sum of sₖ sₗ second[k, l] over the design's columns, over the rows s of `steps`."""
        return np.tensordot(steps.T @ steps, self.second[:, :, :-1, :-1])


class ComponentLikelihood(Likelihood):
    """The value of `BlockLikelihood` for an affine model, from `blocks` whose design is orthonormal.

    The user's coefficients are `coefficient_origin` plus `coefficient_basis` times those of that design.
    """

    def __init__(
        self,
        model: CovarianceModel,
        blocks: Sequence[OperatorBlock],
        total_weight: float,
        reml: bool,
        coefficient_origin: Array,
        coefficient_basis: Array,
    ) -> None:
        super().__init__(model)
        self.blocks, self.total_weight, self.reml = blocks, total_weight, reml
        self.coefficient_origin, self.coefficient_basis = coefficient_origin, coefficient_basis
        self._constant = -2 * np.linalg.slogdet(coefficient_basis)[1] if reml else 0.0

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        values, evaluations = np.empty(len(points)), np.empty(len(points), object)
        for k, point in enumerate(points):
            values[k], evaluations[k] = self.regress(point)
        return values, (evaluations,)

    def split_values(self, points: Array) -> tuple[Array, Array]:
        """Return the log-determinants and the quadratic forms whose sums are the objective times the total weight.

        It serves the choice of starts: it is faster than `regress` at many points, and less exact.
        """
        log_dets, grams = np.full(len(points), self._constant), np.zeros((len(points), 1, 1))
        for operator, values, weight, _ in self.blocks:
            block_log_dets, block_grams = operator.compute_grams(points, values)
            log_dets, grams = log_dets + weight * block_log_dets, grams + block_grams
        pivots = np.empty(grams.shape[:2])
        with np.errstate(all="ignore"):  # a singular matrix is marked below
            for index in range(grams.shape[1]):
                pivots[:, index] = grams[:, index, index].real
                grams = grams - grams[:, :, index, None] * grams[:, None, index] / pivots[:, index, None, None]
            log_dets += np.log(pivots[:, :-1]).sum(axis=1) if self.reml else 0
        is_valid = np.isfinite(log_dets) & (pivots > 0).all(axis=1)
        return np.where(is_valid, log_dets, np.inf), np.where(is_valid, pivots[:, -1], 1)

    def regress(self, theta: Array) -> tuple[float, Evaluation | None]:
        """Return the objective and the generalised least-squares fit at θ; (inf, None) outside the domain."""
        q, total, factorizations, solutions = len(self.coefficient_origin), self._constant, [], []
        gram = np.zeros((q + 1, q + 1), self.model.dtype)
        for operator, values, weight, _ in self.blocks:
            if (factorization := operator.factorize(theta)) is None:
                return np.inf, None
            factorizations.append(factorization)
            solutions.append(factorization.solve(values))
            total += weight * factorization.log_det
            gram += conjugate_transpose(values.reshape(-1, q + 1)) @ solutions[-1].reshape(-1, q + 1)
        transform = np.eye(q + 1, dtype=gram.dtype)
        if q:
            if (factor := try_cholesky(gram[:q, :q])) is None:
                return np.inf, None
            transform[:q, :q] = root = conjugate_transpose(invert_lower(factor))
            transform[:q, q] = -root @ (conjugate_transpose(root) @ gram[:q, q])
            total += 2 * np.log(factor.diagonal().real).sum() if self.reml else 0
        solutions = [(solution.reshape(-1, q + 1) @ transform).reshape(solution.shape) for solution in solutions]
        # The explicit residual avoids the cancellation in the Schur complement of `gram`.
        pairs = zip(self.blocks, solutions, strict=True)
        quadratic = float(sum(np.vdot(b.values @ transform[:, q], solution[..., q]).real for b, solution in pairs))
        basis = self.coefficient_basis
        coefficients = self.coefficient_origin - basis @ transform[:q, q]
        evaluation = Evaluation(factorizations, solutions, basis @ transform[:q, :q], coefficients, quadratic)
        return (total + quadratic) / self.total_weight, evaluation

    def differentiate(self, evaluation: Evaluation) -> Moments:
        p, c = self.model.parameter_count, len(self.coefficient_origin) + 1
        traces, products = np.zeros(p), np.zeros((p, p))
        first, second = np.zeros((p * c, c), self.model.dtype), np.zeros((p * c, p * c), self.model.dtype)
        for block, factorization, solution in zip(self.blocks, *evaluation[:2], strict=True):
            block_traces, block_products = factorization.compute_traces()
            traces += block.weight * block_traces
            products += block.weight * block_products
            images = factorization.apply_basis(solution).reshape(*solution.shape[:2], p * c)
            transposed = conjugate_transpose(images.reshape(-1, p * c))
            first += transposed @ solution.reshape(-1, c)
            second += transposed @ factorization.solve(images).reshape(-1, p * c)
        return Moments(
            traces, products, first.reshape(p, c, c), second.reshape(p, c, p, c).swapaxes(1, 2), *evaluation[2:4]
        )

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        moments, gradients = np.empty(len(state[0]), object), []
        for k, evaluation in enumerate(state[0]):
            moments[k] = self.differentiate(evaluation)
            diagonals = moments[k].first.diagonal(axis1=1, axis2=2).real
            gradients.append(moments[k].traces - (diagonals.sum(axis=1) if self.reml else diagonals[:, -1]))
        return np.array(gradients) / self.total_weight, (moments,)

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        """With P = K − KX(XᴴKX)⁻¹XᴴK, the Hessian is 2 rᴴK Bₖ P Bₗ K r less the Fisher matrix."""
        hessians = []
        for moments, weight in zip(state[0], metric_weights.tolist(), strict=True):
            fisher, cross = moments.trace_products, moments.first[:, :-1, -1]
            if self.reml:
                forms = moments.first[:, :-1, :-1].reshape(len(fisher), -1)
                lost = moments.second[:, :, :-1, :-1].trace(axis1=2, axis2=3)
                fisher = fisher + (forms.conj() @ forms.T - 2 * lost).real
            observed = (moments.second[:, :, -1, -1] - cross.conj() @ cross.T).real
            hessians.append((2 - 2 * weight) * observed + (2 * weight - 1) * fisher)
        return np.array(hessians) / self.total_weight
