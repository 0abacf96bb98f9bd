"""The base class of models that are not affine in their parameters."""

from abc import abstractmethod

import numpy as np

from conegauss.structures.affine import AffineModel
from conegauss.structures.base import CovarianceModel
from conegauss.structures.dense import DenseModel
from conegauss.utils.arrays import Array, symmetrize
from conegauss.utils.labels import Labels
from conegauss.utils.linalg import differentiate_numerically


class NonlinearModel(CovarianceModel):
    """A subclass implements `evaluate` and `generate_starts`. The derivatives default to central differences.

    `min_start_count` is the least number of starts in a default search. `convexity_proof` states why the
    likelihood of complete data is convex in θ, if it is.
    """

    min_start_count = 1
    has_analytic_derivatives = False
    has_reliable_start = False  # even for data that the model does not fit, the first start leads to the best minimum
    singularity_reason: str | None = None  # why Σ is singular for every θ, with the remedy, if that is known
    scale_exponents: Array | None = None  # e with Σ(cᵉθ) = cΣ(θ), if the scale is free
    convexity_proof: str | None = None

    def __init__(self, dimension: int, names: Labels, is_complex: bool, row_index: Array | None = None) -> None:
        super().__init__(dimension, len(names), is_complex, row_index)
        self._names = names

    @abstractmethod
    def evaluate(self, theta: Array) -> Array:
        """Return Σ at one θ within the bounds."""

    @abstractmethod
    def generate_starts(self, covariance: Array, count: int, rng: np.random.Generator) -> Array:
        """Return (count, p) starting points for a (d, d) sample `covariance`, which may be singular.

        The first is the best deterministic guess.
        """

    def copy_search_hints(self, *parts: CovarianceModel) -> None:
        """Set the attributes that guide the search, for a product or a restriction of `parts`."""
        models = [part for part in parts if isinstance(part, NonlinearModel)]
        self.min_start_count = max([self.min_start_count, *(model.min_start_count for model in models)])
        self.has_analytic_derivatives = all(model.has_analytic_derivatives for model in models)
        self.has_reliable_start = all(model.has_reliable_start for model in models)
        self.singularity_reason = next(filter(None, (model.singularity_reason for model in models)), None)

    def adapt_to_data(self, covariance: Array) -> NonlinearModel:
        """Return a model of the same matrices whose parameters are well conditioned near the sample `covariance`."""
        return self

    def normalize_parameters(self, theta: Array) -> Array:
        """Return the conventional one of the parameters that give the same Σ as θ, such as by a change of sign."""
        return theta

    def compute_scale_weights(self) -> Array:
        """Return w such that `w @ θ = 1` fixes the scale of a model that has `scale_exponents`."""
        return np.eye(1, self.parameter_count)[0]

    def compute_jacobian(self, theta: Array) -> Array:
        """Return ∂Σ/∂θₖ, of shape (p, *matrix_shape)."""
        return differentiate_numerically(self.evaluate, theta, self.compute_difference_steps(theta), self.bounds)

    def compute_difference_steps(self, theta: Array) -> Array:
        """Return the step of each parameter in a central difference."""
        return 1e-5 * np.where(self.get_parameter_ranges()[0] == 0, theta + (theta == 0), np.maximum(np.abs(theta), 1))

    @property
    def parameter_names(self) -> Labels:
        return self._names

    def clip_to_bounds(self, theta: Array) -> Array:
        """Return θ within the bounds, which a step may miss by a rounding error."""
        return theta if self.bounds is None else np.clip(theta, *self.bounds)

    def compute_matrix(self, theta: Array) -> Array:
        points = self.clip_to_bounds(theta).reshape(-1, self.parameter_count)
        matrices = symmetrize(np.array([self.evaluate(point) for point in points], self.dtype))
        return matrices.reshape(*theta.shape[:-1], *self.matrix_shape)

    def linearize(self, theta: Array) -> AffineModel:
        jacobian = self.compute_jacobian(self.clip_to_bounds(theta))
        return DenseModel(jacobian, self._names, self.is_complex, row_index=self.row_index)

    def contract_hessian(self, theta: Array, weights: Array) -> Array:
        theta = self.clip_to_bounds(theta)
        steps = 10 * self.compute_difference_steps(theta)
        return symmetrize(
            differentiate_numerically(lambda x: self.linearize(x).apply_adjoint(weights), theta, steps, self.bounds)
        )
