"""Rows with missing values, a design or their own covariances, reduced to the sufficient statistics of blocks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import linalg, sparse

from conegauss.data.sample import ROUNDING, Sample
from conegauss.utils.arrays import Array, conjugate_transpose, group_rows, symmetrize
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import get_diagonal, invert_lower

# A block with fewer rows than this keeps its design uncompressed.
MIN_COMPRESSED_ROWS = 6


@dataclass(frozen=True, eq=False)
class SampleBlocks:
    """G blocks of rows that share a covariance and a pattern of missing values. Missing entries are zero throughout.

    An orthogonal transformation of a block's rows leaves the likelihood unchanged. It concentrates the design in a few
    regression rows, C in total; the other rows then have mean zero, and only their `scatter` is kept. The `responses`
    are residuals from `coefficient_origin`, and `design` is the user's times `coefficient_basis`, which makes it
    orthonormal.
    """

    total_weight: float
    weights: Array  # (G,): the total weight of the rows of each block
    observed_mask: Array  # (G, d)
    matrix_index: Array | None  # (G,): the model's matrix for each block, if it has several
    scatter: Array  # (G, d, d)
    block_index: Array  # (C,)
    responses: Array  # (C, d)
    design: Array  # (C, d, q)
    coefficient_origin: Array  # (q,)
    coefficient_basis: Array  # (q, q)
    pair_counts: Array  # (d, d): the total weight of the rows that observe each pair of variables
    pairwise_covariance: Array  # (d, d): of the least-squares residuals; not always semidefinite


class DeferredBlocks:
    """`SampleBlocks` that are built when one of their attributes is first read, since a fast likelihood needs none."""

    def __init__(self, sample: Sample, row_index: Array | None) -> None:
        self._arguments = sample, row_index

    @cached_property
    def built(self) -> SampleBlocks:
        return build_blocks(*self._arguments)

    def __getattr__(self, name: str) -> Any:
        if name not in SampleBlocks.__dataclass_fields__:
            raise AttributeError(name)
        return getattr(self.built, name)


def make_summation_matrix(index: Array, count: int) -> sparse.csr_array:
    """Return the (count, len(index)) matrix that sums the rows with equal `index`."""
    return sparse.csr_array((np.ones(len(index)), (index, np.arange(len(index)))), shape=(count, len(index)))


def build_blocks(sample: Sample, row_index: Array | None = None) -> SampleBlocks:
    """Group the rows of `sample` by their missing values and by `row_index`, the model's matrix for each."""
    assert sample.rows is not None
    present, d, q = ~np.isnan(sample.rows), sample.dimension, sample.coefficient_count
    rows, keys = np.where(present, sample.rows, 0), np.packbits(present, axis=1)
    row_index = None if row_index is None else row_index[sample.row_indices]
    row_keys = [part for part in (row_index, sample.groups) if part is not None]
    first, row_blocks = group_rows(np.column_stack([keys, *row_keys]) if row_keys else keys)
    observed_mask, counts = present[first], np.bincount(row_blocks)
    regression_count = len(first) if sample.design is None else np.minimum(counts, d * q).sum()
    check_memory(
        rows.itemsize * 8.0 * regression_count * d * (d + q),
        f"the likelihood of {len(first)} {'patterns of missing values' if row_index is None else 'covariances'} in "
        f"{d} variables",
        "fit fewer variables or coefficients, or drop the rows with rare patterns",
    )
    order, ends = np.argsort(row_blocks, kind="stable"), counts.cumsum()
    members = {block: order[ends[block] - counts[block] : ends[block]] for block in np.flatnonzero(counts > 1).tolist()}
    weights, row_roots = counts.astype(float), np.ones((1, 1))
    if sample.weights is not None:
        weights, row_roots = np.bincount(row_blocks, sample.weights), np.sqrt(sample.weights)[:, None]
        rows = rows * row_roots
    scatter = np.zeros((len(first), d, d), rows.dtype)
    if sample.design is None:
        means = make_summation_matrix(row_blocks, len(first)) @ (rows * row_roots) / weights[:, None]
        deviations, roots = rows - means[row_blocks] * row_roots, np.sqrt(weights)[:, None]
        for block, indices in members.items():
            scatter[block] = deviations[indices].T @ deviations[indices].conj()
        groups, variables = np.nonzero(sample.free_means)
        is_own = (np.zeros((1, 1)) if sample.groups is None else sample.groups[first, None]) == groups
        block_index, responses = np.arange(len(first)), means * roots
        design = (observed_mask * roots)[..., None] * np.eye(d)[:, variables] * is_own[:, None]
    else:
        design = sample.design if sample.weights is None else sample.design * row_roots[:, :, None]
        block_index, responses, design = _compress_rows(rows, design, row_blocks, members, scatter)
    origin, basis = _fit_mean(sample, responses, design)
    responses = responses - design @ origin
    residual_squares = get_diagonal(scatter).sum(axis=0) + np.vecdot(responses.T, responses.T).real
    # Where the mean fits exactly, rounding error must not pass for a variance.
    varies = residual_squares > ROUNDING * np.vecdot(rows.T, rows.T).real
    responses, scatter = responses * varies, scatter * np.outer(varies, varies)
    pair_counts = observed_mask.T * weights @ observed_mask
    return SampleBlocks(
        total_weight=sample.n or len(rows),
        weights=weights,
        observed_mask=observed_mask,
        matrix_index=None if row_index is None else row_index[first],
        scatter=scatter,
        block_index=block_index,
        responses=responses,
        design=design @ basis,
        coefficient_origin=origin,
        coefficient_basis=basis,
        pair_counts=pair_counts,
        pairwise_covariance=symmetrize(scatter.sum(axis=0) + responses.T @ responses.conj())
        / np.where(pair_counts > 0, pair_counts, 1),
    )


def _compress_rows(
    rows: Array, design: Array, row_blocks: Array, members: dict[int, Array], scatter: Array
) -> tuple[Array, ...]:
    """Fill in the `scatter` of each block, and return the block index, response and design of each regression row."""
    is_uncompressed, probe, parts = np.ones(len(rows), bool), np.cos(np.arange(len(rows)) ** 1.5)[:, None], []
    for block, indices in members.items():
        if len(indices) < MIN_COMPRESSED_ROWS:
            continue
        columns = design[indices].reshape(len(indices), -1)
        # Most columns repeat at every visit or are zero. A generic combination of the rows hashes them.
        hashes, distinct = np.unique((probe[: len(indices)] * columns).sum(axis=0), return_index=True)
        if len(distinct := distinct[hashes != 0]) < len(indices):
            rotation = conjugate_transpose(np.linalg.qr(columns[:, distinct])[0])
            responses = rotation @ rows[indices]
            deviations = rows[indices] - conjugate_transpose(rotation) @ responses
            # Projecting twice removes the rounding error that a large mean leaves in the design's span.
            deviations -= conjugate_transpose(rotation) @ (correction := rotation @ deviations)
            scatter[block], is_uncompressed[indices] = deviations.T @ deviations.conj(), False
            block_design = (rotation @ columns).reshape(len(rotation), *design.shape[1:])
            parts.append((np.full(len(rotation), block), responses + correction, block_design))
    parts.append((row_blocks[is_uncompressed], rows[is_uncompressed], design[is_uncompressed]))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _fit_mean(sample: Sample, responses: Array, design: Array) -> tuple[Array, Array]:
    """Return the least-squares coefficients, and the basis in which the design, of full rank, is orthonormal."""
    deviations = np.sqrt(sample.variances)
    targets = (responses / deviations).ravel()
    scaled = (design / deviations[:, None]).reshape(len(targets), design.shape[2])
    if sample.design is not None:
        return solve_least_squares(scaled, targets)
    # Each mean has a column of its own, so the columns are orthogonal.
    norms = np.linalg.norm(scaled, axis=0)
    return targets @ scaled / norms**2, np.diag(1 / norms)


def solve_least_squares(design: Array, targets: Array) -> tuple[Array, Array]:
    """Return the coefficients for an (N, q) `design` of full rank, and a basis in which it is orthonormal."""
    if not (q := design.shape[1]):
        return np.empty(0), np.empty((0, 0))
    augmented = np.empty((len(design), q + 1), np.result_type(design, targets), "F")
    augmented[:, :q], augmented[:, q] = design, targets
    upper = linalg.qr(augmented, overwrite_a=True, mode="raw", check_finite=False)[1]
    basis = conjugate_transpose(invert_lower(conjugate_transpose(upper[:q, :q])))
    return basis @ upper[:q, q], basis
