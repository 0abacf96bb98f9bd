"""A table in any supported format as a header and columns, with the line number of each row."""

import csv
import io
import re
import warnings
from array import array
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NoReturn

import numpy as np

from conegauss.errors import InputError, make_missing_extra_error
from conegauss.tables import records
from conegauss.tables.numbers import MISSING, detect_decimal_mark, is_number, parse_number
from conegauss.tables.records import PREVIEW
from conegauss.tables.sources import Layout, decode_text, format_source
from conegauss.utils.arrays import Array
from conegauss.utils.limits import check_memory

# Below this size, converting each cell takes less time than importing pandas.
BULK_BYTES = 2**19
# Peak bytes for a cell: as a number in pandas, in the array and in its centred copy; as a Python string.
NUMBER_BYTES, TEXT_BYTES = 28, 100
# Bytes of memory for each byte of a compressed workbook.
WORKBOOK_EXPANSION = 30


class Sheet:
    """A table without its title and its blank rows.

    `preview` holds the first rows as text. After `load`, the first row is `header`, and `columns` hold the others: a
    numeric array where pandas parsed numbers, and otherwise an object array of text. `lines` numbers the rows.
    """

    def __init__(self, content: bytes, source: str, layout: Layout) -> None:
        self.name, self.layout, self.separator = format_source(source), layout, ","
        self.decimal, self.decimal_evidence = layout.decimal, ""
        self.notes: list[str] = []
        self.commented_lines: set[int] = set()
        self.frame = self._read_parquet(content) if content[:4] == content[-4:] == b"PAR1" else None
        if self.frame is not None:
            self.layout, self.decimal, self.header_line = Layout(header=True), ".", 0
            self.preview = [list(map(str, self.frame.columns))]
            self.width = len(self.preview[0])
            return
        is_workbook = content.startswith(b"PK\x03\x04")
        content = self._read_workbook(content) if is_workbook else content
        if b"\0" in content or not content.isascii():
            # A NUL is invalid in a table, and shows UTF-16 without a byte-order mark.
            content = decode_text(content.replace(b"\0", b"\xff"), source).encode()
        self.content = content.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in content else content
        # `--csv` and R write this corner, and their quoted labels may hold any separator.
        if not is_workbook and not re.match(rb'"",".*\n"', content):
            lines = [line[: PREVIEW**2] for line in islice(filter(str.strip, self._iterate_lines()), 8 * PREVIEW)]
            self.separator = records.detect_separator(lines, layout.decimal)
        numbered = list(islice(self._iterate_records(), 2 * PREVIEW))
        if not numbered:
            raise InputError(f"{self.name} is empty; give a table with one column for each variable")
        rows = [row for _, row in numbered]
        self.width = records.detect_width(rows[-PREVIEW:])
        title_count = 0 if layout.header is False else records.count_title_rows(rows, self.width)
        self.header_line, self.preview = numbered[title_count][0], rows[title_count:]
        self.body_line = numbered[title_count + 1][0] if len(self.preview) > 1 else self.header_line
        if title_count:
            self.notes.append(f"skipped the text above the header on line {self.header_line}")
        first, below = self.preview[0], self.preview[1:]
        if len(first) == self.width - 1 and not any(map(is_number, first)):
            if not any(row[-1] for row in below):
                first.append("")
            elif all(not is_number(row[0]) or row[0] == str(k) for k, row in enumerate(below, 1)):
                first.insert(0, "")  # R writes no cell above its row names
        self.preview = [self._check_width(line, row) for line, row in numbered[title_count:]]

    def reject(self, line: int, problem: str) -> NoReturn:
        raise InputError(f"{self.name}, {'line' if self.frame is None else 'row'} {line}: {problem}")

    def load(self, text_columns: Collection[int] = ()) -> None:
        """Read the rows below the first. `text_columns` keep their text even if it is numeric."""
        self.lines: Sequence[int]
        if self.frame is not None:
            self.lines, self.columns = range(1, len(self.frame) + 1), self._split_frame(self.frame, text_columns)
        elif len(self.content) >= BULK_BYTES and len(self.preview) > 1:
            self.columns = self._split_frame(self._parse_bulk(text_columns), text_columns)
        else:
            rows = dict(self._iterate_body())
            self.lines = list(rows)
            self.columns = list(np.array(list(rows.values()), object).reshape(-1, self.width).T)
        # Only the margins are dropped: an empty column inside the table may stand for a variable.
        used = [k for k in range(self.width) if any(row[k] for row in self.preview) or not is_empty(self.columns[k])]
        kept = slice(used[0], used[-1] + 1)
        self.preview, self.columns = [row[kept] for row in self.preview], self.columns[kept]
        self.header, self.width, self.content = self.preview[0], len(self.columns), b""

    def use_header(self, has_header: bool) -> None:
        """Make the first row a row of data unless it is the header."""
        if has_header and not self.lines:
            raise InputError(f"{self.name} has a header but no rows of numbers below it")
        if not has_header:
            self.lines = np.r_[self.header_line, np.array(self.lines, int)]  # type: ignore[assignment]
            for k, cell in enumerate(self.header):
                if self.columns[k].dtype != object:
                    with suppress(ValueError):
                        self.columns[k] = np.r_[parse_number(cell, self.decimal or "."), self.columns[k]]
                        continue
                self.columns[k] = self._format_cells([cell, *self.columns[k]])

    def parse_columns(self, columns: dict[str, Array], remedy: str = "") -> Array:
        """Return these named columns as a (rows, columns) array, with NaN for a missing value."""
        texts = {name: dict.fromkeys(column) for name, column in columns.items() if column.dtype == object}
        mark, evidence = self.decimal, self.decimal_evidence
        if mark is None:
            mark, evidence = detect_decimal_mark(chain(*texts.values()), point_is_default=self.separator != ";")
        if mark is None:
            row = min(int((columns[name] == evidence).argmax()) for name in texts if evidence in texts[name])
            self.reject(
                self.lines[row],
                f"{evidence!r} may have a decimal mark or a thousands separator; pass --decimal . or --decimal ,",
            )
        parsed = []
        for name, column in columns.items():
            numbers = texts.get(name, {})
            for cell in numbers or map(str, column[np.isinf(column)] if column.dtype.kind == "f" else ()):
                try:
                    numbers[cell] = parse_number(cell, mark)
                except ValueError:
                    line = self.lines[int((column == cell if name in texts else np.isinf(column)).argmax())]
                    if is_number(cell) and "e" not in cell.lower():
                        other = f"that of {evidence!r}" if evidence else "--decimal"
                        self.reject(line, f"the decimal mark of {cell!r} is not {other}; use one throughout")
                    self.reject(line, f"{cell[:40]!r} in column {name!r} is not a plain number; correct it{remedy}")
            parsed.append(np.array(list(map(numbers.__getitem__, column))) if numbers else column)
        return np.array(parsed, complex if any(map(np.iscomplexobj, parsed)) else float).T

    def _iterate_lines(self) -> Iterator[str]:
        lines = io.TextIOWrapper(io.BytesIO(self.content), "utf-8")
        return chain(("\n" for _ in islice(lines, self.layout.skip)), lines)

    def _iterate_records(self) -> Iterator[tuple[int, list[str]]]:
        has_quotes = b'"' in self.content
        try:
            for line, row in records.split_records(self._iterate_lines(), self.separator):
                if has_quotes and records.has_unclosed_quote(row, self.separator):
                    self.reject(line, "a quotation mark is left open, and takes in the rows below; close or delete it")
                # The mark is removed, because NumPy writes its header after one.
                is_marked = row[0].startswith("# ") or (row[0] == "#" and self.separator == " " and len(row) > 1)
                if is_marked and not self.content.startswith(b'"","'):
                    row[:1] = [row[0][2:]] if row[0] != "#" else []
                    self.commented_lines.add(line)
                yield line, row
        except csv.Error as error:
            raise InputError(f"{self.name}: {error}; look for a quotation mark that is never closed") from None

    def _iterate_body(self) -> Iterator[tuple[int, list[str]]]:
        return (
            (line, self._check_width(line, row)) for line, row in self._iterate_records() if line > self.header_line
        )

    def _check_width(self, line: int, row: list[str]) -> list[str]:
        if len(row) < self.width or any(row[self.width :]):
            remedy = "correct or delete it"
            if line == self.header_line:
                remedy = f"if it is the header, name every column; if it is a title, pass --skip {line}"
            if self.separator == "," and self.width == 2:
                remedy += "; for one column with decimal commas, pass --decimal ,"
            self.reject(
                line, f"this row has {len(row)} cell{'s' * (len(row) != 1)} but most have {self.width}; {remedy}"
            )
        return row[: self.width]

    def _parse_bulk(self, text_columns: Collection[int]) -> Any:
        """Return the rows below the first as pandas parses them."""
        import pandas as pd

        body, separator = self.content.split(b"\n", self.body_line - 1)[-1], self.separator
        punctuation = records.extract_punctuation(body, separator)
        row_count = punctuation.count(b"\n")
        check_memory(3.0 * len(body) + NUMBER_BYTES * row_count * self.width, f"reading {self.name}", "save it as .npy")
        self.lines = range(self.body_line, self.body_line + row_count)
        # pandas pads short rows and does not report line numbers, so irregular text is checked and rewritten first.
        if punctuation != (separator * (self.width - 1) + "\n").encode() * row_count or records.is_irregular(
            body, separator
        ):
            stream, self.lines, separator = io.StringIO(), array("q"), "\t"
            writer = csv.writer(stream, delimiter=separator, lineterminator="\n")
            for line, row in self._iterate_body():
                self.lines.append(line)
                writer.writerow(row)
            body = stream.getvalue().encode()
        if self.decimal is None:
            # Columns that disagree may not all be used, so they settle nothing yet.
            columns = (cells for k, cells in enumerate(zip(*self.preview[1:], strict=True)) if k not in text_columns)
            detected = [detect_decimal_mark(cells, point_is_default=False) for cells in columns]
            evidence = {mark: cell for mark, cell in reversed(detected) if mark and cell}
            if len(evidence) == 1:
                self.decimal, self.decimal_evidence = evidence.popitem()
        marks = {",", "." if self.separator == ";" else ","} - {separator}
        if self.decimal is None and any(mark.encode() in body for mark in marks):
            check_memory(TEXT_BYTES * row_count * self.width, f"reading {self.name}", "pass --decimal")
            text_columns = range(self.width)
        with warnings.catch_warnings(action="ignore", category=pd.errors.DtypeWarning):
            return pd.read_csv(
                io.BytesIO(body),
                sep=separator,
                header=None,
                decimal=self.decimal or ".",
                converters=dict.fromkeys(text_columns, str),
                na_values=list(MISSING),
                keep_default_na=False,
                skipinitialspace=True,
            )

    def _split_frame(self, frame: Any, text_columns: Collection[int]) -> list[Array]:
        return [
            (column.to_numpy() if isinstance(column.dtype, np.dtype) else column.to_numpy(float, na_value=np.nan))
            if column.dtype.kind in "iuf" and k not in text_columns
            else self._format_cells(column.astype(object).where(column.notna(), ""))
            for k, column in enumerate(map(frame.pop, list(frame)))
        ]

    def _format_cells(self, cells: Iterable[object]) -> Array:
        mark = self.decimal or "."
        return np.fromiter(
            (str(c).replace(".", mark) if isinstance(c, float) else str(c).strip() for c in cells), object
        )

    def _read_workbook(self, content: bytes) -> bytes:
        """Return the first worksheet as CSV. `pandas.read_excel` would turn #DIV/0! into a missing value."""
        import openpyxl

        check_memory(WORKBOOK_EXPANSION * len(content), f"reading {self.name}", "save it as CSV")
        stream = io.StringIO()
        try:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no values
                workbook = openpyxl.load_workbook(io.BytesIO(content), data_only=True)
        except Exception as error:  # openpyxl passes on the errors of its ZIP and XML parsers
            raise InputError(f"cannot read {self.name} as .xlsx: {error}; save it as .xlsx or CSV") from error
        if len(workbook.worksheets) > 1:
            self.notes.append(f"read only the first worksheet, {workbook.worksheets[0].title!r}")
        csv.writer(stream).writerows(workbook.worksheets[0].values)
        return stream.getvalue().encode()

    def _read_parquet(self, content: bytes) -> Any:
        import pandas as pd

        try:
            from pyarrow import ArrowException, parquet
        except ImportError:
            raise make_missing_extra_error("reading Parquet", "parquet") from None
        try:
            metadata = parquet.read_metadata(io.BytesIO(content))
            check_memory(
                NUMBER_BYTES * metadata.num_rows * metadata.num_columns, f"reading {self.name}", "save it as .npy"
            )
            frame = pd.read_parquet(io.BytesIO(content))
        except (ArrowException, OSError) as error:
            raise InputError(f"cannot read {self.name} as Parquet: {error}; write it again") from error
        names = [name or "" for name in frame.index.names]
        return frame if isinstance(frame.index, pd.RangeIndex) else frame.reset_index(names=names)


def is_empty(column: Array) -> bool:
    return (
        MISSING.issuperset(column)
        if column.dtype == object
        else bool(np.isnan(column[:1]).all() and np.isnan(column).all())
    )
