"""The destination and the format of a result."""

import json
import mimetypes
import re
import sys
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

from conegauss.errors import InputError
from conegauss.utils.files import check_writable, replace_atomically
from conegauss.utils.labels import escape_control_characters

_FORMATS = {".json": "json", ".csv": "csv"}
# Data formats that the standard library's table of media types lacks.
_DATA_SUFFIXES = re.compile(
    r"\.(np[yz]|parquet|pq|feather|arrow|ipc|avro|orc|h5|hdf5?|mat|pkl|pickle|rds|rdata|rda|dta|sav|sas7bdat|xpt"
    r"|xls[bmx]?|ods|db|sqlite3?|jsonl|ndjson|ya?ml|toml|zst|lz4|7z)"
)


@dataclass(frozen=True)
class Output:
    """`format` is "table", "json" or "csv". With no `path` the result goes to standard output."""

    format: str
    path: str | None

    @classmethod
    def from_options(cls, as_json: bool, as_csv: bool, path: str | None) -> Output:
        if as_json and as_csv:
            raise InputError("--json and --csv are two formats; choose one")
        path = None if path == "-" else path
        suffix = Path(path or "").suffix.lower()
        if suffix and suffix not in _FORMATS and _names_other_format(suffix):
            raise InputError(f"cannot write {path}: results are not saved as {suffix}; end the name in .csv or .json")
        if path is not None:
            check_writable(path)
        elif sys.stdout is None:
            raise InputError("cannot write to standard output: it is closed; pass --output")
        return cls("json" if as_json else "csv" if as_csv else _FORMATS.get(suffix, "table"), path)

    def write(self, text: str) -> None:
        if self.format == "table":
            text = escape_control_characters(text)
        text = text if text.endswith("\n") else f"{text}\n"
        if self.path is not None:
            with replace_atomically(self.path) as temporary:
                temporary.write_bytes(text.encode())
        elif self.format == "table" or sys.stdout.isatty():
            click.echo(escape_control_characters(text), nl=False)
        else:
            click.echo(text.encode(), nl=False)


def _names_other_format(suffix: str) -> bool:
    media_type, compression = mimetypes.MimeTypes().guess_file_type(f"result{suffix}")
    return bool(
        compression or media_type not in (None, "text/plain", "text/markdown") or _DATA_SUFFIXES.fullmatch(suffix)
    )


def format_json(value: Any) -> str:
    """Return strict JSON: a number that is not finite becomes null, and a complex array {"real": …, "imag": …}."""
    return json.dumps(_to_json_value(value), allow_nan=False, default=str)


def _to_json_value(value: Any) -> Any:
    if is_dataclass(value) or hasattr(value, "_asdict"):
        value = value._asdict() if isinstance(value, tuple) else vars(value)  # type: ignore[attr-defined]
    if isinstance(value, dict):
        return {str(key): _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if not isinstance(value, np.ndarray | np.generic | float | complex):
        return value
    array = np.asarray(value)
    if array.dtype.kind == "c":
        return {"real": _to_json_value(array.real), "imag": _to_json_value(array.imag)}
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        array = np.where(np.isfinite(array), array.astype(object), np.array(None))
    return array.tolist()
