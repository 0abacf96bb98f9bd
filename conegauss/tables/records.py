"""The records of delimited text: detection of its separator and of a title above its header."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from conegauss.tables.numbers import is_number, is_text

# The number of rows and columns from which the separator, the title and the header are detected.
PREVIEW = 60


def split_records(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each record that is not blank."""
    if separator == " ":
        lines = (re.sub(r"[^\S\u00a0\u202f]+", " ", line).strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line_number = 1
    for row in reader:
        if any(cells := list(map(str.strip, row))):
            yield line_number, cells
        line_number = reader.line_num + 1


def detect_separator(lines: list[str], decimal: str | None) -> str:
    """Return the separator that splits `lines` into the largest share of numbers."""

    def score(lines: list[str], separator: str) -> tuple[bool, float]:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(
                list(filter(None, row[:PREVIEW])) for _, row in islice(split_records(lines, separator), PREVIEW)
            )
        cells = [cell for row in rows for cell in row]
        if 4 * sum(len(row) > 1 for row in rows) < max(len(rows), 1):
            return False, 1e-9 * (separator == ",")
        share = 1 - sum(map(is_text, cells)) / len(cells)
        # Tabs and semicolons win, because they separate cells that may hold commas and spaces.
        return separator in "\t;" and share > 0, share + 2e-9 * (separator != " ")

    whole_lines = list(filter(None, map(str.strip, lines)))[:PREVIEW]
    is_one_column = decimal == "," and 2 * sum(map(is_text, whole_lines)) < len(whole_lines)
    # An unclosed quotation mark in the header hides every row, so the rows are also scored without the first.
    return max("\t; " if is_one_column else "\t;, ", key=lambda mark: max(score(lines, mark), score(lines[1:], mark)))


def detect_width(rows: list[list[str]]) -> int:
    """Return the most common length of the rows that hold numbers."""
    counts = Counter(map(len, [row for row in rows if any(map(is_number, row))] or rows))
    return max(counts, key=lambda width: (counts[width], width))


def count_title_rows(rows: list[list[str]], width: int) -> int:
    """Return the number of rows above the fullest row of text, if all are too sparse to belong to the table."""
    filled = [sum(map(bool, row)) for row in rows]
    textual = [k for k, row in enumerate(rows[:PREVIEW]) if not any(map(is_number, row)) and any(map(is_text, row[1:]))]
    header = max(textual, key=filled.__getitem__, default=0)
    # A row that lacks only the corner is the header, and the fuller row below it holds units.
    cornerless = [False, *map(bool, rows[header][1:])]
    is_title = all(
        filled[k] < filled[header] and (filled[k] <= 2 or len(row) < width) and list(map(bool, row)) != cornerless
        for k, row in enumerate(rows[:header])
    )
    return header if is_title and header < len(rows) - 1 else 0


def has_unclosed_quote(cells: list[str], separator: str) -> bool:
    """Return whether a record spans several lines that could each be a row. A quoted remark has at most one."""
    text = separator.join(cells)
    if "\n" not in text:
        return False
    rows = ([cell.strip() for cell in line.replace('"', "").split(separator)] for line in text.split("\n"))
    return sum(len(row) >= len(cells) and any(cell and not is_text(cell) for cell in row) for row in rows) > 1


def extract_punctuation(text: bytes, separator: str) -> bytes:
    """Return the separators and line ends of `text`, and any quotation marks that enclose one of them."""
    others = bytes(set(range(256)) - set(f'{separator}"\n'.encode()))
    return text.translate(None, others).replace(b'""', b"") + b"\n" * (not text.endswith(b"\n"))


def is_irregular(text: bytes, separator: str) -> bool:
    """Return whether `text` is aligned by spaces, or has a row that is blank or commented out."""
    pattern = rb'\n(?=[#\s",;])(?:# |[ \t",;]*(?:\n|\Z))'
    return separator == " " or text.startswith(b"# ") or bool(re.search(pattern, text))
