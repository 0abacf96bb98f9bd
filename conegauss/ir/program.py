"""The intermediate representation: a conic program as frozen data."""

import os
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from conegauss.errors import InputError
from conegauss.ir import formats
from conegauss.ir.blocks import Block, frozen_matrix, frozen_vector
from conegauss.ir.cones import Cone
from conegauss.ir.standard import StandardForm, build_standard_form, is_diagonal
from conegauss.utils.arrays import Array, as_hermitian
from conegauss.utils.limits import check_memory


@dataclass(frozen=True, eq=False)
class Program:
    """Minimise `x @ quadratic @ x / 2 + cost @ x + constant` over the x that put every block in its cone.

    `quadratic` is symmetric positive semidefinite, with both triangles stored. A block's dual z lies in
    the dual cone, with `quadratic @ x + cost = Σ block.matrix.T @ z`.

    Attributes
    ----------
    cost : ndarray of shape (size,)
    blocks : tuple of conegauss.ir.Block
        The constraints: each is an affine map into a stack of equal cones.
    quadratic : sparse array of shape (size, size), or None
    constant : float

    Raises
    ------
    InputError
        If the shapes disagree, a number is not finite, or `quadratic` is not positive semidefinite.

    Examples
    --------
    >>> from conegauss import ir
    >>> program = cg.Program([2.0], [ir.Block("x >= 1", "nonnegative", [[1.0]], [-1.0])])
    >>> round(ir.solve(program).objective, 6)
    2.0
    """

    cost: Array
    blocks: tuple[Block, ...]
    quadratic: sparse.csr_array | None = None
    constant: float = 0.0

    def __post_init__(self) -> None:
        cost = frozen_vector(self.cost, "the cost")
        vars(self).update(
            cost=cost,
            blocks=tuple(self.blocks),
            quadratic=None if self.quadratic is None else _as_convex_quadratic(self.quadratic, len(cost)),
            constant=float(frozen_vector([self.constant], "the constant")[0]),
        )
        for block in self.blocks:
            if block.matrix.shape[1] != self.size:
                raise InputError(
                    f"block {block.name!r} has {block.matrix.shape[1]} columns, but the cost has {self.size} unknowns"
                )

    @property
    def size(self) -> int:
        """The number of unknowns."""
        return len(self.cost)

    def value(self, x: Array) -> float:
        """Return the objective at x."""
        curvature = 0.0 if self.quadratic is None else x @ (self.quadratic @ x) / 2
        return float(curvature + self.cost @ x + self.constant)

    def standard_form(self) -> StandardForm:
        """Return the plain matrices P, c, A, b and the list of cones, over the same unknowns."""
        return build_standard_form(self.cost, self.blocks, self.quadratic, self.constant)

    def write(self, path: str | os.PathLike[str]) -> None:
        """Write a CBF (`.cbf`) or SDPA sparse (`.dat-s`) file, atomically.

        The file has the same unknowns in the same order, and one more if the objective is quadratic.
        """
        formats.write_form(path, self.standard_form(), [block.name for block in self.blocks])

    def __str__(self) -> str:
        table = [("block", "cone", "count", "order", "rows", "nonzeros")]
        for block in self.blocks:
            sizes = (block.count, block.order, len(block.offset), block.matrix.nnz)
            table.append((block.name, block.cone, *(f"{size:,}" for size in sizes)))  # type: ignore[arg-type]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        layout = "".join(f"  {{:{side}{width}}}" for side, width in zip("<<>>>>", widths, strict=True))
        lmis = sum(block.count for block in self.blocks if block.cone is Cone.PSD)
        head = (
            f"Conic program: {'linear' if self.quadratic is None else 'quadratic'} objective, "
            f"{self.size:,} unknown{'s' * (self.size != 1)}, {lmis:,} LMI{'s' * (lmis != 1)}"
        )
        return "\n".join([head, *(layout.format(*row) for row in table)])

    __repr__ = __str__


def _as_convex_quadratic(value: sparse.csr_array, size: int) -> sparse.csr_array | None:
    """Return the validated quadratic term. Solvers read one triangle of it and do not check its convexity."""
    description = "the quadratic term"
    quadratic = frozen_matrix(value, description)
    if quadratic.shape != (size, size):
        raise InputError(f"{description} has shape {quadratic.shape}, but the cost has {size} unknowns")
    if is_diagonal(quadratic):
        convex = (quadratic.data > 0).all()
    else:
        used = np.union1d(quadratic.indices, np.flatnonzero(np.diff(quadratic.indptr)))
        check_memory(64 * len(used) ** 2, f"checking {description}", "state it as a second-order cone")
        dense = as_hermitian(quadratic if len(used) == size else quadratic[used][:, used], description)
        root = np.sqrt(np.abs(dense.diagonal()))
        convex = root.all() and np.linalg.eigvalsh(dense / np.outer(root, root))[0] > -1e-8
    if not convex:
        raise InputError(f"{description} is not positive semidefinite, so the program is not convex")
    return quadratic if quadratic.nnz else None
