"""t and F tests of linear functions of the coefficients.

With R Rᴴ the model-based covariance of the coefficients, a contrast l is the direction u = Rᴴlᴴ. Each method
estimates its variance as uᴴΩu, and approximates the distribution of that estimate by a scaled chi-square.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from conegauss.errors import InputError
from conegauss.inference.regression import RegressionDerivatives
from conegauss.inference.rows import FittedRows
from conegauss.utils.arrays import Array, as_confidence_level, conjugate_transpose

type Method = Literal["satterthwaite", "kenward_roger", "asymptotic"]

METHOD_NAMES = {"satterthwaite": "Satterthwaite", "kenward_roger": "Kenward–Roger", "asymptotic": "asymptotic"}
# Contrasts of unit length are dependent if they have a singular value below this.
RANK_TOLERANCE = 1e-9
# More degrees of freedom than this come from rounding error in a variance that is known.
MAX_DF = 1e18


@dataclass(frozen=True, eq=False)
class ContrastTest:
    """The test of a linear hypothesis about the coefficients, as `Fit.test_contrast` returns it.

    Attributes
    ----------
    estimate, standard_error : float or ndarray
        Of the left side less the right side; arrays with one entry for each row of a joint hypothesis.
    df : float
        The degrees of freedom of t, or the denominator's of F; infinite for the asymptotic method.
    statistic : float
        t for one contrast, or its modulus for complex data; F for a joint hypothesis.
    p_value : float
        Two-sided for t.
    numerator_df : int
        The number of independent real restrictions.

    Examples
    --------
    >>> fit = cg.fit([[1.0, 2.0], [2.0, 4.5], [4.0, 5.0], [3.0, 6.5]], labels=["before", "after"], reml=True)
    >>> fit.test_contrast("after - before")  # the paired t-test
    estimate 2, standard error 0.612372, t = 3.266 on 3 df, p = 0.0469
    """

    estimate: float | complex | Array
    standard_error: float | Array
    df: float
    statistic: float
    p_value: float
    numerator_df: int

    def confidence_interval(self, level: float = 0.95) -> tuple[float, float]:
        """Return the t interval of one real contrast at this confidence `level`."""
        if not isinstance(self.estimate, float):
            raise InputError("a confidence interval needs one real contrast; test the rows one at a time")
        half_width = float(compute_critical_values(self.df, level) * self.standard_error)
        return self.estimate - half_width, self.estimate + half_width

    def __repr__(self) -> str:
        if isinstance(self.estimate, np.ndarray):
            return f"F = {self.statistic:.4g} on {self.numerator_df} and {self.df:.4g} df, p = {self.p_value:.3g}"
        return (
            f"estimate {self.estimate:.6g}, standard error {self.standard_error:.6g}, "
            f"{'t' if self.numerator_df == 1 else '|t|'} = {self.statistic:.4g} on {self.df:.4g} df, "
            f"p = {self.p_value:.3g}"
        )


def compute_critical_values(df: Array | float, level: float) -> Array:
    from scipy import special

    return np.asarray(special.stdtrit(df, (1 + as_confidence_level(level)) / 2))


def compute_p_values(f_statistics: Array | float, numerator_df: int, df: Array | float) -> Array:
    from scipy import special

    asymptotic = special.chdtrc(numerator_df, numerator_df * f_statistics)
    return np.where(np.isinf(df), asymptotic, special.fdtrc(numerator_df, df, f_statistics))


class AsymptoticTests:
    """Ω = I, with infinite degrees of freedom. `adjustment`, if given, is Ω."""

    def __init__(self, regression: RegressionDerivatives, adjustment: Array | None = None) -> None:
        self.regression, self.root, self.adjustment = regression, regression.covariance_root, adjustment
        # A complex contrast is two real ones with equal variances.
        self.multiplicity = 1 + np.iscomplexobj(self.root)

    @cached_property
    def covariance(self) -> Array:
        return self.root @ self._adjust(conjugate_transpose(self.root))

    def _adjust(self, directions: Array) -> Array:
        return directions if self.adjustment is None else self.adjustment @ directions

    def _compute_errors(self, directions: Array) -> Array:
        return np.sqrt(np.abs(np.vecdot(directions.T, self._adjust(directions).T)))

    def compute_df(self, direction: Array) -> float:
        """Return the degrees of freedom of the estimated variance along a unit `direction`."""
        return np.inf

    def compute_joint_df(self, directions: Array, axes: Array) -> tuple[float, float]:
        """Return the denominator degrees of freedom of a hypothesis, and a factor for its F statistic.

        Both the orthonormal `directions` and the uncorrelated unit `axes` span it. F is given the mean of the squared
        t statistics along the axes (Fai and Cornelius 1996).
        """
        dfs = np.array([self.compute_df(axis) for axis in axes.T])
        if dfs.min() <= 2:  # F has no mean
            return float(dfs[0] if np.allclose(dfs, dfs[0]) else 2), 1.0
        return 2 + _invert(np.mean(1 / (dfs - 2))), 1.0

    def tabulate(self, contrasts: Array, level: float, values: Array | float = 0.0) -> dict[str, Array]:
        """Return the columns of a table of t tests, one for each row of `contrasts @ coefficients == values`."""
        directions = conjugate_transpose(contrasts @ self.root)
        estimates, lengths = contrasts @ self.regression.coefficients - values, np.linalg.norm(directions, axis=0)
        errors = self._compute_errors(directions)
        with np.errstate(divide="ignore", invalid="ignore"):  # a zero contrast has no test
            dfs = np.array([self.compute_df(u) if np.isfinite(u).all() else np.nan for u in (directions / lengths).T])
            statistics = (estimates if self.multiplicity == 1 else np.abs(estimates)) / errors
        half_widths = compute_critical_values(dfs, level) * errors
        centers = estimates if self.multiplicity == 1 else np.nan
        return {
            "estimate": estimates,
            "standard_error": errors,
            "df": dfs,
            "statistic": statistics,
            "p_value": compute_p_values(statistics**2, self.multiplicity, dfs),
            "lower": centers - half_widths,
            "upper": centers + half_widths,
        }

    def test_hypothesis(self, contrasts: Array, values: Array) -> ContrastTest:
        """Return the t test of a (q,) contrast, or the F test of a (k, q) matrix of them."""
        if contrasts.ndim == 1:
            row = self.tabulate(contrasts[None], 0.95, values)
            fields = (row[name].item() for name in ("estimate", "standard_error", "df", "statistic", "p_value"))
            return ContrastTest(*fields, numerator_df=self.multiplicity)  # type: ignore[misc]
        estimates = contrasts @ self.regression.coefficients - values
        spanning = conjugate_transpose(contrasts @ self.root)
        lengths = np.linalg.norm(spanning, axis=0)
        basis, singular_values, mixing = np.linalg.svd(spanning / lengths, full_matrices=False)
        rank = int(np.count_nonzero(singular_values > RANK_TOLERANCE))
        basis, mixing, scaled_values = basis[:, :rank], mixing[:rank], values / lengths
        inconsistency = scaled_values - conjugate_transpose(mixing) @ (mixing @ scaled_values)
        if np.linalg.norm(inconsistency) > np.sqrt(RANK_TOLERANCE) * np.linalg.norm(scaled_values):
            raise InputError("the rows of the hypothesis contradict each other; remove the dependent ones")
        scores = mixing @ (estimates / lengths) / singular_values[:rank]
        variances = conjugate_transpose(basis) @ self._adjust(basis)
        if np.linalg.matrix_rank(variances, RANK_TOLERANCE, hermitian=True) < rank:
            raise InputError(f"the robust covariance of these {rank} contrasts is singular; test fewer of them")
        # The principal axes of the contrasts' covariance, as in mmrm and lmerTest.
        root = conjugate_transpose(np.linalg.cholesky(variances))
        rotation = np.linalg.svd(root @ conjugate_transpose(basis) @ spanning, full_matrices=False)[0]
        axes = basis @ np.linalg.solve(root, rotation)
        df, factor = self.compute_joint_df(basis, axes / np.linalg.norm(axes, axis=0))
        statistic = factor * float(np.vdot(scores, np.linalg.solve(variances, scores)).real) / rank
        errors = self._compute_errors(spanning)
        numerator_df = rank * self.multiplicity
        p_value = float(compute_p_values(statistic, numerator_df, df))
        return ContrastTest(estimates, errors, df, statistic, p_value, numerator_df)


class SatterthwaiteTests(AsymptoticTests):
    """The variance of the estimated variance by the delta method. `steps` S has Cov(θ) = SᵀS."""

    def __init__(self, regression: RegressionDerivatives, steps: Array) -> None:
        super().__init__(regression)
        self.steps = steps

    def _differentiate(self, directions: Array) -> Array:
        """Return the (r, k, k) changes of the covariance along `directions`, one for each of `steps`."""
        return np.moveaxis(self.regression.compute_first_order(directions) @ self.steps.T, -1, 0)

    def compute_df(self, direction: Array) -> float:
        return 2 * _invert(np.sum(self._differentiate(direction[:, None]).real ** 2))


class KenwardRogerTests(SatterthwaiteTests):
    """Kenward and Roger (1997), without the term in ∂²Σ, so that the result does not depend on the parameterisation."""

    def __init__(self, regression: RegressionDerivatives, steps: Array) -> None:
        super().__init__(regression, steps)
        identity = np.eye(len(self.root))
        changes = self._differentiate(identity).reshape(-1, len(identity))
        self.adjustment = identity + 2 * (regression.sum_second_order(steps) - conjugate_transpose(changes) @ changes)

    def compute_joint_df(self, directions: Array, axes: Array) -> tuple[float, float]:
        changes, size = self._differentiate(directions), self.multiplicity * directions.shape[1]
        a1 = np.sum((self.multiplicity * np.trace(changes, axis1=1, axis2=2).real) ** 2)
        a2 = self.multiplicity * np.sum(np.abs(changes) ** 2)
        if directions.shape[1] == 1 or a2 < 1 / MAX_DF:
            return self.compute_df(directions[:, 0]), 1.0
        # g interpolates between the two cases that have an exact F test: an analysis of variance, and Hotelling's T².
        is_real = self.multiplicity == 1
        g = ((size + is_real) * a1 - (size * is_real + 4) * a2) / ((size + 2) * a2)
        c1, c2, c3 = np.array([g, size - g, size + 2 - g]) * (a1 + 6 * a2) / (2 * size * (3 * size + 2 - 2 * g))
        inverse_mean = 1 - a2 / size
        with np.errstate(divide="ignore", invalid="ignore"):
            rho = (1 + c1) * inverse_mean**2 / (size * (1 - c2) ** 2 * (1 - c3))
            df = 4 + (size + 2) / (size * rho - 1)
            factor = df * inverse_mean / (df - 2)
        if not (df > 0 and 0 < factor < np.inf):
            raise InputError(
                "no F distribution has the Kenward–Roger moments of this test, because there are too few rows; "
                "test fewer contrasts, or use the Satterthwaite method"
            )
        return float(df), float(factor)


class SandwichTests(AsymptoticTests):
    """Ω from the scores of the rows, with the degrees of freedom of Bell and McCaffrey (2002)."""

    def __init__(self, regression: RegressionDerivatives, rows: FittedRows) -> None:
        super().__init__(regression, rows.coefficient_sandwich)
        self.rows = rows

    def compute_df(self, direction: Array) -> float:
        # The variance is a quadratic form in Gaussian errors whose eigenvalues are those of diag(c) − b bᴴ.
        b, weights = self.rows.apply_information(direction), self.rows.frequencies
        c, squares = (b @ direction.conj()).real, np.vecdot(b, b).real
        trace_of_square = weights @ (c * (c - 2 * squares)) + np.sum(np.abs(conjugate_transpose(b) * weights @ b) ** 2)
        return float(self.multiplicity * (weights @ (c - squares)) ** 2 * _invert(trace_of_square))


def _invert(value: float) -> float:
    return float(1 / value) if value > 1 / MAX_DF else np.inf
