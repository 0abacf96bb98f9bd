"""The likelihood-ratio test of a model against the unstructured one, and the fit indices that follow from it."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from conegauss.constraints.constrained_model import build_constrained_model
from conegauss.data.sample import Sample
from conegauss.errors import ConegaussError, InputError
from conegauss.inference.analysis import Analysis
from conegauss.optimize import ConicSolver, OptimizerOptions
from conegauss.search.mixed.groups import search_groups
from conegauss.search.multistart import initialize_search, search_minima
from conegauss.search.optimality import compute_discrepancy, count_unstructured_parameters
from conegauss.search.problem import build_problem
from conegauss.structures import CovarianceModel, DataLayout, Structure, Unstructured
from conegauss.structures.algebra import Diagonal
from conegauss.structures.mixed.groups import GroupedModel, NonlinearGroupedModel
from conegauss.utils.linalg import get_diagonal

# A summary fits the unstructured model only up to this many parameters, or twice those of the model under test.
MAX_SUMMARY_PARAMETERS = 100
# The noncentral chi-square probabilities at the two ends of the 90% interval of RMSEA.
RMSEA_PROBABILITIES = (0.95, 0.05)


class LikelihoodRatio(NamedTuple):
    """The test of a model against the unstructured one with the same mean.

    Attributes
    ----------
    chi_square : float
        For a robust fit, divided by its scaling factor.
    df : int
        The degrees of freedom.
    p_value : float

    Examples
    --------
    >>> cg.fit(cov=[[2, 1], [1, 3]], n=50, structure=cg.Toeplitz()).likelihood_ratio.df
    1
    """

    chi_square: float
    df: int
    p_value: float


class FitIndices(NamedTuple):
    """Measures of the distance between a model and the unstructured one, as in structural equation modelling.

    Attributes
    ----------
    rmsea, rmsea_lower, rmsea_upper : float
        The root mean square error of approximation, and its 90% confidence interval.
    cfi, tli : float
        The comparative fit index and the Tucker–Lewis index, relative to independent variables.
    srmr : float
        The root mean square of the residual covariances, each over the unstructured standard deviations.

    Examples
    --------
    >>> indices = cg.fit(cov=[[2, 1], [1, 3]], n=200, structure=cg.Toeplitz()).fit_indices
    >>> round(indices.rmsea, 2), round(indices.cfi, 2)
    (0.21, 0.75)
    """

    rmsea: float
    rmsea_lower: float
    rmsea_upper: float
    cfi: float
    tli: float
    srmr: float


class Misfit(NamedTuple):
    """The `deviance` from the unstructured fit, whose mean under the model is `scaling` times `df`."""

    deviance: float
    df: int
    scaling: float = 1.0

    @property
    def excess(self) -> float:
        return self.deviance - self.scaling * self.df

    def to_test(self) -> LikelihoodRatio:
        from scipy.special import chdtrc

        if not self.scaling > 0:
            raise InputError(
                f"the robust scaling factor of the test is {self.scaling:.3g}, not positive, as can happen with few "
                "rows or a poor model; compare the models by AIC instead"
            )
        chi_square = self.deviance / self.scaling
        return LikelihoodRatio(chi_square, self.df, float(chdtrc(self.df, chi_square)) if self.df > 0 else 1.0)


def is_test_costly(sample: Sample, parameter_count: int) -> bool:
    """Return whether the test needs an unstructured fit that costs far more than a model of this size."""
    count = count_unstructured_parameters(sample.dimension, sample.is_complex)
    return sample.rows is not None and count > max(MAX_SUMMARY_PARAMETERS, 2 * parameter_count)


def _has_group_moments(analysis: Analysis) -> bool:
    """Return whether the rows of each group are complete, and share their mean and covariance."""
    sample, model = analysis.sample, analysis.constrained.model
    return sample.design is None and not analysis.has_missing_values and shares_covariance_within_groups(model)


def shares_covariance_within_groups(model: CovarianceModel) -> bool:
    return (model.stack.inner if isinstance(model, GroupedModel | NonlinearGroupedModel) else model).row_index is None


def _estimate_mean_deviance(analysis: Analysis) -> float:
    """Return the mean of the deviance, from the fourth moments of each group (Satorra and Bentler 1994).

    That is the effective parameter count of the unstructured model at this estimate, less that of this model.
    """
    rows, sample, count = analysis.sandwich_rows, analysis.sample, 0.0
    for group in range(len(sample.group_labels) or 1):
        members = slice(None) if sample.groups is None else sample.groups == group
        weights, residuals, weighted = rows.weights[members], rows.residuals[members], rows.weighted_residuals[members]
        covariance = residuals.T * weights @ residuals.conj() / weights.sum()
        # The squared norm of each row's outer product less their mean, in the metric of the estimate.
        forms = np.vecdot(weighted, weighted @ covariance.T).real
        squares = rows.distances[members] ** 2 - 2 * forms + np.average(forms, weights=weights)
        count += rows.score_weights[members] @ squares / weights.sum() * (1 + sample.is_complex) / 2
    return float(count - np.trace(analysis.score_covariance))


def compute_scaling(smaller: Analysis, larger: Analysis, df: int) -> float:
    """Return the robust mean of the deviance between two nested fits, for each degree of freedom."""
    has_same_means = np.array_equal(smaller.sample.free_means, larger.sample.free_means)
    if has_same_means and _has_group_moments(smaller) and _has_group_moments(larger):
        return (_estimate_mean_deviance(smaller) - _estimate_mean_deviance(larger)) / df
    return (larger.effective_parameter_count - smaller.effective_parameter_count) / df


def estimate_inflation(sample: Sample) -> float:
    """Return the relative excess of the deviance's mean over its degrees of freedom, to first order in 1/n."""
    d, n = sample.dimension, (sample.n or np.inf) / (len(sample.group_labels) or 1)
    return (2 * d**2 + 3 * d - 1) / (6 * n * (d + 1))


class UnstructuredComparison:
    """Compares `analysis`, which has one covariance for each group, with the unstructured fit of its sample."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis, self.sample = analysis, (sample := analysis.sample)
        self.group_count = len(sample.group_labels) or 1
        self.parameter_count = self.group_count * count_unstructured_parameters(sample.dimension, sample.is_complex)
        if sample.rows is None:
            sample.regular_covariance("the likelihood-ratio test", "compare models by AIC instead")

    def _refit(self, structure: Structure, starts: int | None = None) -> Analysis:
        sample = self.sample
        layout = DataLayout(sample.labels, sample.is_complex, sample.observations)
        problem = build_problem(
            sample, build_constrained_model(structure, None, layout), OptimizerOptions(), ConicSolver()
        )
        if sample.groups is not None:
            return Analysis(search_groups(problem, 0, starts, prove=lambda _: None).best)
        return Analysis(search_minima(problem, initialize_search(problem), 0, starts).best)

    @cached_property
    def _unstructured(self) -> Analysis:
        """The fit of a sample of rows."""
        sample, constrained, blocks = self.sample, self.analysis.constrained, self.analysis.minimum.problem.blocks
        assert blocks is not None
        if isinstance(constrained.structure, Unstructured) and constrained.is_unconstrained:
            return self.analysis
        if len(sample.rows) < sample.dimension or blocks.pair_counts.min() < 2:  # type: ignore[arg-type]
            raise InputError(
                "the likelihood-ratio test needs the unstructured fit, which has no maximum with so few rows for each "
                "pair of variables; compare models by AIC instead"
            )
        try:
            return self._refit(Unstructured())
        except ConegaussError as error:
            raise InputError(
                t"the likelihood-ratio test needs the unstructured fit, and there {error.message}. Or compare by AIC"
            ) from error

    def _measure_misfit(self, analysis: Analysis) -> Misfit:
        minimum, is_complete = analysis.minimum, self.sample.rows is None
        discrepancy = compute_discrepancy(minimum) if is_complete else minimum.value - self._unstructured.minimum.value
        df, scaling = self.parameter_count - minimum.free_parameter_count, 1.0
        if self.sample.robust and df > 0:
            if _has_group_moments(analysis):
                scaling = _estimate_mean_deviance(analysis) / df
            else:
                scaling = compute_scaling(analysis, self._unstructured, df)
        return Misfit(analysis.deviance_scale * max(discrepancy or 0.0, 0.0), df, scaling)

    @cached_property
    def misfit(self) -> Misfit:
        return self._measure_misfit(self.analysis)

    def _measure_baseline(self) -> Misfit:
        sample = self.sample
        if sample.covariance is None or sample.log_det is None or sample.robust:
            # Its misfit would set off restarts, though the residual variances are an accurate start.
            return self._measure_misfit(self._refit(Diagonal(), starts=1))
        discrepancy = float(np.log(get_diagonal(sample.covariance)).sum()) - sample.log_det
        return Misfit(self.analysis.deviance_scale * discrepancy, self.parameter_count - sample.dimension)

    def compute_fit_indices(self) -> FitIndices:
        """For a robust fit, these are the estimators of Brosseau-Liard and Savalei (2012, 2014)."""
        from scipy.special import chndtr, chndtrinc

        sample, misfit, test = self.sample, self.misfit, self.misfit.to_test()
        reference = self._unstructured.minimum.covariance if sample.covariance is None else sample.covariance
        variances, (rows, columns) = get_diagonal(reference), np.triu_indices(sample.dimension)
        residuals = (reference - self.analysis.minimum.covariance)[..., rows, columns]
        squares = np.mean(np.abs(residuals) ** 2 / (variances[..., rows] * variances[..., columns]), axis=-1)
        group_sizes = None if sample.groups is None else np.bincount(sample.groups, sample.weights)
        srmr = float(np.average(np.sqrt(squares), weights=group_sizes))
        if misfit.df <= 0:
            return FitIndices(0.0, 0.0, 0.0, 1.0, 1.0, srmr)
        noncentralities = [max(misfit.excess, 0.0)] + [
            misfit.scaling * chndtrinc(test.chi_square, test.df, p) if chndtr(test.chi_square, test.df, 0) > p else 0.0
            for p in RMSEA_PROBABILITIES
        ]
        rmsea = np.sqrt(np.array(noncentralities) * self.group_count / (misfit.df * self.analysis.deviance_scale))
        baseline = self._measure_baseline()
        cfi = 1 - misfit.excess / max(baseline.excess, misfit.excess) if misfit.excess > 0 else 1.0
        tli = 1 - misfit.excess * baseline.df / (baseline.excess * misfit.df) if baseline.excess > 0 else np.nan
        return FitIndices(*rmsea.tolist(), cfi, tli, srmr)  # type: ignore[call-arg]
