"""Detection of tables and columns that are not samples of measurements: covariances, identifiers and times."""

import re
from enum import Enum, auto
from typing import Any

import numpy as np

from conegauss.data.frames import wrap_frame
from conegauss.errors import Argument, InputError
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels, format_labels, is_frame

IDENTIFIER_NAME = re.compile(
    r"(?i:(.*[ _.])?id|idx|index|row([ _.]?(n[or]|num|number))?|n[or]\.?|obs|observation|case|subject|sample"
    r"|participant|patient|year)|.*[a-z]I[Dd]|Unnamed: [\d.]+"
)
DATE_NAME = re.compile(r"(?i)date|datetime|timestamp")
# The fewest values in which a pattern is unlikely to arise by chance.
MIN_EVEN_VALUES, MIN_SORTED_VALUES, MIN_RESTARTING_VALUES = 5, 8, 12
# The number of leading rows that rule out most measurements without a pass over the whole column.
PREFIX_ROWS = 64


class ColumnKind(Enum):
    ROW_NUMBERS = auto()
    SUSPECTED_IDENTIFIER = auto()


def find_identifier_columns(values: Array, names: Labels) -> dict[int, ColumnKind]:
    """Return the kind of each column of `values` that holds row numbers, identifiers or evenly spaced times."""
    if values.dtype.kind == "c":
        return {}
    prefix = values[:PREFIX_ROWS]
    with np.errstate(over="ignore", invalid="ignore"):
        steps = np.diff(prefix, axis=0)
        monotone = ~((steps > 0).any(axis=0) & (steps < 0).any(axis=0))
        distinct = (np.diff(np.sort(prefix, axis=0), axis=0) != 0).all(axis=0)
        counting = 2 * (steps == 1).sum(axis=0) > len(steps)
        named = np.array([bool(IDENTIFIER_NAME.fullmatch(name)) for name in names])
        integral = ~(prefix % 1 > 0).any(axis=0)
        candidates = (monotone & (len(values) >= MIN_EVEN_VALUES)) | (integral & (named | distinct | counting))
        kinds = {int(index): _classify_column(values[:, index], names[index]) for index in np.flatnonzero(candidates)}
    return {index: kind for index, kind in kinds.items() if kind is not None}


def _classify_column(column: Array, name: str) -> ColumnKind | None:
    is_named = bool(IDENTIFIER_NAME.fullmatch(name))
    rows = np.flatnonzero(~np.isnan(column))
    if len(rows) < (1 if is_named else 3):
        return None
    column = column[rows]
    n, integral, steps = len(column), (column == np.round(column)).all(), np.diff(column)
    is_counter = n > 1 and integral and (steps == np.diff(rows)).all()
    if is_counter and (is_named or n >= MIN_EVEN_VALUES):
        return ColumnKind.ROW_NUMBERS
    suspected = (
        (is_named and integral)
        or (is_counter and column[0] in (0, 1))
        or (n >= MIN_EVEN_VALUES and is_evenly_spaced(column))
        or (n >= MIN_SORTED_VALUES and is_monotone(column) and (integral or _is_rounded_time(rows, column)))
        or (n >= MIN_SORTED_VALUES and integral and np.ptp(column) == n - 1 and len(np.unique(column)) == n)
        # Row numbers that restart in each block.
        or (n >= MIN_RESTARTING_VALUES and integral and column[0] in (0, 1) and (steps == 1).mean() > 0.8)
        or (integral and _counts_equal_blocks(rows, steps))
    )
    return ColumnKind.SUSPECTED_IDENTIFIER if suspected else None


def _counts_equal_blocks(rows: Array, steps: Array) -> bool:
    """Return whether the values are 1, 1, 2, 2, ... Unequal ties may be a measurement that the table is sorted by."""
    if not ((steps == 0) | (steps == 1)).all():
        return False
    starts = rows[1:][steps != 0]
    return len(starts) >= MIN_EVEN_VALUES and is_evenly_spaced(np.r_[0, starts, rows[-1] + 1])


def _is_rounded_time(rows: Array, values: Array) -> bool:
    """Return whether `values` are linear in `rows`, up to a tenth of a step."""
    step = (values[-1] - values[0]) / (rows[-1] - rows[0])
    return bool(np.abs(values - values[0] - step * (rows - rows[0])).max() < 0.1 * abs(step))


def is_monotone(values: Array) -> bool:
    steps = np.diff(values)
    return bool((steps > 0).all() or (steps < 0).all())


def is_evenly_spaced(values: Array) -> bool:
    steps = np.diff(values)
    return bool(steps[0] and np.abs(steps - steps[0]).max() <= 1e-6 * abs(steps[0]))


def is_covariance(values: Array) -> bool:
    """Return whether `values` is a Hermitian matrix with a positive diagonal. Missing entries must be symmetric."""
    if not len(values) == values.shape[1] > 1:
        return False
    return bool((values.diagonal().real > 0).all()) and np.allclose(values, values.conj().T, atol=0, equal_nan=True)


def check_frame_of_samples(data: Any, rows: Array, names: Labels) -> None:
    """Raise InputError if the frame `data`, read as `rows`, is a covariance or has a column that is no measurement."""
    if not is_frame(data):
        return
    if len(rows) == len(names):
        index = tuple(map(str, getattr(data, "index", ())))
        square = rows[np.argsort(index)][:, np.argsort(names)] if sorted(index) == sorted(names) else rows
        if is_covariance(square):
            raise InputError(
                t"the data frame is square and symmetric, so it holds no samples; pass a covariance as "
                t"{Argument('cov')}, or pass data.to_numpy() if its rows are samples"
            )
    suspects = set(find_identifier_columns(rows, names))
    # The columns of a pivoted frame hold one response, so a pattern in their values is a coincidence.
    if hasattr(data, "iloc") and data.columns.name is not None:
        suspects = {index for index in suspects if IDENTIFIER_NAME.fullmatch(names[index])}
    suspects.update(index for index, name in enumerate(names) if DATE_NAME.fullmatch(name))
    for indices, problem in (
        (_find_categorical_columns(data), "is categorical"),
        (sorted(suspects), "looks like row numbers, identifiers or times"),
    ):
        if variables := [names[index] for index in indices]:
            raise InputError(
                f"column {format_labels(variables)} {problem}; leave it out, or fit it as a variable by passing "
                "data.to_numpy() with labels=data.columns",
                variables=variables,
            )


def _find_categorical_columns(data: Any) -> list[int]:
    import narwhals as nw

    # The schema costs more than the fit of a wide pandas frame, whose NumPy dtypes are never categorical.
    if hasattr(data, "iloc") and all(isinstance(dtype, np.dtype) for dtype in set(data.dtypes)):
        return []
    dtypes = wrap_frame(data).schema.dtypes()
    return [index for index, dtype in enumerate(dtypes) if isinstance(dtype, nw.Categorical | nw.Enum)]
