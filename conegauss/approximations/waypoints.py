"""Where one segment ends and the next begins."""

from itertools import count

import numpy as np

from conegauss.approximations.pieces import Shape
from conegauss.approximations.target import f
from conegauss.errors import Argument, InputError
from conegauss.utils.arrays import Array

MAX_PIECE_COUNT = 100_000
# Errors are sampled at these fractions of a piece, in log x; the margin covers the peak between two.
FRACTIONS = np.linspace(0, 1, 33)[1:-1, None]
MARGIN = 1.005


def compute_piece_errors(shape: Shape, points: Array, relative: bool) -> Array:
    """Return a bound on the error of each piece between consecutive way-points."""
    low, high = points[:-1], points[1:]
    x = low * (high / low) ** FRACTIONS
    exact = f(x)
    return MARGIN * (np.abs(shape.evaluate(low, high, x) - exact) / (exact if relative else 1)).max(axis=0)


def compute_adaptive_waypoints(shape: Shape, start: float, stop: float, delta: float, relative: bool) -> Array:
    """Return way-points from `start` to `stop`, about as few as keep every piece within `delta`.

    A piece with error e is equivalent to (e/δ)^(1/power) pieces with error δ. Spreading the way-points evenly
    in that measure evens out the errors within a few passes, each over all pieces at once.
    """
    points = np.geomspace(start, stop, 65)
    for attempt in count():
        piece_counts = (compute_piece_errors(shape, points, relative) / delta) ** (1 / shape.power)
        if attempt > 1 and piece_counts.max() <= 1:
            break
        total = np.concatenate([[0], np.cumsum(piece_counts)])
        # The growing allowance ends the search even where rounding dominates the errors.
        pieces = max(1, int(np.ceil(total[-1] * (1 + 2e-4 * attempt**2))))
        if pieces > MAX_PIECE_COUNT:
            raise InputError(
                t"these settings need about {pieces:,} segments, past the limit of {MAX_PIECE_COUNT:,}; "
                t"raise delta or epsilon, take kind='hybrid' or error='relative', or use "
                t"{Argument('approximation', 'Rational()')}"
            )
        points = np.exp(np.interp(np.linspace(0, total[-1], pieces + 1), total, np.log(points)))
        points[[0, -1]] = start, stop
    return points
