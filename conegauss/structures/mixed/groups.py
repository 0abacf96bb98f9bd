"""One structure with separate parameters in each group of rows."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy import linalg, sparse

from conegauss.structures.affine import AffineModel
from conegauss.structures.algebra.jacobians import DerivedModel
from conegauss.structures.algebra.restriction import bind_term
from conegauss.structures.algebra.stacking import get_slices, inherit_constraints, sum_by_index
from conegauss.structures.base import CovarianceModel, DataLayout, Structure
from conegauss.structures.nonlinear import NonlinearModel
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels


class GroupStack:
    """The stack of matrices of a grouped model, in the order of the groups.

    Matrix m belongs to group `matrix_groups[m]`. If `inner` has its own stack, it is matrix `inner_index[m]` of it.
    """

    def __init__(self, inner: CovarianceModel, groups: Array, labels: Labels) -> None:
        self.inner, self.labels, self.slices = inner, labels, get_slices([inner] * len(labels))
        self.row_index, self.matrix_groups = groups, np.arange(len(labels))
        self.inner_index: Array | None = None
        if inner.row_index is not None:
            keys, self.row_index = np.unique(groups * inner.matrix_shape[0] + inner.row_index, return_inverse=True)
            self.matrix_groups, self.inner_index = np.divmod(keys, inner.matrix_shape[0])

    @property
    def names(self) -> Labels:
        return tuple(f"{label}: {name}" for label in self.labels for name in self.inner.parameter_names)

    def split(self, matrix_index: Array | None = None) -> Iterator[tuple[Array, Array | None]]:
        """Yield for each group its positions in `matrix_index`, and their indices in the stack of `inner`."""
        matrix_index = np.arange(len(self.matrix_groups)) if matrix_index is None else matrix_index
        for group in range(len(self.labels)):
            positions = np.flatnonzero(self.matrix_groups[matrix_index] == group)
            yield positions, None if self.inner_index is None else self.inner_index[matrix_index[positions]]

    def join(self, matrices: Sequence[Array]) -> Array:
        """Return the stack, given the matrices of `inner` for each group."""
        if self.inner_index is None:
            return np.stack(matrices, axis=-3)
        parts = [part.take(index, axis=-3) for part, (_, index) in zip(matrices, self.split(), strict=True)]  # type: ignore[arg-type]
        return np.concatenate(parts, axis=-3)

    def separate(self, matrices: Array) -> list[Array]:
        """Apply the adjoint of `join`."""
        count = self.inner.matrix_shape[0]
        return [sum_by_index(matrices.take(positions, axis=-3), index, count) for positions, index in self.split()]

    def repeat(self, values: Array) -> Array:
        return np.tile(values, len(self.labels))


def bind_groups(structure: Structure, layout: DataLayout, groups: Array, labels: Labels) -> CovarianceModel:
    """Return the model in which row i has the parameters of group `groups[i]`."""
    return _build_model(GroupStack(bind_term(structure, layout), groups, labels))


def _build_model(stack: GroupStack) -> GroupedModel | NonlinearGroupedModel:
    inner, labels = stack.inner, stack.labels
    model = (
        GroupedModel([inner] * len(labels), stack) if isinstance(inner, AffineModel) else NonlinearGroupedModel(stack)
    )
    inherit_constraints(model, [inner] * len(labels))
    names = [f"{label}: {constraint.name}" for label in labels for constraint in inner.constraints]
    model.constraints = tuple(replace(c, name=name) for c, name in zip(model.constraints, names, strict=True))
    model.group_labels = labels
    return model


def _collect_components(stack: GroupStack, theta: Array) -> dict[str, Array]:
    return {
        f"{label}: {name}": value
        for label, part in zip(stack.labels, stack.slices, strict=True)
        for name, value in stack.inner.compute_components(theta[part]).items()
    }


class GroupedModel(DerivedModel):
    """One affine model for each group. They differ only if they are the Jacobians of a nonlinear model."""

    def __init__(self, models: Sequence[AffineModel], stack: GroupStack) -> None:
        first = models[0]
        AffineModel.__init__(self, first.dimension, len(stack.names), first.is_complex, None, stack.row_index)
        self.models, self.stack, self._names = models, stack, stack.names
        self.has_offset = first.has_offset
        self.has_independent_basis = first.has_independent_basis and first.row_index is None

    @cached_property
    def offset(self) -> Array:
        return self.stack.join([model.offset for model in self.models])

    @cached_property
    def basis(self) -> sparse.csr_array:
        entries = np.arange(self.dimension**2)
        blocks = [
            model.basis if index is None else model.basis[(index[:, None] * len(entries) + entries).ravel()]
            for model, (_, index) in zip(self.models, self.stack.split(), strict=True)
        ]
        return sparse.csr_array(sparse.block_diag(blocks, format="csr"))

    def apply(self, theta: Array) -> Array:
        return self.stack.join(
            [m.apply(theta[..., part]) for m, part in zip(self.models, self.stack.slices, strict=True)]
        )

    def apply_adjoint(self, matrices: Array) -> Array:
        parts = zip(self.models, self.stack.separate(matrices), strict=True)
        return np.concatenate([model.apply_adjoint(part) for model, part in parts], axis=-1)

    def compute_gram(self, left: Array, right: Array) -> Array:
        pairs = zip(left.reshape(-1, *self.matrix_shape), right.reshape(-1, *self.matrix_shape), strict=True)
        grams = np.array([self.sum_grams(first, second) for first, second in pairs])
        return grams.reshape(*left.shape[:-3], self.parameter_count, self.parameter_count)

    def sum_grams(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        parts = zip(self.models, self.stack.split(matrix_index), strict=True)
        return linalg.block_diag(*(model.sum_grams(left[rows], right[rows], index) for model, (rows, index) in parts))

    def sum_bilinear_forms(self, left: Array, right: Array, matrix_index: Array | None = None) -> Array:
        forms = np.zeros((left.shape[2], right.shape[2], self.parameter_count), self.dtype)
        for model, part, (rows, index) in zip(
            self.models, self.stack.slices, self.stack.split(matrix_index), strict=True
        ):
            if len(rows):
                forms[..., part] = model.sum_bilinear_forms(left[rows], right[rows], index)
        return forms

    def compute_scales(self, variances: Array) -> Array:
        return self.stack.repeat(self.stack.inner.compute_scales(variances))

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        lower, upper = self.stack.inner.get_parameter_ranges()
        return self.stack.repeat(lower), self.stack.repeat(upper)

    def find_interior_point(self, variances: Array) -> Array | None:
        theta = self.models[0].find_interior_point(variances)
        return None if theta is None else self.stack.repeat(theta)

    def estimate_parameters(self, matrices: Array) -> Array | None:
        theta = self.models[0].estimate_parameters(matrices)
        return None if theta is None else self.stack.repeat(theta)

    def compute_components(self, theta: Array) -> dict[str, Array]:
        return _collect_components(self.stack, theta)


class NonlinearGroupedModel(NonlinearModel):
    def __init__(self, stack: GroupStack) -> None:
        inner = stack.inner
        assert isinstance(inner, NonlinearModel)
        super().__init__(inner.dimension, stack.names, inner.is_complex, stack.row_index)
        self.stack, self.inner, self.min_start_count = stack, inner, inner.min_start_count
        self.has_independent_basis = inner.has_independent_basis and inner.row_index is None

    def adapt_to_data(self, covariance: Array) -> NonlinearModel:
        stack = copy(self.stack)
        stack.inner = self.inner.adapt_to_data(covariance)
        model = self if stack.inner is self.inner else _build_model(stack)
        assert isinstance(model, NonlinearModel)
        return model

    def evaluate(self, theta: Array) -> Array:
        return self.stack.join([self.inner.compute_matrix(theta[part]) for part in self.stack.slices])

    def linearize(self, theta: Array) -> AffineModel:
        return GroupedModel([self.inner.linearize(theta[part]) for part in self.stack.slices], self.stack).simplify()

    def contract_hessian(self, theta: Array, weights: Array) -> Array:
        parts = zip(self.stack.slices, self.stack.separate(weights), strict=True)
        return linalg.block_diag(*(self.inner.contract_hessian(theta[part], matrices) for part, matrices in parts))

    def generate_starts(self, covariance: Array, count: int, rng: np.random.Generator) -> Array:
        return np.hstack([self.inner.generate_starts(covariance, count, rng) for _ in self.stack.labels])

    def compute_scales(self, variances: Array) -> Array:
        return self.stack.repeat(self.inner.compute_scales(variances))

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        lower, upper = self.inner.get_parameter_ranges()
        return self.stack.repeat(lower), self.stack.repeat(upper)

    def compute_components(self, theta: Array) -> dict[str, Array]:
        return _collect_components(self.stack, theta)
