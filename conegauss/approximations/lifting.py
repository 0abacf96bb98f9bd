"""From a description of a convex g(x) to a program for tr g(X) (Sagnol 2013).

Each scalar unknown becomes a symmetric matrix, the number 1 becomes I, each entry of a small LMI
becomes a block, and the cost becomes its trace. The minimum is tr g(X): matrices that share the
eigenvectors of X reach it, and compressing any feasible point to one eigenvector of X gives a feasible
scalar point, so nothing is lower.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from scipy import sparse

from conegauss.approximations.description import ONE, Description, Stack
from conegauss.ir import Block, Cone, Program, Solution, solve
from conegauss.ir.triangles import smat, svec, triangle, triangle_size
from conegauss.utils.arrays import Array
from conegauss.utils.limits import check_memory

# Of one coefficient, with its index and the copies made on the way to a solver.
BYTES_PER_COEFFICIENT = 100


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Lifted(Program):
    """A program whose first unknowns are svec(X), and whose minimum over the rest stands for tr f(X).

    It holds X ⪰ lower·I.
    """

    lower: float


def check_program_memory(description: Description, orders: Sequence[int]) -> None:
    coefficients = sum(int(np.sum(stack.unknowns != ONE)) * stack.order for stack in description.stacks)
    lmis = len(orders) * sum(len(stack.values) for stack in description.stacks)
    check_memory(
        BYTES_PER_COEFFICIENT * coefficients * sum(map(triangle_size, orders)),
        f"a program of {lmis:,} LMIs on matrices of order {max(orders)}",
        "use the default fit (no approximation), or a looser approximation",
    )


def pack_identity(orders: Sequence[int]) -> Array:
    return np.concatenate([svec(np.eye(order)) for order in orders])


def lift(description: Description, orders: Sequence[int], auxiliary_count: int = 0) -> Lifted:
    """Every matrix unknown has diagonal blocks of these `orders`. The auxiliary unknowns come last, and are unused."""
    check_program_memory(description, orders)
    identity, starts = pack_identity(orders), np.cumsum([0, *map(triangle_size, orders)])
    cost = np.zeros(description.size)
    for coefficient, unknown in description.cost:
        np.add.at(cost, unknown, coefficient)
    size = (description.size - 1) * len(identity) + auxiliary_count
    blocks = tuple(
        _lift_stack(stack, order, (stack.unknowns - 1) * len(identity) + start, size)
        for stack in description.stacks
        for order, start in zip(orders, starts, strict=False)
    )
    traces = np.concatenate([np.outer(cost[1:], identity).ravel(), np.zeros(auxiliary_count)])
    return Lifted(traces, blocks, constant=float(cost[ONE] * sum(orders)), lower=description.lower)


def solve_at_point(description: Description, orders: Sequence[int], packed: Array) -> Solution:
    """Return the solution of the lifted program with X fixed at `packed`. The last dual is the gradient in X.

    It is found from the scalar programs of X's eigenvalues, which are cheap, and has the eigenvectors of X.
    """
    spectra = [
        np.linalg.eigh(smat(part)) for part in np.split(packed, np.cumsum(list(map(triangle_size, orders)))[:-1])
    ]
    values, scalar = np.concatenate([spectrum.eigenvalues for spectrum in spectra]), lift(description, [1])
    fixed = Block("argument", Cone.ZERO, np.eye(1, scalar.size), np.zeros(1))
    identity = sparse.eye_array(len(values))
    blocks = [
        replace(block, matrix=sparse.kron(identity, block.matrix), offset=np.tile(block.offset, len(values)))
        for block in (*scalar.blocks, fixed)
    ]
    blocks[-1] = replace(blocks[-1], offset=-values)
    solution = solve(Program(np.tile(scalar.cost, len(values)), tuple(blocks)), "clarabel", tolerance=1e-4)

    def lift_values(rows: Array, order: int) -> list[Array]:
        """Map packed matrices of this `order`, the same number for each eigenvalue, to a stack for each block of X."""
        parts = np.split(smat(rows.reshape(len(values), -1, triangle_size(order))), np.cumsum(orders)[:-1])
        products = (
            vectors * part.transpose(1, 2, 3, 0)[..., None, :] @ vectors.T
            for part, (_, vectors) in zip(parts, spectra, strict=True)
        )
        return [svec(p.transpose(0, 1, 3, 2, 4).reshape(len(p), order * p.shape[-1], -1)) for p in products]

    stacks = zip(solution.duals, scalar.blocks, strict=False)
    duals = [part.ravel() for dual, block in stacks for part in lift_values(dual, block.order)]
    x, gradient = (np.hstack(lift_values(rows, 1)).ravel() for rows in (solution.x, solution.duals[-1]))
    return replace(solution, x=x, duals=(*duals, gradient))


def _lift_stack(stack: Stack, dimension: int, first_columns: Array, size: int) -> Block:
    # A packed row of a lifted LMI is one entry of the scalar LMI, applied to one entry of each unknown.
    row, column, weight = triangle(stack.order * dimension)
    scalar_entry = _get_packed_indices(stack.order)[row // dimension, column // dimension]
    matrix_entry = _get_packed_indices(dimension)[row % dimension, column % dimension]
    on_diagonal = row % dimension == column % dimension
    factor = weight / triangle(dimension)[2][matrix_entry]

    # The pattern is computed for one LMI, and shared by the stack.
    count, constant = len(stack.values), stack.unknowns[0] == ONE
    has_term = scalar_entry[:, None] == stack.entries
    rows, terms = np.nonzero(has_term & ~constant)
    values = stack.values.take(terms, axis=1) * factor[rows]
    columns = first_columns.take(terms, axis=1)
    columns += matrix_entry[rows]
    starts = len(rows) * np.arange(count)[:, None] + rows.searchsorted(np.arange(len(row)))
    parts = (values.ravel(), columns.ravel(), np.append(starts, values.size))
    matrix = sparse.csr_array(parts, shape=(starts.size, size))
    offset = (stack.values @ ((has_term & constant).T * (factor * on_diagonal))).ravel()
    return Block(stack.name, Cone.PSD, matrix, offset, stack.order * dimension)


@lru_cache(maxsize=8)
def _get_packed_indices(order: int) -> Array:
    """Return the index in svec of each entry of a symmetric matrix."""
    row, column, _ = triangle(order)
    positions = np.empty((order, order), dtype=int)
    positions[row, column] = positions[column, row] = np.arange(len(row))
    return positions
