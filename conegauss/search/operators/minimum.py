"""A local minimum of a composite program, with what inference and proofs need of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from conegauss.composite import CompositeProgram, Evaluation
from conegauss.composite.curvature import compute_least_curvature
from conegauss.constraints.penalties import PenaltyKind
from conegauss.constraints.terms import Term
from conegauss.errors import Argument, InputError
from conegauss.ir import Cone
from conegauss.objectives.envelope import is_below_tangent_point
from conegauss.search.minimum import Minimum, find_implicit_equalities
from conegauss.search.operators.closed_forms import find_loewner_bounds
from conegauss.search.optimality import ENVELOPE_PROOF, INVERSION_PROOF, Proof
from conegauss.structures import AffineModel
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels
from conegauss.utils.limits import check_memory

RANK_TOLERANCE = 1e-9
# Inequalities within this relative slack are searched for equalities among them, if there are at most so many.
TIGHT_SLACK, MAX_TIGHT_ROWS = 1e-7, 200


def _find_row_basis(rows: Array) -> Array:
    """Return a largest independent subset of `rows`."""
    rows = rows[rows.any(axis=1)]
    if not len(rows):
        return rows
    scaled = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    triangle, order = linalg.qr(scaled.T, mode="r", pivoting=True)
    return rows[order[: np.count_nonzero(np.abs(triangle.diagonal()) > RANK_TOLERANCE)]]


class OperatorActiveSet:
    """The fields of `ActiveConstraints`. They are computed on first use, since the rows may be large."""

    def __init__(self, minimum: OperatorMinimum) -> None:
        self.minimum, self.program = minimum, minimum.program
        self.is_fixed = self.program.separable.lower == self.program.separable.upper

    @cached_property
    def names(self) -> Labels:
        minimum, masks = self.minimum, []
        fixed_rows = self.program.separable.find_fixed_rows()
        for index, (term, dual) in enumerate(zip(self.program.term_set.terms, minimum.term_duals, strict=True)):
            mask, point = np.zeros(len(dual), bool), minimum.evaluation.graph_point
            if isinstance(term.kind, Cone) and term.kind is not Cone.ZERO:
                magnitudes = term.compute_magnitudes(point)
                mask = np.abs(dual) * magnitudes > minimum.slack_tolerance
            if term.kind is Cone.NONNEGATIVE:
                mask |= term.evaluate(point.values) <= minimum.slack_tolerance * magnitudes
                mask &= self._find_variable_rows(term) & ~fixed_rows[index]
            masks.append(mask)
        return tuple(self.program.term_set.get_constraint_names(masks))

    def _find_variable_rows(self, term: Term) -> Array:
        point = self.minimum.evaluation.graph_point
        direction = (
            np.random.default_rng(0).uniform(0.5, 1.5, self.program.size) * point.magnitudes[: self.program.size]
        )
        return np.abs(term.apply(point.apply(direction))) > RANK_TOLERANCE * 1e-3 * term.compute_magnitudes(point)

    def _compute_gradients(self, term: Term, mask: Array) -> list[Array]:
        point, parts = (
            self.minimum.evaluation.graph_point,
            (term.rows.select(slice(k, k + 1)) for k in np.flatnonzero(mask)),
        )
        return [point.compute_gradient(point.backpropagate(part.apply_adjoint(np.ones(1)))) for part in parts]

    def _find_opposed_inequalities(self) -> Array:
        """Return the gradients of the equalities that inequalities such as a <= tr Σ <= a state together."""
        program, point = self.program, self.minimum.evaluation.graph_point
        pairs = zip(program.term_set.terms, program.separable.find_fixed_rows(), strict=True)
        masks = [
            (term, ~is_fixed & (term.evaluate(point.values) <= TIGHT_SLACK * term.compute_magnitudes(point)))
            for term, is_fixed in pairs
            if term.kind is Cone.NONNEGATIVE
        ]
        if not 2 <= sum(mask.sum() for _, mask in masks) <= MAX_TIGHT_ROWS:
            return np.empty((0, program.size))
        rows = [
            row for term, mask in masks for row in self._compute_gradients(term, mask & self._find_variable_rows(term))
        ]
        normals = np.reshape(rows, (-1, program.size)) * ~self.is_fixed
        return find_implicit_equalities(normals[normals.any(axis=1)])[1]

    @cached_property
    def coupled_equalities(self) -> Array:
        """Independent rows over the parameters that bounds do not fix, with the scalars eliminated."""
        program, point, size = self.program, self.minimum.evaluation.graph_point, self.program.model.parameter_count
        terms = [term for term in program.terms if term.kind is Cone.ZERO]
        count = sum(len(term.rows.constant) for term in terms)
        check_memory(32.0 * count * program.size, f"the rank of {count} equalities", "use cg.bootstrap")
        rows = [row for term in terms for row in self._compute_gradients(term, self._find_variable_rows(term))]
        rows += list(self._find_opposed_inequalities())
        scales = point.magnitudes[: program.size] + (point.magnitudes[: program.size] == 0)
        matrix = _find_row_basis(np.reshape(rows, (-1, program.size)) * scales * ~self.is_fixed)
        if len(matrix) and size < program.size:
            matrix /= np.linalg.norm(matrix, axis=1, keepdims=True)
            matrix = linalg.null_space(matrix[:, size:].T, RANK_TOLERANCE).T @ matrix
        return (matrix / scales)[:, :size]

    @property
    def equality_count(self) -> int:
        size = self.program.model.parameter_count
        return int(np.count_nonzero(self.is_fixed[:size])) + len(self.coupled_equalities)

    @cached_property
    def implicit_equalities(self) -> Array:
        size, mapping = self.program.model.parameter_count, self.minimum.problem.reduction.mapping
        check_memory(32.0 * self.equality_count * size, f"{self.equality_count} equalities as rows", "use cg.bootstrap")
        fixed = np.flatnonzero(self.is_fixed[:size])
        rows = np.vstack([np.equal.outer(fixed, np.arange(size)), self.coupled_equalities])
        if mapping is None:
            return rows
        # The model's own equalities have been eliminated already.
        reduced = mapping.apply_transpose(rows)
        return _find_row_basis(reduced * (np.abs(reduced) > RANK_TOLERANCE * (np.abs(rows) @ abs(mapping.basis))))


@dataclass(frozen=True, eq=False, kw_only=True)
class OperatorMinimum(Minimum):
    """`problem` has the model's own bounds only, and `point` is over its unknowns. `value` includes the penalty."""

    evaluation: Evaluation
    coupled_duals: Sequence[Array]
    is_closed_form: bool = False

    @property
    def program(self) -> CompositeProgram:
        return self.evaluation.program

    @cached_property
    def parameters(self) -> Array:
        return self.evaluation.theta

    @cached_property
    def covariance(self) -> Array:
        return self.evaluation.covariance

    @cached_property
    def term_duals(self) -> list[Array]:
        """The dual of each term of the program's term set."""
        return self.evaluation.expand_duals(self.coupled_duals)

    @cached_property
    def least_curvature(self) -> tuple[float, Array]:
        with np.errstate(all="ignore"):
            return compute_least_curvature(self.evaluation, self.coupled_duals)

    @cached_property
    def active(self) -> OperatorActiveSet:  # type: ignore[override]
        return OperatorActiveSet(self)

    @property
    def free_parameter_count(self) -> int:
        if self.problem.constrained.is_penalized:
            raise InputError(
                t"the parameter count, AIC and BIC are withheld: {Argument('penalty')} shrinks the estimate, so the "
                t"count is not its degrees of freedom. Compare penalties by cross-validation"
            )
        null_space = self.problem.program.null_space
        if null_space is not None or self.problem.reduction.mapping is not None:
            return super().free_parameter_count
        return self.program.model.parameter_count - self.active.equality_count

    def prove_global_optimality(self) -> Proof | None:
        """Return a proof that no feasible matrix has a lower objective plus penalty, or None if none is known."""
        program, sample = self.program, self.problem.sample
        if self.is_closed_form:
            return INVERSION_PROOF
        model, kinds = program.model, {term.kind for term in program.term_set.terms}
        if not (isinstance(model, AffineModel) and program.graph.is_linear and self.problem.blocks is None):
            return None
        if sample.log_det is not None and PenaltyKind.LINEAR not in kinds:
            # The norms are nonnegative, so at a better point L alone is below `value` less the penalty's constant.
            constant = 0.0 if program.term_set.penalty is None else program.term_set.penalty.constant
            discrepancy = max(self.value - constant - sample.log_det - sample.dimension, 0.0)
            if is_below_tangent_point(self.covariance, self.problem.initial_covariance, discrepancy):
                return ENVELOPE_PROOF
        if model.is_closed_under_inversion and kinds == {Cone.PSD} and len(program.graph.scalars) == 0:
            convex = {bound.term_index for bound in find_loewner_bounds(program)}
            if all(index in convex or not dual.any() for index, dual in enumerate(self.coupled_duals)):
                return INVERSION_PROOF
        return None
