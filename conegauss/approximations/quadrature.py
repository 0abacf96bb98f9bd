"""The nodes and weights of the rational form.

With u = 2 − x, f exceeds its tangent at 2 by u³q(x)², for a positive q that falls like x^−½ near 0. A few
terms weight/(x + node) with positive weights and nodes fit q closely, as a quadrature fits an integral.
Then r(x) = constant + x/4 + u³q² is convex: it is the square of the convex u²q, over the affine u.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from conegauss.approximations.target import INFLECTION, LAST_SLOPE, f, slope
from conegauss.errors import InputError
from conegauss.utils.arrays import Array

MAX_NODE_COUNT = 48


@dataclass(frozen=True, eq=False)
class Rule:
    nodes: Array
    weights: Array

    @property
    def constant(self) -> float:
        """The constant that makes r(1) = f(1)."""
        return float(1 - LAST_SLOPE - self.q(1.0) ** 2)

    def q(self, x: Array | float) -> Array:
        return 1 / np.add.outer(x, self.nodes) @ self.weights

    def __call__(self, x: Array) -> Array:
        u = np.maximum(INFLECTION - x, 0)
        return self.constant + LAST_SLOPE * x + u**3 * self.q(x) ** 2

    def compute_error(self, lower: float) -> float:
        """Return a bound on |r − f|/f from `lower` to 2; the margin covers the peaks between the samples."""
        x = _sample_points(lower, 100 * len(self.nodes))
        return 1.01 * float(np.abs(self(x) / f(x) - 1).max())


@lru_cache(maxsize=128)
def find_shortest_rule(lower: float, tolerance: float) -> Rule:
    """Return the rule with the fewest nodes that is within `tolerance` of f from `lower` to 2."""
    # On a narrow interval the fit is ill-posed and no shorter.
    start = min(lower, 0.8)
    log_nodes = np.log([0.15 * start**0.75, 2.0])
    for count in range(2, MAX_NODE_COUNT + 1):
        rule = _fit_rule(log_nodes, _sample_points(start, 8 * count)[:-1])
        if rule.compute_error(lower) <= tolerance and rule.weights.min() > 0:
            return rule
        # The next fit starts from one more node, spread over the same span.
        old, new = (np.arange(count) + 0.5) / count, (np.arange(count + 1) + 0.5) / (count + 1)
        log_nodes = _extrapolate(new, old, np.log(rule.nodes))
    raise InputError(f"no rational form reaches tolerance={tolerance:g} with lower={lower:g}; increase either")


def _sample_points(lower: float, count: int) -> Array:
    """Return Chebyshev points in log x, which cluster at the ends as the peaks of the error do."""
    return lower * (INFLECTION / lower) ** ((1 - np.cos(np.linspace(0, np.pi, count))) / 2)


def _extrapolate(new: Array, old: Array, values: Array) -> Array:
    right = np.clip(np.searchsorted(old, new), 1, len(old) - 1)
    return values[right] + (new - old[right]) * (np.diff(values) / np.diff(old))[right - 1]


def _fit_rule(log_nodes: Array, x: Array) -> Rule:
    """Return the rule that fits f′ at x < 2 in least squares, starting from these nodes.

    With h = u^1.5 q the slope of h² is 2hh′. Linearised about the exact h, it is linear in the weights, so only the
    nodes are searched for (variable projection).
    """
    from scipy.optimize import least_squares

    # The slope determines the estimate, and x² is the scale of 1/f′. The slope at 1 is made exact afterwards.
    x, row_weights = np.append(x, 1)[:, None], np.append(x**2, 100)[:, None]
    u, target = INFLECTION - x, slope(x) - LAST_SLOPE
    h = np.sqrt(np.maximum(f(x) - f(INFLECTION) + LAST_SLOPE * u, u**3 / 48))  # the second term outlasts rounding

    def solve_weights(log_nodes: Array) -> tuple[Array, Array]:
        shifted = x + np.exp(log_nodes)
        basis = row_weights * u**1.5 / shifted * (target / h - h * (3 / u + 2 / shifted))
        orthonormal, factor = np.linalg.qr(basis)
        right_side = 2 * (row_weights * target).ravel()
        projection = right_side @ orthonormal
        return np.linalg.solve(factor, projection), orthonormal @ projection - right_side

    result = least_squares(lambda z: solve_weights(z)[1], log_nodes, method="lm", ftol=1e-3, gtol=1e-15, diff_step=1e-5)
    nodes, weights = np.exp(result.x), solve_weights(result.x)[0]
    # Scaled so that r′(1) = 0: the minimum stays at 1.
    q, derivative = weights @ (1 + nodes) ** -1, -weights @ (1 + nodes) ** -2
    return Rule(nodes, weights * np.sqrt(LAST_SLOPE / (3 * q**2 - 2 * q * derivative)))
