"""A table with one sample a row: detection of its header and of the columns that are not variables."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from conegauss.data.sample import check_variable_count
from conegauss.data.screening import DATE_NAME, ColumnKind, find_identifier_columns, is_evenly_spaced, is_monotone
from conegauss.errors import InputError
from conegauss.tables.covariates import narrow_dtype, parse_categories
from conegauss.tables.numbers import is_number, is_text, parse_label, parse_number, resembles_number
from conegauss.tables.records import PREVIEW
from conegauss.tables.sheet import Sheet, is_empty
from conegauss.tables.sources import Layout, Table, find_column, is_npy, load_npy, read_bytes, select_columns
from conegauss.tables.summaries import check_summary_rows, check_text_rows
from conegauss.utils.labels import get_default_labels

_UNNAMED = re.compile(r"Unnamed: \d+|\.\.\.1|rownames|row\.names|#")


def read_samples(
    source: str,
    layout: Layout | None = None,
    columns: Sequence[str] = (),
    exclude: Sequence[str] = (),
    groups: str | None = None,
    weights: str | None = None,
) -> Table:
    """Read an (n, d) table with NaN for a missing value. Every column that `columns` names is a variable.

    `groups` and `weights` name columns that describe the rows.
    """
    content, exclude = read_bytes(source), [*exclude, *filter(None, [groups, weights])]
    if is_npy(content):
        array = load_npy(content, source, 2)
        names = get_default_labels(array.shape[1])
        kept = select_columns(names, columns, exclude)
        codes, counts = (
            narrow_dtype(array[:, find_column(names, name)]) if name else None for name in (groups, weights)
        )
        return Table(array[:, kept], tuple(map(str, kept)), (), codes, counts) if columns or exclude else Table(array)

    sheet = Sheet(content, source, layout or Layout())
    del content
    if not columns and not exclude:
        check_variable_count(sum(map(bool, sheet.preview[0])))
    sheet.load(text_columns=[k for k, cell in enumerate(sheet.preview[0]) if parse_label(cell) == groups])
    has_header = _detect_header(sheet) if sheet.layout.header is None else sheet.layout.header
    sheet.use_header(has_header)
    names = tuple(map(parse_label, sheet.header)) if has_header else get_default_labels(sheet.width)
    if not has_header and sheet.layout.header is None:
        sheet.notes.append("found no header, so the first row is a sample and the columns count from 0")
    kept = [k for k in select_columns(names, columns, exclude) if columns or not _skip_annotation(sheet, k, names[k])]
    if not kept:
        raise InputError(f"{sheet.name} has no column of numbers; give a table or a .npy file of samples")
    check_text_rows(sheet, kept)
    occurrences = Counter(names[k] for k in kept)
    for k in kept:
        if not names[k] or occurrences[names[k]] > 1:
            problem = f"shares the name {names[k]!r}" if names[k] else "has no name"
            raise InputError(f"{sheet.name}: column {k + 1} {problem}; correct the header, or skip it with --skip")
        if is_empty(sheet.columns[k]):
            raise InputError(f"{sheet.name}: column {names[k]!r} has no values; leave it out with --exclude")
    values = sheet.parse_columns({names[k]: sheet.columns[k] for k in kept}, ", or leave the column out with --exclude")
    check_summary_rows(sheet, values)
    labels = tuple(occurrences)
    identifiers = {} if columns else find_identifier_columns(values, labels)
    for k, kind in identifiers.items():
        if kind is not ColumnKind.ROW_NUMBERS:
            raise InputError(
                f"{sheet.name}: column {labels[k]!r} looks like row numbers, identifiers or times; "
                "leave it out with --exclude, or list the variables with --columns"
            )
        sheet.notes.append(f"left out column {labels[k]!r}, which numbers the rows; --columns can bring it back")
    if len(identifiers) == len(labels):
        raise InputError(f"{sheet.name} has only row numbers; name any that is a variable with --columns")
    if identifiers:
        kept = [k for k in range(len(labels)) if k not in identifiers]
        values, labels = values[:, kept], tuple(labels[k] for k in kept)
    codes, counts = (sheet.columns[find_column(names, name)] if name else None for name in (groups, weights))
    if codes is not None:
        codes = parse_categories(sheet, str(groups), codes) if codes.dtype == object else narrow_dtype(codes)
    return Table(
        values,
        labels if has_header or columns or exclude else None,
        tuple(sheet.notes),
        codes,
        None if counts is None else sheet.parse_columns({str(weights): counts})[:, 0],
    )


def _detect_header(sheet: Sheet) -> bool:
    first, below = sheet.header, sheet.preview[1:PREVIEW]
    if not any(map(is_number, first)):
        return any(map(is_text, first))
    numeric = [k for k in range(sheet.width) if any(is_number(row[k]) for row in below)]
    numbered, textual = ([k for k in numeric if test(first[k])] for test in (is_number, is_text))
    if not numbered:
        return bool(textual)

    # Ages, years or wavelengths as column names: sorted, and unlike the rows below.
    values = np.array([[_estimate_number(row[k]) for k in numbered[:PREVIEW]] for row in [first, *below]])
    top, rest, integral = values[0], values[1:], (values == np.round(values)).all(axis=1)
    if textual and (len(textual) > len(numbered) or (max(textual) < numbered[0] and is_monotone(top) and integral[0])):
        return True
    if not first[0] and all(first[1:]) and _are_row_names([row[0] for row in below]):
        return True
    low, high = np.fmin.reduce(rest), np.fmax.reduce(rest)
    is_unlike_rest = (
        (len(top) >= 3 and is_evenly_spaced(top) and np.mean(list(map(is_evenly_spaced, rest))) < 0.1)
        or (len(top) >= 2 and integral[0] and integral[1:].mean() < 0.1)
        or (len(top) >= 7 and np.mean(list(map(is_monotone, rest))) < 0.1)
        or (len(rest) >= 8 and ((top < 2 * low - high) | (top > 2 * high - low)).all())
    )
    if textual or (is_monotone(top) and is_unlike_rest):
        sheet.reject(sheet.header_line, "this row may be column names or a sample; pass --header or --no-header")
    return False


def _estimate_number(cell: str) -> float:
    """Parse `cell` with either decimal mark, since the header is detected before the mark."""
    for mark in ".,":
        try:
            return parse_number(cell, mark).real
        except ValueError:
            continue
    return np.nan


def _are_row_names(column: Iterable[str | float]) -> bool:
    cells = list(column)
    are_names = (is_text(c) or c.isdigit() if isinstance(c, str) else c.is_integer() for c in cells)
    return all(are_names) and len(set(cells)) == len(cells)


def _skip_annotation(sheet: Sheet, index: int, name: str) -> bool:
    """Return whether a column holds row names, dates or other text, and if so add a note."""
    column = sheet.columns[index]
    if index == 0 and (_UNNAMED.fullmatch(name) if name else _are_row_names(column.tolist())):
        sheet.notes.append("left out the first column, which names the rows")
    elif DATE_NAME.fullmatch(name):
        sheet.notes.append(f"left out the dates in column {name!r}")
    elif column.dtype == object and not any(map(resembles_number, column)) and not is_empty(column):
        sheet.notes.append(f"left out column {name!r}, which holds text")
    else:
        return not name and is_empty(column)
    return True
