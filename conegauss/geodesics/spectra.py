"""Generalised eigenvalues of pairs of positive definite matrices, and the distance that they define."""

from typing import Any

import numpy as np

from conegauss.errors import InputError
from conegauss.geodesics.inputs import MatrixFactor, factor_definite, read_matrix, select_labels
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.labels import get_column_labels

# The widest ratio of eigenvalues at which singular values still give the smallest to four digits.
MAX_EIGENVALUE_RATIO = 1e24
# Logarithms of eigenvalues below this cannot be told from rounding error.
MIN_LOG_EIGENVALUE = 1e-10


class RangeError(InputError):
    """A matrix or its spectrum is past what double precision can hold."""


def compute_log_spectrum(factors: Array) -> tuple[Array, Array]:
    """μ (ascending) and Q with W Wᴴ = Q diag(exp μ) Qᴴ, for each square W in `factors`."""
    size = np.abs(factors).max(axis=(-2, -1), keepdims=True)  # taken out so that the product cannot overflow
    factors = factors / size
    values, vectors = np.linalg.eigh(factors @ conjugate_transpose(factors))
    # The product squares the condition number; where that costs digits, pay for an SVD of W itself.
    if (is_ill_conditioned := values[..., 0] < 1e-6 * values[..., -1]).any():
        left, singular, _ = np.linalg.svd(factors[is_ill_conditioned])
        check_resolvable(singular)
        values[is_ill_conditioned], vectors[is_ill_conditioned] = singular[..., ::-1] ** 2, left[..., ::-1]
    return np.log(values) + 2 * np.log(size[..., 0]), vectors


def check_resolvable(singular_values: Array) -> None:
    if (singular_values[..., -1] <= singular_values[..., 0] / np.sqrt(MAX_EIGENVALUE_RATIO)).any():
        raise RangeError(
            f"two of the matrices have generalised eigenvalues more than {MAX_EIGENVALUE_RATIO:g} times apart, which "
            "double precision cannot resolve; check that they share their units, or keep t nearer to [0, 1]"
        )


def compute_relative_spectrum(start: MatrixFactor, end: MatrixFactor) -> tuple[Array, Array]:
    """The logarithms of the eigenvalues of A⁻¹B, and the eigenvectors of B once A is whitened."""
    return compute_log_spectrum(start.inverse @ end.factor)


def exponentiate(exponents: Array) -> Array:
    """exp, for the square roots of eigenvalues, refused where their squares would leave the floats."""
    if np.abs(exponents).max(initial=0) > 330:
        raise RangeError("the covariance at this t is past the range of floats; keep t nearer to [0, 1]")
    return np.exp(exponents)


def distance(A: Any, B: Any) -> Any:
    """Return the affine-invariant distance √(Σ log² λₖ), where λ are the eigenvalues of A⁻¹B.

    Parameters
    ----------
    A, B : (..., d, d) array_like
        Positive definite, real or complex Hermitian. Stacks broadcast. Data frames are matched by label.

    Returns
    -------
    float or ndarray

    Examples
    --------
    >>> cg.distance(np.eye(2), np.diag([1, np.e])).round(6).item()
    1.0
    """
    labels = select_labels(map(get_column_labels, (A, B)))
    first, second = read_matrix(A, "A", labels, stack=True), read_matrix(B, "B", labels, stack=True)
    pairs = zip(first.shape[-3::-1], second.shape[-3::-1], strict=False)
    if first.shape[-1] != second.shape[-1] or any(a != b and 1 not in (a, b) for a, b in pairs):
        raise InputError(f"A has shape {first.shape} and B has shape {second.shape}; they must match")
    remedy = "a singular matrix is infinitely far from the rest; for low rank see WassersteinGeodesic.length"
    logs, _ = compute_relative_spectrum(factor_definite(first, "A", remedy), factor_definite(second, "B", remedy))
    return np.linalg.norm(logs, axis=-1) * (first != second).any(axis=(-2, -1))
