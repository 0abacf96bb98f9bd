"""The means and covariances that a fit implies for other rows."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from conegauss.constraints.constrained_model import build_constrained_model
from conegauss.data.conditional import RowCovariances, index_covariances
from conegauss.data.frames import read_rows
from conegauss.data.long_table import LongTable, find_table
from conegauss.data.observations import DESIGN, GROUPS, Observations, read_design, read_row_values
from conegauss.errors import InputError
from conegauss.structures import DataLayout, NonlinearModel
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels, format_labels, format_list, get_column_labels, match_labels

if TYPE_CHECKING:
    from conegauss.results.prediction import Prediction


class NewRows(NamedTuple):
    """`rows` are the columns `order` of the user's data. `means` is NaN where the design or covariance is unknown."""

    rows: Array
    means: Array
    covariances: RowCovariances
    order: list[int]


def read_new_rows(fit: Prediction, data: Any, design: Any, groups: Any, predicts_missing: bool = False) -> NewRows:
    """With `predicts_missing`, formulas are also evaluated on the rows of a long table that have no response."""
    sample, rows, own_labels = fit._sample, read_rows(data), get_column_labels(data)
    fitted_table = None if sample.observations is None else sample.observations.table
    table = None if fitted_table is None else find_table(data, design, own_labels, rows.shape)
    labels = sample.labels
    if table is not None and fitted_table is not None and not (table.has_visits or fitted_table.has_visits):
        labels = table.visits  # only positions, whose number differs between tables
    order = match_labels(own_labels, labels, "data")
    if rows.shape[1] != len(labels):
        raise InputError(f"data has {rows.shape[1]} columns, but the fit has {len(labels)} variables")
    if np.iscomplexobj(rows) and not sample.is_complex:
        raise InputError("data is complex but the fit is real; fit data.astype(complex)")
    if table is not None:
        table = replace(table.align(None, labels), reference=fitted_table, reads_missing=predicts_missing)
    rows = rows[:, order]
    observations = Observations(labels, rows, ~np.isnan(rows), table=table)
    if sample.groups is not None or groups is not None:
        observations = replace(observations, groups=_match_groups(fit, groups, data, observations))
    if (design is None) != (sample.design is None):
        raise InputError(t"pass {DESIGN} here exactly if the fit had one")
    if design is None:
        means = fit._group_means[0 if observations.groups is None else observations.groups]
    else:
        means = _evaluate_design(fit, design, data, labels, rows.shape, order, table) @ fit.coefficients
    if (np.isnan(means) & observations.observed).any():
        raise InputError(
            "a value is observed where the mean is unknown, because design holds NaN there or the fitted column "
            "was empty; complete the design, or replace the value with NaN"
        )
    covariances, is_known = compute_covariances(fit, observations)
    return NewRows(rows, np.where(is_known, means, np.nan), covariances, order)


def _match_groups(fit: Prediction, groups: Any, data: Any, observations: Observations) -> Array:
    fitted = fit._sample.observations
    if fitted is None or fitted.groups is None or (groups := fitted.group_column if groups is None else groups) is None:
        raise InputError(t"pass {GROUPS} here, with one label for each row, exactly if the fit had groups")
    labels = read_row_values(groups, data, observations.table, GROUPS, len(observations.rows)).tolist()
    indices = {label: index for index, label in enumerate(fitted.group_labels)}
    if unknown := [label for label in dict.fromkeys(labels) if label not in indices]:
        raise InputError(
            t"{GROUPS} holds {format_labels(unknown)}, but the fit has the groups {format_list(map(repr, indices))}"
        )
    return np.array([indices[label] for label in labels])


def _evaluate_design(
    fit: Prediction,
    design: Any,
    data: Any,
    labels: Labels,
    shape: tuple[int, ...],
    order: list[int],
    table: LongTable | None,
) -> Array:
    """Return the columns of the new rows' design that have a coefficient."""
    sample = fit._sample
    assert sample.observations is not None
    expected = sample.observations.design_names
    values, names = None, get_column_labels(design)
    if table is not None and table.reference is not None and hasattr(design, "table"):  # noqa: SIM102
        # The coding of the fitted table holds, even if the new one lacks a level or has another mean.
        if table.formula is not None and table.formula == table.reference.formula:
            values, names = table.evaluate_formula(table.formula, np.nan)
    if values is None:
        values = read_design(design, data, labels, shape, order if hasattr(design, "table") else None)
    if values.shape[2] != len(expected):
        raise InputError(f"design must have shape {(*shape, len(expected))}, but has shape {values.shape}")
    if names and expected[0] != "beta0" and names != expected:
        raise InputError(f"design has the columns {format_list(names)}; the fit had {format_list(expected)}")
    return values if sample.design_columns is None else values[..., sample.design_columns]


def compute_covariances(fit: Prediction, observations: Observations) -> tuple[RowCovariances, Array]:
    """Return the covariances of these rows, and the (n, d) mask of the values that they hold for.

    A structure that may read the rows or their table is bound again, to the new ones.
    """
    estimate, row_count = fit._estimate, len(observations.rows)
    fitted, is_known = estimate.constrained.model, np.ones(observations.rows.shape, bool)
    if fitted.row_index is None and observations.table is None:
        return index_covariances(estimate.best.covariance, None, row_count), is_known
    observations = replace(observations, group_labels=fit._sample.group_labels, predictable=is_known)
    layout = DataLayout(observations.labels, fitted.is_complex, observations)
    model = build_constrained_model(estimate.constrained.structure, None, layout).model
    if (
        isinstance(model, NonlinearModel)
        and model.parameter_names != fitted.parameter_names
        and model.dimension == fitted.dimension
    ):
        model = model.adapt_to_data(estimate.minimum.problem.initial_covariance)
    if model.parameter_names != fitted.parameter_names:
        raise InputError(
            f"{estimate.constrained.structure!r} has other parameters for these {model.dimension} variables than for "
            f"the {fitted.dimension} that were fitted; give the table a visit column"
        )
    return index_covariances(model.compute_matrix(estimate.theta), model.row_index, row_count), is_known
