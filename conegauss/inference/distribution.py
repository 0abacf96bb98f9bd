"""The large-sample distribution of the covariance parameters, given the constraints that are active."""

from functools import cached_property

import numpy as np
from scipy import linalg

from conegauss.errors import UnavailableError
from conegauss.inference.boundary import find_boundary
from conegauss.search.minimum import Minimum
from conegauss.utils.arrays import Array
from conegauss.utils.linalg import solve_lower, try_cholesky

# Relative to the largest, a smaller singular value of the active normals, or component of a vector, is zero.
ZERO_TOLERANCE = 1e-8
# A sum this far below its terms is zero.
CANCELLATION = 1e-13
# A nonlinear model is not identified along a direction whose scaled information is below this.
MIN_INFORMATION = 1e-10


class ParameterDistribution:
    """The estimate of `minimum`, whose objective times `deviance_scale` is −2 times the log-likelihood.

    Active inequalities count as equalities, so the estimate varies in their tangent space. A covariance is held as
    steps: an (r, p) matrix S of changes of θ with Cov(θ) = SᵀS.
    """

    def __init__(self, minimum: Minimum, deviance_scale: float) -> None:
        self.minimum, self.problem, self.deviance_scale = minimum, minimum.problem, deviance_scale
        self.problem.check_hessian_memory("standard errors", "use cg.bootstrap")
        program, size = self.problem.program, len(minimum.point)
        self._state = program.objective.compute_gradient(minimum.point)[1] if size else ()
        self._fisher = self._compute_information(1.0)
        is_informative = self._fisher.diagonal() > 0
        if not self.problem.model.is_affine:  # a variance that is zero to rounding error leaves a trace of information
            sizes = np.maximum(self.problem.model.compute_scales(self.problem.sample.variances), np.abs(minimum.point))
            is_informative = self._fisher.diagonal() * sizes**2 > MIN_INFORMATION**1.5
            self._fisher *= np.outer(is_informative, is_informative)
        self._scales = np.where(is_informative, self._fisher.diagonal(), 1) ** -0.5
        self._boundary, equalities = find_boundary(minimum), minimum.active.implicit_equalities
        self._tangent = self._free_basis = self._find_null_space(equalities)
        if len(self._boundary.rows):
            self._tangent = self._find_null_space(np.vstack([equalities, self._reduce(self._boundary.rows)]))
        self._unidentified = np.empty((0, size))
        if not self.problem.model.is_affine and size:
            # At a zero variance, the parameters of its correlation have no effect.
            basis = np.diag(self._scales) if self._tangent is None else self._tangent
            values, vectors = np.linalg.eigh(basis @ self._fisher @ basis.T)
            if (is_null := values < MIN_INFORMATION).any():
                self._tangent, self._unidentified = vectors[:, ~is_null].T @ basis, vectors[:, is_null].T @ basis

    def _compute_information(self, fisher_weight: float) -> Array:
        if not len(self.minimum.point):
            return np.empty((0, 0))
        program = self.problem.program
        return program.regularize(program.objective.compute_hessians(self._state, np.array([fisher_weight]))[0])

    def _reduce(self, gradients: Array) -> Array:
        """Return gradients over θ as gradients over the unknowns, without the rounding error of a cancellation."""
        if self.problem.preconditioner is None and self.problem.reduction.mapping is None:
            return gradients
        basis = self.problem.expand_steps(np.eye(len(self.minimum.point))).T
        reduced = gradients @ basis
        return reduced * (np.abs(reduced) > CANCELLATION * (np.abs(gradients) @ np.abs(basis)))

    def _find_null_space(self, normals: Array) -> Array | None:
        """Return rows that span the steps orthogonal to `normals`, or None for all steps."""
        if not len(normals := (normals * self._scales)[normals.any(axis=1)]):
            return None
        return (
            linalg.null_space(normals / np.linalg.norm(normals, axis=1, keepdims=True), ZERO_TOLERANCE).T * self._scales
        )

    def _compute_steps(self, information: Array) -> Array:
        tangent = self._tangent
        if tangent is not None:
            information = tangent @ information @ tangent.T
        if not len(information):
            return np.empty((0, len(self.minimum.parameters)))
        if (factor := try_cholesky(information)) is None:
            raise UnavailableError("standard errors are withheld: the information matrix is singular; use cg.bootstrap")
        steps = solve_lower(factor, np.eye(len(factor)) if tangent is None else tangent)
        return self.problem.expand_steps(steps * np.sqrt(2 / self.deviance_scale))

    @cached_property
    def expected_steps(self) -> Array:
        """The inverse of the Fisher information."""
        return self._compute_steps(self._fisher)

    @cached_property
    def observed_steps(self) -> Array:
        """The inverse of the Hessian of the Lagrangian."""
        hessian, curvature = self._compute_information(0.0), self._boundary.curvature
        return self._compute_steps(hessian if curvature is None else hessian + self._reduce(self._reduce(curvature).T))

    def _measure_changes(self, steps: Array) -> Array:
        """Return how much each reported parameter changes along `steps` of the unknowns."""
        return np.linalg.norm(self.problem.constrained.get_reported_steps(self.problem.expand_steps(steps)), axis=0)

    def _find_unchanged(self, steps: Array | None, tolerance: float = ZERO_TOLERANCE) -> Array:
        if steps is None:
            return np.zeros(self.problem.constrained.reported_model.parameter_count, bool)
        return self._measure_changes(steps) <= tolerance * self._total_changes

    @cached_property
    def _total_changes(self) -> Array:
        return self._measure_changes(np.diag(self._scales))

    @cached_property
    def is_fixed(self) -> Array:
        """Mask of the reported parameters that equalities fix."""
        return self._total_changes == 0 if self._free_basis is None else self._find_unchanged(self._free_basis)

    @cached_property
    def is_pinned(self) -> Array:
        """Mask of the other reported parameters that the active inequalities fix."""
        return self._find_unchanged(self._tangent) & self._find_unchanged(self._unidentified) & ~self.is_fixed

    @cached_property
    def is_withheld(self) -> Array:
        """Mask of the reported parameters that are not Gaussian: in an active inequality, pinned or unidentified."""
        constrained = self.problem.constrained
        if not len(self._boundary.normals) and not len(self._unidentified):
            return np.zeros(constrained.reported_model.parameter_count, bool)
        scales = constrained.model.compute_scales(self.problem.sample.variances)
        normals = np.abs(self._boundary.normals) * scales
        is_involved = (normals > ZERO_TOLERANCE * normals.max(axis=1, keepdims=True, initial=0)).any(axis=0)
        changes = constrained.get_reported_steps(make_generic_step(is_involved * scales)[None])[0]
        is_changed = np.abs(changes) > ZERO_TOLERANCE * constrained.reported_model.compute_scales(
            self.problem.sample.variances
        )
        is_unidentified = ~self._find_unchanged(self._unidentified, MIN_INFORMATION**0.5)
        return (is_changed & ~self.is_fixed) | is_unidentified | self.is_pinned


def make_generic_step(scales: Array) -> Array:
    """Return a step of about `scales` whose components cancel in no linear function that a model would have."""
    return scales * (2 + np.cos(np.arange(len(scales)) ** 1.5))
