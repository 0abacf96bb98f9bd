"""A program as the plain matrices that solvers take."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
from scipy import sparse

from conegauss.ir.blocks import Block, entry_rows
from conegauss.ir.cones import Cone
from conegauss.utils.arrays import Array

_CONES = tuple(Cone)


class Stack(NamedTuple):
    """`cones` cones of one kind and order, on consecutive `rows` of a standard form."""

    cone: Cone
    order: int
    cones: int
    rows: slice


@dataclass(frozen=True, eq=False)
class StandardForm:
    """Minimise `x @ P @ x / 2 + c @ x + constant` with `b − A @ x` in the cones of `stacks`.

    The stacks come in the order zero, nonnegative, second-order, PSD, and none is empty. A second-order or
    PSD cone of order 1 counts as a nonnegative row. `P` holds both triangles, or is None. The dual y lies in
    the dual cones, with `P @ x + c + A.T @ y = 0`. `block_rows[k]` are the rows of the program's k-th block.
    `initial` is None, or an x and a y that a solver may start from.

    The last two fields are set only by `cg.solve`, and only for Clarabel. They count the three-row cones after
    the stacks: first the exponential cones y exp(x/y) ≤ z, then the power cones x^α y^(1 − α) ≥ |z|.
    """

    P: sparse.csr_array | None
    c: Array
    constant: float
    A: sparse.csr_array
    b: Array
    stacks: tuple[Stack, ...]
    block_rows: tuple[slice, ...]
    initial: tuple[Array, Array] | None = None
    exponential_count: int = 0
    powers: tuple[float, ...] = ()

    @property
    def extended_rows(self) -> slice:
        """The rows of the exponential and power cones."""
        return slice(len(self.b) - 3 * (self.exponential_count + len(self.powers)), len(self.b))

    def orders(self, cone: Cone) -> list[int]:
        """Return the order of every cone of one kind, in row order."""
        return [stack.order for stack in self.stacks if stack.cone is cone for _ in range(stack.cones)]

    def linearised(self, *, ordered: bool = True) -> StandardForm:
        """Return the same problem with a linear objective, for solvers and files that take no other.

        The new unknowns and rows come last, so a solution of the new form starts with the x and the y of this one.
        With P = R'R, one unknown t with ρt ≥ |R x|² / 2 is held by the cone `|(t − ρ/2, R x)| ≤ t + ρ/2`. After LMIs
        that cone would be out of order, so each row r of R x then gets its own t and `[[2t, r], [r, ρ]] ⪰ 0`.

        Parameters
        ----------
        ordered : bool
            False always gives the one second-order cone, which is faster where a solver takes cones in any order.
        """
        if self.P is None:
            return self
        root = _factorize(self.P)
        rank = root.shape[0]
        # The cones are best conditioned where ρ is near |R x|, which the size of the cost suggests.
        rho = max(1.0, float(np.linalg.norm(root @ self.c) / abs(self.P).sum(axis=1).max()))
        if ordered and self.orders(Cone.PSD):
            stack, offset = (Cone.PSD, 2, rank), np.tile([0, 0, rho], rank)
            on_x = sparse.kron(root, sparse.csr_array([[0], [2**0.5], [0]]))
            on_t = sparse.kron(sparse.eye_array(rank), sparse.csr_array([[2.0], [0], [0]]))
        else:
            stack, offset = (Cone.SECOND_ORDER, rank + 2, 1), np.pad([rho / 2, -rho / 2], (0, rank))
            on_x = sparse.vstack([sparse.csr_array((2, len(self.c))), root])
            on_t = sparse.csr_array(np.pad(np.ones((2, 1)), ((0, rank), (0, 0))))
        return StandardForm(
            None,
            np.append(self.c, np.full(on_t.shape[1], rho)),
            self.constant,
            sparse.block_array([[self.A, None], [-on_x.tocsr(), -on_t.tocsr()]], format="csr"),
            np.concatenate([self.b, offset]),
            (*self.stacks, Stack(*stack, slice(len(self.b), len(self.b) + len(offset)))),
            self.block_rows,
        )


def is_diagonal(matrix: sparse.csr_array) -> bool:
    return bool((matrix.indices == entry_rows(matrix)).all())


def _factorize(P: sparse.csr_array) -> sparse.csr_array:
    """Return R of full row rank with R'R = P."""
    scale = np.sqrt(P.diagonal())
    used = np.flatnonzero(scale)
    root = sparse.diags_array(scale, format="csr")[used]
    if is_diagonal(P):
        return root
    values, vectors = np.linalg.eigh(P[used][:, used].toarray() / np.outer(scale[used], scale[used]))
    kept = values > 1e-15 * len(used)
    return sparse.csr_array((vectors[:, kept] * np.sqrt(values[kept])).T) @ root


def build_standard_form(
    cost: Array, blocks: Sequence[Block], quadratic: sparse.csr_array | None, constant: float
) -> StandardForm:
    """Stack the blocks, merging those of one cone and order."""

    def get_sort_key(k: int) -> tuple[int, int]:
        cone, order = blocks[k].cone, blocks[k].order
        return _CONES.index(Cone.NONNEGATIVE if order == 1 and cone is not Cone.ZERO else cone), order

    block_rows, stacks, row = [slice(0, 0)] * len(blocks), [], 0
    data, indices, lengths, offsets = (
        [np.empty(0)],
        [np.empty(0, np.int32)],
        [np.zeros(1, int)],
        [np.empty(0)],
    )
    nonempty = (k for k, block in enumerate(blocks) if len(block.offset))
    for (rank, order), members in groupby(sorted(nonempty, key=get_sort_key), key=get_sort_key):
        first = row
        for k in members:
            block = blocks[k]
            block_rows[k] = slice(row, row := row + len(block.offset))
            data.append(block.matrix.data)
            indices.append(block.matrix.indices)
            lengths.append(block.matrix.indptr[1:] - block.matrix.indptr[:-1])
            offsets.append(block.offset)
        stacks.append(Stack(_CONES[rank], order, (row - first) // block.rows_per_cone, slice(first, row)))
    values = np.concatenate(data)
    index = sparse.get_index_dtype(maxval=max(len(values), row, len(cost)))
    starts = np.concatenate(lengths, dtype=index).cumsum(dtype=index)
    parts = (np.negative(values, out=values), np.concatenate(indices, dtype=index), starts)
    A = sparse.csr_array(parts, shape=(row, len(cost)))
    return StandardForm(quadratic, cost, constant, A, np.concatenate(offsets), tuple(stacks), tuple(block_rows))
