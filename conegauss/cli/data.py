"""From the options that describe FILE to the data arguments of `fit`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import conegauss as cg
from conegauss.data.screening import is_covariance
from conegauss.errors import InputError
from conegauss.tables import Layout, read_long_table, read_matrix, read_samples
from conegauss.utils.labels import Labels, format_labels, get_column_labels, validate_labels


class Data(NamedTuple):
    """`columns` are those of a long table."""

    arguments: dict[str, Any]
    labels: Labels
    notes: tuple[str, ...]
    columns: Labels | None = None


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    file: str
    cov: bool
    columns: Sequence[str]
    exclude: Sequence[str]
    labels: str | None
    header: bool | None
    skip: int
    decimal: str | None
    design: str | None = None
    groups: str | None = None
    weights: str | None = None
    response: str | None = None
    formula: str | None = None
    subject: str | None = None
    visit: str | None = None
    visit_order: str | None = None

    def read_data(self, structures: Sequence[str]) -> Data:
        """Read FILE. `structures` may name columns of a long table."""
        layout = Layout(self.header, self.skip, self.decimal)
        if self._list_given("response", "formula", "subject", "visit", "visit_order"):
            return self._read_long(layout, structures)
        if self.cov:
            if given := self._list_given("groups", "weights"):
                raise InputError(f"{given} needs the samples themselves; pass them in place of --cov")
            table = read_matrix(self.file, layout, self.columns, self.exclude)
        else:
            table = read_samples(self.file, layout, self.columns, self.exclude, self.groups, self.weights)
            if is_covariance(table.values):
                raise InputError(
                    "the table is square and symmetric, so it holds no samples; for a covariance pass --cov"
                )
        labels = validate_labels(
            table.labels if self.labels is None else _split_list(self.labels), table.values.shape[1]
        )
        arguments = {"cov" if self.cov else "data": table.values, "labels": labels}
        return Data(arguments | {"groups": table.groups, "weights": table.weights}, labels, table.notes)

    def _list_given(self, *names: str) -> str:
        return " and ".join(f"--{name.replace('_', '-')}" for name in names if getattr(self, name))

    def _read_long(self, layout: Layout, structures: Sequence[str]) -> Data:
        import pandas as pd

        if given := self._list_given("cov", "columns", "exclude", "labels", "design"):
            raise InputError(f"a long table takes no {given}; --response, --visit and --formula choose its columns")
        left, tilde, _ = (self.formula or "").partition("~")
        if not (response := self.response or (tilde and left.strip().strip("`"))):
            raise InputError("a long table needs the name of its response; pass --response, or --formula 'y ~ terms'")
        if self.visit_order and not self.visit:
            raise InputError("--visit-order orders the values of a column; name that column with --visit")
        frame, notes = read_long_table(
            self.file,
            layout,
            numeric=[response, *filter(None, [self.weights])],
            text=list(filter(None, [self.subject, self.visit_order and self.visit])),
            inferred=list(filter(None, [self.visit, self.groups])),
            is_mentioned=lambda name: bool(
                re.search(rf"(?<!\w){re.escape(name)}(?!\w)", " ".join([self.formula or "", *structures]))
            ),
        )
        if self.visit_order:
            levels, values = _split_list(self.visit_order), frame[self.visit].dropna()
            if len(set(levels)) < len(levels) or not values.isin(levels).all():
                raise InputError(f"--visit-order must list each visit once; they are {format_labels(values.unique())}")
            frame[self.visit] = pd.Categorical(frame[self.visit], levels, ordered=True)
        if (subject := self.subject) is None:
            # One series, field or set of species: a single sample whose variables are the rows.
            subject = "_" * max(map(len, frame.columns)) + "sample"
            frame[subject] = 1
            if self.visit and frame[self.visit].dropna().duplicated().any():
                raise InputError(
                    f"{self.visit!r} repeats, so the table has several subjects; name their column with --subject"
                )
            if self.visit and frame[self.visit].dtype.kind == "O" and not self.visit_order:
                frame[self.visit] = pd.Categorical(frame[self.visit], frame[self.visit].dropna(), ordered=True)
            notes += ("without --subject, all rows are one sample",)
        data, design = cg.repeated_measures(
            frame, subject, self.visit, response, self.formula or (None if self.subject else "1")
        )
        arguments = {"data": data, "design": design, "groups": self.groups, "weights": self.weights}
        return Data(arguments, get_column_labels(data) or (), notes, tuple(frame.columns))


def _split_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]
