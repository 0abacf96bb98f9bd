"""The arguments that describe the data, validated and aligned but not yet reduced to sufficient statistics."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from conegauss.data.frames import get_column_order, read_rows
from conegauss.data.long_table import LongTable, find_table, require_table
from conegauss.data.screening import check_frame_of_samples
from conegauss.errors import Argument, InputError
from conegauss.utils.arrays import Array, as_count, as_numeric_array, check_magnitude
from conegauss.utils.labels import Labels, format_list, get_column_labels, match_labels, validate_labels

if TYPE_CHECKING:
    import pandas as pd

DESIGN, GROUPS, WEIGHTS = Argument("design"), Argument("groups"), Argument("weights")


@dataclass(frozen=True, eq=False)
class Observations:
    """All n rows of the data, in the user's order, with their variables in the order of `labels`.

    `observed` is False for a NaN and throughout a row of weight zero. `design` is (n, d, q) and zero where a value is
    not observed. `groups` holds indices into `group_labels`, which lists only groups with an observed value; it is 0
    for a row without one. `predictable` is set for rows that are predicted, not fitted: binding a structure clears
    this (n, d) mask wherever the structure lacks the covariance of a value.
    """

    labels: Labels
    rows: Array
    observed: Array
    design: Array | None = None
    design_names: Labels = ()
    weights: Array | None = None
    groups: Array | None = None
    group_labels: tuple[Hashable, ...] = ()
    group_column: str | None = None
    table: LongTable | None = None
    index: Any = None  # of a pandas frame
    predictable: Array | None = None

    @property
    def is_complex(self) -> bool:
        return self.rows.dtype.kind == "c"


def read_observations(
    data: Any,
    *,
    n: float | None = None,
    labels: Iterable[object] | None = None,
    design: Any = None,
    groups: Any = None,
    weights: Any = None,
) -> Observations:
    """Validate `data` and the arguments that have one entry for each of its rows."""
    rows, own_labels = read_rows(data), get_column_labels(data)
    names = validate_labels(own_labels if labels is None else labels, rows.shape[1])
    if n is not None and as_count(n, "n", 1) != len(rows):
        raise InputError(
            t"n is {n}, but the data have {len(rows)} rows; {Argument('n')} is only needed with {Argument('cov')}"
        )
    order = None
    if own_labels is not None:
        # The columns that `repeated_measures` made are all values of one response.
        if own_labels != getattr(getattr(data, "_long_table", None), "visits", None):
            check_frame_of_samples(data, rows, own_labels)
        order = None if names == own_labels else get_column_order(data, names)
    if order is not None:
        rows, own_labels = rows[:, order], names
    observed = ~np.isnan(rows)
    if design is None and groups is None and weights is None and own_labels is None:
        return Observations(names, rows, observed)
    fields: dict[str, Any] = {"table": (table := find_table(data, design, own_labels, rows.shape))}
    fields["index"] = data.index if hasattr(data, "iloc") else None if table is None else table.subjects
    if weights is not None:
        fields["weights"] = _read_weights(
            read_row_values(weights, data, table, WEIGHTS, len(rows)), observed.any(axis=1)
        )
        observed &= fields["weights"][:, None] > 0
    if groups is not None:
        values = read_row_values(groups, data, table, GROUPS, len(rows))
        fields["group_column"] = groups if isinstance(groups, str) else None
        fields["groups"], fields["group_labels"] = _read_groups(values, observed.any(axis=1))
    if design is not None:
        values = np.where(observed[:, :, None], read_design(design, data, names, rows.shape, order), 0)
        check_magnitude(as_numeric_array(values, "design"), "design")
        rows = rows.astype(np.result_type(rows, values), copy=False)
        fields["design"] = values
        fields["design_names"] = get_column_labels(design) or tuple(f"beta{k}" for k in range(values.shape[2]))
    return Observations(names, rows, observed, **fields)


def read_design(design: Any, data: Any, labels: Labels, shape: tuple[int, ...], order: list[int] | None) -> Array:
    """Return `design` as (n, d, q) for `data` of this `shape`, whose columns `order` brings into that of `labels`.

    A (d, q) design is shared by all rows. If its index holds the labels, it is matched to them.
    """
    values = as_numeric_array(
        design.matched(data, get_column_labels(data)) if hasattr(design, "matched") else design,
        "design",
        allow_nan=True,
    )
    if values.ndim not in (2, 3) or values.shape[:-1] != shape[3 - values.ndim :] or not values.size:
        raise InputError(
            f"design must have shape ({shape[0]}, {shape[1]}, q), one matrix for each row of data, or "
            f"({shape[1]}, q) if all rows share it, but has shape {values.shape}"
        )
    if hasattr(design, "iloc") and set(index := tuple(map(str, design.index.tolist()))) == set(labels):
        order = None if index == labels else match_labels(index, labels, "design")
    return np.broadcast_to(values if order is None else values[..., order, :], (*shape, values.shape[-1]))


def read_row_values(values: Any, data: Any, table: LongTable | None, argument: Argument, row_count: int) -> pd.Series:
    """Return one value for each row: from a column name, by the index of a pandas series, or else by position."""
    import pandas as pd

    if isinstance(values, str):
        return require_table(table, t"the column name in {argument}").read_subject_column(values, t"{argument}")
    if isinstance(values, pd.Series) and hasattr(data, "iloc") and not values.index.equals(data.index):
        index = values.index
        if index.name == data.index.name and index.is_unique and data.index.isin(index).all():
            if index.name is None:
                raise InputError(
                    t"the index of {argument} differs from that of the data; pass series.loc[data.index] to match "
                    t"rows by index, or series.to_numpy() to match them by position"
                )
            values = values.loc[data.index]
    shape = values.shape if hasattr(values, "shape") else np.array(values, object).shape
    if tuple(shape) != (row_count,):
        raise InputError(t"{argument} must hold one value for each of the {row_count} rows, but has shape {shape}")
    return pd.Series(values if isinstance(values, pd.Series | pd.Categorical | np.ndarray) else list(values))


def _read_weights(values: Any, has_values: Array) -> Array:
    if values.dtype.kind not in "biufc" and values.map(type).isin([str]).any():
        raise InputError(t"{WEIGHTS} must be numbers, but holds text; for labels use {GROUPS}")
    weights = np.where(has_values, as_numeric_array(values, "weights", allow_nan=True), 0)
    if (invalid := ~(weights.real >= 0) | (weights.imag != 0)).any():
        raise InputError(
            t"{WEIGHTS} must be real and not negative, but is {weights[invalid][0]} in row {invalid.argmax()}, "
            t"counting from 0; a weight of 0 leaves a row out"
        )
    if has_values.any() and not weights.any():
        raise InputError(t"{WEIGHTS} is zero for every row that has a value; give some row a positive weight")
    check_magnitude(weights, "weights")
    return weights.real


def _read_groups(values: Any, has_values: Array) -> tuple[Array, tuple[Hashable, ...]]:
    """Return the index of each row's group, and the sorted labels."""
    codes, labels = values[has_values].factorize(sort=True)
    if len(set(map(str, labels))) < len(labels):
        raise InputError(t"{GROUPS} mixes numbers and text that are written alike; give the labels one type")
    if (codes < 0).any():
        raise InputError(
            t"{GROUPS} is missing in row {format_list(np.flatnonzero(has_values)[codes < 0])}, counting from 0; "
            t"give those rows a group or drop them"
        )
    indices = np.zeros(len(has_values), np.intp)
    indices[has_values] = codes
    return indices, tuple(labels.tolist())
