"""The members of `Fit` that judge the model as a whole: its test, its fit indices and its residuals."""

from typing import Any, Literal

import numpy as np

from conegauss.errors import Argument, InputError
from conegauss.inference.likelihood_ratio import (
    FitIndices,
    LikelihoodRatio,
    UnstructuredComparison,
    shares_covariance_within_groups,
)
from conegauss.results.base import lazy_attribute
from conegauss.results.prediction import Prediction
from conegauss.utils.arrays import Array


class ModelInference(Prediction):
    @property
    def robust(self) -> bool:
        """Whether standard errors and tests are the sandwich ones, which do not assume Gaussian data."""
        return self._sample.robust

    @property
    def _shares_covariance_within_groups(self) -> bool:
        return shares_covariance_within_groups(self._estimate.constrained.model)

    @lazy_attribute
    def _comparison(self) -> UnstructuredComparison:
        analysis = self._get_analysis("the likelihood-ratio test is")
        if not self._shares_covariance_within_groups:
            raise InputError("the likelihood-ratio test needs one covariance for all rows; use cg.anova or AIC instead")
        self._check_interior("the likelihood-ratio test is")
        return UnstructuredComparison(analysis)

    @lazy_attribute
    def likelihood_ratio(self) -> LikelihoodRatio:
        """The chi-square test of this model against the unstructured one with the same mean; scaled if `robust`."""
        return self._comparison.misfit.to_test()

    @lazy_attribute
    def fit_indices(self) -> FitIndices:
        """RMSEA, CFI, TLI and SRMR, wherever `likelihood_ratio` exists."""
        return self._comparison.compute_fit_indices()

    def _build_row_frame(self, values: Array) -> Any:
        """Return values of the sample's rows as a frame of all rows of the data."""
        import pandas as pd

        observations = self._get_observations("a residual or fitted value")
        full = np.full(observations.rows.shape, np.nan, values.dtype)
        full[self._sample.row_indices] = values
        full[~observations.observed] = np.nan
        return pd.DataFrame(full, observations.index, pd.Index(self._sample.labels, object))

    @lazy_attribute
    def fitted_values(self) -> Any:
        """A pandas frame of the fitted mean of each observed value, without random effects; NaN for a missing one."""
        self._get_observations("a fitted value")
        return self._build_row_frame(self._analysis.means)

    def residuals(self, kind: Literal["raw", "pearson", "normalized"] = "raw") -> Any:
        """Return the data less `fitted_values`, as a pandas frame.

        Parameters
        ----------
        kind : {"raw", "pearson", "normalized"}
            Pearson residuals are divided by their fitted standard deviations. Normalized ones are multiplied by the
            inverse Cholesky factor of their row's covariance, which makes them uncorrelated under the model.
        """
        if kind not in ("raw", "pearson", "normalized"):
            raise InputError(t"{Argument('kind')} must be 'raw', 'pearson' or 'normalized', not {kind!r}")
        self._get_observations("a residual")
        if kind == "raw":
            return self._build_row_frame(self._analysis.residuals)
        rows = self._analysis.build_rows(self._estimate.best.covariance)
        return self._build_row_frame(rows.standardize() if kind == "pearson" else rows.whiten())
