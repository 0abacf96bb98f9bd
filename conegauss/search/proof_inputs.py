"""A problem with an affine model, as the plain arrays that the proofs take."""

from functools import cached_property

import numpy as np
from scipy import linalg

from conegauss.constraints.terms import Term, as_square
from conegauss.ir.cones import Cone, DualProjection, compute_violation
from conegauss.ir.triangles import smat
from conegauss.proofs.box_program import ConeRows
from conegauss.proofs.first_order import FirstOrderPoint
from conegauss.proofs.likelihood import AffineLikelihood
from conegauss.proofs.presolve import build_block_likelihood, build_sample_likelihood
from conegauss.search.minimum import Minimum
from conegauss.search.operators.minimum import OperatorMinimum
from conegauss.search.presolve.identification import find_null_directions
from conegauss.search.problem import Problem
from conegauss.structures import AffineModel
from conegauss.utils.arrays import Array

# A constraint is taken not to depend on a direction that changes it by less than this fraction of its terms.
NULL_SPACE_TOLERANCE = 1e-9
# A dual may leave its cone by this fraction of its size, as rounding error.
DUAL_TOLERANCE = 1e-13


def has_convex_constraints(minimum: OperatorMinimum) -> bool:
    """Return whether the operators are convex constraints on Σ alone: no penalty, scalar or correlation."""
    graph = minimum.program.graph
    return graph.is_linear and not graph.scalars and not minimum.problem.constrained.is_penalized


def _is_dual_feasible(term: Term, dual: Array) -> bool:
    if term.kind is Cone.PSD:
        violation = -np.linalg.eigvalsh(as_square(dual))[0]
    else:
        violation = (
            compute_violation(Cone.SECOND_ORDER, dual) if term.kind is Cone.SECOND_ORDER else -dual.min(initial=0)
        )
    return term.kind is Cone.ZERO or bool(violation <= DUAL_TOLERANCE * np.abs(dual).max(initial=0))


def _sum_operator_cuts(minimum: OperatorMinimum) -> Array:
    """Return the sum of duals times slacks as one row over (1, free parameters); zero if a dual is not in its cone."""
    point, mapping = minimum.evaluation.graph_point, minimum.problem.reduction.mapping
    pairs = list(zip(minimum.program.term_set.terms, minimum.term_duals, strict=True))
    if not all(_is_dual_feasible(*pair) for pair in pairs):
        return np.zeros(1 + len(minimum.free_parameters))
    adjoint = sum((term.rows.apply_adjoint(dual) for term, dual in pairs), np.zeros(minimum.program.graph.size))
    row = point.compute_gradient(point.backpropagate(adjoint))
    row = row if mapping is None else mapping.apply_transpose(row)
    products = sum(abs(np.vdot(dual, term.evaluate(point.values)).real) for term, dual in pairs)
    return np.append(products - row @ minimum.free_parameters, row)


class ProofInputs:
    """The proofs' parameters are a linearly independent subset of the free ones, with the others at zero.

    Constraints that tell apart parameters with the same Σ are left out, which only enlarges the feasible set.
    """

    def __init__(self, problem: Problem, model: AffineModel) -> None:
        self.problem, self.model = problem, model
        self.independent = np.arange(model.parameter_count)
        self.null_directions = np.empty((0, model.parameter_count))
        if problem.program.null_space is not None:
            directions = find_null_directions(model)
            scaled = directions / model.compute_scales(problem.sample.variances)
            dependent = linalg.qr(scaled, mode="r", pivoting=True)[1][: len(directions)]
            self.null_directions = np.linalg.solve(directions[:, dependent], directions)
            self.dependent, self.independent = dependent, np.delete(self.independent, dependent)

    @property
    def parameter_count(self) -> int:
        return len(self.independent)

    @property
    def is_cone(self) -> bool:
        """Whether every positive multiple of a feasible matrix is feasible."""
        return not (self.model.has_offset or any(c.offset.any() for c in self.problem.reduction.feasible_set))

    def expand_parameters(self, parameters: Array) -> Array:
        """Return the free parameters of the proofs' `parameters`."""
        free = np.zeros(self.model.parameter_count)
        free[self.independent] = parameters
        return free

    def _is_invariant(self, matrix: Array) -> Array:
        """Return whether each row of `matrix` is a function of Σ alone."""
        terms = np.abs(matrix) @ np.abs(self.null_directions.T)
        return np.asarray((np.abs(matrix @ self.null_directions.T) <= NULL_SPACE_TOLERANCE * terms).all(axis=1))

    def _homogenize(self, offset: Array, matrix: Array) -> Array:
        return np.column_stack([offset, matrix[:, self.independent]])

    @cached_property
    def constraints(self) -> ConeRows:
        linear, second_order, semidefinite = np.empty((0, 1 + self.parameter_count)), [], []
        for constraint in self.problem.reduction.feasible_set:
            rows, is_invariant = (
                self._homogenize(constraint.offset, constraint.matrix),
                self._is_invariant(constraint.matrix),
            )
            if constraint.cone is Cone.NONNEGATIVE:
                linear = rows[is_invariant]
            elif is_invariant.all() and constraint.cone is Cone.SECOND_ORDER:
                second_order.append(rows)
            elif is_invariant.all():
                semidefinite.append(smat(rows.T))
        return ConeRows(linear, tuple(second_order), tuple(semidefinite))

    def convert_minimum(self, minimum: Minimum) -> FirstOrderPoint:
        """Return the point of `minimum`, with one cut for each linear constraint and each cone that has a dual.

        Constraints that are operators give one cut together.
        """
        free, parts = minimum.free_parameters, [np.empty((0, 1 + self.model.parameter_count))]
        for constraint, dual in zip(self.problem.reduction.feasible_set, minimum.duals, strict=False):
            if constraint.cone is Cone.NONNEGATIVE:
                rows = np.column_stack([constraint.offset[dual > 0], constraint.matrix[dual > 0]])
                parts.append(dual[dual > 0, None] * rows)
            elif dual.any():
                projected = DualProjection(constraint.cone, dual).point
                parts.append(np.append(projected @ constraint.offset, projected @ constraint.matrix)[None])
        cuts = _sum_operator_cuts(minimum)[None] if isinstance(minimum, OperatorMinimum) else np.vstack(parts)
        cuts = cuts[cuts.any(axis=1)]
        if len(self.null_directions):
            free, is_invariant = free - free[self.dependent] @ self.null_directions, self._is_invariant(cuts[:, 1:])
            # The other cuts sum to a part of the gradient, which is a function of Σ alone.
            total = cuts[~is_invariant].sum(axis=0, keepdims=True)
            cuts = np.vstack([cuts[is_invariant], total[self._is_invariant(total[:, 1:]) & total.any(axis=1)]])
        return FirstOrderPoint(
            np.append(1, free[self.independent]), minimum.value, self._homogenize(cuts[:, 0], cuts[:, 1:])
        )

    def build_likelihood(self) -> AffineLikelihood:
        """Return L up to a constant."""
        model, sample, blocks = self.model, self.problem.sample, self.problem.blocks
        offset = np.broadcast_to(model.offset, model.matrix_shape)
        basis = np.concatenate([offset[None], model.apply(np.eye(model.parameter_count)[self.independent])])
        if blocks is not None:
            return build_block_likelihood(basis, blocks, sample.reml, sample.variances)
        return build_sample_likelihood(basis, self.problem.initial_covariance, sample.variances)
