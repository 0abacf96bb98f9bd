"""Serial correlation among ordered variables: stationary autoregressions, and antedependence."""

from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.linalg import lapack

from conegauss.errors import InputError
from conegauss.structures.affine import AffineModel
from conegauss.structures.algebra.jacobians import DenseJacobian, RankTwoModel
from conegauss.structures.algebra.reparametrization import PolarModel, ReparametrizedModel
from conegauss.structures.algebra.stacking import AffineSum
from conegauss.structures.algebra.starts import get_variances
from conegauss.structures.base import CovarianceModel, DataLayout, Structure
from conegauss.structures.nonlinear import NonlinearModel
from conegauss.structures.toeplitz import ToeplitzModel
from conegauss.utils.arrays import Array, as_count
from conegauss.utils.labels import Labels
from conegauss.utils.limits import check_memory

MAX_START_CORRELATION = 0.98


class Autoregressive(Structure):
    """A stationary autoregression, xₜ = φ₁xₜ₋₁ + … + φₚxₜ₋ₚ + εₜ, over equally spaced variables.

    The parameters are the variance of xₜ and the partial correlations at lags 1 to `order`; for complex data, their
    magnitudes and then their phases. `Fit.components` holds φ as "coefficients", and "innovation_variance".

    Parameters
    ----------
    order : int, default 1
        The number of lags, less than the number of variables.

    Examples
    --------
    >>> S = [[2, 1, 0.5], [1, 2, 1], [0.5, 1, 2]]
    >>> cg.fit(cov=S, structure=cg.Autoregressive()).parameters.round(6)
    array([2. , 0.5])
    """

    def __init__(self, order: int = 1) -> None:
        self.order = as_count(order, "order", 1)

    def bind(self, layout: DataLayout) -> CovarianceModel:
        d, order = len(layout.labels), self.order
        if order >= d:
            raise InputError(
                f"{self!r} needs more than {order} variables, but the data have {d}; lower the order, or pass a single "
                "series as one row"
            )
        check_memory(96.0 * order**4, f"the derivatives of {self!r}", "use Toeplitz()")
        lags = [""] if order == 1 else [f" {lag}" for lag in range(1, order + 1)]
        word = "correlation" if order == 1 else "partial correlation"
        names = _list_names([word + lag for lag in lags], [f"phase{lag}" for lag in lags], layout.is_complex)
        return _bound_correlations(AutoregressiveModel(d, names, layout.is_complex))

    def __repr__(self) -> str:
        return "Autoregressive()" if self.order == 1 else f"Autoregressive(order={self.order})"


class Antedependence(Structure):
    """First-order antedependence: one variance, and a correlation between each variable and the next.

    The correlation of two variables is the product of those between them. Complex correlations have a
    magnitude and a phase.

    Examples
    --------
    >>> S = [[1, 0.5, 0.1], [0.5, 1, 0.2], [0.1, 0.2, 1]]
    >>> cg.fit(cov=S, structure=cg.Antedependence()).parameters.round(6)
    array([1. , 0.5, 0.2])
    """

    def bind(self, layout: DataLayout) -> CovarianceModel:
        steps = [f"({a},{b})" for a, b in pairwise(layout.labels)]
        names = _list_names([f"corr{step}" for step in steps], [f"phase{step}" for step in steps], layout.is_complex)
        return _bound_correlations(AntedependenceModel(len(layout.labels), names, layout.is_complex))


def _list_names(correlations: list[str], phases: list[str], is_complex: bool) -> Labels:
    return ("variance", *correlations, *(phases if is_complex else []))


def _bound_correlations(model: NonlinearModel) -> CovarianceModel:
    """Return `model`, whose parameters are a variance and correlations, with the bounds of those."""
    model.scale_exponents = np.eye(1, model.parameter_count)[0]
    if model.is_complex:
        return PolarModel(model, model.parameter_names)
    model.bounds = _get_serial_ranges(model.parameter_count)
    return model


def _get_serial_ranges(parameter_count: int) -> tuple[Array, Array]:
    is_variance = np.arange(parameter_count) == 0
    return np.where(is_variance, 0.0, -1), np.where(is_variance, np.inf, 1)


def _join_complex(values: Array, is_complex: bool) -> Array:
    """Return numbers from their real parts followed, if `is_complex`, by their imaginary parts on the last axis."""
    count = values.shape[-1] // 2
    return values[..., :count] + 1j * values[..., count:] if is_complex else values


def _draw_starts(covariance: Array, first: Array, count: int, rng: np.random.Generator, is_complex: bool) -> Array:
    """Return starts with the mean variance, and with the correlations `first` and then random ones."""
    # The arcsine distribution favours strong correlations, near which most other minima lie.
    values = np.sin(np.pi * rng.uniform(-0.5, 0.5, (count, len(first))))
    if is_complex:
        values = values * np.exp(1j * np.pi * rng.uniform(-1, 1, values.shape))
    values[0] = first
    values *= MAX_START_CORRELATION / np.maximum(np.abs(values), MAX_START_CORRELATION)
    variances = np.full((count, 1), get_variances(covariance).mean())
    return np.hstack([variances, values.real, values.imag] if is_complex else [variances, values])


def _compute_serial_scales(model: NonlinearModel, variances: Array) -> Array:
    return np.concatenate([[variances.mean()], np.ones(model.parameter_count - 1)])


def compute_predictors(partial_correlations: Array) -> Array:
    """Run the Durbin–Levinson recursion: (..., p) -> (..., p, p), whose row k − 1 is the predictor of order k."""
    order = partial_correlations.shape[-1]
    table = np.zeros((*partial_correlations.shape, order), partial_correlations.dtype)
    for k in range(order):
        previous = table[..., k - 1, :k]
        table[..., k, :k] = previous - partial_correlations[..., k, None] * previous[..., ::-1].conj()
        table[..., k, k] = partial_correlations[..., k]
    return table


class AutoregressiveModel(ReparametrizedModel):
    """A Toeplitz matrix whose first column γ solves the Yule–Walker equations γₖ = Σⱼ φₖⱼ γₖ₋ⱼ, with γ₀ = θ₀.

    φₖ is the predictor of order min(k, p), so the equations are a banded triangular system Aγ = γ₀e₀. A predictor is
    affine in each parameter, so differences with a unit step give its derivatives exactly.
    """

    def __init__(self, dimension: int, names: Labels, is_complex: bool) -> None:
        super().__init__(ToeplitzModel(dimension, dimension, is_complex), names)
        self.order = (len(names) - 1) // (2 if is_complex else 1)
        self._steps = np.eye(len(names))[1:]
        index, lags = np.arange(dimension), np.arange(1, self.order + 1)
        # Equation k uses the predictor `_rows[k]`, and multiplies its coefficient j with γ at `_sources[k, j]`.
        self._rows, self._sources = np.clip(index, 1, self.order) - 1, index[:, None] - lags
        self._band_rows = np.minimum(index + lags[:, None], self.order) - 1

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        return _get_serial_ranges(self.parameter_count)

    def _compute_table(self, theta: Array) -> Array:
        return compute_predictors(_join_complex(theta[..., 1:], self.is_complex))

    def _solve(self, table: Array, right: Array, transposition: str = "N") -> Array:
        """Solve A x = `right`, or Aᵀx = `right`, for (d, k) right sides."""
        bands = np.ones((self.order + 1, self.dimension), self.dtype)
        bands[1:] = -table[self._band_rows, np.arange(self.order)[:, None]]
        return (lapack.ztbtrs if self.is_complex else lapack.dtbtrs)(bands, right, "L", transposition, "U")[0]

    def _shift(self, columns: Array) -> Array:
        """Return (d, order, ...): the entries of `columns` (d, ...) at each lag, and 0 before the first."""
        return np.concatenate([columns, np.zeros_like(columns[: self.order])])[self._sources]

    def _split_lags(self, columns: Array) -> Array:
        """Return the parameters of the Toeplitz model, which are its first row, for first `columns` (d, ...)."""
        return np.concatenate([columns.real, -columns.imag[1:]]) if self.is_complex else columns

    def _expand(self, theta: Array) -> tuple[Array, Array, Array]:
        """Return the predictors, their (p − 1, order, order) derivatives, and the (d, p) derivatives of γ."""
        tables = self._compute_table(np.vstack([theta, theta + self._steps]))
        table, derivatives = tables[0], tables[1:] - tables[0]
        correlations = self._solve(table, np.eye(self.dimension, 1))
        right = np.einsum("akj,kj->ka", derivatives[:, self._rows], self._shift(correlations[:, 0]))
        return table, derivatives, np.hstack([correlations, self._solve(table, right)])

    def map_parameters(self, theta: Array) -> Array:
        return theta[0] * self._split_lags(self._solve(self._compute_table(theta), np.eye(self.dimension, 1))[:, 0])

    def differentiate_map(self, theta: Array) -> Array:
        jacobian = self._split_lags(self._expand(theta)[2])
        jacobian[:, 1:] *= theta[0]
        return jacobian

    def contract_map_hessian(self, theta: Array, weights: Array) -> Array:
        d, (table, derivatives, columns) = self.dimension, self._expand(theta)
        if self.is_complex:
            weights = weights[:d] + 1j * np.concatenate([[0], weights[d:]])
        adjoint = self._solve(table, weights[:, None], "T")
        # The weight of each entry of the table in `weights @ γ`, with γ and with each of its derivatives.
        terms = adjoint[:, :, None] * self._shift(columns)
        sums = np.concatenate([terms[1 : self.order], terms[self.order :].sum(axis=0, keepdims=True)])
        shifted = self._compute_table(theta + self._steps[:, None] + self._steps)
        second_derivatives = shifted - derivatives[:, None] - derivatives - table
        cross = np.einsum("akj,kjb->ab", derivatives, sums[..., 1:])
        hessian = np.zeros((len(theta),) * 2)
        hessian[0, 1:] = hessian[1:, 0] = (weights @ columns[:, 1:]).real
        hessian[1:, 1:] = theta[0] * (np.einsum("abkj,kj->ab", second_derivatives, sums[..., 0]) + cross + cross.T).real
        return hessian

    def generate_starts(self, covariance: Array, count: int, rng: np.random.Generator) -> Array:
        """The first start is Burg's estimate. `covariance` may be that of any `order` + 1 or more adjacent values."""
        d, partial = len(covariance), np.zeros(self.order, self.dtype)
        for k in range(1, self.order + 1):
            starts = np.arange(d - k)[:, None, None]
            window = covariance[starts + np.arange(k + 1)[:, None], starts + np.arange(k + 1)].sum(axis=0)
            backward = np.concatenate([[1], -compute_predictors(partial[:k])[k - 2, : k - 1].conj(), [0]])
            filters = np.array([backward[::-1].conj(), backward])
            moments = filters @ window @ filters.conj().T
            if (total := moments.trace().real) > 0:
                partial[k - 1] = 2 * moments[0, 1] / max(total, 2 * abs(moments[0, 1]) / MAX_START_CORRELATION)
        return _draw_starts(covariance, partial, count, rng, self.is_complex)

    def compute_scales(self, variances: Array) -> Array:
        return _compute_serial_scales(self, variances)

    def compute_components(self, theta: Array) -> dict[str, Array]:
        table = self._compute_table(theta)
        return {"coefficients": table[-1], "innovation_variance": theta[0] * np.prod(1 - abs(table.diagonal()) ** 2)}


class AntedependenceModel(NonlinearModel):
    """Σᵢⱼ = θ₀ ρⱼ ⋯ ρᵢ₋₁ for i >= j.

    With L the lower triangle of the correlations, ∂L/∂ρₖ = L[:, k + 1] L[k, :], which has rank one.
    """

    has_analytic_derivatives = has_reliable_start = True

    @cached_property
    def _steps(self) -> tuple[Array, Array]:
        """The index k of each correlation parameter, and ∂ρₖ with respect to it."""
        steps = np.arange(self.dimension - 1)
        if self.is_complex:
            return np.tile(steps, 2), np.repeat([1, 1j], len(steps))
        return steps, np.ones(len(steps))

    def _compute_triangle(self, theta: Array) -> Array:
        factors = np.concatenate([[1], _join_complex(theta[1:], self.is_complex)])
        return np.tril(np.where(np.tri(self.dimension, k=-1, dtype=bool), factors[:, None], 1).cumprod(axis=0))

    def _compute_correlation(self, lower: Array) -> Array:
        return lower + lower.conj().T - np.eye(self.dimension)

    def evaluate(self, theta: Array) -> Array:
        return theta[0] * self._compute_correlation(self._compute_triangle(theta))

    def linearize(self, theta: Array) -> AffineModel:
        theta, names, (steps, units) = self.clip_to_bounds(theta), self.parameter_names, self._steps
        lower = self._compute_triangle(theta)
        scale_term = DenseJacobian(self._compute_correlation(lower)[None], names[:1], self.is_complex)
        vectors, indices = np.hstack([lower, lower.conj().T]), (steps + 1, steps + self.dimension)
        return AffineSum(
            [scale_term, RankTwoModel(self, names[1:], vectors, indices, theta[0] * units)], names
        ).simplify()

    def contract_hessian(self, theta: Array, weights: Array) -> Array:
        theta, (steps, units) = self.clip_to_bounds(theta), self._steps
        lower = self._compute_triangle(theta)
        forms = (lower @ weights @ lower)[np.ix_(steps, steps + 1)]
        half = 2 * theta[0] * (np.outer(units, units) * forms * lower[np.ix_(steps, steps + 1)].T).real
        hessian = np.zeros((len(theta),) * 2)
        hessian[0, 1:] = hessian[1:, 0] = 2 * (units * forms.diagonal()).real
        hessian[1:, 1:] = half + half.T
        return hessian

    def generate_starts(self, covariance: Array, count: int, rng: np.random.Generator) -> Array:
        roots = np.sqrt(get_variances(covariance))
        return _draw_starts(covariance, covariance.diagonal(-1) / (roots[1:] * roots[:-1]), count, rng, self.is_complex)

    def compute_scales(self, variances: Array) -> Array:
        return _compute_serial_scales(self, variances)
