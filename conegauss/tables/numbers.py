"""Parsing of one cell: missing values, decimal marks and thousands separators."""

import math
import re
import unicodedata
from collections.abc import Iterable

MISSING = frozenset(
    ["", ".", "NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NAN", "-NaN", "-nan", "NULL", "null", "None"]
)

_GROUPING = {".": ", '’\u00a0\u202f", ",": ". '’\u00a0\u202f"}
_NUMBER = {
    mark: re.compile(
        rf"[-+−]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{grouping}]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][-+−]?\d+)?"
    )
    for mark, grouping in _GROUPING.items()
}
_PLAIN = {mark: str.maketrans({mark: ".", "−": "-", **dict.fromkeys(_GROUPING[mark])}) for mark in _GROUPING}
_COMPLEX = re.compile(r"\(-?\d[-+\d.e]*j\)|-?\d[-+\d.e]*j")
# $12, 12%, (12), 12 kg, 1+2i: meant as numbers, so never skipped as names.
_DECORATED = re.compile(r"(?:\W{0,3}|[A-Z]{3} )\d[\d.,'\s]*(?:[eE][-+]?\d+)?(?:\D{0,8}|[-+][\d.eE+-]+[ij]\)?)")
_DATE = re.compile(r"\d{1,4}\.\s?\d{1,2}\.\s?\d{1,4}\.?")


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark, or a complex number as Python prints it."""
    return bool(_NUMBER["."].fullmatch(cell) or _NUMBER[","].fullmatch(cell) or _COMPLEX.fullmatch(cell))


def is_text(cell: str) -> bool:
    return cell not in MISSING and not is_number(cell)


def resembles_number(cell: str) -> bool:
    return is_number(cell) or bool(_DECORATED.fullmatch(cell) and not _DATE.fullmatch(cell))


def parse_number(cell: str, mark: str) -> complex:
    """Return NaN for a missing value. Raise ValueError if `cell` is no finite number with this decimal mark."""
    if cell in MISSING:
        return math.nan
    if _NUMBER[mark].fullmatch(cell) and math.isfinite(value := float(cell.translate(_PLAIN[mark]))):
        return value
    if _COMPLEX.fullmatch(cell):
        return complex(cell)
    raise ValueError(cell)


def detect_decimal_mark(cells: Iterable[str], *, point_is_default: bool) -> tuple[str | None, str]:
    """Return the mark of the first cell that is a number with only one of the marks, and that cell.

    Without such a cell, 1,234 is ambiguous, and so is 1.234 unless `point_is_default`: the mark is then None.
    """
    ambiguous = ""
    for cell in cells:
        if "," in cell or "." in cell:
            marks = [mark for mark, pattern in _NUMBER.items() if pattern.fullmatch(cell)]
            if len(marks) == 1:
                return marks[0], cell
            if marks and not ambiguous and ("," in cell or not point_is_default):
                ambiguous = cell
    return None if ambiguous else ".", ambiguous


def parse_label(cell: str) -> str:
    """Return a name in composed Unicode, without the apostrophe that escapes a spreadsheet formula."""
    return unicodedata.normalize("NFC", re.sub(r"^'(?=[-=+@])", "", cell))
