"""The convex envelope of a chain of pieces: the function that their convex hull represents.

As the slope of a supporting line grows, its point of contact moves from one piece to the next. If that is piece i
for slopes from sᵢ₋₁ to sᵢ, the envelope is its final line plus one term for each piece,

    min over z in the piece of   (height of z above the line of slope sᵢ) + (sᵢ − sᵢ₋₁)(z − x)₊ ,

which is zero once x has passed the piece. The usual statement of a hull splits x among the pieces by
weights. It gives the same function, but its many nearly equal choices stall a first-order solver.
"""

from collections.abc import Callable

import numpy as np

from conegauss.approximations.description import ONE, Description, X
from conegauss.approximations.pieces import Shape, Straight
from conegauss.approximations.target import LAST_SLOPE
from conegauss.utils.arrays import Array

BISECTION_STEPS = 56
# Corners under this are many and seldom matter, so they are stated in the form with the fewest LMIs.
STEEP_LIMIT = 0.1


class Hull:
    """`runs` holds each shape in use with its way-points, from left to right."""

    def __init__(self, runs: list[tuple[Shape, Array]]) -> None:
        self._shapes = [shape for shape, _ in runs]
        intervals = [shape.get_intervals(points) for shape, points in runs]
        self._low, self._high = np.concatenate(intervals, axis=1)
        self._run = np.repeat(np.arange(len(runs)), [len(low) for low, _ in intervals])
        self._steepest = -2 / self._low[0] ** 2
        while True:
            # Piece i supports slopes from `_slopes[i]` to `_slopes[i + 1]`.
            self._slopes = np.concatenate([[self._steepest], self._find_common_tangents(), [LAST_SLOPE]])
            is_supporting = np.diff(self._slopes) > 0
            if is_supporting.all():
                break
            self._low, self._high, self._run = (
                self._low[is_supporting],
                self._high[is_supporting],
                self._run[is_supporting],
            )

    def _find_support_points(self, pieces: Array, slopes: Array) -> tuple[Array, Array]:
        x, y = np.empty((2, len(pieces)))
        for run, shape in enumerate(self._shapes):
            selected = self._run[pieces] == run
            x[selected], y[selected] = shape.find_support_point(
                self._low[pieces[selected]], self._high[pieces[selected]], slopes[selected]
            )
        return x, y

    def _bisect_slopes(self, count: int, is_sufficient: Callable[[Array], Array]) -> Array:
        """Return the least slopes that satisfy `is_sufficient`, by `count` bisections on a logarithmic scale."""
        log_offset, step = np.zeros(count), np.log1p(LAST_SLOPE - self._steepest)
        for _ in range(BISECTION_STEPS):
            step /= 2
            log_offset += step * is_sufficient(LAST_SLOPE - np.expm1(log_offset + step))
        return LAST_SLOPE - np.expm1(log_offset)

    def _find_common_tangents(self) -> Array:
        """Return the slope at which the line passes from each piece to the next."""
        count = len(self._low) - 1
        pairs = np.concatenate([np.arange(count), np.arange(count) + 1])

        def is_on_next_piece(slopes: Array) -> Array:
            x, y = self._find_support_points(pairs, np.concatenate([slopes, slopes]))
            # Where two pieces share the touching point, rounding must not keep it on the first.
            return y[count:] - y[:count] - slopes * (x[count:] - x[:count]) <= 1e-15 * np.abs(y[count:])

        return self._bisect_slopes(count, is_on_next_piece)

    def _find_chain_support(self, slopes: Array) -> tuple[Array, Array]:
        """Return the points where lines of these slopes support the whole chain."""
        return self._find_support_points(np.searchsorted(self._slopes[1:-1], slopes, side="right"), slopes)

    def __call__(self, x: Array) -> Array:
        slopes = self._bisect_slopes(x.size, lambda slopes: self._find_chain_support(slopes)[0] >= x.ravel())
        support_point, height = self._find_chain_support(slopes)
        return (height + slopes * (x.ravel() - support_point)).reshape(x.shape)

    def describe(self, lower: float) -> Description:
        """Return the envelope from `lower` up, without the pieces that x has passed by then."""
        form = Description(lower)
        form.add_lmis("lower end", 1, [(1, X), (-lower, ONE)])
        slopes, slope_increments = self._slopes[1:], np.diff(self._slopes)
        x, y = self._find_support_points(np.arange(len(slopes)), slopes)
        form.cost += [(LAST_SLOPE, X), (y[-1] - LAST_SLOPE * x[-1], ONE)]
        for run, shape in enumerate(self._shapes):
            selected = (self._run == run) & (x > lower)
            if isinstance(shape, Straight) and (steep := selected & (x < STEEP_LIMIT)).any():
                _add_largest_line(form, x[steep], slope_increments[steep])
                selected &= ~steep
            if count := int(selected.sum()):
                z = shape.add_curve(form, self._low[selected], self._high[selected], slopes[selected])
                # In units that cost at most 1, so that a solver's residual is not magnified where f is steep.
                (slack,), scale = form.add_unknowns(1, count), 1 / np.maximum(slope_increments[selected], 1)
                name = type(shape).__name__.lower()
                below = [(-coefficient, unknown) for coefficient, unknown in z]
                form.add_lmis(f"{name} shortfalls", count, [(1, X), *below, (scale, slack)])
                form.add_lmis(f"{name} signs", count, [(1, slack)])
                form.cost.append((scale * slope_increments[selected], slack))
        return form


def _add_largest_line(form: Description, corners: Array, slope_increments: Array) -> None:
    """Add Σ gain·(corner − x)₊ to the cost, as the largest of 0 and one line for each corner."""
    slopes, heights = np.cumsum([slope_increments[::-1], (slope_increments * corners)[::-1]], axis=1)
    (y,), size = form.add_unknowns(1, 1), np.maximum(slopes, 1)
    form.add_lmis("steep lines", len(slopes), [(slopes / size, X), (-heights / size, ONE), (1 / size, y)])
    form.add_lmis("steep sign", 1, [(1, y)])
    form.cost.append((1, y))
