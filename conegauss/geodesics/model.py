"""A geodesic family as a covariance structure, and as a model for the optimiser."""

from abc import abstractmethod
from typing import Self

import numpy as np

from conegauss.errors import InputError
from conegauss.geodesics.criteria import Spectral
from conegauss.geodesics.inputs import MatrixFactor
from conegauss.geodesics.objective import ProjectionObjective
from conegauss.geodesics.spectra import RangeError
from conegauss.objectives import HasObjective
from conegauss.optimize import Objective
from conegauss.structures import DataLayout, NonlinearModel, Structure
from conegauss.utils.arrays import Array, conjugate_transpose, symmetrize
from conegauss.utils.labels import Labels

DEFAULT_STARTS = 8


class GeodesicStructure(Structure):
    """The part that `Geodesic` and `GeodesicFamily` share."""

    _bounds: tuple[Array, Array]
    _anchor_count: int

    @property
    @abstractmethod
    def dimension(self) -> int:
        """The number of variables."""

    @property
    @abstractmethod
    def parameter_names(self) -> Labels:
        """One name for each parameter."""

    @property
    @abstractmethod
    def is_complex(self) -> bool:
        """Whether an anchor is complex."""

    @abstractmethod
    def _align_variables(self, labels: Labels) -> Self:
        """Return the same family with its variables in the order of `labels`. Unnamed variables go by position."""

    @abstractmethod
    def _evaluate(self, t: Array) -> tuple[MatrixFactor, Array]:
        """Return a factor G of Σ(t), and G⁻¹ (∂Σ/∂tₖ) G⁻ᴴ for each parameter."""

    @abstractmethod
    def _generate_starts(self, S: Array, count: int, rng: np.random.Generator) -> Array:
        """Return (count, p) points within the bounds for a semidefinite S, the best guess first."""

    def _compute_root(self, t: Array) -> MatrixFactor:
        return self._evaluate(t)[0]

    def _refine_starts(self, starts: Array, S: Array) -> Array:
        """Return `starts`, moved to a higher likelihood where that is cheap."""
        return starts

    def _make_objective(self, S: Array, spectral: Spectral | None) -> Objective:
        """Return a `spectral` function of S⁻¹Σ(t), or the likelihood if that is None."""
        return ProjectionObjective(self._evaluate, S, spectral)

    def _solve_closed_form(self, S: Array) -> tuple[Array, float] | None:
        """Return the result of `CovarianceModel.solve_closed_form`."""
        return None

    def bind(self, layout: DataLayout) -> NonlinearModel:
        if len(layout.labels) != self.dimension:
            raise InputError(
                f"the anchors have {self.dimension} variables, but the data have {len(layout.labels)}; "
                "check that rows are samples and columns are variables"
            )
        if self.is_complex and not layout.is_complex:
            raise InputError(
                "the anchors are complex but the data are real; for the circular complex model pass "
                "data.astype(complex)"
            )
        return GeodesicModel(self._align_variables(layout.labels), layout.is_complex)


class GeodesicModel(NonlinearModel, HasObjective):
    _last_evaluation: tuple[bytes, Array] | None = None

    def __init__(self, family: GeodesicStructure, is_complex: bool) -> None:
        super().__init__(family.dimension, family.parameter_names, is_complex)
        self.family, self.bounds = family, family._bounds if np.isfinite(family._bounds).any() else None
        if family._anchor_count <= 2:
            # A geodesic and its multiples form a flat, whose straight lines are all geodesics.
            self.convexity_proof = "the objective is convex along a geodesic"
        else:
            self.min_start_count = DEFAULT_STARTS

    def evaluate(self, theta: Array) -> Array:
        # A search asks for the best minimum again after each run that ends there.
        if (last := self._last_evaluation) and last[0] == theta.tobytes():
            return last[1]
        try:
            factor = self.family._compute_root(theta).factor
        except RangeError, np.linalg.LinAlgError:
            return np.full(self.matrix_shape, np.nan)
        self._last_evaluation = theta.tobytes(), (matrix := factor @ conjugate_transpose(factor))
        return matrix

    def compute_jacobian(self, theta: Array) -> Array:
        root, whitened_jacobian = self.family._evaluate(theta)
        return symmetrize(root.factor @ whitened_jacobian @ conjugate_transpose(root.factor))

    def make_objective(self, covariance: Array) -> Objective:
        return self.family._make_objective(covariance, None)

    def solve_closed_form(self, covariance: Array) -> tuple[Array, float] | None:
        return self.family._solve_closed_form(covariance)

    def generate_starts(self, covariance: Array, count: int, rng: np.random.Generator) -> Array:
        return self.family._refine_starts(self.family._generate_starts(covariance, count, rng), covariance)

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        return np.full(self.parameter_count, -np.inf), np.full(self.parameter_count, np.inf)
