"""Constraints with auxiliary scalars, and penalties, as further blocks and unknowns of an approximation's program."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from conegauss.approximations.coordinates import Coordinates
from conegauss.constraints.constrained_model import ConstrainedModel
from conegauss.constraints.graph import GraphPoint
from conegauss.constraints.lowering import ConicForm
from conegauss.constraints.terms import Term, as_square
from conegauss.data.sample import Sample
from conegauss.errors import InputError
from conegauss.ir import Block, Cone
from conegauss.utils.arrays import Array


def _compute_row_weights(term: Term, point: GraphPoint) -> Array:
    """Return weights that preserve a cone and bring its rows to about 1. A penalty keeps the objective's units."""
    sizes = term.compute_magnitudes(point)
    if term.kind is Cone.PSD:
        roots = np.sqrt(as_square(sizes).diagonal())
        sizes = np.outer(roots := np.where(roots > 0, roots, roots.max() or 1), roots).ravel()
    elif term.kind is Cone.SECOND_ORDER:
        sizes = np.full(len(sizes), sizes.max())
    return 1 / np.where((sizes > 0) & isinstance(term.kind, Cone), sizes, 1)


class Epigraphs:
    """`blocks`, `cost` and `constant` over (svec X, `extra_count` unknowns, the coordinates' auxiliary unknowns)."""

    def __init__(self, constrained: ConstrainedModel, coordinates: Coordinates, sample: Sample) -> None:
        center = coordinates.compute_parameters(coordinates.center)
        self.term_set = term_set = constrained.build_term_set(center, sample)
        graph, size = term_set.graph, len(center)
        if graph.nodes:
            raise InputError(
                "correlation() is not affine, so it has no conic program; use the default fit (no approximation)"
            )
        point = GraphPoint(graph, np.pad(center, (0, len(graph.scalars))))
        self._weights = [_compute_row_weights(term, point) for term in term_set.terms]
        linearizations = [
            (sparse.diags_array(weights) @ graph.expand(term.rows).matrix, weights * term.evaluate(point.values))
            for term, weights in zip(term_set.terms, self._weights, strict=True)
        ]
        # The form is over θ − center, the scalars and the epigraphs' unknowns.
        self._form = form = ConicForm(term_set.terms, linearizations, graph.unknown_count)
        self.extra_count, self._scalar_count = len(form.cost) - size, len(graph.scalars)
        stacked = sparse.vstack([form.cost[None], *(block.matrix for block in form.blocks)], format="csr")
        largest = abs(stacked[:, size:]).max(axis=0).toarray() if self.extra_count else np.empty(0)
        self._scales = 1 / np.where(largest > 0, largest, 1)
        on_center = coordinates.pull_back(stacked[:, :size])
        parts = [
            on_center[:, : coordinates.packed],
            stacked[:, size:] * self._scales,
            on_center[:, coordinates.packed :],
        ]
        matrix, shifts = sparse.hstack(parts, format="csr"), on_center @ coordinates.center
        self.cost, self.constant = matrix[:1].toarray()[0], form.constant - shifts[0]
        self.constant += 0.0 if term_set.penalty is None else term_set.penalty.constant
        self.blocks, end = list[Block](), 1
        for block in form.blocks:
            rows = slice(end, end := end + len(block.offset))
            self.blocks.append(Block(block.name, block.cone, matrix[rows], block.offset - shifts[rows], block.order))

    def read_scalars(self, extra: Array) -> Array:
        return (extra * self._scales)[: self._scalar_count]

    def read_duals(self, block_duals: Sequence[Array]) -> list[Array]:
        return [weights * dual for weights, dual in zip(self._weights, self._form.read_duals(block_duals), strict=True)]
