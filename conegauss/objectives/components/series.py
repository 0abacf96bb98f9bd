"""The exact likelihood of a few long autoregressive series, in O(d log d) for each step."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import toeplitz

from conegauss.data.sample import Sample
from conegauss.objectives.components.likelihood import ComponentLikelihood, Evaluation, OperatorBlock
from conegauss.objectives.components.operators import CovarianceOperator, Factorization
from conegauss.objectives.components.selection import regress_rows
from conegauss.optimize import (
    ConicSolver,
    FeasibleSet,
    NonlinearProgram,
    Objective,
    OptimizerOptions,
    Start,
    State,
    minimize,
)
from conegauss.optimize.feasible_set import make_bound_constraint
from conegauss.structures import CovarianceModel
from conegauss.structures.algebra.serial import AutoregressiveModel, compute_predictors
from conegauss.utils.arrays import Array

# The least number of variables for each row, and for each lag, at which the series are fitted as they are.
MIN_VARIABLES_PER_ROW, MIN_VARIABLES_PER_LAG = 8, 4
# From this partial correlation on, and under REML, the first start is a minimum of `ScaleProfile`.
MIN_PROFILE_CORRELATION = 0.9
MAX_PROFILE_CORRELATION, MAX_PROFILE_STEP = 1 - 1e-12, 5.0
# Divided by d, the least distance of a correlation from ±1 under REML.
UNIT_ROOT_MARGIN = 1e-4


def is_long_series(model: CovarianceModel, row_count: int) -> bool:
    if not isinstance(model, AutoregressiveModel):
        return False
    return model.dimension >= max(MIN_VARIABLES_PER_ROW * row_count, MIN_VARIABLES_PER_LAG * model.order)


def exclude_unit_roots[Model: CovarianceModel](model: Model, sample: Sample) -> Model:
    """Return `model`; for long series under REML, with its correlations bounded just inside ±1.

    At a unit root the restricted likelihood has a finite supremum, which it approaches as the variance diverges.
    """
    if not (sample.reml and sample.rows is not None and is_long_series(model, len(sample.rows))):
        return model
    model, (lower, upper) = copy(model), model.get_parameter_ranges()
    upper[1:] -= UNIT_ROOT_MARGIN / model.dimension
    lower[1:] = -upper[1:]
    model.bounds = lower, upper
    return model


@dataclass(frozen=True, eq=False)
class SeriesCovariance(CovarianceOperator):
    model: AutoregressiveModel

    def factorize(self, theta: Array) -> Factorization | None:
        return SeriesFactorization(self.model, theta) if theta[0] > 0 and np.abs(theta[1:]).max() < 1 else None


class SeriesFactorization(Factorization):
    """K = AᵀD⁻¹A, where row t of A is the prediction-error filter of order min(t, p), and D holds their variances.

    `filters`, `variances` and `counts` have one entry for each order from 0 to p.
    """

    def __init__(self, model: AutoregressiveModel, theta: Array) -> None:
        self.model, self.theta, order = model, theta, model.order
        self.filters = np.zeros((order + 1, order + 1))
        self.filters[:, 0], self.filters[1:, 1:] = 1, -compute_predictors(theta[1:])
        self.variances = theta[0] * np.cumprod(np.concatenate([[1], 1 - theta[1:] ** 2]))
        self.counts = np.append(np.ones(order), model.dimension - order)
        self.log_det = float(self.counts @ np.log(self.variances))

    def solve(self, values: Array) -> Array:
        d, orders = self.model.dimension, np.minimum(np.arange(self.model.dimension), self.model.order)
        coefficients, errors = self.filters[orders].T[:, :, None], values.copy()
        for lag in range(1, len(coefficients)):
            errors[:, lag:] += coefficients[lag, lag:] * values[:, : d - lag]
        errors /= self.variances[orders, None]
        solution = errors.copy()
        for lag in range(1, len(coefficients)):
            solution[:, : d - lag] += coefficients[lag, lag:] * errors[:, lag:]
        return solution

    @cached_property
    def _lag_jacobian(self) -> Array:
        return self.model.differentiate_map(self.theta)

    @property
    def _transform_length(self) -> int:
        return 1 << (2 * self.model.dimension - 1).bit_length()

    def apply_basis(self, values: Array) -> Array:
        """Each Bₖ is Toeplitz, so the product is a convolution."""
        size = self._transform_length
        spectra = 2 * np.fft.rfft(self._lag_jacobian, size, axis=0).real - self._lag_jacobian[0]
        products = np.fft.rfft(values, size, axis=1)[:, :, None] * spectra[:, :, None]
        return np.fft.irfft(products, size, axis=1)[:, : self.model.dimension]

    def compute_traces(self) -> tuple[Array, Array]:
        """They are sums over the conditional distributions of the values, given their predecessors."""
        order, partial = self.model.order, self.theta[1:]
        log_slopes = np.tri(order + 1) * np.concatenate([[1 / self.theta[0]], -2 * partial / (1 - partial**2)])
        slopes = compute_predictors(partial + np.eye(order)) + self.filters[1:, 1:]
        correlations = toeplitz(self._lag_jacobian[:order, 0])
        weighted = slopes @ (self.theta[0] * correlations) * (self.counts / self.variances)[1:, None]
        products = log_slopes.T * self.counts @ log_slopes
        products[1:, 1:] += 2 * weighted.reshape(order, -1) @ slopes.reshape(order, -1).T
        return self.counts @ log_slopes, products

    def contract_hessian(self, weight: float, vectors: Array) -> Array:
        """Return tr(G ∂²Σ) for G = `weight` K − Σ vvᵀ, over the columns v of `vectors` (rows, d, columns)."""
        size, order = self._transform_length, self.model.order
        power = (np.abs(np.fft.rfft(vectors, size, axis=1)) ** 2).sum(axis=(0, 2))
        sums = -np.fft.irfft(power, size)[: self.model.dimension]
        products = self.filters.T * (weight * self.counts / self.variances) @ self.filters
        sums[: order + 1] += [products.trace(lag) for lag in range(order + 1)]
        sums[1:] *= 2
        return self.model.contract_map_hessian(self.theta, sums)


class SeriesLikelihood(ComponentLikelihood):
    """The model is nonlinear, so the Hessian gains the term in ∂²Σ."""

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        gradients, moments = super().compute_gradients(state)
        return gradients, (*moments, state[0])

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        hessians = super().compute_hessians(state, metric_weights)
        for hessian, evaluation, weight in zip(hessians, state[1], metric_weights, strict=True):
            if weight < 1:
                hessian += (1 - weight) * self._contract_hessian(evaluation) / self.total_weight
        return hessians

    def _contract_hessian(self, evaluation: Evaluation) -> Array:
        factorization, solutions = evaluation.factorizations[0], evaluation.solutions[0]
        assert isinstance(factorization, SeriesFactorization)
        return factorization.contract_hessian(self.total_weight, solutions if self.reml else solutions[..., -1:])

    def generate_starts(self, count: int | None, rng: np.random.Generator) -> Array:
        """Return Burg's estimate from the least-squares residuals, then random points up to `count`."""
        model, residuals = self.model, self.blocks[0].values[..., -1]
        assert isinstance(model, AutoregressiveModel) and model.bounds is not None
        windows = np.lib.stride_tricks.sliding_window_view(residuals, model.order + 1, axis=1)
        covariance = (windows.mT @ windows).sum(axis=0) / (self.total_weight * windows.shape[1])
        starts = model.generate_starts(covariance, count or 1, rng)
        if not self.reml and np.abs(starts[0, 1:]).max() < MIN_PROFILE_CORRELATION:
            return starts
        limits = np.arctanh(np.minimum(model.bounds[1][1:], MAX_PROFILE_CORRELATION))
        profile, point = ScaleProfile(self), np.arctanh(starts[0, 1:])
        program = NonlinearProgram(profile, FeasibleSet(make_bound_constraint(-limits, limits)))
        result = minimize(program, [Start(point, point, True)], OptimizerOptions(), ConicSolver())[0]
        starts[0] = profile.add_variance(result.point)
        return starts


class ScaleProfile(Objective):
    """The minimum of `likelihood` over the variance, as a function of Fisher's z of the partial correlations.

    Near a unit root the likelihood has a narrow, curved valley in the variance, which this function does not.
    """

    max_step_norm = MAX_PROFILE_STEP

    def __init__(self, likelihood: SeriesLikelihood) -> None:
        self.likelihood, self.term_count = likelihood, likelihood.term_count

    def add_variance(self, point: Array) -> Array:
        """Return θ at `point`, with the best variance."""
        likelihood, theta = self.likelihood, np.concatenate([[1], np.tanh(point)])
        if (evaluation := likelihood.regress(theta)[1]) is not None:
            count = likelihood.total_weight * likelihood.model.dimension
            theta[0] = evaluation.quadratic_form / (count - likelihood.reml * len(likelihood.coefficient_origin))
        return theta

    def evaluate(self, points: Array, problem_indices: Sequence[int]) -> tuple[Array, State]:
        values, state = self.likelihood.evaluate(np.array([self.add_variance(x) for x in points]), problem_indices)
        return values, (*state, np.tanh(points))

    def compute_gradients(self, state: State) -> tuple[Array, State]:
        gradients, inner_state = self.likelihood.compute_gradients(state)
        gradients = gradients[:, 1:] * (1 - state[-1] ** 2)
        return gradients, (*inner_state, state[-1], gradients)

    def compute_hessians(self, state: State, metric_weights: Array) -> Array:
        hessians, (correlations, gradients) = self.likelihood.compute_hessians(state, metric_weights), state[-2:]
        hessians = hessians[:, 1:, 1:] - hessians[:, 1:, :1] * hessians[:, :1, 1:] / hessians[:, :1, :1]
        slopes, curvatures = 1 - correlations**2, 2 * (metric_weights[:, None] - 1) * correlations * gradients
        return hessians * slopes[:, None] * slopes[:, :, None] + curvatures[:, None] * np.eye(slopes.shape[1])


def build_series_likelihood(sample: Sample, model: CovarianceModel) -> SeriesLikelihood | None:
    """Return the likelihood, with the bounds of `exclude_unit_roots`; None if the general one must serve."""
    rows = sample.rows
    if rows is None or not is_long_series(model, len(rows)) or np.isnan(rows).any():
        return None
    if (sample.design is None and sample.estimates_mean) or (regression := regress_rows(sample)) is None:
        return None
    assert isinstance(model, AutoregressiveModel)
    values, origin, basis, _ = regression
    weight = float(len(rows) if sample.weights is None else sample.weights.sum())
    model = exclude_unit_roots(model, sample)
    blocks = [OperatorBlock(SeriesCovariance(model), values, weight)]
    return SeriesLikelihood(model, blocks, weight, sample.reml, origin, basis)
