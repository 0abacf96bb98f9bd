"""Validated observations: rows of data, or a sample covariance."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from string.templatelib import Template
from typing import Any

import numpy as np

from conegauss.data.frames import get_column_order
from conegauss.data.observations import DESIGN, GROUPS, WEIGHTS, Observations, read_observations
from conegauss.errors import Argument, InputError
from conegauss.utils.arrays import (
    Array,
    as_hermitian,
    check_magnitude,
    conjugate_transpose,
    symmetrize,
)
from conegauss.utils.labels import Labels, align_square_frame, format_labels, get_column_labels, validate_labels
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import get_diagonal, standardize, try_cholesky

# Per variable, the eigenvalue of a correlation matrix below which it counts as singular.
SINGULAR = 1e-14
# A residual sum of squares this far below that of the values themselves is rounding error.
ROUNDING = 1e-28
# The Hessian holds squares of reciprocal variances, which must stay within double precision.
EXTREME_VARIANCE = 1e120
# A design column is aliased if its residual on the earlier columns is below this fraction of its norm.
ALIASED = 1e-10
# The least eigenvalue of a normalized Gram matrix that proves full rank despite rounding.
WELL_CONDITIONED = 1e-8
QR_CHUNK_ROWS = 2**14
# With a design, a variable with fewer values than this takes its scale from the values of all variables.
MIN_SCALE_VALUES = 4

COV = Argument("cov")
CENTERED, REML = Argument("assume_centered", "True"), Argument("reml", "True")


@dataclass(frozen=True, eq=False)
class Sample:
    """Either `covariance`, when it is a sufficient statistic, or the `rows` themselves.

    `covariance` has divisor n, or n − 1 under REML. `rows` is (n, d) with NaN for a missing value; a whole column may
    be missing. Its mean is `design @ β`, or without a design free unless `mean` is given. `variances` are positive
    scales. `design` has full column rank on the observed values and is zero elsewhere. If columns of the user's design
    were aliased, `aliased_names` names them and `design_columns` holds the indices of the others.

    `rows` are the rows `row_indices` of `observations`, those that have a value. `weights` and `groups` have one entry
    for each, and `n` is the sum of the weights. Without a design each group has its own mean.
    """

    labels: Labels
    variances: Array
    is_complex: bool
    n: float | None
    covariance: Array | None = None
    log_det: float | None = None
    mean: Array | None = None
    estimates_mean: bool = False
    rows: Array | None = None
    design: Array | None = None
    coefficient_names: Labels = ()
    reml: bool = False
    empty_rows: int = 0
    aliased_names: Labels = ()
    design_columns: Array | None = None
    observations: Observations | None = None
    row_indices: Array | None = None
    weights: Array | None = None
    groups: Array | None = None
    robust: bool = False

    @property
    def dimension(self) -> int:
        return len(self.labels)

    @property
    def group_labels(self) -> tuple[Hashable, ...]:
        return () if self.observations is None else self.observations.group_labels

    @cached_property
    def value_count(self) -> float | None:
        """The number of observed values, each counted with the weight of its row."""
        if self.rows is None:
            return None if self.n is None else _as_int_if_whole(self.n * self.dimension)
        counts = np.count_nonzero(~np.isnan(self.rows), axis=1)
        return _as_int_if_whole(counts.sum() if self.weights is None else self.weights @ counts)

    @cached_property
    def observed_variables(self) -> Array:
        """(d,) mask of the variables that have at least one observed value."""
        return np.ones(self.dimension, bool) if self.rows is None else ~np.isnan(self.rows).all(axis=0)

    @cached_property
    def free_means(self) -> Array:
        """(groups, d) mask of the means that are estimated without a design: those with an observed value."""
        if self.groups is None or self.rows is None:
            return self.observed_variables[None] & self.estimates_mean
        mask = np.zeros((len(self.group_labels), self.dimension), bool)
        np.logical_or.at(mask, self.groups, ~np.isnan(self.rows))
        return mask & self.estimates_mean

    @property
    def coefficient_count(self) -> int:
        """The number of mean parameters."""
        return int(self.free_means.sum()) if self.design is None else self.design.shape[2]

    def regular_covariance(
        self,
        what: str | Template,
        remedy: str | Template = "use the default fit (no approximation), which accepts such data",
    ) -> Array:
        if self.covariance is None:
            raise InputError(
                t"{what} needs one sample covariance, which data with missing values, a design, "
                t"groups or a covariance for each row do not have; {remedy}"
            )
        if self.log_det is None:
            raise InputError(t"{what} needs a regular sample covariance, but this one is singular; {remedy}")
        return self.covariance


def read_sample(
    data: Any = None,
    *,
    cov: Any = None,
    n: float | None = None,
    labels: Iterable[object] | None = None,
    assume_centered: bool = False,
    design: Any = None,
    reml: bool = False,
    groups: Any = None,
    weights: Any = None,
    robust: bool = False,
    needs_rows: Callable[[Observations], bool] | None = None,
) -> Sample:
    """Validate the arguments that describe the observations, and reduce complete data to their covariance.

    `needs_rows` is called once the rows are validated, and says whether the model has to keep them even so.
    """
    if (data is None) == (cov is None):
        raise InputError(t"give either data (one sample a row) or {COV} (a sample covariance), and not both")
    if assume_centered not in (True, False) or reml not in (True, False):
        raise InputError(f"assume_centered and reml must be True or False, not {assume_centered!r} and {reml!r}")
    if robust not in (True, False):
        raise InputError(f"robust must be True or False, not {robust!r}")
    if design is not None and assume_centered:
        raise InputError(t"{DESIGN} models the mean and {CENTERED} says it is zero; drop one")
    if reml and assume_centered:
        raise InputError(t"{REML} corrects for an estimated mean, but {CENTERED} says it is known; drop one")
    if cov is not None:
        if design is not None or reml:
            raise InputError(t"{DESIGN} and {REML} need the samples themselves; pass data in place of {COV}")
        if robust:
            raise InputError(t"{Argument('robust', 'True')} needs the samples themselves; pass data in place of {COV}")
        if groups is not None or weights is not None:
            raise InputError(t"{GROUPS} and {WEIGHTS} need the samples themselves; pass data in place of {COV}")
        return _from_covariance(cov, None if n is None else _as_sample_size(n), labels)
    observations = data
    if not isinstance(data, Observations):  # a bootstrap passes its resamples in validated form
        observations = read_observations(data, n=n, labels=labels, design=design, groups=groups, weights=weights)
    keeps_rows = needs_rows is not None and needs_rows(observations)
    if robust:  # the sandwich reads the rows later, when the user may have changed them
        observations = replace(observations, rows=observations.rows.copy())
    return reduce_observations(observations, assume_centered, reml, keeps_rows, bool(robust))


def reduce_observations(
    observations: Observations, assume_centered: bool, reml: bool, keeps_rows: bool, robust: bool = False
) -> Sample:
    """Return the sample of the rows that have a value: their covariance if that suffices, unless `keeps_rows`."""
    names, rows, observed, weights = observations.labels, observations.rows, observations.observed, observations.weights
    design, groups, is_complete = observations.design, observations.groups, bool(observed.all())
    used = np.arange(len(rows)) if is_complete else np.flatnonzero(observed.any(axis=1))
    if not len(used):
        raise InputError("every value of the data is NaN; give at least one observed value", variables=names)
    fields: dict[str, Any] = {"observations": observations, "empty_rows": len(rows) - len(used), "reml": reml}
    if fields["empty_rows"]:
        rows, observed, is_complete = rows[used], observed[used], bool(observed[used].all())
        design, weights, groups = (None if part is None else part[used] for part in (design, weights, groups))
    fields |= {"row_indices": used, "weights": weights, "estimates_mean": not assume_centered, "robust": robust}
    n = len(rows) if weights is None else _as_int_if_whole(weights.sum())
    if design is None and not assume_centered and len(rows) == 1:
        raise InputError(
            t"one sample cannot give both a mean and a covariance; pass {CENTERED} if the mean is known to be zero, "
            t"or {Argument('design', 'np.ones((d, 1))')} for one common mean"
        )
    if design is None and groups is None and is_complete and not keeps_rows:
        check_variable_count(len(names), rows.itemsize)
        sample = _from_complete_rows(rows, names, n, fields)
    else:
        check_magnitude(rows, "data")
        rows = rows if fields["empty_rows"] else rows.copy()
        if design is not None:
            fields |= _drop_aliased_columns(design, observations.design_names)
        variances = _get_scales(_compute_variances(rows, observed, assume_centered, design is not None), names)
        mean = np.zeros(len(names)) if assume_centered else None
        sample = Sample(names, variances, np.iscomplexobj(rows), n, mean=mean, rows=rows, groups=groups, **fields)
        _check_restricted_count(sample.value_count or 0, sample.coefficient_count, reml and weights is not None)
    return sample


def _as_int_if_whole(value: float) -> float:
    return round(value) if abs(value - round(value)) <= 1e-12 * value else float(value)


def _as_sample_size(n: Any) -> float:
    if isinstance(n, bool) or not isinstance(n, int | float | np.integer | np.floating) or not 1 <= n < np.inf:
        raise InputError(f"n must be a number of at least 1, not {n!r}")
    return _as_int_if_whole(float(n))


def _check_restricted_count(value_count: float, coefficient_count: int, applies: bool) -> None:
    if applies and value_count <= coefficient_count:
        raise InputError(
            t"{WEIGHTS} count as numbers of rows, and these leave {REML} no degrees of freedom; scale them to sum "
            t"to the sample size"
        )


def _compute_variances(rows: Array, observed: Array, assume_centered: bool, has_design: bool) -> Array:
    """Return the variance of each column's observed values; 0 for a column that is constant or has none."""
    counts, values = observed.sum(axis=0), np.where(observed, rows, 0)
    deviations = values if assume_centered else (values - values.sum(axis=0) / np.maximum(counts, 1)) * observed
    variances = np.vecdot(deviations.T, deviations.T).real / np.maximum(counts, 1)
    if (has_design or assume_centered) and counts.min() < MIN_SCALE_VALUES:
        pooled = np.mean(np.abs(rows[observed]) ** 2) if assume_centered else rows[observed].var()
        variances[counts < MIN_SCALE_VALUES] = pooled
    # A constant column keeps the rounding error of its mean, which is no variance.
    variances[variances < ROUNDING * np.abs(values).max(axis=0) ** 2] = 0
    return variances


def check_variable_count(count: int, itemsize: int = 8) -> None:
    """Raise InputError if a covariance of `count` variables exceeds the memory limit."""
    check_memory(
        12.0 * itemsize * count**2,
        f"a covariance of {count} variables",
        "check that rows are samples and columns are variables",
    )


def _drop_aliased_columns(values: Array, names: Labels) -> dict[str, Any]:
    """Return the fields of `Sample` that describe the design."""
    independent = find_independent_columns(values.reshape(-1, len(names)))
    if independent.all():
        return {"design": values, "coefficient_names": names}
    if not independent.any():
        raise InputError(t"{DESIGN} is zero at every observed value; for a mean of zero pass {CENTERED} instead")
    return {
        "design": values[:, :, independent],
        "coefficient_names": tuple(compress(names, independent)),
        "aliased_names": tuple(compress(names, ~independent)),
        "design_columns": np.flatnonzero(independent),
    }


def find_independent_columns(matrix: Array) -> Array:
    """Return the mask of the columns that are not linear combinations of the columns before them."""
    count = matrix.shape[1]
    gram = conjugate_transpose(matrix) @ matrix
    squared_norms = get_diagonal(gram)
    if squared_norms.min() > 0 and np.linalg.eigvalsh(standardize(gram, squared_norms))[0] > WELL_CONDITIONED:
        return np.ones(count, bool)
    # The Gram matrix squares the condition number, so the rank is read from a QR factor, built in chunks.
    factor = matrix[:0]
    for start in range(0, len(matrix), QR_CHUNK_ROWS):
        factor = np.linalg.qr(np.vstack([factor, matrix[start : start + QR_CHUNK_ROWS]]), mode="r")
    basis, independent = factor[:, :0], np.zeros(count, bool)
    for index, column in enumerate(factor.T):
        residual = column
        for _ in range(2):  # the second Gram-Schmidt pass restores orthogonality
            residual = residual - basis @ (conjugate_transpose(basis) @ residual)
        if (norm := np.linalg.norm(residual)) > ALIASED * np.linalg.norm(column):
            basis, independent[index] = np.column_stack([basis, residual / norm]), True
    return independent


def _from_complete_rows(rows: Array, names: Labels, n: float, fields: dict[str, Any]) -> Sample:
    mean, weights, reml, estimates_mean = (
        np.zeros(len(names)),
        fields["weights"],
        fields["reml"],
        fields["estimates_mean"],
    )
    _check_restricted_count(n, 1, reml)
    with np.errstate(over="ignore", invalid="ignore"):
        if estimates_mean:
            mean = (np.ones(len(rows)) if weights is None else weights) @ rows / n
            rows = rows - mean
        scaled = rows if weights is None else rows * np.sqrt(weights)[:, None]
        # Σ = E[x xᴴ] for a row x, hence the conjugate on the right.
        covariance = scaled.T @ conjugate_transpose(scaled.T)
        covariance /= n - reml
        # A constant column keeps the rounding error of its mean, which is no variance.
        for column in (get_diagonal(covariance) <= 1e-20 * abs(mean) ** 2).nonzero()[0]:
            if (rows[:, column] == rows[0, column]).all():
                covariance[column] = covariance[:, column] = 0
    is_complex = covariance.dtype.kind == "c"
    covariance = symmetrize(covariance) if is_complex else covariance
    variances = _get_scales(get_diagonal(covariance), names)
    log_det = _compute_log_det(covariance, variances) if len(rows) - estimates_mean >= len(names) else None
    return Sample(names, variances, is_complex, n, covariance, log_det, mean, **fields)


def _from_covariance(cov: Any, n: float | None, labels: Iterable[object] | None) -> Sample:
    own = get_column_labels(cov)
    matrix = cov if own is None else align_square_frame(cov, own, "cov")
    covariance = as_hermitian(matrix, "cov")
    names = validate_labels(own if labels is None else labels, len(covariance))
    if (order := get_column_order(cov, names)) is not None:
        covariance = covariance[np.ix_(order, order)]
    variances = _get_scales(np.abs(get_diagonal(covariance)), names)
    log_det = _compute_log_det(covariance, variances)
    # Single precision, or rounding to print, can hide that a matrix is singular, as one of n < d samples is.
    low_precision = np.asarray(matrix).dtype in (np.float32, np.complex64) or (n is not None and n < len(names))
    if log_det is None or low_precision:
        with np.errstate(over="ignore"):
            scaled = standardize(covariance, variances)
        rounding = (2e-7 if low_precision else 1e-10) * len(names)
        values, vectors = np.linalg.eigh(scaled if np.abs(scaled).max() < 2 else -np.eye(1))
        if values[0] < -rounding:
            least = np.linalg.eigvalsh(covariance)[0]
            raise InputError(
                f"cov is not positive semidefinite: it has the eigenvalue {least:.6g}. "
                "Pass the data themselves (NaN for a missing value), or correct the matrix"
            )
        if low_precision and (noise := (np.abs(values) > SINGULAR) & (values < rounding)).any():
            error = vectors[:, noise] * values[noise] @ conjugate_transpose(vectors[:, noise])
            covariance, log_det = covariance - symmetrize(standardize(error, 1 / variances)), None
    return Sample(names, variances, covariance.dtype.kind == "c", n, covariance, log_det)


def _get_scales(variances: Array, names: Labels) -> Array:
    """Return the variances with their median in place of any zero."""
    if variances.min() > 1 / EXTREME_VARIANCE and variances.max() < EXTREME_VARIANCE:
        return variances
    varies = variances != 0
    extreme = varies & ~((variances > 1 / EXTREME_VARIANCE) & (variances < EXTREME_VARIANCE))
    if extreme.any():
        variables = list(compress(names, extreme))
        raise InputError(
            f"the variance of {format_labels(variables)} is outside "
            f"{1 / EXTREME_VARIANCE:g} to {EXTREME_VARIANCE:g}; change its units",
            variables=variables,
        )
    return np.where(varies, variances, np.median(variances[varies]) if varies.any() else 1.0)


def _compute_log_det(covariance: Array, variances: Array) -> float | None:
    factor = try_cholesky(covariance)
    if factor is None:
        return None
    pivots = get_diagonal(factor) ** 2
    # Rounding can let a singular matrix through, but then with a small pivot.
    near_singular = (pivots < 1e-6 * variances).any()
    if near_singular and np.linalg.eigvalsh(standardize(covariance, variances))[0] < SINGULAR * len(variances):
        return None
    return float(np.log(pivots).sum())
