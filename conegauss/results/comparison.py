"""Several fits of the same data, side by side."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from conegauss.data.sample import Sample
from conegauss.errors import Argument, InputError
from conegauss.inference.likelihood_ratio import is_test_costly
from conegauss.results.fit import Fit
from conegauss.utils.arrays import Array

# Moments of the same data agree to this fraction of their mean square, for each variable.
MOMENT_TOLERANCE = 1e-11
# The relative difference between the invariants of equivalent designs.
DESIGN_TOLERANCE = 1e-10


def compare(fits: Iterable[Fit] | Mapping[str, Fit]) -> Any:
    """Return the information criteria of several fits of the same data.

    Parameters
    ----------
    fits : iterable of Fit, or mapping from str to Fit
        The keys of a mapping name the rows.

    Returns
    -------
    pandas.DataFrame
        One row for each fit, in the order given. If all have the same model of the mean, `chi_square`, `df` and
        `p_value` test each against the model in `tested_against`, not against each other. They are NaN where the
        test is invalid, or needs an unstructured fit that costs far more than the fit itself.

    Raises
    ------
    InputError
        If the likelihoods are not comparable.

    Examples
    --------
    >>> fits = [cg.fit(cov=[[2, 1], [1, 2.2]], n=50, structure=s) for s in (cg.Unstructured(), cg.Toeplitz())]
    >>> cg.compare(fits)["aic"].idxmin()
    'Toeplitz()'
    """
    import pandas as pd

    if not isinstance(fits, Iterable):
        raise InputError("compare takes a list of fits, or a mapping from names to fits")
    named = list(fits.items()) if isinstance(fits, Mapping) else [(None, fit) for fit in fits]
    if not named or not all(isinstance(fit, Fit) for _, fit in named):
        raise InputError("compare takes one or more results of cg.fit; leave out anything else")
    first, rows = named[0][1], []
    for _, fit in named:
        rows.append([fit.parameter_count, fit.log_likelihood, fit.aic, fit.bic, fit.optimality])
        check_comparable(first, fit)
    names = [repr(fit.structure) if name is None else name for name, fit in named]
    # R cannot read pandas's Arrow strings.
    columns = ["parameters", "log_likelihood", "aic", "bic", "optimality"]
    table = pd.DataFrame(rows, pd.Index(names, object, name="model"), columns).astype({"optimality": object})
    table.insert(3, "delta_aic", table["aic"] - table["aic"].min())
    if all(have_same_mean(first._sample, fit._sample) for _, fit in named):
        tests = zip(*(_try_test(fit) for _, fit in named), strict=True)
        for name, values in zip(("chi_square", "df", "p_value"), tests, strict=True):
            table.insert(table.shape[1] - 1, name, values)
        table.insert(table.shape[1] - 1, "tested_against", pd.Series("Unstructured()", table.index, object))
    return table


def _try_test(fit: Fit) -> tuple[float, ...]:
    with suppress(InputError):
        if not is_test_costly(fit._sample, len(fit.parameters)):
            return fit.likelihood_ratio
    return (np.nan,) * 3


def have_same_mean(first: Sample, other: Sample) -> bool:
    if first.design is None and other.design is None:
        return first.estimates_mean == other.estimates_mean and (
            not first.estimates_mean or np.array_equal(first.groups, other.groups)  # type: ignore[arg-type]
        )
    return np.array_equal(first.design, other.design)  # type: ignore[arg-type]


def _have_equivalent_designs(first: Sample, other: Sample) -> bool:
    """Return whether two designs for the same data give the same restricted likelihood, as reordered ones do.

    That requires one column space, which is judged by the residual sum of squares, and one det XᴴX.
    """
    if first.design is None or other.design is None or first.coefficient_count != other.coefficient_count:
        return False
    return np.allclose(_compute_design_invariants(first), _compute_design_invariants(other), 0, DESIGN_TOLERANCE)


def _compute_design_invariants(sample: Sample) -> tuple[float, float]:
    """Return the logarithms of √det XᴴX and of the norm of the least-squares residuals."""
    assert sample.design is not None and sample.rows is not None
    observed = ~np.isnan(sample.rows)
    design = np.broadcast_to(sample.design, (*observed.shape, sample.design.shape[2]))
    columns = np.column_stack([design[observed], sample.rows[observed]])
    if sample.weights is not None:
        columns *= np.sqrt(sample.weights)[observed.nonzero()[0], None]
    logarithms = np.log(np.abs(np.linalg.qr(columns, mode="r").diagonal()))
    return logarithms[:-1].sum(), logarithms[-1]


def check_comparable(first: Fit, other: Fit) -> None:
    """Raise InputError unless the two likelihoods are those of the same data."""
    a, b = first._sample, other._sample
    if first.reml != other.reml:
        raise InputError("REML and maximum-likelihood fits cannot be compared; fit all of them one way")
    is_same_data = (a.n, a.value_count, a.dimension, a.is_complex) == (b.n, b.value_count, b.dimension, b.is_complex)
    if is_same_data and (a.observations is None) != (b.observations is None):
        raise InputError(
            t"only some of these fits come from {Argument('cov')}, so their means are not counted alike; "
            t"fit all one way"
        )
    if is_same_data and a.covariance is not None and b.covariance is not None:
        moments, others = (np.sort(np.abs(_compute_second_moments(sample)), axis=None) for sample in (a, b))
        is_same_data = np.allclose(moments, others, 1e-7, 1e-13 * moments[-1])
    if is_same_data and a.observations is not None:
        center = np.nanmean(a.mean if a.rows is None else a.rows)  # type: ignore[arg-type]
        (total, *squares), (other_total, *other_squares) = (_compute_moments(sample, center) for sample in (a, b))
        # A mean far above the standard deviation adds its rounding error to each residual.
        tolerance = MOMENT_TOLERANCE * (squares[0] + 1e-4 * abs(center) * squares[0] ** 0.5) * a.dimension
        is_same_data = np.allclose(
            [abs(total - other_total) * squares[0] ** 0.5, *squares], [0, *other_squares], 0, tolerance
        )
    if not is_same_data:
        raise InputError("these fits are of different data, so their likelihoods cannot be compared")
    if first.reml and not (have_same_mean(a, b) or _have_equivalent_designs(a, b)):
        raise InputError(
            "REML fits with different designs or groups of means cannot be compared; refit them with reml=False"
        )


def _compute_second_moments(sample: Sample) -> Array:
    """Return E[x xᴴ] about zero, which is the same however the mean was treated."""
    assert sample.covariance is not None and sample.n is not None
    mean = np.zeros(sample.dimension) if sample.mean is None else sample.mean
    return sample.covariance * (1 - sample.reml / sample.n) + np.outer(mean, mean.conj())


def _compute_moments(sample: Sample, center: complex) -> tuple[complex, float, float]:
    """Return the means of each row's sum, sum of squares and squared sum about `center`.

    They depend neither on the order of rows or variables, nor on how the sample holds the data.
    """
    if sample.rows is None:
        assert sample.covariance is not None and sample.mean is not None and sample.n is not None
        covariance, mean = sample.covariance * (1 - sample.reml / sample.n), sample.mean - center
        # Under assume_centered the covariance is about zero, and the mean of the data is not kept.
        if not sample.estimates_mean:
            assert sample.observations is not None
            return _compute_moments(replace(sample, rows=sample.observations.rows[sample.row_indices]), center)
        squares = np.trace(covariance) + np.vdot(mean, mean)
        return mean.sum(), squares.real, covariance.sum().real + abs(mean.sum()) ** 2
    rows = np.nan_to_num(sample.rows - center)
    sums = rows.sum(axis=1)
    total, *squares = np.average([sums, np.vecdot(rows, rows), np.abs(sums) ** 2], axis=1, weights=sample.weights)
    return total, squares[0].real, squares[1].real
