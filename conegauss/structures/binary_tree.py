"""A rooted tree with edge lengths as arrays of binary joins, the form in which it is pruned."""

from typing import NamedTuple

import numpy as np

from conegauss.utils.arrays import Array


class BinaryTree(NamedTuple):
    """Nodes 0 to d − 1 are the leaves, and node d + j joins the pair `children[j]`. `lengths` is (2d − 1,).

    The joins are sorted by their height above the leaves, and those of height k end at `level_ends[k]`.
    """

    children: Array
    lengths: Array
    level_ends: Array

    def reorder_leaves(self, order: Array) -> BinaryTree:
        """Return the tree whose leaf i is leaf `order[i]` of this one."""
        old_indices = np.concatenate([order, np.arange(len(order), len(self.lengths))])
        new_indices = np.empty_like(old_indices)
        new_indices[old_indices] = np.arange(len(old_indices))
        return BinaryTree(new_indices[self.children], self.lengths[old_indices], self.level_ends)


def restrict_tree(parents: Array, lengths: Array, leaf_nodes: Array) -> BinaryTree:
    """Return the binary tree that spans `leaf_nodes`, for `parents` in preorder. Polytomies get edges of length 0."""
    d = count = len(leaf_nodes)
    initial = np.full(len(parents) + 1, -1)
    initial[leaf_nodes] = np.arange(d)
    # The last entry stands for the parent of the root, which has the index −1.
    subtrees, pairs, heights = initial.tolist(), [0] * (2 * d - 2), [0] * (2 * d - 1)
    for node, parent in zip(range(len(parents) - 1, -1, -1), parents[::-1].tolist(), strict=True):
        subtree, sibling = subtrees[node], subtrees[parent]
        if subtree < 0:
            continue
        if sibling >= 0:
            pairs[2 * (count - d)], pairs[2 * (count - d) + 1] = sibling, subtree
            heights[count] = 1 + max(heights[sibling], heights[subtree])
            subtree, count = count, count + 1
        subtrees[parent] = subtree
    join_heights = np.array(heights[d:], np.intp)
    order, new_indices = np.argsort(join_heights, kind="stable"), np.arange(2 * d - 1)
    new_indices[d + order] = np.arange(d, 2 * d - 1)
    owners = np.array(subtrees[:-1])
    edge_lengths = np.bincount(new_indices[owners[owners >= 0]], lengths[owners >= 0], 2 * d - 1)
    children = new_indices[np.array(pairs, np.intp).reshape(-1, 2)[order]]
    return BinaryTree(children, edge_lengths, np.bincount(join_heights).cumsum())
