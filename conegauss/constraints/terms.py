"""Constraints and penalties in one form: a cone or a convex function, applied to rows over an expression graph."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from conegauss.constraints.canonicalization import CanonicalConstraint, format_row_names, make_invalid_constraint_error
from conegauss.constraints.expression import Constraint, Expression
from conegauss.constraints.graph import AffineRows, ExpressionGraph, GraphPoint, Instance, collect_sources
from conegauss.constraints.norms import ConditionBound, SpectralBound, dilate
from conegauss.constraints.penalties import Penalty, PenaltyKind
from conegauss.constraints.sources import CovarianceSource
from conegauss.errors import InputError
from conegauss.ir import Cone
from conegauss.ir.triangles import unpacking
from conegauss.structures import CovarianceModel
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels

type Kind = Cone | PenaltyKind
# Terms of these kinds act on each row alone, so that all of one kind are merged.
ELEMENTWISE_KINDS = (Cone.ZERO, Cone.NONNEGATIVE, PenaltyKind.LINEAR, PenaltyKind.ABSOLUTE, PenaltyKind.SQUARE)
MATRIX_KINDS = (Cone.PSD, PenaltyKind.SPECTRAL, PenaltyKind.NUCLEAR)
NORM_ORDERS: dict[Kind, float] = {PenaltyKind.ABSOLUTE: 1, PenaltyKind.NUCLEAR: 1, PenaltyKind.SPECTRAL: np.inf}
# Imaginary parts and asymmetries below these fractions of an element's terms are rounding errors.
IMAGINARY_TOLERANCE, ASYMMETRY_TOLERANCE = 1e-12, 1e-8


class Term(NamedTuple):
    """The constraint that the real parts of `rows` lie in a cone, or a penalty on them.

    If `is_complex`, as only a Hermitian matrix or a sum of magnitudes can be, the imaginary parts count too.
    """

    kind: Kind
    rows: AffineRows
    is_complex: bool = False

    def apply(self, directions: Array) -> Array:
        changes = self.rows.apply(directions)
        return changes if self.is_complex else changes.real

    def evaluate(self, values: Array) -> Array:
        return self.apply(values) + (self.rows.constant if self.is_complex else self.rows.constant.real)

    def compute_magnitudes(self, point: GraphPoint) -> Array:
        """Return the sum of the magnitudes of each row's terms, to which its rounding error is proportional."""
        return abs(self.rows.matrix) @ point.magnitudes + np.abs(self.rows.constant)

    def compute_penalty(self, values: Array) -> float:
        elements = self.evaluate(values)
        if self.kind in MATRIX_KINDS:
            elements = np.linalg.eigvalsh(as_square(elements))
        if self.kind is PenaltyKind.LINEAR:
            return float(elements.sum())
        order = NORM_ORDERS.get(self.kind, 2)
        return float(np.linalg.norm(elements, order)) ** (2 if self.kind is PenaltyKind.SQUARE else 1)


class Segment(NamedTuple):
    """The `rows` of a term that hold one expression; if `is_split`, its real parts and then its imaginary parts."""

    term_index: int
    rows: slice
    is_split: bool = False

    def read(self, term_values: Sequence[Array]) -> Array:
        values = term_values[self.term_index][self.rows]
        return values[: len(values) // 2] + 1j * values[len(values) // 2 :] if self.is_split else values


def as_square(elements: Array) -> Array:
    """(..., m²) -> (..., m, m)."""
    order = round(elements.shape[-1] ** 0.5)
    return elements.reshape(*elements.shape[:-1], order, order)


def stack_rows(parts: Sequence[AffineRows]) -> AffineRows:
    if len(parts) == 1:
        return parts[0]
    matrices, constants = zip(*parts, strict=True)
    return AffineRows(sparse.vstack(matrices, format="csr"), np.concatenate(constants))


def split_rows(rows: AffineRows) -> AffineRows:
    """Return rows whose real parts are the real parts of `rows`, and then their imaginary parts."""
    return stack_rows([rows, AffineRows(-1j * rows.matrix, -1j * rows.constant)])


class TermSet:
    """The `terms` of the user's `constraints` and `penalty`, and of the `structural` constraints on θ.

    Whether an expression is real or Hermitian on the model is tested at `theta` and along a random direction. If each
    row has its own matrix, an element is left out if it involves a variable for which `used_variables` is False.
    """

    def __init__(
        self,
        model: CovarianceModel,
        structural: Sequence[CanonicalConstraint],
        constraints: Sequence[Constraint],
        penalty: Penalty | None,
        theta: Array,
        used_variables: Array | None = None,
    ) -> None:
        self.model, self.penalty, self._theta = model, penalty, theta
        copies = [self._list_copies(constraint) for constraint in constraints]
        self.constraints = dict(zip(constraints, copies, strict=True))
        self._order = constraints
        expressions = {copy: copy[0].operands for group in copies for copy in group}
        penalty_instances = [
            (kind, (expression, index))
            for kind, expression in (penalty.terms if penalty is not None else ())
            for index in self._list_matrix_indices([expression])
        ]
        instances = [(expression, copy[1]) for copy, parts in expressions.items() for expression in parts]
        for kind, (expression, index) in penalty_instances:
            instances += [(expression, index), *([(expression.conj(), index)] if kind in MATRIX_KINDS else [])]
        self.graph = ExpressionGraph(model, instances)
        self._unused_columns = None
        if not (used_variables is None or used_variables.all() or self._matrix_labels):
            self._unused_columns = self.graph.find_dependent_columns(
                ~(used_variables[:, :, None] & used_variables[:, None])
            )
        self.terms: list[Term] = []
        self.segments: dict[Any, list[Segment]] = {}
        self._add_structural(structural)
        for cone in (Cone.ZERO, Cone.NONNEGATIVE):
            self._add_elementwise(
                cone, {key: (key[0].expression, key[1]) for key in expressions if key[0].cone is cone}
            )
        for key in expressions:
            if not key[0].cone.is_polyhedral:
                self.segments[key] = self._add_cones(*key)
        for kind in PenaltyKind:
            members = [instance for other, instance in penalty_instances if other is kind]
            for group in [members] if kind in ELEMENTWISE_KINDS and members else [[member] for member in members]:
                self._add_penalty(kind, group)
        self.__dict__.pop("_probe", None)

    def _list_matrix_indices(self, expressions: Sequence[Expression]) -> range:
        """Return the matrices that a plain C in these expressions stands for in turn."""
        if self.model.row_index is None:
            return range(1)
        sources = (source for expression in expressions for source in collect_sources(expression))
        groups = {source.group for source in sources if isinstance(source, CovarianceSource)}
        if groups - {None} and not self._matrix_labels:
            raise InputError(
                "C[label] needs one covariance for each group, but this structure gives each row its own; use plain "
                "C, which stands for every row's matrix. To share parameters between groups, drop groups= and put "
                'the group in the terms that differ, as in RandomEffects("0 + C(group)", Diagonal()) + Identity()'
            )
        return range(self.model.matrix_shape[0] if None in groups else 1)

    @property
    def _matrix_labels(self) -> Labels:
        """The label of each matrix's group, or none unless each group has exactly one matrix."""
        labels = self.model.group_labels
        return labels if len(labels) == self.model.matrix_shape[0] else ()

    def _list_copies(self, constraint: Constraint) -> list[tuple[Constraint, int]]:
        indices = self._list_matrix_indices(constraint.operands)
        if isinstance(constraint, ConditionBound):  # each matrix has its own least eigenvalue
            return [(ConditionBound(constraint.expression, constraint.limit, constraint.text), k) for k in indices]
        return [(constraint, k) for k in indices]

    @cached_property
    def _probe(self) -> Array:
        """(2, columns + 1): the values at one point and their change along one direction, each with its constant."""
        noise = np.random.default_rng(0).uniform(0.5, 1.5, self.graph.unknown_count)
        point = GraphPoint(self.graph, np.concatenate([self._theta, noise[len(self._theta) :]]))
        return np.array([point.values, point.apply(noise)])

    def _sample(self, rows: AffineRows) -> tuple[Array, Array]:
        """Return the rows at both probes, and the sums of the magnitudes of their terms."""
        constants = np.multiply.outer([1, 0], rows.constant)
        return rows.apply(self._probe) + constants, (abs(rows.matrix) @ np.abs(self._probe).T).T + np.abs(constants)

    def _find_complex_rows(self, rows: AffineRows) -> Array:
        if np.result_type(self.graph.dtype, rows.matrix.dtype, rows.constant.dtype).kind != "c":
            return np.zeros(len(rows.constant), bool)
        samples, magnitudes = self._sample(rows)
        return (np.abs(samples.imag) > IMAGINARY_TOLERANCE * magnitudes).any(axis=0)

    def _is_hermitian(self, expression: Expression, rows: AffineRows) -> bool:
        if expression.shape[0] != expression.shape[1]:
            return False
        samples, magnitudes = map(as_square, self._sample(rows))
        roots = np.sqrt(magnitudes.diagonal(axis1=1, axis2=2))
        tolerances = ASYMMETRY_TOLERANCE * (magnitudes + roots[:, :, None] * roots[:, None])
        return not (np.abs(samples - samples.conj().mT) > tolerances).any()

    def _drop_unused(self, kind: Kind, rows: AffineRows) -> AffineRows:
        """Replace the rows that involve a value that the data lack by constants, which are interior to the cone."""
        if self._unused_columns is None or not (is_unused := abs(rows.matrix) @ self._unused_columns > 0).any():
            return rows
        constant = np.where(is_unused, float(kind is Cone.NONNEGATIVE), rows.constant)
        if kind is Cone.SECOND_ORDER and is_unused[0]:  # the bound on the norm
            is_unused, constant = np.ones_like(is_unused), np.eye(1, len(constant))[0]
        if kind in MATRIX_KINDS:
            # What remains is a principal submatrix.
            is_dropped = as_square(is_unused).diagonal()
            is_unused = (is_dropped[:, None] | is_dropped).ravel()
            scale = self._sample(rows)[1][0].max() if kind is Cone.PSD else 0
            constant = np.where(is_unused, scale * np.diag(is_dropped).ravel(), rows.constant)
        matrix = sparse.csr_array(sparse.diags_array(1.0 - is_unused) @ rows.matrix)
        matrix.eliminate_zeros()
        return AffineRows(matrix, constant)

    def _append(self, kind: Kind, rows: AffineRows) -> Segment:
        rows = self._drop_unused(kind, rows)
        is_complex = bool(self._find_complex_rows(rows).any())
        is_split = is_complex and kind not in (*MATRIX_KINDS, PenaltyKind.ABSOLUTE)
        self.terms.append(Term(kind, split_rows(rows) if is_split else rows, is_complex and not is_split))
        return Segment(len(self.terms) - 1, slice(None), is_split)

    def _add_structural(self, constraints: Sequence[CanonicalConstraint]) -> None:
        for constraint in constraints:
            matrix = sparse.csr_array(constraint.matrix, copy=True)
            matrix.resize((matrix.shape[0], self.graph.size))
            rows, self.segments[constraint, 0] = AffineRows(matrix, constraint.offset), []
            count = 1 if constraint.cone.is_polyhedral else constraint.count
            for indices in np.split(np.arange(len(rows.constant)), count) if len(rows.constant) else ():
                part = rows.select(indices)
                if constraint.cone is Cone.PSD:
                    part = AffineRows(*(unpacking(constraint.order) @ packed for packed in part))
                self.terms.append(Term(constraint.cone, part))
                self.segments[constraint, 0].append(Segment(len(self.terms) - 1, slice(None)))

    def _add_elementwise(self, cone: Cone, instances: dict[tuple[Constraint, int], Instance]) -> None:
        """Add one term for all real expressions, and one for each complex expression."""
        if not instances:
            return
        rows, end = self._drop_unused(cone, self.graph.compile(list(instances.values()))), 0
        is_complex, index = self._find_complex_rows(rows), len(self.terms)
        self.terms.append(Term(cone, rows))
        is_kept = np.ones(len(is_complex))
        for key, (expression, _) in instances.items():
            span = slice(end, end := end + expression.constant.size)
            self.segments[key] = [Segment(index, span)]
            if is_complex[span].any():
                if cone is Cone.NONNEGATIVE:
                    raise make_invalid_constraint_error(key[0])
                self.segments[key], is_kept[span] = [self._append(cone, rows.select(span))], 0
        if not is_kept.all():
            self.terms[index] = Term(
                cone, AffineRows(sparse.diags_array(is_kept) @ rows.matrix, is_kept * rows.constant)
            )

    def _add_cones(self, constraint: Constraint, index: int) -> list[Segment]:
        expressions: Sequence[Expression]
        if isinstance(constraint, ConditionBound) or (
            isinstance(constraint, SpectralBound)
            and self._is_hermitian(constraint.operand, self.graph.compile([(constraint.operand, index)]))
        ):
            expressions = constraint.halves
        else:
            expressions = [constraint.expression]
        segments = []
        for expression in expressions:
            rows = self.graph.compile([(expression, index)])
            if constraint.cone is Cone.PSD and not self._is_hermitian(expression, rows):
                raise make_invalid_constraint_error(constraint)
            if constraint.cone is Cone.SECOND_ORDER and self._find_complex_rows(rows)[0]:
                raise make_invalid_constraint_error(constraint)
            segments.append(self._append(constraint.cone, rows))
        return segments

    def _add_penalty(self, kind: PenaltyKind, instances: list[Instance]) -> None:
        rows = self.graph.compile(instances)
        expression, index = instances[0]
        if kind is PenaltyKind.LINEAR and self._find_complex_rows(rows).any():
            raise InputError("an affine term of the penalty is complex; use its .real, its .imag or its abs")
        if kind in MATRIX_KINDS and not self._is_hermitian(expression, rows):
            weight = 0.5 if kind is PenaltyKind.NUCLEAR else 1.0
            rows = self.graph.compile([(dilate(expression) * weight, index)])
        self._append(kind, rows)

    def compute_penalty(self, point: GraphPoint) -> float:
        if self.penalty is None:
            return 0.0
        terms = (term for term in self.terms if isinstance(term.kind, PenaltyKind))
        return self.penalty.constant + sum(term.compute_penalty(point.values) for term in terms)

    def get_auxiliary_values(self, point: Array) -> dict[str, float]:
        """Return the user's scalars at `point`, by name."""
        values = zip(self.graph.scalars, point[self.model.parameter_count :].tolist(), strict=True)
        return {source.name: value for source, value in values if isinstance(source.name, str)}

    def get_reported_duals(self, point: Array, duals: Sequence[Array]) -> list[Any]:
        """Return the dual of each constraint in its own shape, with a first axis if it applies to several matrices."""
        reported = []
        for constraint in self._order:
            copies = [self._get_reported_dual(key, point, duals) for key in self.constraints[constraint]]
            reported.append(copies[0] if len(copies) == 1 else np.array(copies))
        return reported

    def _get_reported_dual(self, key: tuple[Constraint, int], point: Array, duals: Sequence[Array]) -> Any:
        constraint, parts = key[0], [segment.read(duals) for segment in self.segments[key]]
        if constraint.cone is Cone.SECOND_ORDER:
            return float(parts[0][0].real)
        if constraint.cone.is_polyhedral:
            return parts[0].reshape(shape).copy() if (shape := constraint.expression.shape) else parts[0].item()
        matrices = [as_square(part).copy() for part in parts]
        if isinstance(constraint, ConditionBound):
            floor = point[self.model.parameter_count + self.graph.scalars.index(constraint.scalar)]
            return float(floor * matrices[1].trace().real)
        return matrices[0] if len(matrices) == 1 else SpectralBound.join_duals(matrices)

    def get_constraint_names(self, row_masks: Sequence[Array]) -> list[str]:
        """Return the constraints of the rows that are selected in each term, as the user wrote them."""
        names, group_labels = dict[str, None](), self._matrix_labels
        repeated = {copy for copies in self.constraints.values() if len(copies) > 1 for copy in copies}
        stated = [key for copies in self.constraints.values() for key in copies]
        for key in [key for key in self.segments if isinstance(key[0], CanonicalConstraint)] + stated:
            (constraint, index), segments = key, self.segments[key]
            for mask in filter(np.any, (segment.read(row_masks) != 0 for segment in segments)):
                is_structural = isinstance(constraint, CanonicalConstraint)
                suffix = f" in group {group_labels[index]}" if group_labels and key in repeated else ""
                rows = constraint.get_row_names(mask) if is_structural else format_row_names(constraint, mask)
                names |= dict.fromkeys(name + suffix for name in rows)
        return list(names)
