"""The problem that the composite solvers minimise, and its augmented Lagrangian at one point."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from conegauss.composite.preconditioners import EntryCoordinates
from conegauss.composite.projections import Congruence, Projection, SpectralProjection, VectorProjection
from conegauss.composite.separable import SeparableTerms
from conegauss.constraints.graph import ExpressionGraph, GraphPoint
from conegauss.constraints.specification import MAX_DENSE_ENTRY_PARAMETERS
from conegauss.constraints.terms import MATRIX_KINDS, Term, TermSet, as_square
from conegauss.ir import Cone
from conegauss.optimize.program import Objective, State
from conegauss.structures.entries import EntryModel
from conegauss.utils.arrays import Array

# The Jacobian of the terms is formed if it has at most this many entries.
MAX_JACOBIAN_ENTRIES = 3_000_000
MAX_EXACT_ROWS = 24


def get_matrix_coefficient(graph: ExpressionGraph, term: Term) -> float:
    """Return c if the term is cΣ plus a matrix that does not depend on θ, and otherwise 0."""
    matrix, columns = term.rows.matrix, graph.matrix_columns
    if (
        term.kind not in MATRIX_KINDS
        or matrix.shape[0] != columns.stop - columns.start
        or graph.model.row_index is not None
    ):
        return 0.0
    on_theta = (matrix.indices < graph.model.parameter_count) | (matrix.indices >= columns.start)
    indices, data = matrix.indices[on_theta], matrix.data[on_theta]
    rows = np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))[on_theta]
    is_identity = len(rows) == matrix.shape[0] and np.array_equal(indices - columns.start, rows)
    return float(data[0].real) if is_identity and (data == data[0].real).all() else 0.0


class CompositeProgram:
    """Minimise `objective` of θ, plus the penalties of `term_set`, under its constraints, over x = (θ, scalars).

    Only the first `presolved_count` terms may become bounds, so that a start need not satisfy the others. With
    `is_direct`, the Hessian and the Jacobians are formed whatever their size.
    """

    def __init__(
        self,
        objective: Objective,
        term_set: TermSet,
        null_space: Array | None = None,
        presolved_count: int | None = None,
        is_direct: bool = False,
    ) -> None:
        self.objective, self.term_set, self.null_space = objective, term_set, null_space
        self.graph, self.model = term_set.graph, term_set.model
        self.separable = SeparableTerms(self.graph, term_set.terms, len(term_set.terms[:presolved_count]))
        self.terms, self.size = self.separable.coupled, self.graph.unknown_count
        self.matrix_coefficients = [get_matrix_coefficient(self.graph, term) for term in self.terms]
        self.coordinates = None
        if (
            isinstance(self.model, EntryModel)
            and self.model.parameter_count > MAX_DENSE_ENTRY_PARAMETERS
            and not is_direct
        ):
            self.coordinates = EntryCoordinates(self.model)
        self.is_matrix_free = self.coordinates is not None
        width = max(self.graph.size, sum(len(term.rows.constant) for term in self.terms)) if self.terms else 0
        self.is_direct = is_direct or (not self.is_matrix_free and self.size * width <= MAX_JACOBIAN_ENTRIES)
        # The linear terms of few rows, which a preconditioner takes exactly.
        self.short_terms = [
            index
            for index, term in enumerate(self.terms)
            if term.kind in (Cone.ZERO, Cone.NONNEGATIVE) and len(term.rows.constant) <= MAX_EXACT_ROWS
        ]
        self.has_exact_steps = self.is_direct or len(self.short_terms) == len(self.terms)
        self._jacobians: list[Array] | None = None

    def compute_jacobians(self, point: GraphPoint) -> list[Array]:
        """Return the (unknowns, rows) Jacobian of each term."""
        if self._jacobians is None or not (self.model.is_affine and self.graph.is_linear):
            changes = point.apply(np.eye(self.size))
            self._jacobians = [np.ascontiguousarray(term.apply(changes)) for term in self.terms]
        return self._jacobians


class Evaluation:
    """What does not depend on the multipliers at one `point`. `value` is +inf outside the objective's domain."""

    def __init__(self, program: CompositeProgram, point: Array) -> None:
        self.program, self.point, self.theta = program, point, point[: program.model.parameter_count]
        values, self._state = program.objective.evaluate(self.theta[None], [0])
        self.objective_value = float(values[0]) if values[0] < np.inf else np.inf
        self.value = self.objective_value + program.separable.compute_penalty(point)

    @cached_property
    def graph_point(self) -> GraphPoint:
        return GraphPoint(self.program.graph, self.point)

    @cached_property
    def covariance(self) -> Array:
        return self.graph_point.matrix if self.program.terms else self.program.model.compute_matrix(self.theta)

    @cached_property
    def elements(self) -> list[Array]:
        return [term.evaluate(self.graph_point.values) for term in self.program.terms]

    @cached_property
    def derivatives(self) -> tuple[Array, State]:
        """The objective's gradient over the unknowns, and its state for Hessians."""
        gradients, state = self.program.objective.compute_gradients(self._state)
        return np.concatenate([gradients[0], np.zeros(len(self.point) - len(self.theta))]), state

    def compute_objective_hessian(self, metric_weight: float) -> Array:
        """Return the objective's dense Hessian over θ, with the regulariser of its null space."""
        hessian = self.program.objective.compute_hessians(self.derivatives[1], np.array([metric_weight]))[0]
        null_space = self.program.null_space
        return hessian if null_space is None else hessian + null_space.T @ null_space

    @cached_property
    def fisher_matrix(self) -> Array:
        return self.compute_objective_hessian(1.0)

    def backpropagate(self, duals: Sequence[Array]) -> Array:
        """Return the gradient of −Σ ⟨dual, term⟩ over the graph's values."""
        adjoint = sum(term.rows.apply_adjoint(-dual) for term, dual in zip(self.program.terms, duals, strict=True))
        return self.graph_point.backpropagate(np.asarray(adjoint))

    def expand_duals(self, duals: Sequence[Array]) -> list[Array]:
        """Return the duals of all terms of the term set, given those of the coupled terms."""
        return self.program.separable.expand_duals(self.point, self.compute_lagrangian_gradient(duals), duals)

    def compute_lagrangian_gradient(self, duals: Sequence[Array]) -> Array:
        """Return the gradient without the separable terms."""
        if not duals:
            return self.derivatives[0]
        return self.derivatives[0] + self.graph_point.compute_gradient(self.backpropagate(duals))


class Scalings(NamedTuple):
    """The units in which a step of unit length in the objective's metric changes each term and scalar by about 1."""

    terms: list[Array | Congruence]
    scalar_curvatures: Array


class Multipliers:
    """The estimates `duals` and the weight `sigma`, which define one augmented Lagrangian."""

    def __init__(self, duals: Sequence[Array], scalings: Scalings, sigma: float) -> None:
        self.duals, self.scalings, self.sigma = duals, scalings, sigma
        self._estimates = [
            scaling.scale_dual(as_square(dual)) if isinstance(scaling, Congruence) else dual
            for dual, scaling in zip(duals, scalings.terms, strict=True)
        ]

    def compute_dual_size(self, terms: Sequence[Term]) -> float:
        """Return the largest scaled dual of a constraint: an entry, or the diagonal of a matrix."""
        sizes = [
            np.abs(estimate.diagonal() if isinstance(scaling, Congruence) else estimate / np.sqrt(scaling)).max()
            for term, estimate, scaling in zip(terms, self._estimates, self.scalings.terms, strict=True)
            if isinstance(term.kind, Cone)
        ]
        return float(max(sizes, default=0.0))

    def project(self, evaluation: Evaluation) -> list[Projection]:
        parts = zip(evaluation.program.terms, evaluation.elements, self._estimates, self.scalings.terms, strict=True)
        return [
            SpectralProjection(term.kind, elements, estimate, scaling, self.sigma)
            if isinstance(scaling, Congruence)
            else VectorProjection(term.kind, elements, estimate, scaling, self.sigma)
            for term, elements, estimate, scaling in parts
        ]


class Iterate:
    """The augmented Lagrangian of `multipliers` at an `evaluation`."""

    def __init__(self, evaluation: Evaluation, multipliers: Multipliers) -> None:
        self.evaluation, self.multipliers, self.point = evaluation, multipliers, evaluation.point
        is_defined = evaluation.value < np.inf and all(np.isfinite(part).all() for part in evaluation.elements)
        self.projections = multipliers.project(evaluation) if is_defined else []
        self.value = (
            evaluation.value + sum(projection.value for projection in self.projections) if is_defined else np.inf
        )

    @property
    def duals(self) -> list[Array]:
        return [projection.dual for projection in self.projections]

    @cached_property
    def lmi_violations(self) -> Array:
        """The largest scaled violation of each LMI, shifted by its multiplier."""
        return np.array(
            [
                max(p.eigenvalues[-1], 0) / p.sigma
                for p in self.projections
                if isinstance(p, SpectralProjection) and p.kind is Cone.PSD
            ]
        )

    @cached_property
    def gradient(self) -> Array:
        return self.evaluation.compute_lagrangian_gradient(self.duals)

    @cached_property
    def residual(self) -> float:
        return float(np.linalg.norm([projection.residual for projection in self.projections]))
