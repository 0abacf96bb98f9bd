"""Tables whose columns are not the variables: a long table, and a table with one row for each variable."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np

from conegauss.errors import InputError
from conegauss.tables.numbers import MISSING, is_number, is_text, parse_label, resembles_number
from conegauss.tables.sheet import Sheet
from conegauss.tables.sources import Layout, find_column, format_source, is_npy, load_npy, read_bytes
from conegauss.tables.summaries import check_summary_rows, check_text_rows
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels, format_labels

if TYPE_CHECKING:
    import pandas as pd


def read_long_table(
    source: str,
    layout: Layout,
    *,
    numeric: Sequence[str],
    text: Sequence[str],
    inferred: Sequence[str],
    is_mentioned: Callable[[str], bool],
) -> tuple[pd.DataFrame, tuple[str, ...]]:
    """Return the named and the mentioned columns of a long table, and notes.

    An `inferred` or mentioned column is numeric if most of its cells are; its other cells must then be numbers too.
    """
    import pandas as pd

    content = read_bytes(source)
    if is_npy(content) or layout.header is False:
        raise InputError(f"{format_source(source)} has no column names, which a long table needs; give it a header")
    sheet = Sheet(content, source, layout)
    sheet.load(text_columns=[k for k, cell in enumerate(sheet.preview[0]) if parse_label(cell) in text])
    sheet.use_header(True)
    names = list(map(parse_label, sheet.header))
    indices = {
        name: find_column(names, name)
        for name in [*numeric, *text, *inferred, *filter(is_mentioned, filter(None, names))]
    }
    columns = {name: sheet.columns[index] for name, index in indices.items()}
    numbers = {
        name: cells for name, cells in columns.items() if name in numeric or (name not in text and _is_numeric(cells))
    }
    check_text_rows(sheet, [indices[name] for name in numbers])
    values = sheet.parse_columns(numbers)
    check_summary_rows(sheet, values)
    parsed = {
        name: parse_categories(sheet, name, cells, dates=name not in text)
        for name, cells in columns.items()
        if name not in numbers
    }
    parsed |= {name: narrow_dtype(column) for name, column in zip(numbers, values.T, strict=True)}
    return pd.DataFrame(parsed), tuple(sheet.notes)


def narrow_dtype(column: Array) -> Array:
    """Return real numbers as real, and integers as integers, which name the levels of a factor without a point."""
    if column.imag.any():
        return column
    is_integral = (np.abs(column) < 2**53).all() and (column.real % 1 == 0).all()
    return column.real.astype(int if is_integral else float)


def _is_numeric(column: Array) -> bool:
    if column.dtype != object:
        return True
    counts = {cell: count for cell, count in Counter(column).items() if cell not in MISSING}
    # 10 mg and 20 mg are the levels of a factor, but $12 beside plain numbers is a mistake.
    numeric_count = sum(count for cell, count in counts.items() if resembles_number(cell))
    return not counts or (any(map(is_number, counts)) and 2 * numeric_count > sum(counts.values()))


def parse_categories(sheet: Sheet, name: str, column: Array, dates: bool = False) -> Array:
    """Return text cells as labels, None where missing; or with `dates`, as dates if all are in ISO format."""
    # "None" is a usual level of a treatment.
    labels = {cell: None if cell in MISSING and cell != "None" else parse_label(cell) for cell in dict.fromkeys(column)}
    spellings: dict[str, str] = {}
    for cell, label in labels.items():
        key = " ".join(unicodedata.normalize("NFKC", label or "").rstrip(".").split())
        # Short levels may differ in case alone, as the genotypes AA, Aa and aa do.
        if label and (other := spellings.setdefault(key.casefold() if len(key) > 2 else key, label)) != label:
            sheet.reject(
                sheet.lines[int((column == cell).argmax())],
                f"{label!r} and {other!r} in column {name!r} differ only in spelling; use one, or rename one",
            )
    values = np.array(list(map(labels.__getitem__, column)), object)
    if dates and all(label is None or (label[4:8:3] == "--" and label[:4].isdigit()) for label in labels.values()):
        with suppress(ValueError):
            return np.array([label and datetime.fromisoformat(label) for label in values], object)
    return values


def read_variable_table(source: str, labels: Labels, layout: Layout) -> Any:
    """Return a .npy array as it is, or a table as a (d, k) frame in the order of `labels`.

    A first column of text, or under an empty heading, names the variables. Otherwise rows match by position.
    """
    import pandas as pd

    content = read_bytes(source)
    if is_npy(content):
        return load_npy(content, source, 1, 2, 3)
    sheet = Sheet(content, source, layout)
    sheet.load(text_columns=[0])
    first = sheet.header
    has_names = sheet.width > 1 and (not first[0] or all(is_text(str(cell)) for cell in sheet.columns[0]))
    has_header = not first[0] or any(map(is_text, first[has_names:])) or (has_names and first[0] not in labels)
    sheet.use_header(has_header)
    names = list(map(parse_label, first[has_names:])) if has_header else list(map(str, range(sheet.width - has_names)))
    values = sheet.parse_columns({name: sheet.columns[has_names + find_column(names, name)] for name in names})
    if has_names:
        rows = [parse_label(str(cell)) for cell in sheet.columns[0]]
        if set(rows) >= set(labels) and len(set(rows)) == len(rows):
            indices = {name: index for index, name in enumerate(rows)}
            values = values[[indices[label] for label in labels]]
        elif rows not in ([str(k + start) for k in range(len(rows))] for start in (0, 1)):
            raise InputError(
                f"{sheet.name} names its rows {format_labels(rows)}, but the variables are {format_labels(labels)}; "
                "give each variable one row"
            )
    if len(values) != len(labels):
        raise InputError(
            f"{sheet.name} has {len(values)} rows but there are {len(labels)} variables; give each one row"
        )
    return pd.DataFrame(values, list(labels), names)
