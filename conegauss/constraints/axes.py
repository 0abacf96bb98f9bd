"""The labels along each axis of an expression, and the matching of labelled constants and keys to them."""

from typing import Any

import numpy as np

from conegauss.errors import InputError
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels, format_labels, get_column_labels, get_default_labels, match_labels

# For each axis its labels, or None where it does not run over named things.
Axes = tuple[Labels | None, ...]


def propagate_axes(axes: Axes, shape: tuple[int, ...], indices: Array) -> Axes:
    """Return the axes of the elements at `indices` in the flattened array.

    A new axis is labelled if moving along it, and along no other, changes labels of the old ones alike.
    """
    if not indices.ndim or not indices.size or not any(axes):
        return (None,) * indices.ndim
    # NumPy 2.5 unravels a large broadcast array wrongly, so it gets a flat copy.
    grids, new_axes = [grid.reshape(indices.shape) for grid in np.unravel_index(indices.ravel(), shape)], []
    for axis in range(indices.ndim):
        candidates: set[Labels | None] = set()
        for labels, grid in zip(axes, grids, strict=True):
            lines = np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis])
            if (lines != lines[:, :1]).any():
                is_consistent = (lines == lines[0]).all() and len(set(lines[0].tolist())) == lines.shape[1]
                candidates.add(tuple(labels[k] for k in lines[0]) if labels and is_consistent else None)
        new_axes.append(candidates.pop() if len(candidates) == 1 else None)
    return tuple(new_axes)


def merge_axes(first: Axes, second: Axes) -> Axes:
    """Return the labels on which two expressions of one shape do not disagree."""
    return tuple(None if a and b and a != b else a or b for a, b in zip(first, second, strict=True))


def get_axes(value: Any) -> Axes:
    """Return those of a series or a frame, or else (). Unnamed rows of a square frame follow its columns."""
    rows = tuple(map(str, value.index)) if hasattr(value, "iloc") else None
    if (columns := get_column_labels(value)) is None:
        return () if rows is None else (rows,)
    return (
        columns if rows in (None, get_default_labels(len(columns))) and len(value) == len(columns) else rows,
        columns,
    )


def align_constant(value: Any, axes: Axes, variables: Labels, what: str) -> Any:
    """Return a series or a frame as an array whose axes follow the last of `axes`; anything else as it is."""
    own = get_axes(value)
    if not own:
        return value
    array = np.asarray(value)
    for axis, (names, labels) in enumerate(zip(own, (None, None, *axes)[-len(own) :], strict=True)):
        if names is None or len(names) == 1:
            continue
        if labels and (variables != get_default_labels(len(variables)) or sorted(names) == sorted(labels)):
            array = array.take(match_labels(names, labels, what), axis)
        elif not labels and names != get_default_labels(len(names)) and set(names) <= set(variables):
            raise InputError(
                f"{what} is labelled {format_labels(names)}, but that axis of the expression does not run over "
                "variables; pass a plain array to match by position"
            )
    return array


def resolve_index(keys: tuple[Any, ...], axes: Axes, variables: Labels, text: str) -> tuple[Any, ...]:
    """Return an index with positions in place of labels, and labelled masks in the order of `axes`."""

    def is_mask(key: Any) -> bool:
        return np.ndim(key) > 0 and np.asarray(key).dtype == bool

    def resolve_key(key: Any, labels: Labels | None) -> Any:
        if isinstance(key, str):
            if labels is None:
                raise InputError(f"{text} has a label on an axis that does not run over variables; use a position")
            if key not in labels:
                raise InputError(f"no variable in {text} is labelled {key!r}; the labels are {format_labels(labels)}")
            return labels.index(key)
        if isinstance(key, list | tuple) or (np.ndim(key) > 0 and np.asarray(key).dtype.kind in "UO"):
            return [resolve_key(item, labels) for item in (np.asarray(key) if hasattr(key, "shape") else key)]
        return key

    widths = [np.ndim(key) if is_mask(key) else int(key is not None and key is not ...) for key in keys]
    index, axis = [], 0
    for key, width in zip(keys, widths, strict=True):
        own = (*axes[axis : axis + width], None)
        index.append(align_constant(key, own[:-1], variables, "the mask") if is_mask(key) else resolve_key(key, own[0]))
        axis += len(axes) - sum(widths) if key is ... else width
    return tuple(index)
