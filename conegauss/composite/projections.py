"""The augmented form of each term, with its gradient and generalised Hessian.

A cone constraint or a norm of the elements e is max −⟨z, e⟩ over a convex set D of multipliers: the dual cone, or the
dual norm's unit ball. With the estimate y and the weight ρ, the augmented term is max −⟨z, e⟩ − ‖z − y‖²/2ρ. The
maximiser z is the projection of y − ρe onto D, the gradient is −z, and the Hessian is ρ times the Jacobian of
the projection.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from conegauss.constraints.penalties import PenaltyKind
from conegauss.constraints.terms import Kind, as_square
from conegauss.ir.cones import Cone, DualProjection
from conegauss.utils.arrays import Array, conjugate_transpose


class Congruence(NamedTuple):
    """The scaling T e Tᴴ of a Hermitian term, by the `whitener` T or by a multiple of the identity."""

    whitener: Array | float
    inverse: Array | float

    def scale(self, matrices: Array) -> Array:
        return _transform(self.whitener, matrices)

    def scale_dual(self, dual: Array) -> Array:
        return _transform(np.conj(self.inverse).T, dual)


def _transform(factor: Array | float, matrices: Array) -> Array:
    return factor @ matrices @ conjugate_transpose(factor) if np.ndim(factor) else factor**2 * matrices  # type: ignore[arg-type, operator]


class Projection(ABC):
    """An augmented term at one point. `residual` is ‖z − y‖/σ in scaled units: its violation of optimality."""

    value: float
    dual: Array
    residual: float

    @abstractmethod
    def apply_hessian(self, changes: Array) -> Array:
        """Return the Hessian with respect to the elements, times (..., rows) `changes`."""

    @abstractmethod
    def compute_diagonal(self) -> Array:
        """Return approximately the diagonal of that Hessian."""

    def compute_gram(self, jacobian: Array) -> Array:
        """Return the Hessian with respect to the unknowns, for an (unknowns, rows) `jacobian`."""
        return (jacobian.conj() @ self.apply_hessian(jacobian).T).real


class VectorProjection(Projection):
    """A Hessian of the form `diagonal + Σₖ axis_weights[k] axes[k] axes[k]ᵀ`; `weights` are those at σ = 1."""

    def __init__(self, kind: Kind, elements: Array, estimate: Array, weights: Array, sigma: float) -> None:
        self.axes, self.axis_weights = np.empty((0, len(elements))), np.empty(0)
        self.directions: Array | None = None
        if kind in (PenaltyKind.LINEAR, PenaltyKind.SQUARE):
            is_square = kind is PenaltyKind.SQUARE
            self.dual = -2 * elements if is_square else np.full(len(elements), -1.0)
            self.value, self.residual = float(elements @ elements if is_square else elements.sum()), 0.0
            self.diagonal = np.full(len(elements), 2.0 * is_square)
            return
        rho = sigma * weights
        slopes = self._project(kind, estimate - rho * elements)
        self.diagonal, self.axis_weights = rho * slopes, rho[0] * self.axis_weights
        squared_step = float((np.abs(self.dual - estimate) ** 2 / rho).sum())
        self.value = -float(np.vdot(self.dual, elements).real) - squared_step / 2
        self.residual = (squared_step / sigma) ** 0.5

    def _project(self, kind: Kind, shifted: Array) -> Array | float:
        """Set the dual and the axes, and return the diagonal part of the projection's Jacobian."""
        if kind is PenaltyKind.ABSOLUTE:
            magnitudes = np.abs(shifted)
            self.dual = shifted / np.maximum(magnitudes, 1)
            if shifted.dtype.kind != "c":
                return magnitudes < 1
            self.directions = self.dual * (magnitudes > 1)
            return 1 / np.maximum(magnitudes, 1)
        if kind is PenaltyKind.EUCLIDEAN:
            length = max(float(np.linalg.norm(shifted)), 1.0)
            self.dual = shifted / length
            self.axes, self.axis_weights = self.dual[None], np.array([-(length > 1) / length])
            return 1 / length
        projection = DualProjection(Cone(kind), shifted)
        self.dual, eigenvalues = projection.point, projection.eigenvalues
        if kind is not Cone.SECOND_ORDER:
            return eigenvalues > 0
        transverse = np.maximum(eigenvalues, 0).sum() / (np.abs(eigenvalues).sum() + 1e-300)
        self.axes, self.axis_weights = projection.vectors, ((eigenvalues > 0) - transverse) / 2
        return transverse

    def apply_hessian(self, changes: Array) -> Array:
        if self.directions is not None:  # outside the unit disk, a complex multiplier only rotates
            changes = changes - self.directions * (self.directions.conj() * changes).real
        images = self.diagonal * changes
        return images + (changes @ self.axes.T * self.axis_weights) @ self.axes if len(self.axes) else images

    def compute_diagonal(self) -> Array:
        return self.diagonal if self.directions is None else self.diagonal * np.where(self.directions != 0, 0.5, 1)


class SpectralProjection(Projection):
    """The projection acts on the eigenvalues. With the `basis` B, the Hessian is Δ ↦ B (Ω ∘ BᴴΔB) Bᴴ.

    Ω is σ times the divided differences of the eigenvalue map. It vanishes between two of the `flat` eigenvalues, which
    are mapped to one value, so products use the columns of the others only.
    """

    def __init__(self, kind: Kind, elements: Array, scaled_estimate: Array, scaling: Congruence, sigma: float) -> None:
        self.kind, self.scaling, self.sigma, self._estimate = kind, scaling, sigma, scaled_estimate
        self.eigenvalues, self.vectors = np.linalg.eigh(scaled_estimate - sigma * scaling.scale(as_square(elements)))
        self.images, self.slopes, self.is_on_face = self._map_eigenvalues()
        squares = 2 * self.images @ self.eigenvalues - self.images @ self.images
        self.value = float(squares - np.vdot(scaled_estimate, scaled_estimate).real) / (2 * sigma)

    def _map_eigenvalues(self) -> tuple[Array, Array, bool]:
        values = self.eigenvalues
        if self.kind is Cone.PSD:
            return np.maximum(values, 0), values > 0, False
        radius = self.scaling.inverse**2
        if self.kind is PenaltyKind.NUCLEAR:
            return np.clip(values, -radius, radius), np.abs(values) < radius, False
        # The projection onto the L1 ball subtracts one threshold from all magnitudes.
        sums = np.sort(np.abs(values))[::-1].cumsum()
        threshold = max(((sums - radius) / np.arange(1, len(values) + 1)).max(), 0.0)
        return np.sign(values) * np.maximum(np.abs(values) - threshold, 0), np.abs(values) >= threshold, threshold > 0

    @cached_property
    def basis(self) -> Array:
        whitener = self.scaling.whitener
        return conjugate_transpose(whitener) @ self.vectors if np.ndim(whitener) else whitener * self.vectors  # type: ignore[arg-type]

    def _compose(self, vectors: Array) -> Array:
        columns = vectors[:, self.images != 0]
        return columns * self.images[self.images != 0] @ conjugate_transpose(columns)

    @cached_property
    def dual(self) -> Array:  # type: ignore[override]
        return self._compose(self.basis).ravel()

    @cached_property
    def residual(self) -> float:  # type: ignore[override]
        return float(np.linalg.norm(self._compose(self.vectors) - self._estimate)) / self.sigma

    @cached_property
    def curvatures(self) -> Array:
        """Ω."""
        gaps = np.subtract.outer(self.eigenvalues, self.eigenvalues)
        is_linear = np.logical_and.outer(self.slopes, self.slopes)
        if self.is_on_face:
            is_linear &= np.equal.outer(self.eigenvalues > 0, self.eigenvalues > 0)
        gaps[gaps == 0] = np.inf
        return self.sigma * np.where(is_linear, 1.0, (np.subtract.outer(self.images, self.images) / gaps).clip(0, 1))

    @cached_property
    def _active(self) -> tuple[Array, Array, Array]:
        """The indices that are not flat, their columns of B, and their columns of Ω with the square block halved."""
        levels, counts = np.unique(self.images[~self.slopes], return_counts=True)
        is_flat = ~self.slopes & (self.images == levels[counts.argmax()]) if len(levels) else ~self.slopes
        indices = np.flatnonzero(~is_flat)
        return indices, self.basis[:, indices], self.curvatures[:, indices] * np.where(is_flat, 1, 0.5)[:, None]

    def _rotate(self, changes: Array) -> Array:
        matrices, columns = as_square(changes), self._active[1]
        products = matrices.reshape(-1, len(columns)) @ columns
        return conjugate_transpose(self.basis) @ products.reshape(*matrices.shape[:-1], columns.shape[1])

    def apply_hessian(self, changes: Array) -> Array:
        indices, columns, weights = self._active
        rotated = self._rotate(changes)
        if self.is_on_face:  # the sum of the magnitudes is fixed
            signs, diagonal = np.sign(self.images[indices]), (..., indices, np.arange(len(indices)))
            rotated[diagonal] -= np.multiply.outer(rotated[diagonal] @ signs, signs) / len(signs)
        half = self.basis @ (weights * rotated) @ conjugate_transpose(columns)
        return (half + conjugate_transpose(half)).reshape(changes.shape)

    def compute_gram(self, jacobian: Array) -> Array:
        if self.is_on_face:
            return super().compute_gram(jacobian)
        factor = (self._rotate(jacobian) * np.sqrt(2 * self._active[2])).reshape(len(jacobian), self._active[2].size)
        factor = factor.view(float)
        return factor @ factor.T

    def compute_diagonal(self) -> Array:
        _, columns, weights = self._active
        half = np.abs(self.basis) ** 2 @ weights @ (np.abs(columns) ** 2).T
        return (half + half.T).ravel()

    def factor_hessian(self) -> tuple[Array, Array]:
        """Return P and Q such that Δ ↦ (PΔQ + QΔP)/2 is close to the Hessian."""
        _, columns, weights = self._active
        means = 2 * weights.mean(axis=1) if weights.size else np.zeros(len(weights))
        return columns @ conjugate_transpose(columns), self.basis * means @ conjugate_transpose(self.basis)
