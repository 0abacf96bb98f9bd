"""Checked input for the geodesic families: labelled matrices, their square roots, bounds and times."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.linalg import lapack

from conegauss.errors import InputError
from conegauss.utils.arrays import Array, as_hermitian, as_numeric_array
from conegauss.utils.labels import Labels, align_square_frame, get_column_labels, get_default_labels, validate_labels
from conegauss.utils.linalg import get_diagonal

Bounds = tuple[float | None, float | None] | None
EPSILON = float(np.finfo(float).eps)


def select_labels(candidates: Iterable[Labels | None]) -> Labels | None:
    """The labels that set the order of the variables: the first anchor's, with names preferred to numbers."""
    given = [validate_labels(labels, len(labels)) for labels in candidates if labels]
    return min(given, key=lambda labels: set(labels) == set(get_default_labels(len(labels))), default=None)


def read_matrix(
    value: Any, what: str, labels: Labels | None = None, dimension: int | None = None, *, stack: bool = False
) -> Array:
    """A Hermitian matrix or stack. Data frames are put in the order of `labels`, or else of the first."""
    listed = stack and isinstance(value, list | tuple)
    if labels := labels or select_labels(map(get_column_labels, value if listed else [value])):
        value = (
            [align_square_frame(x, labels, what) for x in value] if listed else align_square_frame(value, labels, what)
        )
    matrix = as_hermitian(value, what, stack=stack)
    if dimension not in (None, matrix.shape[-1]):
        raise InputError(f"{what} has {matrix.shape[-1]} variables, but the first anchor has {dimension}")
    return matrix


@dataclass(frozen=True, eq=False)
class MatrixFactor:
    """A square root G of a positive definite matrix G Gᴴ, or of each in a stack."""

    factor: Array
    inverse: Array
    log_det: Array  # of G Gᴴ

    def permute_variables(self, order: list[int]) -> MatrixFactor:
        return MatrixFactor(self.factor[order], self.inverse[:, order], self.log_det)


def try_factor(matrices: Array) -> MatrixFactor | int:
    """The Cholesky roots, or the flat index of the first matrix that is not regular to working precision."""
    d = matrices.shape[-1]
    potrf, trtri = (lapack.zpotrf, lapack.ztrtri) if matrices.dtype.kind == "c" else (lapack.dpotrf, lapack.dtrtri)
    factor = matrices.copy()
    # LAPACK works in place on the transposes; the arguments are lower=0, clean=1 or unitdiag=0, overwrite=1.
    for index, matrix in enumerate(factor.reshape(-1, d, d)):
        if potrf(matrix.T, 0, 1, 1)[1]:
            return index
    inverse = factor.copy()
    for matrix in inverse.reshape(-1, d, d):
        trtri(matrix.T, 0, 0, 1)
    # Rounding lets Cholesky pass many singular matrices. Σᵢᵢ (Σ⁻¹)ᵢᵢ exposes them in any units.
    inflation = sum_row_squares(inverse.swapaxes(-1, -2)) * get_diagonal(matrices)
    if not inflation.max(initial=0) < 1 / (8 * d * EPSILON):
        return int(inflation.argmax()) // d
    return MatrixFactor(factor, inverse, 2 * np.log(get_diagonal(factor)).sum(axis=-1))


def factor_definite(matrices: Array, what: str, remedy: str) -> MatrixFactor:
    """The Cholesky roots, or an error that states the rank and the `remedy`."""
    root = try_factor(matrices)
    if isinstance(root, MatrixFactor):
        return root
    position = np.unravel_index(root, matrices.shape[:-2])
    d = matrices.shape[-1]
    what += str([int(i) for i in position]) if position else ""
    rank = min(factor_semidefinite(matrices[position], what).shape[1], d - 1)
    raise InputError(f"{what} has rank {rank} of {d}, but must be positive definite; {remedy}")


def factor_anchor(matrix: Array, what: str) -> MatrixFactor:
    return factor_definite(matrix, what, "add a small multiple of its diagonal, or use WassersteinGeodesic")


def factor_semidefinite(matrix: Array, what: str) -> Array:
    """Y of shape (d, rank) with Y Yᴴ = `matrix`. The rank is judged at unit variances."""
    scales = np.sqrt(np.abs(get_diagonal(matrix)))
    values, vectors = np.linalg.eigh(matrix / np.outer(*2 * [np.where(scales > 0, scales, 1)]))
    if values[0] < -1e-10 * np.abs(values).max():
        raise InputError(
            f"{what} is not positive semidefinite: it has the eigenvalue "
            f"{np.linalg.eigvalsh(matrix)[0]:.6g}; pass a covariance matrix"
        )
    kept = values > max(8 * len(values) * EPSILON * values[-1], -4 * values[0])
    return scales[:, None] * vectors[:, kept] * np.sqrt(values[kept])


def sum_row_squares(matrices: Array) -> Array:
    """The diagonal of M Mᴴ."""
    return np.vecdot(matrices, matrices).real


def read_bounds(bounds: Bounds) -> tuple[float, float]:
    """(lower, upper), infinite where there is no bound."""
    try:
        lower, upper = (None, None) if bounds is None else bounds
        lower, upper = float(-np.inf if lower is None else lower), float(np.inf if upper is None else upper)
    except TypeError, ValueError:
        raise InputError(f"bounds must be (lower, upper), each a number or None, not {bounds!r}") from None
    if not (lower <= upper and lower < np.inf and upper > -np.inf):
        raise InputError(f"no t lies within bounds={bounds!r}; swap or widen them")
    return lower, upper


def read_parameters(t: Any) -> Array:
    times = as_numeric_array(t, "t")
    if np.iscomplexobj(times):
        raise InputError("t must be real")
    return times
