"""A table of bounds on entries of the covariance."""

from typing import NamedTuple

import numpy as np

from conegauss.errors import InputError
from conegauss.tables.numbers import parse_label
from conegauss.tables.sheet import Sheet
from conegauss.tables.sources import Layout, read_bytes
from conegauss.utils.labels import Labels, format_labels

_HEADER = ("row", "column", "lower", "upper")
_NO_BOUND = {"lower": ("-inf", "-Inf"), "upper": ("inf", "Inf", "+inf", "+Inf")}


class Bound(NamedTuple):
    """lower <= Σ[row, column] <= upper, where NaN is no bound."""

    row: str
    column: str
    lower: float
    upper: float


def read_bounds(source: str, labels: Labels, layout: Layout | None = None) -> list[Bound]:
    sheet = Sheet(read_bytes(source), source, layout or Layout())
    sheet.load(text_columns=range(sheet.width))
    header = [cell.lower() for cell in sheet.header]
    if any(header.count(name) != 1 for name in _HEADER):
        raise InputError(f"{sheet.name} must have the header {','.join(_HEADER)}, but has {format_labels(header)}")
    sheet.use_header(True)
    texts = dict(zip(header, sheet.columns, strict=True))
    ends = sheet.parse_columns(
        {side: np.where(np.isin(texts[side], words), "", texts[side]) for side, words in _NO_BOUND.items()}
    )
    if np.iscomplexobj(ends):
        raise InputError(f"{sheet.name} holds a complex bound; give real bounds")
    bounds = [
        Bound(parse_label(row), parse_label(column), *pair)
        for row, column, pair in zip(texts["row"], texts["column"], ends.tolist(), strict=True)
    ]
    for k, bound in enumerate(bounds):
        for name in (bound.row, bound.column):
            if name not in labels:
                sheet.reject(
                    sheet.lines[k], f"no variable is named {name!r}; the variables are {format_labels(labels)}"
                )
        if bound.lower > bound.upper:
            sheet.reject(sheet.lines[k], f"lower {bound.lower:g} exceeds upper {bound.upper:g}; swap or widen them")
        if np.isnan(ends[k]).all():
            sheet.reject(sheet.lines[k], "this row has neither a lower nor an upper bound; give one, or delete it")
    return bounds
