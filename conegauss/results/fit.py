"""The result of a fit. Everything but the estimate itself is computed on first use."""

from dataclasses import replace
from math import log, pi
from typing import Any

import numpy as np

from conegauss.errors import InputError
from conegauss.results.base import convert_restricted_objective, lazy_attribute
from conegauss.results.certificate import Certificate
from conegauss.results.coefficient_inference import CoefficientInference
from conegauss.results.estimates import Estimate, LocalMinimum
from conegauss.results.model_inference import ModelInference
from conegauss.results.parameter_inference import ParameterInference
from conegauss.results.summary import format_brief, format_html, format_summary
from conegauss.structures import Structure
from conegauss.structures.newick import format_newick
from conegauss.structures.tree import ScaledTreeModel, TreeModel
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels


class Fit(ParameterInference, CoefficientInference, ModelInference):
    """An estimated covariance, with what is proved about it and the means to use it.

    An attribute that is not valid for this fit raises `UnavailableError`, an `InputError`, with the reason.

    Attributes
    ----------
    labels : tuple of str
    parameters : ndarray of shape (p,)
        Those of `structure`, in the order of `parameter_names`.
    structure : Structure
    objective : float
        −2/n times the log-likelihood less its constant; for complete data, log det Σ + tr(Σ⁻¹S).
    n : int, float or None
        The number of rows with an observed value, or the sum of their weights.
    reml : bool
    setup_time, solve_time : float
        In seconds.

    Examples
    --------
    >>> fit = cg.fit(cov=[[2, 1], [1, 4]], n=50, structure=cg.Toeplitz())
    >>> fit.parameter_names, fit.parameters.round(6), fit.optimality
    (('lag 0', 'lag 1'), array([3., 1.]), 'global')
    """

    def __init__(self, estimate: Estimate, setup_time: float, solve_time: float) -> None:
        self._sample, self._estimate = estimate.sample, estimate
        self.structure: Structure = estimate.constrained.structure
        self.labels: Labels = self._sample.labels
        self.n: float | None = self._sample.n
        self.reml: bool = self._sample.reml
        self.parameters: Array = estimate.best.parameters.copy()
        self.objective: float = self._convert_objective(estimate.best.objective)
        self.setup_time, self.solve_time = setup_time, solve_time

    @property
    def _reml_weight(self) -> float:
        """Complete data under REML are fitted as n − 1 centred rows."""
        return 1 - 1 / self.n if self.reml and self.n and self._sample.rows is None else 1.0

    def _convert_objective(self, value: float) -> float:
        if self._reml_weight == 1:
            return value
        return convert_restricted_objective(value, self._get_row_count("REML"), len(self.labels))

    @property
    def optimality(self) -> str:
        """What is known of the estimate: "global", "local" or "approximate"."""
        return self._estimate.optimality

    @property
    def parameter_names(self) -> Labels:
        """One name for each of `parameters`."""
        return self._estimate.constrained.reported_model.parameter_names

    @lazy_attribute
    def sample_covariance(self) -> Array:
        """S, with divisor n, or n − 1 under REML. With missing values or a design: pairwise, of the residuals."""
        if self._sample.covariance is not None:
            return self._sample.covariance.copy()
        blocks = self._estimate.minimum.problem.blocks
        assert blocks is not None
        return np.where(blocks.pair_counts > 0, blocks.pairwise_covariance, np.nan)

    @property
    def values_used(self) -> float | None:
        """The number of values of the data that entered the likelihood, each counted with its weight."""
        return self._sample.value_count

    @lazy_attribute
    def log_likelihood(self) -> float:
        """The log-likelihood with its constant; the restricted one under REML."""
        n, sample = self._get_row_count("the log-likelihood"), self._sample
        value_count = (sample.value_count or 0) - self.reml * sample.coefficient_count
        if sample.is_complex:
            return -(n * self.objective + value_count * log(pi))
        return -(n * self.objective + value_count * log(2 * pi)) / 2

    @lazy_attribute
    def certificate(self) -> Certificate:
        """The evidence for `optimality`."""
        certificate = self._estimate.build_certificate()
        return replace(certificate, gap=certificate.gap and certificate.gap * self._reml_weight)

    @lazy_attribute
    def duals(self) -> list[Any]:
        """One for each constraint, in its shape: for `a <= b`, `a << b` or `a == b`, the z of L + ⟨z, a − b⟩."""
        return [dual * self._reml_weight for dual in self._estimate.get_reported_duals()]

    @property
    def penalty(self) -> float:
        """The value of `penalty=` at the estimate, or 0 without one. The fit minimises `objective + penalty`."""
        return self._estimate.penalty * self._reml_weight

    @property
    def auxiliary(self) -> dict[str, float]:
        """The value of each `Scalar` of the constraints and the penalty, by name."""
        return dict(self._estimate.auxiliary)

    @lazy_attribute
    def minima(self) -> list[LocalMinimum]:
        """The distinct minima that the search found, best first."""
        return [
            LocalMinimum(self._convert_objective(m.objective), m.covariance, m.parameters)
            for m in self._estimate.minima
        ]

    @lazy_attribute
    def lower_bound(self) -> float:
        """A value that the objective of no feasible matrix is below."""
        return self._convert_objective(self._estimate.compute_lower_bound())

    @lazy_attribute
    def parameter_count(self) -> int:
        """The number of free real parameters of the covariance, and of the mean if it was estimated from data."""
        sample = self._sample
        return self._estimate.minimum.free_parameter_count + sample.coefficient_count * (1 + sample.is_complex)

    @lazy_attribute
    def aic(self) -> float:
        """Akaike's information criterion: −2 `log_likelihood` + 2 `parameter_count`."""
        return -2 * self.log_likelihood + 2 * self.parameter_count

    @lazy_attribute
    def _bic_sample_size(self) -> float:
        n = self._get_row_count("BIC")
        return n if n > 1 else self.values_used or 1

    @lazy_attribute
    def bic(self) -> float:
        """The Bayesian information criterion. Its sample size is `n`, or `values_used` if there is only one row."""
        return -2 * self.log_likelihood + log(self._bic_sample_size) * self.parameter_count

    @property
    def coefficient_names(self) -> Labels:
        """One name for each of `coefficients`."""
        sample = self._sample
        if sample.design is not None or not sample.estimates_mean:
            return sample.coefficient_names
        prefixes = [f"{label}: " for label in sample.group_labels] or [""]
        return tuple(prefixes[group] + self.labels[index] for group, index in np.argwhere(sample.free_means))

    @property
    def aliased_coefficients(self) -> Labels:
        """The columns of the design that were dropped, because earlier ones determine them on the observed values."""
        return self._sample.aliased_names

    @lazy_attribute
    def components(self) -> dict[str, Array]:
        """The named arrays that the structure builds the covariance from, such as "loadings"; it may have none."""
        return self._estimate.constrained.reported_model.compute_components(self.parameters.copy())

    def _get_tree_model(self) -> TreeModel | ScaledTreeModel:
        if not isinstance(model := self._estimate.constrained.reported_model, TreeModel | ScaledTreeModel):
            raise InputError(f"only a fit of Tree(...) has edges, and this is one of {self.structure!r}")
        return model

    @lazy_attribute
    def edge_lengths(self) -> dict[str, float]:
        """The length of the edge above each node of a fitted tree."""
        return self._get_tree_model().get_edge_lengths(self.parameters)

    @lazy_attribute
    def newick(self) -> str:
        """The fitted tree, with its edge lengths."""
        return format_newick(self._get_tree_model().topology, list(self.edge_lengths.values()))

    def to_frame(self) -> Any:
        """Return the covariance as a labelled pandas frame."""
        import pandas as pd

        # R cannot read pandas's Arrow strings.
        labels = pd.Index(self.labels, dtype=object)
        return pd.DataFrame(self.covariance, index=labels, columns=labels, copy=True)

    def summary(self) -> str:
        """Return the fit as text, with the inference that is valid for it."""
        return format_summary(self, self._estimate)

    def __repr__(self) -> str:
        return format_brief(self, self._estimate)

    def _repr_html_(self) -> str:
        return format_html(self, self._estimate)
