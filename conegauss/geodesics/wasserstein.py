"""Bures–Wasserstein geodesics between positive semidefinite matrices of one rank, in factor form."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conegauss.errors import InputError
from conegauss.geodesics.inputs import (
    Bounds,
    factor_semidefinite,
    read_bounds,
    read_matrix,
    read_parameters,
    select_labels,
)
from conegauss.geodesics.projection import Projection
from conegauss.utils.arrays import Array, as_numeric_array, conjugate_transpose, symmetrize
from conegauss.utils.labels import Labels, get_column_labels, match_labels
from conegauss.utils.limits import check_memory


class WassersteinGeodesic:
    """Σ(t) = Y(t) Y(t)ᴴ with Y(t) = (1 − t) Y₁ + t Y₂ V Uᴴ, where Y₁ᴴ Y₂ = U D Vᴴ.

    This is another curve than `Geodesic`, even at full rank. All work on factors is linear in d.

    Parameters
    ----------
    Y1, Y2 : (d, r) array_like
        Real or complex factors of rank r of the anchors Y₁ Y₁ᴴ and Y₂ Y₂ᴴ. Data frames are matched by row label.
    bounds : (lower, upper), optional
        Of estimates of t; either may be None.

    Examples
    --------
    >>> cg.WassersteinGeodesic([1, 0], [-1, 1])(0.5)
    array([[ 1.  , -0.5 ],
           [-0.5 ,  0.25]])
    """

    def __init__(self, Y1: Any, Y2: Any, bounds: Bounds = None) -> None:
        self.labels = select_labels(map(_get_row_labels, (Y1, Y2)))
        self.bounds = read_bounds(bounds)
        start, end = _read_factor(Y1, "Y1", self.labels), _read_factor(Y2, "Y2", self.labels)
        if start.shape != end.shape or start.ndim != 2:
            raise InputError(f"Y1 and Y2 must share a shape (d, r), but have {start.shape} and {end.shape}")
        if all(map(_looks_like_covariance, (start, end))):
            raise InputError(
                "Y1 and Y2 look like covariance matrices, but factors are expected; "
                "use WassersteinGeodesic.from_matrices(A, B), with A = Y1 @ Y1 if they are square roots"
            )
        cosines = np.linalg.svd(
            conjugate_transpose(_orthonormalize(start, "Y1")) @ _orthonormalize(end, "Y2"), compute_uv=False
        )
        if cosines[-1] < 1e-12:
            raise InputError(
                "one anchor has a direction orthogonal to the whole of the other, so several geodesics "
                "join them; choose anchors that overlap, or pass through a third"
            )
        left, _, right = np.linalg.svd(conjugate_transpose(start) @ end)
        self._start, self._velocity = start.copy(), end @ conjugate_transpose(left @ right) - start

    @classmethod
    def from_matrices(cls, A: Any, B: Any, bounds: Bounds = None) -> WassersteinGeodesic:
        """Return the geodesic between positive semidefinite matrices of one rank, at a cost cubic in d."""
        labels = select_labels(map(get_column_labels, (A, B)))
        start = factor_semidefinite(read_matrix(A, "A", labels), "A")
        end = factor_semidefinite(read_matrix(B, "B", labels, len(start)), "B")
        if not 0 < start.shape[1] == end.shape[1]:
            raise InputError(
                f"A has rank {start.shape[1]} and B has rank {end.shape[1]}, but they must share a positive "
                "rank; pass factors made of equally many leading eigenvectors"
            )
        curve = cls(start, -end if _looks_like_covariance(end) else end, bounds)
        curve.labels = labels
        return curve

    def __repr__(self) -> str:
        d, rank = self._start.shape
        return f"WassersteinGeodesic(dimension={d}, rank={rank}, length={self.length:.6g}, bounds={self.bounds})"

    @property
    def length(self) -> float:
        """The Bures–Wasserstein distance between the anchors."""
        return float(np.linalg.norm(self._velocity))

    def factor(self, t: Any) -> Array:
        """Return Y(t), of shape t.shape + (d, r)."""
        t = read_parameters(t)
        check_memory(2 * t.size * self._velocity.nbytes, "these factors", "ask for fewer t at a time")
        return self._start + t[..., None, None] * self._velocity

    def __call__(self, t: Any) -> Array:
        """Σ(t), of shape t.shape + (d, d)."""
        factor = self.factor(t)
        size = 3 * factor.nbytes * factor.shape[-2] / factor.shape[-1]
        check_memory(size, "these matrices", "work with factor(t) instead")
        return symmetrize(factor @ conjugate_transpose(factor))

    def project(self, S: Any = None, *, factor: Any = None) -> WassersteinProjection:
        """Return the t at which Σ(t) is nearest in Bures–Wasserstein distance to a matrix or stack of any rank.

        The distance can have several minima in t. The global one is found; of equal ones, the nearest to ½.

        Parameters
        ----------
        S : (..., d, d) array_like, optional
        factor : (..., d, k) array_like, optional
            In place of S, an X with S = X Xᴴ, which keeps the cost linear in d.

        Returns
        -------
        WassersteinProjection
        """
        d = len(self._start)
        if (S is None) == (factor is None):
            raise InputError("give either a matrix S or factor=X, with S = X @ X.T")
        if self.length <= 1e-10 * np.linalg.norm(self._start):
            raise InputError("the anchors are equal, so every t gives the same matrix; choose distinct anchors")
        if factor is None:
            targets = read_matrix(S, "S (pass a factor as factor=X)", self.labels, d, stack=True)
        elif (targets := _read_factor(factor, "factor", self.labels)).shape[-2] != d:
            raise InputError(f"factor needs one row for each of {d} variables, but has shape {targets.shape}")
        t, cost = np.empty(targets.shape[:-2]), np.empty(targets.shape[:-2])
        for position in np.ndindex(t.shape):
            X = factor_semidefinite(targets[position], "S") if factor is None else targets[position]
            t[position] = self._find_nearest(X)
            cost[position] = _compute_distance(X, self.factor(t[position]))
        return WassersteinProjection(t[()], cost[()], "global", np.isin(t, self.bounds)[()], self)

    def _find_nearest(self, X: Array) -> float:
        """Minimise ‖Y(t)‖² − 2 ‖Xᴴ Y(t)‖∗, the squared distance less ‖X‖², by branch and bound.

        It is a parabola plus a concave function, so on an interval of width w it is at least the lower of
        its end values less (length · w / 2)².
        """
        from scipy.optimize import brentq

        # Lengths are in units of self.length, and only the triangular factor of Xᴴ [Y₁, Y′] matters.
        start, velocity, X = self._start / self.length, self._velocity / self.length, X / self.length
        both = np.linalg.qr(conjugate_transpose(X) @ np.hstack([start, velocity]), mode="r")
        overlap, drift = np.hsplit(both, 2)
        vertex = -np.vdot(velocity, start).real

        def cost(t: Array) -> Array:
            singular = np.linalg.svd(overlap + t[..., None, None] * drift, compute_uv=False)
            return t * (t - 2 * vertex) - 2 * singular.sum(axis=-1)

        def slope(t: float) -> float:
            left, _, right = np.linalg.svd(overlap + t * drift, full_matrices=False)
            return t - vertex - np.vdot(left @ right, drift).real

        radius = np.linalg.norm(X) + 1  # the concave part's slope is at most ‖X‖, so minima lie this near
        ends = np.clip([[vertex - radius, vertex + radius]], *self.bounds)
        values, width = cost(ends), np.ptp(ends)
        noise = 1e-14 * (np.linalg.norm(start) + radius) ** 2
        while width**2 > noise:
            middles, width = ends.mean(axis=1), width / 2
            ends, values = _bisect_pairs(ends, middles), _bisect_pairs(values, cost(middles))
            is_candidate = values.min(axis=1) - width**2 / 4 <= values.min() + noise
            ends, values = ends[is_candidate], values[is_candidate]
        best = ends[values <= values.min() + 2 * noise]
        t = best[np.abs(best - 0.5).argmin()]

        # Values locate the minimum only to the square root of the precision; the slope does the rest.
        step = -np.sign(slope(t)) * np.sqrt(noise)
        while (beyond := np.clip(t + step, *self.bounds)) != t:
            if slope(beyond) * step >= 0:
                return brentq(slope, t, beyond, xtol=1e-15)
            t, step = beyond, 2 * step
        return t


@dataclass(frozen=True, eq=False)
class WassersteinProjection(Projection):
    """A projection onto a `WassersteinGeodesic`.

    Examples
    --------
    >>> cg.WassersteinGeodesic([1, 0], [-1, 1]).project(factor=[1, -0.5]).factor.round(6)
    array([[ 1. ],
           [-0.5]])
    """

    family: WassersteinGeodesic = field(repr=False)

    @property
    def factor(self) -> Array:
        """Y(t), which stands for the covariance where d × d is too large."""
        return self.family.factor(self.t)


def _bisect_pairs(pairs: Array, middles: Array) -> Array:
    return np.column_stack([pairs[:, 0], middles, middles, pairs[:, 1]]).reshape(-1, 2)


def _compute_distance(X: Array, Y: Array) -> float:
    """√(‖X‖² + ‖Y‖² − 2 ‖XᴴY‖∗) as a sum of squares, which stays accurate near 0."""
    left, _, right = np.linalg.svd(conjugate_transpose(X) @ Y, full_matrices=False)
    x, y = X @ left, Y @ conjugate_transpose(right)
    return float(np.linalg.norm(np.hstack([x - y, X - x @ conjugate_transpose(left), Y - y @ right])))


def _get_row_labels(value: Any) -> Labels | None:
    return tuple(map(str, value.index)) if hasattr(value, "iloc") else None


def _read_factor(value: Any, what: str, labels: Labels | None) -> Array:
    factor = as_numeric_array(value, what)
    if factor.ndim == 0 or factor.size == 0:
        raise InputError(f"{what} must have shape (d, r), but has shape {factor.shape}")
    if labels and (own := _get_row_labels(value)):
        factor = factor[match_labels(own, labels, what)]
    return factor[:, None] if factor.ndim == 1 else factor


def _looks_like_covariance(factor: Array) -> bool:
    if not 1 < len(factor) == factor.shape[1] or (factor.diagonal().real <= 0).any():
        return False
    return bool(np.abs(factor - conjugate_transpose(factor)).max() <= 1e-8 * np.abs(factor).max())


def _orthonormalize(factor: Array, what: str) -> Array:
    """An orthonormal basis of the columns, which must be independent."""
    basis, triangle = np.linalg.qr(factor)
    if (rank := np.linalg.matrix_rank(triangle, rtol=1e-13)) < factor.shape[1]:
        raise InputError(
            f"{what} has {factor.shape[1]} columns but rank {rank}; pass a factor with independent columns"
        )
    return basis
