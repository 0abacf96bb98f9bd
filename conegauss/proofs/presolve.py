"""Changes of variables that prepare a likelihood for the bounds. Each changes L only by a constant."""

from dataclasses import replace

import numpy as np

from conegauss.data.blocks import SampleBlocks
from conegauss.proofs.likelihood import ROUNDING_FACTOR, AffineLikelihood, BlockStack, combine, decompose
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.linalg import get_diagonal, standardize

# A matrix is whitened only if its least eigenvalue is at least this fraction of its largest.
MIN_WHITENED_RATIO = 1e-10
# Entries below this fraction of their matrix's norm count as rounding error when a block is split.
SPLIT_TOLERANCE = 1e-12


def _make_stack(basis: Array, weights: Array, scatter: Array, cells: Array, cell_blocks: Array) -> BlockStack:
    errors = ROUNDING_FACTOR * basis.shape[-1] * np.linalg.norm(basis, axis=(2, 3))
    return BlockStack(basis, weights, scatter, cells, cell_blocks, errors)


def build_sample_likelihood(basis: Array, covariance: Array, variances: Array) -> AffineLikelihood:
    """Return the likelihood of one sample `covariance`, in units of `variances`. `basis` is (1 + p, d, d)."""
    basis, scatter = standardize(basis, variances)[:, None], standardize(covariance, variances)[None]
    return AffineLikelihood(
        (_make_stack(basis, np.ones(1), scatter, np.empty((0, len(variances), 1)), np.empty(0, int)),)
    )


def _absorb_cells(scatter: Array, cells: Array, cell_blocks: Array) -> tuple[Array, Array]:
    """Add to `scatter` the combinations of each block's cells that have no design, and return the other cells."""
    counts = np.bincount(cell_blocks, minlength=len(scatter))
    is_single = counts[cell_blocks] == 1
    parts = [(cells[is_single], cell_blocks[is_single])]
    members = np.split(np.argsort(cell_blocks, kind="stable"), counts.cumsum()[:-1])
    for block in np.flatnonzero(counts > 1):
        rows = cells[members[block]]
        left, values, _ = np.linalg.svd(rows[..., :-1].reshape(len(rows), -1), full_matrices=False)
        left = left[:, values > SPLIT_TOLERANCE * values[0]]
        kept = combine(conjugate_transpose(left), rows) if left.size else rows[:0]
        residuals = rows[..., -1] - left @ kept[..., -1]
        scatter[block] += residuals.T @ residuals.conj()
        parts.append((kept, np.full(len(kept), block)))
    return np.concatenate([part[0] for part in parts]), np.concatenate([part[1] for part in parts])


def build_block_likelihood(basis: Array, blocks: SampleBlocks, reml: bool, variances: Array) -> AffineLikelihood:
    """Return the likelihood of `blocks`, in units of `variances`. `basis` is (1 + p, d, d) or (1 + p, m, d, d)."""
    basis = standardize(basis, variances).reshape(len(basis), -1, *basis.shape[-2:])
    matrix_index = np.zeros(len(blocks.weights), int) if blocks.matrix_index is None else blocks.matrix_index
    scatter, cell_blocks = standardize(blocks.scatter, variances), blocks.block_index
    cells = np.dstack([blocks.design, blocks.responses]) / np.sqrt(variances)[:, None]
    if cells.shape[2] == 1:  # the mean is known
        np.add.at(scatter, cell_blocks, cells @ conjugate_transpose(cells))
        cells, cell_blocks = cells[:0], cell_blocks[:0]
    cells, cell_blocks = _absorb_cells(scatter, cells, cell_blocks)
    orders, stacks = blocks.observed_mask.sum(axis=1) * (blocks.weights > 0), []
    for order in np.unique(orders[orders > 0]):
        members, is_member = np.flatnonzero(orders == order), orders[cell_blocks] == order
        observed = np.nonzero(blocks.observed_mask[members])[1].reshape(len(members), order)
        rows, columns, positions = (
            observed[:, :, None],
            observed[:, None],
            np.searchsorted(members, cell_blocks[is_member]),
        )
        stacks.append(
            _make_stack(
                basis[:, matrix_index[members, None, None], rows, columns],
                blocks.weights[members] / blocks.total_weight,
                scatter[members[:, None, None], rows, columns] / blocks.weights[members, None, None],
                np.take_along_axis(cells[is_member], rows[positions], axis=1) / np.sqrt(blocks.total_weight),
                positions,
            )
        )
    is_nested = (
        basis.shape[1] == len(stacks[-1].weights) == 1 and stacks[-1].order == blocks.observed_mask.any(axis=0).sum()
    )
    reml_factor = reml / blocks.total_weight if len(cells) else 0.0
    return AffineLikelihood(tuple(stacks), reml_factor, complete_order=stacks[-1].order * int(is_nested))


def take_contrasts(likelihood: AffineLikelihood) -> AffineLikelihood:
    """REML for one row is the likelihood of its components orthogonal to the design; other cases are unchanged."""
    stack = likelihood.stacks[0]
    if not (likelihood.reml_factor == 1 and len(likelihood.stacks) == len(stack.weights) == len(stack.cells) == 1):
        return likelihood
    design = stack.cells[0, :, :-1]
    stack = stack.transform(np.linalg.qr(design, mode="complete")[0][None, :, design.shape[1] :])
    response = stack.cells[:, :, -1:]
    scatter = stack.scatter + response @ conjugate_transpose(response)
    return AffineLikelihood((replace(stack, scatter=scatter, cells=response[:0], cell_blocks=stack.cell_blocks[:0]),))


def whiten_blocks(likelihood: AffineLikelihood, matrices: list[Array]) -> AffineLikelihood | None:
    """Return the likelihood in variables where each stack's (m, d, d) `matrices` are I; None if one is singular."""
    stacks, condition = [], 1.0
    for stack, matrix in zip(likelihood.stacks, matrices, strict=True):
        values, vectors = decompose(matrix)
        if not (values[:, 0] > MIN_WHITENED_RATIO * values[:, -1]).all():
            return None
        stacks.append(stack.transform(vectors / np.sqrt(values)[:, None], 1 / values[:, 0]))
        condition = max(condition, (values[:, -1] / values[:, 0]).max())
    return replace(likelihood, stacks=tuple(stacks), condition=condition * likelihood.condition)


def whiten_by_scatter(likelihood: AffineLikelihood) -> AffineLikelihood | None:
    """Return the likelihood in variables where every S_b is I, or None if one is singular."""
    whitened = whiten_blocks(likelihood, [stack.scatter for stack in likelihood.stacks])  # type: ignore[misc]
    return whitened and replace(whitened, stacks=tuple(replace(stack, scatter=None) for stack in whitened.stacks))


def _select_variables(stack: BlockStack, part: slice) -> BlockStack:
    assert stack.scatter is not None
    basis, scatter = stack.basis[..., part, part], stack.scatter[:, part, part]
    return replace(stack, basis=np.ascontiguousarray(basis), scatter=scatter, cells=stack.cells[:, part])


def _split_into_scalars(stack: BlockStack) -> BlockStack:
    """Return one block for each variable of a stack with diagonal basis matrices."""
    assert stack.scatter is not None
    d = stack.order
    return BlockStack(
        get_diagonal(stack.basis).reshape(len(stack.basis), -1, 1, 1),
        stack.weights.repeat(d),
        get_diagonal(stack.scatter).reshape(-1, 1, 1),
        stack.cells.reshape(-1, 1, stack.cells.shape[2]),
        (d * stack.cell_blocks[:, None] + np.arange(d)).ravel(),
        stack.errors.repeat(d, axis=1),
    )


def _merge_scalars(stacks: list[BlockStack], coefficients: Array) -> BlockStack:
    """Return one block for scalar blocks that all have the variance `coefficients` @ y."""
    weight, cells = sum(stack.weights.sum() for stack in stacks), np.vstack([stack.cells[:, 0] for stack in stacks])
    total = np.sum([stack.weights @ stack.scatter.ravel() for stack in stacks if stack.scatter is not None])
    cells = np.linalg.qr(cells, mode="r") if len(cells) else cells
    if len(cells) == cells.shape[1]:  # the last row has no design
        total, cells = total + abs(cells[-1, -1]) ** 2, cells[:-1]
    basis, scatter = coefficients.reshape(-1, 1, 1, 1), np.full((1, 1, 1), total / weight)
    return _make_stack(basis, np.full(1, weight), scatter, cells[:, None], np.zeros(len(cells), int))


def split_blocks(likelihood: AffineLikelihood, floor: Array, interior: Array) -> tuple[AffineLikelihood, list[Array]]:
    """Split the blocks of Σ = (`floor` @ y) I + M(y), where every M has its range in that of M(`interior`).

    The complement of that range becomes one scalar block, and matrices M that commute become scalars too. The second
    result marks, for each stack, the (m, d) variables on which every M vanishes.
    """
    stacks, masks, complements = [], [], []
    for stack in likelihood.stacks:
        identity = floor[:, None, None, None] * np.eye(stack.order)
        stack = stack.transform(decompose(combine(interior[None], stack.basis - identity)[0])[1])
        magnitudes = np.abs(stack.basis - identity)
        is_zero = (magnitudes <= SPLIT_TOLERANCE * np.linalg.norm(stack.basis, axis=(2, 3), keepdims=True)).all(axis=0)
        is_null = is_zero.all(axis=2)
        stack = replace(stack, errors=stack.errors + np.linalg.norm(magnitudes * is_zero, axis=(2, 3)))
        null_count = int(np.append(is_null.all(axis=0), False).argmin())
        if null_count:
            complements.append(_split_into_scalars(_select_variables(stack, slice(null_count))))
        if null_count < stack.order:
            stack, mask = _select_variables(stack, slice(null_count, None)), is_null[:, null_count:]
            if (is_zero | np.eye(len(is_zero[0]), dtype=bool)).all():
                stack, mask = _split_into_scalars(stack), mask.reshape(-1, 1)
            stacks.append(stack)
            masks.append(mask)
    if complements:
        stacks.append(_merge_scalars(complements, floor))
        masks.append(np.ones((1, 1), bool))
    return replace(likelihood, stacks=tuple(stacks), complete_order=0), masks
