"""The three shapes of segment (Pham 2021, chapter 3). Arrays run over pieces from `low` to `high`."""

from abc import ABC, abstractmethod

import numpy as np

from conegauss.approximations.description import ONE, Description, Terms
from conegauss.approximations.target import f
from conegauss.utils.arrays import Array


class Shape(ABC):
    """A curve through (low, f(low)) and (high, f(high)), whose error goes as its width to the `power`."""

    power = 2

    @abstractmethod
    def evaluate(self, low: Array, high: Array, x: Array) -> Array:
        """Return the value at x."""

    @abstractmethod
    def find_support_point(self, low: Array, high: Array, slope: Array) -> tuple[Array, Array]:
        """Return the point (x, y) of the piece at which a line of this slope supports it."""

    @abstractmethod
    def add_curve(self, form: Description, low: Array, high: Array, slope: Array) -> Terms:
        """Return a point z on each piece, and add its height above the supporting line to the cost of `form`."""

    def get_intervals(self, points: Array) -> tuple[Array, Array]:
        """Return `low` and `high` of the pieces whose hull is that of the chain through these way-points."""
        return points[:-1], points[1:]

    def get_central_waypoints(self, width: float) -> list[float]:
        """Return the way-points that keep the minimum at 1, where pieces are about `width` wide."""
        return [1.0]


class Straight(Shape):
    """Chords of f, which lie above it. Their hull is that of their corners, which are pieces of no width."""

    def evaluate(self, low: Array, high: Array, x: Array) -> Array:
        return f(low) + (f(high) - f(low)) * (x - low) / (high - low)

    def get_intervals(self, points: Array) -> tuple[Array, Array]:
        return points, points

    def find_support_point(self, low: Array, high: Array, slope: Array) -> tuple[Array, Array]:
        return low, f(low)

    def add_curve(self, form: Description, low: Array, high: Array, slope: Array) -> Terms:
        return [(low, ONE)]


class Alternate(Shape):
    """1/x plus a chord of log x, which lies below f."""

    def evaluate(self, low: Array, high: Array, x: Array) -> Array:
        return 1 / x + np.log(low) + np.log(high / low) * (x - low) / (high - low)

    def find_support_point(self, low: Array, high: Array, slope: Array) -> tuple[Array, Array]:
        chord = np.log(high / low) / (high - low)
        x = np.clip((chord - slope) ** -0.5, low, high)
        return x, 1 / x + np.log(low) + chord * (x - low)

    def add_curve(self, form: Description, low: Array, high: Array, slope: Array) -> Terms:
        # Above its tangent at b the curve has the height (b − z)²/(b²z), which is e²/(1 − e√b) at
        # z = b(1 − e√b). It needs no bounds: outside its interval it lies above its neighbours.
        b = self.find_support_point(low, high, slope)[0]
        e, height = form.add_unknowns(2, len(low))
        form.add_lmis("curves", len(low), [(1, ONE), (-np.sqrt(b), e)], [(1, e)], [(1, height)])
        form.cost.append((1, height))
        return [(b, ONE), (-(b**1.5), e)]

    def get_central_waypoints(self, width: float) -> list[float]:
        # Two of these pieces meet in a concave corner, so 1 must not be a way-point. It is the
        # minimum of the piece whose chord has slope 1.
        low = width / np.expm1(width)
        return [low, low + width]


class Cubic(Shape):
    """The cubic that meets f at both ends and a quarter of the way in from each.

    It is held as f(high) + c₁t + c₂t² + c₃t³, where t runs from 0 at `high` to 1 at `low`.
    """

    power = 4
    NODES = np.array([0.25, 0.75, 1.0])
    INTERPOLATION = np.linalg.inv(NODES[:, None] ** np.arange(1, 4))

    def _compute_coefficients(self, low: Array, high: Array) -> Array:
        return self.INTERPOLATION @ (f(high - np.outer(self.NODES, high - low)) - f(high))

    def evaluate(self, low: Array, high: Array, x: Array) -> Array:
        (c1, c2, c3), t = self._compute_coefficients(low, high), (high - x) / (high - low)
        return f(high) + t * (c1 + t * (c2 + t * c3))

    def find_support_point(self, low: Array, high: Array, slope: Array) -> tuple[Array, Array]:
        c1, c2, c3 = self._compute_coefficients(low, high)
        linear_coefficient = c1 + slope * (high - low)
        # The lowest point is at an end or at the cubic's one local minimum.
        with np.errstate(divide="ignore", invalid="ignore"):
            stationary_point = np.nan_to_num(-linear_coefficient / (c2 + np.sqrt(c2**2 - 3 * c3 * linear_coefficient)))
        t = np.array([np.zeros_like(stationary_point), stationary_point.clip(0, 1), np.ones_like(stationary_point)])
        t = np.choose((t * (linear_coefficient + t * (c2 + t * c3))).argmin(axis=0), t)
        return high * (1 - t) + low * t, f(high) + t * (c1 + t * (c2 + t * c3))

    def add_curve(self, form: Description, low: Array, high: Array, slope: Array) -> Terms:
        # The two LMIs say that these are the moments of t under some probability on [0, 1].
        first, second, third = form.add_unknowns(3, len(low))
        form.add_lmis("cubics, upper ends", len(low), [(1, first)], [(1, second)], [(1, third)])
        form.add_lmis(
            "cubics, lower ends",
            len(low),
            [(1, ONE), (-1, first)],
            [(1, first), (-1, second)],
            [(1, second), (-1, third)],
        )
        c1, c2, c3 = self._compute_coefficients(low, high)
        x, y = self.find_support_point(low, high, slope)
        form.cost += [(c1 + slope * (high - low), first), (c2, second), (c3, third)]
        form.cost.append((np.sum(f(high) - y - slope * (high - x)), ONE))
        return [(high, ONE), (low - high, first)]
