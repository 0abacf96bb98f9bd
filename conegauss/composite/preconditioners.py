"""Approximate inverses of the augmented Lagrangian's Hessian, for models whose parameters are entries of Σ.

On all entries the Fisher matrix has the inverse R ↦ ΣRΣ. With an LMI on Σ, the Fisher matrix and the LMI's Hessian are
both diagonal in the LMI's eigenbasis. Entries that are held, by the structure, a bound or a stiff term, are eliminated
exactly if they are few. If they are many, Σ⁻¹ is shrunk towards its diagonal, which is what remains if most are held.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike
from scipy import linalg, sparse

from conegauss.composite.projections import SpectralProjection
from conegauss.structures.entries import EntryModel
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.linalg import Operator, get_diagonal, invert_stack, try_cholesky

# The held entries that are eliminated exactly, for each variable: the first number while that makes at most
# `MAX_SMALL_GRAM_ORDER`, and then the second, since their Gram matrix is stored.
MAX_ELIMINATED_PER_VARIABLE, MAX_SMALL_GRAM_ORDER = (6, 3), 3000
# If more than this fraction of the entries is held, the diagonal is the better preconditioner for its cost.
MAX_HELD_FRACTION = 0.5
# Products are in single precision, at twice the speed, below this bound on the condition number of Σ, if its norm and
# that of its inverse are below the second number.
MAX_SINGLE_CONDITION, MAX_SINGLE_NORM = 3e4, 1e8
GRAM_CHUNK_ENTRIES, GRAM_RIDGE = 50_000, 1e-12
RIDGES = (0.0, *(10.0**exponent for exponent in range(-14, 3, 2)))


def factor_with_ridge(matrix: Array) -> Array:
    """Return the Cholesky factor of a semidefinite matrix, with the least of `RIDGES` on its diagonal that works."""
    diagonal = np.abs(get_diagonal(matrix))
    diagonal = np.where(diagonal > 0, diagonal, 1.0)
    for ridge in RIDGES:
        if (factor := try_cholesky(matrix + np.diag(ridge * diagonal) if ridge else matrix)) is not None:
            return factor
    raise np.linalg.LinAlgError("the metric is not finite")


def _invert(matrix: Array) -> Array:
    inverses, log_dets = invert_stack(matrix[None])
    return inverses[0] if log_dets[0] < np.inf else np.diag(1 / np.abs(get_diagonal(matrix))).astype(matrix.dtype)


class EntryCoordinates:
    """The parameters of `model` among those of the unstructured model, `full`."""

    def __init__(self, model: EntryModel) -> None:
        self.model, self.full, self.positions = model, model, slice(None)
        if not model.is_unstructured:
            self.full = EntryModel(np.ones_like(model.free), model.labels, model.is_complex)
            self.positions = np.flatnonzero(model.free.ravel()[self.full.flat_indices])  # type: ignore[assignment]
        self.multiplicity = 2 * np.abs(self.full.weights)

    def can_eliminate(self, held_count: int) -> bool:
        small, large = (count * self.full.dimension for count in MAX_ELIMINATED_PER_VARIABLE)
        return held_count <= min(small, max(large, MAX_SMALL_GRAM_ORDER), MAX_HELD_FRACTION * self.full.parameter_count)

    def build_matrix(self, gradient: Array) -> Array:
        """Return the Hermitian R whose inner product with each basis matrix of `full` is `gradient`."""
        return self.full.apply(gradient / self.multiplicity)

    def read_entries(self, matrix: Array) -> Array:
        """Return the parameters of `full` at a Hermitian matrix."""
        return self.full.apply_adjoint(matrix) / self.multiplicity

    def embed(self, values: Array, fill: float) -> Array:
        if self.full is self.model:
            return values
        embedded = np.full(self.full.parameter_count, fill)
        embedded[self.positions] = values
        return embedded

    def compute_gram(self, matrix: Array, held: Array) -> Array:
        """Return the lower triangle of the `held` block of R ↦ PRP, as a map from gradients to steps."""
        rows, columns = (index[held] for index in self.full.indices)
        phases = np.sign(self.full.weights[held])
        left, right = matrix[:, rows] * phases, matrix[:, columns].conj()
        gram, step = np.zeros((len(held),) * 2), max(GRAM_CHUNK_ENTRIES // len(held), 1)
        for start in range(0, len(held), step):
            part, end = slice(start, start + step), start + step
            i, j, phase = rows[part], columns[part], phases[part, None]
            block = left[i, :end] * right[j, :end] * phase.conj()
            block += left[j, :end] * right[i, :end] * phase
            gram[part, :end] = block.real / 2
        return gram

    def make_restricted_inverse(self, matrix: Array, held: Array, compliance: Array, dtype: DTypeLike) -> Operator:
        """Return R ↦ P(R − Λ)P, with Λ on the `held` entries such that the result there is `compliance` times Λ."""
        gram = self.compute_gram(matrix, held) if len(held) else np.ones((1, 1))
        gram[np.diag_indices(len(held))] = gram.diagonal()[: len(held)] * (1 + GRAM_RIDGE) + compliance
        factor, failure = linalg.lapack.dpotrf(gram.T, overwrite_a=True, clean=False)
        matrix = matrix.astype(dtype, copy=False)
        if failure or not len(held):
            return lambda right: matrix @ right @ matrix
        rows, columns = (index[held] for index in self.full.indices)
        phases, left = np.sign(self.full.weights[held]), matrix[rows]
        indices = np.concatenate([rows, columns]), np.concatenate([columns, rows])

        def solve(right: Array) -> Array:
            half = matrix @ right
            entries = np.vecdot(half[columns], left) * phases.conj()
            reactions = linalg.lapack.dpotrs(factor, entries.real)[0] * phases / 2
            correction = sparse.coo_array(
                (np.concatenate([reactions, reactions.conj()], dtype=dtype), indices), matrix.shape
            )
            return matrix @ (conjugate_transpose(half) - correction @ matrix)

        return solve


class EntryPreconditioner:
    """At one `covariance`. `spectral_terms` are the augmented terms in all of Σ, each with the coefficient of Σ."""

    def __init__(
        self,
        coordinates: EntryCoordinates,
        covariance: Array,
        spectral_terms: Sequence[tuple[SpectralProjection, float]],
    ) -> None:
        self.coordinates, self.covariance, self.spectral_terms = coordinates, covariance, spectral_terms
        self.precision, self.dtype = _invert(covariance), covariance.dtype
        norms = [float(np.linalg.norm(matrix)) for matrix in (covariance, self.precision)]
        if norms[0] * norms[1] < MAX_SINGLE_CONDITION and max(norms) < MAX_SINGLE_NORM:
            self.dtype = np.dtype(np.complex64 if coordinates.model.is_complex else np.float32)

    @cached_property
    def fisher_diagonal(self) -> Array:
        model, diagonal = self.coordinates.model, get_diagonal(self.precision)
        entries = self.precision.ravel()[model.flat_indices] * model.weights.conj()
        products = diagonal[model.indices[0]] * diagonal[model.indices[1]] * np.abs(model.weights) ** 2
        return 2 * (products + (entries * entries).real)

    def make_inverse(self, is_free: Array, stiffness: Array, diagonal: Array) -> Operator:
        """`stiffness` is the diagonal curvature of the other terms, and `diagonal` that of the whole Hessian."""
        coordinates, full = self.coordinates, self.coordinates.full
        is_stiff = stiffness > self.fisher_diagonal / 2
        compliance = np.where(is_free, np.divide(1, stiffness, where=is_stiff, out=np.full(len(is_free), np.inf)), 0)
        compliance = coordinates.embed(compliance, 0.0)
        held = np.flatnonzero(compliance < np.inf)
        fraction = len(held) / full.parameter_count
        if fraction > MAX_HELD_FRACTION:
            return lambda gradient: gradient / diagonal
        matrix, precision = self.covariance, self.precision
        if self.spectral_terms or not coordinates.can_eliminate(len(held)):
            precision = (1 - fraction**2) * precision + np.diag(fraction**2 * get_diagonal(precision))
            held = held[full.indices[0][held] == full.indices[1][held]]
            matrix = matrix if self.spectral_terms else _invert(precision)
        if self.spectral_terms:
            transform = self._make_spectral_inverse(precision)
        else:
            transform = coordinates.make_restricted_inverse(matrix, held, compliance[held], self.dtype)
        return lambda gradient: coordinates.read_entries(
            transform(coordinates.build_matrix(coordinates.embed(gradient, 0.0)).astype(self.dtype, copy=False))
        )[coordinates.positions]

    def _make_spectral_inverse(self, precision: Array) -> Operator:
        """In the basis of the term with the most curvature, the other terms enter by their diagonals."""
        first, first_coefficient = max(
            self.spectral_terms, key=lambda pair: (pair[0].is_on_face, pair[0].curvatures.sum())
        )
        inverse = first.scaling.inverse
        basis = inverse @ first.vectors if np.ndim(inverse) else inverse * first.vectors  # type: ignore[operator]
        adjoint = conjugate_transpose(basis)
        diagonal = np.vecdot(basis.T, (precision @ basis).T).real
        curvatures = np.outer(diagonal, diagonal)
        for term, coefficient in self.spectral_terms:
            overlaps = None if term is first else np.abs(adjoint @ term.basis) ** 2
            curvatures += coefficient**2 * (
                term.curvatures if overlaps is None else overlaps @ term.curvatures @ overlaps.T
            )
        # On a face of the nuclear ball, the Hessian lacks the rank-one term along the signs of the eigenvalues.
        signs = np.sign(first.images) * first.is_on_face
        moves = signs / curvatures.diagonal()
        remainder = max(signs @ signs / (first.sigma * first_coefficient**2) - signs @ moves, 1e-300)
        basis = basis.astype(self.dtype, copy=False)
        adjoint = conjugate_transpose(basis)

        def solve(right: Array) -> Array:
            rotated = adjoint @ right @ basis
            correction = moves * (moves @ get_diagonal(rotated) / remainder)
            rotated /= curvatures
            rotated[np.diag_indices(len(moves))] += correction
            return basis @ rotated @ adjoint

        return solve
