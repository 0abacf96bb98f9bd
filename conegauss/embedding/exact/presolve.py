"""The sparse elimination of the equalities that fix one unknown or tie two, as patterns and Toeplitz matrices do."""

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph
from scipy.sparse.linalg import splu

from conegauss.embedding.exact.problem import LoweredProblem
from conegauss.ir import Cone
from conegauss.optimize.presolve import AffineMap
from conegauss.utils.arrays import Array


class PairElimination:
    """`problem` is `original` without a spanning forest of those equalities, whose rows become 0 = 0.

    Each equality is an edge between its two unknowns, or between its one unknown and a ground node. Each tree that
    does not reach the ground leaves one unknown.
    """

    def __init__(self, original: LoweredProblem) -> None:
        form, ground = original.form, original.size
        A = form.A[: len(form.orders(Cone.ZERO))].sorted_indices()
        lengths = np.diff(A.indptr)
        rows = np.flatnonzero((lengths == 1) | (lengths == 2))
        edges = np.array(
            [A.indices[A.indptr[rows]], np.where(lengths[rows] == 2, A.indices[A.indptr[rows + 1] - 1], ground)]
        )
        edges, first = np.unique(edges, axis=1, return_index=True)
        graph = sparse.csr_array((rows[first] + 1.0, tuple(edges.astype(np.int32))), shape=(ground + 1,) * 2)
        self.original, self.rows = original, csgraph.minimum_spanning_tree(graph).data.astype(int) - 1
        labels = csgraph.connected_components(graph, directed=False)[1]
        is_free = labels[:ground] != labels[ground]
        _, first, tree_index = np.unique(labels[:ground][is_free], return_index=True, return_inverse=True)
        roots = np.flatnonzero(is_free)[first]
        self.basic = np.setdiff1d(np.arange(ground), roots)
        self.factor = splu(A[self.rows][:, self.basic].tocsc())
        origin, direction = np.zeros(ground), np.ones(ground)
        origin[self.basic] = self.factor.solve(form.b[self.rows])
        direction[self.basic] = self.factor.solve(-A[self.rows][:, roots].sum(axis=1))
        values = direction[is_free] / np.sqrt(np.bincount(tree_index, direction[is_free] ** 2))[tree_index]
        basis = sparse.csr_array((values, (np.flatnonzero(is_free), tree_index)), shape=(ground, len(roots)))
        self.mapping = AffineMap(origin, basis)
        self.problem = original.substitute(self.mapping)

    def expand_duals(self, y: Array, gradient: Array | float) -> Array:
        """Return y with the duals of the eliminated rows, which absorb the rest of `gradient`."""
        y = y.copy()
        y[self.rows] = 0
        y[self.rows] = self.factor.solve(-(gradient + y @ self.original.form.A)[self.basic], "T")
        return y
