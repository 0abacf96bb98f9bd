"""Linear algebra. The Cholesky routines call LAPACK directly: a failure is a value, and a small call is cheap."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
from scipy import sparse
from scipy.linalg import lapack, solve_triangular

from conegauss.utils.arrays import Array, conjugate_transpose, group_rows

type Operator = Callable[[Array], Array]
type Matrix = Array | sparse.csr_array

# From this order on, LAPACK's triangular product is faster than a general one.
MIN_TRIANGULAR_PRODUCT_ORDER = 100


def try_cholesky(matrix: Array) -> Array | None:
    """Return the lower factor of a Hermitian matrix, or None if it is not positive definite."""
    potrf = lapack.zpotrf if matrix.dtype.kind == "c" else lapack.dpotrf
    # LAPACK is column-major, so the transpose goes in without being rearranged.
    upper, failed = potrf(matrix.T)
    # NaN passes LAPACK's own test, but spreads to the last pivot.
    return None if failed or (upper.size and not upper.item(-1).real < np.inf) else upper.T


def solve_cholesky(factor: Array, right: Array) -> Array:
    """Solve `factor @ factor.T @ x = right` for a real lower factor."""
    return lapack.dpotrs(factor.T, right)[0]


def solve_definite_stack(matrices: Array, right: Array) -> tuple[Array, Array, list[int]]:
    """Solve real symmetric systems, (k, p, p) with (k, p).

    Return the solutions, the lower Cholesky factors, and the indices of the matrices that are not positive definite,
    whose solutions are NaN.
    """
    factors, solutions, posv = matrices.copy(), right.copy(), lapack.dposv
    # LAPACK is column-major, so it works in place on the transposes. The flags are lower=0, and overwrite=1 twice.
    codes = [posv(matrix, vector, 0, 1, 1)[2] for matrix, vector in zip(factors.mT, solutions, strict=True)]
    if failures := [index for index, code in enumerate(codes) if code]:
        solutions[failures] = np.nan
    factors *= _make_lower_mask(matrices.shape[-1])
    return solutions, factors, failures


def check_definite_stack(matrices: Array) -> Array:
    """Return which of a contiguous stack of real symmetric `matrices` are positive definite. It overwrites them."""
    potrf = lapack.dpotrf  # the flags are lower=1, clean=0 and overwrite=1
    return np.array([not potrf(matrix, 1, 0, 1)[1] for matrix in matrices.mT])


@lru_cache(maxsize=8)
def _make_lower_mask(order: int) -> Array:
    return np.tri(order)


def invert_stack(matrices: Array) -> tuple[Array, Array]:
    """Return the inverses and log-determinants of a Hermitian stack; +inf marks one that is not definite.

    The stack is (k, d, d), or (k, b, d, d) for k matrices of b diagonal blocks each.
    """
    d = matrices.shape[-1]
    roots, log_dets = invert_factors(matrices)
    if d < MIN_TRIANGULAR_PRODUCT_ORDER:
        return conjugate_transpose(roots) @ roots, log_dets
    for root in roots.reshape(-1, d, d).swapaxes(1, 2):
        (lapack.zlauum if roots.dtype.kind == "c" else lapack.dlauum)(root, overwrite_c=1)
        root[range(d), range(d)] /= 2
    return roots + conjugate_transpose(roots), log_dets


def invert_factors(matrices: Array) -> tuple[Array, Array]:
    """As `invert_stack`, but return the inverses of the lower Cholesky factors; the identity where there is none."""
    d, roots = matrices.shape[-1], matrices.copy()
    potrf, trtri = (lapack.zpotrf, lapack.ztrtri) if roots.dtype.kind == "c" else (lapack.dpotrf, lapack.dtrtri)
    # LAPACK is column-major, so it works in place on the transposes.
    transposes = roots.reshape(-1, d, d).swapaxes(1, 2)
    # The arguments are lower=0, clean=1 and overwrite=1; then lower=0, unitdiag=0 and overwrite=1.
    failures = [k for k, root in enumerate(transposes) if potrf(root, 0, 1, 1)[1] or trtri(root, 0, 0, 1)[1]]
    if failures:
        transposes[failures] = np.eye(d)
    log_dets = np.log(roots.diagonal(0, -2, -1).real).reshape(len(roots), -1) @ _make_log_det_weights(
        roots[0].size // d
    )
    if failures:
        log_dets[[k * len(roots) // len(transposes) for k in failures]] = np.inf
    return roots, log_dets


@lru_cache(maxsize=32)
def _make_log_det_weights(count: int) -> Array:
    """A product with these is faster than a sum along an axis."""
    return np.full(count, -2.0)


def invert_lower(factor: Array) -> Array:
    """Return the inverse of a lower factor, real or complex: the matrix that whitens what was factorised."""
    return solve_triangular(factor, np.eye(len(factor)), lower=True, check_finite=False)


def standardize(matrix: Array, variances: Array) -> Array:
    """Return `matrix` in units where `variances` are 1."""
    root = np.sqrt(variances)
    return matrix / root[..., :, None] / root[..., None, :]


def get_diagonal(matrices: Array) -> Array:
    """Return the real diagonal of each Hermitian matrix in a stack."""
    return matrices.diagonal(axis1=-2, axis2=-1).real


def solve_lower(factor: Array, right: Array, transposed: bool = False) -> Array:
    """Solve `factor @ x = right`, or `factor.T @ x = right`, for a real lower factor."""
    return lapack.dtrtrs(factor.T, right, 0, int(not transposed))[0] if right.size else right.copy()


def split_complex(matrix: Matrix) -> tuple[Matrix, Matrix]:
    """Return the real and imaginary parts as independent matrices.

    SciPy's sparse `.real` and `.imag` are views of the data with their own index arrays. Operations such as `abs`
    sort a matrix in place, which through a view would permute only half of each complex entry.
    """
    return matrix.real.copy(), matrix.imag.copy()


def find_distinct_rows(matrix: Matrix, offset: Array | float = 0.0) -> tuple[Array, Array]:
    """Return the first index of each set of equal rows of [matrix, offset], and the set that each row belongs to."""
    if not sparse.issparse(matrix):
        return group_rows(np.column_stack([matrix, np.broadcast_to(offset, len(matrix))]) + 0.0)
    probes = np.sin(np.outer(np.arange(1, matrix.shape[1] + 1), [1.0, np.e])) + 2
    # Two generic combinations hash a row. Its sparsity pattern covers entries too small to change them.
    pattern = matrix != 0
    return group_rows(np.column_stack([matrix @ probes, pattern @ probes, np.broadcast_to(offset, matrix.shape[:1])]))


def differentiate_numerically(
    function: Operator, point: Array, steps: Array, bounds: tuple[Array, Array] | None = None
) -> Array:
    """Return the derivatives of `function`, one for each coordinate along the first axis, to second order in `steps`.

    The differences are central, or one-sided where a central one would leave the `bounds`.
    """
    sides = np.zeros(len(point)) if bounds is None else 1.0 * (point - steps < bounds[0]) - (point + steps > bounds[1])
    differences = []
    for step, side in zip(np.diag(steps), sides, strict=True):
        if side:
            near, far = function(point + side * step), function(point + 2 * side * step)
            differences.append(side * (4 * near - far - 3 * function(point)))
        else:
            differences.append(function(point + step) - function(point - step))
    return (np.array(differences).T / (2 * steps)).T
