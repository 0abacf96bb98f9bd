"""Constraints on Σ rewritten as real rows over the parameters of an affine model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from conegauss.constraints.expression import Constraint, Expression
from conegauss.constraints.graph import CANCELLATION_TOLERANCE, flatten_expressions, multiply_exactly
from conegauss.constraints.sources import CovarianceSource
from conegauss.errors import InputError
from conegauss.ir.cones import Cone, ConeConstraint
from conegauss.ir.triangles import hermitian_dual, packing, smat
from conegauss.structures import AffineModel, CovarianceModel
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels
from conegauss.utils.linalg import Matrix, split_complex, try_cholesky

# Up to this many coefficients, dense rows are faster than SciPy's sparse ones.
MAX_DENSE_COEFFICIENTS = 20_000


@dataclass(frozen=True, eq=False)
class CanonicalConstraint(ConeConstraint):
    """A constraint on θ. A complex expression gives its real rows, then its imaginary ones.

    `source` is the user's constraint, or None for one that belongs to the structure and may have `row_names`.
    """

    source: Constraint | None = None
    row_names: Labels = ()
    is_complex: bool = False
    is_convex_in_precision: bool = False

    def unpack_dual(self, dual: Array) -> Array:
        """Return the Z, shaped like the user's expression E, for which `dual @ slack` is Re ⟨Z, E⟩."""
        assert self.source is not None
        if self.cone is Cone.PSD:
            return hermitian_dual(smat(dual)) if self.is_complex else smat(dual)
        if self.is_complex:
            dual = dual[: len(dual) // 2] + 1j * dual[len(dual) // 2 :]
        return dual.reshape(self.source.expression.shape).copy()

    def get_reported_dual(self, dual: Array) -> Any:
        """Return the dual in the shape of the constraint; for a norm bound, the multiplier of the bound."""
        if self.cone is Cone.SECOND_ORDER:
            return float(dual[0])
        return unpacked if (unpacked := self.unpack_dual(dual)).ndim else unpacked.item()

    def get_row_names(self, row_mask: Array) -> list[str]:
        if self.source is not None:
            return format_row_names(self.source, row_mask)
        return (
            [self.row_names[row] for row in np.flatnonzero(row_mask)]
            if self.row_names
            else [self.name] * bool(row_mask.any())
        )


def format_row_names(constraint: Constraint, row_mask: Array) -> list[str]:
    """Return the selected elements of an inequality, or any other constraint as a whole, as the user wrote them."""
    rows = np.flatnonzero(row_mask)
    if constraint.cone is not Cone.NONNEGATIVE or not len(rows) or not (expression := constraint.expression).ndim:
        return [constraint.text] if len(rows) else []
    names = [
        [labels[k] if labels else str(k) for k in indices.tolist()]
        for labels, indices in zip(expression.axes, np.unravel_index(rows, expression.shape), strict=True)
    ]
    entries: dict[tuple[str, ...], None] = {}
    for entry in zip(*names, strict=True):
        # A symmetric pair is one entry.
        if (*entry[:-2], *entry[:-3:-1]) not in entries:
            entries[entry] = None
    return [f"{constraint.text} at [{', '.join(entry)}]" for entry in entries]


def make_invalid_constraint_error(constraint: Constraint) -> InputError:
    """Return the error for an LMI that is not Hermitian, or for another bound that is not real."""
    messages = {
        Cone.PSD: "{} compares matrices that are not symmetric; use (X + X.conj().T) / 2",
        Cone.NONNEGATIVE: "{} orders complex numbers; bound .real, .imag or cg.norm of an entry",
        Cone.SECOND_ORDER: "the bound in {} is complex; use its .real",
    }
    return InputError(messages[constraint.cone].format(constraint.text), constraints=[constraint.text])


def _stack_complex_parts(matrix: Matrix, offset: Array) -> tuple[Matrix, Array]:
    parts = split_complex(matrix)
    stacked = sparse.vstack(parts, format="csr") if sparse.issparse(matrix) else np.vstack(parts)
    return stacked, np.concatenate([offset.real, offset.imag])


def _compute_row_norms(matrix: Matrix, offset: Array) -> Array:
    return abs(matrix).sum(axis=1) + np.abs(offset)


def canonicalize(constraints: Sequence[Constraint], model: AffineModel) -> list[CanonicalConstraint]:
    """Rewrite each constraint over θ. All of them go through one product."""
    if not constraints:
        return []
    expressions = [constraint.expression for constraint in constraints]
    counts = [expression.constant.size for expression in expressions]
    weights, row_starts, constant = flatten_expressions(expressions)
    entries = np.concatenate([expression.entries.ravel() for expression in expressions])
    shape, offset = (len(constant), model.dimension**2), constant
    selection: Any
    if shape[1] * max(shape[0], model.parameter_count) <= MAX_DENSE_COEFFICIENTS:
        selection, basis = np.zeros(shape, weights.dtype), model.compute_dense_basis().reshape(-1, shape[1]).T
        np.add.at(selection, (np.arange(shape[0]).repeat(np.diff(row_starts)), entries), weights)
        rows: Any = selection @ basis
        rows[np.abs(rows) <= CANCELLATION_TOLERANCE * (np.abs(selection) @ np.abs(basis))] = 0
    else:
        rows = multiply_exactly(selection := sparse.csr_array((weights, entries, row_starts), shape), model.basis)
        rows = rows.toarray() if shape[0] * model.parameter_count <= MAX_DENSE_COEFFICIENTS else rows
    if model.has_offset:
        offset = selection @ model.offset.ravel() + constant
        offset = offset * (np.abs(offset) > CANCELLATION_TOLERANCE * np.abs(constant))
    return [
        _make_real_constraint(constraint, rows[end - count : end], offset[end - count : end])
        for constraint, count, end in zip(constraints, counts, np.cumsum(counts).tolist(), strict=True)
    ]


def _make_real_constraint(constraint: Constraint, matrix: Matrix, offset: Array) -> CanonicalConstraint:
    cone, expression, text = constraint.cone, constraint.expression, constraint.text
    complex_rows, order = np.zeros(1, bool), 1
    if "c" in (matrix.dtype.kind, offset.dtype.kind):
        imaginary_norms = _compute_row_norms(split_complex(matrix)[1], offset.imag)
        complex_rows = imaginary_norms > 1e-12 * _compute_row_norms(matrix, offset)
    is_complex = bool(complex_rows.any())
    if cone is Cone.PSD:
        size = expression.shape[0]
        transposed = np.arange(size * size).reshape(size, size).T.ravel()
        norms = _compute_row_norms(matrix, offset).reshape(size, size)
        asymmetry = _compute_row_norms(matrix - matrix[transposed].conj(), offset - offset[transposed].conj())
        if (asymmetry > 1e-8 * (np.sqrt(np.outer(norms.diagonal(), norms.diagonal())) + norms).ravel()).any():
            raise make_invalid_constraint_error(constraint)
        pack = packing(size, is_complex)
        matrix, offset, order = pack @ matrix, pack @ offset, size * (1 + is_complex)
    elif (is_complex and cone is Cone.NONNEGATIVE) or (cone is Cone.SECOND_ORDER and complex_rows[0]):
        raise make_invalid_constraint_error(constraint)
    elif is_complex:
        matrix, offset = _stack_complex_parts(matrix, offset)
    order = len(offset) if cone is Cone.SECOND_ORDER else order
    matrix = split_complex(matrix)[0] if matrix.dtype.kind == "c" else matrix
    is_convex = cone is Cone.PSD and _is_loewner_bound(expression)
    return CanonicalConstraint(text, cone, matrix, offset.real, order, constraint, (), is_complex, is_convex)


def _is_loewner_bound(expression: Expression) -> bool:
    """Return whether this LMI is Σ ⪯ B, or Σ ⪰ A with A ≻ 0. Each is a convex constraint on Σ⁻¹ too."""
    weights, weight = expression.weights, expression.weights.flat[0] if expression.weights.size else 0
    is_whole_matrix = (
        isinstance(expression.sources[0], CovarianceSource)
        and np.array_equal(expression.entries.ravel(), np.arange(len(expression.labels) ** 2))
        and expression.entries.shape[-1] == 1
    )
    if not is_whole_matrix or (weights != weight.real).any() or not weight:
        return False
    return bool(weight.real < 0) or try_cholesky(-expression.constant) is not None


def make_bound_constraints(model: CovarianceModel) -> list[CanonicalConstraint]:
    """Return the constraints that the model puts on its own parameters."""
    constraints = [CanonicalConstraint(c.name, c.cone, c.matrix, c.offset, c.order) for c in model.constraints]
    if model.bounds is None:
        return constraints
    is_upper, indices = np.nonzero(np.isfinite(model.bounds))
    limits, signs = np.array(model.bounds)[is_upper, indices], 1.0 - 2 * is_upper
    matrix = sparse.csr_array((signs, indices, np.arange(len(indices) + 1)), (len(indices), model.parameter_count))
    names = tuple(
        f"{model.parameter_names[index]} {'>=' if sign > 0 else '<='} {limit:g}"
        for index, sign, limit in zip(indices.tolist(), signs.tolist(), limits.tolist(), strict=True)
    )
    return [
        CanonicalConstraint("bounds", Cone.NONNEGATIVE, matrix, 0.0 - signs * limits, row_names=names),
        *constraints,
    ]


def make_membership_constraints(model: AffineModel, other: AffineModel, name: str) -> list[CanonicalConstraint]:
    """Return the constraints under which Σ(θ) belongs to `other` too: it equals `other` at the extracted parameters."""
    left_inverse, difference, size = (
        other.basis_left_inverse,
        (model.offset - other.offset).ravel(),
        model.parameter_count,
    )
    parameters = sparse.csr_array(split_complex(multiply_exactly(left_inverse, model.basis))[0])
    constant = (left_inverse @ difference).real
    upper = np.flatnonzero(np.triu(np.ones((model.dimension,) * 2)))
    bases = sparse.hstack([model.basis[upper], -other.basis[upper]], format="csr")
    both_parameters = sparse.block_array(
        [[sparse.eye_array(size), None], [parameters, sparse.csr_array(constant[:, None])]], format="csr"
    )
    rows = multiply_exactly(bases, both_parameters)
    rows = rows * (abs(rows) > 1e-12 * (abs(bases) @ abs(both_parameters)))
    offset = rows[:, [-1]].toarray().ravel() + difference[upper]
    matrix, offset = _stack_complex_parts(rows[:, :-1], offset * (np.abs(offset) > 1e-12 * np.abs(difference[upper])))
    used = np.flatnonzero(_compute_row_norms(matrix, offset))
    constraints = [CanonicalConstraint(name, Cone.ZERO, matrix[used], offset[used])]
    for c in make_bound_constraints(other):
        if not other.has_independent_basis and not np.allclose((left_inverse @ other.basis).diagonal(), 1):
            raise InputError(f"{name} has dependent nonnegative components, so it must come first in a & b")
        substituted = sparse.csr_array(c.matrix) @ parameters, c.compute_slack(constant)
        constraints.append(CanonicalConstraint(name, c.cone, *substituted, c.order, row_names=c.row_names))
    return constraints
