"""Elementwise operations that take arrays or scalars. On scalars they are ten times as fast as NumPy's."""

from typing import Any

import numpy as np
from numpy import ndarray


def where(condition: Any, if_true: Any, if_false: Any) -> Any:
    if type(condition) is ndarray:
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


def minimum(first: Any, second: Any) -> Any:
    """`first` decides between the array and the scalar form. If it is NaN, the result is `second`."""
    return np.fmin(first, second) if type(first) is ndarray else first if first < second else second


def maximum(first: Any, second: Any) -> Any:
    """`first` decides between the array and the scalar form. If it is NaN, the result is `second`."""
    return np.fmax(first, second) if type(first) is ndarray else first if first > second else second


def is_any(mask: Any) -> Any:
    return np.count_nonzero(mask) if type(mask) is ndarray else mask


def select(mask: Any, *values: Any) -> Any:
    """Return the rows of each of `values` where `mask` holds. A scalar `mask` must hold, and selects everything."""
    if type(mask) is not ndarray or len(indices := mask.nonzero()[0]) == len(mask):
        return values
    return [value.take(indices, axis=0) for value in values]


def as_column(values: Any) -> Any:
    """Return `values` in the shape that scales one vector for each."""
    return values[:, None] if type(values) is ndarray else values
