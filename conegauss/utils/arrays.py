"""Checked conversion of users' input to arrays, and the array type used throughout."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from conegauss.errors import InputError

Array = NDArray[Any]


def conjugate_transpose(matrices: Array) -> Array:
    """Return the conjugate transpose of each matrix in a stack."""
    return (matrices.conj() if matrices.dtype.kind == "c" else matrices).swapaxes(-1, -2)


def symmetrize(matrices: Array) -> Array:
    return (matrices + conjugate_transpose(matrices)) / 2


def as_numeric_array(value: Any, what: str, *, allow_nan: bool = False) -> Array:
    """Return `value` as a finite float64 or complex128 array. It may share memory, so never write to it."""
    try:
        array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
        if array.dtype.kind not in "biufcO":
            raise TypeError(f"found {'text' if array.dtype.kind in 'US' else array.dtype}")
        if array.dtype.kind == "O":
            array = np.where(np.equal(array, None), np.nan, array).astype(complex)  # type: ignore[call-overload]
            array = array if array.imag.any() else array.real
        array = array.astype(complex if array.dtype.kind == "c" else float, copy=False)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{what} must be a rectangular array of numbers ({error})") from None
    if isinstance(value, np.ma.MaskedArray):
        array = np.where(np.ma.getmaskarray(value), np.nan, array)
    if not np.isfinite(array).all():
        bad = np.isinf(array) if allow_nan else ~np.isfinite(array)
        if bad.any():
            position = tuple(int(i) for i in np.argwhere(bad)[0])
            kind = "an infinite value" if np.isinf(array[position]) else "NaN"
            where = f" at position {list(position)}" if position else ""
            raise InputError(f"{what} holds {kind}{where}; replace it with a finite number")
    return array


def check_magnitude(array: Array, what: str) -> None:
    """Raise InputError for numbers whose squares would overflow."""
    values = np.abs(array) if array.dtype.kind == "c" else array
    if max(np.fmax.reduce(values, None, initial=0), -np.fmin.reduce(values, None, initial=0)) > 1e150:
        raise InputError(f"{what} holds a number beyond 1e150; change its units")


def as_hermitian(value: Any, what: str, *, stack: bool = False) -> Array:
    """Return a new, exactly Hermitian (d, d) array, or (..., d, d) with `stack`. Rounding is repaired."""
    array = as_numeric_array(value, what)
    if array.ndim < 2 or (array.ndim > 2 and not stack) or not 0 < array.shape[-1] == array.shape[-2]:
        raise InputError(f"{what} must be a square matrix, but has shape {array.shape}")
    check_magnitude(array, what)
    transposed = conjugate_transpose(array)
    if np.abs(array - transposed).max(initial=0) <= 1e-8 * np.abs(array.diagonal(0, -2, -1)).min(initial=np.inf):
        return (array + transposed) / 2
    magnitude = np.abs(array)
    root = np.sqrt(magnitude.diagonal(axis1=-2, axis2=-1))
    scale = np.maximum(root[..., :, None] * root[..., None, :], magnitude)
    # Where a diagonal entry is 0 the pair has no scale of its own, so that of the whole matrix is used.
    rounding = 1e-14 * magnitude.max(axis=(-2, -1), keepdims=True) * (scale == magnitude)
    precision = 1e-5 if getattr(value, "dtype", None) in (np.float32, np.complex64) else 1e-6
    asymmetric = np.abs(array - conjugate_transpose(array)) > precision * scale + rounding
    if asymmetric.any():
        *rest, i, j = (int(k) for k in np.argwhere(asymmetric)[0])
        kind = "Hermitian" if np.iscomplexobj(array) else "symmetric"
        raise InputError(
            f"{what} is not {kind}: entry {[*rest, i, j]} is {array[(*rest, i, j)]:.9g} but entry "
            f"{[*rest, j, i]} is {array[(*rest, j, i)]:.9g}; correct it, or average it with its transpose"
        )
    return symmetrize(array)


def as_count(value: Any, what: str, least: int) -> int:
    """Return `value` as a whole number of at least `least`."""
    whole = isinstance(value, int | np.integer) or (isinstance(value, float) and value.is_integer())
    if isinstance(value, bool) or not whole or value < least:
        raise InputError(f"{what} must be a whole number of at least {least}, not {value!r}")
    return int(value)


def as_confidence_level(value: Any) -> float:
    """Return `value` as the level of a confidence interval."""
    if not (isinstance(value, float | np.floating) and 0 < value < 1 - 1e-15):
        raise InputError(f"level must lie between 0 and 1, such as 0.95, not {value!r}")
    return float(value)


def draw_standard_normal(rng: np.random.Generator, shape: tuple[int, ...], is_complex: bool) -> Array:
    """Draw independent Gaussians with E|z|² = 1; circular ones if complex."""
    noise = rng.standard_normal(shape)
    return (noise + 1j * rng.standard_normal(shape)) / np.sqrt(2) if is_complex else noise


def group_rows(table: Array) -> tuple[Array, Array]:
    """Return the index of the first row of each group of identical rows, and the group index of each row."""
    table = np.ascontiguousarray(table)
    keys = table.view(f"V{table.shape[1] * table.itemsize}").ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first, inverse
