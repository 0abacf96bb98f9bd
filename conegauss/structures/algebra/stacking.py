"""Models whose parameter vector is the concatenation of those of other models, and the affine sum."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, combinations, pairwise

import numpy as np
from scipy import sparse

from conegauss.ir.cones import ConeConstraint
from conegauss.structures.affine import AffineModel
from conegauss.structures.algebra.jacobians import DenseJacobian, DerivedModel, has_small_basis
from conegauss.structures.algebra.starts import compute_term_scales, find_center, is_definite
from conegauss.structures.base import CovarianceModel
from conegauss.structures.nonlinear import NonlinearModel
from conegauss.utils.arrays import Array, group_rows, symmetrize
from conegauss.utils.labels import Labels


def get_slices(models: Sequence[CovarianceModel]) -> list[slice]:
    """Return the position of each model's parameters in their concatenation."""
    return [slice(*ends) for ends in pairwise(accumulate((model.parameter_count for model in models), initial=0))]


def get_bounds(model: CovarianceModel) -> tuple[Array, Array]:
    """Return the bounds of `model`, infinite where it has none."""
    return model.bounds or (np.full(model.parameter_count, -np.inf), np.full(model.parameter_count, np.inf))


def join_intervals(intervals: Sequence[tuple[Array, Array]]) -> tuple[Array, Array]:
    return np.concatenate([lower for lower, _ in intervals]), np.concatenate([upper for _, upper in intervals])


def inherit_constraints(target: CovarianceModel, models: Sequence[CovarianceModel]) -> None:
    """Give `target` the bounds, constraints and redundancy of the `models` whose parameters it concatenates."""
    target.has_independent_basis = all(model.has_independent_basis for model in models)
    if any(model.bounds is not None for model in models):
        target.bounds = join_intervals([get_bounds(model) for model in models])
    constraints: list[ConeConstraint] = []
    for model, part in zip(models, get_slices(models), strict=True):
        for constraint in model.constraints:
            selection = sparse.eye_array(model.parameter_count, target.parameter_count, k=part.start)
            constraints.append(constraint.replace_rows(constraint.matrix @ selection, constraint.offset))
    target.constraints = tuple(constraints)


def normalize_parts(models: Sequence[CovarianceModel], theta: Array) -> Array:
    """Return the concatenated parameters of `models`, each in its conventional form."""
    parts = zip(models, get_slices(models), strict=True)
    return np.concatenate(
        [m.normalize_parameters(theta[s]) if isinstance(m, NonlinearModel) else theta[s] for m, s in parts]
    )


def join_names(models: Sequence[CovarianceModel], prefixes: Sequence[str]) -> Labels:
    """Return all parameter names. Those of a model that shares a name with another get its prefix."""
    counts = Counter(name for model in models for name in model.parameter_names)
    names: list[str] = []
    for model, prefix in zip(models, prefixes, strict=True):
        is_ambiguous = any(counts[name] > 1 for name in model.parameter_names)
        names += [f"{prefix}.{name}" if is_ambiguous else name for name in model.parameter_names]
    return tuple(names)


class TermStack:
    """The common stack of matrices of several terms, each with its own `row_index` or none.

    `maps[t][m]` is the matrix of term t that matrix m of the sum contains; `maps[t]` is None for a shared term.
    """

    def __init__(self, terms: Sequence[CovarianceModel]) -> None:
        self.terms = terms
        indices = [term.row_index for term in terms if term.row_index is not None]
        self.row_index = indices[0] if indices else None
        self.maps: list[Array | None] = [None] * len(terms)
        if all(index is indices[0] for index in indices):
            self.maps = [None if term.row_index is None else np.arange(term.matrix_shape[0]) for term in terms]
        else:
            first_rows, self.row_index = group_rows(np.column_stack(indices))
            self.maps = [None if term.row_index is None else term.row_index[first_rows] for term in terms]

    def expand(self, t: int, matrices: Array) -> Array:
        """Return matrices of term t in a shape that broadcasts to that of the sum."""
        if self.row_index is None:
            return matrices
        return matrices[..., None, :, :] if (index := self.maps[t]) is None else matrices.take(index, axis=-3)

    def reduce(self, t: int, matrices: Array) -> Array:
        """Apply the adjoint of `expand`."""
        if self.row_index is None:
            return matrices
        return sum_by_index(matrices, self.maps[t], self.terms[t].matrix_shape[0])

    def translate(self, t: int, matrix_index: Array | None) -> Array | None:
        """Return the indices in the stack of term t, for indices in the stack of the sum."""
        return None if matrix_index is None or (term_map := self.maps[t]) is None else term_map[matrix_index]


def sum_by_index(matrices: Array, index: Array | None, count: int) -> Array:
    """Sum a stack (..., G, d, d) within each value of `index` to (..., count, d, d), or wholly to (..., d, d)."""
    if index is None:
        return matrices.sum(axis=-3)
    stack = np.moveaxis(matrices, -3, 0)
    summation = sparse.csc_array((np.ones(len(index)), index, np.arange(len(index) + 1)), shape=(count, len(index)))
    return np.moveaxis((summation @ stack.reshape(len(stack), -1)).reshape(count, *stack.shape[1:]), 0, -3)


class AffineSum(DerivedModel):
    """The sum of affine `terms`, whose parameters lie at `slices`. Nothing of size d x d is formed before its use."""

    def __init__(self, terms: Sequence[AffineModel], names: Labels, stack: TermStack | None = None) -> None:
        self.terms, self.slices, self.stack = tuple(terms), get_slices(terms), stack or TermStack(terms)
        AffineModel.__init__(self, terms[0].dimension, len(names), terms[0].is_complex, None, self.stack.row_index)
        self._names = names
        self.has_offset = any(term.has_offset for term in terms)

    def _add_terms(self, matrices: Sequence[Array]) -> Array:
        first, *rest = (self.stack.expand(t, matrix) for t, matrix in enumerate(matrices))
        return sum(rest, first)

    @cached_property
    def offset(self) -> Array:  # type: ignore[override]
        return self._add_terms([term.offset for term in self.terms])

    @cached_property
    def basis(self) -> sparse.csr_array:
        entries, blocks = np.arange(self.dimension**2), []
        for term, term_map in zip(self.terms, self.stack.maps, strict=True):
            if self.row_index is None:
                blocks.append(term.basis)
            else:
                index = np.zeros(self.matrix_shape[0], int) if term_map is None else term_map
                blocks.append(term.basis[(index[:, None] * len(entries) + entries).ravel()])
        return sparse.hstack(blocks, format="csr")

    def compute_dense_basis(self) -> Array:
        basis = np.empty((self.parameter_count, *self.matrix_shape), self.dtype)
        for t, term in enumerate(self.terms):
            basis[self.slices[t]] = self.stack.expand(t, term.compute_dense_basis())
        return basis

    @cached_property
    def _dense(self) -> AffineModel | None:
        if not has_small_basis(self):
            return None
        return DenseJacobian(self.compute_dense_basis(), self._names, self.is_complex, row_index=self.row_index)

    def apply(self, theta: Array) -> Array:
        if self._dense is not None:
            return self._dense.apply(theta)
        return self._add_terms([term.apply(theta[..., self.slices[t]]) for t, term in enumerate(self.terms)])

    def apply_adjoint(self, matrices: Array) -> Array:
        if self._dense is not None:
            return self._dense.apply_adjoint(matrices)
        parts = [term.apply_adjoint(self.stack.reduce(t, matrices)) for t, term in enumerate(self.terms)]
        return np.concatenate(parts, axis=-1)

    def compute_gram(self, left: Array, right: Array) -> Array:
        if self._dense is not None:
            return self._dense.compute_gram(left, right)
        leading_shape = left.shape[: -len(self.matrix_shape)]
        matrix_index = None if self.row_index is None else np.arange(self.matrix_shape[0])
        shape = (-1, 1 if matrix_index is None else len(matrix_index), self.dimension, self.dimension)
        pairs = zip(left.reshape(shape), right.reshape(shape), strict=True)
        grams = np.array([self.sum_grams(first, second, matrix_index) for first, second in pairs])
        return grams.reshape(*leading_shape, self.parameter_count, self.parameter_count)

    def sum_grams(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        """Each term computes its own block. For a block between two terms, only the smaller has an explicit basis."""
        if self._dense is not None:
            return self._dense.sum_grams(left, right, matrix_index)
        gram = np.empty((self.parameter_count,) * 2)
        indices = [self.stack.translate(t, matrix_index) for t in range(len(self.terms))]
        order = sorted(
            (t for t, term in enumerate(self.terms) if term.parameter_count),
            key=lambda t: self.terms[t].parameter_count,
        )
        for t in order:
            gram[self.slices[t], self.slices[t]] = self.terms[t].sum_grams(left, right, indices[t])
        for small, large in combinations(order, 2):
            for k, unit in enumerate(np.eye(self.terms[small].parameter_count), self.slices[small].start):
                matrix = self.terms[small].apply(unit)
                products = left @ (matrix if indices[small] is None else matrix[indices[small]]) @ right
                products = sum_by_index(products, indices[large], self.terms[large].matrix_shape[0])
                row = self.terms[large].apply_adjoint(symmetrize(products))
                gram[k, self.slices[large]] = gram[self.slices[large], k] = row
        return gram

    def sum_bilinear_forms(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        if self._dense is not None:
            return self._dense.sum_bilinear_forms(left, right, matrix_index)
        forms = [
            term.sum_bilinear_forms(left, right, self.stack.translate(t, matrix_index))
            for t, term in enumerate(self.terms)
            if term.parameter_count
        ]
        return np.concatenate(forms, axis=-1)

    def compute_scales(self, variances: Array) -> Array:
        return np.concatenate([compute_term_scales(term, variances) for term in self.terms])

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        return join_intervals([get_term_ranges(term) for term in self.terms])

    def find_interior_point(self, variances: Array) -> Array | None:
        theta = np.concatenate([find_center(term, variances / len(self.terms)) for term in self.terms])
        return theta if is_definite(self.compute_matrix(theta)) else None


def get_term_ranges(term: CovarianceModel) -> tuple[Array, Array]:
    """Return the parameter ranges of a term of a sum. An affine term need not be definite, so only its bounds hold."""
    return get_bounds(term) if term.is_affine and not term.constraints else term.get_parameter_ranges()
