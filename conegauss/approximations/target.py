"""The scalar function that is approximated: L = log det S + Σ f(eigenvalues of the whitened Σ)."""

from typing import Any

import numpy as np

# f is convex up to here and concave beyond.
INFLECTION = 2.0
# f′ at the inflection: every approximation runs on with this slope.
LAST_SLOPE = 0.25


def f(x: Any) -> Any:
    return np.log(x) + 1 / x


def slope(x: Any) -> Any:
    """f′(x)."""
    return (x - 1) / x**2


def evaluate_continuation(x: Any) -> Any:
    """f up to the inflection, and its tangent beyond: what every approximation stands for."""
    return f(np.minimum(x, INFLECTION)) + LAST_SLOPE * np.maximum(x - INFLECTION, 0)
