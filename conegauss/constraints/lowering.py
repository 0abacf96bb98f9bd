"""Terms as blocks of a conic program. A penalty becomes its epigraph, in further unknowns."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from conegauss.constraints.penalties import PenaltyKind
from conegauss.constraints.terms import MATRIX_KINDS, Term
from conegauss.ir import Block, Cone
from conegauss.ir.triangles import packing, svec
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import Matrix, split_complex


class ConeTemplate(NamedTuple):
    """`on_elements @ e + on_extra @ u + constant` lies in a stack of cones, for real elements e and new unknowns u."""

    cone: Cone
    order: int
    on_elements: sparse.csr_array
    on_extra: Matrix | None = None
    constant: Array | float = 0.0


class Epigraph(NamedTuple):
    """The term is the least `element_cost @ e + extra_cost @ u` under `cones`, for e = Re(`realize` @ elements)."""

    realize: sparse.csr_array
    cones: list[ConeTemplate]
    element_cost: Array
    extra_cost: Array


def _build_matrix_epigraph(term: Term) -> Epigraph:
    size = round(len(term.rows.constant) ** 0.5)
    order, realize = size * (1 + term.is_complex), packing(size, term.is_complex)
    trace, identity = svec(np.eye(order)), sparse.eye_array(realize.shape[0], format="csr")
    if term.kind is Cone.PSD:
        return Epigraph(realize, [ConeTemplate(Cone.PSD, order, identity)], 0 * trace, np.empty(0))
    if term.kind is PenaltyKind.SPECTRAL:
        cones = [ConeTemplate(Cone.PSD, order, sign * identity, trace[:, None]) for sign in (-1, 1)]
        return Epigraph(realize, cones, 0 * trace, np.ones(1))
    # ‖X‖* is the least tr P + tr(P − X) with P ⪰ 0 and P ⪰ X. The real form of a complex matrix doubles it.
    cones, weight = [ConeTemplate(Cone.PSD, order, factor * identity, identity) for factor in (0, -1)], size / order
    return Epigraph(realize, cones, -weight * trace, 2 * weight * trace)


def _build_epigraph(term: Term) -> Epigraph:
    if term.kind in MATRIX_KINDS:
        return _build_matrix_epigraph(term)
    count = len(term.rows.constant)
    identity, zeros = sparse.eye_array(count, format="csr"), np.zeros(count)
    if isinstance(term.kind, Cone):
        order = 1 if term.kind.is_polyhedral else count
        return Epigraph(identity, [ConeTemplate(term.kind, order, identity)], zeros, np.empty(0))
    if term.kind is PenaltyKind.LINEAR:
        return Epigraph(identity, [], zeros + 1, np.empty(0))
    if term.is_complex:
        on_elements, on_extra = (sparse.kron(identity, part, "csr") for part in (np.eye(3, 2, -1), np.eye(3, 1)))
        cone = ConeTemplate(Cone.SECOND_ORDER, 3, on_elements, on_extra)
        return Epigraph(sparse.kron(identity, [[1], [-1j]], "csr"), [cone], np.zeros(2 * count), zeros + 1)
    if term.kind is PenaltyKind.ABSOLUTE:
        return Epigraph(
            identity, [ConeTemplate(Cone.NONNEGATIVE, 1, s * identity, identity) for s in (-1, 1)], zeros, zeros + 1
        )
    if term.kind is PenaltyKind.EUCLIDEAN:
        cone = ConeTemplate(
            Cone.SECOND_ORDER, count + 1, sparse.eye_array(count + 1, count, k=-1, format="csr"), np.eye(count + 1, 1)
        )
        return Epigraph(identity, [cone], zeros, np.ones(1))
    # ‖e‖² <= u is ‖(u − 1, 2e)‖ <= u + 1.
    on_elements, on_extra = (
        2 * sparse.eye_array(count + 2, count, k=-2, format="csr"),
        np.append([1, 1], zeros)[:, None],
    )
    cone = ConeTemplate(Cone.SECOND_ORDER, count + 2, on_elements, on_extra, np.append([1, -1], zeros))
    return Epigraph(identity, [cone], zeros, np.ones(1))


class ConicForm:
    """The `blocks`, `cost` and `constant` of `terms`, over `size` unknowns and then those of the epigraphs.

    The elements of term k are `linearizations[k][0] @ x + linearizations[k][1]`.
    """

    def __init__(self, terms: Sequence[Term], linearizations: Sequence[tuple[Matrix, Array]], size: int) -> None:
        self._terms, self._epigraphs = terms, [_build_epigraph(term) for term in terms]
        self.cost = np.concatenate([np.zeros(size), *(epigraph.extra_cost for epigraph in self._epigraphs)])
        self.blocks: list[Block] = []
        self.constant, start = 0.0, size
        for term, epigraph, (matrix, offset) in zip(terms, self._epigraphs, linearizations, strict=True):
            rows = sparse.csr_array(split_complex(epigraph.realize @ sparse.csr_array(matrix))[0])
            offset, extra_count = (epigraph.realize @ offset).real, len(epigraph.extra_cost)
            self.cost[:size] += epigraph.element_cost @ rows
            self.constant += float(epigraph.element_cost @ offset)
            for cone in epigraph.cones:
                block = cone.on_elements @ rows @ sparse.eye_array(size, len(self.cost))
                if cone.on_extra is not None:
                    block += sparse.csr_array(cone.on_extra) @ sparse.eye_array(extra_count, len(self.cost), k=start)
                name = f"{term.kind} {'constraint' if isinstance(term.kind, Cone) else 'penalty'}"
                self.blocks.append(Block(name, cone.cone, block, cone.on_elements @ offset + cone.constant, cone.order))
            start += extra_count

    def read_duals(self, block_duals: Sequence[Array]) -> list[Array]:
        """Return the z of each term for which its gradient with respect to the elements is −z."""
        duals, remaining = [], iter(block_duals)
        for term, epigraph in zip(self._terms, self._epigraphs, strict=True):
            real = sum((next(remaining) @ cone.on_elements for cone in epigraph.cones), -epigraph.element_cost)
            dual = (real @ epigraph.realize).conj()
            if term.kind in MATRIX_KINDS:
                matrix = dual.reshape(round(len(dual) ** 0.5), -1)
                dual = ((matrix + matrix.conj().T) / 2).ravel()
            duals.append(dual if term.is_complex else dual.real)
        return duals
