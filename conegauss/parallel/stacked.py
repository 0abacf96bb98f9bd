"""Many small, complete data sets as one array: validated, solved and judged together.

This is a shortcut for the data sets whose search would end after its first run. Any other is left to `fit_stack`.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np

from conegauss.data.observations import Observations
from conegauss.errors import ConegaussError
from conegauss.fitting import FitJob
from conegauss.objectives import make_affine_likelihood
from conegauss.objectives.envelope import is_below_tangent_point
from conegauss.optimize import OptimizationResult, Start, minimize
from conegauss.results import Fit
from conegauss.results.base import convert_restricted_objective
from conegauss.results.estimates import Estimate
from conegauss.search.budget import MAX_REDUCED_CHI_SQUARE
from conegauss.search.initialization import choose_first_start
from conegauss.search.optimality import count_unstructured_parameters
from conegauss.search.problem import MAX_STACKED_SIZE, Problem
from conegauss.search.refinement import MIN_PIVOT_RATIO
from conegauss.structures import AffineModel
from conegauss.utils.arrays import Array, conjugate_transpose, symmetrize
from conegauss.utils.elementwise import select
from conegauss.utils.linalg import get_diagonal, invert_factors

# Each fit keeps a copy of its rows. Larger data sets cost more to read than a separate fit does.
MAX_DATA_ENTRIES = 2**16
MIN_STACK_SIZE = 4
# The entries of the covariances and Hessians in one stack.
MAX_STACK_ENTRIES = 280_000
# Data are taken only well inside what `read_sample` accepts without further tests: the range of the variances, their
# least ratio to the squared mean, and the least squared Cholesky pivot relative to them.
MAX_VARIANCE, MIN_VARIANCE_RATIO, MIN_PIVOT = 1e100, 1e-18, 2e-6
_SHARED_OPTIONS = {"labels", "assume_centered", "reml", "seed", "starts", "tolerance", "max_iterations", "backend"}


def supports_options(options: dict[str, Any]) -> bool:
    """Return whether these options of `fit` allow the shortcut. Any that it does not know must be switched off."""
    others = (value for name, value in options.items() if name not in _SHARED_OPTIONS)
    starts = options.get("starts")
    return all(value is None or value is False for value in others) and (starts is None or np.array_equal(starts, 1))


def supports_data(data: Any) -> bool:
    """`data` is a user's data set, or the `Observations` of a bootstrap."""
    if isinstance(data, Observations):
        return data.design is data.groups is data.table is None and supports_data(data.rows)
    if type(data) is not np.ndarray or data.ndim != 2 or data.dtype.kind not in "fc":
        return False
    return 0 < data.shape[1] < min(len(data), MAX_STACKED_SIZE) and data.size <= MAX_DATA_ENTRIES


class _Moments(NamedTuple):
    """The sufficient statistics of data sets, and their positions in the caller's list."""

    indices: Array
    row_counts: Array
    means: Array
    covariances: Array
    log_dets: Array


@dataclass(frozen=True, eq=False)
class _Arguments:
    """What the fits of one stack share. `models` is the cache of their bound model."""

    structure: Any
    options: dict[str, Any]
    models: dict[Any, Any]

    def create_job(self, data: Any) -> FitJob:
        return FitJob(data, self.structure, models=self.models, **self.options)

    def build_estimate(self, data: Any, first_result: OptimizationResult | None) -> Estimate:
        job = self.create_job(data)
        job.first_result = first_result
        return job.finish()._estimate


def fit_together(datasets: Sequence[Any], structure: Any, options: dict[str, Any]) -> list[Fit | None]:
    """Return `fit(data, structure, **options)` for each of `datasets` that the shortcut serves, and otherwise None."""
    fits: list[Fit | None] = [None] * len(datasets)
    groups: dict[tuple[int, bool], dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, data in enumerate(datasets if supports_options(options) else ()):
        if supports_data(data):
            rows = getattr(data, "rows", data)
            groups[rows.shape[1], rows.dtype.kind == "c"][len(rows)].append(index)
    for (d, is_complex), by_row_count in groups.items():
        if sum(map(len, by_row_count.values())) < MIN_STACK_SIZE:
            continue
        start_time, retained, parts = perf_counter(), dict[int, Any](), []
        for n, members in by_row_count.items():
            for indices in batched(members, max(1, MAX_DATA_ENTRIES // (n * d)), strict=False):
                batch = [datasets[index] for index in indices]
                stack = np.array([getattr(data, "rows", data) for data in batch], complex if is_complex else float)
                is_validated = isinstance(batch[0], Observations)
                retained.update(zip(indices, batch if is_validated else stack, strict=True))
                weights = (
                    np.array([data.weights for data in batch])
                    if is_validated and batch[0].weights is not None
                    else None
                )
                parts.append(_compute_moments(stack, weights, np.array(indices), options))
        moments = _Moments(*map(np.concatenate, zip(*parts, strict=True)))
        if len(moments.indices):
            _fit_moments(_Arguments(structure, options, {}), moments, retained, start_time, fits.__setitem__)
    return fits


def _compute_moments(stack: Array, weights: Array | None, indices: Array, options: dict[str, Any]) -> _Moments:
    """Return the moments of those of a (k, n, d) `stack` that are finite and clearly nonsingular."""
    # An invalid flag is rejected later, by the first job.
    is_centered, reml = (np.array_equal(options.get(name, False), 1) for name in ("assume_centered", "reml"))
    counts = np.full(len(stack), stack.shape[1]) if weights is None else weights.sum(axis=1)
    with np.errstate(all="ignore"):
        means = np.zeros(stack.shape[::2])
        if not is_centered:
            means = (np.ones(stack.shape[1]) @ stack if weights is None else np.vecmat(weights, stack)) / counts[
                :, None
            ]
            stack = stack - means[:, None]
        scaled = (stack if weights is None else stack * np.sqrt(weights)[:, :, None]).mT
        covariances = scaled @ conjugate_transpose(scaled) / (counts - reml)[:, None, None]
        covariances = symmetrize(covariances) if covariances.dtype.kind == "c" else covariances
        variances = get_diagonal(covariances)
        roots, log_dets = invert_factors(covariances)
        is_regular = (variances < MAX_VARIANCE) & (
            variances > MIN_VARIANCE_RATIO * np.abs(means) ** 2 + 1 / MAX_VARIANCE
        )
        is_regular &= get_diagonal(roots) ** 2 * variances < 1 / MIN_PIVOT
        keep = is_regular.all(axis=1) & np.isfinite(log_dets)
    return _Moments(*select(keep, indices, counts, means, covariances, log_dets))


def _fit_moments(
    arguments: _Arguments,
    moments: _Moments,
    datasets: dict[int, Any],
    start_time: float,
    store: Callable[[int, Fit], None],
) -> None:
    """Pass the index and the fit of each data set whose first run is final to `store`."""
    try:
        job = arguments.create_job(datasets[int(moments.indices[0])])
    except ConegaussError:
        return
    problem, constrained = job.problem, job.constrained
    if problem is None or not problem.is_stackable or not isinstance(model := problem.model, AffineModel):
        return
    if not model.parameter_count or constrained.reported_model is not model:
        return
    setup_end, results = perf_counter(), list[OptimizationResult | None]()
    if model.is_unstructured and (estimates := model.estimate_parameters(moments.covariances)) is not None:
        points, values, results = estimates, moments.log_dets + model.dimension, [None] * len(estimates)
    else:
        size = max(1, MAX_STACK_ENTRIES // (model.dimension**2 + model.parameter_count**2))
        for k in range(0, len(moments.indices), size):
            results += _run_first_starts(problem, model, _Moments(*(part[k : k + size] for part in moments)))
        points = np.array([result.point for result in results if result])
        values = np.array([result.value for result in results if result])
    with np.errstate(all="ignore"):
        covariances = model.compute_matrix(points)
    is_final = _find_final_runs(model, moments, results, values, covariances, job.starts == 1)
    times = (setup_end - start_time) / len(datasets), (perf_counter() - setup_end) / len(datasets)
    shared = {"structure": constrained.structure, "labels": job.sample.labels, "reml": job.sample.reml}
    shared |= {"setup_time": times[0], "solve_time": times[1]}
    columns = (
        moments.indices.tolist(),
        moments.row_counts.tolist(),
        moments.means,
        points,
        covariances,
        values.tolist(),
        results,
    )
    for is_accepted, index, n, mean, point, covariance, value, result in zip(is_final.tolist(), *columns, strict=True):
        if is_accepted:
            fit = Fit.__new__(Fit)
            fit.__dict__.update(shared, n=n, parameters=point.copy(), covariance=covariance)
            fit.objective = convert_restricted_objective(value, n, model.dimension) if fit.reml else value
            fit._build_estimate = partial(arguments.build_estimate, datasets[index], result)
            if job.sample.estimates_mean:
                fit.coefficients = mean
            store(index, fit)


def _run_first_starts(problem: Problem, model: AffineModel, moments: _Moments) -> list[OptimizationResult]:
    """Run from the start that `choose_first_start` gives for each sample covariance."""
    starts, points = [], model.estimate_parameters(moments.covariances)
    for k, variances in enumerate(get_diagonal(moments.covariances)):
        if points is None or (interior_point := model.find_interior_point(variances)) is None:
            sample = replace(problem.sample, covariance=moments.covariances[k], variances=variances)
            starts.append(choose_first_start(replace(problem, sample=sample))._replace(problem_index=k))
        else:
            starts.append(Start(points[k], interior_point, False, k))
    program = problem.program._replace(objective=make_affine_likelihood(model, moments.covariances))
    return minimize(program, starts, problem.options, problem.solver)


def _find_final_runs(
    model: AffineModel,
    moments: _Moments,
    results: Sequence[OptimizationResult | None],
    values: Array,
    covariances: Array,
    is_single_start: bool,
) -> Array:
    """Return which runs the search would return as they are: with no restart, no saddle test and no further start."""
    d, size = model.dimension, model.parameter_count
    if results[0] is None:
        return np.ones(len(results), bool)
    steps = [result.step if result and result.is_converged else None for result in results]
    factors = np.array([step.factor if step else np.zeros((size, size)) for step in steps])
    is_regular = (get_diagonal(factors) ** 2 > 2 * MIN_PIVOT_RATIO * np.vecdot(factors, factors)).all(axis=1)
    if model.is_closed_under_inversion:
        return is_regular
    discrepancies, n = np.maximum(values - moments.log_dets - d, 0), moments.row_counts
    df = max(count_unstructured_parameters(d, model.is_complex) - size, 1)
    chi_squares = discrepancies * n * (1 + model.is_complex) / df
    suits_data = (chi_squares < (1 - 1e-6) * MAX_REDUCED_CHI_SQUARE) & (n >= (4 if d < 24 else 2) * d)
    is_final = (suits_data | is_single_start) & [bool(step and step.is_newton) for step in steps]
    for k in (is_regular & ~is_final).nonzero()[0]:
        is_final[k] = is_below_tangent_point(covariances[k] * (1 + 1e-9), moments.covariances[k], discrepancies[k])
    return is_regular & is_final
