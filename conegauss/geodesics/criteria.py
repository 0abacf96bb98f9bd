"""What a projection minimises: symmetric functions of μ, the logarithms of the eigenvalues of S⁻¹Σ."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conegauss.errors import InputError
from conegauss.utils.arrays import Array

SpectralFunction = Callable[[Array], float]
SINGULAR_REMEDY = 'use the criterion "likelihood" or cg.fit, which accept a singular matrix, or more samples'


@dataclass(frozen=True)
class Divergence:
    """Σⱼ h(μⱼ) with h convex, which makes it convex along every geodesic.

    `report` turns that sum into the cost that users know, given the degrees of freedom of one
    observation: 1 if real, 2 if complex.
    """

    term: Callable[[Array], Array]
    slope: Callable[[Array], Array]
    curvature: Callable[[Array], Array]
    report: Callable[[Array, int], Array]

    def value(self, logs: Array) -> Array:
        return self.term(logs).sum(axis=-1)


@dataclass(frozen=True)
class UserFunction:
    """A user's function of the eigenvalues themselves. Nothing is known of its shape."""

    function: SpectralFunction

    def value(self, logs: Array) -> Array:
        values = np.empty(logs.shape[:-1])
        # A search visits extreme eigenvalues, where overflow only means "not here".
        with np.errstate(all="ignore"):
            for position in np.ndindex(values.shape):
                value = np.asarray(self.function(np.exp(logs[position])))
                if value.ndim or value.dtype.kind not in "iuf":
                    raise InputError(f"a spectral function must return one real number, not {value!r}")
                values[position] = value
        return np.where(np.isnan(values), np.inf, values)

    def slope(self, logs: Array) -> Array:
        steps = 1e-5 * np.eye(len(logs))
        return (self.value(logs + steps) - self.value(logs - steps)) / 2e-5

    def report(self, value: Array, component_count: int) -> Array:
        return value


NATURAL = Divergence(
    term=np.square,
    slope=lambda logs: 2 * logs,
    curvature=lambda logs: np.full_like(logs, 2),
    report=lambda total, component_count: np.sqrt(total),
)
REVERSE_KL = Divergence(
    term=lambda logs: np.expm1(logs) - logs,
    slope=np.expm1,
    curvature=np.exp,
    report=lambda total, component_count: total * component_count / 2,
)
# The Hellinger distance saturates at 1 and is not convex, but it rises with the sum of log cosh(μ/2).
HELLINGER = Divergence(
    term=lambda logs: np.log1p(2 * np.sinh(logs / 4) ** 2),
    slope=lambda logs: np.tanh(logs / 2) / 2,
    curvature=lambda logs: 1 / (2 * np.cosh(logs / 2)) ** 2,
    report=lambda total, component_count: np.sqrt(-np.expm1(-total * component_count / 2)),
)
_BY_NAME = {"natural": NATURAL, "likelihood": None, "reverse_kl": REVERSE_KL, "hellinger": HELLINGER}

Spectral = Divergence | UserFunction


def read_criterion(criterion: str | SpectralFunction) -> Spectral | None:
    """None stands for the likelihood, which is computed without S⁻¹ so that S may be singular."""
    if callable(criterion):
        return UserFunction(criterion)
    if not isinstance(criterion, str) or criterion not in _BY_NAME:
        raise InputError(
            f"unknown criterion {criterion!r}; choose from {', '.join(_BY_NAME)}, or pass a function of the eigenvalues"
        )
    return _BY_NAME[criterion]


def count_real_components(*matrices: Array) -> int:
    return 2 if any(map(np.iscomplexobj, matrices)) else 1
