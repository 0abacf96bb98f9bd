"""The equalities that link a user's matrix Σ to the whitened unknown X = W Σ Wᵀ.

With the Cholesky factor R = W⁻¹ of S, they are the lower triangle of W Σ = X Rᵀ. That has d³/2 coefficients, where
W Σ Wᵀ would have d⁴/12, and it determines X because R is triangular. Hermitian matrices take their real form.
"""

import warnings
from typing import Any

import numpy as np
from scipy import sparse

from conegauss.approximations import Whitening
from conegauss.embedding.libraries import AffineMatrix, Library
from conegauss.ir.triangles import triangle, unpacking
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import get_diagonal

# Clarabel and SCS rescale a row or a column by 1e4 at most; towards its square they report wrong optima.
MAX_UNKNOWN_SIZE = 1e7


def estimate_unknown_sizes(matrix: AffineMatrix, variances: Array) -> Array:
    """Return about how large the user's unknowns must be to give each variable its variance."""
    gains = np.abs(get_diagonal(matrix.linear))
    sizes = variances / np.where(gains > 0, gains, variances)
    if abs(np.log(extreme := sizes[np.abs(np.log(sizes)).argmax()])) > np.log(MAX_UNKNOWN_SIZE):
        warnings.warn(
            f"the model's unknowns must be about {extreme:.0e}, where solvers lose accuracy without reporting it; "
            "take the matrix from cg.variable(structure, S), or use cg.likelihood_loss and cg.solve",
            stacklevel=3,
        )
    return sizes


def compute_factors(whitening: Whitening, deviations: Array) -> Array:
    """Return the lower triangles of W and R for variables that are divided by `deviations`, as a (2, t) array."""
    row, column, _ = triangle(whitening.order)
    return np.array([whitening.inverse_root * deviations, whitening.root / deviations[:, None]])[:, row, column]


def build_link(
    library: Library, matrix: AffineMatrix, unknowns: Any, unit: float, factors: Any, deviations: Array, sizes: Array
) -> list[Any]:
    """Return the constraints that make `unknowns` equal `unit` times svec(X).

    `factors` are those of `compute_factors`, or two CVXPY expressions in parameters that hold them.
    """
    order, d = len(deviations), len(matrix.constant)
    entries: Array = np.arange(d * d).reshape(d, d)
    signs: Array = np.ones((d, d))
    if order > d:  # [[Re, −Im], [Im, Re]]
        has_imaginary = len(matrix.parts) - 1
        entries = np.block([[entries, imaginary := entries + has_imaginary * d * d], [imaginary, entries]])
        signs = np.kron([[1, -has_imaginary], [has_imaginary, 1]], signs)
    standardize = _select(
        entries.ravel(), (signs / np.outer(deviations, deviations)).ravel(), len(matrix.parts) * d * d
    )
    # Large unknowns have small coefficients, which a solver would ignore, so their rows are scaled up.
    row, column, _ = triangle(order)
    weights = np.resize(np.maximum(sizes, 1), order)[[row, column]].prod(axis=0) ** 0.25
    vectors, inner_maps = [library.stack(matrix.parts), unknowns], [standardize, unpacking(order) / unit]
    selections = [_select(indices, weights, order**2) for indices in (order * row + column, order * column + row)]
    if not isinstance(factors, np.ndarray):
        return _build_parametric_link(
            selections, factors, list(map(library.apply, inner_maps, vectors, strict=True)), order
        )
    identity = sparse.eye_array(order)
    W, R = (sparse.csr_array((packed, (row, column))) for packed in factors)
    left = sparse.kron(W, identity, format="csr") @ standardize
    if matrix.unknown_count <= order:  # W Σ Wᵀ is then no larger, and leaves a solver less fill-in
        half = library.apply(left, vectors[0])
        whitened = library.apply(selections[0] @ sparse.kron(identity, W, format="csr"), half)
        return [library.equate(whitened, library.apply(selections[0] @ inner_maps[1], unknowns))]
    right = selections[1] @ sparse.kron(R, identity, format="csr") @ inner_maps[1]
    return [library.equate(library.apply(selections[0] @ left, vectors[0]), library.apply(right, unknowns))]


def _build_parametric_link(selections: list[Any], factors: Any, vectors: list[Any], order: int) -> list[Any]:
    import cvxpy

    constraints, sides = [], []
    for selection, packed, vector in zip(selections, factors, vectors, strict=True):
        if vector.parameters():  # a product of two parameters would not be DPP
            constraints.append(vector == (vector := cvxpy.Variable(vector.shape)))
        product = cvxpy.vec_to_upper_tri(packed).T @ cvxpy.reshape(vector, (order, order), "C")
        sides.append(selection @ cvxpy.vec(product, "C"))
    return [*constraints, sides[0] == sides[1]]


def _select(indices: Array, weights: Array, length: int) -> sparse.csr_array:
    """Return the map v ↦ `weights * v[indices]`."""
    return sparse.csr_array((weights, indices, np.arange(len(indices) + 1)), shape=(len(indices), length))
