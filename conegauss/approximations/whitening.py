"""The change of variables X = W Σ Wᴴ with W S Wᴴ = I, under which L = log det S + tr f(X)."""

import numpy as np
from scipy import linalg

from conegauss.approximations.lifting import pack_identity
from conegauss.ir.triangles import smat, svec, to_real_form, triangle_size
from conegauss.utils.arrays import Array, conjugate_transpose, symmetrize
from conegauss.utils.linalg import invert_lower


class Whitening:
    """Whitening by a positive definite S, with `L = log_det + weight * tr f(X)`.

    W is the inverse Cholesky factor, so X does not depend on the units of the variables. For complex S,
    X is the real form [[Re, −Im], [Im, Re]], which holds each eigenvalue twice; hence `weight` ½.

    A real Σ that is invariant under the reversal J of the variables is block diagonal on the even and the odd
    vectors, and has the same L for S as for (S + JSJ)/2. With `is_centrosymmetric` that mean is whitened, in that
    basis, so that X has two diagonal blocks. `orders` are those of the blocks.
    """

    def __init__(self, covariance: Array, is_centrosymmetric: bool = False) -> None:
        dimension, identity = len(covariance), np.eye(len(covariance))
        self.is_complex = np.iscomplexobj(covariance)
        self.order = 2 * dimension if self.is_complex else dimension
        self.weight, self.orders = dimension / self.order, [self.order]
        if is_centrosymmetric:
            self.orders = [(dimension + 1) // 2, dimension // 2]
            halves = [(identity + identity[::-1])[: self.orders[0]], (identity - identity[::-1])[: self.orders[1]]]
            basis = np.vstack(halves) / np.linalg.norm(np.vstack(halves), axis=1)[:, None]
            covariance = linalg.block_diag(*(half @ covariance @ half.T for half in np.split(basis, self.orders[:1])))
        self.root = np.linalg.cholesky(covariance)
        self.inverse_root = invert_lower(self.root)
        self.log_det = 2 * float(np.log(self.root.diagonal().real).sum())
        if is_centrosymmetric:
            self.root, self.inverse_root = basis.T @ self.root, self.inverse_root @ basis
        self.packed_identity = pack_identity(self.orders)

    def whiten(self, matrices: Array) -> Array:
        """(..., d, d) Hermitian -> (..., order, order) real symmetric."""
        whitened = symmetrize(self.inverse_root @ matrices @ conjugate_transpose(self.inverse_root))
        return to_real_form(whitened) if self.is_complex else whitened

    def pack(self, matrices: Array) -> Array:
        """Return svec of each diagonal block of the whitened `matrices`, concatenated."""
        whitened, order = self.whiten(matrices), self.orders[0]
        return np.concatenate([svec(whitened[..., :order, :order]), svec(whitened[..., order:, order:])], axis=-1)

    def compute_eigenvalues(self, packed: Array) -> Array:
        """Return the sorted eigenvalues of a result of `pack`."""
        blocks = np.split(packed, [triangle_size(self.orders[0])])
        return np.sort(np.concatenate([np.linalg.eigvalsh(smat(block)) for block in blocks]))
