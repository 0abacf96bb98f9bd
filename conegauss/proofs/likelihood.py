"""The likelihood of an affine model as dense arrays, expanded at many points at once.

Points are homogeneous: y = (1, θ) stands for θ, and `basis[0]` is the offset. Up to a constant,

    L = Σ_b w_b (log det Σ_b + tr Σ_b⁻¹S_b) + min_β Σ_c r_cᴴ Σ_b(c)⁻¹ r_c + ε log det Σ_c X_cᴴ Σ_b(c)⁻¹ X_c,

with r_c = y_c − X_c β. The second term is the mean term; ε is 1/n under REML and 0 otherwise.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from conegauss.proofs.remainder import EPSILON
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.linalg import get_diagonal

# A matrix counts as singular if its least eigenvalue is below this fraction of its largest.
SINGULARITY_TOLERANCE = 1e-13
# A product or a factorisation of order d is taken to have a relative error of at most d times this.
ROUNDING_FACTOR = 4 * EPSILON


def decompose(matrices: Array) -> tuple[Array, Array]:
    """`np.linalg.eigh`, without its overhead on 1 x 1 matrices."""
    if matrices.shape[-1] == 1:
        return matrices[..., 0].real, np.ones_like(matrices)
    values, vectors = np.linalg.eigh(matrices)
    return values, vectors


def compute_eigenvalues(matrices: Array) -> Array:
    """`np.linalg.eigvalsh`, without its overhead on 1 x 1 matrices."""
    return matrices[..., 0].real if matrices.shape[-1] == 1 else np.linalg.eigvalsh(matrices)


def combine(coefficients: Array, matrices: Array) -> Array:
    """Return Σₖ coefficients[n, k] matrices[k] for each n."""
    return (coefficients @ matrices.reshape(len(matrices), -1)).reshape(len(coefficients), *matrices.shape[1:])


@dataclass(frozen=True, eq=False)
class BlockStack:
    """m sample blocks of order d, and their C cells. `scatter` is None where every S_b is the identity."""

    basis: Array  # (1 + p, m, d, d)
    weights: Array  # (m,)
    scatter: Array | None  # (m, d, d)
    cells: Array  # (C, d, q + 1): the columns of X_c, then y_c
    cell_blocks: Array  # (C,)
    errors: Array  # (1 + p, m): bounds on the rounding error of `basis`

    @property
    def order(self) -> int:
        return self.basis.shape[-1]

    def transform(self, congruence: Array, gains: Array | float = 1.0) -> Self:
        """Return the blocks of the variables Rᴴz, for R = `congruence` of shape (m, d, d′) and ‖R‖² <= `gains`."""
        adjoint = conjugate_transpose(congruence)
        scatter = adjoint @ (congruence if self.scatter is None else self.scatter @ congruence)
        cells = adjoint[self.cell_blocks] @ self.cells
        basis = adjoint @ self.basis @ congruence
        return replace(self, basis=basis, scatter=scatter, cells=cells, errors=2 * gains * self.errors)


class StackExpansion(NamedTuple):
    """One stack at N points. R = `whitener` has RᴴΣR = I and RᴴSR = diag(`ratios`) where Σ is positive definite."""

    eigenvalues: Array  # (N, m, d), of Σ
    whitener: Array  # (N, m, d, d)
    ratios: Array  # (N, m, d)
    directions: Array  # (N, p, m, d, d): RᴴBₖR


def _expand_stack(stack: BlockStack, points: Array) -> StackExpansion:
    eigenvalues, vectors = decompose(combine(points, stack.basis))
    is_singular = eigenvalues[..., :1] <= SINGULARITY_TOLERANCE * eigenvalues[..., -1:]
    magnitudes = np.abs(eigenvalues)
    substitute = np.maximum(magnitudes, 1e-9 * magnitudes.max(axis=-1, keepdims=True))
    scales = np.where(is_singular, substitute + 1e-100, eigenvalues)
    whitener, ratios = vectors / np.sqrt(scales)[..., None, :], 1 / scales
    if stack.scatter is not None:
        ratios, rotation = decompose(conjugate_transpose(whitener) @ stack.scatter @ whitener)
        whitener = whitener @ rotation
    (count, block_count, d), basis = eigenvalues.shape, stack.basis[1:]
    if d == 1:
        return StackExpansion(eigenvalues, whitener, ratios, basis.real / scales[:, None, :, :, None])
    # Two matrix products for each block, rather than two for each of its basis matrices.
    right = basis.transpose(1, 2, 0, 3).reshape(block_count, -1, d) @ whitener
    directions = conjugate_transpose(whitener) @ right.reshape(count, block_count, d, -1)
    directions = directions.reshape(count, block_count, d, len(basis), d).transpose(0, 3, 1, 2, 4)
    return StackExpansion(eigenvalues, whitener, ratios, np.ascontiguousarray(directions))


class MeanTerms(NamedTuple):
    """The mean term and the REML term at N points, their gradients, and half the Hessian of the first."""

    value: Array
    gradient: Array
    gram: Array
    reml_value: Array
    reml_gradient: Array


@dataclass(frozen=True, eq=False)
class Expansion:
    """L = A + B at N points, where A holds the log-determinants and B the quadratic forms.

    Entries for a point that is not `is_definite` are finite but meaningless.
    """

    likelihood: AffineLikelihood
    stacks: tuple[StackExpansion, ...]

    def select(self, indices: Array) -> Expansion:
        stacks = tuple(StackExpansion(*(array[indices] for array in stack)) for stack in self.stacks)
        return Expansion(self.likelihood, stacks)

    @cached_property
    def condition(self) -> Array:
        """(N,): the largest condition number of a block; infinite if one is not positive definite."""
        ratios = [(s.eigenvalues[..., 0] / (np.abs(s.eigenvalues[..., -1]) + 1e-300)).min(axis=1) for s in self.stacks]
        least = np.min(ratios, axis=0)
        return np.divide(1, least, out=np.full(len(least), np.inf), where=least > SINGULARITY_TOLERANCE)

    @property
    def is_definite(self) -> Array:
        return self.condition < np.inf

    @cached_property
    def ratios(self) -> Array:
        """(N, J): the eigenvalues of Σ_b⁻¹S_b over all blocks."""
        return np.hstack([stack.ratios.reshape(len(stack.ratios), -1) for stack in self.stacks])

    @cached_property
    def diagonals(self) -> Array:
        """(N, p, J): the diagonals of the whitened basis matrices."""
        parts = [get_diagonal(stack.directions) for stack in self.stacks]
        return np.concatenate([part.reshape(*part.shape[:2], -1) for part in parts], axis=2)

    @cached_property
    def mean_terms(self) -> MeanTerms | None:
        pairs = [(b, e) for b, e in zip(self.likelihood.stacks, self.stacks, strict=True) if len(b.cells)]
        if not pairs:
            return None
        count, parameter_count = self.stacks[0].directions.shape[:2]
        whitened = [conjugate_transpose(e.whitener[:, b.cell_blocks]) @ b.cells for b, e in pairs]
        columns = np.concatenate([part.reshape(count, -1, part.shape[-1]) for part in whitened], axis=1)
        design, triangle = np.linalg.qr(columns[:, :, :-1])
        residual = columns[:, :, -1] - np.matvec(design, np.matvec(conjugate_transpose(design), columns[:, :, -1]))
        operands = np.dstack([design, residual]) if self.likelihood.reml_factor else residual[:, :, None]
        sections = np.split(operands, np.cumsum([part.shape[1] * part.shape[2] for part in whitened])[:-1], axis=1)
        images = np.concatenate(
            [
                (e.directions[:, :, b.cell_blocks] @ section.reshape(count, 1, len(b.cells), b.order, -1)).reshape(
                    count, parameter_count, -1, operands.shape[2]
                )
                for (b, e), section in zip(pairs, sections, strict=True)
            ],
            axis=2,
        )
        forms = -np.vecdot(operands[:, None].mT, images.mT).real
        projected = images[..., -1] - images[..., -1] @ design.conj() @ design.mT
        log_det = 2 * np.log(np.abs(np.diagonal(triangle, axis1=1, axis2=2)) + 1e-300).sum(axis=1)
        return MeanTerms(
            np.vecdot(residual, residual).real,
            forms[..., -1],
            (projected @ conjugate_transpose(projected)).real,
            self.likelihood.reml_factor * log_det,
            self.likelihood.reml_factor * forms[..., :-1].sum(axis=2),
        )

    @cached_property
    def log_term(self) -> Array:
        """(N,): A, with the constant."""
        value = self.likelihood.constant + (0 if self.mean_terms is None else self.mean_terms.reml_value)
        for block, stack in zip(self.likelihood.stacks, self.stacks, strict=True):
            value = value + np.log(np.abs(stack.eigenvalues) + 1e-300).sum(axis=2) @ block.weights
        return np.asarray(value)

    @cached_property
    def quadratic_term(self) -> Array:
        """(N,): B."""
        return self.ratios @ self.likelihood.weights + (0 if self.mean_terms is None else self.mean_terms.value)

    def compute_gradients(self) -> tuple[Array, Array]:
        """Return the (N, p) gradients of A and of B."""
        weights, mean = self.likelihood.weights, self.mean_terms
        log_gradient, quadratic_gradient = self.diagonals @ weights, -np.matvec(self.diagonals, self.ratios * weights)
        if mean is None:
            return log_gradient, quadratic_gradient
        return log_gradient + mean.reml_gradient, quadratic_gradient + mean.gradient

    def compute_norms(self, factors: Array) -> Array:
        """Return the (N, p) weighted Frobenius norms of D B̃ₖ D, where D² = diag(`factors`) of shape (N, J)."""
        roots, start, squares = factors * np.sqrt(self.likelihood.weights), 0, []
        for stack in self.stacks:
            count, parameter_count, block_count, d, _ = stack.directions.shape
            part = roots[:, start : (start := start + block_count * d)].reshape(count, block_count, d)
            products = (part[..., None] * part[..., None, :]).reshape(count, -1)
            squares.append(np.matvec(np.abs(stack.directions.reshape(count, parameter_count, -1)) ** 2, products))
        return np.sqrt(sum(squares))

    def compute_gram(self, factors: Array | float = 1.0) -> Array:
        """Return the (N, p, p) matrices Σ_b w_b Re tr(B̃ₖ diag(factors) B̃ₗ), for (N, J) `factors`."""
        weighted, start, grams = np.atleast_2d(factors * self.likelihood.weights), 0, []
        for stack in self.stacks:
            count, parameter_count, block_count, d, _ = stack.directions.shape
            scales = np.repeat(weighted[:, start : (start := start + block_count * d)], d, axis=1)[:, None]
            rows = stack.directions.reshape(count, parameter_count, -1)
            grams.append(((rows * scales) @ conjugate_transpose(rows)).real)
        return np.asarray(sum(grams[1:], grams[0]))


@dataclass(frozen=True, eq=False)
class AffineLikelihood:
    """`condition` is the factor by which whitening may have amplified the rounding error of the data."""

    stacks: tuple[BlockStack, ...]
    reml_factor: float = 0.0
    constant: float = 0.0
    condition: float = 1.0
    complete_order: int = 0  # positive if all blocks are principal submatrices of the last, which has this order

    @property
    def parameter_count(self) -> int:
        return len(self.stacks[0].basis) - 1

    @cached_property
    def weights(self) -> Array:
        """(J,): the weight of each eigenvalue of each block."""
        return np.concatenate([np.repeat(stack.weights, stack.order) for stack in self.stacks])

    @property
    def reml_weight(self) -> float:
        return self.reml_factor * (self.stacks[0].cells.shape[2] - 1)

    @property
    def degree(self) -> float:
        """N, such that A(sΣ) = A(Σ) + N log s."""
        return float(self.weights.sum()) - self.reml_weight

    @property
    def is_whitened(self) -> bool:
        """Whether every S_b is the identity."""
        return all(stack.scatter is None for stack in self.stacks)

    @property
    def unit_error(self) -> float:
        """The relative error of a whitened quantity, for each unit of the condition number of Σ."""
        return ROUNDING_FACTOR * max(stack.order for stack in self.stacks)

    def expand(self, points: Array) -> Expansion:
        """Expand at (N, 1 + p) `points`. A Σ that is not definite is whitened by the magnitudes of its eigenvalues."""
        return Expansion(self, tuple(_expand_stack(stack, points) for stack in self.stacks))

    def evaluate(self, points: Array) -> Array:
        expansion = self.expand(points)
        return np.where(expansion.is_definite, expansion.log_term + expansion.quadratic_term, np.inf)

    def compute_identity_log_term(self) -> float:
        """Return A where every Σ_b is I: the constant, and the REML term."""
        if not self.reml_factor:
            return self.constant
        design = np.vstack([stack.cells.reshape(-1, stack.cells.shape[2])[:, :-1] for stack in self.stacks])
        return self.constant + 2 * self.reml_factor * float(np.log(np.linalg.svdvals(design)).sum())

    def change_coordinates(self, columns: Array) -> Self:
        """Return the likelihood of the point z, where y = `columns` @ z."""
        stacks = (
            replace(s, basis=combine(columns.T, s.basis), errors=np.abs(columns.T) @ s.errors) for s in self.stacks
        )
        return replace(self, stacks=tuple(stacks))
