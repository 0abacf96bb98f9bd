"""Covariances that decay with the distance between sites or times."""

from collections.abc import Mapping
from functools import cached_property
from math import inf, lgamma, log, sqrt
from numbers import Real
from typing import Any

import numpy as np

from conegauss.errors import InputError
from conegauss.structures.affine import AffineModel
from conegauss.structures.algebra.jacobians import DenseJacobian
from conegauss.structures.algebra.starts import get_variances
from conegauss.structures.base import CovarianceModel, DataLayout, Structure
from conegauss.structures.nonlinear import NonlinearModel
from conegauss.utils.arrays import Array, as_numeric_array, check_magnitude, group_rows
from conegauss.utils.labels import Labels, match_labels
from conegauss.utils.limits import check_memory

MIN_NU, MAX_NU = 0.05, 50.0
# At the least range, the closest sites have about this correlation.
MIN_CORRELATION = 1e-10
# The greatest range, as a multiple of the greatest distance.
MAX_RANGE_RATIO = 1e6
# A scaled distance at which every kernel has underflowed to 0.
MAX_SCALED_DISTANCE = 1e4
GOLDEN_RATIO = (1 + sqrt(5)) / 2


class Matern(Structure):
    """Σᵢⱼ = variance · M(hᵢⱼ / range), for the Euclidean distance h and the Matérn correlation M of smoothness `nu`.

    M(u) = 2^(1 − ν) xᵛ Kᵥ(x) / Γ(ν), with x = √(2ν) u. That is exp(−u) for ν = 0.5, and exp(−u²/2) for ν = ∞. Add
    `Identity()` for a nugget.

    Parameters
    ----------
    coordinates : array_like, str or list of str
        The location of each variable, of shape (d,) or (d, k); or (n, d, k) if each row has its own; or the names of
        columns of the table given to `repeated_measures`. A series, frame or mapping that is indexed by the names of
        the variables is matched by label. The coordinates of a missing value may be NaN.
    nu : float, default 0.5
        The smoothness: from 0.05 to 50, or `inf`.

    Examples
    --------
    >>> times = np.array([0.0, 1.0, 3.0])
    >>> S = 2 * np.exp(-abs(times - times[:, None]) / 4)
    >>> cg.fit(cov=S, structure=cg.Matern(times)).parameters.round(6)
    array([2., 4.])
    """

    nu: float
    _coordinates: Array
    _labels: Labels | None
    _has_named_index: bool

    def __init__(self, coordinates: Any, nu: float = 0.5) -> None:
        if not isinstance(nu, Real) or isinstance(nu, bool) or not (MIN_NU <= nu <= MAX_NU or nu == inf):
            raise InputError(f"nu must be a number from {MIN_NU:g} to {MAX_NU:g}, or inf, not {nu!r:.60}")
        self.nu = float(nu)
        self.columns: tuple[str, ...] = ()
        names = [coordinates] if isinstance(coordinates, str) else coordinates
        if isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names):
            self.columns = tuple(names)
            return
        index = coordinates if isinstance(coordinates, Mapping) else getattr(coordinates, "index", None)
        self._labels = None if index is None or callable(index) else tuple(map(str, index))
        self._has_named_index = self._labels is not None and all(isinstance(label, str) for label in index)
        values = list(coordinates.values()) if isinstance(coordinates, Mapping) else coordinates
        self._coordinates = as_numeric_array(values, "coordinates", allow_nan=True).copy()
        check_magnitude(self._coordinates, "coordinates")
        if np.iscomplexobj(self._coordinates) or not 1 <= self._coordinates.ndim <= 3 or not self._coordinates.size:
            raise InputError(
                f"coordinates must be real and of shape (d,), (d, k) or (n, d, k), not {self._coordinates.dtype} of "
                f"shape {self._coordinates.shape}"
            )

    def bind(self, layout: DataLayout) -> CovarianceModel:
        d, coordinates, row_index = len(layout.labels), self._read_coordinates(layout), None
        if coordinates.ndim == 3:
            lowest, highest = np.fmin.reduce(coordinates), np.fmax.reduce(coordinates)
            # A model without `row_index` may serve other data, so only a table's own coordinates may have gaps.
            if np.array_equal(lowest, highest, equal_nan=True) and (self.columns or np.isfinite(coordinates).all()):
                coordinates = lowest
            else:
                coordinates = _mask_unused(coordinates, layout)
                first_rows, row_index = group_rows(coordinates.reshape(len(coordinates), -1))
                coordinates = coordinates[first_rows]
        check_memory(160.0 * coordinates[..., 0].size * d, f"a Matern model of {d} sites", "fit a subset of the sites")
        squares = sum((axis[..., None] - axis[..., None, :]) ** 2 for axis in np.moveaxis(coordinates, -1, 0))
        distances = np.where(np.eye(d, dtype=bool), 0, np.nan_to_num(np.sqrt(squares), nan=inf))
        if layout.predictable is None and not ((distances > 0) & (distances < inf)).any():
            raise InputError("Matern needs two variables with different coordinates in one row of the data")
        return MaternModel(distances, self.nu, layout.is_complex, row_index)

    def _read_coordinates(self, layout: DataLayout) -> Array:
        """Return (d, k) or (n, d, k) coordinates in the order of the variables, NaN where a value is missing."""
        if self.columns:
            coordinates = layout.read_columns(self.columns)
            layout.check_known(~np.isnan(coordinates).any(axis=-1), "a coordinate")
            return _mask_unused(coordinates, layout)
        d, coordinates = len(layout.labels), self._coordinates
        coordinates = coordinates[:, None] if coordinates.ndim == 1 else coordinates
        if coordinates.shape[-2] != d:
            raise InputError(
                f"coordinates has shape {self._coordinates.shape}, but there are {d} variables; give the shape ({d},) "
                f"or ({d}, k), or (n, {d}, k) if each row has its own. A single field is one row of data"
            )
        if coordinates.ndim == 3:
            layout.check_row_count(len(coordinates), "coordinates")
        elif self._labels is not None and (self._has_named_index or sorted(self._labels) == sorted(layout.labels)):
            coordinates = coordinates[match_labels(self._labels, layout.labels, "coordinates")]
        layout.check_known(~np.isnan(coordinates).any(axis=-1), "a coordinate")
        return coordinates

    def __repr__(self) -> str:
        source = list(self.columns) if self.columns else f"{self._coordinates.shape} coordinates"
        return f"Matern({source})" if self.nu == 0.5 else f"Matern({source}, nu={self.nu:g})"


def _mask_unused(coordinates: Array, layout: DataLayout) -> Array:
    assert layout.used is not None
    return np.where(layout.used[..., None], coordinates, np.nan)


def compute_kernel(u: Array, nu: float, order: int) -> Array:
    """Return the derivative of this `order`, 0 to 2, of M(h / range) with respect to log(range), at u = h / range."""
    u = np.minimum(u, MAX_SCALED_DISTANCE)
    if nu == inf:
        squares = u * u
        return np.exp(-squares / 2) * (1 if order == 0 else squares if order == 1 else squares * (squares - 2))
    x = sqrt(2 * nu) * u
    if order == 2:
        # This is Bessel's equation.
        return x * x * compute_kernel(u, nu, 0) - 2 * nu * compute_kernel(u, nu, 1)
    if nu == 0.5:
        return np.exp(-x) * (x if order else 1)
    if nu == 1.5:
        return np.exp(-x) * (x * x if order else 1 + x)
    if nu == 2.5:
        return np.exp(-x) * (x * x * (1 + x) / 3 if order else 1 + x + x * x / 3)
    from scipy.special import kve  # importing it takes a tenth of the library's import time

    with np.errstate(all="ignore"):
        values = np.exp((1 - nu) * log(2) - lgamma(nu) + (nu + order) * np.log(x) - x + np.log(kve(nu - order, x)))
    # The Bessel function overflows only where x is negligible.
    return np.where(np.isfinite(values), values, 1 - order)


class MaternModel(NonlinearModel):
    """The parameters are the variance and the range. `distances` is infinite between a missing value and any other."""

    min_start_count = 2
    has_analytic_derivatives = has_reliable_start = True

    def __init__(self, distances: Array, nu: float, is_complex: bool, row_index: Array | None) -> None:
        super().__init__(distances.shape[-1], ("variance", "range"), is_complex, row_index)
        self.distances, self.nu = distances, nu
        self.scale_exponents = np.array([1.0, 0.0])
        if not (is_positive := (distances > 0) & (distances < inf)).any():
            # Only rows that are predicted may lack a distance. Their covariance does not depend on the range.
            self.neighbor_distance = self.max_distance = 1.0
            self.bounds = np.array([0, 1.0]), np.full(2, inf)
            return
        if (is_duplicate := np.triu(distances == 0, 1)).any():
            *_, i, j = np.argwhere(is_duplicate)[0]
            self.singularity_reason = f"variables {i} and {j} have the same coordinates; add a nugget with + Identity()"
        nearest = np.where(is_positive, distances, inf).min(axis=-1)
        self.neighbor_distance = float(np.median(nearest[nearest < inf]))
        self.max_distance = float(distances[is_positive].max())
        grid = np.geomspace(1, 1e3, 64)
        cutoff = grid[np.argmax(compute_kernel(grid, nu, 0) < MIN_CORRELATION)]
        self.bounds = np.array([0, nearest.min() / cutoff]), np.array([inf, MAX_RANGE_RATIO * self.max_distance])

    @cached_property
    def _distinct_distances(self) -> tuple[Array, Array]:
        values, index = np.unique(self.distances, return_inverse=True)
        return values, index.reshape(self.distances.shape)

    def _compute_kernel(self, theta: Array, order: int) -> Array:
        if self.nu in (0.5, 1.5, 2.5, inf):
            return compute_kernel(self.distances / theta[1], self.nu, order)
        values, index = self._distinct_distances
        return compute_kernel(values / theta[1], self.nu, order)[index]

    def evaluate(self, theta: Array) -> Array:
        return theta[0] * self._compute_kernel(theta, 0)

    def linearize(self, theta: Array) -> AffineModel:
        theta = self.clip_to_bounds(theta)
        basis = np.array([self._compute_kernel(theta, 0), theta[0] / theta[1] * self._compute_kernel(theta, 1)])
        return DenseJacobian(basis, self.parameter_names, self.is_complex, row_index=self.row_index)

    def contract_hessian(self, theta: Array, weights: Array) -> Array:
        variance, length = theta = self.clip_to_bounds(theta)
        first, second = (np.vdot(self._compute_kernel(theta, order), weights.real) for order in (1, 2))
        return np.array([[0, first / length], [first / length, variance * (second - first) / length**2]])

    def generate_starts(self, covariance: Array, count: int, rng: np.random.Generator) -> Array:
        """The first range is short, so that Σ is well conditioned. The others cover the distances evenly."""
        positions = (rng.random() + GOLDEN_RATIO * np.arange(count)) % 1
        shortest = self.neighbor_distance / 4
        ranges = shortest * (2 * self.max_distance / shortest) ** positions
        ranges[0] = self.neighbor_distance * (2 if self.nu < 1 else 1)
        return self.clip_to_bounds(np.column_stack([np.full(count, get_variances(covariance).mean()), ranges]))

    def compute_scales(self, variances: Array) -> Array:
        return np.array([variances.mean(), sqrt(self.neighbor_distance * self.max_distance)])

    def get_parameter_ranges(self) -> tuple[Array, Array]:
        return np.zeros(2), np.full(2, inf)
