"""How the covariance of the coefficients depends on the covariance parameters."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from conegauss.objectives.blocks import Regression
from conegauss.structures import AffineModel, CovarianceModel
from conegauss.utils.arrays import Array, conjugate_transpose
from conegauss.utils.linalg import invert_lower


class RegressionDerivatives(Protocol):
    """The generalised least-squares fit at the estimate, for the design X and the precision K of all rows.

    `covariance_root` is R with R Rᴴ = (XᴴKX)⁻¹, and V = K X R. Bₖ is ∂Σ/∂θₖ.
    """

    @property
    def coefficients(self) -> Array: ...

    @property
    def covariance_root(self) -> Array: ...

    def compute_first_order(self, directions: Array) -> Array:
        """Return UᴴVᴴ Bₖ V U as (k, k, p), for (q, k) `directions` U."""

    def sum_second_order(self, steps: Array) -> Array:
        """Return the (q, q) sum of Vᴴ D K D V over D = Σₖ sₖ Bₖ, for each row s of the (r, p) `steps`."""


@dataclass(frozen=True, eq=False)
class BlockRegression:
    """`RegressionDerivatives` from sample blocks. The indices are those of `SampleBlocks`."""

    regression: Regression
    model: CovarianceModel
    theta: Array
    block_index: Array
    matrix_index: Array | None = None

    @cached_property
    def jacobian(self) -> AffineModel:
        return self.model.linearize(self.theta)

    @property
    def coefficients(self) -> Array:
        return self.regression.coefficients

    @property
    def covariance_root(self) -> Array:
        return self.regression.covariance_root

    def compute_first_order(self, directions: Array) -> Array:
        weighted = self.regression.weighted_design @ directions
        index = None if self.matrix_index is None else self.matrix_index[self.block_index]
        return self.jacobian.sum_bilinear_forms(weighted, weighted, index)

    def sum_second_order(self, steps: Array) -> Array:
        precisions, design = self.regression.precisions, self.regression.weighted_design
        products = np.zeros_like(precisions)
        for step in steps:
            change = self.jacobian.apply(step)
            change = change if self.matrix_index is None else change[self.matrix_index]
            products += change @ precisions @ change
        q = design.shape[2]
        return conjugate_transpose(design.reshape(-1, q)) @ (products[self.block_index] @ design).reshape(-1, q)


def make_mean_regression(mean: Array, covariance: Array, row_count: float) -> Regression:
    """Return the regression of complete rows on a free `mean`: one regression row with the design √n I."""
    factor = np.linalg.cholesky(covariance)
    weighted_design = conjugate_transpose(invert_lower(factor))[None]
    precisions = weighted_design @ conjugate_transpose(weighted_design)
    return Regression(precisions, np.zeros((1, len(mean))), weighted_design, factor / np.sqrt(row_count), mean)
