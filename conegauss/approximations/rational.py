"""The rational approximation: one LMI per node of a quadrature, and one that joins them."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from conegauss.approximations.base import Approximation, check_range
from conegauss.approximations.description import ONE, Description, Terms, X
from conegauss.approximations.quadrature import Rule, find_shortest_rule
from conegauss.approximations.target import INFLECTION, LAST_SLOPE
from conegauss.utils.arrays import Array

# The lower end where there are no data to choose it from.
DEFAULT_LOWER = 1e-2
MIN_LOWER = 1e-8
ROUNDED_LOWER_ENDS = (0.8, 0.3, 0.1, 0.03, 1e-2, 3e-3, 1e-3, 1e-4, 1e-5, 1e-6, 1e-7)


@dataclass(frozen=True)
class Rational(Approximation):
    """A smooth convex form within the relative error `tolerance` of f, from `lower` to 2.

    It approximates f(x) = log x + 1/x, which gives L = log det S + tr f(X) for the whitened covariance X, with as few
    LMIs as the tolerance allows.

    Parameters
    ----------
    tolerance : float
        The largest relative error in f, from 1e-10 to 1.
    lower : float, optional
        A lower bound on the eigenvalues of X, from 1e-8 to 1. By default a fit chooses it from the data, and
        decreases it whenever it is active.

    Examples
    --------
    >>> fit = cg.fit(cov=[[2, 1], [1, 3]], structure=cg.Toeplitz(), approximation=cg.Rational())
    >>> fit.covariance.round(3)
    array([[2.5, 1. ],
           [1. , 2.5]])
    """

    tolerance: float = 3e-6
    lower: float | None = None
    error: ClassVar[str] = "relative"

    def __post_init__(self) -> None:
        check_range(self.tolerance, "tolerance", 1e-10, 1)
        if self.lower is not None:
            check_range(self.lower, "lower", MIN_LOWER, 1)

    @property
    def domain(self) -> tuple[float, float]:
        return DEFAULT_LOWER if self.lower is None else float(self.lower), INFLECTION

    @property
    def lower_end_setting(self) -> str:
        return f"Rational(lower={self.domain[0]:g})"

    def resolve_lower(self, lower: float) -> Rational:
        if self.lower is not None:
            return self
        # Round values let fits share their rules.
        return replace(self, lower=next((value for value in ROUNDED_LOWER_ENDS if value <= lower), MIN_LOWER))

    @property
    def rule(self) -> Rule:
        """The nodes and weights."""
        return find_shortest_rule(self.domain[0], float(self.tolerance))

    @property
    def error_bound(self) -> float:
        return self.rule.compute_error(self.domain[0])

    @property
    def solver_tolerance(self) -> float:
        return self.tolerance / 50

    def _evaluate(self, x: Array) -> Array:
        return self.rule(x)

    def describe(self, above: float = 0.0) -> Description:
        """With z = min(x, 2) and u = 2 − z: vⱼ ≥ u²/(z + nodeⱼ) and t ≥ (Σ weightⱼ vⱼ)²/u, so t ≥ u³q²."""
        rule, lower = self.rule, self.domain[0]
        form = Description(lower)
        # Each z + node, and q, is divided by about the middle of its range. The factor 2 and the weights of
        # the LMIs are tuned to SCS.
        scale = np.sqrt((lower + rule.nodes) * (1 + rule.nodes))
        q_scale = 2 * np.sqrt(rule.q(lower) * rule.q(1.0))
        (z,), (t,) = form.add_unknowns(2, 1)
        (v,) = form.add_unknowns(1, len(rule.nodes))
        u: Terms = [(INFLECTION, ONE), (-1, z)]
        shifted: Terms = [(1 / scale, z), (rule.nodes / scale, ONE)]
        total: Terms = list(zip(rule.weights / (scale * q_scale), v, strict=True))
        form.add_lmis("lower end", 1, [(1, z), (-lower, ONE)], weight=1.5)
        form.add_lmis("continuation", 1, [(1, X), (-1, z)], weight=1.5)
        form.add_lmis("squares", len(v), shifted, u, [(1, v)])
        form.add_lmis("cube", 1, u, total, [(1, t)])
        form.cost = [(rule.constant, ONE), (LAST_SLOPE, X), (q_scale**2, t)]
        return form
