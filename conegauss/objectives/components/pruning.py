"""Brownian motion on a tree plus independent noise, solved in O(d) by Felsenstein's pruning.

Given the leaves below a node, the top of its edge is estimated by a weighted mean with variance v. At a join, the
difference of the two children's means has the variance s = v₁ + v₂ and is independent of all others, so
log det V = Σ log s + log v_root. The recursion for v is the only nonlinear step. All others are sparse triangular
solves, whose cost does not depend on the depth. A shallow tree can also be swept by levels, at many θ at once.
"""

from copy import copy
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from conegauss.objectives.components.operators import (
    CovarianceOperator,
    Factorization,
    as_real_columns,
    from_real_columns,
)
from conegauss.utils.arrays import Array

# A sweep by levels pays if the tree has at most this many, plus one for this many leaves.
MAX_EXTRA_LEVELS, MIN_LEAVES_PER_LEVEL = 20, 6
MAX_SWEEP_ENTRIES = 10**7


class TreeCovariance(CovarianceOperator):
    """V = Σᵥ ℓᵥ eᵥ eᵥᵀ on a binary tree, where the edge lengths ℓ are `lengths` (2d − 1, p + 1) times (θ, 1).

    `children` and `level_ends` are those of a `BinaryTree`. Independent noise lengthens the leaves' edges.
    """

    def __init__(self, children: Array, lengths: Array, level_ends: Array) -> None:
        self.children, self.lengths, self.level_ends = children, lengths, level_ends
        self.leaf_count = len(children) + 1
        self.is_vectorized = len(level_ends) <= MAX_EXTRA_LEVELS + self.leaf_count / MIN_LEAVES_PER_LEVEL
        self.left, self.right = np.ascontiguousarray(children.T)

    def __reduce__(self) -> tuple[Any, ...]:
        return TreeCovariance, (self.children, self.lengths, self.level_ends)  # SuperLU's factors cannot be pickled

    @cached_property
    def _joins(self) -> tuple[range, list[int], list[int]]:
        return range(self.leaf_count, len(self.lengths)), self.left.tolist(), self.right.tolist()

    @cached_property
    def _pattern(self) -> sparse.csc_array:
        """Column v of I − W holds the diagonal entry and then the entry of the parent of v."""
        count = len(self.lengths)
        indices = np.repeat(np.arange(count, dtype=np.int32), 2)[:-1]
        indices[2 * self.children + 1] = np.arange(self.leaf_count, count)[:, None]
        pointers = np.minimum(2 * np.arange(count + 1, dtype=np.int32), len(indices))
        return sparse.csc_array((np.ones(len(indices)), indices, pointers), shape=(count, count))

    @cached_property
    def subtree_sums(self) -> Any:
        return self.make_accumulator(np.ones(self.children.shape))

    def make_accumulator(self, weights: Array) -> Any:
        """Return the factors of I − W, whose solve adds `weights` times the children to each node, leaves first."""
        from scipy.sparse.linalg import splu

        matrix = copy(self._pattern)
        matrix.data = matrix.data.copy()
        matrix.data[2 * self.children + 1] = -weights
        # The matrix is triangular already: no reordering, pivoting or supernodes.
        return splu(matrix, permc_spec="NATURAL", diag_pivot_thresh=0, relax=1, panel_size=1)

    def compute_grams(self, points: Array, values: Array) -> tuple[Array, Array]:
        (row_count, d, count), k = values.shape, len(points)
        if not self.is_vectorized or k * values.size > MAX_SWEEP_ENTRIES:
            return super().compute_grams(points, values)
        variances = self.lengths[:, :-1] @ points.T + self.lengths[:, -1:]
        means = np.empty((2 * d - 1, row_count * count, k), values.dtype)
        means[:d] = values.swapaxes(0, 1).reshape(d, -1, 1)
        pivots, contrasts = np.empty((d, k)), np.empty_like(means[:d])
        with np.errstate(all="ignore"):  # a singular V is marked below
            for start, end in pairwise(self.level_ends.tolist()):
                left, right, joins = self.left[start:end], self.right[start:end], slice(d + start, d + end)
                first, second, base = variances.take(left, 0), variances.take(right, 0), means.take(left, 0)
                first /= np.add(first, second, out=pivots[start:end])
                variances[joins] += first * second
                differences = np.subtract(means.take(right, 0), base, out=contrasts[start:end])
                np.add(base, first[:, None] * differences, out=means[joins])
            pivots[-1], contrasts[-1] = variances[-1], means[-1]
            log_dets = np.log(pivots).sum(axis=0)
            contrasts /= np.sqrt(pivots)[:, None]
            whitened = np.ascontiguousarray(contrasts.reshape(-1, count, k).T)
            return np.where(np.isfinite(log_dets), log_dets, np.inf), whitened.conj() @ whitened.mT

    def pad_leaves(self, values: Array) -> Array:
        """Return `values` as real columns with one row for each node, zero at the joins."""
        columns = as_real_columns(values)
        return np.concatenate([columns, np.zeros((len(self.children), columns.shape[1]))])

    def factorize(self, theta: Array) -> Factorization | None:
        variances = (self.lengths @ np.append(theta, 1.0)).tolist()
        for node, left, right in zip(*self._joins, strict=True):
            first, second = variances[left], variances[right]
            if not (total := first + second) > 0:
                return None
            variances[node] += first * second / total
        if not 0 < variances[-1] < np.inf:
            return None
        pairs = np.fromiter(variances, float, len(variances))[self.children]
        totals = pairs[:, 0] + pairs[:, 1]
        weights = pairs[:, ::-1] / totals[:, None]
        pivots = np.append(totals, variances[-1])
        return _PrunedTree(self, weights, self.make_accumulator(weights), pivots, float(np.log(pivots).sum()))


@dataclass(frozen=True, eq=False)
class _PrunedTree(Factorization):
    tree: TreeCovariance
    weights: Array  # (d − 1, 2), of the children in the mean of their parent
    weighted_means: Any
    pivots: Array  # (d,): s of each join, then v of the root
    log_det: float

    def solve(self, values: Array) -> Array:
        left, right = self.tree.left, self.tree.right
        means = self.weighted_means.solve(self.tree.pad_leaves(values))
        contrasts = (means.take(left, 0) - means.take(right, 0)) / self.pivots[:-1, None]
        means[left], means[right] = contrasts, -contrasts
        means[-1] /= self.pivots[-1]
        return from_real_columns(self.weighted_means.solve(means, "T")[: self.tree.leaf_count], values)

    def apply_basis(self, values: Array) -> Array:
        tree = self.tree
        sums, d, images = tree.subtree_sums.solve(tree.pad_leaves(values)), tree.leaf_count, []
        for lengths in tree.lengths.T[:-1]:
            image = lengths[:, None] * sums
            # Noise has no length above the leaves.
            images.append(
                from_real_columns((tree.subtree_sums.solve(image, "T") if lengths[d:].any() else image)[:d], values)
            )
        return np.stack(images, axis=2)

    def compute_traces(self) -> tuple[Array, Array]:
        """The first and minus the second derivatives of log det V, by the chain rule through v = v₁v₂/s + ℓ."""
        tree, left, right = self.tree, self.tree.left, self.tree.right
        accumulator = tree.make_accumulator(self.weights**2)
        slopes = accumulator.solve(tree.lengths[:, :-1])
        first, second = slopes.take(left, 0), slopes.take(right, 0)
        ratios = np.concatenate([first + second, slopes[-1:]]) / self.pivots[:, None]
        # The derivative of log det V with respect to v at each node, including its effect on the ancestors.
        adjoints = np.empty(len(slopes))
        adjoints[tree.children], adjoints[-1] = 1 / self.pivots[:-1, None], 1 / self.pivots[-1]
        adjoints = accumulator.solve(adjoints, "T")[tree.leaf_count :]
        differences = self.weights[:, :1] * first - self.weights[:, 1:] * second
        curvature = differences.T * (2 * adjoints / self.pivots[:-1]) @ differences
        return ratios.sum(axis=0), ratios.T @ ratios + curvature
