"""The bootstrap of a fit."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from conegauss.data.conditional import RowCovariances, index_covariances
from conegauss.data.observations import Observations
from conegauss.errors import Argument, ConegaussError, InputError
from conegauss.fitting import fit, fit_stack
from conegauss.inference.rows import split_weights
from conegauss.parallel.chunks import run_in_chunks
from conegauss.parallel.many import checked_options
from conegauss.parallel.stacked import fit_together, supports_data, supports_options
from conegauss.results import Fit
from conegauss.results.base import build_frame, lazy_attribute
from conegauss.utils.arrays import Array, as_confidence_level, as_count
from conegauss.utils.labels import Labels, format_list
from conegauss.utils.limits import check_memory

# The most bytes of resampled rows that a worker holds at once.
RESAMPLED_BYTES = 2**26
# If a larger fraction of the resamples has no fit, the others are no fair sample.
MAX_FAILURE_FRACTION = 0.25
# The options of `fit` that `Observations` holds.
DATA_OPTIONS = ("cov", "n", "labels", "design", "groups", "weights", "robust")
PARAMETRIC = Argument("parametric", "True")


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """A fit and its refits to resampled data.

    Attributes
    ----------
    fit : Fit
        The fit to the data themselves.
    parameters : ndarray of shape (resamples, p)
    coefficients : ndarray of shape (resamples, q)
        It has no columns if no mean was estimated.
    failures : dict of int to ConegaussError
        The error of each resample that has no fit. These are NaN in the arrays, and left out of errors and intervals.

    Examples
    --------
    >>> data = np.random.default_rng(0).standard_normal((50, 3))
    >>> result = cg.bootstrap(data, cg.Toeplitz(), resamples=20)
    >>> result.parameters.shape, result.to_frame().columns.tolist()
    ((20, 3), ['estimate', 'standard_error', 'lower', 'upper'])
    """

    fit: Fit
    parameters: Array
    coefficients: Array
    failures: dict[int, ConegaussError]

    @lazy_attribute
    def covariances(self) -> Array:
        """(resamples, d, d), or with groups (resamples, groups, d, d)."""
        model = self.fit._estimate.constrained.reported_model
        if not self.fit._shares_covariance_within_groups:
            raise InputError("the rows of this fit have different covariances; use the parameters")
        shape = (len(self.parameters), *model.matrix_shape)
        check_memory(24.0 * np.prod(shape, dtype=float), f"keeping {shape[0]} covariances", "use the parameters")
        covariances, is_fitted = np.full(shape, np.nan, model.dtype), ~np.isin(range(shape[0]), list(self.failures))
        covariances[is_fitted] = model.compute_matrix(self.parameters[is_fitted])
        return covariances

    @property
    def standard_errors(self) -> Array:
        """The standard deviations of the entries of `covariances`."""
        return self._drop_failures(self.covariances).std(axis=0, ddof=1)

    @property
    def parameter_standard_errors(self) -> Array:
        """(p,) standard deviations of `parameters`."""
        return self._drop_failures(self.parameters).std(axis=0, ddof=1)

    @property
    def coefficient_standard_errors(self) -> Array:
        """(q,) standard deviations of `coefficients`."""
        return self._drop_failures(self.coefficients).std(axis=0, ddof=1)

    def confidence_intervals(self, level: float = 0.95) -> Array:
        """Return (p, 2) percentile intervals for the parameters.

        Parameters
        ----------
        level : float, default 0.95
        """
        return self._compute_percentiles(self.parameters, level).T

    def to_frame(self, level: float = 0.95) -> Any:
        """Return a pandas frame, by parameter, of `estimate`, `standard_error`, `lower` and `upper`.

        Parameters
        ----------
        level : float, default 0.95
        """
        return self._tabulate(self.fit.parameters, self.parameters, level, self.fit.parameter_names, "parameter")

    def coefficient_table(self, level: float = 0.95) -> Any:
        """Return the frame of `to_frame` for the coefficients. Complex ones have no interval.

        Parameters
        ----------
        level : float, default 0.95
        """
        return self._tabulate(
            self.fit.coefficients, self.coefficients, level, self.fit.coefficient_names, "coefficient"
        )

    def _tabulate(self, estimates: Array, draws: Array, level: float, names: Labels, index_name: str) -> Any:
        errors, (lower, upper) = self._drop_failures(draws).std(axis=0, ddof=1), self._compute_percentiles(draws, level)
        columns = {"estimate": estimates, "standard_error": errors, "lower": lower, "upper": upper}
        return build_frame(columns, names, index_name)

    def _compute_percentiles(self, draws: Array, level: float) -> Array:
        level = as_confidence_level(level)
        if np.iscomplexobj(draws):
            return np.full((2, draws.shape[1]), np.nan)
        return np.quantile(self._drop_failures(draws), [(1 - level) / 2, (1 + level) / 2], axis=0)

    def _drop_failures(self, values: Array) -> Array:
        return np.delete(values, list(self.failures), axis=0)

    def __repr__(self) -> str:
        head = f"Bootstrap of {self.fit.structure!r}: {len(self.parameters)} resamples"
        if self.failures:
            head += f", of which {len(self.failures)} failed and are left out (see .failures)"
        coefficients = "" if self.fit._sample.design is None else f"\n\n{self.coefficient_table()}"
        return f"{head}; 95% intervals\n{self.to_frame()}{coefficients}"


def bootstrap(
    data: Any = None,
    structure: Any = None,
    *,
    resamples: int = 1000,
    parametric: bool = False,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Bootstrap:
    """Fit `data`, then refit resamples of its rows, drawn with replacement within each group.

    Parameters
    ----------
    data, structure, **options
        As in `fit`.
    resamples : int, default 1000
    parametric : bool, default False
        Whether to draw Gaussian rows from the fit instead, with the same missing values. That also works from `cov=`
        and `n=`, and for one row.
    seed : int, default 0
        Resample k depends only on `seed` and k.
    n_jobs, progress
        As in `fit_many`.

    Returns
    -------
    Bootstrap

    Raises
    ------
    InputError
        If there are too few rows to resample, or over a quarter of the resamples have no fit.

    Examples
    --------
    >>> result = cg.bootstrap(cov=[[2, 1], [1, 2]], n=100, structure=cg.Toeplitz(), parametric=True, resamples=200)
    >>> result.parameter_standard_errors.round(1)
    array([0.2, 0.2])
    """
    resamples, seed = as_count(resamples, "resamples", 2), as_count(seed or 0, "seed", 0)
    if data is None and not (parametric and options.get("n")):
        raise InputError(
            t"the bootstrap resamples rows; pass the data, or {Argument('cov')} and {Argument('n')} with {PARAMETRIC}"
        )
    options = checked_options(options, "bootstrap", {"data"})
    original = fit(data, structure, seed=seed, **options)
    observations, covariances = _prepare_resampling(original, parametric)
    has_mean = original._sample.estimates_mean
    center, names = (original.coefficients, original.coefficient_names) if has_mean else (np.empty(0), ())
    size = 3.0 * resamples * (original.parameters.nbytes + center.nbytes)
    check_memory(size, f"keeping {resamples} estimates", "take fewer resamples")
    options = {name: value for name, value in options.items() if name not in DATA_OPTIONS} | {"seed": seed}
    model = original._estimate.constrained.model
    structure = original.structure.keep_parametrization(getattr(model, "inner", model) if model.group_labels else model)
    job = _Refits(observations, covariances, names, structure, options)

    is_plain = supports_options(job.options) and original._estimate.minimum.problem.is_stackable
    shortcut = job.refit_together if is_plain and supports_data(job.observations) else None
    outcomes = run_in_chunks(job, range(resamples), len(original.labels), n_jobs, progress, shortcut)
    parameters = np.full((resamples, len(original.parameters)), np.nan)
    coefficients, failures = np.full((resamples, len(center)), np.nan, center.dtype), {}
    for k, outcome in enumerate(outcomes):
        if isinstance(outcome, ConegaussError):
            failures[k] = outcome
        else:
            parameters[k], coefficients[k] = outcome
    if len(failures) > MAX_FAILURE_FRACTION * resamples:
        remedy = t"Use a structure with fewer parameters" if parametric else t"Pass {PARAMETRIC}"
        raise InputError(
            t"{len(failures)} of {resamples} resamples have no fit, so the others are no fair sample. {remedy}. "
            t"The first failed because {next(iter(failures.values())).message}"
        )
    # Parametric draws have mean zero: a mean would only shift the coefficients.
    return Bootstrap(original, parameters, coefficients + center * parametric, failures)


def _prepare_resampling(original: Fit, parametric: bool) -> tuple[Observations, RowCovariances | None]:
    """Return the rows to resample, and for a parametric bootstrap their fitted covariances."""
    sample, estimate = original._sample, original._estimate
    observations = sample.observations
    if observations is None:
        if (n := sample.n or 0) % 1:
            raise InputError(t"{Argument('n', str(n))} is no whole number, so no such resample exists; round it")
        shape = int(n), sample.dimension
        check_memory(96.0 * shape[0] * shape[1], "a resample", "use fit.standard_errors")
        rows = np.zeros(shape, complex if sample.is_complex else float)
        observations = Observations(sample.labels, rows, np.ones(shape, bool))
    if not parametric:
        if np.count_nonzero(observations.observed.any(axis=1)) < 2:
            raise InputError(t"every resample of one row is that row; pass {PARAMETRIC}")
        return observations, None
    if sample.weights is not None and (sample.weights != 1).any():
        raise InputError(t"{PARAMETRIC} draws each row once, so it takes no {Argument('weights')}; repeat the rows")
    row_index = estimate.constrained.model.row_index
    return observations, index_covariances(estimate.best.covariance, row_index, len(observations.rows))


@dataclass(frozen=True, eq=False)
class _Refits:
    """Draws resamples where they are fitted, so that only their numbers travel to a worker."""

    observations: Observations
    covariances: RowCovariances | None  # if the rows are drawn from the fit
    coefficient_names: Labels
    structure: Any
    options: dict[str, Any]

    def __call__(self, numbers: Sequence[int]) -> list[tuple[Array, Array] | ConegaussError]:
        stacks = (fit_stack(datasets, self.structure, **self.options) for datasets in self._draw_batches(numbers))
        return [self._read_estimates(refit) for stack in stacks for refit in stack]

    def refit_together(self, numbers: Sequence[int]) -> list[tuple[Array, Array] | None]:
        """As a call, for the resamples that `fit_together` serves; None for the others."""
        stacks = (fit_together(datasets, self.structure, self.options) for datasets in self._draw_batches(numbers))
        return [
            None if refit is None else (refit.parameters, refit.coefficients if self.coefficient_names else np.empty(0))
            for stack in stacks
            for refit in stack
        ]

    def _draw_batches(self, numbers: Sequence[int]) -> Iterator[list[Observations]]:
        rows, design = self.observations.rows, self.observations.design
        step = max(1, RESAMPLED_BYTES // (rows.nbytes + (0 if design is None else 4 * design.nbytes)))
        for start in range(0, len(numbers), step):
            yield [self._draw_resample(number) for number in numbers[start : start + step]]

    def _read_estimates(self, refit: Fit | ConegaussError) -> tuple[Array, Array] | ConegaussError:
        if isinstance(refit, ConegaussError):
            return refit
        if not self.coefficient_names:
            return refit.parameters, np.empty(0)
        if (names := refit.coefficient_names) != self.coefficient_names:
            lost = set(self.coefficient_names).symmetric_difference(names)
            return InputError(f"the resample does not identify the coefficients {format_list(sorted(lost))}")
        return refit.parameters, refit.coefficients

    def _draw_resample(self, number: int) -> Observations:
        """A resample of rows is a vector of weights, so that whatever describes a row stays with it."""
        rng, given = (
            np.random.default_rng(np.random.SeedSequence(self.options["seed"], spawn_key=(number,))),
            self.observations,
        )
        if self.covariances is not None:
            return replace(given, rows=self.covariances.draw_rows(given.observed, rng))
        # A row with no value is no sample, and drawing it would vary the sample size.
        is_used = given.observed.any(axis=1)
        frequencies, weights = split_weights(is_used * (1.0 if given.weights is None else given.weights))
        for group in range(len(given.group_labels) or 1):
            members = np.flatnonzero(is_used if given.groups is None else is_used & (given.groups == group))
            if (total := int(frequencies[members].sum())) == len(members):
                weights[members] *= np.bincount(rng.integers(total, size=total), minlength=total)
            else:
                weights[members] *= rng.multinomial(total, frequencies[members] / total)
        return replace(given, weights=weights * is_used, observed=given.observed & (weights[:, None] > 0))
