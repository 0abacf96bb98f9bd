"""Coordinates for branch and bound, and a root box that contains every point better than the estimate."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from conegauss.proofs.likelihood import AffineLikelihood, Expansion, combine, compute_eigenvalues, decompose
from conegauss.utils.arrays import Array, conjugate_transpose

# Covers the rounding error of the root box.
ROOT_PADDING = 1e-3
MAX_CENTERING_STEPS, MAX_CENTERING_CONDITION, CENTERING_TOLERANCE = 30, 1e5, 0.05


@dataclass(frozen=True, eq=False)
class Chart:
    """The homogeneous point of x is y = `columns` @ (1, x), and x = 0 is the estimate. `likelihood` takes (1, x).

    There are three kinds. In an affine chart y₀ = 1. In a projective chart Σ(y) has a fixed whitened trace and
    the covariance is Σ(y)/y₀, so that the chart is bounded. A scale-free chart has the same trace and stands for the
    best multiple of Σ(y), which saves a dimension where the feasible matrices form a cone.
    """

    likelihood: AffineLikelihood
    columns: Array
    is_scale_free: bool
    is_projective: bool
    lower: Array
    upper: Array

    @property
    def denominator(self) -> Array:
        """The row that gives y₀."""
        return self.columns[0]

    def compute_parameters(self, center: Array, scale: float) -> Array:
        return scale * self.columns[1:] @ np.append(1, center)

    @cached_property
    def absolute_bases(self) -> list[Array]:
        """For each stack, Eₖ with −Eₖ ⪯ Bₖ ⪯ Eₖ: the absolute values in coordinates whitened by the estimate."""
        return [compute_absolute_values(stack.basis[1:], stack.basis[0]) for stack in self.likelihood.stacks]

    @cached_property
    def basis_errors(self) -> list[Array]:
        """For each stack, the (1 + p, m) bounds on the rounding error that Σ̂ and each Eₖ contribute."""
        pairs = zip(self.likelihood.stacks, self.absolute_bases, strict=True)
        unit_error = self.likelihood.unit_error
        return [s.errors + unit_error * np.linalg.norm(np.vstack([s.basis[:1], e]), axis=(2, 3)) for s, e in pairs]

    def bound_matrix_errors(self, points: Array, half_widths: Array) -> list[Array]:
        """For each stack, (N, m) bounds on the rounding error of an eigenvalue of Σ in each box."""
        extents = np.abs(points)
        extents[:, 1:] += half_widths
        return [extents @ errors for errors in self.basis_errors]

    def bound_relative_errors(self, points: Array, half_widths: Array, expansion: Expansion) -> Array:
        """Return a bound on the rounding error of the whitened quantities in each box."""
        pairs = zip(self.bound_matrix_errors(points, half_widths), expansion.stacks, strict=True)
        errors = np.max([(error / stack.eigenvalues[..., 0]).max(axis=1) for error, stack in pairs], axis=0)
        return errors + self.likelihood.unit_error * self.likelihood.condition


def compute_absolute_values(matrices: Array, metric: Array) -> Array:
    """Return F|F⁻¹MF⁻ᴴ|Fᴴ for each of the (k, m, d, d) `matrices`, where FFᴴ = `metric` (m, d, d)."""
    factor = np.linalg.cholesky(metric)
    inverse = np.linalg.inv(factor)
    values, vectors = decompose(inverse @ matrices @ conjugate_transpose(inverse))
    vectors = factor @ vectors
    return vectors * np.abs(values)[..., None, :] @ conjugate_transpose(vectors)


def build_chart(likelihood: AffineLikelihood, point: Array, is_cone: bool, max_delta: float) -> Chart:
    """Return a chart at the estimate `point`, whose axes are the principal ones of the Fisher metric there.

    `max_delta` bounds the eigenvalues of Σ̂⁻¹Σ − I at better points; if it is infinite the chart is not affine.
    """
    size, is_projective = len(point), not is_cone and max_delta == np.inf
    homogeneous = likelihood.change_coordinates(np.column_stack([point, np.eye(size)]))
    expansion = homogeneous.expand(np.eye(1, size + 1))
    # y₀ enters the metric and the trace as one more block, of order and weight 1.
    metric = expansion.compute_gram()[0] + is_projective * np.diag(np.eye(size)[0])
    axes = np.eye(size)[:, int(not is_projective) :]
    axes = axes / np.sqrt(np.diagonal(axes.T @ metric @ axes))
    if is_cone or is_projective:
        axes = axes @ linalg.null_space((point @ metric @ axes)[None])
    values, vectors = np.linalg.eigh(axes.T @ metric @ axes)
    axes = axes @ (vectors / np.sqrt(values))
    columns = np.column_stack([point, axes])
    likelihood = likelihood.change_coordinates(columns)
    # x = Σ w tr(B̃(Σ̃ − I)) for the whitened basis B̃, and Σ̃ ⪰ 0 has a known trace or a bounded norm.
    spectra, weights = _compute_spectra(likelihood.expand(np.eye(1, len(columns.T)))), likelihood.weights
    if is_cone or is_projective:
        spectra, total = np.column_stack([spectra, axes[0]]), weights.sum() + is_projective
        lower, upper = total * spectra.min(axis=1), total * spectra.max(axis=1)
    else:
        lower = (max_delta * np.minimum(spectra, 0) - np.maximum(spectra, 0)) @ weights
        upper = (max_delta * np.maximum(spectra, 0) - np.minimum(spectra, 0)) @ weights
        least, greatest = _bound_spectrahedron(likelihood)
        lower, upper = np.maximum(lower, least), np.minimum(upper, greatest)
    padding = ROOT_PADDING * (upper - lower)
    return Chart(likelihood, columns, is_cone, is_projective, lower - padding, upper + padding)


def _compute_spectra(expansion: Expansion, mixing: Array | None = None) -> Array:
    """Return the (p, J) eigenvalues of the whitened basis at one point, or of its combinations by `mixing`."""
    bases = [stack.directions[0] for stack in expansion.stacks]
    parts = [compute_eigenvalues(basis if mixing is None else combine(mixing, basis)) for basis in bases]
    return np.hstack([part.reshape(len(part), -1) for part in parts])


def _bound_spectrahedron(likelihood: AffineLikelihood) -> tuple[Array | float, Array | float]:
    """Return a box that contains every x with Σ ⪰ 0. It is finite if log det Σ has a maximum, as for a fixed trace.

    At a point with Newton decrement ν for log det Σ, the whitened Σ̃ has T = tr Σ̃ <= N + ν‖Σ̃ − I‖, and
    ‖Σ̃ − I‖ <= T/√w + √N. So T is bounded where ν < √w.
    """
    weights, point = likelihood.weights, np.eye(1, likelihood.parameter_count + 1)
    for _ in range(MAX_CENTERING_STEPS):
        expansion = likelihood.expand(point)
        if not expansion.condition[0] < MAX_CENTERING_CONDITION:
            break
        gradient, inverse = expansion.diagonals[0] @ weights, np.linalg.pinv(expansion.compute_gram()[0], 0)
        step = inverse @ gradient
        ratio = np.sqrt(abs(step @ gradient) / weights.min())
        if ratio < CENTERING_TOLERANCE:
            total = weights.sum() * (1 + ratio) / (1 - ratio)
            spectra = _compute_spectra(expansion, inverse)
            origin = point[0, 1:] - spectra @ weights
            return origin + total * spectra.min(axis=1, initial=0), origin + total * spectra.max(axis=1, initial=0)
        point[0, 1:] += step / (1 + ratio)
    return -np.inf, np.inf
