"""Detection of rows that are not samples: comments, units and summary statistics."""

import re
import warnings

import numpy as np

from conegauss.tables.numbers import is_text, resembles_number
from conegauss.tables.sheet import Sheet
from conegauss.utils.arrays import Array

# The number of rows at each end of a table that may be summaries, and the fewest samples to check them against.
_MARGIN = 8
_SUMMARY = re.compile(r"(?i)(grand |sub)?(totals?|sum|mean|average):?")
# SD and Max may also name a sample, so these count only if the numbers agree.
_STATISTIC = re.compile(
    r"(?i)(mean|average|avg|median|sd|std|st\.? ?dev|standard deviation|var|variance|(min|max)(imum)?|count|n)\b"
)


def check_text_rows(sheet: Sheet, kept: list[int]) -> None:
    """Raise InputError for a row that is commented out, or for a second header in the columns `kept`."""
    commented = sorted(line for line in sheet.commented_lines if line >= sheet.lines[0])
    # On every row, the mark is part of the rows' names.
    if 0 < len(commented) < len(sheet.lines):
        sheet.reject(commented[0], "this row is commented out; delete it, or its #, or pass --header if it holds names")
    first = [str(sheet.columns[k][0]) for k in kept]
    if len(sheet.lines) > 1 and sum(map(is_text, first)) > 1 and not any(map(resembles_number, first)):
        line = sheet.lines[0]
        sheet.reject(
            line, f"this looks like a second header row; delete it, or make it the header with --skip {line - 1}"
        )


def check_summary_rows(sheet: Sheet, values: Array) -> None:
    """Compare each row near the end with the rows above it, and each row near the start with those below."""
    n, texts = len(values), [column for column in sheet.columns if column.dtype == object]
    splits = [(row, values[:row], values[row:]) for row in range(max(n - _MARGIN, 0), n)]
    splits += [(row, values[row + 1 :], values[: row + 1]) for row in range(min(_MARGIN, n))]
    # Empty columns and overflow give NaN, which matches nothing.
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        totals = values.sum(axis=0, where=~np.isnan(values))
        for row, others, rest in splits:
            line, cells = sheet.lines[row], [column[row] for column in texts]
            word = next(filter(_SUMMARY.fullmatch, cells), None) if row >= n - 3 else None
            if not word and len(others) >= (3 if row == n - 1 else _MARGIN):
                if _holds_totals(values[row], totals - np.nansum(rest, axis=0), others, is_last=row == n - 1):
                    sheet.reject(
                        line, "this row holds the totals of the columns; delete it, or move it if it is a sample"
                    )
                # A word that other rows share is a category.
                unique = (c for c in filter(_STATISTIC.match, cells) if sum((text == c).sum() for text in texts) == 1)
                word = next((cell for cell in unique if _holds_statistic(values[row], others)), None)
            if word:
                sheet.reject(line, f"the row {word!r} is a summary and not a sample; delete it")


def _holds_totals(row: Array, sums: Array, others: Array, is_last: bool) -> bool:
    matches = np.abs(row - sums) < 1e-3 * np.abs(sums)
    if matches.sum() < 0.6 * len(sums):
        return False
    # Small integers match their sums by chance, so except in the last row a total must exceed the samples.
    return bool((matches & (is_last | (np.abs(sums) > 2 * np.nanmax(np.abs(others), axis=0)))).sum() >= 2)


def _holds_statistic(row: Array, others: Array) -> bool:
    deviation, observed = np.nanstd(others, axis=0, ddof=1), ~np.isnan(row)
    statistics = [statistic(others, axis=0) for statistic in (np.nanmean, np.nanmedian, np.nanmin, np.nanmax)]
    matches = np.abs(row - [*statistics, deviation, deviation**2, np.isfinite(others).sum(axis=0)]) <= 0.05 * deviation
    return bool(observed.sum() >= 2 and matches[:, observed].all(axis=1).any())
