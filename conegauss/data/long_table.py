"""The long table behind wide data, against which formulas and column names are resolved."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from string.templatelib import Template
from typing import TYPE_CHECKING, Any

import numpy as np

from conegauss.data.formulas import build_model_matrix, check_complete
from conegauss.data.frames import read_rows
from conegauss.errors import InputError
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels, format_labels, format_list
from conegauss.utils.limits import check_memory

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class LongTable:
    """Cell (i, j) of the wide data is row `positions[i, j]` of `frame`, or has no row if that is −1.

    Only the rows that have a response are read. `formula` is the mean. Unless `has_visits`, the columns only number
    each subject's rows. A table of new data has the fitted table as
    its `reference`, whose factor levels and data-dependent transforms its formulas use. With `reads_missing` it also
    reads the rows without a response, and gives NaN where their covariates are missing.
    """

    frame: pd.DataFrame
    positions: Array
    has_response: Array
    subjects: pd.Index
    visits: Labels
    response: str
    formula: str | None = None
    has_visits: bool = True
    reference: LongTable | None = None
    reads_missing: bool = False

    @cached_property
    def observed_frame(self) -> pd.DataFrame:
        """The rows of the whole table that have a response."""
        return self.frame if self.has_response.all() else self.frame[self.has_response]

    @cached_property
    def mask(self) -> Array:
        """(n, d): the cells that are read."""
        return (self.positions >= 0) & (self.reads_missing | self.has_response[self.positions])

    def align(self, data: Any, labels: Labels | None) -> LongTable:
        """Return the table for the subjects of `data` and the visits `labels`."""
        rows, columns, subjects, visits = match_axes(self.subjects, self.visits, data, labels)
        if subjects is self.subjects and visits == self.visits:
            return self
        return replace(self, positions=self.positions[rows][:, columns], subjects=subjects, visits=visits)

    def pivot(self, values: Array, fill_value: float = 0.0) -> Array:
        """Return `values`, one for each row that is read, as an (n, d, ...) array with `fill_value` elsewhere."""
        shape = (*self.positions.shape, *values.shape[1:])
        check_wide_shape(shape, values.itemsize)
        ranks = self.positions if self.reads_missing else np.cumsum(self.has_response)[self.positions] - 1
        padded = np.concatenate([values, np.full((1, *values.shape[1:]), fill_value, values.dtype)])
        return padded.take(np.where(self.mask, ranks, -1), axis=0)

    def evaluate_formula(self, formula: str, fill_value: float = 0.0) -> tuple[Array, Labels]:
        """Return the (n, d, k) model matrices of `formula`, and the names of their columns."""
        if self.reference is None:
            matrix, names = build_model_matrix(self.observed_frame, formula, self.response)
        else:
            new_frame = self.frame if self.reads_missing else self.observed_frame
            fitted = self.reference
            matrix, names = build_model_matrix(fitted.observed_frame, formula, fitted.response, new_frame)
        return self.pivot(matrix, fill_value), names

    def read_columns(self, names: Sequence[str], what: str | Template) -> Array:
        """Return the numeric columns `names` as an (n, d, k) array, zero where no row is read."""
        self._check_names(names, what)
        check_complete(self.observed_frame, names)
        return self.pivot(read_rows((self.frame if self.reads_missing else self.observed_frame)[list(names)]))

    def read_subject_column(self, name: str, what: str | Template) -> pd.Series:
        """Return the one value that each subject has in column `name`; it is missing for a subject without rows."""
        self._check_names([name], what)
        check_complete(self.observed_frame, [name])
        column = self.frame[name]
        codes = np.where(self.positions >= 0, column.factorize()[0][self.positions], -1)
        chosen = np.arange(len(codes)), (codes >= 0).argmax(axis=1)
        if (varies := ((codes >= 0) & (codes != codes[chosen][:, None])).any(axis=1)).any():
            raise InputError(
                t"{what} takes one value for each subject, but {name!r} varies within {self.subjects.name} "
                t"{format_list(self.subjects[varies])}; name a column that describes the subject"
            )
        return column.reindex(self.positions[chosen])

    def _check_names(self, names: Sequence[str], what: str | Template) -> None:
        if unknown := [name for name in names if name not in self.frame.columns]:
            raise InputError(
                t"{what} names {format_labels(unknown)}, but the table has the columns "
                t"{format_labels(self.frame.columns)}"
            )


def match_axes(
    subjects: pd.Index, visits: Labels, data: Any, labels: Labels | None
) -> tuple[Array | slice, list[int] | slice, pd.Index, Labels]:
    """Return the indices and then the names of the subjects of `data` and of the visits `labels`.

    An axis without names matches by position.
    """
    rows: Array | slice = slice(None)
    columns: list[int] | slice = slice(None)
    if hasattr(data, "iloc") and (index := data.index).name == subjects.name and not index.equals(subjects):
        rows = positions = subjects.get_indexer(index)
        if positions.min(initial=0) < 0:
            raise InputError(
                f"the design has no {subjects.name} {format_list(index[positions < 0])}; build both together"
            )
        subjects = index
    if labels is not None and labels != visits and set(labels) <= set(visits):
        indices = {visit: index for index, visit in enumerate(visits)}
        columns, visits = [indices[label] for label in labels], labels
    return rows, columns, subjects, visits


def check_wide_shape(shape: tuple[int, ...], itemsize: int) -> None:
    """Raise InputError if an array of subjects by visits exceeds the memory limit."""
    check_memory(
        itemsize * np.prod(shape, dtype=float),
        f"a table of {shape[0]} subjects by {shape[1]} visits",
        "check that the visit column holds planned visits; for exact times pass None as the visit",
    )


def find_table(data: Any, design: Any, labels: Labels | None, shape: tuple[int, ...]) -> LongTable | None:
    """Return the table that `design` or `data` came from, aligned with `data`; None if there is none that fits."""
    if isinstance(table := getattr(design, "table", None), LongTable):
        table = table.align(data, labels)
    elif isinstance(table := getattr(data, "_long_table", None), LongTable):
        # Without its own index and columns, a frame that was sorted could not be told from one that was not.
        if data.index.name != table.subjects.name or not set(labels or ()) <= set(table.visits):
            return None
        if not data.index.isin(table.subjects).all():
            return None
        table = table.align(data, labels)
    else:
        return None
    return table if table.positions.shape == shape else None


def require_table(table: LongTable | None, what: str | Template) -> LongTable:
    """Return `table`, or raise InputError because `what` cannot be resolved without one."""
    if table is None:
        raise InputError(
            t"{what} needs a long table; fit the data and design that cg.repeated_measures returns, or give "
            t"the values as an array"
        )
    return table
