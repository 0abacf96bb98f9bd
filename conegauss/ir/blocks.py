"""The validated, read-only constraints of a program."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from conegauss.errors import InputError
from conegauss.ir.cones import Cone, ConeConstraint
from conegauss.utils.arrays import Array, as_count, as_numeric_array


def _as_real_array(value: Any, what: str, ndim: int) -> Array:
    array = as_numeric_array(value, what)
    if array.ndim != ndim or array.dtype.kind == "c":
        shape = "vector" if ndim == 1 else "matrix"
        raise InputError(f"{what} must be a real {shape}, not {array.dtype} of shape {array.shape}")
    return array


def frozen_vector(value: Any, what: str) -> Array:
    """Return a finite, read-only copy."""
    vector = _as_real_array(value, what, 1).copy()
    vector.flags.writeable = False
    return vector


def frozen_matrix(value: Any, what: str) -> sparse.csr_array:
    """Return a finite, read-only copy of a dense or sparse matrix, with sorted columns and no stored zeros."""
    if sparse.issparse(value) and value.ndim == 2:
        given = value.tocsr()
        index = sparse.get_index_dtype(maxval=max(given.nnz, *given.shape))  # solvers take 32 bits
        data = _as_real_array(given.data, f"the stored entries of {what}", 1).copy()
        matrix = sparse.csr_array((data, given.indices.astype(index), given.indptr.astype(index)), given.shape)
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
    else:
        # SciPy's own conversion takes several times as long as solving a small program.
        dense = _as_real_array(value, what, 2)
        rows, columns = dense.nonzero()
        starts = rows.searchsorted(np.arange(len(dense) + 1))
        matrix = sparse.csr_array((dense[rows, columns], columns.copy(), starts), shape=dense.shape)
    for part in (matrix.data, matrix.indices, matrix.indptr):
        part.flags.writeable = False
    return matrix


def entry_rows(matrix: sparse.csr_array) -> Array:
    """Return the row of each stored entry."""
    return np.arange(matrix.shape[0]).repeat(matrix.indptr[1:] - matrix.indptr[:-1])


@dataclass(frozen=True, eq=False)
class Block(ConeConstraint):
    """The constraint `matrix @ x + offset` in a stack of equal cones.

    `order` is the order of each LMI (rows packed by `svec`), the length of each second-order cone
    (bound first), and 1 otherwise. `matrix` may be given dense or sparse; the block keeps a read-only copy.
    """

    def __post_init__(self) -> None:
        what = f"block {self.name!r}"
        if self.cone not in tuple(Cone):
            raise InputError(f"{what} has the unknown cone {self.cone!r}; use one of {', '.join(Cone)}")
        vars(self).update(
            cone=Cone(self.cone),
            matrix=frozen_matrix(self.matrix, f"the matrix of {what}"),
            offset=frozen_vector(self.offset, f"the offset of {what}"),
            order=as_count(self.order, f"the order of {what}", 1),
        )
        rows = len(self.offset)
        if self.matrix.shape[0] != rows:
            raise InputError(f"{what} has {self.matrix.shape[0]} matrix rows but {rows} offsets")
        if self.order != 1 and self.cone in (Cone.ZERO, Cone.NONNEGATIVE):
            raise InputError(f"{what} has order {self.order}, but a {self.cone} cone has order 1")
        if rows % self.rows_per_cone:
            raise InputError(
                f"{what} has {rows} rows, but each {self.cone} cone of order {self.order} takes {self.rows_per_cone}"
            )
