"""The members of `Fit` that give standard errors and intervals for the covariance."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from conegauss.errors import Argument, InputError, UnavailableError
from conegauss.inference.derived import DerivedParameter, IntervalMethod, ParameterFunction, check_interval_method
from conegauss.inference.intervals import compute_wald_intervals
from conegauss.inference.profile import LikelihoodProfile
from conegauss.results.base import FitBase, build_frame, lazy_attribute
from conegauss.utils.arrays import Array, as_confidence_level
from conegauss.utils.labels import format_list


class ParameterInference(FitBase):
    def _check_identified(self) -> None:
        if names := self._estimate.not_identified:
            message = f"standard errors of parameters are withheld: {format_list(names)} are not identified; drop one"
            raise UnavailableError(message, parameters=names)

    def _check_some_given(self, errors: Array, subject: str = "standard errors are") -> Array:
        if np.isnan(errors).any() and not (errors > 0).any():
            self._check_interior(subject)
            raise UnavailableError(f"{subject} withheld: parameters are not identified at this estimate")
        return errors

    @lazy_attribute
    def standard_errors(self) -> Array:
        """(d, d) standard errors of the entries; 0 for a fixed one, and NaN where an active inequality affects one."""
        return self._check_some_given(self._get_analysis("standard errors are").entry_errors)

    @lazy_attribute
    def parameter_standard_errors(self) -> Array:
        """(p,) standard errors of the parameters; NaN for one that an active inequality involves or fixes."""
        analysis = self._get_analysis("standard errors are")
        self._check_identified()
        return self._check_some_given(analysis.parameter_errors)

    @lazy_attribute
    def parameter_covariance(self) -> Array:
        """(p, p) covariance of the parameters; NaN in the row and column of one without a standard error."""
        factors = np.sign(self.parameter_standard_errors)
        steps = self._analysis.reported_steps * factors
        return np.where(np.isnan(np.outer(factors, factors)), np.nan, steps.T @ steps)

    @lazy_attribute
    def _profile(self) -> LikelihoodProfile:
        analysis = self._get_analysis("profile intervals are")
        if self._sample.robust:
            raise InputError(
                t"profile intervals assume Gaussian data; with {Argument('robust', 'True')} use Wald intervals or "
                t"cg.bootstrap"
            )
        self._check_identified()
        return LikelihoodProfile(analysis.minimum, analysis.deviance_scale)

    def confidence_intervals(self, level: float = 0.95, method: IntervalMethod = "wald") -> Array:
        """Return an interval for each parameter, within its range.

        Parameters
        ----------
        level : float, default 0.95
        method : {"wald", "profile"}
            The Wald interval of a variance is symmetric in its logarithm, and that of a correlation in Fisher's z.
            A profile interval holds the values that a likelihood-ratio test accepts; it also exists on a bound.
            One of its limits is NaN if the refits near it do not converge.

        Returns
        -------
        ndarray of shape (p, 2)
        """
        level, model = as_confidence_level(level), self._estimate.constrained.reported_model
        lower, upper = (limits.astype(float) for limits in model.get_parameter_ranges())
        bounds, reduction = np.column_stack([lower, upper]), self._estimate.minimum.problem.reduction
        if reduction.linear_block is not None and model is reduction.constrained.model:
            for row, column, limit in zip(*reduction.simple_bounds, strict=True):
                is_upper = reduction.linear_block.constraint.matrix[row, column] < 0
                bounds[column, int(is_upper)] = np.clip(limit, *bounds[column])
        if check_interval_method(method) == "wald":
            intervals = compute_wald_intervals(self.parameters, self.parameter_standard_errors, (lower, upper), level)
            return np.clip(intervals, bounds[:, :1], bounds[:, 1:])
        limits = [
            self._profile.find_limits(partial(_select_parameter, index), level, name, tuple(bounds[index]))
            for index, name in enumerate(model.parameter_names)
        ]
        return np.reshape(limits, bounds.shape)

    def parameter_table(self, level: float = 0.95, method: IntervalMethod = "wald") -> Any:
        """Return a pandas frame, by parameter, of `estimate`, `standard_error`, `lower` and `upper`.

        Parameters
        ----------
        level, method
            As in `confidence_intervals`.
        """
        lower, upper = self.confidence_intervals(level, method).T
        errors = self._analysis.parameter_errors
        columns = {"estimate": self.parameters, "standard_error": errors, "lower": lower, "upper": upper}
        return build_frame(columns, self._estimate.constrained.reported_model.parameter_names, "parameter")

    def derive(self, function: Callable[[Any], float]) -> DerivedParameter:
        """Return the estimate, standard error and intervals of a smooth function of the parameters.

        Parameters
        ----------
        function : callable
            It takes the parameters, indexed by name or position, to one number: `lambda θ: θ["A"] / θ["E"]`.

        Returns
        -------
        DerivedParameter
        """
        model = self._estimate.constrained.reported_model
        scales, ranges = model.compute_scales(self._sample.variances), model.get_parameter_ranges()
        differentiable = ParameterFunction(function, model.parameter_names, scales, ranges)
        value, gradient = differentiable(self.parameters.copy())
        if not np.isfinite([value, *gradient]).all():
            raise InputError(f"the function or its derivative is not finite at the estimate, where it is {value}")

        def compute_error() -> float:
            analysis = self._get_analysis("the standard error is")
            self._check_identified()
            error = np.array(analysis.compute_function_error(gradient))
            return float(self._check_some_given(error, "the standard error is"))

        def find_limits(level: float) -> tuple[float, float]:
            if not gradient.any():
                raise InputError(
                    t"{Argument('method', repr('profile'))} needs a function with a nonzero gradient at the estimate; "
                    t"take the interval of the parameter itself"
                )
            return self._profile.find_limits(differentiable, level, "the function")

        return DerivedParameter(value, compute_error, find_limits)


def _select_parameter(index: int, theta: Array) -> tuple[float, Array]:
    return float(theta[index]), 1.0 * (np.arange(len(theta)) == index)
