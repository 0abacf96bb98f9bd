"""Estimated marginal means: the fitted mean on a grid of factor levels, averaged over the other factors."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from math import prod
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from conegauss.data.formulas import build_model_matrix, find_formula_variables
from conegauss.data.long_table import LongTable
from conegauss.data.sample import Sample
from conegauss.errors import Argument, InputError
from conegauss.inference.coefficients import compute_critical_values
from conegauss.utils.arrays import Array, as_confidence_level
from conegauss.utils.labels import format_labels
from conegauss.utils.limits import check_memory

if TYPE_CHECKING:
    import pandas as pd

type Averaging = Literal["equal", "proportional"]
type Adjustment = Literal["tukey", "bonferroni"] | None

# A numeric column with more distinct values than this is listed only at the values that `at` gives.
MAX_LISTED_VALUES = 50
# This many fitted rows are evaluated along with the grid, to check that their coding stays the same.
PROBE_ROWS = 10
# The largest relative component of an estimable contrast along an aliased direction.
ESTIMABILITY_TOLERANCE = 1e-7


class MeanContrasts(NamedTuple):
    """One row of `keys` and of the (k, q) `contrasts` for each result. `level_count` means are compared at a time."""

    keys: pd.DataFrame
    contrasts: Array
    level_count: int


def build_mean_contrasts(
    sample: Sample,
    table: LongTable,
    factors: Sequence[str],
    by: Sequence[str],
    at: Mapping[str, Any],
    weights: Averaging,
) -> MeanContrasts:
    """Return the weights of the design's columns in the mean of each level of `factors`, within each of `by`."""
    import pandas as pd

    assert sample.observations is not None and table.formula is not None
    formula, observed, design = table.formula, sample.observations.observed, sample.observations.design
    assert design is not None
    # The rows that were fitted may be fewer than those that coded the formula.
    frame = table.frame.iloc[table.positions[observed]]
    counts = np.ones(len(frame)) if sample.weights is None else sample.observations.weights[observed.nonzero()[0]]  # type: ignore[index]
    variables, listed = find_formula_variables(frame, formula), [*by, *factors]
    if unknown := [name for name in (*listed, *at) if name not in variables]:
        raise InputError(f"the formula has no variable {format_labels(unknown)}, only {format_labels(variables)}")
    if not factors or len(set(listed)) < len(listed):
        raise InputError(t"name at least one variable, and each variable once, here or in {Argument('by')}")
    if weights not in ("equal", "proportional"):
        raise InputError(t"{Argument('weights')} must be 'equal' or 'proportional', not {weights!r}")
    averaged = [name for name in variables if name not in listed]
    levels = {
        name: _choose_levels(frame[name], counts, variables[name], name in listed, at.get(name))
        for name in listed + averaged
    }
    column_count = design.shape[2]
    check_memory(
        32.0 * prod(map(len, levels.values())) * (len(levels) + column_count),
        f"a grid of {' by '.join(str(len(values)) for values in levels.values())} factor levels",
        t"select fewer levels with {Argument('at')}",
    )
    grid = pd.MultiIndex.from_product(levels.values(), names=levels).to_frame(index=False)
    cell_count = prod(len(levels[name]) for name in averaged)
    shares = np.ones(cell_count)
    if weights == "proportional" and (varying := [name for name in averaged if len(levels[name]) > 1]):
        cells = pd.MultiIndex.from_frame(grid[varying].iloc[:cell_count])
        index = cells.get_indexer(pd.MultiIndex.from_frame(frame[varying]))
        if not (shares := np.bincount(index[index >= 0], counts[index >= 0], cell_count)).any():
            raise InputError(t"no row has the values in {Argument('at')}, so they have no proportions; weight equally")
    probe = frame[list(levels)].iloc[:PROBE_ROWS]
    stacked = pd.concat(
        [probe, grid.astype(dict.fromkeys(categorical := list(probe.select_dtypes("category")), object))]
    )
    stacked = stacked.astype(probe.dtypes[categorical].to_dict()).reset_index(drop=True)
    probed, matrix = np.split(
        build_model_matrix(table.observed_frame, formula, table.response, stacked)[0], [len(probe)]
    )
    fitted = design[tuple(index[:PROBE_ROWS] for index in observed.nonzero())]
    if not np.allclose(probed, fitted, 1e-9, 1e-12 * np.abs(fitted).max(axis=0)):
        raise InputError(
            "a term of the formula depends on other rows, as x - x.mean() does, so it has no value on a grid; use "
            "center(x) or scale(x), or compute the term as a column of the table"
        )
    if not np.isfinite(matrix).all():
        raise InputError(t"the formula is not finite on the grid; choose other values with {Argument('at')}")
    contrasts = shares / shares.sum() @ matrix.reshape(-1, cell_count, column_count)
    keys = grid[listed].iloc[::cell_count].reset_index(drop=True)
    return MeanContrasts(keys, contrasts, prod(len(levels[name]) for name in factors))


def _choose_levels(column: pd.Series, counts: Array, is_factor: bool, is_listed: bool, chosen: Any) -> list[Any]:
    """Return the values of one variable on the grid. Like emmeans, treat a covariate with two values as a factor."""
    values = column.drop_duplicates().sort_values().tolist()
    if chosen is not None:
        chosen = list(dict.fromkeys(np.atleast_1d(np.array(chosen, object)).tolist()))
        is_valid = (lambda x: x in values) if is_factor else (lambda x: np.isreal(x) and not isinstance(x, str))
        if not chosen or not all(map(is_valid, chosen)):
            expected = f"some of {format_labels(values)}" if is_factor else "numbers"
            raise InputError(t"{Argument('at')} must give {expected} for {column.name!r}, not {chosen!r}")
        return chosen
    if is_listed and not is_factor and len(values) > MAX_LISTED_VALUES:
        raise InputError(t"{column.name!r} has {len(values)} distinct values; choose some with {Argument('at')}")
    return values if is_factor or is_listed or len(values) == 2 else [np.average(column, weights=counts)]


def take_differences(means: MeanContrasts, factor_count: int) -> MeanContrasts:
    """Return each level less each later one, within each level of the leading key columns."""
    keys, contrasts, count = means
    if count < 2:
        raise InputError(t"{Argument('pairwise', 'True')} needs at least two levels to compare")
    check_memory(
        8.0 * len(keys) * count * (contrasts.shape[1] + 20),
        f"the differences between {count} levels",
        t"select fewer levels with {Argument('at')}",
    )
    pairs = np.arange(0, len(keys), count)[:, None, None] + np.array(list(combinations(range(count), 2)))
    first, second = pairs.reshape(-1, 2).T
    labels = [" ".join(map(str, row)) for row in keys.iloc[:, -factor_count:].itertuples(index=False)]
    differences = keys.iloc[first, :-factor_count].reset_index(drop=True)
    names = [f"{labels[i]} - {labels[j]}" for i, j in zip(first, second, strict=True)]
    differences.insert(differences.shape[1], "contrast", names, allow_duplicates=True)
    return MeanContrasts(differences, contrasts[first] - contrasts[second], count)


def drop_aliased_columns(contrasts: Array, sample: Sample) -> Array:
    """Return contrasts of all columns of the design as contrasts of the coefficients; NaN if they are not estimable."""
    if (kept := sample.design_columns) is None:
        return contrasts
    assert sample.observations is not None and sample.observations.design is not None
    design = sample.observations.design[sample.observations.observed]
    norms = np.linalg.norm(design, axis=0)
    norms[norms == 0] = 1
    design, scaled = design / norms, contrasts / norms
    implied = scaled[:, kept] @ np.linalg.lstsq(design[:, kept], design)[0]
    is_estimable = np.linalg.norm(implied - scaled, axis=1) <= ESTIMABILITY_TOLERANCE * np.linalg.norm(scaled, axis=1)
    return np.where(is_estimable[:, None], contrasts[:, kept], np.nan)


def adjust_differences(columns: dict[str, Array], adjust: Adjustment, level_count: int, level: float) -> None:
    """Make the p-values and intervals in `columns` simultaneous over the pairs among `level_count` means."""
    if adjust not in ("tukey", "bonferroni"):
        raise InputError(t"{Argument('adjust')} must be None, 'tukey' or 'bonferroni', not {adjust!r}")
    level, pair_count, dfs = as_confidence_level(level), level_count * (level_count - 1) // 2, columns["df"]
    if adjust == "bonferroni" or pair_count == 1:
        columns["p_value"] = np.minimum(pair_count * columns["p_value"], 1)
        critical_values = compute_critical_values(dfs, 1 - (1 - level) / pair_count)
    elif np.iscomplexobj(columns["estimate"]):
        raise InputError(t"Tukey's method needs real data; pass {Argument('adjust', repr('bonferroni'))}")
    else:
        from scipy.stats import studentized_range

        ranges = np.sqrt(2) * np.abs(columns["statistic"])
        # The quadrature has an absolute error, which the unadjusted and Bonferroni p-values bracket.
        p_values = studentized_range.sf(ranges, level_count, dfs)
        columns["p_value"] = np.clip(p_values, columns["p_value"], pair_count * columns["p_value"])
        distinct_dfs, index = np.unique(dfs.round(2), return_inverse=True)
        critical_values = studentized_range.ppf(level, level_count, distinct_dfs)[index] / np.sqrt(2)
    if not np.iscomplexobj(columns["estimate"]):
        half_widths = critical_values * columns["standard_error"]
        columns["lower"], columns["upper"] = columns["estimate"] - half_widths, columns["estimate"] + half_widths
