"""The bytes of an input file, .npy arrays, and the selection of columns by name."""

import gzip
import io
import sys
import zlib
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from conegauss.errors import InputError
from conegauss.utils.arrays import Array, as_numeric_array
from conegauss.utils.labels import Labels, format_labels, validate_labels
from conegauss.utils.limits import check_memory

CHUNK_BYTES = 2**20


class Layout(NamedTuple):
    """The user's description of a file. None is detected from its content."""

    header: bool | None = None
    skip: int = 0
    decimal: str | None = None


class Table(NamedTuple):
    """`labels` name the columns of `values`, if the file does. `notes` list what was skipped."""

    values: Array
    labels: Labels | None = None
    notes: tuple[str, ...] = ()
    groups: Array | None = None
    weights: Array | None = None


def format_source(source: str) -> str:
    return "standard input" if source == "-" else source


def read_bytes(source: str) -> bytes:
    """Return the content of a file, or of standard input for "-", decompressed if it is gzip."""
    if source == "-" and sys.stdin is None:
        raise InputError("cannot read standard input: it is closed; name a file")
    try:
        with nullcontext(sys.stdin.buffer) if source == "-" else open(source, "rb") as stream:
            content = _read_within_limit(stream, source)
        if content.startswith(b"\x1f\x8b"):
            return _read_within_limit(gzip.GzipFile(fileobj=io.BytesIO(content)), source)
        return content
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {format_source(source)}: {reason}; check the path and the file") from error


def _read_within_limit(stream: io.Reader[bytes], source: str) -> bytes:
    content = io.BytesIO()
    while content.write(stream.read(CHUNK_BYTES)):
        check_memory(3.0 * content.tell(), f"reading {format_source(source)}", "pass its covariance with --cov")
    return content.getvalue()


def decode_text(content: bytes, source: str) -> str:
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{format_source(source)}, line {line}: this is not UTF-8 text; save it as UTF-8 (in Excel, 'CSV UTF-8')"
        ) from None


def read_text(source: str) -> str:
    return decode_text(read_bytes(source), source)


def is_npy(content: bytes) -> bool:
    return content.startswith(np.lib.format.MAGIC_PREFIX)


def load_npy(content: bytes, source: str, *axes: int) -> Array:
    """Return the numeric array in `content`, which must have one of these numbers of `axes`."""
    name = format_source(source)
    if not is_npy(content):
        raise InputError(f"{name} is not a .npy file; save an array with numpy.save")
    try:
        array = np.load(io.BytesIO(content), allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise InputError(f"cannot read {name}: {error}; save a numeric array with numpy.save") from None
    if array.ndim not in axes:
        raise InputError(f"{name} has shape {array.shape}; save an array with {axes[-1]} axes")
    return as_numeric_array(array, name, allow_nan=True)


def read_array(source: str, *axes: int) -> Array:
    return load_npy(read_bytes(source), source, *axes)


def find_column(names: Sequence[str], name: str) -> int:
    if (count := names.count(name)) != 1:
        problem = "more than one column is" if count else "no column is"
        raise InputError(f"{problem} named {name!r}; the columns are {format_labels(names)}")
    return names.index(name)


def find_columns(names: Sequence[str], requests: Sequence[str]) -> list[int]:
    """Return the indices of `requests`: each is a name, or names and first:last ranges separated by commas."""
    counts, indices = Counter(names), {name: index for index, name in enumerate(names)}
    found: list[int] = []
    for request in requests:
        for item in [request] if request in indices else map(str.strip, request.split(",")):
            ends = [item] if item in indices else item.split(":", 1)
            first, last = (indices[end] if counts[end] == 1 else find_column(names, end) for end in (ends[0], ends[-1]))
            found += range(first, last + 1) if first <= last else range(first, last - 1, -1)
    return found


def select_columns(names: Sequence[str], columns: Sequence[str], exclude: Sequence[str]) -> list[int]:
    """Return the indices of `columns`, or of all `names`, without those of `exclude`."""
    excluded = set(find_columns(names, exclude))
    kept = [k for k in (find_columns(names, columns) if columns else range(len(names))) if k not in excluded]
    if not kept:
        raise InputError("--exclude leaves no column; keep at least one")
    if columns:
        validate_labels([names[k] for k in kept], len(kept))
    return kept
