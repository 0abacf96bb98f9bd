"""Brownian motion on a tree: two leaves covary by the length of the path that they share from the root."""

from collections import Counter
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from conegauss.errors import Argument, InputError
from conegauss.structures.affine import AffineModel
from conegauss.structures.base import DataLayout, Structure
from conegauss.structures.binary_tree import BinaryTree, restrict_tree
from conegauss.structures.dense import DenseModel
from conegauss.structures.newick import Topology, parse_newick
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels, format_labels, get_default_labels
from conegauss.utils.limits import check_memory
from conegauss.utils.linalg import get_diagonal

# Up to this many leaves, dense products are faster than a loop over the nodes.
MAX_DENSE_LEAVES = 96


class Tree(Structure):
    """Σ = Σᵥ θᵥ eᵥ eᵥᵀ, with θᵥ >= 0 the length of the edge above node v and eᵥ marking the leaves below it.

    Parameters
    ----------
    newick : str
        A rooted tree. Leaves are matched to the variables by name; if no variable has a leaf's exact name, the
        underscores of an unquoted name stand for spaces. The parameters follow the text, parents first.
    lengths : {"estimated", "given"}, default "estimated"
        With "given", θ is one `rate` times the edge lengths in the text, as in phylogenetic regression. A length on
        the root counts as an edge above it.

    Examples
    --------
    >>> fit = cg.fit(cov=[[3, 1], [1, 2]], labels=["a", "b"], structure=cg.Tree("(a,b);"))
    >>> {node: round(length, 6) for node, length in fit.edge_lengths.items()}
    {'root': 1.0, 'a': 2.0, 'b': 1.0}
    """

    def __init__(self, newick: str, lengths: str = "estimated") -> None:
        if not isinstance(lengths, str) or lengths not in ("estimated", "given"):
            raise InputError(f'lengths must be "estimated" or "given", not {lengths!r:.60}')
        if not isinstance(newick, str):
            raise InputError(f"Tree takes Newick text such as '((a,b),c);', not {type(newick).__name__}")
        self.newick, self.lengths = newick, lengths
        self.topology = parse_newick(newick)
        self.leaves = self.topology.leaves
        if repeated := [name for name, count in Counter(self.leaves).items() if count > 1]:
            raise InputError(f"the tree has more than one leaf named {format_labels(repeated)}; rename them")
        self._leaf_nodes = _index_leaves(self.topology)
        self._edges = _read_edges(self.topology) if lengths == "given" else None

    def bind(self, layout: DataLayout) -> AffineModel:
        labels, topology, leaf_nodes = layout.labels, self.topology, self._leaf_nodes
        if leaf_nodes.keys() != set(labels):
            topology = self._match_leaves(labels)
            leaf_nodes = _index_leaves(topology)
        nodes = np.array([leaf_nodes[label] for label in labels])
        if self._edges is not None:
            return ScaledTreeModel(topology, self._edges, nodes, layout.is_complex)
        edge_count = len(topology.parents)
        check_memory(64.0 * edge_count**2, f"a tree with {edge_count} edges", "fit its subtrees one by one")
        return TreeModel(topology, nodes, layout.is_complex)

    def _match_leaves(self, labels: Labels) -> Topology:
        variables = set(labels)
        topology = self.topology.resolve_underscores(variables)
        if (leaves := set(topology.leaves)) != variables:
            causes = []
            if unknown := [leaf for leaf in topology.leaves if leaf not in variables]:
                causes.append(f"no variable is named {format_labels(unknown)}")
            if missing := [label for label in labels if label not in leaves]:
                causes.append(f"the tree has no leaf {format_labels(missing)}")
            is_unnamed = labels == get_default_labels(len(labels))
            remedy = t"name the columns with {Argument('labels')}" if is_unnamed else t"make them agree"
            raise InputError(
                t"leaves are matched to variables by name, but {' and '.join(causes)}; {remedy}", variables=missing
            )
        return topology

    def __repr__(self) -> str:
        tree = repr(self.newick) if len(self.newick) <= 50 else f"{len(self.leaves)} leaves"
        return f"Tree({tree}{", lengths='given'" * (self.lengths == 'given')})"


def _index_leaves(topology: Topology) -> dict[str, int]:
    inner_nodes = set(topology.parents)
    return {name: node for node, name in enumerate(topology.names) if node not in inner_nodes}


def _name_edges(topology: Topology) -> Labels:
    """Return the name of the node below each edge, or else one from its first and last leaves."""
    given, children, uses, names = topology.names, topology.children, Counter(topology.names), []
    first, last = list(given), list(given)
    for node in reversed(range(len(given))):
        if children[node]:
            first[node], last[node] = first[children[node][0]], last[children[node][-1]]
    for node, name in enumerate(given):
        # A number on an inner node is a support value, not a name.
        if not children[node] or (uses[name] == 1 and name[:1].isalpha()):
            names.append(name)
        elif node == 0:
            names.append("root" if "root" not in uses else "(root)")
        else:
            names.append(f"mrca({first[node]},{last[node]})")
    return tuple(names)


class GivenEdges(NamedTuple):
    """For each node its parent, the length of its edge and its depth; the leaves, and the binary tree over them."""

    parents: Array
    lengths: Array
    depths: Array
    leaves: Array
    binary: BinaryTree


def _read_edges(topology: Topology) -> GivenEdges:
    lengths = np.array(topology.lengths)
    if (is_invalid := ~((lengths >= 0) & (lengths < 1e150))).any():
        names = np.array(_name_edges(topology))[is_invalid].tolist()
        raise InputError(
            f"lengths='given' needs a length of 0 or more on every edge, but that above {format_labels(names)} is "
            "missing, negative or too large; correct the tree, or leave out lengths= to estimate them"
        )
    if not lengths.any():
        raise InputError("every edge of the tree has length 0; leave out lengths= to estimate them")
    depths = list(topology.lengths)
    for node, parent in enumerate(topology.parents[1:], 1):
        depths[node] += depths[parent]
    parents = np.array(topology.parents)
    leaves = np.flatnonzero(np.bincount(parents[1:], minlength=len(parents)) == 0)
    return GivenEdges(parents, lengths, np.array(depths), leaves, restrict_tree(parents, lengths, leaves))


class ScaledTreeModel(DenseModel):
    """A rate times the matrix of a tree with known edge lengths. That d x d matrix is formed only on its first use."""

    has_independent_basis = True
    is_closed_under_inversion = True

    def __init__(self, topology: Topology, edges: GivenEdges, leaf_nodes: Array, is_complex: bool) -> None:
        AffineModel.__init__(self, len(leaf_nodes), 1, is_complex)
        self.topology, self.leaf_nodes, self._names = topology, leaf_nodes, ("rate",)
        self.edges, self.leaf_depths = edges, edges.depths[leaf_nodes]
        self.bounds = np.zeros(1), np.full(1, np.inf)

    @cached_property
    def matrices(self) -> Array:  # type: ignore[override]
        d, in_order = self.dimension, self.edges.leaves
        check_memory(24.0 * d * d, f"the covariance of {d} leaves", "use the fit's parameters and coefficients only")
        # In preorder, the common ancestor of two leaves is the shallowest of those of the neighbours between them.
        neighbour_depths = self.edges.depths[self.edges.parents[in_order[:-1] + 1]]
        matrix = np.diag(self.edges.depths[in_order])
        for index in range(d - 1):
            matrix[index, index + 1 :] = matrix[index + 1 :, index] = np.minimum.accumulate(neighbour_depths[index:])
        ranks = np.searchsorted(in_order, self.leaf_nodes)
        return matrix[np.ix_(ranks, ranks)].astype(self.dtype, copy=False)[None]

    @cached_property
    def _flat(self) -> Array:  # type: ignore[override]
        return self.matrices.reshape(1, -1)

    def select_leaves(self, mask: Array) -> BinaryTree:
        """Return the binary tree over the variables that `mask` selects, in their order."""
        if mask.all():
            return self.edges.binary.reorder_leaves(np.searchsorted(self.edges.leaves, self.leaf_nodes))
        return restrict_tree(self.edges.parents, self.edges.lengths, self.leaf_nodes[mask])

    def compute_scales(self, variances: Array) -> Array:
        return np.array([variances.mean() / self.leaf_depths.mean()])

    def get_edge_lengths(self, theta: Array) -> dict[str, float]:
        return dict(zip(_name_edges(self.topology), (theta[0] * self.edges.lengths).tolist(), strict=True))


class TreeModel(AffineModel):
    is_closed_under_inversion = False

    def __init__(self, topology: Topology, leaf_nodes: Array, is_complex: bool) -> None:
        d, size = len(leaf_nodes), len(topology.parents)
        super().__init__(d, size, is_complex)
        self.bounds = np.zeros(size), np.full(size, np.inf)
        self.topology = topology
        self.children = topology.children
        self.parents = np.array(topology.parents)
        self.leaf_nodes = leaf_nodes
        # In preorder a subtree is a run of nodes, from its root to `subtree_ends`.
        self.subtree_ends = list(range(1, size + 1))
        for node in reversed(range(size)):
            if self.children[node]:
                self.subtree_ends[node] = self.subtree_ends[self.children[node][-1]]
        nodes = np.arange(size)
        self.ancestor_indicators = ((nodes[:, None] <= nodes) & (nodes < np.array(self.subtree_ends)[:, None])).astype(
            float
        )
        self.leaf_indicators = np.ascontiguousarray(self.ancestor_indicators[:, self.leaf_nodes])
        # The last ancestor that two leaves share; children overwrite their parents.
        in_order = np.sort(self.leaf_nodes)
        first, last = np.searchsorted(in_order, nodes).tolist(), np.searchsorted(in_order, self.subtree_ends).tolist()
        shared = np.empty((d, d), np.intp)
        for node in range(size):
            shared[first[node] : last[node], first[node] : last[node]] = node
        rank = np.searchsorted(in_order, self.leaf_nodes)
        self.common_ancestors = shared[rank][:, rank]

    @cached_property
    def parameter_names(self) -> Labels:
        return _name_edges(self.topology)

    def get_edge_lengths(self, theta: Array) -> dict[str, float]:
        return dict(zip(self.parameter_names, theta.tolist(), strict=True))

    @cached_property
    def basis(self) -> sparse.csr_array:
        entries = float((self.leaf_indicators.sum(axis=1) ** 2).sum())
        check_memory(
            16 * entries, "the explicit basis of a tree this deep", "fit it with no constraints or approximation"
        )
        return sparse.csr_array(self.ancestor_indicators.T)[self.common_ancestors.ravel()]

    def apply(self, theta: Array) -> Array:
        return (theta @ self.ancestor_indicators).take(self.common_ancestors, axis=-1).astype(self.dtype, copy=False)

    def _sum_subtrees(self, matrices: Array) -> Array:
        """EᵀM: (..., d, k) -> (..., p, k)."""
        if self.dimension <= MAX_DENSE_LEAVES:
            return self.leaf_indicators @ matrices
        sums = np.empty((*matrices.shape[:-2], self.parameter_count, matrices.shape[-1]), matrices.dtype)
        sums[..., self.leaf_nodes, :] = matrices
        rows = list(np.moveaxis(sums, -2, 0))
        for row, children in zip(reversed(rows), reversed(self.children), strict=True):
            if children:
                np.add(rows[children[0]], rows[children[1]], out=row)
                for child in children[2:]:
                    row += rows[child]
        return sums

    def apply_adjoint(self, matrices: Array) -> Array:
        return np.einsum("...kj,kj->...k", self._sum_subtrees(matrices).real, self.leaf_indicators)

    def compute_gram(self, left: Array, right: Array) -> Array:
        """(EᵀPE) ∘ (EᵀQE), as every Bₖ has rank one."""
        first = self._sum_subtrees(self._sum_subtrees(left).swapaxes(-1, -2))
        second = first if left is right else self._sum_subtrees(self._sum_subtrees(right).swapaxes(-1, -2))
        return (first * second.conj()).real

    def compute_scales(self, variances: Array) -> Array:
        return 1 / (self.leaf_indicators @ (1 / variances))

    def find_interior_point(self, variances: Array) -> Array:
        theta = np.zeros(self.parameter_count)
        theta[self.leaf_nodes] = variances
        return theta

    def estimate_parameters(self, matrices: Array) -> Array:
        """Each node's height is the mean entry over the pairs of leaves whose last common ancestor it is."""
        shared = self.common_ancestors.ravel()
        flat = matrices.real.reshape(-1, len(shared))
        heights = np.array([np.bincount(shared, row, self.parameter_count) for row in flat]) / np.bincount(shared)
        edges = heights - np.where(self.parents < 0, 0, heights[:, self.parents])
        theta = np.maximum(edges, 0).reshape(*matrices.shape[:-2], self.parameter_count)
        theta[..., self.leaf_nodes] = np.maximum(theta[..., self.leaf_nodes], get_diagonal(matrices) / 100)
        return theta

    def find_degenerate_variables(self, covariance: Array, max_rank: int) -> Array | None:
        """Return a leaf that is always zero, or two that are always equal: the path between them can vanish."""
        variances = get_diagonal(covariance)
        if not variances.all():
            return np.flatnonzero(variances == 0)
        sums = variances[:, None] + variances
        duplicates = np.triu(sums - 2 * covariance.real <= 1e-14 * sums, 1)
        return np.argwhere(duplicates)[0] if duplicates.any() else None
