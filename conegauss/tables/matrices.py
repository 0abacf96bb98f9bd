"""A square table: a covariance, a mask or a basis matrix."""

from collections.abc import Sequence

import numpy as np

from conegauss.errors import InputError
from conegauss.tables.numbers import is_number, is_text, parse_label
from conegauss.tables.sheet import Sheet
from conegauss.tables.sources import Layout, Table, format_source, is_npy, load_npy, read_bytes, select_columns
from conegauss.utils.labels import format_labels, get_default_labels, validate_labels

_BOOLEANS = {"TRUE": "1", "True": "1", "true": "1", "FALSE": "0", "False": "0", "false": "0"}


def read_matrix(
    source: str, layout: Layout | None = None, columns: Sequence[str] = (), exclude: Sequence[str] = ()
) -> Table:
    """Read a (d, d) table with names above it, to its left, both or neither. Rows are put in the columns' order."""
    content = read_bytes(source)
    if is_npy(content):
        table = Table(load_npy(content, source, 2))
        _check_square(format_source(source), *table.values.shape)
    else:
        table = _parse_matrix(Sheet(content, source, layout or Layout()))
    if not columns and not exclude:
        return table
    names = table.labels or get_default_labels(len(table.values))
    kept = select_columns(names, columns, exclude)
    return Table(table.values[np.ix_(kept, kept)], tuple(names[k] for k in kept), table.notes)


def _check_square(name: str, rows: int, columns: int) -> None:
    if rows != columns:
        raise InputError(f"{name} has {rows} rows and {columns} columns of numbers; give a square matrix")


def _parse_matrix(sheet: Sheet) -> Table:
    sheet.load(text_columns=[0])
    first, row_count = [_BOOLEANS.get(cell, cell) for cell in sheet.header], len(sheet.lines) + 1
    has_header = sheet.layout.header
    if has_header is None:
        has_corner = row_count == sheet.width and not is_number(first[0])
        has_header = row_count == sheet.width + 1 or has_corner or any(map(is_text, first[1:]))
    sheet.use_header(has_header)
    columns = [
        np.array([_BOOLEANS.get(c, c) for c in cells], object) if cells.dtype == object else cells
        for cells in sheet.columns
    ]
    # Row numbers are recognized only by the cell above them.
    has_names = (has_header and sheet.width == len(sheet.lines) + 1) or all(map(is_text, map(str, columns[0])))
    left = [parse_label(str(cell)) for cell in sheet.columns[0]] if has_names else None
    _check_square(sheet.name, len(sheet.lines), sheet.width - has_names)
    names = list(map(parse_label, sheet.header[has_names:])) if has_header else left
    labels = validate_labels(names, len(sheet.lines))
    values = sheet.parse_columns(dict(zip(labels, columns[has_names:], strict=True)))
    for row, column in np.argwhere(np.isnan(values))[:1]:
        sheet.reject(sheet.lines[row], f"column {labels[column]!r} has no value; fill in the whole matrix")
    if left is not None and sorted(left) == sorted(labels):
        values = values[[left.index(label) for label in labels]]
    elif left is not None and left not in ([str(k + start) for k in range(len(left))] for start in (0, 1)):
        raise InputError(
            f"{sheet.name} names its rows {format_labels(left)} but its columns {format_labels(labels)}; "
            "use the same names"
        )
    return Table(values, None if names is None else labels, tuple(sheet.notes))
