"""The members of `Fit` that test the mean."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from conegauss.errors import Argument, InputError
from conegauss.inference.coefficients import AsymptoticTests, ContrastTest, Method
from conegauss.inference.contrasts import read_hypothesis
from conegauss.inference.marginal_means import (
    Adjustment,
    Averaging,
    adjust_differences,
    build_mean_contrasts,
    drop_aliased_columns,
    take_differences,
)
from conegauss.results.base import FitBase, build_frame, lazy_attribute
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels
from conegauss.utils.linalg import get_diagonal


class CoefficientInference(FitBase):
    @property
    @abstractmethod
    def coefficient_names(self) -> Labels: ...

    def _get_coefficient_tests(self, method: Method) -> AsymptoticTests:
        self._check_mean_estimated()
        return self._get_analysis("tests of coefficients are").get_coefficient_tests(method)

    @lazy_attribute
    def coefficient_covariance(self) -> Array:
        """The covariance of `coefficients` with no small-sample correction: (Σᵢ ZᵢᴴΣᵢ⁻¹Zᵢ)⁻¹, or the robust one."""
        self._check_mean_estimated()
        self._estimate.check_unpenalized("standard errors are")
        return self._analysis.get_coefficient_tests("asymptotic").covariance

    @property
    def coefficient_standard_errors(self) -> Array:
        """The roots of the diagonal of `coefficient_covariance`."""
        return np.sqrt(get_diagonal(self.coefficient_covariance))

    def coefficient_table(self, method: Method = "satterthwaite", level: float = 0.95) -> Any:
        """Return a t test and a confidence interval for each coefficient.

        Parameters
        ----------
        method : {"satterthwaite", "kenward_roger", "asymptotic"}
            Satterthwaite's method sets the degrees of freedom. Kenward and Roger's also enlarges the standard errors,
            and needs a REML fit. The asymptotic method is a z test.
        level : float, default 0.95

        Returns
        -------
        pandas.DataFrame
            By coefficient: `estimate`, `standard_error`, `df`, `statistic`, `p_value`, `lower` and `upper`.
        """
        tests, names = self._get_coefficient_tests(method), self.coefficient_names
        return build_frame(tests.tabulate(np.eye(len(names)), level), names, "coefficient")

    def test_contrast(self, contrast: Any, method: Method = "satterthwaite") -> ContrastTest:
        """Test that linear functions of the coefficients are zero: one by t, or several together by F.

        Parameters
        ----------
        contrast : (q,) or (k, q) array_like, mapping or str
            Weights in the order of `coefficient_names`, or by name. Text holds equations in those names, separated
            by commas, as in "arm[T.b] - arm[T.c] = 1"; the name of a term, such as "arm:C(week)", stands for all its
            coefficients.
        method : str
            As in `coefficient_table`.

        Returns
        -------
        ContrastTest
        """
        tests = self._get_coefficient_tests(method)
        return tests.test_hypothesis(*read_hypothesis(contrast, self.coefficient_names, self._sample.is_complex))

    def marginal_means(
        self,
        factor: str | Sequence[str],
        by: str | Sequence[str] | None = None,
        *,
        pairwise: bool = False,
        at: Mapping[str, Any] | None = None,
        weights: Averaging = "equal",
        adjust: Adjustment = None,
        method: Method = "satterthwaite",
        level: float = 0.95,
    ) -> Any:
        """Return the estimated marginal (least-squares) means of a fit to a long table with a formula.

        The fitted mean is averaged over the levels of the formula's other factors, with each covariate at its mean.

        Parameters
        ----------
        factor : str or sequence of str
            The columns of the table whose levels are compared.
        by : str or sequence of str, optional
            Columns within whose levels the comparison is repeated.
        pairwise : bool, default False
            Whether to return each level less each later one.
        at : mapping, optional
            The value or values to use for some columns, as in `{"baseline": 20, "week": [4, 8]}`.
        weights : {"equal", "proportional"}
            Of the other factors' levels: equal, or by their numbers of observed values.
        adjust : {None, "tukey", "bonferroni"}
            Makes the p-values and intervals of the differences simultaneous within each level of `by`.
        method, level
            As in `coefficient_table`.

        Returns
        -------
        pandas.DataFrame
            The columns `by`, then `factor` or "contrast", then those of `coefficient_table`. A mean that aliased
            coefficients leave undetermined is NaN.
        """
        import pandas as pd

        sample = self._sample
        table = None if sample.observations is None else sample.observations.table
        if table is None or table.formula is None or sample.design is None:
            raise InputError(
                "marginal means need a formula; fit the data and design of cg.repeated_measures(..., formula), or use "
                "test_contrast"
            )
        if adjust is not None and not pairwise:
            raise InputError(t"{Argument('adjust')} applies to differences; pass {Argument('pairwise', 'True')}")
        factors, by = ([name] if isinstance(name, str) else list(name or ()) for name in (factor, by))
        tests = self._get_coefficient_tests(method)
        means = build_mean_contrasts(sample, table, factors, by, at or {}, weights)
        means = take_differences(means, len(factors)) if pairwise else means
        columns = tests.tabulate(drop_aliased_columns(means.contrasts, sample), level)
        if adjust is not None:
            adjust_differences(columns, adjust, means.level_count, level)
        # R cannot read pandas's Arrow strings.
        keys = means.keys.astype(dict.fromkeys(means.keys.select_dtypes("str"), object))
        return pd.concat([keys, pd.DataFrame(columns)], axis=1)
