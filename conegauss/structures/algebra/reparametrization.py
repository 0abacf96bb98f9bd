"""A model as a smooth function of other parameters, with its derivatives by the chain rule."""

from abc import abstractmethod

import numpy as np

from conegauss.structures.affine import AffineModel
from conegauss.structures.algebra.jacobians import MappedModel
from conegauss.structures.base import CovarianceModel
from conegauss.structures.nonlinear import NonlinearModel
from conegauss.utils.arrays import Array
from conegauss.utils.labels import Labels


class ReparametrizedModel(NonlinearModel):
    """Σ(θ) = `inner`(g(θ)), where g maps the p parameters to the q parameters of `inner`."""

    def __init__(self, inner: CovarianceModel, names: Labels) -> None:
        super().__init__(inner.dimension, names, inner.is_complex, inner.row_index)
        self.inner, self.has_independent_basis = inner, inner.has_independent_basis
        self.copy_search_hints(inner)

    @abstractmethod
    def map_parameters(self, theta: Array) -> Array:
        """Return g(θ)."""

    @abstractmethod
    def differentiate_map(self, theta: Array) -> Array:
        """Return the (q, p) Jacobian of g."""

    @abstractmethod
    def contract_map_hessian(self, theta: Array, weights: Array) -> Array:
        """Return the (p, p) Hessian of `weights @ g(θ)`."""

    def evaluate(self, theta: Array) -> Array:
        return self.inner.compute_matrix(self.map_parameters(theta))

    def linearize(self, theta: Array) -> AffineModel:
        theta = self.clip_to_bounds(theta)
        jacobian = self.inner.linearize(self.map_parameters(theta))
        return MappedModel(jacobian, self.differentiate_map(theta), self.parameter_names).simplify()

    def contract_hessian(self, theta: Array, weights: Array) -> Array:
        theta = self.clip_to_bounds(theta)
        point = self.map_parameters(theta)
        hessian = self.contract_map_hessian(theta, self.inner.linearize(point).apply_adjoint(weights))
        if self.inner.is_affine:
            return hessian
        transform = self.differentiate_map(theta)
        return hessian + transform.T @ self.inner.contract_hessian(point, weights) @ transform

    def compute_components(self, theta: Array) -> dict[str, Array]:
        return self.inner.compute_components(self.map_parameters(self.clip_to_bounds(theta)))


class PolarModel(ReparametrizedModel):
    """`inner` has the parameters (variance, Re z, Im z). These are (variance, r, ω), with z = r exp(iω).

    The unit disc of a complex correlation z becomes the bounds −1 <= r <= 1, so that a step can pass through r = 0.
    """

    inner: NonlinearModel

    def __init__(self, inner: NonlinearModel, names: Labels) -> None:
        super().__init__(inner, names)
        count = (len(names) - 1) // 2
        self.radii, self.phases = np.arange(1, count + 1), np.arange(count + 1, 2 * count + 1)
        upper = np.repeat([np.inf, 1, np.inf], [1, count, count])
        self.bounds = np.concatenate([[0], -upper[1:]]), upper
        self.scale_exponents = inner.scale_exponents

    def map_parameters(self, theta: Array) -> Array:
        values = theta[self.radii] * np.exp(1j * theta[self.phases])
        return np.concatenate([theta[:1], values.real, values.imag])

    def differentiate_map(self, theta: Array) -> Array:
        radii, phases, transform = self.radii, self.phases, np.eye(len(theta))
        cosines, sines = np.cos(theta[phases]), np.sin(theta[phases])
        transform[radii, radii], transform[radii, phases] = cosines, -theta[radii] * sines
        transform[phases, radii], transform[phases, phases] = sines, theta[radii] * cosines
        return transform

    def contract_map_hessian(self, theta: Array, weights: Array) -> Array:
        radii, phases, hessian = self.radii, self.phases, np.zeros((len(theta),) * 2)
        rotated = (weights[radii] + 1j * weights[phases]) * np.exp(-1j * theta[phases])
        hessian[radii, phases] = hessian[phases, radii] = rotated.imag
        hessian[phases, phases] = -theta[radii] * rotated.real
        return hessian

    def generate_starts(self, covariance: Array, count: int, rng: np.random.Generator) -> Array:
        return self._convert_to_polar(self.inner.generate_starts(covariance, count, rng))

    def normalize_parameters(self, theta: Array) -> Array:
        return self.clip_to_bounds(self._convert_to_polar(self.map_parameters(theta)))

    def _convert_to_polar(self, points: Array) -> Array:
        values = points[..., self.radii] + 1j * points[..., self.phases]
        return np.concatenate([points[..., :1], np.abs(values), np.angle(values)], axis=-1)

    def compute_scales(self, variances: Array) -> Array:
        return self.inner.compute_scales(variances)
