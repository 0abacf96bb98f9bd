"""Recognition of the models that `ComponentLikelihood` serves, and the reduction of the data for each."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from scipy import linalg

from conegauss.data.blocks import solve_least_squares
from conegauss.data.sample import ROUNDING, Sample
from conegauss.objectives.components.likelihood import ComponentLikelihood, OperatorBlock
from conegauss.objectives.components.operators import ShiftedMatrix, SmallMatrices
from conegauss.objectives.components.pruning import TreeCovariance
from conegauss.structures import CovarianceModel, DenseModel
from conegauss.structures.algebra.diagonal import IdentityModel
from conegauss.structures.algebra.stacking import AffineSum
from conegauss.structures.mixed.random_effects import RandomEffectsModel
from conegauss.structures.tree import ScaledTreeModel
from conegauss.utils.arrays import Array, conjugate_transpose, group_rows
from conegauss.utils.limits import check_memory, get_memory_limit
from conegauss.utils.linalg import get_diagonal

# A tree or a known matrix is worth its reduction from this many variables, if there are at most as many rows.
MIN_REDUCED_DIMENSION = 20
# Complete rows are kept in place of their covariance if there are this many variables for each.
MIN_VARIABLES_PER_ROW = 8
MAX_PARAMETERS = 64
# The work on random effects needs about this many copies of its largest array.
WORKING_COPIES = 6
# A column of a row's Z is dependent on the earlier ones if this share of its norm remains.
DEPENDENT = 1e-12


@dataclass(eq=False)
class Components:
    """The terms of an affine model by kind. Each has the index of its parameter, which is p for a known term.

    A diagonal is (1, d), or (n, d) with one for each row of the data.
    """

    diagonals: list[tuple[int, Array]] = field(default_factory=list)
    matrices: list[tuple[int, Array]] = field(default_factory=list)
    trees: list[tuple[int, ScaledTreeModel]] = field(default_factory=list)
    effects: list[tuple[slice, RandomEffectsModel]] = field(default_factory=list)

    def get_identity_coefficients(self, parameter_count: int) -> Array | None:
        """Return (p + 1,) c if the diagonal terms add up to c·(θ, 1) times the identity; otherwise None."""
        coefficients = np.zeros(parameter_count + 1)
        for index, diagonal in self.diagonals:
            if np.ptp(diagonal):
                return None
            coefficients[index] += diagonal.flat[0]
        return coefficients


def split_components(model: CovarianceModel) -> Components | None:
    """Return the terms of `model`, or None unless they are diagonals plus random effects, a tree or one matrix."""
    if not model.is_affine or not 0 < model.parameter_count <= MAX_PARAMETERS:
        return None
    is_sum, components = isinstance(model, AffineSum), Components()
    for term, part in zip(model.terms, model.slices, strict=True) if is_sum else [(model, slice(0, None))]:  # type: ignore[attr-defined]
        if isinstance(term, IdentityModel):
            components.diagonals.append((part.start, np.ones((1, model.dimension))))
        elif isinstance(term, ScaledTreeModel):
            components.trees.append((part.start, term))
        elif isinstance(term, RandomEffectsModel) and _has_high_rank(term):
            components.matrices.append((part.start, term.apply(np.ones(1))))
        elif isinstance(term, RandomEffectsModel):
            components.effects.append((part, term))
        elif isinstance(term, DenseModel):
            known = [(model.parameter_count, term.offset)] if term.has_offset else []
            for index, matrix in [*enumerate(term.matrices, part.start), *known]:
                diagonal = get_diagonal(matrix)
                is_diagonal = np.count_nonzero(matrix) == np.count_nonzero(diagonal)
                if diagonal.min() < 0 or not diagonal.any() or not (is_diagonal or term.row_index is None):
                    return None
                if is_diagonal:
                    components.diagonals.append((index, diagonal[term.row_index]))
                else:
                    components.matrices.append((index, matrix))
        else:
            return None
    return components if len(components.matrices) + len(components.trees) + bool(components.effects) == 1 else None


def _has_high_rank(term: RandomEffectsModel) -> bool:
    """Return whether `term` is one variance times a matrix whose rank is too high for its factor to save work."""
    is_single = term.parameter_count == 1 and not term.has_offset and term.row_index is None
    return is_single and term.dimension >= MIN_REDUCED_DIMENSION and 4 * term.effects.dimension > term.dimension


def benefits_from_rows(model: CovarianceModel, row_count: int) -> bool:
    """Return whether complete rows of mean zero are fitted faster as they are than through their covariance."""
    is_wide = model.dimension >= max(MIN_REDUCED_DIMENSION, MIN_VARIABLES_PER_ROW * row_count)
    return is_wide and split_components(model) is not None


def regress_rows(sample: Sample) -> tuple[Array, Array, Array, float] | None:
    """Return the values of an `OperatorBlock`, the origin and basis of their coefficients, and the residual squares.

    The result is None if the design fits the rows exactly.
    """
    rows = sample.rows
    assert rows is not None
    values = np.empty((*rows.shape, sample.coefficient_count + 1), rows.dtype)
    values[..., :-1], values[..., -1] = 0 if sample.design is None else sample.design, np.where(np.isnan(rows), 0, rows)
    if sample.weights is not None:
        values *= np.sqrt(sample.weights)[:, None, None]
    flat = values.reshape(-1, values.shape[2])
    total_squares = np.vdot(flat[:, -1], flat[:, -1]).real
    origin, basis = solve_least_squares(flat[:, :-1], flat[:, -1])
    flat[:, -1] -= flat[:, :-1] @ origin
    flat[:, :-1] = flat[:, :-1] @ basis
    squares = float(np.vdot(flat[:, -1], flat[:, -1]).real)
    return (values, origin, basis, squares) if squares > ROUNDING * total_squares else None


def build_component_likelihood(
    sample: Sample, model: CovarianceModel, components: Components
) -> tuple[ComponentLikelihood, float] | None:
    """Return the likelihood and the variance of the least-squares residuals; None if the general one must serve."""
    rows, (d, p) = sample.rows, (model.dimension, model.parameter_count)
    if rows is None or (sample.design is None and sample.estimates_mean):
        return None
    shifts = components.get_identity_coefficients(p)
    if (shifts is None and not components.trees) or not (
        components.effects or d >= max(MIN_REDUCED_DIMENSION, len(rows))
    ):
        return None
    observed, weights = ~np.isnan(rows), np.ones(len(rows)) if sample.weights is None else sample.weights
    if (regression := regress_rows(sample)) is None:
        return None
    values, origin, basis, squares = regression
    if components.effects:
        assert shifts is not None
        blocks = _reduce_effects(sample, components, shifts, values, observed, weights)
    else:
        blocks = list(_reduce_patterns(sample, model, components, values, observed, weights))
    if not blocks or any(block is None for block in blocks):
        return None
    likelihood = ComponentLikelihood(model, blocks, float(weights.sum()), sample.reml, origin, basis)  # type: ignore[arg-type]
    return likelihood, squares / (sample.value_count or 1)


def _reduce_patterns(
    sample: Sample, model: CovarianceModel, components: Components, values: Array, observed: Array, weights: Array
) -> Iterator[OperatorBlock | None]:
    """Yield a block for each set of rows with equal missing values and diagonals; None if it has only one value."""
    assert sample.row_indices is not None
    keys, p = np.packbits(observed, axis=1), model.parameter_count
    if model.row_index is not None:
        keys = np.column_stack([keys, model.row_index[sample.row_indices]])
    first_rows, patterns = group_rows(keys)
    for pattern, first in enumerate(first_rows):
        mask, members = observed[first], patterns == pattern
        block_values, weight = values[members][:, mask], float(weights[members].sum())
        if (count := block_values.shape[1]) < 2:
            yield None
        elif components.trees:
            index, tree = components.trees[0]
            children, edge_lengths, level_ends = tree.select_leaves(mask)
            lengths = np.zeros((len(edge_lengths), p + 1))
            lengths[:, index] = edge_lengths
            for index, diagonal in components.diagonals:
                lengths[:count, index] += diagonal[sample.row_indices[first] % len(diagonal), mask]
            yield OperatorBlock(TreeCovariance(children, lengths, level_ends), block_values, weight)
        else:
            index, matrix = components.matrices[0]
            size = 3.0 * (pattern + 1) * matrix.nbytes
            check_memory(size, f"{pattern + 1} patterns of {count} values", "fit the rows one by one")
            coefficients = np.array([np.arange(p + 1) == index, components.get_identity_coefficients(p)], float)
            operator = ShiftedMatrix(matrix if mask.all() else matrix[np.ix_(mask, mask)], coefficients)
            yield OperatorBlock(operator, operator.rotate(block_values), weight)


def _reduce_effects(
    sample: Sample, components: Components, shifts: Array, values: Array, observed: Array, weights: Array
) -> list[OperatorBlock | None]:
    """Rotate each row by the QR factorization of its Z, which leaves it r values with the covariance R G Rᴴ + σ²I.

    All other rotated values are independent with variance σ², and are compressed into a few more rows with R = 0.
    """
    (n, d, c), p, terms = values.shape, len(shifts) - 1, components.effects
    r = sum(term.effects.dimension for _, term in terms)
    size = WORKING_COPIES * values.itemsize * n * r * max((p + 1) * max(r, c), d)
    if r > d or not shifts.any() or size > get_memory_limit():
        return []
    stacks = [t.loadings if t.row_index is None else t.loadings[t.row_index[sample.row_indices]] for _, t in terms]
    vectors, factors = _orthonormalize(np.concatenate([(z * observed[..., None]).mT for z in stacks], axis=1))
    rotated = vectors.conj() @ values
    remainder = (values - vectors.mT @ rotated).reshape(-1, c)
    remainder = linalg.qr(remainder, mode="r", check_finite=False)[0][:c]
    # Without a remainder, σ² may be 0 at the optimum, which this form cannot represent.
    if len(remainder) < c or not abs(remainder[-1, -1]) > DEPENDENT * np.linalg.norm(values[..., -1]):
        return []
    extra_count = -(-c // r)
    padded = np.zeros((extra_count * r, c), values.dtype)
    padded[:c] = remainder
    basis, start = np.zeros((p + 1, n + extra_count, r, r), values.dtype), 0
    basis += shifts[:, None, None, None] * np.eye(r)
    for part, term in terms:
        factor = factors[:, :, start : (start := start + term.effects.dimension)]
        basis[part, :n] += factor @ term.effects.compute_dense_basis()[:, None] @ conjugate_transpose(factor)
        if term.has_offset:
            basis[p, :n] += factor @ term.effects.offset @ conjugate_transpose(factor)
    # A row with fewer than r independent values has been padded, so its share of this weight is negative.
    extra_weight = weights @ (observed.sum(axis=1) - r) / (extra_count * r)
    operator = SmallMatrices(basis, np.append(weights, np.full(extra_count, extra_weight)))
    return [OperatorBlock(operator, np.concatenate([rotated, padded.reshape(extra_count, r, c)]), 1.0, factors)]


def _orthonormalize(columns: Array) -> tuple[Array, Array]:
    """Return Qᵀ (n, r, d) and R (n, r, r) with Z = QR, for Zᵀ in `columns`. A dependent column of Q is zero."""
    n, r, _ = columns.shape
    vectors, factors = np.zeros_like(columns), np.zeros((n, r, r), columns.dtype)
    original_norms = np.sqrt(np.vecdot(columns, columns).real)
    for index in range(r):
        column, earlier = columns[:, index], vectors[:, :index]
        for _ in range(2 if index else 0):  # the second Gram-Schmidt pass restores orthogonality
            coordinates = np.vecdot(earlier, column[:, None])
            column = column - (coordinates[:, None] @ earlier)[:, 0]
            factors[:, :index, index] += coordinates
        norms = np.sqrt(np.vecdot(column, column).real)
        is_independent = norms > DEPENDENT * original_norms[:, index]
        vectors[:, index] = column / np.where(is_independent, norms, np.inf)[:, None]
        factors[:, index, index] = norms * is_independent
    return vectors, factors
