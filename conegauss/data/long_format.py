"""Repeated measures: from a table with one row per subject and visit to the data and design of a fit."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from conegauss.data.formulas import check_complete
from conegauss.data.frames import read_rows, wrap_frame
from conegauss.data.long_table import LongTable, check_wide_shape, match_axes
from conegauss.errors import Argument, InputError, PythonUsage
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels, format_labels, is_frame

if TYPE_CHECKING:
    import pandas as pd

# A hyphen straight after a letter or digit joins, as in "visit-2"; elsewhere it is a sign, as in "day -7".
_NUMBER = re.compile(r"(?:(?<!\w)-)?(?:\d+(?:\.\d+)?|(?<![\w.])\.\d+)")
ORDERED_CATEGORIES = PythonUsage("pd.Categorical(values, categories=[...], ordered=True) or a polars Enum")


@dataclass(frozen=True, eq=False)
class Design:
    """The design of a linear mean, as `repeated_measures` returns it.

    Attributes
    ----------
    values : ndarray of shape (subjects, visits, coefficients)
        NaN where the response is missing. ``np.asarray(design)`` returns it.
    columns : tuple of str
        The names of the coefficients.
    subjects : pandas.Index
    visits : tuple of str
    table : object
        The long table, against which `fit` resolves formulas and column names.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({"id": ["a", "a", "b"], "week": [1, 2, 1], "y": [3.0, 4.0, 5.0]})
    >>> design = cg.repeated_measures(table, "id", "week", "y", "week").design
    >>> design.columns, np.asarray(design).shape
    (('Intercept', 'week'), (2, 2, 2))
    """

    values: Array = field(repr=False)
    columns: Labels
    subjects: pd.Index = field(repr=False)
    visits: Labels = field(repr=False)
    table: LongTable | None = field(default=None, repr=False)

    def matched(self, data: Any, labels: Labels | None) -> Design:
        """Return the design for the subjects of `data` and the visits `labels`. Unnamed axes match by position."""
        rows, columns, subjects, visits = match_axes(self.subjects, self.visits, data, labels)
        table = None if self.table is None else self.table.align(data, labels)
        return Design(self.values[rows][:, columns], self.columns, subjects, visits, table)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.values, dtype=dtype, copy=copy)


class RepeatedMeasures(NamedTuple):
    """The wide data and the design of a long table.

    Attributes
    ----------
    data : pandas.DataFrame of shape (subjects, visits)
    design : Design or None
        None with a visit column and no formula.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({"id": ["a", "a", "b"], "week": [1, 2, 1], "y": [3.0, 4.0, 5.0]})
    >>> data, design = cg.repeated_measures(table, "id", "week", "y")
    >>> data.shape, design
    ((2, 2), None)
    """

    data: pd.DataFrame
    design: Design | None


def repeated_measures(
    table: Any, subject: str, visit: str | None, response: str, formula: str | None = None
) -> RepeatedMeasures:
    """Convert a table with one row per subject and visit to the `data` and `design` of `fit`.

    Parameters
    ----------
    table : data frame
        From pandas, polars or pyarrow.
    subject, visit, response : str
        Column names. Numeric and date visits are sorted, text such as "week 2" is sorted by its number, and an
        ordered categorical keeps all its levels in their order. If `visit` is None, as for irregular times, the rows
        of each subject are numbered from 1 in the order of the table.
    formula : str, optional
        The mean in formulaic's notation, such as "baseline + arm * C(week)", evaluated on the rows that have a
        response. It may use columns, arithmetic, NumPy's elementwise functions and formulaic's transforms.
        Without it each visit has its own mean; if `visit` is None too, all values share one mean.

    Returns
    -------
    RepeatedMeasures
        `data` has one row per subject, in order of appearance, and one column per visit, with NaN where the row or
        its response is missing. Both keep a reference to the table, so that `fit` can resolve a formula or a column
        name in the structure, in `groups` and in `weights`.

    Raises
    ------
    InputError
        If a subject has two rows for one visit, a subject, visit or covariate is missing, the order of the visits is
        ambiguous, or the formula is invalid.

    Examples
    --------
    >>> import pandas as pd
    >>> table = pd.DataFrame({"id": ["a", "a", "b"], "week": [1, 2, 1], "y": [3.0, 4.0, 5.0]})
    >>> cg.repeated_measures(table, "id", "week", "y").data.to_numpy()
    array([[ 3.,  4.],
           [ 5., nan]])
    """
    import pandas as pd

    from conegauss.data.wide_frame import WideFrame

    frame = _read_table(table, subject, visit, response)
    column = frame[response]
    is_plain = column.dtype == np.float64 and not np.isinf(column.to_numpy()).any()
    values = column.to_numpy() if is_plain else read_rows(frame[[response]])[:, 0]
    has_response = ~np.isnan(values)
    if not has_response.any():
        raise InputError(f"every value of {response!r} is missing; check the name of the response")
    rows, subjects = frame[subject].factorize()
    if visit is None:
        counts, columns = np.bincount(rows), np.empty_like(rows)
        columns[np.argsort(rows, kind="stable")] = np.arange(len(rows)) - np.repeat(counts.cumsum() - counts, counts)
        visits, formula = pd.RangeIndex(1, counts.max() + 1, name="position"), formula or "1"
    else:
        visits = _sort_visits(frame[visit]).rename(visit)
        columns = visits.get_indexer(frame[visit])
        if not pd.api.types.is_numeric_dtype(frame[visit]):
            frame[visit] = pd.Categorical.from_codes(columns, visits.rename(None))
    check_wide_shape((len(subjects), len(visits)), values.itemsize)
    positions = np.full((len(subjects), len(visits)), -1)
    positions[rows, columns] = np.arange(len(frame))
    if (repeated := positions[rows, columns] != np.arange(len(frame))).any():
        subject_id, visit_id = (frame[name][repeated].iloc[0] for name in (subject, visit))
        raise InputError(
            f"{subject} {subject_id} has more than one row for {visit} {visit_id}; keep one row for each subject "
            "and visit, and give subjects in different groups different names"
        )
    subjects, labels = subjects.rename(subject), tuple(map(str, visits))
    long_table = LongTable(frame, positions, has_response, subjects, labels, response, formula, visit is not None)
    data = WideFrame(long_table.pivot(values[has_response], np.nan), subjects, visits, copy=False)
    data._long_table = long_table
    if formula is None:
        return RepeatedMeasures(data, None)
    return RepeatedMeasures(data, Design(*long_table.evaluate_formula(formula, np.nan), subjects, labels, long_table))


def _read_table(table: Any, subject: str, visit: str | None, response: str) -> pd.DataFrame:
    """Return a pandas copy of `table`, indexed from 0, with no missing `subject` or `visit`."""
    import narwhals as nw
    import pandas as pd

    if isinstance(table, pd.DataFrame):
        frame = table.reset_index(drop=True)
    elif is_frame(table):
        columns = list(wrap_frame(table).iter_columns())
        # Through lists, because to_pandas needs pyarrow.
        frame = pd.DataFrame({column.name: column.to_list() for column in columns})
        for column in columns:
            if isinstance(column.dtype, nw.Enum):
                frame[column.name] = pd.Categorical(frame[column.name], column.dtype.categories, ordered=True)
    else:
        raise InputError(f"table must be a pandas or polars data frame, not {type(table).__name__}")
    if frame.columns.has_duplicates:
        duplicates = frame.columns[frame.columns.duplicated()]
        raise InputError(f"the table has more than one column named {format_labels(duplicates)}; rename one")
    keys = {"subject": subject} if visit is None else {"subject": subject, "visit": visit}
    for role, name in (*keys.items(), ("response", response)):
        if name not in list(frame.columns):
            argument = Argument(role, repr(name))
            raise InputError(t"{argument} must name a column of the table: {format_labels(frame.columns)}")
    if len({subject, visit, response}) < 3:
        raise InputError("subject, visit and response must be three different columns")
    if frame.empty:
        raise InputError("the table has no rows")
    # A formula would take numbers that are held as Python objects for categories.
    for name in frame.columns[frame.dtypes.to_numpy() == np.dtype(object)]:
        is_decimal = name != subject and pd.api.types.infer_dtype(frame[name]) == "decimal"
        frame[name] = frame[name].astype(float) if is_decimal else frame[name].infer_objects()
    check_complete(frame, keys.values())
    return frame


def _sort_visits(column: pd.Series) -> pd.Index:
    import pandas as pd

    # Unordered categories are sorted unless the user arranged them. An unused level stays, or lags would shift.
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype) and (dtype.ordered or not dtype.categories.is_monotonic_increasing):
        return dtype.categories
    visits = pd.Index(column.unique().tolist())
    if len(visits) == 1 or not any(isinstance(name, str) for name in visits):
        return visits.sort_values()
    names = list(map(str, visits))
    if len({tuple(_NUMBER.split(name)) for name in names}) == 1:
        numbers = np.array([_NUMBER.findall(name) for name in names], dtype=float)
        varying = numbers[:, np.ptp(numbers, axis=0) > 0]
        if varying.shape[1] == 1 and len(np.unique(varying)) == len(names):
            return visits[varying[:, 0].argsort()]
    raise InputError(
        t"the order of the visits {format_labels(names)} cannot be told from their names; make {column.name!r} "
        t"numbers or dates, or state the order with {ORDERED_CATEGORIES}"
    )
