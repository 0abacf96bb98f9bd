"""The piecewise approximations of Pham (2021), chapter 3."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise

import numpy as np

from conegauss.approximations.base import Approximation, check_range
from conegauss.approximations.description import Description
from conegauss.approximations.hull import Hull
from conegauss.approximations.pieces import Alternate, Cubic, Shape, Straight
from conegauss.approximations.target import INFLECTION, f
from conegauss.approximations.waypoints import MAX_PIECE_COUNT, compute_adaptive_waypoints, compute_piece_errors
from conegauss.errors import Argument, InputError
from conegauss.utils.arrays import Array, as_count

SHAPES = {"linear": Straight(), "cubic": Cubic(), "alternate": Alternate()}
# The least error, as a fraction of f, that double precision can still measure.
RESOLUTION = 1e-14


@dataclass(frozen=True)
class Segments(Approximation):
    """The convex hull of short pieces that follow f from `epsilon` to 2.

    It approximates f(x) = log x + 1/x, which gives L = log det S + tr f(X) for the whitened covariance X.

    Parameters
    ----------
    kind : {"hybrid", "linear", "cubic", "alternate"}
        Chords, cubics, or 1/x plus a chord of log x. "hybrid" is alternate below `mu` and linear above.
    delta : float
        The largest error of a piece. The way-points adapt to it.
    epsilon : float
        A lower bound on the eigenvalues of X, from 1e-12 to 1.
    mu : float
        Where a hybrid changes from alternate to linear pieces.
    error : {"absolute", "relative"}
        Whether `delta` bounds the error itself, or the error divided by f.
    count : int, optional
        Space about this many pieces evenly and ignore `delta`. `error_bound` is then the error that they achieve.

    Examples
    --------
    >>> form = cg.Segments("cubic", delta=1e-3, epsilon=0.01)
    >>> bool(abs(form(0.5) - (np.log(0.5) + 2)) <= form.error_bound <= 1e-3)
    True
    """

    kind: str = "hybrid"
    delta: float = 5e-4
    epsilon: float = 1e-5
    mu: float = 1e-2
    error: str = "absolute"
    count: int | None = None

    def __post_init__(self) -> None:
        for name, choices in {"kind": (*SHAPES, "hybrid"), "error": ("absolute", "relative")}.items():
            if not isinstance(value := getattr(self, name), str) or value not in choices:
                raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
        check_range(self.delta, "delta", RESOLUTION, 1)
        check_range(self.epsilon, "epsilon", 1e-12, 1)
        check_range(self.mu, "mu", 1e-12, INFLECTION)
        if self.count is not None:
            if as_count(self.count, "count", 1) > MAX_PIECE_COUNT:
                raise InputError(
                    t"count={self.count} is past the limit of {MAX_PIECE_COUNT:,}; lower it, or use "
                    t"{Argument('approximation', 'Rational()')}"
                )
        elif self.error == "absolute" and self.delta < RESOLUTION * f(self.epsilon):
            raise InputError(
                t"delta={self.delta:g} is lost in the rounding of f(epsilon) = {f(self.epsilon):.3g}; "
                t"raise delta or epsilon, take error='relative', or use {Argument('approximation', 'Rational()')}"
            )

    @property
    def domain(self) -> tuple[float, float]:
        return float(self.epsilon), INFLECTION

    @property
    def lower_end_setting(self) -> str:
        return f"Segments(epsilon={self.epsilon:g})"

    @property
    def waypoints(self) -> Array:
        """The ends of the pieces, from `epsilon` to 2."""
        return np.unique(np.concatenate([points for _, points in self._runs]))

    @property
    def error_bound(self) -> float:
        return max(float(compute_piece_errors(*run, self.error == "relative").max()) for run in self._runs)

    @property
    def solver_tolerance(self) -> float:
        return self.delta / 100

    @cached_property
    def _runs(self) -> list[tuple[Shape, Array]]:
        """Each shape in use with its way-points, from left to right."""
        start, stop = self.domain
        switch = min(max(float(self.mu), start), stop)
        intervals = [("alternate", start, switch), ("linear", switch, stop)]
        return [
            (SHAPES[kind], self._compute_waypoints(SHAPES[kind], low, high))
            for kind, low, high in (intervals if self.kind == "hybrid" else [(self.kind, start, stop)])
            if low < high
        ]

    def _compute_waypoints(self, shape: Shape, start: float, stop: float) -> Array:
        # A chord of log x that is w wide near 1 has the error w²/8.
        width = (INFLECTION - self.domain[0]) / self.count if self.count else np.sqrt(7.9 * self.delta)
        fixed_points = [start, *(x for x in shape.get_central_waypoints(min(width, 1.0)) if start < x < stop), stop]
        grids = [
            np.linspace(low, high, 1 + max(1, round((high - low) / width)))
            if self.count
            else compute_adaptive_waypoints(shape, low, high, float(self.delta), self.error == "relative")
            for low, high in pairwise(fixed_points)
        ]
        return np.unique(np.concatenate(grids))

    def _evaluate(self, x: Array) -> Array:
        return _build_hull(self)(x)

    def describe(self, above: float = 0.0) -> Description:
        return _build_hull(self).describe(max(above, self.domain[0]))


@lru_cache(maxsize=16)
def _build_hull(segments: Segments) -> Hull:
    """Shared by equal settings, since it takes as long to find as a small program takes to solve."""
    return Hull(segments._runs)
