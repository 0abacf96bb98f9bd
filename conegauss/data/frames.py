"""Conversion between users' arrays or data frames and one numeric array."""

from typing import TYPE_CHECKING, Any

import numpy as np

from conegauss.errors import InputError
from conegauss.utils.arrays import Array, as_numeric_array
from conegauss.utils.labels import Labels, get_column_labels, is_frame

if TYPE_CHECKING:
    import narwhals as nw

R_INTEGER_NA = -(2**31)


def wrap_frame(data: Any) -> nw.DataFrame[Any]:
    """Return a data frame of any library as an eager narwhals frame. pandas columns are renamed to their positions."""
    import narwhals as nw

    if nw.dependencies.is_pandas_like_dataframe(data):
        # narwhals rejects duplicate names, which `labels` may replace.
        data = data.set_axis(range(data.shape[1]), axis=1)
    frame = nw.from_native(data)
    return frame.collect() if isinstance(frame, nw.LazyFrame) else frame


def read_rows(data: Any) -> Array:
    """Return samples as an (n, d) array with NaN for a missing value. It may share memory with `data`."""
    if is_frame(data):
        rows = _read_frame(data)
    else:
        _check_integer_na(data, "data")
        rows = as_numeric_array(data, "data", allow_nan=True)
    if rows.ndim != 2 or not rows.size:
        raise InputError(
            f"data must have shape (samples, variables), but has shape {rows.shape}; "
            "for one variable use data[:, None], and for one sample data[None, :]"
        )
    return rows


def build_frame_like(template: Any, values: Array) -> Any:
    """Return `values` as a frame with the library, columns and index of `template`; unchanged if that is no frame."""
    if not is_frame(template):
        return values
    import narwhals as nw

    if nw.dependencies.is_pandas_like_dataframe(template):
        return type(template)(values, index=template.index, columns=template.columns)
    backend = wrap_frame(template).implementation
    return nw.from_numpy(values, schema=get_column_labels(template), backend=backend).to_native()


def get_column_order(data: Any, labels: Labels) -> list[int] | None:
    """Return the column index of each label if `labels` permute the column names of `data`; otherwise None."""
    names = get_column_labels(data)
    if names is None or names == labels or sorted(names) != sorted(labels):
        return None
    indices = {name: index for index, name in enumerate(names)}
    return [indices[label] for label in labels]


def _read_frame(data: Any) -> Array:
    if hasattr(data, "iloc") and all(
        isinstance(dtype, np.dtype) and dtype.kind in "biufc" and dtype != np.int32
        for dtype in set(data.dtypes.tolist())
    ):
        rows = data.to_numpy()
        if rows.dtype.kind != "O" and not np.isinf(rows).any():
            return as_numeric_array(rows, "data", allow_nan=True)
    frame, names = wrap_frame(data), get_column_labels(data) or ()
    columns = [_read_column(column, name) for column, name in zip(frame.iter_columns(), names, strict=True)]
    return np.array(columns).T if columns else np.empty((0, 0))


def _read_column(column: nw.Series[Any], name: str) -> Array:
    import narwhals as nw

    _check_integer_na(column.to_native(), f"column {name!r}")
    if column.dtype.is_numeric():
        values = column.cast(nw.Float64).to_numpy()
    elif getattr(getattr(column.to_native(), "dtype", None), "kind", "") == "c":  # narwhals has no complex dtype
        values = column.to_numpy().astype(complex)
    else:
        objects = np.fromiter(column.to_list(), object)
        objects[column.is_null().to_numpy()] = np.nan
        try:
            values = objects.astype(complex)
        except TypeError, ValueError, OverflowError:
            raise InputError(
                f"column {name!r} holds text or dates; leave it out, or convert it", variables=[name]
            ) from None
        values = values if values.imag.any() else values.real
    if (infinite := np.isinf(values)).any():
        raise InputError(
            f"column {name!r} holds an infinite value in row {infinite.argmax()}, counting from 0; "
            "replace it with a finite number, or with NaN if it is missing",
            variables=[name],
        )
    return values


def _check_integer_na(values: Any, what: str) -> None:
    """R passes a missing integer as the smallest 32-bit integer, which would be fitted as a measurement."""
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype == np.int32 and (np.asarray(values) == R_INTEGER_NA).any():
        raise InputError(
            f"{what} holds {R_INTEGER_NA}, which is how R passes a missing integer; convert the data to "
            "floating point first (as.numeric in R)"
        )
