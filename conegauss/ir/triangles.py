"""The one packing of symmetric matrices: "svec", the lower triangle by columns, off-diagonals times √2.

The order is 11, 21, 31, 22, 32, 33, and `svec(A) @ svec(B) = tr(AB)`.
"""

from functools import lru_cache
from math import isqrt

import numpy as np
from scipy import sparse

from conegauss.utils.arrays import Array


def triangle_size(order: int) -> int:
    return order * (order + 1) // 2


@lru_cache(maxsize=32)
def triangle(order: int) -> tuple[Array, Array, Array]:
    """Row, column (row >= column) and weight of each packed entry."""
    column, row = np.triu_indices(order)
    weight = np.where(row == column, 1.0, np.sqrt(2.0))
    for shared in (row, column, weight):
        shared.flags.writeable = False
    return row, column, weight


def svec(matrices: Array) -> Array:
    """(..., n, n) -> (..., n(n+1)/2)."""
    row, column, weight = triangle(matrices.shape[-1])
    return matrices[..., row, column] * weight


def smat(packed: Array) -> Array:
    """(..., n(n+1)/2) -> (..., n, n), the inverse of `svec`."""
    order = isqrt(2 * packed.shape[-1])
    row, column, weight = triangle(order)
    matrices = np.empty((*packed.shape[:-1], order, order))
    matrices[..., row, column] = matrices[..., column, row] = packed / weight
    return matrices


def packing(order: int, is_complex: bool = False, count: int = 1) -> sparse.csr_array:
    """The map P with `(P @ M.ravel()).real = svec(M)` for a stack M of `count` symmetric matrices.

    For a Hermitian M it gives svec of the real form [[Re M, −Im M], [Im M, Re M]], of twice the order.
    """
    row, column, weight = triangle(2 * order if is_complex else order)
    if is_complex:
        weight = np.where((row >= order) & (column < order), -1j * weight, weight)
    entry = (row % order * order + column % order + order * order * np.arange(count)[:, None]).ravel()
    parts = (np.tile(weight, count), entry, np.arange(len(entry) + 1))
    return sparse.csr_array(parts, shape=(len(entry), count * order * order))


def to_real_form(matrices: Array) -> Array:
    """Return [[Re M, −Im M], [Im M, Re M]], which has each eigenvalue of a Hermitian M twice."""
    return np.block([[matrices.real, -matrices.imag], [matrices.imag, matrices.real]])


def hermitian_dual(dual: Array) -> Array:
    """The Hermitian Z with `Re tr(Z M) = tr(dual · real form of M)` for every Hermitian M."""
    n = len(dual) // 2
    return dual[:n, :n] + dual[n:, n:] + 1j * (dual[n:, :n] - dual[:n, n:])


def unpacking(order: int, count: int = 1) -> sparse.csr_array:
    """The map from `count` packed matrices to all their entries. Its transpose packs."""
    row, column, weight = triangle(order)
    position = np.empty((order, order), dtype=int)
    position[row, column] = position[column, row] = np.arange(len(row))
    source = (position.ravel() + len(row) * np.arange(count)[:, None]).ravel()
    parts = (np.tile(1 / weight[position.ravel()], count), source, np.arange(len(source) + 1))
    return sparse.csr_array(parts, shape=(len(source), count * len(row)))
