"""Presolve: rows that involve one unknown become bounds and L1 weights, which Newton steps keep exactly."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from conegauss.constraints.graph import AffineRows, ExpressionGraph
from conegauss.constraints.penalties import PenaltyKind
from conegauss.constraints.terms import Term, split_rows
from conegauss.ir import Cone
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import split_complex

# A row is violated if it is below minus this fraction of its terms.
FEASIBILITY_TOLERANCE = 1e-10
# A multiplier of an L1 term that is this far inside the unit disk identifies a zero.
INTERIOR_MARGIN = 1e-6


class InconsistentBoundsError(Exception):
    """No point satisfies the rows that `row_masks` select in each term."""

    def __init__(self, row_masks: list[Array]) -> None:
        self.row_masks = row_masks


class SingletonRows(NamedTuple):
    """Row `rows[k]` of a term is `slopes[k] * (x[columns[k]] − roots[k])`."""

    rows: Array
    columns: Array
    slopes: Array
    roots: Array

    def select(self, mask: Array) -> SingletonRows:
        return SingletonRows(*(part[mask] for part in self))


def _find_singleton_rows(graph: ExpressionGraph, rows: AffineRows) -> tuple[SingletonRows, Array, Array]:
    """Return the rows of one unknown, then the indices and values of the rows of none. Real parts are meant."""
    last_linear = graph.matrix_columns.stop if graph.model.is_affine else graph.unknown_count
    candidates = np.arange(len(rows.constant))
    if rows.matrix.indices.max(initial=0) >= last_linear:
        candidates = np.flatnonzero(np.diff(rows.matrix[:, last_linear:].indptr) == 0)
        rows = rows.select(candidates)
    matrix, constant = graph.expand(rows) if graph.model.is_affine else rows
    matrix, constant = sparse.csr_array(split_complex(matrix)[0] if matrix.dtype.kind == "c" else matrix), constant.real
    matrix.eliminate_zeros()
    counts = np.diff(matrix.indptr)
    first = matrix.indptr[single := np.flatnonzero(counts == 1)]
    slopes = matrix.data[first]
    singletons = SingletonRows(candidates[single], matrix.indices[first], slopes, 0.0 - constant[single] / slopes)
    return singletons, candidates[counts == 0], constant[counts == 0]


class SeparableTerms:
    """`lower <= x <= upper` and the penalty `weights @ abs(x − centers)`; `coupled` are the terms that remain.

    Only the first `presolved_count` terms are searched for such rows.
    """

    def __init__(self, graph: ExpressionGraph, terms: Sequence[Term], presolved_count: int) -> None:
        size = graph.unknown_count
        self.lower, self.upper = np.full(size, -np.inf), np.full(size, np.inf)
        self.weights, self.centers = np.zeros(size), np.zeros(size)
        self._terms, self._graph = terms, graph
        self._bound_rows: dict[int, SingletonRows] = {}
        self._weight_rows: dict[int, tuple[SingletonRows, Array, Array]] = {}
        self.constant = 0.0
        # For each coupled term, the index of its original and the rows that it keeps.
        self._origins: list[tuple[int, Array | slice]] = []
        self.coupled: list[Term] = []
        for index, term in enumerate(terms):
            is_kept = np.ones(len(term.rows.constant), bool)
            if index < presolved_count and term.kind in (Cone.ZERO, Cone.NONNEGATIVE):
                is_kept[self._extract_bounds(index)] = False
            elif index < presolved_count and term.kind is PenaltyKind.ABSOLUTE and not term.is_complex:
                is_kept[self._extract_weights(index)] = False
            if is_kept.any():
                kept = slice(None) if is_kept.all() else np.flatnonzero(is_kept)
                self.coupled.append(term if is_kept.all() else term._replace(rows=term.rows.select(kept)))
                self._origins.append((index, kept))
        self._check_bounds()
        self.has_weights = bool(self.weights.any())
        self.is_trivial = not (self.has_weights or any(len(rows.rows) for rows in self._bound_rows.values()))

    def _make_masks(self) -> list[Array]:
        return [np.zeros(len(term.rows.constant), bool) for term in self._terms]

    def _extract_bounds(self, index: int) -> Array:
        term = self._terms[index]
        singletons, constant_rows, values = _find_singleton_rows(self._graph, term.rows)
        excess = np.abs(values) if term.kind is Cone.ZERO else -values
        if (is_violated := excess > FEASIBILITY_TOLERANCE * np.abs(term.rows.constant[constant_rows])).any():
            masks = self._make_masks()
            masks[index][constant_rows[is_violated]] = True
            raise InconsistentBoundsError(masks)
        for limits, tighten, sign in ((self.lower, np.maximum, 1), (self.upper, np.minimum, -1)):
            rows = singletons if term.kind is Cone.ZERO else singletons.select(sign * singletons.slopes > 0)
            tighten.at(limits, rows.columns, rows.roots)
        self._bound_rows[index] = singletons
        return np.concatenate([singletons.rows, constant_rows])

    def _extract_weights(self, index: int) -> Array:
        singletons, constant_rows, values = _find_singleton_rows(self._graph, self._terms[index].rows)
        self.centers[singletons.columns] = singletons.roots
        # An unknown has one centre here; its rows with another root stay coupled.
        singletons = singletons.select(self.centers[singletons.columns] == singletons.roots)
        self._weight_rows[index], self.constant = (singletons, constant_rows, values), float(np.abs(values).sum())
        self.weights += np.bincount(singletons.columns, np.abs(singletons.slopes), len(self.weights))
        return np.concatenate([singletons.rows, constant_rows])

    def _check_bounds(self) -> None:
        if len(crossed := np.flatnonzero(self.lower > self.upper)):
            lower, upper = self.lower[crossed], self.upper[crossed]
            excess = (lower - upper) / np.maximum(np.abs(lower), np.abs(upper))
            if excess.max() > FEASIBILITY_TOLERANCE:
                worst, masks = excess.argmax(), self._make_masks()
                for index, (rows, columns, _, roots) in self._bound_rows.items():
                    masks[index][rows] = (columns == crossed[worst]) & np.isin(roots, (lower[worst], upper[worst]))
                raise InconsistentBoundsError(masks)
            self.lower[crossed] = upper

    def clip(self, point: Array) -> Array:
        return point if self.is_trivial else np.clip(point, self.lower, self.upper)

    def compute_penalty(self, point: Array) -> float:
        return float(self.weights @ np.abs(point - self.centers)) + self.constant if self.has_weights else self.constant

    def select_orthant(self, point: Array, gradient: Array) -> tuple[Array, Array, Array]:
        """Return the gradient with the L1 term's, and the (lower, upper) box on which that term is linear."""
        if not self.has_weights:
            return gradient, self.lower, self.upper
        offsets = point - self.centers
        slopes = self.weights * np.sign(np.where(offsets == 0, -gradient, offsets))
        lower = np.where(slopes > 0, np.maximum(self.lower, self.centers), self.lower)
        upper = np.where(slopes < 0, np.minimum(self.upper, self.centers), self.upper)
        return gradient + slopes, lower, upper

    def expand_duals(self, point: Array, gradient: Array, coupled_duals: Sequence[Array]) -> list[Array]:
        """Return the dual of each original term. The active bounds of an unknown share its `gradient` evenly."""
        duals = [np.zeros(len(term.rows.constant), complex if term.is_complex else float) for term in self._terms]
        for (index, rows), dual in zip(self._origins, coupled_duals, strict=True):
            duals[index][rows] = dual
        for index, ((rows, columns, slopes, _), constant_rows, values) in self._weight_rows.items():
            # At its centre, the subgradient of the L1 term takes its share first.
            shares = np.clip(-gradient / np.where(self.weights > 0, self.weights, 1), -1, 1)
            signs = np.where(point == self.centers, shares, np.sign(point - self.centers))
            duals[index][rows], duals[index][constant_rows] = -np.sign(slopes) * signs[columns], -np.sign(values)
            gradient = gradient + self.weights * signs
        active = self._find_active_bounds(point, gradient)
        counts = np.bincount(np.concatenate([np.empty(0, int), *(part.columns for part in active.values())]))
        for index, part in active.items():
            duals[index][part.rows] = gradient[part.columns] / (part.slopes * counts[part.columns])
        return duals

    def _find_active_bounds(self, point: Array, gradient: Array) -> dict[int, SingletonRows]:
        """Return, by term, the equalities, and for the other unknowns the tight bounds that oppose `gradient`."""
        active = {index: part for index, part in self._bound_rows.items() if self._terms[index].kind is Cone.ZERO}
        is_fixed = np.zeros(len(point), bool)
        for part in active.values():
            is_fixed[part.columns] = True
        for index in self._bound_rows.keys() - active.keys():
            _, columns, slopes, roots = part = self._bound_rows[index]
            is_tight = np.abs(point[columns] - roots) <= FEASIBILITY_TOLERANCE * np.abs(roots)
            active[index] = part.select(is_tight & (slopes * gradient[columns] > 0) & ~is_fixed[columns])
        return active

    def select_coupled(self, duals: Sequence[Array]) -> list[Array]:
        """Return the part of the original terms' `duals` that belongs to the coupled terms."""
        return [duals[index][rows] for index, rows in self._origins]

    def find_fixed_rows(self) -> list[Array]:
        """Return a mask for each original term of its bounds on unknowns whose lower and upper bounds are equal."""
        masks = self._make_masks()
        for index, (rows, columns, *_) in self._bound_rows.items():
            masks[index][rows] = self.lower[columns] == self.upper[columns]
        return masks

    def round_zeros(self, point: Array, coupled_duals: Sequence[Array]) -> Array | None:
        """Return `point` with exact zeros in the coupled L1 rows that the duals identify, or None if there are none."""
        rounded = point.copy()
        for term, dual in zip(self.coupled, coupled_duals, strict=True):
            if term.kind is PenaltyKind.ABSOLUTE:
                rows = term.rows.select(np.flatnonzero(np.abs(dual) < 1 - INTERIOR_MARGIN))
                singletons = _find_singleton_rows(self._graph, split_rows(rows) if term.is_complex else rows)[0]
                rounded[singletons.columns] = singletons.roots
        return None if np.array_equal(rounded, point) else self.clip(rounded)
