"""Variable names: reading them from data frames and matching labelled matrices to them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from conegauss.errors import InputError

Labels = tuple[str, ...]


@lru_cache(maxsize=16)
def get_default_labels(dimension: int) -> Labels:
    """Return the labels of unnamed variables: their indices."""
    return tuple(map(str, range(dimension)))


def is_frame(value: Any) -> bool:
    """Return whether `value` is an eager or lazy data frame of a library that narwhals supports."""
    if not hasattr(type(value), "columns"):  # avoids importing narwhals for arrays
        return False
    import narwhals as nw

    return nw.dependencies.is_pandas_like_dataframe(value) or isinstance(
        nw.from_native(value, pass_through=True), nw.DataFrame | nw.LazyFrame
    )


def get_column_labels(table: Any) -> Labels | None:
    """Return the column names of a data frame or a design; None for anything else."""
    if not hasattr(table, "iloc") and is_frame(table):
        import narwhals as nw

        return tuple(nw.from_native(table).collect_schema().names())
    columns = getattr(table, "columns", None)
    # Iterating over an index of Arrow strings is ten times as slow as converting it.
    return None if columns is None else tuple(map(str, columns.tolist() if hasattr(columns, "tolist") else columns))


def format_list(names: Iterable[object], most: int = 8) -> str:
    """Join `names` for a message, truncated after `most` of them."""
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if len(texts) > most else "")


def format_labels(names: Iterable[object]) -> str:
    return format_list(map(repr, names))


def escape_control_characters(text: str) -> str:
    """Escape the characters that would control a terminal or are invalid in XML. Newlines stay."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", lambda match: ascii(match[0])[1:-1], text)


def validate_labels(labels: Iterable[object] | None, dimension: int) -> Labels:
    if labels is None:
        return get_default_labels(dimension)
    if not isinstance(labels, Iterable):
        raise InputError(f"labels must be a list of {dimension} names, not {labels!r}")
    names = tuple(map(str, labels))
    if len(names) != dimension:
        raise InputError(f"there are {len(names)} labels for {dimension} variables; give one each")
    if len(set(names)) < dimension:
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise InputError(
            f"more than one variable is labelled {format_labels(repeated)}; give each its own name", variables=repeated
        )
    return names


def match_labels(names: Sequence[str] | None, labels: Labels, what: str) -> list[int]:
    """Return the index of each label in `names`. If either side is unnamed, match by position."""
    if names is not None and sorted(names) == sorted(labels):
        indices = {name: index for index, name in enumerate(names)}
        return [indices[label] for label in labels]
    if names is None or names == get_default_labels(len(names)) or labels == get_default_labels(len(labels)):
        return list(range(len(labels if names is None else names)))
    raise InputError(
        f"{what} is labelled {format_labels(names)}, but the variables are {format_labels(labels)}; "
        "use the same names, or remove the names to match by position"
    )


def align_square_frame(matrix: Any, labels: Labels, what: str) -> Any:
    """Return a square frame as an array whose rows and columns follow `labels`, and anything else unchanged."""
    names = get_column_labels(matrix)
    if hasattr(type(matrix), "collect"):
        matrix = matrix.collect()
    if names is None or matrix.shape[0] != len(names):
        return matrix
    rows = tuple(map(str, getattr(matrix, "index", names)))
    rows = rows if sorted(rows) == sorted(names) else names
    square = np.asarray(matrix)[match_labels(rows, names, what)]
    order = match_labels(names, labels, what)
    return square[np.ix_(order, order)]
