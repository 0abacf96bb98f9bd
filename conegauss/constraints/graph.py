"""Expressions as operators: one sparse matrix each over a shared vector of values, which is differentiated once."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
from scipy import sparse

from conegauss.constraints.expression import Expression
from conegauss.constraints.sources import (
    ELEMENT_MASK,
    SOURCE_SHIFT,
    CorrelationSource,
    CovarianceSource,
    ProductSource,
    ScalarSource,
    Source,
)
from conegauss.errors import InputError
from conegauss.structures import AffineModel, CovarianceModel
from conegauss.utils.arrays import Array, conjugate_transpose, symmetrize
from conegauss.utils.linalg import get_diagonal

# A sum below this fraction of its terms has cancelled.
CANCELLATION_TOLERANCE = 1e-14
MAX_COEFFICIENT = 1e150
MAX_SHORT_ROW_LENGTH = 4

# An expression, and the matrix of the model that its plain C stands for.
type Instance = tuple[Expression, int]


class AffineRows(NamedTuple):
    """`matrix @ values + constant`. Both may be complex."""

    matrix: sparse.csr_array
    constant: Array

    def apply(self, directions: Array) -> Array:
        """Return the linear part at (..., columns) `directions`."""
        return (self.matrix @ directions.T).T

    def apply_adjoint(self, duals: Array) -> Array:
        return self.matrix.T @ duals if self.matrix.dtype.kind != "c" else (self.matrix.T @ duals.conj()).conj()

    def apply_squared_adjoint(self, weights: Array) -> Array:
        """Return the diagonal of `matrixᴴ diag(weights) matrix` over the short rows, for which it dominates."""
        matrix, counts = self.matrix, np.diff(self.matrix.indptr)
        squares = np.abs(matrix.data) ** 2 * (weights * (counts <= MAX_SHORT_ROW_LENGTH)).repeat(counts)
        return np.bincount(matrix.indices, squares, matrix.shape[1])

    def select(self, rows: Array | slice) -> AffineRows:
        return AffineRows(self.matrix[rows], self.constant[rows])


class Node(NamedTuple):
    """A function of the `operand` matrix, of shape `shape`, that fills `columns` of the values."""

    source: ProductSource | CorrelationSource
    operand: AffineRows
    shape: tuple[int, int]
    columns: slice


def multiply_exactly(left: sparse.csr_array, right: sparse.csr_array) -> sparse.csr_array:
    """Return `left @ right` without the rounding errors of its exact zeros."""
    product = left @ right
    if np.diff(left.indptr).max(initial=0) > 1:
        product = product * (abs(product) > CANCELLATION_TOLERANCE * (abs(left) @ abs(right)))
    return sparse.csr_array(product)


def flatten_expressions(expressions: Sequence[Expression]) -> tuple[Array, Array, Array]:
    """Return the weights, the index of the first weight of each element, and the constants, end to end."""
    term_counts = np.repeat([e.entries.shape[-1] for e in expressions], [e.constant.size for e in expressions])
    weights = np.concatenate([expression.weights.ravel() for expression in expressions])
    constant = np.concatenate([expression.constant.ravel() for expression in expressions])
    for numbers in (weights, constant):
        magnitudes = np.abs(numbers)
        if not magnitudes.max(initial=0) < MAX_COEFFICIENT:
            raise InputError(
                "a constraint or penalty holds a number beyond 1e150; leave out a bound that is not needed"
            )
        # Rows are scaled by their reciprocal norms, whose squares must be finite too.
        numbers[magnitudes < 1 / MAX_COEFFICIENT] = 0
    return weights, np.append(0, term_counts.cumsum()), constant


def collect_sources(expression: Expression) -> list[Source]:
    """Return the sources of `expression` and of their operands, each after those that it depends on."""
    sources: list[Source] = []
    for source in expression.sources:
        if isinstance(source, ProductSource | CorrelationSource):
            sources += collect_sources(source.operand)
        sources.append(source)
    return sources


class ExpressionGraph:
    """The map from the unknowns x = (θ, auxiliary scalars) to the values (x, Σ(θ).ravel(), the nodes' outputs)."""

    def __init__(self, model: CovarianceModel, instances: Iterable[Instance]) -> None:
        self.model = model
        keys = dict.fromkeys((source, index) for item, index in instances for source in collect_sources(item))
        self.scalars = tuple(dict.fromkeys(source for source, _ in keys if isinstance(source, ScalarSource)))
        self.unknown_count = model.parameter_count + len(self.scalars)
        self.size = self.unknown_count + prod(model.matrix_shape)
        self.matrix_columns = slice(self.unknown_count, self.size)
        self._node_columns = {}
        for source, index in keys:
            if isinstance(source, ProductSource | CorrelationSource):
                self._node_columns[source, index] = slice(self.size, self.size + source.size)
                self.size += source.size
        self.nodes = [
            Node(
                source,
                self.compile([(source.operand, index)]),
                (source.operand.constant.size // source.operand.shape[-1], source.operand.shape[-1]),
                columns,
            )
            for (source, index), columns in self._node_columns.items()
        ]
        self.is_linear = all(isinstance(node.source, ProductSource) for node in self.nodes)
        self.dtype = model.dtype if all(node.source.is_real for node in self.nodes) else complex

    def _get_first_column(self, source: Source, matrix_index: int) -> int:
        if isinstance(source, ScalarSource):
            return self.model.parameter_count + self.scalars.index(source)
        if isinstance(source, CovarianceSource):
            return self.unknown_count + self.model.dimension**2 * (
                matrix_index if source.group is None else source.group
            )
        return self._node_columns[source, matrix_index].start

    def find_dependent_columns(self, entries: Array) -> Array:
        """Return the mask of the values that depend on the entries of Σ in the mask `entries`."""
        columns = np.zeros(self.size, bool)
        columns[self.matrix_columns] = entries.ravel()
        for node in self.nodes:
            operand = (abs(node.operand.matrix) @ columns > 0).reshape(node.shape)
            if isinstance(node.source, ProductSource):
                operand = operand @ (node.source.factor != 0)
            columns[node.columns] = operand.ravel()
        return columns

    def compile(self, instances: Sequence[Instance]) -> AffineRows:
        """Return the elements of all `instances`, one after another, as rows over the values."""
        columns = []
        for expression, matrix_index in instances:
            starts = np.array([self._get_first_column(source, matrix_index) for source in expression.sources])
            entries = expression.entries.ravel()
            columns.append(starts[entries >> SOURCE_SHIFT] + (entries & ELEMENT_MASK))
        weights, row_starts, constant = flatten_expressions([expression for expression, _ in instances])
        index_type = sparse.get_index_dtype(maxval=max(self.size, len(weights)))
        matrix = sparse.csr_array(
            (weights, np.concatenate(columns, dtype=index_type), row_starts.astype(index_type)),
            (len(constant), self.size),
        )
        matrix.sum_duplicates()
        matrix.eliminate_zeros()
        return AffineRows(matrix, constant)

    def expand(self, rows: AffineRows) -> AffineRows:
        """Return `rows` over the unknowns. The model must be affine, and the rows must use no node."""
        model, matrix = self.model.linearize(np.zeros(self.model.parameter_count)), rows.matrix
        on_covariance = matrix[:, self.matrix_columns]
        expanded, constant = multiply_exactly(on_covariance, model.basis), rows.constant
        expanded.resize((len(constant), self.unknown_count))
        if model.has_offset:
            constant = on_covariance @ model.offset.ravel() + constant
            constant = constant * (np.abs(constant) > CANCELLATION_TOLERANCE * np.abs(rows.constant))
        if matrix.indices.min(initial=self.size) < self.unknown_count:
            expanded = expanded + matrix[:, : self.unknown_count]
        return AffineRows(sparse.csr_array(expanded), constant)


class GraphPoint:
    """The `values` of a graph at `point`, and their derivatives there. Adjoints are for the inner product Re uᴴv."""

    def __init__(self, graph: ExpressionGraph, point: Array) -> None:
        self.graph, self.theta = graph, point[: graph.model.parameter_count]
        self.matrix = graph.model.compute_matrix(self.theta)
        self.values = self._allocate(point, self.matrix)
        # The variances of the operand of each correlation, by the node's first column.
        self._variances: dict[int, Array] = {}
        for source, operand, shape, columns in graph.nodes:
            matrix = (operand.apply(self.values) + operand.constant).reshape(shape)
            if isinstance(source, ProductSource):
                self.values[columns] = (matrix @ source.factor).ravel()
            else:
                variances = self._variances[columns.start] = get_diagonal(matrix)
                self.values[columns] = (matrix / np.sqrt(np.outer(variances, variances))).ravel()

    @cached_property
    def jacobian(self) -> AffineModel:
        return self.graph.model.linearize(self.theta)

    @cached_property
    def magnitudes(self) -> Array:
        """The natural size of each value: for an entry of Σ the product of the standard deviations."""
        graph, deviations = self.graph, np.sqrt(np.abs(get_diagonal(self.matrix)))
        magnitudes = np.ones(graph.size)
        magnitudes[: graph.unknown_count] = np.abs(self.values[: graph.unknown_count])
        if len(self.theta):
            variances = (deviations**2).reshape(-1, graph.model.dimension).mean(axis=0)
            magnitudes[: len(self.theta)] += graph.model.compute_scales(variances)
        magnitudes[graph.matrix_columns] = (deviations[..., :, None] * deviations[..., None, :]).ravel()
        for source, operand, shape, columns in graph.nodes:
            if isinstance(source, ProductSource):
                sizes = abs(operand.matrix) @ magnitudes + np.abs(operand.constant)
                magnitudes[columns] = (sizes.reshape(shape) @ np.abs(source.factor)).ravel()
        return magnitudes

    def _allocate(self, unknowns: Array, matrices: Array) -> Array:
        graph = self.graph
        values = np.empty((*unknowns.shape[:-1], graph.size), graph.dtype)
        values[..., : graph.unknown_count] = unknowns
        values[..., graph.matrix_columns] = matrices.reshape(*unknowns.shape[:-1], prod(graph.model.matrix_shape))
        values[..., graph.matrix_columns.stop :] = 0
        return values

    def apply(self, directions: Array, matrices: Array | None = None) -> Array:
        """Return the change of the values along (..., unknowns) `directions`; `matrices` overrides that of Σ."""
        if matrices is None:
            matrices = self.jacobian.apply(directions[..., : len(self.theta)])
        changes, batch = self._allocate(directions, matrices), directions.shape[:-1]
        for source, operand, shape, columns in self.graph.nodes:
            change = operand.apply(changes).reshape(*batch, *shape)
            if isinstance(source, ProductSource):
                changes[..., columns] = (change @ source.factor).reshape(*batch, -1)
            else:
                variances = self._variances[columns.start]
                rates = _add_outer(get_diagonal(change) / (2 * variances))
                change = change / np.sqrt(np.outer(variances, variances)) - self.values[columns].reshape(shape) * rates
                changes[..., columns] = change.reshape(*batch, -1)
        return changes

    def backpropagate(self, adjoint: Array, curvature: tuple[Array, Array] | None = None) -> Array:
        """Return `adjoint`, over the values, with the share of each node added to that of its operand.

        `curvature` is a result of this method and one of `apply`. It adds the nodes' second derivatives, weighted by
        the former, along the latter.
        """
        for source, operand, shape, columns in reversed(self.graph.nodes):
            if isinstance(source, ProductSource):
                weights = adjoint[columns].reshape(-1, source.factor.shape[1]) @ conjugate_transpose(source.factor)
            else:
                variances, correlation = self._variances[columns.start], self.values[columns].reshape(shape)
                weights = adjoint[columns].reshape(shape)
                sums = _sum_rows_and_columns(weights, correlation)
                if curvature is not None:
                    duals, change = (part[columns].reshape(shape) for part in curvature)
                    rates = get_diagonal(operand.apply(curvature[1]).reshape(shape)) / variances
                    weights = weights - duals * _add_outer(rates / 2)
                    sums += _sum_rows_and_columns(duals, change) - _sum_rows_and_columns(duals, correlation) * rates
                weights = weights / np.sqrt(np.outer(variances, variances)) - np.diag(sums / (2 * variances))
            adjoint = adjoint + operand.apply_adjoint(weights.ravel())
        return adjoint

    def get_matrix_gradient(self, adjoint: Array) -> Array:
        """Return the Hermitian gradient with respect to Σ in a backpropagated `adjoint`."""
        model = self.graph.model
        gradient = adjoint[self.graph.matrix_columns].reshape(model.matrix_shape)
        return symmetrize(gradient if model.is_complex else gradient.real)

    def compute_gradient(self, adjoint: Array) -> Array:
        """Return the gradient with respect to the unknowns in a backpropagated `adjoint`."""
        gradient = adjoint[: self.graph.unknown_count].real.copy()
        gradient[: len(self.theta)] += self.jacobian.apply_adjoint(self.get_matrix_gradient(adjoint))
        return gradient

    def backpropagate_diagonal(self, curvatures: Array) -> Array:
        """Return `backpropagate` for the diagonal of a Hessian over the values, without cross terms and products."""
        for source, operand, shape, columns in reversed(self.graph.nodes):
            if isinstance(source, CorrelationSource):
                variances = self._variances[columns.start]
                weights = curvatures[columns].reshape(shape) / np.outer(variances, variances)
                np.fill_diagonal(weights, 0)
                curvatures = curvatures + operand.apply_squared_adjoint(weights.ravel())
        return curvatures


def _add_outer(vectors: Array) -> Array:
    return vectors[..., :, None] + vectors[..., None, :]


def _sum_rows_and_columns(left: Array, right: Array) -> Array:
    products = (left.conj() * right).real
    return products.sum(axis=0) + products.sum(axis=1)
