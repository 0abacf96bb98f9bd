"""The Newton system of the augmented Lagrangian: a dense matrix, an operator, or the sum of the two."""

from functools import cached_property

import numpy as np

from conegauss.composite.preconditioners import EntryPreconditioner, factor_with_ridge
from conegauss.composite.program import Iterate
from conegauss.composite.projections import SpectralProjection
from conegauss.utils.arrays import Array, symmetrize
from conegauss.utils.linalg import Operator, solve_cholesky, try_cholesky

# A scalar that no active term involves has no curvature, so it gets this fraction of its scale's.
SCALAR_DAMPING = 1e-6


def _pad(matrix: Array, diagonal: Array) -> Array:
    if not len(diagonal):
        return matrix
    padded = np.diag(np.concatenate([np.zeros(len(matrix)), diagonal]))
    padded[: len(matrix), : len(matrix)] = matrix
    return padded


def _restrict_factor(factor: Array, is_free: Array) -> Operator:
    def solve(gradient: Array) -> Array:
        step = np.zeros(len(gradient))
        step[is_free] = solve_cholesky(factor, gradient[is_free]) if len(factor) else 0
        return step

    return solve


class NewtonSystem:
    """The Hessian at `iterate`. With `metric_weight` 1, the metric replaces it and second derivatives are left out."""

    def __init__(self, iterate: Iterate, metric_weight: float) -> None:
        self.iterate, self.metric_weight, self.coordinates = (
            iterate,
            metric_weight,
            iterate.evaluation.program.coordinates,
        )
        self.evaluation, self.program = iterate.evaluation, iterate.evaluation.program
        self.parameter_count = self.program.model.parameter_count
        self.scalar_curvatures = iterate.multipliers.scalings.scalar_curvatures

    @cached_property
    def _adjoint(self) -> Array | None:
        """The weights of the terms' second derivatives, or None if those are zero or left out."""
        is_linear = self.program.graph.is_linear and self.program.model.is_affine
        is_omitted = is_linear or self.metric_weight == 1 or not self.program.terms
        return None if is_omitted else self.evaluation.backpropagate(self.iterate.duals)

    @cached_property
    def _spectral_terms(self) -> list[tuple[SpectralProjection, float]]:
        pairs = zip(self.iterate.projections, self.program.matrix_coefficients, strict=True)
        return [(term, c) for term, c in pairs if c and isinstance(term, SpectralProjection) and term.curvatures.any()]

    def _apply_terms(self, step: Array, has_projections: bool = True) -> Array:
        point = self.evaluation.graph_point
        changes = point.apply(step)
        adjoint = np.zeros(len(changes))
        for term, projection in (
            zip(self.program.terms, self.iterate.projections, strict=True) if has_projections else ()
        ):
            adjoint = adjoint + term.rows.apply_adjoint(projection.apply_hessian(term.apply(changes)))
        curvature = None if self._adjoint is None else (self._adjoint, changes)
        return point.compute_gradient(point.backpropagate(adjoint, curvature))

    @cached_property
    def _term_gram(self) -> Array:
        """The Hessian of the projections: exact for a direct program, else approximate, of the terms in all of Σ."""
        gram = np.zeros((self.program.size,) * 2)
        if self.program.is_direct and self.program.terms:
            jacobians = self.program.compute_jacobians(self.evaluation.graph_point)
            for projection, jacobian in zip(self.iterate.projections, jacobians, strict=True):
                gram += projection.compute_gram(jacobian)
        elif self.program.terms:
            size = self.parameter_count
            for term, coefficient in self._spectral_terms:
                gram[:size, :size] += coefficient**2 * self.evaluation.graph_point.jacobian.compute_gram(
                    *term.factor_hessian()
                )
        return gram

    @cached_property
    def smooth_hessian(self) -> Array:
        """The dense Hessian of the objective, and of the Lagrangian's terms as far as they are formed."""
        evaluation = self.evaluation
        hessian = (
            evaluation.fisher_matrix
            if self.metric_weight == 1
            else evaluation.compute_objective_hessian(self.metric_weight)
        )
        if self._adjoint is not None and not self.program.model.is_affine:
            weights = evaluation.graph_point.get_matrix_gradient(self._adjoint)
            hessian = hessian + self.program.model.contract_hessian(evaluation.theta, weights)
        hessian = _pad(hessian, SCALAR_DAMPING * self.scalar_curvatures)
        if self._adjoint is not None and self.program.is_direct and not self.program.graph.is_linear:
            hessian = hessian + symmetrize(
                np.array([self._apply_terms(step, False) for step in np.eye(self.program.size)])
            )
        return hessian

    @cached_property
    def hessian(self) -> Array:
        """The whole Hessian of a direct program."""
        return self.smooth_hessian + self._term_gram

    @cached_property
    def base_metric(self) -> Array:
        """The dense metric of the objective and the scalars."""
        return _pad(self.evaluation.fisher_matrix, self.scalar_curvatures)

    @cached_property
    def _metric(self) -> Array:
        return self.base_metric + self._term_gram

    @cached_property
    def _objective_operator(self) -> Operator:
        return self.program.objective.make_hessian_operator(self.evaluation.derivatives[1], self.metric_weight)

    def apply_hessian(self, step: Array) -> Array:
        if self.program.is_direct:
            return self.hessian @ step
        if not self.program.is_matrix_free:
            image = self.smooth_hessian @ step
        else:
            image = self._objective_operator(step[: self.parameter_count])
            if len(self.scalar_curvatures):
                image = np.concatenate([image, SCALAR_DAMPING * self.scalar_curvatures * step[self.parameter_count :]])
        return image + self._apply_terms(step) if self.program.terms else image

    def apply_base_metric(self, step: Array) -> Array:
        if not self.program.is_matrix_free:
            return self.base_metric @ step
        operator, size = (
            self.program.objective.make_hessian_operator(self.evaluation.derivatives[1], 1.0),
            self.parameter_count,
        )
        return np.concatenate([operator(step[:size]), self.scalar_curvatures * step[size:]])

    @cached_property
    def _entry_preconditioner(self) -> EntryPreconditioner:
        assert self.coordinates is not None
        return EntryPreconditioner(self.coordinates, self.evaluation.covariance, self._spectral_terms)

    def _compute_stiffness(self, is_spectral: bool) -> Array:
        """Return the diagonal curvature that an entry model gets from the spectral terms, or from the others."""
        program, size = self.program, self.parameter_count
        curvatures = [
            term.rows.apply_squared_adjoint(projection.compute_diagonal())
            for index, (term, projection) in enumerate(zip(program.terms, self.iterate.projections, strict=True))
            if isinstance(projection, SpectralProjection) == is_spectral and index not in program.short_terms
        ]
        if not curvatures:
            return np.zeros(size)
        assert self.coordinates is not None
        model, values = (
            self.coordinates.model,
            self.evaluation.graph_point.backpropagate_diagonal(np.sum(curvatures, axis=0)),
        )
        by_entry = symmetrize(values[program.graph.matrix_columns].reshape(model.matrix_shape))
        return (
            values[:size]
            + by_entry.ravel()[model.flat_indices] * self.coordinates.multiplicity[self.coordinates.positions]
        )

    @cached_property
    def _local_stiffness(self) -> Array:
        return self._compute_stiffness(False)

    @cached_property
    def _scalar_columns(self) -> Array:
        """(scalars, unknowns): the terms' Hessian along each scalar."""
        steps = np.eye(len(self.scalar_curvatures), self.program.size, self.parameter_count)
        return np.reshape([self._apply_terms(step) if self.program.terms else 0 * step for step in steps], steps.shape)

    @cached_property
    def diagonal(self) -> Array:
        """The positive diagonal of the metric and the projections' Hessians."""
        if not self.program.is_matrix_free:
            return np.where((diagonal := self._metric.diagonal()) > 0, diagonal, 1.0)
        entries = self._entry_preconditioner.fisher_diagonal + self._local_stiffness + self._compute_stiffness(True)
        return np.concatenate(
            [entries, self.scalar_curvatures + np.abs(self._scalar_columns.diagonal(self.parameter_count))]
        )

    def apply_metric(self, step: Array) -> Array:
        """Return the product with the matrix that the preconditioner approximates."""
        if not self.program.is_matrix_free:
            return self._metric @ step
        return self.apply_base_metric(step) + (self._apply_terms(step) if self.program.terms else 0)

    def has_exact_preconditioner(self, is_free: Array) -> bool:
        if self.coordinates is None:
            return True
        held_count = self.coordinates.full.parameter_count - np.count_nonzero(is_free[: self.parameter_count])
        return self.program.has_exact_steps and self.coordinates.can_eliminate(int(held_count))

    def make_exact_inverse(self, is_free: Array) -> Operator | None:
        """Return the inverse of the Hessian on the free unknowns, if it is formed and positive definite there."""
        if not self.program.is_direct:
            return None
        factor = try_cholesky(self.hessian if is_free.all() else self.hessian[np.ix_(is_free, is_free)])
        return None if factor is None else _restrict_factor(factor, is_free)

    @cached_property
    def _short_rows(self) -> Array:
        """(k, unknowns) rows whose Gram matrix is the Hessian of the short terms, unless that is formed."""
        point, rows = self.evaluation.graph_point, []
        for index in () if self.program.is_direct else self.program.short_terms:
            curvatures = self.iterate.projections[index].compute_diagonal()
            for row in np.flatnonzero(curvatures):
                adjoint = self.program.terms[index].rows.apply_adjoint(
                    np.sqrt(curvatures) * (np.arange(len(curvatures)) == row)
                )
                rows.append(point.compute_gradient(point.backpropagate(adjoint)))
        return np.reshape(rows, (len(rows), self.program.size))

    def make_preconditioner(self, is_free: Array) -> Operator:
        """Return an approximate inverse, on the free unknowns, of the metric plus the projections' Hessians."""
        inverse = self._make_base_preconditioner(is_free)
        if not self.program.short_terms or not len(rows := self._short_rows * is_free):
            return inverse
        # The Woodbury identity.
        images = np.array([inverse(row) for row in rows])
        factor = factor_with_ridge(np.eye(len(rows)) + symmetrize(images @ rows.T))
        return lambda gradient: inverse(gradient) - solve_cholesky(factor, images @ gradient) @ images

    def _make_base_preconditioner(self, is_free: Array) -> Operator:
        if not self.program.is_matrix_free:
            return _restrict_factor(factor_with_ridge(self._metric[np.ix_(is_free, is_free)]), is_free)
        size = self.parameter_count
        inverse = self._entry_preconditioner.make_inverse(is_free[:size], self._local_stiffness, self.diagonal[:size])
        if size == len(is_free):
            return lambda gradient: inverse(gradient) * is_free
        # A scalar is eliminated along the direction in which θ follows it.
        moves = np.hstack(
            [[-inverse(column[:size] * is_free[:size]) for column in self._scalar_columns], np.eye(len(is_free) - size)]
        )
        moves = (moves * is_free)[is_free[size:]]
        images = [
            self.apply_base_metric(move) + (self._apply_terms(move) if self.program.terms else 0) for move in moves
        ]
        curvatures = np.abs(np.vecdot(moves, np.reshape(images, moves.shape)))
        padding = np.zeros(len(is_free) - size)
        return lambda gradient: (
            np.concatenate([inverse(gradient[:size]), padding]) * is_free + (moves @ gradient / curvatures) @ moves
        )
