"""The quantities at a minimum of the likelihood that standard errors and tests share, each computed on first use."""

from functools import cached_property

import numpy as np

from conegauss.errors import Argument, InputError
from conegauss.inference.coefficients import (
    METHOD_NAMES,
    AsymptoticTests,
    KenwardRogerTests,
    Method,
    SandwichTests,
    SatterthwaiteTests,
)
from conegauss.inference.distribution import ParameterDistribution, make_generic_step
from conegauss.inference.regression import BlockRegression, RegressionDerivatives, make_mean_regression
from conegauss.inference.rows import FittedRows, get_mean_design
from conegauss.objectives import BlockLikelihood
from conegauss.objectives.components import ComponentLikelihood
from conegauss.search.minimum import Minimum
from conegauss.structures import AffineModel
from conegauss.utils.arrays import Array
from conegauss.utils.labels import format_labels
from conegauss.utils.linalg import get_diagonal

# Above this many parameters, a closed form for the variances replaces the information matrix where there is one.
MAX_INFORMATION_PARAMETERS = 1000
MAX_CHUNK_ENTRIES = 2_000_000
# A standard error this far below the sum of its terms is zero.
CANCELLATION_TOLERANCE = 1e-7


class Analysis:
    """The sampling distribution of `minimum`. It does not check that the point maximises the likelihood."""

    def __init__(self, minimum: Minimum) -> None:
        self.minimum, self.sample, self.constrained = minimum, minimum.problem.sample, minimum.problem.constrained
        self._tests: dict[Method, AsymptoticTests] = {}

    @cached_property
    def deviance_scale(self) -> float:
        """The factor from the objective to −2 times the log-likelihood."""
        sample = self.sample
        assert sample.n is not None
        # Complete data under REML are fitted as n − 1 centred rows.
        return (sample.n - (sample.reml and sample.rows is None)) * (1 + sample.is_complex)

    @cached_property
    def has_missing_values(self) -> bool:
        return self.sample.rows is not None and bool(np.isnan(self.sample.rows).any())

    @cached_property
    def jacobian(self) -> AffineModel:
        return self.constrained.model.linearize(self.minimum.parameters)

    @cached_property
    def distribution(self) -> ParameterDistribution:
        return ParameterDistribution(self.minimum, self.deviance_scale)

    @cached_property
    def regression(self) -> RegressionDerivatives:
        sample, minimum, model, blocks = self.sample, self.minimum, self.constrained.model, self.minimum.problem.blocks
        if blocks is None:
            assert sample.mean is not None and sample.n is not None
            means = make_mean_regression(sample.mean, minimum.covariance, sample.n)
            return BlockRegression(means, model, minimum.parameters, np.zeros(1, int))
        objective = minimum.problem.program.objective
        if isinstance(objective, ComponentLikelihood) and (evaluation := objective.regress(minimum.parameters)[1]):
            return objective.differentiate(evaluation)
        regression = BlockLikelihood(model, blocks, sample.reml).regress(minimum.covariance)[1]
        assert regression is not None
        return BlockRegression(regression, model, minimum.parameters, blocks.block_index, blocks.matrix_index)

    @property
    def gaussian_steps(self) -> Array:
        """Only the observed information is valid when dropout depends on earlier values."""
        return self.distribution.observed_steps if self.has_missing_values else self.distribution.expected_steps

    @cached_property
    def steps(self) -> Array:
        """(r, p) matrix S with Cov(θ) = SᵀS."""
        if not self.sample.robust:
            return self.gaussian_steps
        values, vectors = np.linalg.eigh(self.score_covariance)
        return (vectors * np.sqrt(values.clip(0))).T @ self.gaussian_steps

    @cached_property
    def means(self) -> Array:
        """The fitted means of the sample's rows: (n, d), or (1, d) if they share one."""
        sample = self.sample
        if sample.mean is not None:
            return sample.mean[None]
        return get_mean_design(sample) @ self.regression.coefficients

    @cached_property
    def residuals(self) -> Array:
        """(n, d) for the rows of the sample, with NaN for a missing value."""
        sample = self.sample
        if sample.rows is not None:
            return sample.rows - self.means
        assert sample.observations is not None and sample.covariance is not None and sample.n is not None
        # Complete data are not copied, unless the fit is robust.
        rows = sample.observations.rows
        residuals = (rows[sample.row_indices] if sample.empty_rows else rows) - self.means
        weighted = residuals if sample.weights is None else residuals * sample.weights[:, None]
        variances = np.einsum("ij,ij->j", weighted.conj(), residuals).real / (sample.n - sample.reml)
        if not np.allclose(variances, get_diagonal(sample.covariance), 0, 1e-9 * sample.variances):
            raise InputError("the array of data has been changed since the fit; fit a copy of it")
        return residuals

    def build_rows(self, covariance: Array, design: Array | None = None) -> FittedRows:
        sample, row_index = self.sample, self.constrained.model.row_index
        weights = np.ones(len(self.residuals)) if sample.weights is None else sample.weights
        row_index = None if row_index is None else row_index[sample.row_indices]
        return FittedRows(self.residuals, weights, covariance, row_index, design)

    @cached_property
    def sandwich_rows(self) -> FittedRows:
        sample = self.sample
        if len(self.residuals) < 2:
            raise InputError(
                t"{Argument('robust', 'True')} estimates errors from the variation between rows, and there is only "
                t"one; leave it out"
            )
        design = get_mean_design(sample) @ self.regression.covariance_root if sample.estimates_mean else None
        return self.build_rows(self.minimum.covariance, design)

    @cached_property
    def score_covariance(self) -> Array:
        """The covariance of the score along `gaussian_steps`; near the identity for Gaussian rows."""
        sample, steps = self.sample, self.gaussian_steps
        reml = sample.reml and sample.rows is not None  # otherwise its term is the same for all rows
        scatter = self.sandwich_rows.sum_score_products(self.jacobian, reml, self.has_missing_values)
        return steps @ scatter @ steps.T * ((1 + sample.is_complex) / 2) ** 2

    @cached_property
    def effective_parameter_count(self) -> float:
        """Takeuchi's trace: the mean of the likelihood-ratio statistic for the true parameters."""
        count = np.trace(self.score_covariance)
        if self.sample.estimates_mean and not self.sample.reml:
            count += (1 + self.sample.is_complex) * np.trace(self.sandwich_rows.coefficient_sandwich).real
        return float(count)

    @cached_property
    def reported_steps(self) -> Array:
        return self.constrained.get_reported_steps(self.steps)

    @cached_property
    def closed_form_errors(self) -> Array | None:
        """The standard errors of the entries of a large model that needs no information matrix for them."""
        minimum, model = self.minimum, self.minimum.problem.model
        if model.parameter_count <= MAX_INFORMATION_PARAMETERS or not isinstance(model, AffineModel):
            return None
        if self.sample.rows is not None or self.sample.robust or model.is_complex:
            return None
        if minimum.active.names or len(minimum.active.implicit_equalities):
            return None
        variances = model.compute_entry_variances(minimum.covariance)
        return None if variances is None else np.sqrt(variances / self.deviance_scale)

    @cached_property
    def parameter_errors(self) -> Array:
        """Of the reported parameters; NaN where they are withheld."""
        if (entries := self.closed_form_errors) is not None:
            reported = self.constrained.reported_model.linearize(self.minimum.parameters)
            return (reported.basis_left_inverse @ entries.ravel()).real
        errors = np.linalg.norm(self.reported_steps, axis=0) * ~self.distribution.is_fixed
        return np.where(self.distribution.is_withheld, np.nan, errors)

    @cached_property
    def entry_errors(self) -> Array:
        """Of the entries of Σ, with NaN where they are withheld; for a complex entry, the root of E|error|²."""
        if self.closed_form_errors is not None:
            return self.closed_form_errors
        variances, steps, distribution = np.zeros(self.jacobian.matrix_shape), self.steps, self.distribution
        chunk_size = max(1, MAX_CHUNK_ENTRIES // variances.size)
        for start in range(0, len(steps), chunk_size):
            variances += (np.abs(self.jacobian.apply(steps[start : start + chunk_size])) ** 2).sum(axis=0)
        deviations = np.sqrt(np.abs(np.diagonal(self.minimum.covariance, 0, -2, -1)))
        units = CANCELLATION_TOLERANCE * deviations[..., :, None] * deviations[..., None, :]
        is_constant = variances * self.deviance_scale <= units**2
        errors = np.sqrt(variances) * ~is_constant
        if distribution.is_withheld.any():
            reported = self.constrained.reported_model
            jacobian = reported.linearize(self.constrained.get_reported_parameters(self.minimum.parameters))
            step, is_pinned = make_generic_step(reported.compute_scales(self.sample.variances)), distribution.is_pinned
            errors[np.abs(jacobian.apply(step * (distribution.is_withheld & ~is_pinned))) > units] = np.nan
            errors[(np.abs(jacobian.apply(step * is_pinned)) > units) & is_constant] = np.nan
        return errors

    def compute_function_error(self, gradient: Array) -> float:
        """Return the standard error of a function of the reported parameters with this `gradient`.

        Parameters that a bound pins count as constants. The result is NaN if they determine the function, or if it
        depends on another parameter whose error is withheld.
        """
        distribution, steps, is_used = self.distribution, self.reported_steps, gradient != 0
        error = float(np.linalg.norm(steps @ (gradient * ~distribution.is_pinned)))
        is_constant = error <= CANCELLATION_TOLERANCE * np.linalg.norm(steps, axis=0) @ np.abs(gradient)
        return np.nan if (is_used & distribution.is_withheld & (is_constant | ~distribution.is_pinned)).any() else error

    def get_coefficient_tests(self, method: Method) -> AsymptoticTests:
        if not isinstance(method, str) or method not in METHOD_NAMES:
            raise InputError(t"{Argument('method')} must be one of {format_labels(METHOD_NAMES)}, not {method!r}")
        if method not in self._tests:
            self._tests[method] = self._build_coefficient_tests(method)
        return self._tests[method]

    def _build_coefficient_tests(self, method: Method) -> AsymptoticTests:
        if self.sample.robust:
            if method == "kenward_roger":
                raise InputError(
                    t"the Kenward–Roger method assumes Gaussian data and a correct structure; use the default method, "
                    t"or refit without {Argument('robust', 'True')}"
                )
            if method == "asymptotic":
                return AsymptoticTests(self.regression, self.sandwich_rows.coefficient_sandwich)
            return SandwichTests(self.regression, self.sandwich_rows)
        if method == "asymptotic":
            return AsymptoticTests(self.regression)
        if method == "kenward_roger" and not self.sample.reml:
            raise InputError(t"the Kenward–Roger method needs a REML fit; refit with {Argument('reml', 'True')}")
        try:
            steps = self.distribution.observed_steps
        except InputError as error:
            raise InputError(
                t"{METHOD_NAMES[method]} degrees of freedom need the covariance of the parameters ({error.message}); "
                t"pass {Argument('method', repr('asymptotic'))}"
            ) from error
        return (KenwardRogerTests if method == "kenward_roger" else SatterthwaiteTests)(self.regression, steps)
